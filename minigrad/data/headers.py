"""Telling a table's titles and column names from its data. In doubt, the user is asked."""

import itertools
import re
from typing import NamedTuple

import numpy as np

from minigrad.arrays import HostArray
from minigrad.data.cells import MISSING

# What was meant as a value, readable or not. Any other cell may be a title or a column's name.
_VALUE = re.compile(r"\W*(\d.*|true|false|yes|no|inf(inity)?)|#\S+[!?]|-", re.I)


class Row(NamedTuple):
    first_line: int
    line: int  # the last one, as a quoted cell may span several
    cells: list[str]  # without spaces around them, and without the empty ones at the end
    written: list[str]  # with both
    is_comment: bool


class Layout(NamedTuple):
    start: int  # the first line that may hold data
    width: int
    reason: str  # for that width
    names: list[str]  # empty if there is no header
    index_columns: int = 0
    may_be_names: bool = False  # nothing says whether the first row is data


def find(rows: list[Row], header: bool | None, ask_commas: bool) -> Layout:
    """The layout of a table that begins with these rows, none of them blank."""
    comments = list(itertools.takewhile(lambda row: row.is_comment, rows))
    rows = [row for row in rows if not row.is_comment]
    text = list(itertools.takewhile(_is_text, rows))
    if len(rows) > len(text) + 1 and _names_numbers(rows[len(text)], rows[len(text) + 1]):
        text.append(rows[len(text)])
    numbers = rows[len(text) :] or rows[1:]  # a table may hold nothing but words
    if not numbers:
        raise ValueError("it is empty, or has no rows of numbers")
    widest = max(numbers, key=lambda row: len(row.cells))
    width = len(widest.cells)
    pairs = [",".join(row.cells) for row in numbers] if ask_commas and width == 2 else ["no"]
    if all(re.fullmatch(r"[-−]?\d+(,\d+)?", pair) for pair in pairs) and (
        (text and len(text[-1].written) == 1) or any(re.search(r",0\d", pair) for pair in pairs)
    ):
        raise ValueError(
            f"line {widest.line} has two columns, or one with a decimal comma "
            f"({','.join(widest.cells)!r:.40}): pass decimal='.' or decimal=','"
        )

    # Rows that are too short for the table are titles, if names follow or they have just one cell.
    names = next((row for row in text if len(row.cells) >= width), None)
    if names is None and text and (header or len(text[-1].cells) > 1):
        names = text[-1]
    if names is None and header:  # np.savetxt writes its header as a comment
        fitting = [row for row in comments[-1:] if len(row.cells) == width]
        names = (fitting or numbers)[0]
    if names is None or header is False:
        start = (names or numbers[0]).line
        return Layout(start, width, f"line {widest.line} has {width}", [], 0, header is None)
    if names is rows[-1]:
        raise ValueError("it has no rows of numbers under its header")
    reason = f"the header on line {names.line} names {len(names.cells)}"
    if width > len(names.cells):
        reason += "; decimal commas need semicolons or quotes"
    # pandas and R leave the index column unnamed.
    return Layout(names.line + 1, len(names.cells), reason, names.cells, int(not names.cells[0]))


def _is_text(row: Row) -> bool:
    first, *others = row.cells
    if not first and others == [str(number) for number in range(len(others))]:
        return True  # pandas' own names, beside an index
    if not others and re.search(r"\s[^\W\d]{3}", first):
        return True  # a title may begin with a number
    return not any(_VALUE.fullmatch(cell) or cell.lower() in MISSING - {""} for cell in row.cells)


def _names_numbers(row: Row, below: Row) -> bool:
    """Whether most cells above numbers are words, in a header that has a name like No or 2nd."""
    pairs = zip(row.cells, below.cells, strict=False)
    above = [cell for cell, lower in pairs if re.fullmatch(r"[-+]?\d[\d.,]*", lower)]
    values = MISSING | {"true", "false", "inf"}
    words = sum(cell[:1].isalpha() and cell.lower() not in values for cell in above)
    return words >= 2 and 2 * words > len(above)


def stands_out(table: HostArray) -> bool:
    """Whether the first row may be names that are numbers: column numbers, years, wavelengths."""
    table = table[:1000, ~np.isnan(table[0])].astype(float)
    first, rest, width = table[0], table[1:], table.shape[1]
    if width and (first == np.arange(width)).all():
        return True
    if not rest.size or len(set(first)) < width:  # names differ from each other
        return False
    steps = np.diff(table)
    ordered = ~(np.any(steps <= 0, axis=1) & np.any(steps >= 0, axis=1))
    evenly = width >= 3 and np.allclose(steps[0], steps[0, 0], rtol=1e-3, atol=0)
    years = ((table % 1 == 0) & (abs(table - 2000) <= 100)).all(axis=1)
    alone_whole = width > 1 and not (first % 1).any() and (rest % 1 > 0).any(axis=0).all()
    return bool(
        (ordered[0] and (evenly or width >= 8) and ordered[1:].mean() < 0.5)
        or (ordered[0] and alone_whole and steps[0, 0] > 0)
        or (years[0] and not years[1:].any())
        or (width > 1 and not (abs(first) <= 20 * abs(rest)).any())
    )
