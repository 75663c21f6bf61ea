"""Constant tensors, made directly on a device."""

from typing import Any

import numpy as np

from minigrad.arrays import Shape, devices
from minigrad.core import Tensor


def full(shape: Shape, value: float, dtype: Any = np.float32, device: str | None = None) -> Tensor:
    """A tensor filled with `value`."""
    return Tensor(devices.array_module(device).full(devices.checked_shape(shape), value, dtype))


def zeros(shape: Shape, dtype: Any = np.float32, device: str | None = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype, device)


def ones(shape: Shape, dtype: Any = np.float32, device: str | None = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype, device)
