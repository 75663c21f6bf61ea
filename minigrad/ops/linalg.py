"""Linear systems, determinants and norms. Leading axes are a batch, as in `np.linalg`."""

import math
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import Tensor, implements, primitive, raw
from minigrad.ops.operands import arrays, module_of, reduced_axes, with_axes_kept
from minigrad.ops.reductions import root_flat_at_zero
from minigrad.ops.scans import product_of_others


@primitive
def solution(a: Array, b: Array) -> Array:
    if a.shape[:-2] != b.shape[:-2]:  # CuPy does not broadcast batches
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    with devices.linalg_errors(a):
        return np.linalg.solve(a, b)


@solution.vjps
def _(g: Array, out: Array, wanted: Any, a: Array, b: Array) -> Any:
    for_b = solution(a.mT, g)
    return -for_b @ out.mT if 0 in wanted else None, for_b


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Array:
    a, b = arrays(a, b)
    return solution(a, b[:, None]).squeeze(-1) if b.ndim == 1 else solution(a, b)


@implements(np.linalg.inv)
@primitive
def inv(a: Array) -> Array:
    with devices.linalg_errors(a):
        return np.linalg.inv(a)


inv.vjp(lambda g, out, a: -out.mT @ g @ out.mT)


@primitive
def pseudoinverse(a: Array, rcond: float) -> Array:
    with devices.linalg_errors(a):
        return np.linalg.pinv(a, rcond)


@pseudoinverse.vjp
def _(g: Array, out: Array, a: Array, rcond: float) -> Array:
    """The rule of `inv`, and a term for each null space. It holds while the rank stays the same."""
    left, right = g.mT @ out @ out.mT, out.mT @ out @ g.mT
    return -out.mT @ g @ out.mT + left - a @ (out @ left) + right - right @ out @ a


implements(np.linalg.pinv)(lambda a, rcond=1e-15: pseudoinverse(a, rcond))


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
    return np.linalg.det(a)


@det.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """The cofactors. They equal det(A)·A⁻ᵀ, but exist for a singular A too."""
    n = a.shape[-1]
    if n <= 1:
        return np.broadcast_to(g[..., None, None], a.shape)
    if n > 4:
        return g[..., None, None] * cofactors(a)
    # Small enough for the definition, signed minors, which is right at every order.
    i, j = module_of(a).arange(n)[:, None], module_of(a).arange(n - 1)
    others = j + (j >= i)
    minors = a[..., others[:, None, :, None], others[None, :, None, :]]
    return g[..., None, None] * det(minors) * (1 - 2 * ((i + i.T) % 2)).astype(a.dtype)


@primitive
def cofactors(a: Array) -> Array:
    u, s, vh = np.linalg.svd(a)
    return det(u @ vh)[..., None, None] * (u * product_of_others(s)[..., None, :]) @ vh


@cofactors.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    inverse = inv(a).mT
    return (g * out).sum(axis=(-2, -1), keepdims=True) * inverse - out @ g.mT @ inverse


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


@primitive
def sign_and_log(a: Array) -> Array:
    return np.stack(tuple(np.linalg.slogdet(a)))


sign_and_log.vjp(lambda g, out, a: g[1][..., None, None] * inv(a).mT)


@implements(np.linalg.slogdet)
def slogdet(a: Array) -> SlogdetResult:
    both = sign_and_log(a)
    return SlogdetResult(raw(both)[0].copy(), both[1])


def _power_flat_at_zero(a: Array, p: float) -> Array:
    """aᵖ for a ≥ 0. Where the slope at 0 would be infinite, it is taken as 0."""
    return np.where(a == 0, 0, np.where(a == 0, 1, a) ** p) if 0 < p < 1 else a**p


@implements(np.linalg.vector_norm)
def vector_norm(x: Array, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    """The gradient of every norm is 0 at the zero vector."""
    x = x if x.dtype.kind == "f" else x.astype(float)
    if isinstance(ord, str):
        raise ValueError(f"{ord!r} is not a norm of vectors")
    if ord is None or ord == 2:
        return root_flat_at_zero(np.square(x).sum(axis, keepdims=keepdims))
    if ord == 0:
        return Tensor((x != 0).astype(x.dtype)).sum(axis, keepdims=keepdims)
    if ord == -math.inf:
        return abs(x).min(axis, keepdims=keepdims)
    if ord == math.inf:  # the sum gives an empty vector the norm 0
        return (np.max if x.size else np.sum)(abs(x), axis, keepdims=keepdims)
    total = _power_flat_at_zero(abs(x), float(ord)).sum(axis, keepdims=keepdims)
    return _power_flat_at_zero(total, 1 / float(ord))


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Array, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        sizes = np.linalg.svd(x, compute_uv=False)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = vector_norm(x, axis=-2 if abs(ord) == 1 else -1, ord=1)
    else:
        raise ValueError(f"{ord!r} is not a norm of matrices")
    out = vector_norm(sizes, axis=-1, ord=1 if ord == "nuc" else math.copysign(math.inf, ord))
    return out[..., None, None] if keepdims else out


@implements(np.linalg.norm)
def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    axes = reduced_axes(axis, x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(f"a norm is taken over one or two axes, not {len(axes)}")
    out = matrix_norm(np.moveaxis(x, axes, (-2, -1)), ord=ord)
    return with_axes_kept(out, x.shape, axes) if keepdims else out


implements(np.linalg.diagonal)(lambda x, *, offset=0: np.diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, *, offset=0: np.trace(x, offset, -2, -1))
