"""Sums, extremes and moments along axes."""

import builtins
import math
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.core import implements, primitive
from minigrad.ops.operands import divide_or_zero, reduced_axes, with_axes_kept


@primitive
def summed(a: Array, axis: Any, keepdims: bool) -> Array:
    return a.sum(axis=axis, keepdims=keepdims)


@summed.vjp
def _(g: Array, out: Array, a: Array, axis: Any, keepdims: bool) -> Array:
    return np.broadcast_to(g if axis is None else with_axes_kept(g, a.shape, axis), a.shape)


@implements(np.sum)
def sum(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    if dtype is None:
        return summed(a, axis, keepdims)
    return summed(a.astype(dtype, copy=False), axis, keepdims).astype(dtype, copy=False)


def _count(a: Array, axis: Any) -> int:
    return math.prod(a.shape[i] for i in reduced_axes(axis, a.ndim))


@implements(np.mean)
def mean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    if dtype is None and a.dtype == np.float16:  # the sum alone could overflow
        return mean(a, axis, np.float32, keepdims=keepdims).astype(np.float16)
    return sum(a, axis, dtype, keepdims=keepdims) / _count(a, axis)


@implements(np.var)
def var(
    a: Array, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Array:
    centred = a - mean(a, axis, dtype, keepdims=True)
    freedom = builtins.max(_count(a, axis) - float(ddof), 0)
    return sum(np.square(centred), axis, dtype, keepdims=keepdims) / freedom


@primitive(elementwise=True)
def root_flat_at_zero(a: Array) -> Array:
    """√a for a sum of squares a. At 0 it takes the subgradient 0, as |x| does."""
    return np.sqrt(a)


root_flat_at_zero.vjp(lambda g, out, a: divide_or_zero(0.5 * g, out))


@implements(np.std)
def std(
    a: Array, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Array:
    return root_flat_at_zero(var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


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


@implements(np.ptp)
def ptp(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


@implements(np.trace)
def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.nansum)
def nansum(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return sum(np.where(np.isnan(a), 0, a), axis, dtype, keepdims=keepdims)


@implements(np.nanmean)
def nanmean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    total = nansum(a, axis, dtype, keepdims=keepdims)
    return total / (~np.isnan(a)).sum(axis=axis, keepdims=keepdims).astype(total.dtype)


def _skipping_nan(pick: Any, never_picked: float) -> Any:
    def function(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
        if a.dtype.kind != "f":
            return pick(a, axis, keepdims=keepdims)
        missing = np.isnan(a)
        out = pick(np.where(missing, never_picked, a), axis, keepdims=keepdims)
        return np.where(missing.all(axis=axis, keepdims=keepdims), math.nan, out)

    return function


implements(np.nanmax)(_skipping_nan(max, -math.inf))
implements(np.nanmin)(_skipping_nan(min, math.inf))
