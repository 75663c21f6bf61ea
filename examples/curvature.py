"""Five ways down one loss: SGD, Adam, Newton, natural gradient and the transformed MLP.

All train the same tanh network from the same start, each at the best of a few learning rates or
dampings, with steps that shrink to 0 (Berglund 2017, §3.3.1). Newton uses the Hessian, which may be
indefinite. The natural gradient's Fisher matrix is the Gauss-Newton matrix of this loss.

A second-order step is slow, so those two methods get few steps, on large batches. To compare by
step, the others also run for just that many: `*_short_loss`. To compare by time, see `*_seconds`.
The script also measures how far the transformation moves the Fisher matrix toward the identity.
"""

import contextlib
import math
import time
from typing import Any, NamedTuple, cast

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, fill_in, flags, launch, load_images
from harness.figures import figure, log_scale
from minigrad import models, nn, optim
from minigrad.arrays import Array

TRIED = {  # learning rates, or dampings for the two second-order methods
    "sgd": [0.2, 0.3, 0.45, 0.7, 1.0],
    "adam": [0.003, 0.007, 0.015],
    "newton": [0.03, 0.2],
    "natural_gradient": [0.002, 0.01],
    "transformed": [0.7, 1.0, 1.5, 2.2, 3.3],
}
SECOND_ORDER = {"newton": optim.Newton, "natural_gradient": optim.NaturalGradient}
LARGE_BATCH = 2000  # curvature from a small batch misses most directions, and steps far along them


class Curve(NamedTuple):
    value: float  # the learning rate or damping
    net: models.TransformedMLP
    steps: Array
    seconds: Array
    losses: Array  # on training rows, with no noise


def main(args: Flags, out: Folder) -> Metrics:
    _, x, y, test, test_labels = load_images(args, out, labelled=True)
    x, y, mean = x[y >= 0], y[y >= 0], x.mean(axis=0)
    # Every method gets centred inputs, so that centring is not what decides the race.
    axes = np.linalg.eigh((x - mean).T @ (x - mean))[1][:, -200:]
    x, test = (x - mean) @ axes, (test[test_labels >= 0] - mean) @ axes
    test_labels = test_labels[test_labels >= 0]
    width, batch_size, noise, epochs = (200, 1000, 0.4, 10) if args.paper else (50, 250, 0.2, 40)
    fill_in(args, epochs=epochs)
    sizes, per_epoch = [x.shape[1], width, width, int(y.max()) + 1], math.ceil(len(x) / batch_size)
    short = min(math.ceil(24 / per_epoch), args.epochs)  # the epochs of a short run

    def build(transformed: bool) -> models.TransformedMLP:
        return models.TransformedMLP(
            sizes, transformed=transformed, input_noise=noise, seed=args.seed
        )

    def descend(method: str, value: float, epochs: int) -> Curve:
        net, stride = build(method == "transformed"), per_epoch
        first_loss, clock = net.eval().loss(x[:5000], y[:5000]).item(), [time.process_time()]

        def evaluate() -> dict[str, float]:
            seconds = time.process_time() - clock[0]
            loss = net.loss(x[:5000], y[:5000]).item()
            clock[0] = time.process_time()
            return {"clean": loss, "seconds": seconds}

        def loss(rows: Array, labels: Array) -> Any:
            logits = net(nn.gaussian_noise(net.as_input(rows), noise))
            value = nn.cross_entropy(logits, labels)
            return (value, logits) if method == "natural_gradient" else value

        def large_batches() -> list[tuple[Array, Array]]:
            chosen = mg.random.current().integers(len(x), (stride, min(LARGE_BATCH, len(x))), "cpu")
            return [(x[rows], y[rows]) for rows in chosen]

        options: Any = out.training(f"{method}-{value}-{epochs}", evaluate)
        options |= {"epochs": epochs, "schedule": optim.linear_decay()}
        with net.rng:
            if method in SECOND_ORDER:
                stride = math.gcd(per_epoch, 20)  # the steps between two measurements
                options["epochs"] = epochs * per_epoch // stride
                optimizer = SECOND_ORDER[method](net.parameters(), damping=value)
                history = optim.train(net, loss, optimizer, large_batches, **options)
            elif method == "adam":
                adam = optim.Adam(net.parameters(), lr=value)
                history = optim.train(net, loss, adam, (x, y), batch_size=batch_size, **options)
            else:
                history = net.fit(
                    x, y, batch_size=batch_size, lr=value, refresh=20, **options
                ).history
        seconds = np.cumsum([0, *(record["seconds"] for record in history)])
        losses = np.array([first_loss, *(record["clean"] for record in history)])
        return Curve(value, net, stride * np.arange(len(losses)), seconds, losses)

    def tuned(method: str, epochs: int) -> Curve:
        curves = []
        for value in TRIED[method]:
            with contextlib.suppress(FloatingPointError), np.errstate(all="ignore"):  # it diverged
                curves.append(descend(method, value, epochs))
        if not curves:
            raise FloatingPointError(f"{method} diverged with each of {TRIED[method]}")
        return min(curves, key=lambda curve: curve.losses[-1])

    best = {method: tuned(method, short) for method in args.methods}
    metrics: dict[str, object] = {"short_steps": short * per_epoch}
    for method in args.methods:
        metrics[f"{method}_short_loss"] = best[method].losses[-1]
        if method not in SECOND_ORDER and args.epochs > short:
            best[method] = tuned(method, args.epochs)
        curve = best[method]
        metrics |= {
            f"{method}_setting": curve.value,
            f"{method}_steps": curve.steps[-1],
            f"{method}_seconds": curve.seconds[-1],
            f"{method}_loss": curve.losses[-1],
            f"{method}_test_error": np.mean(curve.net.predict(test) != test_labels),
        }
    plot_curves(out, best)

    if "sgd" in best:
        for method, curve in best.items():
            there = curve.steps[curve.losses <= best["sgd"].losses[-1]]
            metrics[f"{method}_steps_to_sgd_loss"] = there[0] if len(there) else None
        stages = {"initial": build(transformed=False), "trained": best["sgd"].net}
        metrics |= compare_fisher(out, stages, x[:1000], y[:1000])
    return metrics


def fisher_cosines(net: models.TransformedMLP, x: Array, y: Array) -> tuple[float, float]:
    """The cosines of the Fisher matrix F with the identity and with its own diagonal.

    For z of random signs, the entries of z·Fz estimate that diagonal, and |Fz|² estimates |F|².
    """
    logits = cast(mg.Tensor, net(x))
    product = optim.fisher_product(nn.cross_entropy(logits, y), logits, net.parameters())
    size = sum(parameter.size for parameter in net.parameters())
    probes = np.sign(mg.random.Generator(0).normal((40, size), device=net.device))
    images = np.stack([product(z) for z in probes])
    norm = np.sqrt((images**2).sum(axis=1).mean())
    # Two independent estimates, since the square of one would include its noise.
    first, second = (probes * images).reshape(2, 20, size).mean(axis=1)
    trace = (first + second).sum() / 2
    return float(trace / math.sqrt(size) / norm), float(np.sqrt(abs(first @ second)) / norm)


def compare_fisher(
    out: Folder, stages: dict[str, models.TransformedMLP], x: Array, y: Array
) -> dict[str, float]:
    """Measure F for each plain network, and for the very same function in three other forms."""
    metrics: dict[str, float] = {}
    labels = ["plain", "shortcuts", "and α, β", "and γ"]
    with figure(out.path("fisher.png"), 1, 2, (10, 3.5), "One function, four forms") as panels:
        for at, (stage, plain) in enumerate(stages.items()):
            found = {"plain": fisher_cosines(plain, x, y)}
            for form in ("shortcuts", "transformed", "rescaled"):
                twin = models.TransformedMLP(plain.sizes, rescale=form == "rescaled")
                twin.load_state_dict(plain.state_dict(), strict=False)
                if form != "shortcuts":
                    twin.reparametrize(x)
                found[form] = fisher_cosines(twin, x, y)
            for which, target in enumerate(("identity", "diagonal")):
                cosines = {f"fisher_{target}_{stage}_{k}": v[which] for k, v in found.items()}
                metrics |= cosines
                panels[which].bar(np.arange(4) + 0.4 * at, cosines.values(), 0.4, label=stage)
                panels[which].set_xticks(np.arange(4) + 0.2, labels)
                panels[which].set_ylabel(f"cosine of F with the {target}")
        panels[0].legend()
    return metrics


def plot_curves(out: Folder, best: dict[str, Curve]) -> None:
    title = "Each method at its best learning rate or damping"
    with figure(out.path("curves.png"), 1, 2, (10, 4), title) as (by_step, by_time):
        for method, curve in best.items():
            label = f"{method.replace('_', ' ')} ({curve.value:g})"
            by_step.plot(curve.steps[1:], curve.losses[1:], label=label)
            by_time.plot(curve.seconds[1:], curve.losses[1:])
        for axes, xlabel in ((by_step, "steps"), (by_time, "CPU seconds")):
            axes.set(xlabel=xlabel, ylabel="training cross-entropy")
            log_scale(axes, "xy")
        by_step.legend()


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="the smaller set-up of the transformed MLP's authors: MNIST's first 200 principal "
        "components, two hidden layers of 200, input noise of 0.4 and batches of 1,000. The "
        "10 epochs and the schedule are ours, there is no weight decay, and the text has no "
        "figure for the other methods",
    )
    parser.add_argument("--methods", nargs="+", choices=TRIED, default=list(TRIED))
    launch(main, parser)
