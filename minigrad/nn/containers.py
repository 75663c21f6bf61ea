"""Putting modules together: containers, reshaping layers for them, and `functional_call`.

A container's members are its attributes, named "0", "1", ... or by key, so that state dicts have
PyTorch's keys.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, Self, TypeVar, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from minigrad.arrays import devices
from minigrad.core import Tensor
from minigrad.nn.module import Module, Parameter
from minigrad.ops.creation import tensor
from minigrad.random import Generator
from minigrad.saving.saveable import Saveable, attributes


class _Container(Module):
    """A module whose members are those of its attributes that have the type `_holds`."""

    _holds: type = Module

    def _add(self, key: str, member: object) -> None:
        if not isinstance(member, self._holds):
            raise TypeError(
                f"{type(self).__name__} holds {self._holds.__name__}s, not {type(member).__name__}"
            )
        setattr(self, key, member)

    def _add_named(self, key: str, member: object) -> None:
        """Add a member under a user's key, which must be usable in a dotted path."""
        if not key or key.startswith("_") or "." in key or hasattr(type(self), key):
            raise ValueError(f"{key!r} cannot name a module: it is empty, dotted or reserved")
        self._add(key, member)

    def _members(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if isinstance(value, self._holds)}

    def __len__(self) -> int:
        return len(self._members())


class ModuleList(_Container):
    """A list of modules, whose parameters are trained and saved with the module that holds it."""

    def __init__(self, modules: Iterable[object] = ()):
        self.extend(modules)

    def append(self, member: object) -> Self:
        number = len(self)
        while str(number) in vars(self):  # a slice of a `Sequential` keeps its members' numbers
            number += 1
        self._add(str(number), member)
        return self

    def extend(self, members: Iterable[object]) -> Self:
        for member in members:
            self.append(member)
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members().values())

    def __getitem__(self, index: int | slice) -> Any:
        return list(self)[index]

    def __setitem__(self, index: int, member: object) -> None:
        self._add(list(self._members())[index], member)


class ParameterList(ModuleList):
    """A list of parameters, which are trained and saved with the module that holds it."""

    _holds = Parameter


class Sequential(ModuleList):
    """Modules applied one after another. They are numbered, or named by one dict of them.

    A slice of it is a `Sequential` with the same layers, under the same names.
    """

    def __init__(self, *modules: Module | Mapping[str, Module]):
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for key, module in modules[0].items():
                self._add_named(key, module)
        else:
            super().__init__(modules)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._members().items())[index]))
        return super().__getitem__(index)

    def forward(self, input: ArrayLike) -> Tensor:
        result: Any = input
        if devices.is_array(input) and result.dtype.kind == "f":
            # The first layer may have no weights to take a dtype from.
            result = self.as_input(input)
        for module in self:
            result = module(result)
        return cast(Tensor, result)


class ModuleDict(_Container):
    """A dict of modules, whose parameters are trained and saved with the module that holds it."""

    def __init__(self, modules: Mapping[str, Module] | None = None):
        for key, module in (modules or {}).items():
            self[key] = module

    def __setitem__(self, key: str, module: Module) -> None:
        self._add_named(key, module)

    def __getitem__(self, key: str) -> Any:
        return self._members()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members())

    def keys(self) -> Iterable[str]:
        return self._members().keys()

    def values(self) -> Iterable[Any]:
        return self._members().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._members().items()


# ------------------------------------------------------------------------- layers that only reshape


Anything = TypeVar("Anything")


def _as_tensor(layer: Module, x: ArrayLike) -> Tensor:
    """`as_input`, except that integers stay integers: they may be on their way to an Embedding."""
    if isinstance(x, Tensor):
        return x
    values = tensor(x)
    return layer.as_input(x) if values.dtype.kind == "f" else values


class Identity(Module):
    """Returns its input. Its constructor ignores all arguments, so it can replace any layer."""

    def __init__(self, *args: object, **kwargs: object):
        pass

    def forward(self, input: Anything) -> Anything:
        return input


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1):
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: ArrayLike) -> Tensor:
        x = _as_tensor(self, input)
        start, end = (normalize_axis_index(d, x.ndim) for d in (self.start_dim, self.end_dim))
        if start > end:
            raise ValueError(f"start_dim {self.start_dim} comes after end_dim {self.end_dim}")
        return x.reshape(*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :])


class Unflatten(Module):
    """Splits the axis `dim` into several: `Unflatten(1, (1, 28, 28))` makes images of rows."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]):
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: ArrayLike) -> Tensor:
        x = _as_tensor(self, input)
        axis = normalize_axis_index(self.dim, x.ndim)
        return x.reshape(*x.shape[:axis], *self.unflattened_size, *x.shape[axis + 1 :])


# ------------------------------------------------------------- running a module on other parameters


Result = TypeVar("Result")


def functional_call(
    module: Callable[..., Result],
    tensors: Mapping[str, ArrayLike],
    /,
    *args: object,
    **kwargs: object,
) -> Result:
    """Call `module(*args, **kwargs)` with `tensors` in place of its tensors of those names.

    They replace parameters or buffers. The result is differentiable in `tensors`, and in the
    module's other parameters. A tied weight is given under any one of its names. The call runs on a
    copy of the module, so that the module stays as it is, running statistics included. As in
    PyTorch, `args` may come as one tuple.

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
        copies[id(own[name])] = _replacement(own[name], value, name)
    for buffer in module.buffers():  # `forward` may write into one
        if id(buffer) not in copies and not buffer.requires_grad:
            copies[id(buffer)] = buffer.copy()
    if len(args) == 1 and type(args[0]) is tuple:
        args = args[0]
    clone: Callable[..., Result] = _copied(module, copies)
    return clone(*args, **kwargs)


def _replacement(old: Tensor, value: ArrayLike, name: str) -> Tensor:
    """Return `value` as a tensor that can take the place of `old`, with its graph intact."""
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
    """Copy `value`, replacing each object whose id is a key of `copies` by that key's entry.

    Modules, containers, methods and closures are copied, and `copies` gains the modules and
    closures. Other tensors and random generators are shared with the original.
    """
    if id(value) in copies:
        return copies[id(value)]
    # A generator is shared: a copy would draw the same noise in every call.
    if isinstance(value, Saveable) and not isinstance(value, Generator):
        clone = copies[id(value)] = object.__new__(type(value))
        for name, item in attributes(value).items():
            object.__setattr__(clone, name, _copied(item, copies))
        return clone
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
    """Copy a function with its captured variables passed through `_copied`.

    Otherwise a function such as `lambda x: self.layer(x)` would use the original module's weights.
    """
    cells = [CellType() for _ in function.__closure__ or ()]
    clone = FunctionType(function.__code__, function.__globals__, closure=tuple(cells))
    copies[id(function)] = clone
    for new, cell in zip(cells, function.__closure__ or (), strict=True):
        if cell != new:  # the variable has been assigned
            new.cell_contents = _copied(cell.cell_contents, copies)
    clone.__defaults__ = _copied(function.__defaults__, copies)
    clone.__kwdefaults__ = _copied(function.__kwdefaults__, copies)
    vars(clone).update(vars(function))
    return clone
