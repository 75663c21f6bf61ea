"""Keeping subnormal floats out of training.

A CPU multiplies them about 15 times more slowly, NumPy has no switch that flushes them to 0, and
they arise wherever something decays: a dead unit's running averages, a vanishing gradient, the
classes that a confident network rules out. So such values are cut to 0 on their way down.
"""

import numpy as np

from minigrad.arrays.types import Array


def flushed(a: Array) -> Array:
    """`a` with 0 for entries within a factor of 2³² of the subnormals: below 5e-29 in float32.

    The margin keeps their products with other small numbers normal too. float16 has no room for
    one, and is left as it is.
    """
    if a.dtype.itemsize < 4:
        return a
    return a * (abs(a) > float(np.finfo(a.dtype).tiny) * 2.0**32)
