"""Batching rules: how each NumPy function acts on all the rows of a batch in one call.

A rule is `rule(batch, function, *args, **kwargs)`. It returns NotImplemented for arguments that it
does not cover, and the function is then called row by row. `rows` is the array inside a tracer of
shape s, and has shape (batch size, *s). It may itself be a tracer of a lower level.
"""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad.arrays import devices, indices, kinds
from minigrad.arrays.batched import RULES, Batch, Batched, batches_of, call
from minigrad.arrays.types import Array, Axes, Function, Index, Raw, Shape

ALL = slice(None)


def rule(*functions: Function) -> Callable[[Function], Function]:
    """Decorator: register the batching rule of these functions."""

    def register(batched: Function) -> Function:
        RULES.update(dict.fromkeys(functions, batched))
        return batched

    return register


def on_rows(*functions: Function) -> Callable[[Function], Function]:
    """Decorator for a simpler rule, `batched(function, rows, *options)`, which returns rows.

    It suits a function of one array and some options. It is used if only that array is batched.
    """

    def register(batched: Function) -> Function:
        @rule(*functions)
        def checked(batch: Batch, function: Function, *args: Any, **kwargs: Any) -> Any:
            if not args or not batch.holds(args[0]) or kwargs.get("out") is not None:
                return NotImplemented
            if any(map(batch.holds, kinds.wrappers([args[1:], *kwargs.values()]))):
                return NotImplemented
            try:
                return _hidden(batch, batched(function, args[0]._array, *args[1:], **kwargs))
            except TypeError:  # an option that the rule lacks. If it is wrong, the loop raises
                return NotImplemented

        return batched

    return register


def _hidden(batch: Batch, result: Any) -> Any:
    """Wrap an array of rows, or each in a tuple, as a tracer."""
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(_hidden(batch, part) for part in result)
    return result if result is None or result is NotImplemented else Batched(result, batch)


def _ndim(x: Any) -> int:
    return x.ndim if hasattr(x, "ndim") else 0 if isinstance(x, float | int) else np.ndim(x)


def _shifted(axis: Axes, rows: Array) -> Any:
    """Translate axis numbers of one row into those of `rows`. None means all of a row's axes."""
    if axis is None:
        return tuple(range(1, rows.ndim))
    if isinstance(axis, int | np.integer):
        return normalize_axis_index(axis, rows.ndim - 1) + 1
    return tuple(i + 1 for i in normalize_axis_tuple(axis, rows.ndim - 1))


def _sizes(shape: Shape) -> tuple[int, ...]:
    return (shape,) if isinstance(shape, int | np.integer) else tuple(shape)


def _flat(rows: Array) -> Array:
    """Flatten each row: from (batch size, *s) to (batch size, prod(s))."""
    return rows.reshape(len(rows), math.prod(rows.shape[1:]))


# ------------------------------------------------------------------------------------ elementwise


@rule(np.ufunc, np.where, np.clip, np.isclose)
def _elementwise(batch: Batch, function: Function, *args: Any, **kwargs: Any) -> Any:
    if getattr(function, "signature", None) or (function is np.where and len(args) == 1):
        return NotImplemented
    out = kwargs.get("out")
    if isinstance(out, tuple):
        return NotImplemented
    if out is not None:
        batch.writable(out)
    ndim = max(map(_ndim, (*args, *[kwargs[name] for name in kwargs if name != "dtype"])))
    options = {name: batch.aligned(value, ndim) for name, value in kwargs.items()}
    result = function(*[batch.aligned(x, ndim) for x in args], **options)
    return _hidden(batch, result) if out is None else out


@on_rows(
    devices.move,
    np.astype,
    np.round,
    np.around,
    np.real,
    np.imag,
    np.angle,
    np.sinc,
    np.nan_to_num,
    np.isposinf,
    np.isneginf,
)
def _entry_by_entry(function: Function, rows: Raw, *args: Any, **kwargs: Any) -> Array:
    return (
        rows.astype(*args, **kwargs) if function is np.astype else function(rows, *args, **kwargs)
    )


@on_rows(np.copy)
def _copy(function: Function, rows: Raw, order: str = "K") -> Array:
    return rows.copy("C" if order == "C" else "K")


@rule(np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj)
def _without_values(batch: Batch, function: Function, *args: Any, **kwargs: Any) -> Any:
    """These functions read only shapes and dtypes, so a dummy of one row's shape will do."""
    blanks = [np.broadcast_to(x.dtype.type(0), x.shape) if batch.holds(x) else x for x in args]
    return function(*blanks, **kwargs)


@rule(np.empty_like, np.zeros_like, np.ones_like)
def _new(batch: Batch, function: Function, like: Batched, *args: Any, **kwargs: Any) -> Array:
    if kwargs.get("shape") is not None:
        kwargs["shape"] = (batch.size, *_sizes(kwargs["shape"]))
    return Batched(function(like._array, *args, **kwargs), batch)


@rule(np.full_like)
def _full(
    batch: Batch, function: Function, a: Batched, fill_value: Any, *args: Any, **kwargs: Any
) -> Array:
    out = np.empty_like(a, *args, **kwargs)
    out[...] = fill_value
    return out


# ------------------------------------------------------------------------------------- along axes


@on_rows(np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min, np.amax, np.amin, np.ptp)
@on_rows(np.all, np.any, np.count_nonzero, np.median, np.flip)
@on_rows(np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd, np.nanmax, np.nanmin)
def _over_axes(function: Function, rows: Raw, axis: Axes = None, *args: Any, **kwargs: Any) -> Any:
    if rows.ndim == 1 and (axis is not None or function is np.flip):  # NumPy's special cases
        return NotImplemented
    return function(rows, _shifted(axis, rows), *args, **kwargs)


@on_rows(np.argmax, np.argmin, np.cumsum, np.cumprod)
def _along_flat(function: Function, rows: Raw, axis: Axes = None, *args: Any, **kwargs: Any) -> Any:
    if axis is not None:
        return _over_axes(function, rows, axis, *args, **kwargs)
    return NotImplemented if kwargs.get("keepdims") else function(_flat(rows), 1, *args, **kwargs)


@on_rows(np.sort, np.argsort)
def _along_last(function: Function, rows: Raw, axis: Axes = -1, *args: Any, **kwargs: Any) -> Any:
    return _along_flat(function, rows, axis, *args, **kwargs)


@on_rows(np.ufunc.reduce, np.ufunc.accumulate)
def _along_first(function: Function, rows: Raw, axis: Axes = 0, *args: Any, **kwargs: Any) -> Any:
    return _over_axes(function, rows, axis, *args, **kwargs)


@on_rows(np.roll)
def _roll(function: Function, rows: Raw, shift: Shape, axis: Axes = None) -> object:
    if axis is None:
        return function(_flat(rows), shift, 1).reshape(rows.shape)
    return function(rows, shift, tuple(_shifted(i, rows) for i in _sizes(axis)))


@on_rows(np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft)
def _fourier(
    function: Function, rows: Raw, n: int | None = None, axis: int = -1, norm: str | None = None
) -> object:
    return function(rows, n, _shifted(axis, rows), norm)


@on_rows(np.pad)
def _pad(function: Function, rows: Raw, pad_width: Shape, *args: Any, **kwargs: Any) -> Any:
    if any(map(_ndim, kwargs.values())) or any(map(callable, (*args, *kwargs.values()))):
        return NotImplemented
    widths = np.broadcast_to(pad_width, (rows.ndim - 1, 2)).tolist()
    return function(rows, [[0, 0], *widths], *args, **kwargs)


@rule(np.concatenate, np.stack)
def _join(
    batch: Batch, function: Function, arrays: Sequence[Array], axis: int | None = 0, **kwargs: Any
) -> Any:
    if axis is None or kwargs.get("out") is not None:
        return NotImplemented
    parts = [batch.rows(x) for x in arrays]
    axis = normalize_axis_index(axis, parts[0].ndim - (function is not np.stack)) + 1
    return Batched(function(parts, axis, **kwargs), batch)


# ------------------------------------------------------------------------------------------ views


@on_rows(np.reshape)
def _reshape(function: Function, rows: Raw, shape: Shape, order: str = "C") -> Any:
    sizes = _sizes(shape)
    if order != "C":
        return NotImplemented
    if -1 in sizes and (known := -math.prod(sizes)) > 0:  # NumPy cannot infer it for 0 rows
        sizes = tuple(math.prod(rows.shape[1:]) // known if n == -1 else n for n in sizes)
    return rows.reshape((len(rows), *sizes))


@on_rows(np.ravel)
def _ravel(function: Function, rows: Raw, order: str = "C") -> Any:
    if order != "C":
        return NotImplemented
    flat = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    is_contiguous = flat.shape[1] == 1 or flat.strides[1] == flat.dtype.itemsize
    return flat if is_contiguous else flat.copy()  # `np.ravel` always gives contiguous memory


@on_rows(np.transpose)
def _transpose(function: Function, rows: Raw, axes: Axes = None) -> Array:
    return rows.transpose((0, *_shifted(axes, rows)[:: -1 if axes is None else 1]))


@on_rows(np.swapaxes)
def _swapaxes(function: Function, rows: Raw, axis1: int, axis2: int) -> Array:
    return rows.swapaxes(_shifted(axis1, rows), _shifted(axis2, rows))


@on_rows(np.diagonal)
def _diagonal(
    function: Function, rows: Raw, offset: int = 0, axis1: int = 0, axis2: int = 1
) -> object:
    return rows.diagonal(offset, _shifted(axis1, rows), _shifted(axis2, rows))


@on_rows(np.expand_dims)
def _expand_dims(function: Function, rows: Raw, axis: Shape) -> object:
    axes = normalize_axis_tuple(axis, rows.ndim - 1 + len(_sizes(axis)))
    return function(rows, tuple(i + 1 for i in axes))


@on_rows(np.squeeze)
def _squeeze(function: Function, rows: Raw, axis: Axes = None) -> Array:
    single = tuple(i for i in range(1, rows.ndim) if rows.shape[i] == 1)
    return rows.squeeze(single if axis is None else _shifted(axis, rows))


@on_rows(np.broadcast_to)
def _broadcast_to(function: Function, rows: Raw, shape: Shape) -> object:
    sizes = _sizes(shape)
    return function(rows[(ALL, *[None] * (len(sizes) + 1 - rows.ndim))], (len(rows), *sizes))


@on_rows(devices.as_strided)
def _as_strided(
    function: Function, rows: Raw, shape: Sequence[int], strides: Sequence[int]
) -> object:
    return function(rows, (len(rows), *shape), (rows.strides[0], *strides))


@rule(np.moveaxis, np.split, np.array_split, np.hsplit, np.vsplit)
def _by_numpys_own_code(batch: Batch, function: Function, *args: Any, **kwargs: Any) -> Any:
    """Run NumPy's own Python code on the tracer: it only indexes and transposes its argument."""
    return inspect.unwrap(function)(*args, **kwargs)


# --------------------------------------------------------------------------------------- indexing


on_rows(indices.check_bounds)(call)


def _rows_index(batch: Batch, a: Array, index: Index) -> tuple[Index, list[int] | None] | None:
    """Translate an index into one row of `a` into an index into all its rows.

    Return that index and the permutation of axes to apply to its result, which is None for a basic
    index. Return None alone for a mask that is 0-d or differs between rows.

    NumPy puts the broadcast shape of an index's arrays in their place if they are adjacent, and
    otherwise first. Here `arange(batch size)` is added as the first array, so that shape always
    comes first. The permutation moves it to where one row would have it.
    """
    given = index if isinstance(index, tuple) else (index,)
    if indices.is_basic(given):
        return (ALL, *given), None
    parts = indices.plain(given, lambda array: array)
    if any(indices.is_mask(p) and (batch.holds(p) or not _ndim(p)) for p in parts):
        return None
    picks = {i: p for i, p in enumerate(parts) if not (p is None or p is ... or type(p) is slice)}
    # The number of axes of the index arrays' broadcast shape.
    depth = max(1 if indices.is_mask(p) else _ndim(p) for p in picks.values())
    n_kept = a.ndim - sum(p.ndim if indices.is_mask(p) else 1 for p in picks.values())
    unnamed = n_kept - sum(type(p) is slice for p in parts)  # what `...` stands for
    together = max(picks) - min(picks) == len(picks) - 1
    before = sum(unnamed if p is ... else 1 for p in parts[: min(picks)]) if together else 0

    others = range(1 + depth, 1 + depth + n_kept + sum(p is None for p in parts))
    order = [0, *others[:before], *range(1, 1 + depth), *others[before:]]
    each_row = devices.module_of(a).arange(batch.size)
    return (each_row.reshape(-1, *[1] * depth), *[batch.aligned(p, depth) for p in parts]), order


@rule(operator.getitem)
def _getitem(batch: Batch, function: Function, a: Array, index: Index) -> Any:
    if (found := _rows_index(batch, a, index)) is None:
        return NotImplemented
    where, order = found
    rows = call(function, batch.rows(a), where)
    if order is not None:
        rows = rows.transpose(order)
    elif rows.ndim == 1 and ... not in where:  # one entry is a scalar, and not a view
        rows = rows.copy()
    return Batched(rows, batch)


@rule(operator.setitem, np.ufunc.at, indices.add_at, indices.add_into)
def _write(batch: Batch, function: Function, a: Array, index: Index, *values: Any) -> Any:
    """Assign or scatter-add, with the value's axes arranged to match the translated index."""
    rows, found = batch.writable(a), _rows_index(batch, a, index)
    if found is None or len(values) != 1:
        return NotImplemented
    (where, order), (value,) = found, values
    if _ndim(value) or batch.holds(value):
        value, ndim = batch.rows(value), rows[where].ndim if order is None else len(order)
        while value.ndim > ndim:  # NumPy lets a value have leading axes of length 1
            value = value.squeeze(1)
        value = value if value.ndim == ndim else value[(ALL, *[None] * (ndim - value.ndim))]
        value = value if order is None else value.transpose(np.argsort(order).tolist())
    (indices.add_into if function == np.add.at else function)(rows, where, value)


# --------------------------------------------------------------------------------- linear algebra


@rule(np.matmul)
def _matmul(
    batch: Batch, function: Function, a: Any, b: Any, out: Any = None, **kwargs: Any
) -> Any:
    if hasattr(a, "tocsr") and out is None:  # SciPy's sparse matrices, which NumPy would refuse
        return b @ a.T if b.ndim == 1 else (b.mT @ a.T).mT
    if kwargs or not (getattr(a, "ndim", 0) and getattr(b, "ndim", 0)):
        return NotImplemented
    if out is not None:
        out[...] = a @ b
        return out
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"matmul cannot multiply shapes {a.shape} and {b.shape}")
    if not batch.holds(b) and b.ndim <= 2:  # one large product is faster than many small ones
        rows = batch.rows(a)
        product = rows.reshape(math.prod(rows.shape[:-1]), a.shape[-1]) @ b
        return Batched(product.reshape(rows.shape[:-1] + b.shape[1:]), batch)
    if b.ndim == 1:
        return (a @ b[:, None])[..., 0]
    if a.ndim == 1:
        return (a[None] @ b)[..., 0, :]
    if not batch.holds(a) and a.ndim == 2 and b.shape[-1] == 1:
        return (b.mT @ a.T).mT
    finished = not batch.open and batches_of(a) == batches_of(b) == [batch]
    if finished and a.ndim == b.ndim == 2 and len(a) * b.shape[1] > 2 * (a.size + b.size):
        return Product(batch.rows(a), batch.rows(b), batch)
    left, right = (batch.aligned(x, max(a.ndim, b.ndim)) for x in (a, b))
    return Batched(left * right if a.shape[-1] == 1 else left @ right, batch)


class Product(Batched):
    """A lazy a @ b, for a of shape (batch size, m, k) and b of shape (batch size, k, n).

    In a backward pass this is usually each row's gradient for a shared weight, of which only the
    sum over the rows is wanted. `total` gives that by one (m, n) product, and never stores the
    array of shape (batch size, m, n). Any other use computes the whole array.
    """

    computed = False

    def __init__(self, a: Array, b: Array, batch: Batch):
        self.a, self.b, self.batch, self.level = a.copy(), b.copy(), batch, batch.level
        self.copied_view, self.is_array = None, True

    def __getattr__(self, name: str) -> Array:
        if name != "_array":
            raise AttributeError(name)
        self._array, self.computed = self.a @ self.b, True
        return self._array

    shape = property(lambda self: (self.a.shape[1], self.b.shape[2]))
    dtype = property(lambda self: np.result_type(self.a.dtype, self.b.dtype))

    def batches(self) -> list[Batch]:
        return [self.batch]

    def total(self) -> Array:
        if self.computed:
            return super().total()
        return _flat(self.a.swapaxes(0, 1)) @ self.b.reshape(-1, self.shape[1])


@on_rows(np.linalg.inv, np.linalg.det, np.linalg.slogdet, np.linalg.cholesky, np.linalg.qr)
@on_rows(np.linalg.eigh, np.linalg.eigvalsh, np.linalg.svd, np.tril, np.triu)
def _on_stacks(function: Function, rows: Raw, *args: Any, **kwargs: Any) -> Any:
    """These functions already treat leading axes as a stack of matrices."""
    return function(rows, *args, **kwargs) if rows.ndim > 2 else NotImplemented


@rule(np.linalg.solve)
def _solve(batch: Batch, function: Function, a: Array, b: Array) -> Any:
    if not (devices.is_array(a) and devices.is_array(b)) or a.ndim < 2 or b.ndim < 1:
        return NotImplemented
    if b.ndim == 1:
        return function(a, b[:, None])[..., 0]
    if not batch.holds(a) and a.ndim == b.ndim == 2:  # factorise once, for all the columns
        columns = batch.rows(b).swapaxes(0, 1)
        return Batched(function(a, _flat(columns)).reshape(columns.shape).swapaxes(0, 1), batch)
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # CuPy would not broadcast them
    a, b = (batch.rows(np.broadcast_to(x, stack + x.shape[-2:])) for x in (a, b))
    return Batched(function(a, b), batch)
