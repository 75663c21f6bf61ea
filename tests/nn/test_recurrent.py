"""The recurrent layers: the fast pass against the definition, and the definition against others."""

import functools
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell, unroll

GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}
LAYERS = [RNN, GRU, LSTM]


def normal(*shape):
    return mg.random.normal(shape, np.float64, "cpu").numpy()


def parts(state):
    return list(state) if isinstance(state, tuple) else [state]


def arguments(kind, n_steps):
    rows, n_parts = 3 * GATES[kind], 1 + (kind == "lstm")
    shapes = [(n_steps, 2, 4), (n_parts, 2, 3), (rows, 4), (rows, 3)] + [(rows,)] * 2
    return [normal(*shape) / 2 for shape in shapes]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("kind", "leaky"), [*((kind, False) for kind in GATES), ("tanh", True), ("relu", True)]
)
def test_fast_pass_matches_definition(kind, leaky, padded, device):
    inputs = [mg.tensor(a, requires_grad=True) for a in arguments(kind, 9)]
    leak = mg.tensor([0, 0.3, 0.9]) if leaky else None
    real = mg.tensor(normal(9, 2, 1) > -0.3).data if padded else None
    fast, plain = (f(*inputs, leak=leak, real=real, kind=kind) for f in (unroll, unroll.plain))
    assert_allclose(fast.numpy(), plain.numpy(), atol=1e-12)
    seed = normal(*plain.shape)
    expected = mg.gradients(plain, inputs, seed)
    for _ in range(2):  # the first backward pass must leave the saved values alone
        found = mg.gradients(fast, inputs, seed, retain_graph=True)
        for ours, theirs in zip(found, expected, strict=True):
            assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-11)


@pytest.mark.parametrize("kind", GATES)
def test_derivatives_to_second_order(kind):
    real = np.array([[1, 1], [1, 0], [0, 1]], bool)[..., None]
    run = functools.partial(unroll, leak=None, real=real, kind=kind)
    assert mg.gradcheck(run, *arguments(kind, 3), order=2)


def test_leaky_unit_has_its_closed_form():
    rnn = RNN(1, 2, bias=False, leak=[0.5, 0.9], dtype=np.float64)
    rnn.load_state_dict({"weight_ih_l0": [[1], [1]], "weight_hh_l0": np.zeros((2, 2))}, False)
    expected = np.tanh(1) * (1 - np.array([0.5, 0.9]) ** np.arange(1, 7)[:, None])
    assert_allclose(rnn(np.ones((6, 1)))[0].numpy(), expected)


@pytest.mark.parametrize(("layer", "cell"), [(RNN, RNNCell), (GRU, GRUCell), (LSTM, LSTMCell)])
def test_cell_steps_like_its_layer(layer, cell, device):
    options = {"leak": 0.25} if layer is RNN else {}
    layer, cell, x, state = layer(4, 3, **options), cell(4, 3, **options), normal(5, 2, 4), None
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer.state_dict().items()})
    for step in x:
        state = cell(step, state)
    for ours, theirs in zip(parts(state), parts(layer(x)[1]), strict=True):
        assert ours.dtype == theirs.dtype == np.float32
        assert_allclose(ours.numpy(), theirs.numpy()[0], atol=1e-6)


@pytest.mark.parametrize("layer", LAYERS)
def test_padding_affects_nothing(layer, device):
    net = layer(4, 3, num_layers=2, bidirectional=True, dtype=np.float64)
    x, lengths, weights = normal(5, 4, 4), [3, 5, 1, 0], list(net.parameters())
    for row, length in enumerate(lengths):
        x[length:, row] = np.nan
    output, last = net(x, lengths=lengths)
    total = 0
    for row, length in enumerate(lengths):
        assert not output.numpy()[length:, row].any()
        if length:
            alone, its_last = net(x[:length, row])
            assert_allclose(output.numpy()[:length, row], alone.numpy(), atol=1e-12)
            total = total + np.sum(alone**2) + np.sum(parts(its_last)[-1] ** 2)
    together = np.sum(output**2) + np.sum(parts(last)[-1] ** 2)
    found, expected = mg.gradients(together, weights), mg.gradients(total, weights)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-12)


def test_dropout_acts_between_layers_and_only_in_training():
    deep = GRU(4, 3, 2, dropout=0.5)
    with pytest.warns(UserWarning, match="num_layers"):
        shallow = GRU(4, 3, dropout=0.5)
    x = normal(5, 2, 4)
    assert_array_equal(shallow(x)[0].numpy(), shallow(x)[0].numpy())
    assert (deep(x)[0].numpy() != deep(x)[0].numpy()).any()
    assert_array_equal(deep.eval()(x)[0].numpy(), deep(x)[0].numpy())


@pytest.mark.parametrize("layer", LAYERS)
def test_vanishing_gradient_never_turns_subnormal(layer):
    x = mg.tensor(normal(400, 4, 4), np.float32, requires_grad=True)
    layer(4, 8)(x)[0][-1].sum().backward()
    sizes = np.abs(x.grad.numpy())
    assert not sizes[0].any()
    assert np.finfo(np.float32).tiny <= sizes[sizes > 0].min() < 1e-25


def test_memory_is_linear_in_the_length():
    def peak(n_steps):
        net, x = LSTM(4, 16), mg.random.normal((n_steps, 8, 4))
        tracemalloc.start()
        net(x)[0].sum().backward()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(500) < 10.5 * peak(50)


def test_no_transfer_to_the_host(transfers):
    LSTM(4, 3, 2, dropout=0.1)(normal(9, 2, 4), lengths=[9, 2])[0].sum().backward()
    if transfers.counted:
        assert transfers.to_host == 0


def test_saves_and_pickles(tmp_path):
    net, x = RNN(4, 3, 2, "relu", bidirectional=True, leak=np.array([0, 0.2, 0.5])), normal(5, 2, 4)
    mg.save(net, tmp_path / "net.npz")
    for copy in (mg.load(tmp_path / "net.npz"), pickle.loads(pickle.dumps(net))):
        assert_array_equal(copy(x)[0].numpy(), net(x)[0].numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GRU(4, 3)(normal(5, 2, 7)), r"expects shape \(time, batch, 4\)"),
        (lambda: GRU(4, 3)(np.zeros((0, 2, 4))), "at least one time step"),
        (lambda: GRU(4, 3)(normal(5, 2, 4), normal(2, 3)), r"shape \(1, 2, 3\)"),
        (lambda: GRU(4, 3)(normal(5, 2, 4), lengths=[6, 1]), "from 0 to 5"),
        (lambda: GRU(4, 3)(normal(5, 2, 4), lengths=[2]), "2 whole numbers"),
        (lambda: LSTM(4, 3)(normal(5, 2, 4), normal(1, 2, 3)), "a pair"),
        (lambda: LSTMCell(4, 3)(normal(5, 2, 4)), r"expects shape \(batch, 4\)"),
        (lambda: RNN(4, 3, nonlinearity="gelu"), "nonlinearity"),
        (lambda: RNN(4, 3, leak=1), "leak"),
        (lambda: RNN(4, 0), "at least 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
