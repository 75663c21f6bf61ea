"""The Gaussian SFNN on daily rain, a spike at zero with a long tail."""

import math
from functools import partial

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import minigrad as mg
from jobs import Job
from minigrad import models, nn, optim
from minigrad.distributions import Gaussian


class MixtureDensityNetwork(nn.Module):
    """An MLP that gives the weights, means and deviations of a Gaussian mixture (Bishop 1994)."""

    def __init__(self, n_inputs, components):
        self.layers = nn.Sequential(
            nn.Linear(n_inputs, 32),
            nn.Tanh(),
            nn.Linear(32, 32),
            nn.Tanh(),
            nn.Linear(32, 3 * components),
        )

    def forward(self, x, y):
        """log p(y | x) for each row. y has one column."""
        logits, means, log_stds = np.split(self.layers(x), 3, axis=1)
        return mg.logsumexp(mg.log_softmax(logits) + Gaussian(log_stds).log_terms(y, means), axis=1)


def mixture_density_network(x, y, test_x, test_y, seed):
    """Test log p(y | x). A fifth of the rows choose the number of components, and the epoch."""
    x_scaler, y_scaler = StandardScaler().fit(x), StandardScaler().fit(y)
    x, test_x = (x_scaler.transform(rows).astype(np.float32) for rows in (x, test_x))
    y, test_y = (y_scaler.transform(rows).astype(np.float32) for rows in (y, test_y))
    x, valid_x, y, valid_y = train_test_split(x, y, test_size=0.2, random_state=seed)
    scores = []  # validation and test, after every epoch of every network

    def train(network):
        def evaluate():
            valid, test = network(valid_x, valid_y), network(test_x, test_y)
            scores.append((valid.mean().item(), test.mean().item()))
            return {}

        optim.train(
            network,
            lambda x, y: -network(x, y).mean(),
            optim.Adam(network.parameters(), lr=0.01),
            (x, y),
            epochs=150,
            batch_size=100,
            schedule=optim.linear_decay(),
            evaluate=evaluate,
        )

    with mg.random.Generator(seed):
        for components in (3, 5, 8):
            train(MixtureDensityNetwork(x.shape[1], components))
    _, test_score = max(scores, key=lambda pair: pair[0])
    return test_score - math.log(y_scaler.scale_[0])


def rain(path, seed):
    """Rain is recorded in steps of about 0.3 mm. Noise of that width gives it a density."""
    table = pd.read_csv(path)
    x = table[["temp_max", "temp_min", "wind"]].to_numpy()
    y = table[["precipitation"]].to_numpy()
    y = y + np.random.default_rng(seed).uniform(-0.15, 0.15, y.shape)
    x, test_x, y, test_y = train_test_split(x, y, random_state=0)
    sfnn = models.SFNN([3, 32, 32, 1], output="gaussian", seed=seed).fit(x, y)
    ours = sfnn.log_likelihood(test_x, test_y, 500).mean()
    return ours, mixture_density_network(x, y, test_x, test_y, seed)


JOBS = []  # the one job here needs a table


def table_jobs(folder):
    """`folder` holds seattle-weather.csv, NOAA's daily records."""
    run = partial(rain, folder / "seattle-weather.csv")
    return [
        Job(
            "SFNN, Gaussian",
            "rain in seattle-weather.csv",
            "log p(y given x)",
            "mixture density network",
            run,
        )
    ]
