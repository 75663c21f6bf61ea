"""The state that a function captures: its closure, the globals that it names, and what those hold.

A replay is valid while the slots that the function reads hold what they held. So this walks from
the function to every slot that it might read. Where a value is one that the function probably does
not read, or one whose state no slot shows, such as a file or a clock, the walk stops, and the slot
gets a tripwire. If that trips, the next walk goes on into the value, or else gives the obstacle.
"""

import collections
import contextlib
import enum
import functools
import types
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field
from typing import Any

from minigrad.arrays import devices
from minigrad.core import Node, Tensor
from minigrad.guards.leaks import reaches_a_leaf
from minigrad.guards.views import View
from minigrad.random import Generator
from minigrad.replay import code
from minigrad.replay.program import Unreplayable
from minigrad.replay.slots import MISSING, Slot, SlotName, Watch
from minigrad.saving.saveable import Saveable

MOST_SLOTS = 20_000
LARGE = 200  # items, beyond which a container is watched only if it is read
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)


@dataclass
class Findings:
    """What the earlier calls of a function have shown, by the names of slots and arguments."""

    varying: set[object] = field(default_factory=set)  # they get new numbers or arrays
    changes: collections.Counter[object] = field(default_factory=collections.Counter)  # any others
    read: set[object] = field(default_factory=set)  # their tripwires have tripped
    foreign: set[object] = field(default_factory=set)  # primitives to record as one call


class Reach:
    """The slots that can be reached from some roots, in `watch`, and those of them in `wired`.

    With `library_only`, any code of a user's is an obstacle.
    """

    def __init__(self, findings: Findings, library_only: bool):
        self.findings, self.library_only = findings, library_only
        self.watch = Watch()
        self.seen: dict[int, object] = {}
        self.generators: list[Any] = []  # NumPy's. They are harmless as long as nothing is drawn
        self.wired: dict[SlotName, Slot] = {}
        self._slots: set[SlotName] = set()
        self._queue: list[tuple[object, str]] = []  # each value, with its route, such as "self.log"
        self._sources: dict[int, list[object]] = collections.defaultdict(list)  # slots and values
        self._obstacles: dict[int, Unreplayable] = {}
        self._names: set[str] = set()  # the attributes that the code so far mentions
        self._unnamed: dict[str, list[tuple[Slot, str]]] = collections.defaultdict(list)
        self._classes: set[type] = set()
        self._entering: object = None

    def enter(self, roots: Iterable[tuple[object, str]] = (), slots: Iterable[Slot] = ()) -> None:
        self._entering = None
        for root, route in roots:
            self._part(root, route)
        for slot in slots:
            self._add(slot, str(getattr(slot.key, "__name__", slot.key)))
        while self._queue:
            value, route = self._queue.pop()
            if id(value) not in self.seen:
                self.seen[id(value)] = self._entering = value
                try:
                    self._enter(value, route)
                except Unreplayable as error:
                    where = f" (at {route})" if route else ""
                    self._obstacles[id(value)] = Unreplayable(f"{error}{where}", error.lasting)
        for name, slot in list(self.wired.items()):
            if id(slot.get()) in self.seen:  # by another route
                del self.wired[name]
                self._sources[id(slot.get())].append(slot)
        for key, obstacle in self._obstacles.items():
            self._block(key, obstacle, set())

    def _block(self, key: int, obstacle: Unreplayable, done: set[int]) -> None:
        """Wire the slots that lead to the value with that id, or raise if the function uses it."""
        done.add(key)
        for source in self._sources[key]:
            if source is None or (type(source) is Slot and source.name in self.findings.read):
                # A new one, since a stored error's traceback would keep all of this alive.
                raise Unreplayable(str(obstacle), obstacle.lasting)
            if type(source) is Slot:
                self.wired[source.name] = source
            elif id(source) not in done:
                self._block(id(source), obstacle, done)

    def holders_of(self, value: object) -> list[Slot]:
        """The slots that hold `value`, or a tuple that holds it."""
        sources = self._sources.get(id(value), [])
        found = [source for source in sources if type(source) is Slot]
        return found + [s for t in sources if type(t) is tuple for s in self.holders_of(t)]

    # ------------------------------------------------------------------------ finding the values

    def _add(self, slot: Slot, route: str, likely_read: bool = True) -> None:
        """Watch a slot, and go on to its value unless it gets a tripwire."""
        if (name := slot.name) in self._slots:
            return
        self._slots.add(name)
        self.watch.add(slot)
        value, findings = slot.get(), self.findings
        if not _takes_anything(slot):
            if name not in findings.varying:
                self._part(value, route)
            return
        # `is`, `type` and `match` trip no wire, so what the code names is never wired by choice.
        if name not in findings.read and _may_be_unread(slot, value, self._names):
            large = isinstance(value, _CONTAINERS) and len(value) > LARGE
            restless = findings.changes[name] > 1
            if large or restless or not (likely_read or code.is_immutable(value)):
                self.wired[name] = slot
                self._unnamed[slot.key].append((slot, route))
                return
        self._follow(slot, route)

    def _follow(self, slot: Slot, route: str) -> None:
        if slot.name not in self.findings.varying:  # a recording deals with those itself
            self._found(slot.get(), route, slot)

    def _part(self, value: object, route: str) -> None:
        """A value in a place where neither a tracer nor a tripwire can be put."""
        self._found(value, route, self._entering)

    def _found(self, value: object, route: str, source: object) -> None:
        if not (value is MISSING or code.is_immutable(value)):
            self._sources[id(value)].append(source)
            self._queue.append((value, route))

    def _mention(self, names: Iterable[str]) -> None:
        """The function's code uses these attributes, so they are likely to be read."""
        for name in names:
            self._names.add(name)
            for slot, route in self._unnamed.pop(name, ()):
                if self.wired.pop(slot.name, None):
                    self._follow(slot, route)

    # ---------------------------------------------------------------------- looking into a value

    def _enter(self, value: Any, route: str) -> None:
        if isinstance(value, Tensor):
            self._enter_tensor(value, route)
        elif isinstance(value, Node):
            _check_no_graph(value)
        elif devices.is_array(value):
            if type(value).__name__ != "ndarray" or value.dtype.kind not in "biufc":
                raise Unreplayable(f"it uses a {type(value).__name__} of {value.dtype}")
        elif isinstance(value, types.ModuleType):
            code.check_unnamed(value)
        elif isinstance(value, types.FunctionType):
            self._enter_function(value, route)
        elif isinstance(value, types.MethodType | types.BuiltinFunctionType):
            code.check_pure(value)
            if devices.is_array(value.__self__):
                raise Unreplayable("it uses a method that is bound to an array")
            if not isinstance(value.__self__, types.ModuleType):
                self._part(value.__self__, "self")
            self._part(getattr(value, "__func__", None), route)
        elif isinstance(value, staticmethod | classmethod):
            self._part(value.__func__, route)
        elif isinstance(value, functools.cached_property):
            self._part(value.func, route)
        elif isinstance(value, property):
            self._part((value.fget, value.fset), route)
        elif isinstance(value, type):
            self._enter_class(value, route, skipped=())
        elif isinstance(value, contextlib.ContextDecorator) and hasattr(value, "gen"):
            for name in ("func", "args", "kwds"):  # as a decorator, it makes a new one from these
                self._add(Slot("attribute", value, name), route)
        elif type(value).__module__.startswith("numpy.random") and hasattr(value, "spawn"):
            self.generators.append(getattr(value, "bit_generator", value))
        elif not (isinstance(value, Generator) or code.is_pure_function(value)):
            self._enter_object(value, route)

    def _enter_tensor(self, tensor: Tensor, route: str) -> None:
        inner = ("_value", "base") if isinstance(tensor, View) else ("_array", "node")
        if not isinstance(tensor, View):
            _check_no_graph(tensor.node)
        for name in (*inner, "grad"):
            self._add(Slot("attribute", tensor, name), f"{route}.{name}")
        if not code.is_trusted(type(tensor).__module__):
            self._enter_attributes(tensor, route)

    def _enter_object(self, value: Any, route: str) -> None:
        if isinstance(value, _CONTAINERS):
            self._enter_container(value, route)
        elif isinstance(value, functools.partial):
            self._add(Slot("attribute", value, "args"), f"{route}.args")
            self._part(value.func, route)
            self._part(value.keywords, f"{route}.keywords")
        elif not code.shows_its_state(type(value)):
            raise Unreplayable(f"it uses a {type(value).__name__}, whose state is hidden")
        if hasattr(type(value), "_reach"):  # a function that is replayed itself
            self._part(value._reach(), route)
        elif type(value) not in _CONTAINERS:
            self._enter_attributes(value, route)

    def _enter_attributes(self, value: Any, route: str) -> None:
        self._enter_class(type(value), route, skipped=("__init__", "__post_init__", "__new__"))
        # The library's code is not searched for names: it may read any plain value in its objects.
        ours = any(cls.__module__.startswith("minigrad.") for cls in type(value).__mro__)
        own = getattr(value, "__dict__", {})
        slots = [Slot("item", own, name) for name in own if name != "__annotations__"]
        slots += [Slot("attribute", value, name) for name in code.slot_names(type(value))]
        if hasattr(value, "__dict__"):
            self.watch.add_container(own)
        for slot in slots:
            kind = type(slot.get())
            likely_read = issubclass(kind, Saveable) or (ours and code.is_trusted(kind.__module__))
            self._add(slot, f"{route}.{slot.key}", likely_read)
        if not code.is_trusted(type(value).__module__):
            self._add(Slot("attribute", value, "__class__"), route)

    def _enter_container(self, container: Any, route: str) -> None:
        if isinstance(container, Sized) and len(self._slots) + len(container) > MOST_SLOTS:
            raise Unreplayable(f"it reads more than {MOST_SLOTS:,} values: keep data in arrays")
        if not isinstance(container, tuple | frozenset):
            self.watch.add_container(container)
        for at, item in enumerate(container):
            if isinstance(container, list | collections.deque):
                self._add(Slot("index", container, at), f"{route}[{at}]")
                continue
            self._part(item, f"{route}[{at}]")
            if isinstance(container, dict):
                key = repr(item) if isinstance(item, str | int) else "…"
                self._add(Slot("item", container, item), f"{route}[{key}]")

    def _enter_class(self, kind: type, route: str, skipped: tuple[str, ...]) -> None:
        for cls in kind.__mro__:
            if code.is_trusted(cls.__module__):
                for name in code.patched_or_patchable(cls):
                    self._add(Slot("member", cls, name), f"{cls.__name__}.{name}")
                continue
            self._check_allowed(cls)
            if not code.shows_its_state(cls):
                raise Unreplayable(f"it uses {cls.__module__}.{cls.__name__}")
            if cls not in self._classes:  # a new member may hide a base's
                self._classes.add(cls)
                self.watch.add_container(cls)
            bases = [base for base in kind.__mro__ if code.is_trusted(base.__module__)]
            for name, member in vars(cls).items():
                if code.is_own_member(name, member) and name not in skipped:
                    # Python calls the special methods, and the library those that override its own.
                    called = name.startswith("__") or any(name in vars(base) for base in bases)
                    likely_read = called or not hasattr(type(member), "__get__")
                    self._add(Slot("member", cls, name), f"{cls.__name__}.{name}", likely_read)

    def _enter_function(self, function: types.FunctionType, route: str) -> None:
        is_trusted = code.is_trusted(function.__globals__.get("__name__", ""))
        if is_trusted:
            code.check_pure(function)
        else:
            self._check_allowed(function)
            if function.__code__ in self.findings.foreign:  # it runs anew in each replay
                return
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, cell in cells.items():
            if cell == types.CellType():
                raise Unreplayable(f"its variable {name} has no value yet", lasting=False)
        self._mention(() if is_trusted else code.mentioned_names(function.__code__))
        chains = [] if is_trusted else code.dotted_names(function.__code__)
        for is_global, name, *attributes in chains:
            slot = Slot("item", function.__globals__, name)
            value = slot.get() if is_global else getattr(cells.get(name), "cell_contents", None)
            code.check_builtin(name if value is MISSING else "")
            self._enter_module(value, name, attributes)
            if is_global:
                self._add_named(slot, name)
        for name, cell in cells.items():
            self._add_named(Slot("attribute", cell, "cell_contents"), name)
        for name in ("__defaults__", "__kwdefaults__", *(() if is_trusted else ["__code__"])):
            if getattr(function, name) or not is_trusted:
                self._add(Slot("attribute", function, name), f"{route}.{name}")
        if not is_trusted:
            self.watch.add_container(own := vars(function))
            for name in own:
                self._add(Slot("item", own, name), f"{route}.{name}", name == "__wrapped__")

    def _enter_module(self, value: object, route: str, attributes: list[str]) -> None:
        """Follow `module.a.b` for as long as it names modules."""
        for name in attributes:
            if not isinstance(value, types.ModuleType):
                return
            module, value, route = value, getattr(value, name, MISSING), f"{route}.{name}"
            if isinstance(value, types.BuiltinFunctionType) or (
                callable(value) and code.is_trusted(module.__name__)
            ):
                code.check_pure(value)
            self._add_named(Slot("item", vars(module), name), route)
        code.check_unnamed(value)

    def _add_named(self, slot: Slot, route: str) -> None:
        """A variable. If it is a module, only the parts that the code names are looked into."""
        if not isinstance(slot.get(), types.ModuleType):
            self._add(slot, route)
        elif slot.name not in self._slots:
            self._slots.add(slot.name)
            self.watch.add(slot)

    def _check_allowed(self, definition: type | types.FunctionType) -> None:
        if self.library_only:
            raise Unreplayable(f"it uses {definition.__qualname__}: pass jit=True to replay that")


def _check_no_graph(node: Node | None) -> None:
    if node is not None and node.parents and reaches_a_leaf(node):
        raise Unreplayable("it uses a tensor with a live graph", lasting=False)


def _takes_anything(slot: Slot) -> bool:
    """Python insists on a tuple as a function's `__defaults__`, for one, and not on a tripwire."""
    special = slot.kind == "attribute" and slot.key.startswith("__")
    return not (special or isinstance(slot.holder, functools.partial))


def _may_be_unread(slot: Slot, value: object, names: set[str]) -> bool:
    """Whether a slot has a name that the code does not use, and a value that is no mere token."""
    if (
        not isinstance(slot.key, str)
        or slot.key in names
        or isinstance(slot.holder, types.CellType)
    ):
        return False
    if slot.kind == "member" and hasattr(type(value), "__get__"):  # any look-up trips its wire
        return True
    is_token = isinstance(value, enum.Enum | Saveable) or callable(value) or value is MISSING
    return isinstance(value, str | bytes) or not (is_token or code.is_immutable(value))
