"""Stochastic units, estimators of their gradients, and an audit of their bias and variance.

Read `estimators.py` first: it has every estimator, each in a few lines beside its formula.
`objective.py` runs the network for them, `functional.py` has the functions that users call, and
`auditing.py` has the audit.
"""

from minigrad.stochastic.auditing import Audit, audit, network_audit
from minigrad.stochastic.estimators import (
    ARM,
    DARN,
    RLOO,
    VIMCO,
    BackwardRule,
    DisARM,
    Exact,
    Gumbel,
    Identity,
    ImportanceWeighted,
    MuProp,
    Reinforce,
    ReinMax,
    ScoreFunction,
    StraightThrough,
)
from minigrad.stochastic.functional import (
    ESTIMATORS,
    Bernoulli,
    bernoulli,
    categorical,
    expectation,
    get_estimator,
    network_expectation,
)
from minigrad.stochastic.objective import Estimator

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
