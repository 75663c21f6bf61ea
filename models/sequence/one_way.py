"""Models of P(x_t | the steps before t), and the strategies that use them."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, HostArray, devices
from minigrad.models.model import FitOptions
from minigrad.models.sequence.gaps import Conditional, Effort, Gaps, Strategy, Sweeping, pieces
from minigrad.models.sequence.model import SequenceModel
from minigrad.models.sequence.networks import State, take
from minigrad.models.sequence.recurrent import RecurrentModel
from minigrad.models.sequence.windows import padded


class Independent(Strategy):
    """Draws each missing step from the model's bias alone."""

    def logits(self, x: Array) -> Array:
        logits = mg.raw(self.output.logits(self.model.bias))
        return np.broadcast_to(logits, (*x.shape[:-1], len(logits)))

    def fill(self) -> Array:
        x = self.gaps.span[:, self.owners]
        x[self.places] = self.output.complete(x[self.places], self.logits(x[self.places]))
        return x

    def score(self, truth: Array) -> Array:
        return self.log_probability(truth, self.logits(truth))[self.places].sum(axis=0)

    def impute(self, means: bool) -> Array:
        return self.output.complete(self.gaps.span, self.logits(self.gaps.span), means)


class OneWay(Sweeping):
    """Draws each missing step given those before it (Eq. 2.41), and ignores what follows."""

    def predict(self, t: int, state: State) -> Array:
        return self.model.logits(self.model.forward_reader.summary(state))

    def ancestral(self, owners: Array) -> Array:
        return self.sweep(self.gaps.span[:, owners], owners, self.predict)

    def fill(self) -> Array:
        return self.ancestral(self.owners)

    def score(self, truth: Array) -> Array:
        return self.step_scores(truth, self.before)[self.places].sum(axis=0)

    def step_scores(self, x: Array, state: State) -> Array:
        """log P(x_t | the steps before t), of shape (T, rows). It is 0 at padding."""
        return self.log_probability(x, self.model.logits(self.model.read(x, state)[0]))

    def resample(self, log_weights: Array, points: Array) -> Array:
        """Rows drawn by their weights within their gap. Gap b's share the line from b to b + 1."""
        weights = mg.softmax(log_weights.reshape(self.n_gaps, -1).astype("float64"))
        return np.searchsorted(np.cumsum(weights.ravel())[:-1], points)


class ParticleFilter(OneWay):
    """One-way fillings that take in what follows: P(missing | known), as their number grows.

    At each step the fillings, or particles, are resampled by how well they predicted its known
    values. After many steps all descend from one, so a mean is taken `lookahead` steps behind.
    """

    def impute(self, means: bool) -> Array:
        span, count, rng = self.gaps.span, self.effort.n_samples, mg.random.current()
        x, state = span[:, self.owners], take(self.before, self.owners)
        for t in range(len(x)):
            logits = mg.raw(self.predict(t, state))
            offsets = rng.uniform(self.n_gaps, "float64", self.model.device)[self.owners]
            evenly = (self.xp.arange(len(self.owners)) + offsets) / count
            chosen = self.resample(self.log_probability(x[t], logits), evenly)
            recent = slice(max(t - self.effort.lookahead, 0) if means else 0, t)
            x[recent] = x[recent, chosen]
            x[t] = self.output.complete(x[t], logits[chosen])
            state = self.model.read(x[t : t + 1], take(state, chosen))[1]
        one = self.copies(1) * count + rng.integers(count, self.n_gaps, self.model.device)
        return self.mean_of(x) if means else x[:, one]


class BayesianMCMC(OneWay):
    """Gibbs sampling in the one-way model: P(x_t = a | rest) ∝ Π_{τ ≥ t} P(x_τ | x_{<τ}, x_t = a).

    Every update tries every symbol a and reads on from there, which is why it is costly.

    An update costs up to (the gap + `lookahead`) × the size of the alphabet steps of the cell.
    """

    fill, score = Sweeping.fill, Sweeping.score

    def __init__(self, model: SequenceModel, gaps: Gaps, effort: Effort):
        if model.output != "categorical":
            raise ValueError(
                f'"bayesian_mcmc" tries every value of a step, and {model.output} steps have too '
                'many: use "one_way", `impute`, or a bidirectional model'
            )
        super().__init__(model, gaps, effort)
        self.ahead = gaps.span[:0] if gaps.right is None else gaps.right[0][: effort.lookahead]

    def evidence(self, x: Array, owners: Array, state: State) -> tuple[Array, Array]:
        """The log-probabilities of each step of x, and of all of the right context after it."""
        scores = self.step_scores(np.concatenate([x, self.ahead[:, owners]]), state)
        return scores[: len(x)], scores[len(x) :].sum(axis=0)

    def conditionals(self, x: Array, owners: Array) -> Conditional:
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
        offsets = mg.random.current().uniform(len(self.owners), "float64", self.model.device)
        chosen = self.resample(np.concatenate(log_weights), self.owners + offsets)
        return np.concatenate(fillings, axis=1)[:, chosen]


class OneGram(SequenceModel):
    """The baseline in which steps are independent, with the frequencies of the training data."""

    strategies: ClassVar[dict[str, type[Strategy]]] = {"one_gram": Independent}
    _imputer = Independent

    def forward(self, x: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        return np.broadcast_to(
            self.distribution.logits(self.bias), (*np.shape(x)[:-1], len(self.bias))
        )

    def fit(self, sequences: Sequence[ArrayLike], **ignored: object) -> Self:
        """Count, or take means and variances. The other models' options change nothing here."""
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
        "one_way": OneWay,
        "bayesian_mcmc": BayesianMCMC,
    }
    _imputer = ParticleFilter

    def forward(self, x: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        before, _ = self.read(self.as_input(x), noisy=self.training)
        return self.logits(before)

    def log_likelihood(self, sequences: Sequence[ArrayLike]) -> HostArray:
        """log P(x) of each sequence, exactly."""
        checked = self._checked(sequences)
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
        carried = [Tensor(part) for part in self.forward_reader.start(batch_size)]

        def loss(x: Array, seen: Array, continues: Array) -> Array:
            state = [mg.raw(part)[:, : len(continues)] * continues[:, None] for part in carried]
            before, state = self.read(seen, state, noisy=True)
            for part, new in zip(carried, state, strict=True):
                part.edit()[:, : len(continues)] = new
            return self._shares(x, self.logits(before)).sum()

        return loss
