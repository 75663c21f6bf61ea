"""The derivatives of arithmetic and of the other functions that act on each entry alone.

For out = f(a, b) and a loss L, the chain rule gives, entry by entry,

    ∂L/∂a = g · ∂f/∂a,    ∂L/∂b = g · ∂f/∂b,    where g = ∂L/∂out.

Each such formula is a *rule* (a vector–Jacobian product): a function of `g`, `out` and the
arguments. `define` attaches one rule per argument to a NumPy ufunc. `g` has the shape of `out`. If
an argument was broadcast, the engine sums what its rule returns back to the argument's shape. A
rule returns None for a gradient of zero. Rules are written in differentiable ops, so they can be
differentiated in turn, which gives higher derivatives. An `Array` is a NumPy or CuPy array, or a
`Tensor`, which is an array that records the ops applied to it.

The rules use these helpers:

    sign(a)                  −1, 0 or 1, so |a| has derivative 0 at a = 0
    ratio(a, b)              a / b, but 0 where b = 0
    only_where(keep, g)      g where `keep` is true and 0 elsewhere, even where g is ∞ or NaN
    sigmoid(a)               σ(a) = 1 / (1 + e⁻ᵃ)
    over_cosh_squared(g, a)  g / cosh² a
"""

import cmath
import math
from typing import cast

import numpy as np

from minigrad.arrays import Array
from minigrad.core import Primitive, Rule, Tensor, implements, primitive
from minigrad.ops.helpers import only_where, ratio, sign
from minigrad.ops.special import over_cosh_squared, sigmoid

LOG_2, LOG_10, DEGREE = math.log(2), math.log(10), math.pi / 180


def _is_complex(a: Array) -> bool:
    """Whether `a` is complex. A few rules then need another formula: see complex_numbers.py."""
    return a.dtype.kind == "c"


def define(ufunc: np.ufunc, *rules: Rule | None, selects: bool = False) -> None:
    """Make `ufunc` differentiable, with one rule for each argument.

    Pass None for a derivative that we lack: asking for it is then an error. `selects` marks an op,
    such as `maximum`, whose result ignores some entries of its arguments.
    """
    op = Primitive(ufunc, elementwise=True, selects=selects)
    op.rules.update({position: rule for position, rule in enumerate(rules) if rule})
    # From now on, `ufunc` of a tensor runs `op`. A bound method is faster to call than an object.
    implements(ufunc)(op.__call__)


def define_symmetric(ufunc: np.ufunc, rule: Rule, selects: bool = False) -> None:
    """Define an op with f(a, b) = f(b, a). The rule for `b` is that for `a`, with them swapped."""
    define(ufunc, rule, lambda g, out, a, b: rule(g, out, b, a), selects=selects)


# Arithmetic. A rule reuses `out` where it can: for out = a / b, ∂out/∂b = −a / b² = −out / b.
define(np.add, lambda g, out, a, b: g, lambda g, out, a, b: g)
define(np.subtract, lambda g, out, a, b: g, lambda g, out, a, b: -g)
define(np.multiply, lambda g, out, a, b: g * b, lambda g, out, a, b: g * a)
define(np.divide, lambda g, out, a, b: g / b, lambda g, out, a, b: -g / b * out)
# Both remainders are a − n·b for a whole number n, which is locally constant. So ∂out/∂b = −n.
define(np.remainder, lambda g, out, a, b: g, lambda g, out, a, b: -g * (a // b))
define(np.fmod, lambda g, out, a, b: g, lambda g, out, a, b: g * np.rint((out - a) / b))
define(np.negative, lambda g, out, a: -g)
define(np.positive, lambda g, out, a: g)
define(np.conjugate, lambda g, out, a: g.conj())
define(np.reciprocal, lambda g, out, a: -g * out * out)
define(np.square, lambda g, out, a: 2 * g * a)
define(np.sqrt, lambda g, out, a: 0.5 * g / out)
define(np.cbrt, lambda g, out, a: g / (3 * out * out))
# For a complex a, d|a| = Re(ā·da) / |a|.
define(np.absolute, lambda g, out, a: ratio(g, out) * a.conj() if _is_complex(a) else g * sign(a))
define(np.fabs, lambda g, out, a: g * sign(a))
define(np.copysign, lambda g, out, a, b: g * sign(a) * np.sign(out), lambda g, out, a, b: None)
# heaviside(a, b) is 0 for a < 0, b for a = 0, and 1 for a > 0.
define(np.heaviside, lambda g, out, a, b: None, lambda g, out, a, b: np.where(a == 0, g, 0))

# Exponentials and logarithms. expm1(a) = eᵃ − 1, and log1p(a) = log(1 + a).
define(np.exp, lambda g, out, a: g * out)
define(np.exp2, lambda g, out, a: g * out * LOG_2)
define(np.expm1, lambda g, out, a: g * np.exp(a))
define(np.log, lambda g, out, a: g / a)
define(np.log1p, lambda g, out, a: g / (1 + a))
define(np.log2, lambda g, out, a: g / a / LOG_2)
define(np.log10, lambda g, out, a: g / a / LOG_10)


def _over_squared_radius(top: Array, a: Array, b: Array | float) -> Array:
    """Return top / (a² + b²), and 0 at a = b = 0. `hypot` avoids squares that could overflow."""
    radius = np.hypot(a, b)
    return ratio(ratio(top, radius), radius)


# Trigonometric functions. Near |a| = 1, (1 − a)(1 + a) is more precise than 1 − a².
define(np.sin, lambda g, out, a: g * np.cos(a))
define(np.cos, lambda g, out, a: -g * np.sin(a))
define(np.tan, lambda g, out, a: g * (1 + out * out))
define(np.arcsin, lambda g, out, a: g / np.sqrt((1 - a) * (1 + a)))
define(np.arccos, lambda g, out, a: -g / np.sqrt((1 - a) * (1 + a)))
define(
    np.arctan,
    lambda g, out, a: g / (1 + a * a) if _is_complex(a) else _over_squared_radius(g, a, 1),
)
define(np.deg2rad, lambda g, out, a: g * DEGREE)
define(np.radians, lambda g, out, a: g * DEGREE)
define(np.rad2deg, lambda g, out, a: g / DEGREE)
define(np.degrees, lambda g, out, a: g / DEGREE)


def _tanh(g: Array, out: Array, a: Array) -> Array:
    """tanh′ a = 1 − tanh² a = 1 / cosh² a. The last form stays precise when tanh a rounds to ±1."""
    if _is_complex(a):
        return g * (1 - out * out)
    # `g` is a tensor only if this gradient will be differentiated. If not, skip the op's overhead.
    slope = over_cosh_squared if isinstance(g, Tensor) else over_cosh_squared.forward
    return slope(g, a)


define(np.sinh, lambda g, out, a: g * np.cosh(a))
define(np.cosh, lambda g, out, a: g * np.sinh(a))
define(np.tanh, _tanh)
define(np.arcsinh, lambda g, out, a: g / (np.sqrt(1 + a * a) if _is_complex(a) else np.hypot(a, 1)))
define(np.arccosh, lambda g, out, a: g / (np.sqrt(a - 1) * np.sqrt(a + 1)))
define(np.arctanh, lambda g, out, a: g / ((1 - a) * (1 + a)))


def _whole_power(a: Array, n: int) -> Array:
    """Return aⁿ for an integer n ≥ 1 by repeated squaring, which is much faster than `pow`."""
    if n == 1:
        return a
    even = _whole_power(a * a, n // 2)
    return even * a if n % 2 else even


def _power_base(g: Array, out: Array, a: Array, b: Array | complex) -> Array | None:
    """∂(aᵇ)/∂a = b·aᵇ⁻¹. For b = 0 it is 0, even at a = 0, where the formula would give 0·∞.

    The branches are for a small whole b, for any other Python number, and for an array.
    """
    a = a.astype(out.dtype, copy=False)
    if type(b) is int and 2 <= b <= 16:
        return g * b * _whole_power(a, b - 1)
    if isinstance(b, int | float | complex):
        return None if b == 0 else g * b * (a if b == 2 else a ** (b - 1))
    return g * b * a ** np.where((a == 0) & (b == 0), 1, b.astype(out.dtype, copy=False) - 1)


def _power_exponent(g: Array, out: Array, a: Array, b: Array) -> Array:
    """∂(aᵇ)/∂b = aᵇ·log a. At a = 0, log a is replaced by log 1 = 0, to avoid 0·∞."""
    if isinstance(a, int | float | complex) and _is_complex(out):
        return g * out * cmath.log(a or 1)
    if isinstance(a, int | float):
        return g * out * (math.log(a or 1) if a >= 0 else math.nan)
    return cast(Array, g * out * np.log(a.astype(out.dtype, copy=False) + (a == 0)))


define(np.power, _power_base, _power_exponent)
define(np.float_power, _power_base, _power_exponent)


# Polar coordinates: hypot(a, b) = √(a² + b²), and arctan2(a, b) is the angle with tangent a / b.
define_symmetric(np.hypot, lambda g, out, a, b: g * ratio(a, out))
define(
    np.arctan2,
    lambda g, out, a, b: g * _over_squared_radius(b, a, b),
    lambda g, out, a, b: -g * _over_squared_radius(a, a, b),
)


def _log_odds(out: Array, a: Array, b: Array) -> Array:
    """Return a − b, or −∞ if both are −∞, so that two terms of probability 0 get no gradient."""
    return a - np.where(out == -np.inf, 0, b)


# For out = log(eᵃ + eᵇ), ∂out/∂a = eᵃ / (eᵃ + eᵇ) = σ(a − b). `logaddexp2` is the same in base 2.
define_symmetric(np.logaddexp, lambda g, out, a, b: g * sigmoid(_log_odds(out, a, b)))
define_symmetric(np.logaddexp2, lambda g, out, a, b: g * sigmoid(LOG_2 * _log_odds(out, a, b)))


def _max_or_min(g: Array, out: Array, a: Array, b: Array) -> Array:
    """The gradient for `a`: all of `g` where `a` was chosen, half at a tie, and otherwise 0."""
    return only_where(b != out, g) + only_where(a == b, 0.5 * g)


for _ufunc in (np.maximum, np.minimum, np.fmax, np.fmin):
    define_symmetric(_ufunc, _max_or_min, selects=True)


@implements(np.sinc)  # `np.sinc` of a tensor runs this op
@primitive(elementwise=True)  # makes the function an op; `@sinc.vjp` attaches its rule
def sinc(a: Array) -> Array:
    """sinc a = sin(πa) / (πa). It is no ufunc, so this shows the general way to write an op."""
    return np.sinc(a)


@sinc.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """sinc′ a = (cos πa − sinc a) / a. Near 0 that loses its digits, so use the Taylor series.

    With t = πa, the series is π·t·Σ (−1)ᵏ·2k·t²ᵏ⁻² / (2k + 1)!, summed over k ≥ 1.
    """
    near = np.abs(a) < 0.3
    t = math.pi * np.where(near, a, 0)
    square, series = t * t, 0.0
    for k in range(9, 0, -1):  # nine terms, by Horner's rule
        series = series * square + (-1) ** k * 2 * k / math.factorial(2 * k + 1)
    far = (np.cos(math.pi * a) - out) / np.where(near, 1, a)
    return g * np.where(near, math.pi * t * series, far)
