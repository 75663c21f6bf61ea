"""On the GPU, where a step's time is its number of launches: many calls become one kernel.

The calls are sorted into stages, as early as their inputs allow. A stage's elementwise calls,
draws and short sums share a kernel, whatever their shapes. Thread i makes entry i of each result,
so a call can follow another within a stage only if it needs just what its own thread has made.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.replay.chunks import private_blocks
from minigrad.replay.cuda_source import Source, is_draw, is_entrywise, is_translatable, storing
from minigrad.replay.program import Block, Call, Window, assign

MOST_CALLS = 64  # in one kernel, which can take 512 pointers
THREADS = 128  # in a block


class Kernel:
    """Compiled CUDA code, which a call launches with a thread for each of `size` entries."""

    def __init__(self, code: str, size: int):
        self.compiled = devices.array_module("gpu").RawKernel(code, "replayed")
        self.compiled.compile()  # now, since that could not be done during a capture
        self.grid = (-(-size // THREADS),)

    def __call__(self, *arguments: object) -> None:
        self.compiled(self.grid, (THREADS,), arguments)


def as_kernels(calls: list[Call], results: list[Window], all_products: bool) -> list[Call]:
    """The same work in fewer calls. With `all_products`, none of it is left to cuBLAS."""
    if not any(out.block.device == "gpu" for call in calls for out in call.outs):
        return calls
    calls = [part for call in calls for part in _unjoined(call)]
    merged = {id(call) for call in calls if is_translatable(call, all_products)}
    draws = [call for call in calls if is_draw(call)]
    if not merged.issuperset(map(id, draws)):  # then all must keep their turns at the host's stream
        merged, draws = merged - set(map(id, draws)), []
    program, keys = _draw_keys(draws)

    stages = _stages(calls, merged)
    spans = private_blocks([call for stage in stages for call in stage], results)
    for stage in stages:
        program += [call for call in stage if id(call) not in merged]
        together = [call for call in stage if id(call) in merged]
        for start in range(0, len(together), MOST_CALLS):
            program.append(_kernel(together[start : start + MOST_CALLS], keys, spans))
    return program


def _unjoined(call: Call) -> Iterator[Call]:
    """A concatenation as a copy of each part, as CuPy would make it. Any other call as it is."""
    axis = call.args[1] if len(call.args) > 1 else call.kwargs.get("axis", 0)
    is_plain = call.function is np.concatenate and call.takes_out and type(axis) is int
    if not is_plain or call.outs[0].block in [window.block for window in call.reads]:
        yield call
        return
    whole, offset = call.outs[0], call.outs[0].offset
    for part in call.args[0]:
        yield Call(assign, (part,), {}, (whole._replace(offset=offset, shape=part.shape),), True)
        offset += part.shape[axis] * whole.strides[axis]


def _stages(calls: list[Call], merged: set[int]) -> list[list[Call]]:
    """Each stage's other calls, in order, and then those that are `merged` into its kernel."""
    world = Block("state", 0, "cpu")  # a check keeps its place among the writes to state
    stage: dict[int, int] = {}
    writer: dict[Block, list[Call]] = defaultdict(list)
    readers: dict[Block, list[Call]] = defaultdict(list)
    stages: dict[int, list[Call]] = defaultdict(list)

    def after(earlier: Call, call: Call, block: Block) -> int:
        waits = id(earlier) in merged and not (id(call) in merged and _meet(earlier, call, block))
        return stage[id(earlier)] + waits

    for call in calls:
        reads, writes = [window.block for window in call.reads], call.writes
        if call.effect and id(call) not in merged:
            writes.append(world)
        elif any(block.role != "temporary" for block in writes):
            reads.append(world)
        needs = [after(other, call, block) for block in reads + writes for other in writer[block]]
        needs += [after(other, call, block) for block in writes for other in readers[block]]
        stage[id(call)] = max(needs, default=0)
        stages[stage[id(call)]].append(call)
        for block in reads:
            readers[block].append(call)
        for block in writes:
            writer[block], readers[block] = [call], []
    return [sorted(stages[at], key=lambda call: id(call) in merged) for at in sorted(stages)]


def _meet(first: Call, second: Call, block: Block) -> bool:
    """Whether each entry of `block` that the two calls touch belongs to one thread."""
    if any(w.block is block for c in (first, second) if not is_entrywise(c) for w in c.reads):
        return False
    windows = {w for call in (first, second) for w in (*call.reads, *call.outs) if w.block is block}
    return len(windows) == 1 and windows.pop().shape == first.outs[0].shape == second.outs[0].shape


def _kernel(
    calls: list[Call], keys: dict[int, Window], spans: dict[Block, tuple[Call, Call]]
) -> Call:
    written = {call.outs[0].block: None for call in calls}
    # What nothing else reads stays in registers.
    inner = {block for block in written if block in spans and all(c in calls for c in spans[block])}
    source = Source(calls, keys, inner)
    launch = Kernel(source.code, max(call.outs[0].size for call in calls))
    changes = tuple(block for block in written if block not in inner)
    return Call(launch, list(source.pointers), {}, (), takes_out=True, changes=changes)


def _draw_keys(draws: list[Call]) -> tuple[list[Call], dict[int, Window]]:
    """Calls that take each draw's key from the host's stream, and where they put the keys."""
    word = np.dtype(np.uint64)
    block = Block("temporary", len(draws) * word.itemsize, "gpu")
    keys = [Window(block, at * word.itemsize, (), (), word) for at in range(len(draws))]
    functions: list[Any] = [draw.function for draw in draws]
    streams = [function.args[0].bit_generator for function in functions]
    calls = []
    for start in range(0, len(draws), MOST_CALLS):
        some = slice(start, start + MOST_CALLS)
        put = functools.partial(_put_keys, Kernel(storing(len(keys[some])), 1), streams[some])
        calls.append(Call(put, [keys[start]], {}, (), changes=(block,), effect=True))
    return calls, dict(zip(map(id, draws), keys, strict=True))


def _put_keys(store: Kernel, streams: list[Any], first: Array) -> None:
    store(first, *[np.uint64(stream.random_raw()) for stream in streams])  # arguments: no transfer
