"""What all Boltzmann machines share: training, log Z, sampling, and filling in missing values."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, devices
from minigrad.data import check_counts
from minigrad.data.checks import as_numbers
from minigrad.models.energy import partition
from minigrad.models.energy.centring import centre_gradients
from minigrad.models.energy.gibbs import BlockGibbs, SingleSiteGibbs
from minigrad.models.energy.partition import Estimate
from minigrad.models.energy.samplers import CD, PCD, choose_sampler
from minigrad.models.energy.units import Units
from minigrad.models.model import Model
from minigrad.optim.schedules import Schedule

LINEAR_DECAY = optim.linear_decay()


class FitOptions(optim.TrainOptions, total=False):
    """The arguments of `EnergyModel.fit` that a stack of RBMs passes on to each."""

    batch_size: int
    lr: float | None
    schedule: Schedule | None
    method: str
    k: int | tuple[int, int]
    n_chains: int | None
    gradient: str
    momentum: float
    weight_decay: float


class EnergyModel(Model):
    """Base class of the Boltzmann machines: P(x) = exp(−E(x)) / Z (Berglund 2017, Eq. 2.2).

    `sampler` gives the negative phase. `offsets` holds each layer's running mean on the data,
    which centres the gradient and is the base distribution of annealing. Neither is a parameter.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        units: Sequence[Units],
        seed: int | None,
        device: str | None,
        dtype: Any,
    ):
        super().__init__(seed)
        self.n_visible, self.units = sizes[0], list(units)
        self.offsets = [
            Tensor(kind.mean(mg.zeros(size, dtype, device).data))
            for size, kind in zip(sizes, units, strict=True)
        ]
        self.sampler: CD = PCD()
        self._batch_means: list[Array] = []  # `loss` leaves each layer's mean on its batch here

    # ------------------------------------------------------------------- what a machine defines

    def path(self) -> BlockGibbs | SingleSiteGibbs:
        """The machine as samplers see it, until its parameters change. States begin with v."""
        raise NotImplementedError

    def loss(self, batch: Any) -> Array:
        """A scalar whose gradient estimates that of −log P(batch). Its value measures nothing."""
        raise NotImplementedError

    def _layers(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """The weights and the biases, from the visible layer up."""
        raise NotImplementedError

    def _chain_states(self, v: Array) -> Array:
        """States for chains that start at the rows `v`."""
        raise NotImplementedError

    def _default_lr(self) -> float:
        """A step changes a hidden unit's input by a sum over v, so it shrinks as v widens."""
        return min(1.5, 100 / self.n_visible) * (1 if self.units[0].unit_interval else 0.05)

    # --------------------------------------------------------------------------------- training

    def fit(
        self,
        data: Any,
        *,
        epochs: int = 20,
        batch_size: int = 100,
        lr: float | None = None,
        schedule: Schedule | None = LINEAR_DECAY,
        method: str | CD = "pcd",
        k: int | tuple[int, int] = 1,
        n_chains: int | None = None,
        gradient: str = "centred",
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        **options: Unpack[optim.TrainOptions],
    ) -> Self:
        """Raise the likelihood of `data` by SGD. A second call carries on from the first.

        data:     rows. For binary units, values between 0 and 1 are sampled anew in each batch.
        lr:       by default it is chosen from the machine's size. `schedule` lowers it to 0.
        method:   "cd", "pcd" or "tempering". Or a sampler, which has its own k and n_chains.
        k:        Gibbs steps for each update. A pair, such as (1, 25), rises during training.
        n_chains: the number of persistent chains, by default `batch_size`.
        gradient: "centred", "enhanced" (centred between the data and the model) or "plain".
        """
        rows = self._visible(data)
        first_k, last_k = k if isinstance(k, tuple | list) and len(k) == 2 else (k, k)
        check_counts(batch_size=batch_size, k=last_k)
        if epochs < 0 or not 0 <= momentum < 1:
            raise ValueError(f"need epochs ≥ 0 and momentum in [0, 1), got {epochs} and {momentum}")
        if gradient not in ("centred", "enhanced", "plain"):
            raise ValueError(f'unknown gradient {gradient!r}: use "centred", "enhanced" or "plain"')
        if gradient != "plain" and not all(p.requires_grad for p in self.parameters()):
            raise ValueError('centring cannot leave a parameter frozen: use gradient="plain"')
        weights, biases = self._layers()
        groups = [{"params": weights, "weight_decay": weight_decay}, {"params": biases}]
        if lr is None:  # small batches are noisier, and momentum lengthens every step
            lr = self._default_lr() * min(1, batch_size / 100) ** 0.5 * (1 - momentum)
            lr /= 5 if gradient == "plain" else 1  # uncentred steps overshoot along the mean
        optimizer = optim.SGD(groups, lr, momentum)
        n_chains = batch_size if n_chains is None else n_chains
        self.sampler = choose_sampler(method, first_k, n_chains, self.sampler)
        self._start_from(rows)
        grey = self.units[0].unit_interval and bool(((rows > 0) & (rows < 1)).any())

        def loss(batch: Tensor) -> Array:
            return self.loss(Tensor(self.rng.bernoulli(batch)) if grey else batch)

        def pace(done: float) -> float:
            if first_k != last_k:
                self.sampler.k = round(first_k + done * (last_k - first_k))
            return 1.0 if schedule is None else schedule(done)

        self._train(
            loss,
            optimizer,
            (rows,),
            epochs=epochs,
            batch_size=batch_size,
            schedule=pace,
            before_step=lambda: self._centre(gradient),
            **options,
        )
        return self

    def _start_from(self, rows: Array) -> None:
        """An untrained machine starts as the best model with independent visible units."""
        bias = self._layers()[1][0]
        mean = rows.mean(axis=0, dtype=np.float64).astype(rows.dtype)
        self.offsets[0] = Tensor(mean)
        if not bias.data.any():
            bias.edit()[...] = self.units[0].input_for(mean)

    def _centre(self, gradient: str) -> None:
        """Move the offsets towards the last batch's means, and turn `.grad` into `gradient`."""
        offsets, means = self._means(), self._batch_means
        for offset, mean in zip(offsets[1:], means[1:], strict=True):
            offset += 0.01 * (mean - offset)
        if gradient == "enhanced":  # a bias's gradient is the model's mean minus the data's
            offsets = [m + b.grad.data / 2 for m, b in zip(means, self._layers()[1], strict=True)]
        if gradient != "plain":
            self._centre_gradients(offsets)

    def _centre_gradients(self, offsets: list[Array]) -> None:
        centre_gradients(*self._layers(), offsets)

    # ------------------------------------------------------------------------------- likelihood

    def log_partition(
        self,
        method: str = "auto",
        *,
        n_chains: int = 100,
        steps: int | Sequence[float] = 14500,
        start: Any = None,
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
        with self.rng:
            if method == "exact":
                if n_units > partition.MOST_UNITS:
                    raise ValueError(
                        f"an exact log Z would enumerate {n_units} binary units, and the limit is "
                        f'{partition.MOST_UNITS}: use method="ais"'
                    )
                total = partition.log_sum_over_states(
                    log_density, int(n_units), self.device, self._width()
                )
                return Estimate(float(total))
            if method == "ais":
                return partition.ais(path, n_chains, steps)
            if method == "reverse_ais":
                check_counts(n_chains=n_chains)
                if start is None:
                    states = self._run_chains(path.sample_base(n_chains), 1000, anneal=True)
                else:
                    states = self._chain_states(self._visible(start)[:n_chains])
                return partition.reverse_ais(path, states, steps)
        raise ValueError(f'unknown method {method!r}: use "auto", "exact", "ais" or "reverse_ais"')

    def _log_z(self, given: float | None) -> float:
        return float(self.log_partition() if given is None else given)

    # --------------------------------------------------------------------------------- sampling

    def sample(self, n: int, *, steps: int = 1000, start: Any = None, means: bool = False) -> Array:
        """`n` rows, each the end of its own chain of `steps` Gibbs steps.

        The chains are annealed from the base distribution during the first half of the steps, so
        that they spread over the modes, or else they begin at the rows of `start`, taken in turn.
        With `means`, the last step gives the visible units' means and not a draw.
        """
        check_counts(n=n, steps=steps)
        path = self.path()

        def run(x: Array) -> Array:
            x = x if start is None else self._chain_states(x)
            x = self._run_chains(x, steps - 1, anneal=start is None)
            return (path.conditional_mean if means else path.transition)(x)

        if start is None:
            with self.rng:
                first = path.sample_base(n)
        else:
            rows = self._visible(start)
            first = np.tile(rows, (-(-n // len(rows)), 1))[:n]
        return self._report(lambda x: run(x)[:, : self.n_visible], first)

    def _run_chains(self, x: Array, steps: int, anneal: bool) -> Array:
        path = self.path()
        for step in range(steps):
            x = path.transition(x, min(1.0, 2 * (step + 1) / steps) if anneal else 1.0)
        return x

    def impute(self, data: Any, *, steps: int = 200, means: bool = False) -> Array:
        """`data` with each NaN replaced by a draw from P(missing | known), by clamped sampling.

        With `means`, by its mean over the second half of the chain.
        """
        check_counts(steps=steps)
        values = as_numbers(mg.raw(data), "data")
        missing = np.isnan(values)
        rows = self._visible(np.where(missing, 0, values))
        path, width = self.path(), self.n_visible

        def fill(v: Array, known: Array) -> Array:
            x = self._chain_states(np.where(known, v, path.sample_base(len(v))[:, :width]))
            clamped, total = np.zeros_like(x, dtype=bool), 0.0
            clamped[:, :width] = known
            for step in range(steps):
                x = path.transition(x, 1.0, clamped)
                if means and step >= steps // 2:
                    total = total + path.conditional_mean(x) / (steps - steps // 2)
            return np.where(clamped, x, total if means else x)[:, :width]

        return self._report(fill, rows, devices.asarray(~missing, self.device))

    # ---------------------------------------------------------------------------------- helpers

    def _width(self) -> int:
        return sum(offset.size for offset in self.offsets)

    def _visible(self, values: Any) -> Array:
        return self._rows(values, self.n_visible, self.units[0].unit_interval)

    def _batch(self, batch: Any) -> Array:
        """A batch as a tensor. One that is a tensor already is not read, only measured."""
        if not isinstance(batch, Tensor):
            return Tensor(self._visible(batch).copy())
        if batch.shape[1:] != (self.n_visible,):
            raise ValueError(f"expected rows of {self.n_visible} values, got shape {batch.shape}")
        return batch if batch.dtype == self.dtype else batch.astype(self.dtype)

    def _means(self) -> list[Array]:
        """`offsets` as raw arrays. They are no buffers, so they follow a `.to()` here."""
        for offset, bias in zip(self.offsets, self._layers()[1], strict=True):
            offset.data = devices.asarray(offset.data, bias.device, bias.dtype)
        return [offset.data for offset in self.offsets]

    def _base_biases(self) -> list[Array]:
        """Each layer's input at β = 0: what gives its units their means on the data."""
        return [kind.input_for(mean) for kind, mean in zip(self.units, self._means(), strict=True)]

    def _initial_weight(self, shape: tuple[int, int], device: str | None, dtype: Any) -> Any:
        return nn.Parameter(Tensor(0.01 * self.rng.normal(shape, dtype, device)))
