"""Nonlinearities, as functions and as modules (Berglund 2017, Eqs. 2.17 to 2.20).

`relu`, `sigmoid`, `softplus` and `softmax` are ops of the engine, so only their modules are here.
PyTorch's `inplace` is accepted and has no effect: an input is never overwritten.
"""

import functools
import math
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, HostArray
from minigrad.core import Tensor, primitive
from minigrad.nn.module import Module
from minigrad.nn.signatures import keeps_tensors
from minigrad.ops.special import log_softmax, relu, sigmoid, softmax, softplus


@primitive(elementwise=True)
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """x where x > 0, and negative_slope·x elsewhere. The derivative at 0 is that slope."""
    if 0 < negative_slope <= 1:
        return np.maximum(x, float(negative_slope) * x)
    return np.where(x > 0, x, float(negative_slope) * x)


@leaky_relu.vjp
def _(g: Array, out: Array, x: Array, negative_slope: float = 0.01) -> Array:
    positive: Array = (x > 0).astype(x.dtype)
    return g * (positive + float(negative_slope) * (1 - positive))


@keeps_tensors
def elu(x: Array, alpha: float = 1.0) -> Array:
    """x where x > 0, and α(eˣ − 1) elsewhere."""
    positive = x > 0
    return np.where(positive, x, float(alpha) * np.expm1(np.where(positive, 0, x)))


@keeps_tensors
def silu(x: Array) -> Array:
    """x·σ(x)."""
    return x * sigmoid(x)


@functools.cache
def _tail_series(degree: int) -> HostArray:
    """NumPy has no erf. But e^(z²)·erfc(z) is smooth, so a short Chebyshev series matches it."""

    def scaled_tail(u: float) -> float:
        z = 3 * (1 + u) / (1.25 - u)  # u from −1 to 1 is z from 0 to 24, where erfc is 10⁻²⁵²
        return math.exp(z * z) * math.erfc(z)

    return np.array(np.polynomial.chebyshev.chebinterpolate(np.vectorize(scaled_tail), degree))


@primitive(elementwise=True)
def _normal_cdf(x: Array) -> Array:
    """Φ(x), the probability that a standard normal number is below x."""
    z = np.minimum(np.abs(x) / math.sqrt(2), 24)
    series = _tail_series(24 if z.dtype == np.float64 else 10).astype(z.dtype)
    tail: Array = (
        0.5 * np.exp(-z * z) * np.polynomial.chebyshev.chebval((1.25 * z - 3) / (z + 3), series)
    )
    return np.where(x < 0, tail, 1 - tail)


_normal_cdf.vjp(lambda g, out, x: g * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


@keeps_tensors
def gelu(x: Array, approximate: str = "none") -> Array:
    """x·Φ(x), with Φ the normal distribution function, or its faster "tanh" approximation."""
    if approximate == "tanh":
        z: Array = np.clip(
            x, -30, 30
        )  # beyond that the gate is 0 or 1, and the cube could overflow
        return x * sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z * z * z))  # ½ + ½ tanh
    if approximate != "none":
        raise ValueError(f'approximate must be "none" or "tanh", got {approximate!r}')
    return x * _normal_cdf(x)


class ReLU(Module):
    """max(x, 0)."""

    def __init__(self, inplace: bool = False):
        pass

    def forward(self, x: ArrayLike) -> Tensor:
        return relu(self.as_input(x))


class LeakyReLU(Module):
    """x where x > 0, and negative_slope·x elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False):
        self.negative_slope = negative_slope

    def forward(self, x: ArrayLike) -> Tensor:
        return leaky_relu(self.as_input(x), self.negative_slope)


class ELU(Module):
    """x where x > 0, and α(eˣ − 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False):
        self.alpha = alpha

    def forward(self, x: ArrayLike) -> Tensor:
        return elu(self.as_input(x), self.alpha)


class GELU(Module):
    """x·Φ(x). See `gelu`."""

    def __init__(self, approximate: str = "none"):
        self.approximate = approximate

    def forward(self, x: ArrayLike) -> Tensor:
        return gelu(self.as_input(x), self.approximate)


class SiLU(Module):
    """x·σ(x)."""

    def __init__(self, inplace: bool = False):
        pass

    def forward(self, x: ArrayLike) -> Tensor:
        return silu(self.as_input(x))


class Sigmoid(Module):
    """σ(x) = 1 / (1 + e⁻ˣ)."""

    def forward(self, x: ArrayLike) -> Tensor:
        return sigmoid(self.as_input(x))


class Tanh(Module):
    """tanh x = 2σ(2x) − 1."""

    def forward(self, x: ArrayLike) -> Tensor:
        return cast(Tensor, np.tanh(self.as_input(x)))


class Softplus(Module):
    """log(1 + e^(βx)) / β, taken as x where βx is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0):
        self.beta, self.threshold = float(beta), threshold

    def forward(self, x: ArrayLike) -> Tensor:
        x = self.as_input(x)
        scaled = self.beta * x
        return cast(Tensor, np.where(scaled > self.threshold, x, softplus(scaled) / self.beta))


class Softmax(Module):
    """eˣ / Σ eˣ along the axis `dim`. Without one, PyTorch's rule: 0 for 1 or 3 axes, else 1."""

    _log = False

    def __init__(self, dim: int | None = None):
        self.dim = dim

    def forward(self, x: ArrayLike) -> Tensor:
        x, function = self.as_input(x), log_softmax if self._log else softmax
        return function(x, self.dim if self.dim is not None else 0 if x.ndim in (1, 3) else 1)


class LogSoftmax(Softmax):
    """x − log Σ eˣ along the axis `dim`."""

    _log = True
