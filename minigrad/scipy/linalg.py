"""`scipy.linalg`: triangular and Cholesky solves, and the matrix exponential.

The flags `overwrite_*` and `check_finite` are accepted and ignored: nothing is overwritten, and a
NaN in the input gives NaN in the result.
"""

import functools
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, devices
from minigrad.arrays.devices import module_of
from minigrad.arrays.kinds import dispatched
from minigrad.core import primitive, raw
from minigrad.guards.custom import unsupported
from minigrad.ops.helpers import arrays
from minigrad.scipy.forwarding import from_scipy

__all__ = ["cho_factor", "cho_solve", "cholesky", "det", "expm", "inv", "solve", "solve_triangular"]
__getattr__ = functools.partial(from_scipy, "linalg")


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve Ax = b, or Aᵀx = b if `trans`. Only the upper, or `lower`, triangle of `a` is read."""
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f'trans must be 0, 1, 2, "N", "T" or "C", not {trans!r}')
    a, b = arrays(a, b)
    if trans not in (0, "N"):
        a, lower = a.mT, not lower
    # Reversing rows and columns gives an upper system, which `solve` does by back substitution.
    if lower:
        rows = -min(b.ndim, 2)
        x = solve_triangular(a[..., ::-1, ::-1], np.flip(b, rows), unit_diagonal=unit_diagonal)
        return np.flip(x, -1 if b.ndim == 1 else -2).copy()
    if unit_diagonal:
        a = np.where(module_of(a).eye(a.shape[-1], dtype=bool), 1, a)
    return np.linalg.solve(np.triu(a), b)


def cholesky(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Array:
    """Return U with UᵀU = A, read from the upper triangle, or if `lower` L with LLᵀ = A."""
    a = np.atleast_2d(arrays(a)[0])
    return np.linalg.cholesky(a) if lower else np.linalg.cholesky(a.mT).mT.copy()


def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """Return the Cholesky factor and `lower`, the pair that `cho_solve` takes."""
    return cholesky(a, lower), lower


def cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve Ax = b, given the result of `cho_factor(A)`."""
    c, lower = c_and_lower
    (b,) = arrays(b)
    half = solve_triangular(c, b[:, None] if b.ndim == 1 else b, int(not lower), lower)
    x = solve_triangular(c, half, int(lower), lower)
    return x[..., 0] if b.ndim == 1 else x


def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Array:
    """Solve Ax = b, or Aᵀx = b if `transposed`.

    If `assume_a` says that A is symmetric or positive definite, only one triangle is read.
    """
    a, b = arrays(a, b)
    if assume_a in ("pos", "positive definite"):
        return cho_solve(cho_factor(a, lower), b)
    if assume_a in ("sym", "symmetric", "her", "hermitian"):
        a = a if lower else a.mT
        a = np.tril(a) + np.tril(a, -1).mT
    elif assume_a not in (None, "gen", "general"):
        raise unsupported("scipy.linalg.solve", f"assume_a={assume_a!r}")
    return np.linalg.solve(a.mT if transposed else a, b)


def inv(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """Return the inverse of a square matrix."""
    return np.linalg.inv(*arrays(a))


def det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """Return the determinant of a square matrix."""
    return cast(Array, np.linalg.det(*arrays(a)))


# A primitive, since the number of steps in scaling and squaring depends on the values.
@primitive
@dispatched
def exponential(a: Array) -> Array:
    import scipy.linalg

    return devices.asarray(scipy.linalg.expm(devices.asarray(a, "cpu")), devices.device_of(a))


@exponential.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    """The gradient is the upper right block of exp [[Aᵀ, G], [0, Aᵀ]].

    It is linear in G, and a large G would cost accuracy, so G is scaled down and the result up.
    """
    scale = abs(raw(g)).sum(axis=(-2, -1), keepdims=True)
    scale, n = scale + (scale == 0), a.shape[-1]
    rows = [np.concatenate(row, -1) for row in ([a.mT, g / scale], [np.zeros_like(a), a.mT])]
    return cast(Array, exponential(np.concatenate(rows, -2))[..., :n, n:] * scale)


def expm(A: ArrayLike) -> Array:
    """Return the matrix exponential. It is computed on the host."""
    return exponential(np.atleast_2d(*arrays(A)))
