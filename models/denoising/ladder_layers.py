"""The kinds of layer in a Ladder network. Each has a map up, and a map of its own back down.

A layer is described by plain data:

    500                       dense, with so many units
    ("conv", 64, 3, "valid")  64 filters of 3×3, with "valid", "same" or "full" padding
    "pool"                    2×2 max-pooling that keeps an odd border; undone by copying
    "mean"                    each channel's mean over the image; undone by copying
"""

import math
from typing import Any

import numpy as np

from minigrad import nn
from minigrad.arrays import Array

Shape = tuple[int, ...]


def dense(n_in: int, n_out: int, device: str | None, dtype: Any) -> nn.Linear:
    """A linear map with N(0, 1/n_in) weights. It has no bias, since normalisation follows."""
    layer = nn.Linear(n_in, n_out, bias=False, device=device, dtype=dtype)
    nn.init.normal_(layer.weight, std=1 / math.sqrt(n_in))
    return layer


class ChannelMean(nn.Module):
    def forward(self, x: Array) -> Array:
        return x.mean(axis=(2, 3))


class CopyBack(nn.Module):
    """Undoes pooling: each value fills a `block` of the image, which is then cut to `shape`."""

    def __init__(self, block: Shape, shape: Shape):
        self.block, self.shape = block, shape

    def forward(self, x: Array) -> Array:
        (rows, channels), (height, width) = x.shape[:2], x.shape[2:] or (1, 1)
        x = x.reshape(rows, channels, height, 1, width, 1)
        x = np.broadcast_to(x, (rows, channels, height, self.block[0], width, self.block[1]))
        x = x.reshape(rows, channels, height * self.block[0], width * self.block[1])
        return x[:, :, : self.shape[1], : self.shape[2]]


def is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and int(value) > 0


def input_shape(size: Any) -> Shape:
    """The shape of one input, from a number of features or (channels, height, width)."""
    shape = tuple(size) if isinstance(size, tuple | list) else (size,)
    if len(shape) not in (1, 3) or not all(map(is_count, shape)):
        raise ValueError(f"the input is a number or (channels, height, width), not {size!r}")
    return tuple(map(int, shape))


class Layer:
    """One description, checked against the shape `below` it. It builds the two maps."""

    def __init__(self, description: Any, below: Shape, device: str | None, dtype: Any):
        self.below, self.where = below, {"device": device, "dtype": dtype}
        self.shape: Shape
        match description:
            case units if is_count(units):
                self.kind, self.shape = "dense", (int(units),)
            case "pool" | "mean" | ["conv", *_] if len(below) != 3:
                raise ValueError(f"the layer {description!r} needs images, not the shape {below}")
            case "pool":
                self.kind, self.shape = "pool", (below[0], *[(n + 1) // 2 for n in below[1:]])
            case "mean":
                self.kind, self.shape = "mean", below[:1]
            case ["conv", filters, size, "valid" | "same" | "full" as padding] if (
                is_count(filters) and is_count(size) and (size % 2 or padding != "same")
            ):
                self.size = int(size)
                self.padding = {"valid": 0, "same": self.size // 2, "full": self.size - 1}[padding]
                sides = [n + 2 * self.padding - self.size + 1 for n in below[1:]]
                if min(sides) < 1:
                    raise ValueError(f"the filters of {description!r} do not fit the shape {below}")
                self.kind, self.shape = "conv", (int(filters), *sides)
            case _:
                raise ValueError(
                    f'a layer is a positive number of units, "pool", "mean" or ("conv", filters, '
                    f'size, "valid" | "full" | "same" with an odd size), not {description!r}'
                )

    def up(self) -> nn.Module:
        if self.kind == "dense":
            return dense(math.prod(self.below), self.shape[0], **self.where)
        if self.kind == "conv":
            return self._convolution(nn.Conv2d, self.below[0], self.shape[0])
        return nn.MaxPool2d(2, ceil_mode=True) if self.kind == "pool" else ChannelMean()

    def down(self) -> nn.Module:
        if self.kind == "dense":
            return dense(self.shape[0], math.prod(self.below), **self.where)
        if self.kind == "conv":
            return self._convolution(nn.ConvTranspose2d, self.shape[0], self.below[0])
        return CopyBack((2, 2) if self.kind == "pool" else self.below[1:], self.below)

    def _convolution(
        self, kind: type[nn.Conv2d | nn.ConvTranspose2d], n_in: int, n_out: int
    ) -> nn.Module:
        layer = kind(n_in, n_out, self.size, padding=self.padding, bias=False, **self.where)
        bound = math.sqrt(3 / n_in) / self.size  # for a variance of 1 / fan-in
        nn.init.uniform_(layer.weight, -bound, bound)
        return layer
