"""One Adam step of a 392-200-200-392 SFNN: straight-through, M = 20 samples, a batch of 100."""

import itertools
import math
from unittest import mock

import numpy as np

from workloads import Step, as_it_is, replayed

SIZES, SAMPLES, BATCH, BATCHES = [392, 200, 200, 392], 20, 100, 20


def problem():
    """Weights and biases in order, batches of (upper, lower), and noise for the fingerprint."""
    rng, params = np.random.default_rng(0), []
    for n_in, n_out in itertools.pairwise(SIZES):
        params += [rng.uniform(-0.1, 0.1, s).astype(np.float32) for s in ((n_out, n_in), n_out)]
    batches = (rng.random((BATCHES, 2, BATCH, 392)) < 0.15).astype(np.float32)
    return params, batches, rng.random((2, SAMPLES, BATCH, 200), np.float32)


def eager_step(loss, optimizer, batches, fingerprint, wrap=as_it_is):
    stream = itertools.cycle(batches)

    @wrap
    def step(*batch):
        optimizer.zero_grad()
        loss(*batch).backward()
        optimizer.step()

    return Step(lambda: step(*next(stream)), fingerprint)


def with_minigrad(params, batches, noise, device):
    import minigrad as mg
    from minigrad import models, optim

    net = models.SFNN(SIZES, n_samples=SAMPLES, seed=0)
    net.layers.load_state_dict(dict(zip(net.layers.state_dict(), params, strict=True)))
    batches = [[mg.tensor(half) for half in batch] for batch in batches]

    def fingerprint():
        with mock.patch.object(net.rng, "uniform", side_effect=list(mg.raw(mg.tensor(noise)))):
            value = net.loss(*batches[0])
        return [t.numpy() for t in [value, *mg.gradients(value, net.parameters())]]

    return eager_step(net.loss, optim.Adam(net.parameters()), batches, fingerprint, replayed)


def with_pytorch(params, batches, noise, device):
    import torch
    from torch.nn import functional

    where = "cuda" if device == "gpu" else "cpu"
    params = [torch.tensor(p, device=where, requires_grad=True) for p in params]
    batches, input_mean = torch.tensor(batches, device=where), torch.zeros(392, device=where)

    class StraightThrough(torch.autograd.Function):  # faster than p + (h − p).detach()
        @staticmethod
        def forward(context, p, u):
            return u.lt_(p)

        @staticmethod
        def backward(context, g):
            return g, None

    def loss(x, y, uniform=lambda: torch.rand(SAMPLES, BATCH, 200, device=where)):
        h = x - input_mean
        for weight, bias in (params[:2], params[2:4]):
            p = functional.linear(h, weight, bias).sigmoid()
            h = StraightThrough.apply(p.expand(SAMPLES, -1, -1), uniform()) - 0.5
        a = functional.linear(h, *params[4:])
        nll = functional.binary_cross_entropy_with_logits(a, y.expand_as(a), reduction="none")
        return math.log(SAMPLES) - (-nll.sum(-1)).logsumexp(0).mean()

    def fingerprint():
        value = loss(*batches[0], iter(torch.tensor(u, device=where) for u in noise).__next__)
        return [t.detach().cpu().numpy() for t in [value, *torch.autograd.grad(value, params)]]

    return eager_step(loss, torch.optim.Adam(params, fused=True), batches, fingerprint)


def products(params, batches, noise, device):
    """The first layer on one copy of the batch, with no input gradient; the others on M copies."""
    first, second, third = params[::2]
    x, h = batches[0, 0], noise[0].reshape(-1, 200)
    a = np.tile(x, (SAMPLES, 1))
    pairs = [(x, first.T), (h[:BATCH].T, x)]
    pairs += [(h, second.T), (h, second), (h.T, h.copy()), (h, third.T), (a, third), (a.T, h)]
    jobs = [(left, right, left @ right) for left, right in pairs]
    return Step(lambda: [np.matmul(*job) for job in jobs], list)


def build(library, device):
    version = {"minigrad": with_minigrad, "pytorch": with_pytorch, "products": products}.get(
        library
    )
    return version and version(*problem(), device)


WORKLOADS = {"sfnn": build}
