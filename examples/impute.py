"""Fill the holes of a table of numbers and categories with a denoising autoencoder.

    python examples/impute.py                        # a made-up table
    python examples/impute.py --data penguins.csv    # writes filled.csv, with known cells untouched

A tenth of the known cells is hidden in training. On those, the DAE is scored beside each column's
mean or commonest category: by the root mean square error in standard deviations of the column, and
by the share of wrong categories.
"""

from pathlib import Path

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, flags, launch, positive, refuse
from harness.figures import save_curves
from harness.flags import TABLE_FLAGS
from harness.tables import read_file, usable_columns, with_time
from minigrad import data, models
from minigrad.arrays import HostArray


def main(args: Flags, out: Folder) -> Metrics:
    refuse(args, "data_dir", "last_column", "label_column", because="every column is filled")
    if args.paper:
        raise ValueError("--paper does not apply: the texts fill no tables")
    if args.data is None:
        refuse(args, *TABLE_FLAGS, because="the table is made up")
        args.data = write_made_up_table(out.path("made_up.csv"))
    file = read_file(args)
    usable = usable_columns(args, file)
    table = with_time(usable, file)
    if len(table) < 2:
        raise ValueError("one column has no others to be filled from: fill_gaps.py fills a series")
    columns = data.Columns(table)
    rows = columns.encode(table)  # categories are one-hot, and holes are NaN
    observed = ~np.isnan(rows).all(axis=1)  # an empty row stays empty

    train, rng = rows.copy(), np.random.default_rng(0)
    for place in columns.places.values():
        known = rng.permutation(np.flatnonzero(~np.isnan(rows[:, place.start])))
        train[known[: len(known) // 10], place] = np.nan
    dae = models.DAE(columns.width, args.hidden, output="gaussian", seed=args.seed)
    dae.fit(train[observed], epochs=args.epochs, **out.training())
    mg.save({"model": dae, "columns": columns}, out.path("dae.npz"))
    losses = {"loss": [epoch["loss"] for epoch in dae.history]}
    save_curves(out.path("learning_curve.png"), losses, "denoising loss (nats)")

    filled = columns.fill(table, dae.impute(rows, means=True))
    filled = {name: np.where(observed, filled[name], table[name]) for name in usable}
    metrics: dict[str, float] = {"filled_cells": file.write_filled(out.path("filled.csv"), filled)}
    means = np.broadcast_to(np.nanmean(train, axis=0), train.shape)
    for name, estimates in {"dae": dae.impute(train, means=True), "baseline": means}.items():
        metrics |= errors(name, columns, rows, estimates, np.isnan(train) & ~np.isnan(rows))
    return metrics


def errors(
    prefix: str, columns: data.Columns, rows: HostArray, estimates: HostArray, hidden: HostArray
) -> dict[str, float]:
    """How far `estimates` are from `rows`, where those were `hidden`."""
    squares, wrong = [], []
    for name, place in columns.places.items():
        truth, guess = (x[hidden[:, place.start], place] for x in (rows, estimates))
        if name in columns.categories:
            wrong.extend(truth.argmax(axis=1) != guess.argmax(axis=1))
        else:
            squares.extend((truth - guess) ** 2 / (np.nanvar(rows[:, place]) or 1))
    found = {f"{prefix}_error": float(np.sqrt(np.mean(squares)))} if squares else {}
    return found | ({f"{prefix}_wrong_categories": float(np.mean(wrong))} if wrong else {})


def write_made_up_table(path: Path) -> Path:
    """300 fruits of three kinds, with one cell in twenty empty."""
    rng = np.random.default_rng(0)
    lines = ["kind,width_cm,height_cm,mass_g"]
    for kind in rng.choice(["apple", "pear", "plum"], 300):
        usual = {"apple": (7.5, 7.0), "pear": (6.5, 9.5), "plum": (4.5, 5.0)}[kind]
        width, height = rng.normal(usual, 0.15) * rng.normal(1, 0.08)
        cells = [kind, f"{width:.1f}", f"{height:.1f}", f"{0.45 * width**2 * height:.0f}"]
        lines.append(",".join(np.where(rng.random(4) < 0.05, "", cells)))
    path.write_text("\n".join(lines) + "\n")
    return path


if __name__ == "__main__":
    parser = flags(__doc__, paper="refused: the texts fill no tables")
    parser.add_argument("--hidden", type=positive, default=128, help="units (default: 128)")
    launch(main, parser)
