"""From a denoiser to a sampler

Corrupt the data, and learn P(x | x̃), the distribution of the clean value given the corrupted one.
Then corrupt and denoise in turn. That Markov chain samples the data's distribution. This is
Theorem 1 of Bengio's talk on generative stochastic networks, or GSNs (2013).
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim

# Here x is one of ten values on a ring, and the corruption moves it by up to two places.

rng = np.random.default_rng(0)
truth = np.array([2, 9, 22, 7, 1, 3, 14, 26, 12, 4]) / 100


def corrupt(x):
    return (x + rng.integers(-2, 3, np.shape(x))) % 10


# The denoiser is a table of logits with a row for each x̃. Training it is plain classification:
# unlike the RBM of lesson 4, it needs no partition function and no chain.

logits = mg.tensor(np.zeros((10, 10)), requires_grad=True)
optimizer = optim.Adam([logits], lr=0.2)
for step in range(500):
    x = rng.choice(10, 1000, p=truth)
    optimizer.zero_grad()
    nn.cross_entropy(logits[corrupt(x)], x).backward()
    optimizer.lr_scale = 1 - step / 500
    optimizer.step()
denoise = mg.softmax(logits).numpy()

# Now run the chain. It works because the joint distribution of x and x̃ is P(x)·C(x̃ | x), where C is
# the corruption, and the two steps draw from that joint's two conditionals. So the chain is a Gibbs
# sampler for the joint, whose marginal for x is the data's distribution.

x, visits = 0, np.zeros(10)
for _ in range(30_000):
    x = rng.choice(10, p=denoise[corrupt(x)])
    visits[x] += 1 / 30_000

# With ten states, a step of the chain is a 10×10 transition matrix. Row 0 of a high power of it is
# the distribution that the chain reaches from x = 0. With the ideal denoiser, which Bayes's rule
# gives, that is the data's distribution exactly.

corruption = sum(np.roll(np.eye(10), shift, axis=1) for shift in range(-2, 3)) / 5


def limit(denoiser):
    return np.linalg.matrix_power(corruption @ denoiser, 1024)[0]


joint = truth[:, None] * corruption  # a row for each x, and a column for each x̃
assert np.allclose(limit((joint / joint.sum(axis=0)).T), truth)
print(f"largest error of the learned chain's limit: {abs(limit(denoise) - truth).max():.4f}")
assert abs(limit(denoise) - truth).max() < 0.01

# The chain has to be able to get everywhere. If the corruption could not bridge a gap between two
# modes, even the ideal denoiser would stay in the mode where it began.

plt.bar(np.arange(10) - 0.2, truth, 0.4, color="gray", label="the data")
plt.bar(np.arange(10) + 0.2, visits, 0.4, label="30,000 steps of the chain")
plt.plot(np.arange(10) + 0.2, limit(denoise), "k_", markersize=16, label="the exact limit")
plt.gca().set(xlabel="x", ylabel="probability", title="Corrupt, denoise, repeat", ylim=(0, 0.34))
plt.legend(loc="upper left")
plt.savefig("06_denoiser_to_sampler.png")

# ## Exercises
#
# 1. Build the `corruption` matrix from the shifts −2, 0 and 2 alone, and find the limit with the
#    ideal denoiser. *Answer: from 0 the chain never reaches an odd value. Its limit is
#    (2, 22, 1, 14, 12)/51 on the even ones.*
# 2. With the lesson's corruption, let the ideal denoiser return the most probable x in place of a
#    sample. Where does the chain end up? *Answer: it sticks at a mode, at 2 with probability 0.6
#    and at 7 otherwise. The theorem needs the whole of P(x | x̃).*
#
# ## Read next
#
# `models/denoising/gsn.py`. A network takes the table's place there, and in a GSN the noisy states
# of its hidden layers are part of the chain.
