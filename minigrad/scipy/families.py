"""The base classes of the distributions in stats.py, and their handling of invalid values."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array
from minigrad.arrays.devices import check_cast
from minigrad.ops.helpers import arrays, nan_where
from minigrad.scipy.forwarding import from_scipy

Pair = tuple[float, float]  # the ends of a support, or the values below and above it
quiet = np.errstate(divide="ignore", invalid="ignore")  # for formulas evaluated off the support


def as_float64(*values: ArrayLike) -> list[Array]:
    """Convert the values to float64 arrays, and refuse complex ones."""
    # Python numbers become float64 first. Beside a float32 array, `arrays` would round them.
    items = arrays(*[np.float64(cast(float, v)) if type(v) in (int, float) else v for v in values])
    for a in items:
        check_cast(a, float)
    return [a.astype(float, copy=False) for a in items]


def standardised(x: ArrayLike, loc: ArrayLike, scale: ArrayLike, *shapes: ArrayLike) -> list[Array]:
    """Return z = (x − loc) / scale, log scale, and the shape parameters, all in float64.

    A scale or shape parameter that is not positive becomes NaN.
    """
    x, loc, *positive = as_float64(x, loc, scale, *shapes)
    scale, *rest = (nan_where(p <= 0, p) for p in positive)
    return [(x - loc) / scale, np.log(scale), *rest]


def outside_support(outside: Array, log_density: Array, *parameters: Array) -> Array:
    """Return `log_density` with −∞ where `outside` is true, and NaN where a parameter is NaN."""
    return nan_where(np.isnan(sum(parameters)), np.where(outside, -np.inf, log_density))


def on_support(formula: Callable[[Array], Array], z: Array, support: Pair, outside: Pair) -> Array:
    """Return `formula(z)` within `support`, `outside[0]` below it and `outside[1]` above it."""
    below, above = (z < support[0]) | (z == -np.inf), (z > support[1]) | (z == np.inf)
    inside = formula(np.where(below | above, 0.5, z))  # ½ lies in every support here
    return cast(Array, np.where(below, outside[0], np.where(above, outside[1], inside))[()])


def log_probability(p: Array, complement: Array) -> Array:
    """Return log p. For p ≥ ½, use log1p of the `complement` 1 − p, which has more digits."""
    small = p < 0.5
    near_one = np.log1p(-np.where(small, 0, complement))
    return cast(Array, np.where(small, np.log(np.where(small, p, 1)), near_one)[()])


class Family:
    """A family of distributions, named as in `scipy.stats`, from which it gets any missing method.

    Calling it fixes its parameters: `norm(1, 2).logpdf(x)`.
    """

    def __init__(self, name: str):
        self.name = name

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        return from_scipy("stats", f"{self.name}.{method}")

    def __call__(self, *args: ArrayLike, **kwargs: ArrayLike) -> "Frozen":
        return Frozen(self, args, kwargs)


class Density(Family):
    """A continuous family. A subclass defines `logpdf`."""

    def pdf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        return cast(Array, np.exp(self.logpdf(*args, **kwargs)))


class Frozen:
    """A distribution with fixed parameters, which it passes to each method of its family."""

    def __init__(self, family: Family, args: tuple[ArrayLike, ...], kwargs: dict[str, ArrayLike]):
        self._family, self._args, self._kwargs = family, args, kwargs

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        if hasattr(type(self._family), method):
            ours = getattr(self._family, method)
            return lambda *x: ours(*x, *self._args, **self._kwargs)
        frozen = from_scipy("stats", f"{self._family.name}.__call__")(*self._args, **self._kwargs)
        return getattr(frozen, method)


class LocationScale(Density, ABC):
    """The distribution of loc + scale·z. A subclass gives the formulas for z, valid on `_support`.

    sf is the survival function, 1 − cdf. It has its own formula, to keep its digits in the tail.
    """

    _support: Pair = (-np.inf, np.inf)

    @abstractmethod
    def _logpdf(self, z: Array) -> Array: ...

    @abstractmethod
    def _cdf(self, z: Array) -> Array: ...

    @abstractmethod
    def _sf(self, z: Array) -> Array: ...

    def _logcdf(self, z: Array) -> Array:
        return log_probability(self._cdf(z), self._sf(z))

    def _logsf(self, z: Array) -> Array:
        return log_probability(self._sf(z), self._cdf(z))

    def logpdf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        z, log_scale = standardised(x, loc, scale)
        return on_support(self._logpdf, z, self._support, (-np.inf, -np.inf)) - log_scale

    def cdf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return on_support(self._cdf, standardised(x, loc, scale)[0], self._support, (0, 1))

    def sf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return on_support(self._sf, standardised(x, loc, scale)[0], self._support, (1, 0))

    @quiet
    def logcdf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return on_support(self._logcdf, standardised(x, loc, scale)[0], self._support, (-np.inf, 0))

    @quiet
    def logsf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return on_support(self._logsf, standardised(x, loc, scale)[0], self._support, (0, -np.inf))
