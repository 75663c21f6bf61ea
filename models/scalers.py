"""Real-valued columns in any units, brought to mean 0 and variance 1 inside a model."""

import math

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array, devices
from minigrad.data.rows import ColumnStatistics, column_statistics

# ------------------------------------------------------------------------------------- standardizer


class Standardizer(nn.Module):
    """z = (x − mean) / scale along the last axis. It is the identity until `measure` is called.

    A model of z is a model of x, with log p(x) = log p(z) − Σ log scale. Raw arrays give raw
    arrays and tensors give tensors, and NaN stays NaN.
    """

    def __init__(self, width: int, device: str | None = None, dtype: DTypeLike = np.float32):
        self.mean, self.scale = mg.zeros(width, dtype, device), mg.ones(width, dtype, device)

    def measure(self, rows: Array, together: bool = False) -> ColumnStatistics:
        """Take each column's mean and standard deviation from `rows`, leaving out NaN.

        With `together` all columns share one scale, their root mean variance. That suits pixels,
        of which some hardly vary. A column that does not vary at all keeps the scale 1.
        """
        columns = column_statistics(mg.raw(rows), len(self.mean))
        mean, variance = columns.mean, columns.variance.copy()
        rounding = np.finfo(self.mean.dtype).eps * np.abs(mean)
        variance[variance <= rounding**2] = 0
        scale = np.sqrt(variance.mean(keepdims=True) if together else variance)
        self.mean.edit()[...] = devices.asarray(mean, self.mean.device)
        self.scale.edit()[...] = devices.asarray(np.where(scale > 0, scale, 1), self.mean.device)
        return columns

    def forward(self, x: Array) -> Array:
        return (x - mg.raw(self.mean)) / mg.raw(self.scale)

    def restore(self, z: Array) -> Array:
        """Standardised values in the data's units."""
        return z * mg.raw(self.scale) + mg.raw(self.mean)

    @property
    def log_scale(self) -> Array:
        """What each column takes from a log density, on the way back to the data's units."""
        return np.log(mg.raw(self.scale))


# ------------------------------------------------------------------------------------- input scaler
# The columns of a raw table, brought to the size that a network's first layer expects.


class InputScaler(Standardizer):
    """A `Standardizer` that does not blow up pixels, flags and other columns that seldom vary."""

    def adapt(self, rows: Array, keep_unit: bool = True, stretch: bool = True) -> None:
        """Standardise each column, but stretch none to a range of more than 8.

        With `keep_unit`, a column that runs from 0 to at most 1 stays as it is. Many columns that
        move together act as one large input, so they shrink until no direction's standard
        deviation is over 4. Without `stretch`, that is the only change of scale, and all share it.
        """
        columns = self.measure(rows)
        low, high = devices.asarray([columns.low, columns.high], self.mean.device, self.mean.dtype)
        mean, scale = self.mean.edit(), self.scale.edit()
        kept = (low == 0) & (high <= 1) & keep_unit
        kept &= stretch | kept.all()
        mean[...] = np.where(kept, 0, mean)
        scale[...] = np.where(kept, 1, np.maximum(scale, high / 8 - low / 8) if stretch else 1)
        if not kept.all():
            z = devices.asarray(self(rows[:: math.ceil(len(rows) / 250)]) * ~kept, "cpu")
            deviation = float(np.linalg.norm(z, 2)) / math.sqrt(len(z))
            scale[...] = np.where(kept, 1, scale * max(deviation / 4, 1))


# -------------------------------------------------------------------------------------------- scale
# How a Gaussian unit learns its variance: as the scale in which it reads its column.
#
# The unit's state is v = (x − mean) / σ, which has variance 1 given the hidden units. So x has
# variance σ², and log P(x) = log P(v) − Σ log σ. Samplers, annealing and Z see only v, and the
# gradient for σ needs no negative phase.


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
