import inspect

import numpy as np
import pytest

pytest.importorskip("sklearn")

from sklearn import neural_network
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from minigrad import data
from minigrad.models.energy.scikit_learn import BernoulliRBM


@pytest.mark.filterwarnings("ignore:X runs from")
@parametrize_with_checks([BernoulliRBM(3, n_iter=1, batch_size=50)])
def test_scikit_learn_s_own_checks(estimator, check):
    check(estimator)


def test_it_takes_the_place_of_scikit_learn_s_in_a_pipeline():
    images, labels = data.digits()
    rbm = BernoulliRBM(32, n_iter=10, batch_size=50, learning_rate=None, random_state=0)
    pipeline = make_pipeline(rbm, LogisticRegression(max_iter=300))
    assert pipeline.fit(images[:1400], labels[:1400]).score(images[1400:], labels[1400:]) > 0.8

    theirs = neural_network.BernoulliRBM()
    for name in ("components_", "intercept_hidden_", "intercept_visible_"):
        setattr(theirs, name, getattr(rbm, name))
    np.testing.assert_allclose(rbm.transform(images), theirs.transform(images), atol=1e-5)
    for name, parameter in inspect.signature(type(theirs)).parameters.items():
        assert inspect.signature(BernoulliRBM).parameters[name].default == parameter.default
    assert rbm.gibbs(images[0]).shape == (64,) and rbm.gibbs(images[:3]).dtype == bool
    assert rbm.get_feature_names_out()[-1] == "bernoullirbm31"


def test_partial_fit_keeps_learning():
    v, rbm, scores = data.digits()[0] > 0.5, BernoulliRBM(16, random_state=0), []
    for part in np.split(v[:1500], 3) * 2:
        scores.append(rbm.partial_fit(part).score_samples(v[1500:]).mean())
    assert scores[-1] > scores[0] + 1


def test_values_outside_the_unit_interval_are_clipped_with_a_warning():
    rbm = BernoulliRBM(2).fit(np.eye(2))
    with pytest.warns(UserWarning, match="clipped"):
        np.testing.assert_array_equal(rbm.transform([[-1, 2]]), rbm.transform([[0, 1]]))
