"""Memory planning: assign memory to each temporary, and turn each call into a ready function."""

import bisect
import functools
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.replay.program import Buffer, Call, StridedView, WrongAssumption, assign, replaced

Arenas = dict[str, Array]  # for each device, the vector of bytes that holds all temporaries

# A ufunc's own method skips several microseconds of Python in NumPy's function.
_REDUCTIONS: dict[Function, np.ufunc] = {
    np.sum: np.add,
    np.prod: np.multiply,
    np.max: np.maximum,
    np.min: np.minimum,
}


class _Allocator:
    """A best-fit allocator of offsets in an arena that grows as needed. A hole is a free range."""

    def __init__(self) -> None:
        self.holes: list[tuple[int, int]] = []  # start and size, in order
        self.end = 0

    def take(self, size: int) -> int:
        """Allocate `size` bytes in the smallest hole that fits, or at the end. Return the start."""
        fitting = [hole for hole in self.holes if hole[1] >= size]
        if not fitting:
            last = self.holes[-1] if self.holes else (self.end, 0)
            start = self.holes.pop()[0] if self.holes and sum(last) == self.end else self.end
            self.end = start + size
            return start
        start, length = hole = min(fitting, key=operator.itemgetter(1))
        at = self.holes.index(hole)
        self.holes[at : at + 1] = [(start + size, length - size)] if length > size else []
        return start

    def give_back(self, start: int, size: int) -> None:
        """Free a range, and merge it with the holes next to it."""
        at = bisect.bisect(self.holes, (start, size))
        if at < len(self.holes) and self.holes[at][0] == start + size:
            size += self.holes.pop(at)[1]
        if at and sum(self.holes[at - 1]) == start:
            at -= 1
            start, size = self.holes[at][0], size + self.holes.pop(at)[1]
        self.holes.insert(at, (start, size))


def reuse_buffers(calls: list[Call], results: list[StridedView], arenas: Arenas) -> None:
    """Give each temporary its `storage` in `arenas`, reusing memory after its last use.

    The `results` stay live to the end. The programs of one function never run at the same time, so
    they share the arenas.
    """
    touched = [
        {b: None for b in (*[v.buffer for v in call.reads], *call.writes) if b.role == "temporary"}
        for call in calls
    ]
    touched.append({v.buffer: None for v in results if v.buffer.role == "temporary"})
    last_use = {buffer: at for at, buffers in enumerate(touched) for buffer in buffers}
    allocators: defaultdict[str, _Allocator] = defaultdict(_Allocator)
    start: dict[Buffer, int] = {}
    for at, buffers in enumerate(touched):
        dying = [buffer for buffer in buffers if last_use[buffer] == at < len(calls)]
        for buffer in [buffer for buffer in buffers if buffer not in start]:
            donor = at < len(calls) and _overwritable(calls[at], buffer, dying, start)
            if donor:
                start[buffer] = start[donor]
                dying.remove(donor)
            else:
                start[buffer] = allocators[buffer.device].take(_aligned(buffer))
        for buffer in dying:
            allocators[buffer.device].give_back(start[buffer], _aligned(buffer))

    for device, used in allocators.items():
        if used.end > len(arenas.get(device, ())):
            memory = devices.array_module(device).empty(used.end + 64, np.uint8)
            arenas[device] = memory[-memory.ctypes.data % 64 :] if device == "cpu" else memory
    for buffer, offset in start.items():
        buffer.storage = arenas[buffer.device][offset : offset + buffer.nbytes]


def _aligned(buffer: Buffer) -> int:
    """Return the buffer's size, rounded up to the device's alignment."""
    line = 64 if buffer.device == "cpu" else 256
    return -(-max(buffer.nbytes, 1) // line) * line


def _overwritable(call: Call, new: Buffer, dying: list[Buffer], placed: dict[Buffer, int]) -> Any:
    """Return a buffer that an elementwise call can overwrite with its result `new`, or None.

    It must be `dying` (last used by this call), and be read with the layout of the result.
    """
    if not call.is_elementwise or call.outs[0].buffer is not new:
        return None
    if new.device == "gpu":  # CuPy would first copy the argument, since it overlaps the result
        return None
    for buffer in dying:
        same = all(v[1:] == call.outs[0][1:] for v in call.reads if v.buffer is buffer)
        if same and buffer in placed and (buffer.nbytes, buffer.device) == (new.nbytes, new.device):
            return buffer
    return None


def bound(
    call: Call, array_at: Callable[[StridedView], Array] = StridedView.array
) -> Callable[[], object]:
    """Return the call as a function of no arguments. `array_at` gives the array for each view."""
    function = call.function
    args, kwargs, outs = replaced((call.args, call.kwargs, call.outs), array_at)
    if not outs:
        return functools.partial(function, *args, **kwargs)
    if not call.takes_out:
        return functools.partial(_call_and_copy, function, args, kwargs, outs)
    (out,) = outs
    if function is assign:
        return functools.partial(out.__setitem__, ..., args[0])
    if type(out) is np.ndarray and function in _REDUCTIONS and len(args) <= 2:
        axis = {} if len(args) == 2 else {"axis": None}
        reduce: Function = _REDUCTIONS[function].reduce
        return functools.partial(reduce, *args, **axis | kwargs, out=out)
    if isinstance(function, np.ufunc) and function not in (np.maximum, np.minimum):
        return functools.partial(function, *args, out, **kwargs)  # which is quicker than by keyword
    return functools.partial(function, *args, **kwargs, out=out)


def _call_and_copy(function: Function, args: Arguments, kwargs: Keywords, outs: Arguments) -> None:
    """Call a function that takes no `out=`, and copy its results into `outs`."""
    result = function(*args, **kwargs)
    for out, part in zip(
        outs, result if isinstance(result, list | tuple) else [result], strict=True
    ):
        if out.shape != part.shape or out.dtype != part.dtype:  # as `eig` may give complex numbers
            raise WrongAssumption
        out[...] = part
