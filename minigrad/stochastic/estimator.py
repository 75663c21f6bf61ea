"""The interface of a gradient estimator, and the exact answer that the others are judged by."""

from typing import cast

import numpy as np

from minigrad.core import Tensor
from minigrad.data import check_counts
from minigrad.ops.special import logsumexp
from minigrad.saving.saveable import Saveable
from minigrad.stochastic.objective import Objective


class Estimator(Saveable):
    """A way to estimate the gradient of an expectation. A subclass writes `estimate`.

    In it, `objective.run()` gives a trace, with `(units, h)` for each of its `layers` and f as its
    `values`. `objective.terms(values)` is the criterion, and `units.spread` gives such a signal the
    shape of h. `objective.result(trace, estimates)` attaches an estimate for each layer's logits.
    For an exact audit, draw by `units.sample()`, or by `bernoulli` or `categorical` of the current
    generator. `Reinforce` is a short example.
    """

    min_samples = 1  # it also is the default number of samples
    why_several = "it compares each sample with the others"  # shown if there are too few
    binary_only = False

    def estimate(self, objective: Objective) -> Tensor:
        """The objective's value for each row, as a tensor whose gradient is this estimator's."""
        raise NotImplementedError(f"{type(self).__name__} has no estimate method")

    def check(self, n_samples: int, categorical: bool = False) -> None:
        """Raise a ValueError that says why, if the estimator cannot work in this setting."""
        name = type(self).__name__
        check_counts(n_samples=n_samples)
        if n_samples < self.min_samples:
            raise ValueError(
                f"{name} needs n_samples ≥ {self.min_samples}, got {n_samples}: {self.why_several}"
            )
        if categorical and self.binary_only:
            raise ValueError(f"{name} is defined for binary units only, not for categorical ones")


class Exact(Estimator):
    """Σ P(h)·f(h), or with `log`, log Σ P(h)·exp f(h) (Berglund 2017, Eq. 3.74, negated).

    It has neither bias nor variance, in derivatives of any order, and it ignores `n_samples`. Its
    cost doubles with each unit, and it refuses more than 20 binary ones.
    """

    def estimate(self, objective: Objective) -> Tensor:
        log_probs, values = objective.enumerate()
        if objective.log:
            return cast(Tensor, logsumexp(log_probs + values, axis=0))
        return (values * np.exp(log_probs)).sum(axis=0)
