"""Classify images with a multilayer perceptron or a convolutional network (Berglund 2017, §2.2).

    python examples/mlp.py                               # the bundled 8×8 digits
    python examples/mlp.py --model conv --data mnist
    python examples/mlp.py --data table.csv              # the class is in the last column

The baseline is a linear classifier, trained in the same way. The text reports no figure for these
two networks, so --paper only selects MNIST.
"""

import math

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, flags, launch, load_images
from harness.figures import figure, save_curves, save_tiles, show_tiles
from minigrad import nn, optim
from minigrad.arrays import Array

parser = flags(__doc__, paper="use the published set-up")
parser.add_argument("--model", choices=["mlp", "conv"], default="mlp")
parser.add_argument("--lr", type=float, default=2e-3, help="Adam's first rate; it falls to 0")


def perceptron(width: int, classes: int) -> nn.Sequential:
    first = nn.Dropout(0.2), nn.Linear(width, 1000), nn.ReLU()
    second = nn.Dropout(0.2), nn.Linear(1000, 500), nn.ReLU()
    return nn.Sequential(*first, *second, nn.Dropout(0.2), nn.Linear(500, classes))


def convnet(width: int, classes: int) -> nn.Sequential:
    side = math.isqrt(width)
    if side * side != width or side < 4:
        raise ValueError(f"--model conv needs square images of 4×4 or more, not {width} values")
    padding = "same" if side < 20 else "valid"  # a small image has no border to spare
    features = nn.Sequential(
        nn.Unflatten(1, (1, side, side)),
        *(nn.Conv2d(1, 32, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=padding), nn.MaxPool2d(2), nn.ReLU()),
        nn.Flatten(),
    )
    n_features = features(np.zeros((1, width))).size
    return features.extend([nn.Dropout(0.4), nn.Linear(n_features, classes)])


def predict(net: nn.Module, images: Array) -> Array:
    net.eval()
    with mg.no_grad():
        parts = [net(images[start : start + 200]).numpy() for start in range(0, len(images), 200)]
    classes: Array = np.concatenate(parts).argmax(axis=1)
    return classes


def main(args: Flags, out: Folder) -> Metrics:
    images = load_images(args, out, labelled=True)
    x, y = (a[images.train_labels >= 0] for a in (images.train, images.train_labels))
    test_x, test_y = (a[images.test_labels >= 0] for a in (images.test, images.test_labels))
    if len(y) < 10 or not len(test_y):
        raise ValueError(f"{images.name} has too few labelled rows to train, validate and test")
    fitted, held_out = optim.holdout_split(len(x), 0.1, seed=0)
    width, classes = x.shape[1], int(max(y.max(), test_y.max())) + 1
    large = len(x) > 10_000
    epochs = args.epochs or {"mlp": 15 if large else 40, "conv": 8 if large else 40}[args.model]

    def fit(net: nn.Module, name: str, lr: float) -> optim.History:
        options = out.training(name)
        options["evaluate"] = lambda: {
            "validation_error": np.mean(predict(net, x[held_out]) != y[held_out])
        }
        return optim.train(
            net,
            lambda rows, labels: nn.cross_entropy(net(rows), labels),
            optim.Adam(net.parameters(), lr),
            (x[fitted], y[fitted]),
            epochs=epochs,
            schedule=optim.linear_decay(),
            **options,
        )

    net = (perceptron if args.model == "mlp" else convnet)(width, classes)
    linear = nn.Linear(width, classes)
    history = fit(net, args.model, args.lr)
    linear_history = fit(linear, "linear", 5e-3 if large else 1e-1)
    predicted = predict(net, test_x)
    mg.save(net, out.path("model.npz"))

    curves = {
        name: [100 * epoch["validation_error"] for epoch in epochs]
        for name, epochs in [(args.model, history), ("linear baseline", linear_history)]
    }
    save_curves(out.path("learning_curve.png"), curves, "validation error (%)")
    filters = next(net.parameters()).numpy()[:100]
    columns = 10 if len(filters) == 100 else 8
    save_tiles(
        out.path("filters.png"), filters, "First-layer weights", signed=True, columns=columns
    )
    wrong = np.flatnonzero(predicted != test_y)[:24]
    with figure(
        out.path("mistakes.png"), 3, 8, (9, 4.2), "Test mistakes: true → predicted"
    ) as grid:
        for axes in grid.flat:
            axes.set_axis_off()
        for axes, row in zip(grid.flat, wrong, strict=False):
            show_tiles(axes, test_x[[row]], f"{test_y[row]} → {predicted[row]}")

    return {
        "data": images.name,
        "model": args.model,
        "epochs": epochs,
        "validation_error": history[-1]["validation_error"],
        "test_error": np.mean(predicted != test_y),
        "baseline_test_error": np.mean(predict(linear, test_x) != test_y),
    }


if __name__ == "__main__":
    launch(main, parser)
