"""What the text of a table's cell stands for: a number, a date, a category or nothing."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import datetime

import numpy as np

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
    """Whether a column was meant as numbers, although its `strays` are none.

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
    """Each cell's date, if the cells have one reading only. 01/02/2024 alone has two."""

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
    """NumPy's dates have no time zone, so one that has is given in UTC."""
    moment = datetime.fromisoformat(cell)
    offset = moment.utcoffset()
    return moment if offset is None else moment.replace(tzinfo=None) - offset


def categories(counts: Counter[str]) -> dict[str, str]:
    """The commonest spelling of each cell's word: Rain, RAIN and "rain." are one category."""
    commonest: dict[str, str] = {}
    return {cell: commonest.setdefault(_word(cell), cell) for cell, _ in counts.most_common()}


def _word(cell: str) -> str:
    word = unicodedata.normalize("NFKC", cell)
    # In short codes and in mixed case, such as the genotypes Aa and AaBb, the case is the meaning.
    is_long = len(word) > 2 or word.lower() == "no"
    if is_long and word in (word.lower(), word.upper(), word.title(), word.capitalize()):
        return word.casefold().removesuffix(".")
    return word
