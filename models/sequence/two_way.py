"""Models of P(x_t | the steps on both sides of t), and the strategies that use them."""

import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Unpack

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, devices
from minigrad.models.sequence.gaps import Effort, Gaps, Strategy, Sweeping, log_mean_exp, pieces
from minigrad.models.sequence.model import SequenceModel
from minigrad.models.sequence.networks import NetworkOptions, Reader, Readout, State, complete, take
from minigrad.models.sequence.one_way import Independent
from minigrad.models.sequence.windows import real_steps, reverse


class GSN(Sweeping):
    """A Markov chain that erases one step and redraws it from Eq. 2.43.

    A sweep changes nothing to the right of the step that it has reached, so the backward states
    are computed once per sweep. In one gap, an update costs a step of each reader.
    """

    def __init__(self, model: Any, gaps: Gaps, effort: Effort):
        super().__init__(model, gaps, effort)
        right = reverse(gaps.right, gaps.right_lengths)
        self.after: State = model.backward_reader(right, None, gaps.right_lengths)[1]

    def start(self) -> Array:
        return Independent(self.model, self.gaps, self.effort).fill()

    def conditionals(self, x: Array, owners: Array) -> Callable[[int, State], Array]:
        after = self.model.backward_reader(x[::-1], take(self.after, owners))[0][::-1]
        return lambda t, state: self.model.logits(self.reader.summary(state), after[t])


class NADE(Strategy):
    """Draws each missing step once, in a random order, from Eq. 2.44."""

    def __init__(self, model: Any, gaps: Gaps, effort: Effort):
        super().__init__(model, gaps, effort)
        left, right = with_token(gaps.left), with_token(reverse(gaps.right, gaps.right_lengths))
        self.before: State = model.forward_reader(left, None, gaps.left_lengths)[1]
        self.after: State = model.backward_reader(right, None, gaps.right_lengths)[1]

    def summaries(self, x: Array, missing: Array, owners: Array) -> tuple[Array, Array]:
        """Of both sides of each step of x (G, rows, D), with the steps `missing` (G, rows)."""
        x = with_token(x, missing)
        before = self.model.forward_reader(x, take(self.before, owners))[0]
        after = self.model.backward_reader(x[::-1], take(self.after, owners))[0]
        return before, after[::-1]

    def fill(self) -> Array:
        x, rows = self.gaps.span[:, self.owners], self.xp.arange(len(self.owners))
        missing = np.zeros_like(x[..., 0])
        missing[self.places] = 1
        keys = mg.random.current().uniform_like(missing)
        for t in np.argsort(-keys * missing, axis=0)[: len(self.places)]:  # each row has its own t
            before, after = self.summaries(x, missing, self.owners)
            x[t, rows] = self.output.draw(self.model.logits(before[t, rows], after[t, rows]))
            missing[t, rows] = 0
        return x

    def orders(self) -> Array:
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

    def score(self) -> Array:
        # ranks[o, i] is when order o reveals missing step i. Orders pass through the same sets of
        # still missing steps (120 orders of five steps have 31), and each set is read only once.
        ranks, count = self.orders(), len(self.places)
        still_missing = ranks[:, None, :] >= ranks[:, :, None]
        sets, which = np.unique(still_missing.reshape(-1, count), axis=0, return_inverse=True)
        masks = np.zeros((len(self.gaps.span), len(sets)))
        masks[self.places] = sets.T
        masks = devices.asarray(masks, self.model.device, self.model.dtype)

        scores, rows = [], self.xp.arange(self.n_gaps * len(sets))
        for piece in pieces(len(rows), len(masks)):
            owners, chosen = rows[piece] // len(sets), rows[piece] % len(sets)
            x = self.gaps.span[:, owners]
            logits = self.model.logits(*self.summaries(x, masks[:, chosen], owners))
            scores.append(self.log_probability(logits, x)[self.places])
        table = np.concatenate(scores, axis=1).T.reshape(self.n_gaps, len(sets), count)
        return log_mean_exp(table[:, which.reshape(ranks.shape), np.arange(count)].sum(axis=-1))


def with_token(x: Array, missing: Array = None) -> Array:
    """x (T, B, D) with one more input. At a `missing` step, that is 1 and all the others are 0."""
    token = np.zeros_like(mg.raw(x)[..., :1]) if missing is None else missing[..., None]
    return np.concatenate([x * (1 - token), token], axis=-1)


class _TwoWay(SequenceModel):
    """The output at t reads the forward state at t − 1 and the backward state at t + 1."""

    def _build(self, n_inputs: int, n_hidden: int, options: NetworkOptions) -> None:
        options, where = complete(options), {"device": self.device, "dtype": self.dtype}
        with self.rng:
            self.forward_reader = Reader(n_inputs, n_hidden, options, **where)
            self.backward_reader = Reader(n_inputs, n_hidden, options, **where)
            n_features = 2 * self.forward_reader.n_features
            self.readout = Readout(n_features, options["n_readout"], self.n_visible, **where)

    def logits(self, before: Array, after: Array) -> Array:
        return self.readout(before, after) + self.bias

    def forward(self, x: Any, lengths: Any = None) -> Array:
        x, lengths = self.as_input(x), None if lengths is None else np.asarray(lengths)
        before = self.forward_reader(x, None, lengths, self.training)[0]
        after = self.backward_reader(reverse(x, lengths), None, lengths, self.training)[0]
        return self.logits(before, reverse(after, lengths))


class BidirectionalRNN(_TwoWay):
    """P(x_t | all other steps) (Berglund 2017, Eq. 2.43), used as a GSN.

    Each direction has `n_hidden` units. See `SequenceModel` for the data and methods, and
    `NetworkOptions` for the options.
    """

    strategies: ClassVar[dict[str, type[Strategy]]] = {"gsn": GSN}

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        output: str = "categorical",
        seed: int | None = None,
        device: str | None = None,
        dtype: Any = np.float32,
        **options: Unpack[NetworkOptions],
    ):
        super().__init__(n_visible, output, seed, device, dtype)
        self._build(n_visible, n_hidden, options)


class BidirectionalNADE(_TwoWay):
    """P(x_t | those other steps that are not missing) (Berglund 2017, Eq. 2.44).

    In training, a stretch of `gap` steps in every `spacing` has a random number of them marked
    missing. Longer gaps are new to the model: to sample whole sequences, make both as long as the
    training windows. The loss is taken at all steps, or if `masked` at the missing ones only.
    """

    strategies: ClassVar[dict[str, type[Strategy]]] = {"nade": NADE}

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
        dtype: Any = np.float32,
        **options: Unpack[NetworkOptions],
    ):
        super().__init__(n_visible, output, seed, device, dtype)
        if not 1 <= gap <= spacing:
            raise ValueError(f"need 1 ≤ gap ≤ spacing, got {gap} and {spacing}")
        self.masked, self.gap, self.spacing = masked, gap, spacing
        self._build(n_visible + 1, n_hidden, options)

    def forward(self, x: Any, lengths: Any = None, missing: Any = None) -> Array:
        """The logits of every step. `missing` (T, B) marks the steps that the model cannot see."""
        x = self.as_input(x)
        if missing is not None:
            missing = devices.asarray(mg.raw(missing), x.device, x.dtype)
        return super().forward(with_token(x, missing), lengths)

    def _loss(self, x: Array, lengths: Array) -> Array:
        missing, real = self._draw_missing(*x.shape[:2]), real_steps(x, lengths)
        logits = self(Tensor(x), lengths, missing)
        return self._mean_loss(logits, x, real * missing if self.masked else real)

    def _draw_missing(self, n_steps: int, batch: int) -> Array:
        """Each gap has its own uniform rate, so that all counts, 0 to `gap`, are as likely."""
        rng, xp = mg.random.current(), devices.array_module(self.device)
        times = xp.arange(n_steps)[:, None] + rng.integers(self.spacing, batch, self.device)
        rates = rng.uniform((n_steps // self.spacing + 2, batch), device=self.device)
        rates = rates[times // self.spacing, xp.arange(batch)]
        missing = (times % self.spacing < self.gap) & (rng.uniform_like(rates) < rates)
        return missing.astype(self.dtype)
