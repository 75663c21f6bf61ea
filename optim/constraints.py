"""Limits on gradients and on weights, and penalties on weights (Berglund 2017, §3.4).

Each function takes one tensor or several, and one whose name ends in `_` works in place. None reads
a value back from the device. The penalty of float16 weights is float32, as a loss is.
"""

import math
from collections.abc import Iterable
from typing import cast

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import devices
from minigrad.core.sums import widened
from minigrad.optim.optimizer import gradient_of

Tensors = Tensor | Iterable[Tensor]


def _listed(tensors: Tensors) -> list[Tensor]:
    """One tensor or an iterable of them, as a list that is not empty."""
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not listed:
        raise ValueError("got no parameters: a generator such as parameters() is empty once used")
    return listed


def _gradients(parameters: Tensors) -> list[Tensor]:
    """The `.grad` of each parameter that has one and is not empty."""
    return [gradient_of(p) for p in _listed(parameters) if p.grad is not None and p.size]


def _checked_limit(name: str, value: float) -> float:
    if not value >= 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return float(value)


def clip_grad_norm_(parameters: Tensors, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale the gradients, as one vector, to a norm of at most `max_norm` (Pascanu et al. 2013).

    Returns their norm before clipping. It is summed in float64, where an exploded gradient fits.
    """
    max_norm, order = _checked_limit("max_norm", max_norm), float(norm_type)
    grads = _gradients(parameters)
    if not grads:
        return Tensor(np.zeros(()))
    vectors = (mg.raw(grad).astype(np.float64).ravel() for grad in grads)
    norms = [np.linalg.norm(vector, order).reshape(1) for vector in vectors]
    total = np.linalg.norm(devices.concatenate(norms, 0), order, 0, keepdims=True).reshape(())
    scale = np.minimum(max_norm / (total + 1e-6), 1)
    for grad in grads:
        values = grad.edit()
        values *= scale.astype(np.promote_types(values.dtype, np.float32))
    return Tensor(total)


def clip_grad_value_(parameters: Tensors, clip_value: float) -> None:
    """Limit each entry of the gradients to ±`clip_value`."""
    limit = _checked_limit("clip_value", clip_value)
    for grad in _gradients(parameters):
        grad.edit()[...] = np.clip(mg.raw(grad), -limit, limit)


def max_norm_(weights: Tensors, max_norm: float, dim: int = 0) -> None:
    """Project each unit's incoming weights onto a ball of radius `max_norm`. Call it after a step.

    `dim` is the axis that counts the units: 0 for `Linear` and convolutions. Tensors with fewer
    than two axes, such as biases, are left alone.
    """
    if not 0 < max_norm < math.inf:
        raise ValueError(f"max_norm must be positive and finite, got {max_norm}")
    for weight in _listed(weights):
        if weight.ndim >= 2:
            values = weight.edit().swapaxes(dim, 0)
            squares = np.square(widened(values)).sum(tuple(range(1, values.ndim)), keepdims=True)
            values *= max_norm / np.maximum(np.sqrt(squares), max_norm)


def l1_penalty(weights: Tensors) -> Tensor:
    """Σ |θ|, to be scaled and added to a loss. It pulls small and large weights equally.

    Gradient steps on it bring weights near 0, not exactly to it.
    """
    first, *others = (abs(widened(weight)).sum() for weight in _listed(weights))
    return cast(Tensor, sum(others, first))


def l2_penalty(weights: Tensors) -> Tensor:
    """Σ θ². Adding λ times this to a loss is the same as `weight_decay=2λ`."""
    first, *others = ((widened(weight) ** 2).sum() for weight in _listed(weights))
    return cast(Tensor, sum(others, first))
