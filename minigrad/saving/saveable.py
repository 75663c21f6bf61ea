"""What it takes for an object to be saved: its constructor's arguments and its state."""

import inspect
from typing import Any, ClassVar, Self

import numpy as np

from minigrad.arrays import devices
from minigrad.core import Tensor

_SCALARS = (bool, int, float, str, type(None), np.number, np.bool_)


class Saveable:
    """Base class of all that `save` can write: layers, models, optimisers and their parts.

    A subclass needs no code for it. The constructor's arguments are remembered, and the state is
    every public attribute that holds data: numbers, text, arrays, tensors, other saveable objects,
    and lists, tuples and dicts of those. Functions and `_private` attributes are not saved, so the
    constructor must be able to make them again.
    """

    classes: ClassVar[dict[str, type["Saveable"]]] = {}  # the only classes that a file can name
    _call: tuple[tuple[Any, ...], dict[str, Any]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Saveable.classes[class_name(cls)] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._call = _copy_containers((args, kwargs))  # the caller may go on to change a list
        return self

    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """How to call the constructor again: by keyword where possible, and with no device."""
        args, kwargs = self._call
        if type(self).__init__ is object.__init__:
            return (), {}
        parameters = list(inspect.signature(type(self).__init__).parameters.values())[1:]
        if all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters[: len(args)]):
            args, kwargs = (), dict(zip([p.name for p in parameters], args, strict=False)) | kwargs
        return args, {key: value for key, value in kwargs.items() if key != "device"}

    def __getstate__(self) -> dict[str, Any]:
        """For pickle and copy. The arguments as given may hold a generator, which neither takes."""
        return vars(self) | {"_call": self._arguments()}

    def _state(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if not k.startswith("_") and is_data(v)}


def _copy_containers(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_containers, value))
    return value


def class_name(cls: type) -> str:
    """A class's name in a file. Ours omit the module, so that moving a class breaks no file."""
    package = cls.__module__.split(".")[0]
    return f"{package if package == 'minigrad' else cls.__module__}.{cls.__qualname__}"


def is_data(value: Any) -> bool:
    """Whether `value` can be written to a file."""
    if isinstance(value, list | tuple):
        return all(map(is_data, value))
    if isinstance(value, dict):
        return all(isinstance(k, str | int) and is_data(v) for k, v in value.items())
    return isinstance(value, (*_SCALARS, Tensor, Saveable)) or devices.is_array(value)


def snapshot(value: Any) -> Any:
    """The state of `value` with every saveable object replaced by a dict. Arrays are not copied."""
    if isinstance(value, Saveable):
        return snapshot(value._state())
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [snapshot(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def restore(current: Any, saved: Any, name: str = "") -> Any:
    """Put a `snapshot` back into the objects of `current`, and return what should replace it.

    Tensors keep their identity, so optimisers and tied layers still refer to the right ones.
    """
    if isinstance(current, Saveable) and isinstance(saved, dict):
        for key, item in saved.items():
            setattr(current, key, restore(getattr(current, key, None), item, f"{name}.{key}"))
        return current
    if isinstance(current, Tensor) and isinstance(saved, Tensor):
        if current.shape == saved.shape:
            current.edit()[...] = devices.asarray(saved.data, current.device)
            return current
        if current.requires_grad:
            raise ValueError(f"{name[1:]} has shape {current.shape}, but {saved.shape} was saved")
    if isinstance(current, dict) and isinstance(saved, dict):
        return {k: restore(current.get(k), item, f"{name}.{k}") for k, item in saved.items()}
    if isinstance(current, list | tuple) and type(saved) is type(current):
        padded = [*current, *[None] * len(saved)]
        return type(saved)(restore(padded[i], item, f"{name}.{i}") for i, item in enumerate(saved))
    return saved
