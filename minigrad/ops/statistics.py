"""Sorting, statistics, and functions of sampled curves, composed from other differentiable ops.

They follow NumPy's formulas, so that they give NumPy's values, and need no rules of their own.
"""

import warnings
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from minigrad.arrays import Array, Axes, HostArray, Shape, devices
from minigrad.arrays.devices import module_of
from minigrad.core import implements, is_tracked, raw
from minigrad.guards.custom import unsupported
from minigrad.guards.views import array_if_0d, scalar_if_0d
from minigrad.ops.helpers import (
    along,
    arrays,
    operands,
    ratio,
    reduced_axes,
    reduced_last,
    with_value,
)
from minigrad.ops.indexing import gather, gather_along_axis
from minigrad.ops.linalg import least_squares
from minigrad.ops.shapes import moveaxis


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
    """Always stable. The gradient of each sorted position goes to the entry that was put there."""
    return gather_along_axis(a, _stable_order(raw(a), axis), axis)


@implements(np.partition)
def partition(a: Array, kth: Shape, axis: int | None = -1) -> Array:
    """Gather by the ranks of NumPy's result, since `argpartition` may give another order."""
    ranks = np.argsort(np.argsort(np.partition(raw(a), kth, axis), axis, kind="stable"), axis)
    return gather_along_axis(sort(a, axis), ranks, axis)


def _ordered(a: Array, axis: Axes, keepdims: bool) -> Array:
    """Return the entries to reduce, sorted along a new first axis. One NaN makes them all NaN."""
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


# ------------------------------------------------------------------------------------------- curves
# Functions known at sample points: slopes, integrals, interpolation and polynomial fits.


def _parabola(f: Array, steps: Array, point: int) -> Array:
    """Fit a parabola to each three consecutive values of `f`, spaced by `steps`.

    Return its slope at the first, second or third of them, for `point` 0, 1 or 2.
    """
    left, right = steps[:-1], steps[1:]
    t = (-left, 0, right)[point]
    return (
        (2 * t - right) / (left * (left + right)) * f[:-2]
        + (right - left - 2 * t) / (left * right) * f[1:-1]
        + (2 * t + left) / (right * (left + right)) * f[2:]
    )


def _slopes(f: Array, x: Array, edge_order: int) -> Array:
    """Return `np.gradient` along the first axis. `x` is one spacing, or each point's coordinate."""
    if not 0 < edge_order < min(len(f), 3) or x.shape not in ((), f.shape[:1]):
        raise ValueError(
            "np.gradient needs edge_order 1 or 2, more points than that, and as spacing a number "
            f"or a coordinate for each point: got {edge_order}, {len(f)} and shape {x.shape}"
        )
    steps = np.diff(x) if x.ndim else np.ones_like(raw(x), shape=len(f) - 1)
    steps, unit = steps.reshape((-1,) + (1,) * (f.ndim - 1)), 1 if x.ndim else x
    inner = _parabola(f, steps, 1) if x.ndim else (f[2:] - f[:-2]) / 2
    if edge_order == 1:
        first, last = (f[1:2] - f[0]) / steps[0], (f[-1:] - f[-2]) / steps[-1]
    else:
        first, last = _parabola(f[:3], steps[:2], 0), _parabola(f[-3:], steps[-2:], 2)
    return cast(Array, np.concatenate([first, inner, last]) / unit)


@implements(np.gradient)
def gradient(
    f: ArrayLike, *varargs: ArrayLike, axis: Axes = None, edge_order: int = 1
) -> Array | tuple[Array, ...]:
    f, *spacings = (
        a if a.dtype.kind == "f" else a.astype(float) for a in arrays(f, *varargs or [1])
    )
    axes = normalize_axis_tuple(range(f.ndim) if axis is None else axis, f.ndim)
    if len(spacings) == 1 and spacings[0].ndim == 0:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"np.gradient takes one spacing, or one for each of {len(axes)} axes")
    results = [
        _slopes(f.swapaxes(0, i), x, edge_order).swapaxes(0, i).astype(f.dtype, copy=False).copy()
        for i, x in zip(axes, spacings, strict=True)
    ]
    return results[0] if len(results) == 1 else tuple(results)


@implements(np.trapezoid)
def trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1
) -> Array:
    y, x = arrays(y, dx if x is None else x)
    if x.ndim == 1:
        x = x.reshape((-1,) + (1,) * (y.ndim - 1 - axis % y.ndim))
        widths: Array = np.diff(x, axis=0)
    else:
        widths = np.diff(x, axis=axis) if x.ndim else x
    heights = y[along(axis, y.ndim, np.s_[1:])] + y[along(axis, y.ndim, np.s_[:-1])]
    return (widths * heights / 2).sum(axis=axis)


@implements(np.interp)
@np.errstate(invalid="ignore", over="ignore")
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
) -> Array:
    """At a knot, the derivative is that of the segment to its right (left, at the last knot)."""
    x, xp, fp = (a.astype(float, copy=False) for a in arrays(x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or xp.size == 0:
        raise ValueError(f"xp and fp must be vectors of one length, not {xp.shape} and {fp.shape}")
    end = np.minimum(np.searchsorted(raw(xp), raw(x), side="right"), len(xp) - 1)
    x0, x1, f0, f1 = (gather(a, i) for a in (xp, fp) for i in (np.maximum(end - 1, 0), end))
    slope = ratio(f1 - f0, x1 - x0)
    line = f0 + slope * (x - x0)
    # NumPy's value is exact at a knot, and starts from the other end if one is infinite.
    value = np.where(np.isnan(line), f1 + slope * (x - x1), line)
    value = np.where((x == x0) | ((f0 == f1) & (x == x)), f0, value)
    line = with_value(line, raw(np.where(x == x1, f1, value)))
    line = np.where(x < xp[0], fp[0] if left is None else left, line)
    return scalar_if_0d(np.where(x > xp[-1], fp[-1] if right is None else right, line))


@implements(np.linspace)
def linspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, *, axis: int = 0
) -> Array:
    if num < 0:
        raise ValueError(f"the number of samples cannot be negative, got {num}")
    start, stop = arrays(start, stop)
    dtype = np.result_type(start.dtype, stop.dtype, 1.0)
    start, stop = np.broadcast_arrays(start.astype(dtype), stop.astype(dtype))
    steps = module_of(start).arange(num, dtype=dtype).reshape((num,) + (1,) * start.ndim)
    line = steps * ((stop - start) / max(num - bool(endpoint), 1)) + start
    if endpoint and num > 1:
        line = np.concatenate([line[:-1], stop[None]])
    return cast(Array, np.moveaxis(line, 0, axis))


@implements(np.logspace)
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    *,
    axis: int = 0,
) -> Array:
    start, stop, base = np.broadcast_arrays(*arrays(start, stop, base))
    return cast(Array, np.moveaxis(base ** linspace(start, stop, num, endpoint), 0, axis))


@implements(np.polyval)
def polyval(p: ArrayLike, x: ArrayLike) -> Array:
    """Evaluate by Horner's rule. `p` starts with the coefficient of the highest power."""
    p, x = arrays(p, x)
    value = np.zeros_like(x)
    for coefficient in p:
        value = value * x + coefficient
    return value


@implements(np.vander)
def vander(x: Array, N: int | None = None, increasing: bool = False) -> Array:
    if x.ndim != 1:
        raise ValueError(f"np.vander takes a vector, not shape {x.shape}")
    n = len(x) if N is None else N
    factors = np.where(module_of(x).arange(n) == 0, np.int64(1), x[:, None])
    powers = np.cumprod(factors, axis=1)
    return powers if increasing else powers[:, ::-1].copy()


@implements(np.polyfit)
def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike | None = None,
    cov: bool | str = False,
) -> Any:
    """Solve least squares on the Vandermonde matrix of `x`, with each column scaled to length 1."""
    x, y, w = (a + 0.0 for a in arrays(x, y, 1.0 if w is None else w))
    if deg < 0 or x.ndim != 1 or y.shape[:1] != x.shape or w.shape not in ((), x.shape):
        raise ValueError("np.polyfit needs deg >= 0, and x, y and w of one length")
    rcond = len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    powers = np.vander(x, int(deg) + 1) * w[..., None]
    scale = np.linalg.norm(powers, axis=0)
    fit, squares, rank, s = least_squares(powers / scale, (y.T * w).T, rcond)
    fit = (fit.T / scale).T
    if full:
        return fit, squares, rank, s, rcond
    if devices.surely(rank <= deg):
        warnings.warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=4)
    if not cov:
        return fit
    if cov != "unscaled" and len(x) <= len(fit):
        raise ValueError("to scale the covariance, np.polyfit needs more points than coefficients")
    inverse = np.linalg.pinv(powers / scale, 0) / scale[:, None]
    spread = (inverse @ inverse.T).reshape((len(fit), len(fit)) + (1,) * (y.ndim - 1))
    return fit, spread if cov == "unscaled" else spread * squares / (len(x) - len(fit))
