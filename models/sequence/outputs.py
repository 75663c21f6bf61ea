"""The two distributions of one step: one symbol of an alphabet, or a set of notes.

Sequences are *stored* as users give them. Networks read them as *vectors* of shape (..., size):
one-hot for symbols, and unchanged for notes.
"""

from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor, data, nn
from minigrad.arrays import Array


class Categorical(mg.Saveable):
    """One of `size` symbols, by a softmax. A sequence is a vector of symbol numbers."""

    def __init__(self, size: int):
        self.size = size

    def check(self, sequence: Any, name: str) -> Array:
        if isinstance(sequence, str):
            raise ValueError(f"{name} is text: turn it into numbers with Alphabet.encode")
        if np.ndim(sequence) != 1 or not len(sequence):
            raise ValueError(
                f"{name} must be a vector of one or more symbol numbers, but its shape is "
                f'{np.shape(sequence)}: put a lone sequence in a list; for rolls, use "bernoulli"'
            )
        try:
            return data.check_labels(sequence, len(sequence), self.size)
        except ValueError as error:
            raise ValueError(f"{name} has a symbol outside the alphabet: {error}") from None

    def to_vectors(self, stored: Array, dtype: Any) -> Array:
        return nn.one_hot(stored, self.size, dtype)

    def from_vectors(self, x: Array) -> Array:
        return x.argmax(axis=-1)

    def counted_logits(self, steps: Array) -> Array:
        """The logits of the one-gram model of some stored steps, with add-one smoothing."""
        return np.log((np.bincount(steps, minlength=self.size) + 1) / (len(steps) + self.size))

    def log_probability(self, logits: Array, x: Array) -> Array:
        rows, targets = logits.reshape(-1, self.size), Tensor(x.reshape(-1, self.size))
        return -nn.cross_entropy(rows, targets, reduction="none").reshape(x.shape[:-1])

    def draw(self, logits: Array) -> Array:
        return mg.random.current().categorical(mg.softmax(mg.raw(logits)))


class Bernoulli(mg.Saveable):
    """`size` keys that sound independently. A sequence is a (T, size) roll of zeros and ones."""

    def __init__(self, size: int):
        self.size = size

    def check(self, sequence: Any, name: str) -> Array:
        return data.check_rows(sequence, self.size, unit_interval=True, name=name)

    def to_vectors(self, stored: Array, dtype: Any) -> Array:
        return stored.astype(dtype, copy=False)

    def from_vectors(self, x: Array) -> Array:
        return x

    def counted_logits(self, steps: Array) -> Array:
        on = steps.sum(axis=0, dtype=np.float64)
        return np.log((on + 1) / (len(steps) - on + 1))

    def log_probability(self, logits: Array, x: Array) -> Array:
        losses = nn.binary_cross_entropy_with_logits(logits, Tensor(x), reduction="none")
        return -losses.sum(axis=-1)

    def draw(self, logits: Array) -> Array:
        return mg.random.current().bernoulli(mg.sigmoid(mg.raw(logits)))


OUTPUTS: dict[str, type[Categorical | Bernoulli]] = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
}
