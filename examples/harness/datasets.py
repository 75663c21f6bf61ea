"""The images that --data names, split for training and testing."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.flags import TABLE_FLAGS, Flags, refuse
from harness.folder import Folder
from harness.tables import OwnTable, encoded, read_table, unit_scale
from minigrad import data
from minigrad.arrays import HostArray

DOWNLOADS = {
    "mnist": data.mnist,
    "fashion": data.fashion_mnist,
    "fashion-mnist": data.fashion_mnist,
}


class Images(NamedTuple):
    """Rows in [0, 1], and their classes, with −1 for none."""

    name: str
    train: HostArray
    train_labels: HostArray
    test: HostArray
    test_labels: HostArray


def load_images(args: Flags, out: Folder, labelled: bool = False, holes: bool = False) -> Images:
    """The data that the flags choose: the small digits, or MNIST with --paper or --data-dir.

    For a model that takes `holes`, the training rows of a table keep theirs, as NaN.
    """
    name = args.data or ("mnist" if args.paper or args.data_dir else "digits")
    if name in DOWNLOADS or name == "digits":
        refuse(args, *TABLE_FLAGS, because=f"{name} is not a table of your own")
    if name in DOWNLOADS:
        read = DOWNLOADS[name]
        return Images(name, *read("train", args.data_dir), *read("test", args.data_dir))
    if name != "digits" and not Path(name).exists():
        raise ValueError(f"--data {name} is not a file, nor one of digits, mnist and fashion")
    refuse(args, "data_dir", because=f"--data {name} needs no download")
    if name == "digits":
        return _split(name, *data.digits())
    return table_as_images(name, read_table(args, labelled), out, holes)


def table_as_images(name: str, table: OwnTable, out: Folder, holes: bool = False) -> Images:
    rows, labels, columns = encoded(table, holes)
    images = _split(name, rows, labels)
    low, span = np.zeros(len(columns)), np.ones(len(columns))
    if np.nanmin(rows) < 0 or np.nanmax(rows) > 1:
        low, span = unit_scale(images.train)
        scale = out.path("scale.json")
        scale.write_text(json.dumps({"columns": columns, "low": [*low], "span": [*span]}))
        print(f"Bringing each column into [0, 1] as (x - low) / span, with those in {scale}")
    train, test = (np.clip((x - low) / span, 0, 1) for x in (images.train, images.test))
    return images._replace(train=train.astype(np.float32), test=test.astype(np.float32))


def _split(name: str, rows: HostArray, labels: HostArray) -> Images:
    """A fifth of the complete rows is held out: the same whatever the seed, to compare runs."""
    order = np.random.default_rng(0).permutation(len(rows))
    complete = order[~np.isnan(rows.sum(axis=1)[order])]
    if len(complete) < 2:
        raise ValueError(
            f"{name} has under 2 complete rows, but training and testing need one each"
        )
    test = complete[: -(-len(complete) // 5)]
    train = order[~np.isin(order, test)]
    return Images(name, rows[train], labels[train], rows[test], labels[test])
