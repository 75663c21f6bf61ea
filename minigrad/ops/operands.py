"""What ops share: turning lists, numbers and axes into what they compute with."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad.arrays import Array, devices
from minigrad.arrays.devices import module_of, operand
from minigrad.core import raw


def operands(*values: Any) -> list[Array]:
    """`operand` for each argument of one function, on the device of the arrays among them."""
    like = next((v for v in values if devices.is_array(raw(v))), None)
    return [operand(value, like) for value in values]


def arrays(*values: Any) -> list[Array]:
    """`operands`, with numbers as 0-d arrays. They do not widen the arrays beside them."""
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
    """The index that applies `index` to one axis and leaves the others whole."""
    return (*[slice(None)] * normalize_axis_index(axis, ndim), index)


def reduced_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """An `axis` argument (None, an integer or several) as non-negative axes."""
    if axis is None or ndim == 0:
        return tuple(range(ndim))
    if type(axis) is int:
        return (normalize_axis_index(axis, ndim),)
    return tuple(normalize_axis_tuple(axis, ndim))


def reduced_last(a: Array, axis: Any) -> Array:
    """`a` with the axes that `axis` names merged into one, which comes last."""
    axes = reduced_axes(axis, a.ndim)
    kept = [i for i in range(a.ndim) if i not in axes]
    length = math.prod(a.shape[i] for i in axes)
    return a.transpose([*kept, *axes]).reshape([*(a.shape[i] for i in kept), length])


def with_axes_kept(value: Array, shape: tuple[int, ...], axis: Any) -> Array:
    """The result of reducing an array of `shape`, reshaped as `keepdims=True` would leave it."""
    axes = reduced_axes(axis, len(shape))
    return value.reshape([1 if i in axes else n for i, n in enumerate(shape)])
