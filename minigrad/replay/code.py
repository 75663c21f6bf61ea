"""Inspect Python code: which of it a replay can safely skip, and which names a function uses.

A replay runs none of the recorded function's Python. That is safe only if the code has no side
effects, and depends only on state that captured.py can watch.
"""

import dis
import functools
import inspect
import re
import sys
import types
from typing import Any

import numpy as np

from minigrad.replay.program import Unreplayable

IMMUTABLE = (
    *(int, float, complex, str, bytes, type(None), type(...), slice, range),
    *(np.generic, np.dtype, np.ufunc, re.Pattern, types.CodeType),
)

# Trusted modules: their functions' results depend on the arguments alone, apart from those in
# `_WITH_EFFECTS`. Any other Python code is searched for the state that it captures.
_TRUSTED = re.compile(
    r"(minigrad|numpy(?!\.random)|scipy\.(special|linalg)|builtins|c?math|_?operator|types"
    r"|_?functools|itertools|contextlib|collections|dataclasses|typing|abc|copy|enum|numbers)\b"
)
_WITH_EFFECTS = frozenset(
    """print open input eval exec globals breakpoint __import__ load save savez savez_compressed
    loadtxt savetxt genfromtxt fromfile memmap seterr set_device read_array""".split()  # noqa: SIM905
)
_tuplegetter = type(vars(dis.Positions)["lineno"])  # a named tuple's field
_METHODS_OF_BUILTINS = types.MethodDescriptorType | types.WrapperDescriptorType
_DESCRIPTORS_OF_BUILTINS = (types.MemberDescriptorType, types.GetSetDescriptorType, _tuplegetter)
_DEFINED_IN_PYTHON, _CLOSED = 1 << 9, 1 << 8  # CPython's HEAPTYPE and IMMUTABLETYPE flags


@functools.cache
def is_trusted(module: str | None) -> bool:
    return bool(module and _TRUSTED.match(module))


def is_immutable(value: object) -> bool:
    """Whether `value` is a number, a string or the like. A user's subclass does not count."""
    return isinstance(value, IMMUTABLE) and (
        type(value) is re.Pattern or is_trusted(type(value).__module__)
    )


def is_pure_function(value: object) -> bool:
    """Whether `value` is a NumPy function like `np.sum`, or an unbound method of a builtin type."""
    return type(value) is type(np.sum) or isinstance(value, _METHODS_OF_BUILTINS)


def check_pure(function: Any) -> None:
    """Raise `Unreplayable` for a function with known side effects, or an untrusted C function."""
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, types.ModuleType) and not is_trusted(module):
        raise Unreplayable(f"it calls {module}.{name}")
    if is_trusted(module):
        check_builtin(name)


def check_builtin(name: str) -> None:
    """Raise `Unreplayable` if `name` is that of a function with side effects, such as `print`."""
    if name in _WITH_EFFECTS:
        raise Unreplayable(f"it calls {name}")


def check_unnamed(value: object) -> None:
    """Raise `Unreplayable` for an untrusted module used as a value: any part might be used."""
    if isinstance(value, types.ModuleType) and not is_trusted(value.__name__):
        raise Unreplayable(f"it uses the whole module {value.__name__}")


def shows_its_state(kind: type) -> bool:
    """Whether an instance keeps all its state in attributes or items, and none hidden in C."""
    return all(
        cls in (object, dict, list, tuple, int, float, str, types.SimpleNamespace)
        or issubclass(cls, BaseException)
        or (
            cls.__flags__ & (_DEFINED_IN_PYTHON | _CLOSED) == _DEFINED_IN_PYTHON
            and not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
        )
        for cls in kind.__mro__
    )


def slot_names(kind: type) -> list[str]:
    """Return the attributes that a class and its bases declare in `__slots__`."""
    return [
        name
        for cls in kind.__mro__
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(cls)
    ]


@functools.cache
def _methods(cls: type) -> list[str]:
    return [name for name, member in vars(cls).items() if isinstance(member, types.FunctionType)]


def patched_or_patchable(cls: type) -> list[str]:
    """Return the methods of a minigrad class to watch: those patched, and those often patched."""
    if not cls.__module__.startswith("minigrad."):
        return []
    return [
        name
        for name in _methods(cls)
        if name in ("forward", "loss", "update", "__call__")
        or (
            not is_trusted(getattr(vars(cls).get(name), "__globals__", {}).get("__name__"))
            and (name == "__call__" or not name.startswith("__"))
        )
    ]


def is_own_member(name: str, member: object) -> bool:
    """Whether a class's author wrote this member, and not Python or `dataclass`."""
    if name in ("__repr__", "__str__") or name.startswith("__annotate"):
        return False
    if name.startswith(("__", "_abc_", "_fields", "_field_defaults")):
        return isinstance(member, types.FunctionType)
    is_enums_own = name.startswith("_") and name.endswith("_")
    return not (is_enums_own or isinstance(member, _DESCRIPTORS_OF_BUILTINS))


@functools.lru_cache(maxsize=1024)
def dotted_names(code: types.CodeType) -> list[list[Any]]:
    """Return each use of a global or free variable, as [is_global, name, attribute, ...].

    `np.linalg.norm` gives [True, "np", "linalg", "norm"]. Inner functions are included. An import
    of an untrusted module raises `Unreplayable`.
    """
    found: list[list[Any]] = []
    chain: list[Any] = []
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation.endswith(("_GLOBAL", "_DEREF", "_NAME")) and operation != "IMPORT_NAME":
            found.append(chain := [not operation.endswith("_DEREF"), name])
        elif operation in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            chain.append(name)
        elif operation == "IMPORT_NAME" and not is_trusted(name):
            raise Unreplayable(f"it imports {name}")
        elif operation != "EXTENDED_ARG":
            chain = []
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return found + [name for part in inner for name in dotted_names(part)]


def mentioned_names(code: types.CodeType) -> set[str]:
    """Return the global names, attribute names and strings in the code and its inner functions."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    strings = [constant for constant in code.co_consts if isinstance(constant, str)]
    return {*code.co_names, *strings}.union(*map(mentioned_names, inner))


def users_function_below(outer: types.FrameType) -> str | None:
    """Return the name of an untrusted function on the call stack below frame `outer`, or None."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame is not outer:
        if not is_trusted(frame.f_globals.get("__name__")):
            return frame.f_code.co_qualname
        frame = frame.f_back
    return None


def source_of(function: object) -> object:
    """Return the code object under a function's decorators, which identifies it across closures."""
    inner = inspect.unwrap(getattr(function, "func", function))  # type: ignore[arg-type]
    return getattr(inner, "__code__", inner)
