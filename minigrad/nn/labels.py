"""Class labels and other indices, and how they are checked without stalling a GPU.

CuPy wraps an index that is out of range, so we have to check. Values on the host are checked at
once. So are values on the GPU, at the price of a transfer, except inside `deferred_checks`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, batching_rules, devices, kinds
from minigrad.arrays.batched import call
from minigrad.core import Tensor, raw
from minigrad.nn.signatures import keeps_tensors

# For each name and range, the smallest and the largest value seen on the GPU.
_Extremes = dict[tuple[str, float, float], tuple[Array, Array]]
_deferred: ContextVar[_Extremes] = ContextVar("deferred")


@contextmanager
def deferred_checks() -> Iterator[None]:
    """Check values that are on the GPU when the block ends, so that no step in it has to wait.

    The device keeps their running extremes meanwhile. `optim.train` runs each epoch in such a
    block, so a bad label raises its ValueError before that epoch is saved.

    The model in memory has taken the epoch's steps by then.
    """
    seen: _Extremes = {}
    token = _deferred.set(seen)
    try:
        yield
    finally:
        _deferred.reset(token)
    for allowed, extremes in seen.items():
        check_range(np.array([value.item() for value in extremes]), *allowed)


@kinds.dispatched
def check_range(values: Array, name: str, low: float, high: float) -> None:
    """Raise a ValueError, now or when `deferred_checks` ends, if a value is outside [low, high]."""
    if not values.size:
        return
    smallest, largest, seen = values.min(), values.max(), _deferred.get(None)
    if seen is not None and devices.device_of(values) == "gpu":
        before = seen.get((name, low, high), (smallest, largest))
        seen[name, low, high] = np.minimum(before[0], smallest), np.maximum(before[1], largest)
        return
    for value in (smallest.item(), largest.item()):
        if value < low or value > high:
            raise ValueError(f"{name} {value} is out of range: it must be from {low} to {high}")


batching_rules.on_rows(check_range)(call)


def as_indices(
    values: ArrayLike, count: int, device: str, name: str = "label", ignored: int | None = None
) -> Array:
    """`values` as a raw int64 array on `device`. Each must be below `count`, or be `ignored`."""
    values = devices.asarray(raw(values), devices.device_of(values))
    if values.dtype.kind not in "iub" and values.size:
        raise TypeError(f"each {name} must be an integer, not {values.dtype}: use .astype(int)")
    values = values.astype(np.int64, copy=False)
    check_range(values if ignored is None else values * (values != ignored), name, 0, count - 1)
    return devices.asarray(values, device)


def indicators(indices: Array, count: int, dtype: DTypeLike) -> Array:
    """Unchecked one-hot rows, raw. An index out of range gives a row of zeros."""
    matches: Array = indices[..., None] == devices.module_of(indices).arange(count)
    return matches.astype(dtype)


@keeps_tensors
def one_hot(labels: ArrayLike, num_classes: int = -1, dtype: DTypeLike = np.int64) -> Array:
    """Labels of shape (...) as rows of shape (..., num_classes), with a 1 at the label.

    A tensor gives a tensor, and anything else an array. By default there are as many classes as
    the largest label needs.
    """
    device = devices.device_of(raw(labels))
    if num_classes == -1:
        num_classes = max(int(np.max(raw(labels))), 0) + 1
    rows = indicators(as_indices(labels, num_classes, device), num_classes, dtype)
    return Tensor(rows) if isinstance(labels, Tensor) else rows
