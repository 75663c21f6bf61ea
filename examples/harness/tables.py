"""A table of your own, as the examples read it: which columns are data, and which is the label."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.flags import Flags, refuse
from minigrad import data
from minigrad.arrays import HostArray
from minigrad.data.columns import holes_of
from minigrad.data.sheets import DATE_OR_TIME

Named = dict[str, HostArray]  # columns, by name

# The library's errors advise arguments. On the command line those are flags.
_FLAG_FOR = {
    r"\bheader=True": "--header",
    r"\bheader=False": "--no-header",
    r"\bdecimal='(.)'": r"--decimal \1",
    r"\bignore=\[(.*)\]$": r"--ignore \1",
}
_IDENTIFIER = re.compile(r"(.*[\W_])?(?i:id)|(?i:id)[\W_].*|.*[a-z]I[dD]|Unnamed: 0")
_TIME = re.compile(r"t|step|date|(date.?)?time(.?stamp)?", re.I)
_LABEL = re.compile(r"label|class|target", re.I)


class OwnTable(NamedTuple):
    file: data.TableFile  # every column
    columns: Named  # those that a model is given
    labels: HostArray  # −1 for none


def read_table(args: Flags, labelled: bool = False) -> OwnTable:
    """The file --data, with its labels set apart. A `labelled` example cannot do without them."""
    file = read_file(args)
    unusable = _unusable(args, file)
    usable = {name: column for name, column in file.items() if name not in unusable}
    label = named_label(args, file)
    if label is None and args.last_column is None:
        label = _likely_label(usable, labelled)
    if label is None and labelled:
        raise ValueError(
            f"this example needs labels, but no column of {args.data} is read as classes: "
            f"name one with --label-column. It has {list(file)!s:.300}"
        )
    columns = usable_columns(args, file, without=label)
    if label is None:
        return OwnTable(file, columns, np.full(len(next(iter(columns.values()))), -1))
    labels = _labels(file[label], label, by_name=args.label_column is not None)
    if labelled and len(np.unique(labels[labels >= 0])) < 2:
        raise ValueError(f"column {label!r} of {args.data} has under 2 classes (-1 means no label)")
    return OwnTable(file, columns, labels)


def read_file(args: Flags, folder: Path | None = None) -> data.TableFile:
    path = Path(folder or "", args.data)
    try:
        file = data.read_table(
            path, header=args.header, decimal=args.decimal, ignore=args.ignore or ()
        )
    except ValueError as error:
        message = str(error)
        for argument, flag in _FLAG_FOR.items():
            message = re.sub(argument, flag, message)
        raise ValueError(message) from None
    for name in [*(args.keep or ()), *filter(None, [args.label_column])]:
        if name not in file:
            raise ValueError(f"{path} has no column {name!r}, only {list(file)!s:.300}")
    if not file:
        raise ValueError(f"--ignore leaves no column of {path}")
    return file


def named_label(args: Flags, file: Named) -> str | None:
    """The column that the flags call the label, if they do."""
    if args.label_column is not None:
        refuse(args, "last_column", because="--label-column names the label")
        return str(args.label_column)
    return list(file)[-1] if args.last_column == "label" else None


def usable_columns(args: Flags, file: Named, without: str | None = None) -> Named:
    """The columns that a model can use, apart from one. A printed line names each of the others."""
    unusable = _unusable(args, file)
    for name, reason in unusable.items():
        if name != without:
            print(f"Not modelling column {name!r}: {reason}.")
    usable = {name: file[name] for name in file if name not in unusable and name != without}
    if not usable:
        raise ValueError(f"{args.data} has no column left that a model can use")
    return usable


def with_time(columns: Named, file: Named) -> Named:
    """A single column has nothing to be predicted from, so it is joined by the dates, as days."""
    dates = [name for name, column in file.items() if column.dtype.kind == "M"]
    if len(columns) > 1 or not dates:
        return columns
    print(f"With no other column to go by, {dates[0]!r} is an input, as days since 1970.")
    days = (file[dates[0]] - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    return {dates[0]: days} | columns


def _unusable(args: Flags, file: Named) -> dict[str, str]:
    kinds = data.Columns(file)
    reasons = {str(name): reason for name, reason in kinds.unused.items()}
    for name, column in file.items():
        known = column[~holes_of(column)]
        if name in kinds.categories and len(kinds.categories[name]) == 1:
            reasons[name] = "it has one value only"
        elif name in kinds.categories and all(map(DATE_OR_TIME.fullmatch, set(known))):
            reasons[name] = "it holds dates or times"
        elif name in kinds.numbers and name not in (args.keep or ()):
            # Beside a single other column, a count is more likely the x of a curve.
            is_first = name == kinds.names[0] != "column 1" and len(file) > 2
            counts_rows = is_first and len(known) >= 20 and (np.diff(known) == 1).all()
            is_identifier = name in kinds.whole and _IDENTIFIER.fullmatch(name)
            is_time = _TIME.fullmatch(name) and (np.diff(known) > 0).all()
            if counts_rows or is_identifier or is_time:
                reasons[name] = f"it identifies the rows. If it is data, give --keep {name!r}"
    return {name: reasons[name] for name in file if name in reasons}


def _likely_label(columns: Named, labelled: bool) -> str | None:
    """The last column if it holds classes, else one that is called a label, else the first text."""
    if len(columns) < 2:
        return None
    last = list(columns)[-1]
    words = [name for name, column in columns.items() if column.dtype == object]
    called = [name for name in columns if _LABEL.fullmatch(name)]
    candidates = [last] if last in words or _ends_in_classes(columns) else []
    candidates += [name for name in called if name in words or _counts_classes(columns[name])]
    candidates += words + [last] * labelled
    if not candidates and _is_whole(columns[last]):
        print("Reading the last column as data. If it is the label, give --last-column label.")
    elif candidates:
        none = "" if labelled else ", or --last-column data for none"
        print(f"Reading {candidates[0]!r} as the label. Give --label-column for another{none}.")
    return next(iter(candidates), None)


def _labels(column: HostArray, name: str, by_name: bool) -> HostArray:
    """Class numbers stay as they are. Names, and other values that a flag chose, are numbered."""
    if column.dtype.kind == "f":
        numbers = np.nan_to_num(column, nan=-1)
        if _is_whole(numbers) and numbers.max() < len(numbers):
            return numbers.astype(np.int64)
        if not by_name or (numbers % 1).any():
            raise ValueError(
                f"column {name!r} must hold the classes, as names or as whole numbers from 0, "
                f"but it runs from {np.nanmin(column):g} to {np.nanmax(column):g}: "
                "name the right one with --label-column"
            )
    labels, classes = data.encode_labels(column)
    print(f"The classes are {dict(enumerate(classes.tolist()))!s:.500}.")
    return labels


def _is_whole(column: HostArray) -> bool:
    return not (column % 1 > 0).any() and not (column < -1).any()


def _ends_in_classes(columns: Named) -> bool:
    """In a table of 0s and 1s no column stands out, so there the last one is taken for a pixel."""
    *_, last = columns.values()
    return _counts_classes(last) and not all(
        column.dtype != object and np.isin(column[~np.isnan(column)], (0, 1)).all()
        for column in columns.values()
    )


def _counts_classes(column: HostArray) -> bool:
    """Whether numbers count classes from 0 or 1. A corner pixel has one value nearly always."""
    classes, counts = np.unique(column[column >= 0], return_counts=True)
    if not _is_whole(column) or not 2 <= len(classes) <= len(column) / 2:  # more: row numbers
        return False
    numbered = classes[0] <= 1 and classes[-1] - classes[0] == len(classes) - 1
    return bool(numbered and counts.max() < 0.9 * counts.sum())


def encoded(table: OwnTable, holes: bool = False) -> tuple[HostArray, HostArray, list[str]]:
    """Rows of numbers with one-hot categories, their labels, and the names of their columns.

    Rows with a hole are left out, unless the model takes `holes`. An empty row is no observation.
    """
    missing = {name: holes_of(column) for name, column in table.columns.items()}
    observed = ~np.all(list(missing.values()), axis=0)
    # Such a column would cost most of the rows.
    if sparse := [name for name in missing if missing[name][observed].mean() > 0.5]:
        print(f"Not modelling {sparse!s:.300}: over half of the cells are empty.")
    columns = {name: column for name, column in table.columns.items() if name not in sparse}
    kinds = data.Columns(columns)
    if not columns:
        raise ValueError("every column is more than half empty")
    rows = kinds.encode(columns)
    kept = ~(np.isnan(rows).all(axis=1) if holes else np.isnan(rows).any(axis=1))
    # A spreadsheet's empty line is no row, but one with only a date has a hole.
    written = ~np.all([holes_of(column) for column in table.file.values()], axis=0)
    if lost := np.sum(written & ~kept):
        print(f"Leaving out {lost} of {written.sum()} rows, which have empty cells.")
    names = [
        f"{name}={value}" if name in kinds.categories else name
        for name in columns
        for value in kinds.categories.get(name, [None])
    ]
    return rows[kept], table.labels[kept], names


def unit_scale(rows: HostArray) -> tuple[HostArray, HostArray]:
    """The `low` and `span` of each column, such that (rows − low) / span runs from 0 to 1."""
    low, high = np.nanmin(rows, axis=0).astype(np.float64), np.nanmax(rows, axis=0)
    return low, np.where(high > low, high - low, 1)
