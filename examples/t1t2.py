"""Tuning noise and L2 penalties while the network trains, by T1-T2 (Berglund 2017, §3.5.2).

Figure 3.4: from several starts, two hyperparameters follow their hypergradients across a map made
by grid search. They are the input noise, and one L2 penalty or the first hidden layer's noise.
Figure 3.5: from random starts, each layer's noise and penalty are tuned, and the network is then
trained afresh with the initial and with the tuned values. Last, on a linear classifier, the
implicit and the unrolled hypergradient are set beside finite differences.

Weights learn on T1, hyperparameters on T2, and every reported figure is on the test rows.
Regularisation helps only a network that overfits, so of a large set T1 takes 4,000 rows.
"""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from harness import (
    Flags,
    Folder,
    Metrics,
    fill_in,
    flags,
    launch,
    load_images,
    non_negative,
    positive,
)
from harness.classifiers import logits
from harness.figures import figure
from minigrad import nn, optim
from minigrad.arrays import Array, HostArray

NOISES, PENALTIES = (0.02, 1.0), (1e-6, 1e-2)  # the ranges of the map and of the random starts


class NoisyNet(nn.Module):
    """A ReLU network. Its hyperparameters, `knobs`, are tracked tensors but not `Parameter`s.

    The authors' has batch normalisation, and knobs that are the noise levels and the penalties.
    Ours are their logarithms, so that a step is a factor. With one noise level, only the input is
    noisy; with one penalty, all layers share it.
    """

    def __init__(self, sizes: list[int], noise: ArrayLike, penalty: ArrayLike, published: bool):
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
        self.norms = nn.ModuleList(nn.BatchNorm1d(size) for size in sizes[1:-1] if published)
        self.published = published
        values = [noise, penalty] if published else [np.log(noise), np.log(penalty)]
        self.knobs = [mg.tensor(value, np.float32) for value in values]

    def noise_and_penalty(self) -> list[mg.Tensor]:
        return (
            self.knobs if self.published else [cast(mg.Tensor, np.exp(knob)) for knob in self.knobs]
        )

    def forward(self, x: Array) -> Array:
        x, (noise, _) = self.as_input(x), self.noise_and_penalty()
        for depth, layer in enumerate(self.layers):
            if depth and self.published:
                x = self.norms[depth - 1](x)
            if depth < len(noise):
                x = nn.gaussian_noise(x, noise[depth], self.training)
            x = layer(mg.relu(x) if depth else x)
        return x

    def fit_loss(self, x: Array, labels: Array) -> Array:
        return nn.cross_entropy(self(x), labels)

    def penalised_loss(self, x: Array, labels: Array) -> Array:
        squares = np.stack([optim.l2_penalty(layer.weight) for layer in self.layers])
        penalty: Array = self.noise_and_penalty()[1] * squares
        return self.fit_loss(x, labels) + penalty.sum()


class Result(NamedTuple):
    loss: float
    error: float
    seconds: float  # for an epoch
    path: HostArray  # the input's noise, the first penalty and the last noise, after each epoch
    end: list[HostArray]  # all noise levels, and all penalties


class Panel(NamedTuple):
    """One half of Figure 3.4. The input noise runs across, and another hyperparameter up."""

    name: str
    values: HostArray
    errors: list[float]  # of the grid search, row by row
    paths: list[HostArray]


def main(args: Flags, out: Folder) -> Metrics:
    if args.grid == 1:
        raise ValueError("--grid must be 2 or more, or 0 for no map")
    _, x, y, test, test_labels = load_images(args, out, labelled=True)
    if args.paper:
        fill_in(args, hidden=[1000] * 3, epochs=100, rows=len(x))
        lr, hyper_lr, decay_from, batch_size = 0.002, 0.001, 0.86, 128
    elif len(x) > 10_000:
        fill_in(args, hidden=[100, 100], epochs=40, rows=4000)
        lr, hyper_lr, decay_from, batch_size = 0.002, 0.1, 0.0, 100
    else:
        fill_in(args, hidden=[64], epochs=25)
        lr, hyper_lr, decay_from, batch_size = 0.01, 0.4, 0.0, 100
    x, y, mean = x[y >= 0], y[y >= 0], x.mean(axis=0)
    test, test_labels = test[test_labels >= 0] - mean, test_labels[test_labels >= 0]
    first, second = optim.holdout_split(len(x), min(0.25, 5000 / len(x)), labels=y)
    t1, t2 = ((x[rows] - mean, y[rows]) for rows in (first[: args.rows], second))
    sizes = [x.shape[1], *args.hidden, int(y.max()) + 1]

    def train(name: str, noise: ArrayLike, penalty: ArrayLike, tune: bool = False) -> Result:
        """One run, always from the same weights."""
        mg.seed(args.seed)
        net = NoisyNet(sizes, noise, penalty, published=args.paper)
        optimizer: optim.Optimizer = optim.Adam(net.parameters(), lr=lr)
        if tune:
            for knob in net.knobs:
                knob.requires_grad = True
            # A penalty is about a thousandth of a noise level, and so are its steps.
            rates = [hyper_lr, hyper_lr / 1000 if args.paper else hyper_lr]
            groups = [{"params": [k], "lr": r} for k, r in zip(net.knobs, rates, strict=True)]
            tuner, bounds = optim.Adam(groups), (0 if args.paper else -np.inf, np.inf)
            optimizer = optim.T1T2(net, optimizer, tuner, net.fit_loss, t2, bounds=bounds)
        clock = [time.process_time()]

        def watch() -> dict[str, float]:
            clock.append(time.process_time())
            noises, penalties = (tensor.numpy() for tensor in net.noise_and_penalty())
            values = {"noise": noises[0], "penalty": penalties[0], "last_noise": noises[-1]}
            return values | {"seconds": clock[-1] - clock[-2]}

        history = [watch()]
        history += optim.train(
            net,
            net.penalised_loss,
            optimizer,
            t1,
            epochs=args.epochs,
            batch_size=batch_size,
            schedule=optim.linear_decay(decay_from),
            **out.training(name, watch),
        )
        scores = logits(net, test)
        return Result(
            loss=nn.cross_entropy(scores, test_labels).item(),
            error=float(np.mean(scores.argmax(axis=1) != test_labels)),
            seconds=float(np.median([epoch["seconds"] for epoch in history[1:]])),
            path=np.array(
                [(e["noise"], e["penalty"], e.get("last_noise", np.nan)) for e in history]
            ),
            end=[tensor.numpy() for tensor in net.noise_and_penalty()],
        )

    # Figure 3.5
    rng, depth = np.random.default_rng(args.seed), len(sizes) - 1
    initial, tuning, tuned = [], [], []
    for start in range(args.starts):
        noise = rng.uniform(*NOISES, depth)
        penalty = np.exp(rng.uniform(np.log(PENALTIES[0]), np.log(PENALTIES[1]), depth))
        initial.append(train(f"initial-{start}", noise, penalty))
        tuning.append(train(f"t1t2-{start}", noise, penalty, tune=True))
        tuned.append(train(f"tuned-{start}", tuning[-1].end[0], tuning[-1].end[1]))
    plain = train("plain", [1e-12], [1e-12])
    before, during, after = (
        np.array([run[:3] for run in runs]).T for runs in (initial, tuning, tuned)
    )
    plot_scatter(out, before[1], after[1], plain.error)

    # Figure 3.4
    if args.grid:
        noises, penalties = np.geomspace(*NOISES, args.grid), np.geomspace(*PENALTIES, args.grid)
        cells = enumerate(itertools.product(penalties, noises))
        errors = [train(f"map-{i}", [noise], [penalty]).error for i, (penalty, noise) in cells]
        corners = enumerate(itertools.product((0.03, 0.8), (3e-6, 5e-3)))
        paths = [train(f"walk-{i}", [n], [p], tune=True).path for i, (n, p) in corners]
        left = Panel("the L2 penalty", penalties, errors, [path[:, :2] for path in paths])
        cells = enumerate(itertools.product(noises, noises))
        errors = [train(f"noises-{i}", [n, hidden], [1e-12]).error for i, (hidden, n) in cells]
        corners = enumerate(itertools.product((0.03, 0.8), (0.03, 0.8)))
        paths = [train(f"noise-walk-{i}", pair, [1e-12], tune=True).path for i, pair in corners]
        right = Panel("the hidden noise", noises, errors, [path[:, ::2] for path in paths])
        plot_maps(out, noises, [left, right])

    return compare_hypergradients(t1, t2) | {
        "initial_loss": before[0].mean(),
        "tuned_loss": after[0].mean(),
        "unregularised_loss": plain.loss,
        "initial_error": before[1].mean(),
        "initial_error_std": before[1].std(),
        "tuned_error": after[1].mean(),
        "tuned_error_std": after[1].std(),
        "unregularised_error": plain.error,
        "starts": args.starts,
        "starts_improved": np.sum(after[1] < before[1]),
        "starts_below_unregularised": np.sum(after[1] < plain.error),
        "extra_time_per_epoch": np.median(2 * during[2] / (before[2] + after[2])) - 1,
    }


def compare_hypergradients(t1: Sequence[HostArray], t2: Sequence[HostArray]) -> dict[str, float]:
    """d(validation loss) / d(log penalty) for softmax regression on 200 rows, in three ways.

    The unrolled one must equal the finite difference. The implicit one assumes that training has
    converged, so its distance from them shows how far that holds.
    """
    x, valid_x = (mg.tensor(rows[:200], np.float64) for rows, _ in (t1, t2))
    y, valid_y = t1[1][:200], t2[1][:200]
    start = np.zeros((x.shape[1], 1 + max(t1[1].max(), t2[1].max())))
    weight = nn.Parameter(mg.tensor(start))
    log_penalty = mg.tensor(np.log(0.01), requires_grad=True)
    # The curvature is at most half the rows' mean squared length, plus the penalty's.
    steps, lr, momentum = 300, 1 / (np.square(x).sum(axis=1).mean().item() + 0.02), 0.9

    def training_loss(step: int = 0) -> mg.Tensor:
        return nn.cross_entropy(x @ weight, y) + np.exp(log_penalty) * (weight**2).sum()

    def validation_loss() -> mg.Tensor:
        return nn.cross_entropy(valid_x @ weight, valid_y)

    def train_with(value: float) -> float:
        """Train from the start, with this log penalty, and return the validation loss."""
        weight.edit()[...], log_penalty.edit()[...] = 0, value
        sgd = optim.SGD([weight], lr, momentum)
        for _ in range(steps):
            sgd.zero_grad()
            training_loss().backward()
            sgd.step()
        return float(validation_loss().item())

    losses, centre = (training_loss, validation_loss, [weight], [log_penalty]), log_penalty.item()
    (unrolled,) = optim.unrolled_hypergradient(*losses, steps=steps, lr=lr, momentum=momentum)
    difference = (train_with(centre + 0.01) - train_with(centre - 0.01)) / 0.02
    train_with(centre)
    (implicit,) = optim.implicit_hypergradient(*losses, iterations=500)
    return {
        "unrolled_hypergradient": unrolled.item(),
        "implicit_hypergradient": implicit.item(),
        "finite_difference": difference,
    }


def plot_scatter(out: Folder, initial: HostArray, tuned: HostArray, unregularised: float) -> None:
    with figure(out.path("before_after.png"), size=(5, 4.5), title="Retrained from scratch") as ax:
        ends = [0.9 * min(*initial, *tuned, unregularised), 1.1 * max(*initial, *tuned)]
        ax.plot(ends, ends, color="gray", label="no change")
        ax.axhline(unregularised, color="gray", linestyle="--", label="no regularisation")
        ax.plot(initial, tuned, "o", label="one random start")
        ax.set(xlabel="test error, initial values", ylabel="test error, values tuned by T1-T2")
        ax.legend()


def plot_maps(out: Folder, noises: HostArray, panels: list[Panel]) -> None:
    title = "T1-T2 from square to star, over a grid search"
    with figure(out.path("trajectories.png"), 1, 2, size=(12, 4.5), title=title) as both:
        for ax, panel in zip(both, panels, strict=True):
            errors = np.reshape(panel.errors, (len(panel.values), -1))
            top = min(errors.max(), 2 * errors.min())
            cells = ax.pcolormesh(np.log10(noises), np.log10(panel.values), errors, vmax=top)
            ax.figure.colorbar(cells, label="test error with fixed values", extend="max")
            floor = [noises[0] / 20, panel.values[0] / 100]  # a raw value may reach 0
            for path in np.log10(np.maximum(panel.paths, floor)):
                ax.plot(*path.T, color="tab:red")
                ax.plot(*path[0], "s", color="white", markeredgecolor="tab:red")
                ax.plot(*path[-1], "*", color="white", markeredgecolor="tab:red", markersize=15)
            ax.set(xlabel="log10 of the input noise", ylabel=f"log10 of {panel.name}")


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="all of MNIST, 784-1000-1000-1000-10 with batch normalisation, 100 epochs a run, and "
        "steps on the values and not their logarithms: a day or more of CPU time. Still ours: no "
        "gradient is clipped, and the tuner's rate falls with the weights' in the last 14%",
    )
    add = parser.add_argument
    add("--hidden", type=positive, nargs="+", help="the hidden layers' sizes")
    add("--rows", type=positive, help="use at most so many rows as T1")
    add("--starts", type=positive, default=10, help="random starts, for Figure 3.5")
    add("--grid", type=non_negative, default=4, help="side of Figure 3.4's map; 0 for none")
    launch(main, parser)
