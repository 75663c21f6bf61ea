"""Ops that move entries around without changing them. Each rule moves the gradient back."""

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad import backend
from minigrad.backend import Array
from minigrad.dispatch import implements
from minigrad.engine import primitive
from minigrad.ops.operands import operands


def _outline(a: Array) -> Array:
    """A stand-in with the shape of `a` and no memory, on which NumPy works out a new shape."""
    return np.broadcast_to(False, a.shape)


@primitive
def reshaped(a: Array, shape: Any) -> Array:
    return a.reshape(shape)


reshaped.vjp(lambda g, out, a, shape: g.reshape(a.shape))


@implements(np.reshape)
def reshape(a: Array, shape: Any, order: str = "C") -> Array:
    shape = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)
    if order == "F":
        return reshaped(a.T, shape[::-1]).T
    if order != "C":
        raise ValueError(f'tensors are reshaped in order "C" or "F", not {order!r}')
    return reshaped(a, shape)


@implements(np.ravel)
def ravel(a: Array, order: str = "C") -> Array:
    return reshape(a, a.size, order)


@implements(np.expand_dims)
def expand_dims(a: Array, axis: Any) -> Array:
    return reshaped(a, np.expand_dims(_outline(a), axis).shape)


@implements(np.squeeze)
def squeeze(a: Array, axis: Any = None) -> Array:
    return reshaped(a, np.squeeze(_outline(a), axis).shape)


@primitive
def transposed(a: Array, axes: tuple[int, ...]) -> Array:
    return a.transpose(axes)


transposed.vjp(lambda g, out, a, axes: g.transpose([axes.index(i) for i in range(len(axes))]))


@implements(np.transpose)
def transpose(a: Array, axes: Any = None) -> Array:
    if axes is None:
        return transposed(a, tuple(reversed(range(a.ndim))))
    return transposed(a, normalize_axis_tuple(axes, a.ndim))


@implements(np.swapaxes)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    axes = list(range(a.ndim))
    i, j = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[i], axes[j] = j, i
    return transposed(a, tuple(axes))


@implements(np.moveaxis)
def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    # An array whose axis i has length i shows where each axis ends up.
    return transposed(a, np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


@primitive
def broadcast(a: Array, shape: Any) -> Array:
    return np.broadcast_to(a, shape)


broadcast.vjp(lambda g, out, a, shape: g)  # the engine sums it back


@implements(np.broadcast_to)
def broadcast_to(array: Array, shape: Any) -> Array:
    return broadcast(array, (shape,) if isinstance(shape, int) else tuple(shape))


@primitive
def joined(axis: int, *arrays: Array) -> Array:
    return np.concatenate(arrays, axis=axis)


@joined.vjps
def _(g: Array, out: Array, wanted: Any, axis: int, *arrays: Array) -> Any:
    edges = [0, *itertools.accumulate(a.shape[axis] for a in arrays)]
    before = (slice(None),) * (axis % g.ndim)
    return {at: g[(*before, slice(edges[at - 1], edges[at]))] for at in wanted}


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0) -> Array:
    if axis is None:
        return joined(0, *[np.ravel(a) for a in operands(*arrays)])
    return joined(axis, *operands(*arrays))


@primitive
def stacked(axis: int, *arrays: Array) -> Array:
    device = next((backend.device_of(a) for a in arrays if backend.is_array(a)), "cpu")
    dtype = np.result_type(*arrays)  # numbers take the type of the arrays beside them
    arrays = tuple(a if backend.is_array(a) else backend.asarray(a, device, dtype) for a in arrays)
    return np.stack(arrays, axis=axis)


@stacked.vjps
def _(g: Array, out: Array, wanted: Any, axis: int, *arrays: Array) -> Any:
    before = (slice(None),) * (axis % g.ndim)
    return {at: g[(*before, at - 1)] for at in wanted}


@implements(np.stack)
def stack(arrays: Any, axis: int = 0) -> Array:
    return stacked(axis, *operands(*arrays))
