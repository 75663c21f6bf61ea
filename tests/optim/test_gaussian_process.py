import math

import numpy as np
import pytest

import minigrad as mg
from minigrad.optim.tuning import gaussian_process as gp
from minigrad.optim.tuning.ranges import Range, Space

RNG = np.random.default_rng(0)
X = RNG.random((25, 2))
Y = np.sin(7 * X[:, 0])
LOGS = np.log([0.3, 2.0, 1.5, 0.01])


def test_posterior_and_likelihood_match_scikit_learn():
    sk = pytest.importorskip("sklearn.gaussian_process")
    kernel = 1.5 * sk.kernels.Matern([0.3, 2.0], nu=2.5)
    theirs = sk.GaussianProcessRegressor(kernel, alpha=0.01 + 1e-6, optimizer=None).fit(X, Y)
    new = RNG.random((9, 2))
    ours = gp.GaussianProcess(X, Y, LOGS).predict(new)
    np.testing.assert_allclose(ours, theirs.predict(new, return_std=True), atol=1e-8)
    constant = len(X) / 2 * math.log(2 * math.pi)
    assert -gp.negative_log_likelihood(X, Y, LOGS) - constant == pytest.approx(
        theirs.log_marginal_likelihood_value_
    )


def test_the_likelihoods_gradient_is_right_even_with_coinciding_points():
    x, y = np.vstack([X[:6], X[:1]]), Y[:7]
    mg.gradcheck(lambda logs: gp.negative_log_likelihood(x, y, logs), LOGS, order=1)


def test_fitting_finds_the_axis_that_matters_and_the_noise():
    clean = np.exp(gp.fit_kernel(X, Y))
    assert clean[1] > 5 * clean[0]
    assert clean[-1] < 1e-3
    noise = 0.3 * np.random.default_rng(1).normal(size=25)
    assert 0.5 < np.exp(gp.fit_kernel(X, Y + noise)[-1]) / noise.var() < 2


def test_expected_improvement_matches_its_integral():
    means, stds, z = (
        np.array([0.0, 2.0, -1.0]),
        np.array([1, 0.7, 0.1]),
        np.linspace(-9, 9, 200_001),
    )
    gains = np.maximum(0.5 - means[:, None] - stds[:, None] * z, 0)
    integral = np.trapezoid(gains * np.exp(-z * z / 2), z) / math.sqrt(2 * math.pi)
    np.testing.assert_allclose(gp.expected_improvement(means, stds, 0.5), integral, rtol=1e-5)


def test_proposals_made_together_keep_apart():
    space, points = Space({"x": Range(0, 1), "y": Range(0, 1)}), X[:8]
    found = np.array(gp.propose(space, points, Y[:8], 3, mg.random.Generator(0)))
    distances = np.linalg.norm(found[:, None] - found, axis=-1)[np.triu_indices(3, 1)]
    assert distances.min() > 0.02
