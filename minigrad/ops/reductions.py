"""Sums, extremes and moments along axes."""

import math
from typing import Any

import numpy as np

from minigrad.backend import Array
from minigrad.dispatch import implements
from minigrad.engine import primitive
from minigrad.ops.operands import reduced_axes, with_axes_kept


@primitive
def summed(a: Array, axis: Any, keepdims: bool) -> Array:
    return a.sum(axis=axis, keepdims=keepdims)


@summed.vjp
def _(g: Array, out: Array, a: Array, axis: Any, keepdims: bool) -> Array:
    return np.broadcast_to(g if axis is None else with_axes_kept(g, a.shape, axis), a.shape)


@implements(np.sum)
def sum(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return summed(a if dtype is None else a.astype(dtype), axis, keepdims)


def _count(a: Array, axis: Any) -> int:
    return math.prod(a.shape[i] for i in reduced_axes(axis, a.ndim))


@implements(np.mean)
def mean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return sum(a, axis, dtype, keepdims=keepdims) / _count(a, axis)


@implements(np.var)
def var(a: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    centred = a - mean(a, axis, keepdims=True)
    return sum(np.square(centred), axis, keepdims=keepdims) / (_count(a, axis) - ddof)


@primitive(elementwise=True)
def root_flat_at_zero(a: Array) -> Array:
    """√a for a sum of squares a. At 0 it takes the subgradient 0, as |x| does."""
    return np.sqrt(a)


root_flat_at_zero.vjp(lambda g, out, a: 0.5 * g * (out != 0) / (out + (out == 0)))


@implements(np.std)
def std(a: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    return root_flat_at_zero(var(a, axis, ddof=ddof, keepdims=keepdims))


@primitive(selects=True)
def extreme(a: Array, pick: Any, axis: Any, keepdims: bool) -> Array:
    return pick(a, axis=axis, keepdims=keepdims)


@extreme.vjp
def _(g: Array, out: Array, a: Array, pick: Any, axis: Any, keepdims: bool) -> Array:
    """Tied entries share the gradient equally."""
    chosen = (a == with_axes_kept(out, a.shape, axis)) | np.isnan(a)
    ties = chosen.sum(axis=axis, keepdims=True).astype(a.dtype)
    return np.where(chosen, with_axes_kept(g, a.shape, axis) / ties, 0)


@implements(np.max, np.amax)
def max(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return extreme(a, np.max, axis, keepdims)


@implements(np.min, np.amin)
def min(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return extreme(a, np.min, axis, keepdims)
