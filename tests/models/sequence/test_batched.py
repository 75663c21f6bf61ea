"""Each batched strategy against its plain function. Given the same random numbers, they agree."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.models.sequence import batched, strategies
from tests.models.sequence.test_strategies import STRATEGIES, mask_of, random_model

PATTERNS = ["..xxx..", "xx.....", ".x..x.x"]
CASES = [
    (strategy, output)
    for strategy in STRATEGIES
    for output in ("categorical", "bernoulli", "gaussian")
    if output == "categorical" or strategy != "bayesian_mcmc"
    if (strategy, output) != ("gsn", "gaussian")  # whose batched form starts elsewhere
]


@pytest.fixture(autouse=True)
def plain_mcmc_start(monkeypatch):
    """The batched chains' own start is covered by the tests against enumeration."""
    monkeypatch.setattr(batched.BatchedBayesianMCMC, "start", lambda s: s.ancestral(s.owners))


def problem(strategy, output, pattern):
    """A model, a sequence as users give it, its mask, and its vectors without and with the gap."""
    model, missing, rng = random_model(strategy, output), mask_of(pattern), np.random.default_rng(0)
    sequence = {
        "categorical": rng.integers(3, size=7),
        "bernoulli": rng.integers(2, size=(7, 2)),
        "gaussian": rng.normal(size=(7, 2)),
    }[output]
    truth = model.distribution.to_vectors(sequence, np.float64)
    model.eval()
    return model, sequence, missing, truth, np.where(missing[:, None], np.nan, truth)


def plain_fill(strategy, model, holed, sweeps):
    if strategy == "nade":  # the batched form sorts by a uniform key for each step of the span
        gap = strategies.missing_steps(holed)
        keys = mg.random.current().uniform_like(holed[gap[0] : gap[-1] + 1, 0])
        return strategies.nade(model, holed, sorted(gap, key=lambda t: -keys[t - gap[0]]))
    if strategy in ("gsn", "bayesian_mcmc"):
        return getattr(strategies, strategy)(model, holed, sweeps)
    return getattr(strategies, strategy)(model, holed)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("strategy", "output"), CASES)
def test_fill_makes_the_plain_functions_draws(strategy, output, pattern):
    model, sequence, missing, _, holed = problem(strategy, output, pattern)
    for _ in range(4):
        state = model.rng.state
        (found,) = model.fill(sequence, missing, strategy=strategy, sweeps=2)
        model.rng.state = state
        with model.rng:
            expected = plain_fill(strategy, model, holed, sweeps=2)
        assert_allclose(found, model.distribution.from_vectors(expected))


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("strategy", "output"), CASES)
def test_scores_are_the_plain_scores(strategy, output, pattern):
    model, sequence, missing, truth, holed = problem(strategy, output, pattern)
    gap, state = strategies.missing_steps(holed), model.rng.state
    rule = strategies.posterior if strategy == "bayesian_mcmc" else strategies.predict
    if strategy == "nade":
        expected = strategies.nade_score(model, holed, truth)
    elif strategy in ("one_gram", "one_way"):
        expected = strategies.sweep_score(model, holed, truth, gap, partial(rule, model))
    else:  # the same six chains, one sweep before their end
        chains = model.fill(sequence, missing, 6, strategy=strategy, sweeps=2)
        chains = list(model.distribution.to_vectors(chains, np.float64))
        expected = strategies.chain_score(model, chains, truth, gap, partial(rule, model))
    model.rng.state = state
    found = model.gap_log_likelihood([sequence], [missing], 6, strategy=strategy, sweeps=3)
    assert_allclose(found, expected)
