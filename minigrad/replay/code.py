"""Which code is safe to skip in a replay, and which names a function uses."""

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

# Their results depend on their arguments alone. Any other Python code is looked into.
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
_DEFINED_IN_PYTHON, _CLOSED = 1 << 9, 1 << 8  # flags of a type


@functools.cache
def is_trusted(module: str | None) -> bool:
    return bool(module and _TRUSTED.match(module))


def is_immutable(value: object) -> bool:
    """Whether it is a number, a string or the like, and not of a user's class, as an IntEnum is."""
    return isinstance(value, IMMUTABLE) and (
        type(value) is re.Pattern or is_trusted(type(value).__module__)
    )


def is_pure_function(value: object) -> bool:
    """Whether it is one of NumPy's functions, which are objects of a type of their own."""
    return type(value) is type(np.sum) or isinstance(value, _METHODS_OF_BUILTINS)


def check_pure(function: Any) -> None:
    """Refuse a function that has effects, or that is not written in Python and not trusted."""
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, types.ModuleType) and not is_trusted(module):
        raise Unreplayable(f"it calls {module}.{name}")
    if is_trusted(module):
        check_builtin(name)


def check_builtin(name: str) -> None:
    if name in _WITH_EFFECTS:
        raise Unreplayable(f"it calls {name}")


def check_unnamed(value: object) -> None:
    """Refuse a whole module, unless it is trusted: there is no telling which part will be used."""
    if isinstance(value, types.ModuleType) and not is_trusted(value.__name__):
        raise Unreplayable(f"it uses the whole module {value.__name__}")


def shows_its_state(kind: type) -> bool:
    """Whether all the state of an instance is in its attributes, or its items."""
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
    """The methods of a trusted class that a user has replaced, and those that users do replace."""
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
    """Each global or free variable that the code uses, as [is_global, name, attribute, ...]."""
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
    """The globals, attributes and strings in the code and in its inner functions."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    strings = [constant for constant in code.co_consts if isinstance(constant, str)]
    return {*code.co_names, *strings}.union(*map(mentioned_names, inner))


def users_function_below(outer: types.FrameType) -> str | None:
    """The name of a function of a user's that is running now, and was called from `outer`."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame is not outer:
        if not is_trusted(frame.f_globals.get("__name__")):
            return frame.f_code.co_qualname
        frame = frame.f_back
    return None


def source_of(function: object) -> object:
    """What tells a function from others, under its decorators, even if it is defined anew."""
    inner = inspect.unwrap(getattr(function, "func", function))  # type: ignore[arg-type]
    return getattr(inner, "__code__", inner)
