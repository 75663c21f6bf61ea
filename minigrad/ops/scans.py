"""Running sums and products, and differences. The rules hold at zeros too."""

import functools

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, Axes, devices
from minigrad.arrays.types import Function
from minigrad.core import Tensor, implements, primitive
from minigrad.guards.views import scalar_if_0d
from minigrad.ops.operands import along, arrays, reduced_last, with_axes_kept
from minigrad.ops.slopes import in_range


@primitive
def running_sum(a: Array, axis: int) -> Array:
    return np.cumsum(a, axis)


running_sum.vjp(lambda g, out, a, axis: np.flip(running_sum(np.flip(g, axis), axis), axis))


@primitive
def running_product(a: Array) -> Array:
    """Along the last axis."""
    return np.cumprod(a, -1)


def _delayed(products: Array) -> Array:
    """From the products up to each entry, those of the entries before it."""
    return np.concatenate([np.ones_like(products[..., :1]), products[..., :-1]], axis=-1)


@running_product.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """(a₀⋯aᵢ₋₁)·sᵢ, where sᵢ = gᵢ + aᵢ₊₁·sᵢ₊₁. Each round doubles the number of terms in s."""
    span, links = 1, a[..., 1:]  # linksᵢ is the product of the `span` entries after i
    while span < a.shape[-1]:
        g = np.concatenate([g[..., :-span] + links * g[..., span:], g[..., -span:]], axis=-1)
        span, links = 2 * span, links[..., :-span] * links[..., span:]
    return _delayed(out) * g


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
    """Along the first axis: combine neighbours, scan those pairs, and fill in the rest."""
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
    return a.prod(axis=-1, keepdims=True)


def product_of_others(a: Array) -> Array:
    """For each entry, the product of those before it and those after it along the last axis."""
    after = np.flip(_delayed(running_product(np.flip(a, -1))), -1)
    return _delayed(running_product(a)) * after


@product.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    # Dividing is quicker, but needs every partial product in range, and its own slope cancels.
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
