"""Copies of a tensor: as it is, in another dtype, or on another device."""

from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import Tensor, implements, primitive, raw
from minigrad.ops.operands import operand


@primitive
def convert(a: Array, dtype: Any) -> Array:
    return a.astype(dtype)


convert.vjp(lambda g, out, a, dtype: g)  # the engine restores the dtype


@implements(np.astype)
def astype(x: Tensor, dtype: Any, copy: bool = True) -> Array:
    """Rounding to integers or booleans is piecewise constant, so that result is not tracked."""
    if not copy and x.dtype == dtype:
        return x
    return convert(x.detach() if np.dtype(dtype).kind in "biu" else x, dtype)


@implements(np.copy, np.real)
def copy(a: Tensor) -> Array:
    return identity(a)


@primitive
def identity(a: Array) -> Array:
    return a.copy()


identity.vjp(lambda g, out, a: g)


@primitive
def transfer(a: Array, device: str) -> Array:
    return devices.asarray(a, device)


transfer.vjp(lambda g, out, a, device: transfer(g, devices.device_of(raw(a))))


@implements(devices.asarray)
def to(x: Tensor, device: str) -> Array:
    return x if x.device == device else transfer(x, device)


@implements(np.full_like)
def full_like(a: Tensor, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Array:
    """A plain array, unless `fill_value` is a tensor."""
    fill_value = operand(fill_value, a)
    full = np.full_like(a.data, raw(fill_value), dtype, shape=shape)
    if not isinstance(fill_value, Tensor):
        return full
    return np.broadcast_to(fill_value, full.shape).astype(full.dtype)
