"""The RBM's default prior on little data, which favours hidden units that see few columns.

With few rows, chance correlations among many columns outweigh the true ones among a few, and
weight decay shrinks both alike. An L1 penalty tells them apart. This one's gradient is

    strength · sign(W_ij) · min(1, Σ_i |W_ij| / 10) / (1 + |W_ij|).

The middle factor lets a unit grow from the small weights that it starts with, as the squared L1
penalty of Tubiana, Cocco and Monasson (2019) does. The last spares the large weights that tight
clusters need. It is not in the texts, and their methods do not use it.
"""

import numpy as np

import minigrad as mg
from minigrad import Tensor


def default_strength(n_rows: int) -> float:
    """A prior counts for less as the rows grow, since the loss is their mean."""
    return min(3 / n_rows, 0.002)


def add_sparsity_gradient(weight: Tensor, strength: float) -> None:
    """Add the penalty's gradient to that of `weight`, of shape (n_visible, n_hidden)."""
    if weight.grad is not None:
        w = mg.raw(weight)
        size = np.abs(w)
        grown = np.minimum(size.sum(axis=0) / 10, 1)
        weight.grad.edit()[...] += strength * grown * np.sign(w) / (1 + size)
