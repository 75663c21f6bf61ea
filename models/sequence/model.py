"""The interface of all sequence models: train, fill gaps, score gaps, sample."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, Unpack

import numpy as np

import minigrad as mg
from minigrad import nn, optim
from minigrad.arrays import Array, devices
from minigrad.data import check_counts
from minigrad.models.model import Model
from minigrad.models.sequence.gaps import Effort, Gaps, Strategy, pieces
from minigrad.models.sequence.outputs import OUTPUTS
from minigrad.models.sequence.windows import Batch, Windows, padded, real_steps

_DECAY = optim.linear_decay()


class SequenceModel(Model):
    """A model of sequences whose steps have `n_visible` possible symbols, or keys.

    With `output="categorical"` a sequence is a vector of symbol numbers (see `Alphabet`). With
    "bernoulli" it is a (T, n_visible) roll of zeros and ones. Sequences may differ in length.
    Calling the model on vectors x (T, B, n_visible) gives the logits of every step.
    """

    strategies: ClassVar[dict[str, type[Strategy]]]  # the first is the default

    def __init__(
        self, n_visible: int, output: str, seed: int | None, device: str | None, dtype: Any
    ):
        super().__init__(seed)
        if output not in OUTPUTS:
            raise ValueError(f'output must be "categorical" or "bernoulli", not {output!r}')
        check_counts(n_visible=n_visible)
        self.n_visible, self.output = n_visible, output
        self.distribution = OUTPUTS[output](n_visible)
        self.bias = nn.Parameter(mg.zeros(n_visible, dtype, device))

    # ------------------------------------------------------------------------------- training

    def loss(self, sequences: Sequence[Any]) -> Array:
        """The mean of −log P(x_t | the steps that the model reads) over all steps."""
        steps, lengths = padded(self._checked(sequences))
        with self.rng:
            return self._loss(self._vectors(steps), lengths)

    def _loss(self, x: Array, lengths: Array) -> Array:
        return self._mean_loss(self(mg.Tensor(x), lengths), x, real_steps(x, lengths))

    def _mean_loss(self, logits: Array, x: Array, counted: Array) -> Array:
        weights = counted / -np.maximum(counted.sum(), 1)
        return (self.distribution.log_probability(logits, x) * weights).sum()

    def _carrying_loss(self) -> Callable[[Array, Batch], Array]:
        raise ValueError(f"{type(self).__name__} cannot carry its state: only OneWayRNN can")

    def fit(
        self,
        sequences: Sequence[Any],
        *,
        epochs: int = 10,
        batch_size: int = 16,
        lr: float = 0.01,
        length: int = 32,
        carry: bool = False,
        clip: float | None = 5.0,
        optimizer: optim.Optimizer | None = None,
        schedule: Callable[[float], float] | None = _DECAY,
        **options: Unpack[optim.TrainOptions],
    ) -> Self:
        """Train on windows of `length` steps, by Adam with a rate that falls linearly to 0.

        carry:     take the windows in order and start each from the state that the last one left:
                   truncated backpropagation through time. For `OneWayRNN`.
        clip:      the largest norm of the gradient.
        optimizer: one over this model's parameters, in place of Adam and `lr`.
        """
        checked = self._checked(sequences)
        check_counts(length=length)
        if clip is not None and not clip > 0:
            raise ValueError(f"clip must be positive or None, got {clip}")
        if carry and options.get("comm") is not None:
            raise ValueError("carry=True keeps its state in one process, so it cannot use comm=")
        carrying_loss = self._carrying_loss() if carry else None
        parameters = list(self.parameters())
        optimizer = optimizer or optim.Adam(parameters, lr=lr)
        if not self.bias.numpy().any():  # a new model starts as the one-gram model
            self._count(checked)

        def loss(*parts: Array) -> Array:
            batch = Batch(*parts)
            x = self._vectors(batch.steps.swapaxes(0, 1).copy())
            return carrying_loss(x, batch) if carrying_loss else self._loss(x, batch.lengths)

        self._train(
            loss,
            optimizer,
            Windows(checked, length, batch_size, carry, self.device),
            epochs=epochs,
            batch_size=batch_size,
            schedule=schedule,
            before_step=None if clip is None else lambda: optim.clip_grad_norm_(parameters, clip),
            **options,
        )
        return self

    def _count(self, sequences: list[Array]) -> None:
        logits = self.distribution.counted_logits(np.concatenate(sequences))
        self.bias.edit()[...] = devices.asarray(logits, self.device, self.dtype)

    # ----------------------------------------------------------------------------------- gaps

    def fill(
        self,
        sequence: Any,
        missing: Any,
        n_samples: int = 1,
        *,
        strategy: str | None = None,
        sweeps: int = 10,
        context: int = 200,
        lookahead: int = 20,
    ) -> Array:
        """`n_samples` copies of a sequence, with the steps where `missing` is True drawn anew.

        The values at those steps are ignored. See `gap_log_likelihood` for the options.
        """
        mask = _checked_mask(missing, len(sequence), "missing")
        known = sequence
        if not isinstance(sequence, str):
            known = devices.asarray(mg.raw(sequence), "cpu").copy()
            known[mask] = 0
        known = self.distribution.check(known, "the sequence")
        if known.dtype.kind == "f":
            known = known.astype(self.dtype)
        check_counts(n_samples=n_samples)
        filled = np.repeat(known[None], n_samples, axis=0)
        effort = Effort(n_samples, sweeps, lookahead)
        with self.rng, mg.no_grad():
            for _, solver in self._solvers([known], [mask], strategy, effort, context):
                span = self.distribution.from_vectors(solver.fill()[solver.places])
                filled[:, mask] = devices.asarray(span, "cpu").swapaxes(0, 1)
        return filled

    def gap_log_likelihood(
        self,
        sequences: Sequence[Any],
        missing: Sequence[Any],
        n_samples: int = 120,
        *,
        strategy: str | None = None,
        sweeps: int = 10,
        context: int = 200,
        lookahead: int = 20,
    ) -> Array:
        """For each sequence, log P(`fill` restores all the steps that its mask marks missing).

        strategy:  a key of `strategies`.
        n_samples: the chains or orders that the probability is averaged over. The mean is
                   unbiased, so its log is too low on average, and more so for few samples.
        sweeps:    how often a chain redraws every missing step.
        context:   the steps that are read before the first missing step and after the last.
        lookahead: how many of those after the last "bayesian_mcmc" weighs.
        """
        checked = self._checked(sequences)
        if len(missing) != len(checked):
            raise ValueError(f"there are {len(missing)} masks for {len(checked)} sequences")
        masks = [_checked_mask(m, len(checked[i]), f"mask {i}") for i, m in enumerate(missing)]
        effort, scores = Effort(n_samples, sweeps, lookahead), np.zeros(len(checked))
        with self.rng, mg.no_grad():
            for members, solver in self._solvers(checked, masks, strategy, effort, context):
                scores[members] = devices.asarray(solver.score(), "cpu")
        return scores

    def sample(self, n: int, length: int, *, sweeps: int = 10) -> Array:
        """`n` new sequences: the fillings of one gap that is the whole sequence."""
        check_counts(n=n, length=length)
        blank = np.zeros(length if self.output == "categorical" else (length, self.n_visible), int)
        return self.fill(blank, np.ones(length, bool), n, sweeps=sweeps)

    def _solvers(
        self,
        sequences: list[Array],
        masks: list[Array],
        name: str | None,
        effort: Effort,
        context: int,
    ) -> Iterator[tuple[list[int], Strategy]]:
        """Batches of sequences with the same pattern of gaps: their numbers, and the strategy."""
        name = next(iter(self.strategies)) if name is None else name
        if name not in self.strategies:
            known = " or ".join(self.strategies)
            raise ValueError(f"{type(self).__name__} has no strategy {name!r}: use {known}")
        check_counts(**effort._asdict())
        if not isinstance(context, int | np.integer) or context < 0:
            raise ValueError(f"context must be a whole number, at least 0, got {context!r}")

        groups, spans = defaultdict(list), {}
        for number, mask in enumerate(masks):
            if mask.any():
                first, last = np.flatnonzero(mask)[[0, -1]]
                spans[number] = [max(first - context, 0), first, last + 1, last + 1 + context]
                groups[tuple(mask[first : last + 1])].append(number)

        def part(members: list[int], which: int) -> tuple[Array, Array]:
            cuts = [sequences[i][slice(*spans[i][which : which + 2])] for i in members]
            steps, lengths = padded(cuts)
            return self._vectors(steps), lengths

        for pattern, group in groups.items():
            for piece in pieces(len(group), max(len(pattern) * effort.n_samples // 2, context, 1)):
                members = group[piece]
                left, (span, _), right = (part(members, which) for which in range(3))
                gaps = Gaps(*left, span, np.array(pattern), *right)
                yield members, self.strategies[name](self, gaps, effort)

    # ---------------------------------------------------------------------------------- input

    def _checked(self, sequences: Sequence[Any]) -> list[Array]:
        if not len(sequences):
            raise ValueError("there are no sequences")
        check = self.distribution.check
        return [check(mg.raw(sequence), f"sequence {i}") for i, sequence in enumerate(sequences)]

    def _vectors(self, steps: Array) -> Array:
        return self.distribution.to_vectors(devices.asarray(steps, self.device), self.dtype)


def _checked_mask(missing: Any, length: int, name: str) -> Array:
    mask = devices.asarray(mg.raw(missing), "cpu")
    if mask.dtype != bool or mask.shape != (length,):
        raise ValueError(
            f"{name} must be {length} booleans, one for each step, "
            f"but it is {mask.dtype} of shape {mask.shape}"
        )
    return mask
