"""Indexing. The gradient of `a[where]` is an array of zeros with `g` added at `where`."""

import operator
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from minigrad.arrays import Array, Index, kinds
from minigrad.arrays import indices as raw_indices
from minigrad.arrays.devices import asarray, device_of, module_of, operand
from minigrad.core import Patch, Tensor, implements, raw
from minigrad.guards.memory import frozen
from minigrad.guards.views import ViewOp
from minigrad.guards.writes import accumulation, write
from minigrad.ops.helpers import along, arrays

Part = TypeVar("Part", bound=Array)


def _part(a: Array, where: raw_indices.Plain) -> Array:
    """Return `a[where]` for a raw array, as a view exactly when NumPy would give one."""
    part = raw_indices.pick(a, where)
    if type(a) is not np.ndarray and not part.ndim and not any(p is ... for p in where):
        return part.copy()  # NumPy gives a scalar here, where CuPy gives a view
    return part


index = ViewOp(_part, selects=True)
index.name = "index"


@implements(operator.getitem)
def getitem(x: Array, where: Index) -> Array:
    """Return `x[where]`, for any index. An entry read twice gets the sum of both gradients."""
    if type(where) is int:
        where = (where,)
    elif type(where) is slice:
        where = (raw_indices.with_fixed_bounds(where),)
    else:
        raw_indices.check(x, where := raw_indices.plain(where, frozen))
    part: Array = index(x, where)
    return part


def gather(x: Part, where: Index) -> Part:
    """Return `x[where]` without checking the bounds, which would make the host wait for a GPU."""
    part: Part = index(x, raw_indices.plain(where, frozen))
    return part


class IndexPatch(Patch):
    """The gradient of `a[where]`, kept sparse: `values` at `where`, in zeros of `shape`.

    The engine adds it into the gradient so far, so that a loop over slices needs only one array.
    """

    def __init__(self, shape: tuple[int, ...], where: raw_indices.Plain, values: Array):
        self.shape, self.where, self.values = shape, where, values

    def add_to(self, total: Array | None) -> Array:
        """Add the values into `total`, or into new zeros if it is None, and return the sum."""
        if total is None:
            total = np.zeros_like(self.values, shape=self.shape or 1, order="C")
            total = total if self.shape else total.reshape(())  # CuPy ignores shape=()
        if isinstance(total, Tensor):  # the backward pass is itself being recorded
            write(accumulation, total, self.where, self.values)
            return total
        if isinstance(self.values, kinds.Tracer) or not raw_indices.is_basic(self.where):
            total = kinds.able_to_hold(total, self.values, self.where)
        elif type(total) is np.ndarray:
            total[self.where] += self.values
            return total
        raw_indices.add_into(total, self.where, self.values)
        return total


index.vjp(lambda g, out, a, where: IndexPatch(a.shape, where, g))


def replace(x: ArrayLike, index: Index, values: ArrayLike) -> Array:
    """Return a copy of `x` after `x[index] = values`, differentiable in both `x` and `values`.

    Write slices with `np.s_`, as in `replace(x, np.s_[:, 0], 1.0)`. If an index is repeated, only
    the value that ends up there gets a gradient: the last on the CPU, any one of them on the GPU.
    """
    old, new = arrays(x, values)
    result = old.copy()
    if not isinstance(result, Tensor):
        result = kinds.able_to_hold(result, raw(new), index)
    if isinstance(new, Tensor) and not isinstance(result, Tensor):
        result = Tensor(result)
    result[index] = new
    return result


@implements(np.take)
def take(a: Array, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Array:
    if axis is None:
        a, axis = a.ravel(), 0
    axis = normalize_axis_index(axis, a.ndim)
    length = a.shape[axis]
    # Indices that are on the host stay there, so that checking them needs no wait for the GPU.
    indices = asarray(raw(indices), device_of(indices))
    if indices.size == 0 or indices.dtype == bool:  # here booleans are 0 and 1, not a mask
        indices = indices.astype(np.intp)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f'mode must be "raise", "wrap" or "clip", not {mode!r}')
    if mode == "raise" or not length:
        raw_indices.check_along(a, indices, axis)
    elif mode == "wrap":
        indices = indices % length
    else:
        indices = np.clip(indices, 0, length - 1)
    part = gather(a, along(axis, a.ndim, asarray(indices, device_of(a))))
    return part.copy() if axis else part  # in C order, as NumPy's


@implements(np.take_along_axis)
def take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Array:
    if axis is None:
        arr, axis = arr.ravel(), 0
    if indices.ndim != arr.ndim or indices.dtype.kind not in "iu":
        raise ValueError(f"take_along_axis needs integer indices with {arr.ndim} axes")
    raw_indices.check_along(arr, raw(indices), normalize_axis_index(axis, arr.ndim))
    return gather_along_axis(arr, indices, axis)


def gather_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Array:
    """`take_along_axis`, for indices that are known to be in bounds, such as those of `argsort`."""
    if axis is None:
        arr, axis = arr.ravel(), 0
    grid = [
        module_of(arr).arange(n).reshape((n,) + (1,) * (arr.ndim - 1 - i))
        for i, n in enumerate(arr.shape)
    ]
    grid[normalize_axis_index(axis, arr.ndim)] = raw(indices)
    return gather(arr, tuple(grid))


@implements(np.compress)
def compress(condition: Any, a: Array, axis: int | None = None) -> Array:
    return take(a, np.flatnonzero(operand(condition, a)), axis)


@implements(np.delete)
def delete(arr: Array, obj: Any, axis: int | None = None) -> Array:
    positions = module_of(arr).arange(np.size(arr, axis))
    raw_indices.check(positions, raw_indices.plain((obj,), frozen))
    return take(arr, np.delete(positions, raw(obj)), axis)
