from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

pytest.importorskip("sklearn")

from sklearn import datasets
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from minigrad.models.denoising.scikit_learn import DenoisingImputer, LadderClassifier

X, Y = datasets.load_wine(return_X_y=True)
HOLES = np.random.default_rng(0).random(X.shape) < 0.15
TABLE = np.where(HOLES, np.nan, X)
NAMES = np.array(["c", "a", "b"], object)[Y]
FEW = np.where(np.arange(len(Y)) % 5 == 0, NAMES, -1)


@parametrize_with_checks([LadderClassifier([16], epochs=8), DenoisingImputer(4, epochs=1)])
def test_scikit_learn_s_own_checks(estimator, check):
    check(estimator)


def test_a_pipeline_is_cross_validated_on_raw_rows_with_holes_and_few_labels():
    pipeline = make_pipeline(
        DenoisingImputer(epochs=50, random_state=0), LadderClassifier(epochs=60, random_state=0)
    )
    folds = StratifiedKFold(2, shuffle=True, random_state=0).split(X, FEW.astype(str))
    assert cross_val_score(pipeline, TABLE, FEW, cv=folds, error_score="raise").mean() > 0.85


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (FEW, ["a", "b", "c"]),
        (FEW.tolist(), ["a", "b", "c"]),
        (np.where(FEW == -1, -1.0, 10 * Y), [0, 10, 20]),
        (np.where(Y == 0, -1, 1), [-1, 1]),
    ],
)
def test_minus_one_marks_an_unlabelled_row(labels, classes):
    classifier = LadderClassifier(epochs=15, random_state=0).fit(X, labels)
    assert classifier.classes_.tolist() == classes
    assert classifier.score(X, labels) > 0.9


def test_labels_of_one_class_are_refused():
    with pytest.raises(ValueError, match="2 or more classes"):
        LadderClassifier().fit(X, np.where(Y == 0, 0, -1))


def test_the_imputer_fills_only_the_holes_and_each_row_by_itself():
    imputer = DenoisingImputer(epochs=100, random_state=0).fit(TABLE)
    filled = imputer.transform(TABLE)
    assert np.isnan(TABLE).any() and np.array_equal(filled[~HOLES], X[~HOLES])
    assert np.sqrt(np.mean(((filled - X) / X.std(axis=0))[HOLES] ** 2)) < 0.8  # the means give 1
    np.testing.assert_allclose(imputer.transform(TABLE[9::-1]), filled[9::-1])


def test_reordered_columns_are_noticed():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcdefghijklm"))
    classifier, imputer = LadderClassifier(epochs=1), DenoisingImputer(epochs=1)
    for verb in (classifier.fit(frame, NAMES).predict, imputer.fit(frame).transform):
        with pytest.raises(ValueError, match="same order"):
            verb(frame.iloc[:, ::-1])


def mixed_frame(n=90):
    """`kind` follows `x`, and so does `count`."""
    x = np.tile([0.1, 5.1, 10.1], n // 3)
    kinds = np.tile(["low", "mid", "high"], n // 3)
    columns = {
        "id": [f"row {row}" for row in range(n)],
        "day": pd.date_range("2012-01-01", periods=n),
        "x": x.astype(np.float32),
        "kind": pd.Categorical(kinds),
        "text": kinds,
        "count": pd.array(np.round(x), "UInt8"),
        "large": pd.array(2**60 + np.arange(n), "Int64"),
        "flag": pd.array(x > 7, "boolean"),
    }
    return pd.DataFrame(columns, index=np.arange(n)[::-1] // 2)


def test_a_mixed_frame_comes_back_whole():
    whole = mixed_frame()
    holed = whole.copy()
    for row, name in enumerate(["kind", "text", "count", "flag"] * 3):
        holed.iloc[row, holed.columns.get_loc(name)] = None
    imputer = DenoisingImputer(epochs=400, random_state=0)
    pd.testing.assert_frame_equal(imputer.fit_transform(holed), whole, check_exact=True)
    assert list(imputer.columns_.unused) == ["id", "day"]
    assert holed.isna().sum().sum() == 12

    # Alone, a row has no categories to go by, and pandas takes its missing text for a number.
    alone = whole.iloc[:1].assign(kind=pd.Categorical([None]), text=np.nan, x=np.float32("nan"))
    assert list(imputer.transform(alone).iloc[0][["kind", "text"]]) == ["low", "low"]
    with pytest.raises(ValueError, match="same order"):
        imputer.transform(whole.iloc[:, ::-1])
    with pytest.raises(ValueError, match="fitted on a frame"):
        imputer.transform(np.zeros(whole.shape))


def test_a_frame_of_plain_numbers_gives_an_array_unless_a_frame_is_asked_for():
    frame = pd.DataFrame({"n": range(20), "x": [0.0, 1.0, np.nan, 1.0] * 5})
    imputer = DenoisingImputer(epochs=1, random_state=0).fit(frame)
    array = imputer.transform(frame)
    assert isinstance(array, np.ndarray) and array[2, 1] % 1
    filled = imputer.set_output(transform="pandas").transform(frame)
    assert (filled.dtypes == frame.dtypes).all() and (filled == array).all(axis=None)


@pytest.mark.parametrize("none", ["", " ", None, np.nan, pd.NA])
def test_an_empty_label_is_no_class(none):
    x, y = np.random.default_rng(0).normal(size=(30, 3)), ["a", "b"] * 5 + [none] * 20
    model = LadderClassifier(epochs=1).fit(x, y)
    assert list(model.classes_) == ["a", "b"]
    assert model.score(x, y) == np.mean(model.predict(x[:10]) == y[:10])


@pytest.mark.parametrize("kind", [LadderClassifier, DenoisingImputer])
def test_progress_shows_a_bar(kind, capsys):
    kind(epochs=1, progress=True).fit(np.eye(4), [0, 1, 0, 1])
    assert "epoch" in capsys.readouterr().err


def test_an_imputer_fitted_on_numbers_and_booleans_takes_an_array():
    frame = pd.DataFrame({"x": [0.1, 5.1] * 10, "flag": [False, True] * 10})
    imputer = DenoisingImputer(epochs=200, random_state=0).fit(frame)
    with pytest.warns(UserWarning, match="feature names"):
        filled = imputer.transform(np.array([[0.1, np.nan], [5.1, np.nan]], np.float32))
    np.testing.assert_array_equal(filled, np.array([[0.1, 0], [5.1, 1]], np.float32), strict=True)


def test_filled_cells_have_the_type_of_the_known_ones():
    frame = pd.DataFrame(
        {
            "price": [Decimal(n) / 8 for n in range(20)],
            "count": pd.Series(range(20), dtype=object),
            "code": pd.Categorical([2**60 + 1, 2**60 + 2] * 10),
            "tags": [["a"], ["a", "b"]] * 10,
            "place": [(0, 1), (2, 3)] * 10,
        }
    )
    frame.iloc[0] = None
    imputer = DenoisingImputer(epochs=1, random_state=0)
    filled = imputer.fit_transform(frame)
    assert imputer.columns_.numbers == ["price", "count"]
    assert list(imputer.columns_.unused) == ["tags", "place"]
    assert type(filled["price"][0]) is Decimal and type(filled["count"][0]) is int
    assert filled["code"][0] in (2**60 + 1, 2**60 + 2)
    pd.testing.assert_frame_equal(filled[1:], frame[1:], check_exact=True)


def test_an_empty_column_is_refused_where_the_result_would_be_an_array():
    with pytest.raises(ValueError, match=r"\['b'\] are empty"):
        DenoisingImputer(epochs=1).fit(pd.DataFrame({"a": [1.0, 2.0], "b": np.nan}))
