"""Dividing a data set's rows: into shuffled batches, and into training and validation sets."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, HostArray, devices
from minigrad.data.rows import MappedRows, is_mapped


class Batches(Protocol):
    """One epoch's batches. Each batch is the sequence of arguments for one call of the loss."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Sequence[Any]]: ...


class Shuffler:
    """Cuts arrays with equally many rows into batches. A call reshuffles it, and returns it.

    Iterating yields, for each batch, a list with one tensor of up to `batch_size` rows per array.

    The arrays move to the device of `like` once, and those of floats take its dtype. On the CPU a
    memory-mapped array stays in its file.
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
        """Draw one batch with replacement, or return all the rows if they fit in one batch."""
        if len(self.order) <= self.batch_size:
            return [Tensor(array[:]) for array in self.arrays]
        rows = mg.random.current().integers(len(self.order), self.batch_size, self.device)
        return [Tensor(array[rows]) for array in self.arrays]


def _placed(values: Any, like: Tensor) -> Array | MappedRows:
    """Move `values` to the device of `like`, and give floats its dtype.

    A memory-mapped array is wrapped, so that its rows are converted only as they are read.
    """
    if isinstance(values, MappedRows):
        return values
    array = devices.asarray(values, like.device)
    if array.dtype.kind != "f" or array.dtype == like.dtype:
        return array
    return MappedRows(array, like.dtype) if is_mapped(array) else array.astype(like.dtype)


# ---------------------------------------------------------- validation sets (Berglund 2017, §3.5.1)


def holdout_split(
    n_rows: int, fraction: float = 0.2, *, labels: ArrayLike | None = None, seed: int = 0
) -> tuple[HostArray, HostArray]:
    """Return the indices of the training rows and of the validation rows, a random `fraction`.

    With `labels`, of shape (n_rows,), both parts have the classes in the same proportions.
    """
    if not (0 < fraction < 1 and 0 < (count := round(fraction * n_rows)) < n_rows):
        raise ValueError(f"holding out {fraction} of {n_rows} rows leaves one of the parts empty")
    positions = (2 * np.arange(count) + 1) * n_rows // (2 * count)
    return _split(n_rows, _shuffled(n_rows, labels, seed)[positions])


def kfold_splits(
    n_rows: int, k: int = 5, *, labels: ArrayLike | None = None, seed: int = 0
) -> list[tuple[HostArray, HostArray]]:
    """Return `k` pairs of training and validation indices, for k-fold cross-validation.

    Each row is a validation row in exactly one pair. `labels` is as for `holdout_split`.
    """
    if not 2 <= k <= n_rows:
        raise ValueError(f"k must be from 2 to the number of rows, {n_rows}, got {k}")
    order = _shuffled(n_rows, labels, seed)
    return [_split(n_rows, order[fold::k]) for fold in range(k)]


def _shuffled(n_rows: int, labels: ArrayLike | None, seed: int) -> HostArray:
    """Row numbers in random order, sorted by label if there are labels.

    Evenly spaced positions in that order are a stratified sample: it keeps the classes'
    proportions.
    """
    order = np.random.default_rng(seed).permutation(n_rows)
    if labels is None:
        return order
    if np.shape(labels) != (n_rows,):
        raise ValueError(f"labels must have shape ({n_rows},), got {np.shape(labels)}")
    return order[np.argsort(np.asarray(labels)[order], kind="stable")]


def _split(n_rows: int, held_out: HostArray) -> tuple[HostArray, HostArray]:
    """Return the sorted row numbers that are not `held_out`, and those that are."""
    return np.setdiff1d(np.arange(n_rows), held_out), np.sort(held_out)
