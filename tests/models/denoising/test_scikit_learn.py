import numpy as np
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
