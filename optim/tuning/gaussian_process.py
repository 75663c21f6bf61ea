"""Bayesian optimisation: a Gaussian process chooses the next trial (Berglund 2017, §3.5.1).

`propose` fits the process to the trials so far, and picks the point of highest expected
improvement. Throughout, x (n, d) holds the features of n trials and y (n,) their standardised
values. `log_params` (d + 2,) are the logarithms of the kernel's parameters: see `covariance`.

The matrices are as small as the number of trials, so all of this is float64 on the CPU.
"""

import math

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, HostArray
from minigrad.optim.first_order import Adam
from minigrad.optim.tuning.ranges import Space

_NOISE_FLOOR = 1e-6  # keeps the covariance invertible when two trials coincide


def covariance(a: Array, b: Array, log_params: Array) -> Array:
    """The Matérn-5/2 kernel s²(1 + r + r²/3)e⁻ʳ, (n, m), between rows of `a` (n, d) and `b` (m, d).

    r is √5 times the distance, with each axis in units of its own length scale. `log_params` holds
    the logarithms of those d scales, then of s², then of the noise variance.
    """
    stretch = math.sqrt(5) * np.exp(-log_params[:-2])
    a, b = a * stretch, b * stretch
    squared = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T
    r = np.sqrt(np.abs(squared) + 1e-12)  # rounding may dip below 0, where √ has no slope
    kernel: Array = (1 + r + squared / 3) * np.exp(log_params[-2] - r)
    return kernel


def _observed_covariance(x: Array, log_params: Array) -> Array:
    """K, the covariance (n, n) of the observed values: the kernel plus noise on the diagonal."""
    noise: Array = (np.exp(log_params[-1]) + _NOISE_FLOOR) * np.eye(len(x))
    return covariance(x, x, log_params) + noise


def negative_log_likelihood(x: Array, y: Array, log_params: Array) -> Array:
    """−log p(y | x) = ½ yᵀK⁻¹y + ½ log det K, without its constant."""
    k = _observed_covariance(x, log_params)
    log_det: Array = np.linalg.slogdet(k)[1]
    return (y @ np.linalg.solve(k, y) + log_det) / 2


def fit_kernel(x: HostArray, y: HostArray, steps: int = 40) -> HostArray:
    """Find the most probable `log_params` by Adam, for `x` in the unit cube and standardised `y`.

    A broad normal prior on each logarithm keeps a fit to a handful of trials sensible.
    """
    centre = np.array([math.log(0.5)] * x.shape[1] + [0.0, math.log(1e-3)])
    spread = np.array([1.0] * x.shape[1] + [1.5, 3.0])
    z = mg.tensor(np.zeros_like(centre), device="cpu", requires_grad=True)  # in the prior's units
    optimizer = Adam([z], lr=0.3, betas=(0.75, 0.9))
    for step in range(steps):
        optimizer.zero_grad()
        loss = z @ z / 2 + negative_log_likelihood(Tensor(x), Tensor(y), z * spread + centre)
        loss.backward()
        optimizer.lr_scale = min(1, 2 * (1 - step / steps))
        optimizer.step()
    return (z * spread + centre).numpy()


class GaussianProcess:
    """The posterior over functions, given the values `y` at the rows of `x`, and the kernel."""

    def __init__(self, x: HostArray, y: HostArray, log_params: HostArray):
        self.x, self.log_params = x, log_params
        # With K = LLᵀ, this is L⁻¹. Then kᵀK⁻¹y = (L⁻¹k)ᵀ(L⁻¹y).
        self.whiten = np.linalg.inv(np.linalg.cholesky(_observed_covariance(x, log_params)))
        self.whitened_y = self.whiten @ y

    def predict(self, x: HostArray) -> tuple[HostArray, HostArray]:
        """The posterior mean kᵀK⁻¹y and standard deviation √(s² − kᵀK⁻¹k) at each row of `x`.

        k is the row's covariance with the observed points. Observation noise is not included.
        """
        whitened_k = np.asarray(covariance(x, self.x, self.log_params)) @ self.whiten.T
        variance = np.exp(self.log_params[-2]) - (whitened_k * whitened_k).sum(axis=1)
        return whitened_k @ self.whitened_y, np.sqrt(np.maximum(variance, 1e-12))


def expected_improvement(mean: HostArray, std: HostArray, best: float) -> HostArray:
    """E max(best − f, 0) for a normal f: std·(zΦ(z) + φ(z)) with z = (best − mean)/std."""
    z = (best - mean) / std
    cdf = np.array([math.erfc(value) for value in (-z / math.sqrt(2)).tolist()]) / 2
    improvement: HostArray = std * (z * cdf + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
    return improvement


def _standardised(values: HostArray) -> HostArray:
    """Rescale the trials' values to mean 0 and variance 1. A failed trial, NaN, gets the worst."""
    values = np.where(np.isnan(values), np.nanmax(values), values)
    # One diverged run must not flatten the rest, so the worse half grows only logarithmically.
    middle = np.median(values)
    scale = middle - values.min() or 1.0
    excess = np.maximum(values - middle, 0)
    values = (np.minimum(values, middle) - middle) / scale + np.log(excess + scale) - np.log(scale)
    return np.asarray((values - values.mean()) / (values.std() or 1.0))


def propose(
    space: Space, points: HostArray, values: HostArray, count: int, rng: mg.random.Generator
) -> list[list[float]]:
    """Choose `count` new points of the unit cube, each with a high expected improvement.

    `points` (n, axes) are the trials so far, and `values` (n,) their results, NaN for a failure.
    """
    x, y = space.features(points), _standardised(values)
    log_params, proposals = fit_kernel(x, y), []
    for _ in range(count):
        process = GaussianProcess(x, y, log_params)
        proposals.append(_most_promising(process, space, points[np.argsort(values)[:5]], rng))
        # The next proposal goes elsewhere if we pretend that this one came out as predicted.
        new = space.features(proposals[-1][None])
        x, y = np.vstack([x, new]), np.append(y, process.predict(new)[0])
    return [point.tolist() for point in proposals]


def _most_promising(
    process: GaussianProcess, space: Space, best_points: HostArray, rng: mg.random.Generator
) -> HostArray:
    """Return an untried point that about maximises the expected improvement.

    The first candidates are uniform, or near `best_points`, the best trials. Each round then
    samples closer around the five best candidates. It takes no gradient, since integers and choices
    make the improvement a step function.
    """
    best = process.predict(process.x)[0].min()
    tried = {row.tobytes() for row in process.x}

    def scatter(centres: HostArray, radius: float) -> HostArray:
        """40 points around each of `centres`, with Gaussian noise of deviation `radius`."""
        copies = np.repeat(centres, 40, axis=0)
        return np.asarray(np.clip(copies + radius * rng.normal_like(copies), 0, 1))

    anywhere = rng.uniform((1000, len(space.axes)), np.float64, "cpu")
    candidates = np.vstack([anywhere, scatter(best_points, 0.05), scatter(best_points, 0.01)])
    for radius in (0.1, 0.05, 0.02, 0.01, 0.003, 0.0):
        features = space.features(candidates)
        improvement = expected_improvement(*process.predict(features), best)
        improvement[[row.tobytes() in tried for row in features]] = -1
        best_points = candidates[np.argsort(-improvement)[:5]]
        candidates = np.vstack([best_points, scatter(best_points, radius)])
    return np.array(best_points[0])
