"""The kinds of step: a set of keys, or one symbol of an alphabet. `series.py` adds real numbers.

Sequences are *stored* as users give them. Models work on *vectors* of shape (..., size): one-hot
for symbols, and otherwise unchanged. NaN marks an entry of a vector as missing.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import data
from minigrad.arrays import Array, HostArray, devices
from minigrad.data.checks import as_numbers
from minigrad.distributions import Bernoulli, Categorical, Distribution


class Steps(Distribution):
    """The distribution of a step of `size` values, given its logits a."""

    ndim = 2  # of a stored sequence

    def __init__(self, size: int):
        super().__init__()
        self.size = self.n_inputs = self.n_outputs = size

    def check(self, sequence: ArrayLike, name: str, missing: bool) -> HostArray:
        """A user's sequence, in which values may be `missing`, as it is stored."""
        raise NotImplementedError

    def measure(self, sequences: Sequence[HostArray]) -> HostArray:
        """The bias of the one-gram model of some stored sequences."""
        raise NotImplementedError

    def to_vectors(self, stored: Array, dtype: DTypeLike) -> Array:
        return stored.astype(dtype, copy=False)

    def from_vectors(self, x: Array) -> Array:
        return x

    def inputs(self, x: Array, last: Array, bias: Array) -> Array:
        """What a network reads for x, after the input `last`. A missing entry is its usual mean."""
        return self.complete(x, bias, means=True)

    def logits(self, outputs: Array, neighbours: Iterable[Array] = ()) -> Array:
        """The logits, given a network's outputs and its `inputs` at the neighbouring steps."""
        return outputs

    def log_prob(self, x: Array, a: Array, known: Array | None = None) -> Array:
        """The log-probability of the entries of x that are not NaN."""
        known = ~np.isnan(x)
        return (self.log_terms(np.where(known, x, 0), a) * known).sum(axis=-1)

    def complete(self, x: Array, a: Array, means: bool = False) -> Array:
        """x with its missing entries drawn, or set to their means, given the others."""
        return np.where(np.isnan(x), self.mean(mg.raw(a)) if means else self.sample(a), x)


class Keys(Steps, Bernoulli):
    """`size` keys that sound independently. A sequence is a (T, size) roll of zeros and ones."""

    def check(self, sequence: ArrayLike, name: str, missing: bool) -> HostArray:
        return data.check_rows(sequence, self.size, unit_interval=True, missing=missing, name=name)

    def measure(self, sequences: Sequence[HostArray]) -> HostArray:
        steps = np.concatenate(sequences)
        on, off = (np.nansum(v, axis=0, dtype=np.float64) for v in (steps, 1 - steps))
        return np.log((on + 1) / (off + 1))  # add-one smoothing


class Symbols(Steps, Categorical):
    """One of `size` symbols, by a softmax. A sequence is a vector of symbol numbers."""

    ndim = 1

    def check(self, sequence: ArrayLike, name: str, missing: bool) -> HostArray:
        if isinstance(sequence, str):
            raise ValueError(f"{name} is text: turn it into numbers with Alphabet.encode")
        values = as_numbers(sequence, name, missing)
        if values.ndim != 1 or not len(values):
            raise ValueError(
                f"{name} must be a vector of one or more symbol numbers, but its shape is "
                f'{values.shape}: put a lone sequence in a list; for rows, use output="bernoulli" '
                'or "gaussian"'
            )
        holes = np.isnan(values) & missing
        try:
            symbols = data.check_labels(np.where(holes, 0, values), len(values), self.size)
        except ValueError as error:
            raise ValueError(f"{name} has a symbol outside the alphabet: {error}") from None
        return np.where(holes, np.nan, symbols).astype(np.float32)

    def measure(self, sequences: Sequence[HostArray]) -> HostArray:
        steps = np.concatenate(sequences)
        counts = np.bincount(steps[~np.isnan(steps)].astype(int), minlength=self.size) + 1
        logits: HostArray = np.log(counts / counts.sum())
        return logits

    def to_vectors(self, stored: Array, dtype: DTypeLike) -> Array:
        numbers = stored[..., None].astype(np.float32)
        one_hot: Array = numbers == devices.module_of(stored).arange(self.size, dtype=np.float32)
        return one_hot.astype(dtype) + (0 * numbers).astype(dtype)  # 0 × NaN is NaN

    def log_prob(self, x: Array, a: Array, known: Array | None = None) -> Array:
        return self.log_terms(np.fmax(x, 0), a).sum(axis=-1)  # a row of NaN becomes one of 0

    def from_vectors(self, x: Array) -> Array:
        return x.argmax(axis=-1)
