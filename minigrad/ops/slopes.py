"""What rules share, so that they hold at kinks, at any scale and at low precision.

At a kink, such as that of |x| or ‖x‖ at 0, the first derivative is 0 by convention. The second is
NaN, since no convention is right: with 0, that of |x|² would come out as 0.
"""

from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, Axes, devices
from minigrad.core import Tensor, primitive, raw
from minigrad.core.sums import widened


@primitive(elementwise=True)
def sign(a: Array) -> Array:
    """The slope of |a|."""
    return np.sign(a)


sign.vjp(lambda g, out, a: np.where(a == 0, np.nan * g, 0))


@primitive(elementwise=True)
def ratio(a: Array, length: Array) -> Array:
    """a / length, and 0 where the length is 0."""
    return cast(Array, a * (length != 0) / (length + (length == 0)))


ratio.vjp(0)(lambda g, out, a, length: g / length)
ratio.vjp(1)(lambda g, out, a, length: -g / length * out)


def length(a: Array, axis: Axes, p: float) -> Array:
    """(Σ|a|ᵖ)^(1/p) along `axis`, which is kept."""
    return (np.square(a) if p == 2 else abs(a) ** p).sum(axis=axis, keepdims=True) ** (1 / p)


def direction(a: Array, axis: Axes, p: float = 2) -> Array:
    """a / ‖a‖ₚ. It does not depend on a's scale, so take one at which no power leaves the range."""
    if a.size == 0:
        return a
    scale = (np.max if p > 0 else np.min)(abs(raw(a)), axis=axis, keepdims=True)
    a = widened(a) / (scale + (scale == 0))
    return cast(Array, ratio(a, length(a, axis, p)))


def in_range(a: Array) -> Array:
    """Where a result has neither overflowed, nor shrunk to a subnormal or to 0."""
    return cast(Array, np.isfinite(a) & (abs(a) >= np.finfo(a.dtype).tiny))


def only_where(keep: Array, g: Array) -> Array:
    """`g`, with 0 where `keep` is false. Not a product, as `g` may be ∞ there, and ∞·0 is NaN."""
    return np.where(keep, g, 0) if isinstance(g, Tensor) else devices.masked(g, keep)


def nan_where(undefined: ArrayLike, grad: Array) -> Array:
    """`grad`, with NaN where there is no derivative. A product, so forward mode gets NaN too."""
    return grad * np.where(undefined, np.nan, 1).astype(grad.dtype)


@primitive
def with_value(formula: Array, value: Array) -> Array:
    """`value`, with the derivative of a formula that equals it but for rounding or infinities."""
    return value.copy()


with_value.vjp(lambda g, out, formula, value: g)
