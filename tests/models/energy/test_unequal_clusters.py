"""Default training on clusters of unequal size, and the RBM's sparse prior."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import models, nn
from minigrad.models.energy import fitting, gradients
from tests.models.mixtures import Mixture, nearest

slow = pytest.mark.slow


def scikit_learns(data):
    module = pytest.importorskip("minigrad.models.energy.scikit_learn", exc_type=ImportError)
    return module.BernoulliRBM(8, random_state=0).fit(data.rows).rbm_


FITTED = {
    "rbm": lambda d: models.RBM(d.width, 12, visible=d.visible, seed=0).fit(d.rows),
    "dbn": lambda d: models.DBN([d.width, 12, 6], visible=d.visible, seed=0).fit(d.rows),
    "dbm": lambda d: models.DBM([d.width, 12, 6], seed=0).fit(d.rows),
    "general": lambda d: models.BoltzmannMachine(d.width, 2, seed=0).fit(d.rows),
    "scikit-learn": scikit_learns,
}
THREE, SEVEN = [0.7, 0.2, 0.1], [0.4, 0.2, 0.15, 0.1, 0.05, 0.05, 0.05]


@pytest.mark.parametrize(
    ("name", "kind", "shares", "width"),
    [
        ("rbm", "binary", THREE, 36),
        ("rbm", "gaussian", THREE, 2),
        ("scikit-learn", "binary", [0.75, 0.25], 36),
        pytest.param("rbm", "binary", SEVEN, 60, marks=slow),
        pytest.param("rbm", "binary", [0.9, 0.1], 300, marks=slow),
        pytest.param("rbm", "categorical", THREE, 15, marks=slow),
        pytest.param("rbm", "gaussian", THREE, 12, marks=slow),
        pytest.param("dbn", "binary", THREE, 36, marks=slow),
        pytest.param("dbm", "binary", THREE, 36, marks=slow),
        pytest.param("general", "binary", THREE, 24, marks=slow),
    ],
)
def test_default_training_gives_each_cluster_its_share(name, kind, shares, width):
    """An error of 0.08 allows the fit 0.03, and 2,000 samples 4.5 standard errors: 10⁻⁵."""
    data = Mixture(kind, shares, width)
    samples = FITTED[name](data).sample(2000, steps=100)
    assert data.error(samples) < 0.08

    def spread(rows):
        return np.square(rows - data.centres[nearest(rows, data.centres)]).mean()

    if kind != "gaussian":  # whose default fit is too short to learn a cluster's width
        assert spread(samples) < 3 * spread(data.rows)  # so they lie in the clusters, not between


@slow
def test_a_long_fit_separates_gaussian_clusters_in_the_plane():
    """The true density has −2.25 nats a row, and one Gaussian has under −4."""
    data = Mixture("gaussian", THREE, 2)
    rbm = models.RBM(2, 12, visible="gaussian", seed=0).fit(data.rows, epochs=3000)
    assert rbm.log_likelihood(data.rows).mean() > -2.75
    assert data.error(rbm.sample(2000, steps=100)) < 0.08


def test_chains_that_do_not_hop_train_the_wrong_shares():
    data = Mixture("binary", THREE, 36)
    rbm = models.RBM(36, 12, seed=0).fit(data.rows, method="pcd")
    assert data.error(rbm.sample(2000, steps=100)) > 0.08


@pytest.mark.parametrize("doubled", [False, True])
def test_a_dbm_that_is_only_pretrained_knows_the_clusters(doubled):
    rows = Mixture("binary", THREE, 12, n=50).rows
    dbm = models.DBM([12, 3, 2]).pretrain(rows, epochs=1, doubled=doubled)
    expected = models.RBM(12, 1).fit(rows, epochs=0).clusters.state_dict()
    np.testing.assert_equal(dbm.clusters.state_dict(), expected)


def test_the_sparse_prior_adds_its_stated_gradient():
    weight = nn.Parameter(mg.tensor(np.array([[1.0, -9.0], [-3.0, 4.0], [0.0, 0.0]])))
    gradients.add_sparsity_gradient(weight, 0.5)
    assert weight.grad is None  # as a frozen weight's is
    weight.sum().backward()
    gradients.add_sparsity_gradient(weight, 0.5)
    expected = [[0.4 / 2, -1 / 10], [-0.4 / 4, 1 / 5], [0, 0]]
    np.testing.assert_allclose(weight.grad.numpy(), 1 + 0.5 * np.array(expected))


@pytest.mark.parametrize(
    ("visible", "n_rows", "options", "expected"),
    [
        ("binary", 50, {}, {0.002}),
        ("binary", 3000, {"method": "hopping"}, {0.001}),
        ("binary", 10_001, {}, set()),
        ("gaussian", 50, {}, set()),
        *[("binary", 50, {"method": method}, set()) for method in ("cd", "pcd", "tempering")],
        *[("binary", 50, own, set()) for own in ({"lr": 0.1}, {"weight_decay": 0.0})],
    ],
)
def test_only_a_default_fit_of_few_rows_has_the_prior(
    visible, n_rows, options, expected, monkeypatch
):
    strengths = set()
    monkeypatch.setattr(fitting, "add_sparsity_gradient", lambda w, size: strengths.add(size))
    rows = np.eye(2)[np.arange(n_rows) % 2]
    models.RBM(2, 2, visible=visible).fit(rows, epochs=1, batch_size=1000, **options)
    assert strengths == expected


@slow
def test_the_prior_helps_where_few_rows_show_few_true_correlations(monkeypatch):
    """Each of 20 bits has a noisy copy. The held-out likelihoods are exact."""
    rng = np.random.default_rng(0)
    bits = rng.random((2300, 20)) < 0.5
    rows = np.hstack([bits, bits ^ (rng.random(bits.shape) < 0.1)])

    def score():
        return models.RBM(40, 20, seed=0).fit(rows[:300]).log_likelihood(rows[300:]).mean()

    with_prior = score()
    monkeypatch.setattr(fitting, "default_sparsity", lambda n_rows: 0.0)
    assert with_prior > score() + 0.2


def test_a_refused_fit_leaves_the_sampler_as_it_was():
    rbm = models.RBM(2, 2)
    with pytest.raises(ValueError, match="momentum"):
        rbm.fit(np.eye(2), k=7, momentum=2)
    assert rbm.sampler.k == 1


def test_each_fit_takes_the_column_means_once_and_centres_on_them(monkeypatch):
    calls, real = [], fitting._column_means
    monkeypatch.setattr(fitting, "_column_means", lambda rows: calls.append(1) or real(rows))

    class OwnStart(models.RBM):
        def initialize(self, data):
            pass

    rows = np.tril(np.ones((4, 4)))
    for rbm in models.RBM(4, 2, seed=0), OwnStart(4, 2, seed=0):
        for data in rows, 1 - rows:  # a new machine, and then a trained one
            calls.clear()
            rbm.fit(data, epochs=1)
            assert len(calls) == 1
            np.testing.assert_allclose(rbm.offsets[0].numpy(), data.mean(axis=0))
