"""The deep generative stochastic network (Bengio's GSN talk, 2013)."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import nn
from minigrad.arrays import Array, HostArray
from minigrad.models.denoising.chain import DenoisingChain, Hidden, redundancy
from minigrad.models.denoising.corruption import Corruption, GaussianCorruption


class GSN(DenoisingChain):
    """A chain with the wiring of Gibbs sampling in a deep Boltzmann machine, trained by backprop.

    A step updates the odd layers, then the even ones, of which the visible layer is number 0:

        hₗ = tanh(hₗ₋₁ Wₗᵀ + hₗ₊₁ Wₗ₊₁ + bₗ + η_in) + η_out,      a = h₁ W₁ + b₀

    Here h₀ is the corrupted input, the hidden layers start at 0, and η is Gaussian.

    n_hidden:          the widths of the hidden layers, from the bottom.
    walkback:          the number of steps that `loss` trains on; by default twice the depth.
    pre_noise:         the standard deviation of η_in: by default 2, and less for under 128 bits.
    post_noise:        that of η_out, with the same default.
    noisy_first_layer: whether h₁ has noise too. In the published model it has none.

    `corruption` and `output` are as for `DAE`.
    """

    def __init__(
        self,
        n_visible: int,
        n_hidden: Sequence[int],
        *,
        corruption: Corruption | None = None,
        output: str = "bernoulli",
        walkback: int | None = None,
        pre_noise: float | None = None,
        post_noise: float | None = None,
        noisy_first_layer: bool = False,
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        if np.ndim(n_hidden) != 1 or not len(n_hidden):
            raise ValueError(f"n_hidden must list the layers' widths, as in [500, 500]: {n_hidden}")
        walkback = 2 * len(n_hidden) if walkback is None else walkback
        super().__init__(n_visible, corruption, output, walkback, seed, device, dtype)
        usual = 2 * math.sqrt(redundancy(n_visible)) if output == "bernoulli" else 2
        self.pre_noise = GaussianCorruption(usual if pre_noise is None else pre_noise)
        self.post_noise = GaussianCorruption(usual if post_noise is None else post_noise)
        self.noisy_first_layer = noisy_first_layer
        self.layers = nn.ModuleList([self._layer(*n) for n in pairwise([n_visible, *n_hidden])])

    def _denoise(self, corrupted: Array, hidden: Hidden) -> tuple[Array, Hidden]:
        depth = len(self.layers)
        # The even hidden layers do not affect this step's output, so their update is left to the
        # start of the next step, and the last step saves it.
        order = [*(range(2, depth + 1, 2) if hidden else ()), *range(1, depth + 1, 2)]
        h = [corrupted, *(hidden or [None] * depth)]
        for level in order:
            layer = self.layers[level - 1]
            if h[level - 1] is None:
                a = layer.bias + mg.zeros((len(corrupted), 1), self.dtype, self.device)
            else:
                a = layer(h[level - 1])
            if level < depth and h[level + 1] is not None:
                a = a + h[level + 1] @ self.layers[level].weight
            if level == 1 and not self.noisy_first_layer:
                h[level] = np.tanh(a)
            else:
                h[level] = self.post_noise(np.tanh(self.pre_noise(a, self.rng)), self.rng)
        return h[1] @ self.layers[0].weight + self.visible_bias, h[1:]

    def transform(self, data: ArrayLike) -> HostArray:
        """The top layer after one upward pass with no noise: (rows, n_hidden[-1])."""

        def upward(x: Array) -> Array:
            h = self.scaler(x)
            for layer in self.layers:
                h = np.tanh(layer(h))
            return h

        return self._report(upward, self._visible(data))
