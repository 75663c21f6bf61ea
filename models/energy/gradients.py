"""Two changes that `fit` makes to a Boltzmann machine's gradient: centring, and a sparsity prior.

Neither is in the texts. Both edit `.grad` between the backward pass and the optimiser's step.
"""

from collections.abc import Sequence

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array
from minigrad.optim.optimizer import gradient_of


class Offsets(nn.ModuleList):
    """Each layer's mean activity on the training data, from the visible layer up.

    `fit` sets the visible layer's to the data's mean, and the others are running averages. They
    are buffers, so loading a state dict that has only parameters leaves them unchanged.
    """

    _holds = Tensor

    def update_hidden(self, hidden: Sequence[Array]) -> None:
        """Move each hidden layer's offset 1% of the way to the mean of its (rows, units) array."""
        for offset, layer in zip(self[1:], hidden, strict=True):
            offset.edit()[...] += 0.01 * mg.raw(layer.mean(axis=0) - offset)


def centre_gradients(
    weights: Sequence[Tensor], biases: Sequence[Tensor], offsets: Sequence[Array]
) -> None:
    """Replace each `.grad` by the centred gradient. `weights[i]` joins layers i and i + 1.

    Write the energy in terms of v − μ and h − λ, with offsets μ and λ near the units' means. The
    model is the same, but a weight no longer has to do a bias's work, and learning does not depend
    on whether a pixel is coded as 0 or as 1. A gradient step in those coordinates, carried back to
    the ordinary parameters, is

        G_W = ∇W − ∇b λᵀ − μ ∇cᵀ,      G_b = ∇b − G_W λ,      G_c = ∇c − G_Wᵀ μ.

    So the models keep ordinary parameters, and only their gradients change. The enhanced gradient
    is the case in which the offsets lie halfway between the data's means and the model's.
    """
    plain = [mg.raw(bias.grad).copy() for bias in biases]
    for i, weight in enumerate(weights):
        below, above, g = offsets[i], offsets[i + 1], gradient_of(weight).edit()
        # Both outer products, ∇b λᵀ + μ ∇cᵀ, as one matrix product.
        g -= np.stack([plain[i], below], axis=1) @ np.stack([above, plain[i + 1]])
        gradient_of(biases[i]).edit()[...] -= g @ above
        gradient_of(biases[i + 1]).edit()[...] -= below @ g


def add_sparsity_gradient(weight: Tensor, strength: float) -> None:
    """Add a sparsity penalty's gradient to that of `weight`, (n_visible, n_hidden).

    It is the RBM's default prior on little data, and favours hidden units that are joined to few
    columns. With few rows, chance correlations among many columns outweigh the true ones among a
    few, and weight decay shrinks both alike. An L1 penalty tells them apart. This one adds

        strength · sign(W_ij) · min(1, Σ_i |W_ij| / 10) / (1 + |W_ij|).

    The middle factor lets a unit grow from the small weights that it starts with, as the squared L1
    penalty of Tubiana, Cocco and Monasson (2019) does. The last spares the large weights that tight
    clusters need. The texts' own methods, CD and PCD, are trained without it.
    """
    if weight.grad is not None:
        w = mg.raw(weight)
        size = np.abs(w)
        grown = np.minimum(size.sum(axis=0) / 10, 1)
        weight.grad.edit()[...] += strength * grown * np.sign(w) / (1 + size)
