"""What the Boltzmann-machine examples share: flags, a saved first layer, and log Z."""

import argparse
from pathlib import Path

import minigrad as mg
from harness import positive
from harness.binary import independent_log_likelihood
from minigrad import models
from minigrad.arrays import HostArray
from minigrad.models.energy.partition import Estimate


def add_ais_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ais-steps", type=positive, default=14500, help="default: 14500")
    parser.add_argument("--ais-chains", type=positive, default=100, help="default: 100")
    parser.add_argument("--check-ais", action="store_true", help="print AIS beside an exact log Z")


def add_stack_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--hidden", type=positive, nargs="+", metavar="SIZE", help="the hidden layers, upwards")
    add("--lr", type=float, help="default: depends on the layers' sizes")
    add("--k", type=positive, help="Gibbs steps per update (default: 1; 5 for a large model)")
    add("--first-layer", type=Path, metavar="FILE", help="start from the rbm.npz of rbm_cd.py")
    add_ais_flags(parser)


def load_rbm(path: Path, sizes: list[int]) -> models.RBM:
    rbm = mg.load(path)
    if not isinstance(rbm, models.RBM) or list(rbm.weight.shape) != sizes[:2]:
        raise ValueError(f"{path} must hold an RBM of {sizes[0]} visible, {sizes[1]} hidden units")
    return rbm


def log_partition(
    model: models.RBM | models.DBM | models.DBN, held_out: HostArray, args: argparse.Namespace
) -> tuple[Estimate, Estimate]:
    """log Z by AIS and by reverse AIS, which err in opposite directions. Or exactly, twice."""

    def estimate(method: str, start: HostArray | None = None) -> Estimate:
        result = model.log_partition(
            method, steps=args.ais_steps, n_chains=args.ais_chains, start=start
        )
        print(f"log Z = {result}")
        return result

    print("Computing log Z. Without a small layer to enumerate, this takes a minute or more.")
    first = estimate("auto")
    if first.method == "ais":
        return first, estimate("reverse_ais", held_out)
    if args.check_ais:
        estimate("ais")
        estimate("reverse_ais", held_out)
    return first, first


def score_stack(
    model: models.DBM | models.DBN, train: HostArray, test: HostArray, args: argparse.Namespace
) -> dict[str, float]:
    """A deep model's negative log-likelihood and its bound, in nats, beside the baseline's."""
    log_z, reverse_log_z = log_partition(model, test, args)
    bound = -model.lower_bound(test, log_z).mean()
    return {
        "test_nll": -model.log_likelihood(test, log_z).mean(),
        "independent_nll": -independent_log_likelihood(train, test),
        "bound_nll": bound,
        "reverse_bound_nll": bound + reverse_log_z - log_z,
        "log_partition": float(log_z),
        "log_partition_stderr": log_z.stderr,
    }
