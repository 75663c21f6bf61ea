"""All that a function can reach: its closure, the globals that it names, and what those hold.

Each place where a value is kept is a *slot*. A replay is valid while the slots hold what they held.
Code that keeps state where no slot shows it, such as an iterator or a clock, is not replayed.
"""

import collections
import contextlib
import functools
import itertools
import operator
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from minigrad.arrays import devices
from minigrad.core import Node, Tensor
from minigrad.guards.leaks import reaches_a_leaf
from minigrad.guards.views import View
from minigrad.random import Generator
from minigrad.replay import code
from minigrad.replay.program import Unreplayable

MOST_SLOTS = 20_000
MISSING = object()


class Slot(NamedTuple):
    """`holder[key]`, or the attribute `key` of a holder that is no dict or list."""

    holder: Any
    key: Any

    @property
    def name(self) -> tuple[int, object]:
        return id(self.holder), self.key

    def get(self) -> object:
        holder, key = self
        if isinstance(holder, dict):
            return holder.get(key, MISSING)
        if isinstance(holder, list | collections.deque):
            return holder[key] if key < len(holder) else MISSING
        return getattr(holder, key, MISSING)

    def put(self, value: object) -> None:
        holder, key = self
        if isinstance(holder, dict | list | collections.deque):
            holder[key] = value
        elif isinstance(holder, functools.partial):
            holder.__setstate__((holder.func, value, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
        else:
            (setattr if isinstance(holder, type) else object.__setattr__)(holder, key, value)


class Reach:
    """The slots that can be reached from `roots`. Those with names in `varying` are not entered."""

    def __init__(self, varying: Iterable[object] = ()):
        self.seen: dict[int, object] = {}
        self._varying = set(varying)
        self._named: set[object] = set()
        self._queue: list[object] = []
        # A list of holders and a list of keys for each way of reading, so that `read` has no loop.
        self._dicts: tuple[list[Any], list[Any]] = [], []
        self._lists: tuple[list[Any], list[Any]] = [], []
        self._objects: tuple[list[Any], list[Any]] = [], []
        self._containers: list[Any] = []
        self._contents: list[Any] = []
        self._sizes: list[int] = []
        self._classes: dict[type, object] = {}
        self._sets: list[tuple[set[object], frozenset[object]]] = []
        self.generators: list[Any] = []  # NumPy's. They are harmless as long as nothing is drawn

    @property
    def slots(self) -> list[Slot]:
        return [
            slot for way in (self._dicts, self._lists, self._objects) for slot in map(Slot, *way)
        ]

    def read(self) -> list[Any] | None:
        """What each slot holds now, or None if a container has grown or shrunk."""
        if list(map(len, self._containers)) != self._sizes or (
            self._sets and any(now != before for now, before in self._sets)
        ):
            return None
        missing = itertools.repeat(MISSING)
        return [
            *map(dict.get, *self._dicts, missing),
            *map(operator.getitem, *self._lists),
            *map(getattr, *self._objects, missing),
        ]

    def restore(self, values: list[Any]) -> None:
        """Put back what `read` gave when the containers were entered."""
        for members, before in self._sets:
            members.clear()
            members.update(before)
        for container, contents in zip(self._containers, self._contents, strict=True):
            if isinstance(container, dict) and list(container) != list(contents):
                container.clear()
                container.update(contents)
            elif isinstance(container, types.MappingProxyType):
                (cls,) = [cls for cls, members in self._classes.items() if members is container]
                for name in container.keys() - contents.keys():
                    delattr(cls, name)
            elif len(container) != len(contents):
                container.clear()
                container.extend(contents)
        for slot, old, new in zip(self.slots, values, self.read() or (), strict=True):
            if old is MISSING and new is not MISSING:
                (operator.delitem if isinstance(slot.holder, dict) else delattr)(*slot)
            elif old is not new:
                slot.put(old)

    def enter(self, roots: Iterable[object]) -> None:
        for root in roots:
            self._fixed(root)
        while self._queue:
            value = self._queue.pop()
            is_builtin = code.is_trusted(type(value).__module__)  # and no IntEnum, say
            if id(value) not in self.seen and not (
                is_builtin and isinstance(value, code.IMMUTABLE)
            ):
                self.seen[id(value)] = value
                self._enter(value)
            if len(self._named) > MOST_SLOTS:
                raise Unreplayable(f"it can reach more than {MOST_SLOTS:,} values")

    def _add(
        self, way: tuple[list[Any], list[Any]], holder: object, key: object, value: Any
    ) -> None:
        if (name := (id(holder), key)) not in self._named:
            self._named.add(name)
            way[0].append(holder)
            way[1].append(key)
            if name not in self._varying and not isinstance(value, types.ModuleType):
                self._queue.append(value)

    def _attributes(self, holder: object, names: Iterable[str]) -> None:
        for name in names:
            self._add(self._objects, holder, name, value := getattr(holder, name, MISSING))
            code.check_unnamed(value)

    def _fixed(self, value: object) -> None:
        """A value in a place where no stand-in can be put."""
        if devices.is_array(value):
            raise Unreplayable("it holds a method of an array")
        code.check_unnamed(value)
        self._queue.append(value)

    def _enter(self, value: Any) -> None:
        if isinstance(value, Node):
            if value.parents and reaches_a_leaf(value):
                raise Unreplayable("it can reach a tensor with a live graph", lasting=False)
        elif isinstance(value, Tensor):
            inner = ("_value", "base") if isinstance(value, View) else ("_array", "node")
            self._attributes(value, (*inner, "grad"))
        elif devices.is_array(value):
            if type(value).__name__ != "ndarray" or value.dtype.kind not in "biufc":
                raise Unreplayable(f"it can reach a {type(value).__name__} of {value.dtype}")
        elif isinstance(value, types.FunctionType):
            self._enter_function(value)
        elif isinstance(value, types.MethodType | types.BuiltinFunctionType):
            code.check_pure(value)
            self._fixed(getattr(value, "__func__", None))
            if not isinstance(value.__self__, types.ModuleType):
                self._fixed(value.__self__)
        elif isinstance(value, type):
            self._enter_class(value, skipped=())
        elif isinstance(value, contextlib.ContextDecorator) and hasattr(value, "gen"):
            self._attributes(value, ("func", "args", "kwds"))  # as a decorator, it makes a new one
        elif isinstance(value, set):
            self._sets.append((value, frozenset(value)))
            self._queue.append(self._sets[-1][1])
        elif type(value).__module__.startswith("numpy.random") and hasattr(value, "spawn"):
            self.generators.append(getattr(value, "bit_generator", value))
        elif isinstance(value, property):
            self._queue += [value.fget, value.fset]
        elif not (value is MISSING or isinstance(value, Generator) or code.is_pure_function(value)):
            self._enter_object(value)

    def _enter_object(self, value: Any) -> None:
        if isinstance(value, tuple | frozenset):
            for item in value:
                code.check_unnamed(item)
            self._queue += value
        elif isinstance(value, dict | list | collections.deque):
            self._enter_container(value)
        elif isinstance(value, functools.partial):
            self._attributes(value, ["args"])
            self._fixed(value.func)
            self._queue.append(value.keywords)
        elif not code.shows_its_state(type(value)):
            raise Unreplayable(f"it can reach a {type(value).__name__}, whose state is hidden")
        if hasattr(value, "_reach"):  # such as a function that is replayed itself
            self._queue += value._reach()
            return
        self._queue += [vars(value)] if hasattr(value, "__dict__") else []
        self._attributes(value, code.slot_names(type(value)))
        self._enter_class(type(value), skipped=("__init__", "__post_init__", "__new__"))

    def _enter_container(self, container: Any) -> None:
        is_dict = isinstance(container, dict)
        self._containers.append(container)
        self._contents.append(dict(container) if is_dict else list(container))
        self._sizes.append(len(container))
        for key, item in container.items() if is_dict else enumerate(container):
            if key == "__annotations__":  # which `functools.wraps` copies
                continue
            self._add(self._dicts if is_dict else self._lists, container, key, item)
            self._queue.append(key)
            code.check_unnamed(item)

    def _enter_class(self, kind: type, skipped: tuple[str, ...]) -> None:
        for cls in kind.__mro__:
            if code.is_trusted(cls.__module__):
                self._attributes(cls, code.patched_or_patchable(cls))
                continue
            if not code.shows_its_state(cls):
                raise Unreplayable(f"it uses {cls.__module__}.{cls.__name__}")
            if cls not in self._classes:  # a new name may hide a base's
                self._classes[cls] = vars(cls)
                self._containers.append(self._classes[cls])
                self._contents.append(dict(vars(cls)))
                self._sizes.append(len(vars(cls)))
            for name, member in vars(cls).items():
                if isinstance(member, staticmethod | classmethod):
                    self._queue.append(member.__func__)
                elif code.is_own_member(name, member) and name not in skipped:
                    self._attributes(cls, [name])

    def _enter_function(self, function: types.FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, cell in cells.items():
            if cell == types.CellType():
                raise Unreplayable(f"its variable {name} has no value yet", lasting=False)
            self._add(self._objects, cell, "cell_contents", cell.cell_contents)
        self._attributes(
            function, [n for n in ("__defaults__", "__kwdefaults__") if getattr(function, n)]
        )
        if code.is_trusted(function.__globals__.get("__name__", "")):
            code.check_pure(function)
            return
        self._queue.append(vars(function))
        for is_global, name, *attributes in code.dotted_names(function.__code__):
            if is_global:
                value = function.__globals__.get(name, MISSING)
                self._add(self._dicts, function.__globals__, name, value)
                code.check_builtin(name if value is MISSING else "")
            else:
                value = cells[name].cell_contents if name in cells else None
            self._enter_module(value, attributes)

    def _enter_module(self, value: object, attributes: list[str]) -> None:
        """Follow `module.a.b` for as long as it names modules."""
        for name in attributes:
            if not isinstance(value, types.ModuleType):
                break
            module, value = value, getattr(value, name, MISSING)
            if not code.is_trusted(module.__name__):
                self._add(self._dicts, vars(module), name, value)
            elif callable(value):
                code.check_pure(value)
        code.check_unnamed(value)
