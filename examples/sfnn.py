"""Complete the lower halves of digits from their upper halves (Berglund 2017, Table 3.1).

An ordinary network can only blur all possible completions together. Binary stochastic units make
a mixture, if they are trained with several samples: M = 1 drives them deterministic.

With --data and a table of measurements, it models one column given the others instead: --target,
or the last column of numbers.
"""

from pathlib import Path

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, flags, launch, load_images, positive, refuse
from harness.binary import binarize, independent_log_likelihood
from harness.datasets import table_as_images
from harness.figures import figure, save_curves, show_tiles
from harness.tables import OwnTable, encoded, read_table, with_time
from minigrad import models, stochastic
from minigrad.arrays import HostArray

CURVES = {
    "loss": "training criterion (nats)",
    "entropy": "bits per binary unit",
    "spread": "standard deviation of a pixel's mean over h",
}


def main(args: Flags, out: Folder) -> Metrics:
    if args.data and Path(args.data).is_file():
        refuse(args, "data_dir", because="the table is a file of your own")
        table = read_table(args)
        if args.target is not None or not are_pixels(table):
            return model_one_column(args, out, table)
        images = table_as_images(args.data, table, out)
    else:
        refuse(args, "target", because="the data is not a table of your own")
        images = load_images(args, out)
    width = images.train.shape[1]
    half, large = width // 2, width > 256
    sizes = [half, *[200 if large else 48] * 2, width - half]
    epochs = args.epochs or (24 if large else 150)
    # Training samples new binary pixels at every step. The test set is sampled once, for all seeds.
    test = binarize(images.test)
    upper, lower = np.split(images.train, [half], axis=1)

    def train(
        name: str, estimator: str | None, n_samples: int, fraction: float | None
    ) -> models.SFNN:
        model = models.SFNN(
            sizes,
            estimator=estimator,
            n_samples=n_samples,
            stochastic_fraction=fraction,
            seed=args.seed,
        )
        options = out.training(name, lambda: randomness(model, test[:200, :half]))
        return model.fit(upper, lower, epochs=epochs, lr=args.lr, binarize=True, **options)

    nets = {"test": train("model", args.estimator, args.samples, args.stochastic)}
    if args.paper and not args.alone:
        nets |= {name: train(name, name, 20, 1.0) for name in ("importance_weighted", "centred")}
    if not args.alone:
        nets["one_sample"] = train("one_sample", "straight_through", 1, 1.0)
        nets["deterministic"] = train("deterministic", "straight_through", 1, 0.0)
    mg.save(nets["test"], out.path("sfnn.npz"))

    metrics = {}
    for name, net in nets.items():
        metrics[f"{name}_nll"] = -net.log_likelihood(test[:, :half], test[:, half:], 100).mean()
        if any(net.n_stochastic):
            metrics |= {f"{name}_{key}": net.history[-1][key] for key in ("entropy", "spread")}

    labelled = {label(net): net for net in nets.values()}
    draw_completions(out, labelled, images.test[:500], test[:500, :half])
    for key, meaning in CURVES.items():
        curves = {name: [row[key] for row in net.history] for name, net in labelled.items()}
        save_curves(out.path(f"{key}.png"), curves, meaning, f"The {key} during training")
    return metrics | {"independent_pixels_nll": -independent_log_likelihood(lower, test[:, half:])}


def are_pixels(table: OwnTable) -> bool:
    """Whether all columns are numbers, and those are whole or lie in [0, 1]."""
    if len(table.columns) < 2 or any(x.dtype == object for x in table.columns.values()):
        return False
    values = np.concatenate(list(table.columns.values()))
    return not (values % 1 > 0).any() or not ((values < 0) | (values > 1)).any()


def model_one_column(args: Flags, out: Folder, table: OwnTable) -> Metrics:
    """P(one column | the others), in the table's units, beside a line with Gaussian errors."""
    if args.paper:
        raise ValueError("--paper is for images, not a table of measurements")
    numbers = [name for name, column in table.columns.items() if column.dtype != object]
    target = args.target or next(reversed(numbers), None)
    if target not in numbers:
        raise ValueError(f"--target must be one of the columns of numbers: {numbers!s:.300}")
    rows, _, names = encoded(table._replace(columns=with_time(table.columns, table.file)))
    if len(rows) < 10 or len(names) < 2 or target not in names:
        raise ValueError(f"{args.data} needs 10 complete rows of {target!r} and another column")
    inputs = [name for name in names if name != target]
    print(f"Modelling {target!r} given {inputs!s:.300}. Give --target for another column.")
    rows = rows[:, [names.index(name) for name in (*inputs, target)]]
    test, train = np.split(np.random.default_rng(0).permutation(rows), [len(rows) // 5])
    (x, y), (test_x, test_y) = (np.hsplit(part, [-1]) for part in (train, test))
    model = models.SFNN(
        [x.shape[1], 32, 32, 1],
        output="gaussian",
        estimator=args.estimator,
        n_samples=args.samples,
        stochastic_fraction=args.stochastic,
        seed=args.seed,
    )
    model.fit(x, y, epochs=args.epochs, lr=args.lr, **out.training())
    mg.save(model, out.path("sfnn.npz"))
    with figure(out.path("samples.png"), title="Held-out rows, and a sample for each") as axes:
        axes.plot(test_x[:, 0], test_y[:, 0], "k.", label="data")
        axes.plot(test_x[:, 0], model.sample(test_x)[:, 0, 0], "x", label="sample")
        axes.set(xlabel=inputs[0], ylabel=target)
        axes.legend()

    design, test_design = (np.c_[rows, np.ones(len(rows))] for rows in (x, test_x))
    line = np.linalg.lstsq(design, y)[0]
    errors = mg.distributions.Gaussian(np.log(np.std(y - design @ line)))
    return {
        "test_nll": -model.log_likelihood(test_x, test_y, 500).mean(),
        "linear_nll": -errors.log_prob(test_y, test_design @ line).mean(),
    }


def randomness(net: models.SFNN, upper: HostArray) -> dict[str, float]:
    """A unit that nothing reads may stay a fair coin, so measure the noise in the output too."""
    completions = net.sample(upper, 10, means=True)
    return {"entropy": net.entropy(upper).mean(), "spread": completions.std(axis=1).mean()}


def label(net: models.SFNN) -> str:
    if not any(net.n_stochastic):
        return "deterministic"
    return f"{type(net.estimator).__name__}, M = {net.n_samples}"


def draw_completions(
    out: Folder, nets: dict[str, models.SFNN], images: HostArray, upper: HostArray
) -> None:
    """A panel for each network. Each row has a test image, then seven completions of its top."""
    # Most tops leave no doubt about the digit. Show those whose completions differ most.
    doubt = next(iter(nets.values())).sample(upper, 20, means=True).var(axis=1).sum(axis=1)
    images, upper = (rows[np.argsort(-doubt)[:8]] for rows in (images, upper))
    title = "A test image (left), then E[lower half | h] for seven draws of h"
    size = (max(3.8 * len(nets), 6), 4.4)
    with figure(out.path("completions.png"), 1, len(nets), size, title) as axes:
        for panel, (name, net) in zip(np.atleast_1d(axes), nets.items(), strict=True):
            tiles = np.repeat(images[:, None], 8, axis=1).astype(float)
            tiles[:, 1:, upper.shape[1] :] = net.sample(upper, 7, means=True)
            show_tiles(panel, tiles.reshape(-1, images.shape[1]), name, columns=8)


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="MNIST, 392-200-200-392 and all five rows of Table 3.1. The text does not say how "
        "they were optimised: Adam, its rate and the 24 epochs are ours",
    )
    add = parser.add_argument
    add("--estimator", choices=stochastic.ESTIMATORS, help="default: the SFNN's own")
    add("--samples", type=positive, default=20, help="M, in training (default: 20)")
    add("--lr", type=float, help="Adam's first learning rate")
    add("--stochastic", type=float, help="the share of binary units")
    add("--target", metavar="NAME", help="the column to model; default: the last of numbers")
    add("--alone", action="store_true", help="skip the networks for comparison")
    launch(main, parser)
