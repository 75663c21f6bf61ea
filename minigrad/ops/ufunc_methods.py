"""The methods of ufuncs, such as `np.add.reduce`, as the functions that do the same."""

import functools

import numpy as np

from minigrad.arrays import Array
from minigrad.arrays.types import Function
from minigrad.core import Tensor, implements
from minigrad.guards.custom import FALLBACKS
from minigrad.ops.operands import arrays
from minigrad.ops.special import logsumexp

_ALONG_AN_AXIS: dict[Function, Function] = {
    np.add.reduce: np.sum,
    np.multiply.reduce: np.prod,
    np.maximum.reduce: np.max,
    np.minimum.reduce: np.min,
    np.logaddexp.reduce: logsumexp,
    np.add.accumulate: np.cumsum,
    np.multiply.accumulate: np.cumprod,
}
for _method, _function in _ALONG_AN_AXIS.items():
    implements(_method)(functools.partial(_function, axis=0))


def _outer(method: Function, tensor: Tensor) -> Function | None:
    """`ufunc.outer`, for any ufunc of two arguments."""
    ufunc = getattr(method, "__self__", None)
    if not isinstance(ufunc, np.ufunc) or method != ufunc.outer:
        return None

    def outer(first: Array, second: Array) -> Array:
        a, b = arrays(first, second)
        table: Array = ufunc(a.reshape(a.shape + (1,) * b.ndim), b)
        return table

    return outer


FALLBACKS.append(_outer)
