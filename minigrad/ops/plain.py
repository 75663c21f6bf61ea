"""Functions with no gradient to give: comparisons, positions, shapes and step functions.

They take tensors and return what NumPy would: plain arrays and numbers.
"""

from typing import Any

import numpy as np

from minigrad.dispatch import implements
from minigrad.engine import raw

_NAMES = """
    equal not_equal less less_equal greater greater_equal isclose allclose array_equal
    isfinite isinf isnan signbit logical_and logical_or logical_not logical_xor
    bitwise_and bitwise_or bitwise_xor invert all any count_nonzero
    argmax argmin argsort nonzero flatnonzero argwhere
    shape ndim size result_type zeros_like ones_like empty_like
    sign floor ceil rint trunc round floor_divide
"""


def _on_values(function: Any) -> None:
    @implements(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        return function(*map(raw, args), **{key: raw(value) for key, value in kwargs.items()})


for _name in _NAMES.split():
    _on_values(getattr(np, _name))
