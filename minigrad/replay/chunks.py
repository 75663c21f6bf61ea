"""Running a chain of elementwise calls on large arrays piece by piece.

Call by call, each result goes out to main memory and comes back for the next. A piece of it stays
in the cache, and a value that is needed only within the chain never exists at full size.
"""

from collections.abc import Iterator

from minigrad.replay.program import Block, Call, Window

PIECE = 2**15  # entries: a handful of such float32 arrays fit in a core's L2 cache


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
    # A block that is written must be seen through one window only, or pieces would mix.
    seen: dict[Block, set[Window]] = {}
    for link in (*chain, call):
        for window in (*link.reads, *link.outs):
            seen.setdefault(window.block, set()).add(window)
    return len(chain) < 64 and all(len(seen[link.outs[0].block]) == 1 for link in (*chain, call))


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
        if len(chain) == 1 or chain[0].outs[0].block.device != "cpu":
            split += chain
            continue
        blocks = {link.outs[0].block for link in chain}
        inner = {b for b in blocks if b in spans and all(end in chain for end in spans[b])}
        split += [call for piece in pieces(chain, inner, PIECE) for call in piece]
    return split


def pieces(chain: list[Call], inner: set[Block], entries: int) -> Iterator[list[Call]]:
    """The chain for each run of rows along the axis that lies outermost in memory."""
    whole = chain[0].outs[0]
    axis = _outermost_axis(whole)
    length = whole.shape[axis]
    count = min(length, round(whole.size / entries))
    for number in range(count):
        rows = range(length * number // count, length * (number + 1) // count)
        small: dict[Block, Block] = {}

        def piece(window: Window, rows: range = rows, small: dict[Block, Block] = small) -> Window:
            block, offset, shape, strides, dtype = window
            at = axis - len(whole.shape) + len(shape)  # broadcasting aligns the last axes
            if at < 0 or shape[at] == 1:
                return window
            shape = (*shape[:at], len(rows), *shape[at + 1 :])
            if block in inner and not offset and strides[at] * length == block.nbytes:
                part = Block("temporary", strides[at] * len(rows), block.device)
                return Window(small.setdefault(block, part), 0, shape, strides, dtype)
            return Window(block, offset + rows.start * strides[at], shape, strides, dtype)

        yield [link.with_windows(piece) for link in chain]


def _outermost_axis(window: Window) -> int:
    long_axes = [axis for axis, n in enumerate(window.shape) if n > 1]
    return max(long_axes, key=lambda axis: abs(window.strides[axis]))
