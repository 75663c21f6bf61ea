"""Building a Ladder network's layers from a description of them. The equations are in ladder.py.

Each kind of layer has a map up, for the encoder, and a map back down, for the decoder:

    500                       dense, with 500 units
    ("conv", 64, 3, "valid")  64 filters of 3×3, with "valid", "same" or "full" padding
    "pool"                    2×2 max-pooling that keeps an odd last row or column
    "mean"                    each channel's mean over the image

The map down is a dense layer, a transposed convolution or, for the last two, upsampling by copying.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

import minigrad as mg
from minigrad import nn
from minigrad.arrays import Array
from minigrad.models.denoising.ladder import ChannelMean, Combinator, EncoderDecoder, Rung, per_unit

Shape = tuple[int, ...]
Description = int | str | Sequence[int | str]


def _convolutions(filters: int, *paddings: str) -> list[Description]:
    """Describe one 3×3 convolution for each of the `paddings`."""
    return [("conv", filters, 3, padding) for padding in paddings]


def _pointwise(*widths: int) -> list[Description]:
    """Describe one 1×1 convolution for each number of filters in `widths`."""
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


class CopyBack(nn.Module):
    """Upsampling, the decoder's counterpart of pooling.

    Each value is repeated over a `block` of (height, width) pixels, and the image is then cropped
    to `shape`, which is (channels, height, width).
    """

    def __init__(self, block: Shape, shape: Shape):
        self.block, self.shape = block, shape

    def forward(self, x: Array) -> Array:
        (rows, channels), (height, width) = x.shape[:2], x.shape[2:] or (1, 1)
        x = x.reshape(rows, channels, height, 1, width, 1)
        x = np.broadcast_to(x, (rows, channels, height, self.block[0], width, self.block[1]))
        x = x.reshape(rows, channels, height * self.block[0], width * self.block[1])
        return x[:, :, : self.shape[1], : self.shape[2]]


def is_count(value: object) -> TypeGuard[int]:
    """Whether `value` is a positive integer."""
    return isinstance(value, int | np.integer) and int(value) > 0


def input_shape(size: Description) -> Shape:
    """The shape of one input, from a number of features or (channels, height, width)."""
    shape = tuple(size) if isinstance(size, tuple | list) else (size,)
    if len(shape) not in (1, 3) or not all(map(is_count, shape)):
        raise ValueError(f"the input is a number or (channels, height, width), not {size!r}")
    return tuple(map(int, shape))


class LayerPlan(NamedTuple):
    """The shape of one row of a layer, and functions that build its encoder and decoder maps.

    Building is deferred because it draws random weights, and not every layer has a decoder.
    """

    shape: Shape
    up: Callable[[], nn.Module]
    down: Callable[[], nn.Module]


def plan(description: Description, below: Shape, device: str | None, dtype: DTypeLike) -> LayerPlan:
    """Check a layer's `description`, and plan that layer on top of one of the shape `below`."""
    match description:
        case units if is_count(units):
            n_in, n_out = math.prod(below), int(units)
            linear = partial(dense, device=device, dtype=dtype)
            return LayerPlan((n_out,), partial(linear, n_in, n_out), partial(linear, n_out, n_in))
        case "pool" | "mean" | ["conv", *_] if len(below) != 3:
            raise ValueError(f"the layer {description!r} needs images, not the shape {below}")
        case "pool":
            shape = (below[0], *[(n + 1) // 2 for n in below[1:]])
            pool = partial(nn.MaxPool2d, 2, ceil_mode=True)
            return LayerPlan(shape, pool, partial(CopyBack, (2, 2), below))
        case "mean":
            return LayerPlan(below[:1], ChannelMean, partial(CopyBack, below[1:], below))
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
            return LayerPlan((filters, *sides), up, down)
    raise ValueError(
        f'a layer is a positive number of units, "pool", "mean" or ("conv", filters, '
        f'size, "valid" | "full" | "same" with an odd size), not {description!r}'
    )


class LadderNetwork(EncoderDecoder):
    """A Ladder's encoder and decoder, built from `sizes`: the input's size, then each layer.

    lowest:      the lowest layer that the decoder reconstructs, or None for no decoder.
    norm:        "batch" normalises each unit over the batch, and "layer" each row over its units.
    leak:        the rectifiers' slope below 0.
    output_gain: whether the top layer, a softmax, has a learned gain γ.
    bounded:     whether the combinators pass their weight υ through a sigmoid.
    """

    def __init__(
        self,
        sizes: Sequence[Description],
        *,
        lowest: int | None = 0,
        norm: str = "batch",
        leak: float = 0.0,
        output_gain: bool = True,
        bounded: bool = False,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        if norm not in ("batch", "layer"):
            raise ValueError(f'norm must be "batch" or "layer", not {norm!r}')
        self.norm, self.leak, self.shapes = norm, leak, [input_shape(sizes[0])]
        # The encoder's weights are drawn first, so a seed gives the same ones with any decoder.
        self.encoder, decoder_builders = nn.ModuleList(), []
        for n, description in enumerate(sizes[1:], start=1):
            shape, up, down = plan(description, self.shapes[-1], device, dtype)
            top, units = n == len(sizes) - 1, per_unit(shape)
            # Pooling has no activation φ, and so no shift β. Only the top layer needs a gain γ.
            has_shift, has_gain = top or description not in ("pool", "mean"), top and output_gain
            shift = nn.Parameter(mg.zeros(units, dtype, device)) if has_shift else None
            gain = nn.Parameter(mg.ones(units, dtype, device)) if has_gain else None
            self.encoder.append(Rung(up(), shift, gain, is_count(description)))
            self.shapes.append(shape)
            decoder_builders.append(down)
        if len(self.shapes[-1]) != 1:
            raise ValueError(f'the top layer must be a number of units or "mean", not {sizes[-1]}')
        # The keys are layer numbers: decoder["l"] maps layer l + 1 down to layer l.
        decoded = range(len(sizes) if lowest is None else lowest, len(sizes))
        self.decoder = nn.ModuleDict({str(n): decoder_builders[n]() for n in decoded[:-1]})
        self.combinators = nn.ModuleDict(
            {str(n): Combinator(self.shapes[n], bounded, device, dtype) for n in decoded}
        )
