"""Training a Boltzmann machine: `fit`, with its options, checks and defaults."""

from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, devices
from minigrad.data import check_counts
from minigrad.data.rows import blocks, column_statistics
from minigrad.models.energy.gradients import add_sparsity_gradient, centre_gradients
from minigrad.models.energy.inference import SMALL_MACHINE, EnergyInference
from minigrad.models.energy.samplers import CD, Hopping, choose_sampler
from minigrad.models.model import FitOptions, Recipe, StackOptions
from minigrad.optim.loop.checkpoints import checkpoint_to_resume
from minigrad.saving import migrations

_FEW_ROWS = 10_000  # up to this many rows, the weights get a prior by default
# k in a deep model larger than SMALL_MACHINE. With less, it grows modes that no chain visits.
DEEP_STEPS = 5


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

    _learns_sparsely = False  # whether a default fit on few rows adds `add_sparsity_gradient`

    def _layers(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """The weight matrices and the bias vectors, each listed from the visible layer up."""
        raise NotImplementedError

    def _default_lr(self) -> float:
        """The learning rate for centred SGD on batches of 100 rows.

        An update changes a hidden unit's input by a sum over all visible units, so the rate falls
        as their number grows.
        """
        return min(1.5, 100 / self.n_visible) * (1 if self.units[0].unit_interval else 0.1)

    def _centre_gradients(self, offsets: list[Array]) -> None:
        """Centre each `.grad` on `offsets`, which has one vector for each layer."""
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
        """Maximise the likelihood of `data` by SGD. A second call carries on from the first.

        data:     (rows, n_visible), with NaN where missing. For binary and categorical units,
                  values between 0 and 1 are probabilities, sampled anew in each batch.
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

        For a binary or categorical RBM that is trained with `Hopping`, the default decay is instead
        0.5 / rows, at most 0.001, and comes with a sparsity prior (gradients.py). Such a fit makes
        6,000 updates if the RBM has up to 512 units.
        """
        rows = self._checked_rows(data, missing=True, fitting=True)
        batch_size = options.get("batch_size", 100)
        missing = any(np.isnan(block.max()) for block in blocks(rows))
        fractions = (((block > 0) & (block < 1)).any() for block in blocks(rows))
        fractional = self.units[0].unit_interval and any(fractions)
        if missing:
            _column_means(rows)  # raises a ValueError if a column is all NaN
        first_k, last_k = k if isinstance(k, tuple | list) and len(k) == 2 else (k, k)
        check_counts(batch_size=batch_size, k=1 if k is None else last_k)
        gradient = self._choose_gradient(gradient, options.get("optimizer"))
        current = self.sampler
        if method is None:
            resumed = checkpoint_to_resume(options.get("checkpoint"), options.get("resume", False))
            current = migrations.sampler_to_resume(current, resumed)
        sampler = choose_sampler(current, method, None, None, batch_size)  # k and n_chains: below

        given = (weight_decay, options.get("lr"), options.get("optimizer"))
        has_prior = len(rows) <= _FEW_ROWS and all(value is None for value in given)
        sparse = self._learns_sparsely and self.units[0].unit_interval
        sparse = sparse and has_prior and isinstance(sampler, Hopping)
        if has_prior:  # a Gaussian prior on the weights, against overfitting
            weight_decay = min(0.5 / len(rows), 0.001) if sparse else 0.1 / len(rows)
        # As published, SGD decays the weights after centring. That biases the units' means by about
        # decay·W·offset, which with many columns can be much of a cluster's probability. So with
        # `Hopping` the priors are added first, and centring changes the route but not the optimum.
        decays_first = isinstance(sampler, Hopping) and options.get("optimizer") is None
        sgd = self._sgd(gradient, momentum, 0.0 if decays_first else weight_decay, options)
        self.sampler = choose_sampler(sampler, None, first_k, n_chains, batch_size)

        def batch_loss(batch: Array) -> Array:
            return self.loss(Tensor(self._sampled_rows(mg.raw(batch), fractional, missing)))

        def adjust_gradient() -> None:
            """Before each update, add the priors' gradients to `.grad` and centre it."""
            for weight in self._layers()[0]:
                if decays_first and weight_decay and weight.grad is not None:
                    weight.grad.edit()[...] += weight_decay * mg.raw(weight)
                if sparse:
                    add_sparsity_gradient(weight, default_sparsity(len(rows)))
            self._centre(gradient)

        def raise_k(done: float) -> None:
            """Move k linearly from its first to its last value, as `done` goes from 0 to 1."""
            assert first_k is not None and last_k is not None
            self.sampler.k = round(first_k + done * (last_k - first_k))

        # Our own `initialize`, which runs for a new machine, sets the visible offsets already.
        is_new = not self.trained and not options.get("resume")
        centred_by_initialize = is_new and type(self).initialize is EnergyModel.initialize

        def measure_data() -> None:
            if not centred_by_initialize:
                self._centre_on(_column_means(rows))
            self._measure_clusters(rows)

        # Gaussian units' log σ learns at a tenth of the rate. A caller's optimiser updates it like
        # any parameter, so then `descend` gets a rate of 0 and only enforces the lower limit.
        scale_lr_factor = 0.1 if options.get("optimizer") is None else 0.0

        def learn_scale() -> None:
            if self.scaler is not None:
                self.scaler.descend(scale_lr_factor * sgd.param_groups[0]["lr"] * sgd.lr_scale)

        recipe = Recipe(
            updates=6000 if sparse and self._total_units() <= SMALL_MACHINE else 2000,
            optimizer=lambda lr: sgd,
            loss=batch_loss,
            before_step=adjust_gradient,
            after_step=learn_scale,
            on_progress=raise_k if first_k and last_k and first_k != last_k else None,
            on_start=measure_data,
            every_loss=False,
            settings={"gradient": gradient, "k": (first_k, last_k)},
        )
        return self.fit_with(recipe, rows, **options)

    def _zero_until_trained(self) -> Tensor:
        return self._layers()[1][0]  # the visible biases

    def initialize(self, data: Array) -> None:
        """Set the visible biases to match the data's means: the best fit by independent units."""
        if self.scaler is not None:
            self.scaler.measure(data)
        self._centre_on(_column_means(data))
        self._layers()[1][0].edit()[...] = self._base_bias(0)

    def _measure_clusters(self, rows: Array) -> None:
        self.clusters.measure(rows, standardize=not self.units[0].unit_interval)

    def _sgd(
        self, gradient: str, momentum: float, decay: float | None, options: FitOptions
    ) -> optim.SGD:
        """The default optimiser. It applies `decay` to the weights, and not to the biases."""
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

    def _sampled_rows(self, rows: Array, fractional: bool, missing: bool) -> Array:
        """A batch as training sees it, with random draws in place of probabilities and of NaN.

        `fractional` says whether the data hold probabilities, and `missing` whether they hold NaN.
        """
        drawn = self.units[0].draw(rows) if fractional else rows
        if not missing:
            return drawn
        guess = self._initial_imputation(np.where(np.isnan(rows), rows, drawn), steps=10)[0]
        return np.where(np.isnan(rows), self._as_rows(guess), drawn)

    def _centre_on(self, mean: Array) -> None:
        """Set the visible layer's offsets from the data's column means, (n_visible,)."""
        self.offsets[0].edit()[...] = mg.raw(self._states(mean))

    def _choose_gradient(self, gradient: str | None, optimizer: object) -> str:
        """Check `fit`'s `gradient`, or choose its default.

        Centring mixes the gradients of weights and biases, so it needs all of them to be learned.
        """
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
        """Turn each `.grad` into the "centred" or "enhanced" gradient, or leave it "plain"."""
        offsets = list(map(mg.raw, self.offsets))
        if gradient == "enhanced":
            # Halfway to the model's means: a bias's gradient is the model's mean minus the data's.
            biases = self._layers()[1]
            offsets = [m + mg.raw(b.grad) / 2 for m, b in zip(offsets, biases, strict=True)]
        if gradient != "plain":
            self._centre_gradients(offsets)

    def _initial_weight(
        self, shape: tuple[int, int], device: str | None, dtype: DTypeLike
    ) -> nn.Parameter:
        return nn.Parameter(Tensor(0.01 * self.rng.normal(shape, dtype, device)))


def _column_means(rows: Array) -> Array:
    """Each column's mean in float64, ignoring NaN. It reads the rows a block at a time."""
    sums = np.stack([block.sum(axis=0, dtype=np.float64) for block in blocks(rows)])
    mean: Array = sums.sum(axis=0) / len(rows)
    if np.isnan(mean).any():
        columns = column_statistics(rows)
        if not columns.n_known.all():
            empty = columns.n_known.argmin()
            raise ValueError(f"column {empty} of data is all NaN: nothing to learn")
        mean = devices.asarray(columns.mean, devices.device_of(mean))
    return mean


def default_sparsity(n_rows: int) -> float:
    """The default strength of the sparsity prior. The loss is a mean, so it falls as 1 / rows."""
    return min(3 / n_rows, 0.002)
