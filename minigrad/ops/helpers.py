"""What the ops share: preparing their arguments and axes, and pieces for derivative rules.

The pieces keep a rule right at kinks, at any scale and at low precision. At a kink, such as that of
|x| or ‖x‖ at 0, the first derivative is 0 by convention. The second is NaN, since no convention is
right: with 0, the second derivative of |x|² would come out as 0.
"""

import math
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike

from minigrad.arrays import Array, Axes, devices
from minigrad.arrays.devices import module_of, operand
from minigrad.core import Tensor, primitive, raw
from minigrad.core.sums import widened

# ------------------------------------------------------------------------------- arguments and axes


def operands(*values: Any) -> list[Array]:
    """Convert the lists among a function's arguments to arrays, on the device of the others.

    Numbers, arrays and tensors pass through.
    """
    like = next((v for v in values if devices.is_array(raw(v))), None)
    return [operand(value, like) for value in values]


def arrays(*values: Any) -> list[Array]:
    """Like `operands`, but also make numbers 0-d arrays, of a dtype that widens no other."""
    items = operands(*values)
    given = [item for item in items if devices.is_array(raw(item))]
    if len(given) == len(items):
        return items
    module, dtypes = module_of(given[0] if given else None), {item.dtype for item in given}
    return [
        v if devices.is_array(raw(v)) else module.asarray(v, np.result_type(v, *dtypes))
        for v in items
    ]


def along(axis: int, ndim: int, index: Any) -> tuple[Any, ...]:
    """Return the index tuple that applies `index` to one axis and leaves the others whole."""
    return (*[slice(None)] * normalize_axis_index(axis, ndim), index)


def reduced_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """Convert an `axis` argument (None, an integer or several) to a tuple of non-negative axes."""
    if axis is None or ndim == 0:
        return tuple(range(ndim))
    if type(axis) is int:
        return (normalize_axis_index(axis, ndim),)
    return tuple(normalize_axis_tuple(axis, ndim))


def reduced_last(a: Array, axis: Any) -> Array:
    """Move the axes that `axis` names to the end of `a`, and merge them into one."""
    axes = reduced_axes(axis, a.ndim)
    kept = [i for i in range(a.ndim) if i not in axes]
    size = math.prod(a.shape[i] for i in axes)
    return a.transpose([*kept, *axes]).reshape([*(a.shape[i] for i in kept), size])


def with_axes_kept(value: Array, shape: tuple[int, ...], axis: Any) -> Array:
    """Reshape `value`, a reduction of an array of `shape`, as `keepdims=True` would leave it."""
    axes = reduced_axes(axis, len(shape))
    return value.reshape([1 if i in axes else n for i, n in enumerate(shape)])


# --------------------------------------------------------------------------------- derivative rules


@primitive(elementwise=True)
def sign(a: Array) -> Array:
    """The derivative of |a|. Unlike `np.sign`, its own derivative at 0 is NaN."""
    return np.sign(a)


sign.vjp(lambda g, out, a: np.where(a == 0, np.nan * g, 0))


@primitive(elementwise=True)
def ratio(a: Array, length: Array) -> Array:
    """Return a / length, or 0 where the length is 0."""
    return cast(Array, a * (length != 0) / (length + (length == 0)))


ratio.vjp(0)(lambda g, out, a, length: g / length)
ratio.vjp(1)(lambda g, out, a, length: -g / length * out)


def length(a: Array, axis: Axes, p: float) -> Array:
    """Return the p-norm (Σ|a|ᵖ)^(1/p) along `axis`, which is kept with size 1."""
    return (np.square(a) if p == 2 else abs(a) ** p).sum(axis=axis, keepdims=True) ** (1 / p)


def direction(a: Array, axis: Axes, p: float = 2) -> Array:
    """Return a / ‖a‖ₚ along `axis`, or 0 for a zero vector.

    The result does not depend on the scale of `a`, so first rescale it to keep the powers in range.
    """
    if a.size == 0:
        return a
    scale = (np.max if p > 0 else np.min)(abs(raw(a)), axis=axis, keepdims=True)
    a = widened(a) / (scale + (scale == 0))
    return cast(Array, ratio(a, length(a, axis, p)))


def in_range(a: Array) -> Array:
    """Return a mask of the entries that are finite, and neither subnormal nor 0."""
    return cast(Array, np.isfinite(a) & (abs(a) >= np.finfo(a.dtype).tiny))


def only_where(keep: Array, g: Array) -> Array:
    """Return `g`, with 0 where `keep` is false. A product would not do, since ∞·0 is NaN."""
    return np.where(keep, g, 0) if isinstance(g, Tensor) else devices.masked(g, keep)


def nan_where(undefined: ArrayLike, grad: Array) -> Array:
    """Return `grad`, with NaN where `undefined`. It multiplies, so forward mode gets NaN too."""
    return grad * np.where(undefined, np.nan, 1).astype(grad.dtype)


@primitive
def with_value(formula: Array, value: Array) -> Array:
    """Return `value`, with the derivative of `formula`, which equals it up to rounding or ∞."""
    return value.copy()


with_value.vjp(lambda g, out, formula, value: g)
