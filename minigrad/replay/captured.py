"""Find the state that a function captures: its closure, the globals it names, and their contents.

A replay is valid while the slots that the function reads keep their values. So this walks the
object graph from the function to every slot that it might read. The walk stops at a value that the
function probably does not read, and at one with hidden state, such as a file or a clock. That slot
is *wired*: it holds a tripwire (see slots.py) during the recording. If the tripwire trips, the next
walk continues into the value, or raises `Unreplayable` if its state is hidden.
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
    """What earlier calls of a function have shown. Slots and arguments are listed by name."""

    varying: set[object] = field(default_factory=set)  # those that get new values between calls
    # How often each slot has changed in another way than by a new array or tensor.
    changes: collections.Counter[object] = field(default_factory=collections.Counter)
    read: set[object] = field(default_factory=set)  # the slots whose tripwires have tripped
    foreign: set[object] = field(default_factory=set)  # primitives to record as one call


class CapturedState:
    """The walk, and its result: `watch` has all slots found, and `wired` those that get tripwires.

    A *route*, such as "self.log", says how a value was found, for use in messages. With
    `library_only`, any code written by the user is an obstacle to replay.
    """

    def __init__(self, findings: Findings, library_only: bool):
        self.findings, self.library_only = findings, library_only
        self.watch = Watch()
        self.seen: dict[int, object] = {}
        self.generators: list[Any] = []  # NumPy's bit generators, harmless unless drawn from
        self.wired: dict[SlotName, Slot] = {}
        self._slots: set[SlotName] = set()
        self._queue: list[tuple[object, str]] = []  # the values to visit, with their routes
        # By a value's id, the slots and the other values that lead to it. None marks a root.
        self._sources: dict[int, list[object]] = collections.defaultdict(list)
        self._obstacles: dict[int, Unreplayable] = {}
        self._names: set[str] = set()  # the attributes that the code so far mentions
        # Wired slots by attribute name, to be followed if some code turns out to mention it.
        self._unnamed: dict[str, list[tuple[Slot, str]]] = collections.defaultdict(list)
        self._classes: set[type] = set()
        self._entering: object = None

    def enter(self, roots: Iterable[tuple[object, str]] = (), slots: Iterable[Slot] = ()) -> None:
        """Walk from `roots`, which are (value, route) pairs, and from `slots`, adding all found."""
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
            if id(slot.get()) in self.seen:  # it was found by another route, so it is watched
                del self.wired[name]
                self._sources[id(slot.get())].append(slot)
        for key, obstacle in self._obstacles.items():
            self._wire_or_raise(key, obstacle, set())

    def _wire_or_raise(self, key: int, obstacle: Unreplayable, done: set[int]) -> None:
        """Wire every slot that leads to the unwatchable value with id `key`.

        Raise `obstacle` if there is no slot on the way, or if the function is known to read one.
        """
        done.add(key)
        for source in self._sources[key]:
            if source is None or (type(source) is Slot and source.name in self.findings.read):
                # Raise a copy: the stored error's traceback would keep this whole walk alive.
                raise Unreplayable(str(obstacle), obstacle.lasting)
            if type(source) is Slot:
                self.wired[source.name] = source
            elif id(source) not in done:
                self._wire_or_raise(id(source), obstacle, done)

    def holders_of(self, value: object) -> list[Slot]:
        """Return the slots that hold `value`, directly or within tuples."""
        sources = self._sources.get(id(value), [])
        found = [source for source in sources if type(source) is Slot]
        return found + [s for t in sources if type(t) is tuple for s in self.holders_of(t)]

    # ------------------------------------------------------------------------ finding the values

    def _add(self, slot: Slot, route: str, likely_read: bool = True) -> None:
        """Watch a slot. Either wire it, or queue its value for a visit."""
        if (name := slot.name) in self._slots:
            return
        self._slots.add(name)
        self.watch.add(slot)
        value, findings = slot.get(), self.findings
        if not _accepts_tripwire(slot):
            if name not in findings.varying:
                self._part(value, route)
            return
        # `is`, `type` and `match` trip no wire. So a slot that the code names is wired only if its
        # value cannot be watched.
        if name not in findings.read and _may_be_unread(slot, value, self._names):
            large = isinstance(value, _CONTAINERS) and len(value) > LARGE
            keeps_changing = findings.changes[name] > 1
            if large or keeps_changing or not (likely_read or code.is_immutable(value)):
                self.wired[name] = slot
                self._unnamed[slot.key].append((slot, route))
                return
        self._follow(slot, route)

    def _follow(self, slot: Slot, route: str) -> None:
        if slot.name not in self.findings.varying:  # `Recording` treats those as inputs
            self._found(slot.get(), route, slot)

    def _part(self, value: object, route: str) -> None:
        """Queue a value that is held where no tripwire can be put, such as in a tuple."""
        self._found(value, route, self._entering)

    def _found(self, value: object, route: str, source: object) -> None:
        """Queue a mutable value for a visit, and note the slot or value that led to it."""
        if not (value is MISSING or code.is_immutable(value)):
            self._sources[id(value)].append(source)
            self._queue.append((value, route))

    def _mention(self, names: Iterable[str]) -> None:
        """Note names that the code uses. Slots with those names are followed, and not wired."""
        for name in names:
            self._names.add(name)
            for slot, route in self._unnamed.pop(name, ()):
                if self.wired.pop(slot.name, None):
                    self._follow(slot, route)

    # ---------------------------------------------------------------------- looking into a value

    def _enter(self, value: Any, route: str) -> None:
        """Visit a value and add its slots and parts. Raise if it cannot be watched."""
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
        if hasattr(type(value), "_captured_state"):  # it names its own state, as `Jitted` does
            self._part(value._captured_state(), route)
        elif type(value) not in _CONTAINERS:
            self._enter_attributes(value, route)

    def _enter_attributes(self, value: Any, route: str) -> None:
        """Add the slots of an instance's attributes, and those of its class."""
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
        """Add the members of a class and its bases, except those named in `skipped`."""
        for cls in kind.__mro__:
            if code.is_trusted(cls.__module__):
                for name in code.patched_or_patchable(cls):
                    self._add(Slot("member", cls, name), f"{cls.__name__}.{name}")
                continue
            self._check_allowed(cls)
            if not code.shows_its_state(cls):
                raise Unreplayable(f"it uses {cls.__module__}.{cls.__name__}")
            if cls not in self._classes:  # watch for new members, which may override a base's
                self._classes.add(cls)
                self.watch.add_container(cls)
            bases = [base for base in kind.__mro__ if code.is_trusted(base.__module__)]
            for name, member in vars(cls).items():
                if code.is_own_member(name, member) and name not in skipped:
                    # Python calls special methods, and the library calls overrides of its methods,
                    # so these run even if the user's code never names them.
                    called = name.startswith("__") or any(name in vars(base) for base in bases)
                    likely_read = called or not hasattr(type(member), "__get__")
                    self._add(Slot("member", cls, name), f"{cls.__name__}.{name}", likely_read)

    def _enter_function(self, function: types.FunctionType, route: str) -> None:
        """Add a function's closure and defaults and, unless it is trusted, the globals it names."""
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
        """Add the slots along `module.a.b`, for as long as each prefix is a module."""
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
        """Add a variable's slot. A module in it is not visited: `_enter_module` adds its parts."""
        if not isinstance(slot.get(), types.ModuleType):
            self._add(slot, route)
        elif slot.name not in self._slots:
            self._slots.add(slot.name)
            self.watch.add(slot)

    def _check_allowed(self, definition: type | types.FunctionType) -> None:
        if self.library_only:
            raise Unreplayable(f"it uses {definition.__qualname__}: pass jit=True to replay that")


def _check_no_graph(node: Node | None) -> None:
    """Refuse a captured tensor whose graph leads to a leaf: a replay cannot extend that graph."""
    if node is not None and node.parents and reaches_a_leaf(node):
        raise Unreplayable("it uses a tensor with a live graph", lasting=False)


def _accepts_tripwire(slot: Slot) -> bool:
    """Whether a slot can hold any object. A function's `__defaults__`, say, must be a tuple."""
    special = slot.kind == "attribute" and slot.key.startswith("__")
    return not (special or isinstance(slot.holder, functools.partial))


def _may_be_unread(slot: Slot, value: object, names: set[str]) -> bool:
    """Whether a slot may be wired: the code does not name it, and a tripwire would notice a use.

    Enum members, functions, numbers and the like are tokens: code may test them by `is` alone.
    """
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
