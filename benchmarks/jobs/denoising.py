"""The Ladder with few labels, the chains' samples and imputation, and Tagger's groups."""

import itertools
from functools import cache, partial

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.cluster import KMeans
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neural_network import BernoulliRBM
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import LabelSpreading

from jobs import Job
from minigrad import models
from minigrad.data import Columns
from minigrad.models.denoising.scikit_learn import DenoisingImputer


def few_labels(load, each, spreading, seed):
    """Accuracy on a quarter of the rows, given `each` labels of each class among the others."""
    x, test_x, y, test_y = train_test_split(*load(return_X_y=True), random_state=seed)
    known = np.concatenate([np.flatnonzero(y == kind)[:each] for kind in np.unique(y)])
    labels = np.full(len(y), -1)
    labels[known] = y[known]
    ladder = models.Ladder([x.shape[1], 64, y.max() + 1], seed=seed).fit(x, labels)
    if spreading:
        baseline = LabelSpreading(kernel="knn").fit(x, labels)
    else:
        baseline = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[known], y[known])
    with np.errstate(invalid="ignore"):  # label spreading divides 0 by 0 where no label reaches
        return np.mean(ladder.predict(test_x) == test_y), baseline.score(test_x, test_y)


def valid_samples(kind, hidden, seed):
    """The share of 500 samples that are among the 30 patterns. Both run 200 steps from noise."""
    bits = np.array(list(itertools.product([0, 1], repeat=4)))
    patterns = np.unique(np.r_[np.repeat(bits, 4, axis=1), np.tile(bits, 4)], axis=0)
    rows = np.tile(patterns, (34, 1))
    ours = kind(16, hidden, seed=seed).fit(rows).sample(500)
    rbm = BernoulliRBM(64, n_iter=50, random_state=seed).fit(rows)
    theirs = np.random.default_rng(seed).random((500, 16)) < 0.5
    for _ in range(200):
        theirs = rbm.gibbs(theirs)
    return [(x[:, None] == patterns).all(axis=2).any(axis=1).mean() for x in (ours, theirs)]


def filled_holes(load, seed):
    """The error at the holes of one raw table, in units of each column's standard deviation."""
    x = load().data
    holes = np.random.default_rng(seed).random(x.shape) < 0.2
    table, scaler = np.where(holes, np.nan, x), StandardScaler()
    dae = models.DAE(x.shape[1], 128, output="gaussian", seed=seed).fit(table)
    theirs = scaler.inverse_transform(KNNImputer().fit_transform(scaler.fit_transform(table)))
    errors = [(filled - x) / x.std(axis=0) for filled in (dae.impute(table, means=True), theirs)]
    return [np.sqrt(np.mean(error[holes] ** 2)) for error in errors]


@cache
def filled_frame(path, seed):
    """A frame with a fifth of its cells hidden. For each method, the scores at those cells.

    They are the RMSE of the numbers, in deviations of each column, and the share of categories that
    are right. `IterativeImputer` gets the categories one-hot. It predicts each of those columns
    from its equally missing neighbours, so a logistic regression on its other columns does that.
    """
    frame = pd.read_csv(path)
    hidden = frame.notna() & (np.random.default_rng(seed).random(frame.shape) < 0.2)
    holed = frame.mask(hidden)
    columns, scaler = Columns(holed), StandardScaler()
    rows = IterativeImputer(max_iter=100).fit_transform(scaler.fit_transform(columns.encode(holed)))
    theirs = pd.DataFrame(columns.fill(holed, scaler.inverse_transform(rows)))
    for name in columns.categories:
        others, known = np.delete(rows, columns.places[name], axis=1), holed[name].notna()
        theirs[name] = LogisticRegression().fit(others[known], holed[name][known]).predict(others)
    ours = DenoisingImputer(random_state=seed).fit_transform(holed)
    numbers, kinds = columns.numbers, list(columns.categories)

    def scores(filled):
        errors = ((filled[numbers] - frame[numbers]) / frame[numbers].std()).to_numpy(float)
        right = (filled[kinds] == frame[kinds]).to_numpy(bool)
        return np.sqrt(np.mean(errors[hidden[numbers]] ** 2)), right[hidden[kinds]].mean()

    return list(zip(scores(ours), scores(theirs), strict=True))


def table_jobs(folder):
    def job(name, measure, which):
        def run(seed):
            return filled_frame(folder / name, seed)[which]

        title = f"{name}, 20% missing"
        baseline = ["IterativeImputer", "logistic regression after it"][which]
        return Job("DenoisingImputer", title, measure, baseline, run, bool(which))

    return [
        job(name, measure, which)
        for name in ("penguins.csv", "seattle-weather.csv")
        for which, measure in enumerate(["RMSE of numbers", "categories right"])
    ]


def crossed_bars(seed):
    """8×8 images of a bar across and a bar down. k-means splits the places of the lit pixels."""
    row, column = places = np.indices((8, 8))
    across, down = np.random.default_rng(seed).integers(8, size=(2, 2200, 1, 1))
    train, test = np.split((row == across) | (column == down), [2000])
    truth = np.where((row == across) ^ (column == down), row == across, -1)[2000:]
    ours = models.Tagger([64, 64, 32], seed=seed).fit(train).transform(test)
    theirs = np.zeros(test.shape, int)
    for groups, lit in zip(theirs, test, strict=True):
        groups[lit] = KMeans(2, random_state=seed).fit_predict(places[:, lit].T)
    return [models.adjusted_mutual_information(truth, found).mean() for found in (ours, theirs)]


def ladder(data, load, each, spreading=False):
    baseline = "label spreading" if spreading else "logistic regression"
    return Job("Ladder", data, "accuracy", baseline, partial(few_labels, load, each, spreading))


def sampler(kind, hidden):
    run = partial(valid_samples, kind, hidden)
    return Job(kind.__name__, "bars and stripes", "valid samples", "scikit-learn's RBM", run)


def imputer(data, load):
    run = partial(filled_holes, load)
    return Job("DAE", f"{data}, 20% missing", "RMSE", "5 nearest neighbours", run, False)


JOBS = [
    ladder("wine, 12 labels", datasets.load_wine, 4),
    ladder("breast cancer, 12 labels", datasets.load_breast_cancer, 6),
    ladder("digits, 50 labels", datasets.load_digits, 5, spreading=True),
    sampler(models.DAE, 64),
    sampler(models.GSN, [64, 32]),
    imputer("breast cancer", datasets.load_breast_cancer),
    imputer("wine", datasets.load_wine),
    Job("Tagger", "crossed bars", "AMI", "k-means", crossed_bars),
]
