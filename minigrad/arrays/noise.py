"""Arrays of random numbers, for either device, from a NumPy generator on the host."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.arrays import counter_noise
from minigrad.arrays.types import Array

if TYPE_CHECKING:
    from numpy.random import Generator


def uniform(source: "Generator", on_gpu: bool, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    """Numbers strictly between 0 and 1."""
    if dtype == np.float16:
        rounded = uniform(source, on_gpu, np.dtype(np.float32), shape).astype(dtype)
        return np.clip(rounded, 2.0**-24, 1 - 2.0**-11)
    if on_gpu:
        return counter_noise.uniform(source.bit_generator.random_raw(), shape, dtype)
    if dtype != np.float32:
        out = source.random(shape, dtype=dtype)
        return np.maximum(out, float(np.finfo(dtype).epsneg), out=out)
    # 23 random bits under the exponent of 1.0 make a float in [1, 2), with no conversion.
    count = math.prod(shape)
    bits = source.bit_generator.random_raw((count + 1) // 2).view(np.uint32)[:count]
    bits >>= 9
    bits |= 0x3F800000
    out = bits.view(np.float32).reshape(shape)
    out -= 1 - 2.0**-24
    return out


def normal(source: "Generator", on_gpu: bool, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    """Standard normal numbers."""
    count = math.prod(shape)
    if dtype == np.float16:
        return normal(source, on_gpu, np.dtype(np.float32), shape).astype(dtype)
    if not on_gpu and (dtype != np.float32 or count < 2048):
        return source.standard_normal(shape, dtype=dtype)
    # Box-Muller vectorises, which NumPy's own method does not: √(−2 log u)·(cos, sin)(2πv).
    pairs = uniform(source, on_gpu, dtype, (2, (count + 1) // 2))
    radius, angle = np.sqrt(-2 * np.log(pairs[0])), pairs[1] * (2 * math.pi)
    np.cos(angle, out=pairs[0])
    np.sin(angle, out=pairs[1])
    pairs *= radius
    return pairs.reshape(-1)[:count].reshape(shape)


def integers(source: "Generator", on_gpu: bool, high: int, shape: tuple[int, ...]) -> Array:
    """Integers from 0 to `high` − 1."""
    if on_gpu:
        return counter_noise.integers(source.bit_generator.random_raw(), shape, high)
    return source.integers(0, high, shape)
