"""Numerical helpers on raw arrays: fast sums along axes, and flushing tiny floats to zero."""

import functools

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minigrad.arrays.types import Array, Axes


def unbroadcast(grad: Array, shape: tuple[int, ...], name: str) -> Array:
    """Sum `grad` over the axes along which an argument of `shape` was broadcast.

    Broadcasting copies an entry to many places, so its gradient is the sum over those places.
    `name` is the op's name, for the error if the shapes do not fit.
    """
    if not shape:
        return grad.sum()
    added = grad.ndim - len(shape)
    axes = list(range(added))
    for axis, length in enumerate(shape, start=added):
        if added < 0 or length not in (1, grad.shape[axis]):
            raise ValueError(f"a rule of {name} gave shape {grad.shape} for an argument of {shape}")
        if length != grad.shape[axis]:
            axes.append(axis)
    return sum_over(grad, tuple(axes), keepdims=True).reshape(shape)


def sum_over(a: Array, axis: Axes, keepdims: bool) -> Array:
    """`a.sum(axis)`, with a faster path for a short last axis, such as the 3 of points in space.

    NumPy's own sum is slow there, since it restarts its inner loop for each short row.
    """
    if type(a) is np.ndarray and a.size > 1000 and 1 < a.shape[-1] < 8 and a.dtype.char in "fd":
        axes, last = () if axis is None else normalize_axis_tuple(axis, a.ndim), a.ndim - 1
        if axes == (last,):
            total: Array = functools.reduce(np.add, [a[..., i] for i in range(a.shape[-1])])
            return total[..., None] if keepdims else total
        if axes and last not in axes and a.flags.c_contiguous:
            total = np.einsum(a, range(a.ndim), [i for i in range(a.ndim) if i not in axes])
            return np.expand_dims(total, axes) if keepdims else total
    return a.sum(axis=axis, keepdims=keepdims)


def flushed(a: Array) -> Array:
    """Return `a` with its tiny entries set to 0: those below 5e-29 in float32.

    This keeps subnormal floats out of training. A CPU multiplies them about 15 times more slowly,
    and NumPy has no switch that flushes them to 0. They arise wherever something decays: a dead
    unit's running averages, a vanishing gradient, the classes that a confident network rules out.

    The threshold is 2³² times the smallest normal float, so that products with other small numbers
    stay normal too. float16 has no room for such a margin, and is returned unchanged.
    """
    if a.dtype.itemsize < 4:
        return a
    return a * (abs(a) > float(np.finfo(a.dtype).tiny) * 2.0**32)
