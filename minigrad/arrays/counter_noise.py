"""Random numbers on the GPU that need no state there: entry i of a draw is a hash of (key, i).

CuPy's generators cannot be saved, and seeding one fills thousands of states on the card. Here the
host's stream gives one 64-bit key for each draw, so its state is all there is to save or restore.
The entries of a draw are the outputs of SplitMix64 (Steele, Lea and Flood, 2014) from that key.
"""

import math

import numpy as np
from numpy.typing import DTypeLike, NDArray

from minigrad.arrays.devices import array_module, in_one_pass
from minigrad.arrays.types import Array

Words = NDArray[np.uint64]  # on the GPU, where arrays have the same operators


def _hashed(counter: Words, key: np.uint64) -> Words:
    """64 random bits for each counter. Sums and products wrap around."""
    z: Words = counter * np.uint64(0x9E3779B97F4A7C15) + key
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z = z ^ (z >> np.uint64(31))
    return z


@in_one_pass
def _fractions(out: Array, counter: Words, key: np.uint64, spare: np.uint64, unit: float) -> None:
    out[...] = (_hashed(counter, key) >> spare) | np.uint64(1)
    out *= unit


@in_one_pass
def _remainders(counter: Words, key: np.uint64, high: np.uint64) -> None:
    counter[...] = _hashed(counter, key) % high


def _counters(shape: tuple[int, ...]) -> Words:
    counters: Words = array_module("gpu").arange(1, math.prod(shape) + 1, dtype=np.uint64)
    return counters


def uniform(key: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Odd multiples of 2⁻ᵇ, for a float with b significant bits: exact, and never 0 or 1."""
    counter, bits = _counters(shape), np.finfo(dtype).nmant + 1
    out = np.empty_like(counter, dtype)
    _fractions(out, counter, np.uint64(key), np.uint64(64 - bits), 2.0**-bits)
    return out.reshape(shape)


def integers(key: int, shape: tuple[int, ...], high: int) -> Array:
    """Integers from 0 to `high` − 1, whose chances are equal to within a share of high / 2⁶⁴."""
    if high < 1:
        raise ValueError(f"high must be at least 1, got {high}")
    counter = _counters(shape)
    _remainders(counter, np.uint64(key), np.uint64(high))
    return counter.view(np.int64).reshape(shape)
