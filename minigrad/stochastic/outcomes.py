"""Every outcome of a random computation, found by running it once for each.

The computation needs no changes. It runs under a generator that follows a script where it would
toss a coin, and that multiplies up the probability of that script.
"""

import math
from collections.abc import Callable

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import raw
from minigrad.random import Generator

_REPEATS = 10  # of the first script, to catch randomness that bypasses the generator


class Scripted(Generator):
    """Its k-th discrete draw takes option `script[k]`, or the first option past the script's end.

    It gives up, and draws as usual, at a continuous draw or beyond `limit` outcomes.
    """

    def __init__(self, script: list[int], limit: int):
        super().__init__(0)
        self.script, self.limit = list(script), limit
        self.n_options: list[int] = []  # of each draw so far
        self.probability, self.gave_up = 1.0, False

    def bernoulli(self, p: Array) -> Array:
        return self.categorical(np.stack([1 - raw(p), raw(p)], axis=-1))[..., 1]

    def categorical(self, p: Array) -> Array:
        table = devices.asarray(raw(p), "cpu").reshape(-1, p.shape[-1])
        one_hot = np.zeros_like(table)
        for row, chances in zip(one_hot, table, strict=True):
            options = np.flatnonzero(chances)
            if len(options) > 1:
                self.n_options.append(len(options))
                if self.gave_up or math.prod(self.n_options) > self.limit:
                    return super().categorical(p)
                self.script += [0] * (len(self.n_options) - len(self.script))
                options = options[self.script[len(self.n_options) - 1] :]
            row[options[0]] = 1
            self.probability *= float(chances[options[0]] / chances.sum())
        return devices.asarray(one_hot.reshape(p.shape), devices.device_of(raw(p)))

    def _source(self) -> "np.random.Generator":
        self.gave_up = True
        return super()._source()

    def next_script(self) -> list[int] | None:
        """Count up like an odometer: advance the last draw that has an option left."""
        for k in reversed(range(len(self.n_options))):
            if self.script[k] + 1 < self.n_options[k]:
                return [*self.script[:k], self.script[k] + 1]
        return None


def all_outcomes(compute: Callable[[], Array], limit: int) -> tuple[Array, Array] | None:
    """Each result that `compute` can give, and its probability.

    None if there are more than `limit`, or if it is random in any other way than by the current
    generator's `bernoulli` and `categorical`.
    """
    results, probabilities = [], []
    script: list[int] | None = []
    while script is not None:
        with Scripted(script, limit) as generator:
            results.append(compute())
        if generator.gave_up or len(results) > limit:
            return None
        probabilities.append(generator.probability)
        script = generator.next_script()
    for _ in range(_REPEATS):
        with Scripted([], limit):
            if not np.allclose(compute(), results[0], rtol=1e-6, atol=0, equal_nan=True):
                return None
    return np.array(results), np.array(probabilities)
