"""Losses, as functions and as modules, with PyTorch's arguments (Berglund 2017, §3.2).

Each is a negative log-likelihood, up to constants. `reduction` is "mean", "sum" or "none". A plain
array given as a target or weight takes the dtype and device of the prediction. The loss of a
float16 prediction is float32, since a sum in float16 soon overflows.
"""

import math
from typing import ClassVar, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, devices
from minigrad.arrays.indices import check_range
from minigrad.arrays.numerics import flushed
from minigrad.core import Rule, Tensor, is_tracked, primitive, raw
from minigrad.distributions import Bernoulli, Categorical
from minigrad.nn.labels import as_indices, indicators
from minigrad.nn.module import Module, keeps_tensors
from minigrad.ops.creation import tensor
from minigrad.ops.indexing import gather, gather_along_axis
from minigrad.ops.special import log_softmax, softmax, softplus

Weight = ArrayLike | None


def _floats(x: ArrayLike) -> Array:
    """Return a prediction as an array or tensor of float32 or wider."""
    if not isinstance(x, Tensor):
        x = devices.asarray(x, devices.device_of(x))
    if x.dtype.kind == "f" and x.dtype.itemsize > 2:
        return x
    devices.check_cast(x, np.float32)
    return x.astype(np.float32)


def _like(value: ArrayLike, prediction: Array, name: str) -> Array:
    """Convert `value` to the dtype and device of `prediction`, to whose shape it must broadcast."""
    if not isinstance(value, Tensor):
        value = devices.asarray(value, devices.device_of(prediction), prediction.dtype)
    value = value.astype(prediction.dtype, copy=False)
    sizes = zip(value.shape[::-1], prediction.shape[::-1], strict=False)
    if value.ndim > prediction.ndim or any(own not in (1, wanted) for own, wanted in sizes):
        raise ValueError(f"{name} has shape {value.shape}, which does not fit {prediction.shape}")
    return value


def _pair(input: ArrayLike, target: ArrayLike) -> tuple[Array, Array]:
    """Convert a prediction and its target. Shapes (N,) and (N, 1) never broadcast to (N, N)."""
    input = _floats(input)
    if isinstance(target, Tensor) and not isinstance(input, Tensor):
        input = Tensor(devices.asarray(input, target.device).copy())
    return input, _like(target, input, "the target")


def _reduce(reduction: str, losses: Array, count: Array | None = None) -> Array:
    """Apply `reduction` to the losses. A mean divides by `count`, or else by their number."""
    if reduction == "mean":
        return losses.sum() / (losses.size if count is None else count)
    if reduction == "sum":
        return losses.sum()
    if reduction == "none":
        return losses
    raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')


# ------------------------------------------------------------------------------ losses over classes


def _log_loss(log_p: Array, targets: Array) -> Array:
    """−Σ t log p over the last axis, for targets t. It takes 0·log 0 as 0, for masked classes."""
    return -(targets * np.where((targets == 0) & (log_p == -np.inf), 0, log_p)).sum(axis=-1)


@primitive
def _softmax_log_loss(logits: Array, targets: Array) -> Array:
    """−Σ t log softmax(logits) over the last axis. Its gradient is p·Σt − t, with p the softmax."""
    return -Categorical().log_prob(targets, logits)


@_softmax_log_loss.vjp
def _(g: Array, out: Array, logits: Array, targets: Array) -> Array:
    p = flushed(softmax(logits))  # subnormal probabilities would slow down every layer below
    return g[..., None] * (p * targets.sum(axis=-1, keepdims=True) - targets)


_softmax_log_loss.vjp(1)(lambda g, out, logits, targets: -g[..., None] * log_softmax(logits))


def _label_loss(log_p: Array, labels: Array) -> Array:
    """−log p[label]. It equals `_log_loss` with one-hot targets, but never builds them."""
    return -gather_along_axis(log_p, labels[..., None])[..., 0]


@primitive
def _softmax_label_loss(logits: Array, labels: Array) -> Array:
    """−log softmax(logits)[label]. Its gradient is the softmax minus the label's one-hot row."""
    return _label_loss(log_softmax(logits), labels)


@_softmax_label_loss.vjp
def _(g: Array, out: Array, logits: Array, labels: Array) -> Array:
    targets = indicators(raw(labels), logits.shape[-1], logits.dtype)
    return g[..., None] * (flushed(softmax(logits)) - targets)


def _class_loss(
    log_loss: Rule,
    label_loss: Rule,
    input: ArrayLike,
    target: ArrayLike,
    weight: Weight,
    ignored: int,
    smoothing: float = 0,
) -> tuple[Array, Array | None]:
    """The body of `cross_entropy` and `nll_loss`. Returns the losses, and their mean's divisor.

    In general the target, class weights and smoothing become one weight for each class, and the
    loss is `log_loss(scores, weights)`. Without smoothing, a label weights one class alone, so the
    quicker `label_loss(scores, labels)` serves. A divisor of None means the number of losses.
    """
    input = _floats(input)
    if input.ndim == 0:
        raise ValueError("the input needs an axis of classes, but it is a scalar")
    classes_last = (0, *range(2, input.ndim), 1) if input.ndim > 1 else (0,)
    scores = input.transpose(classes_last) if input.ndim > 2 else input
    classes, shape = scores.shape[-1], np.shape(target)
    if weight is not None and np.shape(weight) != (classes,):
        raise ValueError(f"weight has shape {np.shape(weight)}, but there are {classes} classes")
    weight = weight if is_tracked(weight) else raw(weight)  # so that an array input gives an array
    weight = 1.0 if weight is None else _like(weight, scores, "weight")

    if shape == input.shape:  # the target holds probabilities
        if ignored is not None and ignored >= 0:  # a negative one names no class
            raise ValueError(
                f"ignore_index={ignored} needs labels, but the target holds probabilities: "
                "to leave out a row, set its probabilities to 0"
            )
        targets, counted, count = _like(target, input, "the target"), 1.0, None
        targets = targets.transpose(classes_last)
    elif shape == scores.shape[:-1]:  # the target holds labels
        labels = as_indices(target, classes, devices.device_of(input), ignored=ignored)
        kept = labels != ignored
        if not smoothing and isinstance(weight, float) and labels.size and devices.surely(kept):
            return label_loss(scores, labels), None
        counted = kept.astype(input.dtype)[..., None]
        row_weights = (
            counted
            if isinstance(weight, float)
            else counted * gather(weight, (labels * kept)[..., None])
        )
        count = row_weights.sum()
        count = count + (count == 0)  # a batch with no label has loss 0
        if not smoothing:
            return _log_loss(-label_loss(scores, labels * kept)[..., None], row_weights), count
        targets = indicators(labels, classes, input.dtype) * counted
    else:
        raise ValueError(
            f"for an input of shape {input.shape} the target must be labels of shape "
            f"{scores.shape[:-1]} or probabilities of shape {input.shape}, not {shape}"
        )
    if smoothing:
        targets = (1 - smoothing) * targets + smoothing / classes * counted
    return log_loss(scores, targets * weight), count


@keeps_tensors
def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: Weight = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """−log softmax(input)[target], for logits of shape (C,), (N, C) or (N, C, ...).

    `target` holds labels, without the axis C, or probabilities, with it. `weight` scales each
    class, and the mean over labels then divides by their total weight. A logit of −∞ masks its
    class. A label out of range, other than `ignore_index`, is an error: see `deferred_checks`.
    Probabilities have no label to ignore, so with them `ignore_index` must be negative.

    The gradient takes a float32 probability under 5·10⁻²⁹ as 0, which keeps slow subnormals out of
    the backward pass.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must lie in [0, 1], got {label_smoothing}")
    options = weight, ignore_index, float(label_smoothing)
    losses, count = _class_loss(_softmax_log_loss, _softmax_label_loss, input, target, *options)
    return _reduce(reduction, losses, count)


@keeps_tensors
def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: Weight = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Array:
    """−input[target]: `cross_entropy` for an input that holds log-probabilities already."""
    losses, count = _class_loss(_log_loss, _label_loss, input, target, weight, ignore_index)
    return _reduce(reduction, losses, count)


# -------------------------------------------------------------------------- binary and real targets


@keeps_tensors
def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: Weight = None,
    *,
    reduction: str = "mean",
    pos_weight: Weight = None,
) -> Array:
    """−t log σ(a) − (1 − t) log(1 − σ(a)) for each logit a and target t, exact for large |a|.

    `weight` scales each entry's loss, and `pos_weight` its first term.
    """
    input, target = _pair(input, target)
    if pos_weight is None:
        losses = -Bernoulli().log_terms(target, input)
    else:
        log_p = -softplus(np.stack([-input, input], axis=-1))
        on, off = _like(pos_weight, input, "pos_weight") * target, 1 - target
        losses = _log_loss(log_p, np.stack(np.broadcast_arrays(on, off), axis=-1))
    if weight is not None:
        losses = losses * _like(weight, input, "weight")
    return _reduce(reduction, losses)


@primitive(elementwise=True)
def _binary_log_loss(p: Array, t: Array) -> Array:
    """−t log p − (1 − t) log(1 − p), with each logarithm kept at −100 or above."""
    with np.errstate(divide="ignore"):
        return -t * np.maximum(np.log(p), -100) - (1 - t) * np.maximum(np.log1p(-p), -100)


@_binary_log_loss.vjp
def _(g: Array, out: Array, p: Array, t: Array) -> Array:
    # A certain and wrong prediction gets a steep slope, not the 0 of the capped logarithm.
    return g * ((1 - t) / np.where(p == 1, 1e-12, 1 - p) - t / np.where(p == 0, 1e-12, p))


_binary_log_loss.vjp(1)(
    lambda g, out, p, t: g * (_binary_log_loss(p, 1.0) - _binary_log_loss(p, 0.0))
)


@keeps_tensors
def binary_cross_entropy(
    input: ArrayLike, target: ArrayLike, weight: Weight = None, *, reduction: str = "mean"
) -> Array:
    """−t log p − (1 − t) log(1 − p), for probabilities. As in PyTorch, a logarithm stops at −100.

    A sigmoid rounds to 1 long before that, so prefer `binary_cross_entropy_with_logits`.
    """
    input, target = _pair(input, target)
    check_range(raw(input), "probability", 0, 1)
    check_range(raw(target), "target", 0, 1)
    losses = _binary_log_loss(input, target)
    return _reduce(reduction, losses if weight is None else losses * _like(weight, input, "weight"))


@keeps_tensors
def mse_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Array:
    """(input − target)²."""
    input, target = _pair(input, target)
    return _reduce(reduction, np.square(input - target))


@keeps_tensors
def l1_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Array:
    """|input − target|."""
    input, target = _pair(input, target)
    return _reduce(reduction, np.abs(input - target))


@primitive(elementwise=True)
def _huber(difference: Array, delta: float) -> Array:
    """The Huber loss of each difference. Its derivative is the difference, clipped to ±delta."""
    slope = np.clip(difference, -delta, delta)
    return cast(Array, slope * (difference - 0.5 * slope))


_huber.vjp(lambda g, out, difference, delta: g * np.clip(difference, -delta, delta))
_huber.vjp(1)(lambda g, out, difference, delta: g * np.maximum(np.abs(difference) - delta, 0))


@keeps_tensors
def huber_loss(
    input: ArrayLike, target: ArrayLike, reduction: str = "mean", delta: float = 1.0
) -> Array:
    """½ d² for a difference d within ±delta, and beyond that its tangent, delta·(|d| − ½ delta)."""
    if not delta > 0:
        raise ValueError(f"delta must be positive, got {delta}")
    input, target = _pair(input, target)
    threshold = delta if isinstance(delta, Tensor) else float(delta)
    return _reduce(reduction, _huber(input - target, threshold))


@keeps_tensors
def gaussian_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    var: ArrayLike,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Array:
    """½ log var + (input − target)² / 2var, plus ½ log 2π if `full`.

    `var` is a number, or has the input's shape, with or without its last axis. A variance under
    `eps` is raised to it and keeps its gradient. A negative one is an error.
    """
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    input, target = _pair(input, target)
    if input.ndim > 1 and np.shape(var) == input.shape[:-1]:
        var = np.expand_dims(var, -1)
    var = _like(var, input, "var")
    check_range(raw(var), "variance", 0, math.inf)
    var = var + np.maximum(eps - raw(var), 0)
    losses = 0.5 * (np.log(var) + np.square((input - target) / np.sqrt(var)))
    return _reduce(reduction, losses + 0.5 * math.log(2 * math.pi) if full else losses)


# ------------------------------------------------------------------------------------------ modules


def _buffer(values: Weight) -> Tensor | None:
    """Return weights as a tensor, so that the module saves them and moves them to its device."""
    return values if values is None or isinstance(values, Tensor) else tensor(values, np.float32)


class _Loss(Module):
    """A loss as a module. It calls `_function`, with the attributes that `_options` names."""

    _function: ClassVar[Rule]
    _options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *, reduction: str = "mean"):
        self.reduction = reduction

    def forward(self, input: ArrayLike, target: ArrayLike) -> Tensor:
        options = {name: getattr(self, name) for name in self._options}
        loss: Tensor = type(self)._function(input, target, reduction=self.reduction, **options)
        return loss


class MSELoss(_Loss):
    """`mse_loss` as a module: the squared error."""

    _function = mse_loss


class L1Loss(_Loss):
    """`l1_loss` as a module: the absolute error."""

    _function = l1_loss


class HuberLoss(_Loss):
    """`huber_loss` as a module: quadratic for small errors, and linear for large ones."""

    _function, _options = huber_loss, ("delta",)

    def __init__(self, reduction: str = "mean", delta: float = 1.0):
        self.reduction, self.delta = reduction, delta


class NLLLoss(_Loss):
    """`nll_loss` as a module: the cross-entropy, given log-probabilities."""

    _function, _options = nll_loss, ("weight", "ignore_index")

    def __init__(self, weight: Weight = None, *, ignore_index: int = -100, reduction: str = "mean"):
        self.weight, self.ignore_index, self.reduction = _buffer(weight), ignore_index, reduction


class CrossEntropyLoss(_Loss):
    """`cross_entropy` as a module: the negative log-likelihood of classes, given logits."""

    _function, _options = cross_entropy, ("weight", "ignore_index", "label_smoothing")

    def __init__(
        self,
        weight: Weight = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ):
        self.weight, self.ignore_index, self.reduction = _buffer(weight), ignore_index, reduction
        self.label_smoothing = label_smoothing


class BCELoss(_Loss):
    """`binary_cross_entropy` as a module, for probabilities."""

    _function, _options = binary_cross_entropy, ("weight",)

    def __init__(self, weight: Weight = None, *, reduction: str = "mean"):
        self.weight, self.reduction = _buffer(weight), reduction


class BCEWithLogitsLoss(_Loss):
    """`binary_cross_entropy_with_logits` as a module."""

    _function, _options = binary_cross_entropy_with_logits, ("weight", "pos_weight")

    def __init__(
        self, weight: Weight = None, *, reduction: str = "mean", pos_weight: Weight = None
    ):
        self.weight, self.pos_weight = _buffer(weight), _buffer(pos_weight)
        self.reduction = reduction


class GaussianNLLLoss(Module):
    """`gaussian_nll_loss` as a module: `loss(mean, target, variance)`."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean"):
        self.full, self.eps, self.reduction = full, eps, reduction

    def forward(self, input: ArrayLike, target: ArrayLike, var: ArrayLike) -> Tensor:
        options = self.full, self.eps, self.reduction
        return cast(Tensor, gaussian_nll_loss(input, target, var, *options))
