"""What the DAE and the GSN share: a Markov chain that corrupts and denoises, and its training.

    x̃ ~ C(x̃ | x),  then  x ~ P(x | x̃)

If P matches the true denoising distribution and the chain is ergodic, its stationary distribution
is the data's (Bengio's GSN talk, 2013, Theorem 1 and Corollary 2).
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array, HostArray, devices
from minigrad.data.checks import as_numbers, check_counts
from minigrad.data.rows import blocks, column_statistics
from minigrad.distributions import Bernoulli, Distribution, Gaussian
from minigrad.models.clusters import Clusters
from minigrad.models.denoising.corruption import (
    Corruption,
    GaussianCorruption,
    SaltAndPepperCorruption,
)
from minigrad.models.denoising.rates import default_rate
from minigrad.models.model import FitOptions, Model, Recipe, with_known_cells
from minigrad.models.scalers import Standardizer

_MOST_VALUES = 2**30  # in one result: 4 GB of float32

Hidden = list[Array | None]  # a GSN's layers, of which None stands for one that is still 0


def redundancy(n_visible: int) -> float:
    """The share of the published noise that rows of this width bear.

    A factorial P(x | x̃) fits only if x̃ leaves little doubt about x, and few columns leave more.
    """
    return min(max(n_visible / 128, 1 / 8), 1)


class Step(NamedTuple):
    """One step of the chain: the network's output, the mean of P(x | x̃), and a sample of it."""

    a: Array
    mean: Array
    sample: Array


class DenoisingChain(Model):
    """Base class of `DAE` and `GSN`, which supply the network as `_denoise`.

    P(x | x̃) is factorial: Bernoulli with mean σ(a), or Gaussian with mean a and a learned standard
    deviation per column, where a is the network's output. The network sees real-valued columns
    rescaled; the chain, the loss and all results are in the data's units.

    Weights are tied, so the scale of real-valued data matters. With the default noise the network
    sees standardised columns. With a `corruption` of yours it sees them centred, and rescaled only
    as far as to a standard deviation between ¼ and 16.

    With the default noise, imputation on a thin curved manifold is worse than by nearest
    neighbours, and the spread of Gaussian samples can be off by a third where columns are nearly
    collinear. Missing entries are taken to be missing at random.
    """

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
        check_counts(n_visible=n_visible, walkback=walkback)
        self.relative_noise = corruption is None  # which corrupts the standardised columns
        if corruption is None:
            flips = SaltAndPepperCorruption(0.4 * redundancy(n_visible))
            corruption = flips if output == "bernoulli" else GaussianCorruption(0.5)
        if not isinstance(corruption, Corruption):
            raise TypeError(
                f"corruption must be a process such as GaussianCorruption(0.5), got {corruption!r}"
            )
        self.n_visible, self.corruption = n_visible, corruption
        self.output, self.walkback = output, walkback
        self.scaler = Standardizer(n_visible, device, dtype)
        self.visible_bias = nn.Parameter(mg.zeros(n_visible, dtype, device))
        self.log_std = (
            nn.Parameter(mg.zeros(n_visible, dtype, device)) if output == "gaussian" else None
        )
        self.clusters = Clusters(n_visible, device, dtype)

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

    def _corrupt(self, x: Array) -> Array:
        """x̃, standardised. A corruption that the user gave works in the data's units."""
        if self.relative_noise:
            return self.corruption(self.scaler(x), self.rng)
        return self.scaler(self.corruption(x, self.rng))

    def _distribution(self) -> Distribution:
        if self.log_std is None:
            return Bernoulli()
        return Gaussian(self.log_std + self.scaler.log_scale)

    def _walk(self, x: Array, known: Array | None = None) -> Iterator[Step]:
        """The endless chain from raw rows `x`. Entries where `known` is true keep their value.

        Gradients flow through the hidden state from step to step, but not through the samples.
        """
        start, p = x, self._distribution()
        hidden: Hidden = []
        while True:
            with self.rng:
                a, hidden = self._denoise(self._corrupt(x), hidden)
                a = self.scaler.restore(a)
                mean, x = p.mean(mg.raw(a)), p.sample(a)
            if known is not None:
                mean, x = np.where(known, start, mean), np.where(known, start, x)
            yield Step(a, mean, x)

    def loss(self, batch: ArrayLike, known: Array | None = None) -> Array:
        """The mean of −log P(x | x̃ₜ) over the rows and the chain's first `walkback` steps, in nats.

        The chain starts at x. Its later steps visit the places that the model wrongly drifts to,
        and so teach it to walk back from them. One step is the ordinary denoising criterion.
        With a mask `known`, only the entries where it is true count.
        """
        x = self.as_input(batch if isinstance(batch, Tensor) else self._visible(batch))
        if x.ndim != 2 or x.shape[1] != self.n_visible:
            raise ValueError(f"expected rows of width {self.n_visible}, got shape {x.shape}")
        p, steps = self._distribution(), islice(self._walk(mg.raw(x)), self.walkback)
        log_p: Array = np.stack([p.log_prob(x, step.a, known) for step in steps])
        return -log_p.mean()

    def _zero_until_trained(self) -> Tensor:
        return self.visible_bias

    def initialize(self, rows: Array) -> None:
        """Match each column's mean, or the tied weights spend the first epochs on explaining it."""
        if self.log_std is None:
            mean = devices.asarray(column_statistics(mg.raw(rows)).mean, self.device, self.dtype)
            self.visible_bias.edit()[...] = Bernoulli().input_for(mean)
            return
        self.scaler.measure(rows)
        if not self.relative_noise:
            # With tied weights the scale sets how sharp the denoiser can be, and slight noise needs
            # a sharp one. So whoever chose the noise keeps their scale, unless it is extreme.
            spread = np.clip(mg.raw(self.scaler.scale), 1 / 4, 16)
            self.scaler.scale.edit()[...] /= spread
            self.log_std.edit()[...] = np.log(spread)

    def _measure_clusters(self, rows: Array) -> None:
        self.clusters.measure(rows, standardize=self.log_std is not None)

    def fit(self, data: ArrayLike, **options: Unpack[FitOptions]) -> Self:
        """Minimise `loss` by Adam, with a learning rate that by default falls linearly to 0.

        A Bernoulli output takes rows in [0, 1]; grey levels need not be binarised. NaN marks a
        missing entry. Each step draws those from the model and scores the others: stochastic EM.

        By default there are at least 20 epochs and 3,000 updates, at a rate of 3 over the largest
        fan-in, kept between 0.003 and 0.03.
        """
        rows = self._visible(data, missing=True, fitting=True)
        holes = devices.asarray(sum(np.isnan(block).sum(axis=0) for block in blocks(rows)), "cpu")
        if holes.max() == len(rows):
            raise ValueError(f"column {holes.argmax()} of data is NaN in every row: leave it out")

        def with_holes(batch: Tensor) -> Array:
            with mg.no_grad():
                start, known = self._from_clusters(mg.raw(batch))
                filled = self._after(3, start, known).sample
            return self.loss(Tensor(filled), known)

        recipe = Recipe(
            lr=default_rate(self, 3e-3),
            updates=3000,
            loss=with_holes if holes.any() else None,
            on_start=lambda: self._measure_clusters(rows),
        )
        return self.fit_with(recipe, rows, **options)

    def _reconstruct(self, corrupted: Array) -> Array:
        a, _ = self._denoise(self.scaler(corrupted), [])
        return self._distribution().mean(self.scaler.restore(a))

    def reconstruct(self, data: ArrayLike) -> HostArray:
        """r(x̃), the mean of P(x | x̃), taking the rows as corrupted already."""
        return self._report(self._reconstruct, self._rows(data, self.n_visible))

    def chain(
        self, start: ArrayLike, steps: int, *, known: ArrayLike | None = None, means: bool = False
    ) -> HostArray:
        """Consecutive samples of one chain per row of `start`: (steps, rows, n_visible).

        `means` gives the means that they were drawn from, here and in `sample`.
        `known` is a boolean mask, for one row or for all, of the entries to clamp. The others then
        start from a cluster of the training data that fits them.
        """
        check_counts(steps=steps)
        x = self._visible(start) if known is None else self._masked(start, known)
        _check_size(steps, *x.shape)
        states = np.empty_like(x, shape=(steps, *x.shape))
        with self._inference():
            walk = self._walk(x) if known is None else self._walk(*self._from_clusters(x))
            for number, step in enumerate(islice(walk, steps)):
                states[number] = step.mean if means else step.sample
        return np.asarray(devices.asarray(states, "cpu"))

    def sample(self, n: int, *, steps: int = 200, means: bool = False) -> HostArray:
        """`n` independent rows, from chains that start in the training data's clusters.

        A chain crosses between modes at rates that training hardly constrains, so its own shares
        of them are unreliable. So a row is a random one of its chain's states, after a burn-in of
        10 `steps`, that lie nearest to the cluster where it began; if there is none, the last.
        """
        check_counts(n=n, steps=steps)
        _check_size(n, self.n_visible)
        cluster_of = partial(self.clusters.nearest, scale=mg.raw(self.scaler.scale))

        def draw(unknown: Array) -> Array:
            start = self._from_clusters(unknown)[0]
            home, kept, visits = cluster_of(start), start, np.zeros_like(start[:, 0])
            for step in islice(self._walk(start), min(steps, 10) - 1, steps):
                at_home = cluster_of(step.sample) == home
                visits = visits + at_home
                # Reservoir sampling: visit n replaces the choice one time in n.
                chosen = (at_home & (self.rng.uniform_like(visits) * visits < 1)) | (visits == 0)
                kept = np.where(chosen[:, None], step.mean if means else step.sample, kept)
            return kept

        unknown = mg.full((n, self.n_visible), np.nan, self.dtype, self.device)
        return self._report(draw, mg.raw(unknown))

    def impute(self, data: ArrayLike, *, steps: int = 200, means: bool = False) -> HostArray:
        """`data` with each NaN replaced by a draw from P(missing | known), or by its mean.

        This is in-painting: the chain resets the known entries after each step (Proposition 1).
        The mean is over the last three quarters of several chains, since one may keep to a mode.
        """
        check_counts(steps=steps)
        rows = self._visible(data, missing=True)
        n_chains = min(max(2**17 // rows.size, 4), 200)  # more, where they cost little

        def draw(x: Array) -> Array:
            return self._after(steps, *self._from_clusters(x)).sample

        def average(x: Array) -> Array:
            walk = self._walk(*self._from_clusters(np.tile(x, (n_chains, 1))))
            # Summed as standardised columns, which a large offset cannot round away.
            kept = (self.scaler(step.mean) for step in islice(walk, steps // 4, steps))
            total = sum(kept, next(kept))
            mean = total.reshape(n_chains, *x.shape).mean(axis=0) / (steps - steps // 4)
            return np.where(np.isnan(x), self.scaler.restore(mean), x)

        return with_known_cells(data, self._report(average if means else draw, rows))

    def _after(self, steps: int, x: Array, known: Array | None = None) -> Step:
        return next(islice(self._walk(x, known), steps - 1, None))

    def _from_clusters(self, x: Array) -> tuple[Array, Array]:
        """`x` with a cluster's mean in place of NaN, and the mask of its other entries.

        A model that has seen no data has no clusters, and gets uniform noise.
        """
        known, noise = ~np.isnan(x), self.scaler.restore(self.rng.uniform_like(x))
        if self.log_std is None:
            variance = None
        else:
            variance = np.square(np.exp(mg.raw(self.log_std)) * mg.raw(self.scaler.scale))
        with self.rng:
            return np.where(known, x, self.clusters.choose(x, variance, noise)), known

    def _visible(self, values: ArrayLike, missing: bool = False, fitting: bool = False) -> Array:
        bounded = self.log_std is None
        return self._rows(values, self.n_visible, bounded, missing=missing, fitting=fitting)

    def _masked(self, x: ArrayLike, known: ArrayLike) -> Array:
        """Checked rows, with NaN where they are not `known`."""
        self._match_columns(x)
        x, known = as_numbers(mg.raw(x), "data", missing=True), as_numbers(mg.raw(known), "known")
        if known.shape not in (x.shape, x.shape[-1:]) or not np.isin(known, (0, 1)).all():
            raise ValueError(
                f"known must be a boolean mask of shape {x.shape[-1:]} or {x.shape}, "
                f"got {known.dtype} of shape {known.shape}"
            )
        rows = self._visible(np.where(known, x, 0))
        return np.where(devices.asarray(known, self.device), rows, np.nan)


def _check_size(*shape: int) -> None:
    if math.prod(map(int, shape)) > _MOST_VALUES:
        raise ValueError(f"a result of shape {shape} is over the limit of 2³⁰ values: ask for less")
