"""What neural networks need and NumPy lacks. All are exact in the tails and never overflow."""

from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import primitive, raw
from minigrad.ops.operands import reduced_axes


def _floats(a: Any) -> Array:
    a = devices.asarray(a, devices.device_of(a))
    return a if a.dtype.kind == "f" else a.astype(np.float64)


@primitive(elementwise=True)
def sigmoid(a: Array) -> Array:
    """σ(a) = 1 / (1 + e⁻ᵃ)."""
    a = _floats(a)
    out = np.negative(a, out=np.empty_like(a))
    with np.errstate(over="ignore"):  # e⁻ᵃ = ∞ gives the right answer, 0
        np.exp(out, out=out)
    out += 1
    return np.divide(1, out, out=out)


sigmoid.vjp(lambda g, out, a: g * out * (1 - out))


@primitive(elementwise=True)
def softplus(a: Array) -> Array:
    """log(1 + eᵃ), computed as max(a, 0) + log(1 + e^−|a|)."""
    a = _floats(a)
    out = np.abs(a, out=np.empty_like(a))
    np.log1p(np.exp(np.negative(out, out=out), out=out), out=out)
    out += np.maximum(a, 0)
    return out


softplus.vjp(lambda g, out, a: g * sigmoid(a))


@primitive(elementwise=True)
def relu(a: Array) -> Array:
    """max(a, 0), with derivative 0 at 0."""
    return np.maximum(a, 0)


@relu.vjp
def _(g: Array, out: Array, a: Array) -> Array:
    # A product is several times faster than `where`, but √relu(a) sends back ∞, and ∞·0 is NaN.
    return g * (a > 0) if devices.surely_finite(raw(g)) else np.where(a > 0, g, 0)


def _shift(a: Array, axis: Any) -> Array:
    """The largest entry along `axis`, or 0 where that is infinite: subtract it before `exp`."""
    if a.size == 0:
        return 0
    top = a.max(axis=axis, keepdims=True)
    return np.where(np.isfinite(top), top, 0)


# These three mix only the entries of a row. Marking them `elementwise` drops the NaN of a row that
# was not used.
@primitive(elementwise=True)
def softmax(a: Array, axis: Any = -1) -> Array:
    """eᵃ / Σ eᵃ along `axis`. A row that is all −∞ gives zeros."""
    a = _floats(a)
    weights = np.exp(a - _shift(a, axis))
    total = weights.sum(axis=axis, keepdims=True)
    return weights / (total + (total == 0))


@softmax.vjp
def _(g: Array, out: Array, a: Array, axis: Any = -1) -> Array:
    return out * (g - (g * out).sum(axis=axis, keepdims=True))


@primitive(elementwise=True)
def log_softmax(a: Array, axis: Any = -1) -> Array:
    """a − log Σ eᵃ along `axis`."""
    a = _floats(a)
    a = a - _shift(a, axis)  # first, so that large logits do not swallow the small logarithm
    total = np.exp(a).sum(axis=axis, keepdims=True)
    return a - np.log(total + (total == 0))


@log_softmax.vjp
def _(g: Array, out: Array, a: Array, axis: Any = -1) -> Array:
    return g - np.exp(out) * g.sum(axis=axis, keepdims=True)


@primitive(elementwise=True)
def log_total(a: Array, axis: Any) -> Array:
    a = _floats(a)
    shift = _shift(a, axis)
    with np.errstate(divide="ignore", over="ignore"):
        return np.log(np.exp(a - shift).sum(axis=axis, keepdims=True)) + shift


log_total.vjp(lambda g, out, a, axis: g * softmax(a, axis))


def logsumexp(a: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """log Σ eᵃ along `axis`. A row that is empty or all −∞ gives −∞, with gradient 0."""
    out = log_total(a, axis)
    if keepdims:
        return out
    axes = reduced_axes(axis, out.ndim)
    return out.reshape([n for i, n in enumerate(out.shape) if i not in axes])
