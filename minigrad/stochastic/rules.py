"""Estimators that backpropagate through the unit. All are biased, and all have little variance.

Here g = ∂f/∂h at the sample h, p = σ(a), and each formula gives the estimate of ∂E f/∂a. What a
rule is unbiased for is stated for one layer; stacked layers are not linear in the earlier ones.
"""

from typing import cast

from minigrad.arrays import Array
from minigrad.core import Tensor, primitive, raw
from minigrad.stochastic.estimator import Estimator
from minigrad.stochastic.objective import Objective
from minigrad.stochastic.units import Units


class BackwardRule(Estimator):
    """An estimator that backpropagates through each unit. A subclass writes `backward`.

    It needs a differentiable f but never sees its value, so it also works as a plain layer.
    """

    def backward(self, g: Array, h: Array, p: Array, units: Units) -> Array:
        """The gradient for the logits, from g = ∂f/∂h at the sample `h`, whose mean is `p`."""
        raise NotImplementedError(f"{type(self).__name__} has no backward method")

    def sample(self, units: Units) -> Tensor:
        """A draw of the units, as a tensor that passes gradients back."""
        return _unit(units.logits, Tensor(units.sample()), rule=self, units=units)

    def estimate(self, objective: Objective) -> Tensor:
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


class Identity(BackwardRule):
    """g, as if h were a (Berglund 2017, Eq. 3.84).

    It is unbiased for nothing. For a linear f it has the right sign, and is 1/σ′(a) too large.
    """

    def backward(self, g: Array, h: Array, p: Array, units: Units) -> Array:
        return g


class StraightThrough(BackwardRule):
    """σ′(a)·g, as if h were σ(a) plus noise (Berglund 2017, Eq. 3.87, where the prime is lost).

    It is unbiased if f is linear in each unit.
    """

    def backward(self, g: Array, h: Array, p: Array, units: Units) -> Array:
        return units.slope(p, g)


class DARN(BackwardRule):
    """σ′(a)·g / 2P(h) = ½|h − p|·g, the "½" estimator (Gregor et al. 2014).

    Its mean is the trapezoid rule for f(1) − f(0): it is unbiased if f is quadratic in each unit.
    """

    binary_only = True

    def backward(self, g: Array, h: Array, p: Array, units: Units) -> Array:
        return 0.5 * abs(h - p) * g


class ReinMax(BackwardRule):
    """[2·J((p + h)/2) − ½·J(p)]·g, where J(p) is the slope of the mean at p (Liu et al. 2023).

    It is unbiased if f is quadratic in each unit. For binary units it equals `DARN`.
    """

    def backward(self, g: Array, h: Array, p: Array, units: Units) -> Array:
        return 2 * units.slope((p + h) / 2, g) - 0.5 * units.slope(p, g)


class Gumbel(BackwardRule):
    """h = σ((a + z)/temperature), with logistic noise z (Jang et al. 2017; Maddison et al. 2017).

    It is unbiased for the expectation over these relaxed units, which is not E f. With `hard`, h is
    rounded on the way forward only: the value is then unbiased, and the gradient is not.
    """

    def __init__(self, temperature: float = 1.0, hard: bool = False):
        if not temperature > 0:
            raise ValueError(f"temperature must be positive, got {temperature}")
        self.temperature, self.hard = float(temperature), hard

    def sample(self, units: Units) -> Tensor:
        noisy = units.logits + Tensor(units.noise())
        soft = cast(Tensor, units.mean(noisy / self.temperature))
        return (soft - soft.detach()) + Tensor(units.mode(raw(noisy))) if self.hard else soft
