"""`np.fft`. Every transform is a sequence of one-dimensional ones, as it is in NumPy.

A transform is a linear map, so its rule multiplies the gradient by the transposed matrix. The DFT
matrix is symmetric, so the rule of `fft` is `fft` again.
"""

import functools
from collections.abc import Sequence
from typing import Literal, TypeAlias, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minigrad.arrays import Array, Axes, devices
from minigrad.arrays.types import Function
from minigrad.core import implements, primitive
from minigrad.ops.helpers import along, reduced_axes

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
Sizes: TypeAlias = Sequence[int] | None

fft, ifft, rfft, irfft = np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft
FUNCTIONS = {getattr(np.fft, name) for name in np.fft.__all__ if "freq" not in name}


@primitive
def transform(a: Array, kind: Function, n: int | None, axis: int, norm: Norm) -> Array:
    """Transform `a` along one axis. `kind` is `fft`, `ifft`, `rfft` or `irfft`."""
    return cast(Array, kind(a, n, axis, norm))


@transform.vjp
def _(
    g: Array, out: Array, a: Array, kind: Function, n: int | None, axis: int, norm: Norm
) -> Array:
    if kind is irfft:
        # `irfft` uses each frequency twice, also as its negative, except 0 and the Nyquist one.
        k = devices.module_of(g).arange(g.shape[axis] // 2 + 1)
        copies = np.where((k == 0) | (2 * k == g.shape[axis]), 1, 2).astype(g.dtype)
        copies = copies.reshape((-1,) + (1,) * (g.ndim - 1 - axis))
        spectrum: Array = np.conj(transform(g, rfft, None, axis, _inverse(norm))) * copies
    else:  # `rfft` is the first half of `fft`, and the rest has the gradient 0
        length = a.shape[axis] if n is None else n
        spectrum = transform(g, fft if kind is rfft else kind, length, axis, norm)
    return _resized(spectrum, a.shape[axis], axis)


def _resized(a: Array, length: int, axis: int) -> Array:
    """Cut `a`, or pad it with zeros, to `length`. This undoes what `n` does to the argument."""
    if length <= a.shape[axis]:
        return a[along(axis, a.ndim, slice(length))]
    return np.pad(a, [(0, length - a.shape[i] if i == axis else 0) for i in range(a.ndim)])


def _inverse(norm: Norm) -> Norm:
    """Return the `norm` that scales a transform as its inverse is scaled under the given one."""
    swapped: dict[Norm, Norm] = {None: "forward", "backward": "forward", "forward": "backward"}
    return swapped.get(norm, norm)


def _along_axis(
    kind: Function, a: Array, n: int | None = None, axis: int = -1, norm: Norm = None
) -> Array:
    return transform(a, kind, n, normalize_axis_index(axis, a.ndim), norm)


def _along_axes(
    kind: Function, a: Array, s: Sizes = None, axes: Sizes = None, norm: Norm = None
) -> Array:
    """Transform along several axes. `rfft` or `irfft` takes the last, `fft` or `ifft` the rest."""
    axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
    if s is not None and len(s) != len(axes):
        raise ValueError(f"s and axes must have the same length, got {s} and {axes}")
    given: Sequence[int | None] = [None for _ in axes] if s is None else s
    sizes = [a.shape[i] if n == -1 else n for n, i in zip(given, axes, strict=True)]
    others = {rfft: fft, irfft: ifft}.get(kind, kind)
    steps = list(zip([*[others] * (len(axes) - 1), kind], sizes, axes, strict=False))
    for one, n, axis in steps if kind is irfft else reversed(steps):
        a = _along_axis(one, a, n, axis, norm)
    return a


def _along_two_axes(
    kind: Function, a: Array, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = None
) -> Array:
    return _along_axes(kind, a, s, axes, norm)


_BY_SUFFIX: dict[str, Function] = {"": _along_axis, "2": _along_two_axes, "n": _along_axes}
for _kind in (fft, ifft, rfft, irfft):
    for _suffix, _ours in _BY_SUFFIX.items():
        implements(getattr(np.fft, _kind.__name__ + _suffix))(functools.partial(_ours, _kind))


@implements(np.fft.hfft)
def hfft(a: Array, n: int | None = None, axis: int = -1, norm: Norm = None) -> Array:
    return _along_axis(irfft, cast(Array, np.conj(a)), n, axis, _inverse(norm))


@implements(np.fft.ihfft)
def ihfft(a: Array, n: int | None = None, axis: int = -1, norm: Norm = None) -> Array:
    return cast(Array, np.conj(_along_axis(rfft, a, n, axis, _inverse(norm))))


def _shifted(direction: int, x: Array, axes: Axes = None) -> Array:
    """`fftshift` for direction 1, and `ifftshift` for −1: roll each axis by half its length."""
    axes = reduced_axes(axes, x.ndim)
    return np.roll(x, [direction * (x.shape[i] // 2) for i in axes], axes) if axes else x.copy()


implements(np.fft.fftshift)(functools.partial(_shifted, 1))
implements(np.fft.ifftshift)(functools.partial(_shifted, -1))
