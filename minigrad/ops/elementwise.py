"""Arithmetic and other functions that act on each entry alone.

Each definition names a NumPy ufunc and gives one rule per argument. A rule gets the gradient `g` of
the result, the result `out` and the arguments, and returns `g` times the local derivative.
"""

import math
from typing import Any

import numpy as np

from minigrad import backend
from minigrad.backend import Array
from minigrad.dispatch import implements
from minigrad.engine import Primitive, Rule, Tensor, primitive, raw
from minigrad.ops.operands import operands


def define(ufunc: Any, *rules: Rule, selects: bool = False) -> Primitive:
    op = Primitive(ufunc, elementwise=True, selects=selects)
    op.rules.update(enumerate(rules))
    return implements(ufunc)(op)


define(np.add, lambda g, out, a, b: g, lambda g, out, a, b: g)
define(np.subtract, lambda g, out, a, b: g, lambda g, out, a, b: -g)
define(np.multiply, lambda g, out, a, b: g * b, lambda g, out, a, b: g * a)
define(np.divide, lambda g, out, a, b: g / b, lambda g, out, a, b: -g * out / b)
define(np.remainder, lambda g, out, a, b: g, lambda g, out, a, b: -g * (a // b))
define(np.negative, lambda g, out, a: -g)
define(np.positive, lambda g, out, a: g)
define(np.reciprocal, lambda g, out, a: -g * out * out)
define(np.square, lambda g, out, a: 2 * g * a)
define(np.sqrt, lambda g, out, a: 0.5 * g / out)
define(np.absolute, lambda g, out, a: g * np.sign(a))  # 0 at 0

define(np.exp, lambda g, out, a: g * out)
define(np.expm1, lambda g, out, a: g * np.exp(a))
define(np.log, lambda g, out, a: g / a)
define(np.log1p, lambda g, out, a: g / (1 + a))
define(np.log2, lambda g, out, a: g / (a * math.log(2)))

define(np.sin, lambda g, out, a: g * np.cos(a))
define(np.cos, lambda g, out, a: -g * np.sin(a))
define(np.tanh, lambda g, out, a: g * (1 - out * out))


def _power_base(g: Array, out: Array, a: Array, b: Array) -> Array:
    """b·a^(b−1). For a⁰ this is 0 everywhere, where the formula would give 0·∞ at a = 0."""
    if isinstance(b, int | float):
        return None if b == 0 else g * b * (a if b == 2 else a ** (b - 1))
    return g * b * a ** np.where((a == 0) & (b == 0), 1, b * 1.0 - 1)


def _power_exponent(g: Array, out: Array, a: Array, b: Array) -> Array:
    """a^b·log a, taken as 0 at a = 0."""
    if isinstance(a, int | float) and a >= 0:
        return g * out * math.log(a or 1)
    return g * out * np.log(a + (a == 0))


define(np.power, _power_base, _power_exponent)


def _winner(g: Array, out: Array, a: Array, b: Array) -> Array:
    """All of `g` where `a` was chosen, and half of it at a tie."""
    return np.where(a == b, 0.5 * g, np.where(a == out, g, 0))


define(np.maximum, _winner, lambda g, out, a, b: _winner(g, out, b, a), selects=True)
define(np.minimum, _winner, lambda g, out, a, b: _winner(g, out, b, a), selects=True)


@primitive(selects=True)
def select(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)


select.vjp(1)(lambda g, out, condition, a, b: np.where(condition, g, 0))
select.vjp(2)(lambda g, out, condition, a, b: np.where(condition, 0, g))


@implements(np.where)
def where(condition: Any, *branches: Any) -> Array:
    """`a` where the condition holds and `b` elsewhere. The other branch leaks no NaN."""
    condition, *choices = operands(condition, *branches)
    if not choices:
        return np.nonzero(raw(condition))
    if isinstance(condition, Tensor):
        condition = condition.detach()
    return select(condition, *choices)


@implements(np.clip)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Array:
    """Entries on a bound keep their whole gradient, as in PyTorch."""
    a, low, high = operands(a, min if a_min is None else a_min, max if a_max is None else a_max)
    if low is not None:
        a = np.where(a < low, low, a)
    return a if high is None else np.where(a > high, high, a)


@primitive
def convert(a: Array, dtype: Any) -> Array:
    return a.astype(dtype)


convert.vjp(lambda g, out, a, dtype: g)  # the engine restores the dtype


@implements(np.astype)
def astype(x: Tensor, dtype: Any, copy: bool = True) -> Array:
    """Rounding to integers or booleans is piecewise constant, so that result is not tracked."""
    if not copy and x.dtype == dtype:
        return x
    return convert(x.detach() if np.dtype(dtype).kind in "biu" else x, dtype)


@implements(np.copy)
def copy(a: Tensor) -> Array:
    return identity(a)


@primitive
def identity(a: Array) -> Array:
    return a.copy()


identity.vjp(lambda g, out, a: g)


@primitive
def transfer(a: Array, device: str) -> Array:
    return backend.asarray(a, device)


transfer.vjp(lambda g, out, a, device: transfer(g, backend.device_of(raw(a))))


@implements(backend.asarray)
def to(x: Tensor, device: str) -> Array:
    return x if x.device == device else transfer(x, device)
