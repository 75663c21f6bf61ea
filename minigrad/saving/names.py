"""How a file names classes and functions, and which ones it may name.

A name is looked up among what the program has already defined. Only minigrad's own parts are
imported for it.
"""

import dataclasses
import enum
import importlib
import sys
import types
from collections.abc import Callable, Collection, Iterator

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


def find_class(name: str) -> type:
    """The class of that name. A user's may have moved, say from a script to a module."""
    _import_part(name)
    if name in SAVEABLE:
        return SAVEABLE[name]
    short = name.rpartition(".")[2]
    namesakes = {
        class_name(cls): cls
        for cls in (*_subclasses(object), *SAVEABLE.values())
        if cls.__name__ == short and (is_record(cls) or class_name(cls) in SAVEABLE)
    }
    if name in namesakes:
        return namesakes[name]
    moved = [cls for known, cls in namesakes.items() if not known.startswith("minigrad.")]
    if len(moved) != 1 or name.startswith("minigrad."):
        raise ValueError(f"it holds a {name}: define or import that class before loading")
    return moved[0]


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
    for module in (place, *homes):
        found = getattr(sys.modules.get(module), "__dict__", {}).get(short)
        home = str(getattr(found, "__module__", ""))
        if home.startswith("minigrad."):
            trusted = not home.startswith(("minigrad.saving", "minigrad.data"))  # these open files
        else:
            trusted = home in homes or isinstance(found, np.ufunc)
        if trusted and callable(found) and not isinstance(found, type):
            return found  # type: ignore[no-any-return]
    return None


def _import_part(name: str) -> None:
    for part in PARTS:
        if name.startswith(f"minigrad.{part}."):
            importlib.import_module(f"minigrad.{part}")
