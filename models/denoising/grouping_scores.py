"""How Tagger is scored: its groupings, and its classes where a row has several objects."""

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import HostArray
from minigrad.data.checks import as_numbers, check_labels, check_rows, flatten


def adjusted_mutual_information(true_groups: ArrayLike, found_groups: ArrayLike) -> HostArray:
    """The AMI of each row's two groupings: 1 if they agree up to renaming, about 0 by chance.

    Both are rows or images of group numbers. Elements whose true group is −1 are left out.
    AMI = (I − E[I]) / (max(H₁, H₂) − E[I]), where E is over shuffles of one grouping (Vinh et al.
    2010). That is scikit-learn's score with `average_method="max"`, which is not its default.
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
    (_, first, a), (_, second, b) = (
        np.unique(groups, return_inverse=True, return_counts=True) for groups in (first, second)
    )
    n = len(first)
    if len(a) == len(b) and len(a) in (1, n):  # no shuffle could make them disagree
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
    """`labels` as (rows, objects). A vector means one object in each row."""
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
