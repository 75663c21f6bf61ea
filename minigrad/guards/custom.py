"""A user's op or rule cannot change its arguments, which the graph and other rules still need."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.arrays import devices, kinds
from minigrad.arrays.batched import as_for_one_row
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import Tensor

# ------------------------------------------------------------------------------------------- custom


def is_ours(value: object) -> bool:
    """Whether a function or an object is the library's own."""
    inner = value.func if isinstance(value, functools.partial) else value
    return (getattr(inner, "__module__", None) or "").startswith("minigrad.")


def shielded(function: Function) -> Function:
    """`function`, given arguments that it cannot change. The library's own are trusted."""
    if is_ours(function):
        return function
    name = getattr(function, "__qualname__", "a custom op")

    @functools.wraps(function, updated=())
    def shield(*args: object, **kwargs: object) -> Any:
        try:
            result = function(*map(_read_only, args), **kwargs)
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            raise ValueError(
                f"{name} writes into an argument, but an op and its rules must leave theirs as "
                "they are: write `g = g * 2` in place of `g *= 2`, or work on a .copy()"
            ) from error
        return _unshared(result)

    @functools.wraps(function, updated=())
    def recordable(*args: object, **kwargs: object) -> Any:
        if kinds.opened.call_users is None:
            return shield(*args, **kwargs)
        return kinds.opened.call_users(shield, args, kwargs)

    return as_for_one_row(recordable)


def _read_only(value: Any) -> object:
    if type(value) is np.ndarray:
        view = value.view()
        view.flags.writeable = False
        return view
    # Only NumPy has such a flag.
    return value.copy() if isinstance(value, Tensor) or devices.is_array(value) else value


def _unshared(result: Any) -> object:
    """A result may be an argument, or a buffer that the function will use again."""
    if type(result) in (list, tuple):
        return type(result)(map(_unshared, result))
    if type(result) is dict:
        return {key: _unshared(value) for key, value in result.items()}
    return result.copy(order="K") if devices.is_array(result) else result


# -------------------------------------------------------------------------------------- unsupported
# What happens when a NumPy function, or one of its arguments, is not in the table.


# For families too large to list: each is shown a function that the table lacks, and the tensor.
FALLBACKS: list[Callable[[Function, Tensor], Function | None]] = []


def call_fallback(tensor: Tensor, function: Function, args: Arguments, kwargs: Keywords) -> object:
    for find in FALLBACKS:
        if ours := find(function, tensor):
            try:
                return ours(*args, **kwargs)
            except TypeError:
                check_arguments(function, ours, args, kwargs)
                raise
    raise unsupported(name_of(function))


def check_arguments(function: Function, ours: Function, args: Arguments, kwargs: Keywords) -> None:
    try:
        inspect.signature(ours).bind(*args, **kwargs)
    except TypeError as mismatch:
        advice = "Leave that argument out, or pass x.numpy() if no gradient is needed"
        if {"dim", "keepdim"} & set(kwargs):
            advice = "NumPy calls these axis= and keepdims="
        raise TypeError(f"{name_of(function)} on tensors: {mismatch}. {advice}") from None


def unsupported(name: str, variant: str = "") -> TypeError:
    """The error for a function that we lack, or for one `variant` of it."""
    what = f"{name} with {variant}" if variant else name
    return TypeError(
        f"minigrad cannot differentiate {what}. If no gradient is needed, pass x.numpy(). "
        "To add it, write it with supported functions, or as a @minigrad.primitive with a .vjp "
        f"rule, and decorate that with @minigrad.implements({name})"
    )


def name_of(function: Function) -> str:
    """A function's name as users write it. Other libraries' ufuncs do not know their module."""
    name = function.__name__
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        return f"{name_of(ufunc)}.{name}"
    if getattr(np, name, None) is function:
        return f"np.{name}"
    module = getattr(function, "__module__", None)
    return f"{module.replace('numpy', 'np', 1)}.{name}" if module else name
