"""The strategies of strategies.py, for many gaps at once. These are what a model's `fill` runs.

They draw from the same conditionals as the plain functions, with two savings. The context is read
once, and only the RNN's state at the edge of the span is kept. And all sequences, chains and orders
stand side by side as the rows of one batch. gaps.py defines span, context, rows and owners.
"""

import itertools
import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

import minigrad as mg
from minigrad.arrays import Array, HostArray, devices
from minigrad.arrays.types import Index
from minigrad.models.sequence.gaps import Effort, Gaps, Strategy, pieces
from minigrad.models.sequence.recurrent import RecurrentModel, State, select_rows
from minigrad.models.sequence.strategies import Conditional, log_mean_exp, sweep, sweep_score
from minigrad.models.sequence.windows import reverse

# From spans x (G, rows, D), a time t and the forward state just before t to the logits of x_t.
StateConditional = Callable[[Array, int, State], Array]


class BatchedOneGram(Strategy):
    """`strategies.one_gram`: draws all missing steps at once, from the model's bias alone."""

    def logits(self, x: Array) -> Array:
        """The same logits for every step of x (..., D)."""
        logits = mg.raw(self.distribution.logits(self.model.bias))
        return np.broadcast_to(logits, (*x.shape[:-1], len(logits)))

    def fill(self) -> Array:
        x, t = self.gaps.span[:, self.owners], self.missing_steps
        x[t] = self.distribution.complete(x[t], self.logits(x[t]))
        return x

    def score(self, truth: Array) -> Array:
        return self.log_probability(truth, self.logits(truth))[self.missing_steps].sum(axis=0)

    def impute(self, means: bool) -> Array:
        return self.distribution.complete(self.gaps.span, self.logits(self.gaps.span), means)


class RecurrentStrategy(Strategy):
    """Runs a model's RNNs over the span, starting from their states at the ends of the context."""

    model: RecurrentModel

    @cached_property
    def before(self) -> State:
        """The forward RNN's state after the left context, for each of the B sequences."""
        if self.gaps.left is None:
            return self.model.forward_reader.start(self.n_gaps)
        steps, lengths = self.gaps.left
        return self.model.read(steps, lengths=lengths)[1]

    @cached_property
    def after(self) -> State:
        """The backward RNN's state after it has read the right context from its far end."""
        if self.gaps.right is None:
            return self.model.backward_reader.start(self.n_gaps)
        steps, lengths = self.gaps.right
        steps = reverse(steps, self.xp.asarray(lengths))
        return self.model.read(steps, lengths=lengths, backward=True)[1]

    def left_to_right(self, owners: Array, logits_at: StateConditional) -> Conditional[int]:
        """The conditional for one left-to-right sweep. It carries the forward state along.

        Each call reads only the steps since the last call, so t must grow from call to call.
        """
        state, n_read = select_rows(self.before, owners), 0

        def conditional(x: Array, t: int) -> Array:
            nonlocal state, n_read
            if t:
                state, n_read = self.model.read(x[n_read:t], state)[1], t
            return logits_at(x, t, state)

        return conditional

    # For a one-way model.

    def next_logits(self, state: State) -> Array:
        """The logits of the step that follows a forward `state` (Eq. 2.41), for each row."""
        return self.model.logits(self.model.forward_reader.summary(state))

    def ancestral(self, owners: Array) -> Array:
        """Spans (G, rows, D) whose missing steps are each drawn given the steps before them."""
        holed = self.gaps.span[:, owners]
        conditional = self.left_to_right(owners, lambda x, t, state: self.next_logits(state))
        return sweep(self.model, holed, holed, self.missing_steps, conditional)

    def step_scores(self, x: Array, state: State) -> Array:
        """log P(x_t | the steps before t) as (T, rows), where x follows `state`. Padding gets 0."""
        return self.log_probability(x, self.model.logits(self.model.read(x, state)[0]))

    # For a bidirectional model.

    def backward_summaries(self, x: Array, owners: Array) -> Array:
        """For each step of x (G, rows, D), the backward RNN's summary of the steps after it."""
        return self.model.read(x[::-1], select_rows(self.after, owners), backward=True)[0][::-1]

    def two_way_logits(self, x: Array, owners: Array, at: Index = ...) -> Array:
        """The logits of the steps x[at] of x (G, rows, D), given what is known of the others."""
        before = self.model.read(x, select_rows(self.before, owners))[0]
        return self.model.logits(before[at], self.backward_summaries(x, owners)[at])


class BatchedOneWay(RecurrentStrategy):
    """`strategies.one_way`. The true steps are all known, so one pass scores them."""

    def fill(self) -> Array:
        return self.ancestral(self.owners)

    def score(self, truth: Array) -> Array:
        return self.step_scores(truth, self.before)[self.missing_steps].sum(axis=0)


class BatchedNADE(RecurrentStrategy):
    """`strategies.nade`. Each row has its own random order."""

    def fill(self) -> Array:
        x, rows = self.gaps.span[:, self.owners], self.xp.arange(len(self.owners))
        # Sorting by random keys shuffles each row's missing steps. Known steps have the key 0, so
        # they come last, and a visit to one changes nothing.
        keys = mg.random.current().uniform_like(x[..., 0]) * np.isnan(x).any(axis=-1)
        times = np.argsort(-keys, axis=0)[: int((keys > 0).sum(axis=0).max())]  # (visits, rows)
        order = [(t, rows) for t in times]
        return sweep(self.model, x, x, order, lambda x, at: self.two_way_logits(x, self.owners, at))

    def impute(self, means: bool) -> Array:
        """Any missing step may come first in the order, so one pass gives the means of all."""
        if not means:
            return super().impute(means)
        logits = self.two_way_logits(self.gaps.span, self.owners_of(1))
        return self.distribution.complete(self.gaps.span, logits, means)

    def orders(self) -> HostArray:
        """All permutations of the missing steps, as rows, but at most `n_samples` random ones."""
        count, wanted = len(self.missing_steps), self.effort.n_samples
        if wanted * count**2 > 10**8:
            raise ValueError(
                f"{wanted} orders of {count} missing steps are too many to score: "
                "n_samples times the square of the missing steps may be at most 10⁸"
            )
        if count <= 20 and math.factorial(count) <= wanted:
            return np.array(list(itertools.permutations(range(count))))
        return np.argsort(mg.random.current().uniform((wanted, count), device="cpu"), axis=1)

    def score(self, truth: Array) -> Array:
        """`strategies.nade_score`, with one pass of the network for each set of missing steps.

        Different orders pass through the same sets: the 120 orders of five steps have only 31.
        """
        # ranks[o, i] is when order o reveals missing step i, and still_missing[o, i, j] tells
        # whether step j is missing at that moment.
        ranks, count = self.orders(), len(self.missing_steps)
        still_missing = ranks[:, None, :] >= ranks[:, :, None]
        sets, which = np.unique(still_missing.reshape(-1, count), axis=0, return_inverse=True)
        masks = np.zeros((len(truth), len(sets)), bool)
        masks[self.missing_steps] = sets.T
        hidden = devices.asarray(masks, self.model.device)

        scores, rows = [], self.xp.arange(self.n_gaps * len(sets))
        for piece in pieces(len(rows), len(masks)):
            owners, chosen = rows[piece] // len(sets), rows[piece] % len(sets)
            x = truth[:, owners]
            logits = self.two_way_logits(np.where(hidden[:, chosen, None], np.nan, x), owners)
            scores.append(self.log_probability(x, logits)[self.missing_steps])
        # table[b, s, i] is the log-probability of sequence b's true step i while set s is missing.
        table = np.concatenate(scores, axis=1).T.reshape(self.n_gaps, len(sets), count)
        return log_mean_exp(table[:, which.reshape(ranks.shape), np.arange(count)].sum(axis=-1))


class GibbsChains(RecurrentStrategy):
    """Markov chains, one in each row, that redraw the missing steps from left to right."""

    def start(self) -> Array:
        """The chains' first values, (G, B · n_samples, D)."""
        raise NotImplementedError

    def conditional(self, x: Array) -> Conditional[int]:
        """Return f(x, t), the logits of P(x_t | all other steps), for one sweep from this x."""
        raise NotImplementedError

    def run(self, sweeps: int) -> Array:
        """The chains' values (G, rows, D) after that many sweeps."""
        x, holed = self.start(), self.gaps.span[:, self.owners]
        for _ in range(sweeps):
            x = sweep(self.model, x, holed, self.missing_steps, self.conditional(x))
        return x

    def fill(self) -> Array:
        return self.run(self.effort.sweeps)

    def score(self, truth: Array) -> Array:
        """`strategies.chain_score` of each sequence, from its `n_samples` chains."""
        x, truth = self.run(self.effort.sweeps - 1), truth[:, self.owners]
        scores = sweep_score(self.model, x, truth, self.missing_steps, self.conditional(x))
        return log_mean_exp(scores.reshape(self.n_gaps, -1))


class BatchedGSN(GibbsChains):
    """`strategies.gsn`, with another start for real-valued steps.

    A sweep changes nothing to the right of the step that it has reached, so the backward states
    are computed once per sweep. In one unbroken gap, an update costs one step of each RNN.
    """

    def start(self) -> Array:
        if self.model.output != "gaussian":
            effort = self.effort._replace(n_samples=len(self.owners) // self.n_gaps)
            return BatchedOneGram(self.model, self.gaps, effort).fill()
        # Through a smooth series the chain moves slowly, so it starts at the predicted means.
        logits = self.two_way_logits(self.gaps.span, self.owners_of(1))
        return self.distribution.complete(self.gaps.span, logits, means=True)[:, self.owners]

    def conditional(self, x: Array) -> Conditional[int]:
        after, reader = self.backward_summaries(x, self.owners), self.model.forward_reader
        return self.left_to_right(
            self.owners, lambda x, t, state: self.model.logits(reader.summary(state), after[t])
        )


class BatchedBayesianMCMC(GibbsChains):
    """`strategies.bayesian_mcmc`, with a better start and only `lookahead` steps of right context.

    Every update tries every symbol and reads on from there, which is why it is costly: up to
    (the span + `lookahead`) × the size of the alphabet steps of the RNN.
    """

    def __init__(self, model: RecurrentModel, gaps: Gaps, effort: Effort):
        if model.output != "categorical":
            raise ValueError(
                f'"bayesian_mcmc" tries every value of a step, and {model.output} steps have too '
                'many: use "one_way", `impute`, or a bidirectional model'
            )
        super().__init__(model, gaps, effort)
        self.ahead = gaps.span[:0] if gaps.right is None else gaps.right[0][: effort.lookahead]

    def evidence(self, x: Array, owners: Array, state: State) -> tuple[Array, Array]:
        """The log-probabilities of each step of x (T, rows), and of the right context (rows,).

        x runs to the end of the span, and `state` is the forward state just before it.
        """
        scores = self.step_scores(np.concatenate([x, self.ahead[:, owners]]), state)
        return scores[: len(x)], scores[len(x) :].sum(axis=0)

    def conditional(self, x: Array) -> Conditional[int]:
        return self.left_to_right(self.owners, self.posterior)

    def posterior(self, x: Array, t: int, state: State) -> Array:
        """`strategies.posterior` of each chain: (rows, D). A trial is a chain with x_t replaced."""
        size, owners = self.model.n_visible, self.owners
        symbols = self.xp.eye(size, dtype=x.dtype)
        # Chains of one sequence that agree on all other steps share their trials.
        others = [x[other].argmax(axis=-1) for other in self.missing_steps if other != t]
        keys = devices.asarray(np.stack([owners, *others], axis=1), "cpu")
        _, firsts, same_as = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        chains, logits = self.xp.asarray(firsts), []
        trials = self.xp.arange(len(chains) * size)
        for piece in pieces(len(trials), len(x) - t + len(self.ahead)):
            chain = chains[trials[piece] // size]
            trial = x[t:, chain]
            trial[0] = symbols[trials[piece] % size]
            inside, after = self.evidence(trial, owners[chain], select_rows(state, chain))
            logits.append(inside.sum(axis=0) + after)
        return np.concatenate(logits).reshape(-1, size)[same_as.ravel()]

    def start(self) -> Array:
        """One-way fillings, resampled by how well they explain the known steps that follow them.

        Changing one symbol at a time rarely leads from one word to another, so the start matters.
        The pool has `n_visible` fillings for each chain: as many as one update has trials.
        """
        pool = self.owners_of(self.effort.n_samples * self.model.n_visible)
        known = devices.asarray(~self.gaps.missing[:, None], self.model.device)
        fillings, log_weights = [], []
        for piece in pieces(len(pool), len(known) + len(self.ahead)):
            x = self.ancestral(pool[piece])
            inside, after = self.evidence(x, pool[piece], select_rows(self.before, pool[piece]))
            fillings.append(x)
            log_weights.append((inside * known).sum(axis=0) + after)
        offsets = mg.random.current().uniform(len(self.owners), "float64", self.model.device)
        chosen = resample(np.concatenate(log_weights), self.n_gaps, self.owners + offsets)
        return np.concatenate(fillings, axis=1)[:, chosen]


class ParticleFilter(RecurrentStrategy):
    """`OneWayRNN.impute`: a particle filter for P(missing | known). It is not in the paper.

    The particles are one-way fillings. At each step they are resampled by how well they predicted
    its known values, so later steps inform earlier ones, exactly as the particles grow in number.
    After many steps all descend from one ancestor, so for a mean only the last `lookahead` steps
    are resampled (fixed-lag smoothing).
    """

    def impute(self, means: bool) -> Array:
        span, count, rng = self.gaps.span, self.effort.n_samples, mg.random.current()
        x, state = span[:, self.owners], select_rows(self.before, self.owners)
        for t in range(len(x)):
            logits = mg.raw(self.next_logits(state))
            # Systematic resampling: evenly spaced points, with one random offset per sequence.
            offsets = rng.uniform(self.n_gaps, "float64", self.model.device)[self.owners]
            points = (self.xp.arange(len(self.owners)) + offsets) / count
            chosen = resample(self.log_probability(x[t], logits), self.n_gaps, points)
            recent = slice(max(t - self.effort.lookahead, 0) if means else 0, t)
            x[recent] = x[recent, chosen]
            x[t] = self.distribution.complete(x[t], logits[chosen])
            state = self.model.read(x[t : t + 1], select_rows(state, chosen))[1]
        one_each = self.owners_of(1) * count + rng.integers(count, self.n_gaps, self.model.device)
        return self.mean_over_rows(x) if means else x[:, one_each]


def resample(log_weights: Array, n_gaps: int, points: Array) -> Array:
    """Draw row numbers in proportion to their weights (rows,) within each sequence, by inverse CDF.

    Sequence b's CDF occupies [b, b + 1), so each of the `points` there selects one of b's rows.
    """
    weights = mg.softmax(log_weights.reshape(n_gaps, -1).astype("float64"))
    return np.searchsorted(np.cumsum(weights.ravel())[:-1], points)
