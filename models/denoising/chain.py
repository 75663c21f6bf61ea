"""What the DAE and the GSN share: a Markov chain that corrupts and denoises, and its training.

    x̃ ~ C(x̃ | x),  then  x ~ P(x | x̃)

If P matches the true denoising distribution and the chain is ergodic, its stationary distribution
is the data's (Bengio's GSN talk, 2013, Theorem 1 and Corollary 2).
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, Self, Unpack

import numpy as np

import minigrad as mg
from minigrad import nn, optim
from minigrad.arrays import Array, devices
from minigrad.data import check_counts
from minigrad.data.checks import as_numbers
from minigrad.models.denoising.corruption import (
    Corruption,
    GaussianCorruption,
    SaltAndPepperCorruption,
)
from minigrad.models.model import Model

_DECAY = optim.linear_decay()
_MOST_VALUES = 2**30  # in one result: 4 GB of float32


class DenoisingChain(Model):
    """Base class of `DAE` and `GSN`, which supply the network as `_denoise`.

    P(x | x̃) is factorial: Bernoulli with mean σ(a), or Gaussian with mean a and a learned standard
    deviation per column, where a is the network's output.
    """

    def __init__(
        self,
        n_visible: int,
        corruption: Corruption | None,
        output: str,
        walkback: int,
        seed: int | None,
        device: str | None,
        dtype: Any,
    ):
        super().__init__(seed)
        if output not in ("bernoulli", "gaussian"):
            raise ValueError(f'output must be "bernoulli" or "gaussian", got {output!r}')
        if corruption is None:
            binary = output == "bernoulli"
            corruption = SaltAndPepperCorruption(0.4) if binary else GaussianCorruption(0.5)
        if not isinstance(corruption, Corruption):
            raise TypeError(
                f"corruption must be a process such as GaussianCorruption(0.5), got {corruption!r}"
            )
        check_counts(n_visible=n_visible, walkback=walkback)
        self.n_visible, self.corruption = n_visible, corruption
        self.output, self.walkback = output, walkback
        self.visible_bias = nn.Parameter(mg.zeros(n_visible, dtype, device))
        self.log_std = (
            nn.Parameter(mg.zeros(n_visible, dtype, device)) if output == "gaussian" else None
        )

    def _layer(self, below: int, above: int) -> nn.Linear:
        """A dense layer with Glorot's uniform weights and zero biases."""
        check_counts(n_hidden=above)
        with self.rng:
            layer = nn.Linear(below, above, device=self.device, dtype=self.dtype)
            nn.init.xavier_uniform_(layer.weight)
        layer.bias = nn.Parameter(mg.zeros(above, self.dtype, self.device))
        return layer

    def _denoise(self, corrupted: Array, hidden: Any) -> tuple[Array, Any]:
        """The output a, and the hidden state for the next step. At first `hidden` is None."""
        raise NotImplementedError

    def _walk(self, x: Array, known: Array = None) -> Iterator[tuple[Array, Array, Array]]:
        """The endless chain from raw rows `x`. Each step gives a, the mean of P, and its sample.

        Entries where `known` is true keep their value. Gradients flow through the hidden state
        from step to step, but not through the samples.
        """
        start, hidden = x, None
        while True:
            a, hidden = self._denoise(self.corruption(x, self.rng), hidden)
            mean = self._mean(mg.raw(a))
            if self.log_std is None:
                x = self.rng.bernoulli(mean)
            else:
                x = mean + np.exp(self.log_std.data) * self.rng.normal_like(mean)
            if known is not None:
                mean, x = np.where(known, start, mean), np.where(known, start, x)
            yield a, mean, x

    def _mean(self, a: Array) -> Array:
        return mg.sigmoid(a) if self.log_std is None else a

    def _total_nll(self, a: Array, x: Array) -> Array:
        """−log P(x | x̃), summed over the rows."""
        if self.log_std is None:
            return nn.binary_cross_entropy_with_logits(a, x, reduction="sum")
        z = (x - a) * np.exp(-self.log_std)
        return np.sum(0.5 * z**2 + (self.log_std + 0.5 * math.log(2 * math.pi)))

    def loss(self, batch: Any) -> Array:
        """The mean of −log P(x | x̃ₜ) over the rows and the chain's first `walkback` steps, in nats.

        The chain starts at x. Its later steps visit the places that the model wrongly drifts to,
        and so teach it to walk back from them. One step is the ordinary denoising criterion.
        """
        x = self.as_input(batch if isinstance(batch, mg.Tensor) else self._visible(batch))
        if x.ndim != 2 or x.shape[1] != self.n_visible:
            raise ValueError(f"expected rows of width {self.n_visible}, got shape {x.shape}")
        steps = islice(self._walk(x.data), self.walkback)
        return sum(self._total_nll(a, x) for a, _, _ in steps) / (self.walkback * len(x))

    def fit(
        self,
        data: Any,
        *,
        epochs: int = 20,
        batch_size: int = 100,
        lr: float = 3e-3,
        schedule: optim.schedules.Schedule | None = _DECAY,
        **options: Unpack[optim.TrainOptions],
    ) -> Self:
        """Minimise `loss` by Adam, with a learning rate that by default falls linearly to 0.

        A Bernoulli output takes rows in [0, 1]; grey levels need not be binarised. A new model
        first sets its output to match the mean of each column.
        """
        rows, optimizer = self._visible(data), optim.Adam(self.parameters(), lr)
        if not np.any(self.visible_bias.data):
            self._start_from_marginals(rows)
        settings = {"batch_size": batch_size, "schedule": schedule}
        self._train(self.loss, optimizer, (rows,), epochs=epochs, **settings, **options)
        return self

    def _start_from_marginals(self, rows: Array) -> None:
        """Otherwise the tied weights spend the first epochs on explaining the mean image."""
        mean = rows.mean(axis=0)
        if self.log_std is None:
            self.visible_bias.edit()[...] = np.log((mean + 1e-3) / (1 - mean + 1e-3))
        else:
            self.visible_bias.edit()[...] = mean
            self.log_std.edit()[...] = np.log(rows.std(axis=0) + 1e-3)

    def reconstruct(self, data: Any) -> Array:
        """r(x̃), the mean of P(x | x̃), taking the rows as corrupted already."""
        rows = self._rows(data, self.n_visible)
        return self._report(lambda part: self._mean(self._denoise(part, None)[0]), rows)

    def chain(self, start: Any, steps: int, *, known: Any = None, means: bool = False) -> Array:
        """Consecutive samples of one chain per row of `start`: (steps, rows, n_visible).

        `means` gives the means that they were drawn from, here and in `sample` and `impute`.
        `known` is a boolean mask, for one row or for all, of the entries to clamp. The others then
        start from noise.
        """
        check_counts(steps=steps)
        x, known = self._clamped(start, known)
        _check_size(steps, *x.shape)
        states = devices.array_module(self.device).empty((steps, *x.shape), self.dtype)
        with mg.no_grad():
            for step, (_, mean, sample) in enumerate(islice(self._walk(x, known), steps)):
                states[step] = mean if means else sample
        return devices.asarray(states, "cpu")

    def sample(self, n: int, *, steps: int = 200, means: bool = False) -> Array:
        """`n` independent rows: the ends of chains that start from uniform noise."""
        check_counts(n=n, steps=steps)
        _check_size(n, self.n_visible)
        noise = self.rng.uniform((n, self.n_visible), self.dtype, self.device)
        return self._report(lambda x: self._end(x, None, steps, means), noise)

    def impute(self, data: Any, *, steps: int = 200, means: bool = False) -> Array:
        """`data` with each NaN replaced by a draw from P(missing | known).

        This is in-painting: the chain resets the known entries after each step (Proposition 1).
        """
        check_counts(steps=steps)
        values = as_numbers(mg.raw(data), "data")
        rows, known = self._clamped(values, ~np.isnan(values))
        return self._report(lambda x, mask: self._end(x, mask, steps, means), rows, known)

    def _end(self, x: Array, known: Array, steps: int, means: bool) -> Array:
        _, mean, sample = next(islice(self._walk(x, known), steps - 1, None))
        return mean if means else sample

    def _visible(self, values: Any) -> Array:
        return self._rows(values, self.n_visible, unit_interval=self.log_std is None)

    def _clamped(self, x: Any, known: Any) -> tuple[Array, Array]:
        """Checked rows with noise in their unknown entries, and the mask in their shape."""
        if known is None:
            return self._visible(x), None
        x, known = (devices.asarray(mg.raw(array), "cpu") for array in (x, known))
        if known.shape not in (x.shape, x.shape[-1:]) or not np.isin(known, (0, 1)).all():
            raise ValueError(
                f"known must be a boolean mask of shape {x.shape[-1:]} or {x.shape}, "
                f"got {known.dtype} of shape {known.shape}"
            )
        known = np.broadcast_to(known.astype(bool), x.shape)
        rows = self._visible(np.where(known, x, self.rng.uniform(x.shape, device="cpu")))
        return rows, devices.asarray(known, self.device)


def _check_size(*shape: int) -> None:
    if math.prod(map(int, shape)) > _MOST_VALUES:
        raise ValueError(f"a result of shape {shape} is over the limit of 2³⁰ values: ask for less")
