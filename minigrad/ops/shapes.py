"""Ops that move entries around without changing them. Each rule moves the gradient back.

A `view_op` is a primitive whose result may share memory with its argument, as in NumPy.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from minigrad.arrays import Array, Axes, Shape, devices
from minigrad.arrays.types import Function
from minigrad.core import Scalar, implements, primitive, raw
from minigrad.guards.custom import unsupported
from minigrad.guards.views import ViewOp, array_if_0d, view_op
from minigrad.ops.helpers import along, arrays
from minigrad.ops.indexing import IndexPatch, replace


def _dummy(a: Array) -> Array:
    """Return an array with the shape of `a` and no memory, on which NumPy works out a new shape."""
    return np.broadcast_to(False, a.shape)


def _as_shape(shape: Shape) -> tuple[int, ...]:
    return (int(shape),) if isinstance(shape, int | np.integer) else tuple(shape)


@view_op
def reshaped(a: Array, shape: Shape) -> Array:
    return a.ravel() if shape is None else a.reshape(shape)


reshaped.vjp(lambda g, out, a, shape: g.reshape(a.shape))


@implements(np.reshape)
def reshape(a: Array, shape: Shape, order: str = "C") -> Array:
    shape = _as_shape(shape)
    if type(a) is Scalar and not shape:
        return a
    if order == "F":
        return reshaped(a.T, shape[::-1]).T
    if order != "C":
        raise ValueError(f'tensors are reshaped in order "C" or "F", not {order!r}')
    return reshaped(a, shape)


@implements(np.ravel)
def ravel(a: Array, order: str = "C") -> Array:
    """Unlike `reshape`, `ravel` copies unless the entries are contiguous, as in NumPy."""
    if order not in ("C", "F"):
        raise ValueError(f'tensors are flattened in order "C" or "F", not {order!r}')
    return reshaped(a if order == "C" else a.T, None)


def _in_shape(a: Array, shape: tuple[int, ...]) -> Array:
    return a if a.shape == shape else reshaped(a, shape)


@implements(np.expand_dims)
def expand_dims(a: Array, axis: Shape) -> Array:
    return reshaped(a, np.expand_dims(_dummy(a), axis).shape)


@implements(np.squeeze)
def squeeze(a: Array, axis: Axes = None) -> Array:
    return _in_shape(a, np.squeeze(_dummy(a), axis).shape)


def _at_least(function: Function) -> None:
    """Register `np.atleast_1d`, `np.atleast_2d` or `np.atleast_3d` as a reshape."""

    @implements(function)
    def at_least(*values: ArrayLike) -> Array | tuple[Array, ...]:
        results = tuple(_in_shape(a, function(_dummy(a)).shape) for a in arrays(*values))
        return results[0] if len(results) == 1 else results


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _at_least(_function)


@view_op
def transposed(a: Array, axes: tuple[int, ...]) -> Array:
    return a.transpose(axes)


transposed.vjp(lambda g, out, a, axes: g.transpose([axes.index(i) for i in range(len(axes))]))


@implements(np.transpose)
def transpose(a: Array, axes: Shape | None = None) -> Array:
    if type(a) is Scalar and not axes:
        return a
    if axes is None:
        return transposed(a, tuple(reversed(range(a.ndim))))
    return transposed(a, normalize_axis_tuple(axes, a.ndim))


@implements(np.swapaxes)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    axes = list(range(a.ndim))
    i, j = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[i], axes[j] = j, i
    return transposed(a, tuple(axes))


@implements(np.moveaxis)
def moveaxis(a: Array, source: Shape, destination: Shape) -> Array:
    # An array whose axis i has length i shows where each axis ends up.
    return transpose(a, np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


@implements(np.rollaxis)
def rollaxis(a: Array, axis: int, start: int = 0) -> Array:
    return transposed(a, np.rollaxis(np.empty(range(a.ndim)), axis, start).shape)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Array) -> Array:
    return swapaxes(x, -1, -2)


@view_op
def broadcast(a: Array, shape: Shape) -> Array:
    return np.broadcast_to(a, shape)


broadcast.vjp(lambda g, out, a, shape: g)  # the engine sums it back


@implements(np.broadcast_to)
def broadcast_to(array: Array, shape: Shape) -> Array:
    return broadcast(array, _as_shape(shape))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: ArrayLike) -> tuple[Array, ...]:
    items = arrays(*args)
    shape = np.broadcast_shapes(*[a.shape for a in items])
    return tuple(a if a.shape == shape else broadcast(a, shape) for a in items)


@implements(np.meshgrid)
def meshgrid(
    *xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: Literal["xy", "ij"] = "xy"
) -> tuple[Array, ...]:
    items = arrays(*xi)
    templates = np.meshgrid(*map(_dummy, items), sparse=True, indexing=indexing)
    grids = [a.reshape(template.shape) for a, template in zip(items, templates, strict=True)]
    return tuple(a.copy() if copy else a for a in (grids if sparse else broadcast_arrays(*grids)))


@view_op
def flipped(a: Array, axes: tuple[int, ...]) -> Array:
    return a[tuple(slice(None, None, -1 if i in axes else 1) for i in range(a.ndim))]


flipped.vjp(lambda g, out, a, axes: flipped(g, axes))


@implements(np.flip)
def flip(m: Array, axis: Axes = None) -> Array:
    return flipped(m, normalize_axis_tuple(range(m.ndim) if axis is None else axis, m.ndim))


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def rot90(m: Array, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        m = swapaxes(flip(m, second), first, second)
    return m[...]


def _main_diagonal(a: Array, writeable: bool) -> Array:
    """Return a view of each square matrix's diagonal. `einsum` needs a `writeable` one."""
    view = np.diagonal(a, 0, -2, -1)
    if writeable and isinstance(a, np.ndarray):
        view.flags.writeable = a.flags.writeable
    return view


main_diagonal = ViewOp.of(_main_diagonal, selects=True)


@main_diagonal.vjp
def _(g: Array, out: Array, a: Array, writeable: bool) -> IndexPatch:
    steps = devices.module_of(a).arange(a.shape[-1])
    return IndexPatch(a.shape, (..., steps, steps), g)


@implements(np.diagonal)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    a = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    n = min(a.shape[-2:])
    return main_diagonal(a[..., :n, :n], False)


@implements(np.diagflat)
def diagflat(v: Array, k: int = 0) -> Array:
    n = v.size + abs(k)
    start = k if k >= 0 else -k * n
    places = np.s_[start : start + v.size * (n + 1) : n + 1]  # in the flattened matrix
    return replace(np.zeros_like(raw(v), shape=n * n), places, v.ravel()).reshape(n, n)


@implements(np.diag)
def diag(v: Array, k: int = 0) -> Array:
    if v.ndim not in (1, 2):
        raise ValueError(f"np.diag takes a vector or a matrix, not shape {v.shape}")
    return diagflat(v, k) if v.ndim == 1 else diagonal(v, k)


@view_op
def windows(a: Array, size: int, axis: int) -> Array:
    return sliding_window_view(a, size, axis)


@windows.vjp
def _(g: Array, out: Array, a: Array, size: int, axis: int) -> Array:
    """Entry j of window i is a[i + j], so add g[i, j] there. Loop over the shorter of i and j."""
    g = g if size <= g.shape[axis] else g.swapaxes(axis, -1)
    total = np.zeros_like(g, shape=a.shape)
    for j in range(g.shape[-1]):
        total[along(axis, a.ndim, slice(j, j + g.shape[axis]))] += g[..., j]
    return total


@implements(sliding_window_view)
def window_view(x: Array, window_shape: Shape, axis: Axes = None) -> Array:
    sliding_window_view(_dummy(x), window_shape, axis)  # NumPy checks the arguments
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    for size, i in zip(_as_shape(window_shape), axes, strict=True):
        x = windows(x, size, i)
    return x


@primitive
def rolled(a: Array, shift: tuple[int, ...], axis: Axes) -> Array:
    return np.roll(a, shift if len(shift) > 1 else shift[0], axis)


rolled.vjp(lambda g, out, a, shift, axis: rolled(g, tuple(-n for n in shift), axis))


@implements(np.roll)
def roll(a: Array, shift: Shape, axis: Axes = None) -> Array:
    return array_if_0d(rolled(a, _as_shape(shift), axis))


@implements(np.tile)
def tile(A: Array, reps: Shape) -> Array:
    """Put a new axis before each old one, broadcast it to `reps`, and merge the two."""
    reps = _as_shape(reps)
    shape = (1,) * (len(reps) - A.ndim) + A.shape
    pairs = list(zip((1,) * (A.ndim - len(reps)) + reps, shape, strict=True))
    spaced = A.reshape([size for n in shape for size in (1, n)])
    stretched = broadcast(spaced, tuple(size for pair in pairs for size in pair))
    return stretched.copy().reshape([count * n for count, n in pairs])


@implements(np.repeat)
def repeat(a: Array, repeats: ArrayLike, axis: int | None = None) -> Array:
    if axis is None or a.ndim == 0:
        a, axis = a.ravel(), 0
    axis = normalize_axis_index(axis, a.ndim)
    before, n, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if not isinstance(repeats, int):  # each entry has its own count
        counts = repeats if isinstance(repeats, list) else devices.asarray(raw(repeats), "cpu")
        return np.take(a, np.repeat(np.arange(n), counts), axis)
    stretched = broadcast(np.expand_dims(a, axis + 1), (*before, n, repeats, *after))
    return stretched.copy().reshape((*before, n * repeats, *after))


@primitive
def padded(a: Array, widths: list[list[int]], constant_values: ArrayLike) -> Array:
    return np.pad(a, widths, constant_values=constant_values)


@padded.vjp
def _(g: Array, out: Array, a: Array, widths: list[list[int]], constant_values: ArrayLike) -> Array:
    return g[tuple(slice(w[0], w[0] + n) for w, n in zip(widths, a.shape, strict=True))]


@implements(np.pad)
def pad(
    array: Array,
    pad_width: ArrayLike,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: ArrayLike = 0,
) -> Array:
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    if not np.any(widths):
        return array.copy()
    if mode == "constant":
        return padded(array, widths, constant_values=constant_values)
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise unsupported("np.pad", f"mode={mode!r}")
    for axis, width in enumerate(widths):
        if any(width):  # these modes copy entries, so padding the positions shows which
            array = np.take(array, np.pad(np.arange(array.shape[axis]), width, mode), axis)
    return array
