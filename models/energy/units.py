"""The types of unit that a layer can have: binary, Gaussian and one-hot.

Each is a distribution of `minigrad.distributions`, written as an exponential family:

    p(x | a) = exp(a·x + log_measure(x) − log_normalizer(a))

`a` is the units' input: their bias plus the weighted sum of their neighbours. Models, samplers and
estimators know a type only through this form. `x` and `a` are (rows, units).
"""

import math
from typing import TypeAlias

import numpy as np

import minigrad as mg
from minigrad import distributions
from minigrad.arrays import Array, Operand, devices
from minigrad.data.rows import blocks


class Units(distributions.Distribution):
    """Base class of the unit types.

    A subclass writes `mean(a)`, its inverse `input_for(mean)`, `sample(a)`, `log_normalizer` and,
    unless that term is 0, `log_measure`.
    """

    binary = False  # whether the states are 0 and 1, so that they can be enumerated
    unit_interval = False  # whether data must lie in [0, 1], and are read as probabilities

    def log_normalizer(self, a: Array) -> Array:
        """log Σ_x exp(a·x + log_measure(x)), which sums the units out. Differentiable, (rows,)."""
        raise NotImplementedError

    def log_measure(self, x: Array) -> Operand:
        """The term of log p(x | a) that does not depend on `a`, for each row."""
        return 0.0

    def unit_normalizers(self, a: Array) -> Array:
        """Each unit's term of `log_normalizer`, in the shape of `a`."""
        return self.log_normalizer(a[..., None])

    def draw(self, p: Array) -> Array:
        """Sample states from data `p` in [0, 1], which are read as the units' probabilities."""
        return mg.random.current().bernoulli(p)

    def check(self, rows: Array) -> None:
        """Raise a ValueError if `rows` cannot be data for these units. NaN is allowed."""

    def log_prob(self, x: Array, a: Array, known: Array | None = None) -> Array:
        if known is not None:
            return super().log_prob(x, a, known)
        return (a * x).sum(axis=-1) + self.log_measure(x) - self.log_normalizer(a)


class Binary(distributions.Bernoulli, Units):
    """Units that are 1 with probability σ(a), and otherwise 0 (Berglund 2017, Eq. 2.10)."""

    binary = unit_interval = True

    def log_normalizer(self, a: Array) -> Array:
        return mg.softplus(a).sum(axis=-1)


class Gaussian(distributions.Gaussian, Units):
    """Real units with mean a and variance 1.

    A machine with these as its visible units also learns a scale for each column of the data.
    """

    def __init__(self) -> None:
        super().__init__(log_std=0.0)

    def log_normalizer(self, a: Array) -> Array:
        return (a * a + math.log(2 * math.pi)).sum(axis=-1) / 2

    def log_measure(self, x: Array) -> Array:
        return (x * x).sum(axis=-1) / -2


class OneHot(distributions.Categorical, Units):
    """Groups of units, each with exactly one unit on. A group encodes one categorical variable."""

    unit_interval = True

    def log_normalizer(self, a: Array) -> Array:
        return self.by_group(lambda group: mg.logsumexp(group, -1, keepdims=True), a).sum(axis=-1)

    def unit_normalizers(self, a: Array) -> Array:
        """Each group's term of `log_normalizer`, divided evenly among the group's units."""

        def spread(group: Array) -> Array:
            return mg.logsumexp(group, -1, keepdims=True) / group.shape[-1] + np.zeros_like(group)

        return self.by_group(spread, a)

    def draw(self, p: Array) -> Array:
        return self.by_group(mg.random.current().categorical, p)

    def check(self, rows: Array) -> None:
        def faulty(group: Array) -> Array:
            """Whether a row's group is partly NaN, or is known and does not sum to 1."""
            unknown: Array = np.isnan(group).mean(axis=-1, keepdims=True)
            off: Array = abs(group.sum(axis=-1, keepdims=True) - 1)
            return np.where(unknown > 0, unknown < 1, off > 1e-3)

        first = 0
        for block in blocks(rows):
            for row, group in np.argwhere(devices.asarray(self.by_group(faulty, block), "cpu")):
                raise ValueError(
                    f"group {group} of row {first + row} must sum to 1, or be all NaN: "
                    "categorical units take one-hot columns, as from nn.one_hot"
                )
            first += len(block)


Kind: TypeAlias = str | Units | distributions.Categorical


def as_units(kind: Kind) -> Units:
    """The `Units` for a name or a categorical distribution. A `Units` is returned as it is."""
    if isinstance(kind, Units):
        return kind
    if isinstance(kind, distributions.Categorical):
        return OneHot(kind.sizes)
    if kind not in ("binary", "gaussian"):
        raise ValueError(
            f'unknown unit type {kind!r}: use "binary", "gaussian", a Units object, or '
            "mg.distributions.Categorical(sizes) for one-hot groups of those sizes"
        )
    return Binary() if kind == "binary" else Gaussian()


def binary_entropy(p: Array) -> Array:
    """−p log p − (1 − p) log(1 − p) in nats, which is 0 at p = 0 and at p = 1."""
    terms: list[Array] = [q * np.log(q + (q == 0)) for q in (p, 1 - p)]
    return -(terms[0] + terms[1])
