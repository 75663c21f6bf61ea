"""Derivative rules for the ufuncs of `scipy.special`, written as in elementwise.py.

This file imports SciPy, so special.py loads it only when such a ufunc is first given a tensor.
"""

import importlib
import math
from typing import cast

import numpy as np
from scipy import special as sp

from minigrad.arrays import Array, Operand, devices
from minigrad.core import primitive, raw
from minigrad.ops.elementwise import LOG_2, LOG_10, define, define_symmetric
from minigrad.ops.helpers import nan_where, sign
from minigrad.ops.no_rules import on_values
from minigrad.ops.special import over_one_plus_exp

# The slope of erf at 0, and the standard normal density at 0.
ERF_SLOPE, NORMAL_PEAK = 2 / math.sqrt(math.pi), 1 / math.sqrt(2 * math.pi)


@primitive(elementwise=True)
def hurwitz_zeta(a: Array, s: Operand) -> Array:
    """Σₖ (a + k)⁻ˢ, which gives all the derivatives of digamma."""
    # CuPy cannot find its version from SciPy's ufunc, whose name is private.
    module = sp if devices.device_of(a) == "cpu" else importlib.import_module("cupyx.scipy.special")
    return cast(Array, module.zeta(s, a))


hurwitz_zeta.vjp(lambda g, out, a, s: -g * s * hurwitz_zeta(a, s + 1))

define(sp.gammaln, lambda g, out, a: g * sp.psi(a))
define(sp.loggamma, lambda g, out, a: g * sp.psi(a))
define(sp.gamma, lambda g, out, a: g * out * sp.psi(a))
define(sp.rgamma, lambda g, out, a: -g * out * sp.psi(a))
define(sp.psi, lambda g, out, a: g * hurwitz_zeta(a, 2.0))
define_symmetric(sp.betaln, lambda g, out, a, b: g * _psi_gap(a, b))
define_symmetric(sp.beta, lambda g, out, a, b: g * out * _psi_gap(a, b))
on_values(sp.gammasgn)


def _double(a: Operand) -> Array:
    """Cast to float64, for a formula that loses digits. SciPy computes in float64 anyway."""
    return cast(Array, a) if isinstance(a, int | float) else a.astype(float, copy=False)


def _psi_gap(a: Array, b: Operand) -> Array:
    """Return ∂ log B(a, b) / ∂a = ψ(a) − ψ(a + b), where ψ is the digamma function."""
    return cast(Array, sp.psi(_double(a)) - sp.psi(_double(a) + b))


def _erfcx(g: Array, out: Array, a: Array) -> Array:
    """erfcx′ a = 2a·erfcx(a) − 2/√π. For large a that cancels, so use the asymptotic series."""
    a, far = _double(a), a > 30
    t = -0.5 / np.where(far, a, 30) ** 2
    series = sum(math.prod(range(1, 2 * k, 2)) * t**k for k in range(1, 8))
    return g * np.where(far, ERF_SLOPE * series, 2 * a * sp.erfcx(a) - ERF_SLOPE)


def _log_ndtr(g: Array, out: Array, a: Array) -> Array:
    """(log Φ)′ = φ / Φ, for the normal cdf Φ. For a < 0 both may underflow, so use `erfcx`."""
    left, right = np.where(a < 0, a, 0), np.where(a < 0, 0, a)
    on_the_left = 2 * NORMAL_PEAK / sp.erfcx(-left / math.sqrt(2))
    return cast(
        Array,
        g * np.where(a < 0, on_the_left, NORMAL_PEAK * np.exp(-right * right / 2) / sp.ndtr(right)),
    )


define(sp.erf, lambda g, out, a: g * ERF_SLOPE * np.exp(-a * a))
define(sp.erfc, lambda g, out, a: -g * ERF_SLOPE * np.exp(-a * a))
define(sp.erfcx, _erfcx)
define(sp.erfinv, lambda g, out, a: g / ERF_SLOPE * np.exp(out * out))
define(sp.erfcinv, lambda g, out, a: -g / ERF_SLOPE * np.exp(out * out))
define(sp.ndtr, lambda g, out, a: g * NORMAL_PEAK * np.exp(-a * a / 2))
define(sp.log_ndtr, _log_ndtr)
define(sp.ndtri, lambda g, out, a: g / NORMAL_PEAK * np.exp(out * out / 2))

define(sp.expit, lambda g, out, a: over_one_plus_exp(g * out, a))
define(sp.log_expit, lambda g, out, a: over_one_plus_exp(g, a))
define(sp.logit, lambda g, out, a: g / a / (1 - a))
define(sp.expm1, lambda g, out, a: g * np.exp(a))
define(sp.log1p, lambda g, out, a: g / (1 + a))
define(sp.exp2, lambda g, out, a: g * out * LOG_2)
define(sp.exp10, lambda g, out, a: g * out * LOG_10)
define(sp.cbrt, lambda g, out, a: g / (3 * out * out))
define(sp.expi, lambda g, out, a: g * np.exp(a) / a)
define(sp.exp1, lambda g, out, a: -g * np.exp(-a) / a)


def _over(a: Operand, b: Array) -> Array:
    """Return a / b, the derivative of a·log b in b. At a = b = 0 it is 0, as 0·log b = 0."""
    return cast(Array, a / (b + ((a == 0) & (b == 0))))


def _log_ratio(g: Array, out: Array, a: Array, b: Operand) -> Array:
    return g * (np.log(_double(a)) - np.log(_double(b)))


define(
    sp.xlogy,
    lambda g, out, a, b: g * sp.xlogy(1.0, _double(b)),
    lambda g, out, a, b: g * _over(a, b),
)
define(
    sp.xlog1py,
    lambda g, out, a, b: g * sp.log1p(_double(b)),
    lambda g, out, a, b: g * _over(a, 1 + b),
)
define(sp.entr, lambda g, out, a: -g * (np.log(a) + 1))
define(sp.kl_div, _log_ratio, lambda g, out, a, b: g * (1 - _over(a, b)))
define(
    sp.rel_entr, lambda g, *rest: g + _log_ratio(g, *rest), lambda g, out, a, b: -g * _over(a, b)
)
define(
    sp.huber,
    lambda g, out, delta, r: g * np.where(abs(r) > delta, abs(r) - delta, 0),
    lambda g, out, delta, r: g * np.clip(r, -delta, delta),
)
define(
    sp.pseudo_huber,
    lambda g, out, delta, r: g * (out / delta) ** 2 / np.hypot(delta, r),
    lambda g, out, delta, r: g * delta * (r / np.hypot(delta, r)),
)


# Distribution functions and Bessel functions have a rule for the last argument alone.
def _gamma_density(a: Operand, x: Array) -> Array:
    """Return xᵃ⁻¹·e⁻ˣ / Γ(a), the derivative of `gammainc(a, x)` in x."""
    a, x = _double(a), _double(x)
    return cast(Array, np.exp(sp.xlogy(a - 1.0, x) - x - sp.gammaln(a)))


def _betainc(g: Array, out: Array, a: Operand, b: Operand, x: Array) -> Array:
    """The derivative of `betainc(a, b, x)` in x is the beta density."""
    a, b, x = _double(a), _double(b), _double(x)
    return cast(Array, g * np.exp(sp.xlogy(a - 1.0, x) + sp.xlog1py(b - 1.0, -x) - sp.betaln(a, b)))


def _stdtr(g: Array, out: Array, df: Operand, t: Array) -> Array:
    """The derivative of Student's cdf in t is Student's density."""
    df = _double(df)
    return cast(
        Array, g * np.exp(-(df + 1) / 2 * np.log1p(t * t / df) - sp.betaln(df / 2, 0.5)) / df**0.5
    )


define(sp.gammainc, None, lambda g, out, a, x: g * _gamma_density(a, x))
define(sp.gammaincc, None, lambda g, out, a, x: -g * _gamma_density(a, x))
define(sp.betainc, None, None, _betainc)
define(sp.stdtr, None, _stdtr)

define(sp.jv, None, lambda g, out, v, x: g * (sp.jv(v - 1.0, x) - sp.jv(v + 1.0, x)) / 2)
define(sp.yv, None, lambda g, out, v, x: g * (sp.yv(v - 1.0, x) - sp.yv(v + 1.0, x)) / 2)
define(sp.yn, None, lambda g, out, n, x: g * (sp.yv(n - 1.0, x) - sp.yv(n + 1.0, x)) / 2)
define(sp.iv, None, lambda g, out, v, x: g * (sp.iv(v - 1.0, x) + sp.iv(v + 1.0, x)) / 2)
define(sp.kv, None, lambda g, out, v, x: -g * (sp.kv(v - 1.0, x) + sp.kv(v + 1.0, x)) / 2)
define(sp.ive, None, lambda g, out, v, x: g * _scaled_slope(_double(v), _double(x)))
define(sp.j0, lambda g, out, x: -g * sp.j1(x))
define(sp.j1, lambda g, out, x: g * (sp.j0(x) - sp.jv(2.0, x)) / 2)
define(sp.y0, lambda g, out, x: -g * sp.y1(x))
define(sp.y1, lambda g, out, x: g * (sp.y0(x) - out / x))
define(sp.i0, lambda g, out, x: g * sp.i1(x))
define(sp.i1, lambda g, out, x: g * (sp.i0(x) + sp.iv(2.0, x)) / 2)
define(sp.i0e, lambda g, out, x: g * _scaled_slope(0, _double(x)))
define(sp.i1e, lambda g, out, x: g * _scaled_slope(1, _double(x)))
define(sp.k0, lambda g, out, x: -g * sp.k1(x))
define(sp.k1, lambda g, out, x: -g * (sp.k0(x) + out / x))


def _scaled_slope(v: Operand, x: Array) -> Array:
    """Return the derivative of the scaled Bessel function Iᵥ(x)·e^−|x|.

    For large |x| the recurrence loses its digits, and `ive` is NaN beyond 10⁹, so use a series.
    """
    edge = 200 * (1.0 + v * v)
    far = abs(x) > edge
    near = np.where(far, 1, x)
    slope = (sp.ive(v - 1.0, near) + sp.ive(v + 1.0, near)) / 2 - sign(near) * sp.ive(v, near)
    # Iᵥ(−x) = (−1)ᵛ·Iᵥ(x), which is real only for whole v.
    parity = (far & (x < 0)) * (raw(v) + 1.0) % 2
    far_slope = (1 - 2 * parity) * _asymptotic_slope(v, np.where(far, abs(x), edge))
    return np.where(far, nan_where(parity % 1 != 0, far_slope), slope)


def _asymptotic_slope(v: Operand, x: Array) -> Array:
    """Differentiate Hankel's series Iᵥ(x)·e⁻ˣ ≈ Σₖ cₖ·x^−(k + ½) / √(2π), valid for x ≫ v²."""
    term = NORMAL_PEAK / np.sqrt(x) / x
    slope = -term / 2
    for k in range(1, 8):
        term = term * ((2 * k - 1) ** 2 - 4 * v * v) / (8 * k) / x
        slope = slope - (k + 0.5) * term
    return cast(Array, slope)
