"""Learn to split images into objects, with no labels (Berglund 2017, §2.5 and Figure 2.7).

--data is shapes (the default), texture1 or texture2 (TextureMNIST, made from MNIST), or a file of
your own rows or images. The grouping is scored by AMI, beside that of the untrained model. On
textures a class head is then trained on a few labels, beside a Ladder and an MLP. Errors are in
percent. Without --paper the networks are narrow, use layer normalisation and, on binary data,
treat 1s as foreground.
"""

import math
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, flags, launch, load_images, positive
from harness.figures import figure, save_curves, show_tiles
from harness.labels import keep_labels
from minigrad import data, models, optim
from minigrad.arrays import HostArray

parser = flags(__doc__, paper="use the published set-up")
parser.add_argument("--widths", type=positive, nargs="+", help="the Ladder's, from the bottom up")
parser.add_argument("--rows", type=positive, help="train and test on at most so many images")
parser.add_argument("--batch-size", type=positive)
parser.add_argument("--lr", type=float)
parser.add_argument("--labels", type=positive, default=1000, help="on textures (default: 1000)")
parser.add_argument("--class-epochs", type=positive, help="on textures: epochs with labels")

COLOURS = np.array([[0.9, 0.2, 0.2], [0.2, 0.7, 0.3], [0.25, 0.45, 1.0], [0.95, 0.8, 0.1]])


class Scenes(NamedTuple):
    """Images, with their classes and their pixels' true groups where those are known."""

    images: HostArray
    labels: HostArray = np.empty(0)
    groups: HostArray = np.empty(0)


def load(args: Flags, out: Folder, name: str) -> tuple[Scenes, Scenes]:
    """The training and the test scenes. They do not depend on --seed."""
    n_test = min(10000 if args.paper else 1000, args.rows or 10000)
    if name == "shapes":
        train, _ = data.shapes(args.rows or (50000 if args.paper else 12000), seed=0)
        test, groups = data.shapes(n_test, seed=2)
        return Scenes(train), Scenes(test, groups=groups)
    if name in ("texture1", "texture2"):

        def textured(split: str, rows: int, seed: int) -> Scenes:
            scenes = data.texture_mnist(*data.mnist(split, args.data_dir), int(name[-1]), seed)
            return Scenes(*[array[:rows] for array in scenes])

        return textured("train", args.rows or 50000, 0), textured("test", n_test, 2)
    own = load_images(args, out)
    return Scenes(own.train[: args.rows]), Scenes(own.test)


def ami(model: models.Tagger, scenes: Scenes, n_iterations: int | None = None) -> float:
    found = model.transform(scenes.images, n_iterations=n_iterations)
    return float(models.adjusted_mutual_information(scenes.groups, found).mean())


def draw(args: Flags, out: Folder, model: models.Tagger, images: HostArray) -> None:
    """Left: images and their groupings. Right: each iteration's beliefs about the first image."""
    masks, means = (array[:6] for array in model.group(images, n_iterations=5))
    images = images[:6]  # the other rows were only there for their batch statistics
    _, steps, groups, width = masks.shape
    with figure(out.path("iterations.png"), 1, 4, size=(12, 3.6)) as axes:
        show_tiles(axes[0], images, "Inputs", columns=2)
        # One grid for each of red, green and blue. Dark pixels stay dark, to show the shapes.
        tinted = (masks[:, -1].mT @ COLOURS) * (0.15 + 0.85 * images[:, :, None])
        for channel in range(3):
            show_tiles(axes[1], tinted[..., channel], "Groupings", columns=2)
        planes = [np.ma.filled(image.get_array(), 1) for image in axes[1].images]
        axes[1].imshow(np.stack(planes, axis=-1).clip(0, 1), interpolation="nearest")
        for axis, values, title in [
            (axes[2], masks, "Masks m"),
            (axes[3], means, "Reconstructions z"),
        ]:
            show_tiles(
                axis, values[0].swapaxes(0, 1).reshape(-1, width), f"{title}, first input", steps
            )
            axis.set(xlabel=f"iteration 1 to {steps}", ylabel=f"{groups} groups")


def classify(
    args: Flags, out: Folder, grouper: models.Tagger, train: Scenes, test: Scenes
) -> dict[str, float]:
    labels = keep_labels(train.labels, args.labels, args.seed)
    epochs = args.class_epochs or (50 if args.paper else 1)
    if args.paper:
        tagger = grouper.with_class_head(10, [500, 250], noise=0.18, n_iterations=4)
        settings: dict[str, Any] = {"lr": 2e-4, "schedule": None}
    else:
        tagger = grouper.with_class_head(10)
        settings = {"lr": 2e-3, "batch_size": args.batch_size or 16}
    tagger.fit(train.images, labels, epochs=epochs, **settings, **out.training("classes"))
    trained: dict[str, Any] = {"test_error": tagger}

    # A Ladder takes one label to a row, so a labelled image is listed once for each of its digits.
    known = labels[:, 0] >= 0
    rows = np.concatenate([train.images, *[train.images[known]] * (labels.shape[1] - 1)])
    single = np.concatenate([labels[:, 0], *labels[known, 1:].T])
    for name, denoising in [("ladder", "full"), ("mlp", "supervised")]:
        ladder = models.Ladder(
            [784, *tagger.sizes[1:], 10], denoising=denoising, noise=0.2, seed=args.seed
        )
        trained[f"{name}_error"] = ladder.fit(
            rows, single, epochs=len(grouper.history) + epochs, lr=0.002, **out.training(name)
        )
    return {
        name: 100 * models.top_k_error(model.predict_proba(test.images), test.labels).mean()
        for name, model in trained.items()
    }


def main(args: Flags, out: Folder) -> Metrics:
    train, test = load(args, out, args.data or "shapes")
    binary = bool(np.isin(train.images, [0, 1]).all() and np.isin(test.images, [0, 1]).all())
    if not args.paper:
        widths, batch_size, lr = [256, 128], 16, 4e-3
        epochs = 3 if test.groups.size else math.ceil(1000 * batch_size / len(train.images))
    elif binary:
        widths, epochs, batch_size, lr = [2000, 1000, 500], 100, 100, 4e-4
    else:
        widths, epochs, batch_size, lr = [3000, 2000, 1000], 150, 100, 1e-3
    model = models.Tagger(
        [train.images.shape[1], *(args.widths or widths)],
        output="bernoulli" if binary else "gaussian",
        norm="batch" if args.paper else "layer",
        foreground=False if args.paper else None,
        seed=args.seed,
    )
    metrics = {"untrained_ami": ami(model, test)} if test.groups.size else {}
    model.fit(
        train.images,
        epochs=args.epochs or epochs,
        batch_size=args.batch_size or batch_size,
        lr=args.lr or lr,
        schedule=None if args.paper else optim.linear_decay(0.6),
        **out.training("tagger"),
    )
    mg.save(model, out.path("tagger.npz"))
    losses = [epoch["loss"] for epoch in model.history]
    save_curves(out.path("learning_curve.png"), {"training": losses}, "denoising cost per pixel")
    draw(args, out, model, test.images[:100])
    if test.groups.size:
        by_iteration = {f"ami_iteration_{n}": ami(model, test, n) for n in range(1, 6)}
        metrics = (
            {"ami": by_iteration[f"ami_iteration_{model.n_iterations}"]} | metrics | by_iteration
        )
    if test.labels.size:
        metrics |= classify(args, out, model, train, test)
    return dict(**metrics, denoising_cost=losses[-1])


if __name__ == "__main__":
    launch(main, parser)
