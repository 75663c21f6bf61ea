"""Stand-ins: raw arrays that do something more with each NumPy call that they are given.

The engine and its rules call `np.*` on raw arrays and never ask what kind those are. So `jit` hands
them arrays that record the calls, and `vmap` arrays that hide a batch axis. A stand-in wraps
another raw array, which may be a stand-in itself.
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
Sampler = Callable[[tuple[int, ...]], Array]  # from a shape to noise of that shape


@dataclass(eq=False, repr=False)
class CopiedView:
    """x"""

    base: Array
    values: Array  # the copy
    read: Callable[[], Array]  # returns the present values of that part of the base
    write: Callable[[Array], None]  # sets them
    siblings: object  # the weak table of all copied views of this base, which they keep alive


class StandIn(ArrayMethods):
    """Base class of the stand-ins. One of a higher `level` wraps those of lower levels."""

    __slots__ = ("copied_view",)
    level: int
    copied_view: CopiedView | None  # set if it acts as a view of memory that it does not share

    def dispatch(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """`apply`, with NumPy's rules for shared memory: see `aliasing.py`."""
        raise NotImplementedError

    def apply(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """`function(*args, **kwargs)`, where no argument has a higher level than `self`."""
        raise NotImplementedError

    def surely(self) -> bool:
        """See `devices.surely`."""
        raise NotImplementedError

    def _apply(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        first = outermost([self, args, *kwargs.values()])
        if isinstance(first, StandIn):
            return first.dispatch(function, args, kwargs)
        return first._apply(function, args, kwargs)  # a tensor


def wrappers(values: Iterable[object]) -> Iterator[ArrayMethods]:
    """The tensors and stand-ins among `values`, and in their lists and tuples."""
    for value in values:
        if isinstance(value, ArrayMethods):
            yield value
        elif type(value) in (list, tuple):
            yield from wrappers(value)  # type: ignore[arg-type]


def outermost(values: Iterable[object]) -> Any:
    """The one of `values` that must see a call first: a tensor, the highest stand-in, or None."""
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
    """The NumPy or CuPy array at the bottom of any stand-ins."""
    while isinstance(array, StandIn):
        array = array._array
    return array


def memory_of(array: Array) -> Array:
    """The array that owns the memory: the same object for an array and all its views."""
    owner: Any = array
    if type(owner) is np.ndarray:  # the usual cases: an array, or a view of one
        root = owner if owner.base is None else owner.base
        if type(root) is np.ndarray and root.base is None:
            return root
    while isinstance(owner, StandIn):
        owner = owner.copied_view.base if owner.copied_view else owner._array
    while (base := getattr(owner, "base", None)) is not None and hasattr(base, "base"):
        owner = base
    return owner  # type: ignore[no-any-return]


def _levels(array: object) -> set[int]:
    return {array.level, *_levels(array._array)} if isinstance(array, StandIn) else set()


def holder(first: Array, *others: object) -> Array:
    """An array that is a stand-in at every level where one of these is: `first`, if it is one."""
    for other in wrappers(others):
        held, wanted = _levels(first), _levels(other)
        if held < wanted:
            first = cast(Array, other)
        elif not wanted <= held:
            first = np.zeros_like(first, shape=()) + np.zeros_like(other, shape=())
    return first


def able_to_hold(target: Array, *values: object) -> Array:
    """`target`, or a copy of it that is a stand-in too, if one of `values` is to go there."""
    first = holder(target, *values)
    if first is target:
        return target
    copy = np.empty_like(first, target.dtype, shape=target.shape)
    copy[...] = target
    return copy


def empty(shape: tuple[int, ...], *sources: Array) -> Raw:
    """An array in C order that can hold whatever is computed from `sources`."""
    dtype = np.result_type(*[source.dtype for source in sources])
    return np.empty_like(holder(*sources), dtype, order="C", shape=shape)


def zeros(shape: tuple[int, ...], *sources: Array) -> Raw:
    """`empty`, filled with zeros."""
    buffer = empty(shape, *sources)
    buffer[...] = 0
    return buffer


def dispatched(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorator: treat a function of ours like one of NumPy's.

    Given a tensor or a stand-in, it hands that the call. So its own code sees only real arrays.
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
    """What is open in this thread, outermost first. A draw has no argument that could tell."""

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
    """Inside the block, a recording hears of `unrecordable` effects, and calls users' ops."""
    opened.refuse, opened.call_users = refuse, call_users
    try:
        yield
    finally:
        opened.refuse = opened.call_users = None


def unrecordable(reason: str) -> None:
    """Call this before an effect that a replay would not repeat. It stops a recording."""
    if opened.refuse is not None:
        opened.refuse(reason)


def draw(sample: Sampler, shape: tuple[int, ...]) -> Array:
    """`sample(shape)`, as the kind of array that the open `jit` and `vmap` calls need."""
    for layer in opened.layers:
        sample = functools.partial(layer, sample)
    return sample(shape)
