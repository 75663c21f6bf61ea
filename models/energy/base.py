"""What all Boltzmann machines share: training, log Z, sampling, and filling in missing values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, HostArray, Operand, devices
from minigrad.data import check_counts
from minigrad.models.energy import partition
from minigrad.models.energy.centring import Offsets, centre_gradients
from minigrad.models.energy.gibbs import BlockGibbs, Clamped, SingleSiteGibbs
from minigrad.models.energy.partition import Estimate, block_rows, replayed
from minigrad.models.energy.samplers import CD, Hopping, choose_sampler, default_sampler, repeated
from minigrad.models.energy.scale import LearnedScale
from minigrad.models.energy.units import Gaussian, Units
from minigrad.models.model import FitOptions, Model, Recipe, StackOptions

Chain: TypeAlias = Callable[[Array, int, bool], Array]  # rows with NaN, steps, means -> states


class EnergyOptions(StackOptions, total=False):
    """The arguments of `EnergyModel.fit`, other than `epochs`."""

    method: str | CD | None
    k: int | tuple[int, int] | None
    n_chains: int | None
    gradient: str | None
    momentum: float
    weight_decay: float | None


class EnergyModel(Model):
    """Base class of the Boltzmann machines: P(x) = exp(−E(x)) / Z (Berglund 2017, Eq. 2.2).

    `sampler` gives the negative phase. `offsets` holds each layer's running mean on the data,
    which centres the gradient and is the base distribution of annealing. Neither is a parameter.
    `scaler` turns the data into the states of Gaussian visible units, and is None for others.
    """

    starts_at_zero = "visible_bias"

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
        self.sampler: CD = Hopping() if gaussian else default_sampler(sum(sizes))
        self.scaler = LearnedScale(sizes[0], device, dtype) if gaussian else None

    # ------------------------------------------------------------------- what a machine defines

    def path(self) -> BlockGibbs | SingleSiteGibbs:
        """The machine as samplers see it, until its parameters change. States begin with v."""
        raise NotImplementedError

    def _layers(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """The weights and the biases, from the visible layer up."""
        raise NotImplementedError

    def _chain_states(self, v: Array) -> Array:
        """States for chains that start at the rows `v`."""
        return v

    def _default_lr(self) -> float:
        """A step changes a hidden unit's input by a sum over v, so it shrinks as v widens."""
        return min(1.5, 100 / self.n_visible) * (1 if self.units[0].unit_interval else 0.1)

    def _centre_gradients(self, offsets: list[Array]) -> None:
        centre_gradients(*self._layers(), offsets)

    # --------------------------------------------------------------------------------- training

    def fit(
        self,
        data: ArrayLike,
        *,
        method: str | CD | None = None,
        k: int | tuple[int, int] | None = None,
        n_chains: int | None = None,
        gradient: str | None = None,
        momentum: float = 0.0,
        weight_decay: float | None = None,
        **options: Unpack[FitOptions],
    ) -> Self:
        """Raise the likelihood of `data` by SGD. A second call carries on from the first.

        data:     rows, with NaN for what is missing. For binary and categorical units, values
                  between 0 and 1 are probabilities, which are sampled anew in each batch.
        method:   "cd", "pcd", "tempering" or a sampler, to replace `sampler`.
        k:        Gibbs steps for each update. A pair, such as (1, 25), rises during training.
        n_chains: the number of persistent chains. With a `method`, by default `batch_size`.
        gradient: "centred", "enhanced" (centred between the data and the model) or "plain". By
                  default it is centred, unless a parameter is frozen.
        weight_decay: by default 0.1 / rows, or 0 if you give `lr` or over 10,000 rows.

        By default there are 20 epochs, or as many more as make 2,000 updates.

        `lr` is min(1.5, 100 / n_visible), falling to 0. It is lower for small batches, momentum,
        the plain gradient, Gaussian units and the DBM. `sampler` starts as tempering up to 512
        units in all, and beyond that as PCD, with k = 5 in a deep model. With Gaussian units it is
        `Hopping`. A missing value is drawn anew in each batch, by 10 clamped Gibbs steps.
        """
        rows, batch_size = self._visible(data, missing=True), options.get("batch_size", 100)
        mean, missing = _column_means(rows), bool(np.isnan(rows.sum()))
        grey = self.units[0].unit_interval and bool(((rows > 0) & (rows < 1)).any())
        first_k, last_k = k if isinstance(k, tuple | list) and len(k) == 2 else (k, k)
        check_counts(batch_size=batch_size, k=1 if k is None else last_k)
        gradient = self._choose_gradient(gradient, options.get("optimizer"))
        sgd = self._sgd(len(rows), gradient, momentum, weight_decay, options)
        self.sampler = choose_sampler(self.sampler, method, first_k, n_chains, batch_size)

        def on_progress(done: float) -> None:
            if done == 0:
                self._centre_on(mean)
            if first_k and last_k and first_k != last_k:
                self.sampler.k = round(first_k + done * (last_k - first_k))

        # A caller's optimiser moves the scale itself, so that only its floor is left.
        share = 0.1 if options.get("optimizer") is None else 0.0

        def learn_scale() -> None:
            if self.scaler is not None:
                self.scaler.descend(share * sgd.param_groups[0]["lr"] * sgd.lr_scale)

        recipe = Recipe(
            updates=2000,
            optimizer=lambda lr: sgd,
            loss=lambda batch: self.loss(Tensor(self._drawn(mg.raw(batch), grey, missing))),
            before_step=lambda: self._centre(gradient),
            after_step=learn_scale,
            on_progress=on_progress,
            settings={"gradient": gradient, "k": (first_k, last_k)},
        )
        self.fit_with(recipe, rows, **options)
        if not self.history:  # epochs=0 prepares a loop of the caller's own
            self._centre_on(mean)
        return self

    def initialize(self, data: Array) -> None:
        """Start as the best model with independent visible units."""
        if self.scaler is not None:
            self.scaler.measure(data)
        self._centre_on(_column_means(data))
        self._layers()[1][0].edit()[...] = self._base_bias(0)

    def _sgd(
        self, n_rows: int, gradient: str, momentum: float, decay: float | None, options: FitOptions
    ) -> optim.SGD:
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must lie in [0, 1), got {momentum}")
        if options.get("optimizer") is not None and (momentum or decay):
            raise ValueError("set momentum and weight_decay in the optimizer that you give")
        if (lr := options.get("lr")) is None:
            # Small batches are noisier, momentum lengthens each step, and plain steps overshoot.
            lr = self._default_lr() * min(1, options.get("batch_size", 100) / 100) ** 0.5
            lr = lr * (1 - momentum) / (5 if gradient == "plain" else 1)
            if decay is None and n_rows <= 10_000:  # a N(0, 10) prior, against overfitting few rows
                decay = 0.1 / n_rows
        weights, biases = self._layers()
        groups = [{"params": weights, "weight_decay": decay or 0.0}, {"params": biases}]
        return optim.SGD(groups, lr, momentum)

    def _drawn(self, rows: Array, grey: bool, missing: bool) -> Array:
        """Rows as training sees them: with draws for their probabilities, and for their NaN."""
        drawn = self.units[0].draw(rows) if grey else rows
        if not missing:
            return drawn
        guess = self._guess(np.where(np.isnan(rows), rows, drawn), steps=10)[0]
        return np.where(np.isnan(rows), self._as_rows(guess), drawn)

    def _centre_on(self, mean: Array) -> None:
        self.offsets[0].edit()[...] = mg.raw(self._states(mean))

    def _move_offsets(self, hidden: Sequence[Array]) -> None:
        """In training mode, move the hidden layers' offsets towards their means on a batch."""
        for offset, layer in zip(self.offsets[1:], hidden, strict=True):
            if self.training:
                offset.edit()[...] += 0.01 * mg.raw(layer.mean(axis=0) - offset)

    def _choose_gradient(self, gradient: str | None, optimizer: object) -> str:
        held = optimizer.parameters() if isinstance(optimizer, optim.Optimizer) else None
        learned = {id(p) for p in held or self.parameters() if p.requires_grad}
        if not learned:
            raise ValueError("every parameter is frozen")
        frozen = any(id(p) not in learned for group in self._layers() for p in group)
        if gradient not in (None, "centred", "enhanced", "plain"):
            raise ValueError(f'unknown gradient {gradient!r}: use "centred", "enhanced" or "plain"')
        if frozen and gradient in ("centred", "enhanced"):
            raise ValueError('centring cannot leave a parameter frozen: use gradient="plain"')
        return gradient or ("plain" if frozen else "centred")

    def _centre(self, gradient: str) -> None:
        """Turn `.grad` into that kind of gradient."""
        offsets = list(map(mg.raw, self.offsets))
        if gradient == "enhanced":  # a bias's gradient is the model's mean minus the data's
            biases = self._layers()[1]
            offsets = [m + mg.raw(b.grad) / 2 for m, b in zip(offsets, biases, strict=True)]
        if gradient != "plain":
            self._centre_gradients(offsets)

    # ------------------------------------------------------------------------------- likelihood

    def log_partition(
        self,
        method: str = "auto",
        *,
        n_chains: int = 100,
        steps: int | Sequence[float] = 14500,
        start: ArrayLike | None = None,
    ) -> Estimate:
        """log Z, as a float that also carries its error bar (see `Estimate`).

        method: "exact" enumerates up to 26 binary units, and "auto" does so up to 20 and otherwise
                uses "ais". "reverse_ais" errs the other way, so run it as a check.
        steps:  the number of annealing steps, or your own β's from 0 to 1.
        start:  for "reverse_ais", rows at which the first `n_chains` chains start: held-out data
                if you have them. By default, samples of the model.
        """
        path = self.path()
        n_units, log_density = path.enumerable()
        if method == "auto":
            method = "exact" if n_units <= partition.CHEAP_UNITS else "ais"
        if start is not None and method != "reverse_ais":
            raise ValueError('only method="reverse_ais" starts from given rows')
        with self._inference():
            if method == "exact":
                if n_units > partition.MOST_UNITS:
                    raise ValueError(
                        f"an exact log Z would enumerate {n_units} binary units, and the limit is "
                        f'{partition.MOST_UNITS}: use method="ais"'
                    )
                return Estimate(float(self._log_sum(log_density, int(n_units))))
            if method == "ais":
                return partition.ais(path, n_chains, steps)
            if method == "reverse_ais":
                check_counts(n_chains=n_chains)
                if start is None:
                    states = self._run_chains(path.sample_base(n_chains), 1000, anneal=True)
                else:
                    states = self._chain_states(self._start(start)[:n_chains])
                return partition.reverse_ais(path, states, steps)
        raise ValueError(f'unknown method {method!r}: use "auto", "exact", "ais" or "reverse_ais"')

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

        The chains are annealed from the base distribution during the first half of the steps, so
        that they spread over the modes, or else they begin at the rows of `start`, taken in turn.
        Those of a trained Gaussian RBM begin at its sampler's, as annealing misweighs clusters.
        With `means`, the last step gives the visible units' means and not a draw.

        Annealing can favour the largest mode: one that held 82% of a machine's probability got 92%
        of its samples.
        """
        check_counts(n=n, steps=steps)
        path, first = self.path(), None if start is None else self._start(start)
        if first is None and isinstance(self.sampler, Hopping) and self.sampler.chains is not None:
            first = devices.asarray(mg.raw(self.sampler.chains), self.device, self.dtype)

        def run(x: Array) -> Array:
            x = x if first is None else self._chain_states(x)
            x = self._run_chains(x, steps - 1, anneal=first is None)
            return self._as_rows((path.conditional_mean if means else path.transition)(x))

        with self._inference():
            x = path.sample_base(n) if first is None else repeated(first, n)
        return self._report(run, x, rows=self._block())

    def _run_chains(
        self, x: Array, steps: int, anneal: bool, clamped: Array | None = None
    ) -> Array:
        move = replayed(self.path().transition, steps)
        for step in range(steps):
            x = move(x, min(1.0, 2 * (step + 1) / steps) if anneal else 1.0, clamped)
        return x

    def impute(self, data: ArrayLike, *, steps: int = 200, means: bool = False) -> HostArray:
        """`data` with each NaN replaced by a draw from P(missing | known), by clamped sampling.

        With `means`, by E[missing | known]: an average over the steps of 2 to 32 chains, the more
        the smaller the job. The chains are tempered, if the machine can afford that.
        """
        return self._impute(self._clamped_chain, data, steps, means)

    def _impute(self, chain: Chain, data: ArrayLike, steps: int, means: bool) -> HostArray:
        check_counts(steps=steps)
        given = self._visible(data, missing=True)
        n_chains = min(32, max(2, 2**16 // (len(given) * self._width()))) if means else 1

        def fill(rows: Array) -> Array:
            ends = self._as_rows(chain(np.repeat(rows, n_chains, axis=0), steps, means))
            return np.where(np.isnan(rows), ends.reshape(len(rows), n_chains, -1).mean(1), rows)

        return self._report(fill, given, rows=self._block() // max(n_chains, 8))

    def _guess(self, rows: Array, steps: int) -> tuple[Array, Array]:
        """States annealed from noise with the known values of `rows` clamped, and that mask."""
        known, noise = ~np.isnan(rows), self.path().sample_base(len(rows))[:, : self.n_visible]
        x = self._chain_states(np.where(known, mg.raw(self._states(rows)), noise))
        clamped = np.zeros_like(x, dtype=bool)
        clamped[:, : self.n_visible] = known
        return self._run_chains(x, steps, True, clamped), clamped

    def _clamped_chain(self, rows: Array, steps: int, means: bool) -> Array:
        """The last state of a chain for each row, or its mean after a burn-in."""
        x, clamped = self._guess(rows, steps // 4)
        path, sampler, total = self.path(), default_sampler(self._width()), np.zeros_like(x)
        sampler.n_chains, kept = len(x), steps - steps // 2
        move = replayed(functools.partial(sampler, Clamped(path, clamped)), steps)
        for step in range(steps // 4, steps):
            x = move(x)
            if means and step >= steps // 2:
                total = total + path.conditional_mean(x) / kept
        return total if means else x

    # ---------------------------------------------------------------------------------- helpers

    def _visible(self, values: ArrayLike, missing: bool = False) -> Array:
        rows = self._rows(values, self.n_visible, self.units[0].unit_interval, missing=missing)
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

    def _initial_weight(
        self, shape: tuple[int, int], device: str | None, dtype: DTypeLike
    ) -> nn.Parameter:
        return nn.Parameter(Tensor(0.01 * self.rng.normal(shape, dtype, device)))

    def _from_format_1(self, state: dict[str, Any]) -> dict[str, Any]:
        state["offsets"] = {str(layer): offset for layer, offset in enumerate(state["offsets"])}
        stored = state["sampler"]  # in a checkpoint a plain dict, which does not name its class
        if type(stored) is dict and "n_temperatures" in vars(self.sampler).keys() - stored.keys():
            del state["sampler"]  # the default was PCD, and the run goes on with today's
        return super()._from_format_1(state)


def _column_means(rows: Array) -> Array:
    """In float64, and over the known values."""
    mean = rows.mean(axis=0, dtype=np.float64)
    if np.isnan(mean).any():
        known = ~np.isnan(rows)
        if not (seen := known.any(axis=0)).all():
            raise ValueError(f"column {int(seen.argmin())} of data is all NaN: nothing to learn")
        mean = np.where(known, rows, 0).sum(axis=0, dtype=np.float64) / known.sum(axis=0)
    return mean
