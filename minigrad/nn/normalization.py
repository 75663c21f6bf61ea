"""Normalisation over a batch, a layer or groups of channels (Berglund 2017, Eqs. 2.27 to 2.29)."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, Axes
from minigrad.core import Rule, Tensor
from minigrad.functional.fusion import fused
from minigrad.nn.module import Module, Parameter, keeps_tensors
from minigrad.ops.creation import ones, zeros
from minigrad.ops.helpers import reduced_axes

StatisticsHook = Callable[[Array, Array], None] | None  # is given a batch's mean and variance


def _check_eps(eps: float) -> float:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    return float(eps)


@fused
def _standardize(x: Tensor, axes: tuple[int, ...], eps: float, on_stats: StatisticsHook) -> Tensor:
    """(x − mean) / √(variance + eps) over `axes`. Only the fast pass calls `on_stats`."""
    wide = x.astype(np.float64)
    return _divide_by_rms(wide - wide.mean(axis=axes, keepdims=True), axes, eps).astype(x.dtype)


def _divide_by_rms(x: Tensor, axes: tuple[int, ...], eps: float) -> Tensor:
    """x / √(mean x² + eps), with the mean over `axes`."""
    return x * _inverse_root(np.square(x).mean(axis=axes, keepdims=True) + eps)


def _inverse_root(variance: Array) -> Array:
    """1/√variance, written so that an overflowed variance gives NaN, and not a plausible 0."""
    return np.sqrt(variance) / variance


@_standardize.fast
def _(x: Array, axes: tuple[int, ...], eps: float, on_stats: StatisticsHook) -> tuple[Array, Rule]:
    """The fast pass. It hands the mean and variance to `on_stats`, for the running averages."""
    inverse_count = 1 / max(math.prod(x.shape[axis] for axis in axes), 1)

    def average(values: Array, dtype: DTypeLike) -> Array:
        return values.sum(axis=axes, dtype=dtype, keepdims=True) * inverse_count

    # In float64, since a long sum of float32 drifts, and squares leave its range.
    mean = average(x, np.float64)
    out = x - mean.astype(x.dtype)
    variance = average(np.square(out, dtype=np.float64), np.float64)
    scale = _inverse_root(variance + eps).astype(x.dtype)
    out *= scale
    if on_stats is not None:
        on_stats(mean, variance)

    def backward(g: Array, wanted: Collection[int]) -> tuple[Array]:
        # dx = scale·(g − mean g − out·mean(g·out)). Shifting or stretching x leaves the output as
        # it is, so those two directions are projected out of g.
        wide = np.promote_types(g.dtype, np.float32)
        dx = out * -average(g * out, wide)
        dx += g
        dx -= average(g, wide)
        dx *= scale
        return (dx,)

    return out, backward


@keeps_tensors
def standardize(x: Array, axis: Axes = 0, eps: float = 1e-5) -> Array:
    """(x − mean) / √(variance + eps) along one axis or several: N_B of Eq. 2.29 for axis 0."""
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    return _standardize(x, reduced_axes(axis, x.ndim), _check_eps(eps), None)


def _per_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Scale and shift each channel, along axis 1."""
    shape = (-1, *[1] * (x.ndim - 2))
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


class _BatchNorm(Module):
    """The base of batch normalisation. `_layouts` lists the accepted axes, such as "NCHW"."""

    _layouts: tuple[str, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
        *,
        bias: bool = True,
    ):
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"momentum must lie in [0, 1] or be None, got {momentum}")
        self.num_features, self.eps, self.momentum = num_features, _check_eps(eps), momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = Parameter(ones(num_features, dtype, device)) if affine else None
        self.bias = Parameter(zeros(num_features, dtype, device)) if affine and bias else None
        if track_running_stats:
            self.running_mean = zeros(num_features, dtype, device)
            self.running_var = ones(num_features, dtype, device)
            self.num_batches_tracked = zeros((), np.int64, device)

    def reset_running_stats(self) -> None:
        """Set the running mean to 0 and the running variance to 1, as in a new layer."""
        if self.track_running_stats:
            self.running_mean.edit()[...] = self.num_batches_tracked.edit()[...] = 0
            self.running_var.edit()[...] = 1

    def _track(self, mean: Array, variance: Array, count: int) -> None:
        """Move the running averages toward a batch's statistics, of `count` values per channel."""
        batches = self.num_batches_tracked.edit()
        rate = 1 / (batches + 1) if self.momentum is None else self.momentum
        unbiased = variance * (count / (count - 1))
        for running, new in (self.running_mean.edit(), mean), (self.running_var.edit(), unbiased):
            running += rate * (new.reshape(-1) - running)
        batches += 1  # last, since `vmap` refuses the update above

    def forward(self, input: ArrayLike) -> Tensor:
        x = self.as_input(input)
        if x.ndim not in map(len, self._layouts) or x.shape[1] != self.num_features:
            shapes = " or ".join(f"({', '.join(layout)})" for layout in self._layouts)
            raise ValueError(
                f"{type(self).__name__} expects shape {shapes} with C = {self.num_features}, "
                f"got {x.shape}"
            )
        if self.training or not self.track_running_stats:
            count = x.size // self.num_features
            if count < 2:
                raise ValueError(
                    f"batch normalisation needs more than one value per channel, got shape "
                    f"{x.shape}: use a larger batch, or .eval() to predict"
                )
            tracks = self.track_running_stats
            on_stats = (
                (lambda mean, variance: self._track(mean, variance, count)) if tracks else None
            )
            x = _standardize(x, (0, *range(2, x.ndim)), self.eps, on_stats)
        else:
            scale = (self.running_var + self.eps) ** -0.5
            x = _per_channel(_per_channel(x, None, -self.running_mean), scale, None)
        return _per_channel(x, self.weight, self.bias)


class BatchNorm1d(_BatchNorm):
    """Standardises each feature of (N, C) or (N, C, L) over the batch, then scales and shifts it.

    Eval mode uses running averages of the mean and the unbiased variance. They move by `momentum`
    at each training batch, or are plain averages if that is None (Ioffe and Szegedy 2015).

    Training on one value per channel is an error, so do not leave a last batch of one row.
    """

    _layouts = ("NC", "NCL")


class BatchNorm2d(_BatchNorm):
    """`BatchNorm1d` for images (N, C, H, W): a channel's statistics cover all its pixels."""

    _layouts = ("NCHW",)


class LayerNorm(Module):
    """Standardises each example over its last axes, then scales and shifts each entry."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        shape = tuple(map(int, np.atleast_1d(normalized_shape)))
        self.normalized_shape, self.eps = shape, _check_eps(eps)
        self.weight = Parameter(ones(shape, dtype, device)) if elementwise_affine else None
        self.bias = Parameter(zeros(shape, dtype, device)) if elementwise_affine and bias else None

    def forward(self, input: ArrayLike) -> Tensor:
        x = self.as_input(input)
        x = standardize(x, _last_axes(x, self.normalized_shape), self.eps)
        x = x if self.weight is None else x * self.weight
        return x if self.bias is None else x + self.bias


class RMSNorm(Module):
    """x / √(mean x² + eps) over the last axes, then a scale (Zhang and Sennrich 2019).

    By default `eps` is the machine epsilon of the input's dtype, and of float32 for float16.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        shape = tuple(map(int, np.atleast_1d(normalized_shape)))
        self.normalized_shape, self.eps = shape, None if eps is None else _check_eps(eps)
        self.weight = Parameter(ones(shape, dtype, device)) if elementwise_affine else None

    def forward(self, x: ArrayLike) -> Tensor:
        x = self.as_input(x)
        eps = np.finfo(np.promote_types(x.dtype, np.float32)).eps if self.eps is None else self.eps
        axes = _last_axes(x, self.normalized_shape)
        x = _divide_by_rms(x.astype(np.float64), axes, float(eps)).astype(x.dtype)
        return x if self.weight is None else x * self.weight


def _last_axes(x: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The last axes of `x`, as negative numbers, after checking that they have this `shape`."""
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"the layer expects a shape that ends in {shape}, got {x.shape}")
    return tuple(range(-len(shape), 0))


class GroupNorm(Module):
    """Standardises each group of channels in each example of (N, C, ...) (Wu and He 2018).

    Each channel is then scaled and shifted, if `affine`.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
        *,
        bias: bool = True,
    ):
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"{num_channels} channels do not make {num_groups} equal groups")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, _check_eps(eps)
        self.weight = Parameter(ones(num_channels, dtype, device)) if affine else None
        self.bias = Parameter(zeros(num_channels, dtype, device)) if affine and bias else None

    def forward(self, input: ArrayLike) -> Tensor:
        x = self.as_input(input)
        if x.shape[1:2] != (self.num_channels,):
            raise ValueError(f"GroupNorm expects (N, {self.num_channels}, ...), got {x.shape}")
        groups = x.reshape(len(x), self.num_groups, math.prod(x.shape[1:]) // self.num_groups)
        x = standardize(groups, -1, self.eps).reshape(x.shape)
        return _per_channel(x, self.weight, self.bias)
