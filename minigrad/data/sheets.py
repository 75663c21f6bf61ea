"""A CSV file as rows of cells: its separator, its decimal mark, and which rows are the data."""

import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from minigrad.data import cells, headers
from minigrad.data.headers import Row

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
        self.layout = headers.find(list(first_rows), header, ask_commas)
        self.mark = decimal or _decimal_mark(self._body(), self.separator)
        # Thousands separators are read only where the decimal mark is known for sure.
        number = functools.partial(cells.number, mark=self.mark, grouped=bool(decimal))
        self.number = functools.lru_cache(4096)(number)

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
    """Judged by the lines of numbers, because titles and names may hold any punctuation.

    If most lines have text, it is the mark that cuts most of them into the same number of cells.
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
    """The mark in the first cell that settles it: "1,234" does not, but "0,234" and "1,23" do."""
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
