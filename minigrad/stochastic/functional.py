"""Stochastic units and expectations, with an estimator chosen by name or given as an object."""

from collections.abc import Callable
from functools import partial

from numpy.typing import ArrayLike

from minigrad.core import Tensor
from minigrad.nn.module import Module
from minigrad.stochastic import antithetic, rules, scores
from minigrad.stochastic.estimator import Estimator, Exact
from minigrad.stochastic.objective import Network, Objective, as_logits
from minigrad.stochastic.rules import BackwardRule
from minigrad.stochastic.units import OneHotUnits, Units

ESTIMATORS: dict[str, Callable[[], Estimator]] = {
    "identity": rules.Identity,
    "straight_through": rules.StraightThrough,
    "darn": rules.DARN,
    "reinmax": rules.ReinMax,
    "gumbel": rules.Gumbel,
    "gumbel_hard": partial(rules.Gumbel, hard=True),
    "reinforce": scores.Reinforce,
    "reinforce_average": partial(scores.Reinforce, "average"),
    "reinforce_per_unit": partial(scores.Reinforce, "per_unit"),
    "importance_weighted": scores.ImportanceWeighted,
    "centred": partial(scores.ImportanceWeighted, centre=1.0),
    "rloo": scores.RLOO,
    "vimco": scores.VIMCO,
    "muprop": scores.MuProp,
    "arm": antithetic.ARM,
    "disarm": antithetic.DisARM,
    "exact": Exact,
}


def get_estimator(estimator: str | Estimator) -> Estimator:
    """A new estimator of that name in `ESTIMATORS`. An estimator is returned as it is."""
    if isinstance(estimator, Estimator):
        return estimator
    if not isinstance(estimator, str):
        raise TypeError(f"an estimator is a name or an instance of Estimator, not {estimator!r}")
    if estimator not in ESTIMATORS:
        raise ValueError(f"unknown estimator {estimator!r}: use one of {', '.join(ESTIMATORS)}")
    return ESTIMATORS[estimator]()


def bernoulli(logits: ArrayLike, estimator: str | Estimator = "straight_through") -> Tensor:
    """Binary units that are 1 with probability σ(logits), and pass gradients back by a rule.

    The rules are "identity", "straight_through", "darn", "reinmax", "gumbel" (whose units lie
    between 0 and 1) and "gumbel_hard". All are biased; `expectation` also has unbiased estimators.
    """
    return _backward_rule(estimator).sample(Units(as_logits(logits)))


def categorical(logits: ArrayLike, estimator: str | Estimator = "straight_through") -> Tensor:
    """One-hot units with probabilities softmax(logits) along the last axis. See `bernoulli`."""
    return _backward_rule(estimator, categorical=True).sample(OneHotUnits(as_logits(logits)))


def _backward_rule(estimator: str | Estimator, categorical: bool = False) -> BackwardRule:
    rule = get_estimator(estimator)
    if not isinstance(rule, BackwardRule):
        raise ValueError(
            f"{type(rule).__name__} needs the value of the objective, which a unit never sees: "
            'use expectation(f, logits, estimator), or a backward rule such as "straight_through"'
        )
    rule.check(1, categorical)
    return rule


class Bernoulli(Module):
    """`bernoulli` as a layer. In eval mode it still samples, and its units are always 0 or 1."""

    def __init__(self, estimator: str | Estimator = "straight_through"):
        self.estimator = _backward_rule(estimator)

    def forward(self, logits: ArrayLike) -> Tensor:
        relaxed = isinstance(self.estimator, rules.Gumbel) and not self.training
        return bernoulli(self.as_input(logits), "straight_through" if relaxed else self.estimator)


def expectation(
    f: Callable[[Tensor], ArrayLike],
    logits: ArrayLike,
    estimator: str | Estimator = "rloo",
    *,
    n_samples: int | None = None,
    log: bool = False,
    categorical: bool = False,
) -> Tensor:
    """An estimate of E f(h), h ~ Bernoulli(σ(logits)), whose gradient is the estimator's.

    f:           maps a tensor of shape (..., n) to one value per row, (...). It gets all samples
                 at once, on a new first axis. Parameters that it uses get their gradients too.
    logits:      shape (..., n). The result has shape (...).
    n_samples:   M, by default the fewest that the estimator can work with.
    log:         estimate log E exp f(h), by log (1/M) Σ exp f (Berglund 2017, Eq. 3.75).
    categorical: the logits have shape (..., n, classes), and each of the n units is one-hot.

        >>> round(expectation(lambda h: h.sum(axis=-1), [0.0, 0.0, 0.0], "exact").item(), 6)
        1.5
    """
    return network_expectation(
        lambda draw: f(draw(logits)),
        estimator,
        n_samples=n_samples,
        log=log,
        categorical=categorical,
    )


def network_expectation(
    network: Network,
    estimator: str | Estimator = "rloo",
    *,
    n_samples: int | None = None,
    log: bool = False,
    categorical: bool = False,
) -> Tensor:
    """`expectation` through any number of stochastic layers.

    `network(draw)` calls `draw(logits)` to get each layer's states, and returns f. For two layers,
    that is `lambda draw: f(draw(second(draw(first(x)))))`. The first draw adds the axis of the M
    samples, so all that comes before it is computed once. An estimator may call `network` again.

    The layers are all binary or all categorical: to mix them, nest two calls. Only "exact" has true
    higher derivatives. A backward rule's are those of the rule at a fixed sample, and the others
    raise an error.
    """
    chosen = get_estimator(estimator)
    if isinstance(estimator, str) and isinstance(chosen, scores.Reinforce) and chosen.baseline:
        raise ValueError(
            f"{estimator} learns its baseline over many calls: make "
            f'Reinforce("{chosen.baseline}") once, and pass that object to each'
        )
    return chosen.estimate(objective_for(chosen, network, n_samples, log, categorical))


def objective_for(
    estimator: Estimator, network: Network, n_samples: int | None, log: bool, categorical: bool
) -> Objective:
    """The objective to hand to `estimator`, once it is known to work there."""
    n_samples = estimator.min_samples if n_samples is None else n_samples
    estimator.check(n_samples, categorical)
    return Objective(network, n_samples, log, categorical)
