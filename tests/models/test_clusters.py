"""The summary of the training data that models keep, and the denoisers' chains that start in it."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import softmax

import minigrad as mg
from minigrad import models
from minigrad.models.clusters import Clusters, k_means
from tests.models.mixtures import Mixture, counts, fits, nearest


def measured(rows, **options):
    clusters = Clusters(rows.shape[1], dtype=rows.dtype)
    clusters.measure(rows, **options)
    return clusters


def used(clusters):
    shares = clusters.shares.numpy()
    return shares[shares > 0], clusters.means.numpy()[shares > 0]


@given(st.integers(5, 80), st.integers(1, 4), st.integers(1, 20), st.booleans(), st.integers(0, 99))
def test_clusters_have_five_rows_and_average_to_the_mean(n, width, count, standardize, seed):
    rows = np.random.default_rng(seed).standard_t(2, (n, width))  # with outliers
    shares, means = k_means(rows, count, standardize)
    assert len(shares) <= count and shares.sum() == pytest.approx(1) and shares.min() * n > 4.99
    assert_allclose(shares @ means, rows.mean(axis=0), atol=1e-4)


@pytest.mark.parametrize("holes", [0, 0.3])
@pytest.mark.parametrize("kind", ["binary", "gaussian"])
def test_each_mode_has_its_share_of_the_clusters(kind, holes):
    data = Mixture(kind, [0.6, 0.25, 0.1, 0.03, 0.02], 40)
    rows = np.where(np.random.default_rng(1).random(data.rows.shape) < holes, np.nan, data.rows)
    shares, means = used(measured(rows))
    assert_allclose(np.bincount(nearest(means, data.centres), shares), data.shares, atol=1e-6)


def test_columns_in_other_units_and_far_from_zero_give_the_same_shares():
    data, unit, offset = Mixture("gaussian", [0.7, 0.2, 0.1], 2), np.array([1e6, 1e-3]), 1e10
    clusters = measured(data.rows * unit + offset, standardize=True)
    shares, means = used(clusters)
    labels = nearest((means - offset) / unit, data.centres)
    assert_allclose(np.bincount(labels, shares), data.shares, atol=1e-6)
    rows = data.rows * unit + offset
    chosen = clusters.choose(rows, np.square(unit / 2), rows * np.nan)
    assert_array_equal(nearest((chosen - offset) / unit, data.centres), data.labels)


def test_identical_rows_make_one_cluster():
    shares, means = used(measured(np.tile([3.0, 0.0], (50, 1)), standardize=True))
    assert (shares.tolist(), means.tolist()) == ([1], [[3, 0]])


def test_fewer_than_five_rows_make_no_cluster():
    clusters, rows = measured(np.eye(4)), np.full((2, 4), np.nan)
    assert not clusters.measured and not clusters.means.numpy().any()
    assert_array_equal(clusters.choose(rows, None, np.eye(2, 4)), np.eye(2, 4))


def test_a_further_fit_on_a_few_rows_keeps_the_clusters():
    rows = Mixture("binary", [0.8, 0.2], 10).rows
    dae = models.DAE(10, 2).fit(rows, epochs=0).fit(rows[:3], epochs=1)
    np.testing.assert_equal(dae.clusters.state_dict(), measured(rows).state_dict())


def test_a_value_that_one_row_of_a_cluster_has_is_not_given_away():
    rows = np.random.default_rng(0).normal(size=(300, 6))
    rows[np.random.default_rng(1).random(rows.shape) < 0.6] = np.nan
    means = used(measured(rows))[1]
    assert np.isfinite(means).all()
    assert np.isclose(means[:, None], rows, rtol=0, atol=1e-6).sum() < 3  # as by chance


def test_measuring_draws_nothing_from_the_current_generator():
    before = mg.random.current().state
    measured(np.eye(20))
    np.testing.assert_equal(mg.random.current().state, before)


@pytest.mark.parametrize("variance", [None, np.array([0.3, 9.0, 0.5])])
def test_a_cluster_is_chosen_by_bayes_rule(variance):
    """Each has a false alarm under 10⁻⁶, and rejects a choice by the shares alone."""
    shares, means = (
        np.array([0.6, 0.3, 0.1]),
        np.array([[0.2, 0, 0.7], [0.6, 1, 0.4], [0.9, 0, 0.1]]),
    )
    clusters, row = Clusters(3, dtype=np.float64), np.array([1, np.nan, 0])
    clusters.shares.edit()[:3], clusters.means.edit()[:3] = shares, means
    if variance is None:
        fit = stats.bernoulli((means + 0.01) / 1.02).logpmf(row)
    else:
        fit = stats.norm(means, np.sqrt(variance)).logpdf(row)
    rows = np.tile(row, (5000, 1))
    found = counts(clusters.choose(rows, variance, rows), means)
    assert fits(found, softmax(np.log(shares) + np.nansum(fit, axis=1)))
    assert not fits(found, shares)


@pytest.mark.parametrize(
    "new",
    [
        lambda: models.RBM(60, 4),
        lambda: models.RBM(60, 4, visible="gaussian"),
        lambda: models.DBN([60, 4, 3]),
        lambda: models.DBM([60, 4, 3]),
        lambda: models.BoltzmannMachine(60, 2),
        lambda: models.DAE(60, 4),
        lambda: models.GSN(60, [4], output="gaussian"),
    ],
)
def test_a_saved_model_holds_no_training_row(new):
    """Not even one that lies far from all the others. The search does find a row that is there."""
    rows = (np.random.default_rng(0).random((40, 60)) < 0.3).astype(np.float32)
    rows[0] = 1 - rows[1:].max(axis=0) * (np.arange(60) % 9 == 0)

    def holds_a_row(model):
        mg.save(model, stream := io.BytesIO())
        with np.load(io.BytesIO(stream.getvalue())) as file:
            flat = np.concatenate([file[k].ravel() for k in file if file[k].dtype.kind == "f"])
        windows = np.lib.stride_tricks.sliding_window_view(flat, 60)
        return any((np.abs(windows - row).max(axis=1) < 0.01).any() for row in rows)

    model = new().fit(rows, epochs=1)
    assert not holds_a_row(model)
    model.kept = rows[:1].copy()
    assert holds_a_row(model)


DENOISERS = {
    "dae": lambda width, output: models.DAE(width, 16, output=output, seed=0),
    "gsn": lambda width, output: models.GSN(width, [16, 8], output=output, seed=0),
}


@pytest.mark.parametrize(("kind", "output"), [("binary", "bernoulli"), ("gaussian", "gaussian")])
@pytest.mark.parametrize("name", DENOISERS)
def test_a_denoiser_gives_clusters_their_shares_and_chains_from_noise_do_not(name, kind, output):
    """With 1,000 rows, an error of 0.08 is 5 standard errors: a false alarm under 10⁻⁵."""
    data = Mixture(kind, [0.7, 0.2, 0.1], 30)
    model = DENOISERS[name](30, output).fit(data.rows, epochs=100)
    unknown = np.full((1000, 30), np.nan)
    assert data.error(model.sample(1000, steps=30)) < 0.08
    assert data.error(model.impute(unknown, steps=30)) < 0.08
    half = np.where(np.arange(30) < 15, data.rows, np.nan)
    assert (nearest(model.impute(half, steps=30), data.centres) == data.labels).mean() > 0.95
    model.clusters = Clusters(30)
    assert data.error(model.sample(1000, steps=30)) > 0.08


def test_samples_keep_the_shares_where_the_chains_drift_between_modes():
    """As above, a false alarm has a probability under 10⁻⁵."""
    data = Mixture("gaussian", [0.7, 0.2, 0.1], 2)
    model = DENOISERS["dae"](2, "gaussian").fit(data.rows, epochs=100)
    assert data.error(model.sample(1000)) < 0.08
    assert data.error(model.chain(data.rows, 200)[-1]) > 0.08
