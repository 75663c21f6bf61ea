"""How noisy is an RBM's gradient? Berglund (2017), §3.6.2 and Publication V, make two claims:

  1. CD-k varies less than exact sampling, because a negative particle resembles its data row.
  2. The mean of k PCD steps varies more than that of k exact ones, as they resemble each other.

Both should grow late in training, when the chains mix slowly. What CD pays is bias, measured here
on an RBM small enough to enumerate.
"""

import math

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, flags, launch, load_images, positive
from harness.binary import binarize
from harness.figures import figure
from minigrad import models
from minigrad.arrays import HostArray
from minigrad.models.energy.partition import log_sum_over_states

KS = range(1, 11)
BURN_IN = 1000  # so many Gibbs steps stand in for exact sampling
PANELS = {
    "cd": "CD-k: variance ÷ exact sampling's",
    "unrelated_cd": "CD-k from an unrelated row: variance ÷ exact's",
    "pcd": "Mean of k PCD steps: variance ÷ exact's",
    "bias": "CD-k: RMS bias of a weight's gradient",
}


def chain(rbm: models.RBM, v: HostArray) -> list[HostArray]:
    """`v` and its states after each of the next Gibbs steps."""
    states = [v]
    for _ in KS:
        states.append(rbm.sample(len(v), steps=1, start=states[-1]))
    return states


def variance(rbm: models.RBM, positive: list[HostArray], negative: list[HostArray]) -> float:
    """Each row gives one gradient, Σ ±v·P(h | v)ᵀ over its particles. Their total variance.

    ‖v hᵀ + v′h′ᵀ‖² expands into products (v·v′)(h·h′), so no gradient has to be formed.
    """
    v = np.stack(positive + negative, axis=1)
    h = rbm.transform(v.reshape(-1, rbm.n_visible)).reshape(*v.shape[:2], -1)
    h[:, len(positive) :] *= -1
    mean = v.reshape(-1, rbm.n_visible).T @ h.reshape(-1, rbm.n_hidden) / len(v)
    return float(((v @ v.mT) * (h @ h.mT)).sum() / len(v) - (mean**2).sum())


def variance_ratios(rbm: models.RBM, rows: HostArray) -> dict[str, list[float]]:
    """Rolling the rows of an array pairs each chain with an independent one."""
    cd = chain(rbm, rows)
    pcd = chain(rbm, rbm.sample(len(rows), steps=BURN_IN, start=np.roll(rows, -1, axis=0)))
    data = [np.roll(rows, k, axis=0) for k in KS]  # a new data row for each update
    exact = [np.roll(pcd[k], -k, axis=0) for k in KS]
    baseline = variance(rbm, [rows], exact[:1])
    return {
        "cd": [variance(rbm, [rows], [cd[k]]) / baseline for k in KS],
        "unrelated_cd": [variance(rbm, data[:1], [cd[k]]) / baseline for k in KS],
        "pcd": [variance(rbm, data[:k], pcd[:k]) / variance(rbm, data[:k], exact[:k]) for k in KS],
    }


def bias(rbm: models.RBM, rows: HostArray) -> list[float]:
    """How far CD-k's negative phase lies from the true one, which is ∂ log Z / ∂W."""
    w, b, c = rbm.weight, rbm.visible_bias, rbm.hidden_bias
    log_z = log_sum_over_states(lambda h: h @ c + mg.softplus(h @ w.T + b).sum(axis=1), c.size)
    assert isinstance(log_z, mg.Tensor)
    truth = mg.gradients(log_z, [w])[0].numpy()
    rows = np.tile(rows, (max(1, 10000 // len(rows)), 1))  # more chains see a smaller bias
    # Multiplying the errors of two independent runs squares the bias, and not the noise.
    one, two = ([v.T @ rbm.transform(v) / len(v) - truth for v in chain(rbm, rows)] for _ in "12")
    return [math.sqrt(max(float((one[k] * two[k]).mean()), 0)) for k in KS]


def main(args: Flags, out: Folder) -> Metrics:
    grey = load_images(args, out).train[: args.rows]
    if grey.shape[1] == 784:
        grey = grey.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(-1, 196)
    rows, width = binarize(grey).astype(np.float32), grey.shape[1]
    late = args.epochs or (500 if args.paper else 100)
    stages = {"early": max(1, late // 50), "late": late}

    results: dict[tuple[str, str], list[list[float]]] = {(p, s): [] for p in PANELS for s in stages}
    for seed in range(args.seed, args.seed + (args.seeds or (10 if args.paper else 3))):
        for stage, epochs in stages.items():
            square, small = (
                models.RBM(width, n_hidden, seed=seed).fit(
                    grey,
                    epochs=epochs,
                    method="cd",
                    lr=30 / max(width, 100),
                    schedule=None,
                    **out.training(f"{seed}-{stage}-{name}"),
                )
                for name, n_hidden in (("square", width), ("small", 10))
            )
            measured = variance_ratios(square, rows[:400]) | {"bias": bias(small, rows)}
            for panel, values in measured.items():
                results[panel, stage].append(values)

    metrics = {}
    with figure(out.path("variance.png"), 2, 2, (10, 7), "Means and standard errors") as grid:
        for axes, (panel, title) in zip(grid.flat, PANELS.items(), strict=True):
            for stage, epochs in stages.items():
                table = np.array(results[panel, stage])
                mean, error = table.mean(axis=0), table.std(axis=0) / max(len(table) - 1, 1) ** 0.5
                axes.errorbar(KS, mean, error, marker=".", label=f"after {epochs} epochs")
                for k in (KS[0], KS[-1]) if panel != "pcd" else (KS[-1],):
                    metrics[f"{panel}_{k}_{stage}"] = mean[k - 1]
                    metrics[f"{panel}_{k}_{stage}_stderr"] = error[k - 1]
            axes.axhline(panel != "bias", color="gray", linestyle="--", label="exact sampling")
            axes.set(title=title, xlabel="k", ylim=(0, 1.1 * axes.get_ylim()[1]))
            axes.legend()
    return metrics


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="MNIST at 14x14, 500 epochs and 10 seeds. The text gives only the findings, so these "
        "sizes and the learning rate are ours",
    )
    parser.add_argument("--seeds", type=positive, help="default: 3, or 10 with --paper")
    parser.add_argument(
        "--rows", type=positive, default=10000, help="training rows to use, at most"
    )
    launch(main, parser)
