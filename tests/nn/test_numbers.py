"""Infinite logits, tails, tiny and huge scales, float16, memory and aliasing."""

import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import nn


def value_and_gradient(f, values, dtype=np.float32, seed=None):
    x = mg.tensor(values, dtype, requires_grad=True)
    out = f(x)
    out.backward(np.ones(out.shape) if seed is None else seed)
    return out.numpy(), x.grad.numpy()


@pytest.mark.parametrize("pos_weight", [None, 2.0])
def test_infinite_logits_cost_nothing_if_right_and_everything_if_wrong(pos_weight, device):
    loss = nn.BCEWithLogitsLoss(reduction="none", pos_weight=pos_weight)
    value, grad = value_and_gradient(lambda a: loss(a, [0, 1, 1, 0]), [-np.inf, np.inf] * 2)
    assert value.tolist() == [0, 0, np.inf, np.inf]
    assert grad.tolist() == [0, 0, -(pos_weight or 1), 1]


@pytest.mark.parametrize(
    ("dtype", "scale", "tolerance"),
    [(np.float32, 1e25, 1e-5), (np.float32, 1e-25, 1e-5), (np.float16, 300, 1e-2)],
)
def test_standardize_does_not_depend_on_the_scale(dtype, scale, tolerance, device):
    x, g = np.array([1.0, -1, 3, 7]), np.array([3.0, 0, -1, 2])
    z = (x - x.mean()) / x.std()
    value, grad = value_and_gradient(lambda x: nn.standardize(x, eps=0), x * scale, dtype, g)
    assert value.dtype == dtype
    assert_allclose(value, z, rtol=tolerance)
    assert_allclose(grad * scale, (g - g.mean() - z * (g * z).mean()) / x.std(), rtol=tolerance)


def test_a_variance_beyond_float64_gives_nan_and_not_zero():
    with np.errstate(all="ignore"):
        assert np.isnan(nn.standardize(np.array([1e200, -1e200]))).all()


def test_the_mean_of_a_large_batch_does_not_drift():
    x = np.random.default_rng(0).normal(1000, 1, (200_000, 2)).astype(np.float32)
    assert np.abs(nn.standardize(x).mean(axis=0, dtype=float)).max() < 1e-4


@pytest.mark.parametrize(("dtype", "huge"), [(np.float32, 1e20), (np.float16, 300)])
def test_the_tanh_gelu_holds_in_both_tails(dtype, huge):
    value, grad = value_and_gradient(nn.GELU("tanh"), [-huge, huge], dtype)
    assert value.tolist() == [0, dtype(huge)] and grad.tolist() == [0, 1]
    inner = math.sqrt(2 / math.pi) * (8 + 0.044715 * 8**3)
    assert_allclose(nn.gelu(np.float32([-8]), "tanh"), -8 * math.exp(-2 * inner), rtol=1e-4)


def test_sums_of_float16_neither_stall_nor_overflow():
    ones = np.ones((70_000, 2), np.float16)
    assert nn.mse_loss(300 * ones, 0) == pytest.approx(90_000, rel=1e-3)
    assert nn.cross_entropy(ones, np.zeros(70_000, int)) == pytest.approx(math.log(2), rel=1e-3)
    mean = nn.avg_pool2d(np.ones((1, 64, 64), np.float16), 64)
    assert (mean.item(), mean.dtype) == (1, np.float16)


def test_a_gaussian_loss_at_a_huge_scale():
    loss = nn.gaussian_nll_loss(np.float32([1e20]), [0], 1e36)
    assert loss == pytest.approx(0.5 * (math.log(1e36) + 1e4))


@pytest.mark.parametrize(
    "layer", [nn.MaxPool2d(16, 1), nn.AvgPool2d(16, 1), nn.Conv2d(1, 1, 16)], ids=repr
)
def test_a_large_kernel_needs_no_copy_of_every_window(layer):
    x = mg.random.normal((1, 1, 256, 256))
    x.requires_grad = True
    tracemalloc.start()
    layer(x).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * x.data.nbytes  # the windows are 227 times as large


@pytest.mark.parametrize(
    "f",
    [
        *[nn.MaxPool2d(1), nn.AvgPool2d(1), nn.Conv1d(2, 2, 1), nn.ConvTranspose2d(2, 2, 1)],
        *[nn.ReLU(inplace=True), nn.LeakyReLU(1), nn.ELU(), nn.Softplus(threshold=-1)],
        *[nn.BatchNorm1d(2, affine=False).eval(), nn.LayerNorm(2, elementwise_affine=False)],
        lambda x: nn.nll_loss(x, np.zeros((2, 2), int), reduction="none"),
        lambda x: nn.l1_loss(x, 0, reduction="none"),
    ],
)
def test_a_result_does_not_share_memory_with_the_input(f):
    x = mg.ones((2, 2, 2))
    assert not np.shares_memory(f(x).data, x.data)


def test_results_share_no_memory_with_weights_or_states():
    table, h = nn.Embedding(3, 2), mg.zeros((1, 2))
    assert not np.shares_memory(table(1).data, table.weight.data)
    output, last = nn.GRU(2, 2)(np.ones((1, 2)), h)
    assert not any(np.shares_memory(last.data, other.data) for other in (output, h))


@pytest.mark.parametrize("eps", [-3.0, np.nan, np.inf])
@pytest.mark.parametrize(
    "use",
    [
        lambda eps: nn.BatchNorm1d(2, eps),
        lambda eps: nn.BatchNorm2d(2, eps),
        lambda eps: nn.LayerNorm(2, eps),
        lambda eps: nn.RMSNorm(2, eps),
        lambda eps: nn.GroupNorm(1, 2, eps),
        lambda eps: nn.standardize(np.arange(2.0), eps=eps),
        lambda eps: nn.gaussian_nll_loss([0.0], [0.0], 1.0, eps=eps),
    ],
)
def test_eps_must_be_finite_and_not_negative(use, eps):
    with pytest.raises(ValueError, match="eps"):
        use(eps)


@pytest.mark.parametrize("momentum", [-0.1, 1.1, np.nan])
def test_batch_norm_refuses_a_momentum_that_gives_no_average(momentum):
    with pytest.raises(ValueError, match="momentum"):
        nn.BatchNorm1d(2, momentum=momentum)


def test_batch_norm_does_not_count_a_batch_that_it_refused():
    layer = nn.BatchNorm1d(1, momentum=None)
    with pytest.raises(TypeError):
        mg.vmap(layer)(np.ones((3, 2, 1)))
    layer([[2.0], [6.0]])
    assert layer.num_batches_tracked.item() == 1
    assert (layer.running_mean.item(), layer.running_var.item()) == (4, 8)


@pytest.mark.parametrize("loss", [nn.cross_entropy, nn.nll_loss])
def test_probabilities_have_no_label_to_ignore(loss):
    with pytest.raises(ValueError, match="ignore_index"):
        loss(np.zeros((2, 2)), np.eye(2), ignore_index=1)


def test_tracked_class_weights_get_their_gradient():
    log_p = np.array([[-1.0, -9], [-9, -5]])
    slope = mg.grad(lambda w: nn.nll_loss(log_p, [0, 1], w))(np.array([1.0, 3]))
    assert_allclose(slope, [(1 - 4) / 4, (5 - 4) / 4])  # (own loss − weighted mean) / total weight


@pytest.mark.parametrize("shape", [(9, 7), (301, 250)], ids=["whole", "in pieces"])
def test_gelu_and_its_slope_match_erfc_in_any_layout(shape):
    x = np.linspace(-9, 9, math.prod(shape), dtype=np.float32).reshape(shape).T[::-1]
    wide = x.astype(float)
    cdf = np.vectorize(math.erfc)(-wide / math.sqrt(2)) / 2
    density = np.exp(-(wide**2) / 2) / math.sqrt(2 * math.pi)
    assert_allclose(nn.gelu(x), wide * cdf, rtol=1e-5)
    slope = mg.grad(lambda x: nn.gelu(x).sum())
    for found in slope(x), mg.vmap(slope)(x), mg.jit(slope)(x):
        assert_allclose(found, cdf + wide * density, rtol=1e-5, atol=2e-7)


@pytest.mark.parametrize(("dtype", "huge"), [(np.float32, 1e30), (np.float16, 300)])
def test_gelu_holds_in_both_tails(dtype, huge, device):
    value, grad = value_and_gradient(nn.gelu, [-huge, huge], dtype)
    assert value.dtype == dtype
    assert value.tolist() == [0, dtype(huge)] and grad.tolist() == [0, 1]


@pytest.mark.parametrize(
    "f", [nn.gelu, nn.elu, lambda x: nn.elu(x, 0.3), lambda x: nn.huber_loss(x, 0)]
)
def test_activations_and_huber_have_right_second_derivatives(f):
    mg.gradcheck(f, np.array([-2.5, -0.7, -0.1, 0.2, 0.9, 3.0]), order=2)
