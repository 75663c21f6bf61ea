"""New tensors: constants, arrays to be filled, and copies in another dtype or on another device."""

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


def tensor(
    values: ArrayLike,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return a new tensor that holds a copy of `values`. Without `dtype`, NumPy chooses it."""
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
    """Return a tensor filled with `value`."""
    return Tensor(devices.array_module(device).full(devices.checked_shape(shape), value, dtype))


def zeros(shape: Shape, dtype: DTypeLike = np.float32, device: str | None = None) -> Tensor:
    """Return a tensor of zeros."""
    return full(shape, 0, dtype, device)


def ones(shape: Shape, dtype: DTypeLike = np.float32, device: str | None = None) -> Tensor:
    """Return a tensor of ones."""
    return full(shape, 1, dtype, device)


def fillable(array: Array) -> Array:
    """Wrap a new array in a tensor that can be filled with tracked values, in any order.

    An array of integers or booleans can hold no gradient, and is returned as it is.
    """
    if array.dtype.kind not in "fc":
        return array
    result = Tensor(array)
    memory.own(result)
    return result


def _shaped_like(function: Function, a: Tensor, *args: object, **options: object) -> Array:
    """Implement `np.zeros_like` and its relatives, with a result that is `fillable`."""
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
    """Return the implementation of a call such as `np.zeros(n, like=x)`, or None for any other.

    NumPy dispatches such a call to `x`, but leaves `x` out of the arguments.
    """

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


@primitive(elementwise=True)
def convert(a: Array, dtype: DTypeLike) -> Array:
    return a.astype(dtype)


convert.vjp(lambda g, out, a, dtype: g)  # the engine restores the dtype


@implements(np.astype)
def astype(x: Tensor, dtype: DTypeLike, copy: bool = True) -> Tensor:
    """A cast to integers or booleans is piecewise constant, so its result has no gradient."""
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
