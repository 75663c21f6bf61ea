"""From a denoiser to the Ladder and Tagger

To denoise well, a network has to find out what kind of thing it is looking at. The Ladder and
Tagger both use that to learn with few labels, or none (Berglund 2017, §2.4 and §2.5).
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim

# A value comes from one of two clusters, and we see it through noise. No one says which cluster.

rng = np.random.default_rng(0)
centres, spread, noise = np.array([-1.5, 1.5]), 0.5, 0.7

# For one Gaussian, the best denoiser shrinks towards the mean: ẑ = (z̃ − μ)·υ + μ, where
# υ = spread² / (spread² + noise²) (Eq. 2.25). That is the Ladder's decoder, for each unit. The
# noisy z̃ comes across from the encoder, and the layer above supplies μ and υ. So that layer is free
# to drop the details and say only which cluster this is. Here it is a softmax of two units.

mg.seed(0)
encoder = nn.Linear(1, 2, dtype=float)
means = mg.tensor([[-0.1], [0.1]], requires_grad=True)
weight = mg.tensor(0.5, requires_grad=True)


def denoise(noisy):
    cluster = mg.softmax(encoder(noisy))
    mean = cluster @ means
    return (noisy - mean) * weight + mean, cluster


optimizer = optim.Adam([*encoder.parameters(), means, weight], lr=0.05)
for step in range(1500):
    clean = rng.choice(centres, (500, 1)) + spread * rng.normal(size=(500, 1))
    optimizer.zero_grad()
    nn.mse_loss(denoise(clean + noise * rng.normal(size=clean.shape))[0], clean).backward()
    optimizer.lr_scale = 1 - step / 1500
    optimizer.step()

# With only a denoising cost, the top layer has learned P(cluster | z̃), as Bayes's rule gives it.
# One label for each cluster would be enough to name its units. That is why a Ladder needs so few.

grid, variance = np.linspace(-4, 4, 200)[:, None], spread**2 + noise**2
posterior = mg.softmax(-((grid - centres) ** 2) / (2 * variance))
best = (posterior * ((grid - centres) * spread**2 / variance + centres)).sum(axis=1)
denoised, cluster = (tensor.numpy() for tensor in denoise(grid))
cluster = cluster[:, np.argsort(means.numpy()[:, 0])]  # the units come in either order
print(f"upsilon = {weight.item():.3f}, and the best is {spread**2 / variance:.3f}")
assert abs(denoised[:, 0] - best).max() < 0.05 and abs(cluster - posterior).max() < 0.03

# Tagger asks "which cluster?" of every pixel of one image, where the clusters are its objects. Each
# group has a guess z at the pixels, and a mask m of those that it claims. The hint L(m) says which
# group explains a pixel best, and δz = m·(x̃ − z) which way to move z (Eqs. 2.34 and 2.35). Follow
# them by a fixed rule, with m = L(m), and you have expectation-maximisation. Here it splits an
# image of two flat objects. Tagger learns the rule instead.

objects = np.arange(400) < 150
image = np.where(objects, 0.2, 0.8) + 0.05 * rng.normal(size=400)
z = np.array([[0.45], [0.55]])
for _ in range(5):
    masks = mg.softmax(-((image - z) ** 2) / (2 * 0.05**2), axis=0)
    z += (masks * (image - z)).sum(axis=1, keepdims=True) / masks.sum(axis=1, keepdims=True)
assert np.array_equal(masks[0] > 0.5, objects)

plt.plot(grid, denoised, label="the learned denoiser")
plt.plot(grid, cluster[:, 1], label="its top layer")
plt.plot(grid, np.c_[best, posterior[:, 1]], "k:", label=["Bayes's answers", None])
plt.gca().set(xlabel="noisy value", title="Denoising finds the clusters, with no labels")
plt.legend()
plt.savefig("07_ladder_and_tagger.png")

# In the library, `denoise` is `models/denoising/combinator.py`, and `models/denoising/ladder.py`
# has one at every layer. The hints are in `models/denoising/mixtures.py`, and `Tagger.iterate` in
# `models/denoising/tagger.py` hands them to a Ladder.
