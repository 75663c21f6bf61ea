"""Training batches of windows cut from sequences, and helpers for padded batches."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

import minigrad as mg
from minigrad.arrays import Array, HostArray, devices


class TrainingWindows:
    """The batches of `fit`. Call it to draw one epoch's windows, then iterate over it.

    An epoch has one window for every `spacing` steps of the data. Windows are cut at random places
    and shuffled. If `in_order`, each row of the batch instead walks through whole sequences, so
    that a network's state can be carried from batch to batch.

    A batch is three arrays: the steps (B, T, ...), padded with NaN; each window's length without
    padding (B,); and whether each window continues the one in its row of the last batch (B,).
    """

    def __init__(
        self, sequences: list[HostArray], length: int, batch_size: int, in_order: bool, device: str
    ):
        self.sizes = np.array([len(sequence) for sequence in sequences])
        self.counts = -(-self.sizes // length)  # the windows in each sequence, rounded up
        self.n_rows = int(self.sizes.sum())
        self.length, self.batch_size, self.in_order = length, batch_size, in_order
        # `fit` may later raise `length` above `spacing`, and then the windows overlap.
        self.spacing, self.device = length, device
        self.hold(sequences)

    def hold(self, sequences: list[HostArray]) -> None:
        """Copy to the device the sequences to cut from. Their lengths must be as in `__init__`."""
        padding = np.full_like(sequences[0][:1], np.nan)
        self.steps = devices.asarray(np.concatenate([*sequences, padding]), self.device)

    def __len__(self) -> int:
        return -(-int(self.counts.sum()) // self.batch_size)

    def __call__(self) -> Self:
        rng, length, spacing = mg.random.current(), self.length, self.spacing
        order = rng.permutation(len(self.sizes), "cpu")
        counts = self.counts[order]
        owner = np.repeat(order, counts)  # the sequence of each window
        size = self.sizes[owner]
        offset = spacing * (np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts, counts))
        if not self.in_order:  # shift each sequence's windows, but keep them inside it
            shift = rng.integers(spacing, len(self.sizes), "cpu") - length // 2
            offset = np.clip(offset + shift[owner], 0, np.maximum(size - length, 0))
        starts = (np.cumsum(self.sizes) - self.sizes)[owner] + offset
        windows = np.stack([starts, np.minimum(size - offset, length), offset > 0], axis=1)
        self.windows = windows if self.in_order else windows[rng.permutation(len(owner), "cpu")]
        self.windows[:: len(self), 2] = False  # the first batch continues nothing
        return self

    def __iter__(self) -> Iterator[list[Array]]:
        # T is rounded up to a quarter of the window length, so `jit` meets only a few shapes.
        stride = -(-self.length // 4)
        for first in range(len(self)):
            starts, lengths, continues = self.windows[first :: len(self)].T
            n_steps = min(-(-lengths.max() // stride) * stride, self.length, self.sizes.max())
            t = np.arange(n_steps)
            places = np.where(t < lengths[:, None], starts[:, None] + t, -1)  # step −1 is NaN
            rest = [devices.asarray(array, self.device) for array in (lengths, continues > 0)]
            yield [self.steps[devices.asarray(places, self.device)], *rest]


def padded(sequences: Sequence[HostArray]) -> tuple[HostArray, HostArray]:
    """The sequences as one (T, B, ...) array, padded with NaN, with T ≥ 1; and their lengths."""
    lengths = np.array([len(sequence) for sequence in sequences])
    steps = np.full((max(lengths.max(), 1), len(sequences), *sequences[0].shape[1:]), np.nan)
    for column, sequence in enumerate(sequences):
        steps[: len(sequence), column] = sequence
    return steps, lengths


def hole_lengths(series: HostArray) -> HostArray:
    """The length of each run of NaN that lies between two known values of a channel."""
    runs = np.concatenate([np.diff(np.flatnonzero(~np.isnan(x))) - 1 for x in series.T])
    return runs[runs > 0]


def times(x: Array) -> Array:
    """The times 0 to T − 1 as a column (T, 1), on the device of x (T, B, ...)."""
    t: Array = devices.module_of(x).arange(len(x))
    return t[:, None]


@mg.primitive
def reverse(x: Array, lengths: Array) -> Array:
    """Reverse each sequence of x (T, B, ...) within its length (B,). Padding stays at the end."""
    t = times(x)
    return x[np.where(t < lengths, lengths - 1 - t, t), times(lengths).T]


reverse.vjp(0)(lambda g, out, x, lengths: reverse(g, lengths))  # it is its own inverse
