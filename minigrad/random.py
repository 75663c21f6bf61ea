"""Random numbers for both devices, from one small generator whose state can be saved.

Layers draw from the *current* generator. That is the one that `seed` set, unless a `with
generator:` block is open; a model opens its own, so it trains the same whatever else is running.
Each thread has its own current generator, and NumPy's global state is never touched.
"""

import math
import threading
from typing import Any, Self

import numpy as np

from minigrad.arrays import Array, Shape, counter_noise, devices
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
        if seed is None:
            seed = current().draw_seed()
        self._host = np.random.Generator(np.random.SFC64(seed))

    def __enter__(self) -> Self:
        _thread.opened.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _thread.opened.pop()

    @property
    def state(self) -> list[int]:
        """Six integers. Assign them back to repeat the numbers that followed."""
        state = self._host.bit_generator.state
        return [*map(int, state["state"]["state"]), state["has_uint32"], state["uinteger"]]

    @state.setter
    def state(self, values: list[int]) -> None:
        self._host.bit_generator.state = {
            "bit_generator": "SFC64",
            "state": {"state": np.array(values[:4], np.uint64)},
            "has_uint32": values[4],
            "uinteger": values[5],
        }

    def __getstate__(self) -> dict[str, Any]:
        return {"state": self.state}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if not vars(self):  # `load` and pickle call no constructor
            Generator.__init__(self, 0)
        self.state = saved["state"]

    def _source(self) -> "np.random.Generator":
        for journal in _thread.journals:
            if self not in journal:
                journal[self] = self.state
        return self._host

    def draw_seed(self) -> int:
        """A seed for another generator."""
        return int(self._source().integers(2**63))

    def uniform(self, shape: Shape, dtype: Any = np.float32, device: str | None = None) -> Array:
        """Uniform numbers strictly between 0 and 1, so that log u and log(1 − u) are finite."""
        shape, source = devices.checked_shape(shape), self._source()
        if _on_gpu(device):
            return counter_noise.uniform(source.bit_generator.random_raw(), shape, dtype)
        if np.dtype(dtype) != np.float32:
            out = source.random(shape, dtype=dtype)
            return np.maximum(out, float(np.finfo(dtype).epsneg), out=out)
        # 23 random bits under the exponent of 1.0 make a float in [1, 2), with no conversion.
        count = math.prod(shape)
        bits = source.bit_generator.random_raw((count + 1) // 2).view(np.uint32)[:count]
        bits >>= 9
        bits |= 0x3F800000
        out = bits.view(np.float32).reshape(shape)
        out -= 1 - 2.0**-24
        return out

    def normal(self, shape: Shape, dtype: Any = np.float32, device: str | None = None) -> Array:
        """Standard normal numbers."""
        shape = devices.checked_shape(shape)
        count = math.prod(shape)
        if not _on_gpu(device) and (np.dtype(dtype) != np.float32 or count < 2048):
            return self._source().standard_normal(shape, dtype=dtype)
        # Box-Muller vectorises, which NumPy's own method does not: √(−2 log u)·(cos, sin)(2πv).
        pairs = self.uniform((2, (count + 1) // 2), dtype, device)
        radius, angle = np.sqrt(-2 * np.log(pairs[0])), pairs[1] * (2 * math.pi)
        np.cos(angle, out=pairs[0])
        np.sin(angle, out=pairs[1])
        pairs *= radius
        return pairs.reshape(-1)[:count].reshape(shape)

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
        return (np.cumsum(reached, axis=-1) == 1).astype(p.dtype)

    def integers(self, high: int, shape: Shape, device: str | None = None) -> Array:
        """Integers from 0 to `high` − 1."""
        shape, source = devices.checked_shape(shape), self._source()
        if _on_gpu(device):
            return counter_noise.integers(source.bit_generator.random_raw(), shape, high)
        return source.integers(0, high, shape)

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
        self._current = current()

    def __enter__(self) -> None:
        self._resume = {generator: generator.state for generator in self._starts}
        for generator, state in self._starts.items():
            generator.state = state
        _thread.journals.append(self._starts)
        _thread.opened.append(self._current)

    def __exit__(self, *error: object) -> None:
        _thread.opened.pop()
        _thread.journals.pop()
        for generator, state in self._resume.items():
            generator.state = state


def current() -> Generator:
    """The generator that layers draw from in this thread."""
    if _thread.opened:
        return _thread.opened[-1]
    if _thread.default is None:
        _thread.default = Generator(int(np.random.default_rng().integers(2**63)))
    return _thread.default


def seed(value: int) -> None:
    """Restart this thread's default generator."""
    _thread.default = Generator(value)


def uniform(shape: Shape, dtype: Any = np.float32, device: str | None = None) -> Tensor:
    """A tensor of uniform numbers in (0, 1), from the current generator."""
    return Tensor(current().uniform(shape, dtype, device))


def normal(shape: Shape, dtype: Any = np.float32, device: str | None = None) -> Tensor:
    """A tensor of standard normal numbers, from the current generator."""
    return Tensor(current().normal(shape, dtype, device))
