"""Samplers against enumeration. Each call of `follows` has a false-alarm rate under 10⁻⁷."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import minigrad as mg
from minigrad import Tensor, models
from minigrad.models.energy import partition, samplers
from minigrad.models.energy.dbm_fitting import Doubled
from minigrad.models.energy.samplers import CD, PCD, Hopping, ParallelTempering
from minigrad.models.energy.units import Binary, Gaussian
from tests.models.energy import oracle
from tests.models.energy.oracle import chain_distribution, draw, follows, tiny

N = 10_000
KINDS = [("rbm", [3, 2]), ("dbm", [3, 2, 2, 1]), ("general", [3, 2])]


@given(oracle.machines, st.sampled_from([0.0, 0.4, 1.0]))
def test_a_gibbs_step_leaves_the_distribution_invariant(model, beta):
    p = chain_distribution(model, beta)
    assert follows(model.path().transition(draw(p, N), beta), p)


@pytest.mark.parametrize(("kind", "sizes"), KINDS)
def test_chains_forget_where_they_began(kind, sizes):
    model = tiny(kind, sizes, seed=3, scale=1)
    p, start = oracle.visible_distribution(model), np.zeros((1, 3))
    assert follows(model.sample(N, steps=30, start=start), p)
    assert follows(model.sample(N, steps=30), p)
    assert not follows(model.sample(N, steps=1, start=start), p)
    # Hoeffding: a mean of N values in [0, 1] is 0.03 off with probability 3·10⁻⁸.
    means = model.sample(N, steps=30, means=True)
    assert 0 < means.min() < means.max() < 1
    np.testing.assert_allclose(means.mean(axis=0), p @ oracle.states(3), atol=0.03)


def test_a_dbm_sampler_with_no_top_down_input_is_rejected(monkeypatch):
    model, real = tiny("dbm", [3, 2, 2]), models.DBM._input

    def upward_only(self, level, layers):
        return real(self, level, {at: x for at, x in layers.items() if at < level or level == 0})

    p = chain_distribution(model)
    assert follows(model.path().transition(draw(p, N)), p)
    monkeypatch.setattr(models.DBM, "_input", upward_only)
    assert not follows(model.path().transition(draw(p, N)), p)


@pytest.mark.parametrize("method", ["cd", "pcd", "hopping", "tempering"])
def test_the_gibbs_step_that_runs_is_the_one_in_the_dbm_s_file(method):
    class Stuck(models.DBM):
        def _gibbs_step(self, x_even, beta, even, odd):
            raise NotImplementedError("this step ran")

    with pytest.raises(NotImplementedError, match="this step ran"):
        Stuck([3, 2, 2], seed=0).fit(oracle.states(3), method=method, pretrain=False, epochs=1)


def tempering_is_invariant(model, levels):
    exact = [chain_distribution(model, beta) for beta in np.linspace(0, 1, levels)]
    sampler = ParallelTempering(k=2, n_chains=N // 2, n_temperatures=levels)
    sampler.chains = Tensor(np.concatenate([draw(p, N // 2) for p in exact]))
    particles = sampler(model.path(), draw(exact[0], 1))
    ladder = np.split(sampler.chains.numpy(), levels)
    return follows(particles, exact[-1]) and all(map(follows, ladder, exact))


@settings(max_examples=12)
@given(oracle.machines, st.integers(2, 4))
def test_tempering_leaves_every_temperature_invariant(model, levels):
    assert tempering_is_invariant(model, levels)


def test_a_flipped_swap_sign_is_rejected(monkeypatch):
    real = samplers._log_ratio
    monkeypatch.setattr(samplers, "_log_ratio", lambda *args: -real(*args))
    assert not tempering_is_invariant(tiny("rbm", [3, 2]), 3)


def test_swap_rates_are_the_exact_acceptance_probabilities():
    model = tiny("rbm", [3, 2], scale=3)
    exact = [chain_distribution(model, beta) for beta in (0, 0.5, 1)]
    sampler = ParallelTempering(n_chains=N, n_temperatures=3)
    with pytest.raises(ValueError, match="before the sampler has run"):
        _ = sampler.swap_rates
    sampler.chains = Tensor(np.concatenate([draw(p, N) for p in exact]))
    for _ in range(2):
        sampler(model.path(), draw(exact[0], 1))
    pairs = [np.outer(exact[i], exact[i + 1]) for i in (0, 1)]
    expected = [np.minimum(pair, pair.T).sum() for pair in pairs]
    np.testing.assert_allclose(sampler.swap_rates, expected, atol=0.03)  # Hoeffding: 10⁻⁷


def test_tempering_crosses_between_modes_where_gibbs_sampling_cannot():
    rbm = models.RBM(4, 2)  # all on or all off, equally likely
    rbm.load_state_dict(
        {"weight": np.full((4, 2), 16), "visible_bias": [-16] * 4, "hidden_bias": [-32] * 2}
    )
    start = np.zeros((1, 4), np.float32)
    assert PCD(k=150, n_chains=200)(rbm.path(), start).mean() < 0.01
    assert 0.3 < ParallelTempering(k=150, n_chains=200)(rbm.path(), start).mean() < 0.7  # 10⁻⁷


@settings(max_examples=8)
@given(oracle.rbms | oracle.dbms)
def test_hopping_leaves_the_distribution_invariant_whatever_the_data(model):
    p, sampler = chain_distribution(model), Hopping(n_chains=N)
    sampler.chains = Tensor(draw(p, N))
    assert follows(sampler(model.path(), draw(p[::-1], 3)), p)


def test_hopping_weighs_modes_by_the_model_and_not_by_the_data():
    rbm = models.RBM(4, 2)  # all on or all off, equally likely
    rbm.load_state_dict(
        {"weight": np.full((4, 2), 16), "visible_bias": [-16] * 4, "hidden_bias": [-32] * 2}
    )
    rows, sampler = np.float32([[0] * 4] * 4 + [[1] * 4]), Hopping(n_chains=1000)
    ends = [sampler(rbm.path(), rows).mean() for _ in range(20)]
    assert 0.4 < ends[-1] < 0.6  # Hoeffding: 10⁻⁸


def gibbs_kernel(rbm):
    w, b, c = oracle.parameters(rbm).values()
    v, h = oracle.states(len(b)), oracle.states(len(c))
    return oracle.conditional(v @ w + c, h) @ oracle.conditional(h @ w.T + b, v)


@settings(max_examples=10)
@given(oracle.rbms)
def test_cd_takes_k_steps_and_its_bias_shrinks_to_nothing(rbm):
    kernel, exact = gibbs_kernel(rbm), oracle.visible_distribution(rbm)
    after = {k: np.linalg.matrix_power(kernel, k)[0] for k in (1, 2, 3, 10, 1000)}
    data = np.zeros((N, rbm.n_visible))
    assert all(follows(CD(k)(rbm.path(), data), after[k]) for k in (1, 3))

    # A gradient is an expectation of values in [0, 1], so total variation bounds its bias.
    distance = [np.abs(p - exact).sum() / 2 for p in after.values()]
    assert (np.diff(distance) < 1e-12).all()
    truth = oracle.exact_gradient(rbm, data[:1])
    for p, bound in zip(after.values(), distance, strict=True):
        energies = rbm.free_energy(mg.tensor(oracle.states(rbm.n_visible)))
        bias = oracle.flat_gradient(rbm, energies[0] - energies @ p) - truth
        assert np.abs(bias).max() < bound + 1e-8
    assert distance[-1] < 1e-6


def test_pcd_carries_on_from_its_own_chains():
    rbm, sampler = tiny("rbm", [3, 2], seed=3), PCD(k=1, n_chains=N)
    kernel = gibbs_kernel(rbm)
    assert follows(sampler(rbm.path(), np.zeros((7, 3))), kernel[0])
    second = sampler(rbm.path(), np.ones((7, 3)))
    assert follows(second, kernel[0] @ kernel)
    assert not follows(second, kernel[0]) and not follows(second, kernel[-1])


@pytest.mark.parametrize(("kind", "sizes"), KINDS)
def test_clamped_sampling_gives_the_conditional(kind, sizes):
    model = tiny(kind, sizes, scale=1)
    p = oracle.visible_distribution(model) * (oracle.states(3)[:, 1] == 1)
    p /= p.sum()
    data = np.tile([np.nan, 1, np.nan], (N // 2, 1))
    assert follows(model.impute(data, steps=20), p)
    means = model.impute(data[:1000], steps=20, means=True)  # two chains a row
    np.testing.assert_allclose(means.mean(axis=0), p @ oracle.states(3), atol=0.06)  # 10⁻⁵
    assert (means[:, 1] == 1).all() and np.isnan(data[:, 0]).all()


@pytest.mark.parametrize(
    ("units", "grid", "width"),
    [(Binary(), [0, 1], 1), (Doubled(), [0, 0.5, 1], 1), (Gaussian(), np.arange(-9, 9, 0.1), 0.1)],
)
def test_a_unit_type_is_consistent_with_its_own_density(units, grid, width):
    x, a = np.array(grid, float)[:, None], np.array([[0.7]])
    p = np.exp(units.log_prob(x, a)) * width
    assert p.sum() == pytest.approx(1)
    assert p @ x == pytest.approx(units.mean(a)[0])
    assert units.input_for(units.mean(a)) == pytest.approx(a, abs=0.01)
    drawn = units.sample(np.tile(a, (N, 1)))
    below = (drawn <= x.T + width / 2 * (width < 1)).mean(axis=0)
    assert np.abs(below - p.cumsum()).max() < 0.03  # Dvoretzky-Kiefer-Wolfowitz: 3·10⁻⁸


def test_a_unit_with_probability_0_or_1_obeys():
    a = np.tile(np.float32([-1000, 1000]), (N, 1))
    assert (Binary().sample(a) == [0, 1]).all()


class Well:
    """A user's own energy model: from N(0, 1) to exp(−2(x − 1)²), by Metropolis moves."""

    def log_density(self, x, beta):
        return -(1 - beta) * x[:, 0] ** 2 / 2 - beta * 2 * (x[:, 0] - 1) ** 2

    def transition(self, x, beta):
        rng = mg.random.current()
        new = x + rng.normal_like(x)
        gain = self.log_density(new, beta) - self.log_density(x, beta)
        return np.where((np.log(rng.uniform_like(gain)) < gain)[:, None], new, x)

    def sample_base(self, n_chains):
        return mg.random.current().normal((n_chains, 1), np.float64)

    def log_base_partition(self):
        return np.log(2 * np.pi) / 2


def test_samplers_and_estimators_work_on_an_energy_model_of_ones_own():
    x = ParallelTempering(k=40, n_chains=1000, n_temperatures=3)(Well(), np.zeros((1, 1)))
    assert stats.kstest(x[:, 0], stats.norm(1, 0.5).cdf).pvalue > 1e-7
    for estimate in partition.ais(Well(), 1000, 100), partition.reverse_ais(Well(), x, 100):
        assert abs(estimate - np.log(np.pi / 2) / 2) < 5.5 * estimate.stderr < 0.3  # about 10⁻⁷
