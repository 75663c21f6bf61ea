"""Range checks of labels, indices and other values, and how they avoid stalling a GPU.

Values on the host are checked at once. So are values on the GPU, at the price of a transfer, except
inside `deferred_checks`.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from minigrad.arrays import devices, kinds
from minigrad.arrays.types import Array


@dataclass(frozen=True)
class Bounds:
    """The interval [low, high], and the error for a value outside it. `message` has a {} for it."""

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

    The device keeps their running extremes meanwhile. `optim.train` runs each epoch in such a
    block, so a bad label raises its ValueError, and a bad index its IndexError, before that epoch
    is saved.

    The model in memory has taken the epoch's steps by then, with a bad index wrapped round.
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
    """`check_bounds`, with a ValueError that says what the values are."""
    check_bounds(values, _named_bounds(name, low, high))


@functools.lru_cache
def _named_bounds(name: str, low: float, high: float) -> Bounds:
    message = f"{name} {{}} is out of range: it must be from {low} to {high}"
    return Bounds(low, high, ValueError, message)
