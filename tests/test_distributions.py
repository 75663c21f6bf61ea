import itertools
import math

import numpy as np
import pytest

import minigrad as mg
from minigrad.distributions import Bernoulli, Categorical, Gaussian

A = np.array([0.7, -1.2, 0.0, 2.0, -0.4, 0.3, 1.1])
BITS = np.array(list(itertools.product((0.0, 1.0), repeat=len(A))))


def one_hot_states(sizes):
    return np.array([np.concatenate(rows) for rows in itertools.product(*map(np.eye, sizes))])


DISCRETE = [
    (Bernoulli(), BITS),
    (Categorical(), np.eye(7)),
    (Categorical([2, 2, 3]), one_hot_states([2, 2, 3])),
]


@pytest.mark.parametrize(("units", "states"), DISCRETE)
def test_the_mean_and_the_samples_follow_the_log_probability(units, states):
    """By Hoeffding's bound, a right sampler fails with probability under 10⁻⁴."""
    p = np.exp(states @ A) / np.exp(states @ A).sum()
    assert np.exp(units.log_prob(states, A)) == pytest.approx(p)
    assert units.mean(A) == pytest.approx(p @ states)
    assert units.mean(units.input_for(p @ states)) == pytest.approx(p @ states, abs=0.005)

    def error(a):
        with mg.random.Generator(0):
            drawn = units.sample(np.tile(a, (20_000, 1)))
        return np.abs(drawn.T @ drawn / len(drawn) - states.T @ (p[:, None] * states)).max()

    assert error(A) < 0.02 < error(1.3 * A)


def test_a_gaussian_has_its_own_deviation_for_each_unit():
    """The bounds are over 5 standard errors wide."""
    std, a = np.float32([0.5, 3.0]), np.float32([1.0, -2.0])
    units, x = Gaussian(np.log(std)), np.float32([[0.0, 1.0]])
    density = np.exp(-(((x - a) / std) ** 2) / 2) / (std * math.sqrt(2 * math.pi))
    assert units.log_prob(x, a) == pytest.approx(np.log(density).sum(axis=1))
    assert Gaussian().log_prob(x, a).dtype == Gaussian().sample(a).dtype == np.float32
    with mg.random.Generator(0):
        z = (units.sample(np.tile(a, (20_000, 1))) - a) / std
    assert np.abs([z.mean(axis=0), z.std(axis=0) - 1]).max() < 0.04


def test_gradients_against_finite_differences():
    x = np.array([[0.0, 1.0, 0.2, 0.8, 0.0, 0.0, 1.0], [1.0, 0.0, 1.0, 0.0, 0.5, 0.5, 0.0]])
    for units in (Bernoulli(), Categorical(), Categorical([2, 2, 3])):
        mg.gradcheck(units.log_prob, x, A)
    mg.gradcheck(lambda x, a, log_std: Gaussian(log_std).log_prob(x, a), x, A, A[::-1] / 2)


def test_infinite_logits_give_certainty_and_finite_gradients():
    a = mg.tensor([np.inf, -np.inf, np.inf, -np.inf], requires_grad=True)
    terms = Bernoulli().log_terms(np.array([1, 0, 0, 1]), a)
    assert terms.tolist() == [0, 0, -np.inf, -np.inf]
    terms.sum().backward()
    assert a.grad.tolist() == [0, 0, -1, 1]
    assert Bernoulli().sample(a).tolist() == [1, 0, 1, 0]

    a = mg.tensor([0.0, -np.inf, 0.0], requires_grad=True)
    log_p = Categorical().log_prob(np.eye(3), a)
    assert log_p.tolist() == pytest.approx([-math.log(2), -np.inf, -math.log(2)])
    log_p[0].backward()
    assert a.grad.tolist() == [0.5, 0, -0.5]


def test_a_near_certain_bit_keeps_its_digits():
    log_p = Bernoulli().log_prob(np.float32([1]), np.float32([30]))
    assert log_p == pytest.approx(-math.exp(-30), rel=1e-5, abs=0)


@pytest.mark.parametrize("units", [Bernoulli(), Gaussian(0.3)])
def test_unknown_entries_are_summed_out(units):
    x, a = np.array([1.0, np.nan, 0.0]), mg.tensor(A[:3], requires_grad=True)
    log_p = units.log_prob(x, a, known=~np.isnan(x))
    log_p.backward()
    assert log_p.item() == pytest.approx(units.log_prob(x[::2], A[:3:2]))
    assert a.grad.tolist()[1] == 0


def test_groups_must_fill_the_row():
    with pytest.raises(ValueError, match=r"\[2, 2\] do not make up 7"):
        Categorical([2, 2]).mean(A)
