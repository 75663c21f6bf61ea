"""The images that --data names, split for training and testing."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.flags import TABLE_FLAGS, Flags, refuse
from harness.folder import Folder
from harness.tables import read_table, unit_scale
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


def load_images(args: Flags, out: Folder, labelled: bool = False) -> Images:
    """The data that the flags choose: the small digits, or MNIST with --paper or --data-dir."""
    name = args.data or ("mnist" if args.paper or args.data_dir else "digits")
    if name in DOWNLOADS or name == "digits":
        refuse(args, *TABLE_FLAGS, because=f"{name} is not a table of your own")
    if name in DOWNLOADS:
        read = DOWNLOADS[name]
        return Images(name, *read("train", args.data_dir), *read("test", args.data_dir))
    if name != "digits" and not Path(name).exists():
        raise ValueError(f"--data {name} is not a file, nor one of digits, mnist and fashion")
    refuse(args, "data_dir", because=f"--data {name} needs no download")
    rows, labels = data.digits() if name == "digits" else read_table(args, labelled)
    if len(rows) < 2:
        raise ValueError(f"{name} has one row, but training and testing need one each")
    # The same fifth is held out whatever the seed, so that runs can be compared.
    test, train = np.split(np.random.default_rng(0).permutation(len(rows)), [-(-len(rows) // 5)])
    if rows.min() < 0 or rows.max() > 1:
        low, span = unit_scale(rows[train])
        rows = np.clip((rows - low) / span, 0, 1).astype(np.float32)
        scale = out.path("scale.json")
        scale.write_text(json.dumps({"low": low.tolist(), "span": span.tolist()}))
        print(f"Bringing each column into [0, 1] as (x - low) / span, with those in {scale}")
    return Images(name, rows[train], labels[train], rows[test], labels[test])
