"""Facts about NumPy's functions that the tape needs: which make views, which take `out=`, etc.

A function that is not listed is recorded as it is, and each replay copies its result into a buffer.
"""

import functools
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import Array, devices, indices, kinds
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.replay.program import assign


def _numpy(names: str) -> set[Function]:
    """Return the NumPy functions with these space-separated names, if this version has them."""
    return {getattr(np, name) for name in names.split() if hasattr(np, name)}


@kinds.dispatched
def reinterpret(a: Any, dtype: Any) -> Any:
    """`a.view(dtype)` as a function, so that the tape can intercept it."""
    return a.view(dtype)


# These look only at shapes and dtypes, so they need not be recorded.
ABOUT_SHAPES = _numpy("shape ndim size result_type can_cast iscomplexobj isrealobj")

# These may return a view of an argument, and never write to it.
VIEWS = {operator.getitem, reinterpret, devices.as_strided, devices.move} | _numpy(
    """reshape ravel transpose swapaxes moveaxis rollaxis matrix_transpose squeeze expand_dims
    atleast_1d atleast_2d atleast_3d broadcast_to diagonal diag flip flipud fliplr
    rot90 split array_split hsplit vsplit dsplit unstack real imag astype diff"""
)
VIEWS.add(np.lib.stride_tricks.sliding_window_view)

# A function may call these only to see whether they raise an error, so they are kept even if their
# results are unused.
MAY_FAIL = {np.linalg.cholesky, np.linalg.inv, np.linalg.solve}

_SHAPED_BY_VALUES = _numpy(
    """nonzero flatnonzero argwhere compress extract trim_zeros bincount unique unique_all
    unique_counts unique_inverse unique_values intersect1d union1d setdiff1d setxor1d roots"""
) | {np.linalg.lstsq}
_SHAPED_BY_LATER_ARGUMENTS = _numpy("repeat delete insert tile pad split array_split reshape")
_TAKE_OUT = {assign} | _numpy("sum prod max min amax amin all any concatenate")


def is_shaped_by_values(function: Function, args: Arguments, kwargs: Keywords) -> bool:
    """Whether the result's shape depends on an array's values, which fixed buffers rule out."""
    if function is operator.getitem:
        return any(part.dtype == bool for part in kinds.wrappers(args[1:]))
    if function in _SHAPED_BY_LATER_ARGUMENTS:
        return kinds.outermost([*args[1:], *kwargs.values()]) is not None
    return function in _SHAPED_BY_VALUES or (function is np.where and len(args) == 1)


def takes_out(function: Function, options: Keywords) -> bool:
    """Whether a call can write its whole result straight into a buffer."""
    if isinstance(function, np.ufunc):
        return function.nout == 1 and set(options) <= {"dtype"}
    refused = {"where", "dtype"} if function is np.concatenate else {"where"}
    return function in _TAKE_OUT and not refused & set(options)


def dtypes_of_operands(
    function: Function, values: Arguments, out: Array | None, asked: DTypeLike | None
) -> Any:
    """Return the dtype to which a call casts each argument, or None. `asked` is its `dtype=`."""
    if function is assign and out is not None:
        return [out.dtype]
    if function is np.where and len(values) == 3:
        return [np.dtype(bool), *[np.result_type(*values[1:])] * 2]
    if not isinstance(function, np.ufunc):
        return None
    kinds_of: Any = tuple(getattr(value, "dtype", type(value)) for value in values)
    dtypes = _loop(function, kinds_of, None if asked is None else np.dtype(asked))
    # A Python integer can be compared with any array of integers, but may not fit in its dtype.
    return dtypes if dtypes and all(d.kind == "f" or d == np.int64 for d in dtypes[:-1]) else None


@functools.lru_cache(maxsize=1024)
def _loop(
    ufunc: np.ufunc, operands: tuple[Any, ...], asked: np.dtype[Any] | None
) -> tuple[np.dtype[Any], ...] | None:
    """Return the input and output dtypes of the inner loop that a ufunc picks, or None."""
    signature: Any = (*[None] * ufunc.nin, *[asked] * ufunc.nout)
    try:
        return ufunc.resolve_dtypes((*operands, *[None] * ufunc.nout), signature=signature)
    except TypeError:
        return None


# Rewrites. Each expresses a NumPy function by simpler calls that write straight into a buffer, or
# returns NotImplemented to have the function recorded as it is.


def _assigned(out: Any, value: object) -> Any:
    """Record `out[...] = value`, and return `out`."""
    return out._apply(assign, (value,), {"out": out})


def _with_ellipsis(index: Any) -> indices.Plain | None:
    """Return a basic index with `...`, so that even one entry is a view. None for other indices."""
    where = index if type(index) is tuple else (index,)
    if not indices.is_basic(where):
        return None
    return where if any(part is ... for part in where) else (*where, ...)


def _setitem(a: Any, index: Any, value: Any) -> Any:
    """Rewrite `a[index] = value`, for a basic index, as a copy into a view of `a`."""
    where = _with_ellipsis(index)
    if where is None or not hasattr(a, "strided_view") or isinstance(value, list | tuple):
        return NotImplemented
    if a._is_scalar:
        raise TypeError("a scalar does not support item assignment")
    part = a[where]
    if np.ndim(value) > part.ndim:
        value = value.reshape(value.shape[value.ndim - part.ndim :])
    # `a[i] += b` ends by assigning a[i] to itself, which needs no call.
    if getattr(value, "strided_view", None) != part.strided_view:
        _assigned(part, value)
    return None


def _filled(value: object, a: Array, *args: object, **kwargs: object) -> Any:
    """Return a new array like `a`, filled with `value`."""
    return _assigned(np.empty_like(a, *args, **kwargs), value)  # type: ignore[call-overload]


def _broadcast_arrays(*args: Any) -> tuple[Array, ...]:
    shape = np.broadcast_shapes(*map(np.shape, args))
    return tuple(np.broadcast_to(a, shape) for a in args)


def _power(a: Any, b: Any, **options: Any) -> Any:
    """Rewrite a**2 and a**0.5 as `square` and `sqrt`, which are much faster than `np.power`."""
    if type(b) not in (int, float) or b not in (2, 0.5) or a.dtype.kind != "f":
        return NotImplemented
    return (np.square if b == 2 else np.sqrt)(a, **options)


def _mean(a: Array, axis: Any = None, *args: object, **options: Any) -> Any:
    if args or set(options) - {"keepdims"} or a.dtype not in (np.float32, np.float64) or not a.size:
        return NotImplemented
    total = a.sum(axis, **options)
    return total / (a.size // total.size)


def _stack(arrays: Any, axis: int = 0, **options: object) -> Any:
    if options or not all(map(devices.is_array, arrays)) or len({a.shape for a in arrays}) > 1:
        return NotImplemented
    where = (*[slice(None)] * range(arrays[0].ndim + 1)[axis], None, ...)
    return devices.concatenate([a[where] for a in arrays], axis)


def _clip(a: Any, low: Any = None, high: Any = None, **options: Any) -> Any:
    if set(options) - {"out"} or low is None or high is None or np.result_type(a).kind != "f":
        return NotImplemented
    return np.minimum(np.maximum(a, low), high, **options)


REWRITES: dict[Function, Function] = {
    operator.setitem: _setitem,
    np.zeros_like: functools.partial(_filled, 0),
    np.ones_like: functools.partial(_filled, 1),
    np.full_like: lambda a, fill_value, *args, **kwargs: _filled(fill_value, a, *args, **kwargs),
    np.copy: lambda a, order="K": _filled(a, a, order=order),
    np.astype: lambda a, dtype, copy=True: (
        _filled(a, a, dtype) if copy or a.dtype != dtype else NotImplemented
    ),
    np.broadcast_arrays: _broadcast_arrays,
    np.power: _power,
    np.mean: _mean,
    np.stack: _stack,
    np.clip: _clip,
}
