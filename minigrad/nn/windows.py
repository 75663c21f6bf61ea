"""What convolution and pooling share: where a sliding window goes, and how images lie in memory.

Images have PyTorch's shape, (N, C, H, W). In memory, these layers put the batch *last*. NumPy is
only fast on long contiguous runs, and in that order a row of pixels is a run of W·N numbers,
however small the kernel. Elementwise ops keep the order, and no result depends on it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from minigrad.arrays import Array, Index, devices, kinds
from minigrad.arrays.types import Raw

PerAxis = int | Sequence[int]  # one number for all axes, or one for each


def per_axis(value: PerAxis | str, name: str, least: int = 1, axes: int = 2) -> tuple[int, ...]:
    """Return `value` as a tuple of `axes` integers, each at least `least`, or raise."""
    values = value if isinstance(value, Sequence) else (value,) * axes
    numbers = tuple(int(v) for v in values if isinstance(v, int | np.integer) and v >= least)
    if not len(numbers) == len(values) == axes:
        raise ValueError(
            f"{name} must be an integer of at least {least}, or a tuple of {axes}, got {value!r}"
        )
    return numbers


class Windows:
    """The positions of a kernel that slides over an image of `size`, (H, W).

    Each attribute has one entry for each of the two axes:

    span:   the pixels that a dilated kernel covers, from its first entry to its last.
    count:  the number of positions, which is the size of the output.
    padded: the size of the image with its padding.
    before: the padding at the top and at the left.

    With `ceil_mode`, a last window that hangs over the edge counts too, and `padded` includes it.
    """

    def __init__(
        self,
        size: Sequence[int],
        kernel: PerAxis,
        stride: PerAxis,
        padding: PerAxis | str,
        dilation: PerAxis,
        ceil_mode: bool = False,
    ):
        self.size, self.kernel = tuple(size), per_axis(kernel, "kernel_size")
        self.stride, self.dilation = per_axis(stride, "stride"), per_axis(dilation, "dilation")
        self.span = [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]
        if padding == "same":
            if self.stride != (1, 1):
                raise ValueError(f'padding="same" needs a stride of 1, got {stride}')
            margins = [span - 1 for span in self.span]
        else:
            margins = [2 * p for p in per_axis(0 if padding == "valid" else padding, "padding", 0)]
        self.before = [margin // 2 for margin in margins]
        self.count: list[int] = []
        self.padded: list[int] = []
        for n, margin, span, step in zip(size, margins, self.span, self.stride, strict=True):
            count = (n + margin - span + (step - 1 if ceil_mode else 0)) // step + 1
            if ceil_mode and (count - 1) * step >= n + margin // 2:
                count -= 1  # it would start beyond the image
            if count < 1:
                raise ValueError(
                    f"a kernel that spans {tuple(self.span)} does not fit on an input of size "
                    f"{self.size} with padding {padding}"
                )
            self.count.append(count)
            self.padded.append(max(n + margin, (count - 1) * step + span))

    def taps(self, rows: range | None = None) -> Iterator[Index]:
        """For each entry (tap) of the kernel, the index of the padded pixels that it multiplies.

        `x[index]` has the output's shape, or that of the output's `rows` if they are given.
        """
        places = rows or range(self.count[0]), range(self.count[1])
        slices = [
            [slice(tap * d + at[0] * s, tap * d + at[-1] * s + 1, s) for tap in range(k)]
            for at, k, s, d in zip(places, self.kernel, self.stride, self.dilation, strict=True)
        ]
        return itertools.product([...], *slices)

    def view(self, x: Raw) -> Raw:
        """All windows of padded images, with no copy: shape (N, C, KH, KW, rows, columns)."""
        down, right = x.strides[2:]
        within = down * self.dilation[0], right * self.dilation[1]
        between = down * self.stride[0], right * self.stride[1]
        shape = *x.shape[:2], *self.kernel, *self.count
        return cast(Raw, devices.as_strided(x, shape, (*x.strides[:2], *within, *between)))

    def pad(self, x: Array, value: float = 0.0) -> Raw:
        """Return the raw images padded with `value`, and with the batch last in memory."""
        if tuple(self.padded) == self.size:
            return batch_last(x)
        out = new_images((*x.shape[:2], *self.padded), x)
        out[...] = value
        self.crop(out)[...] = x
        return out

    def crop(self, x: Raw) -> Raw:
        """Return a view of padded images without their padding."""
        (top, left), (height, width) = self.before, self.size
        return x[..., top : top + height, left : left + width]


def new_images(shape: Sequence[int], *sources: Array) -> Raw:
    """An empty buffer of shape (N, C, H, W), with the batch last in memory.

    `sources` are the arrays from which it will be filled. They decide its device and dtype.
    """
    return kinds.empty((*shape[1:], shape[0]), *sources).transpose(3, 0, 1, 2)


def batch_last(x: Array) -> Raw:
    """Return images (N, C, H, W) with the batch last in memory, copying them only if needed."""
    memory = cast(Raw, x).transpose(1, 2, 3, 0)
    return memory.ravel().reshape(memory.shape).transpose(3, 0, 1, 2)


def as_batch(x: Array, axes: int, name: str) -> Array:
    """Reshape an input with 1 or 2 spatial `axes`, and an optional batch axis, to (N, C, H, W)."""
    if x.ndim - axes not in (1, 2):
        layout = "C, H, W" if axes == 2 else "C, L"
        raise ValueError(f"{name} expects shape (N, {layout}) or ({layout}), got {x.shape}")
    if x.ndim == 4:
        return x
    return x.reshape(math.prod(x.shape[: -axes - 1]), *x.shape[-axes - 1 :], *[1] * (2 - axes))
