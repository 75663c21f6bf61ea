"""Train a restricted Boltzmann machine on handwritten digits, and report its log-likelihood.

  python examples/rbm_cd.py                 8x8 digits, 16 hidden units, exact likelihood: seconds
  python examples/rbm_cd.py --data mnist    500 hidden units, 20 epochs, likelihood by AIS: minutes
  python examples/rbm_cd.py --paper         the same for 80 epochs

Those train by PCD. A table of your own gets the defaults of `RBM.fit`: tempering, if it is small.
The gradient comes from differentiating a difference of free energies: see models/energy/rbm.py.
"""

from pathlib import Path

import numpy as np

import minigrad as mg
from harness import Flags, Folder, Metrics, flags, launch, load_images, positive
from harness.binary import binarize, independent_log_likelihood
from harness.boltzmann import add_ais_flags, load_rbm, log_partition
from harness.figures import figure, save_curves, save_tiles, show_tiles
from minigrad import models
from minigrad.arrays import HostArray

parser = flags(__doc__, paper="use the published set-up")
parser.add_argument("--hidden", type=positive, help="default: 16, or 500 for MNIST-sized rows")
parser.add_argument("--method", choices=["cd", "pcd", "tempering"])
parser.add_argument("--k", type=positive, default=1, help="Gibbs steps for each update")
parser.add_argument("--final-k", type=positive, help="let k rise to this during training")
parser.add_argument("--gradient", choices=["centred", "enhanced", "plain"], default="centred")
parser.add_argument("--lr", type=float, help="default: chosen from the number of pixels")
parser.add_argument("--start", type=Path, metavar="FILE", help="train an earlier rbm.npz further")
add_ais_flags(parser)


def main(args: Flags, out: Folder) -> Metrics:
    images = load_images(args, out)
    test = binarize(images.test)  # `fit` samples the training pixels anew in each batch
    large = test.shape[1] > 400
    rbm = models.RBM(test.shape[1], args.hidden or (500 if large else 16), seed=args.seed)
    if args.start:
        rbm = load_rbm(args.start, [rbm.n_visible, rbm.n_hidden])

    # The true likelihood is watched if it is cheap. If not, a stand-in that needs no log Z.
    # A file with few rows gets many short epochs, and then nothing else is cheap enough.
    exact = rbm.n_hidden <= 16 and not large and len(images.train) >= 1000
    watched = "log_likelihood" if exact else "pseudo_log_likelihood"

    def evaluate() -> dict[str, float]:
        scores = rbm.log_likelihood(test) if exact else rbm.pseudo_log_likelihood(test[:100])
        return {watched: scores.mean(), "bits_per_unit": rbm.mutual_information(test[:1000]).mean()}

    options = out.training()  # a progress bar, and a checkpoint after each epoch
    options["evaluate"] = evaluate
    rbm.fit(
        images.train,
        epochs=args.epochs or (80 if args.paper else 100 if images.name == "digits" else None),
        lr=args.lr,
        method=args.method or ("pcd" if images.name == "digits" else None),  # it mixes well there
        k=(args.k, args.final_k or args.k),
        gradient=args.gradient,
        **options,
    )
    mg.save(rbm, out.path("rbm.npz"))

    log_z, reverse_log_z = log_partition(rbm, test, args)
    baseline = independent_log_likelihood(images.train, test)
    bits = rbm.mutual_information(test)

    save_tiles(out.path("samples.png"), rbm.sample(100, means=True), "Samples of the RBM")
    draw_filters(args, out, rbm, bits)
    save_curves(
        out.path("learning_curve.png"),
        {"RBM": [epoch[watched] for epoch in rbm.history]},
        f"test {watched.replace('_', ' ')} (nats)",
        baselines={"independent pixels": baseline},
    )
    return {
        "test_log_likelihood": rbm.log_likelihood(test, log_z).mean(),
        "independent_log_likelihood": baseline,
        "reverse_test_log_likelihood": rbm.log_likelihood(test, reverse_log_z).mean(),
        "log_partition": float(log_z),
        "log_partition_stderr": log_z.stderr,
        "log_partition_method": log_z.method,
        "useless_hidden_units": (bits < 0.01).sum(),
    }


def draw_filters(args: Flags, out: Folder, rbm: models.RBM, bits: HostArray) -> None:
    """Each hidden unit's weights, and what it says about the image (Berglund 2017, Eq. 3.73)."""
    order = np.argsort(-bits)
    shown = order[np.linspace(0, len(order) - 1, min(len(order), 64)).astype(int)]
    with figure(out.path("filters.png"), 1, 2, size=(10, 5)) as (left, right):
        filters, columns = rbm.weight.numpy().T[shown], int(np.ceil(len(shown) ** 0.5))
        show_tiles(left, filters, "Filters, from most to least informative", columns, signed=True)
        right.bar(np.arange(len(bits)) + 1, bits[order], width=1)
        right.set(title="A unit near 0 is useless", xlabel="hidden unit, by rank", ylim=(0, 1))
        right.set(ylabel="mutual information with the image (bits)")


if __name__ == "__main__":
    launch(main, parser)
