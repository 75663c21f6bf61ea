"""`scipy.stats`: common log-densities and distribution functions, in float64 as in SciPy.

Outside the support a log-density is −∞, and for invalid parameters it is NaN. A method that is not
written here, such as `rvs`, is SciPy's own.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array
from minigrad.arrays.devices import module_of
from minigrad.core import raw
from minigrad.guards.custom import unsupported
from minigrad.ops.helpers import nan_where
from minigrad.scipy import special
from minigrad.scipy.families import (
    Density,
    Family,
    LocationScale,
    Pair,
    as_float64,
    log_probability,
    on_support,
    outside_support,
    quiet,
    standardised,
)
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


class Normal(Density):
    """p(z) = exp(−z²/2) / √(2π). Here and below, z = (x − loc) / scale and p(x) = p(z) / scale."""

    def logpdf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        z, log_scale = standardised(x, loc, scale)
        return -(z**2 + LOG_2PI) / 2 - log_scale

    def cdf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return cast(Array, special.ndtr(standardised(x, loc, scale)[0]))

    def logcdf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return cast(Array, special.log_ndtr(standardised(x, loc, scale)[0]))

    def sf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return self.cdf(loc, x, scale)

    def logsf(self, x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return self.logcdf(loc, x, scale)


class StudentT(Density):
    """p(z) = (1 + z²/df)^(−(df + 1)/2) / (√df·B(df/2, ½)). For df = ∞ it is normal."""

    @quiet
    def logpdf(
        self, x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1
    ) -> Array:
        z, log_scale, df = standardised(x, loc, scale, df)
        constant = special.betaln(df / 2, 0.5) + np.log(df) / 2
        finite = -(df + 1) / 2 * np.log1p(z**2 / df) - constant
        return np.where(df == np.inf, norm.logpdf(z), finite) - log_scale

    def cdf(self, x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        z, _, df = standardised(x, loc, scale, df)
        return cast(Array, special.stdtr(df, z))

    def logcdf(
        self, x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1
    ) -> Array:
        return np.log(self.cdf(x, df, loc, scale))


class Gamma(Density):
    """p(z) = zᵃ⁻¹·exp(−z) / Γ(a), for z ≥ 0."""

    @quiet
    def logpdf(self, x: ArrayLike, a: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        z, log_scale, a = standardised(x, loc, scale, a)
        return outside_support(
            z < 0, special.xlogy(a - 1, z) - z - special.gammaln(a) - log_scale, a
        )

    def cdf(self, x: ArrayLike, a: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        z, _, a = standardised(x, loc, scale, a)
        return cast(Array, special.gammainc(a, np.clip(z, 0, None)))


class ChiSquared(Density):
    """The gamma distribution with a = df / 2 and twice the scale."""

    def logpdf(
        self, x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1
    ) -> Array:
        return gamma.logpdf(x, np.divide(df, 2), loc, np.multiply(scale, 2))

    def cdf(self, x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return gamma.cdf(x, np.divide(df, 2), loc, np.multiply(scale, 2))


class Beta(Density):
    """p(z) = zᵃ⁻¹·(1 − z)ᵇ⁻¹ / B(a, b), for 0 ≤ z ≤ 1."""

    @quiet
    def logpdf(
        self, x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1
    ) -> Array:
        z, log_scale, a, b = standardised(x, loc, scale, a, b)
        inside = special.xlogy(a - 1, z) + special.xlog1py(b - 1, -z) - special.betaln(a, b)
        return outside_support((z < 0) | (z > 1), inside - log_scale, a, b)

    def cdf(
        self, x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1
    ) -> Array:
        z, _, a, b = standardised(x, loc, scale, a, b)
        return cast(Array, special.betainc(a, b, np.clip(z, 0, 1)))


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
        """Return exp(−|z|) / 2. `abs` would give derivative 0 at z = 0, where the cdf's is ½."""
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
        """Evaluate `normal`, a method of `norm`, at log z. `given` is x, loc, scale and s.

        `outside` has the results for z ≤ 0 and for z = ∞.
        """
        z, _, s = standardised(*given)
        positive = (math.ulp(0), np.inf)
        result = on_support(lambda z: normal(np.log(z), 0, s), z, positive, outside)
        return nan_where(np.isnan(s), result)

    def logpdf(self, x: ArrayLike, s: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        def with_jacobian(log_z: Array, mean: int, s: Array) -> Array:
            return norm.logpdf(log_z, mean, s) - log_z

        log_scale = standardised(x, loc, scale)[1]
        return self._of_log(with_jacobian, (-np.inf, -np.inf), x, loc, scale, s) - log_scale

    def cdf(self, x: ArrayLike, s: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return self._of_log(norm.cdf, (0, 1), x, loc, scale, s)

    def sf(self, x: ArrayLike, s: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return self._of_log(norm.sf, (1, 0), x, loc, scale, s)

    def logcdf(self, x: ArrayLike, s: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return self._of_log(norm.logcdf, (-np.inf, 0), x, loc, scale, s)

    def logsf(self, x: ArrayLike, s: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
        return self._of_log(norm.logsf, (0, -np.inf), x, loc, scale, s)


def _binomial_arguments(k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike) -> list[Array]:
    """Return k − loc and n, which have no gradient, and p, which is NaN if n or p is invalid."""
    k, n, p, loc = as_float64(k, n, p, loc)
    k, n = raw(k - loc), raw(n)
    return [k, n, nan_where((p < 0) | (p > 1) | (n < 0) | (n != np.floor(n)), p)]


class Binomial(Family):
    """P(k) = C(n, k)·pᵏ·(1 − p)ⁿ⁻ᵏ, for k = 0, …, n."""

    @quiet
    def logpmf(self, k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        k, n, p = _binomial_arguments(k, n, p, loc)
        outside = (k < 0) | (k > n) | (k > np.floor(k))
        k = np.where(outside, 0, k)
        ways = special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)
        return outside_support(outside, ways + special.xlogy(k, p) + special.xlog1py(n - k, -p), p)

    def pmf(self, k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        return np.exp(self.logpmf(k, n, p, loc))

    def _cdf_and_sf(self, k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike) -> list[Array]:
        """Return cdf and sf. sf = Iₚ(k + 1, n − k), the regularised incomplete beta function."""
        k, n, p = _binomial_arguments(k, n, p, loc)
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

    @quiet
    def logcdf(self, k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        cdf, sf = self._cdf_and_sf(k, n, p, loc)
        return log_probability(cdf, sf)

    @quiet
    def logsf(self, k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        cdf, sf = self._cdf_and_sf(k, n, p, loc)
        return log_probability(sf, cdf)


class BernoulliTrial(Family):
    """P(1) = p and P(0) = 1 − p: the binomial distribution of one trial."""

    def logpmf(self, k: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        return binom.logpmf(k, 1, p, loc)

    def pmf(self, k: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
        k, _, p = _binomial_arguments(k, 1, p, loc)  # exp(logpmf) would have no slope at p = 0 or 1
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
    """P(k) = μᵏ·exp(−μ) / k!, for whole numbers k ≥ 0, where μ is `mu`."""

    @quiet
    def logpmf(self, k: ArrayLike, mu: ArrayLike, loc: ArrayLike = 0) -> Array:
        k, mu, loc = as_float64(k, mu, loc)
        k, mu = raw(k - loc), nan_where(mu < 0, mu)
        inside = special.xlogy(k, mu) - special.gammaln(k + 1) - mu
        return outside_support((k < 0) | (k > np.floor(k)), inside, mu)

    def pmf(self, k: ArrayLike, mu: ArrayLike, loc: ArrayLike = 0) -> Array:
        return np.exp(self.logpmf(k, mu, loc))

    def cdf(self, k: ArrayLike, mu: ArrayLike, loc: ArrayLike = 0) -> Array:
        k, mu, loc = as_float64(k, mu, loc)
        count = np.floor(k - loc) + 1
        return nan_where(mu < 0, np.where(count < 1, 0, special.gammaincc(count, mu)))


class Dirichlet(Density):
    """p(x) = Γ(Σαᵢ)·Π xᵢ^(αᵢ − 1) / Π Γ(αᵢ), for x ≥ 0 with Σxᵢ = 1 (the simplex)."""

    @quiet
    def logpdf(self, x: ArrayLike, alpha: ArrayLike) -> Array:
        """Each column of `x` is a point, and may omit its last entry. NaN off the simplex."""
        x, alpha = as_float64(x, alpha)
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
    """Return the mean, and L with LLᵀ = cov, on the device of `like`.

    A number or a vector as `cov` means a diagonal covariance.
    """
    _, centre, cov = as_float64(like, 0.0 if mean is None else mean, cov)
    size = len(np.atleast_1d(cov)) if mean is None else centre.size
    if centre.ndim > 1 or cov.shape not in ((), (size,), (size, size)):
        raise ValueError(f"a mean of shape {centre.shape} does not fit a cov of shape {cov.shape}")
    return centre, np.linalg.cholesky(cov if cov.ndim == 2 else cov * module_of(cov).eye(size))


class MultivariateNormal(Density):
    """x = mean + Lz, for a standard normal vector z and LLᵀ = cov."""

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
        x = as_float64(x, mean)[0]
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
binom, bernoulli = Binomial("binom"), BernoulliTrial("bernoulli")

# So that `import minigrad.scipy.stats.norm as norm` works, as it does with HIPS autograd.
sys.modules.update({f"{__name__}.{name}": globals()[name] for name in __all__})


def __getattr__(name: str) -> Any:
    found = from_scipy("stats", name)
    return Family(name) if hasattr(found, "rvs") and not isinstance(found, type) else found
