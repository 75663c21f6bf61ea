"""Integers as input: checking class labels and indices, one-hot rows, and the embedding layer."""

from typing import cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad import random
from minigrad.arrays import Array, devices
from minigrad.arrays.indices import check_range
from minigrad.core import Tensor, raw
from minigrad.nn.module import Module, Parameter, keeps_tensors
from minigrad.ops.indexing import gather


def as_indices(
    values: ArrayLike, count: int, device: str, name: str = "label", ignored: int | None = None
) -> Array:
    """Return `values` as a raw int64 array on `device`.

    Each must lie in [0, count) or equal `ignored`. `name` is what an error calls one of them.
    """
    values = devices.asarray(raw(values), devices.device_of(values))
    if values.dtype.kind not in "iub" and values.size:
        raise TypeError(f"each {name} must be an integer, not {values.dtype}: use .astype(int)")
    values = values.astype(np.int64, copy=False)
    check_range(values if ignored is None else values * (values != ignored), name, 0, count - 1)
    return devices.asarray(values, device)


def indicators(indices: Array, count: int, dtype: DTypeLike) -> Array:
    """Raw one-hot rows (..., count) for `indices` (...). An index out of range gives zeros."""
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


class Embedding(Module):
    """A learned table of vectors: indices of shape (...) give rows of shape (..., embedding_dim).

    It equals a dense layer on one-hot inputs, with no bias. Rows start standard normal. The row
    `padding_idx` starts at 0 and gets no gradient.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = Parameter(random.normal((num_embeddings, embedding_dim), dtype, device))
        self.padding_idx = padding_idx
        if padding_idx is not None:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise ValueError(f"padding_idx {padding_idx} is not among {num_embeddings} rows")
            self.padding_idx = padding_idx % num_embeddings
            self.weight.edit()[padding_idx] = 0

    def forward(self, input: ArrayLike) -> Tensor:
        indices = as_indices(input, len(self.weight), self.weight.device, "embedding index")
        rows: Tensor = gather(self.weight, indices)
        if self.padding_idx is None:
            return rows
        return cast(Tensor, np.where((indices == self.padding_idx)[..., None], rows.detach(), rows))
