"""Arithmetic and other functions that act on each entry alone.

Each definition names a NumPy ufunc and gives one rule per argument. A rule gets the gradient `g` of
the result, the result `out` and the arguments, and returns `g` times the local derivative.
"""

import cmath
import math
from typing import cast

import numpy as np

from minigrad.arrays import Array
from minigrad.core import Primitive, Rule, Tensor, implements, primitive
from minigrad.ops.slopes import only_where, ratio, sign
from minigrad.ops.special import over_cosh_squared, sigmoid

LOG_2, LOG_10, DEGREE = math.log(2), math.log(10), math.pi / 180


def _complex(a: Array) -> bool:
    """A few rules have another form for complex values: see `complex_numbers.py`."""
    return a.dtype.kind == "c"


def define(ufunc: np.ufunc, *rules: Rule | None, selects: bool = False) -> None:
    """None stands for a derivative that we lack."""
    op = Primitive(ufunc, elementwise=True, selects=selects)
    op.rules.update({position: rule for position, rule in enumerate(rules) if rule})
    implements(ufunc)(op.__call__)  # Python calls a method sooner than an object


def define_symmetric(ufunc: np.ufunc, rule: Rule, selects: bool = False) -> None:
    """For f(a, b) = f(b, a), where one rule serves both arguments."""
    define(ufunc, rule, lambda g, out, a, b: rule(g, out, b, a), selects=selects)


define(np.add, lambda g, out, a, b: g, lambda g, out, a, b: g)
define(np.subtract, lambda g, out, a, b: g, lambda g, out, a, b: -g)
define(np.multiply, lambda g, out, a, b: g * b, lambda g, out, a, b: g * a)
define(np.divide, lambda g, out, a, b: g / b, lambda g, out, a, b: -g / b * out)
define(np.remainder, lambda g, out, a, b: g, lambda g, out, a, b: -g * (a // b))
define(np.fmod, lambda g, out, a, b: g, lambda g, out, a, b: g * np.rint((out - a) / b))
define(np.negative, lambda g, out, a: -g)
define(np.positive, lambda g, out, a: g)
define(np.conjugate, lambda g, out, a: g.conj())
define(np.reciprocal, lambda g, out, a: -g * out * out)
define(np.square, lambda g, out, a: 2 * g * a)
define(np.sqrt, lambda g, out, a: 0.5 * g / out)
define(np.cbrt, lambda g, out, a: g / (3 * out * out))
define(np.absolute, lambda g, out, a: ratio(g, out) * a.conj() if _complex(a) else g * sign(a))
define(np.fabs, lambda g, out, a: g * sign(a))
define(np.copysign, lambda g, out, a, b: g * sign(a) * np.sign(out), lambda g, out, a, b: None)

define(np.heaviside, lambda g, out, a, b: None, lambda g, out, a, b: np.where(a == 0, g, 0))

define(np.exp, lambda g, out, a: g * out)
define(np.exp2, lambda g, out, a: g * out * LOG_2)
define(np.expm1, lambda g, out, a: g * np.exp(a))
define(np.log, lambda g, out, a: g / a)
define(np.log1p, lambda g, out, a: g / (1 + a))
define(np.log2, lambda g, out, a: g / a / LOG_2)
define(np.log10, lambda g, out, a: g / a / LOG_10)

define(np.sin, lambda g, out, a: g * np.cos(a))
define(np.cos, lambda g, out, a: -g * np.sin(a))
define(np.tan, lambda g, out, a: g * (1 + out * out))
define(np.arcsin, lambda g, out, a: g / np.sqrt((1 - a) * (1 + a)))
define(np.arccos, lambda g, out, a: -g / np.sqrt((1 - a) * (1 + a)))
define(
    np.arctan, lambda g, out, a: g / (1 + a * a) if _complex(a) else _over_squared_radius(g, a, 1)
)
define(np.deg2rad, lambda g, out, a: g * DEGREE)
define(np.radians, lambda g, out, a: g * DEGREE)
define(np.rad2deg, lambda g, out, a: g / DEGREE)
define(np.degrees, lambda g, out, a: g / DEGREE)


def _tanh(g: Array, out: Array, a: Array) -> Array:
    if _complex(a):
        return g * (1 - out * out)
    slope = over_cosh_squared if isinstance(g, Tensor) else over_cosh_squared.forward
    return slope(g, a)


define(np.sinh, lambda g, out, a: g * np.cosh(a))
define(np.cosh, lambda g, out, a: g * np.sinh(a))
define(np.tanh, _tanh)
define(np.arcsinh, lambda g, out, a: g / (np.sqrt(1 + a * a) if _complex(a) else np.hypot(a, 1)))
define(np.arccosh, lambda g, out, a: g / (np.sqrt(a - 1) * np.sqrt(a + 1)))
define(np.arctanh, lambda g, out, a: g / ((1 - a) * (1 + a)))


def _whole_power(a: Array, n: int) -> Array:
    """aⁿ for n ≥ 1, by repeated squaring. A product is many times quicker than `pow`."""
    if n == 1:
        return a
    even = _whole_power(a * a, n // 2)
    return even * a if n % 2 else even


def _power_base(g: Array, out: Array, a: Array, b: Array | complex) -> Array | None:
    """b·a^(b−1). For a⁰ this is 0 everywhere, where the formula would give 0·∞ at a = 0."""
    a = a.astype(out.dtype, copy=False)
    if type(b) is int and 2 <= b <= 16:
        return g * b * _whole_power(a, b - 1)
    if isinstance(b, int | float | complex):
        return None if b == 0 else g * b * (a if b == 2 else a ** (b - 1))
    return g * b * a ** np.where((a == 0) & (b == 0), 1, b.astype(out.dtype, copy=False) - 1)


def _power_exponent(g: Array, out: Array, a: Array, b: Array) -> Array:
    """a^b·log a, taken as 0 at a = 0."""
    if isinstance(a, int | float | complex) and _complex(out):
        return g * out * cmath.log(a or 1)
    if isinstance(a, int | float):
        return g * out * (math.log(a or 1) if a >= 0 else math.nan)
    return cast(Array, g * out * np.log(a.astype(out.dtype, copy=False) + (a == 0)))


define(np.power, _power_base, _power_exponent)
define(np.float_power, _power_base, _power_exponent)


def _over_squared_radius(top: Array, a: Array, b: Array | float) -> Array:
    """top / (a² + b²), without forming the squares. 0 at the origin."""
    radius = np.hypot(a, b)
    return ratio(ratio(top, radius), radius)


define_symmetric(np.hypot, lambda g, out, a, b: g * ratio(a, out))
define(
    np.arctan2,
    lambda g, out, a, b: g * _over_squared_radius(b, a, b),
    lambda g, out, a, b: -g * _over_squared_radius(a, a, b),
)


def _lead(out: Array, a: Array, b: Array) -> Array:
    """a − b, taking −∞ − (−∞) as −∞, so that two impossible events get no gradient."""
    return a - np.where(out == -np.inf, 0, b)


define_symmetric(np.logaddexp, lambda g, out, a, b: g * sigmoid(_lead(out, a, b)))
define_symmetric(np.logaddexp2, lambda g, out, a, b: g * sigmoid(LOG_2 * _lead(out, a, b)))


def _winner(g: Array, out: Array, a: Array, b: Array) -> Array:
    """None of `g` where `b` was chosen, half of it at a tie, and otherwise all."""
    return only_where(b != out, g) + only_where(a == b, 0.5 * g)


for _ufunc in (np.maximum, np.minimum, np.fmax, np.fmin):
    define_symmetric(_ufunc, _winner, selects=True)


@implements(np.sinc)
@primitive(elementwise=True)
def sinc(a: Array) -> Array:
    return np.sinc(a)


@sinc.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """(cos πa − sinc a) / a. That cancels near 0, where its Taylor series takes over."""
    near = np.abs(a) < 0.3
    t = math.pi * np.where(near, a, 0)
    square, series = t * t, 0.0
    for k in range(9, 0, -1):  # Horner's rule for Σ (−1)ᵏ 2k t²ᵏ⁻² / (2k + 1)!
        series = series * square + (-1) ** k * 2 * k / math.factorial(2 * k + 1)
    far = (np.cos(math.pi * a) - out) / np.where(near, 1, a)
    return g * np.where(near, math.pi * t * series, far)
