"""Sorting, statistics and interpolation, all composed from other ops: there is no rule here."""

from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import Tensor, raw
from minigrad.core.dispatch import implements, unsupported
from minigrad.ops.operands import (
    along,
    arrays,
    divide_or_zero,
    is_tracked,
    module_of,
    reduced_axes,
    reduced_last,
    with_axes_kept,
)


@implements(np.sort)
def sort(a: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    """Always stable: tied entries keep their order, and each gets the gradient of its place."""
    return np.take_along_axis(a, np.argsort(raw(a), axis, kind="stable"), axis)


@implements(np.quantile)
def quantile(
    a: Array, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    if method != "linear" or is_tracked(q):
        raise unsupported("np.quantile", "a tracked q" if is_tracked(q) else f"method={method!r}")
    levels = devices.asarray(raw(q), "cpu")
    ordered = sort(reduced_last(a if a.dtype.kind == "f" else a.astype(float), axis))
    if not ((levels >= 0) & (levels <= 1)).all() or ordered.shape[-1] == 0:
        raise ValueError("a quantile needs q in [0, 1] and at least one entry")
    results, last = [], ordered[..., -1]
    for place in (levels.ravel() * (ordered.shape[-1] - 1)).tolist():
        below, share = int(place), place % 1
        value = ordered[..., below]
        if share:
            value = (1 - share) * value + share * ordered[..., below + 1]
        value = np.where(np.isnan(last), last, value)  # NaN sorts last, and spoils the result
        results.append(with_axes_kept(value, a.shape, axis) if keepdims else value)
    return np.stack(results).reshape(levels.shape + results[0].shape)


@implements(np.percentile)
def percentile(
    a: Array, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    return quantile(a, np.divide(q, 100), axis, method=method, keepdims=keepdims)


@implements(np.median)
def median(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return quantile(a, 0.5, axis, keepdims=keepdims)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Array:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = arrays(a, weights)
    if weights.shape != a.shape:
        axes = reduced_axes(axis, a.ndim)
        if weights.shape != tuple(a.shape[i] for i in axes):
            raise ValueError(f"weights of {weights.shape} do not fit axis {axis} of {a.shape}")
        shape = [n if i in axes else 1 for i, n in enumerate(a.shape)]
        weights = weights.transpose(np.argsort(axes).tolist()).reshape(shape)
    return np.sum(a * weights, axis, keepdims=keepdims) / np.sum(weights, axis, keepdims=keepdims)


@implements(np.cov)
def cov(
    m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Array:
    parts = arrays(m) if y is None else arrays(m, y)
    if any(part.ndim > 2 for part in parts):
        raise ValueError("np.cov takes vectors or matrices")
    rows = np.vstack([part if rowvar else part.T for part in parts])
    centred = rows - rows.mean(axis=1, keepdims=True)
    freedom = max(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return np.squeeze(centred @ centred.T / freedom)


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Array:
    covariance = np.atleast_2d(cov(x, y, rowvar))
    spread = np.sqrt(np.diagonal(covariance))
    return np.squeeze(covariance / np.outer(spread, spread))


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    y, x = arrays(y, dx if x is None else x)
    if x.ndim == 1:
        x = x.reshape((-1,) + (1,) * (y.ndim - 1 - axis % y.ndim))
        widths = np.diff(x, axis=0)
    else:
        widths = np.diff(x, axis=axis) if x.ndim else x
    heights = y[along(axis, y.ndim, np.s_[1:])] + y[along(axis, y.ndim, np.s_[:-1])]
    return (widths * heights).sum(axis=axis) / 2


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Array:
    """At a knot the slope is that of the segment to its right; at the last, that to its left."""
    x, xp, fp = arrays(x, xp, fp)
    if xp.ndim != 1 or xp.shape != fp.shape or xp.size == 0:
        raise ValueError(f"xp and fp must be vectors of one length, not {xp.shape} and {fp.shape}")
    end = np.minimum(np.searchsorted(raw(xp), raw(x), side="right"), len(xp) - 1)
    start = np.maximum(end - 1, 0)
    slope = divide_or_zero(fp[end] - fp[start], xp[end] - xp[start])
    inside = fp[start] + slope * (x - xp[start])
    inside = np.where(x < xp[0], fp[0] if left is None else left, inside)
    return np.where(x > xp[-1], fp[-1] if right is None else right, inside)


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, axis: int = 0
) -> Array:
    start, stop = np.broadcast_arrays(*arrays(start, stop))
    dtype = np.result_type(start, stop, 1.0)
    shares = Tensor(module_of(start).linspace(0, 1, num, endpoint, dtype=dtype))
    shares = shares.reshape((num,) + (1,) * start.ndim)
    return np.moveaxis((1 - shares) * start + shares * stop, 0, axis)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Array:
    """By Horner's rule, from the coefficient of the highest power."""
    p, x = arrays(p, x)
    value = np.zeros_like(x)
    for coefficient in p:
        value = value * x + coefficient
    return value
