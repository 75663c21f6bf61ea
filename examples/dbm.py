"""Train a deep Boltzmann machine: pre-train a stack of RBMs, then train all layers together.

  python examples/dbm.py            8x8 digits, layers 64-16-10, exact likelihood: seconds
  python examples/dbm.py --paper    MNIST, layers 784-500-1000, a bound by mean field and AIS

`test_nll` is exact for a small machine. For a large one it is the variational bound, `bound_nll`.
"""

import minigrad as mg
from harness import Flags, Folder, Metrics, flags, launch, load_images
from harness.binary import binarize
from harness.boltzmann import add_stack_flags, load_rbm, score_stack
from harness.figures import save_curves, save_tiles
from minigrad import models

parser = flags(__doc__, paper="use the published set-up")
add_stack_flags(parser)
parser.add_argument("--pretrain-epochs", type=int, help="for each RBM; 0 starts from noise")


def main(args: Flags, out: Folder) -> Metrics:
    images = load_images(args, out)
    test = binarize(images.test)
    large = test.shape[1] > 400
    hidden = args.hidden or ([500, 1000] if large else [16, 10])
    dbm = models.DBM([test.shape[1], *hidden], seed=args.seed)

    if args.first_layer:
        dbm.grow_from(load_rbm(args.first_layer, dbm.sizes))
    elif args.pretrain_epochs != 0:
        epochs = args.pretrain_epochs or (10 if large else args.epochs)
        dbm.pretrain(images.train, epochs=epochs, **out.training("pretraining"))

    def evaluate() -> dict[str, float]:
        """Mean-field means that vary from image to image show that a layer is in use."""
        layers = range(1, len(dbm.sizes))
        return {f"layer {i}": dbm.transform(test[:200], layer=i).std(axis=0).mean() for i in layers}

    options = out.training()
    options["evaluate"] = evaluate
    dbm.fit(images.train, pretrain=False, epochs=args.epochs, lr=args.lr, k=args.k, **options)
    mg.save(dbm, out.path("dbm.npz"))

    save_tiles(out.path("samples.png"), dbm.sample(100, means=True), "Samples of the DBM")
    curves = {name: [epoch[name] for epoch in dbm.history] for name in evaluate()}
    ylabel = "standard deviation of a unit's mean over images"
    save_curves(out.path("layers.png"), curves, ylabel, "How much each hidden layer responds")
    return dict(**score_stack(dbm, images.train, test, args))


if __name__ == "__main__":
    launch(main, parser)
