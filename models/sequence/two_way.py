"""Models of P(x_t | the steps on both sides of t), and the strategies that use them."""

import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, HostArray, devices
from minigrad.models.sequence.gaps import Effort, Gaps, Strategy, Sweeping, log_mean_exp, pieces
from minigrad.models.sequence.model import RecurrentModel
from minigrad.models.sequence.networks import NetworkOptions, State, take
from minigrad.models.sequence.one_way import Independent
from minigrad.models.sequence.windows import reverse, times


class GSN(Sweeping):
    """A Markov chain that erases one step and redraws it from Eq. 2.43.

    A sweep changes nothing to the right of the step that it has reached, so the backward states
    are computed once per sweep. In one gap, an update costs a step of each reader.
    """

    def __init__(self, model: Any, gaps: Gaps, effort: Effort):
        super().__init__(model, gaps, effort)
        right = reverse(gaps.right, self.xp.asarray(gaps.right_lengths))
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
        right = with_token(reverse(gaps.right, self.xp.asarray(gaps.right_lengths)))
        self.before: State = model.forward_reader(with_token(gaps.left), None, gaps.left_lengths)[1]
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
            x[t, rows] = self.output.sample(self.model.logits(before[t, rows], after[t, rows]))
            missing[t, rows] = 0
        return x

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


def with_token(x: Array, missing: Array | None = None) -> Array:
    """x (T, B, D) with one more input. At a `missing` step, that is 1 and all the others are 0."""
    token = np.zeros_like(mg.raw(x)[..., :1]) if missing is None else missing[..., None]
    return np.concatenate([x * (1 - token), token], axis=-1)


class BidirectionalRNN(RecurrentModel):
    """P(x_t | all other steps) (Berglund 2017, Eq. 2.43), used as a GSN.

    The output at t reads the forward state at t − 1 and the backward state at t + 1, of `n_hidden`
    units each. See `SequenceModel` for the data and methods, and `NetworkOptions` for the options.
    """

    strategies: ClassVar[dict[str, type[Strategy]]] = {"gsn": GSN}
    two_way = True

    def forward(self, x: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        x = self.as_input(x)
        if not isinstance(lengths, Tensor):
            lengths = np.full(x.shape[1], len(x)) if lengths is None else np.asarray(lengths)
            if lengths.shape != x.shape[1:2] or not np.isin(lengths, range(len(x) + 1)).all():
                raise ValueError(f"lengths must be {x.shape[1]} whole numbers from 0 to {len(x)}")
            lengths = mg.tensor(lengths, int, x.device)
        before, _ = self.forward_reader(x, noisy=self.training)
        after, _ = self.backward_reader(reverse(x, lengths), noisy=self.training)
        return self.logits(before, reverse(after, lengths))


class BidirectionalNADE(BidirectionalRNN):
    """P(x_t | those other steps that are not missing) (Berglund 2017, Eq. 2.44).

    In training, a stretch of `gap` steps in every `spacing` has a random number of them marked
    missing. Longer gaps are new to the model: to sample whole sequences, make both as long as the
    training windows. The loss is taken at all steps, or if `masked` at the missing ones only.
    """

    strategies: ClassVar[dict[str, type[Strategy]]] = {"nade": NADE}
    n_tokens = 1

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

    def forward(
        self, x: ArrayLike, lengths: ArrayLike | None = None, missing: ArrayLike | None = None
    ) -> Array:
        """The logits of every step. `missing` (T, B) marks the steps that the model cannot see."""
        x = self.as_input(x)
        if missing is not None:
            missing = mg.raw(self.as_input(missing)).astype(x.dtype)
        return super().forward(with_token(x, missing), lengths)

    def _loss(self, x: Array, lengths: Array) -> Array:
        missing, real = self._draw_missing(*x.shape[:2]), times(x) < lengths
        logits = self(Tensor(x), Tensor(lengths), Tensor(missing))
        return self._mean_loss(logits, x, real * missing if self.masked else real)

    def _draw_missing(self, n_steps: int, batch: int) -> Array:
        """Each gap has its own uniform rate, so that all counts, 0 to `gap`, are as likely."""
        rng, xp = mg.random.current(), devices.array_module(self.device)
        t = xp.arange(n_steps)[:, None] + rng.integers(self.spacing, batch, self.device)
        rates = rng.uniform((n_steps // self.spacing + 2, batch), device=self.device)
        rates = rates[t // self.spacing, xp.arange(batch)]
        missing = (t % self.spacing < self.gap) & (rng.uniform_like(rates) < rates)
        return missing.astype(self.dtype)
