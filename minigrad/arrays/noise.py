"""Arrays of random numbers for either device, all driven by one NumPy generator on the host."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from minigrad.arrays.devices import array_module, in_one_pass
from minigrad.arrays.types import Array

if TYPE_CHECKING:
    from numpy.random import Generator


def uniform(source: "Generator", on_gpu: bool, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    """Draw uniform numbers strictly between 0 and 1, so that their logarithms are finite."""
    if dtype == np.float16:
        rounded = uniform(source, on_gpu, np.dtype(np.float32), shape).astype(dtype)
        return np.clip(rounded, 2.0**-24, 1 - 2.0**-11)
    if on_gpu:
        return _counter_uniform(source.bit_generator.random_raw(), shape, dtype)
    if dtype != np.float32:
        out = source.random(shape, dtype=dtype)
        return np.maximum(out, float(np.finfo(dtype).epsneg), out=out)
    # 23 random mantissa bits with the exponent of 1.0 are a float in [1, 2), with no conversion.
    count = math.prod(shape)
    bits = source.bit_generator.random_raw((count + 1) // 2).view(np.uint32)[:count]
    bits >>= 9
    bits |= 0x3F800000
    out = bits.view(np.float32).reshape(shape)
    out -= 1 - 2.0**-24
    return out


def normal(source: "Generator", on_gpu: bool, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    """Draw standard normal numbers."""
    count = math.prod(shape)
    if dtype == np.float16:
        return normal(source, on_gpu, np.dtype(np.float32), shape).astype(dtype)
    if not on_gpu and (dtype != np.float32 or count < 2048):
        return source.standard_normal(shape, dtype=dtype)
    # The Box-Muller transform vectorises, unlike NumPy's own method. Two uniform numbers u and v
    # give two normal ones, √(−2 log u)·cos 2πv and √(−2 log u)·sin 2πv.
    pairs = uniform(source, on_gpu, dtype, (2, (count + 1) // 2))
    radius, angle = np.sqrt(-2 * np.log(pairs[0])), pairs[1] * (2 * math.pi)
    np.cos(angle, out=pairs[0])
    np.sin(angle, out=pairs[1])
    pairs *= radius
    return pairs.reshape(-1)[:count].reshape(shape)


def integers(source: "Generator", on_gpu: bool, high: int, shape: tuple[int, ...]) -> Array:
    """Draw uniform integers from 0 to `high` − 1."""
    if on_gpu:
        return _counter_integers(source.bit_generator.random_raw(), shape, high)
    return source.integers(0, high, shape)


# --------------------------------------------------------------------------------- noise on the GPU
# Counter-based random numbers for the GPU: entry i of a draw is a hash of (key, i).
#
# CuPy's generators cannot be saved, and seeding one fills thousands of states on the card. Here the
# host's generator gives one 64-bit key for each draw, so only its state has to be saved.
# The entries of a draw are the outputs of SplitMix64 (Steele, Lea and Flood, 2014) from that key.


Words = NDArray[np.uint64]  # in fact CuPy arrays, which have the same operators


def _hashed(counter: Words, key: np.uint64) -> Words:
    """Return 64 random bits for each counter, by SplitMix64. Arithmetic is modulo 2⁶⁴."""
    z: Words = counter * np.uint64(0x9E3779B97F4A7C15) + key
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z = z ^ (z >> np.uint64(31))
    return z


@in_one_pass
def _fractions(out: Array, counter: Words, key: np.uint64, spare: np.uint64, unit: float) -> None:
    """Set `out` to `unit` times an odd random integer of 64 − `spare` bits."""
    out[...] = (_hashed(counter, key) >> spare) | np.uint64(1)
    out *= unit


@in_one_pass
def _remainders(counter: Words, key: np.uint64, high: np.uint64) -> None:
    """Overwrite each counter with a random integer below `high`."""
    counter[...] = _hashed(counter, key) % high


def _counters(shape: tuple[int, ...]) -> Words:
    """Return 1, 2, ..., n on the GPU, where n is the number of entries of `shape`."""
    counters: Words = array_module("gpu").arange(1, math.prod(shape) + 1, dtype=np.uint64)
    return counters


def _counter_uniform(key: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Draw odd multiples of 2⁻ᵇ, for a float with b significant bits: exact, and never 0 or 1."""
    counter, bits = _counters(shape), np.finfo(dtype).nmant + 1
    out = np.empty_like(counter, dtype)
    _fractions(out, counter, np.uint64(key), np.uint64(64 - bits), 2.0**-bits)
    return out.reshape(shape)


def _counter_integers(key: int, shape: tuple[int, ...], high: int) -> Array:
    """Draw integers from 0 to `high` − 1. The modulo bias is at most high / 2⁶⁴, relatively."""
    if high < 1:
        raise ValueError(f"high must be at least 1, got {high}")
    counter = _counters(shape)
    _remainders(counter, np.uint64(key), np.uint64(high))
    return counter.view(np.int64).reshape(shape)
