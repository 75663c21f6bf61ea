"""Every strategy against enumeration, on an alphabet of three symbols or a keyboard of two keys."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import minigrad as mg
from minigrad import models, nn
from minigrad.models.sequence import gaps

STRATEGIES = {
    "one_gram": models.OneGram,
    "one_way": models.OneWayRNN,
    "bayesian_mcmc": models.OneWayRNN,
    "gsn": models.BidirectionalRNN,
    "nade": models.BidirectionalNADE,
}
SEQUENCE = np.array([2, 0, 1, 1, 0, 2])
PATTERNS = ["..xx..", "xx....", "....xx", ".x..xx"]


def mask_of(pattern):
    return np.array([mark == "x" for mark in pattern])


def random_model(strategy, output="categorical", **options):
    """Large weights, so that every step depends on far ones."""
    sizes = [3 if output == "categorical" else 2] + [4] * (strategy != "one_gram")
    model = STRATEGIES[strategy](*sizes, output=output, seed=0, dtype=np.float64, **options)
    with mg.random.Generator(1):
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.5)
    return model


def fillings(sequence, missing, values=range(3)):
    choices = list(itertools.product(values, repeat=missing.sum()))
    filled = np.repeat(sequence[None], len(choices), axis=0)
    filled[:, missing] = choices
    return filled


def conditionals(model, sequences, **options):
    """P(x_t | what the model reads) as (sequences, T), from one pass over the whole sequences."""
    x = np.eye(3)[sequences.T]
    return (mg.softmax(model(x, **options)).numpy() * x).sum(axis=-1).T


def gibbs_limit(p, filled, missing):
    """The stationary distribution of left-to-right sweeps with the conditionals p."""
    sweep = np.eye(len(filled))
    for t in np.flatnonzero(missing):
        others = np.delete(filled, t, axis=1)
        sweep = sweep @ ((others[:, None] == others).all(axis=-1) * p[:, t])
    return np.linalg.matrix_power(sweep, 200)[0]


def enumerated(strategy, model, filled, missing):
    """The probability of each filling, by the strategy's definition."""
    if strategy == "nade":
        orders, total = list(itertools.permutations(np.flatnonzero(missing))), np.zeros(len(filled))
        for order in orders:
            hidden, product = np.repeat(missing[:, None], len(filled), axis=1), 1
            for t in order:
                product = product * conditionals(model, filled, missing=hidden)[:, t]
                hidden[t] = False
            total = total + product
        return total / len(orders)
    p = conditionals(model, filled)
    if strategy == "gsn":
        return gibbs_limit(p, filled, missing)
    joint = p.prod(axis=1) if strategy == "bayesian_mcmc" else p[:, missing].prod(axis=1)
    return joint / joint.sum() if strategy == "bayesian_mcmc" else joint


def scores(model, filled, missing, *args, **options):
    return np.exp(model.gap_log_likelihood(filled, [missing] * len(filled), *args, **options))


def assert_chains_match(found, exact, n_chains):
    """A chain's product lies in [0, 1], so its variance is below p(1 − p).

    At five such errors, a false alarm has a chance under 1e-5 for each filling.
    """
    assert (np.abs(found - exact) < 5 * np.sqrt(exact * (1 - exact) / n_chains)).all()


@pytest.mark.parametrize("pattern", [*PATTERNS, "xxxx.."])
@pytest.mark.parametrize("strategy", ["one_gram", "one_way", "nade"])
def test_exact_scores_match_enumeration_and_sum_to_one(strategy, pattern):
    options = {} if strategy == "one_gram" else {"cell": "lstm", "n_layers": 2, "n_readout": 3}
    model, missing = random_model(strategy, **options), mask_of(pattern)
    filled = fillings(SEQUENCE, missing)
    found = scores(model, filled, missing)
    assert_allclose(found, enumerated(strategy, model, filled, missing))
    assert_allclose(found.sum(), 1)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("strategy", ["gsn", "bayesian_mcmc"])
def test_chain_scores_match_enumeration_and_sum_to_one(strategy, pattern):
    model, missing = random_model(strategy), mask_of(pattern)
    filled = fillings(SEQUENCE, missing)
    found = scores(model, filled, missing, 400, strategy=strategy, sweeps=5)
    assert_chains_match(found, enumerated(strategy, model, filled, missing), 400)
    # Given the same chains, the scores sum to 1 exactly.
    total, state = 0, model.rng.state
    for x in filled:
        model.rng.state = state
        total += scores(model, [x], missing, 3, strategy=strategy, sweeps=2)
    assert_allclose(total, 1)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fill_draws_from_the_enumerated_distribution(strategy, device):
    """A χ² test with a false-alarm rate of 1e-4. It rejects the same model for another context."""
    model, missing, n = random_model(strategy), mask_of(".xx.x."), 6000
    filled = fillings(SEQUENCE, missing)
    drawn = model.fill(np.where(missing, -1, SEQUENCE), missing, n, strategy=strategy, sweeps=6)
    counts = (drawn[:, None] == filled).all(axis=-1).sum(axis=0)
    assert counts.sum() == n
    assert stats.chisquare(counts, n * enumerated(strategy, model, filled, missing)).pvalue > 1e-4
    if strategy != "one_gram":
        wrong = enumerated(strategy, model, fillings((SEQUENCE + 1) % 3, missing), missing)
        assert stats.chisquare(counts, n * wrong).pvalue < 1e-4


@pytest.mark.parametrize("strategy", ["gsn", "bayesian_mcmc"])
def test_chains_recover_a_markov_chains_posterior(strategy):
    """With the shortcut alone, log P(x_t | neighbours) is exactly linear in the neighbours."""
    transition = np.array([[0.7, 0.2, 0.1], [0.1, 0.5, 0.4], [0.3, 0.1, 0.6]])
    model, missing = random_model(strategy), mask_of("..xxx.")
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    weight = model.readout.direct.weight.edit()
    weight[:, 4:7] = np.log(transition).T
    if strategy == "gsn":
        weight[:, 11:] = np.log(transition)
    filled = fillings(SEQUENCE, missing)
    steps = transition[filled[:, :-1], filled[:, 1:]]
    posterior = steps.prod(axis=1) / steps.prod(axis=1).sum()
    found = scores(model, filled, missing, 1000, strategy=strategy, sweeps=8)
    assert_chains_match(found, posterior, 1000)
    with pytest.raises(AssertionError):  # what ignoring the right context would give
        assert_chains_match(steps[:, 1:4].prod(axis=1), posterior, 1000)


@pytest.mark.parametrize("strategy", ["one_gram", "one_way", "gsn", "nade"])
def test_rolls_with_empty_steps(strategy, device):
    """The scores sum to 1, and predict `fill` (χ², false-alarm rate about 1e-4)."""
    model, missing = random_model(strategy, "bernoulli"), mask_of(".xx.")
    roll, chords = np.array([[0, 0], [1, 0], [0, 0], [1, 1]]), [(0, 0), (0, 1), (1, 0), (1, 1)]
    filled = fillings(roll, missing, chords)
    p = scores(model, filled, missing, 1000, sweeps=3)
    assert_allclose(p.sum(), 1, atol=0.02 if strategy == "gsn" else 1e-12)
    drawn = model.fill(np.where(missing[:, None], np.nan, roll), missing, 1000, sweeps=3)
    counts = (drawn[:, None] == filled).all(axis=(2, 3)).sum(axis=0)
    assert stats.chisquare(counts, 1000 * p / p.sum()).pvalue > 1e-4


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_mixed_batch_scores_as_its_members_do_alone(strategy, device, monkeypatch):
    """The chains are exact for one missing step, so they get only such gaps."""
    model, patterns = random_model(strategy), ["x", "..x", "x....", "...", ".x....", "...x."]
    if strategy not in ("gsn", "bayesian_mcmc"):
        patterns += ["xx.", ".x.x", "..xx.."]
    sequences, masks = [SEQUENCE[: len(p)] for p in patterns], list(map(mask_of, patterns))
    together = model.gap_log_likelihood(sequences, masks, 2, strategy=strategy, sweeps=2)
    monkeypatch.setattr(gaps, "STEPS_AT_ONCE", 1)
    in_pieces = model.gap_log_likelihood(sequences, masks, 2, strategy=strategy, sweeps=2)
    assert_allclose(together, in_pieces)
    for score, x, missing in zip(together, sequences, masks, strict=True):
        filled = fillings(x, missing) if missing.any() else x[None]
        exact = enumerated(strategy, model, filled, missing)[(filled == x).all(axis=1)]
        assert_allclose(np.exp(score), exact)


@pytest.mark.parametrize("strategy", ["one_gram", "bayesian_mcmc", "gsn", "nade"])
def test_imputed_means_are_the_enumerated_marginals(strategy, device):
    """A one-way model's are its posterior's. The standard error is under 0.01, so 0.05 is safe."""
    model, missing = random_model(strategy), mask_of(".xx.x.")
    filled, holed = fillings(SEQUENCE, missing), np.where(missing, np.nan, SEQUENCE)
    expected = np.einsum(
        "f,ftd->td", enumerated(strategy, model, filled, missing), np.eye(3)[filled]
    )
    if strategy == "nade":  # each step's, when it is first in the order
        logits = model(np.eye(3)[SEQUENCE, None], missing=missing[:, None])
        expected[missing] = mg.softmax(logits).numpy()[missing, 0]
    assert_allclose(model.impute(holed, means=True, n_samples=6000, sweeps=5), expected, atol=0.05)
    assert (model.impute(holed) == filled).all(axis=1).any()


def test_a_single_missing_key_is_imputed_from_what_follows():
    model = random_model("one_way", "bernoulli")
    nn.init.constant_(model.readout.direct.weight, 1.0)
    roll = np.array([[0, 0], [np.nan, 0], [0, 0], [1, 1]])
    off, on = np.exp(model.log_likelihood([np.nan_to_num(roll, nan=key) for key in (0, 1)]))
    found = model.impute(roll, means=True, n_samples=6000)
    assert_allclose(found, np.nan_to_num(roll, nan=on / (on + off)), atol=0.05)  # over 5 errors
    assert (
        model.fill(np.nan_to_num(roll), mask_of(".x.."), 500)[:, 1, 0].mean() > found[1, 0] + 0.15
    )


def test_random_orders_approach_all_orders():
    model, missing = random_model("nade"), mask_of("xxxxxx")
    exact = scores(model, [SEQUENCE], missing, 720)
    assert_allclose(scores(model, [SEQUENCE], missing, 719), exact, rtol=0.15)
    assert scores(model, [SEQUENCE], missing, 1) != exact
    with pytest.raises(ValueError, match="too many"):
        scores(model, [np.zeros(1000, int)], np.ones(1000, bool))


@pytest.mark.parametrize("strategy", ["gsn", "nade"])
def test_the_context_is_read_once(strategy, monkeypatch):
    model, read = random_model(strategy), []
    forward = nn.GRU.forward
    monkeypatch.setattr(
        nn.GRU,
        "forward",
        lambda net, x, *rest: read.append(x[..., 0].size) or forward(net, x, *rest),
    )

    def steps_read(side):
        read.clear()
        model.fill(np.zeros(2 * side + 3, int), np.pad([True] * 3, side), 20)
        return sum(read)

    assert steps_read(100) - steps_read(10) == 2 * 90


def test_context_limits_what_is_read():
    model, missing = random_model("nade"), mask_of("..xx..")
    short = scores(model, [SEQUENCE[1:-1]], missing[1:-1])
    assert_array_equal(scores(model, [SEQUENCE], missing, context=1), short)
    assert scores(model, [SEQUENCE], missing) != short


def test_whole_sequences_follow_the_likelihood():
    """χ², with a false-alarm rate of 1e-4."""
    model, every = random_model("one_way"), fillings(SEQUENCE[:3], mask_of("xxx"))
    p = np.exp(model.log_likelihood(every))
    assert_allclose(p, conditionals(model, every).prod(axis=1))
    counts = (model.sample(4000, 3)[:, None] == every).all(axis=-1).sum(axis=0)
    assert stats.chisquare(counts, 4000 * p).pvalue > 1e-4
    assert stats.chisquare(counts).pvalue < 1e-4
