"""Greedy training of a stack of RBMs, each on the hidden activity of the one below."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

import minigrad as mg
from minigrad import optim
from minigrad.arrays import Array
from minigrad.data import check_counts
from minigrad.models.energy.base import EnergyOptions
from minigrad.models.energy.rbm import RBM
from minigrad.optim.loop.checkpoints import check_path
from minigrad.saving import migrations


def check_sizes(sizes: Sequence[int]) -> list[int]:
    if np.ndim(sizes) != 1 or len(sizes) < 2:
        raise ValueError(f"sizes must list the visible layer and the hidden ones, got {sizes!r}")
    check_counts(**{f"sizes[{i}]": size for i, size in enumerate(sizes)})
    return [int(size) for size in sizes]


def is_first_rank(options: EnergyOptions) -> bool:
    comm = options.get("comm")
    return comm is None or bool(comm.rank == 0)


def train_stack(
    rbms: Sequence[RBM],
    rows: Array,
    epochs: int | Sequence[int | None] | None,
    options: EnergyOptions,
    prepare: Callable[[RBM, RBM], None] | None = None,
) -> optim.History:
    """Fit each RBM in turn, after `prepare(rbm, the one below)`. Returns the joined history."""
    budgets = list(epochs) if isinstance(epochs, Iterable) else [epochs] * len(rbms)
    counts = (n is None or (isinstance(n, int | np.integer) and n >= 0) for n in budgets)
    if len(budgets) != len(rbms) or not all(counts):
        raise ValueError(f"epochs must be a count, or one for each of {len(rbms)} RBMs: {epochs}")
    if isinstance(options.get("optimizer"), optim.Optimizer):
        raise ValueError("each RBM needs its own optimizer: give a function that makes one")
    name, resume = options.get("checkpoint"), options.get("resume", False)
    if not is_first_rank(options):  # which alone touches files
        name, resume = None, False
    files = [name and _checkpoint(name, level + 1, resume) for level in range(len(rbms))]
    history: optim.History = []
    for level, rbm in enumerate(rbms):
        if level:
            rows = _hidden_means(rbms[level - 1], rows)
            if prepare is not None:
                prepare(rbm, rbms[level - 1])
        if budgets[level] != 0:
            if rbm.rng is mg.random.current():  # a DBN's RBMs take turns with its generator
                rbm.training_state = None
            own = copy.deepcopy(options.get("method"))  # a sampler holds one RBM's chains
            changes: EnergyOptions = {"checkpoint": files[level], "resume": resume, "method": own}
            rbm.fit(rows, epochs=budgets[level], **options | changes)
            history += [{"layer": level + 1, **epoch} for epoch in rbm.history]
    return history


def _hidden_means(rbm: RBM, rows: Array) -> Array:
    """Training data for the RBM above: the hidden means, given v as `fit` reads it."""

    def encode(v: Array) -> Array:
        v = rbm._drawn(v, rbm.units[0].unit_interval, bool(np.isnan(v).any()))
        return rbm.units[1].mean(rbm._hidden_input(rbm._states(v)))

    return rbm._report(encode, rows, rows=rbm._block())


def _checkpoint(name: str | os.PathLike[str], layer: int, resume: bool) -> Path:
    """A layer's own file. For the first, "run.npz" gives "run.1.npz", and "a.5" "a.5.1.npz"."""
    path = Path(f"{os.fspath(name).removesuffix('.npz')}.{layer}.npz")
    if resume:
        migrations.copy_layer_checkpoint(name, layer, path, mg.load)
    check_path(path, resume)  # now, and not after the layers below have trained
    return path
