"""On the GPU, where a step's time is its number of launches: many calls become one kernel.

Elementwise calls, draws and short reductions are merged, whatever their shapes. Any other call
stays a call of CuPy's.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minigrad.arrays import Array, HostArray, devices
from minigrad.replay.cuda_source import Source, is_draw, is_translatable, storing
from minigrad.replay.program import Block, Call, Window, assign
from minigrad.replay.stages import in_stages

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
