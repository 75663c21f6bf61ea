"""Reading parts of a tensor, and its transpose: adding parts into an array of zeros."""

import operator
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minigrad.arrays import Array
from minigrad.core import Patch, Tensor, implements, primitive, raw
from minigrad.guards import safety
from minigrad.ops.operands import along, arrays, module_of, operand

_BASIC = (int, slice, np.integer, type(None), type(Ellipsis))


def plain_index(index: Any) -> tuple[Any, ...]:
    """An index as a tuple that holds no tensor, and no array or list that could change later."""
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(part if isinstance(part, _BASIC) else _index_array(part) for part in parts)


def _index_array(part: Any) -> Array:
    if isinstance(part, list):
        array = np.array(part)
        return array if array.size else array.astype(np.intp)
    return safety.frozen(raw(part))


@primitive(selects=True)
def index(a: Array, where: tuple[Any, ...]) -> Array:
    return a[where]


@implements(operator.getitem)
def getitem(x: Tensor, where: Any) -> Array:
    """`x[where]`, for any index. An entry that is read twice gets both gradients."""
    return index(x, (where,) if type(where) is int else plain_index(where))


class IndexPatch(Patch):
    """The gradient of `a[where]`: `values` at that place in an array of `shape`."""

    def __init__(self, shape: tuple[int, ...], where: tuple[Any, ...], values: Array):
        self.shape, self.where, self.values = shape, where, values

    @classmethod
    def assemble(cls, patches: list[Self]) -> Array:
        return scatter(patches[0].shape, [p.where for p in patches], *[p.values for p in patches])


index.vjp(lambda g, out, a, where: IndexPatch(a.shape, where, g))


@primitive
def scatter(shape: tuple[int, ...], places: list[tuple[Any, ...]], *pieces: Array) -> Array:
    """Zeros of `shape`, with each piece added at its place."""
    module = module_of(pieces[0])
    total = module.zeros(shape, pieces[0].dtype)
    for where, piece in zip(places, pieces, strict=True):
        if all(isinstance(part, _BASIC) for part in where):
            total[where] += piece
        else:  # `+=` would count a repeated index only once
            module.add.at(total, where, piece)
    return total


@scatter.vjps
def _(g: Array, out: Array, wanted: Any, shape: Any, places: Any, *pieces: Array) -> Any:
    return {position: g[places[position - 2]] for position in wanted}


def replace(x: Any, index: Any, values: Any) -> Array:
    """A copy of `x` after `x[index] = values`, differentiable in both `x` and `values`.

    Write slices with `np.s_`, as in `replace(x, np.s_[:, 0], 1.0)`. If an index is repeated, only
    the value that ends up there gets a gradient: the last on the CPU, any one of them on the GPU.
    """
    x, values = arrays(x, values)
    if x.dtype.kind != "f" and isinstance(values, Tensor) and values.requires_grad:
        raise TypeError(f"an array of {x.dtype} would lose the gradient: use x.astype(float)")
    # Make the same assignment on the entries' positions, to learn where each result comes from.
    positions = module_of(x).arange(x.size + values.size)
    source = positions[: x.size].reshape(x.shape)
    source[plain_index(index)] = positions[x.size :].reshape(values.shape)
    return np.concatenate([x.ravel(), values.astype(x.dtype, copy=False).ravel()])[source]


@implements(np.take)
def take(a: Array, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Array:
    if axis is None:
        a, axis = a.ravel(), 0
    length = a.shape[normalize_axis_index(axis, a.ndim)]
    indices = module_of(a).asarray(raw(indices))
    if indices.size == 0 or indices.dtype == bool:  # here booleans are 0 and 1, not a mask
        indices = indices.astype(np.intp)
    if mode == "wrap":
        indices = indices % length
    elif mode == "clip":
        indices = np.clip(indices, 0, length - 1)
    elif mode != "raise":
        raise ValueError(f'mode must be "raise", "wrap" or "clip", not {mode!r}')
    return a[along(axis, a.ndim, indices)]


@implements(np.take_along_axis)
def take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Array:
    if axis is None:
        arr, axis = arr.ravel(), 0
    if indices.ndim != arr.ndim or indices.dtype.kind not in "iu":
        raise ValueError(f"take_along_axis needs integer indices with {arr.ndim} axes")
    grid = [
        module_of(arr).arange(n).reshape((n,) + (1,) * (arr.ndim - 1 - i))
        for i, n in enumerate(arr.shape)
    ]
    grid[normalize_axis_index(axis, arr.ndim)] = raw(indices)
    return arr[tuple(grid)]


@implements(np.compress)
def compress(condition: Any, a: Array, axis: int | None = None) -> Array:
    return take(a, np.flatnonzero(operand(condition, a)), axis)


@implements(np.delete)
def delete(arr: Array, obj: Any, axis: int | None = None) -> Array:
    return take(arr, np.delete(module_of(arr).arange(np.size(arr, axis)), raw(obj)), axis)


def _diagonal_index(like: Array, rows: int, columns: int, offset: int) -> tuple[Array, Array]:
    row, column = max(-offset, 0), max(offset, 0)
    steps = module_of(like).arange(max(min(rows - row, columns - column), 0))
    return steps + row, steps + column


@implements(np.diagonal)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    a = np.moveaxis(a, (axis1, axis2), (-2, -1))
    return a[(..., *_diagonal_index(a, a.shape[-2], a.shape[-1], offset))]


@implements(np.diagflat)
def diagflat(v: Array, k: int = 0) -> Array:
    n = v.size + abs(k)
    return scatter((n, n), [_diagonal_index(v, n, n, k)], v.ravel())


@implements(np.diag)
def diag(v: Array, k: int = 0) -> Array:
    if v.ndim not in (1, 2):
        raise ValueError(f"np.diag takes a vector or a matrix, not shape {v.shape}")
    return diagflat(v, k) if v.ndim == 1 else diagonal(v, k)
