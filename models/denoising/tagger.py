"""Tagger: a Ladder network, iterated, that learns to split its input into objects by denoising."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple, Self, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, HostArray
from minigrad.data import check_counts
from minigrad.data.checks import as_numbers, flatten
from minigrad.data.rows import blocks, column_statistics
from minigrad.models.denoising.grouping_scores import check_label_sets
from minigrad.models.denoising.ladder import LadderNetwork
from minigrad.models.denoising.ladder_layers import dense, is_count
from minigrad.models.denoising.mixtures import BernoulliMixture, GaussianMixture
from minigrad.models.denoising.paired_batches import PairedBatches, labelled_part
from minigrad.models.denoising.rates import default_rate
from minigrad.models.model import FitOptions, Model, Recipe
from minigrad.models.scalers import Standardizer


class Beliefs(NamedTuple):
    """The state after one iteration. Each is (groups, rows, ...)."""

    means: Array  # what the input would be if only that group were in it
    masks: Array  # the probability that an element belongs to the group
    logits: Array  # the Ladder's top layer


class Tagger(Model):
    """Iterative amortised grouping (Berglund 2017, §2.5; Greff et al. 2016).

    Each group keeps a reconstruction z and a mask m. One network, shared by all groups and
    iterations, improves them from [z, δz, m, L(m)], where the last two hints compare them with a
    corrupted input. It is trained only to denoise, which is easiest with one object to a group.

    sizes:      the input's width, then that of the Ladder's bottom layer, then its other layers.
                Data is rows of that width, or a stack of images with so many values each.
    output:     "bernoulli" for data of 0s and 1s, or "gaussian" for real numbers.
    noise:      the probability that a bit is flipped, or the Gaussian noise's standard deviation.
                By default 0.2, and real numbers that leave [0, 1] are brought into it.
    norm:       "layer", or "batch" as in the dissertation. Batch statistics are used in testing
                too, so a result then depends on the other rows in its batch of 100.
    foreground: for binary data whose objects are 1s on a background of 0s. Each z's logit is added
                to its mask's, so a group claims the elements that it expects to be on. It is not
                in the paper. Without it, a network needs far longer to get from regions to objects.
                By default binary data has it, with 0s as the objects if over 60% are 1s.
    n_classes:  adds a top layer with which each group names a class, or "no object".
    head_start: the standard deviation of a random lead that a group's first mask has at every
                element, in logits: by default 2 for real numbers, and 0, as in the paper, for
                binary data. With none, the groups of a small network all learn the same picture.
    mask_noise: the standard deviation of the first masks' logits, 1 in the paper. Without
                `foreground`, 3 makes the groups part sooner, at a higher denoising cost.

    A step costs `n_groups` × `n_iterations` passes through the network, and labels double that.

    Against the authors' code: the inputs are centred, L(m) is doubled and uses the variance v + s²,
    binary z goes in as a probability, v is learned as a logarithm, and the starting values differ.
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
        self.follows_data = foreground is None if binary else noise is None  # see `initialize`
        noise = 0.2 if noise is None else noise
        foreground = binary if foreground is None else foreground
        self.sizes, self.output, self.noise = [int(n) for n in sizes], output, float(noise)
        self.n_groups, self.n_iterations = n_groups, n_iterations
        self.foreground, self.n_classes = foreground, n_classes
        self.mask_noise = mg.full((), mask_noise, dtype, device)
        self.data_mean = mg.full((), 0.5, dtype, device)  # where every z starts; `fit` measures it
        self.scaler = Standardizer(1, device, dtype)
        self.head_start = mg.full((), head_start, dtype, device)
        self.heat = 0.0  # falls from 1 to 0 during the first `fit` on real numbers: see `_anneal`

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
        # A Ladder's decoder starts at 0, and normalising that gives a first gradient so large that
        # Adam's steps stay tiny for thousands of updates. So the lateral connections start open.
        for combinator in self.network.combinators.values():
            combinator.weight.edit()[4] = binary  # a bounded υ is open already, at σ(0) = ½
        gain, bias = (2, -2 if foreground else -1.5) if binary else (0.25, 0.5)  # mostly off; grey
        self.z_gain = nn.Parameter(mg.full(n_visible, gain, dtype, device))
        self.z_bias = nn.Parameter(mg.full(n_visible, bias, dtype, device))
        self.mask_gain = nn.Parameter(mg.ones((), dtype, device))

    def iterate(self, noisy: Array, masks: Array, n_iterations: int) -> Iterator[Beliefs]:
        """The TAG iterations (Figure 2.6), from first `masks` of shape (groups, rows, elements).

        `noisy` and the means are in the model's own units: those of `scaler(data)`.
        """
        shape, normalize = masks.shape, self.network.normalize
        means: Array = np.broadcast_to(self.data_mean, shape)
        even = 1 / self.n_groups
        for _ in range(n_iterations):
            delta_z, likelihood = self.mixture.hints(noisy, means, masks)
            # Centred, since layer normalisation, unlike batch normalisation, leaves offsets in.
            parts = [means - self.data_mean, delta_z, masks - even, (likelihood - even) * 2]
            inputs = np.concatenate(parts, axis=2)
            # To the network, groups are just more rows. They meet only in the masks and hints.
            inputs = inputs.reshape(shape[0] * shape[1], -1)
            up = self.network.encode(mg.relu(normalize(self.read(inputs)) + self.read_bias))
            down = self.network.decode(up)[0]
            z = (normalize(self.write_z(down)) * self.z_gain + self.z_bias).reshape(shape)
            scores = normalize(self.write_mask(down)).reshape(shape) * self.mask_gain
            masks = mg.softmax(scores + z if self.foreground else scores, axis=0)
            means = self.mixture.expected(z)
            yield Beliefs(means, masks, up.logits.reshape(*shape[:2], -1))

    def _infer(
        self, x: Array, n_groups: int | None = None, n_iterations: int | None = None
    ) -> list[Beliefs]:
        """`iterate` from random masks, which are all that tells the groups apart."""
        n_groups = self.n_groups if n_groups is None else n_groups
        n_iterations = self.n_iterations if n_iterations is None else n_iterations
        check_counts(n_groups=n_groups, n_iterations=n_iterations)
        scores = self.rng.normal((n_groups, *x.shape), self.dtype, self.device)
        lead = scores.sum(axis=2, keepdims=True) / math.sqrt(x.shape[1])  # standard normal too
        scores = mg.raw(self.mask_noise) * scores + mg.raw(self.head_start) * lead
        return list(self.iterate(self.as_input(x), Tensor(mg.softmax(scores, 0)), n_iterations))

    def loss(self, batch: ArrayLike) -> Array:
        """The denoising cost, −log q(x | x̃), as a mean over elements, rows and iterations."""
        x = self._batch(batch)
        steps = self._infer(self.mixture.corruption(x, self.rng))
        costs: Array = np.stack([self.mixture.cost(x, step.means, step.masks) for step in steps])
        # The cost of a density moves with the data's units.
        return costs.mean() + np.log(abs(mg.raw(self.scaler.scale)[0]))

    def class_loss(self, batch: ArrayLike, labels: ArrayLike) -> Array:
        """The last iteration's cross-entropy on corrupted rows. `labels` is (rows, objects)."""
        x = self._batch(batch)
        if not isinstance(labels, Tensor):
            labels = check_label_sets(labels, len(x), self._n_classes(), allow_unlabelled=False)
            labels = mg.tensor(labels, device=self.device)
        scores = self._class_scores(self._infer(self.mixture.corruption(x, self.rng))[-1])
        columns = labels.reshape(len(x), -1).T
        costs: Array = np.stack([nn.cross_entropy(scores, column) for column in columns])
        return costs.mean()

    def _class_scores(self, beliefs: Beliefs) -> Array:
        """The log of each class's probability summed over the groups, leaving out "no object"."""
        return mg.logsumexp(mg.log_softmax(beliefs.logits)[:, :, : self._n_classes()], axis=0)

    def _zero_until_trained(self) -> Tensor:
        return self.read_bias

    def initialize(self, rows: Array, *labelled: Array) -> None:
        """Bring the data to [0, 1], with objects as 1s. z starts with its mean and spread."""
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
        """Keep v above a floor that falls from ⅔ of the data's variance to 0, once.

        Left alone, v drops within a few hundred steps. Then groups gain by lying just above and
        just below each element, and never come to differ by whole objects.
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
        """Train with Adam. With labels, each step adds `class_weight` × a batch's `class_loss`.

        `labels` has a class for each row, or a column for each object. −1 marks an unlabelled row.

        By default there are at least 10 epochs and 600 updates. The rate is 3 over the largest
        fan-in, kept between 0.001 and 0.03, and falls to 0 over the last 40%.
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
        """A copy whose Ladder goes on through new layers of `sizes` to a class head."""
        if self.n_classes:
            raise ValueError("this Tagger has a class head already")
        with self.rng:  # which seeds the copy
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
        """Masks and reconstructions, each of shape (rows, iterations, groups, *a row's shape).

        The input is not corrupted. The numbers of groups and iterations need not be those of
        training. The first masks are random, so the order of the groups changes from call to call.
        """

        def both(rows: Array) -> Array:
            steps = self._infer(self.scaler(rows), n_groups, n_iterations)
            pairs = [np.stack([step.masks, self.scaler.restore(step.means)]) for step in steps]
            return np.moveaxis(np.stack(pairs), 3, 0)

        result = self._report(both, self._checked(data), rows=100)
        result = result.reshape(*result.shape[:-1], *np.shape(data)[1:])
        return result[:, :, 0], result[:, :, 1]

    def transform(
        self, data: ArrayLike, *, n_groups: int | None = None, n_iterations: int | None = None
    ) -> HostArray:
        """Each element's group, in the shape of `data`: its largest mask at the last iteration."""

        def winners(rows: Array) -> Array:
            last = self._infer(self.scaler(rows), n_groups, n_iterations)[-1]
            return mg.raw(last.masks).argmax(axis=0)

        return self._report(winners, self._checked(data), rows=100).reshape(np.shape(data))

    def predict_proba(self, data: ArrayLike) -> HostArray:
        """Each class's share of the objects in a row, of shape (rows, classes)."""
        self._n_classes()

        def shares(rows: Array) -> Array:
            return mg.softmax(self._class_scores(self._infer(self.scaler(rows))[-1]))

        return self._report(shares, self._checked(data), rows=100)

    def predict(self, data: ArrayLike) -> HostArray:
        """The most probable class of each row."""
        return np.asarray(self.predict_proba(data).argmax(axis=1))

    def _n_classes(self) -> int:
        if self.n_classes is None:
            raise ValueError("this Tagger has no class head: give n_classes or use with_class_head")
        return self.n_classes

    def _batch(self, x: ArrayLike) -> Array:
        """A tensor is trusted, since looking at its values would make a GPU wait."""
        x = self.as_input(x) if isinstance(x, Tensor) else Tensor(self._checked(x))
        x = x.reshape(len(x), -1) if x.ndim > 2 else x
        if x.shape[1:] != (self.sizes[0],):
            raise ValueError(f"expected rows of {self.sizes[0]} values, got the shape {x.shape}")
        return self.scaler(x)

    def _checked(self, x: ArrayLike, fitting: bool = False) -> Array:
        self._match_columns(x, fitting=fitting)
        rows = self._rows(flatten(as_numbers(mg.raw(x), "data")), self.sizes[0], fitting=fitting)
        binary = (((block == 0) | (block == 1)).all() for block in blocks(rows))
        if self.output == "bernoulli" and not all(binary):
            raise ValueError('the data must be 0s and 1s: threshold it, or use output="gaussian"')
        return rows
