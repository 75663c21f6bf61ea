"""Machines whose hidden units depend on each other given v: the DBM, and the general machine.

Their posterior P(h | v) is intractable. Mean field replaces it by independent units q(h), and for
any q with entropy H(q),

    log P(v) ≥ −E_q[E(v, h)] + H(q) − log Z.

The energy is linear in each unit, so its expectation is the energy at the means. `MeanFieldModel`
has this bound and the likelihood. `BoltzmannMachine` is the general machine.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, HostArray
from minigrad.data import check_counts
from minigrad.models.energy.fitting import EnergyModel
from minigrad.models.energy.gibbs import Clamped, SingleSiteGibbs, block_rows, shown
from minigrad.models.energy.inference import CHEAP_UNITS_PER_ROW
from minigrad.models.energy.partition import annealed, log_sum_over_states
from minigrad.models.energy.units import Binary, binary_entropy
from minigrad.optim.optimizer import gradient_of

# Settings of AIS with v clamped, which estimates log Σ_h exp(−E(v, h)) for each row of data.
_CHAINS_PER_ROW = 8
_PROBE_ROWS = 32  # the rows on which the numbers of steps are tried
_CLAMPED_STEPS = (15, 60, 240, 960)
_LARGEST_VARIANCE = 0.5  # of the log weights. A variance s² biases the result by s² / (2·chains).
_LARGEST_GAIN = 0.1  # the nats by which annealing from noise may beat annealing from mean field


class MeanFieldModel(EnergyModel):
    """Base class of the general Boltzmann machine and the DBM."""

    def _mean_field(self, v: Array, steps: int) -> list[Array]:
        """Return [v, each hidden layer's means], after `steps` sweeps of coordinate ascent."""
        raise NotImplementedError

    def _energy(self, layers: Sequence[Array]) -> Tensor:
        """E for each row. `layers` holds each layer's states or means, (rows, units)."""
        raise NotImplementedError

    def transform(self, data: ArrayLike, *, layer: int = -1, steps: int = 30) -> HostArray:
        """The mean-field means of a hidden `layer`, counted from 1. By default, the top one."""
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
        path, rows = self.path(), self._checked_states(data)
        n_free = path.n_units - self.n_visible  # the hidden units that a chain's state holds
        log_z = float(self.log_partition(progress=progress) if log_z is None else log_z)
        if n_free > CHEAP_UNITS_PER_ROW:
            return self._annealed_log_sums(rows, progress) - log_z

        def log_marginal(v: Array) -> Array:
            """log Σ_h exp(−E(v, h)) for each row of `v`, by pairing it with every h."""

            def log_density(h: Array) -> Array:
                pairs = np.hstack([np.repeat(v, len(h), axis=0), np.tile(h, (len(v), 1))])
                return path.log_density(pairs).reshape(len(v), len(h))

            return log_sum_over_states(
                log_density, n_free, self.device, len(v) * self._total_units()
            )

        block = block_rows(self._total_units() << n_free, self.device)
        return self._report(log_marginal, rows, rows=block) - log_z

    def _annealed_log_sums(self, rows: Array, progress: bool) -> HostArray:
        """Estimate log Σ_h exp(−E(v, h)) for each row, by AIS with settings tried on a few rows.

        Starting from mean field, a few annealing steps are usually enough. But mean field finds
        only one mode of P(h | v). So the result is checked against annealing from uniform noise,
        which finds all modes if it is slow enough. Both estimates are low on average, so the higher
        one is the better.
        """
        probe = rows[np.linspace(0, len(rows) - 1, _PROBE_ROWS).astype(int)]
        with self._inference():
            for steps in _CLAMPED_STEPS:
                from_means, means_variance = self._clamped_ais(probe, steps, from_mean_field=True)
                from_noise, noise_variance = self._clamped_ais(
                    probe, 10 * steps, from_mean_field=False
                )
                if (
                    means_variance < _LARGEST_VARIANCE
                    and (from_noise - from_means).mean() < _LARGEST_GAIN
                ):
                    settings = steps, True
                    break
                if noise_variance < _LARGEST_VARIANCE and from_noise.mean() >= from_means.mean():
                    settings = 10 * steps, False
                    break
            else:
                raise RuntimeError(
                    "the sum over the hidden units cannot be trusted: on a sample of the rows its "
                    f"logarithm is {from_means.mean():.2f} by AIS from mean field, and "
                    f"{from_noise.mean():.2f} by AIS from noise, with uneven weights. Use "
                    "lower_bound, which is still valid"
                )
            size = self._rows_per_block() // _CHAINS_PER_ROW
            starts = shown(range(0, len(rows), size), "clamped AIS" if progress else None)
            parts = [self._clamped_ais(rows[at : at + size], *settings)[0] for at in starts]
        return np.concatenate(parts)

    def _clamped_ais(self, v: Array, steps: int, from_mean_field: bool) -> tuple[HostArray, float]:
        """One AIS run over h with `v` clamped, starting from mean field or from uniform noise.

        Returns log Σ_h exp(−E(v, h)) for each row, and the variance of a row's log weights,
        averaged over the rows.
        """
        means = self._mean_field(v, 30 if from_mean_field else 1)
        inputs = [self.units[1].input_for(q) if from_mean_field else 0 * q for q in means[1:]]
        base = np.repeat(self._in_path_order([0 * v, *inputs]), _CHAINS_PER_ROW, axis=0)
        path = self.path().with_base(base)
        x = path.sample_base(len(base)).copy()
        x[:, : self.n_visible] = np.repeat(v, _CHAINS_PER_ROW, axis=0)
        clamped = self._visible_mask(x)
        _, log_w = annealed(Clamped(path, clamped), x, np.linspace(0, 1, steps + 1).tolist())
        log_w = log_w.reshape(len(v), _CHAINS_PER_ROW)
        # Z_0 must not sum over the clamped units. With input 0, each has contributed a factor of 2.
        log_z0 = Tensor(path.log_base_partition()).numpy()[::_CHAINS_PER_ROW]
        log_z0 = log_z0 - self.n_visible * math.log(2)
        log_mean = mg.logsumexp(log_w, axis=1) - math.log(_CHAINS_PER_ROW)
        return np.asarray(log_z0 + log_mean), float(log_w.var(axis=1, ddof=1).mean())

    def _in_path_order(self, layers: Sequence[Array]) -> Array:
        """Join an array for each layer in the order of `with_base`: even layers, then odd ones."""
        return np.hstack([*layers[::2], *layers[1::2]])

    def _visible_mask(self, x: Array) -> Array:
        """A boolean mask in the shape of the chain states `x`, true for the visible units."""
        clamped = np.zeros_like(x, dtype=bool)
        clamped[:, : self.n_visible] = True
        return clamped


class BoltzmannMachine(MeanFieldModel):
    """The general Boltzmann machine, in which any two units may be joined (Berglund 2017, §2.1.1).

    Its binary units x = (v, h) have E(x) = −Σ_{i<j} U_ij x_i x_j − bᵀv − cᵀh (Eqs. 2.3 and 2.4). U
    is `weight`, of which only the part above the diagonal is used. Unlike in the text, each pair
    counts once and no unit is joined to itself: otherwise a unit's conditional would not be the
    sigmoid of its input.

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
        data, model = (np.split(s, [self.n_visible], axis=1) for s in (x, particles))  # as [v, h]
        if self.training:
            self.offsets.update_hidden(data[1:])
        return optim.sum_parts(
            positive_phase=self._energy(data).mean(), negative_phase=-self._energy(model).mean()
        )

    def path(self) -> SingleSiteGibbs:
        """The tempered distributions p_β, for samplers and AIS. A state holds v and then h."""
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
        """The formulas of `centre_gradients`, with all units on both sides of the weights."""
        biases, mean = self._layers()[1], np.concatenate(offsets)
        cross = np.outer(np.concatenate([mg.raw(bias.grad) for bias in biases]), mean)
        g = np.triu(mg.raw(self.weight.grad) - cross - cross.T, 1)
        self.weight.grad = Tensor(g)
        for bias, shift in zip(biases, np.split((g + g.T) @ mean, [self.n_visible]), strict=True):
            gradient_of(bias).edit()[...] -= shift
