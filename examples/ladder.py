"""Classify from a few labels with a Ladder network (Berglund 2017, Tables 2.2 to 2.4).

The baseline is the same encoder on the same labels, with no denoising cost. Errors are in percent.
With no flags: the 8×8 digits and 50 labels. conv-large reads CIFAR-10.
A table of your own may have any units. Where the class is unknown, its label is empty or −1.
"""

from typing import Any

import numpy as np

import minigrad as mg
from harness import (
    Flags,
    Folder,
    Images,
    Metrics,
    fill_in,
    flags,
    launch,
    load_images,
    positive,
    refuse,
)
from harness.figures import save_curves
from harness.flags import TABLE_FLAGS
from harness.labels import keep_labels
from minigrad import data, models, optim


def published(network: str, kind: str | None, n_labels: int) -> dict[str, Any]:
    """The settings of Rasmus et al. (2015), for the nearest published number of labels."""
    if network == "conv-large":
        denoising = [0] * 12 + [4] if kind in (None, "gamma") else kind
        return {"denoising": denoising, "leak": 0.1, "output_gain": False}
    if network != "mlp":
        return {"denoising": kind or ("gamma" if network == "conv-small" else "full")}
    column = int(np.searchsorted([70, 300, 8000], n_labels))  # 50, 100, 1000 or all labels
    if kind == "gamma":
        return {"denoising": [0] * 6 + [(0.5, 0.5, 10, 2)[column]]}
    if kind == "bottom":
        return {"denoising": [(5000, 5000, 2000, 2000)[column]] + [0] * 6}
    bottom, first, rest = [(2000, 20, 0.1), (1000, 10, 0.1), (2000, 20, 0.1), (1000, 1, 0.01)][
        column
    ]
    return {"denoising": [bottom, first] + [rest] * 5, "hidden_noise": 0.2 if column == 2 else 0.3}


def whitened_cifar(args: Flags) -> Images:
    refuse(args, "data", *TABLE_FLAGS, because="conv-large is for CIFAR-10")
    train, train_labels = data.cifar10("train", args.data_dir)
    test, test_labels = data.cifar10("test", args.data_dir)
    whiten = data.Whitening(train)
    return Images("cifar10", whiten(train), train_labels, whiten(test), test_labels)


def main(args: Flags, out: Folder) -> Metrics:
    large = args.network == "conv-large"
    images = whitened_cifar(args) if large else load_images(args, out, labelled=True)
    images = Images(images.name, *[array[: args.rows] for array in images[1:]])
    train, width = images.train, images.train[0].size
    usual = {"digits": 50, "mnist": 100, "fashion": 100, "cifar10": 4000}.get(images.name)
    labels = keep_labels(images.train_labels, args.labels or usual, args.seed)
    n_labels, scored = int(np.sum(labels >= 0)), images.test_labels >= 0
    if not scored.any():
        raise ValueError("none of the rows held out for testing has a label")
    n_classes = 1 + int(max(images.train_labels.max(), images.test_labels.max()))

    sizes: Any = args.network
    if sizes != "mlp" or (width, n_classes) == (784, 10):
        settings = published(sizes, args.denoising, n_labels) | {"noise": 0.3}
        epochs = args.epochs or ((70 if large else 150) if args.paper else 20)
        lr = 0.002
    elif args.paper:
        raise ValueError("the published MLP is for 784 pixels and 10 classes: leave out --paper")
    else:
        sizes, settings = [width, 128, 64, n_classes], {"denoising": args.denoising}
        epochs, lr = args.epochs, None
    baseline_noise = {"mlp": 0.5, "conv-fc": 0.5, "conv-small": 0.45}.get(args.network, 0.3)
    supervised = settings | {"denoising": "supervised", "hidden_noise": baseline_noise}

    def trained(
        name: str, options: dict[str, Any], epochs: int | None, decay: float
    ) -> models.Ladder:
        model = models.Ladder(sizes, seed=args.seed, **options)

        def evaluate() -> dict[str, float]:
            wrong = model.predict(images.test[scored]) != images.test_labels[scored]
            return {"test_error": 100 * wrong.mean()}

        return model.fit(
            train,
            labels,
            epochs=epochs,
            batch_size=args.batch_size,
            lr=lr,
            schedule=optim.linear_decay(decay),
            **out.training(name, evaluate),
        )

    ladder = trained("ladder", settings, epochs, 0.86 if large else 0.67)
    epochs = len(ladder.history)
    mg.save(ladder, out.path("ladder.npz"))
    short = args.network in ("conv-small", "conv-large")  # these baselines overfit after 20 epochs
    fill_in(args, baseline_epochs=min(epochs, 20) if short else epochs)
    baseline = trained("supervised", supervised, args.baseline_epochs, 0.5 if short else 0.67)

    curves = {
        name: [epoch["test_error"] for epoch in model.history]
        for name, model in [("Ladder", ladder), ("supervised", baseline)]
    }
    title = f"{n_labels} labels, {len(train)} rows"
    save_curves(out.path("learning_curve.png"), curves, "test error, %", title)
    return {
        "test_error": curves["Ladder"][-1],
        "supervised_error": curves["supervised"][-1],
        "first_epoch_loss": ladder.history[0]["loss"],
        "last_epoch_loss": ladder.history[-1]["loss"],
        "labels": n_labels,
        "epochs": epochs,
    }


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="the published networks, costs, rates and epochs, on MNIST or, for conv-large, "
        "CIFAR-10. No departure is known. Without it, MNIST gets the same set-up for 20 "
        "epochs",
    )
    add = parser.add_argument
    add("--network", choices=["mlp", "conv-fc", "conv-small", "conv-large"], default="mlp")
    add("--denoising", choices=["full", "gamma", "bottom"], help="default: as published")
    add("--labels", type=positive, help="how many labels to keep")
    add("--rows", type=positive, help="train and test on at most so many rows")
    add("--batch-size", type=positive, default=100)
    add("--baseline-epochs", type=positive, help="default: as many as the Ladder's")
    launch(main, parser)
