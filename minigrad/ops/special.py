"""Activation functions and log-sum-exp, which NumPy lacks. All stay precise for large inputs."""

import importlib
import sys
from typing import cast

import numpy as np

from minigrad.arrays import Array, Axes
from minigrad.arrays.types import Function
from minigrad.core import IMPLEMENTATIONS, Tensor, primitive
from minigrad.core.sums import widened
from minigrad.guards.custom import FALLBACKS
from minigrad.ops.helpers import only_where
from minigrad.ops.reductions import without_axes


def _floats(a: Array) -> Array:
    """Return `a` as an array, in float64 if it held integers or booleans."""
    a = a if hasattr(a, "dtype") else np.asarray(a)
    return a if a.dtype.kind in "fc" else a.astype(np.float64)


@primitive(elementwise=True)
@np.errstate(over="ignore")  # e⁻ᵃ = ∞ gives the right answer, 0
def sigmoid(a: Array) -> Array:
    """σ(a) = 1 / (1 + e⁻ᵃ)."""
    odds_against: Array = np.exp(-_floats(a))
    return 1 / (1 + odds_against)


# The textbook slopes, σ·(1 − σ) and 1 − tanh², are 0 as soon as σ or tanh rounds to 1. These two
# ops keep their precision in the tails, and so do their own derivatives.
@primitive(elementwise=True)
def over_one_plus_exp(g: Array, a: Array) -> Array:
    """g·(1 − σ(a)), computed as g / (1 + eᵃ)."""
    return g / (1 + np.exp(a))


@primitive(elementwise=True)
def over_cosh_squared(g: Array, a: Array) -> Array:
    """g·(1 − tanh² a), computed as g / cosh² a."""
    a = widened(a)
    # NumPy vectorises exp on any CPU, but cosh only with AVX-512.
    cosh = np.cosh(a) if a.size < 1000 else (np.exp(a) + np.exp(-a)) / 2
    return g / np.square(cosh)


sigmoid.vjp(lambda g, out, a: over_one_plus_exp(g * out, a))
# These ops have an argument named g, so the gradient of their result is named h.
over_one_plus_exp.vjp(0)(lambda h, out, g, a: over_one_plus_exp(h, a))
over_one_plus_exp.vjp(1)(lambda h, out, g, a: -h * out * sigmoid(a))
over_cosh_squared.vjp(0)(lambda h, out, g, a: over_cosh_squared(h, a))
over_cosh_squared.vjp(1)(lambda h, out, g, a: -2 * h * out * np.tanh(a))


@primitive(elementwise=True)
def softplus(a: Array) -> Array:
    """log(1 + eᵃ), computed as max(a, 0) + log(1 + e^−|a|)."""
    a = _floats(a)
    return np.maximum(a, 0) + np.log1p(np.exp(-abs(a)))


softplus.vjp(lambda g, out, a: g * sigmoid(a))


@primitive(elementwise=True)
def relu(a: Array) -> Array:
    """max(a, 0), with derivative 0 at 0."""
    return np.maximum(a, 0)


relu.vjp(lambda g, out, a: only_where(a > 0, g))


def _shifted(a: Array, axis: Axes) -> tuple[Array, Array]:
    """Return a − max a along `axis`, whose `exp` cannot overflow, and max a (0 if not finite)."""
    a = widened(a)
    top = (np.max if a.size else np.sum)(a, axis=axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    return a - top, top


@np.errstate(divide="ignore", over="ignore")
def _log_sum(shifted: Array, axis: Axes) -> Array:
    """Return log Σ exp(shifted), where the largest entry along `axis` is 0.

    Adding the largest term, 1, would round the small ones away, so compute log1p of the others.
    """
    largest = shifted == 0
    rest = (np.exp(shifted) - largest).sum(axis=axis, keepdims=True)
    ties = largest.sum(axis=axis, dtype=rest.dtype, keepdims=True) - 1
    return cast(Array, np.log1p(rest + ties))


def _balanced(g: Array, p: Array, axis: Axes) -> Array:
    """Return g − p·Σg along `axis`, for probabilities `p`: the core of both softmax rules.

    The result should sum to 0. Where a probability is nearly 1, its entry loses its digits to
    cancellation, and a second round recovers it from the other entries.
    """
    for _ in range(2):
        g = g - p * g.sum(axis=axis, keepdims=True)
    return g


@primitive
def softmax(a: Array, axis: Axes = -1) -> Array:
    """eᵃ / Σ eᵃ along `axis`. A row that is all −∞ gives zeros."""
    a = _floats(a)
    weights = np.exp(_shifted(a, axis)[0])
    total = weights.sum(axis=axis, keepdims=True)
    return cast(Array, (weights / (total + (total == 0))).astype(a.dtype, copy=False))


softmax.vjp(lambda g, out, a, axis=-1: _balanced(g * out, out, axis))


@primitive
def log_softmax(a: Array, axis: Axes = -1) -> Array:
    """a − log Σ eᵃ along `axis`."""
    a = _floats(a)
    shifted, _ = _shifted(a, axis)
    total = _log_sum(shifted, axis)
    return (shifted - np.where(total == -np.inf, 0, total)).astype(a.dtype, copy=False)


log_softmax.vjp(lambda g, out, a, axis=-1: _balanced(g, np.exp(out), axis))


@primitive
def log_total(a: Array, axis: Axes) -> Array:
    """log Σ eᵃ along `axis`, which is kept with size 1. Its gradient is the softmax."""
    a = _floats(a)
    shifted, top = _shifted(a, axis)
    return (top + _log_sum(shifted, axis)).astype(a.dtype, copy=False)


log_total.vjp(lambda g, out, a, axis: g * softmax(a, axis))


def logsumexp(a: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """log Σ eᵃ along `axis`. A row that is empty or all −∞ gives −∞, with gradient 0."""
    return without_axes(log_total(a, axis), axis, keepdims)


def _load_scipy_rules(function: Function, tensor: Tensor) -> Function | None:
    """For an unknown ufunc, load SciPy's rules if SciPy is in use. Return its op, or None."""
    if isinstance(function, np.ufunc) and "scipy.special" in sys.modules:
        users = dict(IMPLEMENTATIONS)
        importlib.import_module("minigrad.ops.scipy_ufuncs")
        IMPLEMENTATIONS.update(users)  # what a user has registered stays
    return IMPLEMENTATIONS.get(function)


FALLBACKS.append(_load_scipy_rules)
