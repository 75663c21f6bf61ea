"""The SFNN's options, defaults, checks, `fit` and predictions. Its equations are in sfnn.py."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Self, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim, stochastic
from minigrad.arrays import Array, HostArray, devices
from minigrad.data import check_counts, check_labels
from minigrad.data.checks import as_numbers
from minigrad.data.rows import column_statistics
from minigrad.distributions import Bernoulli, Categorical
from minigrad.models.model import FitOptions, Model, Recipe
from minigrad.models.scalers import InputScaler, Standardizer
from minigrad.models.sfnn import Deviation, Draw, StochasticNetwork
from minigrad.optim.loop.checkpoints import checkpoint_to_resume
from minigrad.saving import migrations

_SAMPLES_AT_ONCE = 2000  # rows × samples in one pass of an evaluation, which bounds its memory
_FLOOR = 0.01  # the floor of `Deviation`, as a fraction of the target's standard deviation


class SFNN(StochasticNetwork, Model):
    """P(y | x) = E P(y | h) over binary hidden units h: a mixture, so y can have several modes.

    sizes:               the widths of the input, each hidden layer and the output.
    stochastic_fraction: the fraction of each hidden layer that is binary, as one number or one for
                         each layer. The other units are sigmoids, so 0 gives an ordinary MLP.
    output:              "bernoulli" for targets in [0, 1]; "gaussian" for real ones in any units,
                         whose means and standard deviations both depend on h; "categorical" for
                         class numbers or one-hot rows; or `Categorical(sizes)` for several groups.
    estimator:           a name in `stochastic.ESTIMATORS`, or an estimator.
    n_samples:           M, the number of samples in the training criterion (Eq. 3.75).

    By default all hidden units are binary, with the "straight_through" estimator. Real targets need
    more precision than binary units give. Their default is a few binary units in the first layer,
    trained by "vimco", to choose the mode of y, and sigmoids elsewhere to fit how it varies with x.

    The first `fit` standardises raw columns, and NaN in the targets marks a missing value.
    Each layer reads centred values, x − mean(x) or h − ½. That is the same family of models, and it
    allows a higher learning rate.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        stochastic_fraction: float | Sequence[float] | None = None,
        output: str | Categorical = "bernoulli",
        estimator: str | stochastic.Estimator | None = None,
        n_samples: int = 20,
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        super().__init__(seed)
        if len(sizes) < 3:
            raise ValueError(f"sizes must be positive widths (input, hidden, …, output): {sizes}")
        check_counts(**{f"sizes[{i}]": size for i, size in enumerate(sizes)})
        self.groups = output.sizes if isinstance(output, Categorical) else None
        output = "categorical" if isinstance(output, Categorical) else output
        if output not in ("bernoulli", "gaussian", "categorical"):
            raise ValueError(
                f'output must be "bernoulli", "gaussian" or "categorical", not {output!r}'
            )
        self.sizes, self.output, self.n_samples = list(sizes), output, n_samples
        few_binary = output == "gaussian" and stochastic_fraction is None
        fractions = 1 if stochastic_fraction is None else stochastic_fraction
        self.n_stochastic = _count_stochastic(sizes[1:-1], fractions)
        if few_binary:
            n_binary = min(math.ceil(sizes[1] / 4), 5 + sizes[-1])
            self.n_stochastic = [n_binary] + [0] * len(sizes[2:-1])
        default = "vimco" if few_binary and n_samples != 1 else "straight_through"
        self.estimator = stochastic.get_estimator(default if estimator is None else estimator)
        self.estimator.check(n_samples)
        self._estimator_was_given = estimator is not None
        with self.rng:
            pairs = itertools.pairwise(sizes)
            self.layers = nn.ModuleList([nn.Linear(*n, device=device, dtype=dtype) for n in pairs])
        self.layers[-1].bias.edit()[...] = 0
        if few_binary:  # enlarge their outgoing weights, or the many sigmoids would drown them out
            self.layers[1].weight.edit()[:, : self.n_stochastic[0]] *= 4
        self.input_scaler = InputScaler(sizes[0], device, dtype)
        self.input_mean = mg.zeros(sizes[0], dtype, device)
        if output == "gaussian":
            self.target_scaler = Standardizer(sizes[-1], device, dtype)
            self.log_std = nn.Parameter(mg.zeros(sizes[-1], dtype, device))
            # Created last, since a checkpoint's optimiser identifies parameters by their position.
            self.deviation = Deviation(sizes[-2], sizes[-1], device, dtype)

    def forward(self, x: ArrayLike, draw: Draw = stochastic.bernoulli) -> Array:
        """One stochastic pass: the output's logits, or its Gaussian means, as (rows, outputs).

        `draw(logits)` gives the states of each layer's binary units.
        """
        return self._output(self._hidden(x, draw))

    def _draw_targets(self, h: Array) -> Array:
        """Draw y ~ P(y | h), for the last hidden layer h."""
        return self._distribution_given(h).sample(self._output(h))

    def loss(self, inputs: ArrayLike, targets: ArrayLike, known: Array | None = None) -> Array:
        """−log (1/M) Σ P(y | h_m) (Eq. 3.75), averaged over rows, with the estimator's gradient.

        In arrays, NaN marks a missing target. Tensors are not searched for NaN, so with those pass
        `known`, a mask in the shape of the targets that is false where one is missing.
        """
        if not isinstance(inputs, Tensor) and not isinstance(targets, Tensor):
            inputs, targets, *mask = map(Tensor, self._examples(inputs, targets))
            known = mask[0] if known is None and mask else known
        x, y = self.as_input(inputs), self.as_input(targets)
        if x.shape[-1:] != (self.sizes[0],) or y.shape != (*x.shape[:-1], self.sizes[-1]):
            raise ValueError(
                f"expected inputs (rows, {self.sizes[0]}) and targets (rows, {self.sizes[-1]}), "
                f"got {x.shape} and {y.shape}"
            )
        with self.rng:
            return self._sampled_loss(x, y, known)

    def _zero_until_trained(self) -> Tensor:
        return cast(Tensor, self.layers[-1].bias)

    def initialize(self, inputs: ArrayLike, targets: ArrayLike, known: Array | None = None) -> None:
        """Set the scalers from the data, and start the output layer at the targets' mean."""
        x, y, *_ = self._examples(inputs, targets, fitting=True)
        self.input_scaler.adapt(x, keep_unit=self.output != "gaussian")
        mean = devices.asarray(column_statistics(x).mean, self.device, self.dtype)
        self.input_mean.edit()[...] = self.input_scaler(mean)
        if self.output == "gaussian":
            self.target_scaler.measure(y)
            _set_floor(self.deviation, y)
            # Training stalls at one wide Gaussian that covers all the modes. Components that start
            # narrow compete for the rows, and so move apart.
            self.log_std.edit()[...] = math.log(0.3) if any(self.n_stochastic) else 0
        else:
            self.layers[-1].bias.edit()[...] = self.distribution.input_for(np.nanmean(y, axis=0))

    def fit(
        self,
        inputs: ArrayLike,
        targets: ArrayLike,
        *,
        binarize: bool = False,
        **options: Unpack[FitOptions],
    ) -> Self:
        """Train by Adam on `inputs`, (rows, inputs), and `targets`, (rows, outputs).

        With `binarize`, inputs and targets are probabilities, such as grey levels, and binary
        values are drawn from them afresh for each batch.

        The defaults are `lr=0.015` and 20 epochs, or more if needed to make 1,000 updates. For real
        targets they are 0.03 and 2,000 updates, with a weight decay proportional to 1 / rows.
        """
        if binarize and self.output == "categorical":
            raise ValueError("binarize draws each target alone, so it is not for categorical ones")
        x, y, *mask = self._examples(inputs, targets, binarize, fitting=True)
        if mask and not mask[0].any(axis=0).all():
            column = int(mask[0].any(axis=0).argmin())
            raise ValueError(
                f"column {column} of the targets is all NaN: there is nothing to learn"
            )

        def loss(x: Array, y: Array, *mask: Array) -> Array:
            if binarize:
                x, y = Tensor(self.rng.bernoulli(x)), Tensor(self.rng.bernoulli(y))
            return self.loss(x, y, *mask)

        recipe = Recipe(lr=0.015, updates=1000, loss=loss, settings={"binarize": binarize})
        if self.output == "gaussian":
            resumed = checkpoint_to_resume(options.get("checkpoint"), options.get("resume", False))
            migrations.freeze_new_deviation(self, resumed)
            # A Gaussian prior on the weights, stronger with more inputs, which overfit more easily.
            decay = max(0.3, 0.1 * self.sizes[0]) / len(x)
            adam = partial(optim.Adam, list(self.parameters()), weight_decay=decay)
            recipe = replace(recipe, lr=0.03, updates=2000, optimizer=adam)
        return self.fit_with(recipe, x, y, *mask, **options)

    def log_likelihood(
        self, inputs: ArrayLike, targets: ArrayLike, n_samples: int = 100
    ) -> HostArray:
        """log P(y | x) for each row, by Eq. 3.75 with `n_samples` binary samples.

        On average this is a lower bound, which tightens as `n_samples` grows. A target that is NaN
        is summed out.
        """

        def log_mean(x: Array, y: Array, *mask: Array) -> Array:
            parts = [self._log_prob(y, self._hidden(xs), *mask) for xs in _copies(x, n_samples)]
            return mg.logsumexp(np.concatenate(parts), axis=0) - math.log(n_samples)

        examples = self._examples(inputs, targets)
        return self._report(log_mean, *examples, rows=_rows_at_once(n_samples))

    def impute(
        self, inputs: ArrayLike, targets: ArrayLike, *, means: bool = False, n_samples: int = 500
    ) -> HostArray:
        """Return the targets with each NaN replaced by a draw from P(missing | x, known).

        With `means`, it is replaced by that distribution's mean. Both use importance sampling: each
        of `n_samples` draws of h is weighted by the likelihood of the row's known targets.
        Classes come back as one-hot rows, and their means as probabilities.
        """

        def fill(x: Array, y: Array) -> Array:
            h = np.concatenate([mg.raw(self._hidden(xs)) for xs in _copies(x, n_samples)])
            # h is (samples, rows, units). The importance weights of Eq. 3.97 are (rows, samples).
            weights = mg.softmax(mg.raw(self._log_prob(y, h, ~np.isnan(y))).T)
            if means:
                return (weights.T[..., None] * self.distribution.mean(self._output(h))).sum(axis=0)
            chosen = self.rng.categorical(weights)  # one-hot: it picks one h for each row
            return self._draw_targets((chosen.T[..., None] * h).sum(axis=0))

        x, y, *_ = self._examples(inputs, targets)
        filled = self._report(fill, x, y, rows=_rows_at_once(n_samples))
        given = self._targets(targets)
        return np.where(np.isnan(given), filled, given)

    def predict(self, inputs: ArrayLike, n_samples: int = 100) -> HostArray:
        """E[y | x], averaged over `n_samples` samples of h: (rows, outputs).

        The mean of several modes may lie between them. `sample` shows the modes themselves.
        """
        return self._average(lambda x: self.distribution.mean(self(x)), inputs, n_samples)

    def transform(self, inputs: ArrayLike, n_samples: int = 100) -> HostArray:
        """The mean activity of the last hidden layer: (rows, units)."""
        return self._average(self._hidden, inputs, n_samples)

    def sample(self, inputs: ArrayLike, n: int = 1, *, means: bool = False) -> HostArray:
        """`n` draws of y for each row: (rows, n, outputs). With `means`, each is E[y | h]."""

        def draw(x: Array) -> Array:
            h = self._hidden(np.repeat(x[:, None], n, axis=1))
            return self.distribution.mean(self._output(h)) if means else self._draw_targets(h)

        return self._report(draw, self._inputs(inputs), rows=_rows_at_once(n))

    def entropy(self, inputs: ArrayLike) -> HostArray:
        """The mean entropy of the binary units in bits, each given a sample of the layer below.

        The result has shape (rows,). It is 1 for fair coins, and 0 for deterministic units.
        """

        def measure(x: Array) -> Array:
            total: Array = np.zeros_like(x[:, 0])

            def draw(a: Array) -> Array:  # the entropy is −E log P(h), and E h = σ(a)
                total[...] -= mg.raw(Bernoulli().log_prob(mg.sigmoid(a), a))
                return stochastic.bernoulli(a)

            self._hidden(x, draw)
            return total / (math.log(2) * max(sum(self.n_stochastic), 1))

        return self._report(measure, self._inputs(inputs))

    def _average(self, f: Callable[[Array], Array], inputs: ArrayLike, n_samples: int) -> HostArray:
        """The mean of the random function `f` over `n_samples` evaluations on each input row."""

        def mean(x: Array) -> Array:
            first, *rest = (f(copies).sum(axis=0) for copies in _copies(x, n_samples))
            return sum(rest, first) / n_samples

        return self._report(mean, self._inputs(inputs), rows=_rows_at_once(n_samples))

    def _inputs(
        self, inputs: ArrayLike, unit_interval: bool = False, fitting: bool = False
    ) -> Array:
        """Check the inputs, and return them as a raw array. See `Model._rows`."""
        return self._rows(inputs, self.sizes[0], unit_interval, "inputs", fitting=fitting)

    def _targets(self, targets: ArrayLike, fitting: bool = False) -> HostArray:
        """The targets as an array in their own precision, with class numbers made one-hot rows."""
        self._match_columns(targets, "targets", fitting)
        y = as_numbers(mg.raw(targets), "targets", missing=True)
        if self.output != "categorical" or self.groups or y.ndim != 1:
            return y
        labels = check_labels(np.nan_to_num(y), len(y), self.sizes[-1])
        return np.where(
            np.isnan(y)[:, None], np.nan, nn.one_hot(labels, self.sizes[-1], self.dtype)
        )

    def _examples(
        self,
        inputs: ArrayLike,
        targets: ArrayLike,
        unit_interval: bool = False,
        fitting: bool = False,
    ) -> list[Array]:
        """Check the data. Return [x, y], or [x, y, known] if any target is missing.

        `known` is the mask of the targets that are not NaN. With `unit_interval`, inputs and
        targets must all lie in [0, 1]. Targets that are not Gaussian always must.
        """
        x = self._inputs(inputs, unit_interval, fitting)
        bounded = unit_interval or self.output != "gaussian"
        targets = self._targets(targets, fitting)
        y = self._rows(targets, self.sizes[-1], bounded, "targets", missing=True)
        if len(x) != len(y):
            raise ValueError(f"there are {len(y)} targets for {len(x)} inputs")
        if self.output == "categorical":
            groups = Categorical(self.groups)
            sums = groups.by_group(lambda v: v.sum(axis=-1, keepdims=True) + np.zeros_like(v), y)
            if not (np.isnan(y) | (abs(sums - 1) < 1e-3)).all():
                raise ValueError("each group of categorical targets must sum to 1, or be all NaN")
        known = ~np.isnan(y)
        return [x, y] if known.all() else [x, y, known]


def _set_floor(deviation: Deviation, targets: Array) -> None:
    """Put a floor under σ for each target in which one value fills over 5% of the known rows.

    The likelihood of such a value grows without limit as σ → 0, and so do the gradients.
    """
    for i, column in enumerate(devices.asarray(targets, "cpu").T):
        known = column[~np.isnan(column)]
        repeats = np.unique(known, return_counts=True)[1].max(initial=0)
        deviation.floor.edit()[i] = _FLOOR if repeats > max(len(known) / 20, 1) else 0


def _rows_at_once(n_samples: int) -> int:
    """How many rows one pass of an evaluation can take, with `n_samples` samples of each."""
    check_counts(**{"the number of samples": n_samples})
    return max(_SAMPLES_AT_ONCE // n_samples, 1)


def _copies(x: Array, count: int) -> Iterator[Array]:
    """Yield `count` copies of x in all, along a new first axis, in chunks that bound the memory."""
    for done in range(0, count, _SAMPLES_AT_ONCE):
        yield np.broadcast_to(x, (min(_SAMPLES_AT_ONCE, count - done), *x.shape))


def _count_stochastic(widths: Sequence[int], fraction: float | Sequence[float]) -> list[int]:
    """The number of binary units in each hidden layer: `fraction` of its width, rounded up."""
    fractions = np.asarray(fraction, float)
    if fractions.shape not in ((), (len(widths),)) or not np.all(
        (fractions >= 0) & (fractions <= 1)
    ):
        raise ValueError(
            f"stochastic_fraction must be a number in [0, 1], or one for each of the "
            f"{len(widths)} hidden layers, not {fraction}"
        )
    return [math.ceil(round(count, 6)) for count in fractions * np.array(widths)]
