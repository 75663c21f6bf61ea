"""The sequence models, the SFNN and the transformed MLP."""

from functools import cache, partial
from itertools import product

import numpy as np
from scipy import linalg, special, stats
from sklearn import datasets
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jobs import Job
from minigrad import models


def two_branches(rng):
    x = rng.uniform(-1.7, 1.7, (2000, 1))
    return x, rng.choice([-1, 1], x.shape) * (1 + 0.3 * x) + 0.05 * rng.normal(size=x.shape)


def robot_arm(rng):
    """The two angles of an arm, in degrees, from where its hand is: the elbow bends either way."""
    angles = rng.uniform([0.3, np.pi / 2], [1.2, 3 * np.pi / 2], (1500, 2))
    hand = 800 * np.exp(1j * angles[:, 0]) - 200 * np.exp(1j * angles.sum(axis=1))
    return np.c_[hand.real, hand.imag], np.degrees(angles) + rng.normal(size=angles.shape)


def diabetes(rng):
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    return x, y[:, None]


def mixture_density(x, y, test_x, test_y):
    """log p(y | x) under a Gaussian mixture of (x, y), whose size is chosen by BIC."""
    rows, width = np.c_[x, y], x.shape[1]
    fits = (GaussianMixture(k, random_state=0).fit(rows) for k in (1, 2, 4, 8, 16))
    best = min(fits, key=lambda mixture: mixture.bic(rows))
    marginals = [
        np.log(weight) + stats.multivariate_normal(mean[:width], cov[:width, :width]).logpdf(test_x)
        for weight, mean, cov in zip(best.weights_, best.means_, best.covariances_, strict=True)
    ]
    return best.score_samples(np.c_[test_x, test_y]) - special.logsumexp(marginals, axis=0)


def linear_density(x, y, test_x, test_y):
    line = LinearRegression().fit(x, y)
    return stats.norm.logpdf(test_y, line.predict(test_x), np.std(y - line.predict(x)))


def density(make, baseline, seed):
    x, test_x, y, test_y = train_test_split(*make(np.random.default_rng(seed)), random_state=seed)
    sfnn = models.SFNN([x.shape[1], 32, 32, y.shape[1]], output="gaussian", seed=seed).fit(x, y)
    return sfnn.log_likelihood(test_x, test_y, 500).mean(), baseline(x, y, test_x, test_y).mean()


def accuracy(kind, load, seed):
    x, test_x, y, test_y = train_test_split(*load(return_X_y=True), random_state=seed)
    sizes = [x.shape[1], 50, y.max() + 1]
    if kind is models.SFNN:
        found = kind(sizes, output="categorical", seed=seed).fit(x, y).predict(test_x).argmax(1)
    else:
        found = kind(sizes, seed=seed).fit(x, y).predict(test_x)
    linear = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(x, y)
    return np.mean(found == test_y), linear.score(test_x, test_y)


def waves(rng):
    return np.sin(np.arange(2500)[:, None] / [2, 3, 5]) + 0.05 * rng.normal(size=(2500, 3))


def random_walks(rng):
    """Straight lines are the best possible here."""
    return 1000 + np.cumsum(rng.normal(size=(2500, 3)), axis=0)


def gaps(kind, make, seed):
    """A tenth of the training values are missing, and the test has a gap of 5 in every 25 steps."""
    rng = np.random.default_rng(seed)
    train, test = np.split(make(rng), [2000])
    train[rng.random(train.shape) < 0.1] = np.nan
    t = np.arange(len(test))
    hidden = t % 25 // 5 == 2
    model = kind(3, 32, output="gaussian", seed=seed).fit([train])
    filled = model.impute(np.where(hidden[:, None], np.nan, test), means=True)
    lines = np.stack([np.interp(t, t[~hidden], x[~hidden]) for x in test.T], axis=1)
    return tuple(np.sqrt(np.mean((x - test)[hidden] ** 2)) for x in (filled, lines))


def kalman_filter(y, period, noise, level_noise):
    """A level, a slope and three harmonics, which all drift, and whose sum is seen with noise.

    Returns the log-likelihood, the transition, the observation vector, and for each step the
    state's mean and covariance, as predicted and as updated. Both noises are standard deviations.
    """
    angles = 2 * np.pi * np.arange(1, 4) / period
    turns = [[[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]] for a in angles]
    move, read = linalg.block_diag([[1, 1], [0, 1]], *turns), np.tile([1.0, 0.0], 4)
    drift = np.diag((level_noise * np.array([1, 0.003] + [0.1] * 6)) ** 2)
    mean, cov, total, steps = np.eye(8)[0] * np.nanmean(y), np.eye(8) * np.nanvar(y), 0.0, []
    for value in y:
        mean, cov = predicted = move @ mean, move @ cov @ move.T + drift
        if not np.isnan(value):
            error, variance = value - read @ mean, read @ cov @ read + noise**2
            gain = cov @ read / variance
            mean, cov = mean + gain * error, cov - np.outer(gain, gain) * variance
            total -= (error**2 / variance + np.log(2 * np.pi * variance)) / 2
        steps.append((*predicted, mean, cov))
    return total, move, read, steps


def kalman_smoother(y, period):
    """Each value's mean and deviation, by Rauch, Tung and Striebel, with the likeliest noises."""
    sizes = np.nanstd(np.diff(y)) * np.geomspace(1 / 16, 1, 7)
    noises = max(product(sizes, sizes), key=lambda pair: kalman_filter(y, period, *pair)[0])
    _, move, read, steps = kalman_filter(y, period, *noises)
    smoothed = [steps[-1][2:]]
    for (_, _, mean, cov), (next_mean, next_cov, _, _) in zip(
        steps[-2::-1], steps[:0:-1], strict=True
    ):
        gain, (later_mean, later_cov) = np.linalg.solve(next_cov, move @ cov).T, smoothed[-1]
        mean = mean + gain @ (later_mean - next_mean)
        smoothed.append((mean, cov + gain @ (later_cov - next_cov) @ gain.T))
    means, covs = map(np.array, zip(*smoothed[::-1], strict=True))
    return means @ read, np.sqrt(covs @ read @ read + noises[0] ** 2)


@cache
def half_year_gaps(path, seed):
    """Eight gaps of 26 weeks in weekly CO₂: each method's errors in them, and its deviations."""
    y = np.genfromtxt(path, delimiter=",", names=True)["co2"]
    t, part = np.arange(len(y)), len(y) // 8
    starts = part * np.arange(8) + np.random.default_rng(seed).integers(26, part - 52, 8)
    hidden = np.isin(t, starts[:, None] + np.arange(26))
    holed, scored = np.where(hidden, np.nan, y), hidden & ~np.isnan(y)
    series, known = holed[:, None], ~np.isnan(holed)
    model = models.BidirectionalNADE(1, 32, output="gaussian", seed=seed).fit([series])
    spread = np.std([model.impute(series)[:, 0] for _ in range(20)], axis=0, ddof=1)
    found = {
        "ours": (model.impute(series, means=True)[:, 0], spread),
        LINES: (np.interp(t, t[known], y[known]), 0 * y),
        KALMAN: kalman_smoother(holed, period=365.25 / 7),
    }
    return {name: ((mean - y)[scored], std[scored]) for name, (mean, std) in found.items()}


def co2_errors(path, baseline, seed):
    found = half_year_gaps(path, seed)
    return tuple(np.sqrt(np.mean(found[name][0] ** 2)) for name in ("ours", baseline))


def co2_coverage(path, seed):
    found = half_year_gaps(path, seed)
    return tuple(np.mean(abs(errors) < 2 * std) for errors, std in (found["ours"], found[KALMAN]))


def table_jobs(folder):
    """The jobs on the files in `folder`. co2.csv has Mauna Loa's weekly means in a column `co2`."""
    job, path = partial(Job, "BidirectionalNADE", "co2.csv, half-year gaps"), folder / "co2.csv"
    return [
        job("RMSE in gaps", LINES, partial(co2_errors, path, LINES), higher_is_better=False),
        job("RMSE in gaps", KALMAN, partial(co2_errors, path, KALMAN), higher_is_better=False),
        job("within ±2 deviations", KALMAN, partial(co2_coverage, path)),
    ]


DENSITY, LINES, KALMAN = "log p(y given x)", "straight lines", "Kalman smoother"
JOBS = [
    Job(
        "SFNN, Gaussian",
        "two branches",
        DENSITY,
        "Gaussian mixture",
        partial(density, two_branches, mixture_density),
    ),
    Job(
        "SFNN, Gaussian",
        "a robot arm's angles",
        DENSITY,
        "Gaussian mixture",
        partial(density, robot_arm, mixture_density),
    ),
    Job(
        "SFNN, Gaussian",
        "diabetes",
        DENSITY,
        "linear regression",
        partial(density, diabetes, linear_density),
    ),
    Job(
        "SFNN, categorical",
        "wine",
        "accuracy",
        "logistic regression",
        partial(accuracy, models.SFNN, datasets.load_wine),
    ),
    Job(
        "TransformedMLP",
        "digits, 0 to 16",
        "accuracy",
        "logistic regression",
        partial(accuracy, models.TransformedMLP, datasets.load_digits),
    ),
    *[
        Job(
            kind.__name__,
            name,
            "RMSE in gaps",
            LINES,
            partial(gaps, kind, make),
            higher_is_better=False,
        )
        for kind, name, make in [
            (models.BidirectionalNADE, "three waves", waves),
            (models.BidirectionalRNN, "three waves", waves),
            (models.OneWayRNN, "three waves", waves),
            (models.BidirectionalNADE, "random walks", random_walks),
        ]
    ],
]
