"""A generative stochastic network, or a denoising autoencoder: samples, in-painting, Parzen score.

    python examples/gsn.py                                  # the small digits
    python examples/gsn.py --data-dir datasets/mnist
    python examples/gsn.py --data-dir datasets/mnist --model dae --walkback 1
    python examples/gsn.py --data-dir datasets/mnist --score rbm.npz dbn.npz

A table of your own gets a Gaussian output, unless most of its values lie at the ends of their
range, as pixels do. Its rows may have holes.
"""

from pathlib import Path
from typing import Any

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, fill_in, flags, launch, load_images, positive, refuse
from harness.figures import figure, save_curves, save_tiles, show_tiles
from minigrad import models, optim
from minigrad.arrays import Array, devices

Scored = models.GSN | models.DAE | models.RBM | models.DBN | models.DBM


def train(args: Flags, out: Folder, rows: Array, validation: Array) -> models.GSN | models.DAE:
    width = rows.shape[1]
    binary = args.paper or np.isin(rows[~np.isnan(rows)], (0, 1)).mean() > 0.5
    noise = 0.4 if args.paper and args.noise is None else args.noise
    process = models.SaltAndPepperCorruption if binary else models.GaussianCorruption
    corruption = None if noise is None else process(noise)
    output, usual = "bernoulli" if binary else "gaussian", min(max(2 * width, 64), 500)
    model: models.GSN | models.DAE
    if args.model == "gsn":
        hidden_noise = 2.0 if args.paper else None
        model = models.GSN(
            width,
            args.hidden or [1500 if args.paper else usual] * 2,
            corruption=corruption,
            output=output,
            walkback=args.walkback,
            pre_noise=hidden_noise,
            post_noise=hidden_noise,
        )
    else:
        units, *more = args.hidden or [2000 if args.paper else usual]
        if more:
            raise ValueError("a DAE has one hidden layer: give --hidden one width")
        walkback = args.walkback or 5
        model = models.DAE(width, units, corruption=corruption, output=output, walkback=walkback)
    options = out.training(evaluate=lambda: {"validation_loss": model.loss(validation).item()})
    if not args.paper and len(rows) <= 10_000:
        return model.fit(rows, epochs=args.epochs, **options)
    if not args.paper:
        lr = 3e-3 if args.model == "gsn" else 1e-2
        return model.fit(rows, epochs=args.epochs or 10, lr=lr, **options)

    # The published rates are for a cost that is summed over steps and averaged over pixels.
    if args.model == "gsn":
        lr, momentum, decay, epochs = 0.25, 0.5, 0.995, 1000
    else:
        lr, momentum, decay, epochs = 10.0, 0.0, 1.0, 500 if model.walkback > 1 else 200
        rows = np.round(rows)
    epochs = args.epochs or epochs
    sgd = optim.SGD(model.parameters(), lr * model.walkback / width, momentum, dampening=momentum)
    model.trained = True  # so that the biases start at 0, as published
    return model.fit(
        rows,
        optimizer=sgd,
        epochs=epochs,
        schedule=lambda done: decay ** int(done * epochs + 1e-9),
        **options,
    )


def draw_centres(model: Scored, start: Array, n: int) -> Array:
    """The visible probabilities at `n` consecutive steps of one chain, as published."""
    if isinstance(model, models.GSN | models.DAE):
        return model.chain(start, n, means=True)[:, 0]
    # A Gibbs chain, annealed into a mode first. A DBN runs it in its top RBM, and then descends.
    stack: list[Any] = list(model.rbms) if isinstance(model, models.DBN) else [model]
    scaler, path = stack[0].scaler, stack.pop().path()
    x = path.sample_base(1)
    for beta in np.linspace(0, 1, 1000).tolist():
        x = path.transition(x, beta)
    x = np.concatenate([x := path.transition(x) for _ in range(n)])
    means = path.conditional_mean(x)[:, : start.shape[1]]  # a DBM's states hold more layers
    for rbm in reversed(stack):
        means = rbm.units[0].mean(x @ mg.raw(rbm.weight).T + mg.raw(rbm.visible_bias))
        x = mg.random.current().bernoulli(means)  # only hidden layers, which are binary, use it
    return devices.asarray(means if scaler is None else scaler.restore(means), "cpu")


def draw_pictures(out: Folder, model: models.GSN | models.DAE, samples: Array, test: Array) -> None:
    curves = {key: [epoch[key] for epoch in model.history] for key in ("loss", "validation_loss")}
    save_curves(out.path("learning_curve.png"), curves, "denoising loss (nats)")
    with figure(out.path("samples.png"), 1, 2, (10, 5.3)) as (left, right):
        show_tiles(left, samples[:144], "Consecutive steps of one chain", columns=12)
        stride = max(1, len(samples) // 144)
        show_tiles(right, samples[::stride][:144], f"One step in every {stride}", columns=12)
    known = np.arange(test.shape[1]) < test.shape[1] // 2
    steps = model.chain(test[:10], 64, known=known, means=True)[[0, 1, 3, 7, 15, 31, 63]]
    tiles = np.stack([test[:10], np.where(known, test[:10], 0.5), *steps], axis=1)
    title = "Original, top half given, then steps 1, 2, 4, ... 64"
    save_tiles(out.path("inpainting.png"), tiles.reshape(-1, len(known)), title, columns=9)


def main(args: Flags, out: Folder) -> Metrics:
    images, n = load_images(args, out, holes=True), args.samples
    if images.name == "digits":  # these are mostly grey, and sampling grey pixels adds much noise
        images = images._replace(train=images.train.round(), test=images.test.round())
    # The model learns from rows with holes too. A Parzen score needs complete ones.
    complete = np.flatnonzero(~np.isnan(images.train).any(axis=1))
    if len(complete) < 2:
        raise ValueError(f"{images.name} needs 3 complete rows: to train, to validate and to test")
    fitted, held_out = np.split(complete, [-min(1000, -(-len(complete) // 6))])
    rows, validation = images.train[fitted], images.train[held_out]
    metrics = {}

    def score(prefix: str, centres: Array, binary: bool = False) -> None:
        rounded = np.round if binary else np.asarray
        centres, tuning, test = rounded(centres), rounded(validation), rounded(images.test)
        if not {*map(bytes, tuning)} - {*map(bytes, centres.astype(tuning.dtype))}:
            print(f"No {prefix}parzen: every validation row is a centre, so the bandwidth is 0.")
            return
        bandwidth = models.parzen_bandwidth(centres, tuning)
        values = models.parzen_log_likelihood(centres, test, bandwidth)
        metrics[f"{prefix}parzen"] = values.mean()
        metrics[f"{prefix}parzen_standard_error"] = values.std() / len(values) ** 0.5
        metrics[f"{prefix}bandwidth"] = bandwidth

    if args.score:
        refuse(
            args, "model", "hidden", "walkback", "noise", "epochs", because="--score trains nothing"
        )
        saved = {path.stem: mg.load(path) for path in args.score}
        if len(saved) < len(args.score):
            raise ValueError("the files of --score need different names, which label the results")
        for name, model in saved.items():
            bottom: Any = model.rbms[0] if isinstance(model, models.DBN) else model
            if not isinstance(model, Scored) or bottom.n_visible != rows.shape[1]:
                raise ValueError(
                    f"{name} is no GSN, DAE, RBM, DBN or DBM for {rows.shape[1]} columns"
                )
        for name, model in saved.items():
            samples = draw_centres(model, rows[:1], n)
            save_tiles(out.path(f"{name}_samples.png"), samples[:: max(1, n // 100)][:100], name)
            score(f"{name}_", samples)
    else:
        fill_in(args, model="gsn")
        model = train(args, out, np.delete(images.train, held_out, axis=0), validation)
        mg.save(model, out.path(f"{args.model}.npz"))
        samples = draw_centres(model, rows[:1], n)
        draw_pictures(out, model, samples, images.test)
        score("", samples)
    score("training_images_", rows[:n])
    score("binary_training_images_", rows[:n], binary=True)  # the protocol of the talk's 24
    noise = np.random.default_rng(args.seed)
    score("independent_pixels_", noise.permuted(rows[:n], axis=0))
    return metrics


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="MNIST, and the 784-1500-1500 GSN for 1,000 epochs of SGD, or the 784-2000 DAE for "
        "500, as in the authors' code. Still ours: 1,000 training rows are held out to choose"
        " the Parzen bandwidth, which theirs fixes at 0.2, and the chain starts at a training"
        " image",
    )
    add = parser.add_argument
    add("--model", choices=["gsn", "dae"], help="default: gsn")
    add("--hidden", type=positive, nargs="+", help="the hidden layers' widths")
    add("--walkback", type=positive, help="steps of the chain to train on")
    add("--noise", type=float, help="the share of pixels replaced by a coin, or a deviation")
    add("--samples", type=positive, default=10_000, help="Parzen centres")
    add(
        "--score",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="train nothing: score these saved models",
    )
    launch(main, parser)
