"""Cholesky, QR, eigenvalue and singular value decompositions, of a matrix or a batch of them.

A primitive returns one array. So `eigh` and `svd` factorise the raw matrix once, and pass the
factors to one primitive per factor, which copies it and supplies its derivative. Vectors that the
loss does not use then cost no backward work, and cannot turn its gradient into NaN.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias, cast

import numpy as np

from minigrad.arrays import Array, Axes, HostArray, devices
from minigrad.arrays.devices import module_of
from minigrad.core import Primitive, Rule, implements, primitive, raw
from minigrad.guards.custom import unsupported
from minigrad.guards.ignored import MASKED_RULES
from minigrad.ops.helpers import nan_where, ratio, sign
from minigrad.ops.linalg import inv, negligible, solution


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
    """Return the symmetric matrix with the lower triangle of `a`, which is all LAPACK reads."""
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"expected square matrices, got shape {a.shape}")
    return np.where(module_of(a).tri(a.shape[-1], dtype=bool), a, a.mT)


def _anywhere(condition: Array) -> Array:
    """Return whether the condition holds anywhere in each matrix, with shape (..., 1, 1)."""
    return cast(Array, condition.any(axis=(-2, -1), keepdims=True))


def _largest(a: Array, axis: Axes) -> Array:
    """Return max |a| along `axis`, which is kept. It has no gradient, and is 0 if `a` is empty."""
    return (np.max if a.size else np.sum)(abs(raw(a)), axis=axis, keepdims=True)


@primitive
def lower_factor(a: Array) -> Array:
    """The Cholesky factor: a lower triangular L with LLᵀ = A."""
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
    """The reduced QR factors of an (m, n) matrix with m ≥ n, as one (m + n, n) array: Q above R."""
    return np.concatenate(tuple(np.linalg.qr(a)), axis=-2)


@q_over_r.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """(G_Q + Q·sym(R G_Rᵀ − G_Qᵀ Q)) R⁻ᵀ, where sym mirrors the lower triangle.

    It is NaN if the columns of A are linearly dependent, since Q is discontinuous there.
    """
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
    if a.shape[-1] > a.shape[-2]:  # in a wide matrix, the leading square block determines Q
        r = np.concatenate([r, q.mT @ a[..., rows:]], axis=-1)
    return r.copy() if mode == "r" else QRResult(q.copy(), r.copy())


Mask: TypeAlias = "HostArray | bool"


def _by_column(op: Primitive) -> Callable[[Rule], None]:
    """Register a rule `(g, used, out, ...)` that is told which values or vectors the loss uses.

    `used` is a mask of shape (..., 1, k), or True for all. It matters because the top eigenvectors,
    say, have a derivative even if the others have equal eigenvalues and so have none.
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
    """Set the columns that are not `used` to 0."""
    return columns if used is True else np.where(used, columns, 0)


def _over_gaps(rotation: Array, values: Array, used: Mask) -> Array:
    """Return rotationᵢⱼ / (valueⱼ − valueᵢ), with 0 on the diagonal.

    A used column whose value is repeated gets NaN, since its vector is not unique.
    """
    gaps = values[..., None, :] - values[..., None]
    equal = negligible(raw(gaps), _largest(values, -1)[..., None])
    others = ~module_of(values).eye(values.shape[-1], dtype=bool)
    return cast(Array, nan_where(equal & others & used, rotation) * others / (gaps + equal))


@primitive
def eigenvalues(a: Array, w: Array, v: Array) -> Array:
    """The eigenvalues `w` as a function of `a`, given A = V diag(w) Vᵀ."""
    return w.copy()


@_by_column(eigenvalues)
def _(g: Array, used: Mask, out: Array, a: Array, w: Array, v: Array) -> Array:
    """V diag(g) Vᵀ."""
    v = _only(used, eigenvectors(a, w, v))
    return (v * g[..., None, :]) @ v.mT


@primitive
def eigenvectors(a: Array, w: Array, v: Array) -> Array:
    """The eigenvectors `v`, one in each column, as a function of `a`."""
    return v.copy()


@_by_column(eigenvectors)
def _(g: Array, used: Mask, out: Array, a: Array, w: Array, v: Array) -> Array:
    """V F Vᵀ, where Fᵢⱼ = (VᵀG)ᵢⱼ / (wⱼ − wᵢ) and Fᵢᵢ = 0."""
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
    """The singular values `s` as a function of `a`, given A = U diag(s) Vᵀ."""
    return s.copy()


@_by_column(singular_values)
def _(g: Array, used: Mask, out: Array, a: Array, u: Array, s: Array, v: Array) -> Array:
    """U diag(g) Vᵀ. A singular value of 0 is a kink, like |x| at 0, and gets derivative 0."""
    u, v = _only(used, left_vectors(a, u, s, v)), _only(used, left_vectors(a.mT, v, s, u))
    return (u * _only(used, (g * sign(out))[..., None, :])) @ v.mT


@primitive
def left_vectors(a: Array, u: Array, s: Array, v: Array) -> Array:
    """The left singular vectors `u` as a function of `a`. For Aᵀ, it gives the right ones."""
    return u.copy()


@_by_column(left_vectors)
def _(g: Array, used: Mask, out: Array, a: Array, u: Array, s: Array, v: Array) -> Array:
    """One term for the rotation of U within its span and, if U is tall, one for leaving it."""
    s, v = singular_values(a, u, s, v), left_vectors(a.mT, v, s, u)
    row, along = s[..., None, :], out.mT @ g
    rotation = _over_gaps(along, s, used)
    grad = out @ ((rotation + rotation.mT) * ratio(row, row + row.mT))
    if out.shape[-2] > out.shape[-1]:
        lost = negligible(raw(row), _largest(row, -1))
        grad = grad + nan_where(lost & used, g - out @ along) / (row + lost)
    return grad @ v.mT


@primitive
def complement(basis: Array, rest: Array) -> Array:
    """The columns `rest`, which complete the orthonormal `basis`, as a function of `basis`.

    Any rotation of them would do, so the rule has them change just enough to stay orthogonal to it.
    """
    return rest.copy()


@complement.vjp
def _(g: Array, out: Array, basis: Array, rest: Array) -> Array:
    """−rest Gᵀ basis. NaN if rotating `rest` changes the loss, as LAPACK's choice is arbitrary."""
    rotation = raw(out).mT @ raw(g)
    depends = _anywhere(~negligible(rotation - rotation.mT, 1000 * _largest(g, (-2, -1))))
    return cast(Array, np.where(depends, np.nan, 0).astype(g.dtype) - out @ (g.mT @ basis))


def _completed(basis: Array, full: Array) -> Array:
    """Append to `basis` the further columns of `full`, for `svd(full_matrices=True)`."""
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
