"""Reductions along axes (sums, moments, extremes and products), and their cumulative versions."""

import builtins
import functools
import math
from collections.abc import Callable
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, Axes, devices
from minigrad.arrays.numerics import sum_over
from minigrad.arrays.types import Function
from minigrad.core import Primitive, Tensor, implements, primitive, raw
from minigrad.core.sums import widened
from minigrad.guards.views import scalar_if_0d
from minigrad.ops.helpers import (
    along,
    arrays,
    direction,
    in_range,
    only_where,
    reduced_axes,
    reduced_last,
    with_axes_kept,
)

_SMALL = 16384  # up to this many entries, the gradient of a sum is a real array, not a view


def without_axes(kept: Array, axis: Axes, keepdims: bool) -> Array:
    """Drop the reduced axes, of size 1, from a reduction's result, unless `keepdims` is set."""
    if keepdims:
        return kept
    axes = reduced_axes(axis, kept.ndim)
    return scalar_if_0d(kept.reshape([n for i, n in enumerate(kept.shape) if i not in axes]))


@primitive
def summed(a: Array, axis: Axes, keepdims: bool) -> Array:
    return sum_over(a, axis, keepdims)


@summed.vjp
def _(g: Array, out: Array, a: Array, axis: Axes, keepdims: bool) -> Array:
    """Every term of a sum gets the sum's gradient, so broadcast `g` along the summed axes."""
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
    """Return how many entries are reduced into each result."""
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
    """Subtract the mean twice: the first mean's rounding error can be as large as the spread."""
    a = widened(a)
    for _ in range(2):
        a = a - a.sum(axis=axis, keepdims=True) / builtins.max(_count(a, axis), 1)
    return a


def _inverse_dof(a: Array, axis: Axes, ddof: float) -> float:
    """Return 1 / (n − ddof), or NaN if there are no degrees of freedom."""
    freedom = _count(a, axis) - ddof
    return 1 / freedom if freedom > 0 else math.nan


@primitive
def variance(a: Array, axis: Axes, ddof: float) -> Array:
    return a.var(axis=axis, ddof=ddof, keepdims=True)


@variance.vjp
def _(g: Array, out: Array, a: Array, axis: Axes, ddof: float) -> Array:
    return g * (2 * _inverse_dof(a, axis, ddof)) * _centred(a, axis)


@primitive
def deviation(a: Array, axis: Axes, ddof: float) -> Array:
    return a.std(axis=axis, ddof=ddof, keepdims=True)


@deviation.vjp
def _(g: Array, out: Array, a: Array, axis: Axes, ddof: float) -> Array | None:
    """The standard deviation is ‖a − mean‖ / √(n − ddof). As for a norm, the gradient at 0 is 0."""
    if _count(a, axis) == 1:
        return None
    return g * math.sqrt(_inverse_dof(a, axis, ddof)) * direction(_centred(a, axis), axis)


def _spread(op: Primitive) -> Callable[..., Array]:
    """Give `variance` or `deviation` the arguments of `np.var` and `np.std`."""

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
    """The maximum or minimum along `axis`: `pick` is `np.max` or `np.min`."""
    return cast(Array, pick(a, axis=axis, keepdims=keepdims))


@extreme.vjp
def _(g: Array, out: Array, a: Array, pick: Function, axis: Axes, keepdims: bool) -> Array:
    """The gradient goes to the entry that was picked. Tied entries share it equally."""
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
    """Return the implementation of `np.nanstd` if `root` is set, and otherwise of `np.nanvar`."""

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
        if root:  # as a norm, whose gradient is 0 where the values are all equal
            spread = np.linalg.vector_norm(centred, axis=axes, keepdims=True) / np.sqrt(freedom)
            spread = np.where(count > 1, spread, raw(spread))  # constant for a single value
        else:
            spread = np.square(centred).sum(axis=axis, keepdims=True) / freedom
        return without_axes(spread.astype(a.dtype, copy=False), axis, keepdims)

    return function


implements(np.nanvar)(_spread_skipping_nan(root=False))
implements(np.nanstd)(_spread_skipping_nan(root=True))


def _skipping_nan(pick: Function, never_picked: float) -> Function:
    """Make `max` or `min` ignore NaN, by replacing it with `never_picked`, which is ∓∞."""

    def function(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
        if a.dtype.kind != "f":
            return cast(Array, pick(a, axis, keepdims=keepdims))
        missing = np.isnan(a)
        out = pick(np.where(missing, never_picked, a), axis, keepdims=keepdims)
        return scalar_if_0d(np.where(missing.all(axis=axis, keepdims=keepdims), math.nan, out))

    return function


implements(np.nanmax)(_skipping_nan(max, -math.inf))
implements(np.nanmin)(_skipping_nan(min, math.inf))


# -------------------------------------------------------------------------------------------- scans
# Cumulative sums and products, and differences. The rules hold even where a factor is 0.


@primitive
def running_sum(a: Array, axis: int) -> Array:
    return np.cumsum(a, axis)


running_sum.vjp(lambda g, out, a, axis: np.flip(running_sum(np.flip(g, axis), axis), axis))


@primitive
def running_product(a: Array) -> Array:
    """The cumulative product along the last axis."""
    return np.cumprod(a, -1)


def _exclusive(products: Array) -> Array:
    """Shift cumulative products by one, so that entry i is a₀⋯aᵢ₋₁ and entry 0 is 1."""
    return np.concatenate([np.ones_like(products[..., :1]), products[..., :-1]], axis=-1)


@running_product.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """The gradient of aᵢ is (a₀⋯aᵢ₋₁)·sᵢ, where sᵢ = gᵢ + aᵢ₊₁·sᵢ₊₁. It needs no division.

    A parallel scan solves the recurrence in place of `g`: each round doubles the terms in each sᵢ.
    """
    span, links = 1, a[..., 1:]  # linksᵢ is the product of the `span` entries after i
    while span < a.shape[-1]:
        g = np.concatenate([g[..., :-span] + links * g[..., span:], g[..., -span:]], axis=-1)
        span, links = 2 * span, links[..., :-span] * links[..., span:]
    return _exclusive(out) * g


def _scan_input(a: Array, axis: int | None, dtype: DTypeLike | None) -> tuple[Array, int]:
    a = a if dtype is None else a.astype(dtype)
    return (a.ravel(), 0) if axis is None or a.ndim == 0 else (a, axis)


@implements(np.cumsum)
def cumsum(a: Array, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
    return running_sum(*_scan_input(a, axis, dtype))


@implements(np.cumprod)
def cumprod(a: Array, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
    a, axis = _scan_input(a, axis, dtype)
    out = running_product(a.swapaxes(axis, -1))
    return out if axis % a.ndim == a.ndim - 1 else out.swapaxes(axis, -1).copy()  # in C order


def _cumulative(
    scan: Function,
    identity: int,
    x: Array,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Array:
    """`np.cumulative_sum` or `np.cumulative_prod`. `include_initial` prepends the `identity`."""
    if axis is None and x.ndim > 1:
        raise ValueError("an array with more than one axis needs axis=")
    out: Array = scan(np.atleast_1d(x), axis or 0, dtype)
    if not include_initial:
        return out
    widths = [(int(i == (axis or 0) % out.ndim), 0) for i in range(out.ndim)]
    return np.pad(out, widths, constant_values=identity)


if hasattr(np, "cumulative_sum"):  # new in NumPy 2.1
    implements(np.cumulative_sum)(functools.partial(_cumulative, cumsum, 0))
    implements(np.cumulative_prod)(functools.partial(_cumulative, cumprod, 1))


def _running(combine: np.ufunc, a: Array) -> Array:
    """Return `combine.accumulate(a)` along the first axis, by a parallel prefix scan.

    Combine neighbours in pairs, scan the pairs to get the odd entries, and fill in the even ones.
    """
    if len(a) < 2:
        return a
    odd = _running(combine, combine(a[:-1:2], a[1::2]))
    even = np.concatenate([a[:1], combine(odd[: (len(a) - 1) // 2], a[2::2])])
    pairs = np.stack([even[: len(odd)], odd], axis=1).reshape((2 * len(odd), *a.shape[1:]))
    return np.concatenate([pairs, even[len(odd) :]])


for _ufunc in (np.logaddexp, np.logaddexp2, np.maximum, np.minimum):
    implements(_ufunc.accumulate)(
        lambda array, axis=0, f=_ufunc: (
            _running(f, array.swapaxes(0, axis)).swapaxes(0, axis).copy()
        )
    )


@primitive
def product(a: Array) -> Array:
    """The product along the last axis, which is kept with size 1."""
    return a.prod(axis=-1, keepdims=True)


def product_of_others(a: Array) -> Array:
    """Return, for each entry, the product of all others along the last axis, without dividing."""
    after = np.flip(_exclusive(running_product(np.flip(a, -1))), -1)
    return _exclusive(running_product(a)) * after


@product.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    # out / a is faster, but wrong if a partial product is 0, underflows or overflows. Its own
    # derivative loses precision, so it is not used when the gradient will be differentiated.
    quick = not isinstance(g, Tensor) and devices.surely(in_range(running_product(a)))
    return g * (out / a if quick else product_of_others(a))


@implements(np.prod)
def prod(
    a: Array, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Array:
    out = product(reduced_last(a if dtype is None else a.astype(dtype), axis)).squeeze(-1)
    return scalar_if_0d(with_axes_kept(out, a.shape, axis) if keepdims else out)


@implements(np.diff)
def diff(
    a: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Array:
    if n < 0:
        raise ValueError(f"the order of a difference cannot be negative, got {n}")
    parts = arrays(*[part for part in (prepend, a, append) if part is not None])
    a = parts[prepend is not None]
    if n and len(parts) > 1:
        edge = list(a.shape)
        edge[axis] = 1
        a = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(n):
        later, earlier = a[along(axis, a.ndim, np.s_[1:])], a[along(axis, a.ndim, np.s_[:-1])]
        a = later != earlier if a.dtype == bool else later - earlier
    return a
