"""Training a Boltzmann machine: the options of `fit`, its defaults, and the centred gradient."""

from collections.abc import Sequence
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, devices
from minigrad.data import check_counts
from minigrad.data.rows import blocks, column_statistics
from minigrad.models.energy import prior
from minigrad.models.energy.centring import centre_gradients
from minigrad.models.energy.inference import EnergyInference
from minigrad.models.energy.samplers import (
    CD,
    SMALL_MACHINE,
    Hopping,
    choose_sampler,
)
from minigrad.models.model import FitOptions, Recipe, StackOptions
from minigrad.optim.loop.checkpoints import checkpoint_to_resume
from minigrad.saving import migrations

_FEW_ROWS = 10_000  # up to which the weights get a prior by default


class EnergyOptions(StackOptions, total=False):
    """The arguments of `EnergyModel.fit`, other than `epochs`."""

    method: str | CD | None
    k: int | tuple[int, int] | None
    n_chains: int | None
    gradient: str | None
    momentum: float
    weight_decay: float | None


class EnergyModel(EnergyInference):
    """Base class of the Boltzmann machines. A subclass writes `path`, `loss` and `_layers`."""

    _learns_sparsely = False  # whether the default fit of few rows has the prior of prior.py

    def _layers(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """The weights and the biases, from the visible layer up."""
        raise NotImplementedError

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
        method:   "hopping", "cd", "pcd", "tempering" or a sampler, to replace `sampler`.
        k:        Gibbs steps for each update. A pair, such as (1, 25), rises during training.
        n_chains: the number of persistent chains. With a `method`, by default `batch_size`.
        gradient: "centred", "enhanced" (centred between the data and the model) or "plain". By
                  default it is centred, unless a parameter is frozen.
        weight_decay: by default 0.1 / rows, or 0 if you give `lr` or over 10,000 rows.

        By default there are 20 epochs, or as many more as make 2,000 updates.

        `lr` is min(1.5, 100 / n_visible), falling to 0. It is lower for small batches, momentum,
        the plain gradient, Gaussian units and the DBM. `sampler` starts as `Hopping`, with k = 5
        in a deep model of over 512 units. A missing value is drawn anew in each batch, by 10
        clamped Gibbs steps.

        Where the default decay applies to a binary or categorical RBM that hops, it is 0.5 / rows,
        at most 0.001, and a sparse prior is added (prior.py). Up to 512 units, such a fit makes
        6,000 updates.
        """
        rows = self._visible(data, missing=True, fitting=True)
        batch_size = options.get("batch_size", 100)
        missing = any(np.isnan(block.max()) for block in blocks(rows))
        fractions = (((block > 0) & (block < 1)).any() for block in blocks(rows))
        grey = self.units[0].unit_interval and any(fractions)
        if missing:
            _column_means(rows)  # which refuses a column of nothing but NaN
        first_k, last_k = k if isinstance(k, tuple | list) and len(k) == 2 else (k, k)
        check_counts(batch_size=batch_size, k=1 if k is None else last_k)
        gradient = self._choose_gradient(gradient, options.get("optimizer"))
        resumed = checkpoint_to_resume(options.get("checkpoint"), options.get("resume", False))
        own = migrations.sampler_to_resume(self.sampler, resumed if method is None else None)
        sampler = choose_sampler(own, method, None, None, batch_size)  # its counts are set below

        chosen = (weight_decay, options.get("lr"), options.get("optimizer"))
        has_prior = len(rows) <= _FEW_ROWS and all(value is None for value in chosen)
        sparse = self._learns_sparsely and self.units[0].unit_interval
        sparse = sparse and has_prior and isinstance(sampler, Hopping)
        if has_prior:  # a Gaussian one, against overfitting
            weight_decay = min(0.5 / len(rows), 0.001) if sparse else 0.1 / len(rows)
        # As published, SGD decays the weights after centring. That leaves the units' means off by
        # about decay·W·offset, which in wide rows is much of a cluster's share. So a machine that
        # hops adds its priors first, and centring then changes only the way to the optimum.
        decays_first = isinstance(sampler, Hopping) and options.get("optimizer") is None
        sgd = self._sgd(gradient, momentum, 0.0 if decays_first else weight_decay, options)
        self.sampler = choose_sampler(sampler, None, first_k, n_chains, batch_size)

        def shape_gradient() -> None:
            for weight in self._layers()[0]:
                if decays_first and weight_decay and weight.grad is not None:
                    weight.grad.edit()[...] += weight_decay * mg.raw(weight)
                if sparse:
                    prior.add_sparsity_gradient(weight, prior.default_strength(len(rows)))
            self._centre(gradient)

        def raise_k(done: float) -> None:
            assert first_k is not None and last_k is not None
            self.sampler.k = round(first_k + done * (last_k - first_k))

        def take_up() -> None:
            self._centre_on(_column_means(rows))
            self._measure_clusters(rows)

        # A caller's optimiser moves the scale itself, so that only its floor is left.
        share = 0.1 if options.get("optimizer") is None else 0.0

        def learn_scale() -> None:
            if self.scaler is not None:
                self.scaler.descend(share * sgd.param_groups[0]["lr"] * sgd.lr_scale)

        recipe = Recipe(
            updates=6000 if sparse and self._width() <= SMALL_MACHINE else 2000,
            optimizer=lambda lr: sgd,
            loss=lambda batch: self.loss(Tensor(self._drawn(mg.raw(batch), grey, missing))),
            before_step=shape_gradient,
            after_step=learn_scale,
            on_progress=raise_k if first_k and last_k and first_k != last_k else None,
            on_start=take_up,
            every_loss=False,
            settings={"gradient": gradient, "k": (first_k, last_k)},
        )
        return self.fit_with(recipe, rows, **options)

    def _zero_until_trained(self) -> Tensor:
        return self._layers()[1][0]  # the visible biases

    def initialize(self, data: Array) -> None:
        """Start as the best model with independent visible units."""
        if self.scaler is not None:
            self.scaler.measure(data)
        self._centre_on(_column_means(data))
        self._layers()[1][0].edit()[...] = self._base_bias(0)

    def _measure_clusters(self, rows: Array) -> None:
        self.clusters.measure(rows, standardize=not self.units[0].unit_interval)

    def _sgd(
        self, gradient: str, momentum: float, decay: float | None, options: FitOptions
    ) -> optim.SGD:
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must lie in [0, 1), got {momentum}")
        if options.get("optimizer") is not None and (momentum or decay):
            raise ValueError("set momentum and weight_decay in the optimizer that you give")
        if (lr := options.get("lr")) is None:
            # Small batches are noisier, momentum lengthens each step, and plain steps overshoot.
            lr = self._default_lr() * min(1, options.get("batch_size", 100) / 100) ** 0.5
            lr = lr * (1 - momentum) / (5 if gradient == "plain" else 1)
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

    def _initial_weight(
        self, shape: tuple[int, int], device: str | None, dtype: DTypeLike
    ) -> nn.Parameter:
        return nn.Parameter(Tensor(0.01 * self.rng.normal(shape, dtype, device)))


def _column_means(rows: Array) -> Array:
    """In float64, and over the known values."""
    sums = np.stack([block.sum(axis=0, dtype=np.float64) for block in blocks(rows)])
    mean: Array = sums.sum(axis=0) / len(rows)
    if np.isnan(mean).any():
        columns = column_statistics(rows)
        if not columns.n_known.all():
            empty = columns.n_known.argmin()
            raise ValueError(f"column {empty} of data is all NaN: nothing to learn")
        mean = devices.asarray(columns.mean, devices.device_of(mean))
    return mean
