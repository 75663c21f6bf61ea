"""Stochastic feedforward networks (Berglund 2017, §2.3 and §3.6.3)."""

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
from minigrad.distributions import Bernoulli, Categorical, Distribution, Gaussian
from minigrad.models.model import FitOptions, Model, Recipe
from minigrad.models.scalers import InputScaler, Standardizer
from minigrad.nn.linear import affine
from minigrad.optim.loop.checkpoints import checkpoint_to_resume
from minigrad.saving import migrations

_SAMPLES_AT_ONCE = 2000  # rows × samples in one pass of an evaluation, which bounds its memory
_MAX_LOG_STD_SHIFT = 5.0  # c in `Deviation`
_FLOOR = 0.01  # in the target's standard deviations


class Deviation(nn.Module):
    """Each standardised target's log σ, given the last hidden layer h, from its value s at h = ½:

        σ = exp(s + c·tanh(g·W(h − ½) / c)) + floor

    This departs from the paper, so that one component of the mixture can be a spike and another a
    long tail. W starts at 0, and c bounds its effect. The small gain g makes σ learn more slowly
    than the means, or it would shrink around single rows, the more so with many targets.
    """

    def __init__(self, n_hidden: int, n_targets: int, device: str | None, dtype: DTypeLike):
        self.weight = nn.Parameter(mg.zeros((n_targets, n_hidden), dtype, device))
        self.floor = mg.zeros(n_targets, dtype, device)

    def set_floor(self, targets: Array) -> None:
        """Give a floor to each column in which one value fills over a twentieth of the rows.

        The likelihood of such a value grows without limit as σ → 0, and so do the gradients.
        """
        for i, column in enumerate(devices.asarray(targets, "cpu").T):
            known = column[~np.isnan(column)]
            repeats = np.unique(known, return_counts=True)[1].max(initial=0)
            self.floor.edit()[i] = _FLOOR if repeats > max(len(known) / 20, 1) else 0

    def forward(self, log_std: Array, h: Array) -> Array:
        n_targets, n_hidden = self.weight.shape
        gain = 3 / (n_hidden * math.sqrt(n_targets))
        shift = gain * affine(h - 0.5, self.weight, None)
        shift = _MAX_LOG_STD_SHIFT * np.tanh(shift / _MAX_LOG_STD_SHIFT)
        std: Array = np.exp(log_std + shift) + self.floor
        return np.log(std)


class SFNN(Model):
    """P(y | x) = E P(y | h) over binary hidden units h: a mixture, so y can have several modes.

    sizes:               the widths of the input, each hidden layer and the output.
    stochastic_fraction: the share of each hidden layer that is binary, as one number or one for
                         each layer. The other units are sigmoids, so 0 gives an ordinary MLP.
    output:              "bernoulli" for targets in [0, 1]; "gaussian" for real ones in any units,
                         whose means and standard deviations both depend on h; "categorical" for
                         class numbers or one-hot rows; or `Categorical(sizes)` for several groups.
    estimator:           a name in `stochastic.ESTIMATORS`, or an estimator.
    n_samples:           M, the number of samples in the training criterion (Eq. 3.75).

    By default all units are binary, with the "straight_through" estimator. Real targets need more
    precision than that gives. For them, a few binary units in the first layer choose the branch,
    trained by "vimco", and sigmoids trace it.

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
        branching = output == "gaussian" and stochastic_fraction is None
        shares = 1 if stochastic_fraction is None else stochastic_fraction
        self.n_stochastic = _count_stochastic(sizes[1:-1], shares)
        if branching:
            n_binary = min(math.ceil(sizes[1] / 4), 5 + sizes[-1])
            self.n_stochastic = [n_binary] + [0] * len(sizes[2:-1])
        default = "vimco" if branching and n_samples != 1 else "straight_through"
        self.estimator = stochastic.get_estimator(default if estimator is None else estimator)
        self.estimator.check(n_samples)
        self._estimator_was_given = estimator is not None
        with self.rng:
            pairs = itertools.pairwise(sizes)
            self.layers = nn.ModuleList([nn.Linear(*n, device=device, dtype=dtype) for n in pairs])
        self.layers[-1].bias.edit()[...] = 0
        if branching:  # strong from the start, or the sigmoids drown the few binary units
            self.layers[1].weight.edit()[:, : self.n_stochastic[0]] *= 4
        self.input_scaler = InputScaler(sizes[0], device, dtype)
        self.input_mean = mg.zeros(sizes[0], dtype, device)
        if output == "gaussian":
            self.target_scaler = Standardizer(sizes[-1], device, dtype)
            self.log_std = nn.Parameter(mg.zeros(sizes[-1], dtype, device))  # once standardised
            # Last, since a checkpoint's optimiser knows the other parameters by their places.
            self.deviation = Deviation(sizes[-2], sizes[-1], device, dtype)

    @property
    def distribution(self) -> Distribution:
        """P(y | h), given the output layer that h leads to. A Gaussian has the σ of h = ½."""
        if self.output == "gaussian":
            return self._distribution_given(np.full_like(mg.raw(self.deviation.weight)[0], 0.5))
        return Categorical(self.groups) if self.output == "categorical" else Bernoulli()

    def forward(self, x: ArrayLike, draw: Callable[[Array], Array] = stochastic.bernoulli) -> Array:
        """The output's logits, or its Gaussian means, with binary states from `draw(logits)`."""
        return self._output(self._hidden(x, draw))

    def _output(self, h: Array) -> Array:
        a = self.layers[-1](h - 0.5)
        return self.target_scaler.restore(a) if self.output == "gaussian" else a

    def _distribution_given(self, h: Array) -> Distribution:
        """`distribution`, with the σ of this last hidden layer if it is a Gaussian."""
        if self.output == "gaussian":
            return Gaussian(self.deviation(self.log_std, h) + self.target_scaler.log_scale)
        return self.distribution

    def _log_prob(self, y: Array, h: Array, known: Array | None = None) -> Array:
        """log P(y | h), for the last hidden layer h."""
        return self._distribution_given(h).log_prob(y, self._output(h), known)

    def _draw_targets(self, h: Array) -> Array:
        """y ~ P(y | h), for the last hidden layer h."""
        return self._distribution_given(h).sample(self._output(h))

    def _hidden(self, x: ArrayLike, draw: Callable[[Array], Array] = stochastic.bernoulli) -> Array:
        """The last hidden layer. In each, the first units are drawn and the rest are sigmoids."""
        h = self.input_scaler(self.as_input(x))
        for depth, n in enumerate(self.n_stochastic):
            a = self.layers[depth](h - (0.5 if depth else self.input_mean))
            if n in (0, a.shape[-1]):
                h = draw(a) if n else mg.sigmoid(a)
            else:
                binary, smooth = draw(a[..., :n]), mg.sigmoid(a[..., n:])
                smooth = np.broadcast_to(smooth, binary.shape[:-1] + smooth.shape[-1:])
                h = np.concatenate([binary, smooth], axis=-1)
        return h

    def loss(self, inputs: ArrayLike, targets: ArrayLike, known: Array | None = None) -> Array:
        """−log (1/M) Σ P(y | h_m) (Eq. 3.75), averaged over rows, with the estimator's gradient.

        Targets that are tensors are not searched for NaN: mark the others by the mask `known`.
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

        def log_p(draw: Callable[[Array], Array]) -> Array:
            return self._log_prob(y, self._hidden(x, draw), known)

        if not any(self.n_stochastic):
            return -log_p(stochastic.bernoulli).mean()
        with self.rng:  # the M samples share the first layer's product
            return -stochastic.network_expectation(
                log_p, self.estimator, n_samples=self.n_samples, log=True
            ).mean()

    def _zero_until_trained(self) -> Tensor:
        return cast(Tensor, self.layers[-1].bias)

    def initialize(self, inputs: ArrayLike, targets: ArrayLike, known: Array | None = None) -> None:
        """Measure the columns, and start the output at the targets' mean."""
        x, y, *_ = self._examples(inputs, targets, fitting=True)
        self.input_scaler.adapt(x, keep_unit=self.output != "gaussian")
        mean = devices.asarray(column_statistics(x).mean, self.device, self.dtype)
        self.input_mean.edit()[...] = self.input_scaler(mean)
        if self.output == "gaussian":
            self.target_scaler.measure(y)
            self.deviation.set_floor(y)
            # One wide Gaussian over all branches is a plateau. Narrow ones compete, and part.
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
        """Train by Adam. `binarize` draws each batch afresh from its grey levels.

        The defaults are `lr=0.015` and 20 epochs, or as many as make 1,000 updates. For real
        targets they are 0.03 and 2,000 updates, with a weight decay that falls with the rows.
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
            # A Gaussian prior on the weights. More inputs make it easier to learn rows by heart.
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
        """The targets with each NaN replaced by a draw from P(missing | x, known), or by its mean.

        Each of `n_samples` draws of h counts by how well it explains the row's known targets.
        Classes come back as one-hot rows, and their means as probabilities.
        """

        def fill(x: Array, y: Array) -> Array:
            h = np.concatenate([mg.raw(self._hidden(xs)) for xs in _copies(x, n_samples)])
            weights = mg.softmax(mg.raw(self._log_prob(y, h, ~np.isnan(y))).T)
            if means:
                return (weights.T[..., None] * self.distribution.mean(self._output(h))).sum(axis=0)
            chosen = self.rng.categorical(weights)
            return self._draw_targets((chosen.T[..., None] * h).sum(axis=0))

        x, y, *_ = self._examples(inputs, targets)
        filled = self._report(fill, x, y, rows=_rows_at_once(n_samples))
        given = self._targets(targets)
        return np.where(np.isnan(given), filled, given)

    def predict(self, inputs: ArrayLike, n_samples: int = 100) -> HostArray:
        """E[y | x], averaged over `n_samples` samples: (rows, outputs). It blurs the modes."""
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
        """The entropy in bits of a row's average binary unit, given the layer below: (rows,).

        It is 1 for fair coins, and 0 once the units have become deterministic.
        """

        def measure(x: Array) -> Array:
            total: Array = np.zeros_like(x[:, 0])

            def draw(a: Array) -> Array:
                total[...] -= mg.raw(Bernoulli().log_prob(mg.sigmoid(a), a))
                return stochastic.bernoulli(a)

            self._hidden(x, draw)
            return total / (math.log(2) * max(sum(self.n_stochastic), 1))

        return self._report(measure, self._inputs(inputs))

    def _average(self, f: Callable[[Array], Array], inputs: ArrayLike, n_samples: int) -> HostArray:
        def mean(x: Array) -> Array:
            first, *rest = (f(copies).sum(axis=0) for copies in _copies(x, n_samples))
            return sum(rest, first) / n_samples

        return self._report(mean, self._inputs(inputs), rows=_rows_at_once(n_samples))

    def _inputs(self, inputs: ArrayLike, grey: bool = False, fitting: bool = False) -> Array:
        return self._rows(inputs, self.sizes[0], grey, "inputs", fitting=fitting)

    def _targets(self, targets: ArrayLike, fitting: bool = False) -> HostArray:
        """As the user gave them, but with class numbers as one-hot rows."""
        self._match_columns(targets, "targets", fitting)
        y = as_numbers(mg.raw(targets), "targets", missing=True)
        if self.output != "categorical" or self.groups or y.ndim != 1:
            return y
        labels = check_labels(np.nan_to_num(y), len(y), self.sizes[-1])
        return np.where(
            np.isnan(y)[:, None], np.nan, nn.one_hot(labels, self.sizes[-1], self.dtype)
        )

    def _examples(
        self, inputs: ArrayLike, targets: ArrayLike, grey: bool = False, fitting: bool = False
    ) -> list[Array]:
        """Checked inputs and targets and, if any target is missing, the mask of the known ones."""
        x, bounded = self._inputs(inputs, grey, fitting), grey or self.output != "gaussian"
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


def _rows_at_once(n_samples: int) -> int:
    check_counts(**{"the number of samples": n_samples})
    return max(_SAMPLES_AT_ONCE // n_samples, 1)


def _copies(x: Array, count: int) -> Iterator[Array]:
    """So many copies of x on a new first axis, in as many parts as memory asks for."""
    for done in range(0, count, _SAMPLES_AT_ONCE):
        yield np.broadcast_to(x, (min(_SAMPLES_AT_ONCE, count - done), *x.shape))


def _count_stochastic(widths: Sequence[int], fraction: float | Sequence[float]) -> list[int]:
    """How many units of each hidden layer are binary."""
    shares = np.asarray(fraction, float)
    if shares.shape not in ((), (len(widths),)) or not np.all((shares >= 0) & (shares <= 1)):
        raise ValueError(
            f"stochastic_fraction must be a number in [0, 1], or one for each of the "
            f"{len(widths)} hidden layers, not {fraction}"
        )
    return [math.ceil(round(count, 6)) for count in shares * np.array(widths)]
