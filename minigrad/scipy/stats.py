"""`scipy.stats`: common log-densities and distribution functions, in float64 as in SciPy.

Outside the support a log-density is −∞, and for invalid parameters it is NaN. A method that is not
written here, such as `rvs`, is SciPy's own.
"""

import math
import sys
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array
from minigrad.arrays.devices import module_of
from minigrad.core import raw
from minigrad.guards.unsupported import unsupported
from minigrad.ops.operands import arrays
from minigrad.ops.slopes import nan_where
from minigrad.scipy import special
from minigrad.scipy.forwarding import from_scipy
from minigrad.scipy.linalg import solve_triangular

__all__ = ["beta", "chi2", "dirichlet", "gamma", "multivariate_normal", "norm", "poisson", "t"]

LOG_2PI = math.log(2 * math.pi)
_quiet = np.errstate(divide="ignore", invalid="ignore")  # outside the support


def _floats(*values: ArrayLike) -> list[Array]:
    """As float64 arrays. Beside a float32 array, a Python number would be rounded to float32."""
    items = arrays(*[np.float64(cast(float, v)) if type(v) in (int, float) else v for v in values])
    return [a.astype(float, copy=False) for a in items]


def _standard(x: ArrayLike, loc: ArrayLike, scale: ArrayLike, *shapes: ArrayLike) -> list[Array]:
    """(x − loc) / scale, log scale and the shapes. A scale or shape that is not positive is NaN."""
    x, loc, *positive = _floats(x, loc, scale, *shapes)
    scale, *rest = (nan_where(p <= 0, p) for p in positive)
    return [(x - loc) / scale, np.log(scale), *rest]


def _unless(outside: Array, log_density: Array, *parameters: Array) -> Array:
    """−∞ where x is `outside` the support, but NaN still for invalid parameters."""
    return nan_where(np.isnan(sum(parameters)), np.where(outside, -np.inf, log_density))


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

# So that `import minigrad.scipy.stats.norm as norm` works, as it does with HIPS autograd.
sys.modules.update({f"{__name__}.{name}": globals()[name] for name in __all__})


def __getattr__(name: str) -> Any:
    found = from_scipy("stats", name)
    return Family(name) if hasattr(found, "rvs") and not isinstance(found, type) else found
