"""The table through which NumPy's own functions reach our differentiable versions.

Given a tensor, `np.tanh(x)`, `x * y` and `x.sum()` all end in `call`, which looks the NumPy
function up in the table. The modules in `ops/` fill it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import hooks

if TYPE_CHECKING:
    from minigrad.core.tensor import Tensor

Implementation = TypeVar("Implementation", bound=Function)

IMPLEMENTATIONS: dict[Function, Function] = {}


def implements(*numpy_functions: Function) -> Callable[[Implementation], Implementation]:
    """Decorator: call this function whenever one of `numpy_functions` is given a tensor."""

    def register(function: Implementation) -> Implementation:
        IMPLEMENTATIONS.update(dict.fromkeys(numpy_functions, function))
        return function

    return register


def call(tensor: "Tensor", function: Function, args: Arguments, kwargs: Keywords) -> Any:
    """Run our version of a NumPy function that was given `tensor`."""
    if "out" in kwargs:
        return hooks.on_out(function, args, kwargs)
    ours = IMPLEMENTATIONS.get(function) or hooks.on_unknown(function, tensor)
    try:
        return ours(*args, **kwargs)
    except TypeError:
        hooks.on_mismatch(function, ours, args, kwargs)
        raise
