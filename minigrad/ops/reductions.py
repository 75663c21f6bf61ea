"""Sums, extremes and moments along axes."""

import builtins
import math
from collections.abc import Callable
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import Array, Axes
from minigrad.arrays.summing import sum_over
from minigrad.arrays.types import Function
from minigrad.core import Primitive, implements, primitive, raw
from minigrad.core.sums import widened
from minigrad.guards.views import scalar_if_0d
from minigrad.ops.operands import reduced_axes, with_axes_kept
from minigrad.ops.slopes import direction, only_where

_SMALL = 16384  # entries


def without_axes(kept: Array, axis: Axes, keepdims: bool) -> Array:
    """The result of a reduction that kept its axes, in the shape that `keepdims` asks for."""
    if keepdims:
        return kept
    axes = reduced_axes(axis, kept.ndim)
    return scalar_if_0d(kept.reshape([n for i, n in enumerate(kept.shape) if i not in axes]))


@primitive
def summed(a: Array, axis: Axes, keepdims: bool) -> Array:
    return sum_over(a, axis, keepdims)


@summed.vjp
def _(g: Array, out: Array, a: Array, axis: Axes, keepdims: bool) -> Array:
    g = g if axis is None else with_axes_kept(g, a.shape, axis)
    if type(g) in (np.ndarray, np.float64, np.float32) and a.size <= _SMALL:
        spread = np.empty(a.shape, g.dtype)  # quicker to make than a view, and to compute with
        spread[...] = g
        return spread
    return np.broadcast_to(g, a.shape)


@implements(np.sum)
def sum(
    a: Array, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Array:
    if dtype is None:
        return summed(a, axis, keepdims)
    return summed(a.astype(dtype, copy=False), axis, keepdims).astype(dtype, copy=False)


def _count(a: Array, axis: Axes) -> int:
    if axis is None:
        return a.size
    return math.prod(a.shape[i] for i in reduced_axes(axis, a.ndim))


@implements(np.mean)
def mean(
    a: Array, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Array:
    if dtype is None and a.dtype == np.float16:  # the sum alone could overflow
        return mean(a, axis, np.float32, keepdims=keepdims).astype(np.float16)
    if dtype is None and a.dtype.kind not in "fc":
        dtype = float
    total = sum(a, axis, dtype, keepdims=keepdims)
    return (widened(total) / _count(a, axis)).astype(total.dtype, copy=False)


def _centred(a: Array, axis: Axes) -> Array:
    """Twice, as the first mean's rounding error can be as large as the spread."""
    a = widened(a)
    for _ in range(2):
        a = a - a.sum(axis=axis, keepdims=True) / builtins.max(_count(a, axis), 1)
    return a


def _per_freedom(a: Array, axis: Axes, ddof: float) -> float:
    freedom = _count(a, axis) - ddof
    return 1 / freedom if freedom > 0 else math.nan


@primitive
def variance(a: Array, axis: Axes, ddof: float) -> Array:
    return a.var(axis=axis, ddof=ddof, keepdims=True)


@variance.vjp
def _(g: Array, out: Array, a: Array, axis: Axes, ddof: float) -> Array:
    return g * (2 * _per_freedom(a, axis, ddof)) * _centred(a, axis)


@primitive
def deviation(a: Array, axis: Axes, ddof: float) -> Array:
    return a.std(axis=axis, ddof=ddof, keepdims=True)


@deviation.vjp
def _(g: Array, out: Array, a: Array, axis: Axes, ddof: float) -> Array | None:
    """A norm of the centred values, so it is flat where they are all equal."""
    if _count(a, axis) == 1:
        return None
    return g * math.sqrt(_per_freedom(a, axis, ddof)) * direction(_centred(a, axis), axis)


def _spread(op: Primitive) -> Callable[..., Array]:
    def function(
        a: Array,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Array:
        a = a if dtype is None else a.astype(dtype)
        return without_axes(op(a, axis, float(ddof)), axis, keepdims)

    return function


implements(np.var)(_spread(variance))
implements(np.std)(_spread(deviation))


@primitive(selects=True)
def extreme(a: Array, pick: Function, axis: Axes, keepdims: bool) -> Array:
    return cast(Array, pick(a, axis=axis, keepdims=keepdims))


@extreme.vjp
def _(g: Array, out: Array, a: Array, pick: Function, axis: Axes, keepdims: bool) -> Array:
    """Tied entries share the gradient equally."""
    chosen = (a == with_axes_kept(out, a.shape, axis)) | np.isnan(a)
    ties = chosen.sum(axis=axis, keepdims=True)
    g = with_axes_kept(g, a.shape, axis)
    return only_where(chosen, g / ties.astype(g.dtype))


@implements(np.max, np.amax)
def max(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return extreme(a, np.max, axis, keepdims)


@implements(np.min, np.amin)
def min(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return extreme(a, np.min, axis, keepdims)


@implements(np.ptp)
def ptp(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


@implements(np.trace)
def trace(
    a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> Array:
    return sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.nansum)
def nansum(
    a: Array, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Array:
    return sum(np.where(np.isnan(a), a.dtype.type(0), a), axis, dtype, keepdims=keepdims)


@implements(np.nanmean)
def nanmean(
    a: Array, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Array:
    if a.dtype.kind != "f":
        return mean(a, axis, dtype, keepdims=keepdims)
    total = nansum(a, axis, dtype, keepdims=keepdims)
    present: Array = (~np.isnan(a)).sum(axis=axis, keepdims=keepdims)
    return (total / present).astype(total.dtype)


def _spread_skipping_nan(root: bool) -> Callable[..., Array]:
    def function(
        a: Array,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Array:
        a = a.astype(dtype or (a.dtype if a.dtype.kind == "f" else float), copy=False)
        known, centred = ~np.isnan(a), widened(a)
        count = known.sum(axis=axis, keepdims=True).astype(centred.dtype)
        for _ in range(2):  # see `_centred`
            total = np.where(known, centred, 0).sum(axis=axis, keepdims=True)
            centred = np.where(known, centred - total / np.maximum(count, 1), 0)
        freedom = np.where(count > ddof, count - ddof, math.nan)
        axes = reduced_axes(axis, a.ndim)
        if root:  # as a norm, which is flat where the values are all equal
            spread = np.linalg.vector_norm(centred, axis=axes, keepdims=True) / np.sqrt(freedom)
            spread = np.where(count > 1, spread, raw(spread))  # one value alone has no kink
        else:
            spread = np.square(centred).sum(axis=axis, keepdims=True) / freedom
        return without_axes(spread.astype(a.dtype, copy=False), axis, keepdims)

    return function


implements(np.nanvar)(_spread_skipping_nan(root=False))
implements(np.nanstd)(_spread_skipping_nan(root=True))


def _skipping_nan(pick: Function, never_picked: float) -> Function:
    def function(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
        if a.dtype.kind != "f":
            return cast(Array, pick(a, axis, keepdims=keepdims))
        missing = np.isnan(a)
        out = pick(np.where(missing, never_picked, a), axis, keepdims=keepdims)
        return scalar_if_0d(np.where(missing.all(axis=axis, keepdims=keepdims), math.nan, out))

    return function


implements(np.nanmax)(_skipping_nan(max, -math.inf))
implements(np.nanmin)(_skipping_nan(min, math.inf))
