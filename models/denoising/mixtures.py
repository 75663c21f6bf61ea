"""Tagger's belief about one element: q(x) = Σ_g m_g·q(x | z_g) (Berglund 2017, Eq. 2.31).

The masks m and the group values z are (groups, rows, elements); an input is (rows, elements).
Each kind of data has its corruption, its cost, and its two `hints` on how to improve z and m.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad import nn
from minigrad.arrays import Array
from minigrad.models.denoising.corruption import GaussianCorruption, SaltAndPepperCorruption


class BernoulliMixture(nn.Module):
    """Binary data. z is a logit, and the corruption flips each bit with probability `noise`."""

    def __init__(self, noise: float):
        if not 0 < noise < 0.5:
            raise ValueError(f"for binary data, noise must lie between 0 and 0.5, got {noise}")
        self.noise, self.corruption = float(noise), SaltAndPepperCorruption(2 * noise)

    def expected(self, z: Array) -> Array:
        return mg.sigmoid(z)

    def hints(self, noisy: Array, means: Array, masks: Array) -> tuple[Array, Array]:
        """δz = ∂ log q(x̃) / ∂ means, and L(m), each group's share of the likelihood (Eq. 2.34)."""
        # A group shows a 1 with probability ξ = (1 − 2b)·mean + b, so q(x̃ | g) is linear in it.
        slope = (2 * noisy - 1) * (1 - 2 * self.noise)
        likelihoods = means * slope + (1 - slope) / 2
        total = (masks * likelihoods).sum(axis=0)
        return masks * (slope / total), likelihoods * (1 / likelihoods.sum(axis=0))

    def cost(self, x: Array, means: Array, masks: Array) -> Array:
        """The mean of −log q(x), with q kept 10⁻⁴ away from 0 and 1."""
        on = (masks * means).sum(axis=0) * (1 - 2e-4) + 1e-4
        log_q: Array = np.log(on * (2 * x - 1) + (1 - x))
        return -log_q.mean()


class GaussianMixture(nn.Module):
    """Continuous data. z is a mean, and all share one learned variance v.

    The corruption adds Gaussian noise with standard deviation `noise`.
    """

    def __init__(self, noise: float, device: str | None = None, dtype: DTypeLike = np.float32):
        self.corruption = GaussianCorruption(noise)
        self.log_variance = nn.Parameter(mg.full((), math.log(0.1), dtype, device))

    def expected(self, z: Array) -> Array:
        return z

    def hints(self, noisy: Array, means: Array, masks: Array) -> tuple[Array, Array]:
        """δz = m·(x̃ − z), which points up the likelihood (Eq. 2.35), and L(m) (Eq. 2.34)."""
        error, variance = noisy - means, np.exp(self.log_variance) + self.corruption.std**2
        return masks * error, mg.softmax(error * error * (-0.5 / variance), axis=0)

    def cost(self, x: Array, means: Array, masks: Array) -> Array:
        """The mean of −log q(x), without the constant ½ log 2π."""
        error = x - means
        log_terms = np.log(masks + 1e-5) + error * error * (-0.5 / np.exp(self.log_variance))
        return self.log_variance / 2 - mg.logsumexp(log_terms, axis=0).mean()
