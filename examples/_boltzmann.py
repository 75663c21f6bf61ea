"""What the Boltzmann-machine examples share: binary test rows, a baseline, and log Z."""

import argparse

import numpy as np
from _common import positive

from minigrad.backend import Array
from minigrad.models.energy.base import EnergyModel
from minigrad.models.energy.partition import Estimate


def add_ais_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ais-steps", type=positive, default=14500, help="default: 14500")
    parser.add_argument("--ais-chains", type=positive, default=100, help="default: 100")


def binarize(grey: Array) -> Array:
    """Pixels sampled from their grey levels, the same in every run so that runs can be compared."""
    return np.random.default_rng(0).random(grey.shape, np.float32) < grey


def independent_log_likelihood(train: Array, test: Array) -> float:
    """The baseline: mean log P(test row) if each pixel is on by itself, at its training rate."""
    on = (train.sum(axis=0, dtype=np.float64) + 1) / (len(train) + 2)
    seen = test.mean(axis=0)
    return float(seen @ np.log(on) + (1 - seen) @ np.log(1 - on))


def log_partition(
    model: EnergyModel, held_out: Array, args: argparse.Namespace
) -> tuple[Estimate, Estimate]:
    """log Z by AIS and by reverse AIS, which err in opposite directions. Or exactly, twice."""
    print("Computing log Z: exactly if a layer is small, else by AIS in both directions")
    budget = {"steps": args.ais_steps, "n_chains": args.ais_chains}
    forward = model.log_partition(**budget)
    print(f"  {forward}")
    if forward.method == "exact":
        return forward, forward
    reverse = model.log_partition("reverse_ais", start=held_out, **budget)
    print(f"  {reverse}")
    return forward, reverse
