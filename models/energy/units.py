"""Unit types: what one unit does with the input `a` that its bias and its neighbours give it.

Every type is an exponential family, p(x | a) = exp(a·x + log_measure(x) − log_normalizer(a)), and
that is all that the models, samplers and estimators know about it. Arrays are (rows, units).
"""

import math

import numpy as np

import minigrad as mg
from minigrad.arrays import Array


class Units(mg.Saveable):
    """Base class of the unit types."""

    binary = False  # whether the states are 0 and 1, so that they can be enumerated
    unit_interval = False  # whether data must lie in [0, 1], and are read as probabilities

    def mean(self, a: Array) -> Array:
        """E[x | a]."""
        raise NotImplementedError

    def input_for(self, mean: Array) -> Array:
        """The input that gives about that mean. It stays finite at the ends of the range."""
        raise NotImplementedError

    def sample(self, a: Array) -> Array:
        """A draw from p(x | a), by the current generator."""
        raise NotImplementedError

    def log_normalizer(self, a: Array) -> Array:
        """What is left when the units are summed out: one differentiable value per row."""
        raise NotImplementedError

    def log_measure(self, x: Array) -> Array:
        """The part of log p(x | a) that depends on x alone, per row."""
        return 0.0

    def log_prob(self, x: Array, a: Array) -> Array:
        """log p(x | a), per row."""
        return (a * x).sum(axis=-1) + self.log_measure(x) - self.log_normalizer(a)


class Binary(Units):
    """Units that are 1 with probability σ(a), and otherwise 0 (Berglund 2017, Eq. 2.10)."""

    binary = unit_interval = True

    def mean(self, a: Array) -> Array:
        return mg.sigmoid(a)

    def input_for(self, mean: Array) -> Array:
        return np.log((mean + 1e-3) / (1 - mean + 1e-3))

    def sample(self, a: Array) -> Array:
        return mg.random.current().bernoulli(mg.sigmoid(a))

    def log_normalizer(self, a: Array) -> Array:
        return mg.softplus(a).sum(axis=-1)


class Gaussian(Units):
    """Real units with mean a and variance 1. They suit data whose columns are standardised."""

    def mean(self, a: Array) -> Array:
        return a

    def input_for(self, mean: Array) -> Array:
        return mean

    def sample(self, a: Array) -> Array:
        return a + mg.random.current().normal_like(a)

    def log_normalizer(self, a: Array) -> Array:
        return (a * a + math.log(2 * math.pi)).sum(axis=-1) / 2

    def log_measure(self, x: Array) -> Array:
        return (x * x).sum(axis=-1) / -2


def as_units(kind: str | Units) -> Units:
    """The unit type of that name. An instance is returned as it is."""
    if isinstance(kind, Units):
        return kind
    if kind not in ("binary", "gaussian"):
        raise ValueError(f'unknown unit type {kind!r}: use "binary", "gaussian" or a Units object')
    return Binary() if kind == "binary" else Gaussian()


def binary_entropy(p: Array) -> Array:
    """−p log p − (1 − p) log(1 − p) in nats, which is 0 at p = 0 and at p = 1."""
    return -sum(q * np.log(q + (q == 0)) for q in (p, 1 - p))
