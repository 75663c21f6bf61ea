"""`np.einsum`, as a chain of matrix products. It needs no rule of its own, and it runs on BLAS."""

import itertools
import math
import string
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import Array
from minigrad.core import implements
from minigrad.guards.views import scalar_if_0d
from minigrad.ops.operands import arrays
from minigrad.ops.shapes import main_diagonal, moveaxis

Term = tuple[Array, str]  # an array, and a one-character label for each of its axes
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


@implements(np.einsum)
def einsum(*operands: Any, optimize: object = False, dtype: DTypeLike | None = None) -> Array:
    """Whatever `optimize` says, the pair with the smallest product is multiplied first."""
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
    # An axis of length 1 that is to be broadcast can go: the term does not depend on that label.
    terms = [
        _summed_to((a, labels), [c for c, n in zip(labels, a.shape, strict=True) if n == sizes[c]])
        for a, labels in terms
    ]

    def surviving(pair: tuple[int, int]) -> set[str]:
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
    """`einsum(a, [0, 1], b, [1], [0])` as `einsum("AB,B->A", a, b)`."""

    def spelled(sublist: Any) -> str:
        if not all(n is ... or 0 <= n < len(_LETTERS) for n in sublist):
            raise ValueError(f"einsum's labels must be from 0 to 51, got {sublist}")
        return "".join("..." if n is ... else _LETTERS[n] for n in sublist)

    subscripts = ",".join(map(spelled, operands[1::2]))
    if len(operands) % 2:
        subscripts += "->" + spelled(operands[-1])
    return [subscripts, *operands[:-1:2]]


def _parse(subscripts: str, ndims: list[int]) -> tuple[list[str], str]:
    """The labels of each input and of the output, with "..." spelled out in Greek letters."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(c for c in _LETTERS if left.count(c) == 1)
    inputs = left.split(",")
    hidden = [n - len(labels.replace("...", "")) for labels, n in zip(inputs, ndims, strict=True)]

    def spelled(labels: str, count: int) -> str:  # counted from the right, as in broadcasting
        return labels.replace("...", "".join(chr(ord("α") + i) for i in reversed(range(count))))

    return list(map(spelled, inputs, hidden)), spelled(output, max(hidden))


def _without_repeats(a: Array, labels: str) -> Term:
    """A label that a term has twice picks out a diagonal."""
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
    a, labels = term
    axes = tuple(i for i, c in enumerate(labels) if c not in kept)
    return (a.sum(axes, a.dtype) if axes else a), "".join(c for c in labels if c in kept)


def _contract(first: Term, second: Term, kept: set[str], sizes: dict[str, int]) -> Term:
    """Multiply two terms, summing what is not `kept`: (batch, rows, k) @ (batch, k, columns)."""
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
