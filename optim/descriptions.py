"""A search's choices and inputs as JSON that is the same in every process, so as to see changes."""

import zlib
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType

import numpy as np

import minigrad as mg
from minigrad.arrays import devices
from minigrad.saving.saveable import attributes


def describe(value: object, depth: int = 8) -> object:
    """`value` by what it is made of. A name alone would not tell two lambdas or partials apart."""

    def inner(part: object) -> object:
        return describe(part, depth - 1) if depth else "..."

    match value:
        case np.number() | np.bool_():
            return inner(value.item())
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            return list(map(inner, value))
        case set() | frozenset():
            return sorted(map(inner, value), key=repr)
        case dict():
            return {str(inner(key)): inner(item) for key, item in value.items()}
        case mg.nn.Parameter() | mg.random.Generator():  # these differ from run to run
            return [type(value).__name__, getattr(value, "shape", None)]
        case partial():
            return inner([value.func, value.args, value.keywords])
        case CodeType():
            return inner([zlib.crc32(value.co_code), value.co_consts, value.co_names])
        case FunctionType() if "<" in value.__qualname__:  # a lambda, or what a function made
            code = value.__code__ if value.__name__ == "<lambda>" else value.__qualname__
            return inner([code, _variables(value)])
    if devices.is_array(array := mg.raw(value)):
        array = np.ascontiguousarray(devices.asarray(array, "cpu"))
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return f"{array.dtype} {array.shape} with checksum {zlib.crc32(content):08x}"
    if hasattr(value, "__name__"):
        return value.__name__
    state = {k: v for k, v in attributes(value).items() if k != "training"}
    plain = type(value).__module__ in ("builtins", "numpy.dtypes", "pathlib") or not state
    if plain and " at 0x" not in repr(value):
        return repr(value)
    return {type(value).__name__: inner(state)}


def inputs_of(function: object, depth: int = 3) -> dict[str, object]:
    """The arrays that `function` refers to, and the values that a `partial` has fixed, by name."""
    inputs: dict[str, object] = {}
    variables: dict[str, object] = {}
    if isinstance(function, partial):
        variables = {f"argument {i}": arg for i, arg in enumerate(function.args)}
        variables |= function.keywords
        inputs = {k: describe(v) for k, v in variables.items() if isinstance(v, int | float | str)}
        inputs |= inputs_of(function.func, depth)
    elif isinstance(function, FunctionType) and not str(function.__module__).startswith(
        "minigrad."
    ):
        known = function.__globals__
        variables = {name: known[name] for name in _names(function.__code__) if name in known}
        variables |= _variables(function)
    for name, value in variables.items():
        parts = value if isinstance(value, tuple) else (value,)
        if arrays := [describe(part) for part in parts if isinstance(part, np.ndarray)]:
            inputs[name] = arrays
        elif depth and callable(value):
            inputs = inputs_of(value, depth - 1) | inputs
    return inputs


def _variables(function: FunctionType) -> dict[str, object]:
    """What a function has captured, and its default arguments."""
    code, defaults = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    found = dict(zip(names, defaults, strict=True)) | (function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has not been assigned yet
            found[name] = cell.cell_contents
    return found


def _names(code: CodeType) -> list[str]:
    inner = [_names(const) for const in code.co_consts if isinstance(const, CodeType)]
    return [name for names in (code.co_names, *inner) for name in names]
