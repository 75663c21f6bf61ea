"""Models of P(x_t | the steps before t), and the three strategies that use them."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, HostArray, devices
from minigrad.models.model import FitOptions
from minigrad.models.sequence.gaps import Effort, Gaps, Strategy, Sweeping, pieces
from minigrad.models.sequence.model import RecurrentModel, SequenceModel
from minigrad.models.sequence.networks import State, take
from minigrad.models.sequence.windows import padded, times


class Independent(Strategy):
    """Draws each missing step from the model's bias alone."""

    def fill(self) -> Array:
        x = self.gaps.span[:, self.owners]
        x[self.places] = self.output.sample(np.zeros_like(x[self.places]) + self.model.bias.data)
        return x

    def score(self) -> Array:
        truth = self.gaps.span[self.places]
        return self.log_probability(np.zeros_like(truth) + self.model.bias.data, truth).sum(axis=0)


class OneWay(Sweeping):
    """Draws each missing step given those before it (Eq. 2.41), and ignores what follows."""

    def ancestral(self, owners: Array) -> Array:
        x = self.gaps.span[:, owners]
        self.sweep(x, owners, lambda t, state: self.model.logits(self.reader.summary(state)))
        return x

    def fill(self) -> Array:
        return self.ancestral(self.owners)

    def score(self) -> Array:
        return self.step_scores(self.gaps.span, self.before)[self.places].sum(axis=0)

    def step_scores(self, x: Array, state: State) -> Array:
        """log P(x_t | the steps before t), of shape (T, rows)."""
        return self.log_probability(self.model.logits(self.reader(x, state)[0]), x)


class BayesianMCMC(OneWay):
    """Gibbs sampling in the one-way model: P(x_t = a | rest) ∝ Π_{τ ≥ t} P(x_τ | x_{<τ}, x_t = a).

    Every update tries every symbol a and reads on from there, which is why it is costly.
    """

    fill, score = Sweeping.fill, Sweeping.score

    def __init__(self, model: Any, gaps: Gaps, effort: Effort):
        if model.output != "categorical":
            raise ValueError(
                f'"bayesian_mcmc" tries every value of a step, and a roll has 2^{model.n_visible}: '
                'use "one_way", or a bidirectional model'
            )
        super().__init__(model, gaps, effort)
        self.ahead = gaps.right[: effort.lookahead]
        self.real_ahead = times(self.ahead) < self.xp.asarray(gaps.right_lengths)

    def evidence(self, x: Array, owners: Array, state: State) -> tuple[Array, Array]:
        """The log-probabilities of each step of x, and of all of the right context after it."""
        scores = self.step_scores(np.concatenate([x, self.ahead[:, owners]]), state)
        return scores[: len(x)], (scores[len(x) :] * self.real_ahead[:, owners]).sum(axis=0)

    def conditionals(self, x: Array, owners: Array) -> Callable[[int, State], Array]:
        size = self.model.n_visible
        symbols = self.xp.eye(size, dtype=x.dtype)

        def conditional(t: int, state: State) -> Array:
            # Chains of one gap that agree on all other steps share their trials.
            others = [x[place].argmax(axis=-1) for place in self.places if place != t]
            keys = devices.asarray(np.stack([owners, *others], axis=1), "cpu")
            _, firsts, same_as = np.unique(keys, axis=0, return_index=True, return_inverse=True)
            chains, logits = self.xp.asarray(firsts), []
            trials = self.xp.arange(len(chains) * size)
            for piece in pieces(len(trials), len(x) - t + len(self.ahead)):
                chain = chains[trials[piece] // size]
                trial = x[t:, chain]
                trial[0] = symbols[trials[piece] % size]
                inside, after = self.evidence(trial, owners[chain], take(state, chain))
                logits.append(inside.sum(axis=0) + after)
            return np.concatenate(logits).reshape(-1, size)[same_as.ravel()]

        return conditional

    def start(self) -> Array:
        """One-way fillings, resampled by how well they explain the known steps that follow them.

        Changing one symbol at a time rarely leads from one word to another, so the start matters.
        There are as many fillings as one update has trials.
        """
        pool = self.copies(self.effort.n_samples * self.model.n_visible)
        known = devices.asarray(~self.gaps.missing[:, None], self.model.device)
        fillings, log_weights = [], []
        for piece in pieces(len(pool), len(known) + len(self.ahead)):
            x = self.ancestral(pool[piece])
            inside, after = self.evidence(x, pool[piece], take(self.before, pool[piece]))
            fillings.append(x)
            log_weights.append((inside * known).sum(axis=0) + after)
        weights = mg.softmax(np.concatenate(log_weights).reshape(self.n_gaps, -1).astype("float64"))
        # Gap b's weights sum to 1, so its fillings share the stretch from b to b + 1.
        points = self.owners + mg.random.current().uniform(
            len(self.owners), "float64", self.model.device
        )
        chosen = np.searchsorted(np.cumsum(weights.ravel())[:-1], points)
        return np.concatenate(fillings, axis=1)[:, chosen]


class OneGram(SequenceModel):
    """The baseline in which steps are independent, with the frequencies of the training data."""

    strategies: ClassVar[dict[str, type[Strategy]]] = {"one_gram": Independent}

    def forward(self, x: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        return np.broadcast_to(self.bias, np.shape(x))

    def fit(self, sequences: Sequence[ArrayLike], **ignored: object) -> Self:
        """Count the symbols or notes. The other models' options have nothing to change here."""
        if unknown := sorted(
            set(ignored) - {"length", "carry", "clip", *FitOptions.__annotations__}
        ):
            raise TypeError(f"fit() got an unexpected keyword argument {unknown[0]!r}")
        self._initialize_unfrozen([sequences])
        self.trained = True
        return self

    def log_likelihood(self, sequences: Sequence[ArrayLike]) -> HostArray:
        """log P(x) of each sequence."""
        return self.gap_log_likelihood(sequences, [np.ones(len(x), bool) for x in sequences], 1)


class OneWayRNN(RecurrentModel):
    """P(x) = Π_t P(x_t | x_1 … x_{t−1}) (Berglund 2017, Eqs. 2.41 and 2.42).

    See `SequenceModel` for the data and methods, and `NetworkOptions` for the options.
    """

    strategies: ClassVar[dict[str, type[Strategy]]] = {
        "one_way": OneWay,
        "bayesian_mcmc": BayesianMCMC,
    }

    def forward(self, x: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        before, _ = self.forward_reader(self.as_input(x), noisy=self.training)
        return self.logits(before)

    def log_likelihood(self, sequences: Sequence[ArrayLike]) -> HostArray:
        """log P(x) of each sequence, exactly."""
        checked = self._checked(sequences)
        order, totals = np.argsort([len(x) for x in checked]), np.zeros(len(checked))
        with mg.no_grad():
            for members in np.split(order, range(64, len(order), 64)):
                (steps, lengths), state = padded([checked[i] for i in members]), None
                for piece in pieces(len(steps), len(members)):
                    x = self._vectors(steps[piece])
                    before, state = self.forward_reader(x, state)
                    scores = self.distribution.log_prob(x, self.logits(before)).numpy()
                    totals[members] += scores.sum(axis=0, where=times(steps)[piece] < lengths)
        return totals

    def _carrying_loss(self, batch_size: int) -> Callable[[Array, Array, Array], Array]:
        carried = [Tensor(part) for part in self.forward_reader.start(batch_size)]

        def loss(x: Array, lengths: Array, continues: Array) -> Array:
            state = [part.data[:, : len(lengths)] * continues[:, None] for part in carried]
            before, state = self.forward_reader(x, state, noisy=True)
            for part, new in zip(carried, state, strict=True):
                part.edit()[:, : len(lengths)] = new
            return self._mean_loss(self.logits(before), x, times(x) < lengths)

        return loss
