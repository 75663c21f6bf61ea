"""The checks that stand around the core, so that no gradient is wrong in silence.

arguments.py    what an op or a backward pass may be given, and what an op must return
unsupported.py  a NumPy function that we lack is named, with the way out
memory.py       a graph never sees its saved values change
views.py        a view follows the tensor that it looks into
writes.py       assignments, `+=` and `out=`, with NumPy's meaning
leaks.py        a tracked value becomes a constant only on purpose
custom.py       a user's op or rule cannot change its arguments
ignored.py      the NaN of an entry that was not used stays out of the gradient
complex_values.py  only the ops that are right for complex values take them
anomaly.py      `detect_anomaly`

This file attaches them to the points that `core/hooks.py` names.
"""

from collections.abc import Collection

import numpy as np

from minigrad.arrays.types import Arguments, Array, Function, Keywords
from minigrad.core import IMPLEMENTATIONS, Node, Primitive, Tensor, hooks, is_recording
from minigrad.core.graph import Graph, Pass, Step
from minigrad.guards import (
    anomaly,
    arguments,
    custom,
    ignored,
    leaks,
    memory,
    writes,
)


def _before_op(
    op: Primitive, args: Arguments, values: list[object], parents: dict[int, Node], kwargs: Keywords
) -> None:
    arguments.prepare(op, args, values, parents, kwargs)
    if parents and is_recording.get():
        leaks.mark_severed_arguments(args, parents)
        memory.keep_copies(op, args, values, kwargs)


def _after_op(op: Primitive, args: Arguments, result: Tensor) -> Tensor:
    result = arguments.checked_result(op, result)
    if result.node is None:
        leaks.pass_on_severance(args, result)
    if hooks.alerts:
        anomaly.check_result(op, args, result)
    return result


def _on_failure(function: Function, args: Arguments, kwargs: Keywords) -> None:
    if isinstance(function, Primitive):
        arguments.check_one_device(function.name, args)
    else:
        custom.check_arguments(function, IMPLEMENTATIONS[function], args, kwargs)


def _on_unknown(tensor: Tensor, function: Function, args: Arguments, kwargs: Keywords) -> object:
    if "out" in kwargs:
        return writes.call_with_out(function, args, kwargs)
    return custom.call_fallback(tensor, function, args, kwargs)


def _around_backward(
    run: Pass, graph: Graph, seed: Array, targets: Collection[Node], retain: bool, step: Step
) -> dict[Node, Array]:
    leaks.check_whole(graph)
    memory.check_unchanged(graph)
    arguments.check_complex_graph(graph)
    with np.errstate(over="ignore"):  # slopes such as 1 / cosh² a are rightly 0 after an overflow
        found = ignored.run_guarded(run, graph, seed, targets, retain, step)
    return {**leaks.severed(memory.unshared(found), isinstance(seed, Tensor))}


_ON_ACCESS = {"write": memory.note_write, "expose": memory.expose, "share": memory.disown}

hooks.before_op = _before_op
hooks.after_op = _after_op
hooks.on_failure = _on_failure
hooks.on_define = custom.shielded
hooks.on_unknown = _on_unknown
hooks.on_access = lambda array, purpose: _ON_ACCESS[purpose](array)
hooks.on_seed = arguments.checked_seed
hooks.around_backward = _around_backward
