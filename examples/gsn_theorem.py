"""Theorem 1 of Bengio's GSN talk (2013): corrupting and denoising in turn samples the data.

1. Ten values, denoised by counting. The chain's exact limit nears the data's distribution, unless
   the corruption is too local to cross a gap between modes.
2. A curve in ten dimensions, denoised by a Parzen estimator.
3. A spiral, denoised by an autoencoder, whose r(x) − x points up the density.

All data are generated.
"""

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, flags, launch, refuse
from harness.figures import figure, log_scale, save_curves
from harness.flags import DATA_FLAGS
from minigrad import models
from minigrad.arrays import HostArray

CONNECTED = np.array([2, 9, 14, 6, 3, 5, 18, 25, 12, 6]) / 100
SEPARATED = np.array([10, 20, 10, 0, 0, 0, 0, 15, 30, 15]) / 100


def chain_limit(p: HostArray, n: int, reach: int, rng: np.random.Generator) -> HostArray:
    """Where the chain ends up, exactly, after learning P(x | x̃) from `n` draws of `p`.

    The corruption adds a whole number from −reach to reach. The chain starts at the first draw.
    """
    width = 2 * reach + 1
    corrupt = sum(np.eye(len(p), len(p) + width - 1, k) for k in range(width)) / width  # C(x̃ | x)
    x = rng.choice(len(p), n, p=p)
    counts = np.zeros((len(p), len(p) + width - 1))
    np.add.at(counts, (x, x + rng.integers(width, size=n)), 1)
    # An x̃ that was never drawn still needs an answer: any value seen that could have caused it.
    counts += 1e-6 * corrupt * counts.any(axis=1, keepdims=True)
    denoise = (counts / np.maximum(counts.sum(axis=0), 1e-30)).T  # P(x | x̃)
    return np.asarray(np.linalg.matrix_power(corrupt @ denoise, 2**20)[x[0]])


def total_variation(p: HostArray, q: HostArray) -> float:
    return float(np.abs(p - q).sum() / 2)


def discrete(out: Folder, rng: np.random.Generator) -> dict[str, float]:
    sizes = [10**power for power in range(2, 7)]
    cases = {"ergodic": CONNECTED, "not_ergodic": SEPARATED}
    metrics = {}
    with figure(out.path("discrete.png"), 1, 3, (12, 3.6), "Corruption by up to ±2") as axes:
        for bars, (name, p) in zip(axes, cases.items(), strict=False):
            limits = [chain_limit(p, n, 2, rng) for n in sizes]
            errors = [total_variation(p, limit) for limit in limits]
            metrics[f"{name}_total_variation"] = errors[-1]
            label = name.replace("_", " ")
            bars.bar(np.arange(10) - 0.2, p, 0.4, label="data", color="gray")
            bars.bar(
                np.arange(10) + 0.2, limits[-1], 0.4, label="chain", color=f"C{len(metrics) - 1}"
            )
            bars.set(title=label, xlabel="x", ylabel="probability", xticks=range(10))
            bars.legend()
            axes[2].plot(sizes, errors, marker="o", label=label)
        log_scale(axes[2], "xy")
        axes[2].set(xlabel="training examples", ylabel="total variation from the data")
        axes[2].legend()
    return metrics


def curve(n: int, rng: np.random.Generator) -> HostArray:
    """Points near a closed curve in ten dimensions: five harmonics of one angle."""
    angles = rng.uniform(0, 2 * np.pi, (n, 1)) * np.arange(1, 6)
    points = np.hstack([np.cos(angles), np.sin(angles)]) / np.tile(np.arange(1, 6), 2) ** 0.5
    return np.asarray(points + 0.05 * rng.standard_normal((n, 10)))


def continuous(out: Folder, rng: np.random.Generator) -> dict[str, float]:
    train, validation, test = curve(5000, rng), curve(200, rng), curve(1000, rng)
    noise, noisy_width, clean_width = 0.6, 0.3, 0.02
    noisy = train + noise * rng.standard_normal(train.shape)
    # P(x | x̃) is a Parzen estimate on the pairs: choose one whose x̃ is near, and jitter its x.
    samples = [train[0]]
    for _ in range(5000):
        offsets = noisy - (samples[-1] + noise * rng.standard_normal(10))
        weights = mg.softmax(np.einsum("ij,ij->i", offsets, offsets) / (-2 * noisy_width**2))
        samples.append(train[rng.choice(len(train), p=weights)] + rng.normal(0, clean_width, 10))
    clouds = {
        "data": train,
        "chain": np.array(samples[1:]),
        "gaussian": rng.multivariate_normal(train.mean(axis=0), np.cov(train.T), 5000),
    }
    metrics = {}
    with figure(out.path("continuous.png"), 1, 3, (12, 4), "Two of ten dimensions") as axes:
        for panel, (name, cloud) in zip(axes, clouds.items(), strict=True):
            bandwidth = models.parzen_bandwidth(cloud, validation)
            metrics[f"{name}_parzen"] = models.parzen_log_likelihood(cloud, test, bandwidth).mean()
            panel.scatter(cloud[:, 0], cloud[:, 7], s=2)
            panel.set(title=name, xlabel="x1", ylabel="x8", xlim=(-1.6, 1.6), ylim=(-1.1, 1.1))
    return metrics


def vector_field(args: Flags, out: Folder, rng: np.random.Generator) -> dict[str, float]:
    angle, std = rng.uniform(np.pi, 4 * np.pi, 5000), 3.0
    spiral = 2.5 * angle[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    points = spiral[:500] + std * rng.standard_normal((500, 2))
    # The exact score of the data smoothed by the corruption, which is a mixture of Gaussians.
    offsets = spiral - points[:, None]
    weights = mg.softmax(np.sum(offsets**2, axis=2) / (-2 * std**2), axis=1)
    exact = np.einsum("ij,ijk->ik", weights, offsets) / std**2

    dae = models.DAE(2, 100, corruption=models.GaussianCorruption(std), output="gaussian")
    dae.fit(spiral, epochs=args.epochs or 300, lr=0.1, **out.training("dae"))
    losses = {"training": [epoch["loss"] for epoch in dae.history]}
    save_curves(out.path("learning_curve.png"), losses, "denoising loss (nats)")

    grid = np.stack(np.meshgrid(*[np.linspace(-34, 34, 35)] * 2), axis=2).reshape(-1, 2)
    with figure(out.path("vector_field.png"), size=(6, 6), title="The learned r(x) − x") as axes:
        axes.scatter(*spiral.T, s=2, color="C1", label="data")
        axes.quiver(
            *grid.T, *(dae.reconstruct(grid) - grid).T, angles="xy", scale_units="xy", scale=3
        )
        axes.set(xlabel="x1", ylabel="x2", aspect="equal")
        axes.legend(loc="upper right")

    def error(estimate: HostArray) -> float:
        return float(np.linalg.norm(estimate - exact) / np.linalg.norm(exact))

    gaussian = (spiral.mean(axis=0) - points) @ np.linalg.inv(np.cov(spiral.T) + std**2 * np.eye(2))
    return {
        "score_error": error(dae.score_estimate(points)),
        "gaussian_score_error": error(gaussian),
    }


def main(args: Flags, out: Folder) -> Metrics:
    refuse(args, *DATA_FLAGS, because="this example generates its data; gsn.py reads yours")
    rng = np.random.default_rng(args.seed)
    return discrete(out, rng) | continuous(out, rng) | vector_field(args, out, rng)


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="changes nothing: the sizes are the talk's already, and the distributions are ours",
    )
    launch(main, parser)
