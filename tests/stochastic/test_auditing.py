import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import stochastic
from minigrad.stochastic.auditing import all_outcomes

P = 1 / (1 + np.exp(-0.3))


def affine(h):
    return 2 + 3 * h.sum(axis=-1)


class Doubled(stochastic.ScoreFunction):
    def signal(self, values, objective):
        return 2 * values


class Drawn(stochastic.Estimator):
    """REINFORCE from states that are drawn in some other way."""

    def __init__(self, uniform):
        self._uniform = uniform

    def estimate(self, objective):
        trace = objective.run(lambda _, units: 1.0 * (self._uniform(units) < units.p))
        signal = trace.values.data[..., None]
        return objective.result(trace, [(h - units.p) * signal for units, h in trace.layers])


def test_exact_figures_match_the_closed_form_on_each_device(device):
    report = stochastic.audit(affine, [0.3], "reinforce")
    truth = 3 * P * (1 - P)
    variance = P * (5 * (1 - P)) ** 2 + (1 - P) * (2 * P) ** 2 - truth**2
    assert (report.exact, report.runs, report.angle_margin) == (True, 2, 0)
    assert_allclose([report.gradient, report.mean, report.variance], [[truth], [truth], [variance]])
    assert "exact, over 2 outcomes" in str(report)
    criterion = stochastic.audit(affine, [0.3], "vimco", log=True, against="criterion")
    assert_allclose(criterion.bias, 0, atol=1e-14)


def test_a_users_estimator_is_enumerated_and_its_bias_found():
    report = stochastic.audit(affine, [[0.3], [-1.0]], Doubled())
    assert (report.exact, report.runs) == (True, 4)
    assert_allclose(report.bias, report.gradient)
    assert report.angle < 1e-10


def test_the_angle():
    report = stochastic.audit(lambda h: h.sum(axis=-1), [0.0, 50.0], "identity")
    assert report.angle == pytest.approx(45)
    assert np.isnan(stochastic.audit(lambda h: 0 * h[..., 0], [0.0], "identity").angle)


@pytest.mark.parametrize(
    "uniform",
    [lambda units: units.uniform(), lambda _, rng=np.random.default_rng(0): rng.random(1)],  # noqa: B008
)
def test_other_noise_is_sampled_and_never_called_exact(uniform):
    estimator = Drawn(lambda units: uniform(units))
    report = stochastic.audit(affine, [0.3], estimator, runs=400, confidence=1 - 1e-6)
    assert not report.exact
    assert abs(report.bias) < report.bias_margin  # false alarms: 1e-6
    assert "from 400 runs" in str(report)


def test_too_many_outcomes_are_sampled_within_margins_that_expose_a_bias():
    """At this confidence the two interval checks raise a false alarm with probability 2e-5."""
    options = {"n_samples": 10, "confidence": 1 - 1e-5, "runs": 500}
    fair, doubled = (
        stochastic.audit(affine, [0.3], e, **options) for e in ("reinforce", Doubled())
    )
    variance = stochastic.audit(affine, [0.3], "reinforce").variance / 10
    assert not fair.exact
    assert abs(fair.bias) < fair.bias_margin
    assert abs(fair.variance - variance) < fair.variance_margin < variance / 2
    assert doubled.bias > doubled.bias_margin
    assert_allclose(fair.bias_margin, 4.41717 * np.sqrt(fair.variance / 500), rtol=1e-5)


def test_a_seed_repeats_a_sampled_audit():
    first, second = (stochastic.audit(affine, [0.3], "arm", runs=100, seed=3) for _ in range(2))
    assert_array_equal(first.mean, second.mean)


@pytest.mark.parametrize(
    ("shape", "options"),
    [(40, {}), ((500, 20), {}), (10, {"log": True, "against": "criterion", "n_samples": 20})],
)
def test_a_large_problem_is_refused_before_it_allocates(shape, options):
    tracemalloc.start()
    with pytest.raises(ValueError, match="too large to enumerate"):
        stochastic.audit(affine, np.zeros(shape), "reinforce", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"against": "truth"}, "against must"),
        ({"runs": 1}, "runs ≥ 100"),
        ({"confidence": 95}, "confidence"),
        ({"runs": 10**9}, "can audit"),
        ({"n_samples": 1}, "with the others"),
        ({"logits": [np.nan]}, "not finite"),
        ({"f": lambda h: affine(stochastic.bernoulli(h))}, "random numbers of its own"),
    ],
)
def test_errors_say_why(options, message):
    with pytest.raises(ValueError, match=message):
        stochastic.audit(**{"f": affine, "logits": [0.3], "estimator": "rloo"} | options)


def test_an_audit_changes_nothing():
    weight = mg.tensor([0.3], requires_grad=True)
    logits, estimator = 2 * weight, stochastic.Reinforce("per_unit")
    with mg.no_grad():
        report = stochastic.network_audit(lambda draw: affine(draw(logits)), [weight], estimator)
    assert report.gradient[0] > 0
    assert weight.grad is None
    assert not estimator.averages


def test_outcomes_of_a_computation_whose_draws_depend_on_earlier_ones():
    def tosses_until_heads():
        coin = mg.random.current().bernoulli
        return next((n for n in (1, 2) if coin(np.array([0.25]))[0]), 3)

    results, chances = all_outcomes(tosses_until_heads, 10)
    assert dict(zip(results, chances, strict=True)) == {1: 1 / 4, 2: 3 / 16, 3: 9 / 16}
    assert all_outcomes(tosses_until_heads, 2) is None
