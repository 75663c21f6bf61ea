"""Running a chain of elementwise calls on large arrays piece by piece.

Call by call, each result goes out to main memory and comes back for the next. A piece of it stays
in the cache, and a value that is needed only within the chain never exists at full size.
"""

import functools
from collections.abc import Iterator

from minigrad.arrays.devices import PIECE
from minigrad.replay.program import Block, Call, Window


def chains(calls: list[Call], least: int) -> Iterator[list[Call]]:
    """The calls in order, as runs that may be done entry by entry. Other calls come alone."""
    chain: list[Call] = []
    for call in calls:
        if chain and not _continues(chain, call, least):
            yield chain
            chain = []
        chain.append(call)
    if chain:
        yield chain


def _continues(chain: list[Call], call: Call, least: int) -> bool:
    first = chain[0]
    if not (first.is_elementwise and call.is_elementwise and first.outs[0].size >= least):
        return False
    if call.outs[0].shape != first.outs[0].shape:
        return False
    return len(chain) < 64 and not _mixes([*chain, call])


def _mixes(chain: list[Call]) -> bool:
    """Whether a block that is written is seen through two windows, so that pieces would mix."""
    written = {link.outs[0].block: link.outs[0] for link in chain}
    windows = [window for link in chain for window in (*link.reads, *link.outs)]
    return any(written.get(window.block, window) != window for window in windows)


def private_blocks(calls: list[Call], results: list[Window]) -> dict[Block, tuple[Call, Call]]:
    """The first and the last call that touch each temporary, other than the results."""
    spans: dict[Block, tuple[Call, Call]] = {}
    for call in calls:
        for block in (*[window.block for window in call.reads], *call.writes):
            if block.role == "temporary":
                spans[block] = spans.get(block, (call,))[0], call
    for result in results:
        spans.pop(result.block, None)
    return spans


def in_pieces(calls: list[Call], results: list[Window]) -> list[Call]:
    spans, split = private_blocks(calls, results), []
    for chain in chains(calls, least=2 * PIECE):
        # Only large elementwise calls that do not mix ever share a chain.
        if len(chain) == 1 or chain[0].outs[0].block.device != "cpu":
            split += chain
            continue
        blocks = {link.outs[0].block for link in chain}
        inner = {b for b in blocks if b in spans and all(end in chain for end in spans[b])}
        split += _pieces(chain, inner)
    return split


def _pieces(chain: list[Call], inner: set[Block]) -> Iterator[Call]:
    """The chain for each run of rows along the axis that lies outermost in memory."""
    whole = chain[0].outs[0]
    axis = _outermost_axis(whole)
    length = whole.shape[axis]
    count = min(round(whole.size / PIECE), length)
    for number in range(count):
        rows = range(length * number // count, length * (number + 1) // count)
        small = {b: Block("temporary", b.nbytes // length * len(rows), "cpu") for b in inner}
        piece = functools.partial(_piece, axis - len(whole.shape), rows, length, small)
        for link in chain:
            yield link.with_windows(piece)


def _piece(
    axis: int, rows: range, length: int, small: dict[Block, Block], window: Window
) -> Window:
    """`axis` counts from the end, since broadcasting aligns the last axes."""
    block, offset, shape, strides, dtype = window
    if len(shape) < -axis or shape[axis] == 1:
        return window
    shape = (*shape[:axis], len(rows), *shape[len(shape) + axis + 1 :])
    if block in small and not offset and strides[axis] * length == block.nbytes:
        return Window(small[block], 0, shape, strides, dtype)
    return Window(block, offset + rows.start * strides[axis], shape, strides, dtype)


def _outermost_axis(window: Window) -> int:
    long_axes = [axis for axis, n in enumerate(window.shape) if n > 1]
    return max(long_axes, key=lambda axis: abs(window.strides[axis]))
