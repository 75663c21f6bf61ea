"""Indexing raw arrays: normalising an index, checking its bounds, reading and scatter-adding.

As in NumPy, an index is *basic* if it has only integers, slices, None and `...`, and then gives a
view. An index with an array in it is *advanced*, and gives a copy.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from minigrad.arrays import devices, kinds
from minigrad.arrays.reading import Readable
from minigrad.arrays.types import Array, Index

# ------------------------------------------------------------------------------------------- bounds
# Range checks of labels, indices and other values.
#
# Values on the host are checked at once. Checking values on the GPU takes a transfer, for which the
# host must wait, so inside `deferred_checks` that is put off until the block ends.


@dataclass(frozen=True)
class Bounds:
    """The interval [low, high], and the error to raise for a value outside it.

    `message` has a {} in place of that value.
    """

    low: float
    high: float
    error: type[Exception]
    message: str

    def check(self, *values: float) -> None:
        for value in values:
            if value < self.low or value > self.high:
                raise self.error(self.message.format(value))


# The smallest and the largest value that each check has seen on the GPU.
_Extremes = dict[Bounds, tuple[Array, Array]]
_deferred: ContextVar[_Extremes] = ContextVar("deferred")


@contextmanager
def deferred_checks() -> Iterator[None]:
    """Check labels and indices on the GPU when the block ends, so that no step in it has to wait.

    Meanwhile the GPU keeps the smallest and largest value that each check has seen. `optim.train`
    runs each epoch in such a block, so a bad label raises its ValueError, and a bad index its
    IndexError, before that epoch is saved.

    By then the model in memory has taken that epoch's steps, in which CuPy has wrapped a bad index
    around the length of its axis.
    """
    seen: _Extremes = {}
    token = _deferred.set(seen)
    try:
        yield
    finally:
        _deferred.reset(token)
    for bounds, (smallest, largest) in seen.items():
        bounds.check(smallest.item(), largest.item())


@kinds.dispatched
def check_bounds(values: Array, bounds: Bounds) -> None:
    """Raise the error of `bounds`, now or when `deferred_checks` ends, if a value is outside."""
    if not values.size:
        return
    smallest, largest, seen = values.min(), values.max(), _deferred.get(None)
    if seen is None or devices.device_of(values) == "cpu":
        bounds.check(smallest.item(), largest.item())
    elif before := seen.get(bounds):
        seen[bounds] = np.minimum(before[0], smallest), np.maximum(before[1], largest)
    else:
        seen[bounds] = smallest, largest


def check_range(values: Array, name: str, low: float, high: float) -> None:
    """Check that low ≤ values ≤ high, as `check_bounds` does. The ValueError calls them `name`."""
    check_bounds(values, _named_bounds(name, low, high))


@functools.lru_cache
def _named_bounds(name: str, low: float, high: float) -> Bounds:
    message = f"{name} {{}} is out of range: it must be from {low} to {high}"
    return Bounds(low, high, ValueError, message)


# ------------------------------------------------------------------------------------------ indices


Plain: TypeAlias = tuple[Any, ...]  # a normalised index: a tuple with no tensor or list in it
_FIXED = (int, np.integer, type(None), type(Ellipsis))
_BASIC = (*_FIXED, slice)
_USUAL = frozenset(_BASIC)  # a set lookup of the exact type is faster than `isinstance`


def plain(index: Index, copy: Callable[[Array], Array]) -> Plain:
    """Normalise an index to a tuple, in which lists and tensors have become raw arrays.

    Each array that the caller could change before the backward pass is replaced by `copy(array)`.
    """

    def part(item: Any) -> object:
        if isinstance(item, slice):
            return with_fixed_bounds(item)
        if isinstance(item, list | tuple | range):
            array = np.array(item)
            return array if array.size else array.astype(np.intp)
        if not isinstance(item, Readable):
            return copy(item)
        is_integer = item._is_scalar and item.dtype.kind in "iu"  # as a scalar, it gives a view
        return copy(item._array[()] if is_integer else item._array)

    items = index if isinstance(index, tuple) else (index,)
    return tuple([item if isinstance(item, _FIXED) else part(item) for item in items])


def with_fixed_bounds(part: slice) -> slice:
    """Replace a slice's bounds that are 0-d arrays, which could change later, by integers."""
    bounds = part.start, part.stop, part.step
    if _USUAL.issuperset(map(type, bounds)):
        return part
    values = [bound._array if isinstance(bound, Readable) else bound for bound in bounds]
    pairs = zip(bounds, values, strict=True)
    return slice(*[operator.index(b) if type(value) is np.ndarray else b for b, value in pairs])


def is_basic(where: Plain) -> bool:
    """Whether an index is basic: it has no array or tracer, and no bool, which acts as a mask."""
    for part in where:
        if type(part) not in _USUAL and (
            not isinstance(part, _BASIC) or isinstance(part, bool | kinds.Tracer)
        ):
            return False
    return True


def may_repeat(where: Plain) -> bool:
    """Whether an index could name an entry twice: whether it has an array of integers."""
    return any(not isinstance(part, _BASIC) and part.dtype != bool for part in where)


def is_mask(part: object) -> bool:
    return isinstance(part, bool) or getattr(part, "dtype", None) == np.bool_


def check(a: Array, where: Plain) -> None:
    """Raise NumPy's IndexError if `a` is on the GPU and `where` is out of its bounds.

    CuPy checks a basic index. In an advanced one, it wraps every integer around the length of its
    axis. If the index array is on the GPU, the error may come later: see `deferred_checks`.
    """
    if devices.device_of(a) == "cpu" or is_basic(where):
        return
    widths = [_n_axes(part) for part in where]
    unnamed, axis = a.ndim - sum(widths), 0  # `...` covers the axes that no part indexes
    if unnamed < 0:
        raise IndexError(f"too many indices for array: it has {a.ndim} axes, not {sum(widths)}")
    # With an empty array of integers no entry is read, so NumPy does not check the other arrays.
    is_empty = any(_is_integer_array(part) and not part.size for part in where)
    for part, width in zip(where, widths, strict=True):
        if is_mask(part):
            if width and part.shape != (axes := a.shape[axis : axis + width]):
                raise IndexError(f"boolean index did not match: shape {part.shape} for {axes}")
        elif isinstance(part, int | np.integer) and not isinstance(part, kinds.Tracer):
            _axis_bounds(a, axis).check(operator.index(part))
        elif _is_integer_array(part) and not (is_empty and part.ndim):
            check_along(a, part, axis)
        if part is ...:
            width, unnamed = unnamed, 0
        axis += width


def check_along(a: Array, positions: Array, axis: int) -> None:
    """Like `check`, for one array of integers, `positions`, that indexes `axis`."""
    if devices.device_of(a) == "cpu":
        return
    if positions.size and not a.shape[axis]:  # not deferred: an empty axis has no entry to wrap to
        raise IndexError(f"every index is out of bounds for axis {axis} with size 0")
    check_bounds(positions, _axis_bounds(a, axis))


def _axis_bounds(a: Array, axis: int) -> Bounds:
    size = a.shape[axis]
    message = f"index {{}} is out of bounds for axis {axis} with size {size}"
    return Bounds(-size, size - 1, IndexError, message)


def _n_axes(part: Any) -> int:
    """Return how many axes of the array one part of an index consumes."""
    if is_mask(part):
        return getattr(part, "ndim", 0)
    return 0 if part is None or part is ... else 1


def _is_integer_array(part: object) -> bool:
    return devices.is_array(part) and part.dtype.kind in "iu"


def pick(a: Array, where: Plain) -> Array:
    """Return `a[where]`, also when `a` is a plain array and the index holds a tracer."""
    if is_basic(where) or (first := kinds.outermost([a, where])) is None:
        return a[where]
    picked: Array = first._apply(operator.getitem, (a, where), {})
    return picked


def add_into(total: Array, where: Plain, values: Array) -> None:
    """Scatter-add: `total[where] += values`, except that a repeated index counts each time."""
    if isinstance(total, kinds.Tracer) and total.level:  # a tracer of `vmap` has a rule for it
        total._apply(add_into, (total, where, values), {})
    elif is_basic(where):
        total[where] += values
    else:
        add_at(total, where, values)


@kinds.dispatched
def add_at(total: Array, where: Plain, values: Array) -> None:
    """`np.add.at(total, where, values)`, on either device."""
    if total.dtype.kind == "c" and devices.device_of(total) == "gpu":  # CuPy adds only reals
        values = devices.asarray(values, "gpu", total.dtype)
        for part in (np.real, np.imag):
            add_at(part(total), where, part(values))
        return
    # NumPy's `add.at` is fast only in one dimension, so flatten an index of rows (an embedding's).
    if _picks_rows(total, where):
        rows, width = where[0].astype(np.intp), math.prod(total.shape[1:])
        values = np.broadcast_to(values, rows.shape + total.shape[1:]).ravel()
        total, where = (
            total.reshape(-1),
            ((rows.reshape(-1, 1) * width + np.arange(width)).ravel(),),
        )
    devices.module_of(total).add.at(total, where, values)  # NumPy cannot hand CuPy a tuple index


def _picks_rows(total: Array, where: Plain) -> bool:
    """Whether the index picks whole rows of a NumPy array that can be flattened without a copy."""
    flattens = type(total) is np.ndarray and total.ndim > 1 and total.flags.c_contiguous
    return flattens and len(where) == 1 and _is_integer_array(where[0])
