"""A layer of stochastic units, given its logits: what an estimator needs to know about it."""

import numpy as np

from minigrad import distributions, random
from minigrad.arrays import Array, devices
from minigrad.core import Tensor, raw
from minigrad.nn.labels import indicators


class Units:
    """Units that are 1 with probability p = σ(a), and else 0 (Berglund 2017, Eq. 2.23).

    `logits` holds a, and `p` is a raw array. A sample h has shape `shape`: that of the logits, or
    one that they broadcast to. The score ∂log P(h)/∂a is h − p, also for `OneHotUnits`.
    """

    distribution: distributions.Distribution = distributions.Bernoulli()
    axes: tuple[int, ...] = (-1,)  # the last axes, which hold one row's units

    def __init__(self, logits: Tensor, shape: tuple[int, ...] | None = None):
        self.logits, self.shape = logits, logits.shape if shape is None else shape
        self.mean = self.distribution.mean
        self.p = self.mean(raw(logits))

    def log_prob(self, h: Array) -> Array:
        """log P(h) for each row, differentiable in the logits."""
        return self.distribution.log_terms(h, self.logits).sum(axis=self.axes)

    def spread(self, per_row: Array) -> Array:
        """One number for each row, with axes added so that it multiplies that row's units."""
        return per_row.reshape(*per_row.shape, *[1] * len(self.axes))

    def uniform(self) -> Array:
        """Uniform noise in the shape of a sample."""
        return random.current().uniform(self.shape, self.p.dtype, devices.device_of(self.p))

    def slope(self, p: Array, g: Array) -> Array:
        """Backpropagate `g` through `mean`, at the point where the mean is `p`."""
        return p * (1 - p) * g

    def sample(self) -> Array:
        """A draw of h, as a raw array."""
        return random.current().bernoulli(np.broadcast_to(self.p, self.shape))

    def noise(self) -> Array:
        """The noise z for which `mode(a + z)` is a draw of h."""
        u = self.uniform()
        return np.log(u / (1 - u))

    def mode(self, a: Array) -> Array:
        """The most likely h under the raw logits `a`."""
        return (a > 0).astype(a.dtype)

    def count(self) -> int:
        """How many states one row can take."""
        return 1 << self.shape[-1]

    def states(self, numbers: Array) -> Array:
        """The states with these numbers, which run from 0 to `count()` − 1."""
        return _digits(numbers, 2, self.shape[-1]).astype(self.p.dtype)


class OneHotUnits(Units):
    """One-hot units with probabilities softmax(a). The last two axes are (units, classes)."""

    distribution, axes = distributions.Categorical(), (-2, -1)

    def slope(self, p: Array, g: Array) -> Array:
        return p * (g - (p * g).sum(axis=-1, keepdims=True))

    def sample(self) -> Array:
        return random.current().categorical(np.broadcast_to(self.p, self.shape))

    def noise(self) -> Array:
        return -np.log(-np.log(self.uniform()))

    def mode(self, a: Array) -> Array:
        return indicators(a.argmax(axis=-1), self.shape[-1], a.dtype)

    def count(self) -> int:
        return int(self.shape[-1] ** self.shape[-2])

    def states(self, numbers: Array) -> Array:
        n_units, n_classes = self.shape[-2:]
        return indicators(_digits(numbers, n_classes, n_units), n_classes, self.p.dtype)


def arange(n: int, like: Array) -> Array:
    """0 to n − 1, on the device of the raw array `like`."""
    numbers: Array = devices.module_of(like).arange(n)
    return numbers


def _digits(numbers: Array, base: int, length: int) -> Array:
    return numbers[..., None] // base ** arange(length, numbers) % base
