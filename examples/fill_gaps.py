"""Fill gaps in text, music or measurements with recurrent networks (Berglund 2017, §2.6.1).

Trains a one-way network and three two-way networks of the same size, and scores the six
strategies of Table 2.6 on held-out gaps of five steps. By default the text is made up.

    python examples/fill_gaps.py --text "the qu___ brown fox"
    python examples/fill_gaps.py --data book.txt            # or --data-dir, for all its .txt files
    python examples/fill_gaps.py --data jsb_chorales.json --midi
    python examples/fill_gaps.py --data sensors.csv         # a row for each step; writes filled.csv
"""

import bisect
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, fill_in, flags, launch, positive, refuse
from harness.flags import TABLE_FLAGS
from harness.sequences import GAP, mean_and_error, random_gaps, read_corpus, save_rolls, save_scores
from harness.series import fill_series, names_a_table
from minigrad import data, models, optim
from minigrad.arrays import HostArray
from minigrad.models.sequence.model import SequenceModel

SIZES = 32, 16, 0.01  # the window's length, the batch size and the first learning rate

# The Markov chains cost far more than the other strategies: (share of the gaps, chains, sweeps).
# Fewer chains or sweeps make a strategy look worse than it is, and most of all on music.
CHAINS = {
    "quick": {"gsn": (1, 100, 10), "bayesian_mcmc": (1 / 4, 24, 2)},
    "text": {"gsn": (1 / 5, 300, 16), "bayesian_mcmc": (1 / 5, 64, 4)},
    "music": {"gsn": (1 / 8, 400, 16)},
}


def build(args: Flags, n_visible: int, is_text: bool, hidden: int) -> dict[str, Any]:
    """A model for each strategy. The one-way network gets as many parameters as the others."""
    output = "categorical" if is_text else "bernoulli"
    dropout = args.dropout if args.dropout is not None else 0.0 if is_text or args.paper else 0.3
    options: dict[str, Any] = {
        "output": output,
        "cell": args.cell or ("tanh" if args.paper else "gru"),
        "shortcut": not (is_text or args.paper),
        "n_readout": 0 if args.paper else 2 * hidden,
        "dropout": dropout,
        "seed": args.seed,
    }
    two_way = models.BidirectionalRNN(n_visible, hidden, **options)
    wider = bisect.bisect(
        range(1, 3 * hidden),
        size_of(two_way),
        key=lambda units: size_of(models.OneWayRNN(n_visible, units, **options)),
    )
    return {
        "gsn": two_way,
        "nade_masked": models.BidirectionalNADE(n_visible, hidden, masked=True, **options),
        "nade": models.BidirectionalNADE(n_visible, hidden, **options),
        "one_way": models.OneWayRNN(n_visible, wider, **options),
        "one_gram": models.OneGram(n_visible, output=output),
    }


def size_of(model: mg.nn.Module) -> int:
    return sum(parameter.size for parameter in model.parameters())


def train(
    args: Flags, out: Folder, name: str, model: Any, splits: dict[str, list[HostArray]], quick: bool
) -> None:
    """Train until the validation loss stops falling, and again at two lower learning rates.

    The quick run, --paper and --epochs have one stage instead, in which the rate falls to 0.
    """
    length, batch_size, lr = (250, 40, 5e-4) if args.paper else (24, 12, 0.02) if quick else SIZES
    # The masked NADE learns only from the steps that it hides, a quarter of all. With four copies
    # of the data and four times the batch, it scores as many steps in as many updates as the rest.
    copies = 4 if name == "nade_masked" else 1
    valid = random_gaps(splits["valid"], 100 if quick else 300)[0]

    def evaluate() -> dict[str, float]:
        model.rng.state = mg.random.Generator(0).state  # so that NADE hides the same steps again
        loss = model.loss(valid).item()
        return {"validation_loss": loss, "log_validation_loss": np.log(loss)}

    stages: dict[str, dict[str, Any]]
    if args.epochs or args.paper or quick:
        stages = {name: {"epochs": args.epochs or (100 if args.paper else 1), "lr": lr}}
        stop = partial(optim.EarlyStopping, model, patience=4)
    else:
        labels = enumerate([name, f"{name}-2", f"{name}-3"])
        stages = {label: {"epochs": 200, "lr": lr / 4**n, "schedule": None} for n, label in labels}
        # A stage ends when the loss has not fallen by 0.3%, or its logarithm by 0.003, in 300,000
        # steps of data or in 5 epochs, whichever is shorter.
        patience = min(300_000 // sum(map(len, splits["train"])) + 1, 5)
        stop = partial(optim.EarlyStopping, model, "log_validation_loss", patience, 0.003)
    results = []
    for stage, options in stages.items():
        best = stop()
        options |= out.training(stage, evaluate) | {"length": length, "stop": best}
        model.fit(splits["train"] * copies, batch_size=batch_size * copies, **options)
        if not model.history:  # the one-gram model only counts
            return
        best.restore_best()
        results.append((model.history[best.best_epoch - 1]["validation_loss"], best))
    min(results, key=lambda result: result[0])[1].restore_best()  # a later stage may only overfit


def complete(model: Any, alphabet: models.Alphabet, text: str) -> list[tuple[str, float]]:
    """The likeliest completions: candidates are drawn by `fill`, and then scored."""
    known, missing = alphabet.encode_gaps(text)
    drawn = Counter(map(tuple, model.fill(known, missing, 500)))
    candidates = [np.array(filling) for filling, _ in drawn.most_common(50)]
    scores = model.gap_log_likelihood(candidates, [missing] * len(candidates))
    lines = ["".join(np.where(missing, list(alphabet.decode(x)), list(text))) for x in candidates]
    return [(lines[i], float(np.exp(scores[i]))) for i in np.argsort(-scores)[:8]]


def main(args: Flags, out: Folder) -> Metrics:
    if names_a_table(args):
        return fill_series(args, out)
    refuse(args, *TABLE_FLAGS, because="the data is text or music")
    fill_in(args, split="test", effort=1)
    quick = not (args.data or args.data_dir or args.paper)
    splits, alphabet = read_corpus(args)
    if args.text is not None and (alphabet is None or not 1 <= args.text.count("_") <= 20):
        raise ValueError("--text needs text as the data, and from 1 to 20 characters marked _")
    if args.midi:
        if alphabet:
            raise ValueError("--midi needs music as the data")
        import mido  # noqa: F401 (so that its absence shows before training)
    kind = "quick" if quick else "text" if alphabet else "music"
    n_gaps = args.gaps or {"quick": 200, "text": 2000, "music": 4000}[kind]
    excerpts, masks = random_gaps(splits[args.split], n_gaps)

    hidden = args.hidden or (684 if args.paper else {"quick": 40, "text": 96, "music": 64}[kind])
    trained = build(args, len(alphabet) if alphabet else 88, alphabet is not None, hidden)
    for name, model in trained.items():
        train(args, out, name, model, splits, quick)
        mg.save({"model": model, "alphabet": alphabet}, out.path(f"{name}.npz"))

    def gap_losses(model: SequenceModel, strategy: str) -> HostArray:
        share, chains, sweeps = CHAINS[kind].get(strategy, (1, 120, 1))
        if strategy in CHAINS[kind]:
            chains, sweeps = args.effort * chains, args.effort * sweeps
        count = max(round(share * len(masks)), 2)
        return -model.gap_log_likelihood(
            excerpts[:count], masks[:count], chains, strategy=strategy, sweeps=sweeps, lookahead=8
        )

    losses = {
        name: gap_losses(model, name.removesuffix("_masked")) for name, model in trained.items()
    }
    if alphabet:
        losses["bayesian_mcmc"] = gap_losses(trained["one_way"], "bayesian_mcmc")
    metrics: dict[str, float] = {}
    for name, values in losses.items():
        metrics[f"{name}_nll"], metrics[f"{name}_error"] = mean_and_error(values)
        if name not in ("one_way", "one_gram"):  # on the same gaps, so most of the noise cancels
            gain = mean_and_error(losses["one_way"][: len(values)] - values)
            metrics[f"{name}_gain"], metrics[f"{name}_gain_error"] = gain
        if name in CHAINS[kind]:
            lead = mean_and_error(losses["nade"][: len(values)] - values)
            metrics[f"{name}_gain_over_nade"], metrics[f"{name}_gain_over_nade_error"] = lead
        metrics[f"{name}_gaps"] = len(values)
    save_scores(out.path("scores.png"), losses)

    if alphabet:
        text = args.text or "the qu___ brown fox"
        print(f"Completions of {text!r} by NADE, with their probabilities:")
        for line, probability in complete(trained["nade"], alphabet, text):
            print(f"  {probability:6.1%}  {line!r}")
    else:
        rolls = {"original": excerpts[0]}
        rolls |= {
            name: trained[name].fill(excerpts[0], masks[0])[0]
            for name in ("nade", "gsn", "one_way")
        }
        save_rolls(out.path("filled.png"), rolls, masks[0])
        if args.midi:
            data.write_midi(rolls["nade"], out.path("filled.mid"))
    return dict(
        **metrics,
        gap_length=GAP,
        one_way_parameters=size_of(trained["one_way"]),
        two_way_parameters=size_of(trained["gsn"]),
    )


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="large tanh networks with only the connections of Figure 2.8: days on a CPU. The text"
        " gives neither sizes nor training, so those are ours, as is the choice of gaps",
    )
    add = parser.add_argument
    add("--text", help="a line to complete, with _ for each missing character")
    add("--midi", action="store_true", help="write the filled music (needs mido)")
    add("--cell", choices=["gru", "lstm", "tanh", "relu"])
    add("--hidden", type=positive, help="units in each direction of a two-way network")
    add("--dropout", type=float)
    add("--gaps", type=positive, help="to score; the Markov chains take a part of them")
    add("--split", choices=["valid", "test"], help="default: test; tune on valid")
    add("--effort", type=positive, help="take so many times the chains, and the sweeps")
    launch(main, parser)
