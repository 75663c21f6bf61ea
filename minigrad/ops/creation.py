"""New tensors: constants, and arrays to be filled."""

import functools
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, Shape, devices, kinds
from minigrad.arrays.types import Function
from minigrad.core import Tensor, implements, primitive, raw
from minigrad.guards import memory
from minigrad.guards.custom import FALLBACKS
from minigrad.guards.views import array_if_0d

# ----------------------------------------------------------------------------------------- creation


def tensor(
    values: ArrayLike,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A new tensor holding a copy of `values`. Without `dtype`, NumPy's rules choose it."""
    if isinstance(values, Tensor) and values.requires_grad:
        raise TypeError("tensor() would lose the gradient: use .to(), .astype() or .detach()")
    array = devices.asarray(raw(values), device, dtype)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"a tensor holds numbers or booleans, not {array.dtype}")
    result = Tensor(array.copy())
    result.requires_grad = requires_grad
    return result


def full(
    shape: Shape, value: float, dtype: DTypeLike = np.float32, device: str | None = None
) -> Tensor:
    """A tensor filled with `value`."""
    return Tensor(devices.array_module(device).full(devices.checked_shape(shape), value, dtype))


def zeros(shape: Shape, dtype: DTypeLike = np.float32, device: str | None = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype, device)


def ones(shape: Shape, dtype: DTypeLike = np.float32, device: str | None = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype, device)


def fillable(array: Array) -> Array:
    """A new array as a tensor that may be read and written in any order, with tracked values too.

    One of integers or booleans can hold no gradient, and stays as it is.
    """
    if array.dtype.kind not in "fc":
        return array
    result = Tensor(array)
    memory.own(result)
    return result


def _shaped_like(function: Function, a: Tensor, *args: object, **options: object) -> Array:
    return fillable(function(raw(a), *args, **options))


for _function in (np.empty_like, np.zeros_like, np.ones_like):
    implements(_function)(functools.partial(_shaped_like, _function))


@implements(np.full_like)
def full_like(
    a: Tensor, fill_value: Any, dtype: DTypeLike | None = None, *, shape: Shape | None = None
) -> Array:
    result = np.empty_like(a, dtype, shape=shape)
    result[...] = fill_value
    return result


_TAKE_LIKE = (np.empty, np.zeros, np.ones, np.full, np.eye, np.identity, np.arange, np.tri)


def _made_like(function: Function, like: Tensor) -> Function | None:
    """`np.zeros(n, like=x)` and its kin, which NumPy hands to x without naming it."""

    def make(*args: object, **options: object) -> Array:
        array = getattr(devices.module_of(like), function.__name__)(*args, **options)
        return fillable(kinds.able_to_hold(array, raw(like)))

    def array(object: ArrayLike, dtype: DTypeLike | None = None, *, ndmin: int = 0) -> Array:
        values = devices.operand(object, like)
        if not isinstance(values, Tensor):
            values = devices.asarray(values, like.device, dtype)
        shape = (1,) * (ndmin - values.ndim) + values.shape
        result: Array = np.empty(shape, dtype or values.dtype, like=like)
        result[...] = values
        return result

    return make if function in _TAKE_LIKE else array if function is np.array else None


FALLBACKS.append(_made_like)


# -------------------------------------------------------------------------------------- conversions
# Copies of a tensor: as it is, in another dtype, or on another device.


@primitive(elementwise=True)
def convert(a: Array, dtype: DTypeLike) -> Array:
    return a.astype(dtype)


convert.vjp(lambda g, out, a, dtype: g)  # the engine restores the dtype


@implements(np.astype)
def astype(x: Tensor, dtype: DTypeLike, copy: bool = True) -> Tensor:
    """Rounding to integers or booleans is piecewise constant, so that result is not tracked."""
    if not copy and x.dtype == dtype:
        return x
    devices.check_cast(x, dtype)
    result = convert(Tensor(raw(x)) if np.dtype(dtype).kind in "biu" else x, dtype)
    return result if x._is_scalar else array_if_0d(result)


@primitive(elementwise=True)
def identity(a: Array, order: Literal["C", "F", "A", "K"]) -> Array:
    return np.copy(a, order)


identity.vjp(lambda g, out, a, order: g)
implements(np.copy)(lambda a, order="K": array_if_0d(identity(a, order)))


@primitive
def transfer(a: Array, device: str) -> Array:
    return devices.move(a, device)


transfer.vjp(lambda g, out, a, device: transfer(g, devices.device_of(a)))
implements(devices.move)(lambda x, device: x if x.device == device else transfer(x, device))
