"""The table through which NumPy's own functions reach our differentiable versions.

NumPy hands `np.tanh(x)` to `x.__array_ufunc__` and `np.sum(x)` to `x.__array_function__`. A tensor
answers both by looking the function up here. The modules in `ops/` fill the table.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


def implements(*numpy_functions: Any) -> Callable[[Function], Function]:
    """Decorator: call this function whenever one of `numpy_functions` is given a tensor."""

    def register(function: Function) -> Function:
        for numpy_function in numpy_functions:
            IMPLEMENTATIONS[numpy_function] = function
        return function

    return register


def unsupported(name: str, variant: str = "") -> TypeError:
    """The error for a function that we lack, or for one `variant` of it."""
    what = f"{name} with {variant}" if variant else name
    return TypeError(
        f"minigrad cannot differentiate {what}. If no gradient is needed, pass x.numpy(). "
        "To add it, write it with supported functions, or as a @minigrad.primitive with a .vjp "
        f"rule, and decorate that with @minigrad.implements({name})"
    )


def call(numpy_function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run our version of a NumPy function, or say what is missing."""
    function = IMPLEMENTATIONS.get(numpy_function)
    if function is None:
        raise unsupported(name_of(numpy_function))
    try:
        return function(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as mismatch:
            advice = "Leave that argument out, or pass x.numpy() if no gradient is needed"
            if {"dim", "keepdim"} & set(kwargs):
                advice = "NumPy calls these axis= and keepdims="
            raise TypeError(f"{name_of(numpy_function)} on tensors: {mismatch}. {advice}") from None
        raise


def name_of(numpy_function: Any) -> str:
    """A function's name as users write it. Other libraries' ufuncs do not know their module."""
    name: str = numpy_function.__name__
    if getattr(np, name, None) is numpy_function:
        return f"np.{name}"
    module = getattr(numpy_function, "__module__", None)
    return f"{module.replace('numpy', 'np', 1)}.{name}" if module else name
