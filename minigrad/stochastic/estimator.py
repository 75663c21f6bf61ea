"""The interface of a gradient estimator."""

from minigrad.arrays import Array
from minigrad.core import Tensor, primitive
from minigrad.data import check_counts
from minigrad.saving.saveable import Saveable
from minigrad.stochastic.objective import Objective
from minigrad.stochastic.units import Units


class Estimator(Saveable):
    """A way to estimate the gradient of an expectation. A subclass writes `estimate`."""

    min_samples = 1  # it also is the default number of samples
    why_several = "it compares each sample with the others"  # shown if there are too few
    binary_only = False

    def estimate(self, objective: Objective) -> Array:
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


class BackwardRule(Estimator):
    """An estimator that backpropagates through each unit. A subclass writes `backward`.

    It needs a differentiable f but never sees its value, so it also works as a plain layer.
    """

    def backward(self, g: Array, h: Array, p: Array, units: Units) -> Array:
        """The gradient for the logits, from g = ∂f/∂h at the sample `h`, whose mean is `p`."""
        raise NotImplementedError(f"{type(self).__name__} has no backward method")

    def sample(self, units: Units) -> Array:
        """A draw of the units, as a tensor that passes gradients back."""
        return _unit(units.logits, Tensor(units.sample()), rule=self, units=units)

    def estimate(self, objective: Objective) -> Array:
        trace = objective.run(lambda depth, units: self.sample(units), differentiable=True)
        return objective.result(trace)


@primitive
def _unit(logits: Array, h: Array, rule: BackwardRule, units: Units) -> Array:
    return h


@_unit.vjp
def _(g: Array, out: Array, logits: Array, h: Array, rule: BackwardRule, units: Units) -> Array:
    # For a higher derivative the logits come as a tensor, and p must be recorded as their function.
    p = units.mean(logits) if isinstance(logits, Tensor) else units.p
    return rule.backward(g, h, p, units)
