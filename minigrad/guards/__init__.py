"""The checks that stand around the core, so that no gradient is wrong in silence.

arguments.py    what an op or a backward pass may be given, and what an op must return
unsupported.py  a NumPy function that we lack is named, with the way out
memory.py       a graph never sees its saved values change
views.py        a view follows the tensor that it looks into
writes.py       assignments, `+=` and `out=`, with NumPy's meaning
leaks.py        a tracked value becomes a constant only on purpose
custom.py       a user's op or rule cannot change its arguments
ignored.py      the NaN of an entry that was not used stays out of the gradient
anomaly.py      `detect_anomaly`

This file attaches them to the points that `core/hooks.py` names.
"""

import numpy as np

from minigrad.arrays.types import Arguments, Keywords
from minigrad.core import Node, Primitive, Tensor, hooks, is_recording
from minigrad.core.backward import BackwardPass
from minigrad.guards import anomaly, arguments, custom, ignored, leaks, memory, unsupported, writes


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


def _around_backward(backward: BackwardPass) -> dict[Node, Tensor]:
    leaks.check_whole(backward.graph)
    memory.check_unchanged(backward.graph)
    with np.errstate(over="ignore"):  # slopes such as 1 / cosh² a are rightly 0 after an overflow
        found = ignored.run_guarded(backward, anomaly.run_watched)
    return leaks.severed(memory.unshared(found), backward.create_graph)


hooks.before_op = _before_op
hooks.after_op = _after_op
hooks.on_failure = arguments.check_one_device
hooks.on_define = custom.shielded
hooks.on_unknown = unsupported.fallback
hooks.on_mismatch = unsupported.check_arguments
hooks.on_out = writes.call_with_out
hooks.on_write = memory.note_write
hooks.on_lend = memory.lend
hooks.on_share = memory.disown
hooks.on_seed = arguments.checked_seed
hooks.around_backward = _around_backward
