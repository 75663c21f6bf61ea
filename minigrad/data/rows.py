"""Rows that may not fit in memory: a memory-mapped array, and statistics taken block by block."""

import math
import mmap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import Array, HostArray, devices

_BLOCK = 2**18  # values


class MappedRows:
    """The rows `numbers` of a memory-mapped array, which take the type `dtype` as they are read."""

    def __init__(self, stored: Array, dtype: DTypeLike, numbers: HostArray | None = None):
        self.stored, self.dtype = stored, np.dtype(dtype)
        self.numbers = np.arange(len(stored)) if numbers is None else numbers
        self.shape, self.ndim = (len(self.numbers), *stored.shape[1:]), stored.ndim

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, which: slice | Array) -> Array:
        """Read the rows at those positions into memory."""
        return self.stored[self.numbers[which]].astype(self.dtype, copy=False)

    def subset(self, which: Array) -> "MappedRows":
        """The rows at those positions, without reading them."""
        return MappedRows(self.stored, self.dtype, self.numbers[which])

    def reshape(self, n_rows: int, *shape: int) -> "MappedRows":
        """The same rows, each in another shape."""
        return MappedRows(self.stored.reshape(len(self.stored), *shape), self.dtype, self.numbers)


def is_mapped(array: Array) -> bool:
    """Whether an array is a memory-mapped one, or a view of one."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, mmap.mmap)


def blocks(rows: Array | MappedRows) -> Iterator[Array]:
    """Consecutive parts of `rows`, each small enough to stay in the processor's cache."""
    values = _BLOCK if devices.device_of(rows) == "cpu" else 64 * _BLOCK
    size = math.ceil(values / math.prod(np.shape(rows)[1:]))
    return (rows[start : start + size] for start in range(0, len(rows), size))


class ColumnStatistics(NamedTuple):
    """Float64 vectors on the host, over the cells that are not NaN. An empty column has mean 0."""

    n_known: HostArray
    mean: HostArray
    variance: HostArray
    low: HostArray
    high: HostArray


def column_statistics(rows: Array | MappedRows, width: int | None = None) -> ColumnStatistics:
    """The statistics of each column, or with `width` = 1 those of all the values together."""
    width = width or np.shape(rows)[-1]

    def tables() -> Iterator[HostArray]:
        for block in blocks(rows):
            yield np.asarray(devices.asarray(block, "cpu")).reshape(-1, width)

    count, total, squares = np.zeros((3, width))
    low, high = np.full((2, width), np.nan)
    for x in tables():
        known = ~np.isnan(x)
        count += known.sum(axis=0)
        total += np.sum(x, axis=0, where=known, dtype=np.float64)
        low, high = np.fmin(low, np.fmin.reduce(x)), np.fmax(high, np.fmax.reduce(x))
    mean = total / np.maximum(count, 1)
    for x in tables():  # a second pass, since a large mean would round the variance away
        squares += np.nansum((x - mean) ** 2, axis=0)
    return ColumnStatistics(count, mean, squares / np.maximum(count, 1), low, high)
