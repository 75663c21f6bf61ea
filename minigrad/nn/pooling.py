"""Pooling: the largest or the mean value in each window, channel by channel.

Averaging, and the gradient of the maximum, both weight the pixels of each window. So they share one
linear primitive, `_pool`, and its transpose, `_unpool`, each of which is the other's derivative.
"""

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
def _pool(x: Array, windows: Windows, weights: Rule, *arrays: Array) -> Array:
    """Σ weight·pixel over each window of x.

    `weights(*arrays)` yields, for each entry of the kernel in turn, weights that broadcast to the
    output. A generator needs only one of them in memory at a time.
    """
    x = windows.pad(x)
    pairs = zip(windows.taps(), weights(*arrays), strict=False)
    total: Array = functools.reduce(np.add, (x[tap] * weight for tap, weight in pairs))
    return total


@primitive
def _unpool(y: Array, windows: Windows, weights: Rule, *arrays: Array) -> Array:
    """The transpose of `_pool`: each pixel of y is spread over its window, by the same weights."""
    y = batch_last(y)
    x = new_images((*y.shape[:2], *windows.padded), y, *arrays)
    x[...] = 0
    overlap = any(span > step for span, step in zip(windows.span, windows.stride, strict=True))
    for tap, weight in zip(windows.taps(), weights(*arrays), strict=False):
        pixels = x[tap]
        if overlap:
            pixels += y * weight
        else:
            np.multiply(y, weight, out=pixels)
    return windows.crop(x)


_pool.vjp(lambda g, out, x, *rest: _unpool(g, *rest))
_unpool.vjp(lambda g, out, y, *rest: _pool(g, *rest))


@primitive
def _window_max(x: Array, windows: Windows) -> Array:
    """The maximum of each window. Padding is −∞, so it never wins."""
    x = windows.pad(x, -np.inf)
    first, *rest = (x[tap] for tap in windows.taps())
    return functools.reduce(np.maximum, rest or [first], first)


@_window_max.vjp
def _(g: Array, out: Array, x: Array, windows: Windows) -> Array:
    def winners(x: Array, out: Array) -> Iterator[Array]:
        """For each entry of the kernel, yield a mask of the windows whose maximum is there."""
        # Comparing with the maximum finds them again, far faster than argmax would.
        x, unclaimed = windows.pad(x, -np.inf), np.ones_like(out, bool)
        for tap in windows.taps():
            won = (x[tap] == out) & unclaimed
            unclaimed ^= won  # at a tie the first takes all, as in PyTorch
            yield won

    return _unpool(g, windows, winners, raw(x), raw(out))


def _float_images(input: Array, name: str) -> Array:
    """The input as floats of shape (N, C, H, W). `name` is the caller's, for errors."""
    x = as_batch(input, 2, name)
    return x if x.dtype.kind == "f" else x.astype(np.float32)


def _checked(windows: Windows) -> Windows:
    """Return `windows`, after checking that its padding is at most half the kernel."""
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
    """The mean of each window of images (N, C, H, W). By default windows do not overlap.

    Padding counts as zeros if `count_include_pad`, and is left out of the mean if not. With
    `ceil_mode`, the part of a window that hangs over the padded image never counts.
    """
    x = _float_images(input, "avg_pool2d")
    stride = kernel_size if stride is None else stride
    windows = _checked(Windows(x.shape[2:], kernel_size, stride, padding, dilation, ceil_mode))
    module = devices.array_module(devices.device_of(raw(x)))
    # An image of ones at the pixels that count. Its sum over a window is that mean's divisor.
    counted = module.zeros(windows.padded, np.promote_types(x.dtype, np.float32))
    (top, left), (height, width) = windows.before, windows.size
    with_margins = counted[: height + 2 * top, : width + 2 * left]
    (with_margins if count_include_pad else windows.crop(counted))[...] = 1
    weight = 1 / np.maximum(windows.view(counted[None, None]).sum(axis=(2, 3)), 1)
    out = _pool(x, windows, itertools.repeat, weight).astype(x.dtype, copy=False)
    return out if input.ndim == 4 else out[0]


class MaxPool2d(Module):
    """`max_pool2d` as a layer: the largest value in each window of images (N, C, H, W)."""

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
    """`avg_pool2d` as a layer: the mean of each window of images (N, C, H, W)."""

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
