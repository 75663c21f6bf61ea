"""Machines with far-apart modes of unequal weight: samples, log Z and likelihoods."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp, softmax

import minigrad as mg
from minigrad import models
from minigrad.distributions import Categorical
from minigrad.models.energy import modes, partition
from minigrad.models.energy.partition import Estimate
from minigrad.models.energy.samplers import hop
from tests.models.energy import oracle
from tests.models.energy.oracle import follows, states, tiny
from tests.models.mixtures import counts, fits, nearest


class Planted:
    """A machine with a mode of each of the `shares`, and its exact distribution.

    The 12 visible units are in three groups. Hidden unit m stands for mode m, in which group m is
    on: the group's units and that one hold each other on, and the other hidden units off. A DBM's
    top layer is joined at random, and so are a general machine's visible units.
    """

    def __init__(self, kind, shares, seen, seed=0):
        count, rng = len(shares), np.random.default_rng(seed)
        self.centres = np.repeat(np.eye(3), 4, axis=1)[:count]
        sizes = [12, count, 1] if kind == "dbm" else [12, count]
        self.model = model = oracle.build(kind, sizes, seed=seed, dtype=np.float64)
        w = rng.normal(np.where(self.centres.T, 9, -6), 0.2)
        c = np.zeros(count)
        top, pairs = rng.normal(size=(count, 1)), np.triu(rng.normal(0, 0.1, (12, 12)), 1)
        for _ in range(3):  # the hidden biases are corrected until the modes have their shares
            if kind == "dbm":
                values = {"weights.0": w, "weights.1": top, "biases.0": np.full(12, -4.5)}
                values["biases.1"] = c - 8
            else:
                values = {"weight": w, "visible_bias": np.full(12, -4.5), "hidden_bias": c - 8}
                if kind == "general":
                    values["weight"] = np.block([[pairs, w], [np.zeros((count, 12 + count))]])
            model.load_state_dict(values, strict=False)
            self.p = oracle.visible_distribution(model)
            self.shares = np.bincount(nearest(states(12), self.centres), self.p)
            c = c + np.log(shares / self.shares)
        self.log_z = oracle.joint(model)[2]
        if seen:  # rows of every mode, but in equal shares, which are not the machine's
            self.model.fit(np.repeat(self.centres, 20, axis=0), epochs=1, lr=0)

    def fits(self, rows, given=None):
        """Whether `rows` have the shares of the modes, given the entries that are not NaN."""
        p = self.p if given is None else self.p * ~(np.abs(states(12) - given) == 1).any(axis=1)
        shares = np.bincount(nearest(states(12), self.centres), p / p.sum())
        return fits(counts(rows, self.centres), shares)


planted = st.builds(
    lambda kind, odds, seen, seed: Planted(kind, np.array(odds) / sum(odds), seen, seed),
    st.sampled_from(["rbm", "dbm", "general"]),
    st.lists(st.sampled_from([1, 3, 9, 20]), min_size=2, max_size=3, unique=True),
    st.booleans(),
    oracle.seeds,
)


def check_against_enumeration(case):
    """Each count has a false alarm under 10⁻⁶, and so has each estimate at 5 standard errors."""
    model = case.model
    assert case.fits(model.sample(500, steps=200))
    given = np.where(np.arange(12) == 8, 0, np.nan)  # which rules a third mode out
    assert case.fits(model.impute(np.tile(given, (200, 1)), steps=80), given)
    both = [model.log_partition(way, steps=300, n_chains=200) for way in ("ais", "reverse_ais")]
    assert all(abs(found - case.log_z) < 5 * found.stderr for found in both)
    assert min(found.stderr for found in both) < 0.06


@settings(max_examples=8)
@given(planted)
def test_samples_imputations_and_log_z_weigh_the_modes(case):
    check_against_enumeration(case)


@pytest.mark.slow
@settings(max_examples=60)
@given(planted)
def test_many_more_machines_weigh_their_modes(case):
    check_against_enumeration(case)


def test_chains_that_do_not_hop_are_rejected(monkeypatch):
    monkeypatch.setattr(modes, "hop", lambda path, x, inputs: x)
    case = Planted("rbm", np.array([0.8, 0.15, 0.05]), seen=True)
    assert not case.fits(case.model.sample(500, steps=200))


def wide_rbm(bits=120, share=0.85):
    """Rows nearly all 1 or nearly all 0, which it has seen. Returns it and its log Z."""
    rbm, w = models.RBM(bits, 1, seed=0, dtype=np.float64), 3.0
    rbm.fit(np.tile(np.arange(100)[:, None] < 100 * share, bits), epochs=0)
    odds = math.log(share / (1 - share))
    values = {"weight": np.full((bits, 1), 2 * w), "visible_bias": np.full(bits, -w)}
    rbm.load_state_dict(values | {"hidden_bias": [odds - bits * w]}, strict=False)
    return rbm, bits * math.log1p(math.exp(-w)) - math.log(1 - share)


def test_annealing_from_independent_units_misses_a_mode_that_the_default_finds():
    """The mode is worth 0.51 nats. A false alarm, at 5 standard errors, has probability 10⁻⁶."""
    rbm, log_z = wide_rbm(share=0.6)
    found = rbm.log_partition("ais", steps=500, n_chains=300)
    assert abs(found - log_z) < 5 * found.stderr < 0.2
    assert abs(rbm.log_partition("ais", steps=500, n_chains=300, base="independent") - log_z) > 0.2


def test_a_state_dict_is_enough_to_weigh_the_modes():
    twin = models.RBM(120, 1, seed=1)
    twin.load_state_dict(wide_rbm()[0].state_dict())
    assert fits(counts(twin.sample(500, steps=60), np.outer([1, 0], np.ones(120))), [0.85, 0.15])


# ------------------------------------------------------------------------------------- invariance


def hopped(path, x, clamped=None, times=3):
    """After hops to a few arbitrary components. Many chains must move, or nothing is tested."""
    inputs, start = np.random.default_rng(0).normal(size=(4, x.shape[1])), x
    for _ in range(times):
        x = hop(path, x, inputs, clamped)
    assert (x != start).any(axis=1).mean() > 0.02
    if clamped is not None:
        np.testing.assert_array_equal(x[clamped], start[clamped])
    return x


class Flat:
    """A path whose density is wrong: too flat."""

    def __init__(self, path):
        self.units, self.log_density = path.units, lambda x: 0.7 * path.log_density(x)


@pytest.mark.parametrize("clamp", [False, True])
@pytest.mark.parametrize(
    ("kind", "sizes"), [("rbm", [4, 2]), ("dbm", [2, 2, 2]), ("general", [2, 2])]
)
def test_a_hop_leaves_a_binary_machine_invariant(kind, sizes, clamp):
    """Each chain has its own mask. `follows` has a false alarm under 10⁻⁷."""
    model = tiny(kind, sizes, scale=1)
    p = oracle.chain_distribution(model)
    x = oracle.draw(p, 30_000)
    clamped = np.random.default_rng(1).random(x.shape) < 0.4 if clamp else None
    assert follows(hopped(model.path(), x, clamped), p)
    assert not follows(hopped(Flat(model.path()), x, clamped), p)


def categorical_rbm():
    """Groups of 2 and 3 units. Returns it, its six rows, and their probabilities."""
    rbm = models.RBM(5, 2, visible=Categorical([2, 3]), dtype=np.float64, seed=0)
    rbm.load_state_dict(oracle.parameters(tiny("rbm", [5, 2], scale=1)))
    rows = np.array([[*a, *b] for a in np.eye(2) for b in np.eye(3)])
    w, b, c = (oracle.parameters(rbm)[k] for k in ("weight", "visible_bias", "hidden_bias"))
    return rbm, rows, softmax(rows @ b + np.logaddexp(0, rows @ w + c).sum(axis=1))


@pytest.mark.parametrize("mask", [None, [1, 1, 0, 0, 0], [0, 0, 1, 1, 1]])
def test_a_hop_leaves_categorical_units_invariant(mask):
    """`fits` has a false alarm under 10⁻⁶."""
    rbm, rows, p = categorical_rbm()
    x = rows[np.random.default_rng(0).choice(6, 30_000, p=p)]
    clamped = mask and np.tile(np.array(mask, bool), (len(x), 1))
    assert fits(counts(hopped(rbm.path(), x, clamped), rows), p)
    assert not fits(counts(hopped(Flat(rbm.path()), x, clamped), rows), p)


@pytest.mark.parametrize("mask", [None, [1, 0]])
def test_a_hop_leaves_gaussian_units_invariant(mask):
    """The states are a mixture of 8 Gaussians. The Kolmogorov tests' false alarm is 3·10⁻⁶."""
    rbm, rng, h = oracle.gaussian_rbm(), np.random.default_rng(0), states(3)
    w, b, c = (oracle.parameters(rbm)[k] for k in ("weight", "visible_bias", "hidden_bias"))
    means = h @ w.T + b
    p = softmax(h @ c + (means**2).sum(axis=1) / 2)
    x = rng.normal(means[rng.choice(8, 30_000, p=p)])
    clamped = mask and np.tile(np.array(mask, bool), (len(x), 1))

    def p_value(x):
        directions = np.array([[0, 1], [0.6, 0.8], [0.6, -0.8]])
        ranks = [stats.norm.cdf((x @ d)[:, None] - means @ d) @ p for d in directions]
        return min(stats.kstest(u, "uniform").pvalue for u in ranks)

    assert p_value(hopped(rbm.path(), x, clamped)) > 1e-6
    assert p_value(hopped(Flat(rbm.path()), x, clamped)) < 1e-6


@pytest.mark.parametrize("beta", [0.0, 0.4, 1.0])
@pytest.mark.parametrize(
    ("kind", "sizes"), [("rbm", [3, 2]), ("dbm", [2, 2, 1]), ("general", [2, 1])]
)
def test_the_mixture_path_has_its_stated_density_and_keeps_to_it(kind, sizes, beta):
    """`fits` has a false alarm under 10⁻⁶, and rejects steps at another β."""
    model = tiny(kind, sizes)
    path = modes.MixturePath(model.path(), np.repeat(states(3)[[0, 3, 7]], [5, 10, 20], axis=0))
    y, p, log_z = oracle.joint(model)
    y = y[:, [0, 1, 4, 2, 3]] if kind == "dbm" else y  # the chains' units come first
    count = len(path.shares)
    log_q = np.log(path.shares) + np.log(oracle.conditional(path.inputs, y)).T
    log_p = beta * (np.log(p) + log_z - math.log(count))[:, None] + (1 - beta) * log_q
    log_p = np.concatenate(
        [logsumexp(log_p[oracle.codes(y[:, :3]) == i], axis=0) for i in range(8)]
    )
    every = np.array([[*x, *c] for x in states(3) for c in np.eye(count)])
    assert count > 1
    np.testing.assert_allclose(path.log_density(every, beta), log_p, atol=1e-6)

    def follows_it(x):
        cells = oracle.codes(x[:, :3]) * count + x[:, 3:].argmax(axis=1)
        return fits(np.bincount(cells, minlength=len(every)), softmax(log_p))

    def after_steps(at):
        return path.transition(path.transition(path.transition(x, at), at), at)

    x = every[np.random.default_rng(0).choice(len(every), 20_000, p=softmax(log_p))]
    assert follows_it(after_steps(beta))
    assert not follows_it(after_steps(0.0 if beta == 1 else 1.0))
    assert follows_it(path.sample_base(20_000)) == (beta == 0)
    assert follows_it(path.with_components(x[:, :3])) == (beta == 1)


# ------------------------------------------------------------------------- right, or an error


def estimates(forward, reverse, spread=0.0):
    chains = np.linspace(-spread, spread, 100)
    pairs = (forward, "ais"), (reverse, "reverse_ais")
    return tuple(Estimate.from_chains(chains + value, method) for value, method in pairs)


def confirmed(both_ways, efforts, bases=("modes",)):
    """`both_ways(base, steps, n_chains, earlier)` gives the pair of estimates."""
    runs = [lambda *args, way=way: both_ways(*args)[way] for way in (0, 1)]
    return modes.confirmed(*runs, efforts, bases)


def test_the_first_schedule_at_which_both_ways_agree_is_taken():
    runs = {10: estimates(5, 6), 20: estimates(5.5, 5.7), 30: None}
    found = confirmed(lambda _, steps, *__: runs[steps], [(steps, 100) for steps in runs])
    assert (found, *found.runs, found.stderr) == pytest.approx((5.6, 5.5, 5.7, 0.1))


def test_a_second_base_is_tried_before_a_longer_schedule():
    runs = {("modes", 10): estimates(3, 7), ("independent", 10): estimates(5.5, 5.7)}
    efforts, bases = [(10, 100), (20, 100)], ["modes", "independent"]
    found = confirmed(lambda base, steps, *_: runs[base, steps], efforts, bases)
    assert found.runs == runs["independent", 10]


def test_a_second_base_that_misses_a_mode_of_the_first_is_an_error():
    runs = {"modes": estimates(6.3, 9), "independent": estimates(5.5, 5.7)}
    with pytest.raises(RuntimeError, match=r"6\.300 .* 9\.000 .*'modes'.* 5\.500 .* 5\.700 .*"):
        confirmed(lambda base, *_: runs[base], [(10, 100)], list(runs))


def test_a_second_base_that_strands_some_reverse_chains_is_an_error():
    """A quarter of them have no weight, which moves the estimate by only log(4/3) = 0.29."""
    stranded = Estimate.from_chains(np.repeat([5.5, 25.5], [75, 25]), "reverse_ais")
    runs = {"modes": estimates(3, 7), "independent": (estimates(5.5, 0)[0], stranded)}
    with pytest.raises(RuntimeError, match=r"5\.500 .* 5\.788 .*'independent', which seems to"):
        confirmed(lambda base, *_: runs[base], [(10, 100)], list(runs))


@pytest.mark.parametrize(("gap_of_means", "steps_taken"), [(1.9, 10), (2.1, 20)])
def test_a_refused_second_base_leads_to_the_next_effort(gap_of_means, steps_taken):
    """One reverse chain in ten is stranded, so far off that the mean rises by `gap_of_means`."""
    chains = np.repeat([5.5, 5.5 + 10 * gap_of_means], [90, 10])
    doubtful = estimates(5.5, 0)[0], Estimate.from_chains(chains, "reverse_ais")
    runs = {10: {"modes": estimates(3, 7), "independent": doubtful}, 20: {"modes": estimates(6, 6)}}
    efforts, bases = [(10, 100), (20, 100)], ["modes", "independent"]
    found = confirmed(lambda base, steps, *_: runs[steps][base], efforts, bases)
    assert found.runs == (doubtful if steps_taken == 10 else runs[20]["modes"])


@pytest.mark.parametrize("refused", [False, True])
def test_runs_start_from_the_latest_forward_run_of_the_first_base(refused):
    """The second base's final states may lack a mode, so nothing starts from them."""
    given_earlier = []

    def disagreeing(base, steps, n_chains, earlier):
        given_earlier.append(earlier)
        forward = steps if base == "modes" else steps + (-3 if refused else 3)
        return estimates(forward, forward + 1)

    with pytest.raises(RuntimeError) as raised:
        confirmed(disagreeing, [(10, 100), (20, 100)], ["modes", "independent"])
    assert given_earlier == pytest.approx([None, None, 10, 10, 10, 10, 20, 20])
    assert ("seems to miss a mode" in str(raised.value)) == refused


@pytest.mark.parametrize("gap", [0.6, -0.6])
def test_estimates_that_disagree_are_an_error_with_both_figures(gap):
    with pytest.raises(RuntimeError, match=rf"20 steps .* 5\.000 .* {5 + gap:.3f} .* log_z="):
        confirmed(lambda *_: estimates(5, 5 + gap), [(10, 100), (20, 100)])


@pytest.mark.parametrize("uneven", [0, 1])
def test_estimates_that_agree_on_few_effective_chains_are_an_error(uneven):
    few = estimates(5, 5, spread=20)[uneven]
    pair = list(estimates(few, few))
    pair[uneven] = few
    with pytest.raises(RuntimeError, match="5 effective chains of 100"):
        confirmed(lambda *_: pair, [(10, 100)])


@pytest.mark.parametrize("poor_mixture", [False, True])
def test_a_default_log_z_is_confirmed_or_refused(monkeypatch, poor_mixture):
    """Three machines side by side, so that log Z is a sum. 0.15 is 5 standard errors: 10⁻⁶."""
    if poor_mixture:  # its runs have one effective chain, so independent units must serve
        annealed = partition.annealed

        def uneven(path, *args):
            x, log_w = annealed(path, *args)
            return x, log_w - 10 * np.arange(len(log_w)) * isinstance(path, modes.MixturePath)

        monkeypatch.setattr(partition, "annealed", uneven)
    part = tiny("rbm", [8, 8], scale=1)
    values = {name: np.tile(value, 3) for name, value in oracle.parameters(part).items()}
    whole = models.RBM(24, 24, seed=0)
    whole.load_state_dict(values | {"weight": np.kron(np.eye(3), part.weight.numpy())})
    found = whole.log_partition()
    assert found.stderr < 0.05 and [run.method for run in found.runs] == ["ais", "reverse_ais"]
    assert found.runs == pytest.approx([3 * oracle.joint(part)[2]] * 2, abs=0.15)
    whole.weight.edit()[...] *= 10
    with pytest.raises(RuntimeError, match=r"\(ais, .*\(reverse_ais, "):
        whole.log_partition(steps=2, base="independent")


def test_an_unknown_base_is_refused():
    with pytest.raises(ValueError, match="unknown base 'data'"):
        models.RBM(2, 2).log_partition(base="data")


def clamped_errors(model):
    """The errors of the likelihood and of its bound, on 10 copies of each row, averaged."""
    v, truth = np.tile(states(2), (10, 1)), np.log(oracle.visible_distribution(model))
    log_z = oracle.joint(model)[2]
    found = model.log_likelihood(v, log_z), model.lower_bound(v, log_z)
    return [values.reshape(10, 4).mean(axis=0) - truth for values in found]


LARGE = [("dbm", [2, 3, 11]), ("dbm", [2, 2, 11, 1]), ("general", [2, 11])]


@pytest.mark.parametrize(("kind", "sizes"), LARGE)
def test_too_many_hidden_units_to_enumerate_are_annealed(kind, sizes):
    """The promised 0.1 nats a row is 0.03 for a mean of 10, so 0.16 gives a false alarm of 10⁻⁶."""
    error, slack = clamped_errors(tiny(kind, sizes))
    assert np.abs(error).max() < 0.16 < -slack.min()


@pytest.mark.parametrize("kind", ["dbm", "general"])
def test_a_posterior_with_two_modes_counts_both(kind):
    """The hidden units are all on or all off. Mean field sees one case. False alarms as above."""
    model = tiny(kind, [2, 3, 11] if kind == "dbm" else [2, 11], scale=0.1)
    if kind == "dbm":
        model.weights[1].edit()[...] = 2
        model.biases[1].edit()[...], model.biases[2].edit()[...] = -11, -3
    else:
        model.weight.edit()[2:, 2:] = np.triu(np.full((11, 11), 1.5), 1)
        model.hidden_bias.edit()[...] = -7.5
    error, slack = clamped_errors(model)
    assert np.abs(error).max() < 0.16 and slack.min() < -0.4


def test_progress_is_shown_on_request_and_changes_nothing(capsys):
    pytest.importorskip("tqdm")

    def figures(progress):
        dbm = tiny("dbm", [2, 2, 11], scale=0.3)
        log_z = [dbm.log_partition(m, steps=5, progress=progress) for m in ("ais", "reverse_ais")]
        return [*log_z, *dbm.log_likelihood(states(2), progress=progress)], capsys.readouterr().err

    (quiet, nothing), (loud, bars) = figures(False), figures(True)
    assert quiet == loud and not nothing
    assert all(label in bars for label in ("\rAIS", "reverse AIS", "clamped AIS"))


@pytest.mark.parametrize("kind", ["dbm", "general"])
def test_the_estimators_run_on_every_device(kind, device):
    """0.5 nats is over 5 standard errors of either figure."""
    sizes = [2, 2, 11] if kind == "dbm" else [2, 11]
    model = oracle.build(kind, sizes, seed=0)
    mg.set_device("cpu")
    exact = tiny(kind, sizes, scale=0.2)
    mg.set_device(device)
    model.load_state_dict(oracle.parameters(exact))
    for method in ("ais", "reverse_ais"):
        log_z = model.log_partition(method, steps=5)
        assert log_z == pytest.approx(oracle.joint(exact)[2], abs=0.5)
    truth = np.log(oracle.visible_distribution(exact))
    np.testing.assert_allclose(model.log_likelihood(states(2), log_z), truth, atol=0.5)
