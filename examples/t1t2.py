"""Tuning noise and L2 penalties while the network trains, by T1-T2 (Berglund 2017, §3.5.2).

Figure 3.4: from several starts, input noise and one L2 penalty follow their hypergradients across
a map made by grid search. Figure 3.5: from random starts, each layer's noise and penalty are
tuned, and the network is then trained afresh with the initial and with the tuned values.

Weights learn on T1, hyperparameters on T2, and every reported loss is on the test rows.
--paper takes MNIST and the published network, 784-1000-1000-1000-10 with batch normalisation, for
100 epochs a run: that is a day or more of CPU time.
"""

import itertools
import time
from typing import Any

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, flags, launch, load_images, positive
from harness.figures import figure
from minigrad import nn, optim
from minigrad.arrays import Array, devices

NOISES, PENALTIES = (0.02, 1.0), (1e-6, 1e-2)  # the ranges of the map and of the random starts

parser = flags(__doc__, paper="use the published set-up")
parser.add_argument("--hidden", type=positive, nargs="+", help="the hidden layers' sizes")
parser.add_argument("--rows", type=positive, help="use only so many rows as T1")
parser.add_argument("--starts", type=positive, default=10, help="random starts, for Figure 3.5")
parser.add_argument("--grid", type=int, default=4, help="side of Figure 3.4's map; 0 for none")


class NoisyNet(nn.Module):
    """A ReLU network. Its hyperparameters are tracked tensors, but not `Parameter`s.

    They are logarithms, so that a step is a factor. With one noise level, only the input is noisy;
    with one penalty, all layers share it.
    """

    def __init__(self, sizes: list[int], noise: Any, penalty: Any, normalised: bool):
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
        self.norms = nn.ModuleList(nn.BatchNorm1d(size) for size in sizes[1:-1] if normalised)
        self.log_noise = mg.tensor(np.log(noise), np.float32, requires_grad=True)
        self.log_penalty = mg.tensor(np.log(penalty), np.float32, requires_grad=True)

    def forward(self, x: Array) -> Array:
        x, noise = self.as_input(x), np.exp(self.log_noise)
        for depth, layer in enumerate(self.layers):
            if depth and len(self.norms):
                x = self.norms[depth - 1](x)
            if depth < len(noise):
                x = nn.gaussian_noise(x, noise[depth], self.training)
            x = layer(mg.relu(x) if depth else x)
        return x

    def fit_loss(self, x: Array, labels: Array) -> Array:
        return nn.cross_entropy(self(x), labels)

    def penalised_loss(self, x: Array, labels: Array) -> Array:
        squares = np.stack([optim.l2_penalty(layer.weight) for layer in self.layers])
        penalty: Array = np.exp(self.log_penalty) * squares
        return self.fit_loss(x, labels) + penalty.sum()


def main(args: Flags, out: Folder) -> Metrics:
    _, x, y, test, test_labels = load_images(args, out, labelled=True)
    x, y, mean = x[y >= 0], y[y >= 0], x.mean(axis=0)
    test, test_labels = test[test_labels >= 0] - mean, test_labels[test_labels >= 0]
    first, second = optim.holdout_split(len(x), min(0.25, 5000 / len(x)), labels=y)
    first = first[: args.rows]
    t1, t2 = (x[first] - mean, y[first]), (x[second] - mean, y[second])
    if args.paper:
        hidden, epochs, lr, hyper_lr, decay_from = [1000] * 3, 100, 0.002, 0.01, 0.86
    elif len(x) > 10_000:
        hidden, epochs, lr, hyper_lr, decay_from = [100, 100], 3, 0.002, 0.1, 0.0
    else:
        hidden, epochs, lr, hyper_lr, decay_from = [64], 25, 0.01, 0.4, 0.0
    sizes, epochs = [x.shape[1], *(args.hidden or hidden), int(y.max()) + 1], args.epochs or epochs

    def train(name: str, noise: Any, penalty: Any, tune: bool = False) -> dict[str, Any]:
        """One run, always from the same weights. Returns its test loss, time and trajectory."""
        mg.seed(args.seed)
        net = NoisyNet(sizes, noise, penalty, normalised=args.paper)
        hyperparameters = [net.log_noise, net.log_penalty]
        optimizer: optim.Optimizer = optim.Adam(net.parameters(), lr=lr)
        if tune:
            tuner, anywhere = optim.Adam(hyperparameters, lr=hyper_lr), (-np.inf, np.inf)
            optimizer = optim.T1T2(net, optimizer, tuner, net.fit_loss, t2, bounds=anywhere)
        for tensor in hyperparameters:
            tensor.requires_grad = tune
        clock = [time.process_time()]

        def evaluate() -> dict[str, float]:
            clock.append(time.process_time())
            noises, penalties = (np.exp(tensor.numpy()) for tensor in hyperparameters)
            return {"noise": noises[0], "penalty": penalties[0], "seconds": clock[-1] - clock[-2]}

        options: Any = out.training(name) | {"evaluate": evaluate, "progress": tune}
        options |= {"epochs": epochs, "schedule": optim.linear_decay(decay_from)}
        history = optim.train(net, net.penalised_loss, optimizer, t1, **options)
        logits = net.eval()(test)
        return {
            "loss": nn.cross_entropy(logits, test_labels).item(),
            "error": np.mean(devices.asarray(logits.argmax(axis=1), "cpu") != test_labels),
            "seconds": np.median([record["seconds"] for record in history]),
            "path": [(noise[0], penalty[0])] + [(r["noise"], r["penalty"]) for r in history],
            "end": [np.exp(tensor.numpy()) for tensor in hyperparameters],
        }

    rng, depth = np.random.default_rng(args.seed), len(sizes) - 1
    before, during, after = [], [], []
    for start in range(args.starts):
        noise = rng.uniform(*NOISES, depth)
        penalty = np.exp(rng.uniform(np.log(PENALTIES[0]), np.log(PENALTIES[1]), depth))
        before.append(train(f"before-{start}", noise, penalty))
        during.append(train(f"tuning-{start}", noise, penalty, tune=True))
        after.append(train(f"after-{start}", *during[-1]["end"]))
    unregularised = train("unregularised", [1e-12], [1e-12])

    def column(runs: list[dict[str, Any]], key: str) -> Array:
        return np.array([result[key] for result in runs])

    initial, tuned = column(before, "loss"), column(after, "loss")
    plot_scatter(args, out, initial, tuned, unregularised["loss"])

    if args.grid > 1:
        noises, penalties = np.geomspace(*NOISES, args.grid), np.geomspace(*PENALTIES, args.grid)
        cells = itertools.product(penalties, noises)
        grid = [train(f"grid-{i}", [noise], [penalty]) for i, (penalty, noise) in enumerate(cells)]
        corners = itertools.product((0.03, 0.8), (3e-6, 5e-3))
        paths = [
            train(f"path-{i}", [n], [p], tune=True)["path"] for i, (n, p) in enumerate(corners)
        ]
        plot_map(args, out, noises, penalties, column(grid, "loss").reshape(args.grid, -1), paths)

    fixed_seconds = (column(before, "seconds") + column(after, "seconds")) / 2
    return {
        "initial_loss": initial.mean(),
        "tuned_loss": tuned.mean(),
        "unregularised_loss": unregularised["loss"],
        "initial_error": column(before, "error").mean(),
        "tuned_error": column(after, "error").mean(),
        "unregularised_error": unregularised["error"],
        "starts": args.starts,
        "starts_improved": np.sum(tuned < initial),
        "extra_time_per_epoch": np.median(column(during, "seconds") / fixed_seconds) - 1,
    }


def plot_scatter(
    args: Flags, out: Folder, initial: Array, tuned: Array, unregularised: float
) -> None:
    with figure(out.path("before_after.png"), size=(5, 4.5), title="Retrained from scratch") as ax:
        ends = [0.9 * min(*initial, *tuned, unregularised), 1.1 * max(*initial, *tuned)]
        ax.plot(ends, ends, color="gray", label="no change")
        ax.axhline(unregularised, color="gray", linestyle="--", label="no regularisation")
        ax.plot(initial, tuned, "o", label="one random start")
        ax.set(xlabel="test loss, initial values", ylabel="test loss, values tuned by T1-T2")
        ax.legend()


def plot_map(
    args: Flags, out: Folder, noises: Array, penalties: Array, losses: Array, paths: list[Any]
) -> None:
    title = "T1-T2 from square to star, over a grid search"
    with figure(out.path("trajectories.png"), size=(6, 4.5), title=title) as ax:
        top = min(losses.max(), 2 * losses.min())
        cells = ax.pcolormesh(np.log10(noises), np.log10(penalties), losses, vmax=top)
        ax.figure.colorbar(cells, label="test loss with fixed values", extend="max")
        for path in np.log10(paths):
            ax.plot(*path.T, color="tab:red")
            ax.plot(*path[0], "s", color="white", markeredgecolor="tab:red")
            ax.plot(*path[-1], "*", color="white", markeredgecolor="tab:red", markersize=15)
        ax.set(xlabel="log10 of the input noise", ylabel="log10 of the L2 penalty")


if __name__ == "__main__":
    launch(main, parser)
