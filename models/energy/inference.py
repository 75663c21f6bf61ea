"""What every Boltzmann machine can compute: log Z, samples, and the missing values of a row.

A *row* is a row of data, in the data's units. A *state* is what a Gibbs chain holds: the visible
units first, standardised if they are Gaussian, and in a DBM or a general machine some hidden ones.
"""

from collections.abc import Callable, Sequence, Sized
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, HostArray, devices
from minigrad.data import check_counts
from minigrad.models.clusters import Clusters
from minigrad.models.energy import modes, partition
from minigrad.models.energy.gibbs import Clamped, Gibbs, block_rows, replayed
from minigrad.models.energy.gradients import Offsets
from minigrad.models.energy.partition import Estimate, Schedule
from minigrad.models.energy.samplers import CD, PCD, Hopping, ParallelTempering, hop, repeated
from minigrad.models.energy.units import Gaussian, Units
from minigrad.models.model import Model, with_known_cells
from minigrad.models.scalers import LearnedScale

SMALL_MACHINE = 512  # up to this many units, chains mix fairly well and tempering is cheap
CHEAP_UNITS = 20  # up to this many binary units, an exact log Z takes seconds and is the default
CHEAP_UNITS_PER_ROW = 10  # the same limit for a sum over hidden states, which each data row needs

# Imputes by clamped sampling: chain(rows with NaN, steps, means) returns a state for each row.
Chain: TypeAlias = Callable[[Array, int, bool], Array]


class EnergyInference(Model):
    """A distribution P(x) = exp(−E(x)) / Z (Berglund 2017, Eq. 2.2). `EnergyModel` trains it.

    sampler:  draws the negative particles in training.
    offsets:  each layer's mean on the data. They centre the gradient, and they define the base
              distribution of tempering. They are not parameters.
    scaler:   standardises the data for Gaussian visible units, and is None for other types.
    clusters: a summary of the training data, so that chains can start in each of its modes.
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
        """The tempered distributions p_β, valid until the parameters change (see gibbs.py).

        A state's first columns are the visible units.
        """
        raise NotImplementedError

    def _chain_states(self, v: Array) -> Array:
        """Extend the visible states `v` to full chain states. An RBM's chains hold nothing more."""
        return v

    # ------------------------------------------------------------------------------- likelihood

    def log_partition(
        self,
        method: str = "auto",
        *,
        n_chains: int = 100,
        steps: Schedule | None = None,
        start: ArrayLike | None = None,
        base: str | None = None,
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
                  None means "modes", with "independent" as a second try for "auto".
        progress: show a progress bar (needs tqdm).
        """
        path = self.path()
        n_units, log_density = path.enumerable()
        if method not in ("auto", "exact", "ais", "reverse_ais"):
            raise ValueError(
                f'unknown method {method!r}: use "auto", "exact", "ais", "reverse_ais"'
            )
        if base not in (None, "modes", "independent"):
            raise ValueError(f'unknown base {base!r}: use "modes" or "independent"')
        if start is not None and method != "reverse_ais":
            raise ValueError('only method="reverse_ais" starts from given rows')
        if method == "exact" and n_units > partition.MOST_UNITS:
            raise ValueError(
                f"an exact log Z would enumerate {n_units} binary units, and the limit is "
                f'{partition.MOST_UNITS}: use method="ais"'
            )
        check_counts(n_chains=n_chains)

        # Importance weights vary wildly unless annealing starts from the broader of its two
        # distributions. So the forward run's mixture also covers the scouts, in case they found a
        # mode that no hop reached, and the reverse run's does not. Each run makes its own search
        # for modes, so that one may find what the other missed.
        n_fitted = 2 * modes.N_SCOUTS  # the number of samples to which a mixture is fitted

        def forwards(base: str, steps: Schedule, n: int, earlier: Estimate | None) -> Estimate:
            if base == "independent":
                return partition.ais(path, n, steps, progress)
            scouts, settled = self._explore(n_fitted, steps, None)
            resampled = settled if earlier is None else self._explore(n_fitted, steps, earlier)[1]
            mixture = modes.MixturePath(path, np.concatenate([scouts, *[settled, resampled] * 4]))
            return partition.ais(mixture, n, steps, progress)

        def backwards(base: str, steps: Schedule, n: int, earlier: Estimate | None) -> Estimate:
            samples = self._explore(n_fitted + n, steps, earlier)[1]
            x = (
                samples[n_fitted:]
                if start is None
                else self._chain_states(self._checked_states(start)[:n])
            )
            if base == "independent":
                return partition.reverse_ais(path, x, steps, progress)
            mixture = modes.MixturePath(path, samples[:n_fitted])
            return partition.reverse_ais(mixture, mixture.with_components(x), steps, progress)

        bases = [base] if base else ["modes", "independent"]
        with self._inference():
            if method == "exact" or (method == "auto" and n_units <= CHEAP_UNITS):
                return Estimate(float(self._log_sum(log_density, int(n_units))))
            if method == "auto":
                rising = [(length, n_chains * more) for length, more in modes.RISING_EFFORTS]
                efforts = rising if steps is None else [(steps, n_chains)]
                return modes.confirmed(forwards, backwards, efforts, bases)
            run = forwards if method == "ais" else backwards
            return run(
                bases[0], partition.PUBLISHED_STEPS if steps is None else steps, n_chains, None
            )

    def _log_sum(self, log_density: Callable[[Array], Array], n_units: int) -> Array:
        """The exact log Z. Terms are computed in the model's dtype, and summed in float64."""
        dtype = self.dtype

        def terms(x: Array) -> Array:
            return log_density(x.astype(dtype)).astype(np.float64)

        width = self._total_units() * dtype.itemsize // 8  # the memory per state, in float64s
        return partition.log_sum_over_states(terms, n_units, self.device, max(width, 1))

    def _log_z(self, given: float | None) -> float:
        """The log Z that the caller has `given`, or else a new one from `log_partition`."""
        return float(self.log_partition() if given is None else given)

    # --------------------------------------------------------------------------------- sampling

    def sample(
        self, n: int, *, steps: int = 1000, start: ArrayLike | None = None, means: bool = False
    ) -> HostArray:
        """Draw `n` rows, (n, n_visible), each the end of its own chain of `steps` Gibbs steps.

        By default the chains begin in the data's clusters and hop among the machine's modes
        (modes.py), so each mode is sampled with the probability that the machine gives it. With
        `start`, they begin at its rows, repeated as needed, and take plain Gibbs steps. With
        `means`, the last step returns the visible units' means in place of a draw.
        """
        check_counts(n=n, steps=steps)
        path = self.path()

        def last_step(x: Array) -> Array:
            return self._as_rows((path.conditional_mean if means else path.transition)(x))

        def from_start(v: Array) -> Array:
            return last_step(self._run_chains(self._chain_states(v), steps - 1))

        if start is not None:
            return self._report(
                from_start, repeated(self._checked_states(start), n), rows=self._rows_per_block()
            )
        with self._inference():
            scouts, first = self._scouts(min(steps, 200)), self._starting_states(n, min(steps, 200))
        return self._report(
            lambda x: last_step(modes.settle(path, x, scouts, steps - 1)),
            first,
            rows=self._rows_per_block(),
        )

    def _starting_states(self, n: int, steps: int) -> Array:
        """Starting states for `n` chains, drawn from the data's clusters.

        If no clusters have been measured, they are annealed from the base distribution in `steps`
        steps.
        """
        if not self.clusters.measured:
            return self._run_chains(self.path().sample_base(n), steps, anneal=True)
        unknown = mg.full((n, self.n_visible), np.nan, self.dtype, self.device)
        return self._initial_imputation(mg.raw(unknown), steps=min(steps, 10))[0]

    def _scouts(self, steps: int) -> Array:
        """States in all the modes that `modes.scout` finds in `steps` Gibbs steps.

        The search starts from the data's clusters, from noise, and from the persistent chains of
        training.
        """
        starts = self._starting_states(modes.N_SCOUTS, steps)
        if isinstance(self.sampler, PCD) and self.sampler.chains is not None:
            kept = mg.raw(self.sampler.chains)[-modes.N_SCOUTS // 2 :]  # in tempering, highest β
            starts = np.concatenate([starts, devices.asarray(kept, self.device, self.dtype)])
        return modes.scout(self.path(), starts, steps)

    def _explore(self, n: int, schedule: Schedule, earlier: Estimate | None) -> tuple[Array, Array]:
        """Search for modes anew. Return the scouts, and `n` chains that have hopped among them.

        The chains start in the data's clusters, or else at the final states of an `earlier` AIS
        run, resampled by their importance weights. Those are already divided among the modes in the
        machine's proportions, even if no hop is accepted. The length of the search grows with the
        annealing `schedule`.
        """
        length = len(schedule) if isinstance(schedule, Sized) else schedule
        steps, path = min(max(length // 10, 20), 1000), self.path()
        if earlier is None or earlier.states is None or earlier.chains is None:
            x = self._starting_states(n, steps)
        else:
            weights = devices.asarray(mg.softmax(earlier.chains), self.device, self.dtype)
            ends = devices.asarray(earlier.states[:, : path.n_units], self.device)
            x = self.rng.categorical(np.tile(weights, (n, 1))) @ ends
        scouts = self._scouts(steps)
        return scouts, modes.settle(path, x, scouts, steps)

    def _run_chains(
        self, x: Array, steps: int, anneal: bool = False, clamped: Array | None = None
    ) -> Array:
        """Take `steps` Gibbs steps from the states `x`. With `anneal`, β rises evenly to 1."""
        move = replayed(self.path().transition, steps)
        for step in range(steps):
            x = move(x, (step + 1) / steps if anneal else 1.0, clamped)
        return x

    def impute(self, data: ArrayLike, *, steps: int = 200, means: bool = False) -> HostArray:
        """`data` with each NaN replaced by a draw from P(missing | known), by clamped sampling.

        With `means`, each NaN becomes E[missing | known], averaged over the steps of 2 to 32 chains
        for each row. Small machines and few rows get more chains. As in `sample`, the chains hop
        among the modes. In a machine of up to 512 units they also use parallel tempering.
        """
        return self._impute(self._clamped_chain(steps), data, steps, means)

    def _impute(self, chain: Chain, data: ArrayLike, steps: int, means: bool) -> HostArray:
        """Check `data`, run `chain` on blocks of its rows, and fill in only the NaN entries."""
        check_counts(steps=steps)
        given = self._checked_rows(data, missing=True)
        n_chains = min(32, max(2, 2**16 // (len(given) * self._total_units()))) if means else 1

        def fill(rows: Array) -> Array:
            ends = self._as_rows(chain(np.repeat(rows, n_chains, axis=0), steps, means))
            return np.where(np.isnan(rows), ends.reshape(len(rows), n_chains, -1).mean(1), rows)

        filled = self._report(fill, given, rows=self._rows_per_block() // max(n_chains, 8))
        return with_known_cells(data, filled)

    def _initial_imputation(self, rows: Array, steps: int) -> tuple[Array, Array]:
        """A quick imputation of `rows`. Returns the chains' states, and the mask of known entries.

        The missing values start as a draw from a cluster that fits the known ones. Then the chains
        take `steps` Gibbs steps with the known values clamped.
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
        """Search for modes for up to `search_steps`, and return a `Chain` that hops among them."""
        check_counts(steps=search_steps)
        path, width = self.path(), self._total_units()
        with self._inference():
            inputs = path.next_input(self._scouts(min(search_steps, 200)))

        def chain(rows: Array, steps: int, means: bool) -> Array:
            """Each row's last state, or with `means` its mean over the second half of the steps."""
            x, clamped = self._initial_imputation(rows, steps // 4)
            # Clamping can create modes that the free machine lacks, and only tempering finds those.
            # The energy's standard deviation grows as √units, and so must the number of β's.
            levels = max(6, round(0.7 * width**0.5))
            tempered = width <= SMALL_MACHINE
            sampler = ParallelTempering(1, len(x), levels) if tempered else PCD(1, len(x))

            def step(x: Array) -> Array:
                x = sampler(Clamped(path, clamped), x)
                assert sampler.chains is not None
                x = hop(path, x, inputs, clamped)
                # Store the result of the hop as the sampler's chains at β = 1, its last rows.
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

    def _checked_rows(
        self, values: ArrayLike, missing: bool = False, fitting: bool = False
    ) -> Array:
        """Check a user's data for the visible units' type, and return it as a plain array."""
        bounded = self.units[0].unit_interval
        rows = self._rows(values, self.n_visible, bounded, missing=missing, fitting=fitting)
        self.units[0].check(rows)
        return rows

    def _states(self, rows: Array) -> Array:
        """Convert rows to visible states. They are the same, unless the units are Gaussian."""
        return rows if self.scaler is None else self.scaler(rows)

    def _as_rows(self, x: Array) -> Array:
        """Convert chain states to rows: their visible columns, in the data's units."""
        v = x[:, : self.n_visible]
        return v if self.scaler is None else self.scaler.restore(v)

    def _checked_states(self, data: ArrayLike) -> Array:
        """Check a user's data, which may not hold NaN, and return its visible states."""
        return mg.raw(self._states(self._checked_rows(data)))

    def _batch(self, batch: ArrayLike) -> Array:
        """A batch's visible states, as a tensor. Only the shape of a given tensor is checked."""
        if not isinstance(batch, Tensor):
            batch = Tensor(self._checked_rows(batch).copy())
        if batch.shape[1:] != (self.n_visible,):
            raise ValueError(f"expected rows of {self.n_visible} values, got shape {batch.shape}")
        return self._states(batch.astype(self.dtype, copy=False))

    def _per_row(
        self, compute: Callable[[Array], Array], data: ArrayLike, rows: int | None = None
    ) -> HostArray:
        """Apply `compute` to the visible states of `data`, `rows` at a time, into one array."""
        return self._report(
            compute, self._checked_states(data), rows=rows or self._rows_per_block()
        )

    def _total_units(self) -> int:
        """The number of units in all layers together."""
        return sum(offset.size for offset in self.offsets)

    def _rows_per_block(self) -> int:
        """How many rows to process at once. Matrix products are faster on many, even on a CPU."""
        return max(1000, block_rows(self._total_units(), self.device))

    def _base_bias(self, layer: int) -> Array:
        """A layer's input at β = 0: the input that gives its units their means on the data."""
        return self.units[layer].input_for(mg.raw(self.offsets[layer]))
