"""Models of P(x_t | the steps on both sides of t), and the strategies that use them."""

import itertools
import math
from collections.abc import Sequence
from typing import ClassVar, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, optim
from minigrad.arrays import Array, HostArray, devices
from minigrad.arrays.types import Index
from minigrad.models.sequence.gaps import (
    Conditional,
    Reading,
    Strategy,
    Sweeping,
    log_mean_exp,
    pieces,
)
from minigrad.models.sequence.networks import NetworkOptions, take
from minigrad.models.sequence.one_way import Independent
from minigrad.models.sequence.recurrent import WINDOW, RecurrentModel
from minigrad.models.sequence.seasons import Season
from minigrad.models.sequence.windows import hole_lengths, reverse


class TwoWay(Reading):
    """A strategy whose model reads both sides of a step."""

    def backward(self, x: Array, owners: Array) -> Array:
        """The summaries of what follows each step of x (G, rows, D)."""
        return self.model.read(x[::-1], take(self.after, owners), backward=True)[0][::-1]

    def logits(self, x: Array, owners: Array, at: Index = ...) -> Array:
        """Of the steps x[at], each given what is known of the others."""
        before = self.model.read(x, take(self.before, owners))[0]
        return self.model.logits(before[at], self.backward(x, owners)[at])


class GSN(Sweeping, TwoWay):
    """A Markov chain that erases one step and redraws it from Eq. 2.43.

    A sweep changes nothing to the right of the step that it has reached, so the backward states
    are computed once per sweep. In one gap, an update costs a step of each reader.
    """

    def start(self) -> Array:
        if self.model.output != "gaussian":
            return Independent(
                self.model,
                self.gaps,
                self.effort._replace(n_samples=len(self.owners) // self.n_gaps),
            ).fill()
        # Through a smooth series the chain moves slowly, so it starts at the model's best guess.
        span = self.gaps.span
        return self.output.complete(span, self.logits(span, self.copies(1)), True)[:, self.owners]

    def conditionals(self, x: Array, owners: Array) -> Conditional:
        after, reader = self.backward(x, owners), self.model.forward_reader
        return lambda t, state: self.model.logits(reader.summary(state), after[t])


class NADE(TwoWay):
    """Draws each missing step once, in a random order, from Eq. 2.44."""

    def fill(self) -> Array:
        x, rows = self.gaps.span[:, self.owners], self.xp.arange(len(self.owners))
        keys = mg.random.current().uniform_like(x[..., 0]) * np.isnan(x).any(axis=-1)
        for t in np.argsort(-keys, axis=0)[: int((keys > 0).sum(axis=0).max())]:  # a t for each row
            x[t, rows] = self.output.complete(x[t, rows], self.logits(x, self.owners, (t, rows)))
        return x

    def impute(self, means: bool) -> Array:
        """Any missing step may come first in the order, so one pass gives the means of all."""
        if not means:
            return super().impute(means)
        return self.output.complete(
            self.gaps.span, self.logits(self.gaps.span, self.copies(1)), means
        )

    def orders(self) -> HostArray:
        """All orders of the missing steps if there are at most `n_samples`, or else so many."""
        count, wanted = len(self.places), self.effort.n_samples
        if wanted * count**2 > 10**8:
            raise ValueError(
                f"{wanted} orders of {count} missing steps are too many to score: "
                "n_samples times the square of the missing steps may be at most 10⁸"
            )
        if count <= 20 and math.factorial(count) <= wanted:
            return np.array(list(itertools.permutations(range(count))))
        return np.argsort(mg.random.current().uniform((wanted, count), device="cpu"), axis=1)

    def score(self, truth: Array) -> Array:
        # ranks[o, i] is when order o reveals missing step i. Orders pass through the same sets of
        # still missing steps (120 orders of five steps have 31), and each set is read only once.
        ranks, count = self.orders(), len(self.places)
        still_missing = ranks[:, None, :] >= ranks[:, :, None]
        sets, which = np.unique(still_missing.reshape(-1, count), axis=0, return_inverse=True)
        masks = np.zeros((len(truth), len(sets)), bool)
        masks[self.places] = sets.T
        hidden = devices.asarray(masks, self.model.device)

        scores, rows = [], self.xp.arange(self.n_gaps * len(sets))
        for piece in pieces(len(rows), len(masks)):
            owners, chosen = rows[piece] // len(sets), rows[piece] % len(sets)
            x = truth[:, owners]
            logits = self.logits(np.where(hidden[:, chosen, None], np.nan, x), owners)
            scores.append(self.log_probability(x, logits)[self.places])
        table = np.concatenate(scores, axis=1).T.reshape(self.n_gaps, len(sets), count)
        return log_mean_exp(table[:, which.reshape(ranks.shape), np.arange(count)].sum(axis=-1))


class BidirectionalRNN(RecurrentModel):
    """P(x_t | all other steps) (Berglund 2017, Eq. 2.43), used as a GSN.

    The output at t reads the forward state at t − 1 and the backward state at t + 1, of `n_hidden`
    units each. See `SequenceModel` for the data and methods, and `NetworkOptions` for the options.

    Its conditionals need not belong to any one joint distribution. Its chain has a stationary one
    all the same, which depends on the order of the sweep. Changing one step at a time, it moves
    slowly between words or chords.
    """

    strategies: ClassVar[dict[str, type[Strategy]]] = {"gsn": GSN}
    _imputer: ClassVar[type[Strategy]] = GSN
    two_way = True

    def forward(self, x: ArrayLike, lengths: ArrayLike | None = None) -> Array:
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
    missing. Longer gaps are new to the model: to sample whole sequences, make both as long as the
    training windows. The loss is taken at all steps, or if `masked` at the missing ones only.

    A real-valued series also trains on outages of up to a whole window, and windows grow to three
    times its long holes, up to 128 steps. Its steady waves, such as a yearly season, are taken out
    before the network reads it, and put back into what is filled: see `seasons.py`. They are sought
    in the longest training sequence, which must show 2.5 cycles. `forward` is the network alone, so
    it takes and predicts x − `season.estimate(x)`.

    Filling costs the square of the span, so `OneWayRNN` is the model for long samples.
    """

    strategies: ClassVar[dict[str, type[Strategy]]] = {"nade": NADE}
    _imputer = NADE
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
        """Also measure the holes: nine tenths of the missing values lie in none that is longer."""
        super().initialize(sequences)
        if self.long_hole is not None:
            holes = np.concatenate([[0], *map(hole_lengths, self._training_data(sequences))])
            holes.sort()
            self.long_hole.edit()[...] = int(holes[np.cumsum(holes) >= 0.9 * holes.sum()][0])

    def _window(self) -> int:
        """Room for a long hole and as much on each side. The outages in training grow with it."""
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
        """At a missing step one more input, the token, is 1 and all the others are 0."""
        if self.output == "gaussian":  # whose inputs mark each missing channel already
            return super()._inputs(x, last)
        token = np.isnan(x).all(axis=-1, keepdims=True).astype(x.dtype)
        return np.concatenate([super()._inputs(x, last) * (1 - token), token], axis=-1)

    def _loss(self, x: Array, seen: Array, lengths: Array) -> Array:
        seen = np.where(self._draw_missing(*x.shape[:2])[..., None] > 0, np.nan, seen)
        logits, missing = self(Tensor(seen), Tensor(lengths)), np.isnan(seen.sum(axis=-1))
        if self.masked:
            return self._shares(np.where(missing[..., None], x, np.nan), logits).sum()
        shares = self._shares(x, logits)
        return optim.sum_parts(missing=(shares * missing).sum(), known=(shares * ~missing).sum())

    def _draw_missing(self, n_steps: int, batch: int) -> Array:
        """Each gap has its own uniform rate, so that all counts, 0 to `gap`, are as likely."""
        rng, xp = mg.random.current(), devices.array_module(self.device)
        t = xp.arange(n_steps)[:, None] + rng.integers(self.spacing, batch, self.device)
        rates = rng.uniform((n_steps // self.spacing + 2, batch), device=self.device)
        rates = rates[t // self.spacing, xp.arange(batch)]
        missing: Array = (t % self.spacing < self.gap) & (rng.uniform_like(rates) < rates)
        return missing.astype(self.dtype)
