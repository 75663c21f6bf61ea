"""What happens when a NumPy function, or one of its arguments, is not in the table."""

import inspect
from collections.abc import Callable

import numpy as np

from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import Tensor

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
