"""Passes that shorten a program. Each gives calls that leave the same results."""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from minigrad.replay.program import Block, Call, Window, assign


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
