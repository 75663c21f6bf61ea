"""Python numbers in arithmetic. This is for speed alone.

NumPy takes twice as long to turn the 2 of `2 * x` into an array as to multiply a small x, and does
it again for the gradient. So those arrays are made once.
"""

import functools
from typing import Any

import numpy as np

from minigrad.arrays.types import Function
from minigrad.core import Primitive, Tensor

ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide)
_NUMBERS, _FLOATS = (float, int), (np.dtype(np.float32), np.dtype(np.float64))


@functools.lru_cache(maxsize=256)
def _constant(number: float, dtype: np.dtype[Any]) -> Tensor:
    return Tensor(np.broadcast_to(np.array(number, dtype), ()))  # read-only, since graphs share it


def with_ready_numbers(op: Primitive) -> Function:
    call = op.__call__

    def arithmetic(a: Any, b: Any, /) -> object:
        # 0 is left out: it equals −0, so the cache would confuse them.
        if type(b) in _NUMBERS and b and type(x := a._array) is np.ndarray and x.dtype in _FLOATS:
            return call(a, _constant(b, x.dtype))
        if type(a) in _NUMBERS and a and type(x := b._array) is np.ndarray and x.dtype in _FLOATS:
            return call(_constant(a, x.dtype), b)
        return call(a, b)

    return arithmetic
