"""Cholesky, QR, eigenvalues and singular values, for a matrix or a batch of them.

An op returns one array. So `eigh` and `svd` factorise once, and hand the factors to one op for each
of them, which adds its derivative. Vectors that nobody uses then cost nothing and spoil nothing.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias, cast

import numpy as np

from minigrad.arrays import Array, Axes, HostArray, devices
from minigrad.arrays.devices import module_of
from minigrad.core import Primitive, Rule, implements, primitive, raw
from minigrad.guards.custom import unsupported
from minigrad.guards.ignored import MASKED_RULES
from minigrad.ops.linalg import inv, negligible, solution
from minigrad.ops.slopes import nan_where, ratio, sign


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def _mirrored(a: Array) -> Array:
    """The symmetric matrix with the lower triangle of `a`, which is all that LAPACK reads."""
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"expected square matrices, got shape {a.shape}")
    return np.where(module_of(a).tri(a.shape[-1], dtype=bool), a, a.mT)


def _anywhere(condition: Array) -> Array:
    return cast(Array, condition.any(axis=(-2, -1), keepdims=True))


def _largest(a: Array, axis: Axes) -> Array:
    return (np.max if a.size else np.sum)(abs(raw(a)), axis=axis, keepdims=True)


@primitive
def lower_factor(a: Array) -> Array:
    with devices.linalg_errors(a):
        return np.linalg.cholesky(a)


@lower_factor.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """L⁻ᵀ Φ(LᵀG) L⁻¹, where Φ keeps the lower triangle and halves the diagonal."""
    inner = out.mT @ g
    inner = (np.tril(inner) + np.tril(inner, -1)) / 2
    inverse = inv(out)  # NumPy has no triangular solver, and two general ones take longer
    return cast(Array, inverse.mT @ inner @ inverse)


@implements(np.linalg.cholesky)
def cholesky(a: Array, *, upper: bool = False) -> Array:
    return cholesky(a.mT).mT.copy() if upper else lower_factor(_mirrored(a))


@primitive
def q_over_r(a: Array) -> Array:
    return np.concatenate(tuple(np.linalg.qr(a)), axis=-2)


@q_over_r.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """(G_Q + Q·sym(R G_Rᵀ − G_Qᵀ Q)) R⁻ᵀ. If a column depends on earlier ones, Q jumps: NaN."""
    (q, r), (g_q, g_r) = (np.split(x, [a.shape[-2]], axis=-2) for x in (out, g))
    dependent = negligible(np.diagonal(raw(r), 0, -2, -1)[..., None, :], _largest(r, -2))
    top = g_q + q @ _mirrored(r @ g_r.mT - g_q.mT @ q)
    return solution(nan_where(_anywhere(dependent), r), top.mT).mT


@implements(np.linalg.qr)
def qr(a: Array, mode: str = "reduced") -> Array | QRResult:
    if mode not in ("reduced", "r"):
        raise unsupported("np.linalg.qr", f"mode={mode!r}")
    if a.ndim < 2:
        raise np.linalg.LinAlgError(f"expected matrices, got shape {a.shape}")
    rows = a.shape[-2]
    q, r = np.split(q_over_r(a[..., :rows]), [rows], axis=-2)
    if a.shape[-1] > a.shape[-2]:  # the leading square settles Q
        r = np.concatenate([r, q.mT @ a[..., rows:]], axis=-1)
    return r.copy() if mode == "r" else QRResult(q.copy(), r.copy())


Mask: TypeAlias = "HostArray | bool"


def _by_column(op: Primitive) -> Callable[[Rule], None]:
    """Register a rule that is told, as a row, which of the values or vectors are used.

    The top eigenvectors have a derivative even if the others have none.
    """

    def register(rule: Rule) -> None:
        def masked(
            g: Array, used: Array, out: Array, wanted: object, a: Array, *factors: Array
        ) -> list[Array]:
            row = used[..., None, :] if used.ndim < a.ndim else used.any(axis=-2, keepdims=True)
            return [rule(g, row, out, a, *factors)]

        op.vjp(lambda g, *rest: rule(g, True, *rest))
        MASKED_RULES[op.forward] = masked

    return register


def _only(used: Mask, columns: Array) -> Array:
    return columns if used is True else np.where(used, columns, 0)


def _over_gaps(turns: Array, values: Array, used: Mask) -> Array:
    """turnsᵢⱼ / (valueⱼ − valueᵢ) off the diagonal. Equal values give NaN: their vectors jump."""
    gaps = values[..., None, :] - values[..., None]
    equal = negligible(raw(gaps), _largest(values, -1)[..., None])
    others = ~module_of(values).eye(values.shape[-1], dtype=bool)
    return cast(Array, nan_where(equal & others & used, turns) * others / (gaps + equal))


@primitive
def eigenvalues(a: Array, w: Array, v: Array) -> Array:
    return w.copy()


@_by_column(eigenvalues)
def _(g: Array, used: Mask, out: Array, a: Array, w: Array, v: Array) -> Array:
    """V diag(g) Vᵀ."""
    v = _only(used, eigenvectors(a, w, v))
    return (v * g[..., None, :]) @ v.mT


@primitive
def eigenvectors(a: Array, w: Array, v: Array) -> Array:
    return v.copy()


@_by_column(eigenvectors)
def _(g: Array, used: Mask, out: Array, a: Array, w: Array, v: Array) -> Array:
    """V (VᵀG / (wⱼ − wᵢ)) Vᵀ."""
    return out @ _over_gaps(out.mT @ g, eigenvalues(a, w, v), used) @ out.mT


@implements(np.linalg.eigh)
def eigh(a: Array, UPLO: Literal["L", "U"] = "L") -> EighResult:
    with devices.linalg_errors(raw(a)):
        factors = np.linalg.eigh(raw(a), UPLO)
    a = _mirrored(a if UPLO.upper() == "L" else a.mT)
    return EighResult(eigenvalues(a, *factors), eigenvectors(a, *factors))


implements(np.linalg.eigvalsh)(lambda a, UPLO="L": eigh(a, UPLO).eigenvalues)


@primitive
def singular_values(a: Array, u: Array, s: Array, v: Array) -> Array:
    return s.copy()


@_by_column(singular_values)
def _(g: Array, used: Mask, out: Array, a: Array, u: Array, s: Array, v: Array) -> Array:
    """U diag(g) Vᵀ. A value of 0 is a kink, as of |x|."""
    u, v = _only(used, left_vectors(a, u, s, v)), _only(used, left_vectors(a.mT, v, s, u))
    return (u * _only(used, (g * sign(out))[..., None, :])) @ v.mT


@primitive
def left_vectors(a: Array, u: Array, s: Array, v: Array) -> Array:
    """U. The right vectors are the left ones of Aᵀ."""
    return u.copy()


@_by_column(left_vectors)
def _(g: Array, used: Mask, out: Array, a: Array, u: Array, s: Array, v: Array) -> Array:
    """The vectors turn within their span and, unless they span everything, move out of it."""
    s, v = singular_values(a, u, s, v), left_vectors(a.mT, v, s, u)
    row, along = s[..., None, :], out.mT @ g
    turns = _over_gaps(along, s, used)
    grad = out @ ((turns + turns.mT) * ratio(row, row + row.mT))
    if out.shape[-2] > out.shape[-1]:
        lost = negligible(raw(row), _largest(row, -1))
        grad = grad + nan_where(lost & used, g - out @ along) / (row + lost)
    return grad @ v.mT


@primitive
def complement(basis: Array, rest: Array) -> Array:
    """Columns that complete a basis. Any rotation would do, so they turn only as they must."""
    return rest.copy()


@complement.vjp
def _(g: Array, out: Array, basis: Array, rest: Array) -> Array:
    """NaN for a loss that such a rotation would change: it depends on LAPACK's choice."""
    turns = raw(out).mT @ raw(g)
    depends = _anywhere(~negligible(turns - turns.mT, 1000 * _largest(g, (-2, -1))))
    return cast(Array, np.where(depends, np.nan, 0).astype(g.dtype) - out @ (g.mT @ basis))


def _completed(basis: Array, full: Array) -> Array:
    k = basis.shape[-1]
    if full.shape[-1] == k:
        return basis
    return np.concatenate([basis, complement(basis, full[..., k:])], axis=-1)


@implements(np.linalg.svd)
def svd(a: Array, full_matrices: bool = True, compute_uv: bool = True) -> Array | SVDResult:
    with devices.linalg_errors(raw(a)):
        all_u, s, all_vh = np.linalg.svd(raw(a), full_matrices and compute_uv)
    u, v = all_u[..., : s.shape[-1]], all_vh.mT[..., : s.shape[-1]]
    values = singular_values(a, u, s, v)
    if not compute_uv:
        return values
    left, right = left_vectors(a, u, s, v), left_vectors(a.mT, v, s, u)
    return SVDResult(_completed(left, all_u), values, _completed(right, all_vh.mT).mT.copy())


implements(np.linalg.svdvals)(lambda x: svd(x, compute_uv=False))
