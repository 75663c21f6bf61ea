"""How a file names classes and functions, and which ones it may name.

A name is looked up among what the program has already defined. Only minigrad's own parts are
imported for it.
"""

import dataclasses
import enum
import functools
import importlib
import sys
import types
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

import numpy as np

PARTS = ("random", "nn", "optim", "models", "stochastic", "distributions", "data")
SAVEABLE: dict[str, type] = {}  # the subclasses of `Saveable`, which enter themselves


def class_name(cls: type) -> str:
    """A class's name in a file. Ours leave out their module, so that a move breaks no file."""
    path = cls.__module__.split(".")
    return ".".join([*(path[:2] if path[0] == "minigrad" else path), cls.__qualname__])


def is_record(cls: type) -> bool:
    """Whether `cls` is one of Python's kinds of class for plain data."""
    named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    plain = dataclasses.is_dataclass(cls) or cls is types.SimpleNamespace
    return plain or named_tuple or issubclass(cls, enum.Enum | float)


def class_variant(cls: type) -> str | None:
    """A checksum that tells apart the classes that one factory function makes, which share a name.

    It covers the values that the methods close over, and the class's constants. For a class that no
    function made, it is None.
    """
    if "<locals>" not in cls.__qualname__:
        return None
    return _checksum([part for part in _class_values(cls) if part != "..."])


def variant_is_complete(cls: type) -> bool:
    """Whether the variant covers all that `cls` closes over. It does not cover an array, say."""
    return class_variant(cls) is not None and not any("..." in part for part in _class_values(cls))


def _class_values(cls: type) -> list[str]:
    """Descriptions of a class's bases, its constants and the values that its methods close over."""
    parts = [base.__name__ for base in cls.__bases__]
    for name, member in vars(cls).items():
        if isinstance(member, types.FunctionType):
            parts += _captured(member, depth=1) if name != "__repr__" else []  # a dataclass's own
        elif not name.startswith("_"):
            parts.append(describe_code(member, depth=1))
    return parts


def find_class(name: str, variant: str | None = None) -> type:
    """The newest class of that name and variant. A user's may have moved to another module."""
    _import_part(name)
    if name in SAVEABLE and class_variant(SAVEABLE[name]) == variant:
        return SAVEABLE[name]
    short = name.rpartition(".")[2]
    namesakes = {
        class_name(cls): cls
        for cls in (*_subclasses(object), *SAVEABLE.values())
        if cls.__name__ == short and (is_record(cls) or class_name(cls) in SAVEABLE)
        if variant is None or class_variant(cls) in (variant, None)
    }
    if name in namesakes:
        return namesakes[name]
    moved = [
        cls
        for known, cls in namesakes.items()
        if not known.startswith("minigrad.")
        if name.endswith("." + cls.__qualname__.rpartition("<locals>.")[2])
    ]
    if len(moved) != 1 or name.startswith("minigrad.") or name in SAVEABLE:
        made = ", from the same values," if variant else ""
        raise ValueError(f"it holds a {name}: define or import that class{made} before loading")
    return moved[0]


def sole_class(name: str) -> type | None:
    """The class of that name, whatever its variant, if the program has defined just one."""
    found = {
        cls
        for cls in _subclasses(object)
        if cls.__name__ == name.rpartition(".")[2] and class_name(cls) == name
        if is_record(cls) or name in SAVEABLE
    }
    return found.pop() if len(found) == 1 else None


def _subclasses(cls: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(cls)
    for subclass in children:
        yield subclass
        yield from _subclasses(subclass)


def function_name(function: object, homes: Collection[str]) -> str | None:
    """The name under which `find_function` finds `function`, if there is one."""
    for module in ("numpy", "minigrad", "minigrad.nn", getattr(function, "__module__", "")):
        name = f"{module}.{getattr(function, '__name__', '')}"
        if find_function(name, homes) is function:
            return name
    return None


def find_function(name: str, homes: Collection[str]) -> Callable[..., object] | None:
    """A ufunc, one of our functions, or one from `homes`, the modules of its saveable classes.

    No other is found, or a file could give a layer `os.system` as its activation.
    """
    _import_part(name)
    place, _, short = name.rpartition(".")
    # One of ours may have moved to another file since, within the part that exports it.
    part = ".".join(place.split(".")[:2]) if place.startswith("minigrad.") else place
    for module in (place, part, *homes):
        found = getattr(sys.modules.get(module), "__dict__", {}).get(short)
        home = str(getattr(found, "__module__", ""))
        if home.startswith("minigrad."):
            trusted = not home.startswith(("minigrad.saving", "minigrad.data"))  # these open files
        else:
            trusted = home in homes or isinstance(found, np.ufunc)
        if trusted and callable(found) and not isinstance(found, type):
            return found  # type: ignore[no-any-return]
    return None


def describe_code(value: object, depth: int = 3) -> str:
    """A callable as text that is the same in every run: its name, and the constants bound to it.

    A lambda has a checksum of its code for a name. What is neither code nor a constant is "...".
    """
    if isinstance(value, int | float | str | np.number | np.bool_ | None):
        return str(value)
    if depth < 0:
        return "..."
    if type(value) is tuple:
        return f"({', '.join(describe_code(item, depth - 1) for item in value)})"
    if not callable(value):
        return "..."
    name, bound = getattr(value, "__name__", None), []
    if isinstance(value, functools.partial):
        name, keywords = describe_code(value.func, depth - 1), sorted(value.keywords.items())
        bound = [describe_code(item, depth - 1) for item in (*value.args, *keywords)]
    elif isinstance(value, types.FunctionType) and "<" in value.__qualname__:
        bound, code = _captured(value, depth - 1), value.__code__
        if name == "<lambda>":
            constants = describe_code(code.co_consts)
            name = f"lambda {_checksum([code.co_code.hex(), constants, *code.co_names])}"
    elif name is None:
        name = type(value).__name__
        if class_name(type(value)) in SAVEABLE:  # its attributes are state, which training changes
            return f"{name}(...)"
        bound = [describe_code(item, depth - 1) for item in getattr(value, "__dict__", {}).values()]
    return f"{name}({', '.join(bound)})" if bound else str(name)


def _captured(function: types.FunctionType, depth: int) -> list[str]:
    """A function's default arguments and the values that it closes over, described."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            values.append(cell.cell_contents)
    return [describe_code(value, depth) for value in values]


def _checksum(parts: list[str]) -> str:
    return f"{zlib.crc32(ascii(parts).encode()):08x}"


def _import_part(name: str) -> None:
    """Import the part of minigrad that a stored name refers to, since parts load on first use."""
    for part in PARTS:
        if name.startswith(f"minigrad.{part}."):
            importlib.import_module(f"minigrad.{part}")
