"""An epoch of `RBM(784, 500).fit` beside scikit-learn: python benchmarks/rbm_epoch.py FOLDER

FOLDER holds MNIST. Each epoch is a whole `fit` of a new model, checks and recording included, on
batches of 100 rows of float32 bits. The libraries take turns, and ratios are medians over rounds.
"""

import argparse
import time

import numpy as np
from sklearn.neural_network import BernoulliRBM

from minigrad import data, models

FITS = {
    "scikit-learn, PCD": lambda rows: BernoulliRBM(500, batch_size=100, n_iter=1).fit(rows),
    "PCD": lambda rows: models.RBM(784, 500).fit(rows, epochs=1, method="pcd"),
    "hopping, the default": lambda rows: models.RBM(784, 500).fit(rows, epochs=1),
}


def seconds(fit, rows):
    start = time.perf_counter()
    fit(rows)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = (data.mnist("train", args.folder)[0] > 0.5).astype(np.float32)
    times = np.array([[seconds(fit, rows) for fit in FITS.values()] for _ in range(args.rounds)])
    print("| Fit | Seconds | ÷ scikit-learn |\n|---|---|---|")
    for name, own in zip(FITS, times.T, strict=True):
        print(f"| {name} | {np.median(own):.2f} | {np.median(own / times[:, 0]):.2f} |")


if __name__ == "__main__":
    main()
