"""`scipy.stats`: common log-densities and distribution functions, in float64 as in SciPy.

Outside the support a log-density is −∞, and for invalid parameters it is NaN. A method that is not
written here, such as `rvs`, is SciPy's own.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array
from minigrad.arrays.devices import check_cast, module_of
from minigrad.core import raw
from minigrad.guards.custom import unsupported
from minigrad.ops.operands import arrays
from minigrad.ops.slopes import nan_where
from minigrad.scipy import special
from minigrad.scipy.forwarding import from_scipy
from minigrad.scipy.linalg import solve_triangular

__all__ = [
    "bernoulli",
    "beta",
    "binom",
    "cauchy",
    "chi2",
    "dirichlet",
    "expon",
    "gamma",
    "halfcauchy",
    "halfnorm",
    "laplace",
    "lognorm",
    "multivariate_normal",
    "norm",
    "poisson",
    "t",
    "uniform",
]

LOG_2, LOG_PI, LOG_2PI = math.log(2), math.log(math.pi), math.log(2 * math.pi)
Pair = tuple[float, float]
_quiet = np.errstate(divide="ignore", invalid="ignore")  # outside the support


def _floats(*values: ArrayLike) -> list[Array]:
    """As float64 arrays. Beside a float32 array, a Python number would be rounded to float32."""
    items = arrays(*[np.float64(cast(float, v)) if type(v) in (int, float) else v for v in values])
    for a in items:
        check_cast(a, float)
    return [a.astype(float, copy=False) for a in items]


def _standard(x: ArrayLike, loc: ArrayLike, scale: ArrayLike, *shapes: ArrayLike) -> list[Array]:
    """(x − loc) / scale, log scale and the shapes. A scale or shape that is not positive is NaN."""
    x, loc, *positive = _floats(x, loc, scale, *shapes)
    scale, *rest = (nan_where(p <= 0, p) for p in positive)
    return [(x - loc) / scale, np.log(scale), *rest]


def _unless(outside: Array, log_density: Array, *parameters: Array) -> Array:
    """−∞ where x is `outside` the support, but NaN still for invalid parameters."""
    return nan_where(np.isnan(sum(parameters)), np.where(outside, -np.inf, log_density))


def _on_support(formula: Callable[[Array], Array], z: Array, support: Pair, outside: Pair) -> Array:
    """`formula(z)` on the support, and the two values `outside` below and above it."""
    below, above = (z < support[0]) | (z == -np.inf), (z > support[1]) | (z == np.inf)
    inside = formula(np.where(below | above, 0.5, z))  # ½ lies in every support here
    return cast(Array, np.where(below, outside[0], np.where(above, outside[1], inside))[()])


def _log_probability(p: Array, complement: Array) -> Array:
    """log p. Near p = 1 the digits are in the complement, 1 − p."""
    small = p < 0.5
    near_one = np.log1p(-np.where(small, 0, complement))
    return cast(Array, np.where(small, np.log(np.where(small, p, 1)), near_one)[()])


class Family:
    """One distribution. Calling it fixes its parameters: `norm(1, 2).logpdf(x)`."""

    def __init__(self, name: str):
        self.name = name

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        return from_scipy("stats", f"{self.name}.{method}")

    def __call__(self, *args: ArrayLike, **kwargs: ArrayLike) -> "Frozen":
        return Frozen(self, args, kwargs)


class Density(Family):
    def pdf(self, *args: ArrayLike, **kwargs: ArrayLike) -> Array:
        return cast(Array, np.exp(self.logpdf(*args, **kwargs)))


class Frozen:
    """A distribution with its parameters."""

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


class Normal(Density):
    def logpdf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        z, log_scale = _standard(x, loc, scale)
        return -(z**2 + LOG_2PI) / 2 - log_scale

    def cdf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return cast(Array, special.ndtr(_standard(x, loc, scale)[0]))

    def logcdf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return cast(Array, special.log_ndtr(_standard(x, loc, scale)[0]))

    def sf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return self.cdf(loc, x, scale)

    def logsf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return self.logcdf(loc, x, scale)


class StudentT(Density):
    @_quiet
    def logpdf(
        self, x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1
    ) -> Array:
        z, log_scale, df = _standard(x, loc, scale, df)
        constant = special.betaln(df / 2, 0.5) + np.log(df) / 2
        finite = -(df + 1) / 2 * np.log1p(z**2 / df) - constant
        return np.where(df == np.inf, norm.logpdf(z), finite) - log_scale

    def cdf(self, x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        z, _, df = _standard(x, loc, scale, df)
        return cast(Array, special.stdtr(df, z))

    def logcdf(
        self, x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1
    ) -> Array:
        return np.log(self.cdf(x, df, loc, scale))


class Gamma(Density):
    @_quiet
    def logpdf(self, x: ArrayLike, a: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        z, log_scale, a = _standard(x, loc, scale, a)
        return _unless(z < 0, special.xlogy(a - 1, z) - z - special.gammaln(a) - log_scale, a)

    def cdf(self, x: ArrayLike, a: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        z, _, a = _standard(x, loc, scale, a)
        return cast(Array, special.gammainc(a, np.clip(z, 0, None)))


class ChiSquared(Density):
    def logpdf(
        self, x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1
    ) -> Array:
        return gamma.logpdf(x, np.divide(df, 2), loc, np.multiply(scale, 2))

    def cdf(self, x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return gamma.cdf(x, np.divide(df, 2), loc, np.multiply(scale, 2))


class Beta(Density):
    @_quiet
    def logpdf(
        self, x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1
    ) -> Array:
        z, log_scale, a, b = _standard(x, loc, scale, a, b)
        inside = special.xlogy(a - 1, z) + special.xlog1py(b - 1, -z) - special.betaln(a, b)
        return _unless((z < 0) | (z > 1), inside - log_scale, a, b)

    def cdf(
        self, x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1
    ) -> Array:
        z, _, a, b = _standard(x, loc, scale, a, b)
        return cast(Array, special.betainc(a, b, np.clip(z, 0, 1)))


class LocationScale(Density, ABC):
    """The law of loc + scale·z. A subclass gives the formulas for z, which hold on `_support`.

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
        return _log_probability(self._cdf(z), self._sf(z))

    def _logsf(self, z: Array) -> Array:
        return _log_probability(self._sf(z), self._cdf(z))

    def logpdf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        z, log_scale = _standard(x, loc, scale)
        return _on_support(self._logpdf, z, self._support, (-np.inf, -np.inf)) - log_scale

    def cdf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return _on_support(self._cdf, _standard(x, loc, scale)[0], self._support, (0, 1))

    def sf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return _on_support(self._sf, _standard(x, loc, scale)[0], self._support, (1, 0))

    @_quiet
    def logcdf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return _on_support(self._logcdf, _standard(x, loc, scale)[0], self._support, (-np.inf, 0))

    @_quiet
    def logsf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return _on_support(self._logsf, _standard(x, loc, scale)[0], self._support, (0, -np.inf))


class Cauchy(LocationScale):
    """p(z) = 1 / π(1 + z²)."""

    def _logpdf(self, z: Array) -> Array:
        return cast(Array, -2 * np.log(np.hypot(1, z)) - LOG_PI)  # z² might overflow

    def _cdf(self, z: Array) -> Array:
        return self._sf(-z)

    def _sf(self, z: Array) -> Array:
        return cast(Array, np.arctan2(1, z) / math.pi)


class HalfCauchy(LocationScale):
    """p(z) = 2 / π(1 + z²), for z ≥ 0."""

    _support = (0, np.inf)

    def _logpdf(self, z: Array) -> Array:
        return cauchy._logpdf(z) + LOG_2

    def _cdf(self, z: Array) -> Array:
        return cast(Array, 2 * np.arctan(z) / math.pi)

    def _sf(self, z: Array) -> Array:
        return 2 * cauchy._sf(z)


class HalfNormal(LocationScale):
    """p(z) = √(2/π)·exp(−z²/2), for z ≥ 0."""

    _support = (0, np.inf)

    def _logpdf(self, z: Array) -> Array:
        return LOG_2 - (z**2 + LOG_2PI) / 2

    def _cdf(self, z: Array) -> Array:
        return cast(Array, special.erf(z / math.sqrt(2)))

    def _sf(self, z: Array) -> Array:
        return cast(Array, special.erfc(z / math.sqrt(2)))

    def _logsf(self, z: Array) -> Array:
        near_zero = np.log1p(-self._cdf(np.where(z < 1, z, 0)))
        return np.where(z < 1, near_zero, LOG_2 + special.log_ndtr(-z))


class Exponential(LocationScale):
    """p(z) = exp(−z), for z ≥ 0. The scale is 1 / rate."""

    _support = (0, np.inf)

    def _logpdf(self, z: Array) -> Array:
        return -z

    def _cdf(self, z: Array) -> Array:
        return -np.expm1(-z)

    def _sf(self, z: Array) -> Array:
        return np.exp(-z)

    def _logsf(self, z: Array) -> Array:
        return -z


class Laplace(LocationScale):
    """p(z) = exp(−|z|) / 2."""

    def _logpdf(self, z: Array) -> Array:
        return -abs(z) - LOG_2

    def _tail(self, z: Array) -> Array:
        """The mass beyond z. Not by `abs`, whose slope at 0 is 0: the cdf has no kink there."""
        return np.exp(np.where(z < 0, z, -z)) / 2

    def _cdf(self, z: Array) -> Array:
        return np.where(z < 0, self._tail(z), 1 - self._tail(z))

    def _sf(self, z: Array) -> Array:
        return self._cdf(-z)

    def _logcdf(self, z: Array) -> Array:
        return np.where(z < 0, z - LOG_2, np.log1p(-self._tail(z)))

    def _logsf(self, z: Array) -> Array:
        return self._logcdf(-z)


class Uniform(LocationScale):
    """p(z) = 1, for 0 ≤ z ≤ 1. So x lies between loc and loc + scale."""

    _support = (0, 1)

    def _logpdf(self, z: Array) -> Array:
        return 0 * z  # NaN stays NaN

    def _cdf(self, z: Array) -> Array:
        return z

    def _sf(self, z: Array) -> Array:
        return 1 - z


class LogNormal(Density):
    """log(x − loc) is normal, with mean log scale and standard deviation s."""

    def _of_log(
        self, normal: Callable[[Array, int, Array], Array], outside: Pair, *given: ArrayLike
    ) -> Array:
        """A function of `norm` at log z. `given` is x, loc, scale and s."""
        z, _, s = _standard(*given)
        positive = (math.ulp(0), np.inf)
        result = _on_support(lambda z: normal(np.log(z), 0, s), z, positive, outside)
        return nan_where(np.isnan(s), result)

    def logpdf(self, x: ArrayLike, s: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        def with_jacobian(log_z: Array, mean: int, s: Array) -> Array:
            return norm.logpdf(log_z, mean, s) - log_z

        log_scale = _standard(x, loc, scale)[1]
        return self._of_log(with_jacobian, (-np.inf, -np.inf), x, loc, scale, s) - log_scale

    def cdf(self, x: ArrayLike, s: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return self._of_log(norm.cdf, (0, 1), x, loc, scale, s)

    def sf(self, x: ArrayLike, s: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return self._of_log(norm.sf, (1, 0), x, loc, scale, s)

    def logcdf(self, x: ArrayLike, s: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return self._of_log(norm.logcdf, (-np.inf, 0), x, loc, scale, s)

    def logsf(self, x: ArrayLike, s: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return self._of_log(norm.logsf, (0, -np.inf), x, loc, scale, s)


def _trials(k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike) -> list[Array]:
    """k − loc and n, which are counts and so constants, and p. That is NaN if n or p is invalid."""
    k, n, p, loc = _floats(k, n, p, loc)
    k, n = raw(k - loc), raw(n)
    return [k, n, nan_where((p < 0) | (p > 1) | (n < 0) | (n != np.floor(n)), p)]


class Binomial(Family):
    """P(k) = C(n, k)·pᵏ·(1 − p)ⁿ⁻ᵏ, for k = 0, …, n."""

    @_quiet
    def logpmf(self, k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        k, n, p = _trials(k, n, p, loc)
        outside = (k < 0) | (k > n) | (k > np.floor(k))
        k = np.where(outside, 0, k)
        ways = special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)
        return _unless(outside, ways + special.xlogy(k, p) + special.xlog1py(n - k, -p), p)

    def pmf(self, k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        return np.exp(self.logpmf(k, n, p, loc))

    def _cdf_and_sf(self, k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike) -> list[Array]:
        """P(more than k) = Iₚ(k + 1, n − k), the regularised incomplete beta function."""
        k, n, p = _trials(k, n, p, loc)
        k = np.floor(k)
        outside = (k < 0) | (k >= n)
        a, b = np.where(outside, 1, k + 1), np.where(outside, 1, n - k)
        sf = np.where(outside, k < 0, special.betainc(a, b, p))
        cdf = np.where(outside | (sf < 0.5), 1 - sf, special.betainc(b, a, 1 - p))
        return [nan_where(np.isnan(p), probability) for probability in (cdf, sf)]

    def cdf(self, k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        return self._cdf_and_sf(k, n, p, loc)[0]

    def sf(self, k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        return self._cdf_and_sf(k, n, p, loc)[1]

    @_quiet
    def logcdf(self, k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        cdf, sf = self._cdf_and_sf(k, n, p, loc)
        return _log_probability(cdf, sf)

    @_quiet
    def logsf(self, k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        cdf, sf = self._cdf_and_sf(k, n, p, loc)
        return _log_probability(sf, cdf)


class Bernoulli(Family):
    """P(1) = p and P(0) = 1 − p: the binomial distribution of one trial."""

    def logpmf(self, k: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        return binom.logpmf(k, 1, p, loc)

    def pmf(self, k: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        k, _, p = _trials(k, 1, p, loc)  # exp(logpmf) would have no slope at p = 0 or 1
        return nan_where(np.isnan(k), (k == 1) * p + (k == 0) * (1 - p))

    def cdf(self, k: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        return binom.cdf(k, 1, p, loc)

    def sf(self, k: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        return binom.sf(k, 1, p, loc)

    def logcdf(self, k: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        return binom.logcdf(k, 1, p, loc)

    def logsf(self, k: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        return binom.logsf(k, 1, p, loc)


class Poisson(Family):
    @_quiet
    def logpmf(self, k: ArrayLike, mu: ArrayLike, loc: ArrayLike = 0) -> Array:
        k, mu, loc = _floats(k, mu, loc)
        k, mu = raw(k - loc), nan_where(mu < 0, mu)
        inside = special.xlogy(k, mu) - special.gammaln(k + 1) - mu
        return _unless((k < 0) | (k > np.floor(k)), inside, mu)

    def pmf(self, k: ArrayLike, mu: ArrayLike, loc: ArrayLike = 0) -> Array:
        return np.exp(self.logpmf(k, mu, loc))

    def cdf(self, k: ArrayLike, mu: ArrayLike, loc: ArrayLike = 0) -> Array:
        k, mu, loc = _floats(k, mu, loc)
        count = np.floor(k - loc) + 1
        return nan_where(mu < 0, np.where(count < 1, 0, special.gammaincc(count, mu)))


class Dirichlet(Density):
    @_quiet
    def logpdf(self, x: ArrayLike, alpha: ArrayLike) -> Array:
        """Each column of `x` is a point, and may leave out its last entry. Off the simplex: NaN."""
        x, alpha = _floats(x, alpha)
        if alpha.ndim != 1 or x.ndim not in (1, 2) or len(alpha) - len(x) not in (0, 1):
            raise ValueError(f"x of shape {x.shape} does not fit alpha of shape {alpha.shape}")
        if len(x) < len(alpha):
            x = np.concatenate([x, 1 - x.sum(axis=0, keepdims=True)])
        alpha = nan_where(alpha <= 0, alpha)
        constant = special.gammaln(alpha).sum() - special.gammaln(alpha.sum())
        inside = special.xlogy(alpha - 1, x.T).sum(axis=-1) - constant
        return np.squeeze(nan_where((abs(x.sum(axis=0) - 1) > 1e-4) | (x < 0).any(axis=0), inside))


def _mean_and_factor(
    mean: ArrayLike | None, cov: ArrayLike, like: ArrayLike = 0.0
) -> tuple[Array, Array]:
    """The mean, and L with LLᵀ = cov. A number or a vector stands for a diagonal covariance."""
    _, centre, cov = _floats(like, 0.0 if mean is None else mean, cov)
    size = len(np.atleast_1d(cov)) if mean is None else centre.size
    if centre.ndim > 1 or cov.shape not in ((), (size,), (size, size)):
        raise ValueError(f"a mean of shape {centre.shape} does not fit a cov of shape {cov.shape}")
    return centre, np.linalg.cholesky(cov if cov.ndim == 2 else cov * module_of(cov).eye(size))


class MultivariateNormal(Density):
    def logpdf(
        self,
        x: ArrayLike,
        mean: ArrayLike | None = None,
        cov: ArrayLike = 1,
        allow_singular: bool = False,
    ) -> Array:
        """The last axis of `x` holds a point. Only the lower triangle of `cov` is read."""
        if allow_singular:
            raise unsupported("scipy.stats.multivariate_normal", "allow_singular=True")
        mean, factor = _mean_and_factor(mean, cov, x)
        x = _floats(x, mean)[0]
        x = x[..., None] if len(factor) == 1 and x.ndim < 2 else x
        if x.shape[-1:] != factor.shape[1:]:
            raise ValueError(f"points of shape {x.shape} do not fit {len(factor)} dimensions")
        z = solve_triangular(factor, (x - mean).reshape(-1, len(factor)).T, lower=True)
        logs = norm.logpdf(z).sum(axis=0) - np.log(np.diagonal(factor)).sum()
        return cast(Array, np.squeeze(logs.reshape(x.shape[:-1]))[()])

    def entropy(self, mean: ArrayLike | None = None, cov: ArrayLike = 1) -> Array:
        _, factor = _mean_and_factor(mean, cov)
        return cast(Array, (np.log(np.diagonal(factor)) + (LOG_2PI + 1) / 2).sum())


norm, t, gamma, chi2 = Normal("norm"), StudentT("t"), Gamma("gamma"), ChiSquared("chi2")
beta, poisson, dirichlet = Beta("beta"), Poisson("poisson"), Dirichlet("dirichlet")
multivariate_normal = MultivariateNormal("multivariate_normal")
cauchy, halfcauchy = Cauchy("cauchy"), HalfCauchy("halfcauchy")
halfnorm, lognorm = HalfNormal("halfnorm"), LogNormal("lognorm")
expon, laplace, uniform = Exponential("expon"), Laplace("laplace"), Uniform("uniform")
binom, bernoulli = Binomial("binom"), Bernoulli("bernoulli")

# So that `import minigrad.scipy.stats.norm as norm` works, as it does with HIPS autograd.
sys.modules.update({f"{__name__}.{name}": globals()[name] for name in __all__})


def __getattr__(name: str) -> Any:
    found = from_scipy("stats", name)
    return Family(name) if hasattr(found, "rvs") and not isinstance(found, type) else found
