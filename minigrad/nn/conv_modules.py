"""The convolutional layers, which hold the filters. `convolution.py` has the arithmetic."""

import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.core import Tensor
from minigrad.nn.convolution import conv1d, conv2d, conv_transpose2d
from minigrad.nn.linear import fan_in_uniform
from minigrad.nn.module import Module
from minigrad.nn.windows import PerAxis, per_axis


class _Convolution(Module):
    _axes = 2
    _transposed = False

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
        if self._transposed or padding not in ("same", "valid"):
            self.padding = per_axis(self.padding, "padding", 0, self._axes)
        filters, channels = (out_channels, in_channels)[:: -1 if self._transposed else 1]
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

    _transposed = True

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
