"""The checks that keep a gradient from being wrong in silence. The engine calls them.

A graph holds the arrays of the forward pass until the backward pass, and must not see them change.
Writes through a tensor are noted with their time and compared with the time of each node. Writes
into a plain array cannot be seen, so the graph keeps a private copy of it.
"""

import itertools
import opcode
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core.methods import ArrayMethods

if TYPE_CHECKING:
    from minigrad.core.engine import Node

clock = itertools.count(1)  # ticks once for each node and each write

# id of a block of memory -> time of the last write into it. Python reuses the ids of dead arrays,
# which keeps this small, and an old entry is harmless: it is older than any node of the new array.
_written: dict[int, int] = {}
last_write = 0
_copies: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
_WORTH_SHARING = 512  # entries

# Each is shown an array before a write. `checkpoint` uses this to run a function again harmlessly.
write_watchers: ContextVar[tuple[Callable[[Array], None], ...]] = ContextVar("writes", default=())


def _memory_id(array: Array) -> int:
    """The same number for an array and all its views."""
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return id(array)


def note_write(array: Array) -> None:
    """Call this before writing into `array`."""
    global last_write
    for watch in write_watchers.get():
        watch(array)
    _written[_memory_id(array)] = last_write = next(clock)


def check_saved_values(node: "Node") -> None:
    """Raise unless `node` still holds the values of its forward pass."""
    if node.args is None:
        raise RuntimeError(
            "this graph was freed by an earlier backward pass: pass retain_graph=True to that "
            "pass, or .detach() values that are carried from one step to the next"
        )
    if last_write > node.time:
        for value in (node.out, *node.args):
            if devices.is_array(value) and _written.get(_memory_id(value), 0) > node.time:
                raise RuntimeError(
                    f"a value of shape {value.shape} that {node.op.name} used was changed in "
                    "place (by an optimiser step or an assignment) before the backward pass: "
                    "call backward first, or run the forward pass again"
                )


def frozen(value: Any) -> Any:
    """A copy of a plain array that its owner cannot change. Other values pass through.

    A matrix that is used at every step of a loop is copied once, not once per step.
    """
    if not devices.is_array(value):
        return value
    if value.size < _WORTH_SHARING:
        return value.copy()
    copy = _copies.get(id(value))
    if copy is None or not devices.surely_equal(copy, value):
        copy = _copies[id(value)] = value.copy(order="K")
    return copy


def keyword_constants(name: str, kwargs: dict[str, Any], tracked: bool) -> dict[str, Any]:
    """An op's keyword arguments as raw values. Only positional ones can get a gradient."""
    constants = {}
    for key, value in kwargs.items():
        if isinstance(value, ArrayMethods):
            if value.requires_grad:
                raise TypeError(f"{name} cannot differentiate {key}=: pass it by position")
            value = value.data
        constants[key] = frozen(value) if tracked else value
    return constants


def as_result(name: str, out: Any) -> Array:
    """What an op returned, as an array. NumPy gives scalars in place of 0-d arrays."""
    if isinstance(out, np.generic | float | int):
        return np.asarray(out)
    if isinstance(out, ArrayMethods):
        raise TypeError(
            f"{name} used a tensor that is not among its arguments: pass it as one. "
            "If you assigned a tensor to x.data, write x.edit()[...] = values.data instead"
        )
    if not devices.is_array(out):
        raise TypeError(f"{name} must return one array, not a {type(out).__name__}")
    return out


def check_float_conversion(inside_transform: bool) -> None:
    """Allow `float(loss)`, but not the conversions that Python or NumPy make unasked."""
    caller = sys._getframe(1).f_back  # NumPy calls `float` for `array[i] = x`, so look at that line
    if caller and opcode.opname[caller.f_code.co_code[caller.f_lasti]] == "STORE_SUBSCR":
        raise TypeError(
            "assigning a tracked tensor into a NumPy array would lose its gradient: collect the "
            "values with np.stack, use minigrad.replace, or store x.item() on purpose"
        )
    if inside_transform:
        raise TypeError(
            "float() would lose this tensor's gradient: compute with NumPy's functions "
            "(np.exp, not math.exp), or use .item() to read the value on purpose"
        )


def check_one_device(name: str, values: list[Any]) -> None:
    """Explain a failed op if its arrays were on different devices."""
    if len({devices.device_of(v) for v in values if devices.is_array(v)}) > 1:
        raise devices.DeviceError(
            f"{name} got arrays on both the cpu and the gpu: move a tensor with .to(device), "
            "or wrap a NumPy array with minigrad.tensor(array, device=...)"
        ) from None


def is_new(grad: Any, g: Array, node: "Node", results: Any) -> bool:
    """Whether a rule allocated `grad` for this use alone, so that it can be kept with no copy."""
    if getattr(grad, "base", True) is not None or grad is g or grad is node.out:
        return False
    siblings = results.values() if isinstance(results, dict) else results
    if len(node.args) > 8:  # not worth a quadratic search
        return False
    return all(grad is not a for a in node.args) and sum(grad is r for r in siblings) <= 1
