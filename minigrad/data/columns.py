"""A table's named columns as the rows of numbers that a model takes, and back.

A table is a data frame, or a dict from each column's name to a vector. In a dict, numbers are
floats with NaN for a missing cell, and text is an array of objects with None.
"""

from collections.abc import Hashable, Iterator, Sequence
from decimal import Decimal
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minigrad.arrays import HostArray
from minigrad.data.checks import is_missing, is_real
from minigrad.saving.saveable import Saveable

MOST_CATEGORIES = 1000  # in one column, each of which takes a column of its own
_CONTAINERS = (list, tuple, set, dict, np.ndarray)


class Table(Protocol):
    """A data frame or a dict: iterating gives the columns' names, and indexing gives a column."""

    def __iter__(self) -> Iterator[Any]: ...
    def __getitem__(self, name: Any, /) -> Any: ...


def column_names(values: object) -> list[str] | None:
    """The names of a data frame's columns. An array has none."""
    names = getattr(values, "columns", None) if hasattr(values, "dtypes") else None
    return None if names is None else [str(name) for name in names]


def check_names(names: Sequence[Hashable], expected: Sequence[Hashable], what: str) -> None:
    """Raise a ValueError that says how `names` differ from those that a model was fitted on."""
    if list(names) == list(expected):
        return
    absent = [name for name in expected if name not in names]
    new = [name for name in names if name not in expected]
    faults = [f"lacks {absent!r:.200}"] * bool(absent) + [f"has {new!r:.200}"] * bool(new)
    raise ValueError(
        f"{what} must have the columns that the model was fitted on, {list(expected)!r:.200}, "
        f"but it {' and '.join(faults) or 'has them in another order'}"
    )


class Columns(Saveable):
    """What each column of a table holds, and so how it is encoded.

    names:      all of the table's columns, in order.
    numbers:    the columns of numbers. Each is encoded as it is.
    whole:      for those of them that hold only whole numbers, the lowest and the highest.
    categories: for each column of text, booleans or a frame's categories, the values that it has.
                It is encoded one-hot, as a column for each value.
    unused:     for each other column, why a model cannot use it.
    """

    def __init__(self, table: Table):
        self.names = list(table)
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise ValueError(f"two columns are called {twice!r}: rename one")
        self.numbers: list[Hashable] = []
        self.whole: dict[Hashable, tuple[float, float]] = {}
        self.categories: dict[Hashable, list[object]] = {}
        self.unused: dict[Hashable, str] = {}
        for name in self.names:
            self._classify(name, table[name])

    def _classify(self, name: Hashable, column: ArrayLike) -> None:
        """Enter one column under `numbers`, `categories` or `unused`."""
        cells = _cells(column)
        known = cells[~holes_of(cells)]
        declared = _is_categorical(column)
        if not len(known):
            self.unused[name] = "it is empty"
        elif cells.dtype.kind in "mM" or hasattr(known[0], "isoformat"):
            self.unused[name] = "it holds dates or times"
        elif cells.dtype == object and any(isinstance(cell, _CONTAINERS) for cell in known):
            self.unused[name] = "its cells hold several values each"
        elif not declared and _are_numbers(known):
            self.numbers.append(name)
            numbers = known.astype(float)
            if (numbers == numbers.round()).all():
                self.whole[name] = float(numbers.min()), float(numbers.max())
        else:
            values = list(dict.fromkeys(known.tolist()))
            # A few rows may each have a category of their own. Many that do are names or notes.
            repeats = declared or len(values) <= max(len(known) / 2, 10)
            if not repeats or len(values) > MOST_CATEGORIES:
                self.unused[name] = f"it has {len(values)} different values in {len(known)} cells"
            else:
                self.categories[name] = sorted(values, key=str)

    @property
    def places(self) -> dict[Hashable, slice]:
        """Where each used column lies in an encoded row."""
        places, end = {}, 0
        for name in self.names:
            if name not in self.unused:
                size = len(self.categories[name]) if name in self.categories else 1
                places[name] = slice(end, end := end + size)
        return places

    @property
    def width(self) -> int:
        return len(self.numbers) + sum(map(len, self.categories.values()))

    def encode(self, table: Table) -> NDArray[np.float64]:
        """The table as (rows, width), with NaN for a missing cell and for a new category."""
        check_names(list(table), self.names, "the table")
        if not self.width:
            raise ValueError(f"the table has no column that a model can use: {self.unused}")
        rows = np.full((len(table[self.names[0]]), self.width), np.nan)
        for name, place in self.places.items():
            cells = _cells(table[name])
            known = np.flatnonzero(~holes_of(cells))
            if name in self.categories:
                numbering = {value: n for n, value in enumerate(self.categories[name])}
                codes = np.array([numbering.get(cell, -1) for cell in cells[known].tolist()], int)
                seen = codes >= 0
                rows[known[seen], place] = codes[seen, None] == np.arange(len(numbering))
            elif _are_numbers(cells[known]):
                rows[known, place.start] = cells[known]
            else:
                cell = next(cell for cell in cells[known] if not _are_numbers(np.array([cell])))
                raise ValueError(f"column {name!r} must hold numbers, but it holds {cell!r:.40}")
            if np.isinf(rows[:, place]).any():
                raise ValueError(f"column {name!r} holds infinity: values must be finite")
        return rows

    def fill(self, table: Table, estimates: HostArray) -> dict[Any, HostArray]:
        """The used columns, with their holes taken from `estimates`, which is (rows, width).

        A hole gets the category with the highest estimate, or a number. In a column of whole
        numbers that is rounded, and kept within their range. Known cells are not touched.
        """
        filled = {}
        for name, place in self.places.items():
            cells = _cells(table[name]).copy()
            holes = holes_of(cells)
            guesses = estimates[holes, place]
            if name in self.categories:
                cells = cells.astype(object)
                cells[holes] = np.array(self.categories[name], object)[guesses.argmax(axis=1)]
            elif name in self.whole:
                whole = guesses[:, 0].round().clip(*self.whole[name])
                cells[holes] = _like(cells[~holes], [int(number) for number in whole])
            else:
                cells[holes] = _like(cells[~holes], guesses[:, 0].tolist())
            filled[name] = cells
        return filled


def encode_labels(values: ArrayLike) -> tuple[NDArray[np.int64], HostArray]:
    """Each label's place among the sorted classes, and those classes.

    A missing or blank label is no class, and gets −1. So does the label −1, unless the only other
    label is 1: then those are the two classes.
    """
    # In a list, NumPy would turn a NaN among text into the text "nan".
    names = np.asarray(values, object if isinstance(values, list | tuple) else None)
    known = ~holes_of(names)
    text = np.strings.strip(names.astype(str))
    if set(text[known]) not in ({"-1", "1"}, {"-1.0", "1.0"}):
        known &= ~np.isin(text, ["-1", "-1.0"])
    labels = np.full(names.shape, -1, np.int64)
    # Through a list, so that objects which are all numbers, or all text, become an array of those.
    present = np.array(names[known].tolist()) if names.dtype == object else names[known]
    classes, labels[known] = np.unique(present, return_inverse=True)
    return labels, classes


def holes_of(cells: HostArray) -> NDArray[np.bool]:
    """Where a cell is missing, or is blank text."""
    if cells.dtype.kind not in "OUT":
        return is_missing(cells)
    blank = [isinstance(cell, str) and not cell.strip() for cell in cells.flat]
    return is_missing(cells) | np.array(blank, np.bool).reshape(cells.shape)


def _is_categorical(column: object) -> bool:
    return str(getattr(column, "dtype", "")) == "category"


def _cells(column: ArrayLike) -> HostArray:
    """Beside a hole, pandas would turn categories that are integers into floats, and round them."""
    return np.asarray(cast(HostArray, column).astype(object) if _is_categorical(column) else column)


def _like(known: HostArray, numbers: Sequence[float]) -> Sequence[float | Decimal]:
    """Databases give numbers as Decimals, which cannot be added to floats."""
    if len(known) and isinstance(known[0], Decimal):
        return [Decimal(str(number)) for number in numbers]
    return numbers


def _are_numbers(cells: HostArray) -> bool:
    if cells.dtype != object:
        return cells.dtype.kind in "iuf" or not cells.size
    return all(is_real(cell) and not isinstance(cell, bool | np.bool) for cell in cells)
