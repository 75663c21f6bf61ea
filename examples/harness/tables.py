"""A table of your own, as the examples read it: which column is the label, and what the scale."""

import numpy as np

from harness.flags import Flags
from minigrad import data
from minigrad.arrays import HostArray


def read_table(args: Flags, labelled: bool) -> tuple[HostArray, HostArray]:
    """The rows and the labels in the file --data, with −1 for no label.

    The last column holds the labels if it looks like classes, or if the example is `labelled` and
    so needs them. --last-column overrules that.
    """
    table = data.read_array(args.data, header=args.header, decimal=args.decimal)
    role = args.last_column or ("label" if labelled or _ends_in_classes(table) else "data")
    if role == "data" and labelled:
        raise ValueError("this example needs labels, in the last column")
    if args.last_column is None and not labelled and _is_whole(table[:, -1]):
        other = "label" if role == "data" else "data"
        print(f"Reading the last column as the {role}. If it is not, give --last-column {other}.")
    if role == "data":
        return table, np.full(len(table), -1)
    try:
        labels = data.check_labels(table[:, -1], len(table), len(table), allow_unlabelled=True)
    except ValueError as error:
        raise ValueError(f"the last column of {args.data} must hold the classes: {error}") from None
    if labelled and len(np.unique(labels[labels >= 0])) < 2:
        raise ValueError(f"the last column of {args.data} has under 2 classes (-1 means no label)")
    return data.check_rows(table[:, :-1], name=f"{args.data} without its labels"), labels


def _is_whole(column: HostArray) -> bool:
    return bool(np.all((column == column.round()) & (column >= -1)))


def _ends_in_classes(table: HostArray) -> bool:
    """Whether the last column counts classes from 0 or 1, and is not more likely a last pixel.

    A corner pixel has one value nearly always, and in a table of 0s and 1s nothing stands out.
    """
    last = table[:, -1]
    if table.shape[1] < 2 or not _is_whole(last) or np.isin(table, (0, 1)).all():
        return False
    classes, counts = np.unique(last[last >= 0], return_counts=True)
    if not 2 <= len(classes) <= len(table) / 2:  # more of them would be row numbers
        return False
    numbered = classes[0] <= 1 and classes[-1] - classes[0] == len(classes) - 1
    return bool(numbered and counts.max() < 0.9 * counts.sum())


def unit_scale(rows: HostArray) -> tuple[HostArray, HostArray]:
    """The `low` and `span` of each column, such that (rows − low) / span runs from 0 to 1."""
    low, high = rows.min(axis=0).astype(np.float64), rows.max(axis=0)
    return low, np.where(high > low, high - low, 1)
