"""Sorting a program's calls into stages, each of which ends in one kernel.

A stage first makes its calls of CuPy, in order. Then all its merged calls run at once, and thread i
makes entry i of each result. So two merged calls can share a stage only if they touch different
memory, or if the second needs just what its own thread has made. Each call goes as early as that
allows.
"""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from minigrad.replay.cuda_source import is_entrywise
from minigrad.replay.program import Block, Call, Window


class _Access(NamedTuple):
    """One call's read or write of a window, or of a whole block if `window` is None."""

    block: Block
    window: Window | None
    writes: bool
    own_entry: bool  # whether thread i touches entry i of the window and no other
    merged: bool
    stage: int = 0


def in_stages(calls: list[Call], is_merged: Callable[[Call], bool]) -> list[list[Call]]:
    """The calls of each stage, with the merged ones last."""
    # A call that may raise keeps its place among the writes to state, so that it finds none to
    # undo that came after it. It "writes" this block, and they "read" it.
    errors = Block("state", 0, "cpu")
    history: dict[Block, list[_Access]] = defaultdict(list)  # each in order of stage
    stages: dict[int, list[Call]] = defaultdict(list)
    for call in calls:
        accesses = _accesses(call, is_merged(call), errors)
        stage = _earliest_stage(accesses, history)
        stages[stage].append(call)
        for access in accesses:
            bisect.insort(history[access.block], access._replace(stage=stage), key=_STAGE)
    return [sorted(stages[at], key=is_merged) for at in sorted(stages)]


_STAGE = attrgetter("stage")


def _accesses(call: Call, merged: bool, errors: Block) -> list[_Access]:
    entrywise = merged and is_entrywise(call)
    accesses = [
        *[
            _Access(w.block, w, False, entrywise and w.shape == call.outs[0].shape, merged)
            for w in call.reads
        ],
        *[_Access(w.block, w, True, merged, merged) for w in call.outs],
        *[_Access(block, None, True, False, merged) for block in call.changes],
    ]
    if not merged and (call.effect or call.may_raise):
        accesses.append(_Access(errors, None, True, False, merged))
    elif any(block.role != "temporary" for block in call.writes):
        accesses.append(_Access(errors, None, False, False, merged))
    return accesses


def _earliest_stage(accesses: list[_Access], history: dict[Block, list[_Access]]) -> int:
    """The first stage in which these accesses come after all earlier ones that they depend on."""
    stage = 0
    latest_first = [reversed(history[block]) for block in {a.block: None for a in accesses}]
    for earlier in heapq.merge(*latest_first, key=_STAGE, reverse=True):
        if earlier.stage < stage:
            break
        for access in accesses:
            if _depends(access, earlier):
                one_thread = access.own_entry and earlier.own_entry
                waits = earlier.merged and not (one_thread and access.window == earlier.window)
                stage = max(stage, earlier.stage + waits)
    return stage


def _depends(a: _Access, b: _Access) -> bool:
    if a.block is not b.block or not (a.writes or b.writes):
        return False
    return a.window is None or b.window is None or a.window.overlaps(b.window)
