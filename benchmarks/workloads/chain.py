"""300 elementwise ops on 16 values, forward and backward: the cost of the bookkeeping alone."""

import numpy as np

from workloads import Step, replayed

START = np.linspace(-1, 1, 16, dtype=np.float32)


def chain(x, tanh):
    for _ in range(100):
        x = tanh(x * 1.01 + 0.001)
    return x.sum()


def build(library, device):
    if library == "minigrad":
        import minigrad as mg

        x = mg.tensor(START, requires_grad=True)

        @replayed
        def run():
            x.grad = None
            chain(x, np.tanh).backward()
            return x.grad

        return Step(run, lambda: [run().numpy()])

    if library == "pytorch":
        import torch

        x = torch.tensor(START, requires_grad=True, device="cuda" if device == "gpu" else "cpu")

        def run():
            x.grad = None
            chain(x, torch.tanh).backward()
            return x.grad

        return Step(run, lambda: [run().cpu().numpy()])

    if library == "jax":
        import jax

        x = jax.numpy.asarray(START)
        gradient = jax.jit(jax.grad(lambda x: chain(x, jax.numpy.tanh)))
        return Step(lambda: gradient(x).block_until_ready(), lambda: [np.asarray(gradient(x))])

    if library == "autograd" and device == "cpu":
        import autograd

        gradient = autograd.grad(lambda x: chain(x, autograd.numpy.tanh))
        return Step(lambda: gradient(START), lambda: [gradient(START)])
    return None


WORKLOADS = {"chain": build}
