"""What the strategies of Berglund (2017), Table 2.6, share.

A strategy is a random procedure that fills gaps. Its *score* is the probability that it comes up
with the true steps, so the scores of all possible fillings sum to 1. The steps outside the gaps
are read once. After that a strategy works on the *span*, from the first missing step to the last,
with all its gaps, chains and orders side by side in one batch.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad.arrays import Array, HostArray, devices
from minigrad.models.sequence.networks import State, take

STEPS_AT_ONCE = 8192  # rows × time steps in one call of a network, which bounds the memory


class Gaps(NamedTuple):
    """B sequences whose spans have the same steps missing. Steps are vectors, time first."""

    left: Array  # (L, B, D): the steps before the span, followed by padding
    left_lengths: HostArray
    span: Array  # (G, B, D)
    missing: HostArray  # (G,) booleans
    right: Array  # (R, B, D): the steps after the span, followed by padding
    right_lengths: HostArray


class Effort(NamedTuple):
    """How much work a strategy does. See `SequenceModel.gap_log_likelihood`."""

    n_samples: int
    sweeps: int
    lookahead: int


class Strategy:
    """Fills and scores one batch of gaps. Sample i of gap b is row b·n_samples + i."""

    def __init__(self, model: Any, gaps: Gaps, effort: Effort):
        self.model, self.gaps, self.effort = model, gaps, effort
        self.output, self.xp = model.distribution, devices.array_module(model.device)
        self.places: list[int] = np.flatnonzero(gaps.missing).tolist()
        self.n_gaps = gaps.span.shape[1]
        self.owners = self.copies(effort.n_samples)

    def fill(self) -> Array:
        """`n_samples` filled copies of each span, (G, B · n_samples, D)."""
        raise NotImplementedError

    def score(self) -> Array:
        """The log-probability that `fill` gives each gap its true steps, (B,)."""
        raise NotImplementedError

    def copies(self, count: int) -> Array:
        """The gap that each row belongs to, if each has `count` rows."""
        return self.xp.arange(self.n_gaps * count) // count

    def log_probability(self, logits: Array, x: Array) -> Array:
        return mg.raw(self.output.log_prob(x, logits))


class Sweeping(Strategy):
    """A strategy that redraws the missing steps from left to right, each from a conditional.

    As a Markov chain it is Gibbs sampling. The chance that the last sweep ends on the truth is the
    product of the conditionals of the true steps, and the score is its mean over the chains.
    """

    def __init__(self, model: Any, gaps: Gaps, effort: Effort):
        super().__init__(model, gaps, effort)
        self.reader = model.forward_reader
        self.before: State = self.reader(gaps.left, None, gaps.left_lengths)[1]

    def start(self) -> Array:
        """The chains' first values, (G, B · n_samples, D)."""
        raise NotImplementedError

    def conditionals(self, x: Array, owners: Array) -> Callable[[int, State], Array]:
        """For one sweep over x: a function from t and the state before t to the logits of x_t."""
        raise NotImplementedError

    def sweep(self, x: Array, owners: Array, conditional: Any = None, force: bool = False) -> Array:
        """Redraw the missing steps of x in place, or `force` them to the truth and score that."""
        conditional = conditional or self.conditionals(x, owners)
        state, read, total = take(self.before, owners), 0, 0
        for t in self.places:
            if t:
                state, read = self.reader(x[read:t], state)[1], t
            logits = conditional(t, state)
            x[t] = self.gaps.span[t, owners] if force else self.output.sample(logits)
            if force:
                total = total + self.log_probability(logits, x[t])
        return total

    def after_sweeps(self, count: int) -> Array:
        x = self.start()
        for _ in range(count):
            self.sweep(x, self.owners)
        return x

    def fill(self) -> Array:
        return self.after_sweeps(self.effort.sweeps)

    def score(self) -> Array:
        x = self.after_sweeps(self.effort.sweeps - 1)
        return log_mean_exp(self.sweep(x, self.owners, force=True).reshape(self.n_gaps, -1))


def log_mean_exp(log_p: Array) -> Array:
    """The log of the mean *probability* along the last axis."""
    return mg.logsumexp(log_p, axis=-1) - math.log(log_p.shape[-1])


def pieces(n_rows: int, steps_per_row: int) -> Iterator[slice]:
    """Slices that cover so many rows, with about `STEPS_AT_ONCE` steps in each."""
    size = max(STEPS_AT_ONCE // steps_per_row, 1)
    return (slice(start, start + size) for start in range(0, n_rows, size))
