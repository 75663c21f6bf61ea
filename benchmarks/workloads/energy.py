"""RBMs: a CD-1 update on a batch of 100, and a step of AIS with 100 chains.

"rbm" and "ais" are 784×500, and "small-rbm" has the README's size, 64×16.

minigrad's updates go through `fit`, with its checks, shuffling, recording and autodiff. The others
are derived by hand. scikit-learn has only PCD-1, which takes the same five products. A fingerprint
scales the weights up until every probability is 0 or 1, which switches the noise off.
"""

import functools
import importlib.util
import itertools
from typing import Any

import numpy as np

import workloads
from workloads import Step

SIZES = {"rbm": (784, 500), "ais": (784, 500), "small-rbm": (64, 16)}
BATCH, BATCHES, EPOCHS, LR, SATURATE = 100, 20, 20, 0.01, 1e6
STEPS = BATCHES * EPOCHS
BETAS = [float(beta) for beta in np.linspace(0, 1, STEPS + 1)]


def problem(work: str) -> tuple[Any, list[Any]]:
    """Rows for `BATCHES` batches, and the weights and the two biases."""
    rng = np.random.default_rng(0)
    shapes = SIZES[work], *SIZES[work]
    parameters = [0.01 * rng.standard_normal(shape, np.float32) for shape in shapes]
    return (rng.random((BATCHES * BATCH, shapes[1]), np.float32) < 0.13).astype(
        np.float32
    ), parameters


def with_minigrad(work: str, device: str) -> Step | None:
    import minigrad as mg

    rows, parameters = problem(work)

    def build(scale: float) -> Any:
        rbm = mg.models.RBM(*SIZES[work], seed=0, device=device)
        names = "weight", "visible_bias", "hidden_bias"
        rbm.load_state_dict({k: scale * p for k, p in zip(names, parameters, strict=True)})
        return rbm

    rbm, options = (
        build(1),
        {"method": "cd", "gradient": "plain", "schedule": None, "jit": workloads.REPLAY},
    )

    def update_fingerprint() -> list[Any]:
        stiff = build(SATURATE)
        before = stiff.weight.numpy()
        stiff.fit(rows[:BATCH], lr=SATURATE, epochs=1, **options)
        return [rbm.transform(rows[:BATCH]), stiff.weight.numpy() - before]

    def anneal_fingerprint() -> list[Any]:
        x = mg.raw(mg.tensor(rows[:BATCH], device=device))
        results = rbm.path().log_density(x, 0.5), build(SATURATE).path().transition(x, 0.5).sum(1)
        return [mg.Tensor(result).numpy() for result in results]

    if work != "ais":
        return Step(
            lambda: rbm.fit(rows, lr=LR, epochs=EPOCHS, **options), update_fingerprint, STEPS
        )
    if not workloads.REPLAY:  # AIS has no such option
        return None
    return Step(
        lambda: rbm.log_partition("ais", steps=BETAS, base="independent"), anneal_fingerprint, STEPS
    )


def with_pytorch(work: str, device: str) -> Step:
    import torch

    rows, parameters = problem(work)
    where = "cuda" if device == "gpu" else "cpu"
    rows, *theta = (torch.tensor(array, device=where) for array in (rows, *parameters))
    base = torch.zeros(SIZES[work][0], device=where)

    def draw(p: Any) -> Any:
        return torch.rand_like(p).lt_(p)  # faster than torch.bernoulli

    def update(v: Any, w: Any, b: Any, c: Any, lr: float) -> None:
        h = torch.addmm(c, v, w).sigmoid_()
        v1 = draw(torch.addmm(b, draw(h), w.T).sigmoid_())
        h1 = torch.addmm(c, v1, w).sigmoid_()
        w.addmm_(v.T, h, alpha=lr / BATCH).addmm_(v1.T, h1, alpha=-lr / BATCH)
        b.add_((v - v1).mean(0), alpha=lr)
        c.add_((h - h1).mean(0), alpha=lr)

    def train() -> None:
        for _ in range(EPOCHS):
            for batch in torch.randperm(len(rows), device=where).split(BATCH):
                update(rows[batch], *theta, LR)

    def update_fingerprint() -> list[Any]:
        stiff = [SATURATE * p for p in theta]
        update(rows[:BATCH], *stiff, SATURATE)
        hidden = torch.addmm(theta[2], rows[:BATCH], theta[0]).sigmoid()
        return [hidden.cpu().numpy(), (stiff[0] - SATURATE * theta[0]).cpu().numpy()]

    def log_density(v: Any, a: Any, beta: float) -> Any:
        return v @ base.lerp(theta[1], beta) + torch.nn.functional.softplus(beta * a).sum(1)

    def transition(a: Any, w: Any, b: Any, beta: float) -> Any:
        h = draw((beta * a).sigmoid_())
        return draw(torch.addmm(base.lerp(b, beta), h, w.T, alpha=beta).sigmoid_())

    def anneal() -> Any:
        (w, b, c), v = theta, draw(base.sigmoid().repeat(BATCH, 1))
        log_weights = torch.zeros(BATCH, dtype=torch.float64, device=where)
        for before, after in itertools.pairwise(BETAS):
            a = torch.addmm(c, v, w)
            log_weights += log_density(v, a, after) - log_density(v, a, before)
            v = transition(a, w, b, after)
        return log_weights.logsumexp(0).item()

    def anneal_fingerprint() -> list[Any]:
        (w, b, c), v = theta, rows[:BATCH]
        a = torch.addmm(c, v, w)
        moved = transition(SATURATE * a, SATURATE * w, SATURATE * b, 0.5).sum(1)
        return [log_density(v, a, 0.5).cpu().numpy(), moved.cpu().numpy()]

    if work != "ais":
        return Step(train, update_fingerprint, STEPS)
    return Step(anneal, anneal_fingerprint, STEPS)


def with_scikit_learn(work: str, device: str) -> Step | None:
    if work == "ais" or device != "cpu":
        return None
    from sklearn.neural_network import BernoulliRBM

    rows, (w, b, c) = problem(work)
    rbm = BernoulliRBM(len(c), learning_rate=LR, batch_size=BATCH, random_state=0)
    rbm.components_, rbm.intercept_visible_, rbm.intercept_hidden_ = np.asfortranarray(w.T), b, c

    def train() -> None:  # `fit` would draw new weights at every call, which is not a step's cost
        for batch in np.split(rows, BATCHES) * EPOCHS:
            rbm.partial_fit(batch)

    rbm.h_samples_ = np.zeros((BATCH, len(c)), np.float32)
    return Step(train, lambda: [rbm.transform(rows[:BATCH])], STEPS)


def with_jax(work: str, device: str) -> Step | None:
    if work == "ais" or device != "cpu" or importlib.util.find_spec("jax") is None:
        return None
    import jax
    from jax.nn import sigmoid

    rows, parameters = problem(work)

    @jax.jit
    def update(theta: Any, key: Any, v: Any, lr: float) -> Any:
        (w, b, c), (key, up, down) = theta, jax.random.split(key, 3)
        h = sigmoid(v @ w + c)
        v1 = jax.random.bernoulli(down, sigmoid(jax.random.bernoulli(up, h) @ w.T + b)) * 1.0
        h1 = sigmoid(v1 @ w + c)
        changes = (v.T @ h - v1.T @ h1) / BATCH, (v - v1).mean(0), (h - h1).mean(0)
        return [p + lr * change for p, change in zip(theta, changes, strict=True)], key

    batches = jax.device_put(np.split(rows, BATCHES) * EPOCHS)
    state = [jax.device_put(parameters), jax.random.key(0)]

    def train() -> None:
        for batch in batches:
            state[:] = update(*state, batch, LR)
        jax.block_until_ready(state)

    def fingerprint() -> list[Any]:
        stiff = [SATURATE * p for p in parameters]
        change = update(stiff, state[1], batches[0], SATURATE)[0][0] - stiff[0]
        return [sigmoid(batches[0] @ parameters[0] + parameters[2]), change]

    return Step(train, fingerprint, STEPS)


def products_alone(work: str, device: str) -> Step | None:
    if device != "cpu":
        return None
    rows, (w, _, _) = problem(work)
    v, both = rows[:BATCH], rows[: 2 * BATCH]
    hidden = both @ w

    def run() -> None:
        (v @ w) @ w.T
        if work != "ais":
            v @ w
            both.T @ hidden

    return Step(run, list)


def build(work: str, library: str, device: str) -> Step | None:
    builders = {
        "minigrad": with_minigrad,
        "pytorch": with_pytorch,
        "scikit-learn": with_scikit_learn,
        "jax": with_jax,
        "products": products_alone,
    }
    return builders[library](work, device) if library in builders else None


WORKLOADS = {work: functools.partial(build, work) for work in SIZES}
