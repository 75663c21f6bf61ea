"""The denoising autoencoder (DAE) and the generative stochastic network (GSN).

Both define a Markov chain that corrupts and denoises in turn (Bengio's GSN talk, 2013):

    x̃ₜ ~ C(x̃ | xₜ₋₁),   then   xₜ ~ P(x | x̃ₜ)

C is a fixed corruption process. P is learned, by maximising log P(x₀ | x̃ₜ) for a data row x₀. If P
matches the true denoising distribution and the chain is ergodic, its stationary distribution is
the data's (Theorem 1). Corollary 2 lets the corruption be learned as well: its X̃ is then a GSN's
noisy hidden layers. Both results are for training on one step of a chain whose only state is x. The
talk's GSN goes further: its chain carries the hidden layers along, and it is trained on later steps
too. That is called walkback (Bengio, Yao, Alain and Vincent 2013), and a DAE can also use it.

A network maps x̃ to an output a, and P(x | x̃) is factorial: Bernoulli with mean σ(a), or Gaussian
with mean a. x, x̃ and a are (rows, n_visible), and each row has its own chain. gsn_fitting.py has
the public classes `DAE` and `GSN`, which create the attributes listed here and add `fit`.

An `Array` is a NumPy array or a `Tensor`. Given a tensor, NumPy's own functions are differentiated.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array
from minigrad.distributions import Bernoulli, Distribution, Gaussian
from minigrad.models.denoising.corruption import Corruption, GaussianCorruption
from minigrad.models.scalers import Standardizer

# A GSN's hidden layers [h₁, h₂, ...], each (rows, units). None is a layer that is still all 0.
Hidden = list[Array | None]


class ChainStep(NamedTuple):
    """The result of one step of the chain. Each array is (rows, n_visible)."""

    a: Array  # the network's output, restored to the data's units
    mean: Array  # the mean of P(x | x̃)
    sample: Array  # a draw from P(x | x̃), which the next step corrupts


class DenoisingChain(nn.Module):
    """The chain and its training loss. A subclass supplies the network, as `_denoise`."""

    corruption: Corruption  # corruption(x, rng) draws x̃ from C(x̃ | x)
    walkback: int  # the number of steps that the loss covers
    visible_bias: Tensor  # b₀, of shape (n_visible,)
    log_std: Tensor | None  # a Gaussian P's log deviations, in scaled units; None if Bernoulli
    rng: mg.random.Generator
    # Not in the talk: the network sees scaler(x) = (x − mean) / scale, with constants measured on
    # the data, and `scaler.restore` inverts that. For a Bernoulli P both are the identity.
    scaler: Standardizer
    relative_noise: bool  # whether to corrupt after that scaling, and not before it

    def _walkback_loss(self, x: Array, scored: Array | None = None) -> Array:
        """The mean of −log P(x | x̃ₜ) over the rows and over t = 1, ..., `walkback`.

        The chain starts at the data x, and x is the target at every step. One step is the ordinary
        denoising loss. Later steps teach the model to "walk back" from wherever its chain drifts.
        With a boolean mask `scored` of x's shape, only the entries where it is true count. That is
        for data with missing entries, which the caller has filled in by sampling from the model.
        """
        p = self._distribution()
        steps = islice(self._walk(mg.raw(x)), self.walkback)  # mg.raw: the array, without a graph
        log_p: Array = np.stack([p.log_prob(x, step.a, scored) for step in steps])  # (steps, rows)
        return -log_p.mean()

    def _walk(self, x: Array, known: Array | None = None) -> Iterator[ChainStep]:
        """Yield the steps of the chain that starts at x, without end.

        Entries where the boolean mask `known` is true are clamped to their starting values, so the
        chain samples the others conditionally on them (Proposition 1, which is for a chain without
        hidden state). P is factorial, so overwriting a draw is the same as conditioning it.

        Gradients flow from step to step through the hidden layers, but not through the samples.
        """
        start, p = x, self._distribution()
        hidden: Hidden = []
        while True:
            with self.rng:  # makes it the generator that `p.sample` draws from
                a, hidden = self._denoise(self._corrupt(x), hidden)
                a = self.scaler.restore(a)
                mean, x = p.mean(mg.raw(a)), p.sample(mg.raw(a))
            if known is not None:
                mean, x = np.where(known, start, mean), np.where(known, start, x)
            yield ChainStep(a, mean, x)

    def _corrupt(self, x: Array) -> Array:
        """Draw x̃ from C(x̃ | x), and return it scaled for the network."""
        if self.relative_noise:
            return self.corruption(self.scaler(x), self.rng)
        return self.scaler(self.corruption(x, self.rng))

    def _distribution(self) -> Distribution:
        """P(x | x̃), with the methods `mean(a)`, `sample(a)` and `log_prob(x, a)`, a sum per row."""
        if self.log_std is None:
            return Bernoulli()
        return Gaussian(self.log_std + self.scaler.log_scale)  # the deviation in the data's units

    def _denoise(self, corrupted: Array, hidden: Hidden) -> tuple[Array, Hidden]:
        """Map x̃ and the last step's hidden layers ([] at first) to a and the new hidden layers."""
        raise NotImplementedError


class DAENetwork(DenoisingChain):
    """h = σ(x̃ Wᵀ + b₁) and a = h W + b₀. The weights are tied, and h is not kept between steps."""

    encoder: nn.Linear  # encoder(x) = x Wᵀ + b₁, where W is (n_hidden, n_visible)

    def _encode(self, x: Array) -> Array:
        """The hidden layer h, of shape (rows, n_hidden)."""
        return mg.sigmoid(self.encoder(x))

    def _denoise(self, corrupted: Array, hidden: Hidden) -> tuple[Array, Hidden]:
        return self._encode(corrupted) @ self.encoder.weight + self.visible_bias, hidden


class GSNNetwork(DenoisingChain):
    """Noisy hidden layers, wired like Gibbs sampling in a deep Boltzmann machine.

        hₗ = tanh(hₗ₋₁ Wₗᵀ + hₗ₊₁ Wₗ₊₁ + bₗ + η_in) + η_out,      a = h₁ W₁ + b₀

    h₀ is x̃, and η is Gaussian noise. The hidden layers start at 0 and persist between steps. A step
    updates the odd layers given the even ones, and then the even layers given the odd ones. The
    talk only draws this wiring: the formula is that of the authors' code.
    """

    layers: nn.ModuleList  # layers[l − 1](h) = h Wₗᵀ + bₗ, where Wₗ is (units of l, units of l − 1)
    pre_noise: GaussianCorruption  # adds η_in
    post_noise: GaussianCorruption  # adds η_out
    noisy_first_layer: bool  # whether h₁ gets η_in and η_out too; in the published model, no

    def _denoise(self, corrupted: Array, hidden: Hidden) -> tuple[Array, Hidden]:
        depth, b0 = len(self.layers), self.visible_bias
        odd, even = range(1, depth + 1, 2), range(2, depth + 1, 2)
        # a does not depend on this step's update of h₂, h₄, ... So each step leaves that update
        # to the start of the next one, and the last step never has to compute it.
        order = [*even, *odd] if hidden else odd
        h = [corrupted, *(hidden or [None] * depth)]  # h[l] is hₗ
        for level in order:
            layer = self.layers[level - 1]
            if h[level - 1] is None:  # on the first step, both neighbours of h₃, h₅, ... are 0
                # Only bₗ is left. It is repeated, so that each row gets its own noise.
                total = layer.bias + mg.zeros((len(corrupted), 1), b0.dtype, b0.device)
            else:
                total = layer(h[level - 1])
            if level < depth and h[level + 1] is not None:
                total = total + h[level + 1] @ self.layers[level].weight
            if level == 1 and not self.noisy_first_layer:
                h[level] = np.tanh(total)
            else:
                h[level] = self.post_noise(np.tanh(self.pre_noise(total, self.rng)), self.rng)
        return h[1] @ self.layers[0].weight + b0, h[1:]
