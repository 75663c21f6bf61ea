"""What a Ladder network is built from. Each kind of layer has a map up, and its own map back down.

A layer is described by plain data:

    500                       dense, with so many units
    ("conv", 64, 3, "valid")  64 filters of 3×3, with "valid", "same" or "full" padding
    "pool"                    2×2 max-pooling that keeps an odd border; undone by copying
    "mean"                    each channel's mean over the image; undone by copying
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from minigrad import nn
from minigrad.arrays import Array

Shape = tuple[int, ...]
Description = int | str | Sequence[int | str]


def _convolutions(filters: int, *paddings: str) -> list[Description]:
    return [("conv", filters, 3, padding) for padding in paddings]


def _pointwise(*widths: int) -> list[Description]:
    return [("conv", width, 1, "valid") for width in widths]


ARCHITECTURES: dict[str, list[Description]] = {
    "mlp": [784, 1000, 500, 250, 250, 250, 10],
    "conv-fc": [
        (1, 28, 28),
        ("conv", 1000, 26, "valid"),
        *_pointwise(500, 250, 250, 250, 10),
        "mean",
    ],
    "conv-small": [
        (1, 28, 28),
        *[("conv", 32, 5, "full"), "pool"],
        *[*_convolutions(64, "valid", "full"), "pool"],
        *[*_convolutions(128, "valid"), *_pointwise(10), "mean"],
        10,
    ],
    "conv-large": [
        (3, 32, 32),
        *[*_convolutions(96, "valid", "full", "full"), "pool"],
        *[*_convolutions(192, "valid", "full", "valid"), "pool"],
        *[*_convolutions(192, "valid"), *_pointwise(192, 10), "mean"],
    ],
}


def dense(n_in: int, n_out: int, device: str | None, dtype: DTypeLike) -> nn.Linear:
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


class Rung(nn.Module):
    """The parameters of one layer of the encoder: the map W as `up`, β as `shift`, γ as `gain`."""

    def __init__(
        self, up: nn.Module, shift: nn.Parameter | None, gain: nn.Parameter | None, dense: bool
    ):
        self.up, self.shift, self.gain, self.dense = up, shift, gain, dense

    def forward(self, h: Array) -> Array:
        out: Array = self.up(h.reshape(len(h), -1) if self.dense and h.ndim > 2 else h)
        return out


def is_count(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and int(value) > 0


def input_shape(size: Description) -> Shape:
    """The shape of one input, from a number of features or (channels, height, width)."""
    shape = tuple(size) if isinstance(size, tuple | list) else (size,)
    if len(shape) not in (1, 3) or not all(map(is_count, shape)):
        raise ValueError(f"the input is a number or (channels, height, width), not {size!r}")
    return tuple(map(int, shape))


class Layer(NamedTuple):
    """A layer's plan. Calling `up` or `down` builds that map, and draws its weights."""

    shape: Shape
    up: Callable[[], nn.Module]
    down: Callable[[], nn.Module]


def plan(description: Description, below: Shape, device: str | None, dtype: DTypeLike) -> Layer:
    """The layer of that description, on top of one of the shape `below`."""
    match description:
        case units if is_count(units):
            n_in, n_out = math.prod(below), int(units)
            linear = partial(dense, device=device, dtype=dtype)
            return Layer((n_out,), partial(linear, n_in, n_out), partial(linear, n_out, n_in))
        case "pool" | "mean" | ["conv", *_] if len(below) != 3:
            raise ValueError(f"the layer {description!r} needs images, not the shape {below}")
        case "pool":
            shape = (below[0], *[(n + 1) // 2 for n in below[1:]])
            pool = partial(nn.MaxPool2d, 2, ceil_mode=True)
            return Layer(shape, pool, partial(CopyBack, (2, 2), below))
        case "mean":
            return Layer(below[:1], ChannelMean, partial(CopyBack, below[1:], below))
        case ["conv", filters, size, "valid" | "same" | "full" as border] if (
            is_count(filters) and is_count(size) and (size % 2 or border != "same")
        ):
            filters, size = int(filters), int(size)
            padding = {"valid": 0, "same": size // 2, "full": size - 1}[border]
            sides = [n + 2 * padding - size + 1 for n in below[1:]]
            if min(sides) < 1:
                raise ValueError(f"the filters of {description!r} do not fit the shape {below}")

            def build(
                kind: type[nn.Conv2d | nn.ConvTranspose2d], n_in: int, n_out: int
            ) -> nn.Module:
                conv = kind(
                    n_in, n_out, size, padding=padding, bias=False, device=device, dtype=dtype
                )
                bound = math.sqrt(3 / n_in) / size  # for a variance of 1 / fan-in
                nn.init.uniform_(conv.weight, -bound, bound)
                return conv

            up = partial(build, nn.Conv2d, below[0], filters)
            down = partial(build, nn.ConvTranspose2d, filters, below[0])
            return Layer((filters, *sides), up, down)
    raise ValueError(
        f'a layer is a positive number of units, "pool", "mean" or ("conv", filters, '
        f'size, "valid" | "full" | "same" with an odd size), not {description!r}'
    )
