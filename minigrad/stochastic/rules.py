"""Estimators that backpropagate through the unit. All are biased, and all have little variance.

Here g = ∂f/∂h at the sample h, p = σ(a), and each formula gives the estimate of ∂E f/∂a. What a
rule is unbiased for is stated for one layer; stacked layers are not linear in the earlier ones.
"""

from minigrad.arrays import Array
from minigrad.core import Tensor, raw
from minigrad.stochastic.estimator import BackwardRule
from minigrad.stochastic.units import Units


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

    def sample(self, units: Units) -> Array:
        noisy = units.logits + Tensor(units.noise())
        soft = units.mean(noisy / self.temperature)
        return (soft - soft.detach()) + Tensor(units.mode(raw(noisy))) if self.hard else soft
