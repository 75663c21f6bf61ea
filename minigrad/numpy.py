"""A drop-in `numpy` that also handles tensors where NumPy's own dispatch does not see them.

    import minigrad.numpy as np

A list that holds tensors counts as a tensor, in `np.array([x, y])` and in every other function.
Inside a transform, and while a tensor made with `requires_grad=True` is alive, `zeros`, `ones` and
the like return tensors that can be filled with values that need gradients. A model's parameters do
not count as such tensors: in a layer, pass `like=x`. Without tensors, every function behaves as in
NumPy.
"""

import functools
import itertools
import sys
import types
from typing import Any

import numpy

from minigrad.arrays import devices
from minigrad.arrays.kinds import opened, outermost, wrappers
from minigrad.arrays.types import Function, Index
from minigrad.core import Leaf, is_tracked
from minigrad.nn.module import Parameter
from minigrad.ops.creation import fillable
from minigrad.ops.helpers import arrays

__all__ = numpy.__all__

# These take a list of arrays, so it is the items of that list that may be nested lists.
_SEQUENCES = {"choose", "concatenate", "lexsort", "multi_dot", "piecewise", "select", "stack"}
_SEQUENCES |= {"block", "column_stack", "dstack", "hstack", "vstack"}
# These make arrays that a program may go on to fill with tracked values.
_CONSTRUCTORS = {"eye", "identity"} | {
    name + like for name in ("empty", "full", "ones", "zeros") for like in ("", "_like")
}


def _stacked(value: Any) -> Any:
    """Convert nested lists that hold tensors into one tensor."""
    return devices.operand(value, outermost([value]))


def _gathered(value: Any) -> Any:
    """Stack a list that holds real or complex tensors. Lists of integers may be shapes or axes."""
    if type(value) in (list, tuple) and any(x.dtype.kind in "fc" for x in wrappers(value)):
        return _stacked(value)
    return value


def _needs_fillable() -> bool:
    """Whether any tracked tensor or tracer exists, which a plain array could not hold.

    A model's parameters do not count, or merely loading a model would change what `zeros` gives.
    """
    if opened.layers:  # inside jit or vmap
        return True
    leaves = (ref() for ref in Leaf.alive.valuerefs())
    return any(is_tracked(x) and not isinstance(x, Parameter) for x in leaves)


class _Function:
    """A wrapper for a NumPy function that first stacks the lists of tensors among its arguments.

    Its callable attributes, such as `add.reduce`, are wrapped too.
    """

    def __init__(self, function: Function):
        self._function = function
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self._function.__name__
        if name not in _SEQUENCES:
            args = tuple(map(_gathered, args))
            kwargs = {key: _gathered(value) for key, value in kwargs.items()}
        elif name != "block":
            args = tuple(
                type(a)(map(_gathered, a)) if type(a) in (list, tuple) else a for a in args
            )
        result = self._function(*args, **kwargs)
        if name in _CONSTRUCTORS and type(result) is numpy.ndarray and _needs_fillable():
            return fillable(result)
        return result

    def __getattr__(self, name: str) -> Any:
        return _wrapped(getattr(object.__getattribute__(self, "_function"), name))


def _wrapped(found: Any) -> Any:
    """Wrap a function in `_Function`. Return a class or a constant as it is."""
    return _Function(found) if callable(found) and not isinstance(found, type) else found


@functools.cache
def _from_numpy(name: str) -> Any:
    return _wrapped(getattr(numpy, name))


def __getattr__(name: str) -> Any:  # mypy would not see this under a decorator
    if name.startswith("__") and name != "__version__":
        raise AttributeError(name)
    return _from_numpy(name)


def __dir__() -> list[str]:
    return dir(numpy)


def array(
    object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0, **options: Any
) -> Any:
    """`numpy.array`, or a tensor if `object` is one or holds one."""
    if outermost([object]) is None:
        return numpy.array(object, dtype, copy=copy, ndmin=ndmin, **options)
    x = _stacked(object)
    x = x.astype(x.dtype if dtype is None else dtype, copy=bool(copy))
    return x if x.ndim >= ndmin else x.reshape((1,) * (ndmin - x.ndim) + x.shape)


def asarray(a: Any, dtype: Any = None, order: Any = None, **options: Any) -> Any:
    """`numpy.asarray`, or a tensor if `a` is one or holds one."""
    if outermost([a]) is None:
        return numpy.asarray(a, dtype, order, **options)
    return array(a, dtype, copy=options.get("copy"))


asanyarray = asarray


def full(shape: Any, fill_value: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
    """`numpy.full`, whose `fill_value` may be a tensor."""
    if outermost([fill_value]) is None:
        return _Function(numpy.full)(shape, fill_value, dtype, *args, **options)
    return array(numpy.broadcast_to(_stacked(fill_value), shape), dtype)


class _Joiner:
    """`r_` or `c_` for tensors: NumPy's version joins the entries' positions, and this gathers."""

    def __init__(self, original: Any):
        self._original = original

    def __getitem__(self, key: Index) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if outermost(items) is None:
            return self._original[key]
        directive = items[:1] if isinstance(items[0], str) else ()
        parts = arrays(*[numpy.r_[x] if type(x) is slice else x for x in items[len(directive) :]])
        ends = itertools.accumulate(part.size for part in parts)
        places = [
            numpy.arange(end - x.size, end).reshape(x.shape)
            for x, end in zip(parts, ends, strict=True)
        ]
        return numpy.take(numpy.concatenate(parts, None), self._original[(*directive, *places)])


r_, c_ = _Joiner(numpy.r_), _Joiner(numpy.c_)


def _wrapped_module(original: types.ModuleType) -> types.ModuleType:
    """Return a copy of one of NumPy's submodules, with its functions wrapped."""
    module = types.ModuleType(f"minigrad.{original.__name__}", original.__doc__)
    vars(module).update({name: _wrapped(getattr(original, name)) for name in original.__all__})
    return module


linalg, fft = _wrapped_module(numpy.linalg), _wrapped_module(numpy.fft)

# So that `import minigrad.numpy.linalg` and `import minigrad.numpy.random as npr` work.
__path__: list[str] = []
sys.modules.update({linalg.__name__: linalg, fft.__name__: fft, f"{__name__}.random": numpy.random})
