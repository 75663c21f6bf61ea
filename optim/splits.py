"""Splitting rows into a training and a validation set (Berglund 2017, §3.5.1)."""

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import HostArray


def _shuffled(n_rows: int, labels: ArrayLike | None, seed: int) -> HostArray:
    """Row numbers in random order, grouped by label: even steps through them keep the classes."""
    order = np.random.default_rng(seed).permutation(n_rows)
    if labels is None:
        return order
    if np.shape(labels) != (n_rows,):
        raise ValueError(f"labels must have shape ({n_rows},), got {np.shape(labels)}")
    return order[np.argsort(np.asarray(labels)[order], kind="stable")]


def _split(n_rows: int, held_out: HostArray) -> tuple[HostArray, HostArray]:
    return np.setdiff1d(np.arange(n_rows), held_out), np.sort(held_out)


def holdout_split(
    n_rows: int, fraction: float = 0.2, *, labels: ArrayLike | None = None, seed: int = 0
) -> tuple[HostArray, HostArray]:
    """The numbers of the training rows and of the validation rows, a random `fraction` of all.

    With `labels`, both parts have the classes in the same proportions.
    """
    if not (0 < fraction < 1 and 0 < (count := round(fraction * n_rows)) < n_rows):
        raise ValueError(f"holding out {fraction} of {n_rows} rows leaves one of the parts empty")
    positions = (2 * np.arange(count) + 1) * n_rows // (2 * count)
    return _split(n_rows, _shuffled(n_rows, labels, seed)[positions])


def kfold_splits(
    n_rows: int, k: int = 5, *, labels: ArrayLike | None = None, seed: int = 0
) -> list[tuple[HostArray, HostArray]]:
    """`k` pairs like that of `holdout_split`. Each row is a validation row in exactly one."""
    if not 2 <= k <= n_rows:
        raise ValueError(f"k must be from 2 to the number of rows, {n_rows}, got {k}")
    order = _shuffled(n_rows, labels, seed)
    return [_split(n_rows, order[fold::k]) for fold in range(k)]
