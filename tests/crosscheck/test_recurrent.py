"""PyTorch's recurrent weights load into our layers, and give its outputs and gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad.nn import recurrent

torch = pytest.importorskip("torch")

KINDS = [("RNN", {}), ("RNN", {"nonlinearity": "relu"}), ("GRU", {}), ("LSTM", {})]


def flat(result):
    return [x for part in result for x in flat(part)] if isinstance(result, tuple) else [result]


def compare(ours, name, options, x_shape, state_shape, lengths=None):
    torch.manual_seed(0)
    ours = getattr(ours, name)(4, 3, dtype=np.float64, **options)
    theirs = getattr(torch.nn, name)(4, 3, dtype=torch.float64, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    rng, paired = np.random.default_rng(0), "LSTM" in name
    arrays = [rng.normal(size=shape) for shape in [x_shape] + [state_shape] * (1 + paired)]

    x, *state = our_inputs = [mg.tensor(a, requires_grad=True) for a in arrays]
    padding = {"lengths": lengths} if lengths else {}
    found = flat(ours(x, tuple(state) if paired else state[0], **padding))

    x, *state = their_inputs = [torch.tensor(a, requires_grad=True) for a in arrays]
    if lengths:
        x = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    result = theirs(x, tuple(state) if paired else state[0])
    if lengths:
        result = torch.nn.utils.rnn.pad_packed_sequence(result[0])[0], result[1]
    expected = flat(result)

    for outputs in (found, expected):
        sum((output**3).sum() for output in outputs).backward()
    found += [value.grad for value in (*our_inputs, *ours.parameters())]
    expected += [value.grad for value in (*their_inputs, *theirs.parameters())]
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a.numpy(), b.detach().numpy(), atol=1e-11, strict=True)


@pytest.mark.parametrize(("name", "options"), KINDS)
@pytest.mark.parametrize(
    ("layout", "x_shape", "state_shape", "lengths"),
    [
        ({}, (9, 2, 4), (1, 2, 3), None),
        ({"bias": False, "batch_first": True}, (2, 5, 4), (1, 2, 3), None),
        ({"num_layers": 2, "batch_first": True}, (5, 4), (2, 3), None),
        ({"num_layers": 3, "bidirectional": True}, (5, 2, 4), (6, 2, 3), None),
        ({"num_layers": 2, "bidirectional": True}, (5, 3, 4), (4, 3, 3), [2, 5, 1]),
    ],
)
def test_layer(name, options, layout, x_shape, state_shape, lengths):
    compare(recurrent, name, options | layout, x_shape, state_shape, lengths)


@pytest.mark.parametrize(("name", "options"), KINDS)
@pytest.mark.parametrize(("batch", "bias"), [((2,), True), ((), False)])
def test_cell(name, options, batch, bias):
    compare(recurrent, f"{name}Cell", options | {"bias": bias}, (*batch, 4), (*batch, 3))
