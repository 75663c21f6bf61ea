"""A user's own rows, from a .npy file or from a CSV file as people and spreadsheets save it."""

import array
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from minigrad.arrays import HostArray
from minigrad.data import sheets
from minigrad.data.checks import as_numbers, check_rows, flatten
from minigrad.data.columns import holes_of
from minigrad.data.files import FilePath, read_bytes
from minigrad.data.sheets import Sheet

_IF_NAMES = "; if this row holds the columns' names, pass header=True"


class TableFile(dict[str, HostArray]):
    """What `read_table` gives: each column by its name, and the file that they came from."""

    def __init__(self, columns: Mapping[str, HostArray], names: list[str], sheet: Sheet | None):
        super().__init__(columns)
        self._names, self._sheet = names, sheet  # the names include those of ignored columns

    def write_filled(self, path: FilePath, filled: Mapping[str, HostArray]) -> int:
        """Copy the file to `path` with its holes taken from `filled`, and return their number.

        `filled` has whole columns of numbers or text, by name. Titles, the header and all known
        cells keep their text. A new number gets as many decimals as the others in its column.
        A .npy file is written as CSV.
        """
        sheet = self._sheet or _as_sheet(self)
        new: dict[int, dict[int, str]] = defaultdict(dict)
        for name, values in filled.items():
            known, column = self[name], self._names.index(name)
            if len(values) != len(known):
                raise ValueError(f"{name!r} has {len(known)} rows, but {len(values)} were given")
            holes = np.flatnonzero(holes_of(known) & ~holes_of(values))
            texts = values[holes]
            if len(holes) and known.dtype.kind == "f":
                texts = _spelled(texts, known, sheet, column)
            for row, text in zip(holes.tolist(), texts, strict=True):
                new[row][column] = str(text)
        Path(path).expanduser().write_bytes(sheet.replaced(new))
        return sum(map(len, new.values()))


def read_table(
    path: FilePath,
    *,
    header: bool | None = None,
    decimal: str | None = None,
    ignore: Collection[str] = (),
) -> TableFile:
    """The columns of a file that `read_array` could open, by name, with text and dates too.

    | Column | Array | Missing |
    |---|---|---|
    | numbers | float64 | NaN |
    | dates, such as 2012-01-31, 31/01/2012 or 20120131 | datetime64 | NaT |
    | other text, and dates whose day and month cannot be told apart | `str` objects | None |

    Without a header the names are "column 1" and so on. The columns in `ignore` are not read.
    Words that differ only in case or by a final period get their commonest spelling, and among
    words None is a word. Stray text among numbers or dates is an error, as is a row of totals.
    """
    path = _checked(path, header, decimal)
    if path.suffix.lower() == ".npy":
        rows = _read_npy(path, missing=True)
        names = _names([], rows.shape[1], ignore)
        columns = dict(zip(names, np.array(rows.T, np.float64, order="C"), strict=True))
        table = TableFile(columns, names, None)
        if ignore:  # they must still be written back
            table = TableFile(
                {n: columns[n] for n in names if n not in ignore}, names, _as_sheet(table)
            )
        return table
    content = read_bytes(path)
    with _naming(path):
        sheet = Sheet(content, header, decimal)
        layout = sheet.layout
        width = layout.width - layout.index_columns
        names = _names(layout.names[layout.index_columns :], width, ignore)
        return TableFile(_typed_columns(sheet, names, ignore, header), names, sheet)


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
      blank line within a single column. Rows of empty cells at the end are no rows.
    - Asked about: thousands separators, only values like 1,234, and a first row of numbers that may
      be names, such as 0,1,2 or years. Lines like 0,5 with no header are two columns.
    - Refused with the line and the value: text among the data, and a row of another length.
    """
    path = _checked(path, header, decimal)
    if path.suffix.lower() == ".npy":
        return np.array(_read_npy(path, missing), np.float32, order="C")
    content = read_bytes(path)
    with _naming(path):
        sheet, values = Sheet(content, header, decimal), array.array("f")
        layout = sheet.layout
        for row, texts in sheet.rows(keep_empty=missing):
            numbers = list(map(sheet.number, texts))
            if None in numbers:
                column = numbers.index(None)
                fault = sheets.number_fault(texts[column], sheet.mark)
                fault += _IF_NAMES if row.line == layout.start and layout.may_be_names else ""
            elif not missing and math.isnan(sum(cast(list[float], numbers))):
                column = int(np.isnan(cast(list[float], numbers)).argmax())
                fault = f"is {repr(texts[column]) if texts[column] else 'empty'}"
                fault += ": pass missing=True to read that as NaN"
            else:
                values.extend(cast(list[float], numbers))
                continue
            raise ValueError(f"line {row.line}, column {layout.index_columns + column + 1} {fault}")
        table = np.array(values, np.float32).reshape(-1, layout.width - layout.index_columns)
        _check_first_row(table, layout)
        return table


def _checked(path: FilePath, header: bool | None, decimal: str | None) -> Path:
    """The path, once the options and the file's suffix are known to be supported."""
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {decimal!r}')
    if not isinstance(header, bool | None):  # to pandas, header=0 means that there is one
        raise ValueError(f"header must be True or False, not {header!r}")
    path = Path(path).expanduser()
    if path.suffix.lower() in (".npz", ".xls", ".xlsx", ".ods", ".mat", ".parquet", ".json"):
        raise ValueError(f"{path}: {path.suffix} files are not read; save the rows as .npy or .csv")
    return path


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Puts the file's name into an error about its content."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} has another encoding than UTF-8: save it so ({error})") from None
    except ValueError as error:
        raise ValueError(f"{path} (read as UTF-8): {error}") from None


def _read_npy(path: Path, missing: bool) -> HostArray:
    try:
        # Mapping compares the size in the header with the file's, and never unpickles.
        stored = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy's header parser fails in many ways
        raise ValueError(f"{path} is truncated or not a .npy file of numbers ({error})") from None
    rows = check_rows(flatten(as_numbers(stored, str(path))), missing=missing, name=str(path))
    if rows.itemsize > 4 and (np.abs(rows) > sheets.LARGEST).any():
        raise ValueError(f"{path} holds values that are too large for float32")
    return rows


def _check_first_row(numbers: HostArray, layout: sheets.Layout) -> None:
    """Ask the user if a first row of numbers could be either the header or data."""
    if layout.may_be_names and sheets.first_row_may_be_names(numbers):
        raise ValueError(
            f"line {layout.start} may be data, or numbers that name the columns: "
            "pass header=True or header=False, or put names above the data"
        )


def _names(written: list[str], width: int, ignore: Collection[str]) -> list[str]:
    """A different name for each column, also where the header has none or repeats one."""
    names: list[str] = []
    for place, name in enumerate(written or [""] * width, 1):
        name = name or f"column {place}"
        names.append(f"{name} (column {place})" if name in names else name)
    if unknown := [name for name in ignore if name not in names]:
        raise ValueError(f"there is no column {unknown[0]!r} to ignore, only {names!s:.300}")
    return names


def _typed_columns(
    sheet: Sheet, names: list[str], ignore: Collection[str], header: bool | None
) -> dict[str, HostArray]:
    """One pass reads the numbers. A second keeps the text of the columns that hold other things."""
    values, lines = array.array("d"), []
    for row, texts in sheet.rows():
        # No cell is read as infinity, so it can mark those that are no number.
        values.extend([math.inf if x is None else x for x in map(sheet.number, texts)])
        lines.append(row.line)
    numbers = np.frombuffer(values).reshape(-1, len(names))
    has_text = np.asarray(np.isinf(numbers).any(axis=0))
    _check_first_row(numbers[:, ~has_text], sheet.layout)

    wanted = [place for place, name in enumerate(names) if name not in ignore]
    written: dict[int, list[str]] = {place: [] for place in wanted if has_text[place]}
    for _, texts in sheet.rows() if written else ():
        for place, column in written.items():
            column.append(texts[place])
    if header is None and has_text.all() and any(names[p] in written[p] for p in written):
        raise ValueError(
            f"the words on line {sheet.layout.start - 1} recur below, so they may be data and not "
            "the columns' names: pass header=True or header=False"
        )
    return {
        names[place]: _text_column(written[place], names[place], lines, sheet)
        if place in written
        else _number_column(numbers[:, place])
        for place in wanted
    }


def _number_column(numbers: HostArray) -> HostArray:
    """The numbers, or the dates that all of them spell, as 19580329 does."""
    known = numbers[~np.isnan(numbers)]
    if len(known) and known.min() >= 1800_00_00 and known.max() < 2200_00_00:
        texts = [f"{value:.10g}" for value in numbers]
        if dates := sheets.dates(set(texts) - {"nan"}):
            return _date_column(texts, dates)
    return numbers.copy()


def _date_column(texts: list[str], dates: Mapping[str, datetime]) -> HostArray:
    return np.array([dates.get(text) for text in texts], "datetime64[us]")


def _text_column(texts: list[str], name: str, lines: list[int], sheet: Sheet) -> HostArray:
    """The dates or the words in a column that is not all numbers. `lines` has each row's line."""
    counts = Counter(text for text in texts if text not in sheets.MISSING_TEXT)

    def refuse(text: str, fault: str) -> ValueError:
        line = lines[texts.index(text)]
        if line == sheet.layout.start and sheet.layout.may_be_names:
            return ValueError(f"line {line}, column {name!r} {fault}{_IF_NAMES}")
        return ValueError(
            f"line {line}, column {name!r} {fault}: correct or empty the cell, delete the row if "
            f"it is not data, or pass ignore=[{name!r}]"
        )

    if re.fullmatch(r"(grand )?totals?:?|sum", texts[-1], re.I) and counts[texts[-1]] == 1:
        raise ValueError(f"line {lines[-1]} is a row of totals ({texts[-1]!r}): delete it")
    undated = [text for text in counts if not sheets.DATE_OR_TIME.fullmatch(text)]
    if not undated and (dates := sheets.dates(counts)):
        return _date_column(texts, dates)
    if undated and 10 * sum(counts[text] for text in undated) < counts.total():
        raise refuse(undated[0], f"is {undated[0]!r:.40}, not a date or a time like the others")
    strays = [text for text in counts if sheet.number(text) is None]
    if undated and strays and sheets.are_measurements(counts, strays):
        raise refuse(strays[0], sheets.number_fault(strays[0], sheet.mark))
    spelling = sheets.categories(counts)
    return np.array([spelling.get(text) for text in texts], object)


def _spelled(values: HostArray, known: HostArray, sheet: Sheet, column: int) -> HostArray:
    """Numbers as text, in the manner of the `known` ones in that column of the sheet."""
    known = known[~np.isnan(known)]
    if len(known) and np.isin(known, (0, 1)).all():  # they may be written as False and True
        spelling = {sheet.number(texts[column]): texts[column] for _, texts in sheet.rows()}
        if all(value in spelling for value in values):
            return np.array([spelling[value] for value in values])
    places = next((n for n in range(10) if len(known) and (known.round(n) == known).all()), None)
    # Adding 0 turns −0 into 0.
    texts = [str(x) if places is None else f"{round(x, places) + 0:.{places}f}" for x in values]
    return np.array([text.replace(".", sheet.mark) for text in texts])


def _as_sheet(columns: Mapping[str, HostArray]) -> Sheet:
    """The CSV file that has these numbers, and no header."""
    rows = np.column_stack(list(columns.values())).tolist()
    return Sheet("".join(",".join(map(repr, row)) + "\n" for row in rows).encode(), False, ".")
