"""log Z, likelihoods and bounds against brute force."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from scipy.special import logsumexp, xlogy

import minigrad as mg
from minigrad import models
from minigrad.models.energy import partition
from minigrad.models.energy.partition import Estimate
from tests.models.energy import oracle
from tests.models.energy.oracle import states, tiny


@given(oracle.machines)
def test_exact_log_z_and_likelihood(model):
    log_z = model.log_partition()
    assert log_z == pytest.approx(oracle.joint(model)[2])
    assert (log_z.method, log_z.stderr, log_z.low, log_z.high) == ("exact", 0, log_z, log_z)
    found = model.log_likelihood(states(model.n_visible))
    np.testing.assert_allclose(np.exp(found), oracle.visible_distribution(model))


@settings(max_examples=10)
@given(oracle.rbms)
def test_the_exact_likelihood_gradient_equals_finite_differences(rbm):
    v = states(rbm.n_visible)[-2:]
    log_z = partition.log_sum_over_states(lambda x: -rbm.free_energy(mg.tensor(x)), rbm.n_visible)
    found = oracle.flat_gradient(rbm, rbm.free_energy(mg.tensor(v)).mean() + log_z)
    np.testing.assert_allclose(found, oracle.exact_gradient(rbm, v), atol=1e-7)


def test_enumeration_in_many_blocks():
    rbm = tiny("rbm", [10, 1])
    found = partition.log_sum_over_states(rbm.path().log_density, 10, width=300)
    assert found == pytest.approx(oracle.joint(rbm)[2])


def test_a_gpu_enumerates_the_default_rbm_in_one_block(gpu, monkeypatch):
    blocks, real = [], mg.logsumexp
    monkeypatch.setattr(mg, "logsumexp", lambda a, axis: blocks.append(a.shape) or real(a, axis))
    models.RBM(64, 16).log_partition()
    assert blocks == [(2**16,)]


def z_scores(model, steps):
    """How far each direction's estimate lies from the truth, in standard errors of Z or 1/Z."""
    path, truth = model.path(), oracle.joint(model)[2]
    forward = partition.ais(path, 20_000, steps)
    reverse = partition.reverse_ais(
        path, oracle.draw(oracle.chain_distribution(model), 20_000), steps
    )
    errors = np.expm1(truth - forward) / forward.stderr, np.expm1(reverse - truth) / reverse.stderr
    return np.abs(errors)


@settings(max_examples=15)
@given(oracle.machines)
def test_ais_is_unbiased_for_z_and_its_reverse_for_1_over_z(model):
    """However few the steps. By the normal approximation, a false alarm has probability 10⁻⁶."""
    assert z_scores(model, [0, 0.15, 0.3, 0.5, 0.7, 0.85, 1]).max() < 5


def test_ais_that_moves_before_it_weighs_is_rejected(monkeypatch):
    real = partition.annealed

    def hasty(path, x, betas, *options):
        return real(path, path.transition(x, betas[1]), betas, *options)

    monkeypatch.setattr(partition, "annealed", hasty)
    assert z_scores(tiny("rbm", [3, 3]), [0, 0.5, 1]).min() > 5


def test_single_chains_sandwich_log_z_and_more_steps_close_the_gap():
    rbm = tiny("rbm", [8, 6], scale=1)
    exact, gaps = rbm.log_partition("exact"), []
    for steps in (3, 100):  # each gap is over 6 standard errors wide
        below = rbm.log_partition("ais", n_chains=3000, steps=steps)
        start = oracle.draw(oracle.visible_distribution(rbm), 3000)
        above = rbm.log_partition("reverse_ais", n_chains=3000, steps=steps, start=start)
        assert below.chains.mean() < exact < above.chains.mean()
        gaps.append(above.chains.mean() - below.chains.mean())
    assert gaps[1] < gaps[0] / 5
    unaided = rbm.log_partition("reverse_ais", n_chains=200, steps=100)
    assert abs(unaided - exact) < 5 * unaided.stderr < 0.5


def test_an_estimate_s_error_bars():
    estimate = Estimate.from_chains(1000 + np.log([9, 10, 11.0]), "ais")
    error = 1 / 3**0.5
    expected = 1000 + np.log([10, 10 - 3 * error, 10 + 3 * error])
    np.testing.assert_allclose([estimate, estimate.low, estimate.high], expected, rtol=1e-12)
    assert (estimate.stderr, estimate.ess) == pytest.approx((error / 10, 900 / 302))
    assert str(estimate) == "1002.303 ± 0.058 (ais, 3 effective chains of 3)"
    assert vars(pickle.loads(pickle.dumps(estimate))).keys() == vars(estimate).keys()
    wild = Estimate.from_chains(np.log([1, 1 / 99]), "reverse_ais")
    assert (wild, wild.high) == (pytest.approx(-np.log(50)), np.inf)


def test_the_default_schedule_is_the_published_one():
    sizes = np.diff(partition.annealing_schedule(14500))
    np.testing.assert_allclose(sizes, np.repeat([1e-3, 1e-4, 1e-5], [500, 4000, 10000]))


def test_gaussian_visible_units_against_quadrature():
    rbm, mean, scale = oracle.gaussian_rbm(), oracle.MEAN, oracle.SIGMA
    axis = np.arange(-10, 10, 0.2)
    v = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    (w, b, c, _), h, grid = oracle.parameters(rbm).values(), states(3), mean + scale * v
    log_density = v @ b - (v**2).sum(axis=1) / 2 + logsumexp(v @ w @ h.T + h @ c, 1)
    np.testing.assert_allclose(rbm.free_energy(grid), np.log(scale).sum() - log_density)
    np.testing.assert_allclose(rbm.path().log_density(v), log_density)
    p = np.exp(rbm.log_likelihood(grid)) * np.prod(0.2 * scale)
    assert p.sum() == pytest.approx(1)
    estimate = rbm.log_partition("ais", n_chains=2000, steps=30)
    assert abs(estimate - rbm.log_partition()) < 5 * estimate.stderr < 0.1  # 10⁻⁶
    x = rbm.sample(4000, steps=40)
    assert (np.abs(x.mean(axis=0) - p @ grid) < 5 * x.std(axis=0) / 4000**0.5).all()


@given(oracle.dbms | oracle.general)
def test_mean_field_never_lowers_its_bound_which_lies_below_the_likelihood(model):
    v, log_z = states(model.n_visible), model.log_partition()
    bounds = [model.lower_bound(v, log_z, steps=steps) for steps in (1, 2, 3, 20)]
    assert (np.diff([*bounds, model.log_likelihood(v, log_z)], axis=0) > -1e-10).all()


@pytest.mark.parametrize(("kind", "sizes"), [("dbm", [2, 2, 2, 1]), ("general", [2, 3])])
def test_the_mean_field_bound_is_the_likelihood_less_a_divergence(kind, sizes):
    model, v = tiny(kind, sizes, scale=1), np.array([[1.0, 0.0]])
    means = np.hstack([model.transform(v, layer=i, steps=100) for i in range(1, len(sizes))])[0]
    x, p, _ = oracle.joint(model)
    rows = (x[:, :2] == v).all(axis=1)
    q = np.where(x[rows, 2:] == 1, means, 1 - means).prod(axis=1)
    expected = q @ np.log(p[rows]) - xlogy(q, q).sum()
    assert model.lower_bound(v, steps=100) == pytest.approx(expected)
    upper, bias = oracle.quadratic_form(model)  # and the means are a fixed point
    np.testing.assert_allclose(mg.sigmoid(np.r_[v[0], means] @ (upper + upper.T) + bias)[2:], means)


def dbn_distribution(dbn):
    p = oracle.visible_distribution(dbn.rbms[-1])
    for rbm in dbn.rbms[-2::-1]:
        w, b, c = oracle.parameters(rbm).values()
        p = p @ oracle.conditional(states(len(c)) @ w.T + b, states(len(b)))
    return p


@pytest.mark.parametrize("sizes", [[3, 2], [3, 2, 3], [2, 3, 2, 2]])
def test_a_dbn_s_likelihood_bound_and_samples(sizes):
    dbn, v = tiny("dbn", sizes, scale=1), states(sizes[0])
    p = dbn_distribution(dbn)
    np.testing.assert_allclose(np.exp(dbn.log_likelihood(v)), p)
    # The bound is a mean of random draws, so it gets 5 standard errors (false alarm: 10⁻⁶).
    bounds = dbn.lower_bound(np.tile(v, (2000, 1))).reshape(2000, -1)
    assert (bounds.mean(axis=0) < np.log(p) + 5 * bounds.std(axis=0) / 2000**0.5 + 1e-12).all()
    assert oracle.follows(dbn.sample(10_000, steps=30), p)
    means = dbn.sample(10_000, steps=30, start=v, means=True)
    assert 0 < means.min() < means.max() < 1
    np.testing.assert_allclose(means.mean(axis=0), p @ v, atol=0.03)  # Hoeffding: 10⁻⁷


def test_a_dbn_samples_every_layer_on_the_way_down():
    dbn = models.DBN([2, 1, 1, 1])  # both pixels copy a unit that is a coin toss
    dbn.rbms[0].load_state_dict({"weight": [[80], [80]], "visible_bias": [-40, -40]}, strict=False)
    v = dbn.sample(200, steps=1)
    assert (v[:, 0] == v[:, 1]).all() and 0 < v.mean() < 1


def test_importance_sampling_tightens_a_large_dbn_s_bound():
    dbn, v = tiny("dbn", [2, 11, 2], scale=0.3), np.repeat(states(2), 50, axis=0)
    exact = np.log(dbn_distribution(dbn)).mean()
    assert dbn.lower_bound(v).mean() < exact - 0.3
    assert dbn.log_likelihood(v, n_samples=300).mean() == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "exact"}, "enumerate 30 binary units.*limit is 26"),
        ({"method": "guess"}, "unknown method 'guess'"),
        ({"steps": 0}, "steps must be"),
        ({"steps": [0, 0.7, 0.3, 1]}, "rise from 0 to 1"),
        ({"steps": [0.5, 1]}, "rise from 0 to 1"),
        ({"n_chains": 0}, "n_chains must be"),
        ({"start": np.zeros((1, 40))}, "only method="),
    ],
)
def test_log_partition_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        models.RBM(40, 30).log_partition(**options)
