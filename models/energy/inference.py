"""What every Boltzmann machine can be asked: log Z, samples, and the missing values of a row."""

from collections.abc import Callable, Sequence, Sized
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, HostArray, Operand, devices
from minigrad.data import check_counts
from minigrad.models.clusters import Clusters
from minigrad.models.energy import modes, partition
from minigrad.models.energy.centring import Offsets
from minigrad.models.energy.gibbs import Clamped, Gibbs
from minigrad.models.energy.partition import Estimate, Schedule, block_rows, replayed
from minigrad.models.energy.samplers import (
    CD,
    PCD,
    SMALL_MACHINE,
    Hopping,
    ParallelTempering,
    hop,
    repeated,
)
from minigrad.models.energy.units import Gaussian, Units
from minigrad.models.model import Model, with_known_cells
from minigrad.models.scalers import LearnedScale

Chain: TypeAlias = Callable[[Array, int, bool], Array]  # rows with NaN, steps, means -> states


class EnergyInference(Model):
    """A distribution P(x) = exp(−E(x)) / Z (Berglund 2017, Eq. 2.2). `EnergyModel` trains it.

    `sampler` gives the negative phase. `offsets` holds each layer's running mean on the data,
    which centres the gradient and is the base distribution of tempering. Neither is a parameter.
    `scaler` turns the data into the states of Gaussian visible units, and is None for others.
    `clusters` summarises the training data, so that chains can start in each of its modes.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        units: Sequence[Units],
        seed: int | None,
        device: str | None,
        dtype: DTypeLike,
    ):
        super().__init__(seed)
        self.n_visible, self.units = sizes[0], list(units)
        self.offsets = Offsets(
            Tensor(kind.mean(mg.raw(mg.zeros(size, dtype, device))))
            for size, kind in zip(sizes, units, strict=True)
        )
        gaussian = isinstance(units[0], Gaussian)
        self.sampler: CD = Hopping()
        self.scaler = LearnedScale(sizes[0], device, dtype) if gaussian else None
        self.clusters = Clusters(sizes[0], device, dtype)

    # ------------------------------------------------------------------- what a machine defines

    def path(self) -> Gibbs:
        """The machine as samplers see it, until its parameters change. States begin with v."""
        raise NotImplementedError

    def _chain_states(self, v: Array) -> Array:
        """States for chains that start at the rows `v`."""
        return v

    # ------------------------------------------------------------------------------- likelihood

    def log_partition(
        self,
        method: str = "auto",
        *,
        n_chains: int = 100,
        steps: Schedule | None = None,
        start: ArrayLike | None = None,
        base: str = "modes",
        progress: bool = False,
    ) -> Estimate:
        """log Z, as a float that also carries its error bar (see `Estimate`).

        method:   "auto" enumerates up to 20 binary units. Otherwise it runs AIS both ways, from
                  1,000 steps up to 14,500 and four times `n_chains`, until the two agree; if they
                  never do, it raises a RuntimeError. "exact" enumerates up to 26 units. "ais" and
                  "reverse_ais" are single, unchecked runs, which err in opposite directions.
        steps:    the number of annealing steps, or your own β's from 0 to 1. A single run
                  has 14,500 by default.
        start:    for "reverse_ais", rows at which the first `n_chains` chains start, such as
                  held-out data. By default, samples of the model.
        base:     where annealing starts: at a mixture that covers the machine's "modes", or as
                  published, at "independent" units with the data's means, which can miss a mode.
        progress: show a progress bar (needs tqdm).
        """
        path = self.path()
        n_units, log_density = path.enumerable()
        if method not in ("auto", "exact", "ais", "reverse_ais"):
            raise ValueError(
                f'unknown method {method!r}: use "auto", "exact", "ais", "reverse_ais"'
            )
        if base not in ("modes", "independent"):
            raise ValueError(f'unknown base {base!r}: use "modes" or "independent"')
        if start is not None and method != "reverse_ais":
            raise ValueError('only method="reverse_ais" starts from given rows')
        if method == "exact" and n_units > partition.MOST_UNITS:
            raise ValueError(
                f"an exact log Z would enumerate {n_units} binary units, and the limit is "
                f'{partition.MOST_UNITS}: use method="ais"'
            )
        check_counts(n_chains=n_chains)

        # Weights vary without bound unless annealing starts from the wider distribution. So the
        # forward run's mixture takes in the scouts, for a mode that no hop has reached, and the
        # reverse run's does not. Each has a search of its own, to find what the other may lack.
        n_fitted = 2 * modes.N_SCOUTS

        def forwards(steps: Schedule, n: int, earlier: Estimate | None) -> Estimate:
            if base == "independent":
                return partition.ais(path, n, steps, progress)
            scouts, spread = self._explore(n_fitted, steps, None)
            weighed = spread if earlier is None else self._explore(n_fitted, steps, earlier)[1]
            mixture = modes.MixturePath(path, np.concatenate([scouts, *[spread, weighed] * 4]))
            return partition.ais(mixture, n, steps, progress)

        def backwards(steps: Schedule, n: int, earlier: Estimate | None) -> Estimate:
            samples = self._explore(n_fitted + n, steps, earlier)[1]
            x = samples[n_fitted:] if start is None else self._chain_states(self._start(start)[:n])
            if base == "independent":
                return partition.reverse_ais(path, x, steps, progress)
            mixture = modes.MixturePath(path, samples[:n_fitted])
            return partition.reverse_ais(mixture, mixture.with_components(x), steps, progress)

        with self._inference():
            if method == "exact" or (method == "auto" and n_units <= partition.CHEAP_UNITS):
                return Estimate(float(self._log_sum(log_density, int(n_units))))
            if method == "auto":
                rising = [(length, n_chains * more) for length, more in partition.RISING_EFFORTS]
                efforts = rising if steps is None else [(steps, n_chains)]
                return partition.confirmed(forwards, backwards, efforts)
            run = forwards if method == "ais" else backwards
            return run(partition.PUBLISHED_STEPS if steps is None else steps, n_chains, None)

    def _log_sum(self, log_density: Callable[[Array], Array], n_units: int) -> Array:
        """The terms have the model's precision, as a row's energy has, and the sum has float64."""
        dtype = self.dtype

        def terms(x: Array) -> Array:
            return log_density(x.astype(dtype)).astype(np.float64)

        width = self._width() * dtype.itemsize // 8  # in float64's
        return partition.log_sum_over_states(terms, n_units, self.device, max(width, 1))

    def _log_z(self, given: float | None) -> float:
        return float(self.log_partition() if given is None else given)

    # --------------------------------------------------------------------------------- sampling

    def sample(
        self, n: int, *, steps: int = 1000, start: ArrayLike | None = None, means: bool = False
    ) -> HostArray:
        """`n` rows, each the end of its own chain of `steps` Gibbs steps.

        The chains begin in the data's clusters and hop among the machine's modes (modes.py), so
        each mode gets the share that the machine gives it. From the rows of `start`, taken in
        turn, they take plain Gibbs steps. With `means`, the last step gives the visible units'
        means and not a draw.
        """
        check_counts(n=n, steps=steps)
        path = self.path()

        def last_step(x: Array) -> Array:
            return self._as_rows((path.conditional_mean if means else path.transition)(x))

        def from_start(v: Array) -> Array:
            return last_step(self._run_chains(self._chain_states(v), steps - 1))

        if start is not None:
            return self._report(from_start, repeated(self._start(start), n), rows=self._block())
        with self._inference():
            scouts, first = self._scouts(min(steps, 200)), self._spread_states(n, min(steps, 200))
        return self._report(
            lambda x: last_step(modes.settle(path, x, scouts, steps - 1)), first, rows=self._block()
        )

    def _spread_states(self, n: int, steps: int) -> Array:
        """States for n chains, in the data's clusters. With none, annealed for so many steps."""
        if not self.clusters.measured:
            return self._run_chains(self.path().sample_base(n), steps, anneal=True)
        unknown = mg.full((n, self.n_visible), np.nan, self.dtype, self.device)
        return self._guess(mg.raw(unknown), steps=min(steps, 10))[0]

    def _scouts(self, steps: int) -> Array:
        """States in all the modes that can be found. The sampler's chains have found some."""
        starts = self._spread_states(modes.N_SCOUTS, steps)
        if isinstance(self.sampler, PCD) and self.sampler.chains is not None:
            kept = mg.raw(self.sampler.chains)[-modes.N_SCOUTS // 2 :]  # tempering's coldest
            starts = np.concatenate([starts, devices.asarray(kept, self.device, self.dtype)])
        return modes.scout(self.path(), starts, steps)

    def _explore(self, n: int, schedule: Schedule, earlier: Estimate | None) -> tuple[Array, Array]:
        """New scouts, and the states of n chains that have hopped among them.

        The chains start in the data's clusters, or else at the ends of an `earlier` AIS run, drawn
        by their weights. Those have the machine's shares even where no hop is taken.
        """
        length = len(schedule) if isinstance(schedule, Sized) else schedule
        steps, path = min(max(length // 10, 20), 1000), self.path()
        if earlier is None or earlier.states is None or earlier.chains is None:
            x = self._spread_states(n, steps)
        else:
            odds = devices.asarray(mg.softmax(earlier.chains), self.device, self.dtype)
            ends = devices.asarray(earlier.states[:, : path.n_units], self.device)
            x = self.rng.categorical(np.tile(odds, (n, 1))) @ ends
        scouts = self._scouts(steps)
        return scouts, modes.settle(path, x, scouts, steps)

    def _run_chains(
        self, x: Array, steps: int, anneal: bool = False, clamped: Array | None = None
    ) -> Array:
        move = replayed(self.path().transition, steps)
        for step in range(steps):
            x = move(x, (step + 1) / steps if anneal else 1.0, clamped)
        return x

    def impute(self, data: ArrayLike, *, steps: int = 200, means: bool = False) -> HostArray:
        """`data` with each NaN replaced by a draw from P(missing | known), by clamped sampling.

        With `means`, by E[missing | known]: an average over the steps of 2 to 32 chains, the more
        the smaller the job. As in `sample` the chains hop among the modes, and in a machine of up
        to 512 units they are also tempered.
        """
        return self._impute(self._clamped_chain(steps), data, steps, means)

    def _impute(self, chain: Chain, data: ArrayLike, steps: int, means: bool) -> HostArray:
        check_counts(steps=steps)
        given = self._visible(data, missing=True)
        n_chains = min(32, max(2, 2**16 // (len(given) * self._width()))) if means else 1

        def fill(rows: Array) -> Array:
            ends = self._as_rows(chain(np.repeat(rows, n_chains, axis=0), steps, means))
            return np.where(np.isnan(rows), ends.reshape(len(rows), n_chains, -1).mean(1), rows)

        filled = self._report(fill, given, rows=self._block() // max(n_chains, 8))
        return with_known_cells(data, filled)

    def _guess(self, rows: Array, steps: int) -> tuple[Array, Array]:
        """States after so many Gibbs steps with the known values of `rows` clamped, and that mask.

        The unknown values start as a draw from a cluster that fits the known ones.
        """
        units, known = self.units[0], ~np.isnan(rows)
        if units.unit_interval:
            variance = None
        else:
            variance = 1.0 if self.scaler is None else self.scaler.variance()
        centres = self.clusters.choose(rows, variance, self._as_rows(mg.raw(self.offsets[0])[None]))
        drawn = units.sample(units.input_for(mg.raw(self._states(centres))))
        x = self._chain_states(np.where(known, mg.raw(self._states(rows)), drawn))
        clamped = np.zeros_like(x, dtype=bool)
        clamped[:, : self.n_visible] = known
        return self._run_chains(x, steps, clamped=clamped), clamped

    def _clamped_chain(self, search_steps: int) -> Chain:
        """A function that gives a chain's last state for each row, or its mean after burn-in."""
        check_counts(steps=search_steps)
        path, width = self.path(), self._width()
        with self._inference():
            inputs = path.next_input(self._scouts(min(search_steps, 200)))

        def chain(rows: Array, steps: int, means: bool) -> Array:
            x, clamped = self._guess(rows, steps // 4)
            # Known values can make modes that the free machine lacks, which only tempering finds.
            # The energy's spread grows as the root of the size, and so must the number of β's.
            levels = max(6, round(0.7 * width**0.5))
            tempered = width <= SMALL_MACHINE
            sampler = ParallelTempering(1, len(x), levels) if tempered else PCD(1, len(x))

            def step(x: Array) -> Array:
                x = sampler(Clamped(path, clamped), x)
                assert sampler.chains is not None
                x = hop(path, x, inputs, clamped)
                sampler.chains = Tensor(np.concatenate([mg.raw(sampler.chains)[: -len(x)], x]))
                return x

            move, total = replayed(step, steps), np.zeros_like(x)
            for number in range(steps // 4, steps):
                x = move(x)
                if means and number >= steps // 2:
                    total = total + path.conditional_mean(x) / (steps - steps // 2)
            return total if means else x

        return chain

    # ---------------------------------------------------------------------------------- helpers

    def _visible(self, values: ArrayLike, missing: bool = False, fitting: bool = False) -> Array:
        bounded = self.units[0].unit_interval
        rows = self._rows(values, self.n_visible, bounded, missing=missing, fitting=fitting)
        self.units[0].check(rows)
        return rows

    def _states(self, rows: Array) -> Array:
        """The visible units' states: the rows themselves, unless the units are Gaussian."""
        return rows if self.scaler is None else self.scaler(rows)

    def _as_rows(self, x: Array) -> Array:
        """The visible part of chains' states, in the data's units."""
        v = x[:, : self.n_visible]
        return v if self.scaler is None else self.scaler.restore(v)

    def _log_volume(self) -> Operand:
        """What a state's free energy gains as that of a row of data."""
        return 0.0 if self.scaler is None else self.scaler.log_volume()

    def _start(self, data: ArrayLike) -> Array:
        return mg.raw(self._states(self._visible(data)))

    def _batch(self, batch: ArrayLike) -> Array:
        """A batch's visible states. The values of a tensor are not checked, only its shape."""
        if not isinstance(batch, Tensor):
            batch = Tensor(self._visible(batch).copy())
        if batch.shape[1:] != (self.n_visible,):
            raise ValueError(f"expected rows of {self.n_visible} values, got shape {batch.shape}")
        return self._states(batch.astype(self.dtype, copy=False))

    def _per_row(
        self, compute: Callable[[Array], Array], data: ArrayLike, rows: int | None = None
    ) -> HostArray:
        """`compute` of the visible states, as one NumPy array."""
        return self._report(compute, self._start(data), rows=rows or self._block())

    def _width(self) -> int:
        return sum(offset.size for offset in self.offsets)

    def _block(self) -> int:
        """The rows to take at once. Matrix products want many, even on a CPU."""
        return max(1000, block_rows(self._width(), self.device))

    def _base_bias(self, layer: int) -> Array:
        """A layer's input at β = 0: what gives its units their means on the data."""
        return self.units[layer].input_for(mg.raw(self.offsets[layer]))
