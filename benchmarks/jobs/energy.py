"""The Boltzmann machines. Scores are on held-out rows, except for bars and stripes' 30 patterns."""

import itertools
from functools import partial

import numpy as np
from scipy import special, stats
from sklearn import datasets
from sklearn.impute import KNNImputer
from sklearn.linear_model import LogisticRegression

import minigrad as mg
from jobs import Job
from minigrad import data, models


def states(n):
    return np.array(list(itertools.product([0.0, 1.0], repeat=n)))


def split(rows, seed):
    """Three quarters to train on, and a quarter to test."""
    return np.split(np.random.default_rng(seed).permutation(rows), [3 * len(rows) // 4])


def bars(seed):
    patterns = np.unique(np.r_[np.repeat(states(4), 4, 1), np.tile(states(4), 4)], axis=0)
    return patterns, patterns


def ising(seed):
    """Exact samples of a 4x4 torus with couplings of 0.5: mostly all up, or all down."""
    spins = 2 * states(16).reshape(-1, 4, 4) - 1
    agreement = (spins * (np.roll(spins, 1, axis=1) + np.roll(spins, 1, axis=2))).sum(axis=(1, 2))
    rows = np.random.default_rng(seed).choice(states(16), 2000, p=special.softmax(agreement / 2))
    return split(rows, seed)


def digits(seed):
    return split(data.digits()[0] > 0.5, seed)


def table(load):
    return lambda seed: split(load().data, seed)


def independent_bits(train, test):
    return stats.bernoulli((train.sum(axis=0) + 1) / (len(train) + 2)).logpmf(test).sum(axis=1)


def full_gaussian(train, test):
    mean, std = train.mean(axis=0), train.std(axis=0)
    law = stats.multivariate_normal(cov=np.corrcoef(train.T))
    return law.logpdf((test - mean) / std) - np.log(std).sum()


def likelihood(build, rows, baseline, **options):
    def run(seed):
        train, test = rows(seed)
        model = build(seed=seed).fit(train, **options)
        return model.log_likelihood(test).mean(), baseline(train, test).mean()

    return run


def categorical(seed):
    """Iris, with each measurement cut into four classes, and the species as a fifth column."""
    x, species = datasets.load_iris(return_X_y=True)
    columns = [np.digitize(column, np.quantile(column, [0.25, 0.5, 0.75])) for column in x.T]
    train, test = split(np.hstack([np.eye(c.max() + 1)[c] for c in [*columns, species]]), seed)
    units = mg.distributions.Categorical([4, 4, 4, 4, 3])
    rbm = models.RBM(19, 8, visible=units, seed=seed).fit(train)
    return rbm.log_likelihood(test).mean(), (test @ np.log(train.mean(axis=0))).mean()


def holes(seed):
    """The error is in standard deviations, which only the baseline is told."""
    x = datasets.load_wine().data
    hidden = np.random.default_rng(seed).random(x.shape) < 0.2
    rows, std = np.where(hidden, np.nan, x), x.std(axis=0)
    ours = models.RBM(13, 16, visible="gaussian", seed=seed).fit(rows).impute(rows, means=True)
    theirs = KNNImputer().fit_transform(rows / std) * std
    return [np.sqrt(np.mean(((filled - x) / std)[hidden] ** 2)) for filled in (ours, theirs)]


def features(seed):
    images, labels = data.digits()
    train, test = split(np.c_[images > 0.5, labels], seed)
    dbm = models.DBM([64, 64, 32], seed=seed).fit(train[:, :-1])

    def accuracy(read):
        classifier = LogisticRegression(max_iter=500).fit(read(train[:, :-1]), train[:, -1])
        return classifier.score(read(test[:, :-1]), test[:, -1])

    return accuracy(dbm.transform), accuracy(np.asarray)


def binary(name, build, data_name, rows, **options):
    run = likelihood(build, rows, independent_bits, **options)
    return Job(name, data_name, "log-likelihood", "independent bits", run)


def gaussian(width, hidden, data_name, load):
    build = partial(models.RBM, width, hidden, visible="gaussian")
    run = likelihood(build, table(load), full_gaussian)
    return Job(f"Gaussian RBM {width}-{hidden}", data_name, "log density", "one full Gaussian", run)


RBM = partial(models.RBM, 16, 16)
JOBS = [
    binary("RBM 16-16", RBM, "bars and stripes", bars),
    binary("RBM 16-16, `epochs=6000`", RBM, "bars and stripes", bars, epochs=6000),
    binary("RBM 16-16", RBM, "4×4 Ising model", ising),
    binary("BoltzmannMachine 16", partial(models.BoltzmannMachine, 16), "4×4 Ising model", ising),
    binary("DBN 64-10-16", partial(models.DBN, [64, 10, 16]), "binary digits", digits),
    Job("DBM 64-64-32", "binary digits", "accuracy from `transform`", "the pixels", features),
    Job("Categorical RBM 19-8", "iris, in classes", "log-likelihood", "independent", categorical),
    gaussian(13, 8, "wine", datasets.load_wine),
    gaussian(30, 12, "breast cancer", datasets.load_breast_cancer),
    Job("Gaussian RBM 13-16", "wine, 20% missing", "RMSE", "5 nearest neighbours", holes, False),
]
