"""Score-function estimators: each sample's score h − p, times a signal that says how good it was.

Since E[h − p] = 0, anything that does not depend on a sample can be taken from its signal at no
cost in bias. Below, F is the criterion: f itself, or with `log` the M-sample log-mean-exp of f.
Only `MuProp` needs the derivative of f.
"""

import math

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import Tensor, raw, recording
from minigrad.functional.transforms import gradients
from minigrad.ops.special import logsumexp
from minigrad.stochastic.estimator import Estimator
from minigrad.stochastic.objective import Objective, log_mean_exp, normalised_weights
from minigrad.stochastic.units import Units, arange


class ScoreFunction(Estimator):
    """(h − p)·signal, in every layer. A subclass writes `signal`."""

    def signal(self, values: Array, objective: Objective) -> Array:
        """Each sample's signal, from the raw `values` of f. Both have shape (M, ...)."""
        raise NotImplementedError(f"{type(self).__name__} has no signal method")

    def estimate(self, objective: Objective) -> Tensor:
        trace = objective.run()
        signal = self.signal(raw(trace.values), objective)
        return objective.result(trace, [(h - u.p) * u.spread(signal) for u, h in trace.layers])


class Reinforce(Estimator):
    """(h − p)·(F − b), unbiased for the gradient of E F (Berglund 2017, Eq. 3.82).

    The `baseline` b is None for 0, "average" for E F, or "per_unit" for E[(h − p)²F] / E[(h − p)²]
    (Eq. 3.83), the constant with the least variance. Those means are moving averages over the
    earlier calls, so keep one object for the whole of training.
    """

    def __init__(self, baseline: str | None = None, decay: float = 0.9):
        if baseline not in (None, "average", "per_unit"):
            raise ValueError(f'baseline must be None, "average" or "per_unit", not {baseline!r}')
        if not 0 <= decay < 1:
            raise ValueError(f"decay must lie in [0, 1), got {decay}")
        self.baseline, self.decay = baseline, float(decay)
        self.averages: dict[str, Tensor] = {}  # each layer's numerator and denominator

    def estimate(self, objective: Objective) -> Tensor:
        # A baseline that had seen this sample would add bias, and f may hold a call of its own.
        earlier = dict(self.averages)
        trace = objective.run()
        terms = objective.terms(raw(trace.values))
        estimates = []
        for depth, (units, h) in enumerate(trace.layers):
            score, signal = h - units.p, units.spread(terms)
            if self.baseline is not None:
                signal = signal - self._baseline(earlier, depth, units, score, signal)
            estimates.append(score * signal)
        result = objective.result(trace, estimates)
        if not result.requires_grad:  # an evaluation leaves the course of training alone
            self.averages = earlier
        return result

    def _baseline(
        self, earlier: dict[str, Tensor], depth: int, units: Units, score: Array, signal: Array
    ) -> Array:
        """One layer's baseline from the earlier calls. This call goes into the next one's."""
        weight = score * score if self.baseline == "per_unit" else np.ones_like(signal)
        rows = tuple(range(score.ndim - len(units.axes)))
        new = np.stack([(weight * signal).mean(axis=rows), weight.mean(axis=rows)])
        key = f"layer {depth}, shape {new.shape[1:]}"
        old: Array = np.zeros_like(new)
        if key in earlier:
            old = devices.asarray(raw(earlier[key]), devices.device_of(new), new.dtype)
        self.averages[key] = Tensor(self.decay * old + (1 - self.decay) * new)
        return old[0] / np.where(old[1] == 0, 1, old[1])


class RLOO(ScoreFunction):
    """(h − p)·(F − F of the other samples), unbiased for the gradient of E F (Kool et al. 2019)."""

    min_samples = 2

    def signal(self, values: Array, objective: Objective) -> Array:
        if not objective.log:
            return values - _mean_of_others(values)
        return log_mean_exp(values) - (_logsumexp_of_others(values) - math.log(len(values) - 1))


class VIMCO(ScoreFunction):
    """(h − p)·(F − F with this sample's f replaced by the mean of the others' f).

    It is unbiased for the gradient of E F (Mnih and Rezende 2016). Without `log` it is `RLOO`.
    """

    min_samples = 2

    def signal(self, values: Array, objective: Objective) -> Array:
        stand_in = _mean_of_others(values)
        if not objective.log:
            return values - stand_in
        return logsumexp(values, axis=0) - np.logaddexp(_logsumexp_of_others(values), stand_in)


def _mean_of_others(values: Array) -> Array:
    """The sums before and after each sample. Σf − f would lose them beside a huge or infinite f."""
    none = np.zeros_like(values[:1])
    before: Array = np.cumsum(np.concatenate([none, values[:-1]]), axis=0)
    after = np.cumsum(np.concatenate([none, values[:0:-1]]), axis=0)[::-1]
    return (before + after) / (len(values) - 1)


def _logsumexp_of_others(values: Array) -> Array:
    """log(Σ eᶠ − eᶠ) for each sample. For the best one that would cancel, so it is summed anew."""
    samples = arange(len(values), values).reshape(-1, *[1] * (values.ndim - 1))
    is_best = samples == values.argmax(axis=0)
    rest, total = np.where(is_best, -np.inf, values), logsumexp(values, axis=0)
    return np.where(is_best, logsumexp(rest, axis=0), total + np.log1p(-np.exp(rest - total)))


class ImportanceWeighted(ScoreFunction):
    """(h − p)·(w̄ − centre/M), with the weights w̄ ∝ exp f normalised over the M samples.

    `centre` 0 is Tang and Salakhutdinov's estimator (Berglund 2017, Eq. 3.101), and 1 is the
    centred one (Eq. 3.105). It changes only the variance. The dissertation calls both unbiased, but
    this is self-normalised importance sampling: the mean reaches the gradient of log E exp f only
    as M → ∞, and it is not the gradient of the M-sample criterion either.

    For one unit with a = 0.3, P(y | h = 0) = 0.1 and P(y | h = 1) = 0.7, the true gradient is
    0.3299. At M = 1, 2, 4 and 8 the mean is 0, 0.1833, 0.2801 and 0.3115, and the criterion's
    gradient 0.4757, 0.4456, 0.3884 and 0.3557.
    """

    min_samples = 2
    why_several = "a lone sample has weight 1 whatever its value, so the mean gradient is 0"

    def __init__(self, centre: float = 0.0):
        self.centre = float(centre)

    def signal(self, values: Array, objective: Objective) -> Array:
        if not objective.log:
            raise ValueError(
                "importance weights estimate the gradient of log E exp f, not of E f: "
                "let f be a log-likelihood, and pass log=True"
            )
        return normalised_weights(values) - self.centre / len(values)


class MuProp(Estimator):
    """(h − p)·[F − f(μ) − f′(μ)·(h − μ)] + σ′(a)·f′(μ), unbiased for the gradient of E F.

    The baseline is the tangent of f at the mean-field pass μ, where every unit is its mean. That
    depends on h, so its exact gradient is added back (Gu et al. 2016).
    """

    def estimate(self, objective: Objective) -> Tensor:
        at_mean, means, slopes = self._tangent(objective)
        trace = objective.run()
        residual = objective.terms(raw(trace.values)) - at_mean
        estimates = []
        for (units, h), mean, slope in zip(trace.layers, means, slopes, strict=True):
            if objective.log:  # one term, which each of the M samples moves by 1/M
                slope = slope / objective.n_samples
            linear = (slope * (h - mean)).sum(
                axis=(0, *units.axes) if objective.log else units.axes
            )
            signal = units.spread(residual - linear)
            estimates.append((h - units.p) * signal + units.slope(units.p, slope))
        return objective.result(trace, estimates)

    def _tangent(self, objective: Objective) -> tuple[Array, list[Array], list[Array]]:
        """f(μ), and for each layer μ and f′(μ), as raw arrays."""
        means: list[Tensor] = []

        def mean_field(depth: int, units: Units) -> Array:
            probe = Tensor(np.zeros_like(units.p).reshape(units.shape))  # its gradient is f′(μ)
            probe.requires_grad = True
            means.append(probe + units.mean(units.logits))
            return means[-1]

        with recording(True):
            values = objective.run(mean_field, 1, differentiable=True).values
            slopes = gradients(values.sum(), means)
        return raw(values), [*map(raw, means)], [*map(raw, slopes)]
