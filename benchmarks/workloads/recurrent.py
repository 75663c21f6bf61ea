"""RNN, GRU and LSTM: 88 inputs, 128 units, 100 steps, batch 32, forward and backward.

The loss is the sum of the outputs, each weighted by a fixed random number. Every weight and bias
gets its gradient, and the input gets none.
"""

import functools
import importlib.util
from typing import Any

import numpy as np

from workloads import Step, as_it_is, replayed

STEPS, BATCH, INPUTS, UNITS = 100, 32, 88, 128
GATES = {"rnn": 1, "gru": 3, "lstm": 4}


def problem(kind: str) -> tuple[dict[str, Any], Any, Any]:
    """A state dict, the input, and the weight of each output in the loss."""
    rng, rows = np.random.default_rng(0), GATES[kind] * UNITS
    shapes = {
        "weight_ih_l0": (rows, INPUTS),
        "weight_hh_l0": (rows, UNITS),
        "bias_ih_l0": (rows,),
        "bias_hh_l0": (rows,),
    }
    weights = {
        name: (rng.uniform(-1, 1, shape) * UNITS**-0.5).astype(np.float32)
        for name, shape in shapes.items()
    }
    x = rng.standard_normal((STEPS, BATCH, INPUTS), np.float32)
    return weights, x, rng.standard_normal((STEPS, BATCH, UNITS), np.float32) / STEPS


def eager_step(layer: Any, x: Any, mix: Any, to_numpy: Any, wrap: Any = as_it_is) -> Step:
    """minigrad's and PyTorch's steps are spelled alike."""

    def run() -> Any:
        layer.zero_grad()
        loss = (layer(x)[0] * mix).sum()
        loss.backward()
        return loss

    return Step(
        wrap(run), lambda: [to_numpy(run()), *(to_numpy(p.grad) for p in layer.parameters())]
    )


def with_minigrad(kind: str, device: str) -> Step:
    import minigrad as mg

    weights, x, mix = problem(kind)
    layer = getattr(mg.nn, kind.upper())(INPUTS, UNITS, device=device)
    layer.load_state_dict(weights)
    x, mix = mg.tensor(x, device=device), mg.tensor(mix, device=device)
    return eager_step(layer, x, mix, lambda value: value.numpy(), replayed)


def with_pytorch(kind: str, device: str) -> Step:
    import torch

    weights, x, mix = problem(kind)
    where = "cuda" if device == "gpu" else "cpu"
    layer = getattr(torch.nn, kind.upper())(INPUTS, UNITS, device=where)
    layer.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    x, mix = torch.tensor(x, device=where), torch.tensor(mix, device=where)
    return eager_step(layer, x, mix, lambda value: value.detach().cpu().numpy())


def with_jax(kind: str, device: str) -> Step | None:
    if device != "cpu" or importlib.util.find_spec("jax") is None:
        return None
    import jax
    import jax.numpy as jnp
    from jax.nn import sigmoid

    def loss(weights: list[Any], x: Any, mix: Any) -> Any:
        w_ih, w_hh, b_ih, b_hh = weights

        def step(state: Any, a_x: Any) -> Any:
            h, c = state
            a_h = h @ w_hh.T + b_hh
            if kind == "rnn":
                h = jnp.tanh(a_x + a_h)
            elif kind == "gru":
                r, z = jnp.split(sigmoid(a_x[:, :-UNITS] + a_h[:, :-UNITS]), 2, axis=1)
                h = z * h + (1 - z) * jnp.tanh(a_x[:, -UNITS:] + r * a_h[:, -UNITS:])
            else:
                i, f, g, o = jnp.split(a_x + a_h, 4, axis=1)
                c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
                h = sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        start = jnp.zeros((BATCH, UNITS))
        return (jax.lax.scan(step, (start, start), x @ w_ih.T + b_ih)[1] * mix).sum()

    weights, x, mix = problem(kind)
    arguments = jax.device_put((list(weights.values()), x, mix))
    compiled = jax.jit(jax.value_and_grad(loss))

    def run() -> Any:
        return jax.block_until_ready(compiled(*arguments))

    return Step(run, lambda: [np.asarray(value) for value in jax.tree.leaves(run())])


def products_alone(kind: str, device: str) -> Step | None:
    if device != "cpu":
        return None
    weights, x, mix = problem(kind)
    n_gates = GATES[kind]
    w_ih = weights["weight_ih_l0"].reshape(n_gates, INPUTS, UNITS)
    w_hh = weights["weight_hh_l0"].reshape(n_gates, UNITS, UNITS)
    x, h = x.reshape(-1, INPUTS), mix.reshape(-1, UNITS)
    gates = x @ w_ih
    by_step = gates.reshape(n_gates, STEPS, BATCH, UNITS)

    def run() -> None:
        np.matmul(x, w_ih, out=gates)
        for t in range(STEPS):
            mix[t] @ w_hh
            by_step[:, t] @ w_hh
        gates.swapaxes(1, 2) @ h
        gates.swapaxes(1, 2) @ x

    return Step(run, list)


def build(kind: str, library: str, device: str) -> Step | None:
    builders = {
        "minigrad": with_minigrad,
        "pytorch": with_pytorch,
        "jax": with_jax,
        "products": products_alone,
    }
    return builders[library](kind, device) if library in builders else None


WORKLOADS = {kind: functools.partial(build, kind) for kind in GATES}
