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

from minigrad import Tensor
from minigrad.arrays import Array


def centre_gradients(
    weights: Sequence[Tensor], biases: Sequence[Tensor], offsets: Sequence[Array]
) -> None:
    """Centre `.grad` in place, for layers in a row: `weights[i]` joins layers i and i + 1."""
    plain = [bias.grad.data.copy() for bias in biases]
    for i, weight in enumerate(weights):
        below, above, g = offsets[i], offsets[i + 1], weight.grad.edit()
        g -= np.stack([plain[i], below], axis=1) @ np.stack([above, plain[i + 1]])
        biases[i].grad.edit()[...] -= g @ above
        biases[i + 1].grad.edit()[...] -= below @ g
