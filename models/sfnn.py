"""Stochastic feedforward networks (Berglund 2017, §2.3 and §3.6.3)."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn, optim, stochastic
from minigrad.arrays import Array
from minigrad.data import check_counts
from minigrad.models.model import Model
from minigrad.optim.schedules import Schedule

_SAMPLES_AT_ONCE = 2000  # rows × samples in one pass of an evaluation, which bounds its memory
_DECAY = optim.linear_decay()


@mg.fused
def bernoulli_log_likelihood(logits: Array, targets: Array) -> Array:
    """log P(y) = Σ y·a − softplus(a) over the last axis. The targets y broadcast to the logits."""
    return (targets * logits - mg.softplus(logits)).sum(axis=-1)


@bernoulli_log_likelihood.fast
def _(logits: Array, targets: Array) -> Any:
    # One tanh serves both passes. With t = tanh(a/2), σ(a) = (1 + t)/2 and
    # softplus(a) = (a + |a|)/2 − log((1 + |t|)/2).
    signs = 2 * targets - 1
    t = 0.5 * logits
    out = np.einsum("...i,...i->...", t, signs)
    work = np.abs(t)
    out -= np.einsum("...i->...", work)
    np.abs(np.tanh(t, out=t), out=work)
    work += 1
    work *= 0.5
    out += np.einsum("...i->...", np.log(work, out=work))

    def backward(g: Array, wanted: Any) -> Any:
        d_logits = signs - t
        d_logits *= 0.5 * g[..., None]
        return d_logits, g[..., None] * logits if 1 in wanted else None

    return out, backward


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
        dtype: Any = np.float32,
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
        self.input_mean = mg.zeros(sizes[0], dtype, device)
        if output == "gaussian":
            self.log_std = nn.Parameter(mg.zeros(sizes[-1], dtype, device))

    def forward(self, x: Any, draw: Callable[[Array], Array] = stochastic.bernoulli) -> Array:
        """The output's logits, or its Gaussian means, with binary states from `draw(logits)`."""
        return self.layers[-1](self._hidden(x, draw) - 0.5)

    def _hidden(self, x: Any, draw: Callable[[Array], Array]) -> Array:
        """The last hidden layer."""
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

    def _log_p(self, y: Array, a: Array) -> Array:
        """log P(y | h), from the output layer `a` that h gives."""
        if self.output == "bernoulli":
            return bernoulli_log_likelihood(a, y)
        z = (y - a) * np.exp(-self.log_std)
        constant = self.log_std.sum() + 0.5 * self.sizes[-1] * math.log(2 * math.pi)
        return -0.5 * np.square(z).sum(axis=-1) - constant

    def _criterion(
        self, x: Any, y: Any, estimator: str | stochastic.Estimator, n_samples: int
    ) -> Array:
        """log (1/M) Σ P(y | h_m) for each row. The first product is shared by the M samples."""
        x, y = self.as_input(x), self.as_input(y)
        if x.shape[-1:] != (self.sizes[0],) or y.shape != (*x.shape[:-1], self.sizes[-1]):
            raise ValueError(
                f"expected inputs (rows, {self.sizes[0]}) and targets (rows, {self.sizes[-1]}), "
                f"got {x.shape} and {y.shape}"
            )
        if not any(self.n_stochastic):
            return self._log_p(y, self(x))
        return stochastic.network_expectation(
            lambda draw: self._log_p(y, self(x, draw)), estimator, n_samples=n_samples, log=True
        )

    def loss(self, inputs: Any, targets: Any) -> Array:
        """The M-sample criterion (Eq. 3.75), averaged over rows, with the estimator's gradient."""
        if not isinstance(inputs, Tensor) and not isinstance(targets, Tensor):
            inputs, targets = self._pairs(inputs, targets)
        with self.rng:
            return -self._criterion(inputs, targets, self.estimator, self.n_samples).mean()

    def fit(
        self,
        inputs: Any,
        targets: Any,
        *,
        epochs: int = 20,
        batch_size: int = 100,
        lr: float = 0.015,
        schedule: Schedule | None = _DECAY,
        binarize: bool = False,
        **options: Unpack[optim.TrainOptions],
    ) -> Self:
        """Train with Adam. `binarize` draws each batch afresh from its grey levels."""
        x, y = self._pairs(inputs, targets, binarize)
        optimizer = optim.Adam(self.parameters(), lr=lr)
        if not self.layers[-1].bias.numpy().any():  # it has never been trained
            self._start_from(x, y)

        def loss(*batch: Array) -> Array:
            return self.loss(*[Tensor(self.rng.bernoulli(v)) if binarize else v for v in batch])

        self._train(
            loss,
            optimizer,
            (x, y),
            epochs=epochs,
            batch_size=batch_size,
            schedule=schedule,
            **options,
        )
        return self

    def _start_from(self, x: Array, y: Array) -> None:
        """Centre the inputs, and start the output at the best fit that ignores them."""
        self.input_mean.edit()[...] = x.mean(axis=0)
        bias = y.mean(axis=0)
        if self.output == "bernoulli":
            on = np.clip(bias, 1e-3, 1 - 1e-3)
            bias = np.log(on / (1 - on))
        else:
            self.log_std.edit()[...] = np.log(np.maximum(y.std(axis=0), 1e-3))
        self.layers[-1].bias.edit()[...] = bias

    def _inputs(self, inputs: Any, grey: bool = False) -> Array:
        return self._rows(inputs, self.sizes[0], grey, "inputs")

    def _pairs(self, inputs: Any, targets: Any, grey: bool = False) -> tuple[Array, Array]:
        x = self._inputs(inputs, grey)
        y = self._rows(targets, self.sizes[-1], grey or self.output == "bernoulli", "targets")
        if len(x) != len(y):
            raise ValueError(f"there are {len(y)} targets for {len(x)} inputs")
        return x, y

    def log_likelihood(self, inputs: Any, targets: Any, n_samples: int = 100) -> Array:
        """log P(y | x) for each row, by Eq. 3.75 with `n_samples` binary samples.

        On average this is a lower bound, which tightens as `n_samples` grows.
        """

        def part(size: int, x: Array, y: Array) -> Array:
            return self._criterion(x, y, "straight_through", size) + math.log(size / n_samples)

        pairs = self._pairs(inputs, targets)
        return self._in_parts(part, lambda parts: mg.logsumexp(parts, axis=0), n_samples, *pairs)

    def predict(self, inputs: Any, n_samples: int = 100) -> Array:
        """E[y | x], averaged over `n_samples` samples: (rows, outputs). It blurs the modes."""
        return self._average(lambda x: self._mean(self(x)), inputs, n_samples)

    def transform(self, inputs: Any, n_samples: int = 100) -> Array:
        """The mean activity of the last hidden layer: (rows, units)."""
        return self._average(lambda x: self._hidden(x, stochastic.bernoulli), inputs, n_samples)

    def sample(self, inputs: Any, n: int = 1, *, means: bool = False) -> Array:
        """`n` draws of y for each row: (rows, n, outputs). With `means`, each is E[y | h]."""

        def draw(x: Array) -> Array:
            y = mg.raw(self._mean(self(np.repeat(x[:, None], n, axis=1))))
            if means:
                return y
            if self.output == "bernoulli":
                return self.rng.bernoulli(y)
            return y + np.exp(self.log_std.data) * self.rng.normal_like(y)

        return self._report(draw, self._inputs(inputs), rows=_rows_at_once(n))

    def entropy(self, inputs: Any) -> Array:
        """The entropy in bits of a row's average binary unit, given the layer below: (rows,).

        It is 1 for fair coins, and 0 once the units have become deterministic.
        """

        def measure(x: Array) -> Array:
            total = np.zeros_like(x[:, 0])

            def draw(a: Array) -> Array:
                total[...] -= mg.raw(bernoulli_log_likelihood(a, mg.sigmoid(a)))
                return stochastic.bernoulli(a)

            self._hidden(x, draw)
            return total / (math.log(2) * max(sum(self.n_stochastic), 1))

        return self._report(measure, self._inputs(inputs))

    def _mean(self, a: Array) -> Array:
        return mg.sigmoid(a) if self.output == "bernoulli" else a

    def _average(self, compute: Callable[[Array], Array], inputs: Any, n_samples: int) -> Array:
        def part(size: int, x: Array) -> Array:
            return compute(np.broadcast_to(x, (size, *x.shape))).sum(axis=0) / n_samples

        x = self._inputs(inputs)
        return self._in_parts(part, lambda parts: parts.sum(axis=0), n_samples, x)

    def _in_parts(
        self, part: Callable[..., Array], join: Callable[..., Array], n_samples: int, *arrays: Array
    ) -> Array:
        """`part(size, *rows)` on a few rows and samples at a time, joined over the samples."""
        rows, step = _rows_at_once(n_samples), _SAMPLES_AT_ONCE
        sizes = [min(step, n_samples - start) for start in range(0, n_samples, step)]
        return self._report(
            lambda *few: join(np.stack([part(size, *few) for size in sizes])), *arrays, rows=rows
        )


def _rows_at_once(n_samples: int) -> int:
    check_counts(**{"the number of samples": n_samples})
    return max(_SAMPLES_AT_ONCE // n_samples, 1)


def _count_stochastic(widths: Sequence[int], fraction: float | Sequence[float]) -> list[int]:
    """How many units of each hidden layer are binary."""
    shares = np.asarray(fraction, float)
    if shares.shape not in ((), (len(widths),)) or not np.all((shares >= 0) & (shares <= 1)):
        raise ValueError(
            f"stochastic_fraction must be a number in [0, 1], or one for each of the "
            f"{len(widths)} hidden layers, not {fraction}"
        )
    return [math.ceil(round(count, 6)) for count in shares * np.array(widths)]
