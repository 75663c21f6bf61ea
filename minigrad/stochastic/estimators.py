"""Estimators of the gradient through stochastic units (Berglund 2017, §3.6.3, and later work).

A layer with logits a draws binary units h, each 1 with probability p = σ(a). The network turns h
into a number f(h), such as log P(y | h). Each class below estimates ∂E F/∂a, where the criterion F
is computed from M samples of h:

    F = (1/M) Σ_m f(h_m)             by default
    F = log (1/M) Σ_m exp f(h_m)     if `objective.log`: minus the loss L̃_M of Eq. 3.75

Without `log` the samples are independent terms, so a formula's F is each sample's own f, and the M
estimates are averaged. With `log` they share one F, and their estimates are summed. (With `log`,
`Exact` and `ImportanceWeighted` aim at the limit M → ∞ instead, which is log E exp f.)

In Eqs. 3.77 to 3.87 the paper's G is the gradient of the loss, so it has the opposite sign. The
weights above the last stochastic layer need no estimator: they get the gradient of F by
backpropagation (Eq. 3.81).

`estimate(objective)` returns F for each row of data, as a tensor. Backpropagating from it sends the
estimate into each layer's logits, and on to the weights below. It uses these, from objective.py:

    trace = objective.run()    one forward pass, with all M samples on the first axis
    objective.run(choose, differentiable=True)    the same, with h = choose(depth, units); it is an
                               error if f passes no gradient back to those h
    trace.values               f for each sample and row, (M, rows)
    trace.layers               (units, h) for each stochastic layer; h is (M, rows, n)
    units.logits, units.p      a as a tensor, and p as a plain array
    units.shape, units.axes    h's shape, and its last axes, which hold one row's units. In the
                               first layer all samples share p, which lacks their axis
    units.mean(a)              σ(a), as a differentiable function
    units.spread(signal)       adds an axis, so that one number per row multiplies all its units
    objective.terms(values)    the terms whose mean is F: the M values of f, or with `log` F alone
    objective.result(trace, estimates)    F, with one estimate of ∂terms/∂a attached to each layer

`raw(x)` is a tensor's array, through which no gradient flows. An estimator that is not marked
`binary_only` also works for one-hot units, with p = softmax(a). The base class refuses an M under
`min_samples`, and gives `why_several` as the reason.
An `Array` is a NumPy array or a `Tensor`. Given a tensor, NumPy's own functions are differentiated.
"""

import math
from typing import cast

import numpy as np

from minigrad import random
from minigrad.arrays import Array, devices
from minigrad.core import Tensor, no_grad, primitive, raw, recording
from minigrad.functional.transforms import gradients
from minigrad.ops.special import logsumexp, sigmoid
from minigrad.stochastic.objective import (
    Estimator,
    Objective,
    StochasticUnits,
    arange,
    log_mean_exp,
    normalised_weights,
)

# -------------------------------------------------------------------- the dissertation's estimators


class Exact(Estimator):
    """The sum over all states: Σ P(h)·f(h), or with `log`, log Σ P(h)·exp f(h).

    The latter is minus the true loss (Berglund 2017, Eq. 3.74). Backpropagation through the sum
    has neither bias nor variance, in derivatives of any order. It ignores `n_samples`. Its cost
    doubles with each unit, and it refuses more than 20 binary ones.
    """

    def estimate(self, objective: Objective) -> Tensor:
        log_probs, values = objective.enumerate()  # log P(h) and f(h), both (states, rows)
        if objective.log:
            return cast(Tensor, logsumexp(log_probs + values, axis=0))
        return (values * np.exp(log_probs)).sum(axis=0)


class Reinforce(Estimator):
    """(h − p)·(F − b), unbiased for the gradient of E F (Berglund 2017, Eq. 3.82).

    h − p is the score, ∂log P(h)/∂a. Its mean is 0, so a baseline b that does not depend on h
    changes only the variance. `baseline` is one of:

        None         b = 0
        "average"    b = E F, which is not in the paper
        "per_unit"   b = E[(h − p)²·F] / E[(h − p)²] (Eq. 3.83): the least variance for M = 1

    Those means are exponential moving averages over the earlier calls, with the factor `decay`.
    So keep one object for the whole of training.
    """

    def __init__(self, baseline: str | None = None, decay: float = 0.9):
        if baseline not in (None, "average", "per_unit"):
            raise ValueError(f'baseline must be None, "average" or "per_unit", not {baseline!r}')
        if not 0 <= decay < 1:
            raise ValueError(f"decay must lie in [0, 1), got {decay}")
        self.baseline, self.decay = baseline, float(decay)
        self.averages: dict[str, Tensor] = {}  # per layer: the baseline's numerator, denominator

    def estimate(self, objective: Objective) -> Tensor:
        # A baseline that depended on this sample would add bias. So copy the averages before the
        # pass: f may hold an inner expectation that uses this estimator, and so updates them.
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
        if not result.requires_grad:  # only an evaluation, which must not move the baseline
            self.averages = earlier
        return result

    def _baseline(
        self,
        earlier: dict[str, Tensor],
        depth: int,
        units: StochasticUnits,
        score: Array,
        signal: Array,
    ) -> Array:
        """Return one layer's b, from the `earlier` averages, and add this batch to the averages.

        b = E[weight·F] / E[weight], where `signal` is F. The weight is (h − p)² or 1.
        """
        weight = score * score if self.baseline == "per_unit" else np.ones_like(signal)
        rows = tuple(range(score.ndim - len(units.axes)))  # the axes of the samples and rows
        new = np.stack([(weight * signal).mean(axis=rows), weight.mean(axis=rows)])
        key = f"layer {depth}, shape {new.shape[1:]}"
        old: Array = np.zeros_like(new)
        if key in earlier:
            old = devices.asarray(raw(earlier[key]), devices.device_of(new), new.dtype)
        self.averages[key] = Tensor(self.decay * old + (1 - self.decay) * new)
        return old[0] / np.where(old[1] == 0, 1, old[1])  # 0 in the first call


class BackwardRule(Estimator):
    """An estimator that samples h, then backpropagates through it by a substitute derivative.

    A subclass writes `backward`, or like `Gumbel` replaces `sample`. All such rules are biased, and
    have little variance. They need a differentiable f but never see its value, so `sample` also
    works alone, as a layer of any network with no `Objective`.

    Where a rule is called unbiased for a linear or quadratic f, that holds for one stochastic
    layer, and not for `log` with M > 1. Otherwise F is no longer linear or quadratic in each unit.
    """

    def backward(self, g: Array, h: Array, p: Array, units: StochasticUnits) -> Array:
        """Return the gradient for the logits, given g = ∂F/∂h at the sample `h` with mean `p`."""
        raise NotImplementedError(f"{type(self).__name__} has no backward method")

    def sample(self, units: StochasticUnits) -> Tensor:
        """Draw h, as a tensor whose backward pass is `backward`."""
        return _unit(units.logits, Tensor(units.sample()), rule=self, units=units)

    def estimate(self, objective: Objective) -> Tensor:
        # `run` gets each layer's h from this function. F then needs no estimate attached to it.
        trace = objective.run(lambda depth, units: self.sample(units), differentiable=True)
        return objective.result(trace)


@primitive
def _unit(logits: Array, h: Array, rule: BackwardRule, units: StochasticUnits) -> Array:
    """An operation from the logits to h. Its forward pass returns the h already drawn."""
    return h


@_unit.vjp  # the backward pass: given g = ∂F/∂h, return the gradient for the logits
def _(
    g: Array, out: Array, logits: Array, h: Array, rule: BackwardRule, units: StochasticUnits
) -> Array:
    # For a second derivative the logits arrive as a tensor, and p = σ(a) must join their graph.
    p = units.mean(logits) if isinstance(logits, Tensor) else units.p
    return rule.backward(g, h, p, units)


class Identity(BackwardRule):
    """g = ∂F/∂h itself, as if ∂h/∂a were 1 (Berglund 2017, Eq. 3.84).

    It is biased even for a linear f, where it has the right sign but is 1/σ′(a) times too large.
    """

    def backward(self, g: Array, h: Array, p: Array, units: StochasticUnits) -> Array:
        return g


class StraightThrough(BackwardRule):
    """σ′(a)·g, as if h were σ(a) plus independent noise (Berglund 2017, Eqs. 3.85–3.87).

    It is unbiased if f is linear in each unit.
    """

    def backward(self, g: Array, h: Array, p: Array, units: StochasticUnits) -> Array:
        return units.slope(p, g)  # p(1 − p)·g


class ScoreFunction(Estimator):
    """(h − p)·signal in every layer: the score ∂log P(h)/∂a, times how good the sample was.

    A subclass writes `signal`. Since E[h − p] = 0, anything that does not depend on a sample can be
    subtracted from its signal without adding bias. The derivative of f is not needed.
    """

    def signal(self, values: Array, objective: Objective) -> Array:
        """Return each sample's signal, given the array of f's `values`. Both are (M, rows)."""
        raise NotImplementedError(f"{type(self).__name__} has no signal method")

    def estimate(self, objective: Objective) -> Tensor:
        trace = objective.run()
        signal = self.signal(raw(trace.values), objective)
        return objective.result(trace, [(h - u.p) * u.spread(signal) for u, h in trace.layers])


class ImportanceWeighted(ScoreFunction):
    """(h − p)·(w̄ − centre/M), with the weights w̄ = exp f / Σ exp f over the M samples.

    `centre` 0 is Tang and Salakhutdinov's estimator (Berglund 2017, Eq. 3.101), and 1 is the
    centred one (Eq. 3.105), which differs only in variance. The formula is the derivative of the
    second term of those equations. The first term's comes from backpropagation through F.

    The dissertation calls both unbiased, but this is self-normalised importance sampling: the mean
    reaches the gradient of log E exp f only as M → ∞, and it is not the gradient of E F either.
    For one unit with a = 0.3, P(y | h = 0) = 0.1 and P(y | h = 1) = 0.7, the true gradient is
    0.3299. At M = 1, 2, 4 and 8 the mean is 0, 0.1833, 0.2801 and 0.3115, and the gradient of E F
    is 0.4757, 0.4456, 0.3884 and 0.3557.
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
        return normalised_weights(values) - self.centre / len(values)  # w̄ is Eq. 3.97


# ----------------------------------------------------------------------------- later backward rules


class DARN(BackwardRule):
    """σ′(a)·g / (2·P(h)) = ½|h − p|·g, the "½" estimator (Gregor et al. 2014).

    Its mean is σ′(a) times the trapezoid rule for f(1) − f(0), so it is unbiased if f is quadratic
    in each unit.
    """

    binary_only = True

    def backward(self, g: Array, h: Array, p: Array, units: StochasticUnits) -> Array:
        return 0.5 * abs(h - p) * g


class ReinMax(BackwardRule):
    """[2·J((p + h)/2) − ½·J(p)]·g (Liu et al. 2023).

    J(p) is ∂p/∂a written as a function of p, which is p(1 − p) for binary units, and J(p)·g is
    `units.slope(p, g)`. It is unbiased if f is quadratic in each unit. For binary units it equals
    `DARN`.
    """

    def backward(self, g: Array, h: Array, p: Array, units: StochasticUnits) -> Array:
        return 2 * units.slope((p + h) / 2, g) - 0.5 * units.slope(p, g)


class Gumbel(BackwardRule):
    """Backpropagation through the relaxed unit h = σ((a + z)/temperature), with logistic noise z.

    This is the Gumbel-softmax or Concrete relaxation (Jang et al. 2017; Maddison et al. 2017). It
    is unbiased for the expectation over the relaxed units, which is not E f. With `hard`, h is
    rounded to 0 or 1 in the forward pass only: the value is then unbiased, and the gradient is not.
    """

    def __init__(self, temperature: float = 1.0, hard: bool = False):
        if not temperature > 0:
            raise ValueError(f"temperature must be positive, got {temperature}")
        self.temperature, self.hard = float(temperature), hard

    def sample(self, units: StochasticUnits) -> Tensor:
        noisy = units.logits + Tensor(units.noise())  # a + z
        soft = cast(Tensor, units.mean(noisy / self.temperature))
        # soft − soft.detach() is 0, but has soft's gradient. `mode` is 1 where a + z > 0.
        return (soft - soft.detach()) + Tensor(units.mode(raw(noisy))) if self.hard else soft


# ------------------------------------------------------------------ later score-function estimators


class RLOO(ScoreFunction):
    """(h − p)·(F − F of the other M − 1 samples): REINFORCE with a leave-one-out baseline.

    It is unbiased for the gradient of E F (Kool et al. 2019). Without `log`, each sample is a term
    of its own, so its signal is its f minus the mean f of the others.
    """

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
        replacement = _mean_of_others(values)
        if not objective.log:
            return values - replacement
        return logsumexp(values, axis=0) - np.logaddexp(_logsumexp_of_others(values), replacement)


def _mean_of_others(values: Array) -> Array:
    """For each of the M samples, the mean of the other samples' values: (M, rows).

    It adds the sums before and after the sample. Σf − f would round them away beside a huge f.
    """
    zero = np.zeros_like(values[:1])
    before: Array = np.cumsum(np.concatenate([zero, values[:-1]]), axis=0)
    after = np.cumsum(np.concatenate([zero, values[:0:-1]]), axis=0)[::-1]
    return (before + after) / (len(values) - 1)


def _logsumexp_of_others(values: Array) -> Array:
    """For each of the M samples, log Σ exp f over the other samples: (M, rows).

    That is log(Σ eᶠ − eᶠ). For the largest f the subtraction would cancel, so its sum is redone.
    """
    samples = arange(len(values), values).reshape(-1, *[1] * (values.ndim - 1))
    is_best = samples == values.argmax(axis=0)
    rest, total = np.where(is_best, -np.inf, values), logsumexp(values, axis=0)
    return np.where(is_best, logsumexp(rest, axis=0), total + np.log1p(-np.exp(rest - total)))


class MuProp(Estimator):
    """(h − p)·[F − f(μ) − f′(μ)·(h − μ)] + σ′(a)·f′(μ), unbiased for the gradient of E F.

    μ comes from a mean-field pass, in which every unit outputs its mean and nothing is sampled. The
    baseline is the tangent of f at μ. It depends on h, so the last term adds back the exact
    gradient of its expectation (Gu et al. 2016). This needs the derivative of f.

    With several layers, each has its own μ and f′(μ), and subtracts only its own linear term. Above
    the first layer μ differs from p, which is computed from the sampled layer below. With `log`
    the M samples share one baseline, f(μ) + (1/M) Σ_m f′(μ)·(h_m − μ).
    """

    def estimate(self, objective: Objective) -> Tensor:
        at_mean, means, slopes = self._tangent(objective)  # f(μ), μ and f′(μ)
        trace = objective.run()
        residual = objective.terms(raw(trace.values)) - at_mean
        estimates = []
        for (units, h), mean, df_dmu in zip(trace.layers, means, slopes, strict=True):
            if objective.log:  # F is one term, and each of the M samples has weight 1/M in it
                df_dmu = df_dmu / objective.n_samples
            axes = (0, *units.axes) if objective.log else units.axes
            linear = (df_dmu * (h - mean)).sum(axis=axes)  # f′(μ)·(h − μ), for each term
            signal = units.spread(residual - linear)
            estimates.append((h - units.p) * signal + units.slope(units.p, df_dmu))
        return objective.result(trace, estimates)

    def _tangent(self, objective: Objective) -> tuple[Array, list[Array], list[Array]]:
        """Run the mean-field pass. Return f(μ), each layer's μ and each layer's ∂f/∂μ."""
        means: list[Tensor] = []

        def mean_field(depth: int, units: StochasticUnits) -> Array:
            # Adding zeros that require a gradient puts μ in the graph even if a is a constant.
            probe = Tensor(np.zeros_like(units.p).reshape(units.shape))
            probe.requires_grad = True
            means.append(probe + units.mean(units.logits))
            return means[-1]

        with recording(True):  # build a graph even under `no_grad`
            values = objective.run(mean_field, n_samples=1, differentiable=True).values
            slopes = gradients(values.sum(), means)
        return raw(values), [*map(raw, means)], [*map(raw, slopes)]


# ---------------------------------------------------------------------------- antithetic estimators


class Antithetic(Estimator):
    """(F(h) − F(h̃))·weight, where the mirror image h̃ is made from the opposite noise to h.

    With u uniform on (0, 1), h = 1[u < p] and h̃ = 1[1 − u < p]. One layer is mirrored at a time:
    those below it keep their states and those above it are drawn again, so L layers take L + 1
    passes. A subclass writes `mirror`. Both subclasses are unbiased for the gradient of E F, and
    neither needs the derivative of f.
    """

    binary_only = True

    def mirror(self, units: StochasticUnits, h: Array) -> tuple[Array, Array]:
        """Draw h̃ given `h`. Return it and each unit's weight, both in the shape of h."""
        raise NotImplementedError(f"{type(self).__name__} has no mirror method")

    def estimate(self, objective: Objective) -> Tensor:
        trace = objective.run()
        terms = objective.terms(raw(trace.values))
        kept: list[Array] = []  # h of the layers below the one that is mirrored
        estimates = []
        for units, h in trace.layers:
            mirrored, weight = self.mirror(units, h)
            change = terms - _terms_from(objective, [*kept, mirrored])  # F(h) − F(h̃)
            estimates.append(units.spread(change) * weight)
            kept.append(h)
        return objective.result(trace, estimates)


@no_grad()
def _terms_from(objective: Objective, first: list[Array]) -> Array:
    """Return F's terms when the lowest layers have the states `first`, and the rest are drawn."""
    trace = objective.run(lambda i, units: first[i] if i < len(first) else units.sample())
    return objective.terms(raw(trace.values))


class ARM(Antithetic):
    """(F(h) − F(h̃))·(½ − u): augment-REINFORCE-merge (Yin and Zhou 2019)."""

    def mirror(self, units: StochasticUnits, h: Array) -> tuple[Array, Array]:
        p, v = units.p, units.uniform()
        # Draw u given h: uniform on (0, p) where h is 1, and on (p, 1) where h is 0.
        u = h * v * p + (1 - h) * (p + v * (1 - p))
        return (1 - u < p).astype(h.dtype), 0.5 - u


class DisARM(Antithetic):
    """(F(h) − F(h̃))·½(h − h̃)·σ(|a|), which is `ARM` with u averaged out (Dong et al. 2020)."""

    def mirror(self, units: StochasticUnits, h: Array) -> tuple[Array, Array]:
        a, direction = raw(units.logits), 2 * h - 1  # h − h̃, where they differ
        # Given h, h̃ differs from it with probability min(1, P(1 − h)/P(h)).
        differs = random.current().bernoulli(np.exp(np.minimum(-direction * a, 0)))
        return h - direction * differs, 0.5 * direction * differs * sigmoid(abs(a))
