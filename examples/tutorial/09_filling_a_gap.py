"""Filling a gap with an RNN

A recurrent network that reads from left to right can continue a sequence, but it cannot use what
follows a gap. A bidirectional one predicts each step from all the others, and Gibbs sampling turns
those predictions into samples of the whole gap (Berglund 2017, §2.6.1).
"""

import itertools

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim

# The data is sequences of 9 bits, in which each bit repeats the last with probability 0.8. That is
# a Markov chain, so we can compute any probability exactly. Arrays have time first: (9, sequences).

mg.seed(0)
rng = np.random.default_rng(0)
length, repeat = 9, 0.8


def sequences(count):
    flips = rng.random((length, count)) > repeat
    return (rng.integers(2, size=count) + flips.cumsum(axis=0)) % 2


# One RNN reads from the left, and another from the right. The prediction for step t uses the first
# one's state at t − 1 and the second one's at t + 1. So it depends on every step but t itself, and
# can be trained to give P(x_t | all other steps) (Eq. 2.43).


class Bidirectional(nn.Module):
    def __init__(self, n_hidden):
        self.from_left, self.from_right = nn.RNN(1, n_hidden), nn.RNN(1, n_hidden)
        self.output = nn.Linear(2 * n_hidden, 1)

    def forward(self, x):
        """The logit of x_t = 1 for every step and sequence, in the shape of x."""
        signs = np.pad(2.0 * x - 1, [(1, 1), (0, 0)])[..., None]  # bits as ±1, and 0 at each end
        past, _ = self.from_left(signs[:-2])  # past[t] has read the steps before t
        future, _ = self.from_right(signs[:1:-1])  # reversed, future[t] has read those after t
        return self.output(np.concatenate([past, future[::-1]], axis=-1))[..., 0]


net, steps = Bidirectional(16), 600
optimizer = optim.Adam(net.parameters(), lr=0.02)
for step in range(steps):
    x = sequences(512)
    optimizer.zero_grad()
    nn.binary_cross_entropy_with_logits(net(x), x).backward()
    optimizer.lr_scale = 1 - step / steps
    optimizer.step()

# Now fill the gap in 0 0 ? ? ? ? ? 1 1. Start from random bits, and redraw each missing step in
# turn from the network's prediction. One pass over the gap is a sweep. This is the chain of lesson
# 6, where the corruption hides one step, so the dissertation calls it the GSN strategy. We run
# 10,000 independent chains side by side.

known, gap, n_chains = np.array([0, 0, 0, 0, 0, 0, 0, 1, 1]), np.arange(2, 7), 10_000
chains = np.tile(known[:, None], n_chains)
chains[gap] = rng.integers(2, size=(len(gap), n_chains))
with mg.no_grad():
    for _ in range(20):
        for t in gap:
            chains[t] = rng.random(n_chains) < mg.sigmoid(net(chains)[t]).numpy()

# The gap has only 32 fillings. The exact probability of each, given the known steps, is that of the
# whole sequence, normalised. A perfect left-to-right model would give the same product of factors,
# but without those that come after the gap.

fillings = np.array(list(itertools.product([0, 1], repeat=len(gap)))).T  # (5, 32)
filled = np.tile(known[:, None], 32)
filled[gap] = fillings
factors = np.where(filled[1:] == filled[:-1], repeat, 1 - repeat)  # row t is P(x_t+1 | x_t)
exact = factors.prod(axis=0) / factors.prod(axis=0).sum()
one_way = factors[gap - 1].prod(axis=0)


def distance(probabilities):
    """The total variation distance from the exact distribution: 0 if equal, and at most 1."""
    return abs(probabilities - exact).sum() / 2


def frequencies(chains):
    return (chains[gap, :, None] == fillings[:, None]).all(axis=0).mean(axis=0)


print(f"distance from the exact distribution, Gibbs sampling: {distance(frequencies(chains)):.2f}")
print(f"the same for a perfect left-to-right model: {distance(one_way):.2f}")
assert distance(frequencies(chains)) < 0.06 and distance(one_way) > 0.25

plt.plot(filled @ exact, "k--", label="exact")
plt.plot(gap, chains[gap].mean(axis=1), "o", label="the bidirectional RNN's samples")
plt.plot(gap, fillings @ one_way, "s-", label="a perfect left-to-right model")
plt.axvspan(1.5, 6.5, color="0.93", zorder=0, label="the gap")
plt.gca().set(xlabel="step t", ylabel="probability of a 1", title="Filling 0 0 ? ? ? ? ? 1 1")
plt.legend()
plt.savefig("09_filling_a_gap.png")

# ## Exercises
#
# 1. What should the network predict for a bit between two 1s, and for one between a 0 and a 1?
#    Check it with `net`. *Answer: 0.8² / (0.8² + 0.2²) = 0.94, and 0.5.*
# 2. The NADE strategy needs no chain (Eq. 2.44). In training, hide a random share of the inputs by
#    setting them to 0.5, which `forward` maps to 0. Then start with the whole gap hidden, and draw
#    each of its steps once, in a random order. The `distance` should again be below 0.06.
#
# ## Read next
#
# `models/sequence/strategies.py`, which has these and the dissertation's other strategies, each as
# a function of one gap.
