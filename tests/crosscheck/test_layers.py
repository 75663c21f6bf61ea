"""PyTorch's weights load into each layer and give its outputs and gradients."""

import functools
import inspect

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import minigrad as mg
from minigrad import nn

torch = pytest.importorskip("torch")


def close(ours, theirs):
    theirs = theirs.detach().numpy()
    ours = ours.numpy() if isinstance(ours, mg.Tensor) else ours
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-10)


def compare(ours, theirs, *inputs):
    """One forward and backward pass through both modules. Float inputs are differentiated."""
    mine = [mg.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    other = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    out, expected = ours(*mine), theirs(*other)
    close(out, expected)
    weights = np.random.default_rng(1).normal(size=out.shape)
    out.backward(weights)
    expected.backward(torch.tensor(weights))
    for a, b in zip([*mine, *ours.parameters()], [*other, *theirs.parameters()], strict=True):
        if b.requires_grad:
            close(a.grad, b.grad)
    for name, value in ours.state_dict().items():
        close(value, theirs.state_dict()[name])


def twins(build):
    """The same module from both libraries, in float64, with PyTorch's weights perturbed."""
    torch.manual_seed(0)
    ours, theirs = build(nn).to(np.float64), build(torch.nn).double()
    for parameter in theirs.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    return ours, theirs


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


IMAGES = (3, 4, 7, 6)
LAYERS = [
    ("Linear", (6, 3), {}, IMAGES),
    ("Linear", (6, 3), {"bias": False}, (6,)),
    ("Identity", (), {}, (2, 3)),
    ("Flatten", (), {}, IMAGES),
    ("Flatten", (0, -2), {}, IMAGES),
    ("Unflatten", (1, (2, -1)), {}, IMAGES),
    *[(name, (), {}, (9, 7)) for name in ["ReLU", "Sigmoid", "Tanh", "SiLU", "GELU", "Softplus"]],
    *[("LeakyReLU", (slope,), {}, (9, 7)) for slope in [0.1, 0.0, 2.0, -1.0]],
    ("ELU", (0.7,), {}, (9, 7)),
    ("GELU", ("tanh",), {}, (9, 7)),
    ("Softplus", (2.0, 1.5), {}, (9, 7)),
    ("Softmax", (1,), {}, IMAGES),
    ("LogSoftmax", (-1,), {}, IMAGES),
    ("Dropout", (0.0,), {}, (3, 4)),
    ("BatchNorm1d", (4,), {}, (5, 4)),
    ("BatchNorm1d", (4,), {"momentum": None, "affine": False}, (5, 4, 3)),
    ("BatchNorm2d", (4, 1e-3, 0.3), {}, IMAGES),
    ("BatchNorm2d", (4,), {"track_running_stats": False}, IMAGES),
    ("LayerNorm", (6,), {}, IMAGES),
    ("LayerNorm", ((7, 6),), {"bias": False}, IMAGES),
    ("LayerNorm", (6,), {"elementwise_affine": False}, (6,)),
    ("RMSNorm", (6,), {}, IMAGES),
    ("RMSNorm", ((7, 6), 0.1, False), {}, IMAGES),
    ("GroupNorm", (2, 4), {}, IMAGES),
    ("GroupNorm", (1, 4, 0.1, False), {}, (3, 4)),
    ("Conv1d", (4, 6, 3, 2, 1, 2, 2), {}, (3, 4, 11)),
    ("Conv1d", (4, 2, 3), {"padding": "same"}, (4, 11)),
    ("Conv2d", (4, 5, 3), {}, IMAGES[1:]),
    ("Conv2d", (4, 5, (2, 4)), {"padding": "same", "bias": False}, IMAGES),
    ("Conv2d", (4, 4, 3), {"padding": "valid", "groups": 4}, IMAGES),
    ("Conv2d", (16, 8, 5), {"stride": (2, 1)}, (20, 16, 13, 14)),  # several bands
    ("ConvTranspose2d", (4, 2, 3, 2, 1, 1), {}, IMAGES[1:]),
    ("ConvTranspose2d", (8, 16, 5, 2), {}, (20, 8, 6, 10)),
    ("MaxPool2d", (2,), {}, IMAGES[1:]),
    ("AvgPool2d", (2,), {}, IMAGES[1:]),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "args", "options", "shape"), LAYERS)
def test_layer_in_training_and_in_eval_mode(name, args, options, shape, device):
    ours, theirs = twins(lambda library: getattr(library, name)(*args, **options))
    for seed, training in enumerate([True, True, False]):
        compare(ours.train(training), theirs.train(training), 2 * normal(*shape, seed=seed) + 0.5)


@pytest.mark.parametrize("padding_idx", [None, 2, -1])
def test_embedding(padding_idx, device):
    pair = twins(lambda library: library.Embedding(5, 3, padding_idx))
    compare(*pair, np.array([[2, 0, 2], [4, 4, 1]]))


def test_a_whole_network(device):
    def build(n):
        block = n.Sequential(n.Conv2d(4, 6, 3, padding=1), n.BatchNorm2d(6), n.ReLU())
        return n.Sequential(block, n.MaxPool2d(2), n.Flatten(), n.Linear(54, 5), n.LayerNorm(5))

    compare(*twins(build), normal(*IMAGES))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def compare_where_defined(build, x):
    try:
        build(torch.nn).double()(torch.tensor(x))
    except RuntimeError:
        with pytest.raises(ValueError):
            build(nn)(x)
    else:
        compare(*twins(build), x)


GEOMETRY = {"kernel_size": pairs(1, 4), "stride": pairs(1, 3), "padding": pairs(0, 2)}
DILATED = GEOMETRY | {"dilation": pairs(1, 3)}


@settings(max_examples=60)
@given(st.fixed_dictionaries(DILATED | {"groups": st.sampled_from([1, 2])}), pairs(3, 9))
def test_any_convolution(options, size):
    compare_where_defined(lambda n: n.Conv2d(4, 6, **options), normal(2, 4, *size))


@settings(max_examples=60)
@given(st.fixed_dictionaries(DILATED | {"output_padding": pairs(0, 1)}), pairs(3, 5))
def test_any_transposed_convolution(options, size):
    assume(min(options["kernel_size"]) + min(size) - 1 > 2 * max(options["padding"]))
    compare_where_defined(
        lambda n: n.ConvTranspose2d(4, 6, groups=2, **options), normal(2, 4, *size)
    )


@settings(max_examples=100)
@given(st.fixed_dictionaries(DILATED | {"ceil_mode": st.booleans()}), pairs(4, 9))
def test_any_max_pooling_with_ties(options, size):
    compare_where_defined(lambda n: n.MaxPool2d(**options), normal(2, 3, *size).round())


@settings(max_examples=100)
@given(st.fixed_dictionaries(GEOMETRY), st.booleans(), st.booleans(), pairs(4, 9))
def test_any_average_pooling(options, ceil_mode, count_include_pad, size):
    options |= {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    compare_where_defined(lambda n: n.AvgPool2d(**options), normal(2, 3, *size))


LABELS = np.array([[0, 3], [2, -100], [1, 1]])
WEIGHT = np.array([0.5, 2.0, 1.0, 3.0])
PROBABILITIES = np.exp(normal(3, 4, 2, seed=2)) / 6
LOSSES = [
    ("CrossEntropyLoss", {}, [normal(3, 4), LABELS[:, 1]]),
    ("CrossEntropyLoss", {}, [normal(4), np.array(2)]),
    ("CrossEntropyLoss", {"ignore_index": 2}, [normal(3, 4), LABELS[:, 0]]),
    ("CrossEntropyLoss", {"weight": WEIGHT, "label_smoothing": 0.2}, [normal(3, 4, 2), LABELS]),
    ("CrossEntropyLoss", {}, [normal(3, 4), PROBABILITIES[..., 0]]),
    (
        "CrossEntropyLoss",
        {"weight": WEIGHT, "label_smoothing": 0.2},
        [normal(3, 4, 2), PROBABILITIES],
    ),
    ("NLLLoss", {"weight": WEIGHT}, [normal(3, 4, 2), LABELS]),
    ("BCEWithLogitsLoss", {}, [30 * normal(3, 4, 2), PROBABILITIES]),
    (
        "BCEWithLogitsLoss",
        {"weight": WEIGHT, "pos_weight": WEIGHT + 1},
        [normal(3, 4), PROBABILITIES[..., 0]],
    ),
    ("BCELoss", {}, [PROBABILITIES / 4, PROBABILITIES[::-1] / 4]),
    ("BCELoss", {"weight": WEIGHT}, [PROBABILITIES[..., 0] / 4, PROBABILITIES[..., 1] / 4]),
    ("HuberLoss", {}, [normal(3, 4, 2), PROBABILITIES]),
    ("HuberLoss", {"delta": 0.3}, [normal(3, 4, 2), PROBABILITIES]),
    ("MSELoss", {}, [normal(3, 4, 2), PROBABILITIES]),
    ("L1Loss", {}, [normal(3, 4, 2), PROBABILITIES]),
    ("GaussianNLLLoss", {"eps": 0.1}, [normal(3, 4, 2), normal(3, 4, 2, seed=1), PROBABILITIES]),
    ("GaussianNLLLoss", {"full": True}, [normal(4, 4), normal(4, 4, seed=1), WEIGHT]),
]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("name", "options", "inputs"), LOSSES)
def test_loss(name, options, inputs, reduction, device):
    def build(library):
        wrap = mg.tensor if library is nn else torch.tensor
        return getattr(library, name)(**wrapped(wrap, options), reduction=reduction)

    compare(*twins(build), *inputs)


def test_certain_probabilities():
    p, t = np.array([0.0, 1, 0, 1]), np.array([0.0, 1, 1, 0])
    theirs = torch.nn.functional.binary_cross_entropy(*map(torch.tensor, (p, t)), reduction="none")
    close(nn.binary_cross_entropy(p, t, reduction="none"), theirs)


class Calling:
    """A module whose call is `call(library's wrapper of arrays, module, *inputs)`."""

    def __init__(self, module, call):
        self.parameters, self.state_dict = module.parameters, module.state_dict
        self.call = functools.partial(
            call, mg.tensor if isinstance(module, nn.Module) else torch.tensor, module
        )

    def __call__(self, *inputs):
        return self.call(*inputs)


def wrapped(wrap, options):
    return {k: wrap(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}


SEEN = np.tri(3, 5, 1, dtype=bool)
PADDING = np.arange(5) >= np.array([[5], [2]])


@pytest.mark.parametrize(
    ("options", "key_heads"),
    [
        ({}, 4),
        ({"attn_mask": SEEN, "scale": 0.3}, 1),
        ({"attn_mask": SEEN & ~SEEN[0]}, 4),  # the first query sees nothing
        ({"attn_mask": normal(4, 1, 5)}, 4),
        ({"is_causal": True, "enable_gqa": True}, 2),
    ],
)
def test_scaled_dot_product_attention(options, key_heads, device):
    def call(wrap, module, *inputs):
        library = nn if wrap is mg.tensor else torch.nn.functional
        return library.scaled_dot_product_attention(*inputs, **wrapped(wrap, options))

    inputs = normal(2, 4, 3, 6), normal(2, key_heads, 5, 6, seed=1), normal(2, key_heads, 5, 7)
    compare(*[Calling(module, call) for module in twins(lambda n: n.Identity())], *inputs)


@pytest.mark.parametrize("result", [0, 1])
@pytest.mark.parametrize(
    ("options", "queries", "keys", "arguments"),
    [
        ({}, (3, 2), (5, 2), {"key_padding_mask": PADDING, "attn_mask": ~SEEN}),
        ({"bias": False}, (3,), (5,), {"key_padding_mask": PADDING[1]}),
        ({"batch_first": True}, (2, 3), (2, 5), {"attn_mask": normal(4, 3, 5)}),
        ({"kdim": 3, "vdim": 2}, (3, 2), (5, 2), {"average_attn_weights": False}),
        ({"add_bias_kv": True, "add_zero_attn": True}, (3, 2), (5, 2), {"attn_mask": ~SEEN}),
        ({}, (3,), (3,), {"attn_mask": ~np.tri(3, dtype=bool), "is_causal": True}),
    ],
)
def test_multihead_attention(options, queries, keys, arguments, result, device):
    def call(wrap, module, *inputs):
        both = module(*inputs, **wrapped(wrap, arguments))
        return both[result] + 0 * both[0].sum()  # so that every parameter has a gradient

    pair = twins(lambda n: n.MultiheadAttention(6, 2, **options))
    key, value = (
        normal(*keys, options.get("kdim", 6), seed=1),
        normal(*keys, options.get("vdim", 6)),
    )
    compare(*[Calling(module, call) for module in pair], normal(*queries, 6, seed=2), key, value)


CHECKED = sorted({row[0] for row in LAYERS + LOSSES} | {"Embedding", "MultiheadAttention"})


def test_every_layer_that_pytorch_has_is_checked():
    elsewhere = ("Module", "Parameter", "Sequential", "RNN", "GRU", "LSTM")
    shared = {name for name in nn.__all__ if inspect.isclass(getattr(torch.nn, name, None))}
    assert {name for name in shared if not name.startswith(elsewhere)} == set(CHECKED)


@pytest.mark.parametrize("name", CHECKED)
def test_arguments_have_pytorchs_order_and_defaults(name):
    ours, theirs = (inspect.signature(getattr(n, name).__init__).parameters for n in (nn, torch.nn))
    positional = [key for key, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == list(theirs)[: len(positional)]
    for key in (ours.keys() & theirs.keys()) - {"dtype"}:
        assert ours[key].default == theirs[key].default


@pytest.mark.parametrize("name", sorted(set(nn.__all__) & set(dir(torch.nn))))
def test_forward_names_its_input_as_pytorch_does(name):
    def first_argument(kind):
        return list(inspect.signature(kind.forward).parameters)[1]

    ours = getattr(nn, name)
    if getattr(ours, "forward", nn.Module.forward) is not nn.Module.forward:
        assert first_argument(ours) == first_argument(getattr(torch.nn, name))
