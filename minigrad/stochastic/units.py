"""A layer of stochastic units, given its logits: what an estimator needs to know about it."""

import math

import numpy as np

from minigrad import random
from minigrad.arrays import Array, devices
from minigrad.core import raw
from minigrad.ops.special import log_softmax, sigmoid, softmax, softplus


class Units:
    """Independent units with `logits` a and mean `p`, a raw array. A sample h has shape `shape`.

    That is the shape of the logits, or one that they broadcast to. For both kinds of unit, the
    score ∂log P(h)/∂a is h − p.
    """

    axes: tuple[int, ...]  # the last axes, which hold one row's units

    def __init__(self, logits: Array, shape: tuple[int, ...] | None = None):
        self.logits, self.shape = logits, logits.shape if shape is None else shape
        self.p = self.mean(raw(logits))

    def mean(self, a: Array) -> Array:
        """E[h] under the logits `a`."""
        raise NotImplementedError

    def slope(self, p: Array, g: Array) -> Array:
        """Backpropagate `g` through `mean`, at the point where the mean is `p`."""
        raise NotImplementedError

    def log_prob(self, h: Array) -> Array:
        """log P(h) for each row, differentiable in the logits."""
        raise NotImplementedError

    def sample(self) -> Array:
        """A draw of h, as a raw array."""
        raise NotImplementedError

    def noise(self) -> Array:
        """The noise z for which `mode(a + z)` is a draw of h."""
        raise NotImplementedError

    def mode(self, a: Array) -> Array:
        """The most likely h under the raw logits `a`."""
        raise NotImplementedError

    def count(self) -> int:
        """How many states one row can take."""
        raise NotImplementedError

    def states(self, numbers: Array) -> Array:
        """The states with these numbers, which run from 0 to `count()` − 1."""
        raise NotImplementedError

    def spread(self, per_row: Array) -> Array:
        """One number for each row, with axes added so that it multiplies that row's units."""
        return per_row.reshape(*per_row.shape, *[1] * len(self.axes))

    def uniform(self) -> Array:
        """Uniform noise in the shape of a sample."""
        return random.current().uniform(self.shape, self.p.dtype, devices.device_of(self.p))


class Binary(Units):
    """Units that are 1 with probability σ(a) and else 0 (Berglund 2017, Eq. 2.23)."""

    axes = (-1,)

    def mean(self, a: Array) -> Array:
        return sigmoid(a)

    def slope(self, p: Array, g: Array) -> Array:
        return p * (1 - p) * g

    def log_prob(self, h: Array) -> Array:
        return -softplus((1 - 2 * h) * self.logits).sum(axis=-1)

    def sample(self) -> Array:
        return random.current().bernoulli(np.broadcast_to(self.p, self.shape))

    def noise(self) -> Array:
        u = self.uniform()
        return np.log(u / (1 - u))

    def mode(self, a: Array) -> Array:
        return (a > 0).astype(a.dtype)

    def count(self) -> int:
        return 1 << self.shape[-1]

    def states(self, numbers: Array) -> Array:
        return _digits(numbers, 2, self.shape[-1]).astype(self.p.dtype)


class Categorical(Units):
    """One-hot units with probabilities softmax(a). The last two axes are (units, classes)."""

    axes = (-2, -1)

    def mean(self, a: Array) -> Array:
        return softmax(a)

    def slope(self, p: Array, g: Array) -> Array:
        return p * (g - (p * g).sum(axis=-1, keepdims=True))

    def log_prob(self, h: Array) -> Array:
        return np.where(h > 0, log_softmax(self.logits), 0).sum(axis=self.axes)  # 0·−∞ is NaN

    def sample(self) -> Array:
        return random.current().categorical(np.broadcast_to(self.p, self.shape))

    def noise(self) -> Array:
        return -np.log(-np.log(self.uniform()))

    def mode(self, a: Array) -> Array:
        return self._one_hot(a.argmax(axis=-1))

    def count(self) -> int:
        return math.prod([self.shape[-1]] * self.shape[-2])

    def states(self, numbers: Array) -> Array:
        return self._one_hot(_digits(numbers, self.shape[-1], self.shape[-2]))

    def _one_hot(self, classes: Array) -> Array:
        return (classes[..., None] == arange(self.shape[-1], classes)).astype(self.p.dtype)


def arange(n: int, like: Array) -> Array:
    """0 to n − 1, on the device of the raw array `like`."""
    return devices.array_module(devices.device_of(like)).arange(n)


def _digits(numbers: Array, base: int, length: int) -> Array:
    return numbers[..., None] // base ** arange(length, numbers) % base
