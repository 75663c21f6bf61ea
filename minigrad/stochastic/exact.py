"""The true value and gradient, by a sum over every state."""

import numpy as np

from minigrad.arrays import Array
from minigrad.ops.special import logsumexp
from minigrad.stochastic.estimator import Estimator
from minigrad.stochastic.objective import Objective


class Exact(Estimator):
    """Σ P(h)·f(h), or with `log`, log Σ P(h)·exp f(h) (Berglund 2017, Eq. 3.74, negated).

    It has neither bias nor variance, in derivatives of any order, and it ignores `n_samples`. Its
    cost doubles with each unit, and it refuses more than 20 binary ones.
    """

    def estimate(self, objective: Objective) -> Array:
        log_probs, values = objective.enumerate()
        if objective.log:
            return logsumexp(log_probs + values, axis=0)
        return (np.exp(log_probs) * values).sum(axis=0)
