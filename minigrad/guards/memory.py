"""Protecting the arrays that a graph saves in the forward pass and reads in the backward pass.

- A write through a tensor is logged with its time. A backward pass raises an error if one of its
  nodes saved that memory before the write.
- A write into a raw array cannot be detected, so the graph saves a copy of such an argument.
- A tensor's memory is *volatile* if it may change with no log entry: `.data` has exposed a writable
  alias, or tracked writes are filling it in place. The graph saves a copy of that too.

Times come from `clock`, which also stamps the nodes.
"""

import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.arrays.kinds import concrete, memory_of
from minigrad.arrays.types import Arguments, Keywords
from minigrad.core import Node, Primitive, Tensor, clock, hooks, recording

# id of a block of memory -> time of the last write into it. Python reuses the ids of dead arrays,
# which keeps this small, and an old entry is harmless: it is older than any node of the new array.
_written: dict[int, int] = {}
_last_event = 0  # the time of the last write or exposure
# The copies that `frozen` has made and graphs still hold, so that it can reuse them.
_copies: weakref.WeakValueDictionary[object, Array] = weakref.WeakValueDictionary()
_WORTH_SHARING = 512  # entries. A smaller array is simply copied again

# Functions that are called with an array before each write into it. With these, `checkpoint` can
# undo the writes of a function that it runs again.
write_watchers: ContextVar[tuple[Callable[[Array], None], ...]] = ContextVar("writes", default=())


class Volatile:
    """The record of a block of volatile memory, in `hooks.alerts` until the memory is freed."""

    def __init__(self, memory: Array):
        key, alerts = id(memory), hooks.alerts
        self._ending = weakref.ref(memory, lambda _: alerts.pop(key, None))
        self.owner: weakref.ref[Tensor] | None = None  # the tensor that may write there in place
        self.positions: Array | None = None  # the owner's flat positions, cached by writes.py
        self.exposed_at = 0  # when `.data` first exposed it, or 0
        self.snapshot: Array | None = None  # its values at that time
        alerts[key] = self


def volatile(array: Array) -> Volatile | None:
    """Return the record of the array's memory if that is volatile, and else None."""
    return hooks.alerts.get(id(memory_of(array)))


def note_write(array: Array) -> None:
    """Log a write. Call this before writing into `array`."""
    global _last_event
    for watch in write_watchers.get():
        watch(array)
    _written[id(memory_of(array))] = _last_event = next(clock)


def expose(array: Array) -> None:
    """Mark `array` as volatile. Call this before handing it to a user, who may write into it."""
    global _last_event
    memory = memory_of(array)
    alert = volatile(memory) or Volatile(memory)
    alert.owner = None
    if not alert.exposed_at:  # older nodes saved no copy, so a change must be detectable
        alert.snapshot = memory.copy()
        alert.exposed_at = _last_event = next(clock)


def own(tensor: Tensor) -> Volatile:
    """Declare that `tensor` has new memory, which no graph holds, and may write there in place."""
    alert = Volatile(memory_of(tensor._array))
    alert.owner = weakref.ref(tensor)
    return alert


def disown(array: Array) -> None:
    """End in-place writes into `array`: a second tensor now shares it and needs its values."""
    if hooks.alerts and (alert := volatile(array)):
        alert.owner = None


def frozen(value: Any) -> Any:
    """Copy a raw array, or those in a list or tuple, so that later writes cannot reach the copy.

    Other values pass through. A large NumPy array that is used unchanged at every step of a loop is
    copied once, not once per step.
    """
    if not devices.is_array(value):
        return type(value)(map(frozen, value)) if type(value) in (list, tuple) else value
    if value.size < _WORTH_SHARING:
        return value.copy(order="K")
    key = id(memory_of(value)), value.shape
    copy = _copies.get(key)
    if copy is None or not devices.surely_equal(copy, value):
        copy = _copies[key] = value.copy(order="K")
    return copy


def keep_copies(op: Primitive, args: Arguments, values: list[Any], kwargs: Keywords) -> None:
    """Replace by a copy each entry of `values` and `kwargs` that could change undetected."""
    if op.needs_values:
        for position, arg in enumerate(args):
            if not isinstance(arg, Tensor) or (hooks.alerts and volatile(values[position])):
                values[position] = frozen(values[position])
        for key, value in kwargs.items():
            kwargs[key] = frozen(value)


def check_unchanged(nodes: Iterable[Node]) -> None:
    """Raise unless each of `nodes`, oldest first, still holds the values of its forward pass."""
    compared: set[Volatile] = set()
    for node in nodes:
        if node.time > _last_event:
            break
        for value in filter(devices.is_array, (node.out, *node.args) if node.parents else ()):
            memory, cause = memory_of(value), None
            if _written.get(id(memory), 0) > node.time:
                cause = "by an optimiser step or an assignment"
            elif (
                (alert := volatile(memory))
                and alert.exposed_at > node.time
                and alert not in compared
            ):
                compared.add(alert)
                if not _same(memory, alert.snapshot):
                    cause = "through .data, where x[...] = value would have been followed"
            if cause:
                raise RuntimeError(
                    f"a value of shape {value.shape} that {node.op.name} used was changed in place "
                    f"({cause}) before the backward pass: call backward first, or run the forward "
                    "pass again"
                )


def unshared(found: dict[Node, Array]) -> dict[Node, Tensor]:
    """Wrap gradients as tensors that each have their own memory, since the user may write there."""
    results, seen = {}, set()
    for node, g in found.items():
        if isinstance(g, Tensor):
            with recording(True):
                results[node] = g.copy()
            continue
        if type(g) is not np.ndarray:
            g = devices.asarray(g, devices.device_of(g))
        alone = memory_of(g) is concrete(g) and concrete(g).flags.c_contiguous and id(g) not in seen
        seen.add(id(g))
        results[node] = Tensor(g if alone else g.copy())
    return results


def _same(a: Array, b: Array | None) -> bool:
    return bool(np.all((a == b) | ((a != a) & (b != b))))  # a NaN differs from itself
