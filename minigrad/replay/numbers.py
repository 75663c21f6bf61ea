"""Python numbers that change from call to call, such as a learning rate or a step count.

Arithmetic on them is recorded too, and is repeated before a replay's array work. A use that needs
the value itself, such as `if step % 64 == 63` or `range(k)`, becomes a condition of the replay.
"""

import math
import operator
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.arrays import HostArray, kinds
from minigrad.arrays.types import Arguments, Function, Keywords

if TYPE_CHECKING:
    from minigrad.replay.traced import Tape

NUMBER_TYPES = frozenset({int, float, np.float32, np.float64, np.int32, np.int64})


class Arithmetic:
    """The recorded arithmetic. Each number has a place in a list, which begins with the inputs."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.steps: list[tuple[int, Function, tuple[int, ...]]] = []  # result, function, arguments
        self.conditions: dict[int, object] = {}
        self._known: dict[object, int] = {}

    def place_of(self, value: object) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def step(self, function: Function, args: Arguments) -> int:
        places = tuple(arg.place if type(arg) is TracedNumber else self._fixed(arg) for arg in args)
        if (function, places) not in self._known:
            result = self.place_of(function(*[self.values[place] for place in places]))
            self.steps.append((result, function, places))
            self._known[function, places] = result
        return self._known[function, places]

    def _fixed(self, number: object) -> int:
        if repr(number) not in self._known:
            self._known[repr(number)] = self.place_of(number)
        return self._known[repr(number)]

    def require(self, place: int) -> Any:
        """The value at `place`, which a replay must then find there too."""
        return self.conditions.setdefault(place, self.values[place])

    def repeat(self, inputs: list[object]) -> list[Any] | None:
        """All the numbers for these inputs, or None if they break a condition."""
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


def _operation(function: Function, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "TracedNumber", *others: object) -> object:
        if not all(isinstance(other, int | float | np.number) for other in others) or any(
            isinstance(other, kinds.StandIn) for other in others
        ):
            return NotImplemented
        return self.computed(function, (*others, self) if reflected else (self, *others))

    return method


def _conversion(function: Function) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self.required(), *args, **kwargs)


class TracedNumber:
    """A number whose arithmetic goes on a tape. To `isinstance` it looks like its value."""

    __slots__ = ("place", "tape")

    def __init__(self, tape: "Tape", place: int):
        self.tape, self.place = tape, place

    @property
    def value(self) -> Any:
        return self.tape.arithmetic.values[self.place]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def required(self) -> Any:
        return self.tape.arithmetic.require(self.place) if self._is_live() else self.value

    def _is_live(self) -> bool:
        return self.tape.thread == threading.get_ident()

    def computed(self, function: Function, args: Arguments) -> object:
        if not self._is_live():
            return function(*[arg.value if type(arg) is TracedNumber else arg for arg in args])
        result = TracedNumber(self.tape, self.tape.arithmetic.step(function, args))
        if function is operator.pow:  # 2**k is an int or a float, by the sign of k
            self.tape.arithmetic.require(self.tape.arithmetic.step(type, (result,)))
        return result if type(result.value) in NUMBER_TYPES else result.required()

    def __getattr__(self, name: str) -> object:
        if name == "item" and isinstance(self.value, np.generic):
            return lambda: self.computed(np.generic.item, (self,))
        getattr(self.value, name)  # a probe for what it lacks is no condition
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
    """`value`, with each traced number in it as a plain one that a replay must match."""
    if type(value) is TracedNumber:
        return value.required()
    if type(value) is slice:
        return slice(*required((value.start, value.stop, value.step)))
    if type(value) in (list, tuple):
        return type(value)([required(item) for item in value])
    if type(value) is dict:
        return {key: required(item) for key, item in value.items()}
    return value
