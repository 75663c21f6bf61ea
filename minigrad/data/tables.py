"""A user's own rows, from a .npy file or from a CSV file as people and spreadsheets save it."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minigrad.data.checks import as_numbers, check_rows, flatten
from minigrad.data.files import FilePath, read_bytes

Row: TypeAlias = tuple[int, list[str]]  # a line number and that line's cells

_LARGEST = float(np.finfo(np.float32).max)
_TRUTH = {"true": "1", "false": "0"}
# What was meant as a value, readable or not. Any other cell may be a column's name.
_VALUE = re.compile(r"\W*(\d.*|true|false|nan|inf(inity)?|n/?a|null|none)|#\S+[!?]|[-?]", re.I)
_NUMBERS_ONLY = re.compile(r"([-−+.,;|\"\s\de]|true|false)*", re.I)
_MAYBE_THOUSANDS = re.compile(r"[-−+]?[1-9]\d{0,2}[.,]\d{3}")


def read_array(
    path: FilePath, *, header: bool | None = None, decimal: str | None = None
) -> NDArray[np.float32]:
    """The rows in a .npy file or a UTF-8 table (.csv, .csv.gz, .tsv, .txt), as 2-D float32.

    A .npy array with more axes, such as a stack of images, is flattened to one row per item.
    A table's separator, header and decimal mark are recognised. Where they could be read in two
    ways, an error asks for `header` (does the first row hold names?) or `decimal` ("." or ",").
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}')
    path = Path(path).expanduser()
    if path.suffix.lower() in (".npz", ".xls", ".xlsx", ".ods", ".mat", ".parquet", ".json"):
        raise ValueError(f"{path}: {path.suffix} files are not read; save the rows as .npy or .csv")
    if path.suffix.lower() == ".npy":
        return _read_npy(path)
    text = read_bytes(path).decode("utf-8-sig", errors="replace")
    try:
        return _read_table(text.splitlines(), header, decimal)
    except ValueError as error:
        raise ValueError(f"{path} (read as UTF-8): {error}") from None


def _read_npy(path: Path) -> NDArray[np.float32]:
    try:
        # Mapping compares the size in the header with the file's, and never unpickles.
        stored: Any = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy's header parser fails in many ways
        raise ValueError(f"{path} is truncated or not a .npy file of numbers ({error})") from None
    rows = check_rows(flatten(as_numbers(stored, str(path))), name=str(path))
    if max(-float(rows.min()), float(rows.max())) > _LARGEST:
        raise ValueError(f"{path} holds values that are too large for float32")
    return np.array(rows, np.float32, order="C")


def _read_table(lines: list[str], header: bool | None, decimal: str | None) -> NDArray[np.float32]:
    separator = _separator(lines)
    names, start = _header(_rows(lines, separator), header)

    def body() -> Iterator[Row]:
        # Cells are split anew for each pass: a large file's would not fit in memory as strings.
        return (row for row in _rows(lines, separator) if row[0] >= start)

    _, first = next(body())
    width = len(first)
    # One name above "0,5" may be a title over two columns, or head one with a decimal comma.
    is_title = len(names) == 1 and not (
        separator == "," and re.fullmatch(r"-?\d+,\d+", ",".join(first))
    )
    if names and len(names) != width and not is_title:
        hint = "; decimal commas need semicolons or quotes" if width > len(names) else ""
        raise ValueError(
            f"line {start} has {width} values ({separator.join(first)!r:.40}) under a header that "
            f"names {len(names)}{hint}"
        )
    skip = int(len(names) > 1 and not names[0])  # pandas and R leave the index column unnamed
    mark = decimal or _decimal_mark(body(), separator)
    table = []
    for line, cells in body():
        if len(cells) != width:
            raise ValueError(
                f"line {line} has {len(cells)} values ({separator.join(cells)!r:.40}), "
                f"but line {start} has {width}"
            )
        table.append(_numbers(cells, skip, mark, line))
    return np.stack(table)


def _separator(lines: list[str]) -> str:
    """Judged by the first line of numbers, because titles and names may hold any punctuation."""
    candidates = [line.strip() for line in lines if re.search(r"\w", line)] or [""]
    sample = next(filter(_NUMBERS_ONLY.fullmatch, candidates), candidates[-1])
    unquoted = re.sub(r'"[^"]*"', "0", sample)
    return next((mark for mark in ";\t|, " if mark in unquoted), "\t")


def _rows(lines: list[str], separator: str) -> Iterator[Row]:
    """The lines that hold something, without comments and without empty cells at the end."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for raw in reader:
            cells = list(map(str.strip, raw))
            while cells and not cells[-1]:
                cells.pop()
            if cells and not re.match(r"#( |$)|sep=", cells[0]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not valid CSV ({error})") from None


def _header(rows: Iterator[Row], header: bool | None) -> tuple[list[str], int]:
    """The column names, if there are any, and the line on which the numbers start."""
    names = next(rows, (0, []))[1] if header else []
    for line, cells in rows:
        if header is not None:
            return names, line
        if not any(map(_VALUE.fullmatch, cells)) or (not cells[0] and _counts_up(cells[1:])):
            names = cells  # what came before was a title
        elif not names and len(cells) > 2 and _counts_up(cells):
            raise ValueError(
                f"line {line} counts 0, 1, 2, ... and may be column numbers or data: "
                "delete it, put names above it, or pass header=True or header=False"
            )
        else:
            return names, line
    raise ValueError("it is empty, or has no rows of numbers")


def _counts_up(cells: list[str]) -> bool:
    return cells == [str(number) for number in range(len(cells))]


def _decimal_mark(rows: Iterator[Row], separator: str) -> str:
    """The mark in the first cell that settles it: "1,234" does not, but "0,234" and "1,23" do."""
    doubtful = None
    for line, cells in rows:
        if not re.search("[.,]", "".join(cells)):
            continue
        for cell in cells:
            if not (marks := re.findall("[.,]", cell)) or not _VALUE.fullmatch(cell):
                continue
            # Where commas separate the cells, a point is never a thousands separator.
            if not _MAYBE_THOUSANDS.fullmatch(cell) or ("." in cell and separator != ";"):
                return str(marks[-1])
            doubtful = doubtful or (line, cell, marks[0])
    if doubtful:
        line, cell, mark = doubtful
        raise ValueError(
            f"line {line}: {cell!r} may hold a decimal mark or a thousands separator; "
            f"save the file without thousands separators, or pass decimal={mark!r}"
        )
    return "."


def _numbers(cells: list[str], skip: int, mark: str, line: int) -> NDArray[np.float32]:
    """One row's values. A cell with the other mark is refused, never guessed at."""
    swap = str.maketrans(",.−", ".,-") if mark == "," else str.maketrans("−", "-")
    values = []
    for column, cell in itertools.islice(enumerate(cells, 1), skip, None):
        try:
            value = float(_TRUTH.get(cell.lower()) or cell.translate(swap))
        except ValueError:
            value = np.nan
        if not abs(value) <= _LARGEST:
            fault = f"is {cell!r:.40}, not a finite float32 number" if cell else "is empty"
            if "." in cell.translate(swap).replace(".", "", 1) or "," in cell.translate(swap):
                fault += f" (the decimal mark is {mark!r}, and thousands separators are not read)"
            raise ValueError(f"line {line}, column {column} {fault}")
        values.append(value)
    return np.array(values, np.float32)
