"""The Ladder network (Berglund 2017, §2.4 and Figure 2.5; Rasmus et al. 2015).

A classifier, the encoder, is run with and without noise. A decoder tries to recover each clean
layer zₗ from the noisy layers z̃ₗ, which needs no labels. Layer 0 is the input, and L is the top.

    encoder   z̃ₗ = N(Wₗ h̃ₗ₋₁) + noise,   h̃ₗ = φ(γₗ·(z̃ₗ + βₗ))             (Eqs. 2.27, 2.28)
    decoder   uₗ = N(Vₗ ẑₗ₊₁),   ẑₗ = (z̃ₗ − μ(uₗ))·υ(uₗ) + μ(uₗ)           (Eq. 2.25)
    cost      cross-entropy(h̃_L, labels) + Σₗ λₗ·mean (ẑₗ − zₗ)²

That is the cost of §2.4. Above the input, the code follows Rasmus et al. and first normalises ẑₗ
with the statistics of the clean layer: see `normalized_error`.

N is batch normalisation, and φ is a rectifier, or a softmax at the top. A layer is (rows, units),
or (rows, channels, height, width), where a channel counts as one unit. A subclass in
ladder_layers.py creates the attributes listed here. ladder_fitting.py has the public class
`Ladder`, which draws the noise, calls `cost` and adds `fit`.

An `Array` is a NumPy array or a `Tensor`. Given a tensor, NumPy's own functions are differentiated.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array

EPS = 1e-10  # added to every variance, as in the authors' code
Noise = Sequence[Array]  # Gaussian noise for each layer 0, ..., L, in that layer's shape


class EncoderPass(NamedTuple):
    """The activations of one run of the encoder. Both lists are indexed by layer, 0 to L."""

    unnormalized: list[Array]  # Wₗ hₗ₋₁; entry 0 is the clean input
    z: list[Array]  # zₗ, or z̃ₗ if there was noise; entry 0 is the input, which is not normalised
    logits: Array  # γ·(z + β) of the top layer, before its softmax: (rows, classes)


class EncoderDecoder(nn.Module):
    """The two halves of a Ladder network, and its cost."""

    encoder: nn.ModuleList  # encoder[l − 1] is layer l: a `Rung`, defined below
    decoder: nn.ModuleDict  # decoder[str(l)] is Vₗ, which maps layer l + 1 down to layer l
    combinators: nn.ModuleDict  # combinators[str(l)] gives ẑₗ; in order, from the lowest λₗ > 0 up
    shapes: list[tuple[int, ...]]  # the shape of one row of each layer
    leak: float  # the rectifiers' slope below 0
    norm: str  # "batch", or "layer" for Tagger, which calls `encode` and `decode` but not `cost`

    def cost(
        self,
        labelled: Array,
        labels: ArrayLike,
        labelled_noise: Noise,
        x: Array,
        noise: Noise,
        weights: Sequence[float],
    ) -> Array:
        """The cost of one training step, on a `labelled` batch and a batch x that needs no labels.

        `weights` is λ₀, ..., λ_L, not all 0: `Ladder` computes a purely supervised cost itself.

        Two things follow the authors' code, and not §2.4. The labelled batch is normalised apart
        from x, so here the encoder runs three times, and gradients flow through all. And a layer's
        error is a mean over its units, not a sum.
        """
        supervised = nn.cross_entropy(self.encode(labelled, labelled_noise).logits, labels)
        noisy, clean = self.encode(x, noise), self.encode(x)
        costs = []
        for layer, denoised in self.decode(noisy).items():
            if weights[layer]:
                error = normalized_error if layer else nn.mse_loss  # the input is not normalised
                costs.append(weights[layer] * error(denoised, self._target(clean, layer)))
        parts = {"supervised": supervised, "denoising": sum(costs[1:], costs[0])}
        return optim.sum_parts(**cast(dict[str, Tensor], parts))  # their sum; each is logged too

    def encode(
        self, x: Array, noise: Noise = (), stored: Sequence[tuple[Array, Array]] = ()
    ) -> EncoderPass:
        """Run the encoder on x (Eqs. 2.27 and 2.28). Without `noise` this is the clean pass.

        For prediction, `stored` gives N a fixed (mean, variance) for each layer 1, ..., L.
        """
        h = x + noise[0] if noise else x
        unnormalized, z = [x], [h]
        for layer, rung in enumerate(self.encoder, start=1):
            unnormalized.append(rung(h))
            if stored:
                mean, variance = stored[layer - 1]
                h = (unnormalized[layer] - mean) / np.sqrt(variance + EPS)
            else:
                h = self.normalize(unnormalized[layer])
            if noise:
                h = h + noise[layer]
            z.append(h)
            if rung.shift is not None:  # a pooling layer below the top has neither β nor φ
                h = h + rung.shift
                if layer < len(self.encoder):  # the top's φ, a softmax, is left to the caller
                    h = nn.leaky_relu(h, self.leak) if self.leak else mg.relu(h)
            # Unlike in Eq. 2.28, only the top has a γ. Below it, a positive γ would pass through
            # the rectifier, and the next W can absorb it.
            if rung.gain is not None:
                h = h * rung.gain
        return EncoderPass(unnormalized, z, h)

    def decode(self, noisy: EncoderPass) -> dict[int, Array]:
        """Run the decoder from the top down, and return {l: ẑₗ}. At the top, u = N(h̃_L)."""
        denoised: dict[int, Array] = {}
        for layer in reversed(list(map(int, self.combinators))):
            if layer == len(self.encoder):
                above = mg.softmax(noisy.logits)
            else:
                above = self.decoder[str(layer)](denoised[layer + 1])
            u = self.normalize(above.reshape(noisy.z[layer].shape))
            denoised[layer] = self.combinators[str(layer)](noisy.z[layer], u)
        return denoised

    def normalize(self, x: Array) -> Array:
        """N (Eq. 2.29): mean 0 and variance 1 for each unit, or with norm="layer" for each row."""
        axes = batch_axes(x) if self.norm == "batch" else tuple(range(1, x.ndim))
        return nn.standardize(x, axes, EPS)

    def _target(self, clean: EncoderPass, layer: int) -> Array:
        """The clean layer that ẑₗ is compared with, before N: see `normalized_error`."""
        if layer and isinstance(self.encoder[layer - 1].up, ChannelMean):
            # A mean over the image is far smaller than z̃, so υ would have to be tiny. The authors'
            # code multiplies that mean by √3 × the image's width. The encoder's N would cancel the
            # factor, so here it is applied to the target alone.
            return clean.unnormalized[layer] * (math.sqrt(3) * self.shapes[layer - 1][-1])
        return clean.unnormalized[layer]


class Combinator(nn.Module):
    """The denoising function ẑ = (z̃ − μ)·υ + μ (Eq. 2.25), applied to each unit separately.

    It is optimal for a Gaussian z. The mean μ and the weight υ are functions of u, the signal from
    the layer above, so z need only be Gaussian given that layer. `shape` is that of one row of the
    layer. `bounded`, which Tagger uses, passes υ through a sigmoid.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        bounded: bool = False,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        self.bounded = bounded
        # The coefficients of `expressive` for μ and for υ. Only a₁ starts at 1, so both give 0.
        self.mean = nn.Parameter(mg.zeros((5, *per_unit(shape)), dtype, device))
        self.weight = nn.Parameter(mg.zeros((5, *per_unit(shape)), dtype, device))
        self.mean.edit()[1] = self.weight.edit()[1] = 1  # edit() gives the array, for writing

    def forward(self, noisy: Array, u: Array) -> Array:
        mean, weight = expressive(u, self.mean), expressive(u, self.weight)
        return (noisy - mean) * (mg.sigmoid(weight) if self.bounded else weight) + mean


@mg.fused  # lets ladder_fast.py attach a faster form of the same function and its gradient
def expressive(u: Array, a: Array) -> Array:
    """a₀·σ(a₁u + a₂) + a₃u + a₄, the form of μ(u) and υ(u) in Rasmus et al. Each unit has its a."""
    return a[0] * mg.sigmoid(a[1] * u + a[2]) + a[3] * u + a[4]


@mg.fused
def normalized_error(denoised: Array, clean: Array) -> Array:
    """A layer's denoising cost, from ẑ and the clean layer W h before its normalisation.

    The target is z = (clean − m)/s, with each unit's mean m and standard deviation s in the batch.
    §2.4 compares z with ẑ itself. As in Rasmus et al., it is compared here with (ẑ − m)/s, so m
    cancels and the cost is the mean of (ẑ − clean)²/s². Thus ẑ estimates the layer before N, and
    μ and υ learn its mean and scale too.
    """
    variance = clean.var(axis=batch_axes(clean), keepdims=True)
    return ((denoised - clean) ** 2 / (variance + EPS)).mean()


class Rung(nn.Module):
    """One layer of the encoder: W is `up`, β is `shift` and γ is `gain`. Calling it gives W h.

    W is a matrix if `dense`, and otherwise a convolution or a pooling.
    """

    def __init__(
        self, up: nn.Module, shift: nn.Parameter | None, gain: nn.Parameter | None, dense: bool
    ):
        self.up, self.shift, self.gain, self.dense = up, shift, gain, dense

    def forward(self, h: Array) -> Array:
        out: Array = self.up(h.reshape(len(h), -1) if self.dense and h.ndim > 2 else h)
        return out


class ChannelMean(nn.Module):
    """Global average pooling, from (rows, channels, height, width) to (rows, channels)."""

    def forward(self, x: Array) -> Array:
        return x.mean(axis=(2, 3))


def batch_axes(x: Array) -> tuple[int, ...]:
    """The axes that batch statistics average over: all but axis 1, which numbers the units."""
    return (0, *range(2, x.ndim))


def per_unit(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a parameter with one entry per unit of a layer: (units,) or (channels, 1, 1)."""
    return (shape[0], *[1] * (len(shape) - 1))
