import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim

RNG = np.random.default_rng(0)
LOGITS, SOFT = RNG.normal(size=(3, 4)), RNG.uniform(0.1, 0.9, (3, 4))


def value_and_gradient(loss, values, *args, dtype=np.float64, **options):
    x = mg.tensor(values, dtype, requires_grad=True)
    out = loss(x, *args, **options)
    out.sum().backward()
    return out.numpy(), x.grad.numpy()


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, t: nn.cross_entropy(a, [0, 3, -100], [1, 2, 3, 4], label_smoothing=0.1) * t.sum(),
        nn.cross_entropy,
        lambda a, t: nn.binary_cross_entropy_with_logits(a, t[0], pos_weight=2.0),
        nn.mse_loss,
        nn.huber_loss,
        lambda a, t: nn.binary_cross_entropy(mg.sigmoid(a), t),
        lambda a, t: nn.gaussian_nll_loss(a, t * t, t),
    ],
)
def test_derivatives_to_second_order(loss):
    mg.gradcheck(loss, LOGITS, SOFT, order=2)


def test_huber_loss_is_curved_at_zero_and_flat_far_away():
    hessian = mg.hessian(lambda d: nn.huber_loss(d, 0, "sum"))(np.array([0.0, 5.0]))
    assert hessian.tolist() == [[1, 0], [0, 0]]


def test_a_certain_probability_still_has_a_slope():
    value, grad = value_and_gradient(nn.BCELoss(reduction="none"), [0, 1, 0, 1e-20], [0, 1, 1, 1])
    np.testing.assert_allclose(value, [0, 0, 100, 20 * math.log(10)])
    np.testing.assert_allclose(grad, [1, -1, -1e12, -1e20])


def test_closed_forms():
    assert nn.cross_entropy(np.zeros((2, 5)), [0, 4]) == pytest.approx(math.log(5))
    assert nn.nll_loss(np.log([[0.2, 0.8]]), [1]) == pytest.approx(-math.log(0.8))
    assert nn.mse_loss([1.0, 4.0], [0, 1]) == 5
    assert nn.l1_loss([1.0, -4.0], [0, 1], reduction="sum") == 6
    density = math.exp(-(2**2) / (2 * 3)) / math.sqrt(2 * math.pi * 3)
    assert nn.gaussian_nll_loss([1.0], [3.0], 3, full=True) == pytest.approx(-math.log(density))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_binary_cross_entropy_has_no_kink_and_does_not_saturate(device, dtype):
    loss = nn.BCEWithLogitsLoss(reduction="none")
    value, grad = value_and_gradient(loss, [0, 0, -200, 200, 30], [0, 1, 1, 0, 1], dtype=dtype)
    np.testing.assert_allclose(value, [0.693147, 0.693147, 200, 200, math.exp(-30)], rtol=1e-6)
    np.testing.assert_allclose(grad, [0.5, -0.5, -1, 1, 0], atol=1e-12)
    assert value.dtype == dtype


def test_masked_logits(device):
    logits = [-np.inf, 0, math.log(3)]
    value, grad = value_and_gradient(nn.cross_entropy, logits, 2)
    assert value == pytest.approx(0.287682, abs=1e-6)
    np.testing.assert_allclose(grad, [0, 0.25, -0.25])
    assert value_and_gradient(nn.cross_entropy, logits, 0)[0] == np.inf


def test_second_derivative_with_masked_logits():
    hessian = mg.hessian(lambda a: nn.cross_entropy(a, 2))(np.array([-np.inf, 0, math.log(3)]))
    p = np.array([0, 0.25, 0.75])
    np.testing.assert_allclose(hessian, np.diag(p) - np.outer(p, p))


def test_a_confident_prediction_sends_back_no_subnormal_numbers():
    value, grad = value_and_gradient(nn.cross_entropy, [0, -30, -95, -1e4], 3, dtype=np.float32)
    assert value == 1e4
    np.testing.assert_allclose(grad, [1, math.exp(-30), 0, -1], rtol=1e-6)


def test_a_batch_of_ignored_labels_has_no_loss():
    value, grad = value_and_gradient(nn.cross_entropy, LOGITS, [-1] * 3, ignore_index=-1)
    assert value == 0 and not grad.any()


def test_plain_targets_take_the_dtype_and_device_of_the_prediction(device):
    x = mg.tensor(LOGITS, np.float32)
    for loss in nn.cross_entropy, nn.mse_loss, nn.l1_loss, nn.binary_cross_entropy_with_logits:
        assert (loss(x, SOFT).dtype, loss(x, SOFT).device) == (np.float32, device)
    assert nn.gaussian_nll_loss(x, SOFT, SOFT, full=True).dtype == np.float32


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.cross_entropy(x, [0, 1]), ValueError, r"labels of shape \(3,\)"),
        (lambda x: nn.cross_entropy(x, [0.0, 1.5, 2]), TypeError, "must be an integer"),
        (lambda x: nn.cross_entropy(x, [0, 1, 2], [1, 1]), ValueError, "4 classes"),
        (lambda x: nn.cross_entropy(x, SOFT, label_smoothing=2), ValueError, "label_smoothing"),
        (lambda x: nn.mse_loss(x[:, :1], SOFT[:, 0]), ValueError, "does not fit"),
        (lambda x: nn.mse_loss(x[:, 0], SOFT[:, :1]), ValueError, "does not fit"),
        (lambda x: nn.mse_loss(x, SOFT, reduction="average"), ValueError, "reduction"),
        (lambda x: nn.binary_cross_entropy(x, SOFT), ValueError, "probability -"),
        (lambda x: nn.huber_loss(x, SOFT, delta=0), ValueError, "delta"),
        (lambda x: nn.gaussian_nll_loss(x, SOFT, x), ValueError, "variance -"),
    ],
)
def test_bad_input(call, error, message, device):
    with pytest.raises(error, match=message):
        call(mg.tensor(LOGITS))


@pytest.mark.parametrize("wrap", [list, np.array, mg.tensor])
@pytest.mark.parametrize("bad", [4, -1])
def test_a_label_out_of_range_is_an_error(bad, wrap, device):
    for use in [
        lambda labels: nn.cross_entropy(mg.tensor(LOGITS), labels),
        lambda labels: nn.one_hot(labels, 4),
        nn.Embedding(4, 2),
    ]:
        with pytest.raises(ValueError, match=f"{bad} is out of range"):
            use(wrap([0, bad, 3]))


def test_deferred_checks_wait_for_nothing_and_forget_nothing(transfers):
    logits = mg.tensor(LOGITS)
    with pytest.raises(ValueError, match="label 7"), nn.deferred_checks():
        for labels in [0, 1, 2], [0, 7, 2], [3, 3, 3]:
            nn.cross_entropy(logits, mg.tensor(labels))
        waits = transfers.to_host
    if transfers.counted:
        assert waits == 0


def test_training_on_a_bad_label_fails_before_it_saves(device, tmp_path):
    net, path = nn.Linear(4, 3), tmp_path / "run.npz"
    with pytest.raises(ValueError, match="label 3"):
        optim.train(
            net,
            lambda x, y: nn.cross_entropy(net(x), y),
            optim.SGD(net.parameters()),
            (LOGITS, np.array([0, 3, 1])),
            epochs=2,
            batch_size=1,
            checkpoint=path,
        )
    assert not path.exists()


def test_one_hot(device):
    rows = nn.one_hot(mg.tensor([[2], [0]]), dtype=np.float32)
    assert (rows.tolist(), rows.dtype) == ([[[0, 0, 1]], [[1, 0, 0]]], np.float32)
    np.testing.assert_array_equal(nn.one_hot([1, 1], 3), [[0, 1, 0], [0, 1, 0]])


def test_probabilities_take_none_for_no_ignored_label():
    loss = nn.cross_entropy(np.zeros((2, 2)), np.eye(2), ignore_index=None)
    assert float(loss) == pytest.approx(np.log(2))
