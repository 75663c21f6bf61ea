"""Tripwires, which show whether a function reads a value that `jit` would rather not watch.

While the function is recorded, a tripwire takes the place of such a value: an open file, say, or a
long list. If nothing touches it, the value plays no part in the step, and a replay may ignore it.
"""

import operator
import threading
from collections.abc import Callable
from typing import Any


class Tripped(BaseException):
    """It stops the recording. It is no `Exception`, so that the function will not catch it."""


class Alarm:
    """What the tripwires of one recording share. They trip only in the thread that is `armed`."""

    def __init__(self) -> None:
        self.armed: int | None = None
        self.touched: list[object] = []  # the values behind the wires that have tripped


class Tripwire:
    """It trips on any use but `isinstance`, `is` and `type`. Other threads get the value."""

    __slots__ = ("alarm", "value")

    def __init__(self, alarm: Alarm, value: object):
        object.__setattr__(self, "alarm", alarm)
        object.__setattr__(self, "value", value)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return type(object.__getattribute__(self, "value"))
        return getattr(_touched(self), name)


class CallableTripwire(Tripwire):
    __slots__ = ()

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return _touched(self)(*args, **kwargs)


class MemberTripwire(CallableTripwire):
    """One for a method or property, which trips as soon as it is looked up."""

    __slots__ = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return _touched(self).__get__(instance, owner)


class PropertyTripwire(MemberTripwire):
    __slots__ = ()

    def __set__(self, instance: object, value: object) -> None:
        _touched(self).__set__(instance, value)


def tripwire(alarm: Alarm, value: object, in_class: bool) -> Tripwire:
    if in_class and hasattr(type(value), "__get__"):
        return (PropertyTripwire if hasattr(type(value), "__set__") else MemberTripwire)(
            alarm, value
        )
    return (CallableTripwire if callable(value) else Tripwire)(alarm, value)


def _touched(wire: Tripwire) -> Any:
    alarm, value = (object.__getattribute__(wire, name) for name in Tripwire.__slots__)
    if alarm.armed == threading.get_ident():
        alarm.touched.append(value)
        raise Tripped
    return value


def _passing_on(use: Callable[..., object], reflected: bool = False) -> Callable[..., object]:
    if reflected:
        return lambda wire, other: use(other, _touched(wire))
    return lambda wire, *args, **kwargs: use(_touched(wire), *args, **kwargs)


# Python looks special methods up on the type, so `__getattribute__` does not see them.
_BUILTINS = bool, len, iter, next, reversed, hash, repr, str, format, int, float, setattr, delattr
_OPERATORS = "getitem setitem delitem contains eq ne lt le gt ge neg pos abs invert index"
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor"
for _use in _BUILTINS:
    setattr(Tripwire, f"__{_use.__name__}__", _passing_on(_use))
for _name in f"{_OPERATORS} {_BINARY} {' '.join('i' + name for name in _BINARY.split())}".split():
    setattr(Tripwire, f"__{_name}__", _passing_on(getattr(operator, f"__{_name}__")))
for _name in _BINARY.split():
    setattr(Tripwire, f"__r{_name}__", _passing_on(getattr(operator, f"__{_name}__"), True))
for _name in ("__enter__", "__exit__", "__fspath__"):
    setattr(Tripwire, _name, _passing_on(lambda v, *args, name=_name: getattr(v, name)(*args)))
