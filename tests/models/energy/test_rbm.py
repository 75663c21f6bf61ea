import numpy as np
import pytest
from hypothesis import given
from scipy.special import expit

import minigrad as mg
from minigrad import data, models
from minigrad.models.energy.samplers import CD, PCD
from tests.models.energy import oracle
from tests.models.energy.oracle import states, tiny


def zero_rbm(*sizes):
    rbm = models.RBM(*sizes)
    rbm.weight.edit()[...] = 0
    return rbm


def independent(rows):
    on = rows.mean(axis=0).clip(1e-6, 1 - 1e-6)
    return on @ np.log(on) + (1 - on) @ np.log(1 - on)


def test_the_first_things_that_a_user_tries():
    images, _ = data.digits()
    v = images > 0.5
    rbm = models.RBM(n_visible=64, n_hidden=16, seed=0)
    rbm.fit(v, epochs=20, batch_size=100, method="pcd", k=1)
    assert rbm.log_likelihood(v).mean() > independent(v) + 4
    exact = float(rbm.log_partition(method="exact"))
    assert float(rbm.log_partition(method="ais", steps=1000)) == pytest.approx(exact, abs=0.2)
    results = rbm.free_energy(v), rbm.transform(v), rbm.sample(5, steps=10), rbm.weight.numpy()
    assert [r.shape for r in results] == [(1797,), (1797, 16), (5, 64), (64, 16)]
    assert all(type(r) is np.ndarray and r.dtype == np.float32 for r in results)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "cd", "k": (1, 5)},
        {"method": "tempering", "n_chains": 20},
        {"method": "pcd", "gradient": "enhanced"},
        {"method": "pcd", "gradient": "plain", "momentum": 0.5, "weight_decay": 1e-4, "epochs": 50},
        {"batch_size": 10, "epochs": 2},
    ],
    ids=str,
)
def test_every_trainer_learns_with_no_tuning(options):
    v = data.digits()[0] > 0.5
    rbm = models.RBM(64, 8, seed=0).fit(v[:1400], **{"epochs": 12} | options)
    assert rbm.log_likelihood(v[1400:]).mean() > independent(v[1400:]) + 1.5


@given(oracle.rbms)
def test_the_gradient_is_the_closed_form(rbm):
    v = states(rbm.n_visible)[[0, -1, -1]]
    rbm.sampler = PCD(n_chains=5)
    found = oracle.flat_gradient(rbm, rbm.loss(v))
    w, _, c = oracle.parameters(rbm).values()

    def statistics(v):
        h = expit(v @ w + c)
        return np.r_[(v.T @ h).ravel() / len(v), v.mean(axis=0), h.mean(axis=0)]

    expected = statistics(rbm.sampler.chains.numpy()) - statistics(v)
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("method", ["cd", "pcd", "tempering"])
def test_the_gibbs_step_that_runs_is_the_one_in_the_rbm_s_file(method):
    class Stuck(models.RBM):
        def _gibbs_step(self, v, beta=1.0):
            return np.ones_like(v)

    rbm = Stuck(3, 2).fit(np.zeros((4, 3)), epochs=1, method=method)
    before = rbm.free_energy([[0, 0, 0], [1, 1, 1]])
    assert rbm.loss(np.zeros((4, 3))).item() == pytest.approx(before[0] - before[1])
    assert rbm.sample(5, steps=1).all()


def test_the_free_energy_does_not_overflow():
    rbm = zero_rbm(2, 1)
    rbm.weight.edit()[...] = 60
    assert rbm.free_energy(np.float32([[1, 1]])) == [-120]


@pytest.mark.parametrize("rows", [3, 1])
def test_chains_need_not_number_as_many_as_the_rows(rows):
    rbm = zero_rbm(3, 2)
    rbm.sampler = PCD(n_chains=10)
    rbm.loss(np.eye(3)[:rows]).backward()
    np.testing.assert_allclose(rbm.hidden_bias.grad.numpy(), 0, atol=1e-7)


def test_a_short_last_batch_leaves_a_zero_hidden_bias_alone():
    rbm = zero_rbm(3, 2)
    rbm.weight.requires_grad = False
    rbm.fit(np.eye(3), epochs=2, batch_size=2, method="pcd", n_chains=10)
    np.testing.assert_allclose(rbm.hidden_bias.numpy(), 0, atol=1e-7)
    assert rbm.sampler.chains.shape == (10, 3)


def test_the_scale_of_the_scores():
    rbm = zero_rbm(3, 2)
    assert rbm.log_partition() == pytest.approx(3.465736)
    assert rbm.log_partition("ais", steps=5) == pytest.approx(3.465736, abs=1e-5)
    assert rbm.pseudo_log_likelihood([[1, 0, 1]]) == pytest.approx(-2.079442)


def test_calls_draw_afresh_and_a_seed_repeats_them():
    def two_steps():
        rbm = models.RBM(40, 5, seed=3)
        return [rbm.sample(2, steps=1, start=np.ones((1, 40))) for _ in range(2)]

    first, second = two_steps()
    assert (first != second).any()
    np.testing.assert_array_equal(two_steps(), [first, second])


@given(oracle.rbms)
def test_pseudo_likelihood_and_transform_against_enumeration(rbm):
    n, p = rbm.n_visible, oracle.visible_distribution(rbm)
    expected = sum(np.log(p / (p + p[np.arange(2**n) ^ (1 << i)])) for i in range(n))
    np.testing.assert_allclose(rbm.pseudo_log_likelihood(states(n)), expected)
    x, joint, _ = oracle.joint(rbm)
    hidden = (joint[:, None] * x[:, n:]).reshape(2**n, -1, rbm.n_hidden).sum(axis=1) / p[:, None]
    np.testing.assert_allclose(rbm.transform(states(n)), hidden)


def test_mutual_information_finds_the_useless_units():
    rbm = models.RBM(1, 4)  # a copy of v, always on, a coin toss, and a copy that errs 1 time in 4
    noisy = np.log(3)
    parameters = {"weight": [[400, 0, 0, 2 * noisy]], "hidden_bias": [-200, 200, 0, -noisy]}
    rbm.load_state_dict(parameters, strict=False)
    np.testing.assert_allclose(rbm.mutual_information([[0], [1]]), [1, 0, 0, 0.188722], atol=1e-6)


def test_k_rises_during_training():
    rbm, seen = models.RBM(3, 2), []
    rbm.fit(np.eye(3), epochs=4, method="cd", k=(1, 9), stop=lambda _: seen.append(rbm.sampler.k))
    assert seen[:3] == [1, 3, 5]


def test_grey_levels_are_probabilities():
    seen = []

    class Spy(CD):
        def __call__(self, path, x):
            seen.append(x)
            return x

    models.RBM(1, 1).fit(np.full((5000, 1), 0.25), epochs=2, batch_size=5000, method=Spy())
    assert oracle.follows(np.concatenate(seen), np.array([0.75, 0.25]))
    assert (seen[0] != seen[1]).any()


def test_fit_keeps_parameters_and_chains_that_exist_already():
    rbm = tiny("rbm", [3, 2]).fit(np.eye(3), epochs=1)
    before, chains = oracle.parameters(rbm), rbm.sampler.chains
    rbm.fit(np.ones((2, 3)), epochs=0)
    np.testing.assert_equal(oracle.parameters(rbm), before)
    assert rbm.sampler.chains is chains
    assert rbm.offsets[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[0, 1, np.nan]], {}, "column 2 of data is all NaN"),
        ([[0, 1, 255]], {}, r"\[0, 1\]"),
        ([[0, 1]], {}, "width"),
        (np.zeros((0, 3)), {}, "empty"),
        (np.eye(3), {"method": "gibbs"}, "unknown method"),
        (np.eye(3), {"gradient": "natural"}, "unknown gradient"),
        (np.eye(3), {"k": 0}, "k must be"),
        (np.eye(3), {"k": (1, 2, 3)}, "k must be"),
        (np.eye(3), {"n_chains": 0}, "n_chains must be"),
        (np.eye(3), {"lr": -1}, "lr must not"),
        (np.eye(3), {"epochs": -1}, "epochs"),
        (np.eye(3), {"momentum": 1}, "momentum"),
    ],
)
def test_bad_input_is_refused_before_anything_changes(rows, options, message):
    rbm = models.RBM(3, 2)
    before = rbm.state_dict()
    with pytest.raises(ValueError, match=message):
        rbm.fit(rows, **options)
    np.testing.assert_equal(rbm.state_dict(), before)


def test_a_tensor_s_free_energy_is_differentiable():
    rbm = tiny("rbm", [3, 2])
    mg.gradcheck(rbm.free_energy, np.full((2, 3), 0.3), order=2)
