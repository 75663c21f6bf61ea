"""A checkpointed function against the same function without the checkpoint."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn

X = np.array([0.5, -1.0, 2.0])


def unchanged(f):
    return f


def train_twice(wrap):
    """Two forward passes, then one backward pass, through noise and batch normalisation."""
    mg.seed(0)
    net = nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.GaussianNoise(0.3), nn.Linear(8, 3)
    )
    x = mg.random.normal((5, 3))
    np.sum(wrap(net)(wrap(net)(x)) ** 2).backward()
    return [p.grad.numpy() for p in net.parameters()] + list(net.state_dict().values())


@pytest.mark.parametrize("wrap", [mg.checkpoint, lambda f: mg.checkpoint(mg.checkpoint(f))])
def test_gradients_statistics_and_later_noise_are_the_same(wrap):
    expected = [*train_twice(unchanged), mg.random.normal(3).numpy()]
    found = [*train_twice(wrap), mg.random.normal(3).numpy()]
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, rtol=1e-5, atol=1e-5)


def test_the_backward_pass_sees_the_same_noise(device):
    x = mg.tensor(np.ones(50), requires_grad=True)
    y = mg.checkpoint(nn.Dropout(0.5))(x)
    y.sum().backward()
    assert_array_equal(x.grad.numpy(), y.numpy())


def test_no_value_is_read_back_from_the_gpu(transfers):
    x = mg.tensor(X, requires_grad=True)
    mg.checkpoint(lambda x: np.tanh(x) * mg.random.normal(3))(x).sum().backward()
    if transfers.counted:
        assert transfers.to_host == 0


def tangled(wrap):
    def f(x, w):
        h = np.sin(w)  # both h and w are closed over, and one comes from the other

        def inner(x, again, *, scale):
            y = np.tanh(x * h) * w * again
            return {"y": y, "same": y, "total": scale * y.sum(), "h": h, "x": x, "count": 3}

        out = wrap(inner)(x * w, h, scale=2.0)
        assert out["count"] == 3
        return out["y"] * out["total"] + out["same"] * out["h"] + out["x"]

    return f


@pytest.mark.parametrize("wrap", [mg.checkpoint, lambda f: mg.checkpoint(mg.checkpoint(f))])
def test_closures_several_outputs_and_higher_orders(wrap):
    assert mg.gradcheck(tangled(wrap), X, X + 0.2, order=3)
    assert_allclose(mg.hessian(tangled(wrap), 1)(X, X), mg.hessian(tangled(unchanged), 1)(X, X))


def test_a_transform_inside_a_checkpoint():
    assert mg.gradcheck(mg.checkpoint(lambda x: mg.grad(lambda y: np.sin(x @ y))(X)), X)


def test_state_that_the_function_reads_and_writes_is_rewound():
    calls = mg.tensor([0.0, 0.0])

    def f(x):
        calls[0:1].edit()[...] += 1
        return x * calls[0].item()

    x = mg.tensor(1.0, requires_grad=True)
    (mg.checkpoint(f)(x) + mg.checkpoint(f)(x)).backward()
    assert (x.grad.item(), calls.tolist()) == (1 + 2, [2, 0])


def test_the_nan_guard_crosses_the_boundary_both_ways():
    x = np.array([-2.0, 4.0])
    with np.errstate(invalid="ignore"):
        outside = mg.grad(lambda x: np.where(x > 0, mg.checkpoint(np.sqrt)(x), 0).sum())(x)
        inside = mg.grad(lambda x: mg.checkpoint(lambda y: y[1])(np.sqrt(x)))(x)
    assert outside.tolist() == inside.tolist() == [0, 0.25]


def test_a_function_that_does_not_repeat_itself_is_an_error():
    x, rng = mg.tensor(X, requires_grad=True), np.random.default_rng(0)
    with pytest.raises(RuntimeError, match="computed something else"):
        mg.checkpoint(lambda x: x * rng.random(3))(x).sum().backward()
    h = x * 1
    y = mg.checkpoint(lambda: h * h)()
    h = x * 1
    with pytest.raises(RuntimeError, match="computed something else"):
        y.sum().backward()


def test_later_writes_are_harmless_or_an_error():
    x, array, constant = mg.tensor(X, requires_grad=True), X.copy(), mg.tensor(X)
    y = mg.checkpoint(np.multiply)(x, array)
    array[:] = 0
    y.sum().backward()
    assert_array_equal(x.grad.numpy(), X)
    for changed in (x, constant):
        y = mg.checkpoint(lambda c: x * c)(constant)
        changed.edit()[0] = 7
        with pytest.raises(RuntimeError, match="changed in place"):
            y.sum().backward()


def test_without_a_gradient_it_is_a_plain_call():
    assert_array_equal(mg.checkpoint(np.sin)(X), np.sin(X), strict=True)
    with mg.no_grad():
        assert not mg.checkpoint(np.sin)(mg.tensor(X, requires_grad=True)).requires_grad


def test_memory_is_saved():
    def peak(wrap):
        def ten_steps(h):
            for _ in range(10):
                h = np.tanh(h)
            return h

        h = mg.tensor(np.ones(10_000), requires_grad=True)
        tracemalloc.start()
        try:
            for _ in range(10):
                h = wrap(ten_steps)(h)
            h.sum().backward()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(mg.checkpoint) < 0.3 * peak(unchanged)  # about 10 + 10 arrays in place of 100


def test_a_dropped_checkpoint_needs_no_garbage_collector():
    gc.disable()
    try:
        h = mg.tensor(X, requires_grad=True) * 2
        y, array = mg.checkpoint(np.sin)(h), weakref.ref(h.data)
        del h, y
        assert array() is None
    finally:
        gc.enable()
