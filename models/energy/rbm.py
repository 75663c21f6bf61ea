"""The restricted Boltzmann machine (Berglund 2017, §2.1.2 and §3.6.2)."""

import math
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array
from minigrad.data import check_counts
from minigrad.models.energy.base import EnergyModel
from minigrad.models.energy.gibbs import Block, BlockGibbs
from minigrad.models.energy.partition import block_rows
from minigrad.models.energy.units import Units, as_units, binary_entropy


class RBM(EnergyModel):
    """A visible and a hidden layer with E(v, h) = −vᵀWh − bᵀv − cᵀh (Eq. 2.7).

    W is `weight`, of shape (n_visible, n_hidden), b is `visible_bias` and c is `hidden_bias`.
    `visible` is "binary" or "gaussian", which adds ½‖v‖² to the energy, or a unit type of your own.
    `EnergyModel` has the rest: `fit`, `log_partition`, `sample` and `impute`.
    """

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        visible: str | Units = "binary",
        hidden: str | Units = "binary",
        seed: int | None = None,
        device: str | None = None,
        dtype: Any = np.float32,
    ):
        check_counts(n_visible=n_visible, n_hidden=n_hidden)
        units = as_units(visible), as_units(hidden)
        super().__init__((n_visible, n_hidden), units, seed, device, dtype)
        self.n_hidden = n_hidden
        self.weight = self._initial_weight((n_visible, n_hidden), device, dtype)
        self.visible_bias = nn.Parameter(mg.zeros(n_visible, dtype, device))
        self.hidden_bias = nn.Parameter(mg.zeros(n_hidden, dtype, device))

    def _hidden_input(self, v: Array) -> Array:
        return v @ self.weight + self.hidden_bias

    def _free_energy(self, v: Array, hidden_input: Array = None) -> Array:
        visible, hidden = self.units
        hidden_input = self._hidden_input(v) if hidden_input is None else hidden_input
        own = v @ self.visible_bias + visible.log_measure(v)
        return -(own + hidden.log_normalizer(hidden_input))

    def free_energy(self, data: Any) -> Array:
        """F(v) = −log Σ_h exp(−E(v, h)) = −bᵀv − Σ_j softplus(vW + c)_j, for each row.

        An array gives a NumPy array, and a tensor gives a tensor that can be differentiated.
        """
        if isinstance(data, Tensor):
            return self._free_energy(self._batch(data))
        return self._report(self._free_energy, self._visible(data))

    def loss(self, batch: Any) -> Array:
        """The mean free energy of the batch, minus that of `sampler`'s negative particles.

        The particles are constants, so the gradient is the two phases of Eq. 3.70, with the hidden
        units summed out of each. The value itself does not measure the fit.
        """
        v = self._batch(batch)
        hidden_input = self._hidden_input(v)
        path = self.path()
        path.remember(v.data, hidden_input.data)  # CD's first half-step needs the same product
        with self.rng:
            particles = Tensor(self.sampler(path, v.data))
        self._batch_means = [
            x.mean(axis=0) for x in (v.data, self.units[1].mean(hidden_input.data))
        ]
        return self._free_energy(v, hidden_input).mean() - self._free_energy(particles).mean()

    def path(self) -> BlockGibbs:
        w, (visible_base, hidden_base) = self.weight.data, self._base_biases()
        return BlockGibbs(
            Block(self.units[0], self.visible_bias.data, visible_base, lambda h: h @ w.T),
            Block(self.units[1], self.hidden_bias.data, hidden_base, lambda v: v @ w),
        )

    def log_likelihood(self, data: Any, log_z: float | None = None) -> Array:
        """log P(v) = −F(v) − log Z for each row, in nats. Binary units need rows of 0 and 1.

        It is exact if a binary layer has at most 20 units. Otherwise each call runs AIS, unless it
        is given `log_z` from `log_partition`.
        """
        return -self.free_energy(mg.raw(data)) - self._log_z(log_z)

    def pseudo_log_likelihood(self, data: Any) -> Array:
        """Σ_i log P(v_i | all other visible units) for each row, exactly. It needs no Z."""
        if not self.units[0].binary:
            raise ValueError("the pseudo-likelihood needs binary visible units")
        w, hidden = self.weight.data, self.units[1]

        def score(v: Array) -> Array:
            a, flip = mg.raw(self._hidden_input(v)), 1 - 2 * v
            flipped = hidden.log_normalizer(a[:, None] + flip[..., None] * w)
            gain = flip * self.visible_bias.data + flipped - hidden.log_normalizer(a)[:, None]
            return -mg.softplus(gain).sum(axis=1)  # gain = F(v) − F(v with unit i flipped)

        return self._report(score, self._visible(data), rows=block_rows(w.size, self.device))

    def transform(self, data: Any) -> Array:
        """The hidden units' means, P(h = 1 | v) = σ(vW + c) (Eq. 2.11)."""
        return self._report(
            lambda v: self.units[1].mean(self._hidden_input(v)), self._visible(data)
        )

    def _encode(self, v: Array) -> Array:
        """Training data for an RBM above this one: the hidden means, given v as `fit` reads it."""
        v = self.rng.bernoulli(v) if self.units[0].unit_interval else v
        return self.units[1].mean(self._hidden_input(v))

    def mutual_information(self, data: Any) -> Array:
        """The bits, 0 to 1, that each hidden unit carries about a row of `data` (Eq. 3.73).

        It is H(h_j) − H(h_j | v). A unit near 0 is useless: always on, always off, or a coin toss.
        """
        if not self.units[1].binary:
            raise ValueError("the mutual information needs binary hidden units")
        on = self.transform(data)
        bits = binary_entropy(on.mean(axis=0, dtype=np.float64))
        bits -= binary_entropy(on).mean(axis=0, dtype=np.float64)
        return np.clip(bits / math.log(2), 0, 1)

    def _layers(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        return [self.weight], [self.visible_bias, self.hidden_bias]

    def _chain_states(self, v: Array) -> Array:
        return v
