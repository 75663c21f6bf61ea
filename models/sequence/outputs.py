"""The distributions of a discrete step, a set of keys or one symbol, and the alphabet of a text.

A sequence has two representations. It is *stored* as users give it: symbol numbers (T,), or rows
(T, size). Networks work on *vectors* of shape (..., size), which are one-hot for symbols and
otherwise the same as stored. NaN marks a missing entry in both. `series.py` adds real-valued steps.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import minigrad as mg
from minigrad import data
from minigrad.arrays import Array, HostArray, devices
from minigrad.data.checks import as_numbers
from minigrad.distributions import Bernoulli, Categorical, Distribution


class Steps(Distribution):
    """Base class: the distribution of one step of `size` values, given its logits a."""

    ndim = 2  # the number of axes of a stored sequence

    def __init__(self, size: int):
        super().__init__()
        self.size = self.n_inputs = self.n_outputs = size

    def check(self, sequence: ArrayLike, name: str, missing: bool) -> HostArray:
        """Check a user's sequence and return it as it is stored. NaN is allowed if `missing`."""
        raise NotImplementedError

    def measure(self, sequences: Sequence[HostArray]) -> HostArray:
        """The output bias that gives each value its frequency in these stored sequences."""
        raise NotImplementedError

    def to_vectors(self, stored: Array, dtype: DTypeLike) -> Array:
        """Stored steps as vectors (..., size) of that dtype."""
        return stored.astype(dtype, copy=False)

    def from_vectors(self, x: Array) -> Array:
        """Vectors (..., size) as stored steps."""
        return x

    def inputs(self, x: Array, last: Array, bias: Array) -> Array:
        """What a network reads for x (T, B, size): a missing entry becomes its mean under `bias`.

        `last` (1, B, n_inputs) is the input just before x, which only real-valued steps need.
        """
        return self.complete(x, bias, means=True)

    def logits(self, outputs: Array, neighbours: Iterable[Array] = ()) -> Array:
        """The logits, given a network's outputs and its `inputs` at the neighbouring steps."""
        return outputs

    def log_prob(self, x: Array, a: Array, known: Array | None = None) -> Array:
        """The log-probability of the entries of x that are not NaN."""
        known = ~np.isnan(x)
        return (self.log_terms(np.where(known, x, 0), a) * known).sum(axis=-1)

    def complete(self, x: Array, a: Array, means: bool = False) -> Array:
        """x with its missing entries drawn, or set to their means, given the others."""
        return np.where(np.isnan(x), self.mean(mg.raw(a)) if means else self.sample(a), x)


class Keys(Steps, Bernoulli):
    """`size` independent binary keys. A sequence is a (T, size) piano roll of zeros and ones."""

    def check(self, sequence: ArrayLike, name: str, missing: bool) -> HostArray:
        return data.check_rows(sequence, self.size, unit_interval=True, missing=missing, name=name)

    def measure(self, sequences: Sequence[HostArray]) -> HostArray:
        steps = np.concatenate(sequences)
        on, off = (np.nansum(v, axis=0, dtype=np.float64) for v in (steps, 1 - steps))
        return np.log((on + 1) / (off + 1))  # add-one smoothing


class Symbols(Steps, Categorical):
    """One of `size` symbols, by a softmax. A sequence is a vector of symbol numbers."""

    ndim = 1

    def check(self, sequence: ArrayLike, name: str, missing: bool) -> HostArray:
        if isinstance(sequence, str):
            raise ValueError(f"{name} is text: turn it into numbers with Alphabet.encode")
        values = as_numbers(sequence, name, missing)
        if values.ndim != 1 or not len(values):
            raise ValueError(
                f"{name} must be a vector of one or more symbol numbers, but its shape is "
                f'{values.shape}: put a lone sequence in a list; for rows, use output="bernoulli" '
                'or "gaussian"'
            )
        holes = np.isnan(values) & missing
        try:
            symbols = data.check_labels(np.where(holes, 0, values), len(values), self.size)
        except ValueError as error:
            raise ValueError(f"{name} has a symbol outside the alphabet: {error}") from None
        return np.where(holes, np.nan, symbols).astype(np.float32)

    def measure(self, sequences: Sequence[HostArray]) -> HostArray:
        steps = np.concatenate(sequences)
        counts = np.bincount(steps[~np.isnan(steps)].astype(int), minlength=self.size) + 1
        logits: HostArray = np.log(counts / counts.sum())
        return logits

    def to_vectors(self, stored: Array, dtype: DTypeLike) -> Array:
        numbers = stored[..., None].astype(np.float32)
        one_hot: Array = numbers == devices.module_of(stored).arange(self.size, dtype=np.float32)
        return one_hot.astype(dtype) + (0 * numbers).astype(dtype)  # 0 × NaN keeps a step missing

    def log_prob(self, x: Array, a: Array, known: Array | None = None) -> Array:
        return self.log_terms(np.fmax(x, 0), a).sum(axis=-1)  # a row of NaN becomes one of 0

    def from_vectors(self, x: Array) -> Array:
        return x.argmax(axis=-1)


OTHER = "\N{REPLACEMENT CHARACTER}"


class Alphabet(mg.Saveable):
    """Numbers the distinct characters of `text`, in Unicode order. They are kept in `symbols`.

    With `size`, the `size` − 1 most frequent get a number of their own, and one more symbol, shown
    as �, stands for any other character. Without it, `encode` refuses a new character.

        >>> Alphabet("banana").encode("nab")
        array([2, 0, 1])
    """

    def __init__(self, text: str, size: int | None = None):
        if not isinstance(text, str):
            raise TypeError(f"an alphabet is made from a string, not a {type(text).__name__}")
        if not text or (size is not None and size < 2):
            raise ValueError("an alphabet needs some text, and a size of at least 2")
        kept = set(text)
        if size is not None:
            frequent = Counter(text.replace(OTHER, "")).most_common(size - 1)
            kept = {OTHER, *dict(frequent)}
        self.symbols, self.is_open = "".join(sorted(kept)), size is not None

    def __len__(self) -> int:
        return len(self.symbols)

    def encode(self, text: str) -> HostArray:
        """The symbol number of each character of `text`, as a vector."""
        numbers = {symbol: number for number, symbol in enumerate(self.symbols)}
        unknown = sorted(set(text) - set(numbers))
        if unknown and not self.is_open:
            raise ValueError(
                f"the character {unknown[0]!r} at position {text.index(unknown[0])} is not in the "
                "alphabet: remove it, or make the alphabet with size=, which allows any character"
            )
        numbers |= dict.fromkeys(unknown, self.symbols.find(OTHER))
        return np.fromiter(map(numbers.__getitem__, text), np.int64, len(text))

    def encode_gaps(self, text: str, mark: str = "_") -> tuple[HostArray, HostArray]:
        """The `sequence` and `missing` for `fill`, from a text with `mark` at each hole."""
        if len(mark) != 1:
            raise ValueError(f"the mark must be one character, not {mark!r}")
        missing = np.array([character == mark for character in text], bool)
        return self.encode(text.replace(mark, self.symbols[0])), missing

    def decode(self, numbers: ArrayLike) -> str:
        """The text that these symbol numbers stand for."""
        checked = mg.data.check_labels(numbers, np.size(numbers), len(self))
        return "".join(self.symbols[number] for number in checked)
