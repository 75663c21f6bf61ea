"""A summary of a model's training data by k-means, from which its Markov chains start.

A Markov chain seldom crosses from one mode to another, so where it ends depends on where it starts.
Chains that start from these clusters, in proportion to their sizes, cover the data's modes with the
data's weights.
"""

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad import nn
from minigrad.arrays import Array, HostArray, Operand, devices

MOST_CLUSTERS = 64
LEAST_ROWS = 5  # the smallest cluster, so that no stored mean reveals a training row
_MOST_ROWS = 5000  # k-means runs on a random subset of at most this many rows
_SMOOTHING = 0.01  # about the probability of a binary value that no row of the cluster has


class Clusters(nn.Module):
    """Up to 64 clusters of the training data.

    `means` is (64, width), in the data's units. `shares` is (64,): the fraction of the rows in each
    cluster, or 0 for an unused one. There are usually more clusters than the data has modes. That
    does no harm, since it only splits a mode into parts.
    """

    def __init__(self, width: int, device: str | None = None, dtype: DTypeLike = np.float32):
        self.shares = mg.zeros(MOST_CLUSTERS, dtype, device)
        self.means = mg.zeros((MOST_CLUSTERS, width), dtype, device)

    def measure(self, rows: Array, standardize: bool = False) -> None:
        """Cluster `rows`, which may hold NaN. Columns on different scales need `standardize`.

        With fewer than five rows, the stored clusters stay as they are.
        """
        subset = np.random.default_rng(0).permutation(len(rows))[:_MOST_ROWS]
        x = np.asarray(devices.asarray(mg.raw(rows)[np.sort(subset)], "cpu"))
        if len(x) >= LEAST_ROWS:
            self.shares.edit()[...] = 0
            self.means.edit()[...] = 0
            shares, means = k_means(x, min(MOST_CLUSTERS, len(x) // LEAST_ROWS), standardize)
            self.shares.edit()[: len(shares)] = devices.asarray(shares, self.shares.device)
            self.means.edit()[: len(shares)] = devices.asarray(means, self.shares.device)

    @property
    def measured(self) -> bool:
        """Whether any clusters are stored."""
        return bool(self.shares.numpy().any())

    def choose(self, rows: Array, variance: "Operand | None", otherwise: Array) -> Array:
        """For each row, draw a cluster given the row's entries that are not NaN. Return its mean.

        Within a cluster the columns are taken to be independent: Gaussian with that `variance`, or
        Bernoulli if it is None. The result is (rows, width). If no clusters have been measured, it
        is `otherwise`, broadcast to that shape.
        """
        shares, means, known = mg.raw(self.shares), mg.raw(self.means), ~np.isnan(rows)
        # For both distributions, a column adds x·slope − intercept to the cluster's log-likelihood.
        if variance is None:
            on = (means + _SMOOTHING) / (1 + 2 * _SMOOTHING)
            slopes: Array = np.log(on / (1 - on))
            x, intercepts = rows, -mg.raw(np.log(1 - on))
        else:
            centre = shares @ means  # subtracted, or a large mean would cause rounding errors
            x, slopes = rows - centre, (means - centre) / variance
            intercepts = slopes * (means - centre) / 2
        log_likelihoods = np.where(known, x, 0) @ slopes.T - known.astype(x.dtype) @ intercepts.T
        logits = np.where(shares > 0, log_likelihoods + np.log(np.maximum(shares, 1e-30)), -1e30)
        chosen = mg.random.current().categorical(mg.softmax(logits)) @ means
        return np.where(shares.any(), chosen, otherwise)

    def nearest(self, rows: Array, scale: Array) -> Array:
        """The index of each row's nearest cluster, with each column divided by its `scale`."""
        shares, means = mg.raw(self.shares), mg.raw(self.means)
        centre = shares @ means
        x, m = (rows - centre) / scale, (means - centre) / scale
        distances = np.where(shares > 0, (m * m).sum(axis=1) - 2 * x @ m.T, np.inf)
        numbers: Array = distances.argmin(axis=1)
        return numbers


def k_means(rows: HostArray, count: int, standardize: bool = False) -> tuple[HostArray, HostArray]:
    """Cluster `rows` into k ≤ `count` clusters of five rows or more.

    Returns the fraction of the rows in each cluster, (k,), and the means, (k, width). It is Lloyd's
    algorithm from k-means++ seeds, which find small outlying clusters. NaN entries are left out of
    distances and means. It has its own fixed seed, and draws nothing from the current generator.
    """
    # x is the rows, centred and perhaps scaled, with 0 in place of NaN.
    known = ~np.isnan(rows)
    complete, n_known = known.all(), np.maximum(known.sum(axis=0), 1)
    x = rows if complete else np.where(known, rows, 0)
    centre = (x.sum(axis=0, dtype=np.float64) / n_known).astype(rows.dtype)
    x = rows - centre if complete else np.where(known, rows - centre, 0)
    scale: HostArray | float = 1.0
    if standardize:
        spread = np.sqrt(np.square(x, dtype=np.float64).sum(axis=0) / n_known)
        x = x / (scale := np.where(spread > 0, spread, 1))
    x, mask = x.astype(np.float32, copy=False), known.astype(np.float32)
    row_norms = np.einsum("ij,ij->i", x, x)[:, None]

    def distances(means: HostArray) -> HostArray:
        """The squared distance from each row to each mean, over the known entries: (rows, k)."""
        mean_norms = (means * means).sum(axis=1) if complete else mask @ (means * means).T
        squares: HostArray = np.maximum(row_norms - 2 * (x @ means.T) + mean_norms, 0)
        return squares

    # k-means++: draw each seed in proportion to its squared distance from the nearest earlier one.
    seeds: list[int] = []
    rng, nearest = np.random.default_rng(0), np.full(len(x), np.inf)
    while len(seeds) < count and nearest.any():
        cumulative = np.cumsum(nearest if seeds else np.ones(len(x)))
        seeds.append(int(cumulative.searchsorted(rng.random() * cumulative[-1], side="right")))
        nearest = np.minimum(nearest, distances(x[seeds[-1:]])[:, 0])

    means = x[seeds]
    for _ in range(4):  # a few iterations do: the clusters need only follow the modes
        to_means = distances(means)
        labels = to_means.argmin(axis=1)
        sizes = np.bincount(labels, minlength=len(means))
        # Dissolve clusters that are too small. Take one at a time, since two halves of a mode may
        # merge into a cluster that is large enough.
        while len(small := np.flatnonzero((sizes > 0) & (sizes < min(LEAST_ROWS, len(x))))):
            smallest = small[sizes[small].argmin()]
            to_means[:, sizes == 0] = to_means[:, smallest] = np.inf
            labels[labels == smallest] = to_means[labels == smallest].argmin(axis=1)
            sizes = np.bincount(labels, minlength=len(means))
        members = (labels == np.flatnonzero(sizes)[:, None]).astype(np.float32)
        counts = members.sum(axis=1, keepdims=True) if complete else members @ mask
        means = members @ x / np.maximum(counts, 1)
    # Where only one row of a cluster knows a column, use the overall mean and not that row's value.
    means = np.where(counts < min(2, len(x)), 0, means)
    return members.mean(axis=1), centre + scale * means
