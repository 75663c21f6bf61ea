"""Turning what users pass (lists, lists of tensors, axes) into what ops compute with."""

from typing import Any

import numpy as np

from minigrad import backend
from minigrad.backend import Array
from minigrad.dispatch import implements
from minigrad.engine import Tensor, raw


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor)


@implements(np.asarray)
def operand(value: Any, like: Any = None) -> Array:
    """A list as an array on the device of `like`, or as a tensor if it holds tensors."""
    if not isinstance(value, list | tuple):
        return value
    if _holds_tensor(value):
        return np.stack([operand(item, like) for item in value])
    return backend.asarray(value, backend.device_of(raw(like)))


def operands(*values: Any) -> list[Array]:
    """`operand` for each argument of one function, on the device of the arrays among them."""
    like = next((v for v in values if backend.is_array(raw(v))), None)
    return [operand(value, like) for value in values]


def reduced_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """An `axis` argument (None, an integer or several) as non-negative axes."""
    if axis is None or ndim == 0:
        return tuple(range(ndim))
    return tuple(np.lib.array_utils.normalize_axis_tuple(axis, ndim))


def with_axes_kept(value: Array, shape: tuple[int, ...], axis: Any) -> Array:
    """The result of reducing an array of `shape`, reshaped as `keepdims=True` would leave it."""
    axes = reduced_axes(axis, len(shape))
    return value.reshape([1 if i in axes else n for i, n in enumerate(shape)])
