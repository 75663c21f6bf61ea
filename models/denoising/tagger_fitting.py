"""The public class `Tagger`: options, starting values, input checks, `fit` and prediction.

Its iterations, mixtures and costs are in tagger.py.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Self, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, HostArray
from minigrad.data import check_counts
from minigrad.data.checks import as_numbers, flatten
from minigrad.data.rows import blocks, column_statistics
from minigrad.models.denoising.evaluation import check_label_sets
from minigrad.models.denoising.ladder_layers import LadderNetwork, dense, is_count
from minigrad.models.denoising.tagger import (
    Beliefs,
    BernoulliMixture,
    GaussianMixture,
    TaggerNetwork,
    class_scores,
)
from minigrad.models.denoising.training import PairedBatches, default_rate, labelled_part
from minigrad.models.model import FitOptions, Model, Recipe
from minigrad.models.scalers import Standardizer


class Tagger(TaggerNetwork, Model):
    """Splits its input into objects, by iterative amortised grouping (Berglund 2017, §2.5).

    Each group keeps a reconstruction z and a mask m. One Ladder network, shared by all groups and
    iterations, improves them from [z, δz, m, L(m)], where the hints δz and L(m) compare them with
    a corrupted input. It is trained only to denoise, which is easiest with one object per group.
    The original paper is Greff et al. (2016).

    sizes:      the input's width, then that of the Ladder's bottom layer, then its other layers.
                Data is rows of the input's width, or a stack of images of that many values each.
    output:     "bernoulli" for data of 0s and 1s, or "gaussian" for real numbers.
    noise:      the probability that a bit is flipped, or the Gaussian noise's standard deviation s.
                By default it is 0.2, and real data that lies outside [0, 1] is rescaled into it.
    norm:       "layer" normalisation, or "batch" as in the dissertation. Batch statistics are used
                in testing too, so a result then depends on the other rows in its batch of 100.
    foreground: for binary data whose objects are 1s on a background of 0s. Each z's logit is added
                to its mask's, so a group claims the elements that it expects to be 1. It is not in
                the paper. Without it, groups take far longer to stand for objects, not regions.
                It is the default for binary data, with 0s as the objects if over 60% are 1s.
    n_classes:  adds a class head: a top layer in which each group names a class, or "no object".
    head_start: the standard deviation of a random offset that each group adds to all logits of its
                first mask. By default it is 2 for real numbers and 0, as in the paper, for binary
                data. Without an offset, the groups of a small network all learn the same picture.
    mask_noise: the standard deviation of the first masks' logits, 1 in the paper. Without
                `foreground`, 3 makes the groups separate sooner, at a higher denoising cost.

    A step costs `n_groups` × `n_iterations` passes through the network, and labels double that.

    Differences from the authors' code: the inputs are centred; L(m) is doubled, and uses the
    variance v + s², where v is the Gaussian mixture's variance; a binary z goes in as a
    probability; v is learned as a logarithm; and the starting values differ.
    """

    _setting_buffers = ("head_start", "mask_noise")

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        output: str = "bernoulli",
        noise: float | None = None,
        n_groups: int = 4,
        n_iterations: int = 3,
        norm: str = "layer",
        foreground: bool | None = None,
        n_classes: int | None = None,
        head_start: float | None = None,
        mask_noise: float = 1.0,
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        super().__init__(seed)
        if len(sizes) < 3 or not all(map(is_count, sizes)):
            raise ValueError(f"sizes needs the input's width and 2 or more others, got {sizes!r}")
        if output not in ("bernoulli", "gaussian"):
            raise ValueError(f'output must be "bernoulli" or "gaussian", not {output!r}')
        if foreground and output != "bernoulli":
            raise ValueError('foreground=True is for binary data: it needs output="bernoulli"')
        check_counts(n_groups=n_groups, n_iterations=n_iterations)
        if n_classes is not None:
            check_counts(n_classes=n_classes)
        binary = output == "bernoulli"
        head_start = (0 if binary else 2) if head_start is None else head_start
        if not 0 <= head_start < math.inf:
            raise ValueError(f"head_start must be 0 or more, got {head_start}")
        if not 0 < mask_noise < math.inf:
            raise ValueError(f"mask_noise must be above 0, or no group differs: got {mask_noise}")
        # Whether `initialize` may invert binary data, or rescale real numbers to [0, 1].
        self.follows_data = foreground is None if binary else noise is None
        noise = 0.2 if noise is None else noise
        if binary and not 0 < noise < 0.5:
            raise ValueError(f"for binary data, noise must lie between 0 and 0.5, got {noise}")
        foreground = binary if foreground is None else foreground
        self.sizes, self.output, self.noise = [int(n) for n in sizes], output, float(noise)
        self.n_groups, self.n_iterations = n_groups, n_iterations
        self.foreground, self.n_classes = foreground, n_classes
        self.mask_noise = mg.full((), mask_noise, dtype, device)
        self.data_mean = mg.full((), 0.5, dtype, device)  # where every z starts; `fit` measures it
        self.scaler = Standardizer(1, device, dtype)
        self.head_start = mg.full((), head_start, dtype, device)
        self.heat = 0.0  # scales the floor on the variance v, from 1 down to 0: see `_anneal`

        n_visible, bottom = self.sizes[:2]
        self.mixture = BernoulliMixture(noise) if binary else GaussianMixture(noise, device, dtype)
        layers = self.sizes[1:] + ([n_classes + 1] if n_classes else [])
        with self.rng:
            self.read = dense(4 * n_visible, bottom, device, dtype)
            self.network = LadderNetwork(
                layers, norm=norm, bounded=not binary, device=device, dtype=dtype
            )
            self.write_z = dense(bottom, n_visible, device, dtype)
            self.write_mask = dense(bottom, n_visible, device, dtype)
        self.read_bias = nn.Parameter(mg.zeros(bottom, dtype, device))
        # A Ladder's decoder starts with the output 0. Normalising that gives a first gradient so
        # large that Adam's steps stay tiny for thousands of updates. So υ, the weight of the
        # lateral connection, starts at 1 for binary data, and otherwise at σ(0) = ½.
        for combinator in self.network.combinators.values():
            combinator.weight.edit()[4] = binary  # the constant term of υ
        # Binary reconstructions start mostly at 0, and real ones near ½.
        gain, bias = (2, -2 if foreground else -1.5) if binary else (0.25, 0.5)
        self.z_gain = nn.Parameter(mg.full(n_visible, gain, dtype, device))
        self.z_bias = nn.Parameter(mg.full(n_visible, bias, dtype, device))
        self.mask_gain = nn.Parameter(mg.ones((), dtype, device))

    def loss(self, batch: ArrayLike) -> Array:
        """The denoising cost, −log q(x | x̃), as a mean over elements, rows and iterations."""
        cost = self._denoising_cost(self._batch(batch))
        # log |scale| is the log-Jacobian of the scaling, which gives the cost in the data's units.
        return cost + np.log(abs(mg.raw(self.scaler.scale)[0]))

    def class_loss(self, batch: ArrayLike, labels: ArrayLike) -> Array:
        """The last iteration's cross-entropy on corrupted rows, as a mean over rows and objects.

        `labels` is (rows, objects), with the class of each object in a row.
        """
        x = self._batch(batch)
        if not isinstance(labels, Tensor):
            labels = check_label_sets(labels, len(x), self._n_classes(), allow_unlabelled=False)
            labels = mg.tensor(labels, device=self.device)
        self._n_classes()  # raises an error if there is no class head
        return self._class_cost(x, labels.reshape(len(x), -1))

    def _zero_until_trained(self) -> Tensor:
        return self.read_bias

    def initialize(self, rows: Array, *labelled: Array) -> None:
        """Measure the data's scaling, and start the reconstructions z at the data's mean.

        By default, binary data that is mostly 1s is inverted, and real data is rescaled into
        [0, 1]. For real data, the spread of z also starts at ¾ of the data's standard deviation.
        """
        _, mean, variance, low, high = (a.item() for a in column_statistics(mg.raw(rows), 1))
        if self.follows_data and self.foreground and mean > 0.6:
            self.scaler.mean.edit()[...], self.scaler.scale.edit()[...] = 1, -1
        elif self.follows_data and (low < 0 or high > 1) and low < high:
            self.scaler.mean.edit()[...], self.scaler.scale.edit()[...] = low, high - low
        self.data_mean.edit()[...] = self.scaler(cast(Array, mean))[0]
        if self.output == "gaussian" and low < high:
            self.z_bias.edit()[...] = mg.raw(self.data_mean)
            self.z_gain.edit()[...] = 0.75 * variance**0.5 / mg.raw(self.scaler.scale)
            self.heat = 1.0

    def _anneal(self, data_variance: Callable[[], float], done: float) -> None:
        """Keep the Gaussian mixture's variance v above a floor, during the first `fit` only.

        The floor falls from ⅔ of the data's variance to 0 as `done`, the fraction of training, goes
        from 0 to 1. Without it, v drops within a few hundred steps. Groups then lower the cost by
        lying just above and just below each element, and never come to differ by whole objects.
        """
        self.heat = min(self.heat, 1 - done)
        if self.heat and isinstance(self.mixture, GaussianMixture):
            floor = self.heat * 2 / 3 * data_variance() / mg.raw(self.scaler.scale)[0] ** 2
            log_variance = self.mixture.log_variance
            if log_variance.requires_grad:
                log_variance.edit()[...] = np.maximum(mg.raw(log_variance), np.log(floor))

    def fit(
        self,
        data: ArrayLike,
        labels: ArrayLike | None = None,
        *,
        class_weight: float = 0.1,
        **options: Unpack[FitOptions],
    ) -> Self:
        """Train by Adam on `loss`. With `labels`, each step adds `class_weight` × `class_loss`.

        `labels` is (rows,) with one class per row, or (rows, objects). −1 marks an unlabelled row.

        By default there are at least 10 epochs and 600 updates. The learning rate is 3 over the
        largest fan-in, clipped to [0.001, 0.03], and falls to 0 over the last 40% of training.
        """
        rows = self._checked(data, fitting=True)
        labelled: Sequence[Array] = ()
        if labels is not None:
            labels = check_label_sets(labels, len(rows), self._n_classes(), allow_unlabelled=True)
            labelled = labelled_part(rows, labels)
            if len(labelled[0]) < max(1, (labels >= 0).any(axis=1).sum()):
                raise ValueError("some row must have labels, and a row has all of them or none")

        def with_labels(batch: Tensor, examples: Tensor, classes: Tensor) -> Array:
            parts = {"denoising": self.loss(batch)}
            parts["supervised"] = class_weight * self.class_loss(examples, classes)
            return optim.sum_parts(**cast(dict[str, Tensor], parts))

        @cache  # measured only if it is needed
        def data_variance() -> float:
            return float(column_statistics(rows, 1).variance[0])

        recipe = Recipe(
            lr=default_rate(self, 1e-3),
            epochs=10,
            updates=600,
            schedule=optim.linear_decay(0.6),
            batches=partial(PairedBatches, rows, labelled),
            loss=with_labels if labelled else None,
            on_progress=partial(self._anneal, data_variance),
            settings={"class_weight": class_weight},
        )
        return self.fit_with(recipe, rows, *labelled, **options)

    def with_class_head(
        self,
        n_classes: int,
        sizes: Sequence[int] = (),
        *,
        noise: float | None = None,
        n_iterations: int | None = None,
    ) -> "Tagger":
        """Return a copy whose Ladder has new layers of widths `sizes`, and a class head, on top.

        The existing layers keep their weights. `noise` and `n_iterations` replace this model's.
        """
        if self.n_classes:
            raise ValueError("this Tagger has a class head already")
        with self.rng:  # the copy takes its seed from this generator
            taller = Tagger(
                [*self.sizes, *sizes],
                output=self.output,
                noise=self.noise if noise is None else noise / abs(self.scaler.scale.item()),
                n_groups=self.n_groups,
                n_iterations=self.n_iterations if n_iterations is None else n_iterations,
                norm=self.network.norm,
                foreground=self.foreground,
                n_classes=n_classes,
                device=self.device,
                dtype=self.dtype,
            )
        taller.load_state_dict(self.state_dict(), strict=False)
        taller.follows_data = self.follows_data and noise is None
        return taller

    def group(
        self, data: ArrayLike, *, n_groups: int | None = None, n_iterations: int | None = None
    ) -> tuple[HostArray, HostArray]:
        """Return (masks, reconstructions), each of shape (rows, iterations, groups, *row shape).

        The input is not corrupted. The numbers of groups and iterations need not be those of
        training. The first masks are random, so the order of the groups changes from call to call.
        """

        def masks_and_means(rows: Array) -> Array:
            steps = self._infer_rows(rows, n_groups, n_iterations)
            pairs = [np.stack([step.masks, self.scaler.restore(step.means)]) for step in steps]
            return np.moveaxis(np.stack(pairs), 3, 0)

        result = self._report(masks_and_means, self._checked(data), rows=100)
        result = result.reshape(*result.shape[:-1], *np.shape(data)[1:])
        return result[:, :, 0], result[:, :, 1]

    def transform(
        self, data: ArrayLike, *, n_groups: int | None = None, n_iterations: int | None = None
    ) -> HostArray:
        """Label each element with the group whose final mask is largest, in the shape of `data`."""

        def winners(rows: Array) -> Array:
            last = self._infer_rows(rows, n_groups, n_iterations)[-1]
            return mg.raw(last.masks).argmax(axis=0)

        return self._report(winners, self._checked(data), rows=100).reshape(np.shape(data))

    def predict_proba(self, data: ArrayLike) -> HostArray:
        """The classes' probabilities, summed over the groups and normalised: (rows, classes)."""
        self._n_classes()  # raises an error if there is no class head

        def shares(rows: Array) -> Array:
            return mg.softmax(class_scores(self._infer_rows(rows)[-1]))

        return self._report(shares, self._checked(data), rows=100)

    def predict(self, data: ArrayLike) -> HostArray:
        """The most probable class of each row."""
        return np.asarray(self.predict_proba(data).argmax(axis=1))

    def _infer_rows(
        self, rows: Array, n_groups: int | None = None, n_iterations: int | None = None
    ) -> list[Beliefs]:
        """Scale `rows` and iterate on them, uncorrupted. A count of None is that of training."""
        n_groups = self.n_groups if n_groups is None else n_groups
        n_iterations = self.n_iterations if n_iterations is None else n_iterations
        check_counts(n_groups=n_groups, n_iterations=n_iterations)
        return self._infer(self.scaler(rows), n_groups, n_iterations)

    def _n_classes(self) -> int:
        """The number of classes. Raises an error if the model has no class head."""
        if self.n_classes is None:
            raise ValueError("this Tagger has no class head: give n_classes or use with_class_head")
        return self.n_classes

    def _batch(self, x: ArrayLike) -> Array:
        """A training batch as a scaled tensor of shape (rows, elements).

        An array's values are checked. A tensor's are not, since reading them would make a GPU wait.
        """
        x = self.as_input(x) if isinstance(x, Tensor) else Tensor(self._checked(x))
        x = x.reshape(len(x), -1) if x.ndim > 2 else x
        if x.shape[1:] != (self.sizes[0],):
            raise ValueError(f"expected rows of {self.sizes[0]} values, got the shape {x.shape}")
        return self.scaler(x)

    def _checked(self, x: ArrayLike, fitting: bool = False) -> Array:
        """A user's rows or images, checked and flattened to (rows, elements), but not scaled."""
        self._match_columns(x, fitting=fitting)
        rows = self._rows(flatten(as_numbers(mg.raw(x), "data")), self.sizes[0], fitting=fitting)
        binary = (((block == 0) | (block == 1)).all() for block in blocks(rows))
        if self.output == "bernoulli" and not all(binary):
            raise ValueError('the data must be 0s and 1s: threshold it, or use output="gaussian"')
        return rows
