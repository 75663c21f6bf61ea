"""Arrays to write into, of the same kind as the raw arrays that will fill them."""

import functools

import numpy as np

from minigrad.arrays.kinds import holder
from minigrad.arrays.types import Array, Raw

# ------------------------------------------------------------------------------------------ buffers


def empty(shape: tuple[int, ...], *sources: Array) -> Raw:
    """An array in C order that can hold whatever is computed from `sources`."""
    dtype = np.result_type(*[source.dtype for source in sources])
    return np.empty_like(holder(*sources), dtype, order="C", shape=shape)


def zeros(shape: tuple[int, ...], *sources: Array) -> Raw:
    """`empty`, filled with zeros."""
    buffer = empty(shape, *sources)
    buffer[...] = 0
    return buffer


# ---------------------------------------------------------------------------------------- allocator
# Asking the C library to keep freed memory, which the next training step will need again.


@functools.cache
def keep_freed_memory() -> None:
    """Make and free one large block, once. No page of it is touched.

    glibc hands freed blocks of over 128 kB back to the system, so each step would pay again for
    the pages of all its arrays. Freeing a larger block, of up to 32 MB, raises that threshold to
    the block's size (see M_MMAP_THRESHOLD in `man mallopt`).
    """
    np.empty(31 << 20, np.uint8)
