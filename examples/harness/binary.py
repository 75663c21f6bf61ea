"""What the examples on binary images share: the test rows and a baseline."""

import numpy as np

from minigrad.arrays import HostArray


def binarize(grey: HostArray) -> HostArray:
    """Pixels sampled from their grey levels, the same in every run so that runs can be compared."""
    return np.random.default_rng(0).random(grey.shape, np.float32) < grey


def independent_log_likelihood(train: HostArray, test: HostArray) -> float:
    """The baseline: mean log P(test row) if each pixel is on by itself, at its training rate."""
    on = (train.sum(axis=0, dtype=np.float64) + 1) / (len(train) + 2)
    seen = test.mean(axis=0)
    return float(seen @ np.log(on) + (1 - seen) @ np.log(1 - on))
