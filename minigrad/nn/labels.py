"""Class labels and other indices: checked, on the right device, and as one-hot rows."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, devices
from minigrad.arrays.indices import check_range
from minigrad.core import Tensor, raw
from minigrad.nn.module import keeps_tensors


def as_indices(
    values: ArrayLike, count: int, device: str, name: str = "label", ignored: int | None = None
) -> Array:
    """`values` as a raw int64 array on `device`. Each must be below `count`, or be `ignored`."""
    values = devices.asarray(raw(values), devices.device_of(values))
    if values.dtype.kind not in "iub" and values.size:
        raise TypeError(f"each {name} must be an integer, not {values.dtype}: use .astype(int)")
    values = values.astype(np.int64, copy=False)
    check_range(values if ignored is None else values * (values != ignored), name, 0, count - 1)
    return devices.asarray(values, device)


def indicators(indices: Array, count: int, dtype: DTypeLike) -> Array:
    """Unchecked one-hot rows, raw. An index out of range gives a row of zeros."""
    matches: Array = indices[..., None] == devices.module_of(indices).arange(count)
    return matches.astype(dtype)


@keeps_tensors
def one_hot(labels: ArrayLike, num_classes: int = -1, dtype: DTypeLike = np.int64) -> Array:
    """Labels of shape (...) as rows of shape (..., num_classes), with a 1 at the label.

    A tensor gives a tensor, and anything else an array. By default there are as many classes as
    the largest label needs.
    """
    device = devices.device_of(raw(labels))
    if num_classes == -1:
        num_classes = max(int(np.max(raw(labels))), 0) + 1
    rows = indicators(as_indices(labels, num_classes, device), num_classes, dtype)
    return Tensor(rows) if isinstance(labels, Tensor) else rows
