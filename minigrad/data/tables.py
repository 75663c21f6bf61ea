"""A user's own rows, from a .npy file or from a CSV file as people and spreadsheets save it."""

import array
import csv
import functools
import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from minigrad.data import headers
from minigrad.data.checks import as_numbers, check_rows, flatten
from minigrad.data.files import FilePath, read_bytes
from minigrad.data.headers import Row

_HEAD = 1000  # lines, by which the separator and the header are judged
_LARGEST = float(np.finfo(np.float32).max)
_NUMBERS_ONLY = re.compile(r"([-−+.,;|\"\s\de]|true|false|nan?)*", re.I)
_MAYBE_THOUSANDS = re.compile(r"[-−+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,'’\s]\d{3})+(\.\d*)?")


def read_array(
    path: FilePath, *, header: bool | None = None, decimal: str | None = None, missing: bool = False
) -> NDArray[np.float32]:
    """The rows in a .npy file or a UTF-8 table (.csv, .csv.gz, .tsv, .txt), as 2-D float32.

    A .npy array with more axes, such as a stack of images, is flattened to one row per item.
    A table's separator, header and decimal mark are recognised. Where they could be read in two
    ways, an error asks for `header` (does the first row hold names?) or `decimal` ("." or ",").
    With `missing`, an empty cell, NA or NaN becomes NaN. Without, it is an error.

    - Read: commas, semicolons, tabs, bars or spaces between cells; quotes; any line ending; a
      byte-order mark; decimal commas; True and False.
    - Skipped: one header row, titles above it, blank rows, `#` comments, empty columns at the
      right, and a first column with an empty name, as pandas and R write their index.
    - Missing: an empty cell, NaN, NA, N/A, #N/A, `<NA>`, null, None and ?. With `missing`, so is a
      blank line within a single column.
    - Asked about: thousands separators, only values like 1,234, and a first row of numbers that may
      be names, such as 0,1,2 or years. Lines like 0,5 with no header are two columns.
    - Refused with the line and the value: text among the data, and a row of another length.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}')
    if not isinstance(header, bool | None):  # to pandas, header=0 means that there is one
        raise ValueError(f"header must be True or False, not {header!r}")
    path = Path(path).expanduser()
    if path.suffix.lower() in (".npz", ".xls", ".xlsx", ".ods", ".mat", ".parquet", ".json"):
        raise ValueError(f"{path}: {path.suffix} files are not read; save the rows as .npy or .csv")
    if path.suffix.lower() == ".npy":
        return _read_npy(path, missing)
    content = read_bytes(path)
    try:
        return _read_table(content, header, decimal, missing)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} has another encoding than UTF-8: save it so ({error})") from None
    except ValueError as error:
        raise ValueError(f"{path} (read as UTF-8): {error}") from None


def _read_npy(path: Path, missing: bool) -> NDArray[np.float32]:
    try:
        # Mapping compares the size in the header with the file's, and never unpickles.
        stored = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy's header parser fails in many ways
        raise ValueError(f"{path} is truncated or not a .npy file of numbers ({error})") from None
    rows = check_rows(flatten(as_numbers(stored, str(path))), missing=missing, name=str(path))
    if rows.itemsize > 4 and (np.abs(rows) > _LARGEST).any():
        raise ValueError(f"{path} holds values that are too large for float32")
    return np.array(rows, np.float32, order="C")


def _read_table(
    content: bytes, header: bool | None, decimal: str | None, missing: bool
) -> NDArray[np.float32]:
    def lines() -> Iterator[str]:
        # Text is split anew for each pass: a large file's cells would not fit in memory.
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig")

    head = list(itertools.islice(filter(str.strip, lines()), _HEAD))
    separator = _separator(head, decimal)
    first_rows = itertools.islice((row for row in _rows(lines(), separator) if row.cells), _HEAD)
    layout = headers.find(list(first_rows), header, ask_commas=separator == "," and not decimal)

    def body() -> Iterator[Row]:
        rows = _rows(lines(), separator)
        return (row for row in rows if row.line >= layout.start and not row.is_comment)

    mark = decimal or _decimal_mark(body(), separator)
    number = functools.lru_cache(4096)(lambda cell: _number(cell, mark, bool(decimal), missing))
    values, blanks = array.array("f"), 0
    for row in body():
        if not row.cells and not (missing and row.length):
            blanks += missing and layout.width == 1  # a gap, if more of the column follows
            continue
        if not len(row.cells) <= layout.width <= row.length:
            raise ValueError(
                f"line {row.line} has {max(len(row.cells), min(row.length, layout.width))} values "
                f"({separator.join(row.cells)!r:.40}), but {layout.reason}"
            )
        cells = (row.cells + [""] * layout.width)[layout.index_columns : layout.width]
        if None in (numbers := list(map(number, cells))):
            column = numbers.index(None)
            fault = _fault(cells[column], mark)
            if row.line == layout.start and layout.may_be_names:
                fault += "; if this row holds the columns' names, pass header=True"
            raise ValueError(f"line {row.line}, column {layout.index_columns + column + 1} {fault}")
        values.extend([math.nan] * blanks + cast(list[float], numbers))
        blanks = 0
    table = np.array(values, np.float32).reshape(-1, layout.width - layout.index_columns)
    if layout.may_be_names and headers.stands_out(table):
        raise ValueError(
            f"line {layout.start} may be data, or numbers that name the columns: "
            "pass header=True or header=False, or put names above the data"
        )
    return table


def _separator(lines: list[str], decimal: str | None) -> str:
    """Judged by the lines of numbers, because titles and names may hold any punctuation."""
    lines = [line for line in lines if re.search(r"\w", line) and not line.startswith("# ")]
    sample = "".join(list(filter(_NUMBERS_ONLY.fullmatch, lines)) or lines[-1:])
    sample = re.sub(r'"[^"]*"', "x", sample)
    if decimal == ",":
        sample = re.sub(r"(?<![\d,])(\d+),(\d+)(?![\d,])", r"\1\2", sample)
    if found := next((mark for mark in ";\t|," if mark in sample), None):
        return found
    return " " if re.search(r"\S +\S", sample) else "\t"


def _rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    is_comment = False

    def prepared(line: str) -> str:
        nonlocal is_comment
        is_comment = bool(re.match(r'\s*#(\s|$)|"?sep=', line))
        line = line.replace('"', "").lstrip("# \t") if is_comment else line
        return line.strip() if separator == " " or (line.isspace() and "\t" not in line) else line

    reader = csv.reader(
        map(prepared, lines), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        for written in reader:
            cells = list(map(str.strip, written))
            while cells and not cells[-1]:
                cells.pop()
            yield Row(reader.line_num, cells, len(written), is_comment)
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not valid CSV ({error})") from None


def _decimal_mark(rows: Iterator[Row], separator: str) -> str:
    """The mark in the first cell that settles it: "1,234" does not, but "0,234" and "1,23" do."""
    doubt = ""
    for row in rows:
        for cell in row.cells if re.search("[.,]", "".join(row.cells)) else ():
            if (marks := re.findall("[.,]", cell)) and _NUMBERS_ONLY.fullmatch(cell):
                # Points that separate thousands come with semicolons between the cells.
                if not _MAYBE_THOUSANDS.fullmatch(cell) or ("." in cell and separator != ";"):
                    return str(marks[-1])
                doubt = doubt or (
                    f"line {row.line}: {cell!r} may hold a decimal mark or a thousands separator; "
                    "pass decimal='.' or decimal=','"
                )
    if doubt:
        raise ValueError(doubt)
    return "."


def _number(cell: str, mark: str, grouped: bool, missing: bool) -> float | None:
    """A cell's value, if it has one. Thousands are read only where the mark is known for sure."""
    text = cell.lower().replace("−", "-")
    if text in headers.MISSING:
        return math.nan if missing else None
    if mark == ",":
        text = text.translate(str.maketrans(",.", ".,"))
    if grouped and _GROUPED.fullmatch(text):
        text = re.sub(r"[,'’\s]", "", text)
    try:
        value = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return None
    return value if abs(value) <= _LARGEST and "_" not in text else None


def _fault(cell: str, mark: str) -> str:
    if cell.lower() in headers.MISSING:
        return f"is {repr(cell) if cell else 'empty'}: pass missing=True to read that as NaN"
    fault = f"is {cell!r:.40}, not a finite float32 number"
    if re.fullmatch(r"[-−+]?\d[\d.,'’\s]*\d", cell):
        fault += f" (the decimal mark is {mark!r}; thousands separators need decimal=)"
    return fault
