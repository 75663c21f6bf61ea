"""How a type checker learns that a tensor in gives a tensor out. Nothing here runs."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, cast, overload

from numpy.typing import ArrayLike

from minigrad.arrays import Array
from minigrad.core import Tensor

Options = ParamSpec("Options")


class KeepsTensors(Protocol[Options]):
    @overload
    def __call__(self, x: Tensor, /, *args: Options.args, **kwargs: Options.kwargs) -> Tensor: ...
    @overload
    def __call__(self, x: ArrayLike, /, *args: Options.args, **kwargs: Options.kwargs) -> Array: ...


def keeps_tensors(function: Callable[Concatenate[Any, Options], Array]) -> KeepsTensors[Options]:
    """Decorator for a function whose result is a tensor whenever its first argument is one."""
    return cast(KeepsTensors[Options], function)
