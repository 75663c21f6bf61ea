"""Indices of raw arrays: reading a part, and adding into one."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from minigrad.arrays import devices, kinds
from minigrad.arrays.reading import Readable
from minigrad.arrays.types import Array, Index

Plain: TypeAlias = tuple[Any, ...]  # an index that holds no tensor and no list
_BASIC = (int, slice, np.integer, type(None), type(Ellipsis))


def plain(index: Index, copy: Callable[[Array], Array]) -> Plain:
    """An index as a tuple. Its arrays go through `copy`, since their owner could change them."""

    def part(item: Any) -> object:
        if isinstance(item, list | tuple | range):
            array = np.array(item)
            return array if array.size else array.astype(np.intp)
        return copy(item._array if isinstance(item, Readable) else item)

    items = index if isinstance(index, tuple) else (index,)
    return tuple([item if isinstance(item, _BASIC) else part(item) for item in items])


def is_basic(where: Plain) -> bool:
    """Whether an index has no array in it, nor a bool, which acts as one."""
    for part in where:
        if not isinstance(part, _BASIC) or part is True or part is False:
            return False
    return True


def may_repeat(where: Plain) -> bool:
    """Whether an index could name an entry twice: whether it has an array of integers."""
    return any(not isinstance(part, _BASIC) and part.dtype != bool for part in where)


def pick(a: Array, where: Plain) -> Array:
    """`a[where]`, even if only the index holds a stand-in."""
    if is_basic(where) or (first := kinds.outermost([a, where])) is None:
        return a[where]
    picked: Array = first._apply(operator.getitem, (a, where), {})
    return picked


def add_into(total: Array, where: Plain, values: Array) -> None:
    """`total[where] += values`, except that a repeated index counts each time."""
    if isinstance(total, kinds.StandIn) and total.level:  # `vmap` does it in one call
        total._apply(add_into, (total, where, values), {})
    elif is_basic(where):
        total[where] += values
    else:
        add_at(total, where, values)


@kinds.dispatched
def add_at(total: Array, where: Plain, values: Array) -> None:
    devices.module_of(total).add.at(total, where, values)  # NumPy cannot hand CuPy a tuple index
