"""Tracers: raw arrays that intercept each NumPy call that they are given.

The engine and its rules call `np.*` on raw arrays and never ask what kind those are. So `jit` hands
them tracers that record the calls, and `vmap` tracers that hide a batch axis.

A tracer wraps another raw array, which is itself a tracer when transforms are nested. Each
transform has a *level*: 0 for `jit`, and a higher number for each later call of `vmap`. A call goes
first to its argument of the highest level, which unwraps its own tracers and calls again.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from minigrad.arrays.methods import ArrayMethods
from minigrad.arrays.types import Arguments, Array, Function, Keywords, Raw

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Sampler = Callable[[tuple[int, ...]], Array]  # takes a shape, and returns random numbers


@dataclass(eq=False, repr=False)
class CopiedView:
    """What lets a tracer behave as a view of `base` although it holds a copy. See aliasing.py."""

    base: Array
    values: Array  # the copy
    read: Callable[[], Array]  # returns the present values of that part of the base
    write: Callable[[Array], None]  # sets them
    siblings: object  # the weak table of all copied views of this base, which they keep alive


class Tracer(ArrayMethods):
    """Base class of the tracers. A tracer of a higher `level` wraps those of lower levels."""

    __slots__ = ("copied_view",)
    level: int
    copied_view: CopiedView | None  # set if it acts as a view of memory that it does not share

    def dispatch(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Call `apply`, and keep NumPy's rules for views and copies. See aliasing.py."""
        raise NotImplementedError

    def apply(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Compute `function(*args, **kwargs)`. No argument has a higher level than this tracer."""
        raise NotImplementedError

    def surely(self) -> bool:
        """Whether all entries are known to be true. See `devices.surely`."""
        raise NotImplementedError

    def _apply(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        first = outermost([self, args, *kwargs.values()])
        if isinstance(first, Tracer):
            return first.dispatch(function, args, kwargs)
        return first._apply(function, args, kwargs)  # a tensor


def wrappers(values: Iterable[object]) -> Iterator[ArrayMethods]:
    """Yield the tensors and tracers among `values`, looking inside lists and tuples too."""
    for value in values:
        if isinstance(value, ArrayMethods):
            yield value
        elif type(value) in (list, tuple):
            yield from wrappers(value)  # type: ignore[arg-type]


def outermost(values: Iterable[object]) -> Any:
    """Return the value that must handle a call: a tensor, else the highest tracer, else None."""
    first, highest = None, -1.0
    for value in values:
        if type(value) is tuple or type(value) is list:
            value = outermost(value)
        if (
            isinstance(value, ArrayMethods)
            and (level := getattr(value, "level", math.inf)) > highest
        ):
            first, highest = value, level
    return first


def concrete(array: Array) -> Any:
    """Unwrap all tracers, and return the NumPy or CuPy array inside."""
    while isinstance(array, Tracer):
        array = array._array
    return array


def memory_of(array: Array) -> Array:
    """Return the array that owns the memory: the same object for an array and all its views."""
    owner: Any = array
    if type(owner) is np.ndarray:  # the usual cases: an array, or a view of one
        root = owner if owner.base is None else owner.base
        if type(root) is np.ndarray and root.base is None:
            return root
    while isinstance(owner, Tracer):
        owner = owner.copied_view.base if owner.copied_view else owner._array
    while (base := getattr(owner, "base", None)) is not None and hasattr(base, "base"):
        owner = base
    return owner  # type: ignore[no-any-return]


def _levels(array: object) -> set[int]:
    """Return the levels of all the tracers that are nested in `array`."""
    return {array.level, *_levels(array._array)} if isinstance(array, Tracer) else set()


def holder(first: Array, *others: object) -> Array:
    """Return an array that is a tracer at every level at which any of the arguments is one.

    `np.empty_like` of the result can hold a value computed from all the arguments. The result is
    `first` itself if that qualifies. Its shape and values have no meaning.
    """
    for other in wrappers(others):
        held, wanted = _levels(first), _levels(other)
        if held < wanted:
            first = cast(Array, other)
        elif not wanted <= held:
            first = np.zeros_like(first, shape=()) + np.zeros_like(other, shape=())
    return first


def able_to_hold(target: Array, *values: object) -> Array:
    """Return `target`, or a copy of it as a tracer if that is needed to write `values` into it."""
    first = holder(target, *values)
    if first is target:
        return target
    copy = np.empty_like(first, target.dtype, shape=target.shape)
    copy[...] = target
    return copy


def empty(shape: tuple[int, ...], *sources: Array) -> Raw:
    """Allocate a C-ordered array of the device, dtype and tracer levels that `sources` need.

    It can hold whatever is computed from the raw arrays `sources`.
    """
    dtype = np.result_type(*[source.dtype for source in sources])
    return np.empty_like(holder(*sources), dtype, order="C", shape=shape)


def zeros(shape: tuple[int, ...], *sources: Array) -> Raw:
    """Like `empty`, but filled with zeros."""
    buffer = empty(shape, *sources)
    buffer[...] = 0
    return buffer


def dispatched(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorator: let tensors and tracers intercept a function of ours, as they do NumPy's.

    If a positional argument is a tensor or a tracer, the call is handed to it. So the function's
    body sees only NumPy and CuPy arrays there.
    """

    @functools.wraps(function)
    def dispatching(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        first = outermost(args)
        if first is None:
            return function(*args, **kwargs)
        result: Result = first._apply(dispatching, args, kwargs)
        return result

    return dispatching


class _Open(threading.local):
    """The calls of `jit` and `vmap` that are running in this thread.

    Most calls find their transform through a tracer among their arguments. A random draw or a side
    effect has no such argument, and looks here.

    layers:      a function for each running transform, outermost first, that makes a random draw
    refuse:      while `jit` records: stops the recording, given the reason
    call_users:  while `jit` records: calls a user's op or rule
    """

    def __init__(self) -> None:
        self.layers: list[Callable[[Sampler, tuple[int, ...]], Array]] = []
        self.refuse: Callable[[str], object] | None = None
        self.call_users: Callable[[Function, Arguments, Keywords], Any] | None = None


opened = _Open()


@contextmanager
def drawing_through(layer: Callable[[Sampler, tuple[int, ...]], Array]) -> Iterator[None]:
    """Inside the block, each random draw is made by `layer(sample, shape)`."""
    opened.layers.append(layer)
    try:
        yield
    finally:
        opened.layers.pop()


@contextmanager
def recorded_by(
    refuse: Callable[[str], object], call_users: Callable[[Function, Arguments, Keywords], Any]
) -> Iterator[None]:
    """Inside the block, send `unrecordable` effects and users' ops to a recording of `jit`."""
    opened.refuse, opened.call_users = refuse, call_users
    try:
        yield
    finally:
        opened.refuse = opened.call_users = None


def unrecordable(reason: str) -> None:
    """Stop any recording by `jit`. Call this before an effect that a replay would not repeat."""
    if opened.refuse is not None:
        opened.refuse(reason)


def draw(sample: Sampler, shape: tuple[int, ...]) -> Array:
    """Return `sample(shape)`, as a tracer of each `jit` and `vmap` call that is running."""
    for layer in opened.layers:
        sample = functools.partial(layer, sample)
    return sample(shape)
