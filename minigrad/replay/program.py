"""A recorded program, which is a list of NumPy calls, and the passes that shorten it.

Every array is described as a strided view into a buffer. Indexing, reshaping and transposing only
give another view of the same buffer, and are not calls. So a replay spends no time on them, and a
pass can tell which calls touch the same memory.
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


class Unreplayable(Exception):
    """This call cannot be replayed. If the reason is not `lasting`, the next call might be."""

    def __init__(self, reason: str, lasting: bool = True):
        super().__init__(reason)
        self.lasting = lasting


class WrongAssumption(Exception):
    """A condition that held when the program was recorded has failed in a replay."""


@dataclass(eq=False, slots=True)
class Buffer:
    """A contiguous piece of memory, with one of four roles.

    - "temporary": an intermediate result. It has no `storage` until binding.py assigns some.
    - "state": the memory of an array that the function captures, such as a weight.
    - "input": a copy of an argument or of another varying value, filled before each replay.
    - "constant": a value that was fixed when the program was recorded.
    """

    role: Literal["temporary", "state", "input", "constant"]
    nbytes: int
    device: str
    storage: Any = None  # a vector of bytes


class StridedView(NamedTuple):
    """The layout of an array within a buffer. The offset and the strides are in bytes."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlaps(self, other: "StridedView") -> bool:
        """Whether the two views share a byte. True also if that is too costly to decide."""
        if self.buffer is not other.buffer or self == other:
            return self.buffer is other.buffer
        try:
            return bool(np.shares_memory(self._outline(), other._outline(), max_work=1000))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _outline(self) -> HostArray:
        """Return an array with this layout at a made-up address. Never read its entries."""
        layout = {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str}
        interface = layout | {"data": (4096 + self.offset, True), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def array(self) -> Array:
        """Return the NumPy or CuPy array that this view describes, over the buffer's storage."""
        buffer, offset, shape, strides, dtype = self
        array: Array
        if not self.size:
            array = devices.array_module(buffer.device).empty(shape, dtype)
        elif buffer.device == "cpu":
            array = np.ndarray(shape, dtype, buffer.storage, offset, strides)
        else:
            array = type(buffer.storage)(shape, dtype, buffer.storage.data + offset, strides)
        return array


def assign(value: Array, out: Array) -> None:
    """Write `value` into `out`. Every copy, cast and fill is recorded as this call."""
    out[...] = value


def assume(condition: Array) -> None:
    """Check, in a replay, that a condition which held in the recording is true everywhere."""
    if not condition.all():
        raise WrongAssumption


@dataclass(eq=False, slots=True)
class Call:
    """One instruction: `function(*args, **kwargs)`, with strided views in place of arrays.

    The results go into `outs`: through `out=` if `takes_out` is set, and otherwise by a copy.
    `changes` lists the other buffers that the call writes to. A call with a side `effect`, such as
    a random draw or a check, is never removed.
    """

    function: Function
    args: Arguments
    kwargs: Keywords
    outs: tuple[StridedView, ...]
    takes_out: bool = False
    changes: tuple[Buffer, ...] = ()
    effect: bool = False
    reads: list[StridedView] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = list(views_in([*self.args, *self.kwargs.values()]))

    @property
    def writes(self) -> list[Buffer]:
        return [*[out.buffer for out in self.outs], *self.changes]

    @property
    def may_raise(self) -> bool:
        """Whether the call could fail on other values, as indexing or a factorisation can."""
        is_draw = self.effect and not self.reads
        return not (self.takes_out or is_draw or self.function is np.where)

    @property
    def is_elementwise(self) -> bool:
        if self.function is assign:
            return True
        return self.takes_out and getattr(self.function, "signature", "") is None  # not matmul

    def with_views(self, change: Callable[[StridedView], StridedView]) -> "Call":
        """Return a copy of the call in which each view is replaced by `change(view)`."""
        args, kwargs, outs = replaced((self.args, self.kwargs, self.outs), change)
        return Call(self.function, args, kwargs, outs, self.takes_out, self.changes, self.effect)


def views_in(values: Iterable[Any]) -> Iterator[StridedView]:
    """Yield the strided views among `values`, looking inside lists and tuples."""
    for value in values:
        if type(value) is StridedView:
            yield value
        elif type(value) in (list, tuple):
            yield from views_in(value)


def replaced(value: Any, change: Callable[[StridedView], object]) -> Any:
    """Return a copy of nested lists, tuples and dicts, with `change(view)` for each view."""
    if type(value) is StridedView:
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([replaced(item, change) for item in value])
    if type(value) is dict:
        return {key: replaced(item, change) for key, item in value.items()}
    return value


def listing(calls: Iterable[Call]) -> str:
    """Return the program as text, one call on each line.

    An array is shown as `t1+4[2,3]`: the initial of its buffer's role (temporary, state, input or
    constant), the buffer's number, any offset in entries, and the shape.
    """
    names: dict[Buffer, str] = {}

    class Name(str):
        __repr__ = str.__str__

    def name(view: StridedView) -> Name:
        buffer = view.buffer
        if buffer.role == "constant" and not view.shape:
            return Name(view.array())
        text = names.setdefault(buffer, f"{buffer.role[0]}{len(names)}")
        start = f"+{view.offset // view.dtype.itemsize}" if view.offset else ""
        return Name(f"{text}{start}[{','.join(map(str, view.shape))}]")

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
# Each pass returns a shorter program with the same results and side effects.


def shortened(
    calls: list[Call], results: list[StridedView]
) -> tuple[list[Call], list[StridedView]]:
    """Run all passes. Return the remaining calls, and the views that now hold the `results`."""
    calls, results = share_repeats(calls, results)
    return drop_unread(calls, results), results


def _written_once(calls: list[Call]) -> set[Buffer]:
    """Return the temporaries that one call fills completely and no other call writes to."""
    counts = Counter(buffer for call in calls for buffer in call.writes)
    return {
        out.buffer
        for call in calls
        for out in call.outs
        if out.buffer.role == "temporary"
        and counts[out.buffer] == 1
        and out.size * out.dtype.itemsize == out.buffer.nbytes
    }


def drop_unread(calls: list[Call], results: list[StridedView]) -> list[Call]:
    """Dead code elimination: drop the calls that only write temporaries which nothing reads."""
    needed, kept = {result.buffer for result in results}, []
    for call in reversed(calls):
        if call.effect or any(b in needed or b.role != "temporary" for b in call.writes):
            needed.update(view.buffer for view in call.reads)
            kept.append(call)
    return kept[::-1]


def share_repeats(
    calls: list[Call], results: list[StridedView]
) -> tuple[list[Call], list[StridedView]]:
    """Common subexpression elimination and copy propagation.

    Drop a call if an equal one ran earlier on the same values, or if it copies a view that is not
    written to afterwards. Later calls, and the `results`, are redirected to the existing value.
    """
    written_once = _written_once(calls)
    last_write = {buffer: at for at, call in enumerate(calls) for buffer in call.writes}
    moved: dict[Buffer, tuple[Buffer, int]] = {}  # a dropped result's new buffer and shift in bytes
    version: dict[Buffer, int] = {}  # the index of the latest call that wrote to each
    earlier: dict[Hashable, StridedView] = {}

    def move(view: StridedView) -> StridedView:
        buffer, shift = moved.get(view.buffer, (view.buffer, 0))
        return StridedView(buffer, view.offset + shift, *view[2:])

    kept = []
    for at, call in enumerate(calls):
        if any(view.buffer in moved for view in call.reads):
            call = call.with_views(move)
        if len(call.outs) == 1 and call.outs[0].buffer in written_once and not call.effect:
            out = call.outs[0]
            source = call.args[0] if call.function is assign else None
            if type(source) is not StridedView or last_write.get(source.buffer, -1) > at:
                source = None
            if source is None or source[2:] != out[2:]:  # the shape, strides and dtype
                versions = [version.get(view.buffer) for view in call.reads]
                source = earlier.setdefault((_key(call), *versions, out[1:]), out)
            if source is not out:
                moved[out.buffer] = source.buffer, source.offset - out.offset
                continue
        version.update(dict.fromkeys(call.writes, at))
        kept.append(call)
    return kept, list(map(move, results))


def _key(call: Call) -> Hashable:
    """Return a hashable key that is equal for calls of one function on the same arguments."""

    def part(value: object) -> Hashable:
        if type(value) is StridedView:
            return value
        if isinstance(value, list | tuple):
            return type(value), *map(part, value)
        known = isinstance(value, int | float | str | slice | np.generic | np.dtype | None)
        return repr(value) if known else id(value)  # 1, 1.0 and True are equal, but not the same

    return call.function, *map(part, call.args), *map(part, call.kwargs.items())
