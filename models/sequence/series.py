"""The distribution of a real-valued step: a Gaussian whose mean and covariance a network sets.

This is not in Berglund (2017). The network does not predict a value from nothing. It corrects the
prediction of a first-order autoregressive process, AR(1), fitted to each channel. That prediction
runs nearly straight through a short gap in a smooth channel, and decays to the mean in a rough
channel or a long gap. So the network's outputs are of order 1, whatever the units and the sampling
rate.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import data, nn
from minigrad.arrays import Array, HostArray, devices
from minigrad.distributions import Gaussian
from minigrad.models.scalers import Standardizer
from minigrad.models.sequence.outputs import Steps
from minigrad.models.sequence.windows import times

# About the least σ, as a fraction of the AR(1) one. It keeps the density of noiseless data finite.
_NARROWEST = 0.01


class Reals(Steps, nn.Module):
    """Factor analysis of a step: x = μ + W f + σ ε, with ε ~ N(0, I) and factors f ~ N(0, s²).

    The channels share the factors, so a known channel tells about a missing one at the same step.
    The "logits" a of a step are μ (size), log σ (size) and log s (n_factors), concatenated. μ and σ
    are in the data's units. W (size, n_factors) is learned, and the same at every step.
    """

    def __init__(self, size: int, n_factors: int, device: str | None, dtype: DTypeLike):
        super().__init__(size)
        self.n_inputs, self.n_outputs = 3 * size, 2 * size + n_factors
        self.scaler = Standardizer(size, device, dtype)
        self.correlation = mg.zeros(size, dtype, device)  # ρ, each channel's lag-1 autocorrelation
        self.loadings = nn.Parameter(mg.zeros((size, n_factors), dtype, device))

    def check(self, sequence: ArrayLike, name: str, missing: bool) -> HostArray:
        series = data.check_rows(sequence, self.size, missing=missing, name=name)
        size, dtype = float(np.fmax.reduce(np.abs(series), axis=None)), self.loadings.dtype
        if size > math.sqrt(np.finfo(dtype).max):
            raise ValueError(f"{name} holds a value of size {size:g}, too large for {dtype}")
        return series

    def measure(self, sequences: Sequence[HostArray]) -> HostArray:
        """Fit each channel's AR(1) process, and initialise W. Return a bias of 0: no correction."""
        self.scaler.measure(np.concatenate(sequences))
        scale = self.scaler.scale.numpy()
        changes = np.concatenate([np.diff(x, axis=0) for x in sequences]) / scale
        counts = (~np.isnan(changes)).sum(axis=0)
        correlation = 1 - np.nansum(changes**2, axis=0) / np.maximum(2 * counts, 1)
        correlation = np.clip(np.where(counts > 0, correlation, 0.5), 0, 1 - 1e-6)
        self.correlation.edit()[...] = devices.asarray(correlation, self.correlation.device)
        # W starts as the principal components of the changes from step to step.
        changes = np.nan_to_num(changes) / np.sqrt(2 - 2 * correlation)
        variances, axes = np.linalg.eigh(changes.T @ changes / max(len(changes), 1))
        components = (axes * np.sqrt(np.maximum(variances, 0.01)))[:, ::-1]
        loadings = components[:, : self.loadings.shape[1]].copy()
        self.loadings.edit()[...] = devices.asarray(loadings, self.loadings.device)
        return np.zeros(self.n_outputs)

    @property
    def typical_change(self) -> Array:
        """The standard deviation of a standardised value, given the one before it."""
        return np.sqrt(1 - mg.raw(self.correlation) ** 2)

    # ------------------------------------------------------------------- to and from the network

    def inputs(self, x: Array, last: Array, bias: Array) -> Array:
        """What a network reads for x (T, B, size), which may hold NaN: (T, B, 3 · size).

        Each channel gives three numbers: its latest known value, standardised; its *nearness*, 1 /
        the distance from that value to the next step, or 0 if none is known yet; and the slope from
        the known value before it, which is 0 at a missing step. `last` is the input just before x.
        """
        known, (value, nearness, _) = ~np.isnan(x), np.split(last, 3, axis=-1)
        values = np.concatenate([value, self.scaler(np.where(known, x, 0))])
        nearness = np.concatenate([nearness, known.astype(x.dtype)])
        t = times(values)[..., None]
        latest = np.where(nearness > 0, t, 0)  # will be the time of the latest known value
        for shift in (2**power for power in range(len(x).bit_length())):  # a running maximum
            latest = np.maximum(latest, np.concatenate([latest[:shift], latest[:-shift]]))
        values, nearness = (np.take_along_axis(v, latest, axis=0) for v in (values, nearness))
        nearness = nearness / (1 + nearness * (t - latest).astype(x.dtype))
        slopes = (values[1:] - values[:-1]) * nearness[:-1] / self.typical_change
        return np.concatenate([values[1:], nearness[1:], slopes], axis=-1)

    def logits(self, outputs: Array, neighbours: Iterable[Array] = ()) -> Array:
        """μ, log σ and log s: the AR(1) prediction, corrected by the network's `outputs`.

        `neighbours` are the `inputs` on each side of the step. A standardised value z that is d
        steps away has the correlation c = ρᵈ with this one. It adds c² / (1 − c²) to the
        prediction's precision, which starts at 1, and c z / (1 − c²) to the precision times the
        mean.
        """
        precision, weighted = np.ones_like(mg.raw(self.correlation)), 0
        for side in neighbours:
            value, nearness, _ = np.split(side, 3, axis=-1)
            c = mg.raw(self.correlation) ** (1 / np.maximum(mg.raw(nearness), 1e-12))
            precision, weighted = precision + c**2 / (1 - c**2), weighted + c * value / (1 - c**2)
        shift, spreads = np.split(outputs, [self.size], axis=-1)
        mean = self.scaler.restore(weighted / precision + shift * precision**-0.5)
        log_spreads = np.log((mg.softplus(spreads) + _NARROWEST) / (math.log(2) + _NARROWEST))
        log_std = log_spreads[..., : self.size] + (self.scaler.log_scale - np.log(precision) / 2)
        return np.concatenate([mean, log_std, log_spreads[..., self.size :]], axis=-1)

    # --------------------------------------------------------------------------- the distribution

    def _parts(self, a: Array) -> list[Array]:
        """Split the logits a into μ, log σ and log s, and append W in the data's units."""
        units = self.typical_change * mg.raw(self.scaler.scale)
        return [*np.split(a, [self.size, 2 * self.size], axis=-1), self.loadings * units[:, None]]

    def _factors(self, x: Array, a: Array, draw: bool = False) -> tuple[Array, Array]:
        """The Gaussian posterior of the factors f, given the channels of x that are not NaN.

        Return its mean (..., n_factors), or with `draw` a sample, and log det of its precision
        matrix Λ = Wᵀ diag(1/σ²) W + diag(1/s²). The mean solves Λ f = Wᵀ (x − μ) / σ².
        """
        (mean, log_std, log_s, w), known = self._parts(a), ~np.isnan(x)
        weights, rng = known * np.exp(-log_std), mg.random.current()
        errors = (np.where(known, x, 0) - mean) * weights
        rows, prior = w * weights[..., None], np.exp(-log_s)
        identity = devices.module_of(w).eye(w.shape[1], dtype=w.dtype)
        precision = rows.mT @ rows + identity * prior[..., None] ** 2
        right_side = (rows * errors[..., None]).sum(axis=-2)
        if draw:  # adding N(0, Λ) to the right side adds N(0, Λ⁻¹) to the solution
            noise = (rows * rng.normal_like(errors)[..., None]).sum(axis=-2)
            right_side = right_side + noise + prior * rng.normal_like(prior)

        # Gauss-Jordan elimination of this small matrix: `np.linalg.solve` would make a GPU wait.
        system, pivots = np.concatenate([precision, right_side[..., None]], axis=-1), []
        for i in range(len(identity)):
            row, column = system[..., i : i + 1, :], system[..., i : i + 1]
            pivots.append(row[..., i])
            system = system - (column - identity[:, i : i + 1]) * (row / pivots[-1][..., None])
        return system[..., -1], np.log(abs(np.concatenate(pivots, axis=-1))).sum(axis=-1)

    def log_prob(self, x: Array, a: Array, known: Array | None = None) -> Array:
        """The log-density of the known channels: p(x) = p(x | f) p(f) / p(f | x), for any f."""
        mean, log_std, log_s, w = self._parts(a)
        if not w.size:
            return Gaussian(log_std).log_prob(x, mean, ~np.isnan(x))
        f, log_determinant = self._factors(x, a)
        joint = Gaussian(log_std).log_prob(x, mean + f @ w.T, ~np.isnan(x))
        joint = joint + Gaussian(log_s).log_prob(f, np.zeros_like(mg.raw(f)))
        return joint - (log_determinant - w.shape[1] * math.log(2 * math.pi)) / 2

    def complete(self, x: Array, a: Array, means: bool = False) -> Array:
        mean, log_std, _, w = self._parts(a)
        if w.size:
            mean = mean + self._factors(x, a, draw=not means)[0] @ w.T
        return np.where(np.isnan(x), mg.raw(mean) if means else Gaussian(log_std).sample(mean), x)


def with_outages(x: Array) -> Array:
    """Windows x (T, B, channels) with extra NaN, as from a failing sensor, to train a network on.

    A third of the windows lose a stretch of some channels, and a third lose scattered values. That
    teaches the network what a missing value means, and keeps it from memorising a short series.
    """
    rng, first = mg.random.current(), x[0, :, :1]
    kind, middle, size, share = (rng.uniform_like(first) for _ in range(4))
    stretch = abs(times(x)[..., None] - middle * len(x)) < size**2 * len(x)
    stretch = stretch & (rng.uniform_like(x[0]) < 2 * share)
    scattered = rng.uniform_like(x) < share / 2
    return np.where(((kind < 1 / 3) & stretch) | ((kind > 2 / 3) & scattered), np.nan, x)
