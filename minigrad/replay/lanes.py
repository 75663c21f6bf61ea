"""Sharing a large program between two cores.

BLAS has threads for a matrix product, but NumPy's elementwise calls use one core, and BLAS's idle
threads spin on the other. So here BLAS is held to one thread, and two Python threads each take half
of every large product and elementwise chain. Each half is fixed, so no result depends on timing.
"""

import functools
import math
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.replay.program import Call, Window

Work = Callable[[], object]
LEAST_PRODUCT = 2**23  # multiplications: a smaller product is done before a thread has woken
_in_use = threading.Lock()  # BLAS's number of threads belongs to the whole process


@functools.cache
def _blas() -> list[Any]:
    """The controls of the BLAS libraries, if threadpoolctl is installed."""
    try:
        from threadpoolctl import ThreadpoolController
    except ModuleNotFoundError:
        return []
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _multiplications(call: Call) -> int:
    if call.function is not np.matmul or call.outs[0].block.device != "cpu":
        return 0
    length: int = call.args[0].shape[-1]
    return call.outs[0].size * length


def is_worthwhile(calls: list[Call]) -> bool:
    """Whether BLAS has just two threads, and nearly all its work is in products to halve."""
    sizes = [(_multiplications(call), call) for call in calls if call.takes_out]
    large = sum(size for size, call in sizes if halves(call))
    if not large or large < 0.9 * sum(size for size, _ in sizes):
        return False
    return {library.num_threads for library in _blas()} == {2}


def halves(call: Call) -> list[Call]:
    """A large product of matrices as two, or no calls for anything else."""
    if not call.takes_out or _multiplications(call) < LEAST_PRODUCT:
        return []
    (a, b), (out,) = call.args, call.outs
    if min(len(a.shape), len(b.shape)) < 2 or out.block in (a.block, b.block):
        return []
    by_rows = out.shape[-2] >= out.shape[-1]  # so that the larger factor is read only once
    if min(out.shape[-2:]) < 2:
        return []
    axis = -2 if by_rows else -1
    return [
        Call(
            np.matmul,
            (_half(a, axis, lane), b) if by_rows else (a, _half(b, axis, lane)),
            {},
            (_half(out, axis, lane),),
            takes_out=True,
            lane=lane,
        )
        for lane in (1, 2)
    ]


def _half(window: Window, axis: int, lane: int) -> Window:
    shape, first = list(window.shape), math.ceil(window.shape[axis] / 2)
    shape[axis] = first if lane == 1 else shape[axis] - first
    offset = window.offset + (lane - 1) * first * window.strides[axis]
    return window._replace(offset=offset, shape=tuple(shape))


class _Helper:
    """The second thread. Two locks hand it work and wait for it, which is quicker than a queue."""

    def __init__(self) -> None:
        self.work: list[Work] = []
        self.error: BaseException | None = None
        self.begin, self.end = threading.Lock(), threading.Lock()
        self.begin.acquire()
        self.end.acquire()
        threading.Thread(target=self._serve, name="minigrad lane", daemon=True).start()

    @np.errstate(all="ignore")
    def _serve(self) -> None:
        while self.begin.acquire():
            try:
                _run(self.work)
            except BaseException as error:
                self.error = error
            self.work = []
            self.end.release()


_helper = functools.cache(_Helper)
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_helper.cache_clear)


def _run(work: list[Work]) -> None:
    for call in work:
        call()


def in_lanes(calls: list[Call], work: list[Work]) -> Work:
    """A function that does `work`, which is the bound `calls`, with each in its lane."""
    stages: list[tuple[list[Work], list[Work]]] = []
    before = -1
    for call, bound in zip(calls, work, strict=True):
        if call.lane != before and call.lane != 2:
            stages.append(([], []))
        stages[-1][call.lane == 2].append(bound)
        before = call.lane

    def run() -> None:
        if not _in_use.acquire(blocking=False):
            _run(work)
            return
        threads = [library.num_threads for library in _blas()]
        try:
            for library in _blas():
                library.set_num_threads(1)
            for ours, theirs in stages:
                _side_by_side(ours, theirs) if theirs else _run(ours)
        finally:
            for library, count in zip(_blas(), threads, strict=True):
                library.set_num_threads(count)
            _in_use.release()

    return run


def _side_by_side(ours: list[Work], theirs: list[Work]) -> None:
    helper = _helper()
    helper.work, helper.error = theirs, None
    helper.begin.release()
    try:
        _run(ours)
        helper.end.acquire()
    except BaseException:  # such as Ctrl-C. This helper may still be busy, so take a new one
        _helper.cache_clear()
        raise
    if helper.error is not None:
        raise helper.error
