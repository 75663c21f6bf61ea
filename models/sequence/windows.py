"""Sequences of any lengths, cut into batches of windows."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

import minigrad as mg
from minigrad.arrays import Array, HostArray, devices


class Windows:
    """Call it for the batches of one epoch, which hold about as many steps as the sequences.

    Windows are cut at random places and shuffled. If `in_order`, each place in the batch instead
    walks through whole sequences, so that a network's state can be carried from batch to batch.

    A batch is the steps (B, T, ...), padded with NaN, how many of each window's are real, and
    whether each window continues the one in its place in the last batch.
    """

    def __init__(
        self, sequences: list[HostArray], length: int, batch_size: int, in_order: bool, device: str
    ):
        self.sizes = np.array([len(sequence) for sequence in sequences])
        self.counts = -(-self.sizes // length)  # of windows in each sequence
        self.n_rows = int(self.sizes.sum())
        self.length, self.batch_size, self.in_order = length, batch_size, in_order
        self.spacing, self.device = length, device  # windows longer than their spacing overlap
        self.hold(sequences)

    def hold(self, sequences: list[HostArray]) -> None:
        """Cut the windows from these sequences, which must have the sizes of the first."""
        padding = np.full_like(sequences[0][:1], np.nan)
        self.steps = devices.asarray(np.concatenate([*sequences, padding]), self.device)

    def __len__(self) -> int:
        return -(-int(self.counts.sum()) // self.batch_size)

    def __call__(self) -> Self:
        rng, length, spacing = mg.random.current(), self.length, self.spacing
        order = rng.permutation(len(self.sizes), "cpu")
        counts = self.counts[order]
        owner = np.repeat(order, counts)
        size = self.sizes[owner]
        offset = spacing * (np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts, counts))
        if not self.in_order:  # a window that would stick out moves in, to save padding
            shift = rng.integers(spacing, len(self.sizes), "cpu") - length // 2
            offset = np.clip(offset + shift[owner], 0, np.maximum(size - length, 0))
        starts = (np.cumsum(self.sizes) - self.sizes)[owner] + offset
        windows = np.stack([starts, np.minimum(size - offset, length), offset > 0], axis=1)
        self.windows = windows if self.in_order else windows[rng.permutation(len(owner), "cpu")]
        self.windows[:: len(self), 2] = False  # the first batch continues nothing
        return self

    def __iter__(self) -> Iterator[list[Array]]:
        stride = -(-self.length // 4)  # T has at most four values, so steps have few shapes
        for first in range(len(self)):
            starts, lengths, continues = self.windows[first :: len(self)].T
            n_steps = min(-(-lengths.max() // stride) * stride, self.length, self.sizes.max())
            t = np.arange(n_steps)
            places = np.where(t < lengths[:, None], starts[:, None] + t, -1)
            rest = [devices.asarray(array, self.device) for array in (lengths, continues > 0)]
            yield [self.steps[devices.asarray(places, self.device)], *rest]


def padded(sequences: Sequence[HostArray]) -> tuple[HostArray, HostArray]:
    """One (T, B, ...) array of at least one step, padded with NaN, and the sequences' lengths."""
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
    """The column 0 to T − 1, on the device of x (T, B, ...)."""
    t: Array = devices.module_of(x).arange(len(x))
    return t[:, None]


@mg.primitive
def reverse(x: Array, lengths: Array) -> Array:
    """Each sequence of x (T, B, ...) backwards. Its padding stays at the end."""
    t = times(x)
    return x[np.where(t < lengths, lengths - 1 - t, t), times(lengths).T]


reverse.vjp(0)(lambda g, out, x, lengths: reverse(g, lengths))  # it is its own inverse
