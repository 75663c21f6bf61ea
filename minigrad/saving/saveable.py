"""An object's state, which is all of its attributes, and how a checkpoint takes and restores it.

`snapshot` turns objects into nested dicts that can be saved. `restore` writes those back into the
objects that the resuming program has made.
"""

import dataclasses
import inspect
from collections import deque
from collections.abc import Container
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from minigrad.arrays import devices
from minigrad.core import Tensor, raw
from minigrad.saving import migrations, names

State = dict[str, Any]
# In a snapshot, this marks what the resuming program makes itself. A function's name follows it.
CODE = "__code__"


class Saveable:
    """Base class of what `save` can write: layers, models, optimisers and their parts.

    A subclass needs no code for it. Its state is every attribute, and `load` puts them into a new
    object without calling the constructor. As for pickle, `__getstate__` may return another dict,
    which `__setstate__` then receives.
    """

    classes: ClassVar[dict[str, type]] = names.SAVEABLE
    _caches: ClassVar[tuple[str, ...]] = ()  # attributes that are rebuilt on demand: not state
    _settings: ClassVar[tuple[str, ...]] = ()  # what a resuming program supplies: in no checkpoint
    _setting_buffers: ClassVar[tuple[str, ...]] = ()  # buffers that a checkpoint compares

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Saveable.classes[names.class_name(cls)] = cls

    def __getstate__(self) -> State:
        caches = type(self)._caches
        return {name: value for name, value in attributes(self).items() if name not in caches}


def attributes(value: object) -> State:
    """An object's attributes by name: those in its `__dict__`, and those in its `__slots__`."""
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}


def state_of(value: object) -> State:
    """What is saved of an object: its attributes, or what its `__getstate__` returns."""
    return value.__getstate__() if isinstance(value, Saveable) else attributes(value)


def blank(cls: type) -> Any:
    """An object with no attributes. No constructor runs."""
    return cls() if cls is SimpleNamespace else object.__new__(cls)


def set_attributes(value: object, state: State) -> None:
    """The inverse of `attributes`. It runs no property's setter and no `__setattr__`."""
    for name, item in state.items():
        if name in ("__class__", "__dict__"):
            raise ValueError(f"its header sets the attribute {name}")
        slot = inspect.getattr_static(type(value), name, None)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(value, item)
        else:
            vars(value)[name] = item


def set_state(value: object, state: State) -> None:
    """The inverse of `state_of`."""
    if isinstance(value, Saveable) and hasattr(type(value), "__setstate__"):
        type(value).__setstate__(value, state)  # type: ignore[attr-defined]
    else:
        set_attributes(value, state)
    migrations.from_format_2(value)


def _has_attributes_as_state(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, Saveable) or dataclasses.is_dataclass(kind) or kind is SimpleNamespace


def _is_sequence(value: object) -> bool:
    return type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields"))


def _sequence_like(model: Any, items: list[Any]) -> Any:
    """`items` as a list, tuple or named tuple of the same type as `model`."""
    return model._make(items) if hasattr(model, "_fields") else type(model)(items)


def _numbers(buffer: object) -> object:
    """A 0-d or 1-d buffer as a number or a list, so that a checkpoint compares it as a setting."""
    if not isinstance(buffer, Tensor) or buffer.requires_grad:
        return buffer
    return list(buffer.numpy()) if buffer.ndim else buffer.numpy()[()]


def is_code(item: object) -> bool:
    """Whether an entry of a snapshot stands for a function, or for a reference to a parent."""
    return isinstance(item, str) and item.startswith(CODE)


def snapshot(value: Any, owners: tuple[int, ...] = (), detach: bool = True) -> Any:
    """The state of `value`, with a dict for each object. Arrays are not copied.

    With `detach`, a tensor that has a `.grad` is replaced by one without: the next step makes it.
    """
    if _has_attributes_as_state(value):
        if id(value) in owners:  # a child that refers back to its parent
            return CODE
        state = dict(state_of(value))
        if isinstance(value, Saveable):
            state = {
                name: item for name, item in state.items() if name not in type(value)._settings
            }
            state |= {name: _numbers(getattr(value, name)) for name in value._setting_buffers}
        state = snapshot(state, (*owners, id(value)), detach)
        return {"__class__": names.class_name(type(value))} | state
    if isinstance(value, Tensor):
        return value.detach() if detach and value.grad is not None else value
    if isinstance(value, dict):
        if any(isinstance(key, Tensor | Saveable) for key in value):
            raise TypeError("a checkpoint cannot hold a dict by tensors or modules: use a list")
        return {key: snapshot(item, owners, detach) for key, item in value.items()}
    if _is_sequence(value):
        return _sequence_like(value, [snapshot(item, owners, detach) for item in value])
    return f"{CODE} {names.describe_code(value)}" if callable(value) else value


def check_restorable(value: object, name: str, in_place: bool = True) -> None:
    """Raise TypeError unless `restore` can give `value` back all of its state.

    What lies in a list or a dict need not be restored `in_place`, since it can be replaced there.
    """
    if _has_attributes_as_state(value):
        return
    if callable(value) or (isinstance(value, dict) and attributes(value)):
        raise TypeError(
            f"a checkpoint cannot see the state of {name}, a {type(value).__name__}: "
            "keep what it changes, or make its class an mg.Saveable"
        )
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            check_restorable(item, f"{name}[{key!r}]", in_place and isinstance(value, tuple))
    elif in_place and not (
        isinstance(value, set | deque | np.random.Generator)
        or (value.is_leaf if isinstance(value, Tensor) else _is_writable_array(value))
    ):
        raise TypeError(
            f"a checkpoint cannot restore {name}, a {type(value).__name__}, in place: "
            + _way_to_keep(value)
        )


def _way_to_keep(value: object) -> str:
    """Advice on how to put a value that cannot be restored in place into a checkpoint."""
    import argparse

    if isinstance(value, np.random.RandomState):
        return "draw from np.random.default_rng(seed), and keep that"
    if isinstance(value, argparse.Namespace):
        return "keep vars() of it, or pass that as settings if it must not change"
    if value is None or np.isscalar(value) or isinstance(value, Tensor) or devices.is_array(value):
        return "keep a dict that holds it, and read it from there"
    return "hold its state in a dict of numbers, text and arrays, or in an mg.Saveable"


def _is_writable_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.flags.writeable)
    return devices.is_array(value) and devices.device_of(value) == "gpu"


def restore(current: Any, saved: Any, name: str = "", rebound: Container[str] = ()) -> Any:
    """Put a `snapshot` back into `current`, and return what should stand in its place.

    Objects, tensors, arrays, generators and containers keep their identity, so that all who hold
    one see the change. The exception is an array or untrained tensor whose dotted path is in
    `rebound`: the saved run had assigned another there, so the one it began with is left as it is.
    """
    if isinstance(saved, dict) and (isinstance(current, Saveable) or "__class__" in saved):
        return _restore_object(current, dict(saved), name, rebound)
    if isinstance(current, Tensor) and isinstance(saved, Tensor) and current.is_leaf:
        if name[1:] in rebound and not current.requires_grad:
            return saved if saved.device == current.device else saved.to(current.device)
        if current.shape == saved.shape:
            current.edit()[...] = devices.asarray(raw(saved), current.device)
            return current
        if current.requires_grad:
            raise ValueError(f"{name[1:]} has shape {current.shape}, but {saved.shape} was saved")
    if _is_writable_array(current) and devices.is_array(saved) and name[1:] not in rebound:
        if (current.shape, current.dtype) != (saved.shape, saved.dtype):
            return saved
        current[...] = devices.asarray(saved, devices.device_of(current))
        return current
    if isinstance(saved, np.random.Generator) and isinstance(current, np.random.Generator):
        current.bit_generator.state = saved.bit_generator.state
        return current
    if type(saved) in (set, deque) and type(current) is type(saved):
        members = list(saved)
        current.clear()
        (current.update if type(saved) is set else current.extend)(members)
        return current
    if type(saved) is dict:
        current = current if isinstance(current, dict) else {}
        entries = _restore_entries(current, saved, name, rebound)
        current.clear()
        for key, item in entries.items():
            current[key] = item
        return current
    if _is_sequence(saved):
        own = dict(enumerate(current if isinstance(current, list | tuple) else ()))
        items = list(_restore_entries(own, dict(enumerate(saved)), name, rebound).values())
        if type(current) is list:
            current[:] = items
            return current
        unchanged = list(map(id, items)) == list(map(id, own.values()))
        return (
            current if unchanged and type(current) is type(saved) else _sequence_like(saved, items)
        )
    return saved


def _restore_entries(
    own: dict[Any, Any], saved: dict[Any, Any], name: str, rebound: Container[str]
) -> dict[Any, Any]:
    """`restore` for each entry of a dict. Where the snapshot marks code, the program's stays."""
    entries = {}
    for key, item in saved.items():
        if not is_code(item):
            entries[key] = restore(own.get(key), item, f"{name}.{key}", rebound)
        elif key in own:
            entries[key] = own[key]
    return entries


def _restore_object(current: Any, saved: State, name: str, rebound: Container[str]) -> Any:
    """`restore` for an object, which has the saved class, or is None if training makes it."""
    kind, made_in_training = saved.pop("__class__", None), current is None
    if kind is None:
        saved = migrations.from_format_1(current, saved)
    elif made_in_training:
        current = blank(names.find_class(kind))
    elif (short := kind.rpartition(".")[2]) != type(current).__name__:
        raise ValueError(f"{name[1:]} is a {type(current).__name__}, but a {short} was saved")
    elif kind != (own_kind := names.class_name(type(current))) and (
        kind.startswith("minigrad.") or own_kind.startswith("minigrad.")  # only a user's can move
    ):
        raise ValueError(f"{name[1:]} is a {own_kind}, but a {kind} was saved")
    for key in current._setting_buffers if isinstance(current, Saveable) else ():
        if not isinstance(saved.get(key), Tensor | None):
            saved[key] = Tensor(devices.asarray(np.asarray(saved[key])))
    own = {} if made_in_training else state_of(current)
    set_state(current, own | _restore_entries(own, saved, name, rebound))
    return current
