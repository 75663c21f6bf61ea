"""What makes an object behave like an array: operators, methods and NumPy's dispatch protocols.

Tensors and the tracers of `jit` and `vmap` all inherit these. Each ends in one call,
`self._apply(function, args, kwargs)`, with the NumPy function of the same meaning. So a subclass
gets them all by defining `_apply`.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays.types import Arguments, Array, Function, HostArray, Index, Keywords

Kind = TypeVar("Kind", bound="ArrayMethods")
_NO_KEYWORDS: Keywords = {}


class _Method(Protocol):
    """For type checkers: a method whose result has the type of the object that it is called on."""

    def __get__(self, instance: Kind, owner: type, /) -> Callable[..., Kind]: ...


def _method(function: Function) -> _Method:
    """Make the method `x.f(...)` that calls `np.f(x, ...)`."""

    def method(self: "ArrayMethods", *args: object, **kwargs: object) -> object:
        return self._apply(function, (self, *args), kwargs)

    method.__doc__ = f"The same as `np.{function.__name__}`."
    return cast(_Method, method)


def _query(function: Function) -> Callable[..., HostArray]:
    """Make a method that has no gradient, such as `argmax`. On a tensor it returns a raw array."""
    return cast(Callable[..., HostArray], _method(function))


def _unary(ufunc: np.ufunc) -> Callable[[Kind], Kind]:
    return lambda self: self._apply(ufunc, (self,), _NO_KEYWORDS)


def _operator(ufunc: np.ufunc) -> Callable[[Kind, object], Kind]:
    return lambda self, other: self._apply(ufunc, (self, other), _NO_KEYWORDS)


def _reflected(ufunc: np.ufunc) -> Callable[[Kind, object], Kind]:
    return lambda self, other: self._apply(ufunc, (other, self), _NO_KEYWORDS)


def _comparison(ufunc: np.ufunc) -> Callable[["ArrayMethods", object], Any]:
    return _operator(ufunc)


def _in_place(ufunc: np.ufunc) -> Callable[[Kind, object], Kind]:
    """Make an operator such as `+=`. As in NumPy, it writes into an array but replaces a scalar."""
    return lambda self, other: self._apply(
        ufunc, (self, other), _NO_KEYWORDS if self._is_scalar else {"out": self}
    )


class ArrayMethods:
    """The array interface of any object that wraps an array, which it keeps in `_array`."""

    __slots__ = ()
    _array: Array
    __pandas_priority__ = 5000  # above a data frame's, so that pandas leaves `series * x` to x

    def _apply(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Compute `function(*args, **kwargs)`, where `self` is among the arguments."""
        raise NotImplementedError

    @property
    def _is_scalar(self) -> bool:
        """Whether NumPy would have a scalar here, which `+=` replaces and does not change."""
        return False

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> int:
        return self._array.size

    # NumPy hands `np.tanh(x)` to `x.__array_ufunc__`, and `np.sum(x)` to `x.__array_function__`.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs and ufunc.nout == 1:
            (kwargs["out"],) = kwargs["out"]
        return self._apply(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    def __array_function__(
        self, function: Function, types: object, args: Arguments, kwargs: Keywords
    ) -> Any:
        return self._apply(function, args, kwargs)

    # Indexing and shapes.

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool(np.any(self == value))

    def __getitem__(self, index: Index) -> Self:
        result: Self = self._apply(operator.getitem, (self, index), _NO_KEYWORDS)
        return result

    def __setitem__(self, index: Index, value: object) -> None:
        self._apply(operator.setitem, (self, index, value), _NO_KEYWORDS)

    def fill(self, value: float) -> None:
        self[...] = value

    def reshape(self, *shape: Any, order: str = "C") -> Self:
        return self._reshape(shape[0] if len(shape) == 1 else shape, order)

    def transpose(self, *axes: Any) -> Self:
        return self._transpose(axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Self:
        return self.ravel(order).copy()

    def copy(self, order: str = "C") -> Self:
        return self._copy(order)[()] if self._is_scalar else self._copy(order)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Self:
        return self if not copy and dtype == self.dtype else self._astype(dtype)

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        return self.swapaxes(-1, -2)

    def conj(self) -> Self:
        return self._conjugate() if self.dtype.kind == "c" else self

    conjugate = conj

    @property
    def real(self) -> Self:
        return self._real() if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Self:
        return self._imag()

    _astype = _method(np.astype)
    _conjugate = _method(np.conjugate)
    _real = _method(np.real)
    _imag = _method(np.imag)
    _copy = _method(np.copy)
    _reshape = _method(np.reshape)
    _transpose = _method(np.transpose)
    clip = _method(np.clip)
    cumprod = _method(np.cumprod)
    cumsum = _method(np.cumsum)
    diagonal = _method(np.diagonal)
    dot = _method(np.dot)
    max = _method(np.max)
    mean = _method(np.mean)
    min = _method(np.min)
    prod = _method(np.prod)
    ravel = _method(np.ravel)
    repeat = _method(np.repeat)
    squeeze = _method(np.squeeze)
    std = _method(np.std)
    sum = _method(np.sum)
    swapaxes = _method(np.swapaxes)
    take = _method(np.take)
    trace = _method(np.trace)
    var = _method(np.var)

    all = _query(np.all)
    any = _query(np.any)
    argmax = _query(np.argmax)
    argmin = _query(np.argmin)
    argsort = _query(np.argsort)
    nonzero = _query(np.nonzero)
    round = _query(np.round)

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
    __ipow__, __imatmul__ = _in_place(np.power), _in_place(np.matmul)
    __ifloordiv__, __imod__ = _in_place(np.floor_divide), _in_place(np.remainder)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ixor__ = _in_place(np.bitwise_xor)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __lt__, __le__ = _comparison(np.less), _comparison(np.less_equal)
    __gt__, __ge__ = _comparison(np.greater), _comparison(np.greater_equal)
    __eq__, __ne__ = _comparison(np.equal), _comparison(np.not_equal)
    __hash__ = object.__hash__  # by identity, so that tensors can be dictionary keys
