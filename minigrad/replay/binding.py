"""Giving each temporary its memory, and each call its arrays."""

import bisect
import functools
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.replay.program import Block, Call, Window, WrongAssumption, assign, replaced

Arenas = dict[str, Array]  # a vector of bytes for each device

# A ufunc's own method skips several microseconds of Python in NumPy's function.
_REDUCTIONS: dict[Function, np.ufunc] = {
    np.sum: np.add,
    np.prod: np.multiply,
    np.max: np.maximum,
    np.min: np.minimum,
}


class _Holes:
    """The free stretches of an arena that grows as needed."""

    def __init__(self) -> None:
        self.holes: list[tuple[int, int]] = []  # start and size, in order
        self.end = 0

    def take(self, size: int) -> int:
        """The start of the smallest hole that fits, or else of new memory at the end."""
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
        at = bisect.bisect(self.holes, (start, size))
        if at < len(self.holes) and self.holes[at][0] == start + size:
            size += self.holes.pop(at)[1]
        if at and sum(self.holes[at - 1]) == start:
            at -= 1
            start, size = self.holes[at][0], size + self.holes.pop(at)[1]
        self.holes.insert(at, (start, size))


def reuse_buffers(calls: list[Call], results: list[Window], arenas: Arenas) -> None:
    """Place the temporaries in `arenas`, so that each takes the memory of some that are dead.

    The programs of one function never run at once, so they share the arenas.
    """
    touched = [
        {b: None for b in (*[w.block for w in call.reads], *call.writes) if b.role == "temporary"}
        for call in calls
    ]
    touched.append({w.block: None for w in results if w.block.role == "temporary"})
    last_use = {block: at for at, blocks in enumerate(touched) for block in blocks}
    holes: defaultdict[str, _Holes] = defaultdict(_Holes)
    start: dict[Block, int] = {}
    for at, blocks in enumerate(touched):
        dying = [block for block in blocks if last_use[block] == at < len(calls)]
        for block in [block for block in blocks if block not in start]:
            donor = at < len(calls) and _overwritable(calls[at], block, dying, start)
            if donor:
                start[block] = start[donor]
                dying.remove(donor)
            else:
                start[block] = holes[block.device].take(_aligned(block))
        for block in dying:
            holes[block.device].give_back(start[block], _aligned(block))

    for device, used in holes.items():
        if used.end > len(arenas.get(device, ())):
            memory = devices.array_module(device).empty(used.end + 64, np.uint8)
            arenas[device] = memory[-memory.ctypes.data % 64 :] if device == "cpu" else memory
    for block, offset in start.items():
        block.storage = arenas[block.device][offset : offset + block.nbytes]


def _aligned(block: Block) -> int:
    line = 64 if block.device == "cpu" else 256
    return -(-max(block.nbytes, 1) // line) * line


def _overwritable(call: Call, new: Block, dying: list[Block], placed: dict[Block, int]) -> Any:
    """An argument's block that an elementwise call may put its result into."""
    if not call.is_elementwise or call.outs[0].block is not new:
        return None
    if new.device == "gpu":  # CuPy would first copy the argument, since it overlaps the result
        return None
    for block in dying:
        same = all(w[1:] == call.outs[0][1:] for w in call.reads if w.block is block)
        if same and block in placed and (block.nbytes, block.device) == (new.nbytes, new.device):
            return block
    return None


def bound(call: Call, array_at: Callable[[Window], Array] = Window.array) -> Callable[[], object]:
    """The call as a function of no arguments."""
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
    result = function(*args, **kwargs)
    for out, part in zip(
        outs, result if isinstance(result, list | tuple) else [result], strict=True
    ):
        if out.shape != part.shape or out.dtype != part.dtype:  # as `eig` may give complex numbers
            raise WrongAssumption
        out[...] = part
