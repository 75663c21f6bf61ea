"""An RBM and contrastive divergence, from the equations

A restricted Boltzmann machine has binary visible units v and hidden units h, the energy
E = −vᵀWh − bᵀv − cᵀh, and the probability P(v, h) = exp(−E) / Z. The partition function Z is the
sum of exp(−E) over all states (Berglund 2017, §2.1.2 and §3.6.2).
"""

import itertools

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import optim

# The data is the 14 images of 3×3 pixels that have only bars, or only stripes. There are just 512
# images of that size, so Z can be summed exactly.

states = np.array(list(itertools.product([0.0, 1.0], repeat=9)))
squares = states.reshape(-1, 3, 3)
data = states[(squares == squares[:, :1]).all((1, 2)) | (squares == squares[..., :1]).all((1, 2))]
rng = np.random.default_rng(0)
W, b, c = (mg.tensor(rng.normal(0, 0.1, shape), requires_grad=True) for shape in [(9, 12), 9, 12])

# Given v, the 12 hidden units are independent, so they can be summed out: P(v) = exp(−F(v)) / Z.
# F is called the free energy. It takes images as rows, (N, 9), and returns a number for each.


def free_energy(v):
    return -(v @ b) - mg.softplus(v @ W + c).sum(axis=1)


def log_likelihood():
    return -free_energy(data).mean() - mg.logsumexp(-free_energy(states))


# The gradient of −log P(v) is that of F(v), minus its mean over the model's own samples (Eq. 3.70).
# Exact samples cost too much, so contrastive divergence (CD-k) takes k Gibbs steps from the data
# instead. Each draws h given v, and then v given h (Eqs. 3.71 and 3.72). With the samples held
# constant, the gradient of F(data) − F(samples) is the estimate that we want.


def gibbs(v, k):
    w, visible_bias, hidden_bias = W.numpy(), b.numpy(), c.numpy()  # samples are constants
    for _ in range(k):
        h = rng.random((len(v), 12)) < mg.sigmoid(v @ w + hidden_bias)
        v = rng.random((len(v), 9)) < mg.sigmoid(h @ w.T + visible_bias)
    return v.astype(float)


optimizer, batch, curve = optim.Adam([W, b, c], lr=0.05), np.tile(data, (4, 1)), []
for step in range(1500):
    optimizer.zero_grad()
    (free_energy(batch).mean() - free_energy(gibbs(batch, k=10)).mean()).backward()
    optimizer.lr_scale = 1 - step / 1500
    optimizer.step()
    if step % 50 == 0:
        curve.append(log_likelihood().item())

# No model can do better than to give each of the 14 images the probability 1/14.

best, independent = -np.log(14), -9 * np.log(2)
print(f"log-likelihood {curve[-1]:.2f}; best {best:.2f}; independent pixels {independent:.2f}")
assert best - 0.5 < curve[-1] < best

# The exact gradient for W, which the engine finds through the sum for Z, has the form that
# textbooks derive by hand: the mean of v·P(h = 1 | v)ᵀ over the data, minus that over the model.

p = mg.softmax(-free_energy(states)).numpy()[:, None]
by_hand = data.T @ mg.sigmoid(data @ W + c) / 14 - (p * states).T @ mg.sigmoid(states @ W + c)
assert np.allclose(mg.gradients(log_likelihood(), [W])[0].numpy(), by_hand.numpy())

plt.plot(range(0, 1500, 50), curve, label="CD-10")
plt.axhline(best, color="black", linestyle="--", label="the best possible")
plt.axhline(independent, color="gray", linestyle=":", label="independent pixels")
plt.gca().set(xlabel="step", ylabel="exact log-likelihood", title="An RBM on bars and stripes")
plt.legend()
plt.savefig("04_rbm.png")

# ## Exercises
#
# 1. Check `free_energy` on one image against its definition, −log Σ exp(−E(v, h)), where the sum is
#    over all 4,096 states of h. The two should agree to rounding.
# 2. Train with `k=1`. What happens to the log-likelihood? *Answer: it ends near −3.1 instead of
#    −2.7. One step leaves the samples near the data, so the gradient is more biased.*
#
# ## Read next
#
# `models/energy/rbm.py`, which has the same free energy, Gibbs step and loss.
