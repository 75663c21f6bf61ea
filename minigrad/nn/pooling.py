"""Pooling: the largest or the mean value in each window, channel by channel."""

import functools
from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import raw
from minigrad.functional.fusion import fused
from minigrad.nn.module import Module
from minigrad.nn.windows import PerAxis, Windows, as_batch, batch_last, new_images


def _combine(ufunc: Any, x: Array, windows: Windows) -> Array:
    """Reduce each window of a raw image, in one pass for each entry of the kernel."""
    first, *rest = (x[tap] for tap in windows.taps())
    out = new_images(first.shape, x)
    if not rest:
        out[...] = first
    for pixels in rest:
        first = ufunc(first, pixels, out=out)
    return out


@fused
def _window_max(x: Array, windows: Windows) -> Array:
    """At a tie the first pixel wins, and takes the whole gradient, as in PyTorch."""
    return functools.reduce(
        lambda best, new: np.where((new > best) | np.isnan(new), new, best),
        (x[tap] for tap in windows.taps()),
    )


@_window_max.fast
def _(x: Array, windows: Windows) -> Any:
    x = batch_last(x)
    out = _combine(np.maximum, x, windows)

    def backward(g: Array, wanted: Any) -> Any:
        # Comparing with the maximum finds the winners again, far faster than argmax would.
        won = windows.view(x) == out[:, :, None, None]
        winners = [won[:, :, i, j] for i, j in np.ndindex(*windows.kernel)]
        taken = np.zeros_like(out, bool)
        for winner in winners:
            winner &= ~taken
            taken |= winner
        g, dx = batch_last(g), new_images(x.shape, x, 0)
        if all(span <= step for span, step in zip(windows.span, windows.stride, strict=True)):
            np.multiply(won, g[:, :, None, None], out=windows.view(dx))  # no pixel is met twice
            return (dx,)
        for tap, winner in zip(windows.taps(), winners, strict=True):
            pixels = dx[tap]
            pixels += g * winner
        return (dx,)

    return out, backward


@fused
def _window_sum(x: Array, windows: Windows) -> Array:
    return sum(x[tap] for tap in windows.taps())


@_window_sum.fast
def _(x: Array, windows: Windows) -> Any:
    def backward(g: Array, wanted: Any) -> Any:
        g, dx = batch_last(g), new_images(x.shape, x, 0)
        for tap in windows.taps():
            pixels = dx[tap]
            pixels += g
        return (dx,)

    return _combine(np.add, batch_last(x), windows), backward


def _pooling_windows(
    x: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
) -> Windows:
    stride = kernel_size if stride is None else stride
    windows = Windows(x.shape[2:], kernel_size, stride, padding, dilation, ceil_mode)
    if any(2 * p > k for p, k in zip(windows.before, windows.kernel, strict=True)):
        raise ValueError(f"padding {padding} is more than half of kernel_size {kernel_size}")
    return windows


def _float_images(input: Array, name: str) -> Array:
    x = as_batch(input, 2, name)
    return x if x.dtype.kind == "f" else x.astype(np.float32)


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
    """
    x = _float_images(input, "max_pool2d")
    windows = _pooling_windows(x, kernel_size, stride, padding, dilation, ceil_mode)
    out = _window_max(windows.pad(x, -np.inf), windows)
    return out if input.ndim == 4 else out[0]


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
    windows = _pooling_windows(x, kernel_size, stride, padding, dilation, ceil_mode)
    counted = devices.array_module(devices.device_of(raw(x))).zeros(
        (1, 1, *windows.padded), x.dtype
    )
    (top, left), (height, width) = windows.before, windows.size
    if count_include_pad:
        counted[..., : height + 2 * top, : width + 2 * left] = 1
    else:
        windows.crop(counted)[...] = 1
    out = _window_sum(windows.pad(x), windows) / np.maximum(_window_sum(counted, windows), 1)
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

    def forward(self, x: Any) -> Array:
        options = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return max_pool2d(self.as_input(x), *options)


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

    def forward(self, x: Any) -> Array:
        options = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return avg_pool2d(
            self.as_input(x), *options, self.count_include_pad, dilation=self.dilation
        )
