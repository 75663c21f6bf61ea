"""What the Boltzmann-machine examples share: flags, a saved first layer, scores and pictures."""

import argparse
from pathlib import Path

import numpy as np

import minigrad as mg
from harness.binary import independent_log_likelihood
from harness.datasets import Images
from harness.figures import figure, needs_matplotlib, show_tiles
from harness.flags import Flags, fill_in, positive
from harness.folder import has_progress_bars
from minigrad import models
from minigrad.arrays import HostArray
from minigrad.models.energy.inference import CHEAP_UNITS
from minigrad.models.energy.partition import PUBLISHED_STEPS, Estimate

Machine = models.RBM | models.DBM | models.DBN | models.BoltzmannMachine


def add_machine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--lr", type=float, help="default: depends on the layers' sizes")
    add("--k", type=positive, help="Gibbs steps per update (default: 1; 5 for a large deep model)")
    add("--ais-steps", type=positive, help="run AIS once each way, unchecked, for so long")
    add("--ais-chains", type=positive, help="default: 100")
    add("--check-ais", action="store_true", help="print AIS beside an exact log Z")


def add_rbm_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--hidden", type=positive, help="default: 16, or 500 for MNIST-sized rows")
    add(
        "--method",
        choices=["hopping", "cd", "pcd", "tempering"],
        help="default: hopping; pcd on MNIST",
    )
    add("--final-k", type=positive, help="let k rise to this during training")
    add("--gradient", choices=["centred", "enhanced", "plain"], help="default: centred")
    add("--start", type=Path, metavar="FILE", help="train an earlier rbm.npz further")
    add_machine_flags(parser)


def add_stack_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--hidden", type=positive, nargs="+", metavar="SIZE", help="the hidden layers, upwards")
    add("--first-layer", type=Path, metavar="FILE", help="start from the rbm.npz of rbm_cd.py")
    add_machine_flags(parser)


def load_rbm(path: Path, sizes: list[int]) -> models.RBM:
    rbm = mg.load(path)
    if not isinstance(rbm, models.RBM) or list(rbm.weight.shape) != sizes[:2]:
        raise ValueError(f"{path} must hold an RBM of {sizes[0]} visible, {sizes[1]} hidden units")
    return rbm


def log_partition(model: Machine, held_out: HostArray, args: Flags) -> tuple[Estimate, Estimate]:
    """log Z by AIS and by reverse AIS, which err in opposite directions. Or exactly, twice.

    By default the library anneals until the two agree. The AIS flags ask for one run each way,
    whose reverse chains start from the `held_out` rows.
    """
    if not (args.check_ais or args.ais_steps or args.ais_chains):
        try:
            log_z = model.log_partition(progress=has_progress_bars())
        except RuntimeError as error:
            raise ValueError(f"{error}. Here, add --resume --ais-steps 50000") from None
        if log_z.runs is None:
            return log_z, log_z
        print("log Z = {}\nlog Z = {}".format(*log_z.runs))
        return log_z.runs
    fill_in(args, ais_steps=PUBLISHED_STEPS, ais_chains=100)
    print(f"Estimating log Z with {args.ais_chains} chains of {args.ais_steps} steps, each way.")
    options = {"steps": args.ais_steps, "n_chains": args.ais_chains}
    forward, reverse = (
        model.log_partition(method, start=start, progress=has_progress_bars(), **options)
        for method, start in (("ais", None), ("reverse_ais", held_out))
    )
    print(f"log Z = {forward}\nlog Z = {reverse}")
    top = model.rbms[-1] if isinstance(model, models.DBN) else model
    if top.path().enumerable()[0] > CHEAP_UNITS:
        return forward, reverse
    print(f"log Z = {(exact := model.log_partition('exact'))}")
    return exact, exact


def score_stack(
    model: models.DBM | models.DBN, train: HostArray, test: HostArray, args: Flags
) -> dict[str, float]:
    """A deep model's negative log-likelihood and its bound, in nats, beside the baseline's."""
    log_z, reverse_log_z = log_partition(model, test, args)
    bound = -model.lower_bound(test, log_z).mean()
    nll = -model.log_likelihood(test, log_z).mean()
    return {
        "test_nll": nll,
        "reverse_test_nll": nll + reverse_log_z - log_z,
        "independent_nll": -independent_log_likelihood(train, test),
        "bound_nll": bound,
        "reverse_bound_nll": bound + reverse_log_z - log_z,
        "log_partition": float(log_z),
        "log_partition_stderr": log_z.stderr,
    }


def save_samples(path: Path, samples: HostArray, images: Images) -> dict[str, float]:
    """Draw 100 training images beside 100 samples, and return each class's share of the samples.

    A sample takes the class of the nearest training image. Both sides are sorted by class.
    """
    real, shares = images.train[:100], {}
    if len(known := np.flatnonzero(images.train_labels >= 0)[:20_000]):
        rows, labels = images.train[known], images.train_labels[known]
        nearest = labels[((rows**2).sum(axis=1) - 2 * samples @ rows.T).argmin(axis=1)]
        shares = {f"share_of_class_{c}": float(np.mean(nearest == c)) for c in np.unique(labels)}
        real = real[np.argsort(images.train_labels[:100], kind="stable")]
        samples = samples[np.argsort(nearest, kind="stable")]
    _draw_side_by_side(path, real, samples[:: max(len(samples) // 100, 1)])
    return shares


@needs_matplotlib
def _draw_side_by_side(path: Path, real: HostArray, samples: HostArray) -> None:
    with figure(path, 1, 2, size=(9, 5)) as (left, right):
        show_tiles(left, real, "Training images")
        show_tiles(right, samples, "Samples of the RBM")


@needs_matplotlib
def save_filters(path: Path, rbm: models.RBM, bits: HostArray) -> None:
    """Each hidden unit's weights, and what it says about the image (Berglund 2017, Eq. 3.73)."""
    order = np.argsort(-bits)
    shown = order[np.linspace(0, len(order) - 1, min(len(order), 64)).astype(int)]
    with figure(path, 1, 2, size=(10, 5)) as (left, right):
        filters, columns = rbm.weight.numpy().T[shown], int(np.ceil(len(shown) ** 0.5))
        show_tiles(left, filters, "Filters, from most to least informative", columns, signed=True)
        right.bar(np.arange(len(bits)) + 1, bits[order], width=1)
        right.set(title="A unit near 0 is useless", xlabel="hidden unit, by rank", ylim=(0, 1))
        right.set(ylabel="mutual information with the image (bits)")
