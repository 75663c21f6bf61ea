"""The Ladder network: a classifier that also learns from unlabelled rows, by denoising.

`LadderNetwork` is the encoder and the decoder (Berglund 2017, Figure 2.5), which Tagger uses too.
`Ladder.loss` is the cost. The decoder's function of one unit is in `combinator.py`.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import devices
from minigrad.arrays.types import Array, HostArray, Raw
from minigrad.data.checks import as_numbers, check_labels, flatten
from minigrad.models.denoising.combinator import (
    EPS,
    Combinator,
    batch_axes,
    denoising_cost,
    per_unit,
)
from minigrad.models.denoising.corruption import GaussianCorruption
from minigrad.models.denoising.ladder_layers import (
    ARCHITECTURES,
    ChannelMean,
    Description,
    Rung,
    input_shape,
    is_count,
    plan,
)
from minigrad.models.denoising.paired_batches import PairedBatches, full_batches, labelled_part
from minigrad.models.denoising.rates import default_rate
from minigrad.models.model import FitOptions, Model, Recipe
from minigrad.models.scalers import Standardizer


class Pass(NamedTuple):
    """One trip up the encoder. Both lists have an entry for each layer, the input first."""

    before: list[Array]  # W h, before normalisation
    z: list[Array]  # normalised and, in a corrupted pass, with noise
    logits: Array


class LadderNetwork(nn.Module):
    """`sizes` is the input's size and then the layers, as in `ladder_layers`.

    The decoder reaches down to layer `lowest`; with None there is no decoder. The rectifiers have
    slope `leak` below 0, and the top layer is a softmax.
    """

    def __init__(
        self,
        sizes: Sequence[Description],
        *,
        lowest: int | None = 0,
        norm: str = "batch",
        leak: float = 0.0,
        output_gain: bool = True,
        bounded: bool = False,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        if norm not in ("batch", "layer"):
            raise ValueError(f'norm must be "batch" or "layer", not {norm!r}')
        self.norm, self.leak, self.shapes = norm, leak, [input_shape(sizes[0])]
        # The encoder is drawn first, so that a seed gives the same one whatever the decoder.
        self.encoder, ways_down = nn.ModuleList(), []
        for n, description in enumerate(sizes[1:], start=1):
            shape, up, down = plan(description, self.shapes[-1], device, dtype)
            top, units = n == len(sizes) - 1, per_unit(shape)
            # Pooling has no φ, and so no β. Before a rectifier and N, γ would change nothing.
            has_shift, has_gain = top or description not in ("pool", "mean"), top and output_gain
            shift = nn.Parameter(mg.zeros(units, dtype, device)) if has_shift else None
            gain = nn.Parameter(mg.ones(units, dtype, device)) if has_gain else None
            self.encoder.append(Rung(up(), shift, gain, is_count(description)))
            self.shapes.append(shape)
            ways_down.append(down)
        if len(self.shapes[-1]) != 1:
            raise ValueError(f'the top layer must be a number of units or "mean", not {sizes[-1]}')
        # By layer number: decoder[l] maps layer l + 1 down to layer l.
        decoded = range(len(sizes) if lowest is None else lowest, len(sizes))
        self.decoder = nn.ModuleDict({str(n): ways_down[n]() for n in decoded[:-1]})
        self.combinators = nn.ModuleDict(
            {str(n): Combinator(self.shapes[n], bounded, device, dtype) for n in decoded}
        )

    def normalize(self, x: Array) -> Array:
        """N: mean 0 and variance 1 (Eq. 2.29), for each unit ("batch") or each row ("layer")."""
        axes = batch_axes(x) if self.norm == "batch" else tuple(range(1, x.ndim))
        return nn.standardize(x, axes, EPS)

    def encode(
        self, x: Array, noise: Sequence[Array] = (), stored: Sequence[tuple[Array, Array]] = ()
    ) -> Pass:
        """z = N(W h) + noise, then h = φ(γ·(z + β)), for each layer (Eqs. 2.27 and 2.28).

        A corrupted pass has `noise` for the input and for each layer. N uses the batch's
        statistics, unless each layer's mean and variance are `stored`.
        """
        h = x + noise[0] if noise else x
        before, z = [x], [h]
        for n, rung in enumerate(self.encoder):
            before.append(rung(h))
            if stored:
                mean, variance = stored[n]
                h = (before[-1] - mean) / np.sqrt(variance + EPS)
            else:
                h = self.normalize(before[-1])
            if noise:
                h = h + noise[n + 1]
            z.append(h)
            if rung.shift is not None:
                h = h + rung.shift
                if n < len(self.encoder) - 1:  # the top's φ, a softmax, is left to the caller
                    h = nn.leaky_relu(h, self.leak) if self.leak else mg.relu(h)
            if rung.gain is not None:
                h = h * rung.gain
        return Pass(before, z, h)

    def decode(self, noisy: Pass) -> dict[int, Array]:
        """ẑ = g(z̃, u) by layer, where u = N(V ẑ) comes from the layer above."""
        denoised: dict[int, Array] = {}
        above = mg.softmax(noisy.logits)
        for layer in reversed(list(map(int, self.combinators))):
            if denoised:
                above = self.decoder[str(layer)](denoised[layer + 1])
            u = self.normalize(above.reshape(noisy.z[layer].shape))
            denoised[layer] = self.combinators[str(layer)](noisy.z[layer], u)
        return denoised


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
                  "full", with the first two times √(width / 784).
    noise:        the standard deviation of the input's Gaussian noise, in the data's units.
                  By default it follows the data's width and each column's scale.
    hidden_noise: the same for the layers above the input: by default `noise`, or else 0.3.
    leak:         the rectifiers' slope below 0.
    output_gain:  whether the logits have a learned scale, γ.

    The published settings are for MNIST's pixels, so the columns are brought to their spread
    inside the model. If both `denoising` and `noise` are given, the data is taken as it is.

    With w = min(columns / 784, 1), the default noise is 0.3·w^0.2 on that scale. A name sets only
    the layers: `examples/ladder.py` has the published λ, noise and schedule for each.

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
        # Fewer columns than MNIST's have less redundancy: they bear less noise, and teach less.
        narrowness = min(math.prod(shape) / 784, 1)
        self.denoising = _cost_weights(denoising, len(sizes) - 1, narrowness**0.5)
        self.input_corruption = GaussianCorruption(
            0.3 * narrowness**0.2 if noise is None else noise
        )
        self.hidden_corruption = GaussianCorruption(hidden_noise)
        lowest = next((layer for layer, weight in enumerate(self.denoising) if weight), None)
        with self.rng:
            self.network = LadderNetwork(
                sizes, lowest=lowest, leak=leak, output_gain=output_gain, device=device, dtype=dtype
            )
        self.n_classes = self.network.shapes[-1][0]
        # A convolution needs all pixels to be treated alike, so images count as one column.
        self.scaler = Standardizer(shape[0] if len(shape) == 1 else 1, device, dtype)
        # The statistics that `predict` normalises with, for all layers end to end.
        n_units = sum(shape[0] for shape in self.network.shapes[1:])
        self.unit_means = mg.zeros(n_units, dtype, device)
        self.unit_variances = mg.ones(n_units, dtype, device)

    def loss(
        self, batch: ArrayLike, labels: ArrayLike, unlabelled: ArrayLike | None = None
    ) -> Array:
        """The cost of a labelled batch and of `unlabelled` rows, by default the same ones."""
        encode, labelled = self.network.encode, self._batch(batch)
        if not any(self.denoising):
            return nn.cross_entropy(encode(labelled, self._noise(labelled)[0]).logits, labels)
        x = self._batch(batch if unlabelled is None else unlabelled)
        labelled_noise, noise = self._noise(labelled, x)
        supervised = nn.cross_entropy(encode(labelled, labelled_noise).logits, labels)
        noisy, clean = encode(x, noise), encode(x)
        costs = []
        for layer, denoised in self.network.decode(noisy).items():
            if weight := self.denoising[layer]:
                error = denoising_cost if layer else nn.mse_loss  # the input is not normalised
                costs.append(weight * error(denoised, self._target(clean, layer)))
        parts = {"supervised": supervised, "denoising": sum(costs[1:], costs[0])}
        return optim.sum_parts(**cast(dict[str, Tensor], parts))

    def _target(self, clean: Pass, layer: int) -> Array:
        """What the decoder must reproduce: a clean layer, on its scale before normalisation.

        A mean over the image varies far less than other layers do, so the authors multiply it by
        √3 and the image's width. The encoder normalises that away, and only this cost sees it.
        """
        if layer and isinstance(self.network.encoder[layer - 1].up, ChannelMean):
            return clean.before[layer] * (math.sqrt(3) * self.network.shapes[layer - 1][-1])
        return clean.before[layer]

    def _noise(self, *batches: Array) -> list[list[Array]]:
        """For each batch, Gaussian noise for the input and for every layer."""
        normal = partial(self.rng.normal, dtype=self.dtype, device=self.device)
        std = self.input_corruption.std / (1 if self.relative_noise else mg.raw(self.scaler.scale))
        noise = [[std * normal(x.shape)] for x in batches]
        for rung, shape in zip(self.network.encoder, self.network.shapes[1:], strict=True):
            for draws, rows in zip(noise, map(len, batches), strict=True):
                # Convolutions keep the batch last in memory, and adding across layouts is slow.
                batch_axis = 0 if rung.dense else len(shape)
                draw = cast(Raw, normal((*shape[:batch_axis], rows, *shape[batch_axis:])))
                draws.append(self.hidden_corruption.std * np.moveaxis(draw, batch_axis, 0))
        return noise

    def _zero_until_trained(self) -> Tensor:
        return cast(Tensor, self.network.encoder[-1].shift)

    def initialize(self, rows: Array, *labelled: Array) -> None:
        """Give the columns equal ranges, and on average MNIST's standard deviation of ¼.

        Equal deviations would blow up the columns that seldom vary, such as a border's pixels.
        """
        if self.rescales:
            columns = self.scaler.measure(rows)
            ranges = columns.high - columns.low
            ranges = np.where(ranges > 0, ranges, ranges.max())
            if ranges.any():
                spread = np.sqrt(np.mean(columns.variance / ranges**2))
                self.scaler.scale.edit()[...] = devices.asarray(4 * spread * ranges, self.device)

    def fit(self, data: ArrayLike, labels: ArrayLike, **options: Unpack[FitOptions]) -> Self:
        """Train with Adam. A label of −1 marks an unlabelled row.

        An epoch is one round through all rows. Each step also takes a batch of labelled ones.

        By default there are at least 20 epochs, and enough for 200 updates and 4 more for each row,
        up to 1,500. The rate is 3 over the largest fan-in, kept between 0.002 and 0.03, and falls
        to 0 over the last third.
        """
        rows, batch_size = self._images(data, fitting=True), options.get("batch_size", 100)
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
        """Store the clean encoder's mean batch statistics on `data`, for `predict` to use.

        `fit` does this on the labelled rows. Call it after a training loop of your own.

        Before such a loop, `initialize(rows)` measures the columns' scale.
        """
        self._calibrate(self._images(data), batch_size)
        return self

    def _calibrate(self, rows: Array, size: int) -> None:
        if min(size, len(rows)) < 2:
            raise ValueError("batch statistics need at least 2 rows at a time")
        # Shuffled, in case the rows are sorted by class, and always in the same way.
        batches = full_batches(rows, size, math.ceil(len(rows) / size), mg.random.Generator(0))
        found = []
        with mg.no_grad():
            for numbers in batches:
                clean = self.network.encode(self._batch(Tensor(rows[numbers])))
                layers = [mg.raw(a) for a in clean.before[1:]]
                means = np.concatenate([a.mean(batch_axes(a)) for a in layers])
                variances = np.concatenate([a.var(batch_axes(a), ddof=1) for a in layers])
                found.append(np.stack([means, variances]))
        self.unit_means.edit()[...], self.unit_variances.edit()[...] = np.stack(found).mean(axis=0)

    def forward(self, x: ArrayLike) -> Array:
        """The clean encoder's logits. It uses the stored statistics, so rows are independent."""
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
        return self._report(lambda rows: mg.softmax(self(rows)), self._images(data), rows=200)

    def predict(self, data: ArrayLike) -> HostArray:
        """The most probable class of each row."""
        return np.asarray(self.predict_proba(data).argmax(axis=1))

    def _shaped(self, x: Array) -> Array:
        """Flat rows or images, in the shape of the input layer."""
        shape = self.network.shapes[0]
        laid_out = len(shape) == 1 or x.ndim == 2 or x.shape[1:] in (shape, shape[1:])
        if not laid_out or math.prod(x.shape[1:]) != math.prod(shape):
            raise ValueError(f"each row must have the shape {shape}, but the data's is {x.shape}")
        return x.reshape(len(x), *shape)

    def _batch(self, x: ArrayLike) -> Array:
        batch = self._shaped(self.as_input(x if isinstance(x, Tensor) else self._images(x)))
        if len(batch) < 2:
            raise ValueError(f"batch normalisation needs at least 2 rows, got {len(batch)}")
        return self.scaler(batch)

    def _images(self, x: ArrayLike, fitting: bool = False) -> Array:
        """A user's rows or images, checked, on the model's device."""
        self._match_columns(x, fitting=fitting)
        x = as_numbers(mg.raw(x), "data")
        if x.ndim > 2:
            self._shaped(x)  # refuses, say, images with their channels last
        width = math.prod(self.network.shapes[0])
        return self._shaped(self._rows(flatten(x), width, fitting=fitting))


def _cost_weights(
    denoising: str | Sequence[float] | None, n_layers: int, share: float
) -> list[float]:
    """λ for the input and for each layer above it. The default has a `share` of the first two."""
    if denoising is None:
        return [1000.0 * share, 10.0 * share, *[0.1] * (n_layers - 1)]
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
