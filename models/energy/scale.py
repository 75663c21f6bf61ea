"""How a Gaussian unit learns its variance: as the scale in which it reads its column.

The unit's state is v = (x − mean) / σ, which has variance 1 given the hidden units. So x has
variance σ², and log P(x) = log P(v) − Σ log σ. Samplers, annealing and Z see only v, and the
gradient for σ needs no negative phase.
"""

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array
from minigrad.models.standardizer import Standardizer

_LEAST_LOG_STD = -3.0  # on a column with few distinct values, the likelihood would take σ to 0


class LearnedScale(Standardizer):
    """σ is the column's standard deviation, `scale`, times the learned exp(`log_std`).

    That factor stops at 5%.
    """

    def __init__(self, width: int, device: str | None, dtype: DTypeLike):
        super().__init__(width, device, dtype)
        self.log_std = nn.Parameter(mg.zeros(width, dtype, device))

    def forward(self, x: Array) -> Array:
        return super().forward(x) * np.exp(-self.log_std)

    def restore(self, z: Array) -> Array:
        return super().restore(z * np.exp(mg.raw(self.log_std)))

    def variance(self) -> Array:
        """σ² for each column."""
        return np.square(mg.raw(self.scale) * np.exp(mg.raw(self.log_std)))

    def log_volume(self) -> Tensor:
        """Σ log σ."""
        return (self.log_std + self.log_scale).sum()

    def descend(self, lr: float) -> None:
        """A step of SGD. The gradient is clipped, because the curvature grows as 1/σ²."""
        if self.log_std.grad is not None:
            step = lr * np.clip(mg.raw(self.log_std.grad), -1, 1)
            self.log_std.edit()[...] = np.maximum(mg.raw(self.log_std) - step, _LEAST_LOG_STD)
            self.log_std.grad = None
