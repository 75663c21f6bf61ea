"""An object's state: all of its attributes. A checkpoint is a `snapshot` of it."""

import dataclasses
from typing import Any, ClassVar

from minigrad.arrays import devices
from minigrad.core import Tensor, raw
from minigrad.saving import names

State = dict[str, Any]
_CODE = "__code__"  # stands in a snapshot for what the resuming program has made itself


class Saveable:
    """Base class of what `save` can write: layers, models, optimisers and their parts.

    A subclass needs no code for it. Its state is every attribute, and `load` puts them into a new
    object without calling the constructor. As for pickle, `__getstate__` may return another dict,
    which `__setstate__` then receives.
    """

    classes: ClassVar[dict[str, type]] = names.SAVEABLE
    _caches: ClassVar[tuple[str, ...]] = ()  # attributes that are rebuilt on demand: not state
    _settings: ClassVar[tuple[str, ...]] = ()  # what a resuming program supplies: in no checkpoint

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Saveable.classes[names.class_name(cls)] = cls

    def __getstate__(self) -> State:
        caches = type(self)._caches
        return {name: value for name, value in attributes(self).items() if name not in caches}

    def _from_format_1(self, state: State) -> State:
        """Today's attributes, from those in a file of format 1, where inner objects are dicts.

        The constructor has run, so what is left out keeps the value that it gave.
        """
        return state


def attributes(value: object) -> State:
    """What `vars` gives, and what is in `__slots__`."""
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}


def state_of(value: object) -> State:
    return value.__getstate__() if isinstance(value, Saveable) else attributes(value)


def set_state(value: object, state: State) -> None:
    """The inverse of `state_of`."""
    if isinstance(value, Saveable) and hasattr(value, "__setstate__"):
        value.__setstate__(state)
        return
    for name, item in state.items():
        if name in ("__class__", "__dict__"):
            raise ValueError(f"its header sets the attribute {name}")
        object.__setattr__(value, name, item)


def snapshot(value: Any, owners: tuple[int, ...] = ()) -> Any:
    """The state of `value`, with a dict for each object. Arrays are not copied."""
    if isinstance(value, Saveable) or dataclasses.is_dataclass(type(value)):
        if id(value) in owners:  # a child that refers back to its parent
            return _CODE
        supplied = type(value)._settings if isinstance(value, Saveable) else ()
        state = {name: item for name, item in state_of(value).items() if name not in supplied}
        return {"__class__": names.class_name(type(value))} | snapshot(state, (*owners, id(value)))
    if isinstance(value, Tensor):
        return value if value.grad is None else value.detach()  # the next step makes a new `.grad`
    if isinstance(value, dict):
        if any(isinstance(key, Tensor | Saveable) for key in value):
            raise TypeError("a checkpoint cannot hold a dict by tensors or modules: use a list")
        return {key: snapshot(item, owners) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(snapshot(item, owners) for item in value)
    return _CODE if callable(value) else value


def restore(current: Any, saved: Any, name: str = "") -> Any:
    """Put a `snapshot` back into `current`, and return what should stand in its place.

    Objects, tensors, lists and dicts keep their identity, so that all who hold one see the change.
    """
    if isinstance(saved, dict) and (isinstance(current, Saveable) or "__class__" in saved):
        return _restore_object(current, dict(saved), name)
    if isinstance(current, Tensor) and isinstance(saved, Tensor) and current.is_leaf:
        if current.shape == saved.shape:
            current.edit()[...] = devices.asarray(raw(saved), current.device)
            return current
        if current.requires_grad:
            raise ValueError(f"{name[1:]} has shape {current.shape}, but {saved.shape} was saved")
    if type(saved) is dict:
        current = current if isinstance(current, dict) else {}
        entries = _restore_entries(current, saved, name)
        current.clear()
        current.update(entries)
        return current
    if type(saved) in (list, tuple):
        own = dict(enumerate(current if isinstance(current, list | tuple) else ()))
        items = _restore_entries(own, dict(enumerate(saved)), name).values()
        if type(current) is list:
            current[:] = items
            return current
        return type(saved)(items)
    return saved


def _restore_entries(own: dict[Any, Any], saved: dict[Any, Any], name: str) -> dict[Any, Any]:
    entries = {}
    for key, item in saved.items():
        if not (isinstance(item, str) and item == _CODE):
            entries[key] = restore(own.get(key), item, f"{name}.{key}")
        elif key in own:
            entries[key] = own[key]
    return entries


def _restore_object(current: Any, saved: State, name: str) -> Any:
    kind = saved.pop("__class__", None)
    if kind is None:
        saved = current._from_format_1(saved)
    elif current is None:  # it was made during training
        current = object.__new__(names.find_class(kind))
        set_state(current, _restore_entries({}, saved, name))
        return current
    elif (kind := kind.rpartition(".")[2]) != type(current).__name__:
        raise ValueError(f"{name[1:]} is a {type(current).__name__}, but a {kind} was saved")
    own = state_of(current)
    set_state(current, own | _restore_entries(own, saved, name))
    return current
