"""The general Boltzmann machine, in which any two units may be joined (Berglund 2017, §2.1.1)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array
from minigrad.data import check_counts
from minigrad.models.energy.gibbs import SingleSiteGibbs
from minigrad.models.energy.units import Binary
from minigrad.models.energy.variational import MeanFieldModel
from minigrad.optim.optimizer import gradient_of


class BoltzmannMachine(MeanFieldModel):
    """Binary units x = (v, h) with E(x) = −Σ_{i<j} U_ij x_i x_j − bᵀv − cᵀh (Eqs. 2.3 and 2.4).

    U is `weight`, of which only the part above the diagonal is used. Each pair counts once and no
    unit is joined to itself: otherwise a unit's conditional would not be σ(its bias + its input).
    Units are sampled one at a time, so this suits up to a few hundred of them. The positive phase
    takes `inference_steps` Gibbs sweeps with v clamped.
    """

    def __init__(
        self,
        n_visible: int,
        n_hidden: int = 0,
        *,
        inference_steps: int = 5,
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        check_counts(n_visible=n_visible, inference_steps=inference_steps)
        if n_hidden != 0:
            check_counts(n_hidden=n_hidden)
        super().__init__((n_visible, n_hidden), (Binary(), Binary()), seed, device, dtype)
        self.n_hidden, self.inference_steps = n_hidden, inference_steps
        n_units = n_visible + n_hidden
        self.weight = self._initial_weight((n_units, n_units), device, dtype)
        self.weight.edit()[...] = np.triu(mg.raw(self.weight), 1)
        self.visible_bias = nn.Parameter(mg.zeros(n_visible, dtype, device))
        self.hidden_bias = nn.Parameter(mg.zeros(n_hidden, dtype, device))

    def _energy(self, layers: Sequence[Array]) -> Tensor:
        (v, h), x = layers, np.hstack(layers)
        pairs: Array = ((x @ np.triu(self.weight, 1)) * x).sum(axis=1)
        return -(self.visible_bias @ v.T + self.hidden_bias @ h.T + pairs)

    def loss(self, batch: ArrayLike) -> Tensor:
        """The mean energy with v clamped to the batch, minus that of free chains (Eq. 3.64)."""
        path = self.path()
        with self.rng:
            x = self._chain_states(mg.raw(self._batch(batch)))
            clamped = self._visible_mask(x)
            for _ in range(self.inference_steps if self.n_hidden else 0):
                x = path.transition(x, 1.0, clamped)
            particles = self.sampler(path, x)
        return self._contrast(*(np.split(s, [self.n_visible], axis=1) for s in (x, particles)))

    def path(self) -> SingleSiteGibbs:
        upper = np.triu(mg.raw(self.weight), 1)
        bias = np.concatenate([mg.raw(self.visible_bias), mg.raw(self.hidden_bias)])
        base_bias = np.concatenate([self._base_bias(0), self._base_bias(1)])
        return SingleSiteGibbs(upper + upper.T, bias, base_bias)

    def _mean_field(self, v: Array, steps: int) -> list[Array]:
        path = self.path()
        x = np.hstack([v, np.tile(mg.raw(self.offsets[1]), (len(v), 1))])
        for _ in range(steps):
            for i in range(self.n_visible, path.n_units):
                x[:, i] = mg.sigmoid(x @ path.couplings[i] + path.bias[i])
        return [v, x[:, self.n_visible :]]

    def _chain_states(self, v: Array) -> Array:
        return np.hstack([v, self.rng.bernoulli(self._mean_field(v, 1)[1])])

    def _layers(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        return [self.weight], [self.visible_bias, self.hidden_bias]

    def _centre_gradients(self, offsets: list[Array]) -> None:
        """The formulas of centring.py, with all units on both sides of the weights."""
        biases, mean = self._layers()[1], np.concatenate(offsets)
        cross = np.outer(np.concatenate([mg.raw(bias.grad) for bias in biases]), mean)
        g = np.triu(mg.raw(self.weight.grad) - cross - cross.T, 1)
        self.weight.grad = Tensor(g)
        for bias, shift in zip(biases, np.split((g + g.T) @ mean, [self.n_visible]), strict=True):
            gradient_of(bias).edit()[...] -= shift
