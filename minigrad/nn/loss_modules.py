"""The losses as modules, which remember their options. `losses.py` has the definitions."""

from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.core import Tensor, tensor
from minigrad.nn import losses
from minigrad.nn.module import Module


def _buffer(values: Any) -> Tensor | None:
    return values if values is None or isinstance(values, Tensor) else tensor(values, np.float32)


class NLLLoss(Module):
    """See `nll_loss`."""

    def __init__(self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"):
        self.weight, self.ignore_index, self.reduction = _buffer(weight), ignore_index, reduction

    def forward(self, input: Any, target: Any) -> Array:
        return losses.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(NLLLoss):
    """See `cross_entropy`."""

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ):
        super().__init__(weight, ignore_index=ignore_index, reduction=reduction)
        self.label_smoothing = label_smoothing

    def forward(self, input: Any, target: Any) -> Array:
        return losses.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class BCEWithLogitsLoss(Module):
    """See `binary_cross_entropy_with_logits`."""

    def __init__(self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None):
        self.weight, self.pos_weight = _buffer(weight), _buffer(pos_weight)
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> Array:
        return losses.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class MSELoss(Module):
    """See `mse_loss`."""

    def __init__(self, *, reduction: str = "mean"):
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> Array:
        return losses.mse_loss(input, target, reduction=self.reduction)


class L1Loss(Module):
    """See `l1_loss`."""

    def __init__(self, *, reduction: str = "mean"):
        self.reduction = reduction

    def forward(self, input: Any, target: Any) -> Array:
        return losses.l1_loss(input, target, reduction=self.reduction)


class GaussianNLLLoss(Module):
    """See `gaussian_nll_loss`."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean"):
        self.full, self.eps, self.reduction = full, eps, reduction

    def forward(self, input: Any, target: Any, var: Any) -> Array:
        return losses.gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)
