"""Asking the C library to keep freed memory, which the next training step will need again."""

import functools

import numpy as np


@functools.cache
def keep_freed_memory() -> None:
    """Make and free one large block, once. No page of it is touched.

    glibc hands freed blocks of over 128 kB back to the system, so each step would pay again for
    the pages of all its arrays. Freeing a larger block, of up to 32 MB, raises that threshold to
    the block's size (see M_MMAP_THRESHOLD in `man mallopt`).
    """
    np.empty(31 << 20, np.uint8)
