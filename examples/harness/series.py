"""What `fill_gaps.py` does with a table: a row is a step, and a column of numbers a channel."""

from pathlib import Path

import numpy as np

import minigrad as mg
from harness.figures import figure
from harness.flags import Flags, refuse
from harness.folder import Folder
from harness.report import Metrics
from harness.sequences import GAP
from harness.tables import Named, named_label, read_file, usable_columns
from minigrad import data, models
from minigrad.arrays import HostArray
from minigrad.data.columns import holes_of

NETWORKS = {
    "nade": models.BidirectionalNADE,
    "gsn": models.BidirectionalRNN,
    "one_way": models.OneWayRNN,
}


def straight_lines(series: HostArray) -> HostArray:
    """The baseline: each channel's gaps, bridged from end to end."""
    t, known = np.arange(len(series)), ~np.isnan(series)
    columns = [np.interp(t, t[k], x[k]) for x, k in zip(series.T, known.T, strict=True)]
    return np.stack(columns, axis=1)


def fill_series(args: Flags, out: Folder) -> Metrics:
    """Train on four fifths, score gaps cut into the rest, and fill the table's own empty cells."""
    refuse(args, "text", "gaps", "split", "effort", because="the data is a table of numbers")
    if args.midi or args.paper:
        raise ValueError("--midi and --paper are not for a table of numbers")
    file = read_file(args, args.data_dir)
    table = channels_of(args, file)
    columns = data.Columns(table)
    rows = columns.encode(table)
    # Where rows have a date or a name, one that lacks even that is a spacer and not a step.
    is_step = ~np.all([holes_of(column) for column in file.values()], axis=0)
    is_step |= all(name in table or holes_of(file[name]).all() for name in file)
    series = rows[is_step]
    if len(series) < 20 * GAP:
        raise ValueError(f"{args.data} has {len(series)} rows, but at least {20 * GAP} are needed")
    train, test = np.split(series, [len(series) * 4 // 5])
    test = test[:1000]
    hidden = np.arange(len(test)) // GAP % 4 == 2
    holed = np.where(hidden[:, None], np.nan, test)
    if (empty := np.isnan(train).all(axis=0) | np.isnan(holed).all(axis=0)).any():
        raise ValueError(
            f"column {(name := list(table)[empty.argmax()])!r} has too few values to train and "
            f"test on: give --ignore {name!r}"
        )
    if np.isnan(test[hidden]).all():
        raise ValueError("the last fifth of the rows has too few values to test on")

    fillings = {"straight_lines": straight_lines(holed)}
    for name, network in NETWORKS.items():
        model = network(
            series.shape[1],
            args.hidden or 32,
            output="gaussian",
            cell=args.cell or "gru",
            dropout=args.dropout or 0.0,
            seed=args.seed,
        )
        model.fit([train], epochs=args.epochs, **out.training(name))
        mg.save(model, out.path(f"{name}.npz"))
        fillings[name] = model.impute(holed, means=True, n_samples=30)
        if name == "nade":
            if np.isnan(series).any():
                rows[is_step] = model.impute(series, means=True)
            count = file.write_filled(out.path("filled.csv"), columns.fill(table, rows))
            print(f"Filled {count} cells in {out.path('filled.csv')}")

    channels = min(series.shape[1], 4)
    with figure(
        out.path("filled.png"), channels, size=(9, 2 * channels + 1), title="Gaps, filled"
    ) as grid:
        for channel, axes in enumerate(np.atleast_1d(grid)):
            for name, x in fillings.items():
                axes.plot(x[:100, channel], linewidth=1, label=name)
            axes.plot(test[:100, channel], "k.", markersize=4, label="data")
            axes.set_ylabel(list(table)[channel])
        axes.legend(ncols=5, fontsize=8)
    scale = np.nanstd(train, axis=0)
    errors = {
        name: (x - test)[hidden] / np.where(scale > 0, scale, 1) for name, x in fillings.items()
    }
    print("Errors are root mean squares, in standard deviations of each column.")
    return {f"{name}_error": np.sqrt(np.nanmean(e**2)) for name, e in errors.items()}


def names_a_table(args: Flags) -> bool:
    suffixes = {suffix.lower() for suffix in Path(args.data or "").suffixes}
    return bool(suffixes & {".csv", ".tsv", ".npy"})


def channels_of(args: Flags, file: Named) -> Named:
    """The columns of numbers. The others are only copied to filled.csv."""
    usable = usable_columns(args, file, without=named_label(args, file))
    channels = {name: column for name, column in usable.items() if column.dtype != object}
    for name in usable:
        if name not in channels:
            print(f"Not modelling column {name!r}: it holds text, which impute.py fills.")
    if not channels:
        raise ValueError(f"{args.data} has no column of numbers")
    return channels
