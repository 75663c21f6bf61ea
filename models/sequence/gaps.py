"""What the strategies of Berglund (2017), Table 2.6, share.

A strategy is a random procedure that fills gaps. Its *score* is the probability that it comes up
with the true steps, so the scores of all possible fillings sum to 1. The steps outside the gaps
are read once. After that a strategy works on the *span*, from the first missing step to the last,
with all its gaps, chains and orders side by side in one batch.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import minigrad as mg
from minigrad.arrays import Array, HostArray, devices
from minigrad.models.sequence.networks import State, take
from minigrad.models.sequence.windows import reverse

if TYPE_CHECKING:
    from minigrad.models.sequence.model import SequenceModel
    from minigrad.models.sequence.recurrent import RecurrentModel

STEPS_AT_ONCE = 8192  # rows × time steps in one call of a network, which bounds the memory

Conditional = Callable[[int, State], Array]  # from t and the state before t to the logits of x_t


class Gaps(NamedTuple):
    """B sequences with gaps. Steps are vectors, time first. A context is its steps and lengths."""

    span: Array  # (G, B, D), with NaN for what is missing
    missing: HostArray  # (G,) booleans: the steps that have a NaN
    left: tuple[Array, HostArray] | None = None  # (L, B, D) and (B,): the steps before the span
    right: tuple[Array, HostArray] | None = None  # the steps after it


class Effort(NamedTuple):
    """How much work a strategy does. See `SequenceModel.gap_log_likelihood`."""

    n_samples: int
    sweeps: int
    lookahead: int


class Strategy:
    """Fills and scores one batch of gaps. Sample i of gap b is row b·n_samples + i."""

    def __init__(self, model: "SequenceModel", gaps: Gaps, effort: Effort):
        self.model, self.gaps, self.effort = model, gaps, effort
        self.output, self.xp = model.distribution, devices.array_module(model.device)
        self.places: list[int] = np.flatnonzero(gaps.missing).tolist()
        self.n_gaps = gaps.span.shape[1]
        self.owners = self.copies(effort.n_samples)

    def fill(self) -> Array:
        """`n_samples` filled copies of each span, (G, B · n_samples, D)."""
        raise NotImplementedError

    def score(self, truth: Array) -> Array:
        """The log-probability that `fill` turns each span into the `truth` (G, B, D): (B,)."""
        raise NotImplementedError

    def impute(self, means: bool) -> Array:
        """One filling of each span, or the mean of its fillings: (G, B, D)."""
        self.owners = self.copies(self.effort.n_samples if means else 1)
        return self.mean_of(self.fill())

    def copies(self, count: int) -> Array:
        """The gap that each row belongs to, if each has `count` rows."""
        rows: Array = self.xp.arange(self.n_gaps * count)
        return rows // count

    def mean_of(self, x: Array) -> Array:
        """The mean of each gap's rows."""
        return x.reshape(len(x), self.n_gaps, -1, x.shape[-1]).mean(axis=2)

    def log_probability(self, x: Array, logits: Array) -> Array:
        return mg.raw(self.output.log_prob(x, logits))


class Reading(Strategy):
    """A strategy whose model has readers, which take in the context once."""

    model: "RecurrentModel"

    @cached_property
    def before(self) -> State:
        """The forward reader's state where the span begins."""
        if self.gaps.left is None:
            return self.model.forward_reader.start(self.n_gaps)
        steps, lengths = self.gaps.left
        return self.model.read(steps, lengths=lengths)[1]

    @cached_property
    def after(self) -> State:
        """The backward reader's state where the span ends."""
        if self.gaps.right is None:
            return self.model.backward_reader.start(self.n_gaps)
        steps, lengths = self.gaps.right
        steps = reverse(steps, self.xp.asarray(lengths))
        return self.model.read(steps, lengths=lengths, backward=True)[1]


class Sweeping(Reading):
    """A strategy that redraws the missing steps from left to right, each from a conditional.

    As a Markov chain it is Gibbs sampling. The chance that the last sweep ends on the truth is the
    product of the conditionals of the true steps, and the score is its mean over the chains.
    """

    def start(self) -> Array:
        """The chains' first values, (G, B · n_samples, D)."""
        raise NotImplementedError

    def conditionals(self, x: Array, owners: Array) -> Conditional:
        """Those of one sweep over x."""
        raise NotImplementedError

    def visit(
        self, x: Array, owners: Array, conditional: Conditional
    ) -> Iterator[tuple[int, Array]]:
        """Each missing t with the logits of x_t. The caller sets x_t before it goes on."""
        state, read = take(self.before, owners), 0
        for t in self.places:
            if t:
                state, read = self.model.read(x[read:t], state)[1], t
            yield t, conditional(t, state)

    def sweep(self, x: Array, owners: Array, conditional: Conditional) -> Array:
        """Redraw what is missing of x, in place."""
        for t, logits in self.visit(x, owners, conditional):
            x[t] = self.output.complete(self.gaps.span[t, owners], logits)
        return x

    def after_sweeps(self, count: int) -> Array:
        x = self.start()
        for _ in range(count):
            self.sweep(x, self.owners, self.conditionals(x, self.owners))
        return x

    def fill(self) -> Array:
        return self.after_sweeps(self.effort.sweeps)

    def score(self, truth: Array) -> Array:
        x = self.after_sweeps(self.effort.sweeps - 1)
        total = np.zeros_like(x[0, :, 0])
        for t, logits in self.visit(x, self.owners, self.conditionals(x, self.owners)):
            x[t] = truth[t, self.owners]
            total += self.log_probability(x[t], logits)
        return log_mean_exp(total.reshape(self.n_gaps, -1))


def log_mean_exp(log_p: Array) -> Array:
    """The log of the mean *probability* along the last axis."""
    return mg.logsumexp(log_p, axis=-1) - math.log(log_p.shape[-1])


def pieces(n_rows: int, steps_per_row: int) -> Iterator[slice]:
    """Slices that cover so many rows, with about `STEPS_AT_ONCE` steps in each."""
    size = max(STEPS_AT_ONCE // max(steps_per_row, 1), 1)
    return (slice(start, start + size) for start in range(0, n_rows, size))


def stretches(holes: HostArray, context: int, copies: int) -> Iterator[tuple[HostArray, HostArray]]:
    """A long sequence as short ones: batches of times (T, B), and masks of the times to keep.

    The kept blocks tile the steps that have `holes`, and have `context` steps around them. No batch
    has two neighbouring blocks, so each can be drawn given what is already drawn of the others.
    """
    total, block = len(holes), 4 * context
    block, width = (total, total) if total <= 6 * context else (block, 6 * context)
    blocks = np.unique(np.flatnonzero(holes) // block)
    for apart in (blocks[blocks % 2 == 0], blocks[blocks % 2 == 1]):
        for piece in pieces(len(apart), width * copies // 16):
            starts = np.clip(apart[piece] * block - context, 0, total - width)
            steps = starts + np.arange(width)[:, None]
            yield steps, steps // block == apart[piece]
