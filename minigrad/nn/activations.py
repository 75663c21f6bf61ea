"""Nonlinearities, as functions and as modules (Berglund 2017, Eqs. 2.17 to 2.20).

`relu`, `sigmoid`, `softplus` and `softmax` are ops of the engine, so only their modules are here.
PyTorch's `inplace` is accepted and has no effect: an input is never overwritten.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, HostArray, devices
from minigrad.core import Rule, Tensor, primitive, raw
from minigrad.functional.fusion import fused
from minigrad.nn.module import Module, keeps_tensors
from minigrad.ops.special import log_softmax, relu, sigmoid, softmax, softplus

_CHUNK_SIZE = 32768  # entries: a handful of such float32 arrays fit in a core's cache


@primitive(elementwise=True)
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """x where x > 0, and negative_slope·x elsewhere. The derivative at 0 is that slope."""
    if 0 < negative_slope <= 1:
        return np.maximum(x, float(negative_slope) * x)
    return np.where(x > 0, x, float(negative_slope) * x)


def _scale_negative_side(g: Array, x: Array, factor: float) -> Array:
    """g where x > 0, and factor·g elsewhere."""
    positive: Array = (x > 0).astype(x.dtype)
    return g * (positive + float(factor) * (1 - positive))


leaky_relu.vjp(lambda g, out, x, negative_slope=0.01: _scale_negative_side(g, x, negative_slope))


@primitive(elementwise=True)
def _elu(x: Array, alpha: float) -> Array:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


@_elu.vjp
def _(g: Array, out: Array, x: Array, alpha: float) -> Array:
    slope = np.exp(np.clip(x, None, 0))
    return g * slope if alpha == 1 else _scale_negative_side(g * slope, x, alpha)


@keeps_tensors
def elu(x: Array, alpha: float = 1.0) -> Array:
    """x where x > 0, and α(eˣ − 1) elsewhere."""
    return _elu(x, float(alpha))


@keeps_tensors
def silu(x: Array) -> Array:
    """x·σ(x)."""
    return x * sigmoid(x)


@functools.cache
def _tail_polynomial(degree: int, z_max: float) -> list[float]:
    """Coefficients of a polynomial for the normal tail ratio Φ(−z) / φ(z), for z in [0, z_max].

    NumPy has no erf. But this ratio (Mills's) is smooth in t = 4 / (z + 4), so a short polynomial
    matches it. The coefficients are those of powers of t − ½, the highest first.
    """

    def scaled_tail(centred: float) -> float:
        z = 4 / (centred + 0.5) - 4
        return math.exp(z * z / 2) * math.erfc(z / math.sqrt(2)) * math.sqrt(math.pi / 2)

    domain = 4 / (z_max + 4) - 0.5, 0.5
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(scaled_tail), degree, domain)
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef[::-1]))


def _density(x: Array) -> Array:
    """φ(x) = e^(−x²/2) / √2π."""
    return np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


def _cdf_from_density(x: Array, density: Array) -> Array:
    """Φ(x), given `density` = φ(x), from the tail Φ(−|x|) = φ(x)·polynomial."""
    centred = 4 / (abs(x) + 4) - 0.5
    # Beyond z_max, the tail is too small for the dtype, or nearly so.
    degree, z_max = (22, 37) if x.dtype == np.float64 else (8, 14)
    first, second, *rest = _tail_polynomial(degree, z_max)
    tail = first * centred + second
    for coefficient in rest:  # Horner's rule, in place
        tail *= centred
        tail += coefficient
    tail *= density
    return cast(Array, abs((x > 0) - tail))  # the tail on the left, and 1 − tail on the right


@primitive(elementwise=True)
@np.errstate(over="ignore")  # x² = ∞ gives the right density, 0
def _normal_cdf(x: Array) -> Array:
    """Φ(x), the probability that a standard normal number is below x."""
    return _cdf_from_density(x, _density(x))


_normal_cdf.vjp(lambda g, out, x: g * _density(x))


def _in_chunks(f: Callable[[Array], tuple[Array, Array]], x: HostArray) -> tuple[Array, Array]:
    """Apply an elementwise `f` with two results to x in chunks, to keep its passes in cache."""
    first, second = np.empty_like(x), np.empty_like(x)
    access: Any = [["readonly"], ["writeonly"], ["writeonly"]]
    chunks = np.nditer(
        [x, first, second], ["external_loop", "buffered"], access, buffersize=_CHUNK_SIZE
    )
    with chunks:
        for chunk, of_first, of_second in chunks:
            of_first[...], of_second[...] = f(chunk)
    return first, second


@fused
def _exact_gelu(x: Array) -> Array:
    return x * _normal_cdf(x)


@_exact_gelu.fast
@np.errstate(over="ignore", invalid="ignore")
def _(x: Array) -> tuple[Array, Rule]:
    """The fast pass. It finds the derivative Φ + xφ with the value, since both need Φ and φ."""

    def value_and_slope(x: Array) -> tuple[Array, Array]:
        density = _density(x)
        cdf = _cdf_from_density(x, density)
        return x * cdf, cdf + x * density

    if type(x) is np.ndarray and x.size > _CHUNK_SIZE:
        out, slope = _in_chunks(value_and_slope, x)
    else:
        out, slope = value_and_slope(x)
    return out, lambda g, wanted: (g * slope,)


@keeps_tensors
def gelu(x: Array, approximate: str = "none") -> Array:
    """x·Φ(x), with Φ the normal distribution function, or its "tanh" approximation."""
    if approximate == "tanh":
        z: Array = np.clip(x, -30, 30)  # beyond that the gate is 0 or 1, and z³ could overflow
        scale = math.sqrt(8 / math.pi)
        return x * sigmoid(z * (scale + 0.044715 * scale * z * z))  # σ(2u) = ½ + ½ tanh u
    if approximate != "none":
        raise ValueError(f'approximate must be "none" or "tanh", got {approximate!r}')
    x = x if hasattr(x, "dtype") else np.asarray(x)
    dtype = np.result_type(x.dtype, 1.0)
    wide = np.promote_types(dtype, np.float32)
    return _exact_gelu(x) if x.dtype == wide else _exact_gelu(x.astype(wide)).astype(dtype)


# ------------------------------------------------------------------------------------------ modules


class ReLU(Module):
    """max(x, 0)."""

    def __init__(self, inplace: bool = False):
        pass

    def forward(self, input: ArrayLike) -> Tensor:
        return relu(self.as_input(input))


class LeakyReLU(Module):
    """x where x > 0, and negative_slope·x elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False):
        self.negative_slope = negative_slope

    def forward(self, input: ArrayLike) -> Tensor:
        return leaky_relu(self.as_input(input), self.negative_slope)


class ELU(Module):
    """x where x > 0, and α(eˣ − 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False):
        self.alpha = alpha

    def forward(self, input: ArrayLike) -> Tensor:
        return elu(self.as_input(input), self.alpha)


class GELU(Module):
    """x·Φ(x). See `gelu`."""

    def __init__(self, approximate: str = "none"):
        self.approximate = approximate

    def forward(self, input: ArrayLike) -> Tensor:
        return gelu(self.as_input(input), self.approximate)


class SiLU(Module):
    """x·σ(x)."""

    def __init__(self, inplace: bool = False):
        pass

    def forward(self, input: ArrayLike) -> Tensor:
        return silu(self.as_input(input))


class Sigmoid(Module):
    """σ(x) = 1 / (1 + e⁻ˣ)."""

    def forward(self, input: ArrayLike) -> Tensor:
        return sigmoid(self.as_input(input))


class Tanh(Module):
    """tanh x = 2σ(2x) − 1."""

    def forward(self, input: ArrayLike) -> Tensor:
        return cast(Tensor, np.tanh(self.as_input(input)))


class Softplus(Module):
    """log(1 + e^(βx)) / β, taken as x where βx is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0):
        self.beta, self.threshold = float(beta), threshold

    def forward(self, input: ArrayLike) -> Tensor:
        x = self.as_input(input)
        if self.beta == 1 and devices.surely(raw(x) <= self.threshold):
            return softplus(x)
        scaled = self.beta * x
        return cast(Tensor, np.where(scaled > self.threshold, x, softplus(scaled) / self.beta))


class Softmax(Module):
    """eˣ / Σ eˣ along the axis `dim`. As in PyTorch, None means 0 for 1 or 3 axes, and else 1."""

    _log = False

    def __init__(self, dim: int | None = None):
        self.dim = dim

    def forward(self, input: ArrayLike) -> Tensor:
        x, function = self.as_input(input), log_softmax if self._log else softmax
        return function(x, self.dim if self.dim is not None else 0 if x.ndim in (1, 3) else 1)


class LogSoftmax(Softmax):
    """x − log Σ eˣ along the axis `dim`."""

    _log = True
