import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.arrays import devices
from minigrad.optim.optimizer import flatten, unflatten
from minigrad.optim.second_order import conjugate_gradients

RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(6, 2)), np.array([0, 1, 2, 0, 1, 1])


def small_net():
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 3)).to(dtype=np.float64)


def as_matrix(product, net):
    first = next(net.parameters())
    identity = devices.asarray(np.eye(sum(p.size for p in net.parameters())), first.device)
    return np.stack([devices.asarray(product(row), "cpu") for row in identity])


def gradient(loss, net):
    return flatten(g.numpy() for g in mg.gradients(loss, list(net.parameters())))


def test_hessian_product_matches_finite_differences_of_the_gradient(device):
    net = small_net()

    def gradient_at(change):
        params = list(net.parameters())
        saved = net.state_dict()
        moved = [p.numpy() + d for p, d in zip(params, unflatten(change, params), strict=True)]
        net.load_state_dict(dict(zip(saved, moved, strict=True)))
        result = gradient(nn.cross_entropy(net(X), LABELS), net)
        net.load_state_dict(saved)
        return result

    explicit = [(gradient_at(h) - gradient_at(-h)) / 2e-6 for h in 1e-6 * np.eye(21)]
    product = optim.hessian_product(nn.cross_entropy(net(X), LABELS), net.parameters())
    np.testing.assert_allclose(as_matrix(product, net), explicit, atol=1e-8)
    assert all(p.grad is None for p in net.parameters())


def test_fisher_product_is_the_expectation_over_the_models_own_labels(device):
    net, explicit = small_net(), 0
    for row in X:
        for label, p in enumerate(mg.softmax(net(row)).numpy()):
            score = gradient(mg.log_softmax(net(row))[label], net)
            explicit = explicit + p * np.outer(score, score) / len(X)
    logits = net(X)
    loss = nn.cross_entropy(logits, LABELS) + optim.l2_penalty(net.parameters())
    product = optim.fisher_product(loss, logits, net.parameters())
    np.testing.assert_allclose(as_matrix(product, net), explicit, atol=1e-12)


def test_fisher_of_a_gaussian_model_is_the_square_of_the_jacobian():
    net = small_net()
    jacobian = np.array([gradient(net(X).reshape(-1)[i], net) for i in range(18)])
    means = net(X)
    product = optim.fisher_product(np.sum((means - 5) ** 2) / 2, means, net.parameters())
    np.testing.assert_allclose(as_matrix(product, net), jacobian.T @ jacobian, atol=1e-12)


def test_conjugate_gradients_solve_a_damped_system_and_then_stop():
    root, b, calls = RNG.normal(size=(8, 8)), RNG.normal(size=8), []
    matrix = root @ root.T
    x, convex = conjugate_gradients(lambda v: calls.append(1) or matrix @ v, b, 0.5, 100, 1e-10)
    np.testing.assert_allclose(x, np.linalg.solve(matrix + 0.5 * np.eye(8), b), atol=1e-9)
    assert convex
    assert len(calls) <= 12


@pytest.mark.parametrize("diagonal", [[-1.0, -2.0], [4.0, -1.0], [0.0, 0.0]])
def test_conjugate_gradients_go_downhill_without_positive_curvature(device, diagonal):
    b, on_device = devices.asarray([1.0, 1.0]), devices.asarray(diagonal)
    x, convex = conjugate_gradients(lambda v: on_device * v, b, 0.0, 10, 1e-6)
    x = devices.asarray(x, "cpu")
    assert not convex
    assert x @ (diagonal * x) / 2 - x.sum() < 0
    assert (x > 0).all()  # the exact solution climbs along a negative direction


def test_conjugate_gradients_give_zero_for_zero(device):
    x, _ = conjugate_gradients(lambda v: 2 * v, devices.asarray(np.zeros(3)), 0.0, 5, 1e-6)
    assert not devices.asarray(x, "cpu").any()
