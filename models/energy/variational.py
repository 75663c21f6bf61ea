"""Machines whose hidden units depend on each other given v, so that P(h | v) needs approximating.

Mean field replaces it by independent units q(h), and for any q,

    log P(v) ≥ −E_q[E(v, h)] + H(q) − log Z.

The energy is linear in each unit, so its expectation is the energy at the means.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor, optim
from minigrad.arrays import Array, HostArray
from minigrad.models.energy.base import EnergyModel
from minigrad.models.energy.gibbs import Clamped
from minigrad.models.energy.partition import (
    CHEAP_UNITS_PER_ROW,
    annealed,
    block_rows,
    log_sum_over_states,
    shown,
)
from minigrad.models.energy.units import binary_entropy

# For AIS with v clamped. A variance s² of the log weights biases a row's figure by s² / (2·chains).
_CHAINS_PER_ROW, _PROBE_ROWS, _CLAMPED_STEPS = 8, 32, (15, 60, 240, 960)
_LARGEST_VARIANCE, _LARGEST_GAIN = 0.5, 0.1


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

    def log_likelihood(
        self, data: ArrayLike, log_z: float | None = None, *, progress: bool = False
    ) -> HostArray:
        """log P(v) = log Σ_h exp(−E(v, h)) − log Z for each row, in nats.

        The sum is exact if at most 10 hidden units need enumerating. Otherwise it is estimated by
        AIS with v clamped, to about 0.1 nats a row, or a RuntimeError says that it could not be.
        Without `log_z`, each call runs `log_partition`. `progress` shows bars (needs tqdm).
        """
        path, rows = self.path(), self._start(data)
        n_free = path.n_units - self.n_visible  # the rest of a chain's state
        log_z = float(self.log_partition(progress=progress) if log_z is None else log_z)
        if n_free > CHEAP_UNITS_PER_ROW:
            return self._annealed_log_sums(rows, progress) - log_z

        def log_marginal(v: Array) -> Array:
            def log_density(h: Array) -> Array:
                pairs = np.hstack([np.repeat(v, len(h), axis=0), np.tile(h, (len(v), 1))])
                return path.log_density(pairs).reshape(len(v), len(h))

            return log_sum_over_states(log_density, n_free, self.device, len(v) * self._width())

        block = block_rows(self._width() << n_free, self.device)
        return self._report(log_marginal, rows, rows=block) - log_z

    def _annealed_log_sums(self, rows: Array, progress: bool) -> HostArray:
        """log Σ_h exp(−E(v, h)) for each row, with settings that are first tried on a few rows.

        From mean field, a few annealing steps usually do. But it finds one mode of P(h | v), so
        the figure is checked against annealing from coin tosses, which finds them all if it is
        slow enough. Both are low on average, and so the higher one is the better.
        """
        probe = rows[np.linspace(0, len(rows) - 1, _PROBE_ROWS).astype(int)]
        with self._inference():
            for steps in _CLAMPED_STEPS:
                near, near_variance = self._clamped_ais(probe, steps, from_mean_field=True)
                far, far_variance = self._clamped_ais(probe, 10 * steps, from_mean_field=False)
                if near_variance < _LARGEST_VARIANCE and (far - near).mean() < _LARGEST_GAIN:
                    settings = steps, True
                    break
                if far_variance < _LARGEST_VARIANCE and far.mean() >= near.mean():
                    settings = 10 * steps, False
                    break
            else:
                raise RuntimeError(
                    "the sum over the hidden units cannot be trusted: on a sample of the rows its "
                    f"logarithm is {near.mean():.2f} by AIS from mean field, and {far.mean():.2f} "
                    "by AIS from noise, with uneven weights. Use lower_bound, which is still valid"
                )
            size = self._block() // _CHAINS_PER_ROW
            starts = shown(range(0, len(rows), size), "clamped AIS" if progress else None)
            parts = [self._clamped_ais(rows[at : at + size], *settings)[0] for at in starts]
        return np.concatenate(parts)

    def _clamped_ais(self, v: Array, steps: int, from_mean_field: bool) -> tuple[HostArray, float]:
        """The estimate for each row, and the mean variance of a row's chains' log weights."""
        means = self._mean_field(v, 30 if from_mean_field else 1)
        inputs = [self.units[1].input_for(q) if from_mean_field else 0 * q for q in means[1:]]
        base = np.repeat(self._in_path_order([0 * v, *inputs]), _CHAINS_PER_ROW, axis=0)
        path = self.path().with_base(base)
        x = path.sample_base(len(base)).copy()
        x[:, : self.n_visible] = np.repeat(v, _CHAINS_PER_ROW, axis=0)
        clamped = self._visible_mask(x)
        _, weights = annealed(Clamped(path, clamped), x, np.linspace(0, 1, steps + 1).tolist())
        weights = weights.reshape(len(v), _CHAINS_PER_ROW)
        # The clamped units have input 0 in the base, so each has doubled its partition function.
        log_z0 = Tensor(path.log_base_partition()).numpy()[::_CHAINS_PER_ROW]
        log_z0 = log_z0 - self.n_visible * math.log(2)
        log_mean = mg.logsumexp(weights, axis=1) - math.log(_CHAINS_PER_ROW)
        return np.asarray(log_z0 + log_mean), float(weights.var(axis=1, ddof=1).mean())

    def _in_path_order(self, layers: Sequence[Array]) -> Array:
        """Values for each layer, side by side as the path's `with_base` takes them."""
        return np.hstack([*layers[::2], *layers[1::2]])

    def _visible_mask(self, x: Array) -> Array:
        """A mask for the chains' states `x` that clamps v."""
        clamped = np.zeros_like(x, dtype=bool)
        clamped[:, : self.n_visible] = True
        return clamped
