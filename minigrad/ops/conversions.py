"""Copies of a tensor: as it is, in another dtype, or on another device."""

from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import Array, devices
from minigrad.core import Tensor, implements, primitive, raw
from minigrad.guards.views import array_if_0d


@primitive(elementwise=True)
def convert(a: Array, dtype: DTypeLike) -> Array:
    return a.astype(dtype)


convert.vjp(lambda g, out, a, dtype: g)  # the engine restores the dtype


@implements(np.astype)
def astype(x: Tensor, dtype: DTypeLike, copy: bool = True) -> Tensor:
    """Rounding to integers or booleans is piecewise constant, so that result is not tracked."""
    if not copy and x.dtype == dtype:
        return x
    devices.check_cast(x, dtype)
    result = convert(Tensor(raw(x)) if np.dtype(dtype).kind in "biu" else x, dtype)
    return result if x._is_scalar else array_if_0d(result)


@primitive(elementwise=True)
def identity(a: Array, order: Literal["C", "F", "A", "K"]) -> Array:
    return np.copy(a, order)


identity.vjp(lambda g, out, a, order: g)
implements(np.copy)(lambda a, order="K": array_if_0d(identity(a, order)))


@primitive
def transfer(a: Array, device: str) -> Array:
    return devices.move(a, device)


transfer.vjp(lambda g, out, a, device: transfer(g, devices.device_of(a)))
implements(devices.move)(lambda x, device: x if x.device == device else transfer(x, device))
