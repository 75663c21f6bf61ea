"""Gradients through a coin flip

A binary unit h is 1 with probability p = σ(a). A sample has no derivative, but the mean loss E f(h)
has one. An estimator guesses it from samples, and pays in bias or variance (Berglund 2017, §3.6.3).
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import stochastic

# One coin has two outcomes, so every mean is a sum of two terms, and nothing has to be sampled.
# The score function, or REINFORCE, is (h − p)·f(h). Straight-through is σ′(a)·f′(h).


def f(h):  # the units lie along the last axis; the others are for samples and rows
    return ((h - 0.4) ** 2).sum(axis=-1)


a = np.linspace(-4, 4, 81)
p, h = mg.sigmoid(a), np.array([[0.0], [1.0]])
chances, exact = np.stack([1 - p, p]), p * (1 - p) * (f(h[1]) - f(h[0]))
estimates = {"reinforce": (h - p) * f(h)[:, None], "straight_through": p * (1 - p) * 2 * (h - 0.4)}
for name, estimate in estimates.items():
    mean = (chances * estimate).sum(axis=0)
    deviation = np.sqrt((chances * (estimate - mean) ** 2).sum(axis=0))
    plt.plot(a, mean, label=name)
    plt.fill_between(a, mean - deviation, mean + deviation, alpha=0.2)
    # `audit` does the same sums for any estimator, by running it once on every outcome. Its
    # angle is that between the estimator's mean and the true gradient.
    report = stochastic.audit(f, [a[20]], name)
    assert np.allclose([report.mean[0], report.variance[0]], [mean[20], deviation[20] ** 2])
    print(f"{name} at a = -2: {report}")

# REINFORCE is right on average. Straight-through is not: at a = −2 it even has the wrong sign. It
# is used because its variance stays low when there are many units, where REINFORCE's grows.
#
# To add an estimator, subclass one of two. A `ScoreFunction` gives what multiplies each sample's
# h − p, from the `values` of f, which have the M samples on their first axis. A `BackwardRule`
# gives the gradient for a, from g = f′(h), the sample h and its mean p. Most can ignore their last
# argument: `objective.n_samples` is M, and `units.logits` is a.


class MeanBaseline(stochastic.ScoreFunction):
    min_samples = 2

    def signal(self, values, objective):
        return values - values.mean(axis=0)


class Halfway(stochastic.BackwardRule):
    def backward(self, g, h, p, units):
        return abs(h - p) / 2 * g


# Subtracting a baseline from f lowers the variance, but one that includes a sample's own value
# shrinks the mean by (M − 1)/M. `Halfway` has the mean σ′(a)·(f′(0) + f′(1))/2, since |h − p| is
# the chance of the other outcome. That is exact for a quadratic f. The audit shows both.

logits = mg.tensor([0.3, -1.0], requires_grad=True)
report = stochastic.audit(f, logits, MeanBaseline(), n_samples=4)
assert report.exact and np.allclose(report.mean, 3 / 4 * report.gradient)
assert np.allclose(stochastic.audit(f, logits, Halfway()).bias, 0)

# In training, `expectation` estimates E f for each row, with the estimator's gradient. A rule can
# also be a layer, `stochastic.Bernoulli(Halfway())`, which samples in evaluation too.
# `models.SFNN([32, 8, 32], estimator=...)` is a whole network, and takes either kind.

stochastic.expectation(f, logits, MeanBaseline(), n_samples=4).mean().backward()
assert logits.grad.shape == (2,)

plt.plot(a, exact, "k--", label="the true gradient")
plt.gca().set(xlabel="logit a", ylabel="∂E f / ∂a", title="Mean and standard deviation, exactly")
plt.legend()
plt.savefig("05_coin_flip.png")

# In the library, the estimators are in `minigrad/stochastic/scores.py` and
# `minigrad/stochastic/rules.py`, and the audit is `minigrad/stochastic/auditing.py`.
