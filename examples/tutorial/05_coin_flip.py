"""Gradients through a coin flip

A binary unit h is 1 with probability p = σ(a), where a is its logit. A sample of h has no
derivative with respect to a, but the expected loss E f(h) has one. A gradient estimator computes it
approximately from samples, and pays in bias or in variance (Berglund 2017, §3.6.3).
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import stochastic

# The score-function estimator, or REINFORCE, is (h − p)·f(h). The straight-through estimator
# backpropagates as if h were p, which gives σ′(a)·f′(h). One coin has only two outcomes, so the
# mean and variance of each estimator are sums of two terms, and nothing has to be sampled.


def f(h):  # the units lie along the last axis; the others are for samples and rows
    return ((h - 0.4) ** 2).sum(axis=-1)


a = np.linspace(-4, 4, 81)
p, h = mg.sigmoid(a), np.array([[0.0], [1.0]])
chances, exact = np.stack([1 - p, p]), p * (1 - p) * (f(h[1]) - f(h[0]))  # (2, 81) and (81,)
estimates = {"reinforce": (h - p) * f(h)[:, None], "straight_through": p * (1 - p) * 2 * (h - 0.4)}
_, (left, right) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
for name, estimate in estimates.items():
    mean = (chances * estimate).sum(axis=0)
    deviation = np.sqrt((chances * (estimate - mean) ** 2).sum(axis=0))
    left.plot(a, mean, label=name)
    left.fill_between(a, mean - deviation, mean + deviation, alpha=0.2)
    # `audit` does the same sums for any estimator, by running it once on every outcome. Its
    # angle is that between the estimator's mean and the true gradient.
    report = stochastic.audit(f, [a[20]], name)
    assert np.allclose([report.mean[0], report.variance[0]], [mean[20], deviation[20] ** 2])
    print(f"{name} at a = -2: {report}")

# REINFORCE is right on average. Straight-through is not: at a = −2 its mean even has the wrong
# sign. To see why it is used all the same, take n units, each with the logit 1, and measure the
# error in the first unit's gradient, √(bias² + variance). REINFORCE multiplies h − p by the whole
# loss, so every other unit adds to its noise. Straight-through uses only the loss's slope for this
# unit, which for this f does not depend on the others.

sizes, errors = range(1, 11), {name: [] for name in estimates}
for name, error in errors.items():
    for n in sizes:
        report = stochastic.audit(f, np.ones(n), name)  # exact: a sum over all 2ⁿ outcomes
        error.append(np.sqrt(report.bias[0] ** 2 + report.variance[0]))
    right.plot(sizes, error, "o-", label=name)
    print(f"{name}: error {error[0]:.2f} with 1 unit, {error[-1]:.2f} with 10")
assert errors["reinforce"][0] < errors["straight_through"][0]
assert errors["reinforce"][-1] > 5 * errors["straight_through"][-1]
bias = abs(stochastic.audit(f, [1.0], "straight_through").bias[0])

# So a fixed bias can cost less than a growing variance. REINFORCE has two remedies. Subtracting
# the mean loss from f, as a baseline, slows the growth of its error from n to √n. Averaging over M
# samples divides the error by √M, whereas no number of samples removes a bias.
#
# To add an estimator, subclass `ScoreFunction` or `BackwardRule`. The `signal` of a `ScoreFunction`
# is the factor on each sample's h − p. It gets the `values` of f, with the M samples on their first
# axis. The `backward` of a `BackwardRule` is the gradient for a, given g = f′(h), the sample h and
# its mean p. Most can ignore their last argument: `objective.n_samples` is M, `units.logits` is a.


class MeanBaseline(stochastic.ScoreFunction):
    min_samples = 2

    def signal(self, values, objective):
        return values - values.mean(axis=0)


class Halfway(stochastic.BackwardRule):
    def backward(self, g, h, p, units):
        return abs(h - p) / 2 * g


# The baseline of `MeanBaseline` includes each sample's own value, which shrinks the estimator's
# mean by the factor (M − 1)/M. `Halfway` has the mean σ′(a)·(f′(0) + f′(1))/2, since |h − p| is the
# chance of the other outcome. That is exact for a quadratic f. The audit confirms both.

logits = mg.tensor([0.3, -1.0], requires_grad=True)
report = stochastic.audit(f, logits, MeanBaseline(), n_samples=4)
assert report.exact and np.allclose(report.mean, 3 / 4 * report.gradient)
assert np.allclose(stochastic.audit(f, logits, Halfway()).bias, 0)

# In training, `expectation` estimates E f for each row of logits, and its gradient is the
# estimator's. A `BackwardRule` can also be a layer, `stochastic.Bernoulli(Halfway())`, which
# samples in evaluation too. `models.SFNN([32, 8, 32], estimator=...)` is a whole network of such
# units, and takes either kind of estimator.

stochastic.expectation(f, logits, MeanBaseline(), n_samples=4).mean().backward()
assert logits.grad.shape == (2,)

left.plot(a, exact, "k--", label="the true gradient")
left.set(xlabel="logit a", ylabel="∂E f / ∂a", title="One unit: mean ± standard deviation")
left.legend()
right.axhline(bias, color="C1", linestyle=":", label="straight_through's bias alone")
right.set(xlabel="units n", ylabel="√(bias² + variance)", title="Many units: variance dominates")
right.set_ylim(bottom=0)
right.legend()
plt.savefig("05_coin_flip.png")

# ## Exercises
#
# 1. At which logit is straight-through unbiased for one unit and this f? Solve it on paper, and
#    check with `audit`. *Answer: where 2(p − 0.4) = f(1) − f(0), which is at a = 0.*
# 2. Remove the bias of `MeanBaseline`: let each sample's baseline be the mean of the other M − 1
#    values. The audit's `bias` should then be 0. This estimator is the library's `"rloo"`.
#
# ## Read next
#
# `minigrad/stochastic/estimators.py`, which has the library's estimators, written in the same way.
