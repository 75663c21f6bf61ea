"""From a denoiser to the Ladder and Tagger

To denoise well, a network has to find out what kind of thing it is looking at. The Ladder and
Tagger both use that to learn with few labels, or none (Berglund 2017, §2.4 and §2.5).
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim

# A value z comes from one of two Gaussian clusters, and the network sees z̃, which is z plus noise.
# There are no labels: the network is never told which cluster a value came from.

rng = np.random.default_rng(0)
centres, spread, noise = np.array([-1.5, 1.5]), 0.5, 0.7

# For one Gaussian, the best denoiser shrinks z̃ towards the mean μ: ẑ = (z̃ − μ)·υ + μ, where
# υ = spread² / (spread² + noise²) (Eq. 2.25). The Ladder's decoder has that form for each unit. It
# gets z̃ from the encoder by a lateral connection, and μ and υ from the layer above. So the layer
# above is free to drop the details, and to say only which cluster this is. Here that layer is a
# softmax of two units, μ mixes two learned means, and υ is one learned `weight`.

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

# Tagger asks "which cluster?" of every pixel of one image x̃, where the clusters are the image's
# objects, which it calls groups. Each group has an estimate z of the pixels, and a mask m: the
# probability that each pixel belongs to the group. Tagger improves both in a few iterations, from
# two inputs (Eqs. 2.34 and 2.35). L(m) is a pixel's likelihood under a group, normalised over the
# groups, and δz = m·(x̃ − z) says which way to move z.
#
# Set m = L(m) and move z along δz, and you have expectation-maximisation. Here it splits an image
# of 400 pixels into two objects, each of one shade of grey. Tagger learns its update instead, with
# a Ladder that is trained only to denoise.

objects = np.arange(400) < 150
image = np.where(objects, 0.2, 0.8) + 0.05 * rng.normal(size=400)
z = np.array([[0.45], [0.55]])  # one shade for each group; the masks are (2, 400)
for _ in range(5):
    masks = mg.softmax(-((image - z) ** 2) / (2 * 0.05**2), axis=0)
    z += (masks * (image - z)).sum(axis=1, keepdims=True) / masks.sum(axis=1, keepdims=True)
assert np.array_equal(masks[0] > 0.5, objects)
print(f"the groups' shades are {z[0, 0]:.2f} and {z[1, 0]:.2f}")

plt.plot(grid, denoised, label="the learned denoiser")
plt.plot(grid, cluster[:, 1], label="its top layer, P(right-hand cluster)")
plt.plot(grid, np.c_[best, posterior[:, 1]], "k:", label=["Bayes's answers", None])
plt.gca().set(xlabel="noisy value", title="Denoising finds the clusters, with no labels")
plt.legend()
plt.savefig("07_ladder_and_tagger.png")

# ## Exercises
#
# 1. Predict the learned υ for `noise = 1.0`, and then train to check it. *Answer: 0.2. The noisier
#    z̃ is, the more the decoder relies on the layer above.*
# 2. Start both groups at z = 0.5. What do they find? *Answer: every mask stays at ½, and both
#    groups move to the image's mean. That is why Tagger starts from random masks.*
#
# ## Read next
#
# `models/denoising/ladder.py`, which has a denoiser of this form at every layer. Tagger is in the
# file beside it.
