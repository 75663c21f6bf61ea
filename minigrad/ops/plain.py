"""Functions with no gradient to give: comparisons, positions, shapes and step functions.

They take tensors and return what NumPy would: plain arrays and numbers.
"""

import operator
from typing import Any

import numpy as np

from minigrad.arrays.aliasing import with_out_by_keyword
from minigrad.arrays.types import Function
from minigrad.core import implements, raw
from minigrad.guards.arguments import check_one_device
from minigrad.guards.writes import call_with_out
from minigrad.ops.operands import operands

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


FUNCTIONS = {operator.attrgetter(name)(np) for name in _NAMES.split()}
for _function in FUNCTIONS:
    on_values(_function)
