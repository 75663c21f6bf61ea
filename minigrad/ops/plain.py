"""Functions with no gradient to give: comparisons, positions, shapes and step functions.

They take tensors and return what NumPy would: plain arrays and numbers.
"""

from typing import Any

import numpy as np

from minigrad.core import implements, raw
from minigrad.guards.arguments import check_one_device
from minigrad.ops.operands import operands

_NAMES = """
    equal not_equal less less_equal greater greater_equal isclose allclose array_equal
    isfinite isinf isnan signbit logical_and logical_or logical_not logical_xor
    bitwise_and bitwise_or bitwise_xor invert all any count_nonzero
    isposinf isneginf isreal iscomplex isrealobj iscomplexobj isin
    argmax argmin argsort argpartition nonzero flatnonzero argwhere searchsorted digitize
    shape ndim size result_type
    sign floor ceil rint trunc round around floor_divide
"""


def _on_values(function: Any) -> None:
    @implements(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        if isinstance(function, np.ufunc):
            args = tuple(operands(*args))
        try:
            return function(*map(raw, args), **{key: raw(value) for key, value in kwargs.items()})
        except TypeError:
            check_one_device(function.__name__, list(map(raw, args)))
            raise


for _name in _NAMES.split():
    _on_values(getattr(np, _name))
