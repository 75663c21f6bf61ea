"""Modules that bring real-valued columns, in any units, to mean 0 and variance 1 inside a model.

`Standardizer` is the plain transformation. `InputScaler` adapts it for a network's inputs, and
`LearnedScale` for the Gaussian visible units of a Boltzmann machine.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array, devices
from minigrad.data.rows import ColumnStatistics, column_statistics


class Standardizer(nn.Module):
    """z = (x − mean) / scale along the last axis. It is the identity until `measure` is called.

    A density over z gives one over x: log p(x) = log p(z) − Σ log scale. An array gives an array
    and a tensor gives a tensor, and NaN stays NaN.
    """

    def __init__(self, width: int, device: str | None = None, dtype: DTypeLike = np.float32):
        self.mean, self.scale = mg.zeros(width, dtype, device), mg.ones(width, dtype, device)

    def measure(self, rows: Array, together: bool = False) -> ColumnStatistics:
        """Set `mean` and `scale` to each column's mean and standard deviation, ignoring NaN.

        With `together` all columns share one scale, the square root of their mean variance. That
        suits pixels, of which some hardly vary. A scale that would be 0 is set to 1. Returns the
        statistics of the columns of `rows`.
        """
        columns = column_statistics(mg.raw(rows), len(self.mean))
        mean, variance = columns.mean, columns.variance.copy()
        rounding = np.finfo(self.mean.dtype).eps * np.abs(mean)
        variance[variance <= rounding**2] = 0  # variation within rounding error counts as none
        scale = np.sqrt(variance.mean(keepdims=True) if together else variance)
        self.mean.edit()[...] = devices.asarray(mean, self.mean.device)
        self.scale.edit()[...] = devices.asarray(np.where(scale > 0, scale, 1), self.mean.device)
        return columns

    def forward(self, x: Array) -> Array:
        return (x - mg.raw(self.mean)) / mg.raw(self.scale)

    def restore(self, z: Array) -> Array:
        """The inverse transformation: return standardised values `z` to the data's units."""
        return z * mg.raw(self.scale) + mg.raw(self.mean)

    @property
    def log_scale(self) -> Array:
        """log scale for each column. Its sum is the log-Jacobian, log p(z) − log p(x)."""
        return np.log(mg.raw(self.scale))


class InputScaler(Standardizer):
    """A `Standardizer` for a network's inputs, which does not magnify columns that seldom vary.

    Plain standardisation would turn a rare flag, or a pixel at an image's edge, into a huge input.
    """

    def adapt(self, rows: Array, keep_unit: bool = True, stretch: bool = True) -> None:
        """Standardise each column of `rows`, but limit its scaled range, max − min, to 8.

        Many correlated columns act as one large input. So the scaled columns are then shrunk by a
        common factor, until the standard deviation along every direction is at most 4.

        keep_unit: leave a column unchanged if its minimum is 0 and its maximum at most 1.
        stretch:   if False, columns get no scale of their own, only that common factor. Then
                   `keep_unit` applies only if every column qualifies.
        """
        columns = self.measure(rows)
        low, high = devices.asarray([columns.low, columns.high], self.mean.device, self.mean.dtype)
        mean, scale = self.mean.edit(), self.scale.edit()
        kept = (low == 0) & (high <= 1) & keep_unit  # the columns to leave as they are
        kept &= stretch | kept.all()  # without `stretch`, all of them or none
        mean[...] = np.where(kept, 0, mean)
        scale[...] = np.where(kept, 1, np.maximum(scale, high / 8 - low / 8) if stretch else 1)
        if not kept.all():
            # The standard deviation along the first principal component, from at most 250 rows.
            z = devices.asarray(self(rows[:: math.ceil(len(rows) / 250)]) * ~kept, "cpu")
            deviation = float(np.linalg.norm(z, 2)) / math.sqrt(len(z))
            scale[...] = np.where(kept, 1, scale * max(deviation / 4, 1))


_LEAST_LOG_STD = -3.0  # on a column with few distinct values, the likelihood would take σ to 0


class LearnedScale(Standardizer):
    """The learned standard deviation σ of Gaussian visible units, as the scale of their columns.

    A unit's state is v = (x − mean) / σ, which has variance 1 given the hidden units. So x has
    variance σ² given them, and log P(x) = log P(v) − Σ log σ. The samplers, annealing and the
    partition function see only v, so the gradient for σ needs no negative phase.

    σ is the column's measured standard deviation, `scale`, times the learned factor exp(`log_std`).
    `descend` keeps that factor at or above e⁻³, about 5%.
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
        """Σ log σ, the log-Jacobian log P(v) − log P(x), differentiable in `log_std`."""
        return (self.log_std + self.log_scale).sum()

    def descend(self, lr: float) -> None:
        """Take a step of SGD on `log_std`, apply its lower limit, and clear its gradient.

        The gradient is clipped to [−1, 1], because the curvature grows as 1/σ².
        """
        if self.log_std.grad is not None:
            step = lr * np.clip(mg.raw(self.log_std.grad), -1, 1)
            self.log_std.edit()[...] = np.maximum(mg.raw(self.log_std) - step, _LEAST_LOG_STD)
            self.log_std.grad = None
