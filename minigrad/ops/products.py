"""Matrix products."""

import math

import numpy as np

from minigrad.backend import Array
from minigrad.dispatch import implements
from minigrad.engine import primitive
from minigrad.ops.operands import operands


@primitive
def matrix_product(a: Array, b: Array) -> Array:
    """a @ b for matrices, or stacks of them."""
    return a @ b


matrix_product.vjp(0)(lambda g, out, a, b: g @ b.swapaxes(-1, -2))
matrix_product.vjp(1)(lambda g, out, a, b: a.swapaxes(-1, -2) @ g)


@implements(np.matmul)
def matmul(a: Array, b: Array) -> Array:
    """Every case of `a @ b`, reduced to a product of matrices."""
    left, right = getattr(a, "shape", ()), getattr(b, "shape", ())
    if not left or not right or left[-1] != right[-min(len(right), 2)]:
        raise ValueError(f"matmul cannot multiply shapes {left} and {right}")
    if len(right) == 1:
        return matmul(a, b.reshape(right[0], 1)).reshape(left[:-1])
    if len(right) == 2 and len(left) != 2:  # one large product is faster than many small ones
        rows = a.reshape(math.prod(left[:-1]), left[-1])
        return matrix_product(rows, b).reshape((*left[:-1], right[1]))
    if len(left) == 1:
        return matrix_product(a.reshape(1, left[0]), b).reshape((*right[:-2], right[-1]))
    return matrix_product(a, b)


@implements(np.dot)
def dot(a: Array, b: Array) -> Array:
    a, b = operands(a, b)
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return a * b
    if b.ndim <= 2:
        return matmul(a, b)
    b = np.moveaxis(b, -2, 0)
    columns = b.reshape(b.shape[0], math.prod(b.shape[1:]))
    return matmul(a, columns).reshape(a.shape[:-1] + b.shape[1:])
