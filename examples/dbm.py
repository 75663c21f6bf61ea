"""Train a deep Boltzmann machine: pre-train a stack of RBMs, then train all layers together.

  python examples/dbm.py                 8x8 digits, layers 64-16-10, exact likelihood: seconds
  python examples/dbm.py --data mnist    layers 784-500-1000, likelihood by AIS

`test_nll` is exact for a small machine. For a large one it is by AIS with the image clamped, and
`bound_nll` is the variational bound. Their `reverse_` twins take log Z from reverse AIS.
A layer is in use if its units' means vary from image to image: `layer_N_spread` is how much.
"""

from itertools import pairwise
from typing import cast

import minigrad as mg
from harness import Flags, Folder, Metrics, fill_in, flags, launch, load_images, non_negative
from harness.binary import binarize
from harness.boltzmann import add_stack_flags, load_rbm, log_partition, score_stack
from harness.figures import save_curves, save_tiles
from minigrad import models
from minigrad.models.energy.dbn import train_stack
from minigrad.models.energy.fitting import EnergyOptions


def main(args: Flags, out: Folder) -> Metrics:
    images = load_images(args, out)
    test = binarize(images.test)
    large = test.shape[1] > 400
    if args.paper:
        fill_in(args, pretrain_epochs=100, epochs=500)
    fill_in(args, hidden=[500, 1000] if large else [16, 10])
    fill_in(args, pretrain_epochs=10 if large else args.epochs)
    if args.general and test.shape[1] + sum(args.hidden) > 200:
        raise ValueError("--general samples one unit at a time, so it is for at most 200 units")
    dbm = models.DBM([test.shape[1], *args.hidden], seed=args.seed)

    if args.first_layer:
        stack = [load_rbm(args.first_layer, dbm.sizes)]
        if args.pretrain_epochs != 0:
            stack += [models.RBM(*sizes) for sizes in pairwise(args.hidden)]
        epochs = [0] + [args.pretrain_epochs] * (len(stack) - 1)  # the first has been trained
        train_stack(stack, images.train, epochs, cast(EnergyOptions, out.training("pretraining")))
        dbm.grow_from(*stack)
    elif args.pretrain_epochs != 0:
        doubled, options = args.paper or None, out.training("pretraining")
        dbm.pretrain(images.train, epochs=args.pretrain_epochs, doubled=doubled, **options)

    def spreads() -> dict[str, float]:
        means = {n: dbm.transform(test[:500], layer=n) for n in range(1, len(dbm.sizes))}
        return {f"layer_{n}_spread": layer.std(axis=0).mean() for n, layer in means.items()}

    options = out.training(evaluate=spreads)
    dbm.fit(images.train, pretrain=False, epochs=args.epochs, lr=args.lr, k=args.k, **options)
    mg.save(dbm, out.path("dbm.npz"))

    save_tiles(out.path("samples.png"), dbm.sample(100, means=True), "Samples of the DBM")
    curves = {name: [epoch[name] for epoch in dbm.history] for name in spreads()}
    ylabel = "standard deviation of a unit's mean over images"
    save_curves(out.path("layers.png"), curves, ylabel, "How much each hidden layer responds")
    metrics = score_stack(dbm, images.train, test, args) | spreads()
    if args.general:  # §2.1.1: the same units, but any two of them may be joined
        general = models.BoltzmannMachine(test.shape[1], sum(args.hidden), seed=args.seed)
        general.fit(images.train, epochs=args.epochs, **out.training("general"))
        log_z = log_partition(general, test, args)[0]
        metrics["general_nll"] = -general.log_likelihood(test, log_z).mean()
    return metrics


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="MNIST, 784-500-1000, RBMs with doubled ends and halved weights, then 500 epochs "
        "(Salakhutdinov and Hinton 2009). Centred PCD with hops, the rates and the 100 epochs "
        "of pre-training are ours, and there is no sparsity penalty",
    )
    add_stack_flags(parser)
    parser.add_argument("--pretrain-epochs", type=non_negative, help="for each RBM; 0 for none")
    parser.add_argument(
        "--general", action="store_true", help="also fit a general machine, by its defaults"
    )
    launch(main, parser)
