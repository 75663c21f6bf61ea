"""On the GPU, where a step's time is its number of launches: many calls become one kernel.

Elementwise calls, draws and short reductions are merged, whatever their shapes. Any other call
stays a call of CuPy's.
"""

import bisect
import functools
import heapq
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array, HostArray, devices
from minigrad.replay.cuda_source import Source, is_draw, is_entrywise, is_translatable, storing
from minigrad.replay.program import Block, Call, Window, assign

# ------------------------------------------------------------------------------------------- stages
# Sorting a program's calls into stages, each of which ends in one kernel.
#
# A stage first makes its calls of CuPy, in order. Then all its merged calls run at once, and thread i
# makes entry i of each result. So two merged calls can share a stage only if they touch different
# memory, or if the second needs just what its own thread has made. Each call goes as early as that
# allows.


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


# ------------------------------------------------------------------------------------------ kernels


MOST_CALLS = 64  # in one kernel, which can take 512 pointers
MOST_WORDS = 256  # that one launch carries
THREADS = 128  # in a block


class Kernel:
    """Compiled CUDA code, which a call launches with a thread for each of `size` entries."""

    def __init__(self, code: str, size: int):
        self.compiled = devices.array_module("gpu").RawKernel(code, "replayed")
        self.compiled.compile()  # now, since that could not be done during a capture
        self.grid = (-(-size // THREADS),)

    def __call__(self, *arguments: object) -> None:
        self.compiled(self.grid, (THREADS,), arguments)


class Words:
    """Puts `count` 64-bit words on the GPU. They travel as a kernel's arguments: no transfer."""

    def __init__(self, count: int):
        starts = range(0, count, MOST_WORDS)
        self.parts = [slice(start, min(start + MOST_WORDS, count)) for start in starts]
        self.kernels = [Kernel(storing(part), 1) for part in self.parts]

    def put(self, target: Array, words: HostArray) -> None:
        """Write the words where `target` begins, and onwards."""
        for part, kernel in zip(self.parts, self.kernels, strict=True):
            kernel(target, *words[part])


def number_writer(numbers: list[tuple[int, Window]]) -> Callable[[list[Any]], None]:
    """A function that, given a list of numbers, writes the one at each place into its 0-d window.

    The GPU's windows are moved side by side, two words apart, so that one launch fills them all.
    """
    buffers = [(place, w.array()) for place, w in numbers if w.block.device == "cpu"]
    on_gpu = [(place, w) for place, w in numbers if w.block.device == "gpu"]
    words, carrier = np.zeros(2 * len(on_gpu), np.uint64), Words(2 * len(on_gpu))
    target = devices.array_module("gpu" if on_gpu else "cpu").empty(words.nbytes, np.uint8)
    for at, (place, window) in enumerate(on_gpu):
        start = 2 * at * words.itemsize  # room for a complex number
        window.block.storage = target[start : start + window.dtype.itemsize]
        buffers.append((place, np.ndarray((), window.dtype, words, start)))

    def write(values: list[Any]) -> None:
        for place, buffer in buffers:
            buffer[()] = values[place]
        carrier.put(target, words)

    return write


def as_kernels(calls: list[Call], results: list[Window], all_products: bool) -> list[Call]:
    """The same work in fewer calls. With `all_products`, none of it is left to cuBLAS."""
    if not any(out.block.device == "gpu" for call in calls for out in call.outs):
        return calls
    calls = [part for call in calls for part in _simpler(call)]
    merged = {id(call) for call in calls if is_translatable(call, all_products)}
    draws = [call for call in calls if is_draw(call)]
    if not merged.issuperset(map(id, draws)):  # then all must keep their turns at the host's stream
        merged, draws = merged - set(map(id, draws)), []
    program, keys = _draw_keys(draws)

    stages = in_stages(calls, lambda call: id(call) in merged)
    spans = _private_blocks([call for stage in stages for call in stage], results)
    for stage in stages:
        program += [call for call in stage if id(call) not in merged]
        together = [call for call in stage if id(call) in merged]
        for start in range(0, len(together), MOST_CALLS):
            program.append(_kernel(together[start : start + MOST_CALLS], keys, spans))
    return program


def _simpler(call: Call) -> Iterator[Call]:
    """Calls that do the same work and may be merged, or else the call itself."""
    if call.function is np.concatenate:
        return _unjoined(call)
    return _multiplied_and_summed(call) if call.function is np.einsum else iter([call])


def _unjoined(call: Call) -> Iterator[Call]:
    """A concatenation as a copy of each part, as CuPy would make it."""
    axis = call.args[1] if len(call.args) > 1 else call.kwargs.get("axis", 0)
    is_plain = call.takes_out and type(axis) is int
    if not is_plain or call.outs[0].block in [window.block for window in call.reads]:
        yield call
        return
    whole, offset = call.outs[0], call.outs[0].offset
    for part in call.args[0]:
        yield Call(assign, (part,), {}, (whole._replace(offset=offset, shape=part.shape),), True)
        offset += part.shape[axis] * whole.strides[axis]


def _multiplied_and_summed(call: Call) -> Iterator[Call]:
    """An einsum of two like arrays, such as "ru,ru->u", as their product and then its sum."""
    found = re.fullmatch(r"(\w+),\1->(\w*)", str(call.args[0]))
    layouts = {(window.shape, window.dtype) for window in call.reads}
    if found and call.outs and not call.kwargs and len(call.reads) == 2 and len(layouts) == 1:
        (letters, kept), ((shape, dtype),) = found.groups(), layouts
        axes = tuple(axis for axis, letter in enumerate(letters) if letter not in kept)
        in_order = kept == "".join(letter for letter in letters if letter in kept)
        if dtype.kind == "f" and axes and in_order and len(set(letters)) == len(letters):
            strides = [math.prod(shape[at + 1 :]) * dtype.itemsize for at in range(len(shape))]
            block = Block("temporary", math.prod(shape) * dtype.itemsize, call.outs[0].block.device)
            products = Window(block, 0, shape, tuple(strides), dtype)
            yield Call(np.multiply, call.args[1:], {}, (products,), takes_out=True)
            yield Call(np.sum, (products, axes), {}, call.outs, takes_out=True)
            return
    yield call


def _private_blocks(calls: list[Call], results: list[Window]) -> dict[Block, tuple[Call, Call]]:
    """The first and the last call that touch each temporary, other than the results."""
    spans: dict[Block, tuple[Call, Call]] = {}
    for call in calls:
        for block in (*[window.block for window in call.reads], *call.writes):
            if block.role == "temporary":
                spans[block] = spans.get(block, (call,))[0], call
    for result in results:
        spans.pop(result.block, None)
    return spans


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
    store = functools.partial(_put_keys, Words(len(draws)), streams)
    calls = [Call(store, [keys[0]], {}, (), True, changes=(block,), effect=True)] if draws else []
    return calls, dict(zip(map(id, draws), keys, strict=True))


def _put_keys(words: Words, streams: list[Any], first: Array) -> None:
    words.put(first, np.array([stream.random_raw() for stream in streams], np.uint64))


# ------------------------------------------------------------------------------------------ capture
# CUDA graphs: a run of kernels is handed to the card once, and then launched as one.
#
# Only the program's own kernels are captured. They neither allocate nor transfer, and all that varies
# reaches them through fixed arrays. CuPy's calls and the host's checks run between the graphs.
#
# CuPy refuses cuBLAS during a capture, so matrix products become plain loops in the kernels, which
# will be slower for large matrices. That is why capture is off by default.


Step = Callable[[], object]


def as_graphs(calls: list[Call], program: list[Step]) -> list[Step]:
    """`program`, which has a step for each of the `calls`, with one for each run of kernels."""
    shorter: list[Step] = []
    pairs = zip(calls, program, strict=True)
    for ours, run in itertools.groupby(pairs, lambda pair: isinstance(pair[0].function, Kernel)):
        steps = [step for _, step in run]
        shorter += [_Graph(steps)] if ours and len(steps) > 1 else steps
    return shorter


class _Graph:
    def __init__(self, steps: list[Step]):
        self.steps = steps  # they hold the arrays and the code, which a graph does not keep alive
        # The default stream cannot capture. Capturing runs nothing.
        with devices.array_module("gpu").cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                for step in steps:
                    step()
            finally:
                self.graph = stream.end_capture()

    def __call__(self) -> None:
        self.graph.launch()  # on the current stream, in turn with all other work
