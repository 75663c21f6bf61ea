"""The interface of all sequence models: train, fill gaps, score gaps, sample.

This file checks the user's sequences and cuts them into batches of gaps. The methods that fill a
gap are in strategies.py.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array, HostArray, devices
from minigrad.data import check_counts
from minigrad.data.checks import as_numbers
from minigrad.data.columns import check_names, column_names
from minigrad.models.model import Model, with_known_cells
from minigrad.models.sequence.gaps import Effort, Gaps, Strategy, pieces, stretches
from minigrad.models.sequence.outputs import Keys, Steps, Symbols
from minigrad.models.sequence.seasons import Season
from minigrad.models.sequence.series import Reals
from minigrad.models.sequence.strategies import prediction_loss
from minigrad.models.sequence.windows import hole_lengths, padded


class SequenceModel(Model):
    """A model of sequences whose steps have `n_visible` possible symbols, keys or channels.

    With `output="categorical"` a sequence is a vector of symbol numbers (see `Alphabet`). With
    "bernoulli" it is a (T, n_visible) piano roll of zeros and ones, and with "gaussian" a (T,
    n_visible) series of real numbers in any units. Sequences may differ in length. Calling the
    model on B sequences x (T, B, n_visible), with symbols one-hot, gives the logits of every step.

    A real-valued step is Gaussian, so it has one mode, and its channels are correlated through up
    to 8 shared factors. Such a model needs the option `shortcut`, which is on by default. Networks
    for symbols and rolls read a missing value as its mean under the output bias, except that
    `BidirectionalNADE` has an input that marks a wholly missing step. Call `initialize` before a
    training loop of your own.
    """

    strategies: ClassVar[dict[str, type[Strategy]]]  # by name; the first is the default
    _imputer: ClassVar[type[Strategy]]  # the strategy of `impute`
    _most_factors: ClassVar[int] = 0  # the limit on the factors that real channels share
    season: Season | None = None  # periodic waves, subtracted before the network reads a series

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
        if output not in ("categorical", "bernoulli", "gaussian"):
            raise ValueError(
                f'output must be "categorical", "bernoulli" or "gaussian", not {output!r}'
            )
        check_counts(n_visible=n_visible)
        self.n_visible, self.output = n_visible, output
        self.distribution: Steps
        if output == "gaussian":
            n_factors = min(n_visible - 1, self._most_factors)
            self.distribution = Reals(n_visible, n_factors, device, dtype)
        else:
            self.distribution = (Symbols if output == "categorical" else Keys)(n_visible)
        self.bias = nn.Parameter(mg.zeros(self.distribution.n_outputs, dtype, device))

    # ------------------------------------------------------------------------------- training

    def loss(self, sequences: Sequence[ArrayLike]) -> Array:
        """The mean over steps of −log P(x_t | the steps that the model reads). NaN is left out."""
        steps, lengths = padded(self._without_season(self._checked(sequences, missing=True)))
        x = self._vectors(steps)
        with self.rng:
            return self._loss(x, x, devices.asarray(lengths, self.device))

    def _loss(self, x: Array, seen: Array, lengths: Array) -> Array:
        """The loss of predicting x (T, B, n_visible) from `seen`, which is x with more holes."""
        return prediction_loss(self, x, seen, lengths)

    def _zero_until_trained(self) -> Tensor:
        return self.bias

    def initialize(self, sequences: Sequence[ArrayLike]) -> None:
        """Set the output bias from the data's frequencies, so as to start near the one-gram model.

        For a real-valued series, measure instead each channel's mean, scale and autocorrelation,
        and the season if the model has one.
        """
        checked = self._training_data(sequences)
        if self.season is not None:
            self.season.measure(max(checked, key=len))
        bias = self.distribution.measure(self._without_season(checked))
        self.bias.edit()[...] = devices.asarray(bias, self.device, self.dtype)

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

        The values at those steps are ignored, and the others come back exactly.
        See `gap_log_likelihood` for the options.
        """
        self._match_columns(sequence)
        if not isinstance(sequence, str):  # `check` refuses a string, with advice
            sequence = as_numbers(mg.raw(sequence), "the sequence", missing=True).copy()
            sequence[_checked_mask(missing, len(sequence), "missing")] = 0
        known = self.distribution.check(sequence, "the sequence", missing=False)
        mask = _checked_mask(missing, len(known), "missing")
        check_counts(n_samples=n_samples)
        filled = np.repeat(self._result(known, sequence)[None], n_samples, axis=0)
        effort = Effort(n_samples, sweeps, lookahead)
        with self._inference():
            for _, filler, _ in self._gap_batches([known], [mask], strategy, effort, context):
                span = self.distribution.from_vectors(filler.fill()[filler.missing_steps])
                filled[:, mask] = devices.asarray(span, "cpu").swapaxes(0, 1)
            if self.season is not None and self.season.measured:
                if mask.all():  # no known value fixes the phase, so it is drawn
                    filled += self.season.sample(n_samples, len(mask))
                else:
                    filled[:, mask] += self._season_around(known, mask)[mask]
        return filled

    def impute(
        self,
        data: ArrayLike,
        *,
        means: bool = False,
        n_samples: int = 100,
        sweeps: int = 10,
        context: int = 64,
    ) -> HostArray:
        """A sequence with each NaN replaced by a draw from P(missing | known).

        With `means`, each is replaced by its conditional mean; for symbols the result is then their
        probabilities, (T, n_visible). NaN may mark a whole step or single channels. Each missing
        value is filled from at least `context` steps on both sides. `n_samples` is the number of
        chains or particles, for the models that need them. Known values come back exactly, so
        float64 stays float64.

        A long series is filled in overlapping stretches, so the cost is linear in its length.
        `OneWayRNN` uses a particle filter, whose means take the next `context` / 4 steps into
        account.
        """
        check_counts(n_samples=n_samples, sweeps=sweeps, context=context)
        if getattr(data, "ndim", 0) > 2 or (isinstance(data, list) and np.ndim(data[:1]) > 2):
            raise ValueError("impute takes one sequence, not several: call it for each")
        self._match_columns(data)
        known = self.distribution.check(mg.raw(data), "data", missing=True)
        effort, season = Effort(n_samples, sweeps, lookahead=context // 4), None
        if self.season is not None and self.season.measured:
            season = self.season.estimate(known)
            # Widen the context, so that each missing value can see both ends of its hole.
            context = int(hole_lengths(known).clip(max=512).max(initial=context))
        x = self._vectors(known if season is None else known - season).copy()
        # Draws go into x itself, so that each stretch is conditioned on those drawn before it.
        filled = x.copy() if means else x
        holes = np.isnan(known.reshape(len(known), -1).sum(axis=1))
        with self._inference():
            for steps, kept in stretches(holes, context, n_samples if means else 1):
                t, keep = (devices.asarray(array, self.device) for array in (steps, kept))
                gaps = Gaps(x[t], holes[steps].any(axis=1))
                filled[t[keep]] = self._imputer(self, gaps, effort).impute(means)[keep]
        result = np.asarray(devices.asarray(filled, "cpu"))
        if self.output == "categorical":
            return result if means else result.argmax(axis=-1)
        if season is not None:
            result = (result + season).astype(self.dtype)
        return with_known_cells(data, result)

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
        n_samples: how many chains or orders the probability is averaged over. That mean is
                   unbiased, so its log is too low on average, and more so for few samples.
        sweeps:    how often a chain redraws every missing step.
        context:   how many steps are read before the first missing step and after the last.
        lookahead: how many steps after the last missing one "bayesian_mcmc" takes into account.
        """
        checked = self._checked(sequences)
        if len(missing) != len(checked):
            raise ValueError(f"there are {len(missing)} masks for {len(checked)} sequences")
        masks = [_checked_mask(m, len(checked[i]), f"mask {i}") for i, m in enumerate(missing)]
        effort, scores = Effort(n_samples, sweeps, lookahead), np.zeros(len(checked))
        with self._inference():
            for members, filler, truth in self._gap_batches(
                checked, masks, strategy, effort, context
            ):
                scores[members] = devices.asarray(filler.score(truth), "cpu")
        return scores

    def sample(self, n: int, length: int, *, sweeps: int = 10) -> HostArray:
        """`n` new sequences: the fillings of one gap that is the whole sequence."""
        check_counts(n=n, length=length)
        blank = np.zeros(length if self.output == "categorical" else (length, self.n_visible), int)
        return self.fill(blank, np.ones(length, bool), n, sweeps=sweeps)

    def _gap_batches(
        self,
        sequences: list[HostArray],
        masks: list[HostArray],
        name: str | None,
        effort: Effort,
        context: int,
    ) -> Iterator[tuple[list[int], Strategy, Array]]:
        """Group the sequences into batches whose spans have the same pattern of missing steps.

        For each batch, yield the indices of its sequences, the strategy `name` set up on their
        gaps, and the true spans (G, B, n_visible). gaps.py defines span and context.
        """
        name = next(iter(self.strategies)) if name is None else name
        if name not in self.strategies:
            known = " or ".join(self.strategies)
            raise ValueError(f"{type(self).__name__} has no strategy {name!r}: use {known}")
        check_counts(**effort._asdict())
        if not isinstance(context, int | np.integer) or context < 0:
            raise ValueError(f"context must be a whole number, at least 0, got {context!r}")

        if self.season is not None:
            pairs = zip(sequences, masks, strict=True)
            sequences = [x - self._season_around(x, mask) for x, mask in pairs]
        groups, spans = defaultdict(list), {}
        for number, mask in enumerate(masks):
            if mask.any():
                first, last = np.flatnonzero(mask)[[0, -1]]
                spans[number] = [max(first - context, 0), first, last + 1, last + 1 + context]
                groups[tuple(mask[first : last + 1])].append(number)

        def part(members: list[int], which: int) -> tuple[Array, HostArray]:
            """Part 0, 1 or 2 (left context, span, right context) of each member, and lengths."""
            cuts = [sequences[i][slice(*spans[i][which : which + 2])] for i in members]
            steps, lengths = padded(cuts)
            return self._vectors(steps), lengths

        for pattern, group in groups.items():
            for piece in pieces(len(group), max(len(pattern) * effort.n_samples // 2, context)):
                members = group[piece]
                left, (truth, _), right = (part(members, which) for which in range(3))
                gaps = Gaps(truth.copy(), np.array(pattern), left, right)
                gaps.span[np.flatnonzero(pattern).tolist()] = np.nan
                yield members, self.strategies[name](self, gaps, effort), truth

    # -------------------------------------------------------------------------------- seasons

    def _without_season(self, sequences: list[HostArray]) -> list[HostArray]:
        """Each sequence minus its own estimated season, if the model has seasons."""
        if self.season is None:
            return sequences
        return [(x - self.season.estimate(x)).astype(x.dtype) for x in sequences]

    def _season_around(self, series: HostArray, missing: HostArray) -> HostArray:
        """The season (T, channels) of a series, estimated from the steps that are not `missing`."""
        assert self.season is not None
        return self.season.estimate(np.where(missing[:, None], np.nan, series))

    # ---------------------------------------------------------------------------------- input

    def _checked(
        self, sequences: Sequence[ArrayLike], missing: bool = False, fitting: bool = False
    ) -> list[HostArray]:
        """Check the sequences and return them as host arrays. NaN is allowed if `missing`."""
        if not len(sequences):
            raise ValueError("there are no sequences")
        if getattr(sequences, "ndim", None) == self.distribution.ndim == 2:
            raise ValueError(
                "sequences has 2 axes, like one sequence: put a lone sequence in a list"
            )
        first_names = None  # a new model has no column names yet, but the data frames must agree
        for i, x in enumerate(sequences):
            if names := column_names(x):
                self._match_columns(x, fitting=fitting)
                first_names = first_names or names
                check_names(names, first_names, f"sequence {i}")
        check = self.distribution.check
        return [check(mg.raw(x), f"sequence {i}", missing) for i, x in enumerate(sequences)]

    def _training_data(self, sequences: Sequence[ArrayLike]) -> list[HostArray]:
        """The checked sequences, which must have a known value in every channel."""
        checked = self._checked(sequences, missing=True, fitting=True)
        unseen = np.logical_and.reduce([np.isnan(x).all(axis=0) for x in checked])
        if unseen.any():
            where = f"channel {unseen.argmax()}" if unseen.ndim else "the sequences"
            raise ValueError(f"every value of {where} is NaN, so there is nothing to learn from")
        return checked

    def _result(self, stored: HostArray, given: ArrayLike) -> HostArray:
        """The sequence to write fillings into, in a dtype that rounds no `given` value."""
        if self.output == "categorical":
            return stored.astype(np.int64)
        exact = as_numbers(mg.raw(given), "the sequence", missing=True)
        if exact.dtype.kind != "f" and (exact == stored).all():  # such as the 0 and 1 of a roll
            exact = stored
        return exact.astype(np.result_type(exact, self.dtype))

    def _vectors(self, steps: HostArray) -> Array:
        """Checked steps as the network's input: on its device, in its dtype, symbols one-hot."""
        return self.distribution.to_vectors(devices.asarray(steps, self.device), self.dtype)


def _checked_mask(missing: ArrayLike, length: int, name: str) -> HostArray:
    """`missing` as a host array of `length` booleans, or an error that calls it `name`."""
    mask = np.asarray(devices.asarray(mg.raw(missing), "cpu"))
    if mask.dtype != bool or mask.shape != (length,):
        raise ValueError(
            f"{name} must be {length} booleans, one for each step, "
            f"but it is {mask.dtype} of shape {mask.shape}"
        )
    return mask
