"""Running a module on other parameters than its own, as a pure function of them."""

from collections.abc import Callable, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from minigrad.core import Tensor
from minigrad.nn.module import Module, Parameter
from minigrad.ops.creation import tensor
from minigrad.random import Generator
from minigrad.saving.saveable import Saveable, attributes

Result = TypeVar("Result")


def functional_call(
    module: Callable[..., Result],
    tensors: Mapping[str, ArrayLike],
    /,
    *args: object,
    **kwargs: object,
) -> Result:
    """`module(*args, **kwargs)` with `tensors` for the parameters and buffers of those names.

    The result is differentiable in `tensors`, and in the module's other parameters. A tied weight
    is given under any one of its names. The call runs on a copy of the module, so that the module
    stays as it is, running statistics included. As in PyTorch, `args` may come as one tuple.

        >>> from minigrad import nn
        >>> functional_call(nn.Linear(2, 1, bias=False), {"weight": [[1, 2]]}, [3, 4]).item()
        11.0
    """
    if not isinstance(module, Module):
        raise TypeError(f"functional_call takes an nn.Module, not a {type(module).__name__}")
    own = dict(module._named_tensors())
    copies: dict[int, Any] = {}
    given: dict[int, str] = {}
    for name, value in tensors.items():
        if name not in own:
            raise ValueError(f"the module has no parameter or buffer {name!r}, only {list(own)}")
        if tensors[other := given.setdefault(id(own[name]), name)] is not value:
            raise ValueError(f"{other} and {name} are tied: give a value for only one of them")
        copies[id(own[name])] = _stand_in(own[name], value, name)
    for buffer in module.buffers():  # `forward` may write into one
        if id(buffer) not in copies and not buffer.requires_grad:
            copies[id(buffer)] = buffer.copy()
    if len(args) == 1 and type(args[0]) is tuple:
        args = args[0]
    twin: Callable[..., Result] = _copied(module, copies)
    return twin(*args, **kwargs)


def _stand_in(old: Tensor, value: ArrayLike, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        keeps_type = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        value = tensor(value, None if keeps_type else old.dtype, old.device)
    if value.shape != old.shape:
        raise ValueError(f"{name} has shape {old.shape}, but got {value.shape}")
    if isinstance(old, Parameter):  # so that `parameters()` finds it, say for a penalty
        node, value = value.node, Parameter(value, requires_grad=False)
        value.node = node
    return value


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """`value` with `copies` in place of the objects of those ids, wherever it refers to them."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Saveable) and not isinstance(value, Generator):  # noise must move on
        twin = copies[id(value)] = object.__new__(type(value))
        for name, item in attributes(value).items():
            object.__setattr__(twin, name, _copied(item, copies))
        return twin
    if type(value) in (list, tuple):
        return type(value)(_copied(item, copies) for item in value)
    if type(value) is dict:
        return {key: _copied(item, copies) for key, item in value.items()}
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _copied(value.__self__, copies))
    if type(value) is partial:
        function, args, keywords = _copied((value.func, value.args, value.keywords), copies)
        return partial(function, *args, **keywords)
    if isinstance(value, FunctionType) and (value.__closure__ or value.__defaults__):
        return _copied_closure(value, copies)
    return value


def _copied_closure(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """Such as `lambda x: self.layer(x)`, which would otherwise use the module's own weights."""
    cells = [CellType() for _ in function.__closure__ or ()]
    twin = FunctionType(function.__code__, function.__globals__, closure=tuple(cells))
    copies[id(function)] = twin
    for new, cell in zip(cells, function.__closure__ or (), strict=True):
        if cell != new:  # the variable has been assigned
            new.cell_contents = _copied(cell.cell_contents, copies)
    twin.__defaults__ = _copied(function.__defaults__, copies)
    twin.__kwdefaults__ = _copied(function.__kwdefaults__, copies)
    vars(twin).update(vars(function))
    return twin
