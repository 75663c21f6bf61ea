"""A classifier whose nonlinearities are transformed so that SGD acts more like natural gradient."""

import itertools
import math
from collections.abc import Sequence
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, HostArray
from minigrad.data import check_counts, check_labels
from minigrad.models.model import FitOptions, Model, Recipe
from minigrad.models.scalers import InputScaler


class TransformedTanh(nn.Module):
    """γ·(tanh a + α·a + β), which for γ = 1 is Eq. 3.43 of Berglund (2017).

    Each unit has its own α, β and γ. `TransformedMLP.reparametrize` sets them, not a gradient.
    """

    def __init__(self, units: int, device: str | None = None, dtype: DTypeLike = np.float32):
        self.alpha, self.beta = mg.zeros(units, dtype, device), mg.zeros(units, dtype, device)
        self.gamma = mg.ones(units, dtype, device)

    def forward(self, a: Array) -> Array:
        tanh: Array = np.tanh(a)
        return self.gamma * (tanh + self.alpha * a + self.beta)


class TransformedMLP(Model):
    """A tanh network with shortcuts from every layer to every later one (Berglund 2017, §3.3.1).

    `sizes` runs from the inputs to the classes. Layer m computes aₘ = bₘ + Σₖ Wₘₖ yₖ over all
    k < m, and yₘ = γ(tanh aₘ + α·aₘ + β). `reparametrize` sets α and β so that each unit's
    mean output and mean slope are 0, which removes most of the correlation between the weights'
    gradients. It changes the shortcuts and biases to compensate, so the outputs stay the same.

    `rescale` also sets γ, to bring outputs and slopes toward unit size. `transformed=False` is the
    plain MLP, with no shortcuts; from the same seed it starts as the same function.

    The first `fit` standardises the columns of a raw table. `input_noise` is the standard deviation
    of Gaussian noise on the training inputs, in the data's units. With it, all columns share one
    scale, since magnifying a column of small variance would magnify its noise too.

    The transformed network trains faster because it tolerates a larger learning rate, twice the
    plain network's or more. The gain is greatest with large batches and input noise, and slight
    when memorising a small data set.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        transformed: bool = True,
        rescale: bool = False,
        input_noise: float = 0.0,
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        if len(sizes) < 2:
            raise ValueError(f"sizes must run from inputs to classes, got {sizes}")
        check_counts(**{f"sizes[{i}]": size for i, size in enumerate(sizes)})
        if not input_noise >= 0:
            raise ValueError(f"input_noise must not be negative, got {input_noise}")
        super().__init__(seed)
        self.sizes, self.input_noise = [int(size) for size in sizes], input_noise
        self.transformed, self.rescale = transformed, rescale
        self.scaler = InputScaler(sizes[0], device, dtype)
        self.input_mean = mg.zeros(sizes[0], dtype, device)
        self.units = nn.ModuleList([TransformedTanh(size, device, dtype) for size in sizes[1:-1]])
        self.layers = nn.ModuleList()  # layers[m − 1][n] is the map into m that skips n layers
        with self.rng:
            for n_in, n_out in itertools.pairwise(sizes):
                adjacent = nn.Linear(n_in, n_out, device=device, dtype=dtype)
                nn.init.xavier_uniform_(adjacent.weight)
                adjacent.bias = nn.Parameter(mg.random.uniform(n_out, dtype, device) - 0.5)
                self.layers.append(nn.ModuleList([adjacent]))
            for m, maps in enumerate(self.layers if transformed else []):
                for n_in in reversed(sizes[:m]):
                    maps.append(nn.Linear(n_in, sizes[m + 1], False, device, dtype))
                    nn.init.zeros_(maps[-1].weight)
        # `initialize` compares with this, to tell whether the network has been trained.
        self._first_bias = self.layers[-1][0].bias.numpy().astype(np.float64)

    def _weight(self, m: int, k: int) -> Array:
        """Wₘₖ, from layer k to layer m, as an array to change in place. Layer 0 is the input."""
        weight: Tensor = self.layers[m - 1][m - 1 - k].weight
        return weight.edit()

    def _bias(self, m: int) -> Array:
        """bₘ, the bias of layer m, as an array to change in place."""
        bias: Tensor = self.layers[m - 1][0].bias
        return bias.edit()

    def _preactivations(self, x: Array) -> list[Array]:
        """Return [a₁, a₂, …], each (rows, units), for the inputs x. The last holds the logits."""
        x = self.scaler(x)
        outputs, preactivations = [x - self.input_mean if self.transformed else x], []
        for maps, unit in itertools.zip_longest(self.layers, self.units):
            first, *rest = (linear(y) for linear, y in zip(maps, outputs[::-1], strict=False))
            preactivations.append(sum(rest, first))
            if unit is not None:
                outputs.append(
                    unit(preactivations[-1]) if self.transformed else np.tanh(preactivations[-1])
                )
        return preactivations

    def forward(self, x: ArrayLike) -> Array:
        """Logits, of shape (rows, classes), with no noise."""
        self._match_columns(x)
        return self._preactivations(self.as_input(x))[-1]

    def loss(self, batch: ArrayLike, labels: ArrayLike) -> Array:
        """The mean cross-entropy, with Gaussian noise on the inputs in training mode."""
        batch = self.as_input(
            batch if isinstance(batch, Tensor) else self._rows(batch, self.sizes[0])
        )
        if self.training and self.input_noise:
            batch = batch + Tensor(self.input_noise * self.rng.normal_like(batch))
        return nn.cross_entropy(self(batch), labels)

    def initialize(self, data: ArrayLike, labels: ArrayLike | None = None) -> None:
        """Fit the input scaler to `data`, unless the weights were already trained without it."""
        if np.allclose(self.layers[-1][0].bias.numpy(), self._first_bias, rtol=0, atol=1e-7):
            rows = self._rows(data, self.sizes[0], fitting=True)
            self.scaler.adapt(rows, stretch=not self.input_noise)

    def reparametrize(self, data: ArrayLike) -> None:
        """Set the input's mean, α, β and, with `rescale`, γ from `data`. The logits do not change.

        A layer with a frozen parameter cannot compensate, so the units below it stay as they are.
        """
        if not self.transformed:
            raise ValueError("a plain MLP has no shortcuts to compensate with")
        self._reparametrize(self._rows(data, self.sizes[0]))

    def _reparametrize(self, x: Array) -> None:
        """`reparametrize`, for a raw array x that has already been checked."""
        with mg.no_grad():
            preactivations = [mg.raw(a) for a in self._preactivations(Tensor(x))]
        n_layers, mean = len(self.sizes), self.scaler(x).mean(axis=0)
        trainable = [all(p.requires_grad for p in maps.parameters()) for maps in self.layers]
        if all(trainable):  # centre the input, and let every layer's bias absorb the shift
            for m in range(1, n_layers):
                self._bias(m)[...] += self._weight(m, 0) @ (mean - mg.raw(self.input_mean))
            self.input_mean.edit()[...] = mean

        # The compensation keeps every preactivation a as it is, so one forward pass is enough.
        for layer, (unit, a) in enumerate(zip(self.units, preactivations, strict=False), start=1):
            if not all(trainable[layer:]):
                continue
            tanh = np.tanh(a)
            slope = 1 - tanh * tanh
            alpha = -slope.mean(axis=0)  # makes the mean slope 0
            curve = tanh + alpha * a
            beta = -curve.mean(axis=0)  # makes the mean output 0
            gamma = mg.raw(unit.gamma)
            if self.rescale:  # make std(output)·std(slope) about 1
                gamma = (curve.var(axis=0) * slope.var(axis=0) + 1e-4) ** -0.25

            # The unit's output falls by γ(Δα·a + Δβ), where Δ is the old value minus the new. Since
            # a is affine in the outputs of the layers below, each later layer can add that back
            # through its bias and its shortcuts from those layers.
            lost_slope = mg.raw(unit.gamma) * (mg.raw(unit.alpha) - alpha)
            lost_offset = mg.raw(unit.gamma) * (mg.raw(unit.beta) - beta)
            lost_offset += lost_slope * self._bias(layer)
            for m in range(layer + 1, n_layers):
                outgoing = self._weight(m, layer)
                for k in range(layer):
                    through = (outgoing * lost_slope) @ self._weight(layer, k)
                    self._weight(m, k)[...] += through
                self._bias(m)[...] += outgoing @ lost_offset
                outgoing *= mg.raw(unit.gamma) / gamma  # undo the change in γ
            unit.alpha.edit()[...], unit.beta.edit()[...] = alpha, beta
            unit.gamma.edit()[...] = gamma

    def fit(
        self,
        data: ArrayLike,
        labels: ArrayLike,
        *,
        momentum: float | None = None,
        refresh: int = 100,
        **options: Unpack[FitOptions],
    ) -> Self:
        """Train by SGD, with `momentum` 0.9. A shortcut that skips n layers learns at lr / 2ⁿ.

        By default `lr` is 0.2, or 0.02 with `rescale`, whose γ can magnify a unit tenfold. Training
        runs for 20 epochs, or more if needed to make 500 updates. The network is reparametrized on
        up to 1,000 evenly spaced rows, before the first step and then every `refresh` steps.
        """
        check_counts(refresh=refresh)
        if momentum is not None and options.get("optimizer") is not None:
            raise ValueError("momentum is for the model's own optimiser: set it in yours")
        x = self._rows(data, self.sizes[0], fitting=True)
        y = check_labels(labels, len(x), self.sizes[-1])
        sample, self.steps = x[:: math.ceil(len(x) / 1000)].copy(), 0

        def sgd(lr: float) -> optim.Optimizer:
            groups = [
                {"params": linear.parameters(), "lr": lr / 2**skipped}
                for maps in self.layers
                for skipped, linear in enumerate(maps)
            ]
            return optim.SGD(groups, lr=lr, momentum=0.9 if momentum is None else momentum)

        def reparametrize_when_due(done: float) -> None:
            if self.transformed and self.steps % refresh == 0:
                self._reparametrize(sample)
            self.steps += 1

        recipe = Recipe(
            lr=0.02 if self.rescale else 0.2,
            updates=500,
            schedule=None,
            optimizer=sgd,
            on_progress=reparametrize_when_due,
            settings={"refresh": refresh},
        )
        return self.fit_with(recipe, x, y, **options)

    def predict_proba(self, data: ArrayLike) -> HostArray:
        """The probability of each class, of shape (rows, classes)."""
        return self._report(lambda x: mg.softmax(self(x)), self._rows(data, self.sizes[0]))

    def predict(self, data: ArrayLike) -> HostArray:
        """The most probable class of each row."""
        classes: HostArray = self.predict_proba(data).argmax(axis=1)
        return classes
