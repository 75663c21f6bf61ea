"""The three RNNs of Berglund (2017), §2.6.1, and the one-gram baseline that they are compared to.

Each class says which steps its network reads, and names its strategies for gaps. Those and the
losses are defined in strategies.py. The layers and `fit` are in recurrent.py, and `fill` is in
model.py.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, HostArray, devices
from minigrad.models.model import FitOptions
from minigrad.models.sequence import batched
from minigrad.models.sequence.gaps import Strategy, pieces
from minigrad.models.sequence.model import SequenceModel
from minigrad.models.sequence.recurrent import WINDOW, NetworkOptions, RecurrentModel
from minigrad.models.sequence.seasons import Season
from minigrad.models.sequence.strategies import draw_training_gaps, nade_loss, step_losses
from minigrad.models.sequence.windows import hole_lengths, padded, reverse


class OneGram(SequenceModel):
    """The baseline in which steps are independent, with the frequencies of the training data."""

    strategies: ClassVar[dict[str, type[Strategy]]] = {"one_gram": batched.BatchedOneGram}
    _imputer = batched.BatchedOneGram

    def forward(self, x: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        return np.broadcast_to(
            self.distribution.logits(self.bias), (*np.shape(x)[:-1], len(self.bias))
        )

    def fit(self, sequences: Sequence[ArrayLike], **ignored: object) -> Self:
        """Count the symbols or keys, or take each channel's mean and variance.

        The other models' options are accepted, and change nothing here.
        """
        if unknown := sorted(
            set(ignored) - {"length", "carry", "clip", *FitOptions.__annotations__}
        ):
            raise TypeError(f"fit() got an unexpected keyword argument {unknown[0]!r}")
        self._initialize_unfrozen([sequences])
        self.trained = True
        return self

    def log_likelihood(self, sequences: Sequence[ArrayLike]) -> HostArray:
        """log P(x) of each sequence."""
        checked = self._checked(sequences)
        return self.gap_log_likelihood(checked, [np.ones(len(x), bool) for x in checked], 1)


class OneWayRNN(RecurrentModel):
    """P(x) = Π_t P(x_t | x_1 … x_{t−1}) (Berglund 2017, Eqs. 2.41 and 2.42).

    See `SequenceModel` for the data and methods, and `NetworkOptions` for the options.
    """

    strategies: ClassVar[dict[str, type[Strategy]]] = {
        "one_way": batched.BatchedOneWay,
        "bayesian_mcmc": batched.BatchedBayesianMCMC,
    }
    _imputer = batched.ParticleFilter

    def forward(self, x: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """The logits of each step of x (T, B, n_visible), given the steps before it."""
        before, _ = self.read(self.as_input(x), noisy=self.training)
        return self.logits(before)

    def log_likelihood(self, sequences: Sequence[ArrayLike]) -> HostArray:
        """log P(x) of each sequence, exactly."""
        checked = self._checked(sequences)
        # Batches of 64 sequences of similar lengths need little padding.
        order, totals = np.argsort([len(x) for x in checked]), np.zeros(len(checked))
        with mg.no_grad():
            for members in np.split(order, range(64, len(order), 64)):
                (steps, _), state = padded([checked[i] for i in members]), None
                for piece in pieces(len(steps), len(members)):
                    x = self._vectors(steps[piece])
                    before, state = self.read(x, state)
                    scores = self.distribution.log_prob(x, self.logits(before))
                    totals[members] += devices.asarray(mg.raw(scores).sum(axis=0), "cpu")
        return totals

    def _carrying_loss(self, batch_size: int) -> Callable[[Array, Array, Array], Array]:
        """Return the loss for truncated backpropagation through time, which keeps the RNN state.

        The state of a row is reset to zero unless its window `continues` the one before.
        """
        carried = [Tensor(part) for part in self.forward_reader.start(batch_size)]

        def loss(x: Array, seen: Array, continues: Array) -> Array:
            state = [mg.raw(part)[:, : len(continues)] * continues[:, None] for part in carried]
            before, state = self.read(seen, state, noisy=True)
            for part, new in zip(carried, state, strict=True):
                part.edit()[:, : len(continues)] = new
            return step_losses(self, x, self.logits(before)).sum()

        return loss


class BidirectionalRNN(RecurrentModel):
    """P(x_t | all other steps) (Berglund 2017, Eq. 2.43), used as a generative stochastic network.

    The output at t reads the forward state at t − 1 and the backward state at t + 1, of `n_hidden`
    units each. See `SequenceModel` for the data and methods, and `NetworkOptions` for the options.

    It fills a gap by a Markov chain that redraws one step at a time. Its conditionals need not
    belong to any one joint distribution. The chain has a stationary distribution all the same,
    which depends on the order of the sweep. Because it changes one step at a time, the chain moves
    slowly between words or chords.
    """

    strategies: ClassVar[dict[str, type[Strategy]]] = {"gsn": batched.BatchedGSN}
    _imputer: ClassVar[type[Strategy]] = batched.BatchedGSN
    two_way = True

    def forward(self, x: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """The logits of each step of x (T, B, n_visible). `lengths` (B,) excludes any padding."""
        x = self.as_input(x)
        if not isinstance(lengths, Tensor):
            lengths = np.full(x.shape[1], len(x)) if lengths is None else np.asarray(lengths)
            if lengths.shape != x.shape[1:2] or not np.isin(lengths, range(len(x) + 1)).all():
                raise ValueError(f"lengths must be {x.shape[1]} whole numbers from 0 to {len(x)}")
            lengths = mg.tensor(lengths, int, x.device)
        before, _ = self.read(x, noisy=self.training)
        after, _ = self.read(reverse(x, lengths), backward=True, noisy=self.training)
        return self.logits(before, reverse(after, lengths))


class BidirectionalNADE(BidirectionalRNN):
    """P(x_t | those other steps that are not missing) (Berglund 2017, Eq. 2.44).

    In training, a stretch of `gap` steps in every `spacing` has a random number of them marked
    missing. So the model never trains on longer gaps: to sample whole sequences, make both options
    as long as the training windows. The loss is taken at all steps, or if `masked` at the missing
    ones only.

    On a real-valued series it also trains on simulated outages of up to a whole window, and the
    windows grow to three times the length of the series' long holes, up to 128 steps. Periodic
    components, such as a yearly season, are subtracted before the network reads the series, and
    added back to what is filled: see `seasons.py`. They are sought in the longest training
    sequence, which must span 2.5 cycles. `forward` is the network alone, so it takes and predicts x
    − `season.estimate(x)`.

    The cost of filling grows with the square of a gap's length, so `OneWayRNN` is the model for
    long samples.
    """

    strategies: ClassVar[dict[str, type[Strategy]]] = {"nade": batched.BatchedNADE}
    _imputer = batched.BatchedNADE
    long_hole: Tensor | None = None  # the length of the training series' long holes

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        masked: bool = False,
        gap: int = 5,
        spacing: int = 10,
        output: str = "categorical",
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
        **options: Unpack[NetworkOptions],
    ):
        super().__init__(
            n_visible, n_hidden, output=output, seed=seed, device=device, dtype=dtype, **options
        )
        if not 1 <= gap <= spacing:
            raise ValueError(f"need 1 ≤ gap ≤ spacing, got {gap} and {spacing}")
        self.masked, self.gap, self.spacing = masked, gap, spacing
        if output == "gaussian":
            self.season = Season(self.n_visible, device, dtype)
            self.long_hole = mg.zeros((), int, device)

    def initialize(self, sequences: Sequence[ArrayLike]) -> None:
        """Initialise as every sequence model does, and measure the holes of a real-valued series.

        `long_hole` becomes the least length such that 90% of the missing values lie in holes that
        are no longer.
        """
        super().initialize(sequences)
        if self.long_hole is not None:
            holes = np.concatenate([[0], *map(hole_lengths, self._training_data(sequences))])
            holes.sort()
            self.long_hole.edit()[...] = int(holes[np.cumsum(holes) >= 0.9 * holes.sum()][0])

    def _window(self) -> int:
        """The default window length: room for a long hole, and as many steps on each side.

        The simulated outages in training grow with the window.
        """
        hole = 0 if self.long_hole is None else int(self.long_hole.item())
        return min(max(WINDOW, 3 * hole), 4 * WINDOW)

    def forward(
        self, x: ArrayLike, lengths: ArrayLike | None = None, missing: ArrayLike | None = None
    ) -> Array:
        """The logits of every step. NaN, or `missing` (T, B), marks what the model cannot see."""
        x = self.as_input(x)
        if missing is not None:
            x = np.where(mg.raw(self.as_input(missing))[..., None] > 0, np.nan, x)
        return super().forward(x, lengths)

    def _n_inputs(self) -> int:
        return super()._n_inputs() + (self.output != "gaussian")

    def _inputs(self, x: Array, last: Array) -> Array:
        """Add the missing-value token: at a missing step this input is 1 and all others are 0."""
        if self.output == "gaussian":  # these inputs already mark each missing channel
            return super()._inputs(x, last)
        token = np.isnan(x).all(axis=-1, keepdims=True).astype(x.dtype)
        return np.concatenate([super()._inputs(x, last) * (1 - token), token], axis=-1)

    def _loss(self, x: Array, seen: Array, lengths: Array) -> Array:
        hidden = draw_training_gaps(len(x), x.shape[1], self.gap, self.spacing, self.device)
        return nade_loss(self, x, seen, lengths, hidden, self.masked)
