"""The public class `Ladder`: options, defaults, input checks, `fit` and prediction.

Its encoder, decoder and cost are in ladder.py.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Self, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import devices
from minigrad.arrays.types import Array, HostArray, Raw
from minigrad.data.checks import as_numbers, check_labels, flatten
from minigrad.models.denoising import ladder_fast  # noqa: F401 (registers the fast passes)
from minigrad.models.denoising.corruption import GaussianCorruption
from minigrad.models.denoising.ladder import batch_axes, per_unit
from minigrad.models.denoising.ladder_layers import (
    ARCHITECTURES,
    Description,
    LadderNetwork,
    input_shape,
)
from minigrad.models.denoising.training import (
    PairedBatches,
    default_rate,
    full_batches,
    labelled_part,
)
from minigrad.models.model import FitOptions, Model, Recipe
from minigrad.models.scalers import Standardizer


class Ladder(Model):
    """A semi-supervised classifier (Berglund 2017, §2.4; Rasmus et al. 2015).

    The cost is the cross-entropy of a noisy encoder on labelled rows, plus Σ λₗ·mean (ẑₗ − zₗ)² on
    any rows, where zₗ is layer l of a clean encoder and ẑₗ is the decoder's estimate of it.

    sizes:        the input, then the layers; the last has one unit for each class. The input is a
                  number or (channels, height, width). A layer is a number of units, "pool", "mean"
                  or ("conv", filters, size, "valid" | "same" | "full"). Or the name of a published
                  network: "mlp", "conv-fc", "conv-small" or "conv-large".
    denoising:    λ for each entry of `sizes`, or "full" (1000, 10, then 0.1), "gamma" (the Γ-model:
                  1 at the top), "bottom" (5000 at the input) or "supervised" (all 0). By default
                  "full", with its first two values multiplied by √w, for the w below.
    noise:        the standard deviation of the input's Gaussian noise, in the data's units.
                  By default it depends on the number of columns and on each one's scale.
    hidden_noise: the same for the layers above the input: by default `noise`, or else 0.3.
    leak:         the rectifiers' slope below 0.
    output_gain:  whether the logits have a learned scale, γ.

    The published settings are for MNIST's pixels, so the model rescales the columns internally to
    the spread of those pixels. If both `denoising` and `noise` are given, it does not rescale.

    With w = min(columns / 784, 1), the default noise is 0.3·w^0.2 on the rescaled columns. The name
    of a published network sets only the layers: `examples/ladder.py` has the published λ, noise and
    schedule for each.

    Batch normalisation assumes that labelled and unlabelled rows come from one distribution, with
    the same shares of the classes. With very few labels the error depends on which rows have them.
    """

    def __init__(
        self,
        sizes: Sequence[Description] | str,
        *,
        denoising: str | Sequence[float] | None = None,
        noise: float | None = None,
        hidden_noise: float | None = None,
        leak: float = 0.0,
        output_gain: bool = True,
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        super().__init__(seed)
        if isinstance(sizes, str):
            if sizes not in ARCHITECTURES:
                raise ValueError(
                    f"unknown network {sizes!r}: give sizes or one of {list(ARCHITECTURES)}"
                )
            sizes = ARCHITECTURES[sizes]
        if len(sizes) < 2:
            raise ValueError(f"sizes needs the input and at least one layer, got {sizes!r}")
        shape = input_shape(sizes[0])
        self.rescales, self.relative_noise = noise is None or denoising is None, noise is None
        if hidden_noise is None:
            hidden_noise = 0.3 if noise is None else noise
        # Rows narrower than MNIST's are less redundant, so they get less noise and a smaller λ.
        width_ratio = min(math.prod(shape) / 784, 1)
        self.denoising = _cost_weights(denoising, len(sizes) - 1, width_ratio**0.5)
        self.input_corruption = GaussianCorruption(
            0.3 * width_ratio**0.2 if noise is None else noise
        )
        self.hidden_corruption = GaussianCorruption(hidden_noise)
        lowest = next((layer for layer, weight in enumerate(self.denoising) if weight), None)
        with self.rng:
            self.network = LadderNetwork(
                sizes, lowest=lowest, leak=leak, output_gain=output_gain, device=device, dtype=dtype
            )
        self.n_classes = self.network.shapes[-1][0]
        # A convolution treats all pixels alike, so images get one mean and one scale in all.
        self.scaler = Standardizer(shape[0] if len(shape) == 1 else 1, device, dtype)
        # The mean and variance that `predict` normalises each unit with, all layers concatenated.
        n_units = sum(shape[0] for shape in self.network.shapes[1:])
        self.unit_means = mg.zeros(n_units, dtype, device)
        self.unit_variances = mg.ones(n_units, dtype, device)

    def loss(
        self, batch: ArrayLike, labels: ArrayLike, unlabelled: ArrayLike | None = None
    ) -> Array:
        """The cross-entropy on `batch` and its `labels`, plus the denoising cost on `unlabelled`.

        Without `unlabelled`, the denoising cost is taken on `batch`. Each needs at least 2 rows.
        """
        labelled = self._batch(batch)
        if not any(self.denoising):  # there is no decoder
            noisy = self.network.encode(labelled, self._noise(labelled)[0])
            return nn.cross_entropy(noisy.logits, labels)
        x = self._batch(batch if unlabelled is None else unlabelled)
        labelled_noise, noise = self._noise(labelled, x)
        return self.network.cost(labelled, labels, labelled_noise, x, noise, self.denoising)

    def _noise(self, *batches: Array) -> list[list[Array]]:
        """Draw Gaussian noise. `result[i][l]` is for layer l of batch i, and has that shape."""
        normal = partial(self.rng.normal, dtype=self.dtype, device=self.device)
        std = self.input_corruption.std / (1 if self.relative_noise else mg.raw(self.scaler.scale))
        noise = [[std * normal(x.shape)] for x in batches]
        for rung, shape in zip(self.network.encoder, self.network.shapes[1:], strict=True):
            for draws, rows in zip(noise, map(len, batches), strict=True):
                # A convolution's output has the batch axis last in memory. Draw the noise in that
                # layout too, since adding arrays of different layouts is slow.
                batch_axis = 0 if rung.dense else len(shape)
                draw = cast(Raw, normal((*shape[:batch_axis], rows, *shape[batch_axis:])))
                draws.append(self.hidden_corruption.std * np.moveaxis(draw, batch_axis, 0))
        return noise

    def _zero_until_trained(self) -> Tensor:
        return cast(Tensor, self.network.encoder[-1].shift)

    def initialize(self, rows: Array, *labelled: Array) -> None:
        """Scale the columns to equal ranges, with MNIST's standard deviation of ¼ on average.

        Equal standard deviations would blow up columns that seldom vary, such as border pixels.
        """
        if self.rescales:
            columns = self.scaler.measure(rows)
            ranges = columns.high - columns.low
            ranges = np.where(ranges > 0, ranges, ranges.max())
            if ranges.any():
                spread = np.sqrt(np.mean(columns.variance / ranges**2))
                self.scaler.scale.edit()[...] = devices.asarray(4 * spread * ranges, self.device)

    def fit(self, data: ArrayLike, labels: ArrayLike, **options: Unpack[FitOptions]) -> Self:
        """Train by Adam on `data` and its class `labels`, in which −1 marks an unlabelled row.

        An epoch is one pass through all rows. Each step takes a batch of those for the denoising
        cost, and a batch of labelled rows for the cross-entropy.

        By default there are at least 20 epochs, and at least min(200 + 4·rows, 1500) updates. The
        learning rate is 3 over the largest fan-in, clipped to [0.002, 0.03], and falls to 0 over
        the last third of training.
        """
        rows, batch_size = self._checked(data, fitting=True), options.get("batch_size", 100)
        labels = check_labels(labels, len(rows), self.n_classes, allow_unlabelled=True)
        labelled = examples, _ = labelled_part(rows, labels)
        if min(len(examples), batch_size) < 2:
            raise ValueError(
                "batch normalisation needs at least 2 labelled rows and a batch_size of at least "
                f"2, got {len(examples)} and {batch_size}"
            )
        recipe = Recipe(
            lr=default_rate(self, 0.002),
            updates=min(200 + 4 * len(rows), 1500),
            schedule=optim.linear_decay(0.67),
            batches=partial(PairedBatches, rows, labelled),
            loss=lambda unlabelled, x, classes: self.loss(x, classes, unlabelled),
            before_use=partial(self._calibrate, examples, batch_size),
        )
        return self.fit_with(recipe, rows, *labelled, **options)

    def calibrate(self, data: ArrayLike, batch_size: int = 100) -> Self:
        """Measure the batch-normalisation statistics that `predict` uses, on `data`.

        They are each unit's mean and variance in the clean encoder, averaged over batches. `fit`
        measures them on the labelled rows. With a training loop of your own, call
        `initialize(rows)` before it to measure the columns' scale, and this method after it.
        """
        self._calibrate(self._checked(data), batch_size)
        return self

    def _calibrate(self, rows: Array, size: int) -> None:
        """`calibrate`, for rows that are checked already, in batches of `size`."""
        if min(size, len(rows)) < 2:
            raise ValueError("batch statistics need at least 2 rows at a time")
        # Shuffle, in case the rows are sorted by class. The fixed seed makes it repeatable.
        batches = full_batches(rows, size, math.ceil(len(rows) / size), mg.random.Generator(0))
        statistics = []
        with mg.no_grad():
            for indices in batches:
                clean = self.network.encode(self._batch(Tensor(rows[indices])))
                layers = [mg.raw(a) for a in clean.unnormalized[1:]]
                means = np.concatenate([a.mean(batch_axes(a)) for a in layers])
                variances = np.concatenate([a.var(batch_axes(a), ddof=1) for a in layers])
                statistics.append(np.stack([means, variances]))
        averages = np.stack(statistics).mean(axis=0)
        self.unit_means.edit()[...], self.unit_variances.edit()[...] = averages

    def forward(self, x: ArrayLike) -> Array:
        """The clean encoder's logits for x, of shape (rows, classes).

        It normalises with the stored statistics, so a row's result does not depend on other rows.
        """
        stored, end = [], 0
        for shape in map(per_unit, self.network.shapes[1:]):
            units = slice(end, end := end + shape[0])
            mean, variance = self.unit_means[units], self.unit_variances[units]
            stored.append((mean.reshape(shape), variance.reshape(shape)))
        self._match_columns(x)
        scaled = self.scaler(self._shaped(self.as_input(x)))
        return self.network.encode(scaled, stored=stored).logits

    def predict_proba(self, data: ArrayLike) -> HostArray:
        """The probability of each class, of shape (rows, classes)."""
        return self._report(lambda rows: mg.softmax(self(rows)), self._checked(data), rows=200)

    def predict(self, data: ArrayLike) -> HostArray:
        """The most probable class of each row."""
        return np.asarray(self.predict_proba(data).argmax(axis=1))

    def _shaped(self, x: Array) -> Array:
        """Reshape flat rows or images to (rows, *the input layer's shape), or raise an error."""
        shape = self.network.shapes[0]
        laid_out = len(shape) == 1 or x.ndim == 2 or x.shape[1:] in (shape, shape[1:])
        if not laid_out or math.prod(x.shape[1:]) != math.prod(shape):
            raise ValueError(f"each row must have the shape {shape}, but the data's is {x.shape}")
        return x.reshape(len(x), *shape)

    def _batch(self, x: ArrayLike) -> Array:
        """A training batch as a scaled tensor. Values are checked for arrays, not for tensors."""
        batch = self._shaped(self.as_input(x if isinstance(x, Tensor) else self._checked(x)))
        if len(batch) < 2:
            raise ValueError(f"batch normalisation needs at least 2 rows, got {len(batch)}")
        return self.scaler(batch)

    def _checked(self, x: ArrayLike, fitting: bool = False) -> Array:
        """A user's rows or images, checked, in the input layer's shape, on the model's device."""
        self._match_columns(x, fitting=fitting)
        x = as_numbers(mg.raw(x), "data")
        if x.ndim > 2:
            self._shaped(x)  # refuses, say, images with their channels last
        width = math.prod(self.network.shapes[0])
        return self._shaped(self._rows(flatten(x), width, fitting=fitting))


def _cost_weights(
    denoising: str | Sequence[float] | None, n_layers: int, factor: float
) -> list[float]:
    """λ for the input and each layer above it. `factor` scales the default's first two values."""
    if denoising is None:
        return [1000.0 * factor, 10.0 * factor, *[0.1] * (n_layers - 1)]
    named = {
        "full": [1000.0, 10.0, *[0.1] * (n_layers - 1)],
        "gamma": [*[0.0] * n_layers, 1.0],
        "bottom": [5000.0, *[0.0] * n_layers],
        "supervised": [0.0] * (n_layers + 1),
    }
    weights = named.get(denoising, []) if isinstance(denoising, str) else denoising
    if np.shape(weights) != (n_layers + 1,) or not all(0 <= w < math.inf for w in weights):
        raise ValueError(
            f"denoising must be one of {list(named)}, or a weight of 0 or more for each of the "
            f"{n_layers + 1} entries of sizes, not {denoising!r}"
        )
    return [float(weight) for weight in weights]
