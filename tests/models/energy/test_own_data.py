"""Raw columns, missing values, categories, and the defaults on small data."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import minigrad as mg
from minigrad import data, models, optim
from minigrad.distributions import Categorical
from minigrad.models.energy.samplers import Hopping
from tests.models.energy import oracle
from tests.models.energy.oracle import states, tiny
from tests.models.energy.test_likelihood import dbn_distribution

BARS = np.unique(np.r_[np.repeat(states(3), 3, 1), np.tile(states(3), 3)], axis=0)  # 14, of 3x3


def clusters(n=500):
    """Two of them, in columns of very different units. Returns the true mean log density too."""
    rng, units = np.random.default_rng(0), np.array([1e3, 1, 1e-2, 5])
    x = (0.4 * rng.normal(size=(n, 4)) + rng.choice([-1, 1], (n, 1)) + 30) * units
    return x, -2 * np.log(2 * np.pi * np.e) - np.log(0.4 * units).sum() - np.log(2)


@pytest.mark.slow
def test_the_defaults_learn_from_few_rows():
    """The best is −2.64, and coin tosses score −6.24."""
    assert models.RBM(9, 9, seed=0).fit(BARS).log_likelihood(BARS).mean() > -3.5


@pytest.mark.slow
def test_long_training_keeps_every_mode_where_pcd_does_not():
    patterns = np.unique(np.r_[np.repeat(states(4), 4, 1), np.tile(states(4), 4)], axis=0)

    def score(**options):
        rbm = models.RBM(16, 16, seed=0).fit(np.tile(patterns, (34, 1)), epochs=300, **options)
        return rbm.log_likelihood(patterns).mean()

    assert score(method="pcd") < -5 and score() > -3.7


def test_a_large_deep_model_takes_five_gibbs_steps():
    samplers = [model.sampler for model in (models.DBM([600, 2, 2]), models.DBN([600, 2]).rbms[0])]
    assert [(type(sampler), sampler.k) for sampler in samplers] == [(Hopping, 5)] * 2
    assert models.RBM(600, 2).sampler.k == 1


@pytest.mark.slow
def test_a_new_dbm_is_pretrained_so_that_its_top_layer_responds():
    v = data.digits()[0][:1000] > 0.5

    def response(**options):
        dbm = models.DBM([64, 16, 10], seed=0).fit(v, epochs=20, **options)
        return dbm.transform(v).std(axis=0).mean()

    assert response(pretrain=False) < 0.1 < 0.2 < response()


@pytest.mark.parametrize("options", [{}, {"optimizer": lambda p: optim.Adam(p, 0.05)}])
def test_gaussian_units_learn_their_variance_on_raw_columns(options):
    """With the variance held at that of its column, the best is 2 nats below the truth."""
    x, truth = clusters()
    rbm = models.RBM(4, 2, visible="gaussian", seed=0).fit(x, epochs=100, **options)
    assert rbm.log_likelihood(x).mean() == pytest.approx(truth, abs=0.4)
    np.testing.assert_allclose(rbm.sample(500, steps=20).std(axis=0), x.std(axis=0), rtol=0.2)


def test_a_small_tight_cluster_keeps_its_share_in_samples_and_in_ais():
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], (500, 1), p=[0.2, 0.8]) + 0.1 * rng.normal(size=(500, 10))
    rbm = models.RBM(10, 8, visible="gaussian", seed=0).fit(x, epochs=120)
    assert 0.05 < (rbm.sample(100, steps=20).mean(axis=1) < 0).mean() < 0.45
    estimate = rbm.log_partition("ais", n_chains=300, steps=500)
    assert abs(estimate - rbm.log_partition()) < 5 * estimate.stderr < 1


def test_the_gradient_for_the_variance_is_that_of_the_likelihood():
    rbm, x = oracle.gaussian_rbm(), oracle.MEAN + oracle.SIGMA * [[1, -2], [0.5, 0.3]]
    (found,) = mg.gradients(rbm.loss(x), [rbm.scaler.log_std])
    before = rbm.log_likelihood(x).mean()
    rbm.scaler.log_std.edit()[1] += 1e-6
    assert found[1].item() == pytest.approx((before - rbm.log_likelihood(x).mean()) / 1e-6, 1e-4)


def test_a_constant_column_stops_at_the_floor_and_a_frozen_variance_stays():
    x = np.c_[np.full(50, 7.0), np.arange(50)]
    rbm = models.RBM(2, 2, visible="gaussian", seed=0)
    assert rbm.fit(x, epochs=100, lr=0.5, schedule=None).scaler.log_std.numpy()[0] == -3
    frozen = models.RBM(2, 2, visible="gaussian")
    frozen.scaler.requires_grad_(False)
    assert not frozen.fit(x, epochs=3).scaler.log_std.numpy().any()


@pytest.mark.parametrize("sizes", [[4, 2], [4, 2, 2]])
def test_a_gaussian_dbn_answers_in_the_data_s_units(sizes, device):
    x, units = clusters(20)[0], np.array([8, 0.25, 2, 1024])  # powers of 2 round alike

    def answers(x, units):
        dbn = models.DBN(sizes, visible="gaussian", seed=0).fit(x, epochs=3)
        net = dbn.to_classifier(2)
        np.testing.assert_allclose(net[:-1](x).numpy(), dbn.transform(x), rtol=1e-4)
        filled = dbn.impute(np.where(np.eye(20, 4), np.nan, x), steps=4, means=True)
        drawn = dbn.sample(3, steps=2, start=x)
        return dbn.log_likelihood(x) + np.log(units).sum(), filled / units, drawn / units

    for scaled, plain in zip(answers(x * units, units), answers(x, 1), strict=True):
        np.testing.assert_allclose(scaled, plain, rtol=1e-4)


def test_a_table_with_holes_is_fitted_and_filled():
    """Column means are off by one standard deviation, and the truth by 0.37."""
    x = clusters()[0]
    holes = np.random.default_rng(1).random(x.shape) < 0.2
    table = np.where(holes, np.nan, x)
    rbm = models.RBM(4, 2, visible="gaussian", seed=0).fit(table, epochs=60)
    filled = rbm.impute(table, steps=40, means=True)
    np.testing.assert_array_equal(filled[~holes], x[~holes])
    assert np.sqrt(np.mean(((filled - x) / x.std(axis=0))[holes] ** 2)) < 0.5


@pytest.mark.parametrize(("kind", "sizes"), [("general", [3, 0]), ("dbn", [3, 2, 3])])
def test_missing_bits_are_not_read_as_zeros_or_as_noise(kind, sizes):
    rng = np.random.default_rng(0)
    rows = np.where(rng.random((200, 3)) < 0.3, np.nan, rng.integers(0, 2, (200, 1)))
    model = oracle.build(kind, sizes, seed=0).fit(rows, epochs=150, method="cd")
    assert np.exp(model.log_likelihood([[0, 0, 0], [1, 1, 1]])).min() > 0.35  # the truth: ½


def test_the_conditional_mean_weighs_modes_that_gibbs_sampling_cannot_leave():
    rbm = models.RBM(4, 2, seed=0)  # all on or all off
    rbm.load_state_dict(
        {"weight": np.full((4, 2), 16), "visible_bias": [-16] * 4, "hidden_bias": [-31] * 2}
    )
    exact = np.exp(rbm.log_likelihood(states(4))) @ states(4)  # 0.88
    found = rbm.impute(np.full((1, 4), np.nan), steps=600, means=True)
    np.testing.assert_allclose(found[0], exact, atol=0.05)


@pytest.mark.parametrize("sizes", [[3, 2, 3], [3, 2, 2, 2]])
def test_a_dbn_imputes_from_its_own_conditional_and_not_its_lowest_rbm_s(sizes):
    dbn, rows = tiny("dbn", sizes, seed=2), np.tile([np.nan, 1, np.nan], (3000, 1))
    p = dbn_distribution(dbn) * states(3)[:, 1]
    p /= p.sum()
    assert oracle.follows(dbn.impute(rows, steps=60), p)
    assert not oracle.follows(dbn.rbms[0].impute(rows, steps=20), p)


def test_categorical_units_against_enumeration():
    """`follows` has a false-alarm rate under 10⁻⁷."""
    rbm = models.RBM(5, 2, visible=Categorical([2, 3]), dtype=np.float64, seed=0)
    rbm.load_state_dict(tiny("rbm", [5, 2], scale=1).state_dict())
    (w, b, c), h, v = oracle.parameters(rbm).values(), states(2), states(5)
    valid = (v[:, :2].sum(axis=1) == 1) & (v[:, 2:].sum(axis=1) == 1)
    p = softmax(np.where(valid, v @ b + logsumexp(v @ w @ h.T + h @ c, axis=1), -np.inf))
    np.testing.assert_allclose(np.exp(rbm.log_likelihood(v[valid])), p[valid])
    estimate = rbm.log_partition("ais", n_chains=2000, steps=10)
    assert abs(estimate - rbm.log_partition()) < 5 * estimate.stderr < 0.2
    assert oracle.follows(rbm.sample(5000, steps=20), p)
    filled = rbm.impute(np.tile([1, 0, np.nan, np.nan, np.nan], (3000, 1)), steps=12)
    assert oracle.follows(filled, p * v[:, 0] / (p @ v[:, 0]))


def test_categorical_units_learn_that_two_columns_agree(device, tmp_path):
    rows = np.tile(np.eye(3), (10, 2))
    rows[0, :3], rows[1, :3] = np.nan, [0.1, 0.8, 0.1]
    rbm = models.RBM(6, 3, visible=Categorical([3, 3]), seed=0).fit(rows, epochs=200, method="pcd")
    mg.save(rbm, tmp_path / "rbm.npz")
    assert mg.load(tmp_path / "rbm.npz").impute(rows[:1], steps=20, means=True)[0, 0] > 0.7


@pytest.mark.parametrize("group", [[1, 1, 0], [0, 0, 0], [1, 0, np.nan]])
def test_categorical_rows_must_be_one_hot(group):
    with pytest.raises(ValueError, match="group 1 of row 0 must sum to 1"):
        models.RBM(5, 2, visible=Categorical([2, 3])).impute([[0, 1, *group]])


def test_the_history_has_both_phases():
    (epoch,) = models.RBM(9, 2).fit(BARS, epochs=1).history
    assert epoch["positive_phase"] + epoch["negative_phase"] == pytest.approx(
        epoch["loss"], abs=1e-5
    )
