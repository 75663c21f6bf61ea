"""A batch of gaps, and the interface of the strategies in batched.py that fill and score it.

The *span* of a sequence runs from its first missing step to its last. The known steps on each side
of the span are its *context*. Shapes use G for the length of the span, B for the number of
sequences, and D for the size of a step. Each sequence may have several *rows*: one for each of its
samples, chains or particles. `owners` (rows,) holds the number of the sequence that each row is of.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import minigrad as mg
from minigrad.arrays import Array, HostArray, devices
from minigrad.models.sequence.strategies import StepModel

STEPS_AT_ONCE = 8192  # rows × time steps in one call of a network, which bounds the memory


class Gaps(NamedTuple):
    """The spans of B sequences, and their contexts. A context is its steps and their B lengths."""

    span: Array  # (G, B, D), with NaN for what is missing
    missing: HostArray  # (G,) booleans: the steps that have a NaN in any sequence
    left: tuple[Array, HostArray] | None = None  # (L, B, D) and (B,): the steps before the span
    right: tuple[Array, HostArray] | None = None  # the steps after it, in the same shapes


class Effort(NamedTuple):
    """How much work a strategy does. `SequenceModel.gap_log_likelihood` describes the fields."""

    n_samples: int
    sweeps: int
    lookahead: int


class Strategy:
    """Fills and scores one batch of gaps. Sample i of sequence b is row b·n_samples + i."""

    def __init__(self, model: StepModel, gaps: Gaps, effort: Effort):
        self.model, self.gaps, self.effort = model, gaps, effort
        self.distribution, self.xp = model.distribution, devices.module_of(gaps.span)
        self.missing_steps: list[int] = np.flatnonzero(gaps.missing).tolist()
        self.n_gaps = gaps.span.shape[1]
        self.owners = self.owners_of(effort.n_samples)

    def fill(self) -> Array:
        """`n_samples` filled copies of each span, (G, B · n_samples, D)."""
        raise NotImplementedError

    def score(self, truth: Array) -> Array:
        """The log-probability (B,) that `fill` turns each span into the `truth` (G, B, D)."""
        raise NotImplementedError

    def impute(self, means: bool) -> Array:
        """One filling of each span, or with `means` the mean of its fillings: (G, B, D)."""
        self.owners = self.owners_of(self.effort.n_samples if means else 1)
        return self.mean_over_rows(self.fill())

    def owners_of(self, count: int) -> Array:
        """The sequence that each row belongs to, if each has `count` rows: 0, …, 0, 1, …, 1, …"""
        rows: Array = self.xp.arange(self.n_gaps * count)
        return rows // count

    def mean_over_rows(self, x: Array) -> Array:
        """Average x (G, rows, D) over the rows of each sequence, giving (G, B, D)."""
        return x.reshape(len(x), self.n_gaps, -1, x.shape[-1]).mean(axis=2)

    def log_probability(self, x: Array, logits: Array) -> Array:
        """log P(x | logits) of each step of x (..., D), as a plain array (...)."""
        return mg.raw(self.distribution.log_prob(x, logits))


def pieces(n_rows: int, steps_per_row: int) -> Iterator[slice]:
    """Split `n_rows` rows into slices of about `STEPS_AT_ONCE` steps each, to bound the memory."""
    size = max(STEPS_AT_ONCE // max(steps_per_row, 1), 1)
    return (slice(start, start + size) for start in range(0, n_rows, size))


def stretches(holes: HostArray, context: int, copies: int) -> Iterator[tuple[HostArray, HostArray]]:
    """Cut one long sequence into batches of short, overlapping stretches, for `impute`.

    `holes` (T,) marks the steps that have a NaN, and each stretch will be given `copies` rows. Each
    batch is a pair of (G, B) arrays: the times of B stretches, and a mask of the times to keep.

    The kept blocks cover every hole once, and have `context` steps on each side where the sequence
    allows. No batch has two neighbouring blocks, so each can be drawn given what is already drawn
    of its neighbours.
    """
    total, block = len(holes), 4 * context
    block, width = (total, total) if total <= 6 * context else (block, 6 * context)
    blocks = np.unique(np.flatnonzero(holes) // block)
    for apart in (blocks[blocks % 2 == 0], blocks[blocks % 2 == 1]):
        for piece in pieces(len(apart), width * copies // 16):
            starts = np.clip(apart[piece] * block - context, 0, total - width)
            steps = starts + np.arange(width)[:, None]
            yield steps, steps // block == apart[piece]
