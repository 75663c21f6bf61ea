import pickle

import numpy as np
import pytest

import minigrad as mg
from minigrad import data, nn, optim
from minigrad.models import TransformedMLP

IMAGES, LABELS = (array[:300] for array in data.digits())
SIZES = [64, 12, 9, 10]


def scrambled(**options):
    """A deep network in which every shortcut matters."""
    net = TransformedMLP([5, 4, 6, 3, 2], seed=0, dtype=np.float64, **options)
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.5)
    return net


@pytest.mark.parametrize("rescale", [False, True])
def test_a_transformation_leaves_the_outputs_unchanged(device, rescale):
    net, rng = scrambled(rescale=rescale), np.random.default_rng(0)
    elsewhere = 3 * rng.normal(size=(20, 5))
    before = net(elsewhere).numpy()
    for shift in (1, -2):  # the second starts from α, β and γ that are not trivial
        weights = net.state_dict()
        net.reparametrize(rng.normal(size=(50, 5)) + shift)
        np.testing.assert_allclose(net(elsewhere).numpy(), before, atol=1e-11)
        assert not np.allclose(net.state_dict()["layers.3.3.weight"], weights["layers.3.3.weight"])


@pytest.mark.parametrize("rescale", [False, True])
def test_units_get_zero_mean_output_and_slope(rescale):
    net, rows = scrambled(rescale=rescale), np.random.default_rng(0).normal(size=(50, 5)) + 1
    net.reparametrize(rows)
    np.testing.assert_allclose(net.input_mean.numpy(), rows.mean(axis=0))
    for unit, a in zip(net.units, net._preactivations(mg.tensor(rows)), strict=False):
        output = unit(a).numpy()
        slope = (unit(a + 1e-6) - unit(a - 1e-6)).numpy() / 2e-6
        np.testing.assert_allclose([output.mean(axis=0), slope.mean(axis=0)], 0, atol=1e-8)
        if rescale:  # γ⁴(mean φ² · mean φ′² + 10⁻⁴) = 1
            size = output.var(axis=0) * slope.var(axis=0) + 1e-4 * unit.gamma.numpy() ** 4
            np.testing.assert_allclose(size, 1, rtol=1e-6)


@pytest.mark.parametrize("frozen", range(4))
def test_a_transformation_leaves_a_frozen_layer_as_it_is(frozen):
    net, rows = scrambled(rescale=True), np.random.default_rng(0).normal(size=(50, 5)) + 1
    weights, before = net.layers[frozen].requires_grad_(False).state_dict(), net(rows).numpy()
    net.reparametrize(rows)
    np.testing.assert_equal(net.layers[frozen].state_dict(), weights)
    np.testing.assert_allclose(net(rows).numpy(), before, atol=1e-11)
    assert [unit.alpha.numpy().all() for unit in net.units] == [i >= frozen for i in range(3)]


def test_the_fisher_matrix_becomes_more_diagonal():
    net, rows = TransformedMLP([6, 5, 5, 3], seed=0), np.random.default_rng(0).normal(size=(200, 6))

    def diagonal_share():
        logits = net(rows)
        loss = nn.cross_entropy(logits, np.zeros(200, int))
        product = optim.fisher_product(loss, logits, net.parameters())
        fisher = np.array([product(e) for e in np.eye(sum(p.size for p in net.parameters()))])
        return np.linalg.norm(np.diag(fisher)) / np.linalg.norm(fisher)

    before = diagonal_share()
    net.reparametrize(rows)
    assert diagonal_share() > 1.3 * before


def test_the_plain_network_starts_as_the_same_function_and_has_no_shortcuts():
    plain = TransformedMLP(SIZES, transformed=False, seed=1)
    np.testing.assert_allclose(
        plain.predict_proba(IMAGES), TransformedMLP(SIZES, seed=1).predict_proba(IMAGES), rtol=1e-5
    )
    assert len(list(plain.parameters())) == 6
    with pytest.raises(ValueError, match="no shortcuts"):
        plain.reparametrize(IMAGES)


@pytest.mark.parametrize("options", [{}, {"rescale": True}, {"transformed": False}])
def test_defaults_learn(options):
    net = TransformedMLP(SIZES, seed=0, **options).fit(IMAGES.tolist(), LABELS, batch_size=70)
    assert np.mean(net.predict(IMAGES) == LABELS) > 0.9
    assert net.predict_proba(IMAGES[:1]).sum() == pytest.approx(1)


def test_defaults_learn_a_raw_table_of_many_columns_that_move_together():
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(400, 2))
    x, y = 1e3 + 50 * causes @ rng.normal(size=(2, 200)), (causes.prod(axis=1) > 0).astype(int)
    net = TransformedMLP([200, 20, 2], seed=0).fit(x[:300], y[:300])
    assert np.mean(net.predict(x[300:]) == y[300:]) > 0.9


def test_pixels_and_weights_from_a_loop_of_ones_own_are_not_rescaled():
    net = TransformedMLP(SIZES, seed=0).fit(IMAGES, LABELS, epochs=0)
    assert np.mean(net.scaler(IMAGES) == IMAGES) > 0.9
    net = TransformedMLP(SIZES, transformed=False, seed=0)
    net.loss(16 * IMAGES, LABELS).backward()
    optim.SGD(net.parameters(), 0.01).step()
    before = net.predict_proba(16 * IMAGES)
    np.testing.assert_equal(
        net.fit(16 * IMAGES, LABELS, epochs=0).predict_proba(16 * IMAGES), before
    )


def test_a_shortcut_learns_at_half_the_rate_for_each_layer_skipped(device):
    net, twin = (TransformedMLP(SIZES, seed=0, dtype=np.float64) for _ in range(2))
    twin.reparametrize(IMAGES)
    twin.loss(IMAGES, LABELS).backward()
    net.fit(IMAGES, LABELS, epochs=1, batch_size=300, lr=0.4)
    for after, before, lr in zip(net.layers[2], twin.layers[2], (0.4, 0.2, 0.1), strict=True):
        expected = before.weight - lr * before.weight.grad
        np.testing.assert_allclose(after.weight.numpy(), expected.numpy(), atol=1e-12)


def test_resume_save_and_pickle(tmp_path):
    def fit(epochs, **options):
        net = TransformedMLP(SIZES, rescale=True, input_noise=0.1, seed=0)
        return net.fit(IMAGES, LABELS, epochs=epochs, refresh=4, **options)

    net = fit(4)
    fit(2, checkpoint=tmp_path / "run.npz")
    mg.save(net, tmp_path / "net.npz")
    for other in (
        fit(4, checkpoint=tmp_path / "run.npz", resume=True),
        mg.load(tmp_path / "net.npz"),
        pickle.loads(pickle.dumps(net)),
    ):
        np.testing.assert_equal(other.state_dict(), net.state_dict())
        np.testing.assert_equal(other.predict_proba(IMAGES), net.predict_proba(IMAGES))


def test_more_steps_make_no_more_transfers(transfers):
    counts = []
    for batch_size in (300, 50):
        net = TransformedMLP(SIZES, rescale=True, input_noise=0.1, seed=0)
        transfers.reset()
        net.fit(IMAGES, LABELS, epochs=1, batch_size=batch_size, refresh=1)
        counts.append(transfers.to_host)
    if transfers.counted:
        assert counts[0] == counts[1]


def test_bad_input_is_named():
    net = TransformedMLP(SIZES)
    with pytest.raises(ValueError, match="wrong width"):
        net.fit(IMAGES[:, :5], LABELS)
    with pytest.raises(ValueError, match="from 0 to 9"):
        net.fit(IMAGES, LABELS + 1)
    with pytest.raises(ValueError, match="refresh"):
        net.fit(IMAGES, LABELS, refresh=0)
    with pytest.raises(ValueError, match="sizes"):
        TransformedMLP([64])


@pytest.mark.parametrize("unit", [1, 255])
def test_input_noise_is_not_blown_up_in_columns_that_hardly_vary(unit):
    images, labels = data.digits()
    centred = images - images.mean(axis=0)
    components = unit * centred @ np.linalg.eigh(centred.T @ centred)[1]
    net = TransformedMLP([64, 50, 10], input_noise=0.2 * unit, seed=0)
    net.fit(components[:1400], labels[:1400], epochs=10)
    assert np.mean(net.predict(components[1400:]) == labels[1400:]) > 0.85
