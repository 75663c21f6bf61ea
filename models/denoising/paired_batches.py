"""Batches for semi-supervised training: any rows, each batch beside one of labelled rows."""

import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, HostArray, devices
from minigrad.data.rows import MappedRows


def labelled_part(rows: Array, labels: HostArray) -> tuple[Array, Array]:
    """The rows whose labels are not −1, and those labels, on the device of `rows`."""
    known = np.flatnonzero((labels.reshape(len(labels), -1) >= 0).all(axis=1))
    device = devices.device_of(rows)
    numbers = devices.asarray(known, device)
    examples = rows.subset(numbers) if isinstance(rows, MappedRows) else rows[numbers]
    return examples, devices.asarray(labels[known], device)


def full_batches(rows: Array, size: int, steps: int, rng: mg.random.Generator) -> Array:
    """Row numbers for so many batches, from shuffled rounds through the rows.

    No batch is short, because batch statistics of a few rows are poor.
    """
    size = min(size, len(rows))
    rounds = math.ceil(steps * size / len(rows))
    keys = rng.uniform((rounds, len(rows)), np.float64, devices.device_of(rows))
    return np.argsort(keys, axis=1).reshape(-1)[: steps * size].reshape(steps, size)


class PairedBatches:
    """One round through `rows`, in a new order each time that it is called.

    A batch is some of `rows`, and then some rows of each of the `labelled` arrays, if any.
    """

    def __init__(self, rows: Array, labelled: Sequence[Array], size: int):
        self.rows, self.labelled, self.size, self.n_rows = rows, labelled, size, len(rows)

    def __len__(self) -> int:
        return math.ceil(self.n_rows / self.size)

    def __call__(self) -> Self:
        rng, sources = mg.random.current(), [self.rows, *self.labelled[:1]]
        self.numbers = [full_batches(rows, self.size, len(self), rng) for rows in sources]
        return self

    def __iter__(self) -> Iterator[list[Tensor]]:
        for numbers in zip(*self.numbers, strict=True):
            labelled = [Tensor(array[numbers[1]]) for array in self.labelled]
            yield [Tensor(self.rows[numbers[0]]), *labelled]
