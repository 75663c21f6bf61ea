"""The tricks that let a recurrent network learn a long dependency (Bengio's GSN talk, 2013).

The first symbol of a sequence is one of four signals. Then come --lag random distractors, after
which the network must name the signal: chance is 25%. A plain tanh network is compared with each
trick alone and with several together. All are trained by Adam, whose momentum is one of the tricks.

    python examples/rnn_tricks.py --lag 200 --tricks clipping momentum lstm
"""

from collections.abc import Collection
from typing import Any

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, fill_in, flags, launch, positive, refuse
from harness.figures import figure, log_scale
from harness.flags import DATA_FLAGS
from minigrad import models, nn, optim
from minigrad.arrays import Array

TRICKS = [
    "clipping",  # of the gradient's norm
    "leak",  # half of the units change slowly
    "momentum",
    "spectral_radius",  # three ways to start the recurrent weights
    "orthogonal",
    "sparse_init",
    "sparse_gradients",  # rectified units under an L1 penalty, so that few are active
    "regulariser",  # keeps the error's norm as it goes back in time
    "lstm",
]
COMBINED = ["clipping", "momentum", "orthogonal", "regulariser"]
CLASSES, SYMBOLS, UNITS, BATCH, STEPS_PER_EPOCH = 4, 8, 32, 16, 50


def examples(count: int, lag: int) -> tuple[Array, Array]:
    """One-hot sequences (1 + lag, count, 8), and their first symbols, which are below 4."""
    symbols = mg.random.current().integers(CLASSES, (1 + lag, count), "cpu")
    symbols[1:] += CLASSES
    return nn.one_hot(symbols, SYMBOLS, np.float32), symbols[0]


class Network(nn.Module):
    def __init__(self, tricks: Collection[str], lag: int):
        self.tricks = list(tricks)
        self.rnn: Any
        if "lstm" in tricks:
            self.rnn = nn.LSTM(SYMBOLS, UNITS)
            # The self-loops help only if the forget gates start near 1, and input gates near 0.
            memory = np.log(np.linspace(1, lag, UNITS))
            nn.init.constant_(self.rnn.bias_hh_l0.detach()[: 2 * UNITS], np.r_[-memory, memory])
        else:
            time_scales = np.r_[np.ones(UNITS // 2), np.geomspace(2, 2 * lag, UNITS // 2)]
            leak = 1 - 1 / time_scales if "leak" in tricks else None
            units = "relu" if "sparse_gradients" in tricks else "tanh"
            self.rnn = nn.RNN(SYMBOLS, UNITS, nonlinearity=units, leak=leak)
        weight = self.rnn.weight_hh_l0.detach()
        for block in (weight[row : row + UNITS] for row in range(0, len(weight), UNITS)):
            if "orthogonal" in tricks:
                nn.init.orthogonal_(block)
            if "sparse_init" in tricks:  # five inputs for each unit, of total variance 1
                nn.init.sparse_(block.T, 1 - 5 / UNITS, std=5**-0.5)
            if "spectral_radius" in tricks:
                nn.init.spectral_radius_(block, 1.1)
        self.classifier = nn.Linear(UNITS, CLASSES)

    def forward(self, x: Array) -> mg.Tensor:
        return self.classifier(self.rnn(x)[0][-1])

    def loss(self, x: Array, classes: Array) -> Array:
        h = self.rnn(x)[0]
        loss = nn.cross_entropy(self.classifier(h[-1]), classes)
        if "regulariser" in self.tricks:
            loss = loss + 2 * models.propagation_penalty(self.rnn, h, loss)
        if "sparse_gradients" in self.tricks:
            loss = loss + 0.01 * optim.l1_penalty([h]) / h.size
        return loss

    def accuracy(self, x: Array, classes: Array) -> float:
        with mg.no_grad():
            return float(np.mean(self(x).numpy().argmax(axis=1) == classes))

    def gradient_norms(self, rows: Array, classes: Array) -> Array:
        """‖∂loss/∂x_t‖ against the distance of t from the end."""
        x = mg.tensor(rows, requires_grad=True)
        (gradient,) = mg.gradients(nn.cross_entropy(self(x), classes, reduction="sum"), [x])
        norms: Array = np.linalg.norm(gradient.numpy().astype(float), axis=2).mean(axis=1)
        return norms[::-1]


def train(args: Flags, out: Folder, name: str, net: Network) -> optim.History:
    """Train on fresh examples, until a validation set is solved or the epochs run out."""
    parameters, valid = list(net.parameters()), examples(200, args.lag)
    # A change in the recurrent weights acts at every time step, so they move ten times more slowly.
    recurrent = net.rnn.weight_hh_l0
    groups = [
        {"params": [recurrent], "lr": args.lr / 10},
        {"params": [p for p in parameters if p is not recurrent]},
    ]
    options = out.training(name, lambda: {"accuracy": net.accuracy(*valid)})
    options["stop"] = lambda history: history[-1]["accuracy"] == 1
    return optim.train(
        net,
        net.loss,
        optim.Adam(groups, args.lr, betas=(0.9 if "momentum" in net.tricks else 0, 0.99)),
        lambda: [examples(BATCH, args.lag) for _ in range(STEPS_PER_EPOCH)],
        epochs=args.epochs or (60 if args.paper else 8),
        before_step=lambda: "clipping" in net.tricks and optim.clip_grad_norm_(parameters, 1),
        **options,
    )


def main(args: Flags, out: Folder) -> Metrics:
    refuse(args, *DATA_FLAGS, because="this example generates its own data")
    if args.only and "combined" not in args.only:
        refuse(args, "tricks", because="--only leaves out the combination")
    fill_in(args, tricks=COMBINED)
    if "lstm" in args.tricks and {"leak", "regulariser", "sparse_gradients"} & set(args.tricks):
        raise ValueError("leak, regulariser and sparse_gradients are for the plain RNN, not lstm")
    trials = {"plain": [], **{trick: [trick] for trick in TRICKS}, "combined": args.tricks}
    if args.paper:
        trials |= {f"without_{one}": [t for t in args.tricks if t != one] for one in args.tricks}
    trials = {name: trials[name] for name in args.only or trials}

    metrics: dict[str, float] = {}
    test, accuracies, norms = examples(1000, args.lag), {}, {}
    few = test[0][:, :50], test[1][:50]
    for name, tricks in trials.items():
        with mg.random.Generator(args.seed + 1):  # so all plain RNNs start from the same draws
            net = Network(tricks, args.lag)
            before = net.gradient_norms(*few)
            metrics[f"{name}_updates"] = STEPS_PER_EPOCH * len(train(args, out, name, net))
        metrics[f"{name}_accuracy"] = accuracies[name] = net.accuracy(*test)
        if not name.startswith("without"):  # there are colours for ten lines
            norms[name] = before, net.gradient_norms(*few)

    with figure(
        out.path("accuracy.png"), title=f"Recalling a symbol after {args.lag} steps"
    ) as axes:
        axes.bar_label(axes.barh(list(accuracies), list(accuracies.values())), fmt="%.2f")
        axes.axvline(1 / CLASSES, color="gray", linestyle="--", label="chance")
        axes.set(xlabel="test accuracy", xlim=(0, 1.1))
        axes.invert_yaxis()
        axes.legend()
    with figure(
        out.path("gradients.png"), 1, 2, (10, 4), "How far back the gradient reaches"
    ) as both:
        for when, (axes, title) in enumerate(zip(both, ["before training", "after"], strict=True)):
            for name, curves in norms.items():
                style = (
                    {"color": "black", "linestyle": "--", "zorder": 3} if name == "plain" else {}
                )
                axes.plot(curves[when] / (curves[when].max() or 1) + 1e-14, label=name, **style)
            log_scale(axes)
            axes.set(title=title, xlabel="lag", ylabel="‖∂loss/∂x‖ ÷ its largest", ylim=(1e-12, 3))
        both[1].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return dict(**metrics, chance_accuracy=1 / CLASSES, lag=args.lag)


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="the talk gives no experiment: this trains for longer, and also leaves each trick out"
        " of the combination in turn",
    )
    add = parser.add_argument
    add("--lag", type=positive, default=100)
    add("--lr", type=float, default=0.01)
    add("--tricks", nargs="+", choices=TRICKS, help="to combine")
    add("--only", nargs="+", choices=["plain", *TRICKS, "combined"], help="run no others")
    launch(main, parser)
