"""Tracers for Python numbers that change between calls, such as a learning rate or a step count.

Arithmetic on them is recorded too, and is repeated before a replay's array work. A use that needs
the value itself, such as `if step % 64 == 63` or `range(k)`, becomes a condition (a guard): the
recording is replayed only when that value is the same.
"""

import math
import operator
import threading
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from minigrad.arrays import HostArray, kinds
from minigrad.arrays.types import Arguments, Function, Keywords

NUMBER_TYPES = frozenset({int, float, np.float32, np.float64, np.int32, np.int64})


class Arithmetic:
    """The recorded operations on numbers. A *place* is an index into `values`, inputs first."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.steps: list[tuple[int, Function, tuple[int, ...]]] = []  # result, function, arguments
        self.conditions: dict[int, object] = {}
        self._known: dict[object, int] = {}

    def place_of(self, value: object) -> int:
        """Append `value`, and return its place."""
        self.values.append(value)
        return len(self.values) - 1

    def step(self, function: Function, args: Arguments) -> int:
        """Compute and record `function(*args)`, unless done before. Return the result's place."""
        places = tuple(arg.place if type(arg) is TracedNumber else self._fixed(arg) for arg in args)
        if (function, places) not in self._known:
            result = self.place_of(function(*[self.values[place] for place in places]))
            self.steps.append((result, function, places))
            self._known[function, places] = result
        return self._known[function, places]

    def _fixed(self, number: object) -> int:
        """Return the place of a constant, adding it on first use."""
        if repr(number) not in self._known:
            self._known[repr(number)] = self.place_of(number)
        return self._known[repr(number)]

    def require(self, place: int) -> Any:
        """Return the value at `place`, and make it a condition that a replay finds the same."""
        return self.conditions.setdefault(place, self.values[place])

    def repeat(self, inputs: list[object]) -> list[Any] | None:
        """Redo the operations on new `inputs`. Return all values, or None if a condition fails."""
        values = inputs + self.values[len(inputs) :]
        try:
            for result, function, places in self.steps:
                if len(places) == 2:  # the usual case, spelled out for speed
                    values[result] = function(values[places[0]], values[places[1]])
                else:
                    values[result] = function(*[values[place] for place in places])
        except ArithmeticError:  # the function itself will raise it, at its own line
            return None
        for place, required in self.conditions.items():
            if values[place] != required:
                return None
        return values


class _Tape(Protocol):
    """The part of `traced.Tape` that a traced number uses."""

    thread: int | None
    arithmetic: Arithmetic

    def call(self, function: Function, args: Arguments, kwargs: Keywords) -> Any: ...


def _operation(function: Function, reflected: bool = False) -> Callable[..., Any]:
    """Make an operator method that records `function`. `reflected` swaps the operands."""

    def method(self: "TracedNumber", *others: object) -> object:
        if not all(isinstance(other, int | float | np.number) for other in others) or any(
            isinstance(other, kinds.Tracer) for other in others
        ):
            return NotImplemented
        return self.computed(function, (*others, self) if reflected else (self, *others))

    return method


def _conversion(function: Function) -> Callable[..., Any]:
    """Make a method, such as `__int__`, that needs the value and so adds a condition."""
    return lambda self, *args, **kwargs: function(self.required(), *args, **kwargs)


class TracedNumber:
    """A tracer for a number, whose arithmetic is recorded. `isinstance` takes it for its value."""

    __slots__ = ("place", "tape")

    def __init__(self, tape: _Tape, place: int):
        self.tape, self.place = tape, place

    @property
    def value(self) -> Any:
        return self.tape.arithmetic.values[self.place]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def required(self) -> Any:
        """Return the plain value. While recording, make it a condition of the replay."""
        return self.tape.arithmetic.require(self.place) if self._is_live() else self.value

    def _is_live(self) -> bool:
        return self.tape.thread == threading.get_ident()

    def computed(self, function: Function, args: Arguments) -> object:
        """Record `function(*args)`. A number is returned traced; a bool becomes a condition."""
        if not self._is_live():
            return function(*[arg.value if type(arg) is TracedNumber else arg for arg in args])
        result = TracedNumber(self.tape, self.tape.arithmetic.step(function, args))
        if function is operator.pow:  # 2**k is an int or a float, by the sign of k
            self.tape.arithmetic.require(self.tape.arithmetic.step(type, (result,)))
        return result if type(result.value) in NUMBER_TYPES else result.required()

    def __getattr__(self, name: str) -> object:
        if name == "item" and isinstance(self.value, np.generic):
            return lambda: self.computed(np.generic.item, (self,))
        getattr(self.value, name)  # raise first, so that a failed `hasattr` adds no condition
        return getattr(self.required(), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if (first := kinds.outermost([args, *kwargs.values()])) is not None:
            return first.__array_ufunc__(ufunc, method, *args, **kwargs)
        if method != "__call__" or kwargs:
            return self.__array_function__(getattr(ufunc, method), (), args, kwargs)
        if all(isinstance(arg, int | float | np.number) for arg in args):
            return self.computed(ufunc, args)
        return self.tape.call(ufunc, args, {})

    def __array_function__(
        self, function: Function, types: object, args: Arguments, kwargs: Keywords
    ) -> Any:
        if (first := kinds.outermost([args, *kwargs.values()])) is not None:
            return first._apply(function, args, kwargs)
        if function in (np.ndim, np.shape, np.result_type):
            return function(*[arg.value if type(arg) is TracedNumber else arg for arg in args])
        return function(*required(args), **required(kwargs))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.array(self.required(), dtype)

    __add__, __radd__ = _operation(operator.add), _operation(operator.add, True)
    __sub__, __rsub__ = _operation(operator.sub), _operation(operator.sub, True)
    __mul__, __rmul__ = _operation(operator.mul), _operation(operator.mul, True)
    __truediv__, __rtruediv__ = _operation(operator.truediv), _operation(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operation(operator.floordiv), _operation(operator.floordiv, True)
    __mod__, __rmod__ = _operation(operator.mod), _operation(operator.mod, True)
    __pow__, __rpow__ = _operation(operator.pow), _operation(operator.pow, True)
    __neg__, __pos__ = _operation(operator.neg), _operation(operator.pos)
    __abs__, __round__ = _operation(abs), _operation(round)
    __floor__, __ceil__ = _operation(math.floor), _operation(math.ceil)
    __lt__, __le__ = _operation(operator.lt), _operation(operator.le)
    __gt__, __ge__ = _operation(operator.gt), _operation(operator.ge)
    __eq__, __ne__ = _operation(operator.eq), _operation(operator.ne)
    __bool__ = _operation(bool)
    __float__, __int__, __index__ = map(_conversion, (float, int, operator.index))
    __hash__, __repr__, __str__, __format__ = map(_conversion, (hash, repr, str, format))


def required(value: Any) -> Any:
    """Return `value` with plain numbers for the traced ones, each a condition of the replay."""
    if type(value) is TracedNumber:
        return value.required()
    if type(value) is slice:
        return slice(*required((value.start, value.stop, value.step)))
    if type(value) in (list, tuple):
        return type(value)([required(item) for item in value])
    if type(value) is dict:
        return {key: required(item) for key, item in value.items()}
    return value
