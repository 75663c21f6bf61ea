"""Sorting and statistics, composed from other ops by NumPy's own formulas."""

from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, Axes, HostArray, Shape, devices
from minigrad.core import implements, is_tracked, raw
from minigrad.guards.unsupported import unsupported
from minigrad.guards.views import array_if_0d, scalar_if_0d
from minigrad.ops.indexing import gather_along_axis
from minigrad.ops.operands import arrays, operands, reduced_axes, reduced_last
from minigrad.ops.shapes import moveaxis
from minigrad.ops.slopes import with_value


def _stable_order(a: Array, axis: int | None) -> Array:
    """A stable `argsort`. NumPy vectorises only the unstable one, which differs only at ties."""
    if type(a) is not np.ndarray or axis is None or a.dtype.kind != "f" or a.size < 1000:
        return np.argsort(a, axis, kind="stable")
    rows = cast(HostArray, a).swapaxes(axis, -1)
    ordered, order = np.sort(rows), np.argsort(rows)
    tied = ~(ordered[..., :-1] < ordered[..., 1:]).all(axis=-1)  # a NaN counts as a tie
    order[tied] = np.argsort(rows[tied], kind="stable")
    return np.ascontiguousarray(order.swapaxes(axis, -1))


@implements(np.sort)
def sort(
    a: Array, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Array:
    """Always stable: tied entries keep their order, and each gets the gradient of its place."""
    return gather_along_axis(a, _stable_order(raw(a), axis), axis)


@implements(np.partition)
def partition(a: Array, kth: Shape, axis: int | None = -1) -> Array:
    """`argpartition` may order the two sides otherwise, so match NumPy's result by rank."""
    ranks = np.argsort(np.argsort(np.partition(raw(a), kth, axis), axis, kind="stable"), axis)
    return gather_along_axis(sort(a, axis), ranks, axis)


def _ordered(a: Array, axis: Axes, keepdims: bool) -> Array:
    """The entries to be reduced, sorted along a new first axis. One NaN makes all of them NaN."""
    ordered = sort(reduced_last(a, axis))
    if ordered.shape[-1] == 0:
        raise ValueError("a median or quantile needs at least one entry")
    if not devices.surely(~(has_nan := np.isnan(raw(ordered)[..., -1:]))):
        ordered = np.where(has_nan, ordered[..., -1:], ordered)
    ordered = moveaxis(ordered, -1, 0)
    return np.expand_dims(ordered, [i + 1 for i in reduced_axes(axis, a.ndim) if keepdims])


@implements(np.quantile)
def quantile(
    a: Array, q: ArrayLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    if method != "linear" or is_tracked(q):
        raise unsupported("np.quantile", "a tracked q" if is_tracked(q) else f"method={method!r}")
    q = q if isinstance(q, int | float) else devices.asarray(raw(q), "cpu")
    dtype = np.quantile(np.zeros(1, a.dtype), q).dtype  # NumPy checks q, too
    ordered = _ordered(a, axis, keepdims).astype(dtype)
    results = []
    for place in (np.ravel(q) * (len(ordered) - 1.0)).tolist():
        below, above = ordered[int(place)], ordered[min(int(place) + 1, len(ordered) - 1)]
        gap, share = above - below, place % 1 or 0
        results.append(below + gap * share if share < 0.5 else above - gap * (1 - share))
    return scalar_if_0d(np.stack(results).reshape(np.shape(q) + ordered.shape[1:]))


@implements(np.percentile)
def percentile(
    a: Array, q: ArrayLike, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    q = q / 100 if isinstance(q, int | float) else np.divide(q, 100)
    return quantile(a, q, axis, method=method, keepdims=keepdims)


@implements(np.median)
def median(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    ordered = _ordered(a, axis, keepdims)
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1].mean(axis=0)
    return array_if_0d(middle) if keepdims else middle


@implements(np.average)
def average(
    a: ArrayLike, axis: Axes = None, weights: ArrayLike | None = None, *, keepdims: bool = False
) -> Array:
    if weights is None:
        return arrays(a)[0].mean(axis, keepdims=keepdims)
    a, weights = arrays(a, weights)
    dtype = np.result_type(a.dtype, weights.dtype, a.dtype if a.dtype.kind == "f" else float)
    a, weights = a.astype(dtype, copy=False), weights.astype(dtype, copy=False)
    if weights.shape != a.shape:
        axes = reduced_axes(axis, a.ndim)
        if weights.shape != tuple(a.shape[i] for i in axes):
            raise ValueError(f"weights of {weights.shape} do not fit axis {axis} of {a.shape}")
        shape = [n if i in axes else 1 for i, n in enumerate(a.shape)]
        weights = weights.transpose(np.argsort(axes).tolist()).reshape(shape)
    return cast(
        Array,
        np.sum(a * weights, axis, keepdims=keepdims) / np.sum(weights, axis, keepdims=keepdims),
    )


@implements(np.cov)
def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> Array:
    parts = arrays(m) if y is None else arrays(m, y)
    if any(part.ndim > 2 for part in parts):
        raise ValueError("np.cov takes vectors or matrices")
    rows = np.vstack([part if rowvar else part.T for part in parts]).astype(float)
    centred = rows - rows.mean(axis=1, keepdims=True)
    freedom = max(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return cast(Array, np.squeeze(centred @ centred.T / freedom))


@implements(np.corrcoef)
def corrcoef(x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True) -> Array:
    covariance = np.atleast_2d(cov(x, y, rowvar))
    spread = np.sqrt(np.diagonal(covariance))
    found = np.squeeze(covariance / spread[:, None] / spread)
    return cast(Array, with_value(found, np.clip(raw(found), -1, 1)))


@implements(np.bincount)
def bincount(x: ArrayLike, weights: ArrayLike | None = None, minlength: int = 0) -> Array:
    x, weights = operands(x, weights)
    counts = np.bincount(raw(x), minlength=minlength)
    if weights is None:
        return counts
    if weights.shape != x.shape:
        raise ValueError(f"np.bincount got {x.shape} bins, but weights of shape {weights.shape}")
    totals = np.zeros_like(weights, float, shape=counts.shape)
    np.add.at(totals, raw(x).astype(np.intp), weights)
    return totals
