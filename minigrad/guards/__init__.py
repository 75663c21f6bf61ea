"""The guards: checks around the core that keep a gradient from being silently wrong.

arguments.py  checks the arguments and results of ops and backward passes, complex ones included
memory.py     the arrays that a graph has saved must not change before the backward pass
views.py      a view of a tensor sees the writes into its base
writes.py     assignments, `+=` and `out=` have NumPy's meaning, and can be differentiated
leaks.py      a tracked value becomes a constant only on purpose
custom.py     a user's op cannot change its arguments, and an unsupported function is explained
ignored.py    the NaN slope of an entry that was not used stays out of the gradient
anomaly.py    `detect_anomaly` finds the op that made the first NaN

This file attaches them to the hooks that `core/hooks.py` declares and describes.
"""

from collections.abc import Collection

import numpy as np

from minigrad.arrays.types import Arguments, Array, Function, Keywords
from minigrad.core import IMPLEMENTATIONS, Node, Primitive, Tensor, hooks, is_recording
from minigrad.core.graph import ChainRule, Graph, Pass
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
        leaks.mark_cut_arguments(args, parents)
        memory.keep_copies(op, args, values, kwargs)


def _after_op(op: Primitive, args: Arguments, result: Tensor) -> Tensor:
    result = arguments.checked_result(op, result)
    if result.node is None:
        leaks.pass_on_cut(args, result)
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
    run: Pass, graph: Graph, seed: Array, targets: Collection[Node], retain: bool, step: ChainRule
) -> dict[Node, Array]:
    leaks.check_whole(graph)
    memory.check_unchanged(graph)
    arguments.check_complex_graph(graph)
    with np.errstate(over="ignore"):  # slopes such as 1 / cosh² a are rightly 0 after an overflow
        found = ignored.run_guarded(run, graph, seed, targets, retain, step)
    return {**leaks.marked_as_cut(memory.unshared(found), isinstance(seed, Tensor))}


_ON_ACCESS = {"write": memory.note_write, "expose": memory.expose, "share": memory.disown}

hooks.before_op = _before_op
hooks.after_op = _after_op
hooks.on_failure = _on_failure
hooks.on_define = custom.shielded
hooks.on_unknown = _on_unknown
hooks.on_access = lambda array, purpose: _ON_ACCESS[purpose](array)
hooks.on_seed = arguments.checked_seed
hooks.around_backward = _around_backward
