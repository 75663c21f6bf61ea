"""Concatenating, stacking and splitting. A join's rule gives each input a slice of `g`."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, Index, devices
from minigrad.core import implements, is_tracked, primitive, raw
from minigrad.core.primitive import Gradients
from minigrad.functional.trees import leaves, with_leaves
from minigrad.ops.helpers import along
from minigrad.ops.helpers import arrays as as_arrays


@primitive
def joined(axis: int, *arrays: Array) -> Array:
    return devices.concatenate(arrays, axis)


@joined.vjps
def _(g: Array, out: Array, wanted: Collection[int], axis: int, *arrays: Array) -> Gradients:
    edges = [0, *itertools.accumulate(a.shape[axis] for a in arrays)]
    return {at: g[along(axis, g.ndim, slice(edges[at - 1], edges[at]))] for at in wanted}


@implements(np.concatenate)
def concatenate(
    arrays: Sequence[ArrayLike], axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> Array:
    items = as_arrays(*arrays)
    out = joined(0, *map(np.ravel, items)) if axis is None else joined(axis, *items)
    return out if dtype is None else out.astype(dtype, copy=False)


@primitive
def stacked(axis: int, *arrays: Array) -> Array:
    # For this many arrays, CuPy's `stack` would transfer a table of their addresses to the GPU.
    if len(arrays) > 8 and devices.device_of(arrays[0]) == "gpu":
        return devices.concatenate([np.expand_dims(a, axis) for a in arrays], axis)
    return np.stack(arrays, axis=axis)


@stacked.vjps
def _(g: Array, out: Array, wanted: Collection[int], axis: int, *arrays: Array) -> Gradients:
    before = (slice(None),) * (axis % g.ndim)
    return {at: g[(*before, at - 1)] for at in wanted}


@implements(np.stack)
def stack(arrays: Sequence[ArrayLike], axis: int = 0, *, dtype: DTypeLike | None = None) -> Array:
    out = stacked(axis, *as_arrays(*arrays))
    return out if dtype is None else out.astype(dtype, copy=False)


@implements(np.hstack)
def hstack(tup: Sequence[ArrayLike]) -> Array:
    items = [np.atleast_1d(a) for a in as_arrays(*tup)]
    return joined(0 if items[0].ndim == 1 else 1, *items)


@implements(np.vstack)
def vstack(tup: Sequence[ArrayLike]) -> Array:
    return joined(0, *map(np.atleast_2d, as_arrays(*tup)))


@implements(np.dstack)
def dstack(tup: Sequence[ArrayLike]) -> Array:
    return joined(2, *map(np.atleast_3d, as_arrays(*tup)))


@implements(np.column_stack)
def column_stack(tup: Sequence[ArrayLike]) -> Array:
    return joined(1, *[a.reshape(a.size, 1) if a.ndim < 2 else a for a in as_arrays(*tup)])


@implements(np.block)
def block(arrays: Sequence[ArrayLike]) -> Array:
    """The innermost lists are joined along the last axis, and outer ones along earlier axes."""
    depth, first = 0, arrays
    while isinstance(first, list):
        depth, first = depth + 1, first[0]
    items = as_arrays(*leaves(arrays))
    ndim = max(depth, *[a.ndim for a in items])

    def join(part: Any, axis: int) -> Array:
        if isinstance(part, list) != (axis < 0):
            raise ValueError("np.block needs lists that are all nested to the same depth")
        if axis == 0:
            return cast(Array, part.reshape((1,) * (ndim - part.ndim) + part.shape))
        return joined(axis, *[join(item, axis + 1) for item in part])

    return join(with_leaves(arrays, items), -depth)


@implements(np.append)
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    return concatenate([arr, values], axis)


@implements(np.insert)
def insert(arr: ArrayLike, obj: Index, values: ArrayLike, axis: int | None = None) -> Array:
    """Run `np.insert` on the entries' positions, and gather the entries from those positions."""
    arr, values = as_arrays(arr, values)
    if arr.dtype.kind != "f" and is_tracked(values):
        raise TypeError(f"an array of {arr.dtype} would lose the gradient: use .astype(float)")
    old, new = np.split(np.arange(arr.size + values.size), [arr.size])
    obj = obj if isinstance(obj, int | slice) else devices.asarray(raw(obj), "cpu")
    source = np.insert(old.reshape(arr.shape), obj, new.reshape(values.shape), axis)
    return np.take(concatenate([arr, values.astype(arr.dtype)], None), source)


@implements(np.array_split)
def array_split(ary: Array, indices_or_sections: ArrayLike, axis: int = 0) -> list[Array]:
    cuts = devices.asarray(raw(indices_or_sections), "cpu").tolist()
    if not isinstance(cuts, list):  # a number of sections: NumPy knows how long each is
        parts = np.array_split(np.empty(np.size(ary, axis), bool), cuts)
        cuts = itertools.accumulate(map(len, parts[:-1]))
    edges = itertools.pairwise([0, *cuts, None])
    return [ary[along(axis, ary.ndim, slice(start, stop))] for start, stop in edges]


@implements(np.split)
def split(ary: Array, indices_or_sections: ArrayLike, axis: int = 0) -> list[Array]:
    parts = array_split(ary, indices_or_sections, axis)
    length = ary.shape[normalize_axis_index(axis, ary.ndim)]
    if np.ndim(indices_or_sections) == 0 and length % len(parts):
        raise ValueError(f"cannot split {length} entries into {len(parts)} equal parts")
    return parts


@implements(np.hsplit)
def hsplit(ary: Array, indices_or_sections: ArrayLike) -> list[Array]:
    return split(ary, indices_or_sections, 1 if ary.ndim > 1 else 0)


implements(np.vsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 0))
implements(np.dsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))

if hasattr(np, "unstack"):  # new in NumPy 2.1
    implements(np.unstack)(lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)))
