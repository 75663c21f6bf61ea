"""What all Boltzmann machines share: training, log Z, sampling, and filling in missing values."""

from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, HostArray, Operand, devices
from minigrad.data import check_counts
from minigrad.data.checks import as_numbers
from minigrad.models.energy import partition
from minigrad.models.energy.centring import Offsets, centre_gradients
from minigrad.models.energy.gibbs import BlockGibbs, SingleSiteGibbs, is_model, temper
from minigrad.models.energy.partition import Estimate, block_rows
from minigrad.models.energy.samplers import CD, PCD, choose_sampler
from minigrad.models.energy.units import Units
from minigrad.models.model import FitOptions, Model, Recipe, StackOptions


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
        self.sampler: CD = PCD()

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
        return min(1.5, 100 / self.n_visible) * (1 if self.units[0].unit_interval else 0.05)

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

        data:     rows. For binary units, values between 0 and 1 are sampled anew in each batch.
        method:   "cd", "pcd", "tempering" or a sampler, to replace `sampler`.
        k:        Gibbs steps for each update. A pair, such as (1, 25), rises during training.
        n_chains: the number of persistent chains. With a `method`, by default `batch_size`.
        gradient: "centred", "enhanced" (centred between the data and the model) or "plain". By
                  default it is centred, unless a parameter is frozen.
        """
        rows, batch_size = self._visible(data), options.get("batch_size", 100)
        first_k, last_k = k if isinstance(k, tuple | list) and len(k) == 2 else (k, k)
        check_counts(batch_size=batch_size, k=1 if k is None else last_k)
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must lie in [0, 1), got {momentum}")
        if options.get("optimizer") is not None and (momentum or weight_decay):
            raise ValueError("set momentum and weight_decay in the optimizer that you give")
        gradient = self._choose_gradient(gradient, options.get("optimizer"))
        self.sampler = choose_sampler(self.sampler, method, first_k, n_chains, batch_size)
        grey = self.units[0].unit_interval and bool(((rows > 0) & (rows < 1)).any())

        # Small batches are noisier, momentum lengthens every step, and uncentred steps overshoot.
        lr = self._default_lr() * min(1, batch_size / 100) ** 0.5 * (1 - momentum)
        lr /= 5 if gradient == "plain" else 1
        weights, biases = self._layers()
        groups = [{"params": weights, "weight_decay": weight_decay or 0.0}, {"params": biases}]

        def loss(batch: Tensor) -> Array:
            return self.loss(Tensor(self.rng.bernoulli(batch)) if grey else batch)

        def on_progress(done: float) -> None:
            if done == 0:
                self._measure(rows)
            if first_k != last_k:
                self.sampler.k = round(first_k + done * (last_k - first_k))

        recipe = Recipe(
            lr=lr,
            optimizer=lambda lr: optim.SGD(groups, lr, momentum),
            loss=loss,
            before_step=lambda: self._centre(gradient),
            on_progress=on_progress,
            settings={"gradient": gradient, "k": (first_k, last_k)},
        )
        self.fit_with(recipe, rows, **options)
        if not self.history:  # epochs=0 prepares a loop of the caller's own
            self._measure(rows)
        return self

    def initialize(self, data: Array) -> None:
        """Start as the best model with independent visible units."""
        self._measure(data)
        self._layers()[1][0].edit()[...] = self._base_bias(0)

    def _measure(self, rows: Array) -> None:
        self.offsets[0].edit()[...] = rows.mean(axis=0, dtype=np.float64)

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

    def sample(
        self, n: int, *, steps: int = 1000, start: ArrayLike | None = None, means: bool = False
    ) -> HostArray:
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
            with self._inference():
                first = path.sample_base(n)
        else:
            rows = self._visible(start)
            first = np.tile(rows, (-(-n // len(rows)), 1))[:n]
        return self._report(lambda x: run(x)[:, : self.n_visible], first, rows=self._block())

    def _run_chains(self, x: Array, steps: int, anneal: bool) -> Array:
        path = self.path()
        for step in range(steps):
            x = path.transition(x, min(1.0, 2 * (step + 1) / steps) if anneal else 1.0)
        return x

    def impute(self, data: ArrayLike, *, steps: int = 200, means: bool = False) -> HostArray:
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

        return self._report(fill, rows, devices.asarray(~missing, self.device), rows=self._block())

    # ---------------------------------------------------------------------------------- helpers

    def _visible(self, values: ArrayLike) -> Array:
        return self._rows(values, self.n_visible, self.units[0].unit_interval)

    def _batch(self, batch: ArrayLike) -> Tensor:
        """A batch as a tensor. One that is a tensor already is not read, only measured."""
        if not isinstance(batch, Tensor):
            return Tensor(self._visible(batch).copy())
        if batch.shape[1:] != (self.n_visible,):
            raise ValueError(f"expected rows of {self.n_visible} values, got shape {batch.shape}")
        return batch if batch.dtype == self.dtype else batch.astype(self.dtype)

    def _per_row(
        self, compute: Callable[[Array], Array], data: ArrayLike, rows: int | None = None
    ) -> HostArray:
        return self._report(compute, self._visible(data), rows=rows or self._block())

    def _width(self) -> int:
        return sum(offset.size for offset in self.offsets)

    def _block(self) -> int:
        """The rows to take at once. Matrix products want many, even on a CPU."""
        return max(1000, block_rows(self._width(), self.device))

    def _base_bias(self, layer: int) -> Array:
        """A layer's input at β = 0: what gives its units their means on the data."""
        return self.units[layer].input_for(mg.raw(self.offsets[layer]))

    def _tempered(self, a: Array, beta: Operand, layer: int) -> Array:
        """A layer's input at β, as a raw array, given its input `a` in the model."""
        return mg.raw(a) if is_model(beta) else temper(mg.raw(a), self._base_bias(layer), beta)

    def _initial_weight(
        self, shape: tuple[int, int], device: str | None, dtype: DTypeLike
    ) -> nn.Parameter:
        return nn.Parameter(Tensor(0.01 * self.rng.normal(shape, dtype, device)))

    def _from_format_1(self, state: dict[str, Any]) -> dict[str, Any]:
        state["offsets"] = {str(layer): offset for layer, offset in enumerate(state["offsets"])}
        return super()._from_format_1(state)
