"""Kernel fusion for the GPU, where a small step's time depends on its number of kernel launches.

Elementwise calls, random draws and short reductions are *merged*, whatever their shapes, into
generated kernels. Any other call is left to CuPy. This file schedules the calls into stages, builds
the kernels of each stage and, if asked, captures runs of kernels as CUDA graphs.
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
from minigrad.replay.program import Buffer, Call, StridedView, assign

# ------------------------------------------------------------------------------------------- stages
# A stage first makes its CuPy calls, in order. Then all its merged calls run in one kernel, where
# thread i computes entry i of each result. So two merged calls can share a stage only if they are
# independent, or if each thread of the second needs only what the same thread of the first has
# computed. Each call goes into the earliest stage that this allows.


class _Access(NamedTuple):
    """One call's read or write of a view, or of a whole buffer if `view` is None."""

    buffer: Buffer
    view: StridedView | None
    writes: bool
    own_entry: bool  # whether thread i touches entry i of the view and no other
    merged: bool
    stage: int = 0


def in_stages(calls: list[Call], is_merged: Callable[[Call], bool]) -> list[list[Call]]:
    """Schedule the calls into stages. Return each stage's calls, with the merged ones last."""
    # A call that may raise must keep its order with the writes to state, since a failed replay
    # undoes only the earlier ones. So it "writes" this dummy buffer, and they "read" it.
    errors = Buffer("state", 0, "cpu")
    history: dict[Buffer, list[_Access]] = defaultdict(list)  # each in order of stage
    stages: dict[int, list[Call]] = defaultdict(list)
    for call in calls:
        accesses = _accesses(call, is_merged(call), errors)
        stage = _earliest_stage(accesses, history)
        stages[stage].append(call)
        for access in accesses:
            bisect.insort(history[access.buffer], access._replace(stage=stage), key=_STAGE)
    return [sorted(stages[at], key=is_merged) for at in sorted(stages)]


_STAGE = attrgetter("stage")


def _accesses(call: Call, merged: bool, errors: Buffer) -> list[_Access]:
    """List a call's reads and writes, including those of the dummy buffer `errors`."""
    entrywise = merged and is_entrywise(call)
    accesses = [
        *[
            _Access(v.buffer, v, False, entrywise and v.shape == call.outs[0].shape, merged)
            for v in call.reads
        ],
        *[_Access(v.buffer, v, True, merged, merged) for v in call.outs],
        *[_Access(buffer, None, True, False, merged) for buffer in call.changes],
    ]
    if not merged and (call.effect or call.may_raise):
        accesses.append(_Access(errors, None, True, False, merged))
    elif any(buffer.role != "temporary" for buffer in call.writes):
        accesses.append(_Access(errors, None, False, False, merged))
    return accesses


def _earliest_stage(accesses: list[_Access], history: dict[Buffer, list[_Access]]) -> int:
    """Return the first stage in which these accesses follow all earlier ones they depend on."""
    stage = 0
    latest_first = [reversed(history[buffer]) for buffer in {a.buffer: None for a in accesses}]
    for earlier in heapq.merge(*latest_first, key=_STAGE, reverse=True):
        if earlier.stage < stage:
            break
        for access in accesses:
            if _depends(access, earlier):
                one_thread = access.own_entry and earlier.own_entry
                waits = earlier.merged and not (one_thread and access.view == earlier.view)
                stage = max(stage, earlier.stage + waits)
    return stage


def _depends(a: _Access, b: _Access) -> bool:
    """Whether two accesses must keep their order: they overlap, and at least one is a write."""
    if a.buffer is not b.buffer or not (a.writes or b.writes):
        return False
    return a.view is None or b.view is None or a.view.overlaps(b.view)


# ------------------------------------------------------------------------------------------ kernels


MOST_CALLS = 64  # in one kernel, which can take 512 pointers
MOST_WORDS = 256  # 64-bit arguments in one launch
THREADS = 128  # in a CUDA thread block


class Kernel:
    """A compiled CUDA kernel. Calling it launches one thread for each of `size` entries."""

    def __init__(self, code: str, size: int):
        self.compiled = devices.array_module("gpu").RawKernel(code, "replayed")
        self.compiled.compile()  # now, since that could not be done during a capture
        self.grid = (-(-size // THREADS),)

    def __call__(self, *arguments: object) -> None:
        self.compiled(self.grid, (THREADS,), arguments)


class Words:
    """Sends `count` 64-bit words to the GPU as kernel arguments, which avoids a memory transfer."""

    def __init__(self, count: int):
        starts = range(0, count, MOST_WORDS)
        self.parts = [slice(start, min(start + MOST_WORDS, count)) for start in starts]
        self.kernels = [Kernel(storing(part), 1) for part in self.parts]

    def put(self, target: Array, words: HostArray) -> None:
        """Write `words` to consecutive addresses, from the start of `target`."""
        for part, kernel in zip(self.parts, self.kernels, strict=True):
            kernel(target, *words[part])


def number_writer(numbers: list[tuple[int, StridedView]]) -> Callable[[list[Any]], None]:
    """Return a function that copies a replay's traced numbers into their 0-d input arrays.

    `numbers` pairs an index into that function's list of values with the view to fill. The buffers
    on the GPU are placed side by side, two words apart, so that one launch fills them all.
    """
    buffers = [(place, v.array()) for place, v in numbers if v.buffer.device == "cpu"]
    on_gpu = [(place, v) for place, v in numbers if v.buffer.device == "gpu"]
    words, carrier = np.zeros(2 * len(on_gpu), np.uint64), Words(2 * len(on_gpu))
    target = devices.array_module("gpu" if on_gpu else "cpu").empty(words.nbytes, np.uint8)
    for at, (place, view) in enumerate(on_gpu):
        start = 2 * at * words.itemsize  # room for a complex number
        view.buffer.storage = target[start : start + view.dtype.itemsize]
        buffers.append((place, np.ndarray((), view.dtype, words, start)))

    def write(values: list[Any]) -> None:
        for place, buffer in buffers:
            buffer[()] = values[place]
        carrier.put(target, words)

    return write


def as_kernels(calls: list[Call], results: list[StridedView], all_products: bool) -> list[Call]:
    """Return an equivalent program with GPU calls fused into kernels.

    With `all_products`, matrix products are fused too, where they would be left to cuBLAS.
    """
    if not any(out.buffer.device == "gpu" for call in calls for out in call.outs):
        return calls
    calls = [part for call in calls for part in _simpler(call)]
    merged = {id(call) for call in calls if is_translatable(call, all_products)}
    draws = [call for call in calls if is_draw(call)]
    # Draws take their keys from the host's generator in order, so merge all of them or none.
    if not merged.issuperset(map(id, draws)):
        merged, draws = merged - set(map(id, draws)), []
    program, keys = _draw_keys(draws)

    stages = in_stages(calls, lambda call: id(call) in merged)
    spans = _live_ranges([call for stage in stages for call in stage], results)
    for stage in stages:
        program += [call for call in stage if id(call) not in merged]
        together = [call for call in stage if id(call) in merged]
        for start in range(0, len(together), MOST_CALLS):
            program.append(_kernel(together[start : start + MOST_CALLS], keys, spans))
    return program


def _simpler(call: Call) -> Iterator[Call]:
    """Split a call into simpler ones that can be merged, or yield it unchanged."""
    if call.function is np.concatenate:
        return _concatenation_as_copies(call)
    return _multiplied_and_summed(call) if call.function is np.einsum else iter([call])


def _concatenation_as_copies(call: Call) -> Iterator[Call]:
    """Rewrite a concatenation as one copy for each part, into its slice of the result."""
    axis = call.args[1] if len(call.args) > 1 else call.kwargs.get("axis", 0)
    is_plain = call.takes_out and type(axis) is int
    if not is_plain or call.outs[0].buffer in [view.buffer for view in call.reads]:
        yield call
        return
    whole, offset = call.outs[0], call.outs[0].offset
    for part in call.args[0]:
        yield Call(assign, (part,), {}, (whole._replace(offset=offset, shape=part.shape),), True)
        offset += part.shape[axis] * whole.strides[axis]


def _multiplied_and_summed(call: Call) -> Iterator[Call]:
    """Rewrite an einsum such as "ru,ru->u" as an elementwise product and then a sum."""
    found = re.fullmatch(r"(\w+),\1->(\w*)", str(call.args[0]))
    layouts = {(view.shape, view.dtype) for view in call.reads}
    if found and call.outs and not call.kwargs and len(call.reads) == 2 and len(layouts) == 1:
        (letters, kept), ((shape, dtype),) = found.groups(), layouts
        axes = tuple(axis for axis, letter in enumerate(letters) if letter not in kept)
        in_order = kept == "".join(letter for letter in letters if letter in kept)
        if dtype.kind == "f" and axes and in_order and len(set(letters)) == len(letters):
            strides = [math.prod(shape[at + 1 :]) * dtype.itemsize for at in range(len(shape))]
            buffer = Buffer(
                "temporary", math.prod(shape) * dtype.itemsize, call.outs[0].buffer.device
            )
            products = StridedView(buffer, 0, shape, tuple(strides), dtype)
            yield Call(np.multiply, call.args[1:], {}, (products,), takes_out=True)
            yield Call(np.sum, (products, axes), {}, call.outs, takes_out=True)
            return
    yield call


def _live_ranges(calls: list[Call], results: list[StridedView]) -> dict[Buffer, tuple[Call, Call]]:
    """Return the first and the last call that touch each temporary, other than the `results`."""
    spans: dict[Buffer, tuple[Call, Call]] = {}
    for call in calls:
        for buffer in (*[view.buffer for view in call.reads], *call.writes):
            if buffer.role == "temporary":
                spans[buffer] = spans.get(buffer, (call,))[0], call
    for result in results:
        spans.pop(result.buffer, None)
    return spans


def _kernel(
    calls: list[Call], keys: dict[int, StridedView], spans: dict[Buffer, tuple[Call, Call]]
) -> Call:
    """Compile `calls` into one kernel, and return the call that launches it.

    `keys` has each draw's random key, by the id of its call, and `spans` the live ranges.
    """
    written = {call.outs[0].buffer: None for call in calls}
    # A temporary that is used only within this kernel stays in registers.
    inner = {
        buffer for buffer in written if buffer in spans and all(c in calls for c in spans[buffer])
    }
    source = Source(calls, keys, inner)
    launch = Kernel(source.code, max(call.outs[0].size for call in calls))
    changes = tuple(buffer for buffer in written if buffer not in inner)
    return Call(launch, list(source.pointers), {}, (), takes_out=True, changes=changes)


def _draw_keys(draws: list[Call]) -> tuple[list[Call], dict[int, StridedView]]:
    """Return the call that sends each draw a new key from the host's generator, and their views.

    The call comes in a list, which is empty without draws. The views are by the id of each draw.
    """
    word = np.dtype(np.uint64)
    buffer = Buffer("temporary", len(draws) * word.itemsize, "gpu")
    keys = [StridedView(buffer, at * word.itemsize, (), (), word) for at in range(len(draws))]
    functions: list[Any] = [draw.function for draw in draws]
    streams = [function.args[0].bit_generator for function in functions]
    store = functools.partial(_put_keys, Words(len(draws)), streams)
    calls = [Call(store, [keys[0]], {}, (), True, changes=(buffer,), effect=True)] if draws else []
    return calls, dict(zip(map(id, draws), keys, strict=True))


def _put_keys(words: Words, streams: list[Any], first: Array) -> None:
    words.put(first, np.array([stream.random_raw() for stream in streams], np.uint64))


# -------------------------------------------------------------------------------------- CUDA graphs
# CUDA graphs: a run of kernels is handed to the card once, and then launched as one.
#
# Only the program's own kernels are captured. They neither allocate nor transfer, and all that
# varies reaches them in fixed arrays. CuPy's calls and the host's checks run between the graphs.
#
# CuPy refuses cuBLAS during a capture, so matrix products become plain loops in the kernels, which
# will be slower for large matrices. That is why capture is off by default.


Launch = Callable[[], object]


def as_graphs(calls: list[Call], program: list[Launch]) -> list[Launch]:
    """Return `program`, the bound `calls`, with one CUDA graph for each run of several kernels."""
    shorter: list[Launch] = []
    pairs = zip(calls, program, strict=True)
    for ours, run in itertools.groupby(pairs, lambda pair: isinstance(pair[0].function, Kernel)):
        steps = [step for _, step in run]
        shorter += [_Graph(steps)] if ours and len(steps) > 1 else steps
    return shorter


class _Graph:
    """Kernel launches captured as a CUDA graph. Calling it launches them all."""

    def __init__(self, steps: list[Launch]):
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
