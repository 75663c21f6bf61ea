"""The centred gradient, and the enhanced gradient, which is a case of it.

Write the energy in terms of v − μ and h − λ, with offsets near the units' means. The model is the
same, but a weight no longer has to do a bias's work, and learning does not depend on whether a
pixel is coded as 0 or as 1. A gradient step in those coordinates, carried back to the ordinary
parameters, is

    G_W = ∇W − ∇b λᵀ − μ ∇cᵀ,      G_b = ∇b − G_W λ,      G_c = ∇c − G_Wᵀ μ.

So the models keep ordinary parameters, and only their gradients are changed.
"""

from collections.abc import Sequence

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array
from minigrad.optim.optimizer import gradient_of


class Offsets(nn.ModuleList):
    """A list of buffers, one for each layer. A state dict of parameters alone leaves them be."""

    _holds = Tensor


def centre_gradients(
    weights: Sequence[Tensor], biases: Sequence[Tensor], offsets: Sequence[Array]
) -> None:
    """Centre `.grad`, for layers in a row: `weights[i]` joins layers i and i + 1."""
    plain = [mg.raw(bias.grad).copy() for bias in biases]
    for i, weight in enumerate(weights):
        below, above, g = offsets[i], offsets[i + 1], gradient_of(weight).edit()
        g -= np.stack([plain[i], below], axis=1) @ np.stack([above, plain[i + 1]])
        gradient_of(biases[i]).edit()[...] -= g @ above
        gradient_of(biases[i + 1]).edit()[...] -= below @ g
