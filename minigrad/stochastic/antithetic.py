"""Estimators that compare a sample h with its mirror image h̃, made from the opposite noise.

With u uniform, h = 1[u < p] and h̃ = 1[1 − u < p]. One layer is mirrored at a time: those before it
keep their states and those after it are drawn again, so L layers take L + 1 passes. Both estimators
are unbiased for the gradient of E F, with F as in `scores.py`, and f can be a black box.
"""

import numpy as np

from minigrad import random
from minigrad.arrays import Array
from minigrad.core import Tensor, no_grad, raw
from minigrad.ops.special import sigmoid
from minigrad.stochastic.estimator import Estimator
from minigrad.stochastic.objective import Objective
from minigrad.stochastic.units import Units


class Antithetic(Estimator):
    """(F(h) − F(h̃))·weight. A subclass writes `mirror`."""

    binary_only = True

    def mirror(self, units: Units, h: Array) -> tuple[Array, Array]:
        """h̃, drawn given h, and each unit's weight."""
        raise NotImplementedError(f"{type(self).__name__} has no mirror method")

    def estimate(self, objective: Objective) -> Tensor:
        trace = objective.run()
        terms = objective.terms(raw(trace.values))
        kept: list[Array] = []
        estimates = []
        for units, h in trace.layers:
            mirrored, weight = self.mirror(units, h)
            change = terms - _terms_from(objective, [*kept, mirrored])
            estimates.append(units.spread(change) * weight)
            kept.append(h)
        return objective.result(trace, estimates)


@no_grad()
def _terms_from(objective: Objective, first: list[Array]) -> Array:
    """F when the first layers have the given states and the others are sampled."""
    trace = objective.run(lambda i, units: first[i] if i < len(first) else units.sample())
    return objective.terms(raw(trace.values))


class ARM(Antithetic):
    """(F(h) − F(h̃))·(½ − u) (Yin and Zhou 2019)."""

    def mirror(self, units: Units, h: Array) -> tuple[Array, Array]:
        p, v = units.p, units.uniform()
        u = h * v * p + (1 - h) * (p + v * (1 - p))  # the noise behind h: below p if h is on
        return (1 - u < p).astype(h.dtype), 0.5 - u


class DisARM(Antithetic):
    """(F(h) − F(h̃))·½(h − h̃)·σ(|a|), which is `ARM` with u averaged out (Dong et al. 2020)."""

    def mirror(self, units: Units, h: Array) -> tuple[Array, Array]:
        a, direction = raw(units.logits), 2 * h - 1
        # Given h, the mirror image differs with probability min(1, P(1 − h)/P(h)).
        differs = random.current().bernoulli(np.exp(np.minimum(-direction * a, 0)))
        return h - direction * differs, 0.5 * direction * differs * sigmoid(abs(a))
