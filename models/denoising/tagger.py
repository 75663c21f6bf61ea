"""Tagger (Berglund 2017, §2.5; Greff et al. 2016): an iterated Ladder network groups by denoising.

Each of G groups keeps a reconstruction z and a mask m, both (groups, rows, elements). Together
they model each element of the clean input x, which is (rows, elements), as a mixture:

    q(x) = Σ_g m_g·q(x | z_g),   with m_g ≥ 0 and Σ_g m_g = 1                   (Eqs. 2.31 to 2.33)

One network, shared by all groups and iterations, improves z and m. It sees a corrupted input x̃,
and only through two hints, δz and L(m). Training minimises −log q(x). tagger_fitting.py has the
public class `Tagger`, which creates the attributes listed here, scales the data and adds `fit`.

An `Array` is a NumPy array or a `Tensor`. Given a tensor, NumPy's own functions are differentiated.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array
from minigrad.models.denoising.corruption import GaussianCorruption, SaltAndPepperCorruption
from minigrad.models.denoising.ladder import EncoderDecoder


class Beliefs(NamedTuple):
    """The state after one iteration. `means` and `masks` are (groups, rows, elements)."""

    means: Array  # the expected input if only that group were in it: z, or σ(z) for binary data
    masks: Array  # m, the probability that an element belongs to the group
    logits: Array  # the Ladder's top layer before its softmax: (groups, rows, units)


class TaggerNetwork(nn.Module):
    """Figure 2.6. `read` maps [z, δz, m, L(m)] into the Ladder, and `write_*` map back out."""

    mixture: "BernoulliMixture | GaussianMixture"  # q(x | z_g) and the corruption: see below
    network: EncoderDecoder  # the Ladder, here without its own noise and layer-wise costs
    read: nn.Linear  # from 4 × elements to the width of the Ladder's bottom layer
    write_z: nn.Linear  # from that width to elements
    write_mask: nn.Linear  # the same
    read_bias: Tensor  # learned, like the next three: biases and gains that follow a normalisation
    z_gain: Tensor
    z_bias: Tensor
    mask_gain: Tensor
    data_mean: Tensor  # a constant scalar: where every group's mean starts
    mask_noise: Tensor  # a constant scalar: the deviation of the first masks' per-element noise
    head_start: Tensor  # a constant scalar: the deviation of each group's offset to those logits
    foreground: bool  # whether to add each z to its mask's logit; by default, for binary data
    n_groups: int  # G in training
    n_iterations: int
    rng: mg.random.Generator

    def _denoising_cost(self, x: Array) -> Array:
        """The training loss: corrupt x once, iterate, and average −log q(x) over all iterations."""
        steps = self._infer(self.mixture.corruption(x, self.rng), self.n_groups, self.n_iterations)
        costs: Array = np.stack([self.mixture.cost(x, step.means, step.masks) for step in steps])
        return costs.mean()

    def _infer(self, noisy: Array, n_groups: int, n_iterations: int) -> list[Beliefs]:
        """Iterate on x̃ from random masks, which are all that tells the groups apart."""
        dtype, device = self.read_bias.dtype, self.read_bias.device
        draws = self.rng.normal((n_groups, *noisy.shape), dtype, device)
        # Not in the paper: a standard normal offset that a group has at all elements of a row.
        # Groups then start with uneven shares of the row, so they do not all learn one picture.
        # The scaled sum of `draws` is such a number, and saves a second draw.
        offset = draws.sum(axis=2, keepdims=True) / math.sqrt(noisy.shape[1])
        # mg.raw gives a tensor's plain array, and as_input makes a tensor of an array.
        logits = mg.raw(self.mask_noise) * draws + mg.raw(self.head_start) * offset
        return list(self.iterate(self.as_input(noisy), Tensor(mg.softmax(logits, 0)), n_iterations))

    def iterate(self, noisy: Array, masks: Array, n_iterations: int) -> Iterator[Beliefs]:
        """Yield the state after each iteration (Figure 2.6). Gradients flow through all of them.

        `noisy` is x̃, of shape (rows, elements), and the first `masks` are (groups, rows, elements).
        `noisy` and the means are in the model's own units: those of a `Tagger`'s `scaler(data)`.
        """
        # `normalize` gives mean 0 and variance 1. The paper's is per unit (norm="batch"). The
        # default is per row (norm="layer"), so that a row's result does not depend on its batch.
        shape, normalize = masks.shape, self.network.normalize
        means: Array = np.broadcast_to(self.data_mean, shape)
        # The average m in training. Inference may use another G, but `read` has learned this shift.
        uniform = 1 / self.n_groups
        for _ in range(n_iterations):
            delta_z, likelihood = self.mixture.hints(noisy, means, masks)
            # Not in the paper: the inputs are centred. `read` would turn their means into an offset
            # for each unit, which normalising per row does not remove. The factor 2 on L(m) is
            # empirical, and a binary z goes in as the probability σ(z).
            parts = [means - self.data_mean, delta_z, masks - uniform, (likelihood - uniform) * 2]
            inputs = np.concatenate(parts, axis=2)
            # To the network, groups are just more rows. They meet in the masks and the hints, and
            # with norm="batch" also in the statistics.
            inputs = inputs.reshape(shape[0] * shape[1], -1)
            up = self.network.encode(mg.relu(normalize(self.read(inputs)) + self.read_bias))
            down = self.network.decode(up)[0]  # the decoder's bottom layer
            z = (normalize(self.write_z(down)) * self.z_gain + self.z_bias).reshape(shape)
            scores = normalize(self.write_mask(down)).reshape(shape) * self.mask_gain
            # Not in the paper: with `foreground`, a group claims the elements it expects to be 1.
            # In binary images the objects are the 1s, and otherwise the masks stay rough regions.
            masks = mg.softmax(scores + z if self.foreground else scores, axis=0)
            means = self.mixture.expected(z)
            yield Beliefs(means, masks, up.logits.reshape(*shape[:2], -1))

    def _class_cost(self, x: Array, labels: Array) -> Array:
        """The optional supervised loss: the last iteration's cross-entropy, on a corrupted x.

        `labels` is (rows, objects), with the class of each object. The cost is a mean over both.
        """
        steps = self._infer(self.mixture.corruption(x, self.rng), self.n_groups, self.n_iterations)
        scores = class_scores(steps[-1])
        costs: Array = np.stack([nn.cross_entropy(scores, column) for column in labels.T])
        return costs.mean()


def class_scores(beliefs: Beliefs) -> Array:
    """log Σ_g P(class | g), of shape (rows, classes). Its softmax is the model's prediction.

    P(class | g) is the softmax of group g's top layer. Its last unit, "no object", is left out.
    """
    return mg.logsumexp(mg.log_softmax(beliefs.logits)[:, :, :-1], axis=0)


class BernoulliMixture(nn.Module):
    """q for binary data: q(x = 1 | z_g) = σ(z_g). The corruption flips bits with probability b.

    b is `noise`. In the methods, `means` is σ(z).
    """

    def __init__(self, noise: float):
        # Replacing a bit by a fair coin with probability 2b flips it with probability b.
        self.noise, self.corruption = float(noise), SaltAndPepperCorruption(2 * noise)

    def expected(self, z: Array) -> Array:
        """Each group's mean of x."""
        return mg.sigmoid(z)

    def hints(self, noisy: Array, means: Array, masks: Array) -> tuple[Array, Array]:
        """δz = ∂ log q(x̃) / ∂ means, and L(m) = q(x̃ | z_g) / Σ_h q(x̃ | z_h) (Eq. 2.34).

        This δz takes the place of Eq. 2.35, which is for continuous data.
        """
        # After the flips, q(x̃ = 1 | z_g) = (1 − 2b)·mean + b, and q(x̃ = 0 | z_g) is 1 minus that.
        # Both are linear in the mean, with slope ±(1 − 2b).
        slope = (2 * noisy - 1) * (1 - 2 * self.noise)
        likelihoods = means * slope + (1 - slope) / 2  # q(x̃ | z_g)
        total = (masks * likelihoods).sum(axis=0)  # q(x̃)
        return masks * (slope / total), likelihoods * (1 / likelihoods.sum(axis=0))

    def cost(self, x: Array, means: Array, masks: Array) -> Array:
        """The mean of −log q(x) over rows and elements, with q kept 10⁻⁴ away from 0 and 1."""
        q_one = (masks * means).sum(axis=0) * (1 - 2e-4) + 1e-4
        log_q: Array = np.log(q_one * (2 * x - 1) + (1 - x))  # q_one if x is 1, else 1 − q_one
        return -log_q.mean()


class GaussianMixture(nn.Module):
    """q for continuous data: q(x | z_g) = N(x; z_g, v), with one learned variance v for all.

    The corruption adds Gaussian noise of standard deviation s = `noise`. `means` is z itself.
    """

    def __init__(self, noise: float, device: str | None = None, dtype: DTypeLike = np.float32):
        self.corruption = GaussianCorruption(noise)
        self.log_variance = nn.Parameter(mg.full((), math.log(0.1), dtype, device))

    def expected(self, z: Array) -> Array:
        """Each group's mean of x."""
        return z

    def hints(self, noisy: Array, means: Array, masks: Array) -> tuple[Array, Array]:
        """δz = m·(x̃ − z) (Eq. 2.35), and L(m) ∝ N(x̃; z_g, v + s²), summing to 1 (Eq. 2.34).

        δz points towards a higher likelihood: Eq. 2.36 is printed with the opposite sign.
        """
        error, variance = noisy - means, np.exp(self.log_variance) + self.corruption.std**2
        return masks * error, mg.softmax(error * error * (-0.5 / variance), axis=0)

    def cost(self, x: Array, means: Array, masks: Array) -> Array:
        """The mean of −log q(x) over rows and elements, without the constant ½ log 2π."""
        error = x - means
        # The 10⁻⁵ keeps the logarithm finite where a mask is 0.
        log_terms = np.log(masks + 1e-5) + error * error * (-0.5 / np.exp(self.log_variance))
        return self.log_variance / 2 - mg.logsumexp(log_terms, axis=0).mean()
