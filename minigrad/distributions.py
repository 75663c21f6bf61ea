"""The distributions that a layer of units can have, given the input `a` that reaches it.

    Bernoulli()         x is 1 with probability σ(a), and otherwise 0
    Gaussian(log_std)   x is real, with mean a
    Categorical(sizes)  x is one-hot, with probabilities softmax(a)

`a` and x have shape (..., units). Means and log-probabilities take arrays or tensors, and can be
differentiated. Samples are plain arrays, drawn by the current generator, and carry no gradient.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from minigrad import random
from minigrad.arrays import devices
from minigrad.arrays.types import Array, Operand
from minigrad.core import primitive, raw
from minigrad.ops.special import log_softmax, sigmoid, softmax
from minigrad.saving.saveable import Saveable

__all__ = ["Bernoulli", "Categorical", "Distribution", "Gaussian"]

_SMOOTHING = 1e-3  # keeps the logit of a value that was never seen finite


class Distribution(Saveable):
    """Base class: p(x | a), where the units, or groups of them, are independent given `a`."""

    def mean(self, a: Array) -> Array:
        """E[x | a]."""
        raise NotImplementedError

    def input_for(self, mean: Array) -> Array:
        """The `a` whose mean is about `mean`. It is smoothed to be finite at a mean of 0 or 1."""
        raise NotImplementedError

    def sample(self, a: Array) -> Array:
        """A draw from p(x | a)."""
        raise NotImplementedError

    def log_terms(self, x: Array, a: Array) -> Array:
        """Each unit's term of log p(x | a). `x` and `a` broadcast."""
        raise NotImplementedError

    def log_prob(self, x: Array, a: Array, known: Array | None = None) -> Array:
        """log p(x | a), summed over the last axis: one value for each row.

        Units where the mask `known` is false are left out of the sum, and their x may be NaN.
        """
        if known is None:
            return self.log_terms(x, a).sum(axis=-1)
        terms: Array = np.where(known, self.log_terms(np.where(known, x, 0), a), 0)
        return terms.sum(axis=-1)


@primitive(elementwise=True)
def _bernoulli_terms(x: Array, a: Array) -> Array:
    """x·a − softplus(a), computed as (x − 1[a > 0])·a − log(1 + exp(−|a|)).

    That form neither overflows nor subtracts two large numbers. In it, 0·∞ counts as 0.
    """
    is_finite = devices.surely_finite(a)
    surprise = x - (a > 0)  # 0 where x is the more likely value
    finite = a if is_finite else np.where(surprise == 0, 0, a)
    return surprise * finite - np.log1p(np.exp(-np.abs(a)))


_bernoulli_terms.vjp(0)(lambda g, out, x, a: g * a)
_bernoulli_terms.vjp(1)(lambda g, out, x, a: g * (x - sigmoid(a)))


class Bernoulli(Distribution):
    """Units that are 1 with probability σ(a), and otherwise 0 (Berglund 2017, Eq. 2.10).

    A logit may be infinite. An x between 0 and 1 is read as a probability: its log-probability is
    the mean over binary draws from it, which is minus the cross-entropy.
    """

    def mean(self, a: Array) -> Array:
        return sigmoid(a)

    def input_for(self, mean: Array) -> Array:
        return np.log((mean + _SMOOTHING) / (1 - mean + _SMOOTHING))

    def sample(self, a: Array) -> Array:
        return random.current().bernoulli(sigmoid(raw(a)))

    def log_terms(self, x: Array, a: Array) -> Array:
        """x log σ(a) + (1 − x) log(1 − σ(a))."""
        return _bernoulli_terms(x.astype(a.dtype, copy=False), a)


class Gaussian(Distribution):
    """Real units with mean a and standard deviation σ = exp(`log_std`).

    `log_std` is a number, or broadcasts with a. If it is a parameter, `log_prob` trains it.
    """

    def __init__(self, log_std: Operand = 0.0):
        self.log_std = log_std

    def mean(self, a: Array) -> Array:
        return a

    def input_for(self, mean: Array) -> Array:
        return mean

    def sample(self, a: Array) -> Array:
        return raw(a) + math.e ** raw(self.log_std) * random.current().normal_like(a)

    def log_terms(self, x: Array, a: Array) -> Array:
        """−(x − a)² / 2σ² − log σ − ½ log 2π."""
        z = (x - a) * math.e**-self.log_std
        return -0.5 * np.square(z) - (self.log_std + 0.5 * math.log(2 * math.pi))


class Categorical(Distribution):
    """One-hot units with probabilities softmax(a). A logit of −∞ rules its class out.

    With `sizes`, the last axis holds several one-hot groups side by side, one for each categorical
    variable. `sizes` lists their numbers of classes.
    """

    def __init__(self, sizes: Sequence[int] | None = None):
        if sizes is not None and (np.ndim(sizes) != 1 or any(n < 1 or n % 1 for n in sizes)):
            raise ValueError(f"sizes must list each group's number of classes, got {sizes!r}")
        self.sizes = None if sizes is None else [int(size) for size in sizes]

    def by_group(self, f: Callable[[Array], Array], a: Array) -> Array:
        """Apply `f`, a function along the last axis, to each group of `a`. Join the results."""
        if self.sizes is None:
            return f(a)
        if sum(self.sizes) != a.shape[-1]:
            raise ValueError(f"groups of sizes {self.sizes} do not make up {a.shape[-1]} units")
        parts, start, rows = [], 0, a.shape[:-1]
        for size, run in itertools.groupby(self.sizes):  # one call for adjacent groups of one size
            count = len(list(run))
            out = f(a[..., start : start + count * size].reshape(*rows, count, size))
            parts.append(out.reshape(*rows, count * out.shape[-1]))
            start += count * size
        return np.concatenate(parts, axis=-1)

    def mean(self, a: Array) -> Array:
        return self.by_group(softmax, a)

    def input_for(self, mean: Array) -> Array:
        return np.log(mean + _SMOOTHING)

    def sample(self, a: Array) -> Array:
        return self.by_group(lambda group: random.current().categorical(softmax(group)), raw(a))

    def log_terms(self, x: Array, a: Array) -> Array:
        """x log softmax(a), in which 0·∞ counts as 0."""
        log_p = self.by_group(log_softmax, a)
        return x.astype(a.dtype, copy=False) * np.where((x == 0) & (log_p == -np.inf), 0, log_p)
