"""Helpers for the denoising models' `fit`: semi-supervised batches, and a default learning rate."""

import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array, HostArray, devices
from minigrad.data.rows import MappedRows


def labelled_part(rows: Array, labels: HostArray) -> tuple[Array, Array]:
    """Select the rows that have no label of −1. Return them and their labels, on their device."""
    known = np.flatnonzero((labels.reshape(len(labels), -1) >= 0).all(axis=1))
    device = devices.device_of(rows)
    indices = devices.asarray(known, device)
    examples = rows.subset(indices) if isinstance(rows, MappedRows) else rows[indices]
    return examples, devices.asarray(labels[known], device)


def full_batches(rows: Array, size: int, steps: int, rng: mg.random.Generator) -> Array:
    """Row indices for `steps` batches, of shape (steps, min(size, len(rows))).

    They come from as many shuffled passes through `rows` as are needed. No batch is shorter than
    the others, because batch normalisation is poor on a few rows.
    """
    size = min(size, len(rows))
    rounds = math.ceil(steps * size / len(rows))
    keys = rng.uniform((rounds, len(rows)), np.float64, devices.device_of(rows))
    return np.argsort(keys, axis=1).reshape(-1)[: steps * size].reshape(steps, size)


class PairedBatches:
    """An epoch's batches for semi-supervised training. Call it to shuffle, then iterate over it.

    `labelled` is (examples, labels), or empty. An epoch is one pass through `rows`, and each step
    yields [a batch of `rows`, a batch of the examples, their labels], or only the first of these.
    The examples are shuffled separately, and repeated as often as is needed.
    """

    def __init__(self, rows: Array, labelled: Sequence[Array], size: int):
        self.rows, self.labelled, self.size, self.n_rows = rows, labelled, size, len(rows)

    def __len__(self) -> int:
        return math.ceil(self.n_rows / self.size)

    def __call__(self) -> Self:
        rng, sources = mg.random.current(), [self.rows, *self.labelled[:1]]
        self.indices = [full_batches(rows, self.size, len(self), rng) for rows in sources]
        return self

    def __iter__(self) -> Iterator[list[Tensor]]:
        for indices in zip(*self.indices, strict=True):
            labelled = [Tensor(array[indices[1]]) for array in self.labelled]
            yield [Tensor(self.rows[indices[0]]), *labelled]


def default_rate(model: nn.Module, minimum: float) -> float:
    """Adam's learning rate: 3 over the model's largest fan-in, clipped to [`minimum`, 0.03].

    Adam moves every weight by about the rate, so a unit's input moves in proportion to its fan-in.
    Small networks can take large steps, and need them to learn in seconds. `minimum` is the rate
    that suits the published network sizes.
    """
    weights = [m.weight for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    fan_in = max((weight.size // len(weight) for weight in weights), default=1)
    return min(max(3 / fan_in, minimum), 0.03)
