import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim

RNG = np.random.default_rng(0)
X = RNG.normal(size=(230, 25))
Y = X[:, :1] + RNG.normal(size=(230, 1))
T1, T2 = (X[:30], Y[:30]), (X[30:], Y[30:])


class Regression(nn.Module):
    def __init__(self, noise=0.1, penalty=0.01):
        self.noise = nn.GaussianNoise(mg.tensor(noise, np.float32, requires_grad=True))
        self.penalty = mg.tensor(penalty, np.float32, requires_grad=True)
        self.linear = nn.Linear(25, 1)

    def error(self, x, y):
        return nn.mse_loss(self.linear(self.noise(x)), y)

    def loss(self, x, y):
        return self.error(x, y) + self.penalty * optim.l2_penalty(self.linear.weight)

    def tuner(self, hyper_lr=0.02, kind=optim.Adam, **options):
        hyper = kind([self.noise.std, self.penalty], lr=hyper_lr)
        return optim.T1T2(
            self, optim.SGD(self.parameters(), 0.05), hyper, self.error, T2, **options
        )


def test_a_step_follows_the_hypergradient_and_the_ordinary_gradient(device):
    net = Regression()
    hyper = [net.noise.std, net.penalty]
    with (same_noise := mg.random.Replay()):
        slopes = mg.gradients(net.loss(*T1), [net.linear.weight])
    with same_noise:
        slopes += optim.t1t2_hypergradient(
            lambda: net.train().loss(*T1), lambda: net.eval().error(*T2), net.parameters(), hyper
        )
    tensors = [net.linear.weight, *hyper]
    moves = zip(tensors, slopes, (0.05, 1e-3, 1e-3), strict=True)
    expected = [t.numpy() - 0.5 * lr * g.numpy() for t, g, lr in moves]

    tuner = net.tuner(1e-3, optim.SGD, every=1, batch_size=200)
    tuner.lr_scale = 0.5
    with same_noise:
        tuner.backward(lambda: net.loss(*T1))
    tuner.step()
    for tensor, value in zip(tensors, expected, strict=True):
        np.testing.assert_allclose(tensor.numpy(), value, rtol=1e-5)
    assert net.noise.training


def test_hyperparameters_move_once_in_so_many_steps_and_keep_to_their_bounds():
    net, seen = Regression(), []
    tuner = net.tuner(1.0, every=3, bounds=(0.0078125, 0.125))
    optim.train(
        net, net.loss, tuner, T1, epochs=4, after_step=lambda: seen.append(net.penalty.item())
    )
    assert seen[0] == seen[1] == pytest.approx(0.01)
    assert seen[2] == seen[3] in (0.0078125, 0.125)


@pytest.mark.parametrize("start", [0.001, 2.0])
def test_too_little_and_too_much_regularisation_are_both_corrected(start):
    def held_out_error(penalty):
        w = np.linalg.solve(X[:30].T @ X[:30] / 30 + penalty * np.eye(25), X[:30].T @ Y[:30] / 30)
        return np.mean((T2[0] @ w - T2[1]) ** 2)

    net = Regression(noise=0.0, penalty=start)
    optim.train(net, net.loss, net.tuner(every=1, batch_size=200), T1, epochs=200)
    tuned = net.penalty.item() + net.noise.std.item() ** 2  # here, noise acts as a penalty σ²
    best = min(map(held_out_error, np.geomspace(0.001, 10, 50)))
    assert held_out_error(tuned) - best < (held_out_error(start) - best) / 2


def test_resume_is_bit_for_bit(tmp_path):
    def run(epochs, **options):
        mg.seed(0)
        net = Regression()
        optim.train(net, net.loss, net.tuner(every=3), T1, epochs=epochs, batch_size=8, **options)
        return net.state_dict()

    run(2, checkpoint=tmp_path / "run.npz")
    np.testing.assert_equal(run(5, checkpoint=tmp_path / "run.npz", resume=True), run(5))


def test_a_state_dict_carries_both_optimisers_and_the_count():
    net = Regression()
    tuner, fresh = net.tuner(every=2), net.tuner(hyper_lr=1.0, every=2)
    optim.train(net, net.loss, tuner, T1, epochs=3)
    fresh.load_state_dict(tuner.state_dict())
    assert (fresh.steps, fresh.optimizer.state[0]["step"]) == (3, 3)
    np.testing.assert_equal(fresh.hyper_optimizer.state_dict(), tuner.hyper_optimizer.state_dict())


def test_more_steps_make_no_more_transfers(transfers):
    counts = []
    for batch_size in (15, 3):
        net = Regression()
        tuner = net.tuner(every=2)
        transfers.reset()
        optim.train(net, net.loss, tuner, T1, epochs=1, batch_size=batch_size)
        counts.append(transfers.to_host)
    if transfers.counted:
        assert counts[0] == counts[1]


LOST = {
    "unused": lambda h, w: 0,
    "read as a number": lambda h, w: h.item() * np.sum(w**2),
    "a threshold": lambda h, w: np.sum((w > h) * w**2),
    "apart from the weights": lambda h, w: h**2,
}


@pytest.mark.parametrize("use", LOST)
def test_a_hyperparameter_that_gets_no_gradient_is_an_error(use):
    net, lost = Regression(), mg.tensor(0.1, np.float32, requires_grad=True)
    hyper = [net.penalty, lost]

    def loss(x, y):
        return net.loss(x, y) + LOST[use](lost, net.linear.weight)

    tuner = optim.T1T2(net, optim.SGD(net.parameters()), optim.SGD(hyper), net.error, T2, every=1)
    with pytest.raises(ValueError, match="hyperparameter 1 gets no gradient"):
        optim.train(net, loss, tuner, T1, epochs=1)
    with pytest.raises(ValueError, match="hyperparameter 1 gets no gradient"):
        optim.t1t2_hypergradient(lambda: loss(*T1), lambda: net.error(*T2), net.parameters(), hyper)


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="for logarithms"):
        Regression(penalty=-3).tuner()
    with pytest.raises(ValueError, match="every"):
        Regression().tuner(every=0)
    with pytest.raises(TypeError, match="first-order"):
        Regression().tuner(kind=optim.Newton)
    with pytest.raises(RuntimeError, match=r"optimizer\.backward"):
        Regression().tuner().step()
