"""Handing out SciPy's own functions for what is not written here."""

import functools
import importlib
import inspect
import operator
from typing import Any

from minigrad.core import is_tracked, raw
from minigrad.functional.trees import leaves, map_leaves


def from_scipy(module: str, name: str) -> Any:
    """SciPy's `module.name`. Unless it is a ufunc, it refuses a tracked tensor, by name."""
    if name.startswith("__"):  # such as __path__, which an import asks for
        raise AttributeError(name)
    found = operator.attrgetter(name)(importlib.import_module(f"scipy.{module}"))
    if not (inspect.isfunction(found) or inspect.ismethod(found)):
        return found

    @functools.wraps(found)
    def without_gradient(*args: object, **kwargs: object) -> object:
        if any(map(is_tracked, leaves((args, kwargs)))):
            raise TypeError(
                f"minigrad cannot differentiate scipy.{module}.{name}. If no gradient is needed, "
                "pass x.numpy(). Otherwise write it as a @minigrad.primitive with a .vjp rule"
            )
        return found(*map_leaves(raw, args), **map_leaves(raw, kwargs))

    return without_gradient
