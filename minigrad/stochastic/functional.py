"""The functions that users call: stochastic units and expectations, with a choice of estimator."""

from collections.abc import Callable
from functools import partial

from numpy.typing import ArrayLike

from minigrad.core import Tensor
from minigrad.nn.module import Module
from minigrad.stochastic import estimators
from minigrad.stochastic.objective import (
    Estimator,
    Network,
    Objective,
    OneHotUnits,
    StochasticUnits,
    as_logits,
)

ESTIMATORS: dict[str, Callable[[], Estimator]] = {
    "identity": estimators.Identity,
    "straight_through": estimators.StraightThrough,
    "darn": estimators.DARN,
    "reinmax": estimators.ReinMax,
    "gumbel": estimators.Gumbel,
    "gumbel_hard": partial(estimators.Gumbel, hard=True),
    "reinforce": estimators.Reinforce,
    "reinforce_average": partial(estimators.Reinforce, "average"),
    "reinforce_per_unit": partial(estimators.Reinforce, "per_unit"),
    "importance_weighted": estimators.ImportanceWeighted,
    "centred": partial(estimators.ImportanceWeighted, centre=1.0),
    "rloo": estimators.RLOO,
    "vimco": estimators.VIMCO,
    "muprop": estimators.MuProp,
    "arm": estimators.ARM,
    "disarm": estimators.DisARM,
    "exact": estimators.Exact,
}


def get_estimator(estimator: str | Estimator) -> Estimator:
    """Make the estimator of that name in `ESTIMATORS`. An `Estimator` is returned as it is."""
    if isinstance(estimator, Estimator):
        return estimator
    if not isinstance(estimator, str):
        raise TypeError(f"an estimator is a name or an instance of Estimator, not {estimator!r}")
    if estimator not in ESTIMATORS:
        raise ValueError(f"unknown estimator {estimator!r}: use one of {', '.join(ESTIMATORS)}")
    return ESTIMATORS[estimator]()


def bernoulli(logits: ArrayLike, estimator: str | Estimator = "straight_through") -> Tensor:
    """Draw binary units that are 1 with probability σ(logits), as a tensor of the same shape.

    Gradients pass back through them by the rule `estimator`: "identity", "straight_through",
    "darn", "reinmax", "gumbel" (whose units lie between 0 and 1) or "gumbel_hard". All these are
    biased. For an unbiased estimator, use `expectation`.
    """
    return _backward_rule(estimator).sample(StochasticUnits(as_logits(logits)))


def categorical(logits: ArrayLike, estimator: str | Estimator = "straight_through") -> Tensor:
    """One-hot units with probabilities softmax(logits) along the last axis. See `bernoulli`."""
    return _backward_rule(estimator, categorical=True).sample(OneHotUnits(as_logits(logits)))


def _backward_rule(
    estimator: str | Estimator, categorical: bool = False
) -> estimators.BackwardRule:
    """`get_estimator`, but refusing any estimator that cannot work inside a single unit."""
    rule = get_estimator(estimator)
    if not isinstance(rule, estimators.BackwardRule):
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
        relaxed = isinstance(self.estimator, estimators.Gumbel) and not self.training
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
    samples, so whatever precedes it is computed once for all of them. Some estimators call
    `network` more than once.

    The layers are all binary or all categorical: to mix them, nest two calls. Only "exact" gives
    true higher derivatives. A backward rule, such as "straight_through", gives the derivatives of
    its own formula at a fixed sample. The other estimators raise an error if asked for them.
    """
    chosen = get_estimator(estimator)
    if isinstance(estimator, str) and isinstance(chosen, estimators.Reinforce) and chosen.baseline:
        raise ValueError(
            f"{estimator} learns its baseline over many calls: make "
            f'Reinforce("{chosen.baseline}") once, and pass that object to each'
        )
    return chosen.estimate(objective_for(chosen, network, n_samples, log, categorical))


def objective_for(
    estimator: Estimator, network: Network, n_samples: int | None, log: bool, categorical: bool
) -> Objective:
    """Check that `estimator` can work with these options, and build its `Objective`."""
    n_samples = estimator.min_samples if n_samples is None else n_samples
    estimator.check(n_samples, categorical)
    return Objective(network, n_samples, log, categorical)
