"""Public functions beside their nearest peers: python benchmarks/survey.py [WORD ...]

Prints the worst ratios of our time to the peer's, in float32 on one thread, for a small and a large
input. A function or layer is timed for its value and its gradient, against PyTorch, or else against
HIPS autograd. A model's method is timed against scikit-learn. With words, only the rows whose names
hold one of them are timed.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"  # before NumPy loads

import statistics
import sys
import time
import timeit
import warnings
from functools import partial, reduce

import autograd
import autograd.numpy as anp
import numpy as np
import torch
from sklearn.neural_network import BernoulliRBM, MLPClassifier

import minigrad as mg
from minigrad import models, nn
from minigrad.core import IMPLEMENTATIONS

SIDES = {"small": 16, "large": 512}  # an input is a square matrix, or as many numbers reshaped
SHOWN = 20
F = torch.nn.functional

# Names of functions, and a call that suits them all, as our `f` or as the peer's. The entries of x
# are standard normal, those of p lie in (0, 1), and s is positive definite.
NUMPY = {
    "negative positive square absolute exp exp2 expm1 sin cos tan arctan sinh cosh tanh arcsinh "
    "sinc deg2rad rad2deg nan_to_num tril triu diag diagonal trace ravel fliplr flipud rot90 diff "
    "sum mean max min cov corrcoef gradient trapezoid linalg.norm linalg.matrix_norm": "f(x)",
    "sqrt reciprocal log log1p log2 log10 arcsin arccos arctanh": "f(p)",
    "arccosh": "f(1 + p)",
    "add subtract multiply divide remainder fmod maximum minimum fmax fmin hypot arctan2 copysign "
    "logaddexp logaddexp2 matmul inner tensordot linalg.vecdot": "f(x, p)",
    "pow float_power": "f(p, x)",
    "sum mean amax amin var std nansum nanmean cumsum sort median linalg.norm": "f(x, axis=1)",
    "prod cumprod": "f(1 + x / 100, axis=1)",
    "quantile": "f(x, 0.3, axis=1)",
    "clip": "f(x, -1, 1)",
    "where": "f(x > 0, x, p)",
    "concatenate stack hstack vstack dstack column_stack": "f([x, p])",
    "swapaxes moveaxis": "f(x, 0, 1)",
    "roll": "f(x, 3, 1)",
    "tile": "f(x, (2, 1))",
    "reshape": "f(x, (-1, 4))",
    "dot outer": "f(x[0], p[0])",
    "kron": "f(x, p[:2, :2])",
    "linalg.cross": "f(x[:, :3], p[:, :3])",
    "einsum": "f('ij,kj->ik', x, p)",
    "linalg.inv linalg.pinv linalg.det linalg.slogdet linalg.cholesky linalg.eigh linalg.eigvalsh "
    "linalg.qr linalg.svd linalg.svdvals": "f(s)",
    "linalg.solve": "f(s, x)",
    "linalg.matrix_power": "f(s, 3)",
}
NUMPY_BY_AUTOGRAD = {
    "linalg.norm": "f(x, axis=1)",
    "repeat": "f(x, 2, axis=1)",
    "pad": "f(x, 2, 'constant')",
    "split array_split hsplit vsplit": "f(x, 2)",
    "transpose squeeze atleast_2d fabs": "f(x)",
    "expand_dims": "f(x, 0)",
}
MINIGRAD = {"relu sigmoid softplus": "f(x)", "softmax log_softmax logsumexp": "f(x, 1)"}
NN = {
    "gelu silu elu leaky_relu dropout": "f(x)",
    "gelu": "f(x, approximate='tanh')",
    "mse_loss l1_loss huber_loss": "f(x, targets)",
    "binary_cross_entropy binary_cross_entropy_with_logits": "f(p, targets)",
    "cross_entropy nll_loss": "f(x, labels)",
    "gaussian_nll_loss": "f(x, targets, p)",
    "max_pool2d avg_pool2d": "f(images, 2)",
    "scaled_dot_product_attention": "f(steps, steps, steps)",
}
LAYERS = {  # their arguments, and then the call
    "Linear": ("n, n", "f(x)"),
    "BatchNorm1d LayerNorm RMSNorm": ("n", "f(x)"),
    "Softplus": ("", "f(x)"),
    "Embedding": ("n, n", "f(labels)"),
    "BatchNorm2d": ("16", "f(images)"),
    "GroupNorm": ("4, 16", "f(images)"),
    "Conv2d ConvTranspose2d": ("16, 16, 3", "f(images)"),
    "Conv1d": ("16, 16, 3", "f(images.reshape(-1, 16, n))"),
    "RNN GRU LSTM": ("n // 4, n // 4", "f(steps)"),
    "RNNCell GRUCell LSTMCell": ("n, n", "f(x)"),
    "MultiheadAttention": ("n // 4, 2", "f(steps, steps, steps)[0]"),
}


def inputs(n, tensor, constant):
    """The names that a call may use. `tensor` and `constant` convert arrays for one library."""
    rng = np.random.default_rng(0)
    x, p = rng.normal(size=(n, n)), rng.uniform(0.05, 0.95, (n, n))
    side = 4 if n < 64 else 16
    arrays = {"x": x, "p": p, "s": np.eye(n) + x @ x.T / n**2}
    arrays |= {"images": x.reshape(-1, 16, side, side), "steps": x.reshape(side * 2, -1, n // 4)}
    names = {name: tensor(array.astype(np.float32)) for name, array in arrays.items()}
    targets, labels = (p > 0.5).astype(np.float32), rng.integers(n, size=n)
    return names | {"n": n, "targets": constant(targets), "labels": constant(labels)}


def largest(result):
    """Of several results, the last of the largest floats: eigenvectors, say, or a logarithm."""
    if not isinstance(result, tuple | list):
        return result
    floats = [part for part in map(largest, result) if "float" in str(part.dtype)]
    return max(reversed(floats), key=lambda part: np.prod(part.shape))


def by_tape(library, f, call, n):
    """A job that finds the value of `call`, and every gradient of a weighted sum of it."""
    constant = np.asarray if library is mg else torch.tensor
    names = inputs(n, partial(library.tensor, requires_grad=True), constant) | {"f": f}
    code = compile(call, call, "eval")
    leaves = [x for x in map(names.get, code.co_names) if getattr(x, "requires_grad", False)]
    leaves += f.parameters() if hasattr(f, "parameters") else []
    gradients = mg.gradients if library is mg else torch.autograd.grad
    first = eval(code, names)
    pick = largest if isinstance(first, tuple | list) else lambda result: result
    weights = library.tensor(np.random.default_rng(1).random(pick(first).shape, np.float32))
    return lambda: gradients(pick(eval(code, names)), leaves, weights)


def by_transform(library, f, call, n):
    """A job that finds the sum of `call`, or of its first part, and its gradient for x."""
    x, function = inputs(n, np.asarray, np.asarray)["x"], eval(f"lambda x: {call}", {"f": f})
    first = (lambda parts: parts[0]) if isinstance(function(x), list) else lambda result: result
    return partial(library.value_and_grad(lambda x: first(function(x)).sum()), x)


def find(name, *modules):
    """What a dotted name stands for, in the first module that has it."""
    for module in modules:
        if found := reduce(lambda a, b: getattr(a, b, None), name.split("."), module):
            return found
    raise AttributeError(name)


def rows(table):
    return [(name, call) for names, call in table.items() for name in names.split()]


def model_methods(n):
    data = np.float32(np.random.default_rng(0).random((n, n)) < 0.3)
    labels = np.arange(n) % 4
    rbm, their_rbm = models.RBM(n, n).fit(data, epochs=0), BernoulliRBM(n, n_iter=1).fit(data)
    mlp = models.TransformedMLP([n, n, 4]).fit(data, labels, epochs=0)
    their_mlp = MLPClassifier([n], "tanh", max_iter=1).fit(data, labels)
    for ours, theirs in [
        (rbm.transform, their_rbm.transform),
        (rbm.pseudo_log_likelihood, their_rbm.score_samples),  # we flip each unit, they only one
        (mlp.predict, their_mlp.predict),
        (mlp.predict_proba, their_mlp.predict_proba),
    ]:
        yield ours.__name__, ours, "scikit-learn", partial(ours, data), partial(theirs, data)
    gibbs = partial(rbm.sample, n, steps=1, start=data)
    yield "sample(steps=1)", rbm.sample, "scikit-learn", gibbs, partial(their_rbm.gibbs, data)


def comparisons(n, words):
    """Yields a name, the function that it covers, the peer's name, our job and the peer's job."""

    def wanted(name):
        return not words or any(word in name for word in words)

    for table, home in (NUMPY, np), (MINIGRAD, mg), (NN, nn):
        for name, call in rows(table):
            if wanted(name):
                ours, theirs = find(name, home), find(name, *[F] * (home is nn), torch, F)
                jobs = by_tape(mg, ours, call, n), by_tape(torch, theirs, call, n)
                yield name + call[1:], ours, "PyTorch", *jobs
    for name, call in rows(NUMPY_BY_AUTOGRAD):
        if wanted(name):
            ours, theirs = find(name, np), find(name, anp)
            jobs = by_transform(mg, ours, call, n), by_transform(autograd, theirs, call, n)
            yield name + call[1:], ours, "autograd", *jobs
    for name, (arguments, call) in rows(LAYERS):
        if wanted(name):
            sizes = eval(f"[{arguments}]", {"n": n})
            ours, theirs = getattr(nn, name)(*sizes), getattr(torch.nn, name)(*sizes)
            jobs = by_tape(mg, ours, call, n), by_tape(torch, theirs, call, n)
            yield name, type(ours), "PyTorch", *jobs
    yield from (row for row in model_methods(n) if wanted(row[0]))


def best_times(*jobs):
    """The least time of each job, over five alternating rounds of about 5 ms."""
    timers = [timeit.Timer(job, timer=time.process_time) for job in jobs]
    counts = [1 + int(0.005 / (min(timer.repeat(2, 1)) + 1e-5)) for timer in timers]
    rounds = [[t.timeit(k) / k for t, k in zip(timers, counts, strict=True)] for _ in range(5)]
    return np.min(rounds, axis=0)


def main(words):
    warnings.simplefilter("ignore")  # scikit-learn's, that one epoch has not converged
    torch.set_num_threads(1)
    covered = set()
    for size, n in SIDES.items():
        results = []
        for name, function, peer, *jobs in comparisons(n, words):
            ours, theirs = best_times(*jobs)
            results.append((ours / theirs, name, peer, ours * 1000))
            covered.add(function)
        mean = statistics.geometric_mean(ratio for ratio, *_ in results)
        print(f"\n{size} ({n}×{n}): {len(results)} rows, with a geometric mean of {mean:.2f}\n")
        print("| Work | Peer | Ours ÷ peer's | Ours, ms |\n|---|---|---|---|")
        for ratio, name, peer, ms in sorted(results, reverse=True)[: None if words else SHOWN]:
            print(f"| `{name}` | {peer} | {ratio:.2f} | {ms:.3f} |")
    print()
    for home, public in [
        ("NumPy", set(IMPLEMENTATIONS)),
        ("minigrad", {f for name in mg.__all__ if callable(f := getattr(mg, name))}),
        ("minigrad.nn", {f for name in nn.__all__ if callable(f := getattr(nn, name))}),
    ]:
        print(f"Left out: {len(public - covered)} of {len(public)} functions or classes of {home}")


if __name__ == "__main__":
    main(sys.argv[1:])
