"""The public classes `DAE` and `GSN`: options, input checks, `fit`, sampling and imputation.

Their networks, chain and loss are in gsn.py.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import islice, pairwise
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array, HostArray, devices
from minigrad.data.checks import as_numbers, check_counts
from minigrad.data.rows import blocks, column_statistics
from minigrad.distributions import Bernoulli
from minigrad.models.clusters import Clusters
from minigrad.models.denoising.corruption import (
    Corruption,
    GaussianCorruption,
    SaltAndPepperCorruption,
)
from minigrad.models.denoising.gsn import ChainStep, DAENetwork, DenoisingChain, GSNNetwork
from minigrad.models.denoising.training import default_rate
from minigrad.models.model import FitOptions, Model, Recipe, with_known_cells
from minigrad.models.scalers import Standardizer

_MAX_RESULT_SIZE = 2**30  # values in one returned array: 4 GB of float32


def _noise_factor(n_visible: int) -> float:
    """The factor on the published noise level: n_visible / 128, clipped to [1/8, 1].

    A factorial P(x | x̃) fits only if x̃ leaves little doubt about x. Narrow rows have less
    redundancy, so they need less noise for that.
    """
    return min(max(n_visible / 128, 1 / 8), 1)


class DenoisingModel(DenoisingChain, Model):
    """Base class of `DAE` and `GSN`: training, sampling and imputation by their Markov chain.

    P(x | x̃) is factorial: Bernoulli with mean σ(a), or Gaussian with mean a and a learned standard
    deviation per column, where a is the network's output. The network sees real-valued columns
    rescaled; the chain, the loss and all results are in the data's units.

    Weights are tied, so the scale of real-valued data matters. With the default noise the network
    sees standardised columns. With a `corruption` of yours it sees them centred, and a column is
    rescaled only if that is needed to bring its standard deviation between ¼ and 16.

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
        self.relative_noise = corruption is None  # the default noise is added after scaling
        if corruption is None:
            flips = SaltAndPepperCorruption(0.4 * _noise_factor(n_visible))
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
        """A dense layer from `below` to `above` units, with Glorot's uniform weights and bias 0."""
        check_counts(n_hidden=above)
        with self.rng:
            layer = nn.Linear(below, above, device=self.device, dtype=self.dtype)
            nn.init.xavier_uniform_(layer.weight)
        layer.bias = nn.Parameter(mg.zeros(above, self.dtype, self.device))
        return layer

    def loss(self, batch: ArrayLike, known: Array | None = None) -> Array:
        """The mean of −log P(x | x̃ₜ) over the rows and the chain's first `walkback` steps, in nats.

        `batch` is x, of shape (rows, n_visible). The chain starts at x, and its later steps teach
        the model to return to x from wherever it drifts. One step is the ordinary denoising loss.
        With a boolean mask `known`, only the entries where it is true are scored.
        """
        x = self.as_input(batch if isinstance(batch, Tensor) else self._checked(batch))
        if x.ndim != 2 or x.shape[1] != self.n_visible:
            raise ValueError(f"expected rows of width {self.n_visible}, got shape {x.shape}")
        return self._walkback_loss(x, known)

    def _zero_until_trained(self) -> Tensor:
        return self.visible_bias

    def initialize(self, rows: Array) -> None:
        """Start the output at each column's mean, and measure the scale of real-valued columns.

        Otherwise the tied weights would spend the first epochs on learning those means.
        """
        if self.log_std is None:
            mean = devices.asarray(column_statistics(mg.raw(rows)).mean, self.device, self.dtype)
            self.visible_bias.edit()[...] = Bernoulli().input_for(mean)
            return
        self.scaler.measure(rows)
        if not self.relative_noise:
            # With tied weights, the data's scale limits how sharp the denoiser can be, and weak
            # noise needs a sharp one. So with the user's own corruption the columns keep their
            # scale, as long as their standard deviation lies between ¼ and 16.
            spread = np.clip(mg.raw(self.scaler.scale), 1 / 4, 16)
            self.scaler.scale.edit()[...] /= spread
            self.log_std.edit()[...] = np.log(spread)

    def _measure_clusters(self, rows: Array) -> None:
        """Cluster the training rows by k-means. Chains later start from the clusters' means."""
        self.clusters.measure(rows, standardize=self.log_std is not None)

    def fit(self, data: ArrayLike, **options: Unpack[FitOptions]) -> Self:
        """Minimise `loss` on `data`, of shape (rows, n_visible), by Adam. Return the model.

        A Bernoulli output takes rows in [0, 1]; grey levels need not be binarised. NaN marks a
        missing entry. Each training step fills those in by sampling from the model, and scores
        only the observed entries. That is stochastic EM.

        By default there are at least 20 epochs and 3,000 updates. The learning rate is 3 over the
        largest fan-in, clipped to [0.003, 0.03], and falls linearly to 0.
        """
        rows = self._checked(data, missing=True, fitting=True)
        nan_counts = sum(np.isnan(block).sum(axis=0) for block in blocks(rows))
        n_missing = devices.asarray(nan_counts, "cpu")  # in each column
        if n_missing.max() == len(rows):
            raise ValueError(
                f"column {n_missing.argmax()} of data is NaN in every row: leave it out"
            )

        def loss_with_missing(batch: Tensor) -> Array:
            with mg.no_grad():
                start, known = self._fill_from_clusters(mg.raw(batch))
                filled = self._last_step(3, start, known).sample
            return self.loss(Tensor(filled), known)

        recipe = Recipe(
            lr=default_rate(self, 3e-3),
            updates=3000,
            loss=loss_with_missing if n_missing.any() else None,
            on_start=lambda: self._measure_clusters(rows),
        )
        return self.fit_with(recipe, rows, **options)

    def _reconstruct(self, corrupted: Array) -> Array:
        """The mean of P(x | x̃) after one step from x̃. Both are in the data's units."""
        a, _ = self._denoise(self.scaler(corrupted), [])
        return self._distribution().mean(self.scaler.restore(a))

    def reconstruct(self, data: ArrayLike) -> HostArray:
        """Take the rows of `data` as x̃, adding no noise, and return r(x̃), the mean of P(x | x̃)."""
        return self._report(self._reconstruct, self._rows(data, self.n_visible))

    def chain(
        self, start: ArrayLike, steps: int, *, known: ArrayLike | None = None, means: bool = False
    ) -> HostArray:
        """Run one chain from each row of `start`, and return its samples: (steps, rows, n_visible).

        `means=True` returns the means of P(x | x̃) in place of the samples, here and in `sample`.
        `known` is a boolean mask of the entries to clamp, of shape (n_visible,) or that of `start`.
        The other entries then start at the mean of a training cluster that fits the clamped ones.
        """
        check_counts(steps=steps)
        x = self._checked(start) if known is None else self._masked(start, known)
        _check_size(steps, *x.shape)
        states = np.empty_like(x, shape=(steps, *x.shape))
        with self._inference():
            walk = self._walk(x) if known is None else self._walk(*self._fill_from_clusters(x))
            for number, step in enumerate(islice(walk, steps)):
                states[number] = step.mean if means else step.sample
        return np.asarray(devices.asarray(states, "cpu"))

    def sample(self, n: int, *, steps: int = 200, means: bool = False) -> HostArray:
        """Draw `n` independent rows, each from its own chain of `steps` steps: (n, n_visible).

        Training hardly constrains how often a chain crosses between modes, so the time that it
        spends in each is unreliable. Each chain therefore starts at a cluster of the training data,
        drawn in proportion to its size. From step 10 on, one state is chosen uniformly among those
        whose nearest cluster is still that one. If there is none, the last state is returned.
        """
        check_counts(n=n, steps=steps)
        _check_size(n, self.n_visible)
        cluster_of = partial(self.clusters.nearest, scale=mg.raw(self.scaler.scale))

        def draw(unknown: Array) -> Array:
            start = self._fill_from_clusters(unknown)[0]
            home, kept, visits = cluster_of(start), start, np.zeros_like(start[:, 0])
            for step in islice(self._walk(start), min(steps, 10) - 1, steps):
                at_home = cluster_of(step.sample) == home
                visits = visits + at_home
                # Reservoir sampling: the k-th visit replaces the kept state with probability 1/k.
                chosen = (at_home & (self.rng.uniform_like(visits) * visits < 1)) | (visits == 0)
                kept = np.where(chosen[:, None], step.mean if means else step.sample, kept)
            return kept

        unknown = mg.full((n, self.n_visible), np.nan, self.dtype, self.device)
        return self._report(draw, mg.raw(unknown))

    def impute(self, data: ArrayLike, *, steps: int = 200, means: bool = False) -> HostArray:
        """Return `data` with each NaN replaced by a draw from P(missing | known).

        This is in-painting: the chain clamps the known entries (Proposition 1 of the GSN talk).
        `means=True` gives the conditional mean instead. It averages the last three quarters of the
        steps of several chains, since a single chain may stay in one mode.
        """
        check_counts(steps=steps)
        rows = self._checked(data, missing=True)
        n_chains = min(max(2**17 // rows.size, 4), 200)  # more chains for small inputs

        def draw(x: Array) -> Array:
            return self._last_step(steps, *self._fill_from_clusters(x)).sample

        def average(x: Array) -> Array:
            walk = self._walk(*self._fill_from_clusters(np.tile(x, (n_chains, 1))))
            # Sum in standardised units, or a column with a large offset would lose precision.
            kept = (self.scaler(step.mean) for step in islice(walk, steps // 4, steps))
            total = sum(kept, next(kept))
            mean = total.reshape(n_chains, *x.shape).mean(axis=0) / (steps - steps // 4)
            return np.where(np.isnan(x), self.scaler.restore(mean), x)

        return with_known_cells(data, self._report(average if means else draw, rows))

    def _last_step(self, steps: int, x: Array, known: Array | None = None) -> ChainStep:
        """Run the chain from x for `steps` steps, clamping the `known` entries; return the last."""
        return next(islice(self._walk(x, known), steps - 1, None))

    def _fill_from_clusters(self, x: Array) -> tuple[Array, Array]:
        """Return x with its NaN filled in as a chain's start, and the mask of its other entries.

        Each row is filled from the mean of a training cluster, drawn given the row's known entries.
        A model that has seen no data has no clusters, and fills in uniform noise.
        """
        known, noise = ~np.isnan(x), self.scaler.restore(self.rng.uniform_like(x))
        if self.log_std is None:
            variance = None
        else:
            variance = np.square(np.exp(mg.raw(self.log_std)) * mg.raw(self.scaler.scale))
        with self.rng:
            return np.where(known, x, self.clusters.choose(x, variance, noise)), known

    def _checked(self, values: ArrayLike, missing: bool = False, fitting: bool = False) -> Array:
        """A user's rows as a checked (rows, n_visible) array, in [0, 1] for a Bernoulli output."""
        bounded = self.log_std is None
        return self._rows(values, self.n_visible, bounded, missing=missing, fitting=fitting)

    def _masked(self, x: ArrayLike, known: ArrayLike) -> Array:
        """Check the rows x and the mask `known`, and return x with NaN where the mask is false."""
        self._match_columns(x)
        x, known = as_numbers(mg.raw(x), "data", missing=True), as_numbers(mg.raw(known), "known")
        if known.shape not in (x.shape, x.shape[-1:]) or not np.isin(known, (0, 1)).all():
            raise ValueError(
                f"known must be a boolean mask of shape {x.shape[-1:]} or {x.shape}, "
                f"got {known.dtype} of shape {known.shape}"
            )
        rows = self._checked(np.where(known, x, 0))
        return np.where(devices.asarray(known, self.device), rows, np.nan)


def _check_size(*shape: int) -> None:
    """Refuse to allocate a result of this shape if it is too large."""
    if math.prod(map(int, shape)) > _MAX_RESULT_SIZE:
        raise ValueError(f"a result of shape {shape} is over the limit of 2³⁰ values: ask for less")


class DAE(DAENetwork, DenoisingModel):
    """A denoising autoencoder with tied weights: h = σ(x̃ Wᵀ + b₁), and the output a = h W + b₀.

    It learns P(x | x̃) for a corrupted row x̃, and samples by corrupting and denoising in turn
    (Berglund 2017, §2.4; Bengio's GSN talk, 2013).

    corruption: the process C(x̃ | x), in the data's units. By default it is salt-and-pepper noise
                with probability 0.4, or less below 128 columns. For a Gaussian output the default
                is Gaussian noise with half of each column's standard deviation.
    output:     "bernoulli" for rows in [0, 1], or "gaussian" for real numbers in any units.
    walkback:   the number of steps of the chain that `loss` trains on.
    """

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        corruption: Corruption | None = None,
        output: str = "bernoulli",
        walkback: int = 1,
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        super().__init__(n_visible, corruption, output, walkback, seed, device, dtype)
        self.encoder = self._layer(n_visible, n_hidden)

    def transform(self, data: ArrayLike) -> HostArray:
        """The hidden layer for uncorrupted rows: (rows, n_hidden)."""
        return self._report(lambda x: self._encode(self.scaler(x)), self._checked(data))

    def score_estimate(self, data: ArrayLike) -> HostArray:
        """Estimate the score ∂ log p(x) / ∂x at each row as (r(x) − x) / σ²: (rows, n_visible).

        r is `reconstruct`, and the corruption must be Gaussian, with standard deviation σ. For the
        optimal r this is exactly the score of the corrupted data's density, which approaches the
        data's own score as σ → 0.
        """
        noise = self.corruption
        if not (isinstance(noise, GaussianCorruption) and noise.std) or self.walkback > 1:
            raise ValueError("the score estimate needs Gaussian corruption and walkback=1")
        std = noise.std * (mg.raw(self.scaler.scale) if self.relative_noise else 1)
        rows = self._rows(data, self.n_visible)
        return self._report(lambda x: (self._reconstruct(x) - x) / std**2, rows)


class GSN(GSNNetwork, DenoisingModel):
    """A deep generative stochastic network (Bengio's GSN talk, 2013), trained by backprop.

    Its chain is wired like Gibbs sampling in a deep Boltzmann machine. A step updates the odd
    layers and then the even ones, which include the visible layer, number 0:

        hₗ = tanh(hₗ₋₁ Wₗᵀ + hₗ₊₁ Wₗ₊₁ + bₗ + η_in) + η_out,      a = h₁ W₁ + b₀

    Here h₀ is the corrupted input, the hidden layers start at 0, η is Gaussian noise, and a is
    the output that parametrises P(x | x̃).

    n_hidden:          the widths of the hidden layers, from the bottom.
    walkback:          the number of steps that `loss` trains on; by default twice the depth.
    pre_noise:         the standard deviation of η_in: by default 2, or less for a Bernoulli
                       output with under 128 columns.
    post_noise:        the standard deviation of η_out, with the same default.
    noisy_first_layer: whether h₁ has noise too. In the published model it has none.

    `corruption` and `output` are as for `DAE`.
    """

    def __init__(
        self,
        n_visible: int,
        n_hidden: Sequence[int],
        *,
        corruption: Corruption | None = None,
        output: str = "bernoulli",
        walkback: int | None = None,
        pre_noise: float | None = None,
        post_noise: float | None = None,
        noisy_first_layer: bool = False,
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        if np.ndim(n_hidden) != 1 or not len(n_hidden):
            raise ValueError(f"n_hidden must list the layers' widths, as in [500, 500]: {n_hidden}")
        walkback = 2 * len(n_hidden) if walkback is None else walkback
        super().__init__(n_visible, corruption, output, walkback, seed, device, dtype)
        default = 2 * math.sqrt(_noise_factor(n_visible)) if output == "bernoulli" else 2
        self.pre_noise = GaussianCorruption(default if pre_noise is None else pre_noise)
        self.post_noise = GaussianCorruption(default if post_noise is None else post_noise)
        self.noisy_first_layer = noisy_first_layer
        self.layers = nn.ModuleList([self._layer(*n) for n in pairwise([n_visible, *n_hidden])])

    def transform(self, data: ArrayLike) -> HostArray:
        """The top layer after one upward pass with no noise: (rows, n_hidden[-1])."""

        def upward(x: Array) -> Array:
            h = self.scaler(x)
            for layer in self.layers:
                h = np.tanh(layer(h))
            return h

        return self._report(upward, self._checked(data))
