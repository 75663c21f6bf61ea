"""Machines whose hidden units depend on each other given v, so that P(h | v) needs approximating.

Mean field replaces it by independent units q(h), and for any q,

    log P(v) ≥ −E_q[E(v, h)] + H(q) − log Z.

The energy is linear in each unit, so its expectation is the energy at the means.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from minigrad import Tensor, optim
from minigrad.arrays import Array, HostArray
from minigrad.models.energy.base import EnergyModel
from minigrad.models.energy.partition import CHEAP_UNITS_PER_ROW, block_rows, log_sum_over_states
from minigrad.models.energy.units import binary_entropy


class MeanFieldModel(EnergyModel):
    """Base class of the general Boltzmann machine and the DBM."""

    def _mean_field(self, v: Array, steps: int) -> list[Array]:
        """v and the means of each hidden layer, after `steps` sweeps of coordinate ascent."""
        raise NotImplementedError

    def _energy(self, layers: Sequence[Array]) -> Tensor:
        """E for each row of states or means, given layer by layer."""
        raise NotImplementedError

    def _contrast(self, data: Sequence[Array], particles: Sequence[Array]) -> Tensor:
        """The loss, from each layer's states with the data clamped, and in the free chains."""
        self._move_offsets(data[1:])
        return optim.sum_parts(
            positive_phase=self._energy(data).mean(), negative_phase=-self._energy(particles).mean()
        )

    def transform(self, data: ArrayLike, *, layer: int = -1, steps: int = 30) -> HostArray:
        """The mean-field means of a hidden layer, the top one by default. The first is 1."""
        if not -len(self.units) < layer < len(self.units):
            raise ValueError(f"layer must lie from 1 to {len(self.units) - 1}, got {layer}")
        return self._per_row(lambda v: self._mean_field(v, steps)[layer], data)

    def lower_bound(
        self, data: ArrayLike, log_z: float | None = None, *, steps: int = 30
    ) -> HostArray:
        """The variational bound on log P(v) for each row. It is a bound only if log Z is right."""

        def bound(v: Array) -> Array:
            layers = self._mean_field(v, steps)
            return sum(binary_entropy(q).sum(axis=1) for q in layers[1:]) - self._energy(layers)

        return self._per_row(bound, data) - self._log_z(log_z)

    def log_likelihood(self, data: ArrayLike, log_z: float | None = None) -> HostArray:
        """log P(v) for each row if at most 10 hidden units need enumerating, else `lower_bound`.

        Without `log_z`, each call runs `log_partition`.
        """
        path = self.path()
        n_free = path.n_units - self.n_visible  # the rest of a chain's state
        if n_free > CHEAP_UNITS_PER_ROW:
            return self.lower_bound(data, log_z)

        def log_marginal(v: Array) -> Array:
            def log_density(h: Array) -> Array:
                pairs = np.hstack([np.repeat(v, len(h), axis=0), np.tile(h, (len(v), 1))])
                return path.log_density(pairs).reshape(len(v), len(h))

            return log_sum_over_states(log_density, n_free, self.device, len(v) * self._width())

        rows = block_rows(self._width() << n_free, self.device)
        return self._per_row(log_marginal, data, rows) - self._log_z(log_z)
