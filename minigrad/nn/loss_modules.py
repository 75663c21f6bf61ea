"""The losses as modules, which remember their options. `losses.py` has the definitions."""

from typing import ClassVar, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.core import Rule, Tensor
from minigrad.nn import losses
from minigrad.nn.losses import Weight
from minigrad.nn.module import Module
from minigrad.ops.creation import tensor


def _buffer(values: Weight) -> Tensor | None:
    return values if values is None or isinstance(values, Tensor) else tensor(values, np.float32)


class _Loss(Module):
    """Calls `_function` with `reduction` and the other attributes that `_options` names."""

    _function: ClassVar[Rule]
    _options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, *, reduction: str = "mean"):
        self.reduction = reduction

    def forward(self, input: ArrayLike, target: ArrayLike) -> Tensor:
        options = {name: getattr(self, name) for name in self._options}
        loss: Tensor = type(self)._function(input, target, reduction=self.reduction, **options)
        return loss


class MSELoss(_Loss):
    """See `mse_loss`."""

    _function = losses.mse_loss


class L1Loss(_Loss):
    """See `l1_loss`."""

    _function = losses.l1_loss


class HuberLoss(_Loss):
    """See `huber_loss`."""

    _function, _options = losses.huber_loss, ("delta",)

    def __init__(self, reduction: str = "mean", delta: float = 1.0):
        self.reduction, self.delta = reduction, delta


class NLLLoss(_Loss):
    """See `nll_loss`."""

    _function, _options = losses.nll_loss, ("weight", "ignore_index")

    def __init__(self, weight: Weight = None, *, ignore_index: int = -100, reduction: str = "mean"):
        self.weight, self.ignore_index, self.reduction = _buffer(weight), ignore_index, reduction


class CrossEntropyLoss(_Loss):
    """See `cross_entropy`."""

    _function, _options = losses.cross_entropy, ("weight", "ignore_index", "label_smoothing")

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
    """See `binary_cross_entropy`."""

    _function, _options = losses.binary_cross_entropy, ("weight",)

    def __init__(self, weight: Weight = None, *, reduction: str = "mean"):
        self.weight, self.reduction = _buffer(weight), reduction


class BCEWithLogitsLoss(_Loss):
    """See `binary_cross_entropy_with_logits`."""

    _function, _options = losses.binary_cross_entropy_with_logits, ("weight", "pos_weight")

    def __init__(
        self, weight: Weight = None, *, reduction: str = "mean", pos_weight: Weight = None
    ):
        self.weight, self.pos_weight = _buffer(weight), _buffer(pos_weight)
        self.reduction = reduction


class GaussianNLLLoss(Module):
    """See `gaussian_nll_loss`."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean"):
        self.full, self.eps, self.reduction = full, eps, reduction

    def forward(self, input: ArrayLike, target: ArrayLike, var: ArrayLike) -> Tensor:
        options = self.full, self.eps, self.reduction
        return cast(Tensor, losses.gaussian_nll_loss(input, target, var, *options))
