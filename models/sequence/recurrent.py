"""What the recurrent sequence models share: readers and a readout, and how they are trained."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import optim
from minigrad.arrays import Array, HostArray
from minigrad.data import check_counts
from minigrad.models.model import FitOptions, Recipe
from minigrad.models.sequence.model import SequenceModel
from minigrad.models.sequence.networks import DEFAULTS, NetworkOptions, Reader, Readout, State
from minigrad.models.sequence.series import with_outages
from minigrad.models.sequence.windows import Windows

WINDOW = 32  # steps, by default


class RecurrentModel(SequenceModel):
    """A sequence model whose logits come from a reader for each direction, and a readout."""

    two_way: ClassVar[bool] = False
    _most_factors = 8

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        output: str = "categorical",
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
        **options: Unpack[NetworkOptions],
    ):
        super().__init__(n_visible, output=output, seed=seed, device=device, dtype=dtype)
        if unknown := sorted(set(options) - set(DEFAULTS)):
            raise TypeError(f"unknown option {unknown[0]!r}: the options are {', '.join(DEFAULTS)}")
        options, where = DEFAULTS | options, {"device": device, "dtype": dtype}
        with self.rng:
            self.forward_reader = Reader(self._n_inputs(), n_hidden, options, **where)
            if self.two_way:
                self.backward_reader = Reader(self._n_inputs(), n_hidden, options, **where)
            n_features = (1 + self.two_way) * self.forward_reader.n_features
            self.readout = Readout(n_features, options["n_readout"], len(self.bias), **where)

    def _n_inputs(self) -> int:
        return self.distribution.n_inputs

    def _inputs(self, x: Array, last: Array) -> Array:
        return self.distribution.inputs(x, last, mg.raw(self.bias))

    def read(
        self,
        x: Array,
        state: State | None = None,
        lengths: HostArray | None = None,
        backward: bool = False,
        noisy: bool = False,
    ) -> tuple[Array, State]:
        """Run a reader over the vectors x (T, B, n_visible): its summaries, and its last state."""
        reader = self.backward_reader if backward else self.forward_reader
        state = state or reader.start(x.shape[1])
        return reader(self._inputs(x, state[0]), state, lengths, noisy)

    def logits(self, before: Array, after: Array | None = None) -> Array:
        """Of a step, given the readers' summaries of the steps before it and perhaps after it."""
        sides = [before] if after is None else [before, after]
        features = before if after is None else np.concatenate(sides, axis=-1)
        neighbours = (
            side[..., -self._n_inputs() :] for side in sides if self.forward_reader.shortcut
        )
        return self.distribution.logits(self.readout(features) + self.bias, neighbours)

    def _window(self) -> int:
        """The length of the training windows, if the user gives none."""
        return WINDOW

    def _carrying_loss(self, batch_size: int) -> Callable[[Array, Array, Array], Array]:
        raise ValueError(f"{type(self).__name__} cannot carry its state: only OneWayRNN can")

    def fit(
        self,
        sequences: Sequence[ArrayLike],
        *,
        length: int | None = None,
        carry: bool = False,
        clip: float | None = 5.0,
        **options: Unpack[FitOptions],
    ) -> Self:
        """Train on batches of 16 windows of `length` steps, by Adam. NaN marks a missing value.

        The defaults are `lr=0.01` and 10 epochs, or as many as make 200 updates. For real values
        they are 0.02 and 500 updates, with a weight decay of 4 / the number of steps.

        length: 32 by default, and more for a `BidirectionalNADE` on a series with long holes.
        carry:  take the windows in order and start each from the state that the last one left:
                truncated backpropagation through time. For `OneWayRNN`.
        clip:   the largest norm of the gradient.
        """
        checked, batch_size = self._training_data(sequences), options.get("batch_size", 16)
        spacing = WINDOW if length is None else length
        check_counts(length=spacing, batch_size=batch_size)
        if clip is not None and not clip > 0:
            raise ValueError(f"clip must be positive or None, got {clip}")
        if carry and options.get("comm") is not None:
            raise ValueError("carry=True keeps its state in one process, so it cannot use comm=")
        carrying = self._carrying_loss(batch_size) if carry else None
        parameters, n_steps = list(self.parameters()), sum(map(len, checked))
        real = self.output == "gaussian"
        windows = Windows(checked, spacing, batch_size, carry, self.device)

        def adapt_windows() -> None:
            """To what `initialize` has measured, or a checkpoint has restored."""
            windows.length = length or self._window()
            if self.season is not None:
                windows.hold(self._without_season(checked))

        def loss(*batch: Array) -> Array:
            steps, lengths, continues = map(mg.raw, batch)
            x = self.distribution.to_vectors(steps.swapaxes(0, 1).copy(), self.dtype)
            seen = with_outages(x) if real else x
            return carrying(x, seen, continues) if carrying else self._loss(x, seen, lengths)

        recipe = Recipe(
            lr=0.02 if real else 0.01,
            batch_size=batch_size,
            epochs=10,
            updates=500 if real else 200,
            optimizer=lambda lr: optim.Adam(
                parameters, lr, weight_decay=4 / n_steps if real else 0.0
            ),
            loss=loss,
            batches=lambda size: windows,
            on_start=adapt_windows,
            before_step=None if clip is None else partial(optim.clip_grad_norm_, parameters, clip),
            settings={"length": spacing, "carry": carry, "clip": clip},
        )
        return self.fit_with(recipe, checked, **options)
