"""Sequences of any lengths, cut into batches of windows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import minigrad as mg
from minigrad.arrays import Array, devices


class Batch(NamedTuple):
    steps: Array  # (B, T, ...), on the device
    lengths: Array  # how many steps of each window are real, on the host
    continues: Array  # whether each window follows the one in its place in the last batch


class Windows:
    """Call it for the batches of one epoch, which hold about as many steps as the sequences.

    Windows are cut at random places and shuffled. If `in_order`, each place in the batch instead
    walks through whole sequences, so that a network's state can be carried from batch to batch.
    """

    def __init__(
        self, sequences: list[Array], length: int, batch_size: int, in_order: bool, device: str
    ):
        self.steps = devices.asarray(np.concatenate(sequences), device)
        self.sizes = np.array([len(sequence) for sequence in sequences])
        self.n_rows = int(self.sizes.sum())  # a checkpoint of other data is refused by this
        self.length, self.batch_size, self.in_order = length, batch_size, in_order
        self.device = device

    def __call__(self) -> "Windows":
        rng, length = mg.random.current(), self.length
        order = rng.permutation(len(self.sizes), "cpu")
        counts = -(-self.sizes[order] // length)
        owner = np.repeat(order, counts)
        size = self.sizes[owner]
        offset = length * (np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts, counts))
        if not self.in_order:  # a window that would stick out moves in, to save padding
            shift = rng.integers(length, len(self.sizes), "cpu") - length // 2
            offset = np.clip(offset + shift[owner], 0, np.maximum(size - length, 0))
        self.starts = (np.cumsum(self.sizes) - self.sizes)[owner] + offset
        self.lengths, self.continues = np.minimum(size - offset, length), offset > 0

        n_batches = -(-len(owner) // self.batch_size)
        windows = np.arange(len(owner)) if self.in_order else rng.permutation(len(owner), "cpu")
        self.batches = [windows[first::n_batches] for first in range(n_batches)]
        self.continues[self.batches[0]] = False
        return self

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        for windows in self.batches:
            lengths = self.lengths[windows]
            times = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
            places = self.starts[windows, None] + times
            steps = self.steps[devices.asarray(places, self.device)]
            yield Batch(steps, lengths, self.continues[windows])


def padded(sequences: Sequence[Array]) -> tuple[Array, Array]:
    """Host sequences as one (T, B, ...) array of at least one step, and their lengths."""
    lengths = np.array([len(sequence) for sequence in sequences])
    first = sequences[0]
    steps = np.zeros((max(lengths.max(), 1), len(sequences), *first.shape[1:]), first.dtype)
    for column, sequence in enumerate(sequences):
        steps[: len(sequence), column] = sequence
    return steps, lengths


def real_steps(x: Array, lengths: Array) -> Array:
    """A (T, B) array in the dtype of `x` and on its device: 1 at real steps, 0 at padding."""
    real = np.arange(len(x))[:, None] < lengths
    return devices.asarray(real, devices.device_of(mg.raw(x)), x.dtype)


def reverse(x: Array, lengths: Array = None) -> Array:
    """Each sequence of x (T, B, ...) backwards. Its padding stays at the end."""
    if lengths is None or (lengths == len(x)).all():
        return x[::-1]
    times = np.arange(len(x))[:, None]
    return x[np.where(times < lengths, lengths - 1 - times, times), np.arange(len(lengths))]
