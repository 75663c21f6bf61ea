"""Text as a sequence of symbol numbers."""

from collections import Counter

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad.arrays import HostArray

OTHER = "\N{REPLACEMENT CHARACTER}"


class Alphabet(mg.Saveable):
    """Numbers the characters of `text`, in Unicode order. They are kept in `symbols`.

    With `size`, the `size` − 1 most frequent get a number of their own, and one more symbol,
    shown as �, stands for any other character. Without it, `encode` refuses a new character.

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
        """The number of each character."""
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
        """The arguments of a model's `fill`, for a text with `mark` at each missing character."""
        if len(mark) != 1:
            raise ValueError(f"the mark must be one character, not {mark!r}")
        missing = np.array([character == mark for character in text], bool)
        return self.encode(text.replace(mark, self.symbols[0])), missing

    def decode(self, numbers: ArrayLike) -> str:
        """The text with those numbers."""
        checked = mg.data.check_labels(numbers, np.size(numbers), len(self))
        return "".join(self.symbols[number] for number in checked)
