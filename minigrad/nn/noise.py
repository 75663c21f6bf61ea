"""Layers that regularise by adding noise in training (Berglund 2017, §3.4)."""

from collections.abc import Callable
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad import random
from minigrad.arrays import Array
from minigrad.arrays.types import Raw
from minigrad.core import Tensor, raw
from minigrad.nn.module import Module, keeps_tensors


def _noise_like(x: Array, draw: Callable[[Array], Array]) -> Array:
    """Return the noise `draw(x)`, with its axes in the same memory order as those of `x`.

    Arithmetic between arrays of two layouts is slow, and images here have the batch last.
    """
    values = cast(Raw, raw(x))
    order = sorted(range(values.ndim), key=lambda axis: -abs(values.strides[axis]))
    noise = draw(values.transpose(order)).transpose([order.index(i) for i in range(len(order))])
    return Tensor(noise) if isinstance(x, Tensor) else noise


def _check_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"the dropout probability must lie in [0, 1], got {p}")
    return p.item() if isinstance(p, np.generic) else p  # a NumPy float64 would widen float32


def _check_std(std: float | Tensor) -> float | Tensor:
    if isinstance(std, Tensor):
        return std
    if not 0 <= std < np.inf:
        raise ValueError(f"the noise's std must be finite and not negative, got {std}")
    return float(std)


@keeps_tensors
def dropout(x: Array, p: float = 0.5, training: bool = True) -> Array:
    """Zero each entry with probability p, and divide the rest by 1 − p to keep the mean."""
    p = _check_probability(p)
    if not training or p == 0:
        return x
    scale = x.dtype.type(1 / (1 - p) if p < 1 else 0)
    return x * _noise_like(x, lambda like: (random.current().uniform_like(like) >= p) * scale)


@keeps_tensors
def gaussian_noise(x: Array, std: float | Tensor, training: bool = True) -> Array:
    """x + std·ε, with ε standard normal. A tensor `std` can get a gradient, and so be tuned."""
    std = _check_std(std)
    if not training or (isinstance(std, float) and std == 0):
        return x
    return x + std * _noise_like(x, random.current().normal_like)


class Dropout(Module):
    """Applies `dropout` in training mode, and is otherwise inactive (Srivastava et al. 2014)."""

    def __init__(self, p: float = 0.5, inplace: bool = False):
        self.p = _check_probability(p)

    def forward(self, input: ArrayLike) -> Tensor:
        return dropout(self.as_input(input), self.p, self.training)


class GaussianNoise(Module):
    """Applies `gaussian_noise` in training mode, and is the identity otherwise."""

    def __init__(self, std: float | Tensor):
        self.std = _check_std(std)

    def forward(self, input: ArrayLike) -> Tensor:
        return gaussian_noise(self.as_input(input), self.std, self.training)
