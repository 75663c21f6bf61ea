"""NumPy functions that need no derivative rule of their own.

Comparisons, positions, shapes and step functions have no gradient: they take tensors and return
plain arrays and numbers. Methods of ufuncs, such as `np.add.reduce`, are other names for ops that
are defined elsewhere.
"""

import functools
import operator
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.arrays.aliasing import with_out_by_keyword
from minigrad.arrays.types import Function
from minigrad.core import Tensor, implements, raw
from minigrad.guards.arguments import check_one_device
from minigrad.guards.custom import FALLBACKS
from minigrad.guards.writes import call_with_out
from minigrad.ops.helpers import arrays, operands
from minigrad.ops.special import logsumexp

# -------------------------------------------------------------------------------------- no gradient

_NAMES = """
    equal not_equal less less_equal greater greater_equal isclose allclose array_equal array_equiv
    isfinite isinf isnan signbit logical_and logical_or logical_not logical_xor
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift gcd lcm all any count_nonzero
    isposinf isneginf isreal iscomplex isrealobj iscomplexobj isin
    argmax argmin nanargmax nanargmin argsort lexsort argpartition nonzero flatnonzero argwhere
    searchsorted digitize diag_indices_from tril_indices_from triu_indices_from ix_
    unravel_index ravel_multi_index shape ndim size linalg.matrix_rank result_type common_type
    min_scalar_type can_cast shares_memory may_share_memory
    sign floor ceil rint trunc round around fix floor_divide
    array2string array_repr array_str save savetxt savez savez_compressed
"""


def on_values(function: Function) -> None:
    """Let `function` take tensors, by calling it on their raw arrays. It gives no gradient."""
    is_ufunc = isinstance(function, np.ufunc)  # for which NumPy itself passes `out` by name

    @implements(function)
    def plain(*args: object, **kwargs: object) -> object:
        if not is_ufunc and len(args) > 1:
            before, named = with_out_by_keyword(function, args, kwargs)
            if "out" in named:
                return call_with_out(function, before, named)
        values = list(map(_raw, operands(*args) if is_ufunc else args))
        try:
            return function(*values, **{key: _raw(value) for key, value in kwargs.items()})
        except TypeError:
            check_one_device(function.__name__, values)
            raise


def _raw(value: Any) -> object:
    return type(value)(map(_raw, value)) if type(value) in (list, tuple) else raw(value)


WITHOUT_GRADIENT = {operator.attrgetter(name)(np) for name in _NAMES.split()}
for _function in WITHOUT_GRADIENT:
    on_values(_function)


# -------------------------------------------------------------------------------- methods of ufuncs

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
    """If `method` is some `ufunc.outer`, return a version that broadcasts; otherwise None."""
    ufunc = getattr(method, "__self__", None)
    if not isinstance(ufunc, np.ufunc) or method != ufunc.outer:
        return None

    def outer(first: Array, second: Array) -> Array:
        a, b = arrays(first, second)
        table: Array = ufunc(a.reshape(a.shape + (1,) * b.ndim), b)
        return table

    return outer


FALLBACKS.append(_outer)
