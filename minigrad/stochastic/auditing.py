"""Measure an estimator's bias and variance, and the angle between its mean and the true gradient.

Where it can, the audit enumerates every outcome of the estimator's random draws, and so is exact.
The estimator needs no changes for that. It is run once per outcome, under a generator that takes
its choices from a script and multiplies together their probabilities.
"""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from minigrad import random
from minigrad.arrays import Array, devices
from minigrad.core import Tensor, raw, recording
from minigrad.functional.transforms import gradients
from minigrad.stochastic.estimators import Exact
from minigrad.stochastic.functional import get_estimator, objective_for
from minigrad.stochastic.objective import (
    MAX_ENTRIES,
    MAX_STATES,
    Estimator,
    Network,
    Objective,
    as_logits,
)

_REPEATS = 10  # reruns of the first outcome, to detect randomness that bypasses the generator


@dataclass(frozen=True, eq=False)
class Audit:
    """An estimator's gradient beside the true one. Arrays are flat, with an entry per parameter.

    If `exact`, all `runs` outcomes were enumerated and the margins are 0. Otherwise the figures
    come from `runs` samples, and the intervals `bias ± bias_margin` all hold at once with about the
    stated `confidence`, by the central limit theorem. So do `variance ± variance_margin`.
    """

    gradient: Array  # the true gradient
    mean: Array  # of the estimate, as is the variance
    variance: Array
    bias_margin: Array
    variance_margin: Array
    exact: bool
    runs: int
    confidence: float

    @property
    def bias(self) -> Array:
        """The estimator's mean minus the true gradient."""
        return self.mean - self.gradient

    @property
    def angle(self) -> float:
        """Degrees between the mean and the true gradient, or NaN if either is 0."""
        lengths = np.linalg.norm(self.mean), np.linalg.norm(self.gradient)
        if not min(lengths) > 1e-12 * max(lengths):
            return math.nan
        u, v = self.mean / lengths[0], self.gradient / lengths[1]
        # Unlike arccos(u·v), this formula stays accurate for small angles.
        return math.degrees(2 * math.atan2(np.linalg.norm(u - v), np.linalg.norm(u + v)))

    @property
    def angle_margin(self) -> float:
        """The largest possible error of `angle`, in degrees, if the bias is within its margins."""
        radius, length = np.linalg.norm(self.bias_margin), np.linalg.norm(self.mean)
        return math.degrees(math.asin(radius / length)) if radius < length else 180.0 * bool(radius)

    def __str__(self) -> str:
        figures = [
            ("|bias|", np.linalg.norm(self.bias), np.linalg.norm(self.bias_margin), ""),
            ("variance", self.variance.sum(), self.variance_margin.sum(), ""),
            ("angle", self.angle, self.angle_margin, "°"),
        ]
        text = ", ".join(
            f"{name} {value:.4g}{'' if self.exact else f' ± {margin:.2g}'}{unit}"
            for name, value, margin, unit in figures
        )
        if self.exact:
            return f"{text} (exact, over {self.runs} outcome{'s' * (self.runs > 1)})"
        return f"{text} ({self.confidence:.4g} confidence, from {self.runs} runs)"


class AuditOptions(TypedDict, total=False):
    """The options of `network_audit`."""

    n_samples: int | None
    log: bool
    categorical: bool
    against: str
    runs: int
    confidence: float
    seed: int | None


def audit(
    f: Callable[[Tensor], ArrayLike],
    logits: ArrayLike,
    estimator: str | Estimator,
    **options: Unpack[AuditOptions],
) -> Audit:
    """Audit the gradient of `expectation(f, logits, estimator)` for the logits, in float64.

    See `network_audit` for the options.

        >>> print(audit(lambda h: ((h - 0.4) ** 2).sum(axis=-1), [1.0], "straight_through"))
        |bias| 0.09086, variance 0.0304, angle 0° (exact, over 2 outcomes)
    """
    leaf = as_logits(logits).detach().astype(np.float64)
    leaf.requires_grad = True
    return network_audit(lambda draw: f(draw(leaf)), [leaf], estimator, **options)


@recording(True)
def network_audit(
    network: Network,
    parameters: Iterable[Tensor],
    estimator: str | Estimator,
    *,
    n_samples: int | None = None,
    log: bool = False,
    categorical: bool = False,
    against: str = "expectation",
    runs: int = 4096,
    confidence: float = 0.99,
    seed: int | None = None,
) -> Audit:
    """Audit the gradient of `network_expectation(network, estimator).sum()` for `parameters`.

    The true gradient is a sum over all states of the units, so a large network is refused. The
    estimator is run once for each outcome of its `bernoulli` and `categorical` draws, which gives
    its exact mean and variance. If there are more than `runs` outcomes, or if it draws other noise,
    it is sampled `runs` times instead, from `seed`, and the margins have the given `confidence`.
    Every run gets a copy of the estimator, so a learned baseline stays as it is.

    against: with `log`, which gradient counts as the true one: that of the "expectation",
             log E exp f, or that of the mean M-sample "criterion", E log (1/M) Σ exp f.

    A sampled audit misses an outcome that is too rare to occur in `runs` draws, as at a saturated
    unit. Draws from a generator of your own cannot be enumerated, and are noticed only if repeated
    runs differ. Rounding alone shows as a bias of about 10⁻⁷ with float32 parameters, and 10⁻¹⁵
    with float64 ones.
    """
    parameters, chosen = list(parameters), get_estimator(estimator)
    objective = objective_for(chosen, network, n_samples, log, categorical)
    if against not in ("expectation", "criterion"):
        raise ValueError(f'against must be "expectation" or "criterion", not {against!r}')
    if runs < 100 or not 0 < confidence < 1:
        raise ValueError(f"need runs ≥ 100 and 0 < confidence < 1, got {runs} and {confidence}")
    if not 0 < (size := sum(p.size for p in parameters)) <= MAX_ENTRIES // runs:
        raise ValueError(f"{runs} runs can audit 1 to {MAX_ENTRIES // runs} numbers, not {size}")

    def gradient_of(estimate: Callable[[Objective], Tensor]) -> Array:
        # The graph is kept, since the network may use a tensor that was computed outside it.
        found = gradients(estimate(objective).sum(), parameters, retain_graph=True)
        return np.concatenate([g.numpy().ravel() for g in found], dtype=np.float64)

    def run() -> Array:
        return gradient_of(copy.deepcopy(chosen).estimate)

    true_value = _mean_criterion if log and against == "criterion" else Exact().estimate
    with random.Generator(0) as unused:
        truth = gradient_of(true_value)
    if unused.state != random.Generator(0).state:
        raise ValueError(
            "the objective draws random numbers of its own, so its true gradient is unknown: "
            "make every stochastic layer a draw(logits) of network_audit"
        )
    if not np.isfinite(truth).all():
        raise ValueError("the true gradient is not finite: check the logits and the values of f")

    if outcomes := all_outcomes(run, runs):
        results, probabilities = outcomes
        mean, zeros = probabilities @ results, np.zeros(size)
        variance = probabilities @ (results - mean) ** 2
        return Audit(truth, mean, variance, zeros, zeros, True, len(results), 1.0)

    from statistics import NormalDist

    with random.Generator(seed):
        results = np.array([run() for _ in range(runs)])
    mean, variance = results.mean(axis=0), results.var(axis=0, ddof=1)
    # Bonferroni correction: each of the `size` intervals gets an equal share of 1 − confidence.
    half_width = -NormalDist().inv_cdf((1 - confidence) / (2 * size)) / math.sqrt(runs)
    margins = half_width * np.sqrt(variance), half_width * np.std((results - mean) ** 2, axis=0)
    return Audit(truth, mean, variance, *margins, False, runs, confidence)


def _mean_criterion(objective: Objective) -> Tensor:
    """Return the exact E log (1/M) Σ exp f for each row, by summing over multisets of M states."""
    log_probs, values = objective.enumerate()
    n_states, m = len(values), objective.n_samples
    count = math.comb(n_states + m - 1, m)
    if count * m > 4 * MAX_STATES or count * m * values[0].size > MAX_ENTRIES:
        raise ValueError(f"too large to enumerate: all sets of {m} samples from {n_states} states")
    sets = list(itertools.combinations_with_replacement(range(n_states), m))
    log_orders = [  # the log multinomial coefficient: in how many orders each set can be drawn
        math.lgamma(m + 1) - sum(math.lgamma(n + 1) for n in Counter(states).values())
        for states in sets
    ]
    index = devices.asarray(np.array(sets).T, values.device)  # (M, sets)
    orders = devices.asarray(log_orders, values.device).reshape(-1, *[1] * (values.ndim - 1))
    set_probs = np.exp(log_probs[index].sum(axis=0) + orders)
    return (objective.terms(values[index])[0] * set_probs).sum(axis=0)


# ------------------------------------------------------------------------- enumerating the outcomes


class Scripted(random.Generator):
    """A generator whose k-th discrete draw takes option `script[k]`, or 0 past the script's end.

    Each unit is one draw, and options of probability 0 are skipped. `probability` is that of the
    choices so far. At a continuous draw, or when there are more than `limit` outcomes, it sets
    `gave_up` and draws at random from then on.
    """

    def __init__(self, script: list[int], limit: int):
        super().__init__(0)
        self.script, self.limit = list(script), limit
        self.n_options: list[int] = []  # how many options each draw so far had
        self.probability, self.gave_up = 1.0, False

    def bernoulli(self, p: Array) -> Array:
        return self.categorical(np.stack([1 - raw(p), raw(p)], axis=-1))[..., 1]

    def categorical(self, p: Array) -> Array:
        table = devices.asarray(raw(p), "cpu").reshape(-1, p.shape[-1])
        one_hot = np.zeros_like(table)
        for row, probs in zip(one_hot, table, strict=True):
            options = np.flatnonzero(probs)
            if len(options) > 1:
                self.n_options.append(len(options))
                if self.gave_up or math.prod(self.n_options) > self.limit:
                    return super().categorical(p)
                self.script += [0] * (len(self.n_options) - len(self.script))
                options = options[self.script[len(self.n_options) - 1] :]
            row[options[0]] = 1
            self.probability *= float(probs[options[0]] / probs.sum())
        return devices.asarray(one_hot.reshape(p.shape), devices.device_of(raw(p)))

    def _source(self) -> "np.random.Generator":
        """Every unscripted draw gets its random numbers here, so enumeration has failed."""
        self.gave_up = True
        return super()._source()

    def next_script(self) -> list[int] | None:
        """The script of the next outcome, or None after the last.

        It counts like an odometer, advancing the last draw that has an option left.
        """
        for k in reversed(range(len(self.n_options))):
            if self.script[k] + 1 < self.n_options[k]:
                return [*self.script[:k], self.script[k] + 1]
        return None


def all_outcomes(compute: Callable[[], Array], limit: int) -> tuple[Array, Array] | None:
    """Return every result that `compute` can give, stacked, and the probability of each.

    Return None if there are more than `limit`, or if `compute` is random in any other way than by
    the current generator's `bernoulli` and `categorical`.
    """
    results, probabilities = [], []
    script: list[int] | None = []
    while script is not None:
        with Scripted(script, limit) as generator:
            results.append(compute())
        if generator.gave_up or len(results) > limit:
            return None
        probabilities.append(generator.probability)
        script = generator.next_script()
    for _ in range(_REPEATS):
        with Scripted([], limit):
            if not np.allclose(compute(), results[0], rtol=1e-6, atol=0, equal_nan=True):
                return None
    return np.array(results), np.array(probabilities)
