"""The interface of all sequence models: train, fill gaps, score gaps, sample."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import ClassVar, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, HostArray, devices
from minigrad.data import check_counts
from minigrad.models.model import FitOptions, Model, Recipe
from minigrad.models.sequence.gaps import Effort, Gaps, Strategy, pieces
from minigrad.models.sequence.networks import DEFAULTS, NetworkOptions, Reader, Readout
from minigrad.models.sequence.outputs import OUTPUTS, Keys, Symbols
from minigrad.models.sequence.windows import Windows, padded, times


class SequenceModel(Model):
    """A model of sequences whose steps have `n_visible` possible symbols, or keys.

    With `output="categorical"` a sequence is a vector of symbol numbers (see `Alphabet`). With
    "bernoulli" it is a (T, n_visible) roll of zeros and ones. Sequences may differ in length.
    Calling the model on vectors x (T, B, n_visible) gives the logits of every step.
    """

    strategies: ClassVar[dict[str, type[Strategy]]]  # the first is the default
    starts_at_zero = "bias"

    def __init__(
        self,
        n_visible: int,
        *,
        output: str = "categorical",
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        super().__init__(seed)
        if output not in OUTPUTS:
            raise ValueError(f'output must be "categorical" or "bernoulli", not {output!r}')
        check_counts(n_visible=n_visible)
        self.n_visible, self.output = n_visible, output
        self.bias = nn.Parameter(mg.zeros(n_visible, dtype, device))

    @property
    def distribution(self) -> Symbols | Keys:
        """The distribution of a step, given its logits."""
        return OUTPUTS[self.output](self.n_visible)

    # ------------------------------------------------------------------------------- training

    def loss(self, sequences: Sequence[ArrayLike]) -> Array:
        """The mean of −log P(x_t | the steps that the model reads) over all steps."""
        steps, lengths = padded(self._checked(sequences))
        with self.rng:
            return self._loss(self._vectors(steps), devices.asarray(lengths, self.device))

    def _loss(self, x: Array, lengths: Array) -> Array:
        return self._mean_loss(self(Tensor(x), Tensor(lengths)), x, times(x) < lengths)

    def _mean_loss(self, logits: Array, x: Array, counted: Array) -> Array:
        weights = counted.astype(x.dtype)
        return (
            self.distribution.log_prob(x, logits) * (weights / -np.maximum(weights.sum(), 1))
        ).sum()

    def _carrying_loss(self, batch_size: int) -> Callable[[Array, Array, Array], Array]:
        raise ValueError(f"{type(self).__name__} cannot carry its state: only OneWayRNN can")

    def initialize(self, sequences: Sequence[ArrayLike]) -> None:
        """Start as the one-gram model."""
        logits = self.distribution.counted_logits(np.concatenate(self._checked(sequences)))
        self.bias.edit()[...] = devices.asarray(logits, self.device, self.dtype)

    def fit(
        self,
        sequences: Sequence[ArrayLike],
        *,
        length: int = 32,
        carry: bool = False,
        clip: float | None = 5.0,
        **options: Unpack[FitOptions],
    ) -> Self:
        """Train on batches of 16 windows of `length` steps, by Adam from `lr=0.01`.

        carry: take the windows in order and start each from the state that the last one left:
               truncated backpropagation through time. For `OneWayRNN`.
        clip:  the largest norm of the gradient.
        """
        checked, batch_size = self._checked(sequences), options.get("batch_size", 16)
        check_counts(length=length, batch_size=batch_size)
        if clip is not None and not clip > 0:
            raise ValueError(f"clip must be positive or None, got {clip}")
        if carry and options.get("comm") is not None:
            raise ValueError("carry=True keeps its state in one process, so it cannot use comm=")
        carrying_loss = self._carrying_loss(batch_size) if carry else None

        def loss(*batch: Array) -> Array:
            steps, lengths, continues = map(mg.raw, batch)
            x = self.distribution.to_vectors(steps.swapaxes(0, 1).copy(), self.dtype)
            return carrying_loss(x, lengths, continues) if carrying_loss else self._loss(x, lengths)

        recipe = Recipe(
            lr=0.01,
            batch_size=batch_size,
            epochs=10,
            loss=loss,
            batches=lambda size: Windows(checked, length, size, carry, self.device),
            before_step=clip and partial(optim.clip_grad_norm_, list(self.parameters()), clip),
            settings={"length": length, "carry": carry, "clip": clip},
        )
        return self.fit_with(recipe, checked, **options)

    # ----------------------------------------------------------------------------------- gaps

    def fill(
        self,
        sequence: ArrayLike,
        missing: ArrayLike,
        n_samples: int = 1,
        *,
        strategy: str | None = None,
        sweeps: int = 10,
        context: int = 200,
        lookahead: int = 20,
    ) -> HostArray:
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
        with self._inference():
            for _, solver in self._solvers([known], [mask], strategy, effort, context):
                span = self.distribution.from_vectors(solver.fill()[solver.places])
                filled[:, mask] = devices.asarray(span, "cpu").swapaxes(0, 1)
        return filled

    def gap_log_likelihood(
        self,
        sequences: Sequence[ArrayLike],
        missing: Sequence[ArrayLike],
        n_samples: int = 120,
        *,
        strategy: str | None = None,
        sweeps: int = 10,
        context: int = 200,
        lookahead: int = 20,
    ) -> HostArray:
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
        with self._inference():
            for members, solver in self._solvers(checked, masks, strategy, effort, context):
                scores[members] = devices.asarray(solver.score(), "cpu")
        return scores

    def sample(self, n: int, length: int, *, sweeps: int = 10) -> HostArray:
        """`n` new sequences: the fillings of one gap that is the whole sequence."""
        check_counts(n=n, length=length)
        blank = np.zeros(length if self.output == "categorical" else (length, self.n_visible), int)
        return self.fill(blank, np.ones(length, bool), n, sweeps=sweeps)

    def _solvers(
        self,
        sequences: list[HostArray],
        masks: list[HostArray],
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

        def part(members: list[int], which: int) -> tuple[Array, HostArray]:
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

    def _checked(self, sequences: Sequence[ArrayLike]) -> list[HostArray]:
        if not len(sequences):
            raise ValueError("there are no sequences")
        check = self.distribution.check
        return [check(mg.raw(sequence), f"sequence {i}") for i, sequence in enumerate(sequences)]

    def _vectors(self, steps: HostArray) -> Array:
        return self.distribution.to_vectors(devices.asarray(steps, self.device), self.dtype)


class RecurrentModel(SequenceModel):
    """A sequence model whose logits come from a reader for each direction, and a readout."""

    two_way: ClassVar[bool] = False
    n_tokens: ClassVar[int] = 0  # inputs beside the step itself

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        output: str = "categorical",
        seed: int | None = None,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
        **options: Unpack[NetworkOptions],
    ):
        super().__init__(n_visible, output=output, seed=seed, device=device, dtype=dtype)
        if unknown := sorted(set(options) - set(DEFAULTS)):
            raise TypeError(f"unknown option {unknown[0]!r}: the options are {', '.join(DEFAULTS)}")
        options, where = DEFAULTS | options, {"device": device, "dtype": dtype}
        with self.rng:
            self.forward_reader = Reader(n_visible + self.n_tokens, n_hidden, options, **where)
            if self.two_way:
                self.backward_reader = Reader(n_visible + self.n_tokens, n_hidden, options, **where)
            n_features = (1 + self.two_way) * self.forward_reader.n_features
            self.readout = Readout(n_features, options["n_readout"], n_visible, **where)

    def logits(self, before: Array, after: Array | None = None) -> Array:
        """Of a step, given the readers' summaries of the steps before it and perhaps after it."""
        features = before if after is None else np.concatenate([before, after], axis=-1)
        return self.readout(features) + self.bias


def _checked_mask(missing: ArrayLike, length: int, name: str) -> HostArray:
    mask = devices.asarray(mg.raw(missing), "cpu")
    if mask.dtype != bool or mask.shape != (length,):
        raise ValueError(
            f"{name} must be {length} booleans, one for each step, "
            f"but it is {mask.dtype} of shape {mask.shape}"
        )
    return mask
