"""The table through which NumPy's own functions reach our differentiable versions.

Given a tensor, `np.tanh(x)`, `x * y` and `x.sum()` all look their NumPy function up in this table.
The modules in `ops/` fill it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import hooks

if TYPE_CHECKING:
    from minigrad.core.tensor import Tensor

Implementation = TypeVar("Implementation", bound=Function)
Operator: TypeAlias = Callable[["Tensor", object], "Tensor"]

IMPLEMENTATIONS: dict[Function, Function] = {}


def implements(*numpy_functions: Function) -> Callable[[Implementation], Implementation]:
    """Decorator: call this function whenever one of `numpy_functions` is given a tensor."""

    def register(function: Implementation) -> Implementation:
        IMPLEMENTATIONS.update(dict.fromkeys(numpy_functions, function))
        return function

    return register


def call(tensor: "Tensor", function: Function, args: Arguments, kwargs: Keywords) -> Any:
    """Run our version of a NumPy function that was given `tensor`."""
    if "out" in kwargs or (ours := IMPLEMENTATIONS.get(function)) is None:
        return hooks.on_unknown(tensor, function, args, kwargs)
    try:
        return ours(*args, **kwargs)
    except TypeError:
        hooks.on_failure(function, args, kwargs)
        raise


def operators(ufunc: Function) -> tuple[Operator, Operator]:
    """The methods for `x * y` and `2 * x`, say. With no keywords to check, they skip `call`."""
    return lambda x, y: IMPLEMENTATIONS[ufunc](x, y), lambda y, x: IMPLEMENTATIONS[ufunc](x, y)
