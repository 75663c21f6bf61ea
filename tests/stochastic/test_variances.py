"""Each estimator's mean and variance, against its formula applied to every outcome by plain loops.

The gradients are those of the two logits of a `Problem`, in one layer or in two stacked ones.
"""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose
from scipy.special import expit, logit, logsumexp, softmax

import minigrad as mg
from minigrad import stochastic
from minigrad.stochastic.objective import Objective
from tests.stochastic.problems import THETA, Problem, finite_differences, problems

STATES = np.array(list(itertools.product([0.0, 1.0], repeat=2)))


class Formulas:
    """Each method yields (probability, gradient) for every outcome of one estimator."""

    def __init__(self, problem):
        self.t, self.depth = problem.theta, problem.depth
        self.link = self.t[2] * (problem.depth == 2)  # from the first unit to the second logit

    def f(self, h):
        return Problem.f(self.t, *h)

    def p(self, h):
        return expit([self.t[0], self.t[1] + self.link * h[0]])

    def chance(self, h):
        return np.where(h, self.p(h), 1 - self.p(h)).prod()

    def rule(self, factor):
        for h in STATES:
            g, k = finite_differences(self.f, h), factor(h, self.p(h))
            yield self.chance(h), [k[0] * (g[0] + self.link * k[1] * g[1]), k[1] * g[1]]

    def score(self, signal, m):
        for samples in itertools.product(STATES, repeat=m):
            signals = signal(np.array([self.f(h) for h in samples]))
            terms = [(h - self.p(h)) * s for h, s in zip(samples, signals, strict=True)]
            yield math.prod(map(self.chance, samples)), sum(terms)

    def muprop(self, m=1, log=False):
        def mean_field(shifts):
            first = expit(self.t[0]) + shifts[0]
            return np.array([first, self.p([first])[1] + shifts[1]])

        mean = mean_field([0, 0])
        slope = finite_differences(lambda shifts: self.f(mean_field(shifts)), np.zeros(2))
        for samples in itertools.product(STATES, repeat=m):
            values, total = [self.f(h) for h in samples], 0
            for h, value in zip(samples, values, strict=True):
                linear = slope * ((np.mean(samples, axis=0) if log else h) - mean)
                linear = linear.sum() if self.depth == 1 else linear  # layer by layer
                signal = (logsumexp(values, b=1 / m) if log else value) - self.f(mean) - linear
                p = self.p(h)
                total += (h - p) * signal / (1 if log else m) + p * (1 - p) * slope / m
            yield math.prod(map(self.chance, samples)), total

    def disarm(self):
        """One layer. A unit and its mirror image are both at the likelier value, or differ."""
        p = self.p([0])
        rare = np.minimum(p, 1 - p)
        for h, mirror in itertools.product(STATES, repeat=2):
            chance = np.where(h != mirror, rare, (1 - 2 * rare) * (h == (p > 0.5))).prod()
            yield chance, (self.f(h) - self.f(mirror)) * 0.5 * (h - mirror) * (1 - rare)


def others(f):
    return np.array([np.delete(f, i) for i in range(len(f))])


def criterion(f):
    return logsumexp(f, axis=-1) - math.log(f.shape[-1])


def swapped(f):
    return np.column_stack([others(f), others(f).mean(axis=1)])


LOG = {"log": True, "n_samples": 3}
CASES = [
    ("identity", {}, lambda x: x.rule(lambda h, p: [1, 1])),
    ("straight_through", {}, lambda x: x.rule(lambda h, p: p * (1 - p))),
    ("darn", {}, lambda x: x.rule(lambda h, p: p * (1 - p) / (2 * np.where(h, p, 1 - p)))),
    ("reinmax", {}, lambda x: x.rule(lambda h, p: abs(h - p) / 2)),
    ("reinforce", {}, lambda x: x.score(lambda f: f, 1)),
    ("reinforce", LOG, lambda x: x.score(lambda f: [criterion(f)] * 3, 3)),
    ("rloo", {"n_samples": 3}, lambda x: x.score(lambda f: (f - others(f).mean(1)) / 3, 3)),
    ("rloo", LOG, lambda x: x.score(lambda f: criterion(f) - criterion(others(f)), 3)),
    ("vimco", {}, lambda x: x.score(lambda f: (f - f[::-1]) / 2, 2)),
    ("vimco", LOG, lambda x: x.score(lambda f: criterion(f) - criterion(swapped(f)), 3)),
    ("importance_weighted", LOG, lambda x: x.score(softmax, 3)),
    ("centred", LOG, lambda x: x.score(lambda f: softmax(f) - 1 / 3, 3)),
    ("muprop", {}, Formulas.muprop),
    ("muprop", {"n_samples": 2}, lambda x: x.muprop(2)),
    ("muprop", {"n_samples": 2, "log": True}, lambda x: x.muprop(2, log=True)),
]


def check(report, outcomes):
    chances, gradients = map(np.array, zip(*outcomes, strict=True))
    mean = chances @ gradients
    assert report.exact
    assert_allclose(report.mean[:2], mean, atol=1e-7, err_msg="the mean")
    variance = chances @ (gradients - mean) ** 2
    assert_allclose(report.variance[:2], variance, 1e-6, 1e-8, err_msg="the variance")


@pytest.mark.parametrize(("name", "options", "formula"), CASES)
@pytest.mark.parametrize("depth", [1, 2])
def test_mean_and_variance(name, options, formula, depth):
    problem = Problem(THETA, depth)
    check(problem.audit(name, **options), formula(Formulas(problem)))


@settings(max_examples=10)
@given(problem=problems)
def test_muprop_disarm_and_exact_on_any_problem(problem):
    check(problem.audit("muprop"), Formulas(problem).muprop())
    assert not problem.audit("exact").variance.any()
    flat = Problem(problem.theta, 1)
    check(flat.audit("disarm"), Formulas(flat).disarm())


@pytest.mark.parametrize("baseline", ["average", "per_unit"])
def test_reinforce_with_a_learned_baseline(baseline):
    problem, estimator = Problem(THETA, 1), stochastic.Reinforce(baseline)
    network = problem.network(mg.tensor(THETA, requires_grad=True))
    stochastic.network_expectation(network, estimator, n_samples=50)
    ((total, weight),) = (average.numpy() for average in estimator.averages.values())
    check(problem.audit(estimator), Formulas(problem).score(lambda f: [f[0] - total / weight], 1))


@pytest.mark.parametrize(("offset", "factor"), [(0, 1), (1, 1.01), (1, -1)])
def test_an_unbiased_muprop_with_an_inflated_variance_is_rejected(offset, factor):
    class Inflated(stochastic.MuProp):
        def _tangent(self, objective):
            at_mean, means, slopes = super()._tangent(objective)
            return offset * at_mean, means, [factor * slope for slope in slopes]

    problem = Problem(THETA, 2)
    with pytest.raises(AssertionError, match="the variance"):
        check(problem.audit(Inflated()), Formulas(problem).muprop())


@pytest.mark.parametrize("name", ["arm", "gumbel", "gumbel_hard"])
def test_variance_under_continuous_noise(name):
    """Quadrature, for f = 1 + h³. At 5 standard errors a false alarm has probability 6e-7."""
    a, rows, u = 0.8, 100_000, (np.arange(200_000) + 0.5) / 200_000
    soft, p = expit(a + logit(u)), expit(a)
    expected = {
        "arm": (1.0 * (u < p) - (1 - u < p)) * (0.5 - u),
        "gumbel": 3 * soft**3 * (1 - soft),
        "gumbel_hard": 3 * np.round(soft) * soft * (1 - soft),
    }[name].var()
    logits = mg.tensor(np.full((rows, 1), a), requires_grad=True)
    stochastic.expectation(lambda h: 1 + h[..., 0] ** 3, logits, name).sum().backward()
    squares = (logits.grad.numpy() - logits.grad.numpy().mean()) ** 2
    margin = 5 * squares.std() / math.sqrt(rows)
    assert abs(squares.mean() - expected) < margin < abs(squares.mean() - 1.1 * expected)


@pytest.mark.parametrize("low", [-1e30, -np.inf])
def test_a_hopeless_sample_does_not_spoil_the_others_signals(low):
    values = np.array([low, 0.0, 1.0])
    signals = stochastic.VIMCO().signal(values, Objective(None, 3, log=True, categorical=False))
    assert_allclose(signals, criterion(values) - criterion(swapped(values)))
