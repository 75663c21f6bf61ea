"""The input checks that every model runs before it starts work."""

import sys
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minigrad.arrays import HostArray, devices


def check_rows(
    values: object,
    width: int | None = None,
    *,
    unit_interval: bool = False,
    missing: bool = False,
    name: str = "data",
) -> HostArray:
    """`values` as a 2-D NumPy array of finite floats, or a ValueError that names the fault.

    A float array comes back uncopied; booleans and integers become float32. `width` is the number
    of columns required, and `unit_interval` also requires every value to lie in [0, 1]. With
    `missing`, NaN is admitted, and so are None, `pd.NA` and masked entries, which become NaN.
    Messages call the input `name` and count rows and columns from 0.
    """
    rows = as_numbers(values, name, missing)
    check_table(rows, width, unit_interval, missing, name)
    return rows if rows.dtype.kind == "f" else rows.astype(np.float32)


def check_table(
    rows: HostArray, width: int | None, unit_interval: bool, missing: bool, name: str
) -> None:
    """The checks of `check_rows`, on an array of any real type. Nothing is copied."""
    if rows.size == 0:
        raise ValueError(f"{name} is empty (shape {rows.shape})")
    if rows.ndim != 2:
        single = "x.reshape(1, -1) for a single row, or x.reshape(-1, 1) for a single column"
        fix = "x.reshape(len(x), -1)" if rows.ndim > 2 else single
        raise ValueError(
            f"{name} must have 2 axes (rows, columns), but its shape is {rows.shape}: use {fix}"
        )
    if width is not None and rows.shape[1] != width:
        raise ValueError(
            f"{name} has the wrong width: {rows.shape[1]} columns, where {width} are expected"
        )
    # An extreme needs no temporary array. `minimum` passes a NaN on, and `fmin` skips it.
    lowest, highest = (np.fmin, np.fmax) if missing else (np.minimum, np.maximum)
    low, high = lowest.reduce(rows, axis=None), highest.reduce(rows, axis=None)
    faulty = np.isinf if missing else lambda x: ~np.isfinite(x)
    if faulty(low) or faulty(high):
        raise ValueError(f"{name} holds {_first(rows, faulty(rows))}: values must be finite")
    if unit_interval and (low < 0 or high > 1):
        raise ValueError(
            f"{name} must lie in [0, 1], but its values run from {low!s} to {high!s} "
            f"({_first(rows, (rows < 0) | (rows > 1))}): {_advice(rows, low, high)}"
        )


def _advice(rows: HostArray, low: float, high: float) -> str:
    """How values that run from `low` to `high` are likely to get into [0, 1]."""
    if low > -1e-3 and high < 1 + 1e-3:
        return "that is rounding, so use np.clip(x, 0, 1)"
    whole = not (rows % 1 > 0).any()
    if low >= 0 and (high == 255 or (whole and 128 <= high < 255 and rows.shape[1] >= 64)):
        return "divide 8-bit pixels by 255"
    if whole and (low, high) == (-1, 1) and not (rows == 0).any():
        return "for values of -1 and 1, use (x + 1) / 2"
    if whole and low >= 0 and high < 128:
        return f"divide levels by {high:g}, or make classes one-hot"
    return "rescale each column, or choose a model for real values"


def check_labels(
    labels: object, n_rows: int, n_classes: int, *, allow_unlabelled: bool = False
) -> NDArray[np.int64]:
    """`labels` as an int64 vector with one class from 0 to `n_classes` − 1 for each row.

    With `allow_unlabelled`, −1 marks a row that has no label, as in scikit-learn, and so does a
    missing value.
    """
    values = as_numbers(labels, "labels", missing=allow_unlabelled)
    if allow_unlabelled and values.dtype.kind == "f":
        values = np.where(np.isnan(values), -1, values)
    if values.ndim != 1:
        raise ValueError(
            f"labels must be a vector of class numbers, but their shape is {values.shape}: "
            "use labels.ravel() for a column, or labels.argmax(axis=1) for one-hot rows"
        )
    if len(values) != n_rows:
        raise ValueError(f"there are {len(values)} labels for {n_rows} rows")
    valid = np.isin(values, np.arange(-1 if allow_unlabelled else 0, n_classes))
    if not valid.all():
        row = int(np.argmin(valid))
        raise ValueError(
            f"the label of row {row} is {values[row]!s}, but labels are whole numbers from 0 to "
            f"{n_classes - 1}" + (", or -1 for an unlabelled row" if allow_unlabelled else "")
        )
    return values.astype(np.int64, copy=False)


def check_counts(**counts: object) -> None:
    """Raise a ValueError unless each value, such as `steps=steps`, is a whole number from 1 up."""
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"{name} must be a whole number, at least 1, got {count!r}")


def as_numbers(values: Any, name: str, missing: bool = False) -> HostArray:
    """`values` as a host array of real numbers, of any shape. See `check_rows` for `missing`."""
    if hasattr(values, "toarray"):
        raise ValueError(f"{name} is a sparse matrix: make it dense with .toarray()")
    if np.ma.isMaskedArray(values) and values.mask.any():
        if not missing:
            raise ValueError(f"{name} has masked entries: fill them in or drop their rows")
        values = np.where(values.mask, np.float32("nan"), values.data)
    try:
        on_host = isinstance(values, np.ndarray)  # a matrix or a masked array becomes a plain one
        array = np.asarray(values if on_host else devices.asarray(values, "cpu"))
    except ValueError as error:
        raise ValueError(f"{name} is ragged: its rows must all have the same length") from error
    if array.dtype == object:  # such as a data frame whose columns differ in type
        holes = is_missing(array)
        for place, value in enumerate(array.flat):
            if not (is_real(value) or (missing and holes.flat[place])):
                names = getattr(values, "columns", None)
                where = "it" if names is None else f"its column {names[place % len(names)]!r}"
                raise ValueError(f"{name} must hold real numbers, but {where} holds {value!r:.40}")
        return np.where(holes, np.nan, array).astype(np.float64)
    if array.dtype.kind not in "biuf":
        kind = "text" if array.dtype.kind in "SUT" else array.dtype.name
        raise ValueError(f"{name} must hold real numbers, but it holds {kind}")
    return array


def is_real(value: object) -> bool:
    return isinstance(value, int | float | Decimal | np.integer | np.floating | np.bool)


def is_missing(cells: HostArray) -> NDArray[np.bool]:
    """Where an array of any type holds NaN, NaT, None or `pd.NA`."""
    pandas = sys.modules.get("pandas")  # a program that has not imported it has no `pd.NA`
    return np.asarray(pandas.isna(cells) if pandas else (cells != cells) | (cells == None))  # noqa: E711


def flatten(items: HostArray) -> HostArray:
    """Flatten each item of a stack, such as an image, to one row. Other shapes pass through."""
    return items.reshape(len(items), -1) if items.ndim > 2 and items.size else items


def _first(rows: HostArray, faulty: NDArray[np.bool]) -> str:
    """The first faulty value and its position, for an error message."""
    row, column = np.unravel_index(np.argmax(faulty), faulty.shape)
    value = "NaN" if np.isnan(rows[row, column]) else str(rows[row, column])
    return f"{value} in row {row}, column {column}"
