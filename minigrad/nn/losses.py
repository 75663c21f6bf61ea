"""Losses as functions, with PyTorch's arguments (Berglund 2017, §3.2).

Each is a negative log-likelihood, up to constants. `reduction` is "mean", "sum" or "none". A plain
array given as a target or weight takes the dtype and device of the prediction.
"""

import math
from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import Tensor, raw
from minigrad.functional.fusion import fused
from minigrad.nn.labels import as_indices, check_range, indicators
from minigrad.ops.special import log_softmax, sigmoid, softplus


def _floats(x: Any) -> Array:
    if not isinstance(x, Tensor):
        x = devices.asarray(x, devices.device_of(x))
    return x if x.dtype.kind == "f" else x.astype(np.float32)


def _like(value: Any, prediction: Array, name: str) -> Array:
    """`value`, ready to be combined with `prediction`, to whose shape it must broadcast."""
    if not isinstance(value, Tensor):
        value = devices.asarray(value, devices.device_of(raw(prediction)), prediction.dtype)
    value = value.astype(prediction.dtype, copy=False)
    sizes = zip(value.shape[::-1], prediction.shape[::-1], strict=False)
    if value.ndim > prediction.ndim or any(own not in (1, wanted) for own, wanted in sizes):
        raise ValueError(f"{name} has shape {value.shape}, which does not fit {prediction.shape}")
    return value


def _pair(input: Any, target: Any) -> tuple[Array, Array]:
    """A prediction and its target. Shapes (N,) and (N, 1) are refused, not broadcast to (N, N)."""
    input = _floats(input)
    if isinstance(target, Tensor) and not isinstance(input, Tensor):
        input = Tensor(devices.asarray(input, target.device).copy())
    return input, _like(target, input, "the target")


def _reduce(losses: Array, reduction: str, count: Array = None) -> Array:
    if reduction == "mean":
        return losses.sum() / (losses.size if count is None else count)
    if reduction == "sum":
        return losses.sum()
    if reduction == "none":
        return losses
    raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')


def _unmasked(log_p: Array, targets: Array) -> Array:
    """log p, but 0 where t = p = 0: a masked class that is not the target adds nothing."""
    return np.where((targets == 0) & (log_p == -np.inf), 0, log_p)


def _weighted_log_loss(log_p: Array, targets: Array) -> Array:
    """−Σ t log p over the last axis."""
    return -(targets * _unmasked(log_p, targets)).sum(axis=-1)


@fused
def _softmax_log_loss(logits: Array, targets: Array) -> Array:
    return _weighted_log_loss(log_softmax(logits), targets)


@_softmax_log_loss.fast
def _(logits: Array, targets: Array) -> Any:
    log_p = log_softmax(logits)

    def backward(g: Array, wanted: Any) -> Any:
        # A confident network's other classes would send slow subnormal numbers through every
        # layer below, so probabilities under the root of the smallest float (10⁻¹⁹) count as 0.
        p = np.exp(log_p) * (log_p > min(math.log(np.finfo(log_p.dtype).tiny) / 2, -40))
        g = g[..., None]
        d_logits = g * (p * targets.sum(axis=-1, keepdims=True) - targets)
        return d_logits, -g * _unmasked(log_p, targets) if 1 in wanted else None

    return _weighted_log_loss(log_p, targets), backward


def _class_loss(
    log_loss: Any,
    input: Any,
    target: Any,
    weight: Any,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Array:
    """Turn any kind of target into a weight for each class, and apply `log_loss` to that."""
    input = _floats(input)
    if not isinstance(target, Tensor):
        target = devices.asarray(target, devices.device_of(target))
    if input.ndim == 0:
        raise ValueError("the input needs an axis of classes, but it is a scalar")
    scores = np.moveaxis(input, 1, -1) if input.ndim > 2 else input
    classes = scores.shape[-1]
    if weight is not None:
        if np.shape(weight) != (classes,):
            raise ValueError(
                f"weight has shape {np.shape(weight)}, but there are {classes} classes"
            )
        weight = _like(raw(weight), scores, "weight")

    if target.shape == input.shape:
        targets, count = _like(target, input, "the target"), None
        targets = np.moveaxis(targets, 1, -1) if input.ndim > 2 else targets
        counted = 1.0
    elif target.shape == scores.shape[:-1]:
        labels = as_indices(target, classes, devices.device_of(raw(input)), ignored=ignore_index)
        counted = (labels != ignore_index).astype(input.dtype)[..., None]
        targets = indicators(labels, classes, input.dtype) * counted
        count = (targets if weight is None else targets * weight).sum()
        count = count + (count == 0)  # a batch with no label has loss 0
    else:
        raise ValueError(
            f"for an input of shape {input.shape} the target must be labels of shape "
            f"{scores.shape[:-1]} or probabilities of shape {input.shape}, not {target.shape}"
        )
    if smoothing:
        targets = (1 - smoothing) * targets + smoothing / classes * counted
    if weight is not None:
        targets = targets * weight
    return _reduce(log_loss(scores, targets), reduction, count)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """−log softmax(input)[target], for logits of shape (C,), (N, C) or (N, C, ...).

    `target` holds labels, without the axis C, or probabilities, with it. `weight` scales each
    class, and the mean over labels then divides by their total weight. A logit of −∞ masks its
    class. A label out of range, other than `ignore_index`, is an error: see `deferred_checks`.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must lie in [0, 1], got {label_smoothing}")
    return _class_loss(
        _softmax_log_loss, input, target, weight, ignore_index, reduction, float(label_smoothing)
    )


def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Array:
    """−input[target]: `cross_entropy` for an input that holds log-probabilities already."""
    return _class_loss(_weighted_log_loss, input, target, weight, ignore_index, reduction, 0)


@fused
def _bernoulli_log_loss(logits: Array, targets: Array) -> Array:
    return targets * softplus(-logits) + (1 - targets) * softplus(logits)


@_bernoulli_log_loss.fast
def _(logits: Array, targets: Array) -> Any:
    def backward(g: Array, wanted: Any) -> Any:
        return g * (sigmoid(logits) - targets), -g * logits if 1 in wanted else None

    # The large terms cancel first, so a loss near 0 keeps its digits.
    out = np.maximum(logits, 0) - logits * targets
    out += np.log1p(np.exp(-np.abs(logits)))
    return out, backward


def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Array:
    """−t log σ(a) − (1 − t) log(1 − σ(a)) for each logit a and target t, exact for large |a|.

    `weight` scales each entry's loss, and `pos_weight` its first term.
    """
    input, target = _pair(input, target)
    losses = _bernoulli_log_loss(input, target)
    if pos_weight is not None:
        losses = losses + (_like(pos_weight, input, "pos_weight") - 1) * target * softplus(-input)
    if weight is not None:
        losses = losses * _like(weight, input, "weight")
    return _reduce(losses, reduction)


def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Array:
    """(input − target)²."""
    input, target = _pair(input, target)
    return _reduce(np.square(input - target), reduction)


def l1_loss(input: Any, target: Any, *, reduction: str = "mean") -> Array:
    """|input − target|."""
    input, target = _pair(input, target)
    return _reduce(np.abs(input - target), reduction)


def gaussian_nll_loss(
    input: Any,
    target: Any,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Array:
    """½ log var + (input − target)² / 2var, plus ½ log 2π if `full`.

    `var` is a number, or has the input's shape, with or without its last axis. A variance under
    `eps` is raised to it and keeps its gradient. A negative one is an error.
    """
    input, target = _pair(input, target)
    if input.ndim > 1 and np.shape(var) == input.shape[:-1]:
        var = np.expand_dims(var, -1)
    var = _like(var, input, "var")
    check_range(raw(var), "variance", 0, math.inf)
    var = var + np.maximum(eps - raw(var), 0)
    losses = 0.5 * (np.log(var) + np.square(input - target) / var)
    return _reduce(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)
