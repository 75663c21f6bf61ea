"""The training steps that the benchmark times. Each module has `WORKLOADS`, a dict of builders.

A builder takes a library's name and a device, and returns a `Step`, or None if that library has no
version of the work. It imports only the library asked for, so that memory can be measured apart.
All libraries start from the same weights and data, made with NumPy from a fixed seed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

REPLAY = True  # the runner turns it off for its "plain" column


def replayed(step: Callable[..., Any]) -> Callable[..., Any]:
    """One of minigrad's steps, under `mg.jit` unless the plain path is being timed."""
    import minigrad as mg

    return mg.jit(step) if REPLAY else step


def as_it_is(step: Callable[..., Any]) -> Callable[..., Any]:
    return step


class Step(NamedTuple):
    """One library's version of a piece of work."""

    run: Callable[[], object]  # one full step, the thing that is timed
    # NumPy arrays (a loss, some gradients) that every library must agree on. It is called once,
    # before any step, with noise switched off or shared.
    fingerprint: Callable[[], list[Any]]
    steps: int = 1  # how many steps one call of `run` takes
