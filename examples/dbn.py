"""Stack RBMs into a deep belief net, bound its likelihood, and unroll it into a classifier.

  python examples/dbn.py                 8x8 digits, layers 64-20-64: seconds
  python examples/dbn.py --data mnist    layers 784-500-2000

`bound_nll` is the variational bound. `test_nll` tightens it by importance sampling.
"""

import minigrad as mg
from harness import (
    Flags,
    Folder,
    Images,
    Metrics,
    fill_in,
    flags,
    launch,
    load_images,
    positive,
    refuse,
)
from harness.binary import binarize
from harness.boltzmann import add_stack_flags, load_rbm, score_stack
from harness.classifiers import error_rate
from harness.figures import save_tiles
from minigrad import models, nn, optim


def main(args: Flags, out: Folder) -> Metrics:
    images = load_images(args, out)
    test = binarize(images.test)
    if images.train_labels.min() < 0:
        refuse(args, "labels", because="the classifier needs a label for every row")
    fill_in(args, hidden=[500, 2000] if test.shape[1] > 400 else [20, 64], labels=500)
    dbn = models.DBN([test.shape[1], *args.hidden], seed=args.seed)

    epochs = [args.epochs] * len(args.hidden)
    if args.first_layer:
        dbn.rbms[0], epochs[0] = load_rbm(args.first_layer, dbn.sizes), 0
    dbn.fit(images.train, epochs=epochs, lr=args.lr, k=args.k, **out.training())
    mg.save(dbn, out.path("dbn.npz"))

    save_tiles(out.path("samples.png"), dbn.sample(100, means=True), "Samples of the DBN")
    metrics = score_stack(dbn, images.train, test, args)
    if images.train_labels.min() >= 0:  # a file of your own may have no labels
        untrained = models.DBN(dbn.sizes, seed=args.seed)
        metrics["test_error"] = fine_tune(args, out, dbn, images, "classifier")
        metrics["test_error_without_pretraining"] = fine_tune(
            args, out, untrained, images, "baseline"
        )
    return metrics


def fine_tune(args: Flags, out: Folder, dbn: models.DBN, images: Images, name: str) -> float:
    """Train the unrolled net on the first few labels, and return its test error."""
    net = dbn.to_classifier(int(images.train_labels.max()) + 1)
    optim.train(
        net,
        lambda x, labels: nn.cross_entropy(net(x), labels),
        optim.Adam(net.parameters(), lr=0.3 / max(dbn.sizes) ** 0.75),
        (images.train[: args.labels], images.train_labels[: args.labels]),
        epochs=100,
        schedule=optim.linear_decay(),
        **out.training(name),
    )
    return error_rate(net, images.test, images.test_labels)


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="MNIST and 784-500-2000, as in Salakhutdinov and Murray (2008). The training, by "
        "centred PCD with hops, and the classifier are ours",
    )
    add_stack_flags(parser)
    parser.add_argument("--labels", type=positive, help="for the classifier (default: at most 500)")
    launch(main, parser)
