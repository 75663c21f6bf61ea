"""Arrays to write into, of the same kind as the raw arrays that will fill them."""

import numpy as np

from minigrad.arrays.kinds import holder
from minigrad.arrays.types import Array, Raw


def empty(shape: tuple[int, ...], *sources: Array) -> Raw:
    """An array in C order that can hold whatever is computed from `sources`."""
    dtype = np.result_type(*[source.dtype for source in sources])
    return np.empty_like(holder(*sources), dtype, order="C", shape=shape)


def zeros(shape: tuple[int, ...], *sources: Array) -> Raw:
    """`empty`, filled with zeros."""
    buffer = empty(shape, *sources)
    buffer[...] = 0
    return buffer
