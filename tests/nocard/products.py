"""The cuBLAS calls behind `@`, `dot` and `einsum`. Their matrices are stored column by column."""

import sys
from functools import partial
from types import ModuleType

import numpy as np
from cupy_backends.cuda import libs

from tests.nocard import counts
from tests.nocard.runtime import captures, memory_at

DTYPES = [np.dtype(name) for name in ("f4", "f8", "f2", "i1", "c8", "c16")]  # by cudaDataType


def multiply(dtype, transposed, sizes, addresses, leading):
    """c = a @ b, for one (a, b, c) of addresses after another. CuPy's alpha is 1 and its beta 0."""

    def matrix(address, shape, step, turned):
        if step < max(1, shape[1] if turned else shape[0]):
            raise RuntimeError("CUBLAS_STATUS_INVALID_VALUE")
        strides = (dtype.itemsize, step * dtype.itemsize)
        return memory_at(address, dtype, shape, strides[::-1] if turned else strides)

    if captures:  # as the binding that this replaces does
        raise NotImplementedError("calling cuBLAS API during stream capture is unsupported")
    counts.products += 1
    m, n, k = sizes
    for three in addresses:
        a, b, c = map(matrix, three, [(m, k), (k, n), (m, n)], leading, [*transposed, False])
        with np.errstate(all="ignore"):
            c[...] = a @ b


def single(handle, turn_a, turn_b, m, n, k, alpha, *operands):
    a, kind, lda, b, _, ldb, _, c, _, ldc, *_ = operands
    multiply(DTYPES[kind], (turn_a, turn_b), (m, n, k), [(a, b, c)], (lda, ldb, ldc))


def evenly_spaced(handle, turn_a, turn_b, m, n, k, alpha, *operands):
    a, kind, lda, gap_a, b, _, ldb, gap_b, _, c, _, ldc, gap_c, count, *_ = operands
    gaps = np.array([gap_a, gap_b, gap_c]) * DTYPES[kind].itemsize
    addresses = np.array([a, b, c]) + np.outer(np.arange(count), gaps)
    multiply(DTYPES[kind], (turn_a, turn_b), (m, n, k), addresses, (lda, ldb, ldc))


def from_tables(dtype, handle, turn_a, turn_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, count):
    addresses = np.transpose([memory_at(table, np.uintp, [count]) for table in (a, b, c)])
    multiply(dtype, (turn_a, turn_b), (m, n, k), addresses, (lda, ldb, ldc))


def constant(name):
    """CuPy only hands cuBLAS's constants back to it, and the functions here read none."""
    if not name.startswith("CUBLAS_"):
        raise AttributeError(f"tests/nocard/products.py has no stand-in for cublas.{name}")
    return 0


def install():
    cublas = ModuleType("cupy_backends.cuda.libs.cublas")
    vars(cublas).update(
        __getattr__=constant,
        create=lambda: 1,
        destroy=lambda handle: None,
        setStream=lambda handle, stream: None,
        getVersion=lambda handle: 120900,
        gemmEx=single,
        gemmStridedBatchedEx=evenly_spaced,
        sgemmBatched=partial(from_tables, DTYPES[0]),
        dgemmBatched=partial(from_tables, DTYPES[1]),
    )
    libs.cublas = sys.modules[cublas.__name__] = cublas
