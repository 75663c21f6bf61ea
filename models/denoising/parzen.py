"""Scoring a model that can only sample: put a Gaussian on each sample, and evaluate test data.

    log p(x) = log meanᵢ exp(−‖x − cᵢ‖² / 2s²) − D·log(s√(2π))

In high dimensions this says much about blur and little about quality: binary centres score far
below grey ones. The work is in float64 on the default device, a block of rows at a time.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import data
from minigrad.arrays import Array, HostArray, devices

_BLOCK = 2**21  # distances held at a time


def parzen_log_likelihood(centres: ArrayLike, x: ArrayLike, bandwidth: float) -> HostArray:
    """log p(x) in nats for each row of `x`, with s = `bandwidth` and the rows cᵢ of `centres`."""
    if not 0 < bandwidth < math.inf:
        raise ValueError(f"the bandwidth must be positive, got {bandwidth}")
    centres, x = _checked(centres, x)
    parts = [mg.logsumexp(d / (-2 * bandwidth**2), axis=1) for d in _distances(centres, x)]
    constant = math.log(len(centres)) + x.shape[1] * math.log(bandwidth * math.sqrt(2 * math.pi))
    return np.asarray(devices.asarray(np.concatenate(parts), "cpu") - constant)


def parzen_bandwidth(centres: ArrayLike, validation: ArrayLike) -> float:
    """The bandwidth that maximises the likelihood of `validation`. Keep test data out of it.

    The derivative in s vanishes where D·s² is the mean squared distance to the centres, weighted
    by their responsibilities. Iterating that equation is EM, so no grid or scale has to be given.
    """
    centres, x = _checked(centres, validation)
    variance = first = math.inf
    for _ in range(200):
        total = sum(
            np.sum(d * mg.softmax(d / (-2 * variance), axis=1)) for d in _distances(centres, x)
        )
        previous, variance = variance, float(total) / x.size
        first = variance if first == math.inf else first
        if variance <= 1e-12 * first:
            raise ValueError("every validation row is also a centre, so the best bandwidth is 0")
        if variance > (1 - 1e-3) * previous:  # from above, EM only ever shrinks it
            break
    return math.sqrt(variance)


def _checked(centres: ArrayLike, x: ArrayLike) -> tuple[Array, Array]:
    centres = data.check_rows(mg.raw(centres), name="centres")
    return centres, data.check_rows(mg.raw(x), centres.shape[1])


def _distances(centres: Array, x: Array) -> Iterator[Array]:
    """‖x − c‖² = ‖x‖² − 2x·c + ‖c‖², as (some rows, all centres) blocks."""
    centres = devices.asarray(centres)
    origin = centres.mean(axis=0, dtype=np.float64)  # far from it, the three terms would cancel
    centres = centres - origin
    lengths = np.einsum("ij,ij->i", centres, centres)
    step = max(1, _BLOCK // max(centres.shape))
    for start in range(0, len(x), step):
        rows = devices.asarray(x[start : start + step]) - origin
        squared = (-2 * rows) @ centres.T
        squared += lengths
        squared += np.sum(rows**2, axis=1, keepdims=True)
        yield np.maximum(squared, 0, out=squared)
