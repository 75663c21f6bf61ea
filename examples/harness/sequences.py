"""The data and pictures of `fill_gaps.py`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.figures import figure
from harness.flags import Flags
from minigrad import data, models
from minigrad.arrays import HostArray

GAP, CONTEXT = 5, 50


class Corpus(NamedTuple):
    splits: dict[str, list[HostArray]]  # "train", "valid" and "test"
    alphabet: models.Alphabet | None  # None for music


def made_up_sentences(count: int) -> str:
    """Such as "the quick brown fox jumps over the lazy dog.", with every word drawn at random."""
    article = "the a one that every"
    quality = "quick quiet queer lazy little large happy hungry sleepy silly young wild"
    colour = "brown black blue grey green golden white red"
    animal = "fox frog dog duck cat cow crow horse hare mouse moose zebra"
    verb = "jumps runs walks looks leaps sits sings swims waits hides"
    place = "over under near behind beside past with"
    slots = [article, quality, colour, animal, verb, place, article, quality, animal]
    rng = np.random.default_rng(0)
    columns = [rng.choice(words.split(), count) for words in slots]
    return " ".join(" ".join(words) + "." for words in zip(*columns, strict=True))


def read_corpus(args: Flags) -> Corpus:
    """Piano rolls, or text cut 90:5:5, in 96 symbols of which one stands for all rare ones."""
    if args.data:
        paths = [Path(args.data_dir or "", args.data).expanduser()]
        if {".json", ".mat"} & {suffix.lower() for suffix in paths[0].suffixes}:
            return Corpus(data.piano_rolls(paths[0]), None)
    elif args.data_dir:
        paths = sorted(args.data_dir.glob("*.txt"))
    if args.data or args.data_dir:
        text = "".join(path.read_text(encoding="utf-8") for path in paths)
    else:
        text = made_up_sentences(2000)
    if len(text) < 40 * GAP:
        source = args.data or f"{args.data_dir}/*.txt"
        raise ValueError(f"{source} has {len(text)} characters, but at least {40 * GAP} are needed")
    cuts = [len(text) * 18 // 20, len(text) * 19 // 20]
    alphabet = models.Alphabet(text[: cuts[0]], size=96)
    train, valid, test = np.split(alphabet.encode(text), cuts)
    return Corpus({"train": [train], "valid": [valid], "test": [test]}, alphabet)


def random_gaps(sequences: list[HostArray], count: int) -> tuple[list[HostArray], list[HostArray]]:
    """Excerpts around up to `count` different gaps, and their masks. Any place is as likely."""
    places = [(x, start) for x in sequences for start in range(len(x) - GAP + 1)]
    if len(places) < 2:
        raise ValueError(f"the held-out sequences are too short for gaps of {GAP} steps")
    excerpts, masks = [], []
    for chosen in np.random.default_rng(0).permutation(len(places))[:count]:  # whatever the seed
        x, start = places[chosen]
        times = np.arange(max(start - CONTEXT, 0), min(start + GAP + CONTEXT, len(x)))
        excerpts.append(x[times])
        masks.append((start <= times) & (times < start + GAP))
    return excerpts, masks


def save_rolls(path: Path, rolls: dict[str, HostArray], missing: HostArray) -> None:
    """Piano rolls above each other, with the gap shaded."""
    first, last = np.flatnonzero(missing)[[0, -1]]
    keys = np.flatnonzero(np.any(list(rolls.values()), axis=(0, 1)))
    keys = keys if len(keys) else np.arange(88)
    size = (7, 1.5 * len(rolls) + 0.6)
    with figure(path, len(rolls), size=size, title="The shaded gap, filled") as all_axes:
        for axes, (name, roll) in zip(all_axes, rolls.items(), strict=True):
            axes.pcolormesh(np.arange(len(roll)), 21 + np.arange(88), roll.T, cmap="Greys", vmax=1)
            axes.axvspan(first - 0.5, last + 0.5, color="tab:orange", alpha=0.3, linewidth=0)
            axes.set(xlim=(max(first - 20, 0) - 0.5, min(last + 21, len(roll)) - 0.5))
            axes.set(ylim=(keys[0] + 19, keys[-1] + 23), ylabel="MIDI note")
            axes.set_title(name, loc="left", fontsize=10)
        all_axes[-1].set_xlabel("time step")


def save_scores(path: Path, losses: dict[str, HostArray]) -> None:
    """Each strategy's mean loss, with its standard error."""
    with figure(path, title=f"Filling gaps of {GAP} steps (lower is better)") as axes:
        means, errors = zip(*map(mean_and_error, losses.values()), strict=True)
        axes.bar_label(axes.barh(list(losses), means, xerr=errors), fmt="%.1f", padding=3)
        axes.set(xlabel="negative log-likelihood of the gap, nats", xlim=(0, 1.15 * max(means)))
        axes.invert_yaxis()


def mean_and_error(values: HostArray) -> tuple[float, float]:
    return float(values.mean()), float(values.std(ddof=1) / np.sqrt(len(values)))
