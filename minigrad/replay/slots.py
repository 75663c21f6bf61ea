"""Slots, the places that hold a function's captured state, and tripwires to put into them.

A slot is anything that can be assigned to: a global, a closure cell, an attribute or an item.
`Watch` reads thousands of them quickly before a replay, and restores them after a recording.
"""

import collections
import functools
import itertools
import operator
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

MISSING = object()  # the value of a slot that does not exist
SlotName: TypeAlias = tuple[int, object]
_SEQUENCES = (list, collections.deque)


class Slot(NamedTuple):
    """A place that holds a value: `key` within `holder`.

    `kind` is "item" for a dict, "index" for a list or deque, "member" for a class, and "attribute"
    for any other object.
    """

    kind: str
    holder: Any
    key: Any

    @property
    def name(self) -> SlotName:
        """A hashable identifier for the slot."""
        return id(self.holder), self.key

    def get(self) -> Any:
        kind, holder, key = self
        if kind == "index":
            return holder[key] if key < len(holder) else MISSING
        if kind == "attribute":
            return getattr(holder, key, MISSING)
        return dict.get(holder, key, MISSING) if kind == "item" else vars(holder).get(key, MISSING)

    def put(self, value: object) -> None:
        """Store `value`, bypassing any custom `__setattr__`. MISSING deletes the slot."""
        kind, holder, key = self
        if kind in ("item", "index"):
            operator.delitem(holder, key) if value is MISSING else holder.__setitem__(key, value)
        elif value is MISSING:
            delattr(holder, key)
        elif isinstance(holder, functools.partial):
            holder.__setstate__((holder.func, value, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
        else:
            (type if kind == "member" else object).__setattr__(holder, key, value)


class Watch:
    """The slots to check before a replay, and the containers whose keys or lengths must stay."""

    def __init__(self) -> None:
        # A list of holders and a list of keys for each kind of slot, so that `read` has no loop.
        self._by_kind: dict[str, tuple[list[Any], list[Any]]] = {
            kind: ([], []) for kind in ("item", "index", "member", "attribute")
        }
        self._members: list[types.MappingProxyType[str, object]] = []
        self._containers: list[Any] = []  # dicts, sequences, sets and classes
        self._views: list[Any] = []  # the same, with `vars` of each class
        self._contents: list[Any] = []
        self._sizes: list[int] = []
        self._keyed: list[Any] = []  # those whose keys and their order matter
        self._keys: list[object] = []

    def add(self, slot: Slot) -> None:
        holders, keys = self._by_kind[slot.kind]
        holders.append(slot.holder)
        keys.append(slot.key)
        if slot.kind == "member":
            self._members.append(vars(slot.holder))

    def add_container(self, container: Any) -> None:
        """Watch the length of a container and, for a dict or set, its keys and their order."""
        view = vars(container) if isinstance(container, type) else container
        self._containers.append(container)
        self._views.append(view)
        self._contents.append(dict(view) if hasattr(view, "keys") else list(view))
        self._sizes.append(len(view))
        if isinstance(container, dict | set):
            self._keyed.append(container)
            self._keys += container

    @property
    def slots(self) -> list[Slot]:
        return [
            Slot(kind, holder, key)
            for kind, (holders, keys) in self._by_kind.items()
            for holder, key in zip(holders, keys, strict=True)
        ]

    def read(self) -> list[Any] | None:
        """Return each slot's value, or None if a container's keys or length have changed."""
        if list(map(len, self._views)) != self._sizes or any(
            map(operator.is_not, itertools.chain.from_iterable(self._keyed), self._keys)
        ):
            return None
        missing, ways = itertools.repeat(MISSING), self._by_kind
        return [
            *map(dict.get, *ways["item"], missing),
            *map(operator.getitem, *ways["index"]),
            *map(types.MappingProxyType.get, self._members, ways["member"][1], missing),
            *map(getattr, *ways["attribute"], missing),
        ]

    def resized(self) -> list[object]:
        """Return the containers that have grown or shrunk."""
        triples = zip(self._containers, self._views, self._sizes, strict=True)
        return [container for container, view, size in triples if len(view) != size]

    def restore(self, values: list[Any]) -> None:
        """Restore the containers, and put back `values`, an earlier `read()`. Safe to repeat."""
        for container, contents in zip(self._containers, self._contents, strict=True):
            if isinstance(container, type):
                for name in vars(container).keys() - contents.keys():
                    delattr(container, name)
            elif len(container) != len(contents) or (
                not isinstance(container, _SEQUENCES)
                and any(map(operator.is_not, container, contents))
            ):
                container.clear()
                (container.extend if isinstance(container, _SEQUENCES) else container.update)(
                    contents
                )
        for slot, old in zip(self.slots, values, strict=True):
            if slot.get() is not old:
                slot.put(old)


# ---------------------------------------------------------------------------------------- tripwires
# A tripwire shows whether a function uses a value that is costly or impossible to watch.
#
# While the function is recorded, a tripwire takes the place of such a value, say an open file or a
# long list. If nothing touches it, the value plays no part in the call, and a replay may ignore it.


class Tripped(BaseException):
    """Raised by a tripwire to stop the recording. `except Exception` does not catch it."""


class Alarm:
    """Shared by the tripwires of one recording. They trip only in the thread with id `armed`."""

    def __init__(self) -> None:
        self.armed: int | None = None
        self.touched: list[object] = []  # the values behind the wires that have tripped


class Tripwire:
    """A proxy for a value, which raises `Tripped` on any use but `isinstance`, `is` and `type`.

    In other threads, and after the recording, it forwards each use to the value.
    """

    __slots__ = ("alarm", "value")

    def __init__(self, alarm: Alarm, value: object):
        object.__setattr__(self, "alarm", alarm)
        object.__setattr__(self, "value", value)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return type(object.__getattribute__(self, "value"))
        return getattr(_touched(self), name)


class CallableTripwire(Tripwire):
    __slots__ = ()

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return _touched(self)(*args, **kwargs)


class MemberTripwire(CallableTripwire):
    """A tripwire for a method or other descriptor, which trips as soon as it is looked up."""

    __slots__ = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return _touched(self).__get__(instance, owner)


class PropertyTripwire(MemberTripwire):
    __slots__ = ()

    def __set__(self, instance: object, value: object) -> None:
        _touched(self).__set__(instance, value)


def tripwire(alarm: Alarm, value: object, in_class: bool) -> Tripwire:
    """Return a tripwire that is callable, or a descriptor if `in_class`, just when `value` is."""
    if in_class and hasattr(type(value), "__get__"):
        return (PropertyTripwire if hasattr(type(value), "__set__") else MemberTripwire)(
            alarm, value
        )
    return (CallableTripwire if callable(value) else Tripwire)(alarm, value)


def _touched(wire: Tripwire) -> Any:
    """Trip the wire if this thread is recording. Otherwise return the value behind it."""
    alarm, value = (object.__getattribute__(wire, name) for name in Tripwire.__slots__)
    if alarm.armed == threading.get_ident():
        alarm.touched.append(value)
        raise Tripped
    return value


def _passing_on(use: Callable[..., object], reflected: bool = False) -> Callable[..., object]:
    """Make a special method that touches the tripwire, and then applies `use` to its value."""
    if reflected:
        return lambda wire, other: use(other, _touched(wire))
    return lambda wire, *args, **kwargs: use(_touched(wire), *args, **kwargs)


# Python looks special methods up on the type, so `__getattribute__` does not see them.
_BUILTINS = bool, len, iter, next, reversed, hash, repr, str, format, int, float, setattr, delattr
_OPERATORS = "getitem setitem delitem contains eq ne lt le gt ge neg pos abs invert index"
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor"
for _use in _BUILTINS:
    setattr(Tripwire, f"__{_use.__name__}__", _passing_on(_use))
for _name in f"{_OPERATORS} {_BINARY} {' '.join('i' + name for name in _BINARY.split())}".split():
    setattr(Tripwire, f"__{_name}__", _passing_on(getattr(operator, f"__{_name}__")))
for _name in _BINARY.split():
    setattr(Tripwire, f"__r{_name}__", _passing_on(getattr(operator, f"__{_name}__"), True))
for _name in ("__enter__", "__exit__", "__fspath__"):
    setattr(Tripwire, _name, _passing_on(lambda v, *args, name=_name: getattr(v, name)(*args)))
