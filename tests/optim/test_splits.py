import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad.optim import holdout_split, kfold_splits

LABELS = np.repeat(["cat", "dog", "eel"], [50, 30, 20])


@given(st.integers(2, 60), st.integers(2, 60), st.integers(0, 99))
def test_folds_partition_the_rows_evenly(n_rows, k, seed):
    folds = kfold_splits(n_rows, min(k, n_rows), seed=seed)
    assert sorted(np.concatenate([held for _, held in folds])) == list(range(n_rows))
    assert np.ptp([len(held) for _, held in folds]) <= 1
    assert all(sorted([*kept, *held]) == list(range(n_rows)) for kept, held in folds)


@pytest.mark.parametrize("fraction", [0.01, 0.33, 0.99])
def test_holdout_takes_that_fraction_and_the_seed_decides_which(fraction):
    kept, held = holdout_split(100, fraction)
    assert len(held) == round(100 * fraction)
    assert sorted([*kept, *held]) == list(range(100))
    assert list(held) == list(holdout_split(100, fraction)[1])
    assert list(held) != list(holdout_split(100, fraction, seed=1)[1])


def test_labels_keep_their_proportions():
    for _, held in [holdout_split(100, labels=LABELS), *kfold_splits(100, labels=LABELS)]:
        assert np.unique(LABELS[held], return_counts=True)[1].tolist() == [10, 6, 4]


def test_impossible_splits_are_refused():
    with pytest.raises(ValueError, match="empty"):
        holdout_split(2, 0.1)
    with pytest.raises(ValueError, match="k must be"):
        kfold_splits(3, 4)
    with pytest.raises(ValueError, match="labels must have shape"):
        kfold_splits(99, labels=LABELS)
