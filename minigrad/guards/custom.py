"""A user's op or rule cannot change its arguments, which the graph and other rules still need."""

import functools
from typing import Any

import numpy as np

from minigrad.arrays import devices, kinds
from minigrad.arrays.batched import as_for_one_row
from minigrad.arrays.types import Function
from minigrad.core import Tensor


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
