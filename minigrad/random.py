"""Random numbers for both devices, from one small generator whose state can be saved.

Layers draw from the *current* generator. That is the one that `seed` set, unless a `with
generator:` block is open; a model opens its own, so it trains the same whatever else is running.
Each thread has its own current generator, and NumPy's global state is never touched.

A forked process draws its own noise wherever the program chose no seed. A seeded stream goes on
in the child as it would in the parent, so give each worker of a seeded program its own seed.
"""

import functools
import itertools
import os
import sys
import threading
import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import Array, Shape, devices, kinds, noise
from minigrad.arrays.types import Function
from minigrad.core import Tensor, raw
from minigrad.saving.saveable import Saveable

__all__ = ["Generator", "Replay", "current", "integers", "normal", "permutation", "seed", "uniform"]


class _Streams:
    """Independent generators from one seed, or from the system's entropy if that is None."""

    def __init__(self, seed: int | None):
        self._seed, self._count = seed, itertools.count()

    def spawn(self) -> "Generator":
        child = np.random.SeedSequence(self._seed, spawn_key=(next(self._count),))
        generator = Generator(int(child.generate_state(1, np.uint64)[0]))
        generator._descend_from(np.asarray(self._seed).tolist())
        return generator


class _ThreadState(threading.local):
    """One thread's default generator, those of its open `with` blocks, and its `Replay`s."""

    def __init__(self) -> None:
        self.default: Generator | None = None
        self.spawned_by: _Streams | None = None  # None once this thread has called `seed`
        self.opened: list[Generator] = []
        self.journals: list[dict[Generator, list[int]]] = []


_thread = _ThreadState()
_entropy = _Streams(None)
_for_workers = _entropy  # until the main thread calls `seed`
_unseeded: "weakref.WeakSet[Generator]" = weakref.WeakSet()


class Generator(Saveable):
    """A stream of random numbers. Its methods return raw arrays, on the default device or `device`.

    Without `seed` it is seeded from the current generator. A seed gives different numbers on the
    CPU and on the GPU.
    """

    def __init__(self, seed: int | None = None):
        kinds.unrecordable("it makes a random generator")
        chosen = current()._chosen_seed if seed is None else np.asarray(seed).tolist()
        start = current().draw_seed() if seed is None else seed
        self._host = np.random.Generator(np.random.SFC64(start))
        self._descend_from(chosen)

    def _descend_from(self, chosen_seed: int | None) -> None:
        """Note the seed that the program chose for this stream or its ancestor, or None.

        A checkpoint compares it, and a fork restarts the streams that have none.
        """
        self._chosen_seed = chosen_seed
        if chosen_seed is None:
            _unseeded.add(self)

    def __enter__(self) -> Self:
        _thread.opened.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _thread.opened.pop()

    @property
    def state(self) -> list[int]:
        """Six integers. Assign them back to repeat the numbers that followed."""
        kinds.unrecordable("it reads a generator's state, as checkpoint does")
        state = self._host.bit_generator.state
        return [*map(int, state["state"]["state"]), state["has_uint32"], state["uinteger"]]

    @state.setter
    def state(self, values: list[int]) -> None:
        kinds.unrecordable("it sets a generator's state")
        self._host.bit_generator.state = {
            "bit_generator": "SFC64",
            "state": {"state": np.array(values[:4], np.uint64)},
            "has_uint32": values[4],
            "uinteger": values[5],
        }

    def __getstate__(self) -> dict[str, Any]:
        return {"state": self.state, "seed": self._chosen_seed}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if not vars(self):  # `load` and pickle call no constructor
            Generator.__init__(self, 0)
        self.state = [int(number) for number in saved["state"]][:6]
        self._chosen_seed = saved.get("seed")

    def _source(self) -> "np.random.Generator":
        """Return the NumPy generator to draw from, once each open `Replay` has saved its state."""
        for journal in _thread.journals:
            if self not in journal:
                journal[self] = self.state
        return self._host

    def draw_seed(self) -> int:
        """A seed for another generator."""
        kinds.unrecordable("it draws a seed")
        return int(self._source().integers(2**63))

    def uniform(
        self, shape: Shape, dtype: DTypeLike = np.float32, device: str | None = None
    ) -> Array:
        """Uniform numbers strictly between 0 and 1, so that log u and log(1 − u) are finite."""
        return self._draw(noise.uniform, shape, np.dtype(dtype), device)

    def normal(
        self, shape: Shape, dtype: DTypeLike = np.float32, device: str | None = None
    ) -> Array:
        """Standard normal numbers."""
        return self._draw(noise.normal, shape, np.dtype(dtype), device)

    def _draw(self, sample: Function, shape: Shape, option: object, device: str | None) -> Array:
        """Draw by `sample`, a function of arrays/noise.py, so that `jit` and `vmap` see the draw.

        `option` is its dtype, or its upper bound for integers.
        """
        sampler = functools.partial(sample, self._source(), _on_gpu(device), option)
        return kinds.draw(sampler, devices.checked_shape(shape))

    def uniform_like(self, a: Array) -> Array:
        """`uniform`, with the shape, dtype and device of an array or tensor."""
        return self.uniform(a.shape, a.dtype, devices.device_of(raw(a)))

    def normal_like(self, a: Array) -> Array:
        """`normal`, with the shape, dtype and device of an array or tensor."""
        return self.normal(a.shape, a.dtype, devices.device_of(raw(a)))

    def bernoulli(self, p: Array) -> Array:
        """Ones with probability `p` and zeros otherwise, in the dtype of `p`."""
        return (self.uniform_like(p) < raw(p)).astype(p.dtype)

    def categorical(self, p: Array) -> Array:
        """One-hot rows in the dtype of `p`, drawn with its probabilities along the last axis."""
        edges = np.cumsum(raw(p), axis=-1)
        reached = self.uniform_like(edges[..., -1:]) * edges[..., -1:] <= edges
        first: Array = np.cumsum(reached, axis=-1) == 1
        return first.astype(p.dtype)

    def integers(self, high: int, shape: Shape, device: str | None = None) -> Array:
        """Integers from 0 to `high` − 1."""
        return self._draw(noise.integers, shape, high, device)

    def permutation(self, n: int, device: str | None = None) -> Array:
        """0 to n − 1 in a random order."""
        return np.argsort(self.uniform((n,), np.float64, device))


def _on_gpu(device: str | None) -> bool:
    return devices.array_module(device) is not np


class Replay:
    """Repeats random draws. The second and later `with` blocks draw what the first one drew.

    That holds for every generator used inside, and leaves each where the first block left it.
    """

    def __init__(self) -> None:
        self._starts: dict[Generator, list[int]] = {}
        self._resume: dict[Generator, list[int]] = {}
        self._current, self._layers = current(), list(kinds.opened.layers)

    def __enter__(self) -> None:
        self._resume = {generator: generator.state for generator in self._starts}
        for generator, state in self._starts.items():
            generator.state = state
        _thread.journals.append(self._starts)
        _thread.opened.append(self._current)
        self._layers, kinds.opened.layers = kinds.opened.layers, self._layers  # as under `vmap`

    def __exit__(self, *error: object) -> None:
        self._layers, kinds.opened.layers = kinds.opened.layers, self._layers
        _thread.opened.pop()
        _thread.journals.pop()
        for generator, state in self._resume.items():
            generator.state = state


def is_replaying() -> bool:
    """Whether a `Replay` block is open in this thread."""
    return bool(_thread.journals)


def current() -> Generator:
    """The generator that layers draw from in this thread."""
    if _thread.opened:
        return _thread.opened[-1]
    if _thread.default is None or _thread.spawned_by is not None:
        streams = _entropy if _in_main_thread() else _for_workers
        if _thread.default is None or _thread.spawned_by is not streams:
            _thread.default, _thread.spawned_by = streams.spawn(), streams
    return _thread.default


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def seed(value: int) -> None:
    """Restart this thread's default generator.

    In the main thread, it also restarts each worker thread that has not called `seed` itself.
    Workers get independent streams, in the order in which they next draw. If several run at once
    that order varies, so start each task with a seed of its own.
    """
    global _for_workers
    _thread.default, _thread.spawned_by = Generator(value), None
    if _in_main_thread():
        _for_workers = _Streams(value)


def _restart_unseeded() -> None:
    """Reseed the unseeded generators after a fork, or every worker would draw the same noise."""
    for generator in list(_unseeded):
        if generator._chosen_seed is None:  # still, as it may have loaded a seeded state
            generator._host.bit_generator.state = np.random.SFC64().state


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_restart_unseeded)


def uniform(shape: Shape, dtype: DTypeLike = np.float32, device: str | None = None) -> Tensor:
    """A tensor of uniform numbers in (0, 1), from the current generator."""
    return Tensor(current().uniform(shape, dtype, device))


def normal(shape: Shape, dtype: DTypeLike = np.float32, device: str | None = None) -> Tensor:
    """A tensor of standard normal numbers, from the current generator."""
    return Tensor(current().normal(shape, dtype, device))


def integers(high: int, shape: Shape, device: str | None = None) -> Tensor:
    """A tensor of integers from 0 to `high` − 1, from the current generator."""
    return Tensor(current().integers(high, shape, device))


def permutation(n: int, device: str | None = None) -> Tensor:
    """A tensor of 0 to n − 1 in a random order, from the current generator."""
    return Tensor(current().permutation(n, device))
