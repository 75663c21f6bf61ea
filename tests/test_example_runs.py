"""What the examples share: their output folder, and how they read a table of the user's own."""

import ast
import importlib
import json
import shlex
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


def fruit_table(kind=lambda row: "plum" if row % 2 else "fig", mass=lambda row: row % 7 + 0.5):
    rows = [
        f"{row + 1},2012/01/{row % 28 + 1},{kind(row)},{mass(row)},{row % 3}" for row in range(40)
    ]
    return "\n".join(["No,day,kind,mass,width", *(row + ".25" for row in rows), ",,,,"])


@pytest.fixture
def load(start, tmp_path):
    def load(text, *flags, **options):
        (tmp_path / "own.csv").write_text(text)
        return start("--data", str(tmp_path / "own.csv"), *flags).images(**options)

    return load


def test_class_names_are_labels_and_dates_and_row_numbers_are_left_out(load, capsys):
    images = load(fruit_table(kind=lambda row: ["fig", "plum", "plum", ""][row % 4]), labelled=True)
    assert (images.train.shape, images.test.shape) == ((32, 2), (8, 2))
    assert np.bincount(1 + np.r_[images.train_labels, images.test_labels]).tolist() == [10, 10, 20]
    printed = capsys.readouterr().out
    assert "column 'No'" in printed and "column 'day'" in printed and "1: 'plum'" in printed


@pytest.mark.parametrize(
    ("flags", "width"),
    [("--keep No", 3), ("--ignore mass", 1), ("--last-column data", 4), ("--label-column No", 4)],
)
def test_flags_choose_columns_by_name(load, flags, width):
    assert load(fruit_table(), *flags.split()).train.shape[1] == width


def test_holes_go_only_to_a_model_that_takes_them(load, capsys):
    text = fruit_table(mass=lambda row: "NA" if row < 5 else row + 0.5)
    images = load(text)
    assert len(images.train) + len(images.test) == 35 and not np.isnan(images.train).any()
    assert "Leaving out 5 of 40 rows" in capsys.readouterr().out
    images = load(text, holes=True)
    assert (np.isnan(images.train).sum(), np.isnan(images.test).sum()) == (5, 0)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("0,1,2\n" + "5,6,7.5\n" * 9, "--header"),
        ("a;b\n" + "1,234;5\n" * 9, "--decimal ,"),
        (fruit_table(mass=lambda row: f"{row}.5 kg"), "--ignore 'mass'"),
    ],
)
def test_the_advice_in_an_error_is_a_flag_that_works(load, text, advice):
    with pytest.raises(ValueError, match=advice) as error:
        load(text)
    assert "=" not in str(error.value).partition("own.csv")[2]
    load(text, *shlex.split(advice))


def test_the_lessons_print_only_what_a_cp1252_stream_takes():
    """They stand alone, without the harness that escapes other characters."""
    prints = [
        ast.unparse(node)
        for lesson in (Path(__file__).parents[1] / "examples" / "tutorial").glob("*.py")
        for node in ast.walk(ast.parse(lesson.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "print"
    ]
    assert prints
    assert [call.encode("cp1252", "replace").decode("cp1252") for call in prints] == prints
