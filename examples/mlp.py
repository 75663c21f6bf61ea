"""Classify images with a multilayer perceptron or a convolutional network (Berglund 2017, §2.2).

    python examples/mlp.py                               # the bundled 8×8 digits
    python examples/mlp.py --model conv --data mnist
    python examples/mlp.py --data table.csv              # the class is in the last column

The baseline is a linear classifier, trained in the same way.
"""

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, fill_in, flags, launch, load_images
from harness.classifiers import convnet, error_rate, logits, perceptron
from harness.figures import figure, save_curves, save_tiles, show_tiles
from minigrad import nn, optim


def main(args: Flags, out: Folder) -> Metrics:
    images = load_images(args, out, labelled=True)
    x, y = (a[images.train_labels >= 0] for a in (images.train, images.train_labels))
    test_x, test_y = (a[images.test_labels >= 0] for a in (images.test, images.test_labels))
    if len(y) < 10 or not len(test_y):
        raise ValueError(f"{images.name} has too few labelled rows to train, validate and test")
    fitted, held_out = optim.holdout_split(len(x), 0.1, seed=0)
    width, classes = x.shape[1], int(max(y.max(), test_y.max())) + 1
    large = len(x) > 10_000
    fill_in(args, epochs={"mlp": 15, "conv": 8}[args.model] if large else 40)

    def fit(net: nn.Module, name: str, lr: float) -> optim.History:
        def validate() -> dict[str, float]:
            return {"validation_error": error_rate(net, x[held_out], y[held_out])}

        return optim.train(
            net,
            lambda rows, labels: nn.cross_entropy(net(rows), labels),
            optim.Adam(net.parameters(), lr),
            (x[fitted], y[fitted]),
            epochs=args.epochs,
            schedule=optim.linear_decay(),
            **out.training(name, validate),
        )

    net = (perceptron if args.model == "mlp" else convnet)(width, classes)
    linear = nn.Linear(width, classes)
    history = fit(net, args.model, args.lr)
    linear_history = fit(linear, "linear", 5e-3 if large else 1e-1)
    predicted = logits(net, test_x).argmax(axis=1)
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
        "epochs": args.epochs,
        "validation_error": history[-1]["validation_error"],
        "test_error": np.mean(predicted != test_y),
        "baseline_test_error": error_rate(linear, test_x, test_y),
    }


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="MNIST. The text gives no set-up or figure for these two networks, so the rest is "
        "ours",
    )
    parser.add_argument("--model", choices=["mlp", "conv"], default="mlp")
    parser.add_argument("--lr", type=float, default=2e-3, help="Adam's first rate; it falls to 0")
    launch(main, parser)
