import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn, optim, stochastic

RULES = ["identity", "straight_through", "darn", "reinmax", "gumbel", "gumbel_hard"]
NEED_LOG = ["importance_weighted", "centred"]
BINARY_ONLY = ["darn", "arm", "disarm"]
every_estimator = pytest.mark.parametrize("name", stochastic.ESTIMATORS)


def square(h):
    return ((h - 0.45) ** 2).sum(axis=-1)


def leaf(values, dtype=np.float64):
    return mg.tensor(values, dtype, requires_grad=True)


@every_estimator
@pytest.mark.parametrize("rows", [(), (2, 1, 3)])
def test_shapes_dtypes_and_saturated_logits_on_each_device(name, rows, device):
    logits = leaf(np.broadcast_to([-50, 50, 0.3], (*rows, 3)), np.float32)
    scale = leaf(2, np.float32)
    estimator = stochastic.get_estimator(name)
    for log in {True, name in NEED_LOG}:
        value = stochastic.expectation(lambda h: scale * square(h), logits, estimator, log=log)
        assert (value.shape, value.dtype, value.device) == (rows, np.float32, device)
        value.sum().backward()
        assert np.isfinite(value.numpy()).all()
        assert np.isfinite(logits.grad.numpy()).all()
        assert scale.grad.item() > 0


@pytest.mark.parametrize("name", [n for n in stochastic.ESTIMATORS if n not in BINARY_ONLY])
def test_stacked_categorical_layers_on_each_device(name, device):
    logits = leaf([[[-50, 50, 0], [0, 1, 2]]] * 4, np.float32)
    value = stochastic.network_expectation(
        lambda draw: square(draw(2 * draw(logits))[..., 0]),
        stochastic.get_estimator(name),
        log=True,
        categorical=True,
    )
    value.sum().backward()
    assert (value.shape, value.dtype) == ((4,), np.float32)
    assert np.isfinite(logits.grad.numpy()).all()


@pytest.mark.parametrize("name", sorted(set(stochastic.ESTIMATORS) - {"gumbel", *NEED_LOG}))
def test_the_value_estimates_the_expectation(name):
    """h has a standard deviation under ½, so 0.02 is 5.6 standard errors: 2e-8 false alarms."""
    logits = leaf(np.full((20_000, 1), 1.0))
    value = stochastic.expectation(lambda h: h[..., 0], logits, stochastic.get_estimator(name))
    assert value.numpy().mean() == pytest.approx(0.731059, abs=0.02)


def test_each_row_gets_its_own_weight_in_the_backward_pass():
    def gradient(weights):
        mg.seed(1)
        logits = leaf(np.zeros((3, 4)))
        stochastic.expectation(square, logits, "reinforce", n_samples=2).backward(weights)
        return logits.grad.numpy()

    weights = np.array([2.0, 0.0, -1.0])
    assert_allclose(gradient(weights), weights[:, None] * gradient(np.ones(3)))


@pytest.mark.parametrize("name", ["reinforce", "rloo", "vimco", "arm", "disarm", "exact"])
def test_a_black_box_can_be_optimised(name):
    table = np.array([3.0, 2.0, 0.0, 4.0])
    logits = leaf(np.zeros((8, 2)))
    optimizer = optim.Adam([logits], lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        stochastic.expectation(
            lambda h: table[np.asarray(h).astype(int) @ [1, 2]], logits, name, n_samples=4
        ).sum().backward()
        optimizer.step()
    assert_array_equal(logits.numpy() > 0, [[False, True]] * 8)


@pytest.mark.parametrize("name", ["muprop", "straight_through", "gumbel"])
def test_a_black_box_is_refused_by_estimators_that_need_its_derivative(name):
    scale = leaf(2.0)
    for f in (lambda h: h.numpy().sum(axis=-1), lambda h: scale * (h > 0.5).sum(axis=-1)):
        with pytest.raises(ValueError, match="black box"):
            stochastic.expectation(f, leaf([0.0]), name)
    with pytest.raises(TypeError, match="black box"):
        stochastic.expectation(lambda h: np.asarray(h).sum(axis=-1), leaf([0.0]), name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": "rloo", "n_samples": 1}, "with the others"),
        ({"estimator": "vimco", "n_samples": 1}, "with the others"),
        ({"estimator": "centred", "n_samples": 1, "log": True}, "mean gradient is 0"),
        ({"estimator": "centred"}, "log=True"),
        ({"estimator": "reinforce", "n_samples": 0}, "at least 1"),
        ({"estimator": "reinforce_average"}, "once"),
        ({"estimator": "disarm", "categorical": True}, "binary units only"),
        ({"estimator": "rebar"}, "unknown estimator.*disarm"),
        ({"categorical": True}, "units, classes"),
        ({"logits": 0.0}, "need the shape"),
        ({"logits": np.zeros(21), "estimator": "exact"}, "too large"),
        ({"f": lambda h: h.sum()}, "one value for each sample"),
    ],
)
def test_errors_say_why(options, message):
    with pytest.raises(ValueError, match=message):
        stochastic.expectation(**{"f": square, "logits": [0.0, 1.0]} | options)


def test_networks_must_draw_layers_that_fit():
    with pytest.raises(ValueError, match="never called"):
        stochastic.network_expectation(lambda draw: 1.0)
    with pytest.raises(ValueError, match="layer 2"):
        stochastic.network_expectation(lambda draw: [draw(np.zeros((n, 2))) for n in (3, 4)])


def test_higher_derivatives_are_right_or_refused():
    def total(name):
        return lambda a: stochastic.expectation(lambda h: 1 + 3 * h[..., 0], a, name)

    a = np.array([0.7])
    p = 1 / (1 + np.exp(-a))
    for name in ("exact", "straight_through"):
        assert_allclose(mg.hessian(total(name))(a), [3 * p * (1 - p) * (1 - 2 * p)])
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        mg.hessian(total("reinforce"))(a)
    assert_allclose(mg.jvp(total("muprop"), a, np.ones(1))[1], 3 * p * (1 - p))


@pytest.mark.parametrize("name", [name for name in RULES if name != "gumbel"])
def test_units_are_binary_with_the_right_odds(name, device):
    """0.02 is over 5.6 standard errors: 2e-8 false alarms. The talk's 1[z > σ(a)] gives 0.27."""
    h = stochastic.bernoulli(np.tile([1.0, -50, 50, -np.inf], (20_000, 1)), name).numpy()
    assert set(np.unique(h)) == {0, 1}
    assert h[:, 0].mean() == pytest.approx(0.731059, abs=0.02)
    assert_array_equal(h[:, 1:].mean(axis=0), [0, 1, 0])


@pytest.mark.parametrize("name", ["straight_through", "gumbel_hard"])
def test_categorical_units_are_one_hot_with_the_right_odds(name, device):
    """0.02 is over 5.6 standard errors, as above."""
    h = stochastic.categorical(np.log([[0.1, 0.6, 0.3]] * 20_000), name).numpy()
    assert_array_equal(np.sort(h), [[0, 0, 1]] * 20_000)
    assert_allclose(h.mean(axis=0), [0.1, 0.6, 0.3], atol=0.02)


def test_a_unit_takes_any_shape_and_scales_its_gradient_by_the_slope():
    a = leaf(0.5)
    (3 * stochastic.bernoulli(a, estimator="straight_through")).backward()
    assert a.grad.item() == pytest.approx(3 * 0.235004, abs=1e-5)
    assert stochastic.bernoulli([[1, 2]]).shape == (1, 2)


def test_a_unit_refuses_an_estimator_that_needs_the_objective():
    with pytest.raises(ValueError, match="use expectation"):
        stochastic.bernoulli([0.0], "disarm")
    with pytest.raises(ValueError, match="use expectation"):
        stochastic.Bernoulli("reinforce")
    with pytest.raises(TypeError, match="instance"):
        stochastic.bernoulli([0.0], stochastic.DARN)
    with pytest.raises(ValueError, match="temperature"):
        stochastic.Gumbel(0)


def test_the_layer_trains_saves_and_is_discrete_in_eval_mode(tmp_path):
    layer = stochastic.Bernoulli(stochastic.Gumbel(0.5))
    net = nn.Sequential(nn.Linear(2, 8), layer)
    x = np.ones((5, 2))
    net(x).sum().backward()
    assert net[0].weight.grad.numpy().all()
    mg.save(net, tmp_path / "net.npz")
    for copy in (mg.load(tmp_path / "net.npz"), pickle.loads(pickle.dumps(net))):
        assert copy[1].estimator.temperature == 0.5
        assert len(np.unique(copy(x).numpy())) > 2
        assert set(np.unique(copy.eval()(x).numpy())) == {0, 1}


def test_tiny_importance_weights_become_zero_and_not_subnormal():
    offsets = leaf([0, -95, -1], np.float32)
    stochastic.expectation(
        lambda h: offsets + 0 * h[..., 0], leaf([0], np.float32), "identity", n_samples=3, log=True
    ).backward()
    assert_allclose(offsets.grad.numpy(), [0.731059, 0, 0.268941], rtol=1e-5)
