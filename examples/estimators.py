"""Audit every gradient estimator, then redraw Figure 3.6 of Berglund (2017).

The audit's model is small enough to enumerate: three binary units h, and a fixed layer that gives
f(h) = log P(y | h) for eight pixels. The figure shows, in a real network, how the constant that is
taken from the importance weights changes the noise in their gradient.
"""

import copy
from collections.abc import Callable
from typing import Any, cast

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, flags, launch, load_images
from harness.figures import figure, log_scale
from minigrad import models, nn, stochastic
from minigrad.arrays import Array

# A learned baseline is audited once it has settled; the others are the same at every call.
WARM_UP = 20
FOR_THE_MEAN = [n for n in stochastic.ESTIMATORS if n not in ("importance_weighted", "centred")]
FOR_THE_LIKELIHOOD = ["importance_weighted", "centred", "reinforce", "vimco", "straight_through"]
CENTRES = np.linspace(0, 2, 21)


def main(args: Flags, out: Folder) -> Metrics:
    curves = baseline_curves(args, out)
    with figure(out.path("baseline.png"), title="Gradient noise against the baseline c") as axes:
        for epoch, norms in curves.items():
            axes.plot(CENTRES, norms, label=f"after {epoch} epoch{'s' * (epoch > 1)}")
        axes.set(xlabel="c·M  (0: Eq. 3.101, 1: Eq. 3.105)", ylabel="|gradient|, first layer")
        axes.legend()

    rng = np.random.default_rng(args.seed)
    logits, pixels = rng.normal(size=3), mg.tensor(rng.integers(0, 2, 8), float)
    weight = mg.tensor(rng.normal(size=(3, 8)))

    def f(h: Array) -> Array:
        losses = nn.binary_cross_entropy_with_logits(h @ weight, pixels, reduction="none")
        return -losses.sum(axis=-1)

    mean = {name: examine(f, logits, name) for name in FOR_THE_MEAN}
    likelihood = {n: examine(f, logits, n, log=True, n_samples=3) for n in FOR_THE_LIKELIHOOD}
    tables = {"E f": mean, "log E exp f, M = 3": likelihood}
    for target, table in tables.items():
        print(f"\nAgainst the gradient of {target}:")
        for name, (report, cost) in table.items():
            print(f"  {name:<20} cost {cost}, {report}")
    draw_audits(out, tables)

    metrics: dict[str, Any] = {}
    for prefix, table in (("", mean), ("likelihood_", likelihood)):
        for name, (report, _) in table.items():
            metrics[f"{prefix}{name}_bias"] = np.linalg.norm(report.bias)
            metrics[f"{prefix}{name}_variance"] = report.variance.sum()
    best = {f"best_centre_epoch_{e}": CENTRES[np.argmin(norms)] for e, norms in curves.items()}
    return metrics | best


def examine(
    f: Callable[[Array], Array], logits: Array, name: str, **options: Any
) -> tuple[stochastic.Audit, int]:
    """An estimator's audit, and its cost: at how many states h it evaluates f."""
    estimator, evaluations = stochastic.get_estimator(name), []

    def counted(h: Array) -> Array:
        evaluations.append(len(h))
        return f(h)

    rows = mg.tensor(np.tile(logits, (100, 1)), requires_grad=True)
    for _ in range(WARM_UP):
        stochastic.expectation(counted, rows, estimator, **options)
    return stochastic.audit(f, logits, estimator, **options), sum(evaluations) // WARM_UP


def baseline_curves(args: Flags, out: Folder) -> dict[int, list[float]]:
    """Train with Eq. 3.105. At three stages, measure the gradient's norm for each of `CENTRES`."""
    images = load_images(args, out).train
    half = images.shape[1] // 2
    upper, lower = np.split(images, [half], axis=1)
    sizes = [half, *[200 if half > 128 else 48] * 2, lower.shape[1]]
    model = models.SFNN(sizes, estimator="centred", seed=args.seed)

    def gradient_norm(centre: float) -> float:
        probe = copy.deepcopy(model)  # with its generator, so that each centre sees the same noise
        probe.estimator, norms = stochastic.ImportanceWeighted(centre), []
        for batch in np.array_split(mg.raw(mg.tensor(images[:500])), min(5, len(images))):
            pixels = probe.rng.bernoulli(batch)
            loss = cast(mg.Tensor, probe.loss(pixels[:, :half], pixels[:, half:]))
            norms.append(np.linalg.norm(mg.gradients(loss, [probe.layers[0].weight])[0].numpy()))
        return float(np.mean(norms))

    curves, done, last = {}, 0, args.epochs or 50
    for epoch in sorted({1, min(7, last), last}):
        options = out.training(f"from_epoch_{done}")
        model.fit(
            upper, lower, epochs=epoch - done, lr=3e-3, schedule=None, binarize=True, **options
        )
        curves[epoch], done = [gradient_norm(centre) for centre in CENTRES], epoch
    return curves


def draw_audits(out: Folder, tables: dict[str, dict[str, tuple[stochastic.Audit, int]]]) -> None:
    """A row for each estimator: its bias and variance, relative to the truth, and its cost."""
    title = "Every estimator, audited (blue: exact; orange: sampled, with 99% margins)"
    with figure(out.path("audit.png"), 2, 3, (10, 6.5), title) as grid:
        grid[0, 0].get_gridspec().set_height_ratios([len(table) for table in tables.values()])
        for panels, (target, table) in zip(grid, tables.items(), strict=True):
            for row, (report, cost) in enumerate(table.values()):
                size, colour = np.linalg.norm(report.gradient), "C0" if report.exact else "C1"
                bias, margin = np.linalg.norm([report.bias, report.bias_margin], axis=1) / size
                noise, noise_margin = np.sum([report.variance, report.variance_margin], 1) / size**2
                bars = [(bias, margin), (noise, noise_margin), (cost, 0)]
                for panel, (value, error) in zip(panels, bars, strict=True):
                    bar = panel.barh(row, value, xerr=error or None, color=colour)
                    panel.bar_label(bar, [f"{round(value, 9):.3g}"], padding=3, fontsize=8)
            labels = ["|bias| ÷ |gradient|", "variance ÷ |gradient|²", "evaluations of f"]
            log_scale(panels[1], "x")
            for panel, label in zip(panels, labels, strict=True):
                panel.set(xlabel=label, yticks=[], ylim=(len(table) - 0.5, -0.5), xmargin=0.15)
            panels[0].set(yticks=range(len(table)), yticklabels=list(table), ylabel=target)
            panels[0].set_xlim(0, 1.25 * panels[0].dataLim.x1)
            panels[1].set_xlim(0.01, 10 * panels[1].dataLim.x1)


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="MNIST and the 392-200-200-392 network for Figure 3.6. Adam and its rate are ours, "
        "and so is the audit",
    )
    launch(main, parser)
