"""The functions that transforms return."""

import functools
import sys
import types
from typing import Any

from minigrad.arrays.types import Function


class Transformed:
    """`run(f, *options, args, kwargs)`, as a function with the name and docstring of `f`.

    Unlike a closure it can be pickled, so it travels to worker processes.
    """

    def __init__(self, run: Function, f: Function, *options: object):
        self.run, self.f, self.options = run, f, options
        functools.update_wrapper(self, f, updated=())

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.run(self.f, *self.options, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        """As a decorator in a class, it is a method."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        return reduced(self, (self.run, self.f, *self.options))


def reduced(wrapper: object, arguments: tuple[object, ...]) -> str | tuple[object, ...]:
    """How to pickle a wrapper: by name if it has taken its function's name, and else by parts."""
    name = getattr(wrapper, "__qualname__", "")
    if getattr(sys.modules.get(wrapper.__module__), name, None) is wrapper:
        return name
    return type(wrapper), arguments
