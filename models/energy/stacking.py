"""Greedy training of a stack of RBMs, each on the hidden activity of the one below."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minigrad import optim
from minigrad.arrays import Array
from minigrad.data import check_counts
from minigrad.models.energy.rbm import RBM


def check_sizes(sizes: Sequence[int]) -> list[int]:
    if np.ndim(sizes) != 1 or len(sizes) < 2:
        raise ValueError(f"sizes must list the visible layer and the hidden ones, got {sizes!r}")
    check_counts(**{f"sizes[{i}]": size for i, size in enumerate(sizes)})
    return [int(size) for size in sizes]


def train_stack(
    rbms: Sequence[RBM],
    rows: Array,
    epochs: int | Sequence[int],
    options: dict[str, Any],
    prepare: Callable[[RBM, RBM], None] | None = None,
) -> optim.History:
    """Fit each RBM in turn, after `prepare(rbm, the one below)`. Returns their histories, joined.

    Each has its own checkpoint: "name.npz" becomes "name.1.npz", "name.2.npz" and so on.
    """
    budgets = np.broadcast_to(epochs, len(rbms)) if np.ndim(epochs) == 0 else np.asarray(epochs)
    if budgets.shape != (len(rbms),) or budgets.dtype.kind != "i" or budgets.min() < 0:
        raise ValueError(f"epochs must be a count, or one for each of {len(rbms)} RBMs: {epochs}")
    history, checkpoint = [], options.get("checkpoint")
    for level, rbm in enumerate(rbms):
        if level:
            below = rbms[level - 1]
            rows = below._report(below._encode, below._visible(rows))
            if prepare is not None:
                prepare(rbm, below)
        if checkpoint is not None:
            options["checkpoint"] = Path(checkpoint).with_suffix(f".{level + 1}.npz")
        if budgets[level]:
            rbm.fit(rows, epochs=int(budgets[level]), **options)
            history += [{"layer": level + 1, **epoch} for epoch in rbm.history]
    return history
