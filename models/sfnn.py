"""Stochastic feedforward networks (Berglund 2017, §2.3 and §3.6.3)."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, stochastic
from minigrad.arrays import Array, HostArray
from minigrad.data import check_counts
from minigrad.distributions import Bernoulli, Distribution, Gaussian
from minigrad.models.model import FitOptions, Model, Recipe

_SAMPLES_AT_ONCE = 2000  # rows × samples in one pass of an evaluation, which bounds its memory


class SFNN(Model):
    """P(y | x) = E P(y | h) over binary hidden units h: a mixture, so y can have several modes.

    sizes:               the widths of the input, each hidden layer and the output.
    stochastic_fraction: the share of each hidden layer that is binary, as one number or one for
                         each layer. The other units are sigmoids, so 0 gives an ordinary MLP.
    output:              "bernoulli" for targets in [0, 1], or "gaussian" for real ones, with a
                         learned standard deviation for each.
    estimator:           a name in `stochastic.ESTIMATORS`, or an estimator.
    n_samples:           M, the number of samples in the training criterion (Eq. 3.75).

    Each layer reads centred values, x − mean(x) or h − ½. That is the same family of models, and it
    allows a higher learning rate.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        stochastic_fraction: float | Sequence[float] = 1.0,
        output: str = "bernoulli",
        estimator: str | stochastic.Estimator = "straight_through",
        n_samples: int = 20,
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        super().__init__(seed)
        if len(sizes) < 3:
            raise ValueError(f"sizes must be positive widths (input, hidden, …, output): {sizes}")
        check_counts(**{f"sizes[{i}]": size for i, size in enumerate(sizes)})
        if output not in ("bernoulli", "gaussian"):
            raise ValueError(f'output must be "bernoulli" or "gaussian", not {output!r}')
        self.sizes, self.output, self.n_samples = list(sizes), output, n_samples
        self.n_stochastic = _count_stochastic(sizes[1:-1], stochastic_fraction)
        self.estimator = stochastic.get_estimator(estimator)
        self.estimator.check(n_samples)
        with self.rng:
            pairs = itertools.pairwise(sizes)
            self.layers = nn.ModuleList([nn.Linear(*n, device=device, dtype=dtype) for n in pairs])
        self.layers[-1].bias.edit()[...] = 0
        self.starts_at_zero = f"layers.{len(sizes) - 2}.bias"
        self.input_mean = mg.zeros(sizes[0], dtype, device)
        if output == "gaussian":
            self.log_std = nn.Parameter(mg.zeros(sizes[-1], dtype, device))

    @property
    def distribution(self) -> Distribution:
        """P(y | h), given the output layer that h leads to."""
        return Gaussian(self.log_std) if self.output == "gaussian" else Bernoulli()

    def forward(self, x: ArrayLike, draw: Callable[[Array], Array] = stochastic.bernoulli) -> Array:
        """The output's logits, or its Gaussian means, with binary states from `draw(logits)`."""
        return self.layers[-1](self._hidden(x, draw) - 0.5)

    def _hidden(self, x: ArrayLike, draw: Callable[[Array], Array] = stochastic.bernoulli) -> Array:
        """The last hidden layer. In each, the first units are drawn and the rest are sigmoids."""
        h = self.as_input(x)
        for depth, n in enumerate(self.n_stochastic):
            a = self.layers[depth](h - (0.5 if depth else self.input_mean))
            if n in (0, a.shape[-1]):
                h = draw(a) if n else mg.sigmoid(a)
            else:
                binary, smooth = draw(a[..., :n]), mg.sigmoid(a[..., n:])
                smooth = np.broadcast_to(smooth, binary.shape[:-1] + smooth.shape[-1:])
                h = np.concatenate([binary, smooth], axis=-1)
        return h

    def _criterion(
        self, x: Array, y: Array, estimator: str | stochastic.Estimator, n_samples: int
    ) -> Array:
        """log (1/M) Σ P(y | h_m) for each row. The first product is shared by the M samples."""

        def log_p(draw: Callable[[Array], Array]) -> Array:
            return self.distribution.log_prob(y, self(x, draw))

        if not any(self.n_stochastic):
            return log_p(stochastic.bernoulli)
        return stochastic.network_expectation(log_p, estimator, n_samples=n_samples, log=True)

    def loss(self, inputs: ArrayLike, targets: ArrayLike) -> Array:
        """The M-sample criterion (Eq. 3.75), averaged over rows, with the estimator's gradient."""
        if not isinstance(inputs, Tensor) and not isinstance(targets, Tensor):
            inputs, targets = map(Tensor, self._pairs(inputs, targets))
        x, y = self.as_input(inputs), self.as_input(targets)
        if x.shape[-1:] != (self.sizes[0],) or y.shape != (*x.shape[:-1], self.sizes[-1]):
            raise ValueError(
                f"expected inputs (rows, {self.sizes[0]}) and targets (rows, {self.sizes[-1]}), "
                f"got {x.shape} and {y.shape}"
            )
        with self.rng:
            return -self._criterion(x, y, self.estimator, self.n_samples).mean()

    def initialize(self, inputs: ArrayLike, targets: ArrayLike) -> None:
        """Centre the inputs, and start the output at the best fit that ignores them."""
        x, y = self._pairs(inputs, targets)
        self.input_mean.edit()[...] = x.mean(axis=0)
        self.layers[-1].bias.edit()[...] = self.distribution.input_for(y.mean(axis=0))
        if self.output == "gaussian":
            self.log_std.edit()[...] = np.log(np.maximum(y.std(axis=0), 1e-3))

    def fit(
        self,
        inputs: ArrayLike,
        targets: ArrayLike,
        *,
        binarize: bool = False,
        **options: Unpack[FitOptions],
    ) -> Self:
        """Train by Adam, from `lr=0.015`. `binarize` draws each batch from its grey levels."""

        def loss(*batch: Array) -> Array:
            return self.loss(*[Tensor(self.rng.bernoulli(v)) if binarize else v for v in batch])

        recipe = Recipe(lr=0.015, loss=loss, settings={"binarize": binarize})
        return self.fit_with(recipe, *self._pairs(inputs, targets, binarize), **options)

    def log_likelihood(
        self, inputs: ArrayLike, targets: ArrayLike, n_samples: int = 100
    ) -> HostArray:
        """log P(y | x) for each row, by Eq. 3.75 with `n_samples` binary samples.

        On average this is a lower bound, which tightens as `n_samples` grows.
        """

        def log_mean(x: Array, y: Array) -> Array:
            parts = [
                self.distribution.log_prob(y, self(copies)) for copies in _copies(x, n_samples)
            ]
            return mg.logsumexp(np.concatenate(parts), axis=0) - math.log(n_samples)

        return self._report(log_mean, *self._pairs(inputs, targets), rows=_rows_at_once(n_samples))

    def predict(self, inputs: ArrayLike, n_samples: int = 100) -> HostArray:
        """E[y | x], averaged over `n_samples` samples: (rows, outputs). It blurs the modes."""
        return self._average(lambda x: self.distribution.mean(self(x)), inputs, n_samples)

    def transform(self, inputs: ArrayLike, n_samples: int = 100) -> HostArray:
        """The mean activity of the last hidden layer: (rows, units)."""
        return self._average(self._hidden, inputs, n_samples)

    def sample(self, inputs: ArrayLike, n: int = 1, *, means: bool = False) -> HostArray:
        """`n` draws of y for each row: (rows, n, outputs). With `means`, each is E[y | h]."""

        def draw(x: Array) -> Array:
            a = self(np.repeat(x[:, None], n, axis=1))
            return self.distribution.mean(a) if means else self.distribution.sample(a)

        return self._report(draw, self._inputs(inputs), rows=_rows_at_once(n))

    def entropy(self, inputs: ArrayLike) -> HostArray:
        """The entropy in bits of a row's average binary unit, given the layer below: (rows,).

        It is 1 for fair coins, and 0 once the units have become deterministic.
        """

        def measure(x: Array) -> Array:
            total = np.zeros_like(x[:, 0])

            def draw(a: Array) -> Array:
                total[...] -= mg.raw(Bernoulli().log_prob(mg.sigmoid(a), a))
                return stochastic.bernoulli(a)

            self._hidden(x, draw)
            return total / (math.log(2) * max(sum(self.n_stochastic), 1))

        return self._report(measure, self._inputs(inputs))

    def _average(self, f: Callable[[Array], Array], inputs: ArrayLike, n_samples: int) -> HostArray:
        def mean(x: Array) -> Array:
            return sum(f(copies).sum(axis=0) for copies in _copies(x, n_samples)) / n_samples

        return self._report(mean, self._inputs(inputs), rows=_rows_at_once(n_samples))

    def _inputs(self, inputs: ArrayLike, grey: bool = False) -> Array:
        return self._rows(inputs, self.sizes[0], grey, "inputs")

    def _pairs(self, inputs: ArrayLike, targets: ArrayLike, grey: bool = False) -> list[Array]:
        x = self._inputs(inputs, grey)
        y = self._rows(targets, self.sizes[-1], grey or self.output == "bernoulli", "targets")
        if len(x) != len(y):
            raise ValueError(f"there are {len(y)} targets for {len(x)} inputs")
        return [x, y]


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
