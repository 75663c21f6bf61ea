"""Layers that leave the values as they are, for use in a `Sequential`."""

import math
from collections.abc import Sequence
from typing import TypeVar

from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from minigrad.core import Tensor
from minigrad.nn.module import Module
from minigrad.ops.creation import tensor

Anything = TypeVar("Anything")


def _as_tensor(layer: Module, x: ArrayLike) -> Tensor:
    """`as_input`, except that integers stay integers: they may be on their way to an Embedding."""
    if isinstance(x, Tensor):
        return x
    values = tensor(x)
    return layer.as_input(x) if values.dtype.kind == "f" else values


class Identity(Module):
    """Returns its input. It takes any arguments, so it can stand in for any layer."""

    def __init__(self, *args: object, **kwargs: object):
        pass

    def forward(self, input: Anything) -> Anything:
        return input


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1):
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: ArrayLike) -> Tensor:
        x = _as_tensor(self, input)
        start, end = (normalize_axis_index(d, x.ndim) for d in (self.start_dim, self.end_dim))
        if start > end:
            raise ValueError(f"start_dim {self.start_dim} comes after end_dim {self.end_dim}")
        return x.reshape(*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :])


class Unflatten(Module):
    """Splits the axis `dim` into several: `Unflatten(1, (1, 28, 28))` makes images of rows."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]):
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: ArrayLike) -> Tensor:
        x = _as_tensor(self, input)
        axis = normalize_axis_index(self.dim, x.ndim)
        return x.reshape(*x.shape[:axis], *self.unflattened_size, *x.shape[axis + 1 :])
