"""Convolution and its transpose, as functions (Berglund 2017, Eq. 2.21).

The plain definitions add up one product for each entry of the kernel. The fast passes copy the
windows into the columns of a matrix, so that one large product does it all. They do so a band of
rows at a time and keep no columns, which would be many times as large as the image.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.functional.fusion import fused
from minigrad.nn.windows import PerAxis, Windows, as_batch, batch_last, new_images, per_axis
from minigrad.ops.indexing import scatter


def _tap_weights(weight: Array, groups: int) -> Array:
    """Filters (O, C/G, KH, KW) as matrices (KH·KW, G, O/G, C/G): one for each tap and group."""
    shape = groups, len(weight) // groups, weight.shape[1], math.prod(weight.shape[2:])
    return weight.reshape(shape).transpose(3, 0, 1, 2)


def _mix_channels(matrices: Array, x: Array) -> Array:
    """Multiply the channels of each pixel by `matrices`, of shape (G, out, in), group by group."""
    (groups, n_out, n_in), (n, _, height, width) = matrices.shape, x.shape
    out = matrices @ x.reshape(n, groups, n_in, height * width)
    return out.reshape(n, groups * n_out, height, width)


@fused
def _convolve(x: Array, weight: Array, bias: Array, windows: Windows, groups: int) -> Array:
    """out[n, o, i, j] = bias[o] + Σ weight[o, c, a, b]·x[n, c, i + a, j + b], at stride 1."""
    pairs = zip(_tap_weights(weight, groups), windows.taps(), strict=True)
    out: Array = sum(_mix_channels(matrices, x[tap]) for matrices, tap in pairs)
    return out if bias is None else out + bias.reshape(-1, 1, 1)


@fused
def _convolve_transposed(y: Array, weight: Array, windows: Windows, groups: int) -> Array:
    """Each pixel of y adds its multiple of the kernel to the window that it would come from."""
    pieces = [_mix_channels(matrices.mT, y) for matrices in _tap_weights(weight, groups)]
    return scatter((*pieces[0].shape[:2], *windows.padded), list(windows.taps()), *pieces)


class _Products:
    """The three products that make up both ops and their gradients, on raw batch-last images.

    With X the windows of x as columns, they are Y = W X, X = Wᵀ Y and W = Y Xᵀ.
    """

    def __init__(self, weight: Array, windows: Windows, groups: int, n: int):
        self.weight, self.windows, self.groups, self.n = weight, windows, groups, n
        self.matrix = weight.reshape(groups, len(weight) // groups, math.prod(weight.shape[1:]))
        per_window = n * groups * max(self.matrix.shape[1:])
        self.bands = list(windows.bands(per_window, devices.device_of(weight)))

    def _columns(self, x: Array) -> Iterator[tuple[range, Array]]:
        """X for each band of rows, as a copy of shape (G, C/G·KH·KW, rows·columns·N)."""
        view = self.windows.view(x).transpose(1, 2, 3, 4, 5, 0)
        for rows in self.bands:
            shape = self.groups, self.matrix.shape[2], len(rows) * math.prod(view.shape[4:])
            yield rows, view[:, :, :, rows.start : rows.stop].reshape(shape)

    def _band(self, y: Array, rows: range) -> Array:
        """Y for some rows, as a view of shape (G, O/G, rows·columns·N)."""
        row = y.shape[3] * self.n
        whole = y.transpose(1, 2, 3, 0).reshape(*self.matrix.shape[:2], y.shape[2] * row)
        return whole[..., rows.start * row : rows.stop * row]

    def gather(self, x: Array, bias: Array = None) -> Array:
        y = new_images((self.n, len(self.weight), *self.windows.count), x)
        for rows, columns in self._columns(x):
            band = np.matmul(self.matrix, columns, out=self._band(y, rows))
            if bias is not None:
                band += bias.reshape(self.groups, -1, 1)
        return y

    def spread(self, y: Array) -> Array:
        windows, channels = self.windows, self.groups * self.weight.shape[1]
        x = new_images((self.n, channels, *windows.padded), y, 0)
        for rows in self.bands:
            columns = self.matrix.swapaxes(1, 2) @ self._band(y, rows)
            shape = channels, math.prod(windows.kernel), len(rows), windows.count[1], self.n
            pieces = columns.reshape(shape).transpose(1, 4, 0, 2, 3)
            for tap, piece in zip(windows.taps(rows), pieces, strict=True):
                pixels = x[tap]
                pixels += piece
        return x

    def correlate(self, x: Array, y: Array) -> Array:
        total: Array = sum(
            columns @ self._band(y, rows).swapaxes(1, 2) for rows, columns in self._columns(x)
        )
        return total.swapaxes(1, 2).reshape(self.weight.shape)


@_convolve.fast
def _(x: Array, weight: Array, bias: Array, windows: Windows, groups: int) -> Any:
    x = batch_last(x.astype(np.result_type(x, weight), copy=False))
    products = _Products(weight, windows, groups, len(x))

    def backward(g: Array, wanted: Any) -> Any:
        g = batch_last(g)
        return (
            products.spread(g) if 0 in wanted else None,
            products.correlate(x, g) if 1 in wanted else None,
            g.sum(axis=(0, 2, 3)) if 2 in wanted else None,
        )

    return products.gather(x, bias), backward


@_convolve_transposed.fast
def _(y: Array, weight: Array, windows: Windows, groups: int) -> Any:
    y = batch_last(y.astype(np.result_type(y, weight), copy=False))
    products = _Products(weight, windows, groups, len(y))

    def backward(g: Array, wanted: Any) -> Any:
        g = batch_last(g)
        return (
            products.gather(g) if 0 in wanted else None,
            products.correlate(g, y) if 1 in wanted else None,
        )

    return products.spread(y), backward


def _check_filters(x: Array, weight: Array, bias: Array, groups: int, transposed: bool) -> None:
    if weight.ndim != 4 or groups < 1 or len(weight) % groups:
        raise ValueError(f"a weight of shape {weight.shape} is not filters in {groups} group(s)")
    n_in, n_out = (groups * weight.shape[1], len(weight))[:: -1 if transposed else 1]
    if x.shape[1] != n_in:
        raise ValueError(f"the filters expect {n_in} channels, but the input has {x.shape[1]}")
    if bias is not None and bias.shape != (n_out,):
        raise ValueError(f"the bias has shape {bias.shape}, but there are {n_out} output channels")


def conv2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """Slide filters (O, C/groups, KH, KW) over images (N, C, H, W), giving (N, O, H′, W′).

    H′ = ⌊(H + 2·padding − dilation·(KH − 1) − 1) / stride⌋ + 1. `padding` may also be "same" or
    "valid". As in Eq. 2.21 and in PyTorch, the kernel is not flipped.
    """
    x = as_batch(input, 2, "conv2d")
    _check_filters(x, weight, bias, groups, transposed=False)
    windows = Windows(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    out = _convolve(windows.pad(x), weight, bias, windows, groups)
    return out if input.ndim == 4 else out[0]


def conv1d(
    input: Array,
    weight: Array,
    bias: Array = None,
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


def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array = None,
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
    out = windows.crop(_convolve_transposed(y, weight, windows, groups))
    if bias is not None:
        out = out + bias.reshape(-1, 1, 1)
    return out if input.ndim == 4 else out[0]
