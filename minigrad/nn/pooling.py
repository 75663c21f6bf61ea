"""Pooling: the largest or the mean value in each window, channel by channel."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, devices
from minigrad.core import Rule, Tensor, primitive, raw
from minigrad.nn.module import Module, keeps_tensors
from minigrad.nn.windows import PerAxis, Windows, as_batch, batch_last, new_images


@primitive
def _pool(x: Array, windows: Windows, shares: Rule, *given: Array) -> Array:
    """Σ share·pixel over each window. `shares(*given)` yields a share for each kernel entry."""
    x = windows.pad(x)
    pairs = zip(windows.taps(), shares(*given), strict=False)
    total: Array = functools.reduce(np.add, (x[tap] * share for tap, share in pairs))
    return total


@primitive
def _unpool(y: Array, windows: Windows, shares: Rule, *given: Array) -> Array:
    """The transpose of `_pool`: each pixel of y is shared out over its window."""
    y = batch_last(y)
    x = new_images((*y.shape[:2], *windows.padded), y, *given)
    x[...] = 0
    overlap = any(span > step for span, step in zip(windows.span, windows.stride, strict=True))
    for tap, share in zip(windows.taps(), shares(*given), strict=False):
        pixels = x[tap]
        if overlap:
            pixels += y * share
        else:
            np.multiply(y, share, out=pixels)
    return windows.crop(x)


_pool.vjp(lambda g, out, x, *rest: _unpool(g, *rest))
_unpool.vjp(lambda g, out, y, *rest: _pool(g, *rest))


@primitive
def _window_max(x: Array, windows: Windows) -> Array:
    x = windows.pad(x, -np.inf)
    first, *rest = (x[tap] for tap in windows.taps())
    return functools.reduce(np.maximum, rest or [first], first)


@_window_max.vjp
def _(g: Array, out: Array, x: Array, windows: Windows) -> Array:
    def winners(x: Array, out: Array) -> Iterator[Array]:
        # Comparing with the maximum finds them again, far faster than argmax would.
        x, free = windows.pad(x, -np.inf), np.ones_like(out, bool)
        for tap in windows.taps():
            won = (x[tap] == out) & free
            free ^= won  # at a tie the first takes all, as in PyTorch
            yield won

    return _unpool(g, windows, winners, raw(x), raw(out))


def _float_images(input: Array, name: str) -> Array:
    x = as_batch(input, 2, name)
    return x if x.dtype.kind == "f" else x.astype(np.float32)


def _checked(windows: Windows) -> Windows:
    if any(2 * p > k for p, k in zip(windows.before, windows.kernel, strict=True)):
        raise ValueError(f"padding {windows.before} is more than half the kernel, {windows.kernel}")
    return windows


@keeps_tensors
def max_pool2d(
    input: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Array:
    """The largest value in each window of images (N, C, H, W). By default windows do not overlap.

    With `ceil_mode`, windows that hang over the bottom or right edge are kept.

    At a tie the first pixel gets the whole gradient, where `np.max` would share it.
    """
    x = _float_images(input, "max_pool2d")
    stride = kernel_size if stride is None else stride
    windows = _checked(Windows(x.shape[2:], kernel_size, stride, padding, dilation, ceil_mode))
    out = _window_max(x, windows)
    return out if input.ndim == 4 else out[0]


@keeps_tensors
def avg_pool2d(
    input: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    dilation: PerAxis = 1,
) -> Array:
    """The mean of each window. Padding counts as zeros if `count_include_pad`; overhang never."""
    x = _float_images(input, "avg_pool2d")
    stride = kernel_size if stride is None else stride
    windows = _checked(Windows(x.shape[2:], kernel_size, stride, padding, dilation, ceil_mode))
    module = devices.array_module(devices.device_of(raw(x)))
    counted = module.zeros(windows.padded, np.promote_types(x.dtype, np.float32))
    (top, left), (height, width) = windows.before, windows.size
    with_margins = counted[: height + 2 * top, : width + 2 * left]
    (with_margins if count_include_pad else windows.crop(counted))[...] = 1
    share = 1 / np.maximum(windows.view(counted[None, None]).sum(axis=(2, 3)), 1)
    out = _pool(x, windows, itertools.repeat, share).astype(x.dtype, copy=False)
    return out if input.ndim == 4 else out[0]


class MaxPool2d(Module):
    """See `max_pool2d`."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        ceil_mode: bool = False,
    ):
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.dilation, self.ceil_mode = dilation, ceil_mode

    def forward(self, input: ArrayLike) -> Tensor:
        options = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return max_pool2d(self.as_input(input), *options)


class AvgPool2d(Module):
    """See `avg_pool2d`."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        *,
        dilation: PerAxis = 1,
    ):
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad
        self.dilation = dilation

    def forward(self, input: ArrayLike) -> Tensor:
        options = self.kernel_size, self.stride, self.padding, self.ceil_mode
        x = self.as_input(input)
        return avg_pool2d(x, *options, self.count_include_pad, dilation=self.dilation)
