"""The denoising autoencoder (Berglund 2017, §2.4; Bengio's GSN talk, 2013)."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad.arrays import Array, HostArray
from minigrad.models.denoising.chain import DenoisingChain, Hidden
from minigrad.models.denoising.corruption import Corruption, GaussianCorruption


class DAE(DenoisingChain):
    """h = σ(x̃ Wᵀ + c) and a = h W + b: one hidden layer, with tied weights.

    corruption: in the data's units. By default salt-and-pepper 0.4, and less below 128 columns; for
                a Gaussian output, Gaussian noise of half of each column's standard deviation.
    output:     "bernoulli" for rows in [0, 1], or "gaussian" for real numbers in any units.
    walkback:   the number of steps of the chain that `loss` trains on.
    """

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        corruption: Corruption | None = None,
        output: str = "bernoulli",
        walkback: int = 1,
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        super().__init__(n_visible, corruption, output, walkback, seed, device, dtype)
        self.encoder = self._layer(n_visible, n_hidden)

    def _encode(self, x: Array) -> Array:
        return mg.sigmoid(self.encoder(x))

    def _denoise(self, corrupted: Array, hidden: Hidden) -> tuple[Array, Hidden]:
        return self._encode(corrupted) @ self.encoder.weight + self.visible_bias, hidden

    def transform(self, data: ArrayLike) -> HostArray:
        """The hidden layer for uncorrupted rows: (rows, n_hidden)."""
        return self._report(lambda x: self._encode(self.scaler(x)), self._visible(data))

    def score_estimate(self, data: ArrayLike) -> HostArray:
        """(r(x) − x) / σ², an estimate of ∂ log p(x) / ∂x: (rows, n_visible).

        For the best r this is exactly the score of the data smoothed by the corruption, which
        must be Gaussian with standard deviation σ. It nears the data's own score as σ → 0.
        """
        noise = self.corruption
        if not (isinstance(noise, GaussianCorruption) and noise.std) or self.walkback > 1:
            raise ValueError("the score estimate needs Gaussian corruption and walkback=1")
        std = noise.std * (mg.raw(self.scaler.scale) if self.relative_noise else 1)
        rows = self._rows(data, self.n_visible)
        return self._report(lambda x: (self._reconstruct(x) - x) / std**2, rows)
