"""`detect_anomaly`: stop at the first NaN, and say which op and which line made it."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from minigrad.arrays import Array, devices, kinds
from minigrad.arrays.types import Arguments
from minigrad.core import Node, Primitive, Tensor, hooks, raw
from minigrad.core.graph import ChainRule, Gradients, Parents

# None outside `detect_anomaly`, and "" inside it. While a derivative rule runs, it is the user's
# line that called the rule's op in the forward pass.
_blamed: ContextVar[str | None] = ContextVar("blamed", default=None)
# The user's line that made each node, for the nodes that were made inside `detect_anomaly`.
_lines: weakref.WeakKeyDictionary[Node, str] = weakref.WeakKeyDictionary()
_LIBRARIES = ("minigrad.", "numpy.", "contextlib")


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raise FloatingPointError at the first NaN that an op, or its derivative, gives.

    Run the forward pass inside the `with` block; the backward pass may come later. Every result is
    inspected, so this is slow, and on a GPU the host waits for each op.

    The error names the op and your line that called it. Infinities pass. A NaN is reported even if
    a later `where` would have dropped it.
    """
    with _watching(""):
        yield


def is_watching() -> bool:
    """Whether the running code is inside `detect_anomaly`."""
    return _blamed.get() is not None


@contextmanager
def _watching(line: str) -> Iterator[None]:
    """Inside the block, send every op to `check_result`. `line` is the new value of `_blamed`."""
    token = _blamed.set(line)
    hooks.alerts[key := object()] = None
    try:
        with np.errstate(invalid="ignore"):  # our error replaces NumPy's warning
            yield
    finally:
        del hooks.alerts[key]
        _blamed.reset(token)


def _has_nan(value: object) -> bool:
    array = kinds.concrete(raw(value))
    is_number = devices.is_array(array) or isinstance(array, float | complex | np.inexact)
    return is_number and bool(np.isnan(array).any())


def check_result(op: Primitive, args: Arguments, result: Tensor) -> None:
    """Inside `detect_anomaly`, raise if an op's result has a NaN, and note the op's line."""
    if (line := _blamed.get()) is None:
        return
    # A rule may make a NaN and drop it again. So the ops inside a rule are not checked, and are
    # attributed to the line of the rule's op.
    if not line and _has_nan(result):
        what = "was given a NaN" if any(map(_has_nan, args)) else "made a NaN"
        raise FloatingPointError(f"{op.name} {what} in the forward pass, at\n  {users_line()}")
    if result.node is not None:
        _lines[result.node] = line or users_line()


def watched(chain_rule: ChainRule) -> ChainRule:
    """Wrap `chain_rule` to check the gradients of the ops called inside `detect_anomaly`."""

    def checked(node: Node, g: Array, wanted: Parents) -> Gradients:
        if node not in _lines:
            return chain_rule(node, g, wanted)
        with _watching(_lines[node]):
            gradients = chain_rule(node, g, wanted)
        if any(_has_nan(gradients[at]) for at in wanted):
            what = "was given a NaN" if _has_nan(g) else "made a NaN"
            raise FloatingPointError(
                f"the derivative of {node.op.name} {what} in the backward pass. "
                f"The op was called at\n  {_lines[node]}"
            )
        return gradients

    return checked if _lines else chain_rule


def users_line() -> str:
    """Return the innermost call outside minigrad and NumPy, formatted as in a traceback."""
    import linecache

    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame = frame.f_back
    file, number = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, number).strip()
    return f'File "{file}", line {number}, in {frame.f_code.co_name}\n    {source}'
