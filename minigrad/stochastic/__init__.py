"""Stochastic units, estimators of their gradients, and an audit of what each really computes.

Read `units.py` and `objective.py` first. The estimators are in `rules.py`, `scores.py` and
`antithetic.py`, each in a few lines beside its formula.
"""

from minigrad.stochastic.antithetic import ARM, DisARM
from minigrad.stochastic.auditing import Audit, audit, network_audit
from minigrad.stochastic.estimator import Estimator, Exact
from minigrad.stochastic.functional import (
    ESTIMATORS,
    Bernoulli,
    bernoulli,
    categorical,
    expectation,
    get_estimator,
    network_expectation,
)
from minigrad.stochastic.rules import DARN, BackwardRule, Gumbel, Identity, ReinMax, StraightThrough
from minigrad.stochastic.scores import (
    RLOO,
    VIMCO,
    ImportanceWeighted,
    MuProp,
    Reinforce,
    ScoreFunction,
)

__all__ = [
    "ARM",
    "DARN",
    "ESTIMATORS",
    "RLOO",
    "VIMCO",
    "Audit",
    "BackwardRule",
    "Bernoulli",
    "DisARM",
    "Estimator",
    "Exact",
    "Gumbel",
    "Identity",
    "ImportanceWeighted",
    "MuProp",
    "ReinMax",
    "Reinforce",
    "ScoreFunction",
    "StraightThrough",
    "audit",
    "bernoulli",
    "categorical",
    "expectation",
    "get_estimator",
    "network_audit",
    "network_expectation",
]
