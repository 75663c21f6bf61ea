"""Convolution and its transpose, as functions and as layers (Berglund 2017, Eq. 2.21).

Copy each window of the images x into one column of a matrix X ("im2col"). A convolution is then the
product Y = W X, and its two gradients are products of the forms Wᵀ Y and Y Xᵀ. So there are three
primitives, and each has the other two as its derivatives. X would be many times the size of the
images, so they build it for one *band* of output rows at a time, and do not keep it.

In shapes, N counts images, C input channels, O filters and G groups. A kernel is KH × KW, and
`depth` = C/G·KH·KW is the length of a column. windows.py explains how images lie in memory.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, devices
from minigrad.arrays.types import Raw
from minigrad.core import Tensor, primitive
from minigrad.nn.linear import fan_in_uniform
from minigrad.nn.module import Module, keeps_tensors
from minigrad.nn.windows import PerAxis, Windows, as_batch, batch_last, new_images, per_axis


def _bands(y: Raw, depth: int, groups: int) -> Iterator[tuple[range, Raw]]:
    """Cut the output y into bands of rows, each so small that its part of X stays in cache.

    Yields a band's row numbers and its part of Y, a view of shape (G, O/G, rows·columns·N).
    """
    n, filters, height, width = y.shape
    entries = 2**17 if devices.device_of(y) == "cpu" else 2**26  # a GPU prefers few, large kernels
    step = max(entries // max(width * n * max(groups * depth, filters), 1), 1)
    whole = y.transpose(1, 2, 3, 0).reshape(groups, filters // groups, height * width * n)
    for top in range(0, height, step):
        rows = range(height)[top : top + step]
        yield rows, whole[..., rows.start * width * n : rows.stop * width * n]


def _columns(view: Array, rows: range, depth: int, groups: int) -> Array:
    """Copy X for the output `rows` out of `Windows.view`, as (G, depth, rows·columns·N)."""
    band = view[..., rows.start : rows.stop, :].transpose(1, 2, 3, 4, 5, 0)
    return band.reshape(groups, depth, math.prod(band.shape[3:]))


@primitive
def _convolve(x: Array, weight: Array, bias: Array | None, windows: Windows, groups: int) -> Array:
    """Y = W X: y[n, o, i, j] = bias[o] + Σ weight[o, c, a, b]·x[n, c, i + a, j + b] at stride 1."""
    view, depth = windows.view(windows.pad(x)), math.prod(weight.shape[1:])
    sources = (x, weight) if bias is None else (x, weight, bias)
    y = new_images((len(x), len(weight), *windows.count), *sources)
    for rows, band in _bands(y, depth, groups):
        np.matmul(weight.reshape(groups, -1, depth), _columns(view, rows, depth, groups), out=band)
        if bias is not None:
            band += bias.reshape(groups, -1, 1)
    return y


@primitive
def _convolve_back(y: Array, weight: Array, windows: Windows, groups: int) -> Array:
    """Wᵀ Y, the transpose: each pixel of y adds its multiple of the kernel to its window of x."""
    n, channels, depth = len(y), groups * weight.shape[1], math.prod(weight.shape[1:])
    x = new_images((n, channels, *windows.padded), y, weight)
    x[...] = 0
    for rows, band in _bands(batch_last(y), depth, groups):
        columns = weight.reshape(groups, -1, depth).swapaxes(1, 2) @ band
        pieces = columns.reshape(channels, math.prod(windows.kernel), len(rows), y.shape[3], n)
        for tap, piece in zip(windows.taps(rows), pieces.transpose(1, 4, 0, 2, 3), strict=True):
            pixels = x[tap]
            pixels += piece
    return windows.crop(x)


@primitive
def _weight_gradient(x: Array, y: Array, windows: Windows, groups: int) -> Array:
    """Y Xᵀ: weight[o, c, a, b] = Σ y[n, o, i, j]·x[n, c, i + a, j + b] at stride 1."""
    view, shape = windows.view(windows.pad(x)), (x.shape[1] // groups, *windows.kernel)
    depth = math.prod(shape)
    bands = _bands(batch_last(y), depth, groups)
    total = sum(_columns(view, rows, depth, groups) @ band.swapaxes(1, 2) for rows, band in bands)
    return np.swapaxes(total, 1, 2).reshape(y.shape[1], *shape)


_convolve.vjp(0)(lambda g, out, x, weight, bias, *layout: _convolve_back(g, weight, *layout))
_convolve.vjp(1)(lambda g, out, x, weight, bias, *layout: _weight_gradient(x, g, *layout))
_convolve.vjp(2)(lambda g, out, x, weight, bias, *layout: g.sum(axis=(0, 2, 3)))
_convolve_back.vjp(0)(lambda g, out, y, weight, *layout: _convolve(g, weight, None, *layout))
_convolve_back.vjp(1)(lambda g, out, y, weight, *layout: _weight_gradient(g, y, *layout))
_weight_gradient.vjp(0)(lambda g, out, x, y, *layout: _convolve_back(y, g, *layout))
_weight_gradient.vjp(1)(lambda g, out, x, y, *layout: _convolve(x, g, None, *layout))


# ---------------------------------------------------------------------------------------- functions


def _check_filters(
    x: Array, weight: Array, bias: Array | None, groups: int, transposed: bool
) -> None:
    """Raise unless the images `x`, the filters and the bias agree in their numbers of channels."""
    if weight.ndim != 4 or groups < 1 or len(weight) % groups:
        raise ValueError(f"a weight of shape {weight.shape} is not filters in {groups} group(s)")
    n_in, n_out = (groups * weight.shape[1], len(weight))[:: -1 if transposed else 1]
    if x.shape[1] != n_in:
        raise ValueError(f"the filters expect {n_in} channels, but the input has {x.shape[1]}")
    if bias is not None and bias.shape != (n_out,):
        raise ValueError(f"the bias has shape {bias.shape}, but there are {n_out} output channels")


@keeps_tensors
def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """Slide filters (O, C/groups, KH, KW) over images (N, C, H, W), giving (N, O, H′, W′).

    H′ = ⌊(H + 2·padding − dilation·(KH − 1) − 1) / stride⌋ + 1. `padding` may also be "same" or
    "valid". As in Eq. 2.21 and in PyTorch, the kernel is not flipped.

    The batch axis may be left out. The result is a view of memory that holds the batch last, the
    order in which NumPy runs these layers fastest. Arithmetic with a large array in another order
    is slower.
    """
    x = as_batch(input, 2, "conv2d")
    _check_filters(x, weight, bias, groups, transposed=False)
    windows = Windows(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    out = _convolve(x, weight, bias, windows, groups)
    return out if input.ndim == 4 else out[0]


@keeps_tensors
def conv1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """`conv2d` for sequences (N, C, L) and filters (O, C/groups, K): images one pixel wide."""
    if weight.ndim != 3:
        raise ValueError(f"conv1d expects a weight of shape (O, C, K), got {weight.shape}")
    out = conv2d(
        as_batch(input, 1, "conv1d"),
        weight.reshape(*weight.shape, 1),
        bias,
        (*per_axis(stride, "stride", axes=1), 1),
        padding if isinstance(padding, str) else (*per_axis(padding, "padding", 0, axes=1), 0),
        (*per_axis(dilation, "dilation", axes=1), 1),
        groups,
    )
    return out.reshape(*input.shape[:-2], *out.shape[1:3])


@keeps_tensors
def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Array:
    """The transpose of `conv2d` as a linear map. The filters have shape (C, O/groups, KH, KW).

    H′ = (H − 1)·stride − 2·padding + dilation·(KH − 1) + 1 + output_padding. The last term chooses
    among the sizes that a strided convolution would map to the same H.
    """
    y = as_batch(input, 2, "conv_transpose2d")
    _check_filters(y, weight, bias, groups, transposed=True)
    steps, gaps = np.array(per_axis(stride, "stride")), np.array(per_axis(dilation, "dilation"))
    extra = per_axis(output_padding, "output_padding", 0)
    if np.any(extra >= np.maximum(steps, gaps)):
        raise ValueError(f"output_padding {output_padding} must be below the stride or dilation")
    size = steps * np.subtract(y.shape[2:], 1) + gaps * np.subtract(weight.shape[2:], 1) + 1
    size += np.subtract(extra, np.multiply(2, per_axis(padding, "padding", 0)))
    if size.min() < 1:
        raise ValueError(f"padding {padding} leaves no output for an input of shape {input.shape}")
    windows = Windows(size.tolist(), weight.shape[2:], stride, padding, dilation)
    windows.count = list(y.shape[2:])  # output_padding may have made room for more
    out = _convolve_back(y, weight, windows, groups)
    if bias is not None:
        out = out + bias.reshape(-1, 1, 1)
    return out if input.ndim == 4 else out[0]


# ------------------------------------------------------------------------------------------- layers


class _Convolution(Module):
    """The base of the layers. It holds filters and a bias, which start uniform in ±1/√fan_in."""

    _axes = 2
    _is_transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        common = math.gcd(in_channels, out_channels)
        if min(in_channels, out_channels, groups) < 1 or common % groups:
            raise ValueError(
                f"the numbers of channels, {in_channels} and {out_channels}, must be positive "
                f"multiples of groups, {groups}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(kernel_size, "kernel_size", axes=self._axes)
        self.stride = per_axis(stride, "stride", axes=self._axes)
        self.dilation = per_axis(dilation, "dilation", axes=self._axes)
        self.padding = padding
        if self._is_transposed or padding not in ("same", "valid"):
            self.padding = per_axis(self.padding, "padding", 0, self._axes)
        filters, channels = (out_channels, in_channels)[:: -1 if self._is_transposed else 1]
        shape = filters, channels // groups, *self.kernel_size
        fan_in = math.prod(shape[1:])
        self.weight = fan_in_uniform(shape, fan_in, dtype, device)
        self.bias = fan_in_uniform((out_channels,), fan_in, dtype, device) if bias else None

    def forward(self, input: ArrayLike) -> Tensor:
        convolve = conv2d if self._axes == 2 else conv1d
        options = self.stride, self.padding, self.dilation, self.groups
        return convolve(self.as_input(input), self.weight, self.bias, *options)


class Conv1d(_Convolution):
    """`conv1d` with learned filters: (N, in_channels, L) to (N, out_channels, L′)."""

    _axes = 1


class Conv2d(_Convolution):
    """`conv2d` with learned filters: (N, in_channels, H, W) to (N, out_channels, H′, W′)."""


class ConvTranspose2d(_Convolution):
    """`conv_transpose2d` with learned filters. It undoes the change of shape of a `Conv2d`."""

    _is_transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        *,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        geometry = kernel_size, stride, padding, dilation
        super().__init__(
            in_channels, out_channels, *geometry, groups, bias, device=device, dtype=dtype
        )
        self.output_padding = per_axis(output_padding, "output_padding", 0)

    def forward(self, input: ArrayLike) -> Tensor:
        padding = per_axis(self.padding, "padding", 0)
        options = self.stride, padding, self.output_padding, self.groups, self.dilation
        return conv_transpose2d(self.as_input(input), self.weight, self.bias, *options)
