import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import models, nn


@pytest.mark.parametrize("leak", [None, [0, 0.5, 0.9]])
@pytest.mark.parametrize("units", ["tanh", "relu"])
def test_matches_the_definition_by_autodiff(units, leak, device):
    options = {"nonlinearity": units, "leak": leak, "dtype": np.float64}
    rnn, cell = nn.RNN(2, 3, batch_first=True, **options), nn.RNNCell(2, 3, **options)
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in rnn.state_dict().items()})
    x, mix = mg.random.normal((4, 5, 2), np.float64), mg.random.normal((4, 5, 3), np.float64)
    outputs = rnn(x)[0]
    penalty = models.propagation_penalty(rnn, outputs, (outputs * mix).sum())

    states = [cell(x[:, 0])]
    for t in range(1, 5):
        states.append(cell(x[:, t], states[-1]))
    errors, terms = mg.gradients((np.stack(states, 1) * mix).sum(), states), []
    for t in range(1, 5):
        before = mg.tensor(states[t - 1].detach(), requires_grad=True)
        (back,) = mg.gradients(cell(x[:, t], before), [before], errors[t])
        ratio = np.linalg.norm(back.numpy(), axis=1) / np.linalg.norm(errors[t].numpy(), axis=1)
        terms.append((ratio - 1) ** 2)
    assert_allclose(penalty.item(), np.mean(terms))


def test_closed_form_for_a_scaled_rotation():
    """With no input the network is linear, so W = cQ gives Ω = (c − 1)² and dΩ/dc = 2(c − 1)."""
    rnn = nn.RNN(1, 4, bias=False)
    weight = nn.init.orthogonal_(rnn.weight_hh_l0, gain=0.7)
    outputs = rnn(np.zeros((300, 1)))[0]
    penalty = models.propagation_penalty(rnn, outputs, outputs[-5].sum())
    penalty.backward()
    assert_allclose(penalty.item(), 0.09, rtol=1e-4)
    assert_allclose((weight.grad.numpy() * weight.numpy() / 0.7).sum(), -0.6, rtol=1e-4)
    assert rnn.weight_ih_l0.grad is None


def test_refuses_other_layers():
    with pytest.raises(ValueError, match="one layer"):
        models.propagation_penalty(nn.GRU(1, 2), None, None)
