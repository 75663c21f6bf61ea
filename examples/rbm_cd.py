"""Train a restricted Boltzmann machine on handwritten digits, and report its log-likelihood.

  python examples/rbm_cd.py                 8x8 digits, 16 hidden units, exact likelihood: seconds
  python examples/rbm_cd.py --data mnist    500 hidden units, 20 epochs, likelihood by AIS: minutes

examples/tutorial/04_rbm.py writes the training out from the equations.
"""

import minigrad as mg
from harness import Flags, Folder, Metrics, fill_in, flags, launch, load_images
from harness.binary import binarize, independent_log_likelihood
from harness.boltzmann import add_rbm_flags, load_rbm, log_partition, save_filters, save_samples
from harness.figures import save_curves
from minigrad import models


def main(args: Flags, out: Folder) -> Metrics:
    # The data. `fit` samples the training pixels from their grey levels anew in each batch.
    images = load_images(args, out)
    test = binarize(images.test)
    n_pixels = test.shape[1]

    # The model
    if args.paper:
        fill_in(args, epochs=80, method="cd", final_k=25, gradient="plain")
    elif images.name == "digits":
        fill_in(args, epochs=100)
    elif images.name == "mnist":
        fill_in(args, method="pcd")  # hardly any hop is taken there, and trying costs time
    fill_in(args, hidden=500 if n_pixels > 400 else 16, k=1)
    rbm = models.RBM(n_pixels, args.hidden, seed=args.seed)
    if args.start:
        rbm = load_rbm(args.start, [n_pixels, args.hidden])

    # Training. The true likelihood is watched if it is cheap, or else a stand-in that needs no Z.
    exact = args.hidden <= 16 and n_pixels <= 400 and len(images.train) >= 1000
    watched = "log_likelihood" if exact else "pseudo_log_likelihood"

    def evaluate() -> dict[str, float]:
        scores = rbm.log_likelihood(test) if exact else rbm.pseudo_log_likelihood(test[:100])
        return {watched: scores.mean(), "bits_per_unit": rbm.mutual_information(test[:1000]).mean()}

    rbm.fit(
        images.train,
        epochs=args.epochs,
        lr=args.lr,
        method=args.method,
        k=(args.k, args.final_k or args.k),
        gradient=args.gradient,
        **out.training(evaluate=evaluate),
    )
    mg.save(rbm, out.path("rbm.npz"))

    # The result
    log_z, reverse_log_z = log_partition(rbm, test, args)
    baseline = independent_log_likelihood(images.train, test)
    shares = save_samples(out.path("samples.png"), rbm.sample(500, means=True), images)
    bits = rbm.mutual_information(test)
    save_filters(out.path("filters.png"), rbm, bits)
    save_curves(
        out.path("learning_curve.png"),
        {"RBM": [epoch[watched] for epoch in rbm.history]},
        f"test {watched.replace('_', ' ')} (nats)",
        baselines={"independent pixels": baseline},
    )
    score = rbm.log_likelihood(test, log_z).mean()
    out.summary = (
        f"Trained an RBM with {args.hidden} hidden units on {len(images.train):,} images.\n"
        "The mean log-probability of an unseen image, in nats (higher is better):\n"
        f"  {score:7.1f}  under the RBM ({'exact' if log_z.method == 'exact' else 'by AIS'})\n"
        f"  {baseline:7.1f}  if the pixels were independent\n"
        "samples.png shows real images beside the RBM's own, and metrics.json has more figures."
    )
    return {
        "test_log_likelihood": score,
        "independent_log_likelihood": baseline,
        "reverse_test_log_likelihood": rbm.log_likelihood(test, reverse_log_z).mean(),
        "log_partition": float(log_z),
        "log_partition_stderr": log_z.stderr,
        "log_partition_method": log_z.method,
        "useless_hidden_units": (bits < 0.01).sum(),
        **shares,
    }


if __name__ == "__main__":
    parser = flags(
        __doc__,
        paper="MNIST, 500 units, and plain CD with k rising from 1 to 25, as in Salakhutdinov and "
        "Murray (2008). The learning rate and the 80 epochs are ours",
    )
    add_rbm_flags(parser)
    launch(main, parser)
