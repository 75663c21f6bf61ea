"""Parsing a CSV file as people save it: its cells, its header, its separator and its decimal mark.

The `csv` module splits the lines. This file works out what that module must be told, and what a
cell's text stands for. Where a file could be read in two ways, an error asks the user.
"""

import csv
import functools
import io
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple

import numpy as np

from minigrad.arrays import HostArray

# -------------------------------------------------------------------------------------------- cells

LARGEST = float(np.finfo(np.float32).max)
MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?"}
# Among words the case matters, and "None" is an answer: "Na" may be sodium, and "Nan" a name.
MISSING_TEXT = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "?"}

_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,'’\s]\d{3})+(\.\d*)?")
_AMOUNT = re.compile(r"[^\w\s]{0,2}\s?\d[\d.,'’\s]*([eE][-+]?\d+)?\D{0,8}")  # 5, (5), $5, 5 kg
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLOCK = r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)? ?(z|utc|gmt|[-+]\d\d:?\d\d)?"
_DAY = (
    r"(\d{4}|\d\d?)(?P<mark>[-/.])\d\d?(?P=mark)(\d{4}|\d\d?)|(1[89]|2[01])\d\d([-/]\d\d?|-?[qwm]\d\d?)"
    rf"|(\d+[-/ ])?{_MONTH}[-/ ]\d+(,? \d{{4}})?|\d+[-/ ]{_MONTH}"
)
DATE_OR_TIME = re.compile(rf"({_DAY})([t ,]+{_CLOCK})?|{_CLOCK}", re.I)
_DAY_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%d.%m.%Y", "%d-%b-%Y", "%b %d %Y"]
_DAY_FORMATS += ["%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"]


def number(cell: str, mark: str, grouped: bool) -> float | None:
    """A cell's value: NaN if it is missing, and None if it is no finite float32 number.

    `mark` is the decimal mark. Thousands separators are read only if `grouped`.
    """
    text = cell.lower().replace("−", "-")
    if text in MISSING:
        return math.nan
    if mark == ",":
        text = text.translate(str.maketrans(",.", ".,"))
    if grouped and _GROUPED.fullmatch(text):
        text = re.sub(r"[,'’\s]", "", text)
    try:
        value = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return None
    return value if abs(value) <= LARGEST and "_" not in text else None


def number_fault(cell: str, mark: str) -> str:
    """Why `number` cannot read a cell."""
    fault = f"is {cell!r:.40}, not a finite float32 number"
    if re.fullmatch(r"[-−+]?\d[\d.,'’\s]*\d", cell):
        fault += (
            f" (the decimal mark is {mark!r}; thousands separators need decimal='.' or decimal=',')"
        )
    return fault


def are_measurements(counts: Counter[str], strays: list[str]) -> bool:
    """Whether a column was meant to hold numbers, although its cells `strays` are not numbers.

    `counts` says how often each cell occurs. A typing error or a unit must not turn measurements
    into categories. Levels such as 1, 2, 3+ are categories, and so are codes of many shapes.
    """
    total = counts.total()
    if 2 * sum(count for cell, count in counts.items() if _AMOUNT.fullmatch(cell)) <= total:
        return False
    if len(counts) <= min(10, total / 2) and all(
        re.fullmatch(r"[<>]?\d+[^.,]*", s) for s in strays
    ):
        return False
    shapes = {re.sub(r"[-−+\d.,'’\s]", "", cell) for cell in strays}
    return len(shapes) <= 3 or 10 * sum(counts[cell] for cell in strays) < total


def dates(cells: Iterable[str]) -> dict[str, datetime] | None:
    """The date that each cell spells, if all fit just one reading. 01/02/2024 alone has two."""

    def reader(form: str) -> Callable[[str], datetime]:
        return lambda cell: datetime.strptime(cell, form)

    cells = list(cells)
    forms = [day + clock for day in _DAY_FORMATS for clock in ("", " %H:%M", " %H:%M:%S")]
    readings = []
    for read in (_iso_date, *map(reader, forms)):
        try:
            readings.append({cell: read(cell) for cell in cells})
        except ValueError:
            continue
    return readings[0] if readings and all(r == readings[0] for r in readings) else None


def _iso_date(cell: str) -> datetime:
    """An ISO 8601 date. One with a time zone is converted to UTC, since NumPy's dates have none."""
    moment = datetime.fromisoformat(cell)
    offset = moment.utcoffset()
    return moment if offset is None else moment.replace(tzinfo=None) - offset


def categories(counts: Counter[str]) -> dict[str, str]:
    """Each cell's commonest spelling: Rain, RAIN and "rain." are one category."""
    commonest: dict[str, str] = {}
    return {cell: commonest.setdefault(_word(cell), cell) for cell, _ in counts.most_common()}


def _word(cell: str) -> str:
    """A key that is equal for two spellings of one word."""
    word = unicodedata.normalize("NFKC", cell)
    # In short codes and in mixed case, such as the genotypes Aa and AaBb, the case is the meaning.
    is_long = len(word) > 2 or word.lower() == "no"
    if is_long and word in (word.lower(), word.upper(), word.title(), word.capitalize()):
        return word.casefold().removesuffix(".")
    return word


# ------------------------------------------------------------------------------------------- header

# What was meant as a value, readable or not. Any other cell may be a title or a column's name.
_VALUE = re.compile(r"\W*(\d.*|true|false|yes|no|inf(inity)?)|#\S+[!?]|-", re.I)


class Row(NamedTuple):
    """One record of the file. Lines are counted from 1."""

    first_line: int
    line: int  # the last one, as a quoted cell may span several
    cells: list[str]  # without spaces around them, and without the empty ones at the end
    written: list[str]  # with both
    is_comment: bool


class Layout(NamedTuple):
    """Where a file's data begins, and how many columns it has."""

    start: int  # the first line that may hold data
    width: int
    reason: str  # for that width
    names: list[str]  # empty if there is no header
    index_columns: int = 0
    may_be_names: bool = False  # nothing says whether the first row is data


def find_layout(rows: list[Row], header: bool | None, ask_commas: bool) -> Layout:
    """Tell titles and the header from the data, given the file's first non-blank rows.

    `header` is the user's answer, if any. With `ask_commas`, rows like 0,5 raise an error if they
    could be one column with a decimal comma.
    """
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
    """Whether a row could be a title or a header, because none of its cells looks like a value."""
    first, *others = row.cells
    if not first and others == [str(number) for number in range(len(others))]:
        return True  # pandas' own names, beside an index
    if not others and re.search(r"\s[^\W\d]{3}", first):
        return True  # a title may begin with a number
    return not any(_VALUE.fullmatch(cell) or cell.lower() in MISSING - {""} for cell in row.cells)


def _names_numbers(row: Row, below: Row) -> bool:
    """Whether `row` is a header although a name in it, such as No or 2nd, looks like a value.

    It is if most of its cells that stand above numbers are words.
    """
    pairs = zip(row.cells, below.cells, strict=False)
    above = [cell for cell, lower in pairs if re.fullmatch(r"[-+]?\d[\d.,]*", lower)]
    values = MISSING | {"true", "false", "inf"}
    words = sum(cell[:1].isalpha() and cell.lower() not in values for cell in above)
    return words >= 2 and 2 * words > len(above)


def first_row_may_be_names(table: HostArray) -> bool:
    """Whether the first row of numbers may be a header: column numbers, years or wavelengths."""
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


# --------------------------------------------------------------------------------------------- file

_HEAD = 1000  # lines, by which the separator and the header are judged
_SEPARATORS = ";\t|,"
_QUOTED = re.compile(r'(?<![^\s,;|])("[^"]*")+')
_NUMBERS_ONLY = re.compile(r"([-−+.,;|\"\s\de]|true|false|nan?)*", re.I)
_ONE_DECIMAL_MARK = re.compile(r"[-−+]?([\d'’\s]*[.,]|[\d.]+,|[\d,]+\.)\d+(e[-−+]?\d+)?", re.I)
_MAYBE_THOUSANDS = re.compile(r"[-−+]?[1-9]\d{0,2}[.,]\d{3}")


class Sheet:
    """The table in `content`, which is UTF-8. `header` and `decimal` are as for `read_array`.

    The text is split anew for each pass, because a large file's cells would not fit in memory.
    """

    def __init__(self, content: bytes, header: bool | None, decimal: str | None):
        self.content = content
        head = list(itertools.islice(filter(str.strip, self._lines()), _HEAD))
        self.separator = _separator(head, decimal)
        first_rows = itertools.islice((row for row in self._all_rows() if row.cells), _HEAD)
        ask_commas = self.separator == "," and not decimal
        self.layout = find_layout(list(first_rows), header, ask_commas)
        self.mark = decimal or _decimal_mark(self._body(), self.separator)
        # Thousands separators are read only where the decimal mark is known for sure.
        read = functools.partial(number, mark=self.mark, grouped=bool(decimal))
        self.number = functools.lru_cache(4096)(read)

    def rows(self, keep_empty: bool = True) -> Iterator[tuple[Row, list[str]]]:
        """Each row of data, with a cell for each column but an index.

        With `keep_empty`, a row of empty cells counts if more data follows. Those at the end are
        what a spreadsheet leaves behind.
        """
        layout = self.layout
        empty: list[Row] = []
        for row in self._body():
            length = len(row.written)
            if not row.cells:
                if keep_empty and (length or layout.width == 1):
                    empty.append(row)
                continue
            if not len(row.cells) <= layout.width <= length:
                raise ValueError(
                    f"line {row.line} has {max(len(row.cells), min(length, layout.width))} values "
                    f"({self.separator.join(row.cells)!r:.40}), but {layout.reason}"
                )
            for kept in (*empty, row):
                yield kept, (kept.cells + [""] * layout.width)[layout.index_columns : layout.width]
            empty.clear()

    def replaced(self, new: Mapping[int, Mapping[int, str]]) -> bytes:
        """The content with `new[row][column]` in those cells, and no empty rows at the end."""
        lines = list(self._lines())
        last_line = 0
        for index, (row, _) in enumerate(self.rows()):
            last_line = row.line
            if index in new:
                span = slice(row.first_line - 1, row.line)
                record = self._edited("".join(lines[span]), row, new[index])
                lines[span] = [record] + [""] * (row.line - row.first_line)
        lines[last_line:] = [line for line in lines[last_line:] if line.lstrip().startswith("#")]
        has_mark = self.content.startswith("\ufeff".encode())  # by which Excel recognises UTF-8
        return "".join(lines).encode("utf-8-sig" if has_mark else "utf-8")

    def _edited(self, record: str, row: Row, new: Mapping[int, str]) -> str:
        """A row's text with some cells replaced. The others keep their quotes and their spaces."""
        text, separator = record.rstrip("\r\n"), self.separator
        pieces = re.findall(r" *?[^ ]+ ?", text) if separator == " " else text.split(separator)
        glue = "" if separator == " " else separator
        fields, remaining = [], iter(pieces)
        for cell in row.written:  # a quoted cell that holds the separator spans several pieces
            count = max(len(cell.split()), 1) if separator == " " else cell.count(separator) + 1
            fields.append(glue.join(itertools.islice(remaining, count)))
        fields += [""] * (self.layout.width - len(fields))
        for column, cell in new.items():
            if re.search(f'["\r\n{separator}]', cell):
                cell = '"' + cell.replace('"', '""') + '"'
            fields[self.layout.index_columns + column] = cell if glue else cell + " "
        return glue.join(fields) + record[len(text) :]

    def _lines(self) -> Iterator[str]:
        return io.TextIOWrapper(io.BytesIO(self.content), "utf-8-sig", newline="")

    def _all_rows(self) -> Iterator[Row]:
        return _rows(self._lines(), self.separator)

    def _body(self) -> Iterator[Row]:
        """The rows below the header, without comments."""
        start = self.layout.start
        begins_with_text = False
        for row in self._all_rows():
            if row.line >= start and not row.is_comment:
                begins_with_text = bool(row.cells) and not _NUMBERS_ONLY.fullmatch(row.cells[0])
                yield row
            elif begins_with_text and 1 < len(row.written) == self.layout.width:
                raise ValueError(
                    f"line {row.line} may be a comment, or a row whose first cell begins with #: "
                    "delete it, or put that cell in quotes"
                )


def _separator(lines: list[str], decimal: str | None) -> str:
    """The character between cells, judged by the lines of numbers: titles may hold any punctuation.

    If most lines have text, it is the character that cuts most of them into the same number of
    cells.
    """
    text = _QUOTED.sub("nan", "".join(line for line in lines if not line.startswith("# ")))
    if decimal == ",":
        text = re.sub(r"(?<![\d,])(\d+),(\d+)(?![\d,])", r"\1\2", text)
    records = [record for record in text.splitlines() if re.search(r"\w", record)]
    of_numbers = list(filter(_NUMBERS_ONLY.fullmatch, records))

    def agreeing(mark: str) -> int:
        widths = Counter(record.count(mark) for record in records if mark in record)
        return max(widths.values(), default=0)

    best = max(_SEPARATORS, key=agreeing)
    if 2 * len(of_numbers) < len(records) < 2 * agreeing(best):
        return best
    sample = "\n".join(of_numbers or records[-1:])
    if found := next((mark for mark in _SEPARATORS if mark in sample), None):
        return found
    return " " if re.search(r"\S +\S", sample) else "\t"


def _rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Split the lines into records, and mark those that are comments."""
    is_comment, first_line = False, 1

    def prepared(line: str) -> str:
        nonlocal is_comment
        starts_row = reader.line_num + 1 == first_line  # if not, it goes on with a quoted cell
        is_comment = starts_row and bool(re.match(r'\s*#(\s|$)|"?sep=', line))
        line = line.replace('"', "").lstrip("# \t") if is_comment else line
        return line.strip() if separator == " " or (line.isspace() and "\t" not in line) else line

    reader = csv.reader(
        map(prepared, lines), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        for written in reader:
            stripped = list(map(str.strip, written))
            while stripped and not stripped[-1]:
                stripped.pop()
            yield Row(first_line, reader.line_num, stripped, written, is_comment)
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not valid CSV ({error})") from None


def _decimal_mark(rows: Iterator[Row], separator: str) -> str:
    """The decimal mark, from the first cell that settles it.

    "0,234" and "1,23" do, but "1,234" does not.
    """
    doubt = ""
    for row in rows:
        for cell in row.cells if re.search("[.,]", "".join(row.cells)) else ():
            if _ONE_DECIMAL_MARK.fullmatch(cell):
                # Points that separate thousands come with semicolons between the cells.
                if not _MAYBE_THOUSANDS.fullmatch(cell) or ("." in cell and separator != ";"):
                    return str(re.findall("[.,]", cell)[-1])
                doubt = doubt or (
                    f"line {row.line}: {cell!r} may hold a decimal mark or a thousands separator; "
                    "pass decimal='.' or decimal=','"
                )
    if doubt:
        raise ValueError(doubt)
    return "."
