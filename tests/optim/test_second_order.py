import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from minigrad import data, nn, optim

KINDS = [optim.Newton, optim.NaturalGradient]


def descend(optimizer, loss, steps):
    values = []
    for _ in range(steps):
        optimizer.zero_grad()
        values.append(optimizer.backward(loss).item())
        optimizer.step()
    return values


def classifier(kind, width=12, n_inputs=64, **settings):
    layers = nn.Linear(n_inputs, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, 10)
    net = nn.Sequential(*layers)

    def loss(x, labels):
        logits = net(x)
        value = nn.cross_entropy(logits, labels)
        return (value, logits) if kind is optim.NaturalGradient else value

    return net, loss, kind(net.parameters(), **settings)


@pytest.mark.parametrize("kind", KINDS)
def test_least_squares_is_solved_in_one_step(device, kind):
    rng = np.random.default_rng(0)
    design, target = rng.normal(size=(9, 4)) * [1, 10, 0.1, 3], rng.normal(size=9)
    w = mg.tensor(np.ones(4), requires_grad=True)

    def loss():
        means = mg.tensor(design) @ w
        value = nn.mse_loss(means, target)
        return (value, means) if kind is optim.NaturalGradient else value

    descend(kind([w], damping=0, tolerance=1e-12), loss, 1)
    np.testing.assert_allclose(w.numpy(), np.linalg.lstsq(design, target)[0], atol=1e-9)


def test_damping_and_learning_rate_enter_as_in_the_formula():
    w, curvatures = mg.tensor([1.0, 1.0], requires_grad=True), np.array([1.0, 9.0])
    optimizer = optim.Newton([w], lr=0.5, damping=3)
    optimizer.lr_scale = 0.5
    descend(optimizer, lambda: np.sum(curvatures * w**2) / 2, 1)
    np.testing.assert_allclose(w.numpy(), 1 - 0.25 * curvatures / (curvatures + 3))


@pytest.mark.parametrize("start", [[1.0, 0.01], [0.0, 0.01]])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_newton_leaves_a_saddle_that_the_plain_method_would_jump_to(start, scale):
    w = mg.tensor(start, requires_grad=True)
    values = descend(
        optim.Newton([w], damping=0), lambda: scale * (w[0] ** 2 + (w[1] ** 2 - 1) ** 2), 25
    )
    np.testing.assert_allclose(w.numpy(), [0, 1], atol=1e-6)
    assert (np.diff(values) <= 0).all()


def test_natural_gradient_copes_with_a_loss_that_is_concave_in_the_outputs():
    w = mg.tensor([0.1], requires_grad=True)

    def loss():
        outputs = 2 * w
        return np.cos(outputs).sum(), outputs

    descend(optim.NaturalGradient([w], damping=0), loss, 20)
    assert loss()[0].item() == pytest.approx(-1)


def test_newton_crosses_rosenbrocks_valley():
    w = mg.tensor([-1.2, 1.0], requires_grad=True)
    descend(
        optim.Newton([w], damping=0), lambda: (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2, 50
    )
    np.testing.assert_allclose(w.numpy(), 1, atol=1e-6)


def test_a_step_into_nan_is_undone_and_training_recovers(device):
    w = mg.tensor(5.0, requires_grad=True)  # Newton's step from 5 lands on −15
    values = descend(optim.Newton([w], damping=0), lambda: w - np.log(w), 20)
    assert values[1] == values[0]
    assert w.item() == pytest.approx(1)


def test_a_step_is_judged_with_the_noise_of_its_gradient():
    w, draws = mg.tensor(1.0, requires_grad=True), []

    def loss():
        draws.append(mg.random.normal(()).item())
        return (w - draws[-1]) ** 2

    descend(optim.Newton([w]), loss, 2)
    assert draws[0] == draws[1] != draws[2] == draws[3]


@pytest.mark.parametrize("kind", KINDS)
def test_a_classifier_learns_in_the_shared_loop_and_resumes_bit_for_bit(kind, tmp_path):
    images, labels = data.digits()

    def run(epochs, **options):
        mg.seed(0)
        net, loss, optimizer = classifier(kind, damping=0.01, iterations=5)
        net[0].bias.requires_grad = False
        rows = images[:400], labels[:400]
        history = optim.train(net, loss, optimizer, rows, epochs=epochs, batch_size=150, **options)
        return net.state_dict(), history

    unbroken = run(8)
    assert unbroken[1][-1]["loss"] < 0.5
    run(3, checkpoint=tmp_path / "run.npz")
    np.testing.assert_equal(run(8, checkpoint=tmp_path / "run.npz", resume=True), unbroken)


@pytest.mark.parametrize("kind", KINDS)
def test_a_million_weights_take_memory_in_proportion(kind):
    net, loss, optimizer = classifier(kind, width=1000, n_inputs=1000, iterations=3)
    x, labels = mg.random.normal((20, 1000)), np.arange(20) % 10
    tracemalloc.start()
    values = descend(optimizer, lambda: loss(x, labels), 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert values[-1] < values[0] / 2
    assert peak < 25 * sum(p.data.nbytes for p in net.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_more_steps_make_no_more_transfers(transfers, kind):
    images, labels = data.digits()
    counts = []
    for batch_size in (30, 10):
        net, loss, optimizer = classifier(kind, iterations=2)
        transfers.reset()
        optim.train(
            net, loss, optimizer, (images[:30], labels[:30]), epochs=1, batch_size=batch_size
        )
        counts.append(transfers.to_host)
    if transfers.counted:
        assert counts[0] == counts[1]


def test_misuse_is_explained():
    w = mg.tensor([1.0], requires_grad=True)
    with pytest.raises(RuntimeError, match=r"optimizer\.backward"):
        optim.Newton([w]).step()
    with pytest.raises(TypeError, match=r"return \(loss, logits\)"):
        optim.NaturalGradient([w]).backward(w.sum)
    with pytest.raises(TypeError, match="must return a tensor"):
        optim.Newton([w]).backward(lambda: (w.sum(), w))
    with pytest.raises(RuntimeError, match="no graph"):
        optim.Newton([w]).backward(w.detach().sum)
    with pytest.raises(ValueError, match="damping"):
        optim.Newton([w], damping=-1)
    with pytest.raises(ValueError, match="iterations"):
        optim.Newton([w], iterations=0)
    with pytest.raises(ValueError, match="one group"):
        optim.Newton([{"params": [w]}, {"params": [mg.tensor(1.0, requires_grad=True)]}])
