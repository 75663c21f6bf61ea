"""Corruption processes C(x̃ | x), shared by the DAE, the GSN, the Ladder network and Tagger.

Each is called as `corrupt(x, rng)` on an array or a tensor, and treats every entry independently.
The result is on the device of `x`, and gradients reach the entries of `x` that are not replaced.
"""

import math

import numpy as np

import minigrad as mg
from minigrad import nn
from minigrad.arrays import Array, devices
from minigrad.random import Generator


class Corruption(mg.Saveable):
    """Base class of the corruption processes. A subclass writes `__call__(x, rng)` to draw x̃."""

    def __call__(self, x: Array, rng: Generator) -> Array:
        raise NotImplementedError(f"{type(self).__name__} has no __call__ method")


class GaussianCorruption(Corruption):
    """Additive Gaussian noise: x̃ = x + std·ε, with ε standard normal."""

    def __init__(self, std: float):
        if not 0 <= std < math.inf:
            raise ValueError(f"the noise's standard deviation must be 0 or more, got {std}")
        self.std = float(std)

    def __call__(self, x: Array, rng: Generator) -> Array:
        with rng:
            return nn.gaussian_noise(x if x.dtype.kind == "f" else x.astype(np.float32), self.std)


class MaskingCorruption(Corruption):
    """Sets each entry to 0 with `probability`. Unlike in dropout, the rest are not rescaled."""

    def __init__(self, probability: float):
        self.probability = _checked(probability)

    def __call__(self, x: Array, rng: Generator) -> Array:
        return x * (_uniform(x, rng) >= self.probability)


class SaltAndPepperCorruption(Corruption):
    """Replaces each entry by a fair coin, 0 or 1, with `probability`.

    A bit therefore flips half as often: to flip with probability b, give 2b.
    """

    def __init__(self, probability: float):
        self.probability = _checked(probability)

    def __call__(self, x: Array, rng: Generator) -> Array:
        u = _uniform(x, rng)  # one draw decides both whether an entry is replaced, and by what
        return x * (u >= self.probability) + (u < self.probability / 2)


def _checked(probability: float) -> float:
    if not 0 <= probability <= 1:
        raise ValueError(f"the probability of corruption must lie in [0, 1], got {probability}")
    return float(probability)


def _uniform(x: Array, rng: Generator) -> Array:
    """Uniform draws from [0, 1), in the shape and on the device of x."""
    return rng.uniform(x.shape, np.float32, devices.device_of(mg.raw(x)))
