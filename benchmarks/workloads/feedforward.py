"""One Adam step of three classifiers on a batch of 100 images.

mlp:        784-1000-500-10 with ReLUs.
small-mlp:  64-64-10.
convnet:    32 filters of 5×5, ReLU, 2×2 max pooling, 64 of 3×3, ReLU, pooling, and a dense layer.
"""

import functools
import itertools
import math

import numpy as np

from workloads import Step, as_it_is, replayed

BATCH = 100
# Adam would learn one batch by heart within the timing, so the steps go round several.
BATCHES = 20
WEIGHTS = {
    "mlp": [(1000, 784), (500, 1000), (10, 500)],
    "small-mlp": [(64, 64), (10, 64)],
    "convnet": [(32, 1, 5, 5), (64, 32, 3, 3), (10, 1600)],
}


def problem(name):
    """The weights and biases in order, and an endless supply of (images, labels)."""
    rng, params = np.random.default_rng(0), []
    for shape in WEIGHTS[name]:
        bound = math.prod(shape[1:]) ** -0.5
        params += [rng.uniform(-bound, bound, s).astype(np.float32) for s in (shape, shape[:1])]
    shape = (1, 28, 28) if name == "convnet" else WEIGHTS[name][0][1:]
    images = rng.random((BATCHES, BATCH, *shape), np.float32)
    return params, list(zip(images, rng.integers(0, 10, (BATCHES, BATCH)), strict=True))


def network(name, nn):
    """The model from `nn`, which is minigrad's or PyTorch's."""
    if name == "small-mlp":
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    if name == "mlp":
        hidden = nn.Linear(784, 1000), nn.ReLU(), nn.Linear(1000, 500), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(500, 10))
    first = nn.Conv2d(1, 32, 5), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(1600, 10))


def eager_step(net, loss, optimizer, batches, to_numpy, wrap=as_it_is):
    """The usual loop, which reads the same in minigrad and in PyTorch."""
    stream = itertools.cycle(batches)

    def gradients(images, labels):
        optimizer.zero_grad()
        value = loss(net(images), labels)
        value.backward()
        return value

    @wrap
    def step(images, labels):
        gradients(images, labels)
        optimizer.step()

    def fingerprint():
        return [to_numpy(t) for t in [gradients(*batches[0]), *(p.grad for p in net.parameters())]]

    return Step(lambda: step(*next(stream)), fingerprint)


def with_minigrad(name, params, batches, device):
    import minigrad as mg
    from minigrad import nn, optim

    net = network(name, nn)
    net.load_state_dict(dict(zip(net.state_dict(), params, strict=True)))
    # Labels stay on the host, where checking them does not make a GPU wait.
    batches = [(mg.tensor(images), labels) for images, labels in batches]
    adam = optim.Adam(net.parameters())
    return eager_step(net, nn.cross_entropy, adam, batches, mg.Tensor.numpy, replayed)


def with_pytorch(name, params, batches, device):
    import torch

    where = "cuda" if device == "gpu" else "cpu"
    net = network(name, torch.nn)
    net.load_state_dict(dict(zip(net.state_dict(), map(torch.tensor, params), strict=True)))
    net.to(where, memory_format=torch.channels_last)  # its faster layout for convolutions
    batches = [[torch.tensor(array, device=where) for array in batch] for batch in batches]
    optimizer, loss = torch.optim.Adam(net.parameters(), fused=True), torch.nn.CrossEntropyLoss()
    return eager_step(net, loss, optimizer, batches, lambda t: t.detach().cpu().numpy())


def functional_loss(xp, logsumexp, convolve, params, x, labels):
    """The loss for libraries that differentiate functions. `xp` is their version of NumPy."""
    for weight, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
        if weight.ndim == 2:
            x = xp.maximum(xp.dot(x, weight.T) + bias, 0)
        else:
            x = xp.maximum(convolve(x, weight) + bias[:, None, None], 0)
            n, channels, height, width = x.shape
            x = xp.max(x.reshape(n, channels, height // 2, 2, width // 2, 2), axis=(3, 5))
    logits = xp.dot(x.reshape(BATCH, -1), params[-2].T) + params[-1]
    return xp.mean(logsumexp(logits, axis=1) - logits[np.arange(BATCH), labels])


def functional_step(value_and_grad, params, batches, compiled=lambda f: f, wait=lambda x: x):
    """Adam as a pure function of the parameters and their two moments."""

    @compiled
    def update(state, t, batch):
        _, grads = value_and_grad([p for p, _, _ in state], *batch)
        new = []
        for (p, m, v), g in zip(state, grads, strict=True):
            g = g.astype(p.dtype, copy=False)
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            new.append((p - 1e-3 / (1 - 0.9**t) * m / ((v / (1 - 0.999**t)) ** 0.5 + 1e-8), m, v))
        return new

    state, stream = [(p, 0 * p, 0 * p) for p in params], enumerate(itertools.cycle(batches), 1)

    def run():
        state[:] = wait(update(state, *next(stream)))

    def fingerprint():
        value, grads = value_and_grad(params, *batches[0])
        return [value, *grads]

    return Step(run, fingerprint)


def with_jax(name, params, batches, device):
    import jax

    convolve = functools.partial(jax.lax.conv, window_strides=(1, 1), padding="VALID")
    loss = functools.partial(functional_loss, jax.numpy, jax.nn.logsumexp, convolve)
    compiled = functools.partial(jax.jit, donate_argnums=0)
    params, batches = jax.device_put((params, batches))
    return functional_step(
        jax.jit(jax.value_and_grad(loss)), params, batches, compiled, jax.block_until_ready
    )


def with_autograd(name, params, batches, device):
    import autograd
    from autograd.scipy import signal, special

    def convolve(x, weight):  # a true convolution, so the kernel is flipped first
        axes = {"axes": ([2, 3], [2, 3]), "dot_axes": ([1], [1])}
        return signal.convolve(x, weight[:, :, ::-1, ::-1], mode="valid", **axes)

    loss = functools.partial(functional_loss, autograd.numpy, special.logsumexp, convolve)
    return functional_step(autograd.value_and_grad(loss), params, batches)


def with_scikit_learn(name, params, batches, device):
    if name != "mlp":
        return None
    from sklearn.neural_network import MLPClassifier

    images, labels = (np.concatenate(arrays) for arrays in zip(*batches, strict=True))
    net = MLPClassifier((1000, 500), alpha=0, batch_size=BATCH, shuffle=False)
    net.partial_fit(*batches[0], classes=range(10))  # makes the arrays
    for weight, bias, w, b in zip(
        net.coefs_, net.intercepts_, params[::2], params[1::2], strict=True
    ):
        weight[:], bias[:] = w.T, b

    def fingerprint():
        return [-np.log(net.predict_proba(images[:BATCH])[range(BATCH), labels[:BATCH]]).mean()]

    return Step(lambda: net.partial_fit(images, labels), fingerprint, steps=BATCHES)


def products(name, params, batches, device):
    """Each layer's product and its two gradients, less the first layer's input gradient.

    A convolution goes one row of pixels at a time, which stays in cache and so is faster.
    """
    rng, work = np.random.default_rng(0), []
    sides = [24, 10, 1] if name == "convnet" else [1] * len(WEIGHTS[name])
    for layer, (weight, side) in enumerate(zip(params[::2], sides, strict=True)):
        w = weight.reshape(len(weight), -1)
        g, x = (rng.random((n, BATCH * side), np.float32) for n in w.shape)
        pairs = [(w, x), (x, g.T), (w.T, g)][: 3 if layer else 2]
        work += [(a, b, a @ b) for a, b in pairs] * side
    return Step(lambda: [np.matmul(a, b, out=out) for a, b, out in work], list)


VERSIONS = {
    "minigrad": with_minigrad,
    "pytorch": with_pytorch,
    "products": products,
    "jax": with_jax,
    "autograd": with_autograd,
    "scikit-learn": with_scikit_learn,
}


def build(name, library, device):
    return VERSIONS[library](name, *problem(name), device)


WORKLOADS = {name: functools.partial(build, name) for name in WEIGHTS}
