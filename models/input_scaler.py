"""The columns of a raw table, brought to the size that a network's first layer expects."""

import math

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.models.standardizer import Standardizer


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
