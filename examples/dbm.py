"""Train a deep Boltzmann machine: pre-train a stack of RBMs, then train all layers together.

  python examples/dbm.py            8x8 digits, layers 64-16-10, exact likelihood: seconds
  python examples/dbm.py --paper    MNIST, layers 784-500-1000, a bound by mean field and AIS

`test_nll` is exact for a small machine. For a large one it is the variational bound, `bound_nll`.
"""

from _binary import binarize
from _boltzmann import add_stack_flags, load_rbm, score_stack
from _common import Run, flags, launch
from _figures import save_curves, save_tiles

import minigrad as mg
from minigrad import models

parser = flags(__doc__)
add_stack_flags(parser)
parser.add_argument("--pretrain-epochs", type=int, help="for each RBM; 0 starts from noise")


def main(run: Run) -> None:
    args, images = run.args, run.images()
    test = binarize(images.test)
    large = test.shape[1] > 400
    hidden = args.hidden or ([500, 1000] if large else [16, 10])
    dbm = models.DBM([test.shape[1], *hidden], seed=args.seed)

    if args.first_layer:
        dbm.grow_from(load_rbm(args.first_layer, dbm.sizes))
    elif args.pretrain_epochs != 0:
        epochs = args.pretrain_epochs or (10 if large else args.epochs)
        dbm.pretrain(images.train, epochs=epochs, **run.training("pretraining"))

    def evaluate() -> dict[str, float]:
        """Mean-field means that vary from image to image show that a layer is in use."""
        layers = range(1, len(dbm.sizes))
        return {f"layer {i}": dbm.transform(test[:200], layer=i).std(axis=0).mean() for i in layers}

    options = run.training()
    options["evaluate"] = evaluate
    dbm.fit(images.train, pretrain=False, epochs=args.epochs, lr=args.lr, k=args.k, **options)
    mg.save(dbm, run.path("dbm.npz"))

    save_tiles(run.path("samples.png"), dbm.sample(100, means=True), "Samples of the DBM")
    curves = {name: [epoch[name] for epoch in dbm.history] for name in evaluate()}
    ylabel = "standard deviation of a unit's mean over images"
    save_curves(run.path("layers.png"), curves, ylabel, "How much each hidden layer responds")
    run.report(**score_stack(dbm, images.train, test, args))


if __name__ == "__main__":
    launch(parser, main)
