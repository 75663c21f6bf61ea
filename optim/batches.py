"""Shuffled batches of the rows of some arrays."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, devices
from minigrad.data.rows import MappedRows, is_mapped


class Batches(Protocol):
    """One epoch's batches. Each holds the arguments of a call of the loss."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Sequence[Any]]: ...


class Shuffler:
    """The rows of some arrays as batches, in a new order each time that it is called.

    The arrays move to the device of `like` once, and those of floats take its dtype. On the CPU
    a memory-mapped array stays in its file.
    """

    def __init__(self, arrays: Sequence[Any], batch_size: int, like: Tensor):
        if not isinstance(arrays, tuple | list):
            raise TypeError("data must be a tuple of arrays, such as (images,) or (images, labels)")
        self.arrays = [_placed(mg.raw(array), like) for array in arrays]
        lengths = [len(array) for array in self.arrays]
        if len(set(lengths)) != 1 or not lengths[0]:
            raise ValueError(f"the arrays need the same, positive number of rows, got {lengths}")
        self.batch_size, self.device = batch_size, like.device
        self.order: Array = np.arange(lengths[0])

    def __call__(self) -> Self:
        self.order = mg.random.current().permutation(len(self.order), self.device)
        return self

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self.batch_size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        for start in range(0, len(self.order), self.batch_size):
            rows = self.order[start : start + self.batch_size]
            yield [Tensor(array[rows]) for array in self.arrays]

    def sample(self) -> list[Tensor]:
        """One batch, drawn with replacement; or all the rows, if they fit in one."""
        if len(self.order) <= self.batch_size:
            return [Tensor(array[:]) for array in self.arrays]
        rows = mg.random.current().integers(len(self.order), self.batch_size, self.device)
        return [Tensor(array[rows]) for array in self.arrays]


def _placed(values: Any, like: Tensor) -> Array | MappedRows:
    if isinstance(values, MappedRows):
        return values
    array = devices.asarray(values, like.device)
    if array.dtype.kind != "f" or array.dtype == like.dtype:
        return array
    return MappedRows(array, like.dtype) if is_mapped(array) else array.astype(like.dtype)
