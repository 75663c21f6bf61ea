"""The Ladder with few labels, the chains' samples and imputation, and Tagger's groups."""

import itertools
from functools import partial

import numpy as np
from sklearn import datasets
from sklearn.cluster import KMeans
from sklearn.impute import KNNImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neural_network import BernoulliRBM
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import LabelSpreading

from jobs import Job
from minigrad import models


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
