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
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:  # it has replaced `f`
            return name
        return type(self), (self.run, self.f, *self.options)
