"""float16 gradients and updates, against closed forms and the same program in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import nn, optim

N = 3000  # past 2048, where adding 1 to a float16 changes nothing


def ones(like, *shape):
    return np.ones_like(mg.raw(like), shape=shape)


def total(x):
    return x.sum(dtype=np.float32)


def chain(b):
    """Each link passes on the gradient of all later links, and adds 1."""
    loss = 0
    for _ in range(N):
        b = b + 0
        loss = loss + total(b)
    return loss


def scan_by_writes(b):
    state, loss = b.copy(), 0
    for _ in range(N):
        loss = loss + total(state[0]) + total(state[1])
        state[0] = state[0] + 0
    return loss


# Each uses both entries of b N times.
USES = {
    "index": lambda b: b[np.arange(2 * N) % 2],
    "take": lambda b: np.take(b, np.arange(2 * N) % 2),
    "repeat": lambda b: np.repeat(b[None], N, axis=0),
    "tile": lambda b: np.tile(b, N),
    "pad": lambda b: np.pad(b, N - 1, mode="edge"),
    "stack": lambda b: np.stack([b] * N),
    "slices": lambda b: np.stack([b[:] for _ in range(N)]),
    "chain": chain,
    "writes": scan_by_writes,
    "cumsum": lambda b: np.cumsum(np.pad(b[None], ((0, N - 1), (0, 0))), axis=0),
    "einsum": lambda b: np.einsum("i,ji->ji", b, ones(b, N, 2)),
    "vmap": lambda b: mg.vmap(lambda row: row * b)(ones(b, N, 2)),
    "checkpoint": lambda b: mg.checkpoint(lambda b: np.tile(b, N))(b),
    "convolution bias": lambda b: nn.conv1d(ones(b, N, 1, 1), ones(b, 2, 1, 1), b),
    "convolution windows": lambda b: nn.conv1d(b[:, None, None], ones(b, 1, 1, N), padding=N - 1),
    "linear bias": lambda b: nn.functional_call(
        nn.Linear(1, 2, dtype=np.float16), {"bias": b}, ones(b, N, 1)
    ),
    "embedding": lambda b: nn.functional_call(
        nn.Embedding(2, 1, dtype=np.float16), {"weight": b[:, None]}, np.arange(2 * N) % 2
    ),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("use", USES)
def test_gradients_add_up_past_2048(use, create_graph):
    b = mg.tensor([0, 0], np.float16, requires_grad=True)
    (slope,) = mg.gradients(total(USES[use](b)), b, create_graph=create_graph)
    assert slope.dtype == np.float16
    assert slope.numpy().tolist() == [N, N]


def test_second_derivatives_add_up_past_2048(device):
    b = mg.tensor([1, 1], np.float16, requires_grad=True)
    (slope,) = mg.gradients(total(b[np.arange(2 * N) % 2] ** 2), b, create_graph=True)
    assert mg.gradients(total(slope), b)[0].numpy().tolist() == [2 * N, 2 * N]


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit])
def test_grad_accumulates_past_2048(wrap):
    b = mg.tensor([0, 0], np.float16, requires_grad=True)
    step = wrap(lambda: b.sum().backward())
    for _ in range(N):
        step()
    assert b.grad.numpy().tolist() == [N, N]


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_biases_get_the_gradient_of_a_large_batch(kind, device):
    layer, slopes = kind(1, 2, dtype=np.float16), []
    for batch in (1, 8192):
        out, _ = layer(np.ones((2, batch, 1)))
        slopes.append(mg.gradients(total(out), layer.bias_hh_l0)[0].numpy() / batch)
    assert_allclose(*slopes, rtol=0.01, atol=1e-4)


OPTIMIZERS = [
    (optim.SGD, {"lr": 1e-6, "momentum": 0.9}),
    (optim.Adam, {}),
    (optim.Adam, {"amsgrad": True}),
    (optim.AdamW, {"weight_decay": 0.1}),
    (optim.RMSprop, {"lr": 1e-3}),
    (optim.RMSprop, {"lr": 1e-3, "centered": True, "momentum": 0.5}),
]


@pytest.mark.parametrize("wrap", [lambda f: f, mg.jit])
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_optimisers_follow_float64(kind, options, wrap, device):
    def trained(dtype):
        p = nn.Parameter(mg.tensor([8] * 4, dtype))  # where float16 cannot take a step of 0.001
        slopes = mg.tensor([0, 2.0**-14, 1, 1000], dtype)  # whose squares leave float16's range
        optimizer = kind([p], **options)

        @wrap
        def step():
            optimizer.zero_grad()
            (p * slopes).sum().backward()
            optimizer.step()

        for _ in range(70):
            step()
        assert p.dtype == dtype
        return p.numpy()

    assert_allclose(trained(np.float16), trained(np.float64), rtol=2.0**-11)


def test_a_write_between_steps_replaces_the_master_copy(device):
    p = nn.Parameter(mg.tensor([1, 1], np.float16))
    optimizer = optim.SGD([p], lr=0.25)
    p.sum().backward()
    optimizer.step()
    p.edit()[0] = 5
    optimizer.step()
    assert p.numpy().tolist() == [4.75, 0.5]


def test_a_loaded_state_keeps_its_precision():
    p = nn.Parameter(np.ones(1, np.float16))
    first, second = optim.Adam([p]), optim.Adam([p])
    (p * 2.0**-10).sum().backward()
    first.step()
    second.load_state_dict(first.state_dict())
    assert_allclose(second.state_dict()["state"][0]["exp_avg_sq"], 1e-3 * 2.0**-20, rtol=1e-5)


@pytest.mark.parametrize("kind", [optim.Newton, optim.NaturalGradient])
def test_second_order_optimisers_refuse_float16(kind):
    p = nn.Parameter(np.ones(2, np.float16))
    with pytest.raises(TypeError, match="float16"):
        kind([p]).backward(lambda: (p * p).sum())


def test_constraints_and_penalties_do_not_overflow(device):
    w = nn.Parameter(mg.tensor([[30_000, 40_000]], np.float16))
    assert optim.l1_penalty(w).item() == 70_000
    assert_allclose(optim.l2_penalty(w).item(), 50_000**2, rtol=1e-6)
    w.grad = w.detach().copy()
    optim.clip_grad_norm_(w, 1e-3)
    assert_allclose(w.grad.numpy(), [[6e-4, 8e-4]], rtol=1e-3)
    optim.max_norm_(w, 5)
    assert_allclose(w.numpy(), [[3, 4]], rtol=1e-3)
