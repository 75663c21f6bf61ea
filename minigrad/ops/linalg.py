"""Linear systems, determinants and norms. Leading axes are a batch, as in `np.linalg`."""

import math
from collections.abc import Collection
from types import EllipsisType
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, Axes, HostArray, devices
from minigrad.arrays.devices import module_of
from minigrad.core import Tensor, implements, primitive, raw
from minigrad.core.primitive import Gradients
from minigrad.ops.helpers import (
    arrays,
    direction,
    in_range,
    length,
    nan_where,
    reduced_axes,
    sign,
    with_axes_kept,
)
from minigrad.ops.indexing import gather
from minigrad.ops.reductions import product_of_others, without_axes
from minigrad.ops.shapes import moveaxis

Order: TypeAlias = float | str | None  # of a norm


@primitive
def solution(a: Array, b: Array) -> Array:
    """X with AX = B, for `a` of shape (..., n, n) and `b` of shape (..., n, k)."""
    if a.shape[:-2] != b.shape[:-2]:  # CuPy does not broadcast batches
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    with devices.linalg_errors(a):
        return np.linalg.solve(a, b)


@solution.vjps
def _(g: Array, out: Array, wanted: Collection[int], a: Array, b: Array) -> Gradients:
    """The gradient of B is A⁻ᵀG, and that of A is −A⁻ᵀG Xᵀ."""
    for_b = solution(a.mT, g)
    if 0 not in wanted:
        return None, for_b
    if a.ndim == 2:  # one matrix for a whole batch needs one gradient, not a batch of them
        shared = [*range(out.ndim - 2), -1]
        return -np.tensordot(for_b, out, (shared, shared)), for_b
    return -for_b @ out.mT, for_b


@implements(np.linalg.solve)
def solve(a: ArrayLike, b: ArrayLike) -> Array:
    a, b = arrays(a, b)
    return solution(a, b[:, None]).squeeze(-1) if b.ndim == 1 else solution(a, b)


@implements(np.linalg.inv)
@primitive
def inv(a: Array) -> Array:
    with devices.linalg_errors(a):
        return np.linalg.inv(a)


inv.vjp(lambda g, out, a: -out.mT @ g @ out.mT)  # −A⁻ᵀ G A⁻ᵀ


def _spectrum(a: Array) -> Array:
    """Return the singular values, largest first, with shape (..., k, 1) and no gradient."""
    return np.linalg.svd(raw(a), compute_uv=False)[..., None]


def negligible(small: Array, large: Array) -> HostArray:
    """Return a mask of where `small` could be rounding error, given entries of size `large`."""
    return cast(HostArray, abs(small) <= float(np.finfo(large.dtype).eps) ** 0.8 * large)


@primitive
def pseudoinverse(a: Array, rcond: float) -> Array:
    """A⁺, for which singular values up to `rcond` times the largest count as 0."""
    with devices.linalg_errors(a):
        return np.linalg.pinv(a, rcond)


@pseudoinverse.vjp
def _(g: Array, out: Array, a: Array, rcond: float) -> Array:
    """−A⁺ᵀ G A⁺ᵀ, as for `inv`, plus one term each for the null spaces of A and of Aᵀ.

    The products are ordered so that none is larger than `a`.
    """
    if wide := a.shape[-2] < a.shape[-1]:
        g, out, a = g.mT, out.mT, a.mT
    left, right = g.mT @ (out @ out.mT), out.mT @ (out @ g.mT)
    grad = -out.mT @ (g @ out.mT) + left - a @ (out @ left) + right - right @ (out @ a)
    # The formula assumes that the singular values which were cut off are 0. If one of them is not
    # tiny beside one that was kept, the gradient would be wrong, so return NaN.
    s = _spectrum(a)
    kept = s > rcond * s[..., :1, :]
    too_large = kept & ~kept.mT & (s.mT > float(np.finfo(s.dtype).eps) ** 0.5 * s)
    return nan_where(too_large.any(axis=(-2, -1), keepdims=True), grad.mT if wide else grad)


@implements(np.linalg.pinv)
def pinv(
    a: Array,
    rcond: float | None = None,
    hermitian: bool = False,
    *,
    rtol: float | EllipsisType | None = ...,
) -> Array:
    """As in NumPy, `rtol=None` differs from no `rtol`, and `hermitian` reads the lower triangle."""
    if rcond is not None and rtol is not ...:
        raise ValueError("pinv takes rcond or rtol, but not both")
    if rtol is None:
        rtol = max(a.shape[-2:]) * float(np.finfo(np.result_type(a.dtype, 1.0)).eps)
    if rcond is None:
        rcond = 1e-15 if rtol is ... else rtol
    return pseudoinverse(np.tril(a) + np.tril(a, -1).mT if hermitian else a, rcond)


@implements(np.linalg.lstsq)
def least_squares(
    a: ArrayLike, b: ArrayLike, rcond: float | None = None
) -> tuple[Array, Array, Array, Array]:
    """Return x = A⁺b, the sums of squared residuals, the rank and the singular values.

    As in NumPy, it computes in float64, and gives no residuals unless A is tall and of full rank.
    """
    a, b = arrays(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(f"lstsq cannot solve shapes {a.shape} and {b.shape}")
    dtype = np.float32 if a.dtype == b.dtype == np.float32 else float
    a, b, eps = a.astype(float), b.astype(float), np.finfo(float).eps
    rcond = float(eps * max(a.shape) if rcond is None else rcond if 0 < rcond < 1 else eps / 2)
    x, s = pseudoinverse(a, rcond) @ b, np.linalg.svd(a, compute_uv=False)
    rank = (raw(s) > rcond * raw(s)[:1]).sum(dtype=np.int32)
    squares = np.square(b - a @ x).sum(axis=0).reshape(-1)
    if len(a) <= a.shape[1] or not (devices.surely(full := rank == a.shape[1]) or full):
        squares = squares[:0]
    return x.astype(dtype), squares.astype(dtype), rank, s.astype(dtype)


@implements(np.linalg.matrix_power)
def matrix_power(a: Array, n: int) -> Array:
    if n == 0:
        return Tensor(np.linalg.matrix_power(raw(a), 0))
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"matrix_power takes square matrices, not shape {a.shape}")
    if n < 0:
        return matrix_power(inv(a), -n)
    if n == 1:
        return a
    even = matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even


@implements(np.linalg.det)
@primitive
def det(a: Array) -> Array:
    return cast(Array, np.linalg.det(a))


@det.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """g times the cofactor matrix, which equals det(A)·A⁻ᵀ but exists for a singular A too."""
    n = a.shape[-1]
    if n <= 1:
        return np.broadcast_to(g[..., None, None], a.shape)
    if n > 4:
        return g[..., None, None] * cofactors(a)
    # For a small matrix use the definition, signed minors. Its higher derivatives are right even
    # where A is singular.
    i, j = module_of(a).arange(n)[:, None], module_of(a).arange(n - 1)
    others = j + (j >= i)
    minors = gather(a, (..., others[:, None, :, None], others[None, :, None, :]))
    return cast(Array, g[..., None, None] * det(minors) * (1 - 2 * ((i + i.T) % 2)).astype(a.dtype))


@primitive
def cofactors(a: Array) -> Array:
    """The cofactor matrix, as det(A)·A⁻ᵀ where that is finite, and otherwise by the slower SVD.

    The product is accurate even for a nearly singular A, because both factors come from the same LU
    factorisation (Stewart 1998, "On the adjugate matrix").
    """
    determinant = det(a)[..., None, None]
    if devices.surely(in_range(determinant)) and devices.surely_finite(inverse := inv(a)):
        return determinant * inverse.mT
    u, s, vh = np.linalg.svd(a)
    return cast(Array, det(u @ vh)[..., None, None] * (u * product_of_others(s)[..., None, :]) @ vh)


@cofactors.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """⟨G, C⟩·A⁻ᵀ − C Gᵀ A⁻ᵀ, for the cofactor matrix C.

    Near a singular A the two terms cancel and leave only rounding error, so the result is NaN.
    """
    s = _spectrum(a)
    inverse = inv(nan_where(negligible(s[..., -1:, :], s[..., :1, :]), a)).mT
    return (g * out).sum(axis=(-2, -1), keepdims=True) * inverse - out @ g.mT @ inverse


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


@primitive
def sign_and_log(a: Array) -> Array:
    """The sign of det A and log |det A|, stacked along a new first axis."""
    return np.stack(tuple(np.linalg.slogdet(a)))


sign_and_log.vjp(lambda g, out, a: g[1, ..., None, None] * inv(a).mT)


@implements(np.linalg.slogdet)
def slogdet(a: Array) -> SlogdetResult:
    both = sign_and_log(a)
    return SlogdetResult(raw(both)[0].copy(), both[1])


@primitive
def p_norm(a: Array, axis: Axes, p: float) -> Array:
    """(Σ|a|ᵖ)^(1/p) along `axis`, which is kept with size 1."""
    if p == 2 and type(a) is np.ndarray and a.ndim > 1 and axis in (-1, a.ndim - 1):
        return cast(Array, np.sqrt(np.vecdot(a, a))[..., None])  # with no array of squares
    return length(a, axis, p)


@p_norm.vjp
def _(g: Array, out: Array, a: Array, axis: Axes, p: float) -> Array:
    """g·sign(a)·|a / ‖a‖|^(p−1), taken as 0 where a is 0."""
    if p == 2 and a.dtype != np.float16 and devices.surely((raw(out) > 1e-6) & (raw(out) < 1e6)):
        return g / out * a  # far from 0 and ∞, nothing needs rescaling
    unit = direction(a, axis, p)
    if p >= 2:
        return g * unit if p == 2 else g * unit * abs(unit) ** (p - 2)
    return cast(Array, g * sign(unit) * (abs(unit) + (unit == 0)) ** (p - 1))


@implements(np.linalg.vector_norm)
def vector_norm(x: Array, *, axis: Axes = None, keepdims: bool = False, ord: Order = 2) -> Array:
    """The gradient of every norm is 0 at the zero vector."""
    x = x if x.dtype.kind == "f" else x.astype(float)
    if isinstance(ord, str):
        raise ValueError(f"{ord!r} is not a norm of vectors")
    if ord == 0:
        return Tensor((x != 0).astype(x.dtype)).sum(axis, keepdims=keepdims)
    if ord == -math.inf:
        return abs(x).min(axis, keepdims=keepdims)
    if ord == math.inf:  # the sum gives an empty vector the norm 0
        return (np.max if x.size else np.sum)(abs(x), axis, keepdims=keepdims)
    if ord == 1:
        return abs(x).sum(axis, keepdims=keepdims)
    return without_axes(p_norm(x, axis, float(2 if ord is None else ord)), axis, keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Array, *, keepdims: bool = False, ord: Order = "fro") -> Array:
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        sizes: Array = np.linalg.svd(x, compute_uv=False)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = vector_norm(x, axis=-2 if abs(ord) == 1 else -1, ord=1)
    else:
        raise ValueError(f"{ord!r} is not a norm of matrices")
    out = vector_norm(sizes, axis=-1, ord=1 if ord == "nuc" else float(ord) * math.inf)
    return out[..., None, None] if keepdims else out


@implements(np.linalg.norm)
def norm(x: Array, ord: Order = None, axis: Axes = None, keepdims: bool = False) -> Array:
    axes = reduced_axes(axis, x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(f"a norm is taken over one or two axes, not {len(axes)}")
    out = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return with_axes_kept(out, x.shape, axes) if keepdims else out


implements(np.linalg.diagonal)(lambda x, *, offset=0: np.diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, *, offset=0: np.trace(x, offset, -2, -1))
