"""The default RBM beside three other density models: python benchmarks/densities.py FOLDER

Prints the second table of docs/defaults.md. FOLDER holds NAME.train.csv.gz, NAME.valid.csv.gz and
NAME.test.csv.gz, rows of 0 and 1, for the NAMEs below. Each model's size is chosen on the
validation rows with seed 0, and so is the learning rate of scikit-learn's RBM.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
from defaults import summary
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree
from scipy.special import logsumexp, softmax
from sklearn.neural_network import BernoulliRBM

from minigrad import models

NAMES = {"NLTCS": "nltcs", "Mushrooms": "mushrooms", "DNA": "dna"}

# Each model is a function of the training rows and a seed. It returns a function that scores rows.


def ours(train, seed, hidden):
    return models.RBM(train.shape[1], hidden, seed=seed).fit(train).log_likelihood


def scikit_learns(train, seed, hidden, rate):
    """It has no likelihood of its own, so its weights go into one of our RBMs."""
    theirs = BernoulliRBM(hidden, learning_rate=rate, n_iter=2_000_000 // train.size + 20)
    theirs.set_params(random_state=seed).fit(train)
    rbm = models.RBM(train.shape[1], hidden, seed=seed).fit(train, epochs=0)
    rbm.weight.edit()[...] = theirs.components_.T
    rbm.visible_bias.edit()[...] = theirs.intercept_visible_
    rbm.hidden_bias.edit()[...] = theirs.intercept_hidden_
    return lambda rows: rbm.log_likelihood(rows, rbm.log_partition("ais", steps=4000))


def mixture(train, seed, components):
    """A mixture of Bernoullis by 100 steps of EM, with a tenth of a row as its prior."""

    def log_joint(rows):
        return rows @ np.log(on / (1 - on)).T + np.log(1 - on).sum(axis=1) + np.log(weights)

    shares = np.random.default_rng(seed).dirichlet(np.ones(components), len(train))
    for _ in range(100):
        counts = shares.sum(axis=0) + 0.2
        on, weights = (shares.T @ train + 0.1) / counts[:, None], counts / counts.sum()
        shares = softmax(log_joint(train), axis=1)
    return lambda rows: logsumexp(log_joint(rows), axis=1)


def chow_liu(train, seed):
    """The tree of greatest mutual information (Chow and Liu 1968), with a prior of one row."""
    values = np.stack([1 - train, train]).astype(float)
    pairs = (np.einsum("ari,brj->abij", values, values, optimize=True) + 0.25) / (len(train) + 1)
    singles = pairs.sum(axis=1)[:, :, 0]
    gains = np.log(pairs / (singles[:, None, :, None] * singles[None, :, None, :]))
    tree = minimum_spanning_tree(np.triu(-1 - (pairs * gains).sum(axis=(0, 1)), 1))
    order, parents = breadth_first_order(tree, 0, directed=False)
    children, columns = order[1:], np.arange(train.shape[1])

    def score(rows):
        x, above = rows.astype(int), parents[children]
        edges = gains[x[:, children], x[:, above], children, above]
        return np.log(singles[x, columns]).sum(axis=1) + edges.sum(axis=1)

    return score


CANDIDATES = {
    "RBM": [partial(ours, hidden=n) for n in (100, 200, 300)],
    "mixture of Bernoullis": [partial(mixture, components=n) for n in (5, 10, 20, 50, 100, 200)],
    "Chow-Liu tree": [chow_liu],
    "scikit-learn's RBM": [
        partial(scikit_learns, hidden=n, rate=rate) for n in (50, 200) for rate in (0.1, 0.01)
    ],
}


def validation_score(score, valid):
    try:
        return score(valid).mean()
    except RuntimeError:  # its log Z could not be confirmed
        return -np.inf


def cell(candidates, train, valid, test, seeds):
    best = max(candidates, key=lambda fit: validation_score(fit(train, 0), valid))
    start = time.process_time()
    fitted = [best(train, seed) for seed in range(seeds)]
    seconds = (time.process_time() - start) / seeds
    scores = np.array([score(test).mean() for score in fitted])
    chosen = [*map(str, getattr(best, "keywords", {}).values()), f"{seconds:.0f} s"]
    return f"{summary(scores)} ({', '.join(chosen)})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="the models with this text in their name")
    args = parser.parse_args()
    sets = [
        [
            np.loadtxt(args.folder / f"{name}.{part}.csv.gz", np.float32, delimiter=",")
            for part in ("train", "valid", "test")
        ]
        for name in NAMES.values()
    ]
    print("| Model |", " | ".join(NAMES), "|\n" + "|---" * (len(NAMES) + 1) + "|")
    for model, candidates in CANDIDATES.items():
        if args.only in model:
            cells = [cell(candidates, *parts, args.seeds) for parts in sets]
            print(f"| {model} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
