import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import minigrad as mg
from minigrad import nn

X = np.array([[1.0, 2.0], [-1.0, 0.5], [0.0, 3.0]])
W = np.array([[0.5, -1.0], [2.0, 0.25]])


def tied():
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Tanh(), nn.Linear(2, 2)).to(np.float64)
    net[2].weight = net[0].weight
    return net


@pytest.mark.parametrize("name", ["0.weight", "2.weight"])
def test_a_tied_weight_is_replaced_everywhere_and_differentiable_twice(name):
    net = tied()

    def call(w):
        return nn.functional_call(net, {name: w}, X)

    assert_allclose(call(W).numpy(), np.tanh(X @ W.T) @ W.T + net[2].bias.numpy())
    mg.gradcheck(call, W)
    mg.gradcheck(mg.grad(lambda w: (call(w) ** 2).sum()), W)


def test_backward_reaches_the_given_tensor_and_the_other_parameters(device):
    net, w = tied(), mg.tensor(W, requires_grad=True)
    nn.functional_call(net, {"0.weight": w}, (X,)).sum().backward()
    assert w.grad is not None and net[0].weight.grad is None
    assert_allclose(net[2].bias.grad.numpy(), [3, 3])


def test_the_module_stays_as_it_was_even_on_error():
    net = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
    before, weight = net.state_dict(), net[1].weight
    nn.functional_call(net, {"1.weight": W}, X)
    with pytest.raises(ValueError, match="expects shape"):
        nn.functional_call(net, {"1.weight": W}, np.ones((3, 5)))
    assert_equal(net.state_dict(), before)
    assert net[1].weight is weight
    mean = mg.zeros(2)
    nn.functional_call(net, {"0.running_mean": mean}, X)
    assert_allclose(mean.numpy(), 0.1 * X.mean(axis=0), rtol=1e-6)


def test_threads_share_a_module():
    both_inside = threading.Barrier(2, timeout=10)

    class Waiting(nn.Linear):
        def forward(self, x):
            both_inside.wait()
            return super().forward(x)

    net = Waiting(1, 1, bias=False)
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda w: nn.functional_call(net, {"weight": [[w]]}, [1]).item(), [2, 3])
        assert list(results) == [2, 3]


def test_every_way_that_a_module_reaches_its_weight_is_redirected():
    class Indirect(nn.Module):
        def __init__(self):
            self.layer = layer = nn.Linear(1, 1, bias=False)
            self._ways = [
                layer,
                layer.forward,
                lambda x: self.layer(x),
                lambda x, weight=layer.weight: weight * x,
                partial(np.multiply, layer.weight),
                lambda x: next(self.parameters()) * x,
            ]

        def forward(self, x):
            return sum(way(x).sum() for way in self._ways)

    def call(w):
        return nn.functional_call(Indirect(), {"layer.weight": w}, np.full(1, 2.0))

    assert mg.grad(call)(np.ones((1, 1))).item() == 12


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"0.wieght": W}, "no parameter or buffer '0.wieght'"),
        ({"0.weight": W[0]}, r"0.weight has shape \(2, 2\)"),
        ({"0.weight": W, "2.weight": 2 * W}, "are tied"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tensors, message):
    with pytest.raises(ValueError, match=message):
        nn.functional_call(tied(), tensors, X)


def test_an_ensemble_of_weights_runs_as_one_batch():
    net, weights = tied().requires_grad_(False), np.stack([W, -2 * W])
    slope = mg.grad(lambda w: (nn.functional_call(net, {"0.weight": w}, X) ** 2).sum())
    assert_allclose(mg.vmap(slope)(weights), [slope(w) for w in weights])
