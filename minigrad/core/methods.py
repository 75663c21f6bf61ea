"""What makes a tensor feel like an array: operators, methods and NumPy's dispatch protocols.

Nothing here knows a derivative. Each operator and method forwards to the op that is registered
for the NumPy function of the same meaning.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import dispatch
from minigrad.core.dispatch import IMPLEMENTATIONS

Method = Callable[..., Array]
_SEQUENCES = (list, tuple)


def _method(function: Any) -> Method:
    def method(self: Any, *args: Any, **kwargs: Any) -> Array:
        return dispatch.call(function, (self, *args), kwargs)

    method.__doc__ = f"The same as `np.{function.__name__}`."
    return method


def _unary(ufunc: Any) -> Method:
    return lambda self: IMPLEMENTATIONS[ufunc](self)


def _operator(ufunc: Any) -> Method:
    def method(self: Any, other: Any) -> Array:
        if type(other) in _SEQUENCES:
            other = IMPLEMENTATIONS[np.asarray](other, like=self)
        return IMPLEMENTATIONS[ufunc](self, other)

    return method


def _reflected(ufunc: Any) -> Method:
    def method(self: Any, other: Any) -> Array:
        if type(other) in _SEQUENCES:
            other = IMPLEMENTATIONS[np.asarray](other, like=self)
        return IMPLEMENTATIONS[ufunc](other, self)

    return method


def _in_place(ufunc: Any) -> Method:
    def method(self: Any, other: Any) -> Array:
        return IMPLEMENTATIONS[operator.iadd](ufunc, self, other)

    return method


class ArrayMethods:
    """The array-like half of `Tensor`."""

    __slots__ = ()
    data: Array

    @property
    def requires_grad(self) -> bool:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.data.shape
        return shape

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return len(self.data.shape)

    @property
    def size(self) -> int:
        return int(self.data.size)

    @property
    def device(self) -> str:
        return devices.device_of(self.data)

    # Reading values out.

    def numpy(self) -> Array:
        """A NumPy copy of the values, on the host and outside the graph."""
        return np.array(devices.asarray(self.data, "cpu"))

    def item(self) -> Any:
        """The only entry, as a Python number."""
        return self.data.item()

    def tolist(self) -> Any:
        return self.data.tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.requires_grad:
            raise TypeError(
                "converting a tracked tensor to a NumPy array would lose its gradient: use "
                "np.stack to combine tensors, or .numpy() to take the values on purpose"
            )
        if self.device == "gpu":
            raise TypeError("this tensor is on the gpu: use .numpy() to copy it to the host")
        return np.asarray(self.data, dtype=dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self.data)

    def __int__(self) -> int:
        return int(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __index__(self) -> int:
        return operator.index(devices.asarray(self.data, "cpu"))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        parts = [np.array2string(self.numpy(), separator=", ", prefix="tensor(")]
        if self.dtype != np.float64:
            parts.append(f"dtype={self.dtype}")
        if self.device == "gpu":
            parts.append('device="gpu"')
        if self.requires_grad:
            parts.append("requires_grad=True")
        return f"tensor({', '.join(parts)})"

    # NumPy's protocols.

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        function = IMPLEMENTATIONS.get(ufunc)
        if function is None or kwargs or method != "__call__":
            return IMPLEMENTATIONS[np.ufunc](ufunc, method, inputs, kwargs)
        if type(inputs[0]) in _SEQUENCES or type(inputs[-1]) in _SEQUENCES:
            return function(*[IMPLEMENTATIONS[np.asarray](x, like=self) for x in inputs])
        return function(*inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch.call(function, args, kwargs)

    # Indexing and shapes.

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __getitem__(self, index: Any) -> Array:
        return IMPLEMENTATIONS[operator.getitem](self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        IMPLEMENTATIONS[operator.setitem](self, index, value)

    def reshape(self, *shape: Any, order: str = "C") -> Array:
        return IMPLEMENTATIONS[np.reshape](self, shape[0] if len(shape) == 1 else shape, order)

    def flatten(self, order: str = "C") -> Array:
        return self.ravel(order).copy()

    def transpose(self, *axes: Any) -> Array:
        return IMPLEMENTATIONS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Array:
        return self.transpose()

    @property
    def mT(self) -> Array:
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Array:
        return self

    def to(self, device: str) -> Array:
        """The tensor on `device`, "cpu" or "gpu". Gradients flow back across the move."""
        return IMPLEMENTATIONS[devices.asarray](self, device)

    def astype(self, dtype: Any, copy: bool = True) -> Array:
        return IMPLEMENTATIONS[np.astype](self, dtype, copy=copy)

    all = _method(np.all)
    any = _method(np.any)
    argmax = _method(np.argmax)
    argmin = _method(np.argmin)
    argsort = _method(np.argsort)
    clip = _method(np.clip)
    conj = _method(np.conjugate)
    copy = _method(np.copy)
    cumprod = _method(np.cumprod)
    cumsum = _method(np.cumsum)
    diagonal = _method(np.diagonal)
    dot = _method(np.dot)
    max = _method(np.max)
    mean = _method(np.mean)
    min = _method(np.min)
    nonzero = _method(np.nonzero)
    prod = _method(np.prod)
    ravel = _method(np.ravel)
    repeat = _method(np.repeat)
    round = _method(np.round)
    squeeze = _method(np.squeeze)
    std = _method(np.std)
    sum = _method(np.sum)
    swapaxes = _method(np.swapaxes)
    take = _method(np.take)
    trace = _method(np.trace)
    var = _method(np.var)

    # Operators.

    __add__, __radd__ = _operator(np.add), _reflected(np.add)
    __sub__, __rsub__ = _operator(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _operator(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _operator(np.divide), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _operator(np.remainder), _reflected(np.remainder)
    __pow__, __rpow__ = _operator(np.power), _reflected(np.power)
    __matmul__, __rmatmul__ = _operator(np.matmul), _reflected(np.matmul)
    __and__, __rand__ = _operator(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _operator(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _operator(np.bitwise_xor), _reflected(np.bitwise_xor)
    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __ipow__, __imod__ = _in_place(np.power), _in_place(np.remainder)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __hash__ = object.__hash__  # by identity, so that tensors can be dictionary keys
