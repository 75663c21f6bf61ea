"""Cholesky, QR, eigenvalues and singular values, for a matrix or a batch of them.

An op returns one array, so each factorisation stacks its factors by rows and its caller slices
them apart. One rule then sees the gradients of all the factors at once.
"""

from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import primitive, raw
from minigrad.core.dispatch import implements, unsupported
from minigrad.ops.linalg import solution
from minigrad.ops.operands import divide_or_zero, module_of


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
    return np.tril(a) + np.tril(a, -1).mT


def _diagonal_matrix(row: Array) -> Array:
    return row * module_of(row).eye(row.shape[-1], dtype=row.dtype)


@primitive
def lower_factor(a: Array) -> Array:
    with devices.linalg_errors(a):
        return np.linalg.cholesky(a)


@lower_factor.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """L⁻ᵀ Φ(LᵀG) L⁻¹, where Φ keeps the lower triangle and halves the diagonal."""
    inner = out.mT @ g
    inner = (np.tril(inner) + np.tril(inner, -1)) / 2
    return solution(out.mT, solution(out.mT, inner.mT).mT)


@implements(np.linalg.cholesky)
def cholesky(a: Array, *, upper: bool = False) -> Array:
    return cholesky(a.mT).mT if upper else lower_factor(_mirrored(a))


@primitive
def q_over_r(a: Array) -> Array:
    return np.concatenate(tuple(np.linalg.qr(a)), axis=-2)


@q_over_r.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """(G_Q + Q·sym(R G_Rᵀ − G_Qᵀ Q)) R⁻ᵀ, for a matrix with independent columns."""
    (q, r), (g_q, g_r) = (np.split(x, [a.shape[-2]], axis=-2) for x in (out, g))
    return solution(r, (g_q + q @ _mirrored(r @ g_r.mT - g_q.mT @ q)).mT).mT


@implements(np.linalg.qr)
def qr(a: Array, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "r"):
        raise unsupported("np.linalg.qr", f"mode={mode!r}")
    if a.ndim < 2:
        raise np.linalg.LinAlgError(f"expected matrices, got shape {a.shape}")
    rows = a.shape[-2]
    q, r = np.split(q_over_r(a[..., :rows]), [rows], axis=-2)
    if a.shape[-1] > a.shape[-2]:  # the leading square settles Q
        r = np.concatenate([r, q.mT @ a[..., rows:]], axis=-1)
    return r if mode == "r" else QRResult(q, r)


@primitive
def eigensystem(a: Array) -> Array:
    with devices.linalg_errors(a):
        values, vectors = np.linalg.eigh(a)
    return np.concatenate([values[..., None, :], vectors], axis=-2)


@eigensystem.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """V (diag(g_w) + VᵀG_V / (wⱼ − wᵢ)) Vᵀ, without the terms of equal eigenvalues."""
    (w, v), (g_w, g_v) = (np.split(x, [1], axis=-2) for x in (out, g))
    return v @ (_diagonal_matrix(g_w) + divide_or_zero(v.mT @ g_v, w - w.mT)) @ v.mT


@implements(np.linalg.eigh)
def eigh(a: Array, UPLO: str = "L") -> EighResult:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f'UPLO must be "L" or "U", not {UPLO!r}')
    both = eigensystem(_mirrored(a if UPLO.upper() == "L" else a.mT))
    return EighResult(both[..., 0, :], both[..., 1:, :])


implements(np.linalg.eigvalsh)(lambda a, UPLO="L": eigh(a, UPLO).eigenvalues)


@primitive
def singular_system(a: Array, u: Array, s: Array, v: Array) -> Array:
    """The factors come ready-made, since the caller may need more of them than are unique."""
    return np.concatenate([s[..., None, :], u, v], axis=-2)


@singular_system.vjp
def _(g: Array, out: Array, a: Array, *factors: Array) -> Array:
    """Three parts: the values, turns of U and V within their spans, and moves out of the spans."""
    (s, u, v), (g_s, g_u, g_v) = (np.split(x, [1, 1 + a.shape[-2]], axis=-2) for x in (out, g))
    turn_u, turn_v = u.mT @ g_u, v.mT @ g_v
    turns = (turn_u - turn_u.mT) * s + s.mT * (turn_v - turn_v.mT)
    core = _diagonal_matrix(g_s * (s != 0)) + divide_or_zero(turns, (s - s.mT) * (s + s.mT))
    out_of_u, out_of_v = divide_or_zero(g_u - u @ turn_u, s), divide_or_zero(g_v - v @ turn_v, s)
    return (u @ core + out_of_u) @ v.mT + u @ out_of_v.mT


@primitive
def complement(basis: Array, rest: Array) -> Array:
    """Columns that complete a basis. Any rotation would do, so they turn only as they must."""
    return rest.copy()


complement.vjp(lambda g, out, basis, rest: -out @ (g.mT @ basis))


def _completed(basis: Array, full: Array) -> Array:
    k = basis.shape[-1]
    if full.shape[-1] == k:
        return basis
    return np.concatenate([basis, complement(basis, full[..., k:])], axis=-1)


@implements(np.linalg.svd)
def svd(a: Array, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    with devices.linalg_errors(raw(a)):
        all_u, values, all_vh = np.linalg.svd(raw(a), full_matrices and compute_uv)
    k, rows = values.shape[-1], a.shape[-2]
    factors = singular_system(a, all_u[..., :k], values, all_vh.mT[..., :k])
    s = factors[..., 0, :]
    if not compute_uv:
        return s
    u, v = np.split(factors[..., 1:, :], [rows], axis=-2)
    return SVDResult(_completed(u, all_u), s, _completed(v, all_vh.mT).mT)


implements(np.linalg.svdvals)(lambda x: svd(x, compute_uv=False))
