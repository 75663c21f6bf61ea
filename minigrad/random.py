"""Random numbers for both devices, from one small generator whose state can be saved.

Layers draw from the *current* generator. That is the one that `seed` set, unless a `with
generator:` block is open; a model opens its own, so it trains the same whatever else is running.
Each thread has its own current generator, and NumPy's global state is never touched.
"""

import functools
import threading
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import Array, Shape, devices, kinds, noise
from minigrad.arrays.types import Function
from minigrad.core import Tensor, raw
from minigrad.saving.saveable import Saveable

__all__ = ["Generator", "Replay", "current", "normal", "seed", "uniform"]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.default: Generator | None = None
        self.opened: list[Generator] = []
        self.journals: list[dict[Generator, list[int]]] = []


_thread = _ThreadState()


class Generator(Saveable):
    """A stream of random numbers. Its methods return raw arrays, on the default device or `device`.

    Without `seed` it is seeded from the current generator. A seed gives different numbers on the
    CPU and on the GPU.
    """

    def __init__(self, seed: int | None = None):
        kinds.unrecordable("it makes a random generator")
        # The seed that the program chose for this stream or its ancestor, for a checkpoint to
        # compare. It is None if the program chose none.
        self._chosen_seed: int | None
        if seed is None:
            seed, self._chosen_seed = current().draw_seed(), current()._chosen_seed
        else:
            self._chosen_seed = np.asarray(seed).tolist()
        self._host = np.random.Generator(np.random.SFC64(seed))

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

    def _from_format_1(self, state: dict[str, Any]) -> dict[str, Any]:
        self.__setstate__(state)
        return {}

    def _source(self) -> "np.random.Generator":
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
        return np.argsort(self.uniform(n, np.float64, device))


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
    if _thread.default is None:
        _thread.default = Generator(int(np.random.default_rng().integers(2**63)))
        _thread.default._chosen_seed = None
    return _thread.default


def seed(value: int) -> None:
    """Restart this thread's default generator."""
    _thread.default = Generator(value)


def uniform(shape: Shape, dtype: DTypeLike = np.float32, device: str | None = None) -> Tensor:
    """A tensor of uniform numbers in (0, 1), from the current generator."""
    return Tensor(current().uniform(shape, dtype, device))


def normal(shape: Shape, dtype: DTypeLike = np.float32, device: str | None = None) -> Tensor:
    """A tensor of standard normal numbers, from the current generator."""
    return Tensor(current().normal(shape, dtype, device))
