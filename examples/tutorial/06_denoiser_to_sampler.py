"""From a denoiser to a sampler

Corrupt the data, and learn P(x | x̃), the distribution of the clean value given the corrupted one.
Then corrupt and denoise in turn. That chain samples the data. This is Theorem 1 of Bengio's talk
on generative stochastic networks, or GSNs (2013).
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
# there is no Z, and no chain to run.

logits = mg.tensor(np.zeros((10, 10)), requires_grad=True)
optimizer = optim.Adam([logits], lr=0.2)
for step in range(500):
    x = rng.choice(10, 1000, p=truth)
    optimizer.zero_grad()
    nn.cross_entropy(logits[corrupt(x)], x).backward()
    optimizer.lr_scale = 1 - step / 500
    optimizer.step()
denoise = mg.softmax(logits).numpy()

# Why it works: the joint of x and x̃ is P(x)·C(x̃ | x), and the two steps draw from its two
# conditionals. So the chain is a Gibbs sampler for that joint, whose marginal is the data's.

x, visits = 0, np.zeros(10)
for _ in range(30_000):
    x = rng.choice(10, p=denoise[corrupt(x)])
    visits[x] += 1 / 30_000

# With ten states, a step is a 10×10 matrix, and a high power of it shows where the chain ends up.
# With Bayes's denoiser, that is the data's distribution exactly.

corruption = sum(np.roll(np.eye(10), shift, axis=1) for shift in range(-2, 3)) / 5


def limit(denoiser):
    return np.linalg.matrix_power(corruption @ denoiser, 1024)[0]


joint = truth[:, None] * corruption
assert np.allclose(limit((joint / joint.sum(axis=0)).T), truth)
print("largest error of the learned chain's limit:", abs(limit(denoise) - truth).max())
assert abs(limit(denoise) - truth).max() < 0.01

# The chain has to be able to get everywhere. If the corruption could not bridge a gap between two
# modes, even Bayes's denoiser would stay in the first. `examples/gsn_theorem.py` shows that.

plt.bar(np.arange(10) - 0.2, truth, 0.4, color="gray", label="the data")
plt.bar(np.arange(10) + 0.2, visits, 0.4, label="30,000 steps of the chain")
plt.plot(np.arange(10) + 0.2, limit(denoise), "k_", markersize=16, label="its exact limit")
plt.gca().set(xlabel="x", ylabel="probability", title="Corrupt, denoise, repeat", ylim=(0, 0.34))
plt.legend(loc="upper left")
plt.savefig("06_denoiser_to_sampler.png")

# In the library, `models/denoising/chain.py` has this loss and this chain, with a network in place
# of the table: one hidden layer in `models/denoising/dae.py`, or in `models/denoising/gsn.py`
# several, whose noisy states are part of the chain.
