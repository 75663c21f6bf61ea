"""Protecting the graph from users' own ops, and reporting the NumPy functions that we lack."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.arrays import devices, kinds
from minigrad.arrays.batched import as_for_one_row
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import Tensor

# --------------------------------------------------------------------------------------- users' ops


def is_ours(value: object) -> bool:
    """Whether a function or an object is defined in minigrad."""
    inner = value.func if isinstance(value, functools.partial) else value
    return (getattr(inner, "__module__", None) or "").startswith("minigrad.")


def shielded(function: Function) -> Function:
    """Wrap a user's op or rule so that it cannot change arrays that the graph still needs.

    It gets read-only arguments, and its results are copied. The wrapper also lets `jit` and `vmap`
    handle the call. The library's own functions are trusted, and returned unchanged.
    """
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
    # Only NumPy arrays have a read-only flag, so other arrays and tensors are copied.
    return value.copy() if isinstance(value, Tensor) or devices.is_array(value) else value


def _unshared(result: Any) -> object:
    """Copy the arrays in a result: one may be an argument, or a buffer that will be used again."""
    if type(result) in (list, tuple):
        return type(result)(map(_unshared, result))
    if type(result) is dict:
        return {key: _unshared(value) for key, value in result.items()}
    return result.copy(order="K") if devices.is_array(result) else result


# ---------------------------------------------------------------------------- unsupported functions
# What happens when a NumPy function, or one of its arguments, is not in `IMPLEMENTATIONS`.


# For families of functions that are too large to register one by one, such as SciPy's ufuncs. Each
# entry is called as find(function, tensor), and returns our version of the function or None.
FALLBACKS: list[Callable[[Function, Tensor], Function | None]] = []


def call_fallback(tensor: Tensor, function: Function, args: Arguments, kwargs: Keywords) -> object:
    """Call the version of `function` that one of `FALLBACKS` finds, or raise a TypeError."""
    for find in FALLBACKS:
        if ours := find(function, tensor):
            try:
                return ours(*args, **kwargs)
            except TypeError:
                check_arguments(function, ours, args, kwargs)
                raise
    raise unsupported(name_of(function))


def check_arguments(function: Function, ours: Function, args: Arguments, kwargs: Keywords) -> None:
    """Raise a helpful TypeError if `ours`, our version of `function`, lacks a given parameter."""
    try:
        inspect.signature(ours).bind(*args, **kwargs)
    except TypeError as mismatch:
        advice = "Leave that argument out, or pass x.numpy() if no gradient is needed"
        if {"dim", "keepdim"} & set(kwargs):
            advice = "NumPy calls these axis= and keepdims="
        raise TypeError(f"{name_of(function)} on tensors: {mismatch}. {advice}") from None


def unsupported(name: str, variant: str = "") -> TypeError:
    """Return the error for a function that we lack, or for one `variant` of it."""
    what = f"{name} with {variant}" if variant else name
    return TypeError(
        f"minigrad cannot differentiate {what}. If no gradient is needed, pass x.numpy(). "
        "To add it, write it with supported functions, or as a @minigrad.primitive with a .vjp "
        f"rule, and decorate that with @minigrad.implements({name})"
    )


def name_of(function: Function) -> str:
    """Return a function's name as users write it, such as "np.add.at".

    Other libraries' ufuncs do not know their module, so they get a bare name.
    """
    name = function.__name__
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        return f"{name_of(ufunc)}.{name}"
    if getattr(np, name, None) is function:
        return f"np.{name}"
    module = getattr(function, "__module__", None)
    return f"{module.replace('numpy', 'np', 1)}.{name}" if module else name
