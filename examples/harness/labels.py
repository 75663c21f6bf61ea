"""The semi-supervised examples' way of hiding labels."""

import numpy as np

from minigrad.arrays import Array


def keep_labels(labels: Array, count: int | None, seed: int) -> Array:
    """`labels` with all but `count` rows marked −1. Classes take turns, for balance."""
    hidden = np.full_like(labels, -1)
    known = np.random.default_rng(seed).permutation(len(labels))
    classes = labels.reshape(len(labels), -1)[known, 0]
    known, classes = known[classes >= 0], classes[classes >= 0]
    if count is not None and count > len(known):
        raise ValueError(f"{count} labels were asked for, but the data has {len(known)}")
    turns = np.empty(len(known), int)
    for label in np.unique(classes):
        turns[classes == label] = np.arange(np.sum(classes == label))
    kept = known[np.argsort(turns, kind="stable")[:count]]
    hidden[kept] = labels[kept]
    return hidden
