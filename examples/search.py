"""Grid, random and Gaussian-process search, with the same number of trials (Berglund 2017, §3.5.1).

The methods first minimise two standard test functions whose minima are known, and then tune a
small classifier on validation rows.
"""

import math
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from typing import Any, Literal

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, flags, launch, load_images, positive
from harness.figures import figure, log_scale
from minigrad import nn, optim
from minigrad.arrays import Array

METHODS: tuple[Literal["grid", "random", "gp"], ...] = ("grid", "random", "gp")


def branin(x: float, y: float) -> float:
    valley = y - 5.1 / (4 * math.pi**2) * x**2 + 5 / math.pi * x - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10


def hartmann6(**x: float) -> float:
    """Four Gaussian wells in the six-dimensional unit cube."""
    depths = [1.0, 1.2, 3.0, 3.2]
    sharpness = [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
    centres = [
        [0.1312, 0.1696, 0.5569, 0.0124, 0.8283, 0.5886],
        [0.2329, 0.4135, 0.8307, 0.3736, 0.1004, 0.9991],
        [0.2348, 0.1451, 0.3522, 0.2883, 0.3047, 0.6650],
        [0.4047, 0.8828, 0.8732, 0.5743, 0.1091, 0.0381],
    ]
    distances = (np.subtract(centres, list(x.values())) ** 2 * sharpness).sum(axis=1)
    return -float(np.exp(-distances) @ depths)


PROBLEMS: dict[str, tuple[Callable[..., float], dict[str, Any], float]] = {  # with each minimum
    "branin": (branin, {"x": optim.Range(-5, 10), "y": optim.Range(0, 15)}, 5 / (4 * math.pi)),
    "hartmann6": (hartmann6, {f"x{i}": optim.Range(0, 1) for i in range(6)}, -3.322368012),
}
CLASSIFIER: dict[str, Any] = {
    "lr": optim.Range(1e-4, 1, log=True),
    "units": optim.Range(8, 128, log=True, integer=True),
    "activation": ["ReLU", "Tanh"],
}


def held_out_loss(
    data: tuple[Array, ...], epochs: int, device: str, lr: float, units: int, activation: str
) -> float:
    """Train a classifier on the first two arrays, and return its loss on the other two."""
    x, y, held_x, held_y = data
    classes = int(max(y.max(), held_y.max())) + 1
    layers = nn.Linear(x.shape[1], units), getattr(nn, activation)(), nn.Linear(units, classes)
    net = nn.Sequential(*layers).to(device)

    def loss(rows: Array, labels: Array) -> Array:
        return nn.cross_entropy(net(rows), labels)

    optim.train(net, loss, optim.Adam(net.parameters(), lr=lr), (x, y), epochs=epochs, jit=True)
    return float(loss(held_x, held_y).item())


def with_optuna(objective: Any, space: dict[str, Any], trials: int, seed: int) -> list[float]:
    import optuna

    def suggest(trial: Any) -> Any:
        return objective(**{k: trial.suggest_float(k, r.low, r.high) for k, r in space.items()})

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(suggest, n_trials=trials)
    return [trial.value for trial in study.trials]


def main(args: Flags, out: Folder) -> Metrics:
    metrics: dict[str, Any] = {}
    trials, repeats = args.trials or (60 if args.paper else 40), 10 if args.paper else 2
    _, x, y, test, test_labels = load_images(args, out, labelled=True)
    x, y = x[y >= 0][:5000], y[y >= 0][:5000]

    def search(name: str, objective: Any, space: Any, **options: Any) -> optim.SearchResult:
        path = out.path(f"{name}.trials.jsonl")
        return optim.search(objective, space, checkpoint=path, resume=args.resume, **options)

    with figure(out.path("search.png"), 1, 3, (13, 4)) as panels:
        for axes, (name, (objective, space, minimum)) in zip(
            panels, PROBLEMS.items(), strict=False
        ):
            for method in [*METHODS, *["optuna"] * args.optuna]:
                # Six axes have no grid of under 2⁶ points, so that one may go over the budget.
                count = max(trials, 2 ** len(space)) if method == "grid" else trials
                curves = []
                print(f"Searching {name}: {method}", flush=True)
                for seed in range(args.seed, args.seed + repeats):
                    if method == "optuna":
                        values = with_optuna(objective, space, count, seed)
                    else:
                        options = {"trials": count, "method": method, "seed": seed}
                        result = search(f"{name}-{method}-{seed}", objective, space, **options)
                        values = [trial.value for trial in result.trials]
                    curves.append(np.minimum.accumulate(values) - minimum)
                regret = np.median(curves, axis=0)
                metrics[f"{name}_{method}_regret"] = regret[-1]
                axes.plot(range(1, len(regret) + 1), regret, label=method)
            axes.set(title=name, ylabel=f"best value − minimum (median of {repeats} seeds)")

        fit, valid = optim.holdout_split(len(x), labels=y)
        epochs = args.epochs or 5
        objective = partial(
            held_out_loss, (x[fit], y[fit], x[valid], y[valid]), epochs=epochs, device=args.device
        )
        final = x[fit], y[fit], test[test_labels >= 0], test_labels[test_labels >= 0]
        spawn = get_context("spawn")  # CUDA does not survive a fork
        with (
            ProcessPoolExecutor(args.workers, spawn) if args.workers > 1 else nullcontext() as pool
        ):
            for method in METHODS:
                print(f"Tuning the classifier: {method}", flush=True)
                options = {"trials": max(trials, 8), "method": method, "seed": args.seed}
                options |= {"executor": pool, "at_once": args.workers}
                result = search(f"classifier-{method}", objective, CLASSIFIER, **options)
                best = result.best
                mg.seed(best.seed)  # the same network again, to be tested once
                test_loss = held_out_loss(final, epochs, args.device, **best.settings)
                metrics |= {
                    f"{method}_validation_loss": best.value,
                    f"{method}_test_loss": test_loss,
                }
                metrics |= {f"{method}_best_{key}": value for key, value in best.settings.items()}
                lowest = np.fmin.accumulate([trial.value for trial in result.trials])
                panels[2].plot(range(1, len(lowest) + 1), lowest, label=method)
        panels[2].set(title="classifier", ylabel="best validation cross-entropy")
        for axes in panels:
            axes.set(xlabel="trials")
            log_scale(axes)
            axes.legend()
    return metrics


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="the text gives no experiment: this takes MNIST, 60 trials, and 10 seeds on the test "
        "functions",
    )
    add = parser.add_argument
    add("--trials", type=positive, help="per search (default: 40; 60 with --paper)")
    add("--workers", type=positive, default=1, help="processes to run trials in")
    add("--optuna", action="store_true", help="also run Optuna on the test functions")
    launch(main, parser)
