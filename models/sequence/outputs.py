"""The kinds of step: one symbol of an alphabet, or a set of keys.

Sequences are *stored* as users give them. Networks read them as *vectors* of shape (..., size):
one-hot for symbols, and unchanged for keys.
"""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad import data, nn
from minigrad.arrays import Array, HostArray
from minigrad.distributions import Bernoulli, Categorical, Distribution


class Steps(Distribution):
    """The distribution of a step of `size` values. A sequence is a (T, size) array of them."""

    def __init__(self, size: int):
        super().__init__()
        self.size = size

    def check(self, sequence: ArrayLike, name: str) -> HostArray:
        return data.check_rows(sequence, self.size, unit_interval=True, name=name)

    def to_vectors(self, stored: Array, dtype: DTypeLike) -> Array:
        return stored.astype(dtype, copy=False)

    def from_vectors(self, x: Array) -> Array:
        return x


class Keys(Steps, Bernoulli):
    """`size` keys that sound independently. A sequence is a roll of zeros and ones."""

    def counted_logits(self, steps: HostArray) -> HostArray:
        """The logits of the one-gram model of some stored steps, with add-one smoothing."""
        on = steps.sum(axis=0, dtype=np.float64)
        return np.log((on + 1) / (len(steps) - on + 1))


class Symbols(Steps, Categorical):
    """One of `size` symbols, by a softmax. A sequence is a vector of symbol numbers."""

    def check(self, sequence: ArrayLike, name: str) -> HostArray:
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

    def to_vectors(self, stored: Array, dtype: DTypeLike) -> Array:
        return nn.one_hot(stored, self.size, dtype)

    def from_vectors(self, x: Array) -> Array:
        return x.argmax(axis=-1)

    def counted_logits(self, steps: HostArray) -> HostArray:
        return np.log((np.bincount(steps, minlength=self.size) + 1) / (len(steps) + self.size))


OUTPUTS: dict[str, type[Symbols | Keys]] = {"categorical": Symbols, "bernoulli": Keys}
