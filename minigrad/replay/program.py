"""A recorded program: NumPy calls, in order, on windows into blocks of memory.

A view is no call, only another window into the same block. So a replay spends nothing on indexing,
reshaping or transposing, and a pass can tell which calls touch the same memory.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from minigrad.arrays import Array, HostArray, devices
from minigrad.arrays.types import Arguments, Function, Keywords

# ------------------------------------------------------------------------------------------ program


class Unreplayable(Exception):
    """This call cannot be replayed. If the reason is not `lasting`, the next call might be."""

    def __init__(self, reason: str, lasting: bool = True):
        super().__init__(reason)
        self.lasting = lasting


class WrongAssumption(Exception):
    """A condition that held when the program was recorded has failed in a replay."""


@dataclass(eq=False, slots=True)
class Block:
    """A stretch of memory. Only a "temporary" has no `storage` until the program is bound.

    "state" is an array that the function can reach. An "input" is filled before each replay.
    """

    role: Literal["temporary", "state", "input", "constant"]
    nbytes: int
    device: str
    storage: Any = None  # a vector of bytes


class Window(NamedTuple):
    """An array, as its place in a block. The offset and the strides are in bytes."""

    block: Block
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlaps(self, other: "Window") -> bool:
        """Whether the two share a byte. If that is too hard to work out, they are taken to."""
        if self.block is not other.block or self == other:
            return self.block is other.block
        try:
            return bool(np.shares_memory(self._outline(), other._outline(), max_work=1000))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _outline(self) -> HostArray:
        """An array with this layout at a made-up address. Its entries must never be read."""
        layout = {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str}
        interface = layout | {"data": (4096 + self.offset, True), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def array(self) -> Array:
        block, offset, shape, strides, dtype = self
        array: Array
        if not self.size:
            array = devices.array_module(block.device).empty(shape, dtype)
        elif block.device == "cpu":
            array = np.ndarray(shape, dtype, block.storage, offset, strides)
        else:
            array = type(block.storage)(shape, dtype, block.storage.data + offset, strides)
        return array


def assign(value: Array, out: Array) -> None:
    """The call that stands for every copy, cast and fill."""
    out[...] = value


def assume(condition: Array) -> None:
    if not condition.all():
        raise WrongAssumption


@dataclass(eq=False, slots=True)
class Call:
    """`function(*args, **kwargs)`, with windows in place of arrays.

    Its results go into `outs`: as `out=` if it `takes_out`, and otherwise by a copy. It may also
    change the blocks in `changes`. One with an `effect`, such as a draw or a check, always runs.
    """

    function: Function
    args: Arguments
    kwargs: Keywords
    outs: tuple[Window, ...]
    takes_out: bool = False
    changes: tuple[Block, ...] = ()
    effect: bool = False
    reads: list[Window] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = list(windows_in([*self.args, *self.kwargs.values()]))

    @property
    def writes(self) -> list[Block]:
        return [*[out.block for out in self.outs], *self.changes]

    @property
    def may_raise(self) -> bool:
        """Whether other values could make it fail, as an index or a factorisation can."""
        is_draw = self.effect and not self.reads
        return not (self.takes_out or is_draw or self.function is np.where)

    @property
    def is_elementwise(self) -> bool:
        if self.function is assign:
            return True
        return self.takes_out and getattr(self.function, "signature", "") is None  # not matmul

    def with_windows(self, change: Callable[[Window], Window]) -> "Call":
        args, kwargs, outs = replaced((self.args, self.kwargs, self.outs), change)
        return Call(self.function, args, kwargs, outs, self.takes_out, self.changes, self.effect)


def windows_in(values: Iterable[Any]) -> Iterator[Window]:
    for value in values:
        if type(value) is Window:
            yield value
        elif type(value) in (list, tuple):
            yield from windows_in(value)


def replaced(value: Any, change: Callable[[Window], object]) -> Any:
    """`value`, with `change(window)` for each window in it."""
    if type(value) is Window:
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([replaced(item, change) for item in value])
    if type(value) is dict:
        return {key: replaced(item, change) for key, item in value.items()}
    return value


def listing(calls: Iterable[Call]) -> str:
    """A line for each call. A name's letter says its role: temporary, state, input or constant."""
    names: dict[Block, str] = {}

    class Name(str):
        __repr__ = str.__str__

    def name(window: Window) -> Name:
        block = window.block
        if block.role == "constant" and not window.shape:
            return Name(window.array())
        text = names.setdefault(block, f"{block.role[0]}{len(names)}")
        start = f"+{window.offset // window.dtype.itemsize}" if window.offset else ""
        return Name(f"{text}{start}[{','.join(map(str, window.shape))}]")

    def line(call: Call) -> str:
        function = getattr(call.function, "func", call.function)  # a draw is a partial
        owner = getattr(function, "__self__", None)
        title = f"{owner.__name__}." if isinstance(owner, np.ufunc) else ""
        parts = [repr(arg) for arg in replaced(call.args, name)]
        parts += [f"{key}={value!r}" for key, value in replaced(call.kwargs, name).items()]
        results = ", ".join(map(name, call.outs))
        return f"{results and results + ' = '}{title}{function.__name__}({', '.join(parts)})"

    return "\n".join(map(line, calls))


# ------------------------------------------------------------------------------------------- passes
# Passes that shorten a program. Each gives calls that leave the same results.


def shortened(calls: list[Call], results: list[Window]) -> tuple[list[Call], list[Window]]:
    """The calls after all passes, and where the `results` then lie."""
    calls, results = share_repeats(calls, results)
    return drop_unread(calls, results), results


def _written_once(calls: list[Call]) -> set[Block]:
    """The temporaries that one call fills completely, and that then keep their values."""
    counts = Counter(block for call in calls for block in call.writes)
    return {
        out.block
        for call in calls
        for out in call.outs
        if out.block.role == "temporary"
        and counts[out.block] == 1
        and out.size * out.dtype.itemsize == out.block.nbytes
    }


def drop_unread(calls: list[Call], results: list[Window]) -> list[Call]:
    """Leave out the calls whose results nobody reads."""
    needed, kept = {result.block for result in results}, []
    for call in reversed(calls):
        if call.effect or any(b in needed or b.role != "temporary" for b in call.writes):
            needed.update(window.block for window in call.reads)
            kept.append(call)
    return kept[::-1]


def share_repeats(calls: list[Call], results: list[Window]) -> tuple[list[Call], list[Window]]:
    """Use the result of an equal call that came earlier, or the source of a needless copy."""
    steady = _written_once(calls)
    last_write = {block: at for at, call in enumerate(calls) for block in call.writes}
    moved: dict[Block, tuple[Block, int]] = {}
    version: dict[Block, int] = {}
    earlier: dict[Hashable, Window] = {}

    def move(window: Window) -> Window:
        block, shift = moved.get(window.block, (window.block, 0))
        return Window(block, window.offset + shift, *window[2:])

    kept = []
    for at, call in enumerate(calls):
        if any(window.block in moved for window in call.reads):
            call = call.with_windows(move)
        if len(call.outs) == 1 and call.outs[0].block in steady and not call.effect:
            out = call.outs[0]
            source = call.args[0] if call.function is assign else None
            if type(source) is not Window or last_write.get(source.block, -1) > at:
                source = None
            if source is None or source[2:] != out[2:]:  # the shape, strides and dtype
                versions = [version.get(window.block) for window in call.reads]
                source = earlier.setdefault((_key(call), *versions, out[1:]), out)
            if source is not out:
                moved[out.block] = source.block, source.offset - out.offset
                continue
        version.update(dict.fromkeys(call.writes, at))
        kept.append(call)
    return kept, list(map(move, results))


def _key(call: Call) -> Hashable:
    def part(value: object) -> Hashable:
        if type(value) is Window:
            return value
        if isinstance(value, list | tuple):
            return type(value), *map(part, value)
        known = isinstance(value, int | float | str | slice | np.generic | np.dtype | None)
        return repr(value) if known else id(value)  # 1, 1.0 and True are equal, but not the same

    return call.function, *map(part, call.args), *map(part, call.kwargs.items())
