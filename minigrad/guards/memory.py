"""A graph holds the arrays of the forward pass until the backward pass. They must not change.

- A write through a tensor is noted with its time. A backward pass refuses an older node.
- A write into a plain array cannot be seen, so the graph keeps a copy of it.
- Some tensors' memory is *unsteady*: it was lent out by `.data`, or is being filled entry by entry.
  The graph keeps copies of that too.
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
_last_event = 0  # the time of the last write or loan
_copies: weakref.WeakValueDictionary[object, Array] = weakref.WeakValueDictionary()
_WORTH_SHARING = 512  # entries

# Each is shown an array before a write. `checkpoint` uses this to run a function again harmlessly.
write_watchers: ContextVar[tuple[Callable[[Array], None], ...]] = ContextVar("writes", default=())


class Unsteady:
    """The alert for a block of memory that may change at any time. It ends with the memory."""

    def __init__(self, memory: Array):
        key, alerts = id(memory), hooks.alerts
        self._ending = weakref.ref(memory, lambda _: alerts.pop(key, None))
        self.owner: weakref.ref[Tensor] | None = None  # the tensor that may write there in place
        self.positions: Array | None = None  # see `writes.py`
        self.lent_at = 0
        self.as_lent: Array | None = None
        alerts[key] = self


def unsteady(array: Array) -> Unsteady | None:
    return hooks.alerts.get(id(memory_of(array)))


def note_write(array: Array) -> None:
    """Call this before writing into `array`."""
    global _last_event
    for watch in write_watchers.get():
        watch(array)
    _written[id(memory_of(array))] = _last_event = next(clock)


def expose(array: Array) -> None:
    """Call this before handing `array` to a user, who may write into it then or later."""
    global _last_event
    memory = memory_of(array)
    alert = unsteady(memory) or Unsteady(memory)
    alert.owner = None
    if not alert.lent_at:  # older nodes hold the memory itself, so they will need a comparison
        alert.as_lent = memory.copy()
        alert.lent_at = _last_event = next(clock)


def own(tensor: Tensor) -> Unsteady:
    """Declare that `tensor` has new memory, which no graph holds and which it will write into."""
    alert = Unsteady(memory_of(tensor._array))
    alert.owner = weakref.ref(tensor)
    return alert


def disown(array: Array) -> None:
    """Call this when another tensor begins to share `array`, and is to keep its present values."""
    if hooks.alerts and (alert := unsteady(array)):
        alert.owner = None


def frozen(value: Any) -> Any:
    """A copy of a plain array that its owner cannot change. Other values pass through.

    A matrix that is used at every step of a loop is copied once, not once per step.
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
    """Replace each value that could change unseen by a copy."""
    if op.needs_values:
        for position, arg in enumerate(args):
            if not isinstance(arg, Tensor) or (hooks.alerts and unsteady(values[position])):
                values[position] = frozen(values[position])
        for key, value in kwargs.items():
            kwargs[key] = frozen(value)


def check_unchanged(nodes: Iterable[Node]) -> None:
    """Raise unless each of `nodes`, oldest first, still holds the values of its forward pass."""
    compared: set[Unsteady] = set()
    for node in nodes:
        if node.time > _last_event:
            break
        for value in filter(devices.is_array, (node.out, *node.args) if node.parents else ()):
            memory, cause = memory_of(value), None
            if _written.get(id(memory), 0) > node.time:
                cause = "by an optimiser step or an assignment"
            elif (
                (alert := unsteady(memory)) and alert.lent_at > node.time and alert not in compared
            ):
                compared.add(alert)
                if not _same(memory, alert.as_lent):
                    cause = "through .data, where x[...] = value would have been followed"
            if cause:
                raise RuntimeError(
                    f"a value of shape {value.shape} that {node.op.name} used was changed in place "
                    f"({cause}) before the backward pass: call backward first, or run the forward "
                    "pass again"
                )


def unshared(found: dict[Node, Array]) -> dict[Node, Tensor]:
    """Gradients for the caller, who may write into them. So each has memory of its own."""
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
