"""Real-valued columns in any units, brought to mean 0 and variance 1 inside a model."""

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad import nn
from minigrad.arrays import Array, devices
from minigrad.data.rows import ColumnStatistics, column_statistics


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
