"""Small random networks, and their expectations by plain loops that share no code with minigrad."""

import itertools

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import minigrad as mg
from minigrad import stochastic


class Problem:
    """Two binary units in one layer, or in two stacked ones, then f = sin(h·v + c) + h·v·h·v.

    `theta` holds 7 numbers: the logits (or a logit and a bias), a weight between the layers, and
    v, c and a scale of f. So there are parameters before, between and after the units.
    """

    def __init__(self, theta, depth):
        self.theta, self.depth = np.array(theta, float), depth

    def __repr__(self):
        return f"Problem({self.theta.tolist()}, {self.depth})"

    @staticmethod
    def f(t, first, second):
        s = first * t[3] + second * t[4]
        return t[6] * (np.sin(s + t[5]) + 0.25 * s * s)

    def network(self, t):
        def network(draw):
            if self.depth == 1:
                h = draw(t[:2])
                return self.f(t, h[..., 0], h[..., 1])
            first = draw(t[:1])
            return self.f(t, first[..., 0], draw(t[1] + t[2] * first)[..., 0])

        return network

    def states(self, t):
        """(probability, f) for each of the four states."""
        for first, second in itertools.product([0, 1], repeat=2):
            logits = np.array([t[0], t[1] + (t[2] * first if self.depth == 2 else 0)])
            signs = 2 * np.array([first, second]) - 1
            yield np.prod(1 / (1 + np.exp(-signs * logits))), self.f(t, first, second)

    def expectation(self, t):
        return sum(p * f for p, f in self.states(t))

    def log_expectation(self, t):
        return np.log(sum(p * np.exp(f) for p, f in self.states(t)))

    def criterion(self, t, m=2):
        total = 0
        for draws in itertools.product(self.states(t), repeat=m):
            p, f = np.array(draws).T
            total += p.prod() * np.log(np.exp(f).mean())
        return total

    def audit(self, estimator, **options):
        t = mg.tensor(self.theta, requires_grad=True)
        return stochastic.network_audit(self.network(t), [t], estimator, **options)


def finite_differences(function, x, step=1e-5):
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.array([(function(x + d) - function(x - d)) / (2 * step) for d in steps])


def numbers(shape, bound=2):
    return arrays(float, shape, elements=st.floats(-bound, bound, width=32), fill=st.nothing())


problems = st.builds(Problem, numbers(7), st.sampled_from([1, 2]))
THETA = [0.4, -0.9, 1.3, 1.5, -1.1, 0.3, 1.2]
