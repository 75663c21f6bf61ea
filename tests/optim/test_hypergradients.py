import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim

RNG = np.random.default_rng(0)
X, Y, HELD_X, HELD_Y = (RNG.normal(size=shape) for shape in [(12, 3), 12, (7, 3), 7])
PENALTY = np.array([0.3, 0.1, 0.6])


class Ridge:
    """J = |Xw − y|²/2n + Σ λᵢwᵢ²/2, whose minimum and hypergradient have closed forms."""

    def __init__(self, solved):
        hessian = X.T @ X / len(X) + np.diag(PENALTY)
        best = np.linalg.solve(hessian, X.T @ Y / len(X))
        self.slope = HELD_X.T @ (HELD_X @ best - HELD_Y) / len(HELD_X)
        self.exact = -np.linalg.solve(hessian, self.slope) * best
        self.w = mg.tensor(best if solved else np.zeros(3), requires_grad=True)
        self.penalty = mg.tensor(PENALTY, requires_grad=True)
        self.arguments = self.training, self.validation, [self.w], [self.penalty]

    def training(self, step=None):
        return (nn.mse_loss(mg.tensor(X) @ self.w, Y) + np.sum(self.penalty * self.w**2)) / 2

    def validation(self):
        return nn.mse_loss(mg.tensor(HELD_X) @ self.w, HELD_Y) / 2


def test_implicit_matches_ridge_regression(device):
    ridge = Ridge(solved=True)
    (found,) = optim.implicit_hypergradient(*ridge.arguments)
    np.testing.assert_allclose(found.numpy(), ridge.exact, rtol=1e-8)


def test_unrolled_matches_ridge_regression_and_puts_the_weights_back(device):
    ridge = Ridge(solved=False)
    (found,) = optim.unrolled_hypergradient(*ridge.arguments, steps=60, lr=0.6, momentum=0.2)
    np.testing.assert_allclose(found.numpy(), ridge.exact, rtol=1e-6)
    assert not ridge.w.numpy().any()
    assert ridge.w.grad is ridge.penalty.grad is None


def test_t1t2_is_implicit_with_the_identity_for_a_hessian(device):
    ridge = Ridge(solved=True)
    (found,) = optim.t1t2_hypergradient(*ridge.arguments)
    np.testing.assert_allclose(found.numpy(), -ridge.slope * ridge.w.numpy())


def test_a_direct_effect_on_the_validation_loss_is_included():
    ridge = Ridge(solved=True)
    arguments = list(ridge.arguments)
    arguments[1] = lambda: ridge.validation() + 2 * ridge.penalty.sum()
    (implicit,) = optim.implicit_hypergradient(*arguments)
    (unrolled,) = optim.unrolled_hypergradient(*arguments, steps=60, lr=0.6, momentum=0.2)
    np.testing.assert_allclose([implicit.numpy(), unrolled.numpy()], [ridge.exact + 2] * 2)


def test_implicit_refuses_weights_that_are_not_at_a_minimum():
    w, scale = mg.tensor([1.0], requires_grad=True), mg.tensor(1.0, requires_grad=True)
    arguments = lambda: -scale * np.sum(w**2), w.sum, [w], [scale]
    with pytest.raises(ValueError, match="raise damping"):
        optim.implicit_hypergradient(*arguments)
    assert optim.implicit_hypergradient(*arguments, damping=6)[0].item() == pytest.approx(0.5)


def quadratic(curvatures, dtype=np.float64, scale=1.0):
    """J = Σ cᵢwᵢ²/2 − λ·Σw and L = scale·Σw, at the minimum for λ = 1. So dL/dλ = scale·Σ 1/cᵢ."""
    c = mg.tensor(curvatures, dtype)
    w, pull = (mg.tensor(x, dtype, requires_grad=True) for x in (1 / curvatures, 1.0))
    return lambda: np.sum(c * w**2) / 2 - pull * w.sum(), lambda: scale * w.sum(), [w], [pull]


def test_an_unconverged_solve_is_an_error_and_more_iterations_mend_it(device):
    curvatures = np.geomspace(1, 1e-4, 20)
    with pytest.raises(ValueError, match=r"not converged in 10 iterations.*Raise iterations"):
        optim.implicit_hypergradient(*quadratic(curvatures), iterations=10)
    (found,) = optim.implicit_hypergradient(*quadratic(curvatures))
    assert found.item() == pytest.approx(np.sum(1 / curvatures), rel=1e-6)


def test_a_solve_that_rounding_has_spoiled_is_an_error():
    """The solver's own residual falls below the tolerance here, though the true one does not."""
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
    root = mg.tensor(turn * [1, 0.1, 0.01, 0.001], np.float32)
    w, pull = mg.tensor(np.zeros(4, np.float32), requires_grad=True), mg.tensor(np.float32(0))
    pull.requires_grad = True
    with pytest.raises(ValueError, match="use float64"):
        optim.implicit_hypergradient(
            lambda: np.sum((w @ root) ** 2) - pull * w.sum(), w.sum, [w], [pull], iterations=1000
        )


@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_implicit_holds_at_any_scale_of_the_validation_loss(scale):
    (found,) = optim.implicit_hypergradient(*quadratic(np.array([1, 2.0]), np.float32, scale))
    np.testing.assert_allclose(found.item(), 1.5 * scale, rtol=1e-5)


def test_a_nan_is_no_answer():
    with pytest.raises(ValueError, match="residual is nan"):
        optim.implicit_hypergradient(*quadratic(np.ones(2), scale=np.nan))


class Noisy:
    """`values` are the noise on two layers, the L2 penalty, the learning rate and momentum."""

    def __init__(self, values):
        mg.seed(0)
        self.hyper = [mg.tensor(value, requires_grad=True) for value in values]
        self.net = nn.Sequential(
            nn.GaussianNoise(self.hyper[0]),
            nn.Linear(3, 4),
            nn.GaussianNoise(self.hyper[1]),
            nn.Tanh(),
            nn.Linear(4, 2),
        ).to(dtype=np.float64)
        self.arguments = self.training, self.validation, self.net.parameters(), self.hyper

    def training(self, step=0):
        rows = slice(step % 2, None, 2)
        fit = nn.cross_entropy(self.net.train()(X[rows]), Y[rows] > 0)
        return fit + self.hyper[2] * optim.l2_penalty(self.net[1].weight)

    def validation(self):
        return nn.cross_entropy(self.net.eval()(HELD_X), HELD_Y > 0)


def finite_differences(values, steps, which, h=1e-5):
    def after_training(values):
        noisy = Noisy(values)  # reseeded, so the noise is the same each time
        optimizer = optim.SGD(noisy.net.parameters(), lr=values[3], momentum=values[4])
        for step in range(steps):
            optimizer.zero_grad()
            noisy.training(step).backward()
            optimizer.step()
        return noisy.validation().item()

    changes = h * np.eye(5)[:which]
    return (
        np.array([after_training(values + d) - after_training(values - d) for d in changes]) / 2 / h
    )


def test_t1t2_matches_finite_differences_through_one_step_with_the_same_noise():
    # Eq. 3.57 takes the validation gradient before the step, so it is exact as lr goes to 0.
    values = np.array([0.3, 0.5, 0.01, 1e-5, 0])
    *arguments, hyper = Noisy(values).arguments
    found = [g.item() for g in optim.t1t2_hypergradient(*arguments, hyper[:3])]
    expected = finite_differences(values, steps=1, which=3, h=1e-3) / values[3]
    np.testing.assert_allclose(found, expected, rtol=2e-4)


@pytest.mark.parametrize(("steps", "snapshots"), [(1, 0), (9, 0), (9, 1), (9, 2), (9, 50)])
def test_unrolled_matches_finite_differences_of_noisy_training(steps, snapshots):
    values = np.array([0.3, 0.5, 0.01, 0.2, 0.7])
    noisy = Noisy(values)
    settings = {"lr": noisy.hyper[3], "momentum": noisy.hyper[4], "snapshots": snapshots}
    found = optim.unrolled_hypergradient(*noisy.arguments, steps=steps, **settings)
    expected = finite_differences(values, steps, which=5)
    np.testing.assert_allclose([g.item() for g in found], expected, rtol=1e-6, atol=1e-10)


def test_unrolled_memory_does_not_grow_with_the_steps_and_few_are_repeated():
    w, penalty = mg.tensor(np.ones(20_000), requires_grad=True), mg.tensor(0.1, requires_grad=True)
    peaks, calls = [], []

    def training(step):
        calls.append(step)
        return penalty * (w @ w)

    for steps in (7, 35):
        calls.clear()
        tracemalloc.start()
        optim.unrolled_hypergradient(
            training, w.sum, [w], [penalty], steps=steps, lr=0.1, snapshots=3
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
    assert len(calls) <= (3 + 1) * 35  # C(4 + 3, 3) = 35 steps need three plain runs at most


def test_unrolled_puts_the_weights_back_after_an_error():
    ridge = Ridge(solved=False)
    with pytest.raises(ZeroDivisionError):
        optim.unrolled_hypergradient(
            lambda step: ridge.training() * (1 / (3 - step)), *ridge.arguments[1:], steps=5, lr=0.1
        )
    assert not ridge.w.numpy().any()


def test_roles_are_checked():
    training, validation, weights, hyper = Ridge(solved=True).arguments
    with pytest.raises(ValueError, match="also among the weights"):
        optim.t1t2_hypergradient(training, validation, weights + hyper, hyper)
    with pytest.raises(ValueError, match="requires_grad"):
        optim.t1t2_hypergradient(training, validation, weights, [mg.tensor(0.1)])
    with pytest.raises(TypeError, match="lists of tensors"):
        optim.t1t2_hypergradient(training, validation, weights, hyper[0])
