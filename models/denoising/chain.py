"""What the DAE and the GSN share: a Markov chain that corrupts and denoises, and its training.

    x̃ ~ C(x̃ | x),  then  x ~ P(x | x̃)

If P matches the true denoising distribution and the chain is ergodic, its stationary distribution
is the data's (Bengio's GSN talk, 2013, Theorem 1 and Corollary 2).
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array, HostArray, devices
from minigrad.data import check_counts
from minigrad.data.checks import as_numbers
from minigrad.distributions import Bernoulli, Distribution, Gaussian
from minigrad.models.denoising.corruption import (
    Corruption,
    GaussianCorruption,
    SaltAndPepperCorruption,
)
from minigrad.models.model import FitOptions, Model, Recipe

_MOST_VALUES = 2**30  # in one result: 4 GB of float32

Hidden = list[Array | None]  # a GSN's layers, of which None stands for one that is still 0


class Step(NamedTuple):
    """One step of the chain: the network's output, the mean of P(x | x̃), and a sample of it."""

    a: Array
    mean: Array
    sample: Array


class DenoisingChain(Model):
    """Base class of `DAE` and `GSN`, which supply the network as `_denoise`.

    P(x | x̃) is factorial: Bernoulli with mean σ(a), or Gaussian with mean a and a learned standard
    deviation per column, where a is the network's output.
    """

    starts_at_zero = "visible_bias"

    def __init__(
        self,
        n_visible: int,
        corruption: Corruption | None,
        output: str,
        walkback: int,
        seed: int | None,
        device: str | None,
        dtype: DTypeLike,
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

    def _denoise(self, corrupted: Array, hidden: Hidden) -> tuple[Array, Hidden]:
        """The output a, and the hidden state for the next step. At first `hidden` is empty."""
        raise NotImplementedError

    def _distribution(self) -> Distribution:
        return Bernoulli() if self.log_std is None else Gaussian(self.log_std)

    def _walk(self, x: Array, known: Array | None = None) -> Iterator[Step]:
        """The endless chain from raw rows `x`. Entries where `known` is true keep their value.

        Gradients flow through the hidden state from step to step, but not through the samples.
        """
        start, p = x, self._distribution()
        hidden: Hidden = []
        while True:
            with self.rng:
                a, hidden = self._denoise(self.corruption(x, self.rng), hidden)
                mean, x = p.mean(mg.raw(a)), p.sample(a)
            if known is not None:
                mean, x = np.where(known, start, mean), np.where(known, start, x)
            yield Step(a, mean, x)

    def loss(self, batch: ArrayLike) -> Array:
        """The mean of −log P(x | x̃ₜ) over the rows and the chain's first `walkback` steps, in nats.

        The chain starts at x. Its later steps visit the places that the model wrongly drifts to,
        and so teach it to walk back from them. One step is the ordinary denoising criterion.
        """
        x = self.as_input(batch if isinstance(batch, Tensor) else self._visible(batch))
        if x.ndim != 2 or x.shape[1] != self.n_visible:
            raise ValueError(f"expected rows of width {self.n_visible}, got shape {x.shape}")
        p, steps = self._distribution(), islice(self._walk(mg.raw(x)), self.walkback)
        return -sum(p.log_prob(x, step.a) for step in steps).mean() / self.walkback

    def initialize(self, rows: Array) -> None:
        """Match each column's mean, or the tied weights spend the first epochs on explaining it."""
        self.visible_bias.edit()[...] = self._distribution().input_for(rows.mean(axis=0))
        if self.log_std is not None:
            self.log_std.edit()[...] = np.log(rows.std(axis=0) + 1e-3)

    def fit(self, data: ArrayLike, **options: Unpack[FitOptions]) -> Self:
        """Minimise `loss` by Adam, with a learning rate that by default falls linearly to 0.

        A Bernoulli output takes rows in [0, 1]; grey levels need not be binarised.
        """
        return self.fit_with(Recipe(lr=3e-3), self._visible(data), **options)

    def _reconstruct(self, corrupted: Array) -> Array:
        return self._distribution().mean(self._denoise(corrupted, [])[0])

    def reconstruct(self, data: ArrayLike) -> HostArray:
        """r(x̃), the mean of P(x | x̃), taking the rows as corrupted already."""
        return self._report(self._reconstruct, self._rows(data, self.n_visible))

    def chain(
        self, start: ArrayLike, steps: int, *, known: ArrayLike | None = None, means: bool = False
    ) -> HostArray:
        """Consecutive samples of one chain per row of `start`: (steps, rows, n_visible).

        `means` gives the means that they were drawn from, here and in `sample` and `impute`.
        `known` is a boolean mask, for one row or for all, of the entries to clamp. The others then
        start from noise.
        """
        check_counts(steps=steps)
        x, known = self._clamped(start, known)
        _check_size(steps, *x.shape)
        states = devices.array_module(self.device).empty((steps, *x.shape), self.dtype)
        with self._inference():
            for step, (_, mean, sample) in enumerate(islice(self._walk(x, known), steps)):
                states[step] = mean if means else sample
        return devices.asarray(states, "cpu")

    def sample(self, n: int, *, steps: int = 200, means: bool = False) -> HostArray:
        """`n` independent rows: the ends of chains that start from uniform noise."""
        check_counts(n=n, steps=steps)
        _check_size(n, self.n_visible)
        with self._inference():
            noise = self.rng.uniform((n, self.n_visible), self.dtype, self.device)
        return self._report(lambda x: self._end(x, None, steps, means), noise)

    def impute(self, data: ArrayLike, *, steps: int = 200, means: bool = False) -> HostArray:
        """`data` with each NaN replaced by a draw from P(missing | known).

        This is in-painting: the chain resets the known entries after each step (Proposition 1).
        """
        check_counts(steps=steps)
        values = as_numbers(mg.raw(data), "data")
        rows, known = self._clamped(values, ~np.isnan(values))
        return self._report(lambda x, mask: self._end(x, mask, steps, means), rows, known)

    def _end(self, x: Array, known: Array | None, steps: int, means: bool) -> Array:
        _, mean, sample = next(islice(self._walk(x, known), steps - 1, None))
        return mean if means else sample

    def _visible(self, values: ArrayLike) -> Array:
        return self._rows(values, self.n_visible, unit_interval=self.log_std is None)

    def _clamped(self, x: ArrayLike, known: ArrayLike | None) -> tuple[Array, Array | None]:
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
        with self._inference():
            rows = self._visible(np.where(known, x, self.rng.uniform(x.shape, device="cpu")))
        return rows, devices.asarray(known, self.device)


def _check_size(*shape: int) -> None:
    if math.prod(map(int, shape)) > _MOST_VALUES:
        raise ValueError(f"a result of shape {shape} is over the limit of 2³⁰ values: ask for less")
