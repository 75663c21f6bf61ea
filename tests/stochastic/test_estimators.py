"""What each estimator's mean is, against finite differences and closed forms."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import minigrad as mg
from minigrad import stochastic
from minigrad.stochastic.auditing import all_outcomes
from minigrad.stochastic.estimators import Antithetic
from minigrad.stochastic.objective import Objective
from tests.stochastic.problems import THETA, Problem, finite_differences, numbers, problems

UNBIASED = ["reinforce", "reinforce_average", "reinforce_per_unit", "rloo", "vimco", "muprop"]
few = settings(max_examples=10)


def sigmoid(a):
    return 1 / (1 + np.exp(-a))


def warmed_up(name, problem, **options):
    """The estimator after a few calls, so that a learned baseline is not 0."""
    estimator = stochastic.get_estimator(name)
    network = problem.network(mg.tensor(problem.theta, requires_grad=True))
    for _ in range(3):
        stochastic.network_expectation(network, estimator, **options)
    return estimator


@pytest.mark.parametrize("name", [*UNBIASED, "disarm", "exact"])
@few
@given(problem=problems)
def test_unbiased_for_the_expectation(name, problem):
    report = problem.audit(warmed_up(name, problem))
    assert report.exact
    assert_allclose(report.mean, finite_differences(problem.expectation, problem.theta), atol=1e-7)


@pytest.mark.parametrize("name", [*UNBIASED, "disarm"])
@settings(max_examples=4)
@given(problem=problems)
def test_unbiased_for_the_two_sample_criterion(name, problem):
    options = {"log": True, "n_samples": 2}
    report = problem.audit(warmed_up(name, problem, **options), against="criterion", **options)
    truth = finite_differences(problem.criterion, problem.theta)
    assert report.exact
    assert_allclose([report.mean, report.gradient], [truth, truth], atol=1e-7)


@pytest.mark.parametrize("name", ["rloo", "vimco"])
def test_leave_one_out_rules_with_three_samples(name):
    problem = Problem(THETA, 2)
    truth = finite_differences(lambda t: problem.criterion(t, 3), problem.theta)
    report = problem.audit(name, log=True, n_samples=3)
    assert_allclose(report.mean, truth, atol=1e-7)
    assert report.variance[0] < problem.audit("reinforce", log=True, n_samples=3).variance[0] / 2


@given(values=numbers((4, 2), 200))
def test_leave_one_out_signals_match_their_definitions_when_one_sample_dominates(values):
    objective = Objective(None, 4, log=True, categorical=False)
    rloo, vimco = (e.signal(values, objective) for e in (stochastic.RLOO(), stochastic.VIMCO()))
    criterion = logsumexp(values, axis=0, b=1 / 4)
    for m in range(4):
        others = np.delete(values, m, axis=0)
        swapped = np.vstack([others, others.mean(axis=0)])
        assert_allclose(rloo[m], criterion - logsumexp(others, axis=0, b=1 / 3), atol=1e-10)
        assert_allclose(vimco[m], criterion - logsumexp(swapped, axis=0, b=1 / 4), atol=1e-10)


@few
@given(problem=problems)
def test_exact_log_expectation(problem):
    truth = finite_differences(problem.log_expectation, problem.theta)
    assert_allclose(problem.audit("exact", log=True).mean, truth, atol=1e-7)


def many_rows_z_score(estimator, problem, rows=40_000):
    """The largest error of the mean gradient, in standard errors. Each row has its own copy."""
    t = mg.tensor(np.tile(problem.theta, (rows, 1)), requires_grad=True)

    def network(draw):
        first = draw(t[:, :1])
        second = draw(t[:, 1:2] + (t[:, 2:3] * first if problem.depth == 2 else 0))
        return problem.f(t.T, first[..., 0], second[..., 0])

    stochastic.network_expectation(network, estimator).sum().backward()
    g = t.grad.numpy()
    error = g.mean(axis=0) - finite_differences(problem.expectation, problem.theta)
    return np.max(np.abs(error) / (g.std(axis=0) / math.sqrt(rows) + 1e-8))


@few
@given(problem=problems)
def test_arm_is_unbiased(problem):
    """5 standard errors on 7 entries of 10 problems: a false alarm has probability 4e-5."""
    assert many_rows_z_score("arm", problem) < 5


def test_that_check_rejects_a_wrong_mirror():
    class Unconditional(Antithetic):
        def mirror(self, units, h):
            u = units.uniform()  # not the noise that made h
            return (1 - u < units.p).astype(h.dtype), 0.5 - u

    assert many_rows_z_score(Unconditional(), Problem(THETA, 2)) > 20


def test_disarm_has_less_variance_than_arm():
    problem = Problem(THETA, 1)
    arm, disarm = problem.audit("arm", runs=500, seed=0), problem.audit("disarm")
    assert disarm.variance[0] < arm.variance[0] - arm.variance_margin[0]


@pytest.mark.parametrize("name", ["rloo", "disarm", "muprop", "exact"])
def test_nested_expectations_are_unbiased(name):
    problem = Problem(THETA, 2)

    def gradient():
        t = mg.tensor(THETA, requires_grad=True)

        def inner(first):
            logits = t[1] + t[2] * first
            return stochastic.expectation(
                lambda second: problem.f(t, first[..., 0], second[..., 0]), logits, name
            )

        stochastic.expectation(inner, t[:1], name).backward()
        return t.grad.numpy()

    results, chances = all_outcomes(gradient, 1000)
    truth = finite_differences(problem.expectation, problem.theta)
    assert_allclose(chances @ results, truth, atol=1e-7)


# ------------------------------------------------------------------------------ the known biases


@few
@given(a=numbers(1, 3), c=numbers(3))
def test_means_of_the_backward_rules_on_a_cubic(a, c):
    def f(h):
        return (c[0] * h + c[1] * h**2 + c[2] * h**3).sum(axis=-1)

    p, at_0, at_1 = sigmoid(a), c[0], c[0] + 2 * c[1] + 3 * c[2]
    mean_slope, trapezoid = (1 - p) * at_0 + p * at_1, (at_0 + at_1) / 2
    means = {
        "identity": mean_slope,
        "straight_through": p * (1 - p) * mean_slope,
        "darn": p * (1 - p) * trapezoid,
        "reinmax": p * (1 - p) * trapezoid,
    }
    for name, mean in means.items():
        report = stochastic.audit(f, a, name)
        assert_allclose(report.mean, mean, atol=1e-12)
        assert_allclose(report.bias, mean - p * (1 - p) * c.sum(), atol=1e-12)


def test_straight_through_can_point_the_wrong_way():
    report = stochastic.audit(lambda h: ((h - 0.4) ** 2).sum(axis=-1), [-2.0], "straight_through")
    assert report.angle == pytest.approx(180)


@pytest.mark.parametrize("hard", [False, True])
def test_gumbel_has_the_mean_that_quadrature_gives_and_not_the_true_one(hard):
    """5 standard errors: a false alarm has probability 6e-7. The true gradient is rejected."""
    a, temperature, rows = 0.8, 0.7, 100_000
    u = (np.arange(200_000) + 0.5) / 200_000
    soft = sigmoid((a + np.log(u / (1 - u))) / temperature)
    h = np.round(soft) if hard else soft
    expected = np.mean(3 * h**2 * soft * (1 - soft) / temperature)

    logits = mg.tensor(np.full(rows, a), requires_grad=True)
    (stochastic.bernoulli(logits, stochastic.Gumbel(temperature, hard)) ** 3).sum().backward()
    g = logits.grad.numpy()
    margin = 5 * g.std() / math.sqrt(rows)
    assert abs(g.mean() - expected) < margin < abs(g.mean() - sigmoid(a) * sigmoid(-a))


@pytest.mark.parametrize(
    ("m", "importance", "criterion"),
    [(1, 0, 0.475694), (2, 0.183344, 0.445606), (4, 0.280148, 0.388370), (8, 0.311471, 0.355659)],
)
def test_the_dissertations_unbiased_estimators_are_biased(m, importance, criterion):
    def log_likelihood(h):
        return np.log(0.1 + 0.6 * h[..., 0])

    def audit(estimator, **options):
        return stochastic.audit(log_likelihood, [0.3], estimator, n_samples=m, log=True, **options)

    for centre in (0, 1):
        estimator = stochastic.ImportanceWeighted(centre)
        estimator.min_samples = 1  # lift the refusal of M = 1, to see the reason for it
        report = audit(estimator)
        assert report.exact
        assert_allclose([report.mean, report.gradient], [[importance], [0.329855]], atol=5e-7)
    report = audit("vimco" if m > 1 else "reinforce", against="criterion")
    assert_allclose([report.mean, report.gradient], [[criterion]] * 2, atol=5e-7)


def test_centring_changes_only_the_variance():
    plain, centred = (
        Problem(THETA, 2).audit(name, log=True, n_samples=3)
        for name in ("importance_weighted", "centred")
    )
    assert_allclose(plain.mean, centred.mean, atol=1e-12)
    assert centred.variance[0] < plain.variance[0] / 2


# ------------------------------------------------------------------------------------- baselines


def test_baselines_reach_their_formulas_and_the_per_unit_one_is_best():
    """The averages are over 100,000 rows, so 0.03 is more than 6 standard errors."""
    a = np.array([2.0, -1.0])

    def f(h):
        return 5 + 3 * h[..., 0] - h[..., 1]

    h = np.array(list(itertools.product([0, 1], repeat=2)))
    chances = np.where(h, sigmoid(a), sigmoid(-a)).prod(axis=1)
    squares = (h - sigmoid(a)) ** 2
    wanted = {
        "average": chances @ f(h),
        "per_unit": (chances * f(h)) @ squares / (chances @ squares),
    }
    variances = [stochastic.audit(f, a, "reinforce").variance]
    for baseline, value in wanted.items():
        estimator = stochastic.Reinforce(baseline)
        stochastic.expectation(f, mg.tensor([a] * 100_000, requires_grad=True), estimator)
        (average,) = estimator.averages.values()
        assert_allclose(average.data[0] / average.data[1], value, atol=0.03)
        variances.append(stochastic.audit(f, a, estimator).variance)
    assert np.all(np.diff(variances, axis=0) < 0)


def test_an_evaluation_does_not_move_the_baseline():
    estimator = stochastic.Reinforce("average")
    with mg.no_grad():
        logits = mg.tensor([0.0], requires_grad=True)
        stochastic.expectation(lambda h: 1 + h[..., 0], logits, estimator)
    assert not estimator.averages


def test_muprop_has_no_variance_for_a_linear_objective():
    report = stochastic.audit(lambda h: 3 + h @ np.array([1.0, -2.0]), [0.5, -1.0], "muprop")
    assert_allclose([report.bias, report.variance], 0, atol=1e-14)


# ----------------------------------------------------------------------------- categorical units


def categorical_truth(f, logits):
    def expectation(a):
        p = np.exp(a) / np.exp(a).sum(axis=1, keepdims=True)
        pairs = itertools.product(range(3), repeat=2)
        return sum(p[0, i] * p[1, j] * f(np.eye(3)[[i, j]]) for i, j in pairs)

    return finite_differences(expectation, logits)


@pytest.mark.parametrize(
    ("name", "power"),
    [
        *[(name, 3) for name in ["reinforce", "rloo", "vimco", "muprop", "exact"]],
        ("reinmax", 2),
        ("straight_through", 1),
    ],
)
@settings(max_examples=4)
@given(logits=numbers((2, 3)), weights=numbers((2, 3)))
def test_categorical_units_are_unbiased_where_claimed(name, power, logits, weights):
    def f(h):
        return (0.3 + (h * weights).sum(axis=(-2, -1))) ** power

    report = stochastic.audit(f, logits, name, categorical=True)
    assert report.exact
    assert_allclose(report.mean, categorical_truth(f, logits), atol=1e-7)


@pytest.mark.parametrize("name", ["reinforce", "muprop", "exact", "reinmax", "gumbel_hard"])
def test_a_masked_class_is_never_drawn_and_gets_no_gradient(name):
    logits = mg.tensor([[[0.0, -np.inf, 1.0]]] * 50, requires_grad=True)
    value = stochastic.expectation(
        lambda h: h[..., 0, :] @ np.array([1.0, 100.0, 2.0]), logits, name, categorical=True
    )
    value.sum().backward()
    assert value.numpy().max() <= 2
    assert np.isfinite(logits.grad.numpy()).all()
    assert not logits.grad.numpy()[..., 1].any()
