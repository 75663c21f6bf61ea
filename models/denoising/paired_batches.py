"""Batches for semi-supervised training: any rows, each batch beside one of labelled rows."""

import math
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.data import check_counts


def full_batches(n_rows: int, size: int, steps: int, rng: Any, device: str) -> Array:
    """Row numbers of shape (steps, size), from shuffled rounds through the rows.

    No batch is short, because batch statistics of a few rows are poor.
    """
    rounds = math.ceil(steps * size / n_rows)
    order = np.argsort(rng.uniform((rounds, n_rows), np.float64, device), axis=1)
    return order.reshape(-1)[: steps * size].reshape(steps, size)


class PairedBatches:
    """Each call gives the row numbers of an epoch, which is one round through all rows."""

    def __init__(self, n_rows: int, n_labelled: int, size: int, rng: Any, device: str):
        check_counts(batch_size=size)
        self.n_rows, self.n_labelled, self.size = n_rows, n_labelled, size
        self.rng, self.device = rng, device

    def __call__(self) -> list[tuple[Array, ...]]:
        steps = math.ceil(self.n_rows / self.size)
        counts = [n for n in (self.n_rows, self.n_labelled) if n]
        numbers = [full_batches(n, min(self.size, n), steps, self.rng, self.device) for n in counts]
        return list(zip(*numbers, strict=True))
