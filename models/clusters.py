"""Where a model's training data lies: the means of some clusters, and their shares of the rows.

A Markov chain seldom crosses from one mode to another, so its end depends on its start. Chains that
start from these clusters, in proportion, cover the data's modes with the data's weights.
"""

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad import nn
from minigrad.arrays import Array, HostArray, Operand, devices

MOST_CLUSTERS = 64
LEAST_ROWS = 5  # in a cluster, so that no mean gives a training row away
_MOST_ROWS = 5000  # that k-means looks at
_SMOOTHING = 0.01  # the chance of a bit that no row of a cluster has


class Clusters(nn.Module):
    """`means` is (64, width), in the data's units, and `shares` is (64,). Unused ones have share 0.

    There are more clusters than the data has modes, which does no harm: a mode is split in parts.
    """

    def __init__(self, width: int, device: str | None = None, dtype: DTypeLike = np.float32):
        self.shares = mg.zeros(MOST_CLUSTERS, dtype, device)
        self.means = mg.zeros((MOST_CLUSTERS, width), dtype, device)

    def measure(self, rows: Array, standardize: bool = False) -> None:
        """Cluster `rows`, which may hold NaN. Columns in different units need `standardize`.

        Fewer than five rows change nothing.
        """
        some = np.random.default_rng(0).permutation(len(rows))[:_MOST_ROWS]
        x = np.asarray(devices.asarray(mg.raw(rows)[np.sort(some)], "cpu"))
        if len(x) >= LEAST_ROWS:
            self.shares.edit()[...] = 0
            self.means.edit()[...] = 0
            shares, means = k_means(x, min(MOST_CLUSTERS, len(x) // LEAST_ROWS), standardize)
            self.shares.edit()[: len(shares)] = devices.asarray(shares, self.shares.device)
            self.means.edit()[: len(shares)] = devices.asarray(means, self.shares.device)

    @property
    def measured(self) -> bool:
        return bool(self.shares.numpy().any())

    def choose(self, rows: Array, variance: "Operand | None", otherwise: Array) -> Array:
        """For each of `rows`, the mean of a cluster that is drawn given its entries other than NaN.

        Within a cluster the columns are taken to be independent: Gaussian with that `variance`, or
        Bernoulli if it is None. If no clusters have been measured, the result is `otherwise`.
        """
        shares, means, known = mg.raw(self.shares), mg.raw(self.means), ~np.isnan(rows)
        # Either way, a column adds x·slope − intercept to the cluster's log-likelihood.
        if variance is None:
            on = (means + _SMOOTHING) / (1 + 2 * _SMOOTHING)
            slopes: Array = np.log(on / (1 - on))
            x, intercepts = rows, -mg.raw(np.log(1 - on))
        else:
            centre = shares @ means  # taken off, since a large offset would round the rest away
            x, slopes = rows - centre, (means - centre) / variance
            intercepts = slopes * (means - centre) / 2
        fit = np.where(known, x, 0) @ slopes.T - known.astype(x.dtype) @ intercepts.T
        logits = np.where(shares > 0, fit + np.log(np.maximum(shares, 1e-30)), -1e30)
        chosen = mg.random.current().categorical(mg.softmax(logits)) @ means
        return np.where(shares.any(), chosen, otherwise)

    def nearest(self, rows: Array, scale: Array) -> Array:
        """The number of each row's nearest cluster, with the columns in units of `scale`."""
        shares, means = mg.raw(self.shares), mg.raw(self.means)
        centre = shares @ means
        x, m = (rows - centre) / scale, (means - centre) / scale
        distances = np.where(shares > 0, (m * m).sum(axis=1) - 2 * x @ m.T, np.inf)
        numbers: Array = distances.argmin(axis=1)
        return numbers


def k_means(rows: HostArray, count: int, standardize: bool = False) -> tuple[HostArray, HostArray]:
    """The shares (k,) and means (k, width) of at most `count` clusters, each of five rows or more.

    It is Lloyd's algorithm from k-means++ seeds, which find small clusters that lie far out. NaN
    entries are left out of distances and means. It draws nothing from the current generator.
    """
    known = ~np.isnan(rows)
    whole, n_known = known.all(), np.maximum(known.sum(axis=0), 1)
    x = rows if whole else np.where(known, rows, 0)
    centre = (x.sum(axis=0, dtype=np.float64) / n_known).astype(rows.dtype)
    x = rows - centre if whole else np.where(known, rows - centre, 0)
    scale: HostArray | float = 1.0
    if standardize:
        spread = np.sqrt(np.square(x, dtype=np.float64).sum(axis=0) / n_known)
        x = x / (scale := np.where(spread > 0, spread, 1))
    x, mask = x.astype(np.float32, copy=False), known.astype(np.float32)
    lengths = np.einsum("ij,ij->i", x, x)[:, None]

    def distances(means: HostArray) -> HostArray:
        """Squared, from each row to each mean: (rows, k)."""
        own = (means * means).sum(axis=1) if whole else mask @ (means * means).T
        squares: HostArray = np.maximum(lengths - 2 * (x @ means.T) + own, 0)
        return squares

    seeds: list[int] = []
    rng, nearest = np.random.default_rng(0), np.full(len(x), np.inf)
    while len(seeds) < count and nearest.any():
        odds = np.cumsum(nearest if seeds else np.ones(len(x)))
        seeds.append(int(odds.searchsorted(rng.random() * odds[-1], side="right")))
        nearest = np.minimum(nearest, distances(x[seeds[-1:]])[:, 0])

    means = x[seeds]
    for _ in range(4):  # the clusters need only follow the modes, not be the best
        far = distances(means)
        labels = far.argmin(axis=1)
        sizes = np.bincount(labels, minlength=len(means))
        # Small clusters go one at a time, since two halves of a mode may make one that can stay.
        while len(small := np.flatnonzero((sizes > 0) & (sizes < min(LEAST_ROWS, len(x))))):
            smallest = small[sizes[small].argmin()]
            far[:, sizes == 0] = far[:, smallest] = np.inf
            labels[labels == smallest] = far[labels == smallest].argmin(axis=1)
            sizes = np.bincount(labels, minlength=len(means))
        members = (labels == np.flatnonzero(sizes)[:, None]).astype(np.float32)
        counts = members.sum(axis=1, keepdims=True) if whole else members @ mask
        means = members @ x / np.maximum(counts, 1)
    means = np.where(counts < min(2, len(x)), 0, means)  # or one row's own value would be kept
    return members.mean(axis=1), centre + scale * means
