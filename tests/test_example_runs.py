"""What the examples share: their output folder, and how they read a table of the user's own."""

import importlib
import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from minigrad import data

PIXELS, DIGITS = (array[:200] for array in data.digits())
MEASURES = np.random.default_rng(0).normal([500, -3, 0], [100, 0.1, 0], (200, 3))


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Makes a run's folder and data from flags, and perhaps from a table for --data."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    harness = importlib.import_module("harness")
    parser = harness.flags("", paper="")
    parser.add_argument("--lr")

    def start(*flags, table=None):
        if table is not None:
            np.savetxt(tmp_path / "table.csv", table, "%.9g", ",")
            flags = (*flags, "--data", str(tmp_path / "table.csv"))
        args = parser.parse_args(flags)
        out = harness.Folder(tmp_path / "out", args)
        return SimpleNamespace(path=out.path, images=partial(harness.load_images, args, out))

    return start


def test_a_second_run_keeps_the_files_of_the_first(start, tmp_path):
    out, names = tmp_path / "out", ["model.npz", "a.checkpoint.1.npz", "b.trials.jsonl"]
    out.mkdir()
    (out / "notes.txt").touch()
    for text in "123":
        run = start()
        for name in names:
            assert not run.path(name).exists()
            run.path(name).write_text(text)
    for text, folder in zip("123", [out / "earlier-1", out / "earlier-2", out], strict=True):
        assert [(folder / name).read_text() for name in names] == [text] * 3
    assert (out / "notes.txt").exists()
    assert start("--resume", "--lr", "0.1").path("model.npz").read_text() == "3"


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("rows", [PIXELS, 16 * PIXELS, PIXELS > 0.5, MEASURES])
@pytest.mark.parametrize("labels", [DIGITS, 1 + DIGITS % 3, np.where(DIGITS < 2, DIGITS, -1)])
def test_all_examples_find_the_same_label_column(start, rows, labels, labelled):
    images = start(table=np.column_stack([rows, labels])).images(labelled)
    assert images.train.shape == (160, rows.shape[1])
    assert_array_equal(np.sort([*images.train_labels, *images.test_labels]), np.sort(labels))


@pytest.mark.parametrize(
    "rows", [PIXELS, 16 * PIXELS, PIXELS[:, :30] > 0.5, np.column_stack([MEASURES, range(200)])]
)
def test_a_last_column_of_data_stays_data(start, rows):
    images = start(table=rows).images()
    assert images.train.shape[1] == rows.shape[1] and images.train_labels.max() == -1


def test_a_flag_says_what_the_last_column_is(start):
    bits, digits = PIXELS[:, :30] > 0.5, np.column_stack([PIXELS, DIGITS])
    assert start("--last-column", "label", table=bits).images().train.shape[1] == 29
    assert start("--last-column", "data", table=digits).images().train.shape[1] == 65
    for last, words in [(MEASURES[:, 1], "must hold the classes"), (DIGITS % 2 * 2 - 1, "under 2")]:
        with pytest.raises(ValueError, match=words):
            start(table=np.column_stack([MEASURES, last])).images(labelled=True)


def test_a_flag_is_used_or_refused(start):
    harness, args = importlib.import_module("harness"), SimpleNamespace(lr=0.0, k=None)
    harness.fill_in(args, lr=0.1, k=5)
    assert (args.lr, args.k) == (0, 5)
    with pytest.raises(ValueError, match="--lr does not apply: it is fixed"):
        harness.refuse(args, "lr", because="it is fixed")
    with pytest.raises(ValueError, match="--header does not apply: digits"):
        start("--no-header").images()
    with pytest.raises(ValueError, match="--data-dir does not apply"):
        start("--data-dir", ".", table=PIXELS).images()


def test_the_baselines_and_shares_count_right(start, tmp_path):
    images = start().images()
    boltzmann, scenes = (importlib.import_module(f"harness.{n}") for n in ("boltzmann", "scenes"))
    shares = boltzmann.save_samples(tmp_path / "samples.png", images.train[:50], images)
    assert_allclose(list(shares.values()), np.bincount(images.train_labels[:50], minlength=10) / 50)
    halves = scenes.Scenes(np.zeros((3, 16)), groups=np.tile([0, 0, 1, 1], (3, 4)))
    assert scenes.fixed_partition_ami(halves, halves) == pytest.approx(1)


def test_raw_columns_are_rescaled_by_the_training_rows(start):
    run = start(table=MEASURES)
    images, scale = run.images(), json.loads(run.path("scale.json").read_text())
    assert_array_equal([images.train.min(axis=0), images.train.max(axis=0)], [[0] * 3, [1, 1, 0]])
    assert images.test.min() >= 0 and images.test.max() <= 1
    restored = images.train * scale["span"] + scale["low"]
    assert_allclose(np.abs(restored[:, None] - MEASURES).sum(axis=2).min(axis=1), 0, atol=1e-3)
