import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from minigrad.models import adjusted_mutual_information, top_k_error

metrics = pytest.importorskip("sklearn.metrics")


@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 4)), min_size=1, max_size=60))
@example([(0, 1)] * 5)
@example([(0, 0), (0, 1), (0, 1)])
@example([(0, 0), (1, 0), (1, 0)])
@example([(0, 2), (0, 2), (1, 0), (1, 0), (-1, 2)])
def test_ami_matches_scikit_learn(pairs):
    truth, found = np.array(pairs).T
    kept = truth >= 0
    (score,) = adjusted_mutual_information([truth], [found])
    if len(set(truth[kept])) == len(set(found[kept])) == kept.sum():
        assert score == 1  # 0/0, which scikit-learn leaves to rounding
    else:
        expected = metrics.adjusted_mutual_info_score(
            truth[kept], found[kept], average_method="max"
        )
        assert score == pytest.approx(expected, abs=1e-9)


def test_ami_scores_each_image_of_a_realistic_size():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=(3, 784))
    found = np.where(
        rng.random(truth.shape) < [[0], [0.5], [1]], 3 - truth, rng.integers(4, size=784)
    )
    pairs = zip(truth, found, strict=True)
    expected = [metrics.adjusted_mutual_info_score(*pair, average_method="max") for pair in pairs]
    np.testing.assert_allclose(adjusted_mutual_information(truth, found), expected, atol=1e-9)


def test_top_two_error():
    probabilities = [[0.1, 0.5, 0.3, 0.1]] * 5
    labels = [[2, 1], [1, 3], [0, 3], [1, 1], [2, 2]]
    assert top_k_error(probabilities, labels).tolist() == [0, 0.5, 1, 0, 1]
    assert top_k_error(probabilities[:2], [1, 2]).tolist() == [0, 1]


def test_mismatched_input_is_refused():
    with pytest.raises(ValueError, match="differ in shape"):
        adjusted_mutual_information([[0, 1]], [[0, 1, 1]])
    with pytest.raises(ValueError, match="label of row 0 is 2"):
        top_k_error([[0.5, 0.5]], [[0, 2]])
