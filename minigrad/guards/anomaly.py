"""`detect_anomaly`: stop at the first NaN, and say which op and which line made it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core.engine import Primitive, observer, raw


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raise FloatingPointError at the first NaN that an op, or its derivative, gives.

    Run the forward pass inside the `with` block; the backward pass may come later. Every result is
    inspected, so this is slow, and it makes a GPU wait.
    """
    with _observed_by(_check_forward), np.errstate(invalid="ignore"):  # the error says it better
        yield


@contextmanager
def _observed_by(watch: Callable[..., Primitive]) -> Iterator[None]:
    token = observer.set(watch)
    try:
        yield
    finally:
        observer.reset(token)


def _has_nan(value: Any) -> bool:
    value = raw(value)
    is_number = devices.is_array(value) or isinstance(value, float | np.floating)
    return is_number and bool(np.isnan(value).any())


def _users_line() -> str:
    """The innermost call that is not inside minigrad or NumPy, as a traceback would show it."""
    import linecache

    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("minigrad.", "numpy.")):
        frame = frame.f_back
    file, number = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, number).strip()
    return f'File "{file}", line {number}, in {frame.f_code.co_name}\n    {source}'


def _check_forward(op: Primitive, args: Any, out: Array) -> Primitive:
    if _has_nan(out):
        what = "was given a NaN" if any(map(_has_nan, args)) else "made a NaN"
        raise FloatingPointError(f"{op.name} {what} in the forward pass, at\n  {_users_line()}")
    return _Watched(op, _users_line())


class _Watched(Primitive):
    """An op that remembers the line that called it, and checks the gradients that it returns."""

    def __init__(self, op: Primitive, line: str):
        super().__init__(op.forward, op.elementwise, op.selects)
        self.name, self.op, self.line = op.name, op, line

    def pullback(self, g: Array, out: Array, wanted: Any, args: Any, kwargs: Any) -> Any:
        return self._checked(self.op.pullback, g, out, wanted, args, kwargs)

    def guarded_pullback(self, g: Array, out: Array, wanted: Any, args: Any, kwargs: Any) -> Any:
        return self._checked(self.op.guarded_pullback, g, out, wanted, args, kwargs)

    def _checked(self, pullback: Any, g: Array, out: Array, wanted: Any, *rest: Any) -> Any:
        # A rule may make a NaN and drop it again, so its own ops only inherit this op's line.
        with _observed_by(lambda op, *_: _Watched(op, self.line)), np.errstate(invalid="ignore"):
            results = pullback(g, out, wanted, *rest)
        if any(_has_nan(results[at]) for at in wanted):
            what = "was given a NaN" if _has_nan(g) else "made a NaN"
            raise FloatingPointError(
                f"the derivative of {self.name} {what} in the backward pass. "
                f"The op was called at\n  {self.line}"
            )
        return results
