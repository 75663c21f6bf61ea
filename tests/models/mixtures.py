"""Rows from clusters of unequal size, and the shares that those clusters have of other rows."""

import numpy as np
from scipy import stats

from minigrad.distributions import Categorical


class Mixture:
    """`rows` lie around `centres`, with the `labels` that say which, in exactly the given shares.

    Binary and categorical rows have 4% of their values redrawn. Gaussian centres lie on a circle
    in the first two columns, 12 standard deviations from its middle.
    """

    def __init__(self, kind, shares, width, n=600):
        rng, count = np.random.default_rng(0), len(shares)
        self.shares, self.visible = np.array(shares), kind
        self.labels = rng.permutation(np.repeat(range(count), np.rint(n * self.shares).astype(int)))
        if kind == "gaussian":
            angles = 2 * np.pi * np.arange(count) / count + 0.5
            self.centres = (
                6 * np.stack([np.cos(angles), np.sin(angles)], 1)[:, np.arange(width) % 2]
            )
            rows = rng.normal(self.centres[self.labels], 0.5)
        else:
            levels = 2 if kind == "binary" else 3
            code = np.eye(levels)[:, 1:] if kind == "binary" else np.eye(levels)
            values = rng.integers(levels, size=(count, width))
            values[1] = (values[0] + 1) % levels
            noise = rng.integers(levels, size=(n, width))
            noisy = np.where(rng.random(noise.shape) < 0.04, noise, values[self.labels])
            self.centres, rows = code[values].reshape(count, -1), code[noisy].reshape(n, -1)
            self.visible = kind if kind == "binary" else Categorical([levels] * width)
        self.rows, self.width = rows.astype(np.float32), rows.shape[1]

    def error(self, rows):
        """The largest difference between a cluster's share of `rows` and its true share."""
        return np.abs(counts(rows, self.centres) / len(rows) - self.shares).max()


def nearest(rows, centres):
    return np.square(rows[:, None] - centres).sum(axis=2).argmin(axis=1)


def counts(rows, centres):
    return np.bincount(nearest(rows, centres), minlength=len(centres))


def fits(found, shares):
    """Whether counts fit `shares`. Exact binomial tests, with a false alarm under 10⁻⁶."""
    law = stats.binom(found.sum(), np.clip(shares, 0, 1))
    return bool(np.minimum(law.cdf(found), law.sf(found - 1)).min() > 1e-6 / (2 * len(found)))
