"""Fall back on SciPy itself for the names that `minigrad.scipy` does not define."""

import functools
import importlib
import inspect
import operator
from typing import Any

from minigrad.core import is_tracked, raw
from minigrad.functional.trees import leaves, map_leaves


def from_scipy(module: str, name: str) -> Any:
    """Return `scipy.<module>.<name>`.

    A Python function or method is wrapped: it takes tensors as arrays, and raises an error that
    names it if a gradient would be lost. Anything else, such as a ufunc, is returned as it is.
    """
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
