"""Modules that hold other modules or parameters. Members are attributes, named as in PyTorch."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, cast

from numpy.typing import ArrayLike

from minigrad.arrays import devices
from minigrad.core import Tensor
from minigrad.nn.module import Module, Parameter


class _Container(Module):
    _holds: type = Module

    def _add(self, key: str, member: object) -> None:
        if not isinstance(member, self._holds):
            raise TypeError(
                f"{type(self).__name__} holds {self._holds.__name__}s, not {type(member).__name__}"
            )
        setattr(self, key, member)

    def _add_named(self, key: str, member: object) -> None:
        if not key or key.startswith("_") or "." in key or hasattr(type(self), key):
            raise ValueError(f"{key!r} cannot name a module: it is empty, dotted or reserved")
        self._add(key, member)

    def _members(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if isinstance(value, self._holds)}

    def __len__(self) -> int:
        return len(self._members())


class ModuleList(_Container):
    """A list of modules."""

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
    """A list of parameters."""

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
    """Modules by name."""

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
