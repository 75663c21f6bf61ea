"""What an estimator really computes: its bias, variance and angle against the true gradient."""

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
from minigrad.core import Tensor, recording
from minigrad.functional.transforms import gradients
from minigrad.stochastic.estimator import Estimator, Exact
from minigrad.stochastic.functional import get_estimator, objective_for
from minigrad.stochastic.objective import MAX_ENTRIES, MAX_STATES, Network, Objective, as_logits
from minigrad.stochastic.outcomes import all_outcomes


@dataclass(frozen=True, eq=False)
class Audit:
    """An estimator's gradient beside the true one. Arrays are flat, with an entry per parameter.

    If `exact`, all `runs` outcomes were enumerated and the margins are 0. Otherwise the figures
    come from `runs` samples, and the intervals `bias ± bias_margin` all hold at once with about the
    stated `confidence`, by the central limit theorem. So do `variance ± variance_margin`.
    """

    gradient: Array  # the truth
    mean: Array
    variance: Array
    bias_margin: Array
    variance_margin: Array
    exact: bool
    runs: int
    confidence: float

    @property
    def bias(self) -> Array:
        return self.mean - self.gradient

    @property
    def angle(self) -> float:
        """Degrees between the mean and the true gradient, or NaN if either is 0."""
        lengths = np.linalg.norm(self.mean), np.linalg.norm(self.gradient)
        if not min(lengths) > 1e-12 * max(lengths):
            return math.nan
        u, v = self.mean / lengths[0], self.gradient / lengths[1]
        # Unlike arccos(u·v), this keeps its digits near 0.
        return math.degrees(2 * math.atan2(np.linalg.norm(u - v), np.linalg.norm(u + v)))

    @property
    def angle_margin(self) -> float:
        """The most that the angle can be off, if the bias is within its margins."""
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

    The true gradient comes from a sum over all states, and too many of those are refused. The
    estimator is run once for each outcome of its `bernoulli` and `categorical` draws, which is
    exact. If there are more than `runs`, or it draws other noise, it is sampled `runs` times.
    Every run gets a copy of the estimator, so a learned baseline stays as it is.

    against: with `log`, what counts as the truth: the gradient of the "expectation",
             log E exp f, or of the mean M-sample "criterion", E log (1/M) Σ exp f.

    A sampled audit misses an outcome that is too rare to occur in `runs` draws, as at a saturated
    unit. A generator of your own cannot be scripted, and is noticed only if repeated runs differ.
    Make the parameters float64 to see a bias of 10⁻¹⁵ and not 10⁻⁷.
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
    # The chance of a miss is shared out among the entries (Bonferroni).
    reach = -NormalDist().inv_cdf((1 - confidence) / (2 * size)) / math.sqrt(runs)
    margins = reach * np.sqrt(variance), reach * np.std((results - mean) ** 2, axis=0)
    return Audit(truth, mean, variance, *margins, False, runs, confidence)


def _mean_criterion(objective: Objective) -> Tensor:
    """E log (1/M) Σ exp f, by a sum over every multiset of M states."""
    log_probs, values = objective.enumerate()
    n_states, m = len(values), objective.n_samples
    count = math.comb(n_states + m - 1, m)
    if count * m > 4 * MAX_STATES or count * m * values[0].size > MAX_ENTRIES:
        raise ValueError(f"too large to enumerate: all sets of {m} samples from {n_states} states")
    sets = list(itertools.combinations_with_replacement(range(n_states), m))
    log_orders = [
        math.lgamma(m + 1) - sum(math.lgamma(n + 1) for n in Counter(states).values())
        for states in sets
    ]
    index = devices.asarray(np.array(sets).T, values.device)  # (M, sets)
    orders = devices.asarray(log_orders, values.device).reshape(-1, *[1] * (values.ndim - 1))
    chances = np.exp(log_probs[index].sum(axis=0) + orders)
    return (objective.terms(values[index])[0] * chances).sum(axis=0)
