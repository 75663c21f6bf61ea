"""Activations, noise, normalisation, embeddings and reshaping."""

import math
import pickle

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn.normalization import _standardize
from minigrad.nn.windows import batch_last

X = np.random.default_rng(0).normal(size=(4, 3))
ACTIVATIONS = [
    *[nn.ReLU(), nn.LeakyReLU(0.2), nn.ELU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU()],
    *[nn.Sigmoid(), nn.Tanh(), nn.Softplus(2), nn.Softmax(), nn.LogSoftmax(0)],
]


@pytest.mark.parametrize(
    "layer",
    [*ACTIVATIONS, nn.LayerNorm(3), nn.BatchNorm1d(3), nn.RMSNorm(3), nn.GroupNorm(1, 3)],
    ids=repr,
)
def test_derivatives_to_second_order(layer):
    mg.gradcheck(layer.to(np.float64), X, order=2)


def test_attention_to_second_order():
    layer = nn.MultiheadAttention(3, 3, 0.2, add_bias_kv=True, dtype=np.float64)
    mg.gradcheck(lambda x, y: layer(x, y, y, is_causal=True)[0], X, X[::-1] + 1, order=2)
    mg.gradcheck(nn.scaled_dot_product_attention, X, X + 1, X**2, X @ X.T, order=2)


def test_attention_drops_weights_only_in_training_and_hides_the_future():
    layer = nn.MultiheadAttention(3, 1, dropout=0.5)
    assert (layer(X, X, X)[1].numpy() == 0).any()
    weights = layer.eval()(X, X, X, is_causal=True)[1].numpy()
    np.testing.assert_array_equal(weights > 0, np.tri(4))
    assert weights.dtype == np.float32 and layer(X, X, X, need_weights=False)[1] is None


@pytest.mark.parametrize("layer", ACTIVATIONS, ids=repr)
def test_activations_stay_finite_and_in_float32(layer, device):
    x = mg.tensor([[-1000, 0, 1000]], np.float32, requires_grad=True)
    out = layer(x)
    out.sum().backward()
    assert out.dtype == np.float32
    assert np.isfinite(out.numpy()).all() and np.isfinite(x.grad.numpy()).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 2e-5)])
def test_gelu_is_exact_far_into_the_tail(dtype, tolerance):
    x = np.linspace(-10, 10, 201).astype(dtype)
    expected = [v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()]
    np.testing.assert_allclose(nn.gelu(x), expected, rtol=tolerance)


def test_dropout_drops_its_share_and_keeps_the_mean(device):
    """Five standard errors: a false alarm once in 10⁶. Dropping 1 − p would be 170 away."""
    x = mg.tensor(np.ones(40_000), np.float32, requires_grad=True)
    out = nn.Dropout(0.3)(x)
    out.sum().backward()
    assert abs(np.mean(out.numpy() == 0) - 0.3) < 5 * math.sqrt(0.3 * 0.7 / x.size)
    np.testing.assert_allclose(np.unique(out.numpy()), [0, 1 / 0.7])
    np.testing.assert_array_equal(x.grad.numpy(), out.numpy())
    assert not nn.Dropout(1)(x).numpy().any()


def test_gaussian_noise_has_its_std_and_a_gradient_for_it(device):
    """Five standard errors: a false alarm once in 10⁶. Taking std for a variance is 110 away."""
    std = mg.tensor(0.5, requires_grad=True)
    noise = nn.GaussianNoise(std)(mg.ones(40_000, np.float64)) - 1
    noise.sum().backward()
    assert abs(noise.numpy().std() - 0.5) < 5 * 0.5 / math.sqrt(2 * noise.size)
    assert std.grad.item() == pytest.approx(noise.numpy().sum() / 0.5)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.GaussianNoise(1)], ids=repr)
def test_noise_is_fresh_in_training_and_absent_in_eval_mode(layer):
    x = mg.Tensor(batch_last(np.ones((5, 4, 3, 2))))
    first, second = layer.train()(x), layer(x)
    assert (first != second).any() and first.data.strides == x.data.strides
    assert layer.eval()(x) is x


def test_standardize():
    x = np.random.default_rng(0).normal(1e3, 2, (5, 3, 4))
    out = nn.standardize(x, (0, -1), eps=0)
    np.testing.assert_allclose(out.mean(axis=(0, 2)), 0, atol=1e-12)
    np.testing.assert_allclose(out.std(axis=(0, 2)), 1)
    np.testing.assert_allclose(out, _standardize.plain(x, (0, 2), 0, None), atol=1e-12)
    assert not nn.standardize(np.full((3, 2), 5.0)).any()


def test_batch_norm_tracks_the_mean_and_the_unbiased_variance(device):
    layer = nn.BatchNorm1d(3, eps=0, momentum=None)
    layer(X), layer(3 * X)
    expected = (X - 2 * X.mean(axis=0)) / np.sqrt(5 * X.var(axis=0, ddof=1))
    np.testing.assert_allclose(layer.eval()(X).numpy(), expected, rtol=1e-4)
    assert layer.num_batches_tracked.item() == 2
    layer.reset_running_stats()
    np.testing.assert_equal(layer.state_dict(), nn.BatchNorm1d(3).state_dict())


def test_batch_norm_refuses_to_train_on_one_row(device):
    layer = nn.BatchNorm1d(2)
    before = layer.state_dict()
    with pytest.raises(ValueError, match="more than one value per channel"):
        layer([[1, 2]])
    np.testing.assert_equal(layer.state_dict(), before)
    assert layer.eval()([[1, 2]]).shape == (1, 2)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_batch_is_counted_once_however_it_is_differentiated(create_graph):
    results = []
    for wrap in lambda f: f, mg.checkpoint:
        mg.seed(0)
        net = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.BatchNorm1d(3), nn.Tanh())
        wrap(net)(mg.tensor(X, requires_grad=True)).sum().backward(create_graph=create_graph)
        assert net[2].num_batches_tracked.item() == 1
        results.append([*net.state_dict().values(), net[0].weight.grad.numpy()])
    for plain, checkpointed in zip(*results, strict=True):
        np.testing.assert_allclose(plain, checkpointed, rtol=1e-6)


def test_embedding_sums_repeats_and_skips_the_padding_row(device):
    layer = nn.Embedding(4, 2, padding_idx=-1)
    out = layer([[2, 0], [2, 3]])
    out.sum().backward()
    assert out.shape == (2, 2, 2) and out[1, 1].tolist() == [0, 0]
    assert layer.weight.grad[:, 0].tolist() == [1, 0, 2, 0]


@pytest.mark.parametrize("first", [nn.Flatten(), nn.Dropout(), nn.ReLU()], ids=repr)
def test_a_plain_array_takes_the_networks_dtype_whatever_comes_first(first):
    assert nn.Sequential(first, nn.Linear(3, 2))(X).dtype == np.float32


def test_reshaping_keeps_indices_whole():
    net = nn.Sequential(nn.Flatten(0), nn.Embedding(4, 6), nn.Unflatten(-1, (2, 3)))
    assert net([[0, 1], [2, 3]]).shape == (4, 2, 3)


def test_every_kind_of_layer_survives_saving_and_pickling(tmp_path):
    noisy = nn.GaussianNoise(0.1), nn.Dropout(0.2), nn.LayerNorm(3), nn.BatchNorm1d(3)
    net = nn.Sequential(nn.Embedding(4, 3, 0), nn.Identity(), *noisy, *ACTIVATIONS)
    both = nn.ModuleList([net, nn.CrossEntropyLoss([1, 2, 3], label_smoothing=0.1)])
    mg.save(both, tmp_path / "both.npz")
    values = []
    for layers, loss in mg.load(tmp_path / "both.npz"), pickle.loads(pickle.dumps(both)), both:
        mg.seed(1)
        values.append(loss(layers([0, 1, 3]), [2, 1, 0]).item())
    assert len(set(values)) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Dropout(1.5), "probability"),
        (lambda: nn.GaussianNoise(-1), "std"),
        (lambda: nn.gelu(X, "erf"), "approximate"),
        (lambda: nn.BatchNorm1d(4)(X), "C = 4"),
        (lambda: nn.BatchNorm2d(3)(X), r"\(N, C, H, W\)"),
        (lambda: nn.LayerNorm(4)(X), r"ends in \(4,\)"),
        (lambda: nn.GroupNorm(2, 3), "equal groups"),
        (lambda: nn.GroupNorm(2, 4)(X), r"\(N, 4, ...\)"),
        (lambda: nn.MultiheadAttention(3, 2), "multiple of num_heads"),
        (lambda: nn.MultiheadAttention(3, 1)(X, X.T, X), "features"),
        (lambda: nn.MultiheadAttention(3, 1)(X, X, X[:2]), "differ"),
        (lambda: nn.MultiheadAttention(3, 1)(X, X, X, X[0] > 0), r"must have shape \(4,\)"),
        (lambda: nn.scaled_dot_product_attention(X, X, X, np.ones((2, 4, 4))), "does not fit"),
        (lambda: nn.Embedding(3, 2, 3), "padding_idx"),
        (lambda: nn.Flatten(1, 0)(X), "comes after"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.BatchNorm2d])
def test_batch_norm_without_a_bias(kind):
    layer, x = kind(2, bias=False), np.arange(16.0).reshape(4, 2, 2)
    x = x if kind is nn.BatchNorm1d else x[..., None]
    assert [name for name, _ in layer.named_parameters()] == ["weight"]
    assert layer(input=x).tolist() == kind(2)(x).tolist()
