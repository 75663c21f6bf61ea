"""Learn to split images into objects, with no labels (Berglund 2017, §2.5 and Figure 2.7).

  python examples/tagger.py                    Shapes: under a minute
  python examples/tagger.py --data texture1    a textured digit on a textured background: 15 minutes
  python examples/tagger.py --data texture2    two such digits, which overlap: 50 minutes

--data is shapes, texture1, texture2, or a file of your own rows or images. The grouping is scored
by AMI, beside one fixed partition. On textures a class head then learns from a few labels, beside
the three other networks of Table 2.5. Errors are in percent. At Tagger's size the Ladder is no
better than the MLP: it needs --ladder-widths 3000 500 --ladder-epochs 60.
"""

import argparse
import math
from functools import partial

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, fill_in, flags, launch, non_negative, positive, refuse
from harness.classifiers import convnet, logits
from harness.figures import save_curves
from harness.labels import keep_labels
from harness.scenes import (
    Scenes,
    fixed_partition_ami,
    load_scenes,
    save_group_classes,
    save_groupings,
)
from minigrad import models, nn, optim
from minigrad.models.model import FitOptions


def main(args: Flags, out: Folder) -> Metrics:
    fill_in(args, data="shapes")
    train, test = load_scenes(args, out)
    binary = bool(np.isin(train.images, [0, 1]).all() and np.isin(test.images, [0, 1]).all())
    choose_sizes(args, train, binary)
    tagger = models.Tagger(
        [train.images.shape[1], *args.widths],
        output="bernoulli" if binary else "gaussian",
        n_groups=args.groups,
        n_iterations=args.iterations,
        norm="batch" if args.paper or train.labels.size else "layer",
        foreground=args.foreground,
        head_start=0 if args.paper else None,
        mask_noise=args.mask_noise,
        seed=args.seed,
    )

    def ami(n_iterations: int | None = None) -> float:
        found = tagger.transform(test.images, n_iterations=n_iterations)
        return float(models.adjusted_mutual_information(test.groups, found).mean())

    metrics = {"untrained_ami": ami()} if test.groups.size else {}
    tagger.fit(
        train.images,
        epochs=args.epochs,
        batch_size=args.batch_size,
        lr=args.lr,
        schedule=None if args.paper else optim.linear_decay(0.6),
        **out.training("tagger"),
    )
    mg.save(tagger, out.path("tagger.npz"))

    losses = [epoch["loss"] for epoch in tagger.history]
    save_curves(out.path("learning_curve.png"), {"training": losses}, "denoising cost per pixel")
    shown = test.images[:100]  # a whole batch, for its statistics
    most = max(5, args.iterations)
    save_groupings(out.path("iterations.png"), shown, *tagger.group(shown, n_iterations=most))
    if test.groups.size:
        metrics |= {f"ami_iteration_{n}": ami(n) for n in range(1, most + 1)}
        metrics["ami"] = metrics[f"ami_iteration_{args.iterations}"]
        if train.labels.shape[1:] == (2,):  # `ami` is about 0.8 even if the digits are merged
            digits = np.where(test.groups > 0, test.groups, -1)
            scores = models.adjusted_mutual_information(digits, tagger.transform(test.images))
            metrics["digit_pixels_ami"] = float(scores.mean())
        metrics["fixed_partition_ami"] = fixed_partition_ami(train, test)
    if args.class_epochs:
        metrics |= classify(args, out, tagger, train, test)
    return metrics | {"denoising_cost": losses[-1]}


def choose_sizes(args: Flags, train: Scenes, binary: bool) -> None:
    """Fill in the flags that were not given: the published values, or ones that suit a CPU."""
    if args.paper:
        fill_in(args, foreground=False, groups=4, iterations=3, batch_size=100)
        if binary:
            fill_in(args, widths=[2000, 1000, 500], epochs=100, lr=4e-4)
        fill_in(args, widths=[3000, 2000, 1000], epochs=150, lr=1e-3)
    if train.labels.shape[1:] == (2,):
        # With a wide bottom layer the groups share out the digits' pixels by position. A narrow one
        # has room for a texture but not for a copy of the input, so each digit gets a group.
        fill_in(args, widths=[96, 512, 256], iterations=5, epochs=24, lr=0.006)
    if train.labels.size:  # a group for each digit, and one for the background
        fill_in(args, groups=train.labels.shape[1] + 1, widths=[512, 256], epochs=8, batch_size=32)
        fill_in(args, labels=1000, class_epochs=50 if args.paper else 2)
    else:
        with_classes = "labels", "class_epochs", "ladder_widths", "ladder_epochs"
        refuse(args, *with_classes, because="only the textures have classes")
    if not args.class_epochs:
        refuse(args, "ladder_widths", "ladder_epochs", because="--class-epochs is 0")
    fill_in(args, widths=[256, 128], groups=4, iterations=3, batch_size=16, lr=4e-3)
    thousand_steps = math.ceil(1000 * args.batch_size / len(train.images))
    fill_in(args, epochs=2 if train.groups.size else thousand_steps)


def classify(
    args: Flags, out: Folder, grouper: models.Tagger, train: Scenes, test: Scenes
) -> dict[str, float]:
    """Table 2.5: the errors of four networks that have the same few labels."""
    labels = keep_labels(train.labels, args.labels, args.seed)
    options: FitOptions = {"epochs": args.class_epochs, "batch_size": args.batch_size, "lr": 1e-3}
    with_head = partial(grouper.with_class_head, 10, n_iterations=max(4, args.iterations))
    if args.paper:
        tagger, weight = with_head([500, 250], noise=0.18), 0.1
        options |= {"lr": 2e-4, "schedule": None}
    else:  # the noise and the weight of the authors' released model
        tagger, weight = with_head(args.widths[-1:], noise=0.15), 0.05
    tagger.fit(train.images, labels, class_weight=weight, **options | out.training("classes"))
    scores = {"test_error": tagger.predict_proba(test.images)}
    save_group_classes(out.path("classes.png"), tagger, test.images[:100])

    # The others take one label to a row, so a labelled image is listed once for each of its digits.
    known = labels[:, 0] >= 0
    rows = np.concatenate([train.images, *[train.images[known]] * (labels.shape[1] - 1)])
    single = np.concatenate([labels[:, 0], *labels[known, 1:].T])

    def fit_ladder(name: str, widths: list[int], weight: float, epochs: int, lr: float) -> None:
        """`weight` is that of the input's denoising cost. With 0, the Ladder is a noisy MLP."""
        denoising = [weight] + [0.01 if weight else 0.0] * (len(widths) + 1)
        ladder = models.Ladder([784, *widths, 10], denoising=denoising, noise=0.2, seed=args.seed)
        ladder.fit(rows, single, epochs=epochs, lr=lr, **out.training(name))
        scores[f"{name}_error"] = ladder.predict_proba(test.images)

    # Tagger's layers, the widest first: a narrow bottom layer would only handicap these.
    widths, epochs = sorted(tagger.sizes[1:], reverse=True), args.epochs + args.class_epochs
    fit_ladder("mlp", widths, 0.0, epochs, lr=0.002)
    # The weight that suits 1,000 labels would swamp 50,000, so it falls as they rise.
    weight = min(1e6 / args.labels, 1000)
    fit_ladder("ladder", args.ladder_widths or widths, weight, args.ladder_epochs or epochs, 0.004)
    net = convnet(784, 10, batch_norm=True)  # without it, 50,000 labels leave the net at chance
    optim.train(
        net,
        lambda x, classes: nn.cross_entropy(net(x), classes),
        optim.Adam(net.parameters(), 2e-3),
        (rows[single >= 0], single[single >= 0]),
        epochs=min(60, math.ceil(250_000 / args.labels)),
        schedule=optim.linear_decay(),
        **out.training("convnet"),
    )
    scores["convnet_error"] = logits(net, test.images)
    return {name: 100 * models.top_k_error(s, test.labels).mean() for name, s in scores.items()}


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="the published sizes, rates and epochs, batch normalisation, and neither foreground "
        "masks nor a head start. Still ours: what help(models.Tagger) lists, the falling floor "
        "under the variance, and the three other classifiers' sizes",
    )
    add = parser.add_argument
    add("--widths", type=positive, nargs="+", help="Tagger's layers, from the bottom up")
    add("--groups", type=positive, help="default: 4, or on textures one more than the digits")
    add("--iterations", type=positive, help="default: 3, or 5 on two digits; 4+ with labels")
    add("--foreground", action=argparse.BooleanOptionalAction, help="see help(models.Tagger)")
    add("--mask-noise", type=float, default=1.0, help="in the first masks (default: 1)")
    add("--rows", type=positive, help="train and test on at most so many images")
    add("--batch-size", type=positive)
    add("--lr", type=float)
    add("--labels", type=positive, help="on textures: the labelled images (default: 1000)")
    add("--class-epochs", type=non_negative, help="on textures: epochs with labels, or 0 for none")
    add("--ladder-widths", type=positive, nargs="+", help="default: Tagger's, the widest first")
    add("--ladder-epochs", type=positive, help="of the baseline (default: Tagger's, in all)")
    launch(main, parser)
