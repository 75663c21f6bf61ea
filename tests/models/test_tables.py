"""What every model does with a user's table: frames, known cells, and arrays that stay on disk."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import minigrad as mg
from minigrad import models

NAMES = ["a", "b", "c", "d"]
LABELS = np.arange(60) % 2


def bits(n=60):
    return np.random.default_rng(0).integers(2, size=(n, 4))


# A model of four binary columns, what its `fit` takes after them, and a method that takes rows.
MODELS = {
    "RBM": (lambda: models.RBM(4, 3, seed=0), (), "log_likelihood"),
    "DBM": (lambda: models.DBM([4, 3, 2], seed=0), (), "transform"),
    "DBN": (lambda: models.DBN([4, 3, 2], seed=0), (), "transform"),
    "BoltzmannMachine": (lambda: models.BoltzmannMachine(4, seed=0), (), "log_likelihood"),
    "DAE": (lambda: models.DAE(4, 3, seed=0), (), "reconstruct"),
    "GSN": (lambda: models.GSN(4, [3, 2], seed=0), (), "reconstruct"),
    "Ladder": (lambda: models.Ladder([4, 3, 2], seed=0), (LABELS,), "predict_proba"),
    "Tagger": (lambda: models.Tagger([4, 3, 2], seed=0), (), "transform"),
    "TransformedMLP": (lambda: models.TransformedMLP([4, 3, 2], seed=0), (LABELS,), "predict"),
    "SFNN": (lambda: models.SFNN([4, 3, 1], seed=0), (LABELS[:, None],), "predict"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_fitted_on_a_frame_refuses_other_columns(kind, tmp_path):
    make, more, method = MODELS[kind]
    frame = pd.DataFrame(bits(), columns=NAMES).convert_dtypes()
    mg.save(make().fit(frame, *more, epochs=1), tmp_path / "model.npz")
    model = mg.load(tmp_path / "model.npz")
    use = getattr(model, method)
    assert use(frame).shape == use(bits()).shape
    with pytest.raises(ValueError, match="another order"):
        use(frame[NAMES[::-1]])
    with pytest.raises(ValueError, match=r"lacks \['a'\] and has \['z'\]"):
        use(frame.rename(columns={"a": "z"}))
    with pytest.raises(ValueError, match="another order"):
        model.fit(frame[NAMES[::-1]], *more, epochs=1)


def test_a_refused_fit_leaves_no_names_behind():
    rbm, frame = models.RBM(3, 2, seed=0), pd.DataFrame(bits(), columns=NAMES)
    with pytest.raises(ValueError, match="wrong width"):
        rbm.fit(frame)
    rbm.fit(frame[NAMES[:3]], epochs=1).transform(frame[NAMES[:3]])
    assert rbm.column_names == {"data": NAMES[:3]}


@pytest.mark.parametrize("means", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: models.DAE(3, 4, output="gaussian", seed=0),
        lambda: models.GSN(3, [4, 2], output="gaussian", seed=0),
        lambda: models.RBM(3, 4, visible="gaussian", seed=0),
        lambda: models.DBN([3, 4, 2], visible="gaussian", seed=0),
    ],
)
def test_impute_returns_known_cells_exactly(make, means):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"day": 20120101 + np.arange(30), "x": rng.random(30), "n": range(30)})
    frame = frame.convert_dtypes()
    frame.loc[::7, ["x", "n"]] = pd.NA
    given = frame.to_numpy(float, na_value=np.nan)
    filled = make().fit(frame, epochs=1).impute(frame, steps=4, means=means)
    assert np.isfinite(filled).all()
    assert_array_equal(filled[~np.isnan(given)], given[~np.isnan(given)])


def test_a_float64_model_gets_large_integers_unrounded():
    days = 20120101 + np.arange(10)[:, None]
    dae = models.DAE(1, 2, output="gaussian", dtype=np.float64).fit(days, epochs=1)
    assert dae.scaler.scale.item() == pytest.approx(days.std())


def test_a_missing_label_is_an_unlabelled_row():
    def fitted(labels):
        return models.Ladder([4, 3, 2], seed=0).fit(bits(), labels, epochs=1).predict_proba(bits())

    few = pd.Series([0, 1] * 5 + [None] * 50, dtype="Int64")
    assert_array_equal(fitted(few), fitted(few.fillna(-1).to_numpy(int)))


def test_a_column_of_text_is_named():
    with pytest.raises(ValueError, match="its column 'kind' holds 'x'"):
        models.DAE(2, 2).fit(pd.DataFrame({"on": [0, 1], "kind": ["x", "y"]}))


def mapped(array, folder):
    np.save(folder / "rows.npy", array)
    return np.load(folder / "rows.npy", mmap_mode="r")


@pytest.mark.parametrize("dtype", [np.float64, np.uint8])
@pytest.mark.parametrize("kind", MODELS)
def test_a_mapped_array_trains_as_one_in_memory_does_and_shares_its_checkpoint(
    kind, dtype, tmp_path
):
    make, more, _ = MODELS[kind]
    rows, options = bits().astype(dtype), {"epochs": 1, "checkpoint": tmp_path / "run.npz"}
    on_disk = make().fit(mapped(rows, tmp_path), *more, **options).state_dict()
    for name, value in make().fit(rows, *more, epochs=1).state_dict().items():
        assert_array_equal(on_disk[name], value)
    make().fit(rows, *more, resume=True, **options)


@pytest.mark.parametrize(
    "make, labelled, dtype",
    [
        (lambda: models.DAE(100, 2, output="gaussian"), False, np.float32),
        (lambda: models.DAE(100, 2), False, np.float64),
        (lambda: models.RBM(100, 2), False, np.float64),
        (lambda: models.Ladder([100, 2]), True, np.float32),
        (lambda: models.TransformedMLP([100, 2]), True, np.float64),
    ],
)
def test_fit_makes_no_copy_of_a_mapped_array(make, labelled, dtype, tmp_path):
    rows = mapped(
        np.random.default_rng(0).random((100_000, 100), np.float32).astype(dtype), tmp_path
    )
    more = [np.arange(len(rows)) % 2] * labelled
    tracemalloc.start()
    try:
        make().fit(rows, *more, epochs=1, batch_size=1000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.6 * 4 * rows.size  # a copy as float32 takes 4 bytes a value
