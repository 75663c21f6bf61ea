"""Matrix products and convolution. `tensordot`, `einsum` and the like reduce to matrix products.

For C = AB, the gradient of A is G Bᵀ and that of B is AᵀG.
"""

import itertools
import math
import string
from collections.abc import Collection, Sequence
from typing import Any, Literal, TypeAlias, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, devices
from minigrad.arrays.kinds import dispatched
from minigrad.core import Primitive, implements, primitive
from minigrad.core.primitive import Gradients
from minigrad.guards.custom import unsupported
from minigrad.guards.views import scalar_if_0d
from minigrad.ops.helpers import arrays
from minigrad.ops.shapes import main_diagonal, moveaxis

Mode: TypeAlias = Literal["full", "same", "valid"]

matrix_product = Primitive(np.matmul)  # of vectors, matrices, or stacks of one batch shape


@matrix_product.vjp(0)
def _(g: Array, out: Array, a: Array, b: Array) -> Array:
    if b.ndim == 1:
        return g * b if a.ndim == 1 else g[:, None] @ b[None]
    return g @ b.swapaxes(-1, -2)


@matrix_product.vjp(1)
def _(g: Array, out: Array, a: Array, b: Array) -> Array:
    if a.ndim == 1:
        return a * g if b.ndim == 1 else a[:, None] @ g[None]
    return a.swapaxes(-1, -2) @ g


@primitive
@dispatched
def sparse_product(a: Array, sparse: Any) -> Array:
    """sparse @ a, for a constant matrix of `scipy.sparse`."""
    return cast(Array, sparse @ a)


sparse_product.vjp(lambda g, out, a, sparse: sparse_product(g, sparse.T))


def _is_sparse(a: object) -> bool:
    return hasattr(a, "tocsr")


def _by_sparse(a: Array, b: Array) -> Array:
    """a @ b with one sparse factor. That is copied, in case it changes before the backward pass."""
    if a.ndim > 2 or b.ndim > 2:
        raise unsupported("np.matmul", "a sparse matrix and a stack of matrices")
    return sparse_product(b, a.copy()) if _is_sparse(a) else sparse_product(a.T, b.T.copy()).T


@implements(np.matmul)
def matmul(a: Array, b: Array) -> Array:
    """Reduce every case of `a @ b` to `matrix_product`, which does not broadcast."""
    a, b = devices.operand(a, b), devices.operand(b, a)
    left, right = getattr(a, "shape", ()), getattr(b, "shape", ())
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(f"matmul cannot multiply shapes {left} and {right}")
    if _is_sparse(a) or _is_sparse(b):
        return _by_sparse(a, b)
    if len(left) <= 2 and len(right) <= 2:
        return cast(Array, matrix_product(a, b))
    if len(right) == 1:
        return matmul(a, b.reshape(right[0], 1)).reshape(left[:-1])
    if len(right) == 2:  # one large product is faster than many small ones
        rows = a.reshape(math.prod(left[:-1]), left[-1])
        return cast(Array, matrix_product(rows, b).reshape((*left[:-1], right[1])))
    if len(left) == 1:
        return cast(
            Array, matrix_product(a.reshape(1, left[0]), b).reshape((*right[:-2], right[-1]))
        )
    if left[:-2] != right[:-2]:  # a broadcast factor would get a gradient for each of its copies
        return cast(Array, np.einsum("...ij,...jk->...ik", a, b))
    return cast(Array, matrix_product(a, b))


implements(np.linalg.matmul)(lambda x1, x2: matmul(*arrays(x1, x2)))


@implements(np.linalg.multi_dot)
def multi_dot(factors: Sequence[ArrayLike]) -> Array:
    """Multiply a chain of matrices in the cheapest order, found by dynamic programming."""
    chain = arrays(*factors)
    if len(chain) == 2:
        return dot(*chain)
    if len(chain) < 2 or any(a.ndim != 2 for a in chain[1:-1]):
        raise ValueError("multi_dot takes two or more matrices; only the ends may be vectors")
    sizes = [math.prod(chain[0].shape[:-1]), *map(len, chain[1:]), math.prod(chain[-1].shape[1:])]
    best = {(i, i + 1): (0, i) for i in range(len(chain))}  # for chain[i:j], the cost and the split
    for j in range(2, len(sizes)):
        for i in reversed(range(j - 1)):
            best[i, j] = min(
                (best[i, k][0] + best[k, j][0] + sizes[i] * sizes[k] * sizes[j], k)
                for k in range(i + 1, j)
            )
    return _bracketed(chain, best, 0, len(chain))


def _bracketed(
    chain: list[Array], best: dict[tuple[int, int], tuple[int, int]], i: int, j: int
) -> Array:
    """Multiply out `chain[i:j]`, splitting it where `best` says."""
    k = best[i, j][1]
    return chain[i] if k == i else _bracketed(chain, best, i, k) @ _bracketed(chain, best, k, j)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Array:
    a, b = arrays(a, b)
    if isinstance(axes, int | np.integer):
        axes = range(-axes, 0), range(axes)
    a_axes, b_axes = normalize_axis_tuple(axes[0], a.ndim), normalize_axis_tuple(axes[1], b.ndim)
    shared = [a.shape[i] for i in a_axes]
    if shared != [b.shape[i] for i in b_axes]:
        raise ValueError(f"cannot sum over axes {a_axes} of {a.shape} and {b_axes} of {b.shape}")
    a = moveaxis(a, a_axes, range(-len(a_axes), 0))
    b = moveaxis(b, b_axes, range(len(b_axes)))
    rows, columns = a.shape[: a.ndim - len(a_axes)], b.shape[len(b_axes) :]
    a = a.reshape(math.prod(rows), math.prod(shared))
    b = b.reshape(math.prod(shared), math.prod(columns))
    return matrix_product(a, b).reshape(rows + columns)


@implements(np.dot)
def dot(a: Array, b: Array) -> Array:
    if _is_sparse(a) or _is_sparse(b):
        return matmul(a, b)
    a, b = arrays(a, b)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: ArrayLike, b: ArrayLike) -> Array:
    a, b = arrays(a, b)
    return a * b if a.ndim == 0 or b.ndim == 0 else scalar_if_0d(tensordot(a, b, (-1, -1)))


@implements(np.vdot)
def vdot(a: ArrayLike, b: ArrayLike) -> Array:
    a, b = arrays(a, b)
    return matmul(a.ravel(), b.ravel())


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: ArrayLike, x2: ArrayLike, *, axis: int = -1) -> Array:
    a, b = (moveaxis(x, axis, -1) for x in arrays(x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot got vectors of lengths {a.shape[-1]} and {b.shape[-1]}")
    return cast(Array, np.einsum("...i,...i", a, b))


def matvec(x1: ArrayLike, x2: ArrayLike) -> Array:
    matrices, vectors = arrays(x1, x2)
    if matrices.ndim < 2 or vectors.ndim < 1:
        raise ValueError(f"a matrix and a vector are needed, not {matrices.shape}, {vectors.shape}")
    return matmul(matrices, vectors[..., None])[..., 0]


if hasattr(np, "matvec"):  # new in NumPy 2.2
    implements(np.matvec)(matvec)
    implements(np.vecmat)(lambda x1, x2: matvec(arrays(x1, x2)[1].mT, x1))


@implements(np.outer, np.linalg.outer)
def outer(a: ArrayLike, b: ArrayLike) -> Array:
    a, b = arrays(a, b)
    return a.reshape(a.size, 1) * b.ravel()


@implements(np.kron)
def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """Interleave the axes of a and b, multiply, and merge each pair of axes."""
    a, b = arrays(a, b)
    left, right = (1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape
    a = a.reshape([size for n in left for size in (n, 1)])
    b = b.reshape([size for n in right for size in (1, n)])
    return (a * b).reshape([m * n for m, n in zip(left, right, strict=True)])


@implements(np.cross, np.linalg.cross)
def cross(a: ArrayLike, b: ArrayLike, *, axis: int = -1) -> Array:
    a, b = (moveaxis(x, axis, -1) for x in arrays(a, b))
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError(f"cross takes vectors of 3 entries, not {a.shape[-1]} and {b.shape[-1]}")
    turned = a * np.roll(b, -1, -1) - np.roll(a, -1, -1) * b
    return moveaxis(np.roll(turned, -1, -1), -1, axis)


@primitive
def convolution(a: Array, v: Array, mode: Mode) -> Array:
    """`np.convolve` of two vectors, where `a` is at least as long as `v`."""
    if devices.device_of(a) == "cpu":
        return np.convolve(a, v, mode)
    # CuPy's `convolve` uses the FFT, which would spread a NaN, or the rounding error of one large
    # entry, to all results. So multiply sliding windows by `v`, about 2²² entries at a time.
    n = len(v)
    a = np.pad(a, {"full": (n - 1, n - 1), "same": (n // 2, (n - 1) // 2), "valid": (0, 0)}[mode])
    windows, step = (
        devices.as_strided(a, (len(a) - n + 1, n), (a.dtype.itemsize,) * 2),
        1 + 2**22 // n,
    )
    blocks = [windows[i : i + step].copy() @ v[::-1] for i in range(0, len(windows), step)]
    return devices.concatenate(blocks)


@convolution.vjps
def _(g: Array, out: Array, wanted: Collection[int], a: Array, v: Array, mode: Mode) -> Gradients:
    """Each gradient is g correlated with the other vector."""
    if mode == "same":  # the middle of the full result
        g = np.pad(g, ((len(v) - 1) // 2, len(v) // 2))
    return (
        convolve(g, v[::-1], "full" if mode == "valid" else "valid") if 0 in wanted else None,
        convolve(g, a[::-1], "valid") if 1 in wanted else None,
    )


@implements(np.convolve)
def convolve(a: ArrayLike, v: ArrayLike, mode: Mode = "full") -> Array:
    a, v = sorted(map(np.atleast_1d, arrays(a, v)), key=len, reverse=True)
    if a.ndim != 1 or v.ndim != 1 or v.size == 0:
        raise ValueError(f"convolve takes vectors that are not empty, not {a.shape} and {v.shape}")
    if mode not in ("full", "same", "valid"):
        raise ValueError(f'mode must be "full", "same" or "valid", not {mode!r}')
    return convolution(a, v, mode)


@implements(np.correlate)
def correlate(a: ArrayLike, v: ArrayLike, mode: Mode = "valid") -> Array:
    a, v = arrays(a, v)
    if v.size > a.size:  # NumPy swaps them, which changes the entries that "same" keeps
        return np.flip(correlate(v, a, mode)).copy()
    return convolve(a, np.flip(v), mode)


# ------------------------------------------------------------------------------------------- einsum
# `np.einsum`, as a chain of matrix products. It needs no rule of its own, and it runs on BLAS.


Term = tuple[Array, str]  # an array, and a one-character label for each of its axes
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


@implements(np.einsum)
def einsum(*operands: Any, optimize: object = False, dtype: DTypeLike | None = None) -> Array:
    """Contract two terms at a time, smallest result first. `optimize` is ignored."""
    subscripts, *values = operands if isinstance(operands[0], str) else _from_sublists(operands)
    values = arrays(*values)
    dtype = dtype or np.result_type(*[a.dtype for a in values])
    values = [a.astype(dtype, copy=False) for a in values]
    np.einsum(subscripts, *[np.zeros((1,) * a.ndim) for a in values])  # NumPy checks the grammar
    inputs, output = _parse(subscripts, [a.ndim for a in values])

    terms = [_without_repeats(a, labels) for a, labels in zip(values, inputs, strict=True)]
    sizes: dict[str, int] = {}
    for a, labels in terms:
        for label, n in zip(labels, a.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = n
            elif n not in (1, sizes[label]):
                raise ValueError(f"shapes {[a.shape for a in values]} do not fit {subscripts!r}")
    # Drop each axis of length 1 that would be broadcast: the term does not depend on its label.
    terms = [
        _summed_to((a, labels), [c for c, n in zip(labels, a.shape, strict=True) if n == sizes[c]])
        for a, labels in terms
    ]

    def surviving(pair: tuple[int, int]) -> set[str]:
        """Return the labels of a pair of terms that the output or another term still needs."""
        needed = output + "".join(labels for i, (_, labels) in enumerate(terms) if i not in pair)
        return set(terms[pair[0]][1] + terms[pair[1]][1]) & set(needed)

    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        i, j = min(pairs, key=lambda pair: math.prod(sizes[c] for c in surviving(pair)))
        kept = surviving((i, j))
        terms[i] = _contract(terms[i], terms.pop(j), kept, sizes)
    a, labels = _summed_to(terms[0], output)
    a = a.transpose([labels.index(c) for c in output])
    if not output:
        return a[()] if len(values) == 1 else scalar_if_0d(a)
    # One operand gives a view. A new result is in C order.
    return a if len(values) == 1 or labels == output else a.copy()


def _from_sublists(operands: tuple[Any, ...]) -> list[Any]:
    """Convert the arguments of `einsum(a, [0, 1], b, [1], [0])` to `["AB,B->A", a, b]`."""

    def spelled(sublist: Any) -> str:
        if not all(n is ... or 0 <= n < len(_LETTERS) for n in sublist):
            raise ValueError(f"einsum's labels must be from 0 to 51, got {sublist}")
        return "".join("..." if n is ... else _LETTERS[n] for n in sublist)

    subscripts = ",".join(map(spelled, operands[1::2]))
    if len(operands) % 2:
        subscripts += "->" + spelled(operands[-1])
    return [subscripts, *operands[:-1:2]]


def _parse(subscripts: str, ndims: list[int]) -> tuple[list[str], str]:
    """Return the labels of each input and of the output. The axes of "..." get Greek letters."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(c for c in _LETTERS if left.count(c) == 1)
    inputs = left.split(",")
    hidden = [n - len(labels.replace("...", "")) for labels, n in zip(inputs, ndims, strict=True)]

    def spelled(labels: str, count: int) -> str:  # counted from the right, as in broadcasting
        return labels.replace("...", "".join(chr(ord("α") + i) for i in reversed(range(count))))

    return list(map(spelled, inputs, hidden)), spelled(output, max(hidden))


def _without_repeats(a: Array, labels: str) -> Term:
    """Take the diagonal for each label that a term repeats, as "ii" becomes "i"."""
    for label in labels:
        while labels.count(label) > 1:
            i, j = labels.index(label), labels.rindex(label)
            if a.shape[i] != a.shape[j]:
                raise ValueError(
                    f"einsum's label {label} has lengths {a.shape[i]} and {a.shape[j]}"
                )
            a = main_diagonal(moveaxis(a, (i, j), (-2, -1)), True)
            labels = labels[:i] + labels[i + 1 : j] + labels[j + 1 :] + label
    return a, labels


def _summed_to(term: Term, kept: Collection[str]) -> Term:
    """Sum a term over the axes whose labels are not in `kept`."""
    a, labels = term
    axes = tuple(i for i, c in enumerate(labels) if c not in kept)
    return (a.sum(axes, a.dtype) if axes else a), "".join(c for c in labels if c in kept)


def _contract(first: Term, second: Term, kept: set[str], sizes: dict[str, int]) -> Term:
    """Multiply two terms, and sum over the labels that are not in `kept`.

    The axes are grouped into one batched product, (batch, rows, inner) @ (batch, inner, columns).
    """
    (a, left), (b, right) = (
        _summed_to(first, kept | set(second[1])),
        _summed_to(second, kept | set(first[1])),
    )
    batch = [c for c in left if c in right and c in kept]
    inner = [c for c in left if c not in kept]
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def grouped(x: Array, labels: str, *groups: list[str]) -> Array:
        x = x.transpose([labels.index(c) for group in groups for c in group])
        return x.reshape([math.prod(sizes[c] for c in group) for group in groups])

    a, b = grouped(a, left, batch, rows, inner), grouped(b, right, batch, inner, columns)
    labels = "".join(batch + rows + columns)
    if batch and inner and not rows and not columns:  # `@` would make a BLAS call for each pair
        product = (a * b.mT).sum(axis=-1, dtype=a.dtype)
    else:
        product = a @ b if inner else a * b
    return product.reshape([sizes[c] for c in labels]), labels
