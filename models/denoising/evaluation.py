"""Scores for the denoising models: Parzen likelihoods, and Tagger's groups and classes."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad.arrays import Array, HostArray, devices
from minigrad.data.checks import as_numbers, check_labels, check_rows, flatten

_BLOCK = 2**21  # the number of distances held in memory at a time


def parzen_log_likelihood(centres: ArrayLike, x: ArrayLike, bandwidth: float) -> HostArray:
    """Score a model by its samples: each row's log density under a Parzen window, in nats.

        log p(x) = log meanᵢ exp(−‖x − cᵢ‖² / 2s²) − D·log(s√(2π))

    The cᵢ are the rows of `centres`, of shape (samples, D), and s is `bandwidth`. x is (rows, D),
    and the result is (rows,). The work is in float64 on the default device, in blocks of rows.

    In high dimensions this says much about blur and little about quality: binary centres score far
    below grey ones.
    """
    if not 0 < bandwidth < math.inf:
        raise ValueError(f"the bandwidth must be positive, got {bandwidth}")
    centres, x = _checked(centres, x)
    parts = [mg.logsumexp(d / (-2 * bandwidth**2), axis=1) for d in _distances(centres, x)]
    constant = math.log(len(centres)) + x.shape[1] * math.log(bandwidth * math.sqrt(2 * math.pi))
    return np.asarray(devices.asarray(np.concatenate(parts), "cpu") - constant)


def parzen_bandwidth(centres: ArrayLike, validation: ArrayLike) -> float:
    """The Parzen bandwidth s that maximises the likelihood of `validation`. Do not pass test data.

    With D columns, the derivative in s vanishes where D·s² is the mean squared distance to the
    centres, weighted by their responsibilities. Iterating that equation is EM, so no grid of
    bandwidths has to be given.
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
        if variance > (1 - 1e-3) * previous:  # converged: EM shrinks it monotonically
            break
    return math.sqrt(variance)


def _checked(centres: ArrayLike, x: ArrayLike) -> tuple[Array, Array]:
    """Check that `centres` and x are tables of one width, and return them as plain arrays."""
    centres = check_rows(mg.raw(centres), name="centres")
    return centres, check_rows(mg.raw(x), centres.shape[1])


def _distances(centres: Array, x: Array) -> Iterator[Array]:
    """Yield ‖x − c‖² = ‖x‖² − 2x·c + ‖c‖² in blocks of shape (some rows of x, all centres)."""
    centres = devices.asarray(centres)
    origin = centres.mean(axis=0, dtype=np.float64)  # centred, or the three terms would cancel
    centres = centres - origin
    lengths = np.einsum("ij,ij->i", centres, centres)
    step = max(1, _BLOCK // max(centres.shape))
    for start in range(0, len(x), step):
        rows = devices.asarray(x[start : start + step]) - origin
        squared = (-2 * rows) @ centres.T
        squared += lengths
        squared += np.sum(rows**2, axis=1, keepdims=True)
        yield np.maximum(squared, 0, out=squared)


def adjusted_mutual_information(true_groups: ArrayLike, found_groups: ArrayLike) -> HostArray:
    """Compare two groupings of each row's elements: 1 if equal up to renaming, about 0 by chance.

    Both arguments are rows or images of group numbers, and the result is (rows,). Elements whose
    true group is −1 are left out.

        AMI = (I − E[I]) / (max(H₁, H₂) − E[I])                                 (Vinh et al. 2010)

    I is the groupings' mutual information, H₁ and H₂ are their entropies, and E is over shuffles of
    one grouping. That is scikit-learn's score with `average_method="max"`, not its default.
    """
    truth, found = (
        check_rows(flatten(as_numbers(groups, name)), name=name)
        for name, groups in [("true_groups", true_groups), ("found_groups", found_groups)]
    )
    if truth.shape != found.shape:
        raise ValueError(f"the groupings differ in shape: {truth.shape} and {found.shape}")
    log_factorial = np.cumsum(np.log([1, *range(1, truth.shape[1] + 1)]))
    pairs = zip(truth, found, strict=True)
    return np.array([_ami(t[t >= 0], f[t >= 0], log_factorial) for t, f in pairs])


def _ami(first: HostArray, second: HostArray, log_factorial: HostArray) -> float:
    """The AMI of two vectors of group numbers. `log_factorial[k]` is log k!."""
    (_, first, a), (_, second, b) = (
        np.unique(groups, return_inverse=True, return_counts=True) for groups in (first, second)
    )
    n = len(first)
    if len(a) == len(b) and len(a) in (1, n):  # the formula gives 0/0, but they always agree
        return 1.0

    def log_choose(whole: HostArray | int, part: HostArray) -> HostArray:
        return np.asarray(log_factorial[whole] - log_factorial[part] - log_factorial[whole - part])

    def information(shared: HostArray, a: HostArray, b: HostArray) -> HostArray:
        """The term of I for two groups of sizes a and b that have `shared` elements in common."""
        return np.asarray(shared / n * np.log(n * np.maximum(shared, 1) / (a * b)))

    table = np.bincount(first * len(b) + second, minlength=len(a) * len(b)).reshape(len(a), -1)
    mutual = information(table, a[:, None], b).sum()
    expected = 0.0
    for size in a:  # after a shuffle, the overlap of two groups is hypergeometric
        shared, other = np.meshgrid(np.arange(1, size + 1), b)
        possible = (shared <= other) & (other - shared <= n - size)
        shared, other = shared[possible], other[possible]
        ways = log_choose(size, shared) + log_choose(n - size, other - shared)
        expected += np.exp(ways - log_choose(n, other)) @ information(shared, size, other)
    entropy = max(information(a, a, a).sum(), information(b, b, b).sum())
    return float((mutual - expected) / (entropy - expected))


def check_label_sets(
    labels: ArrayLike, n_rows: int, n_classes: int, allow_unlabelled: bool
) -> HostArray:
    """Check `labels` and return them as (rows, objects). A vector means one object in each row."""
    values = as_numbers(labels, "labels")
    columns = values.T if values.ndim == 2 and values.size else [values]
    checked = [
        check_labels(column, n_rows, n_classes, allow_unlabelled=allow_unlabelled)
        for column in columns
    ]
    return np.stack(checked, axis=1)


def top_k_error(probabilities: ArrayLike, labels: ArrayLike) -> HostArray:
    """For each row, the fraction of its labels that are not among its k most probable classes.

    `labels` is (rows, objects), and k is the number of different labels in the row. With two
    objects this is the top-2 error of Berglund (2017), Table 2.5, and with one the usual error.
    """
    probabilities = check_rows(probabilities, name="probabilities")
    n_rows, n_classes = probabilities.shape
    labels = check_label_sets(labels, n_rows, n_classes, allow_unlabelled=False)
    ranks = np.argsort(np.argsort(-probabilities, axis=1, kind="stable"), axis=1)
    k = 1 + np.count_nonzero(np.diff(np.sort(labels, axis=1), axis=1), axis=1)
    missed: HostArray = np.take_along_axis(ranks, labels, axis=1) >= k[:, None]
    return np.asarray(missed.mean(axis=1))
