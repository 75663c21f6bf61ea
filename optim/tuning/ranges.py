"""The search space: the ranges and lists of choices that a search may try.

Every search method works in the unit cube. A *point* has one coordinate u in [0, 1] for each
hyperparameter, and that hyperparameter's *axis* turns u into a *setting*, the objective's argument.
"""

import bisect
import itertools
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.arrays import HostArray


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included.

    With `log`, each factor of ten is equally likely. With `integer`, the values are whole.
    """

    low: float
    high: float
    log: bool = False
    integer: bool = False

    def __post_init__(self) -> None:
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(f"a range needs finite low < high, got {self.low} and {self.high}")
        if self.log and self.low <= 0:
            raise ValueError(f"a log range must be positive, but it starts at {self.low}")
        if self.integer and (self.low % 1 or self.high % 1):
            raise ValueError(f"an integer range needs whole ends, got {self.low} and {self.high}")


class _NumberAxis:
    """Maps u in [0, 1] onto a `Range`, linearly in the value or in its logarithm."""

    def __init__(self, bounds: Range):
        self.bounds = bounds
        self.size = bounds.high - bounds.low + 1 if bounds.integer else math.inf
        margin = 0.5 * bounds.integer  # so that rounding gives the two ends a full interval each
        self.start = self._warp(bounds.low - margin)
        self.width = self._warp(bounds.high + margin) - self.start

    def _warp(self, values: HostArray | float) -> HostArray:
        """Map values to the scale on which the axis is uniform."""
        return np.asarray(np.log(values) if self.bounds.log else values)

    def _values(self, u: HostArray | float) -> HostArray:
        """The value at each u, rounded if the range is of integers."""
        warped = self.start + u * self.width
        values = np.exp(warped) if self.bounds.log else warped
        values = np.round(values) if self.bounds.integer else values
        return np.asarray(np.clip(values, self.bounds.low, self.bounds.high))

    def setting(self, u: float) -> float:
        kind = int if self.bounds.integer else float
        ends = {0.0: self.bounds.low, 1.0: self.bounds.high}  # exactly, which exp(log) is not
        return kind(ends[u] if u in ends else self._values(u))

    key = setting

    def features(self, u: HostArray) -> HostArray:
        """The position in [0, 1] of each u's value after any rounding: (n,) to (n, 1)."""
        return np.reshape((self._warp(self._values(u)) - self.start) / self.width, (-1, 1))

    def grid(self, size: int) -> HostArray:
        """Up to `size` evenly spaced u from 0 to 1, of which no two give the same value."""
        u = np.linspace(0, 1, size)
        return u[np.unique(self._values(u), return_index=True)[1]]


class _ChoiceAxis:
    """Maps u in [0, 1] onto a list of choices, each of which has an interval of equal width."""

    def __init__(self, choices: Sequence[object]):
        self.choices, self.size = choices, len(choices)

    def _indices(self, u: HostArray | float) -> HostArray:
        count = len(self.choices)
        return np.asarray(np.minimum(u * count, count - 1), int)

    def key(self, u: float) -> int:
        return int(self._indices(u))

    def setting(self, u: float) -> object:
        return self.choices[self.key(u)]

    def features(self, u: HostArray) -> HostArray:
        """One-hot rows (n, choices). Choices have no order, so all are equally far apart."""
        return np.eye(len(self.choices))[self._indices(u)]

    def grid(self, size: int) -> HostArray:
        """The middle of each choice's interval, whatever the `size`."""
        return (np.arange(len(self.choices)) + 0.5) / len(self.choices)


class Space:
    """Named ranges and lists of choices, as a unit cube with one axis for each name.

    `size` is the number of distinct settings, which is infinite if any range is continuous.
    """

    def __init__(self, ranges: Mapping[str, Range | list[Any]]):
        if not ranges:
            raise ValueError("the search space is empty")
        self.axes: dict[str, _NumberAxis | _ChoiceAxis] = {}
        for name, given in ranges.items():
            if not (isinstance(name, str) and isinstance(given, Range | list) and given):
                raise ValueError(
                    f"{name!r} must name a Range(low, high) or a list of choices, got {given!r}"
                )
            self.axes[name] = _NumberAxis(given) if isinstance(given, Range) else _ChoiceAxis(given)
        self.size = math.prod(axis.size for axis in self.axes.values())

    def key(self, point: Sequence[float]) -> tuple[float, ...]:
        """A hashable value that is equal for all points that give the same settings."""
        return tuple(axis.key(u) for axis, u in zip(self.axes.values(), point, strict=True))

    def untried(
        self, suggested: Sequence[float] | None, tried: Container[tuple[float, ...]], seed: int
    ) -> list[float]:
        """Return the `suggested` point, or a random one if it is None or its key is in `tried`."""
        rng = np.random.default_rng(seed)
        while suggested is None or self.key(suggested) in tried:
            suggested = rng.random(len(self.axes)).tolist()
        return list(suggested)

    def settings(self, point: Sequence[float]) -> dict[str, Any]:
        """The objective's keyword arguments at `point`."""
        pairs = zip(self.axes.items(), point, strict=True)
        return {name: axis.setting(u) for (name, axis), u in pairs}

    def features(self, points: HostArray) -> HostArray:
        """The Gaussian process's inputs (n, features) for `points` (n, axes).

        Points that give the same settings get the same features.
        """
        pairs = zip(self.axes.values(), points.T, strict=True)
        return np.hstack([axis.features(u) for axis, u in pairs])

    def grid(self, most: int) -> HostArray:
        """The finest grid of at most `most` points, as an array (points, axes).

        It has every choice, and the same number of values from each range that has so many.
        """

        def ticks(size: int) -> list[HostArray]:
            return [axis.grid(size) for axis in self.axes.values()]

        def count(size: int) -> int:
            return math.prod(map(len, ticks(size)))

        if count(2) > most:
            raise ValueError(f"the smallest grid has {count(2)} points, but trials is {most}")
        size = 1 + bisect.bisect_right(range(2, most + 1), most, key=count)
        return np.array(list(itertools.product(*ticks(size))))
