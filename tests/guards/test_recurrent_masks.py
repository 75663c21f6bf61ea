"""A recurrent layer's fused pass leaves out what the loss does not use, as its definition does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import nn

LAYERS = {
    "tanh": lambda: nn.RNN(2, 3, dtype=np.float64),
    "leaky": lambda: nn.RNN(2, 3, nonlinearity="relu", leak=0.5, dtype=np.float64),
    "gru": lambda: nn.GRU(2, 3, dtype=np.float64),
    "two layers of lstm": lambda: nn.LSTM(2, 3, 2, dtype=np.float64),
}


@pytest.mark.parametrize("name", LAYERS)
def test_nan_after_the_last_used_step_changes_no_gradient(name, device):
    layer, clean = LAYERS[name](), np.random.default_rng(0).uniform(1, 2, (5, 3, 2))
    spoiled = clean.copy()
    spoiled[3:, 0] = spoiled[:, 2] = -1  # whose root is NaN

    def gradients(values, loss):
        x = mg.tensor(values, requires_grad=True)
        with np.errstate(invalid="ignore"):
            value = loss(np.sqrt(x))
        return [g.numpy() for g in mg.gradients(value, [x, *layer.parameters()])]

    def picked(x):
        out = layer(x)[0]
        return out[2, 0, 1] + out[4, 1].sum()

    def weighted(x):
        """The same loss, with no index."""
        weights = np.zeros((5, 3, 3))
        weights[2, 0, 1] = weights[4, 1] = 1
        return (layer(x)[0] * mg.tensor(weights)).sum()

    for found, expected in zip(gradients(spoiled, picked), gradients(clean, weighted), strict=True):
        assert_allclose(found, expected, atol=1e-12, equal_nan=False)


def test_nan_before_a_used_step_is_not_hidden(device):
    layer, x = nn.GRU(2, 3), np.ones((4, 2, 2), np.float32)
    x[1, 0] = np.nan
    layer(x)[0][3, 0].sum().backward()
    assert np.isnan(layer.weight_hh_l0.grad.numpy()).all()


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU])
def test_the_weights_of_an_unused_unit_get_no_nan(kind, device):
    layer = kind(2, 3)
    with np.errstate(invalid="ignore"):
        layer(np.float32([[[np.inf, 1]]]))[0][0, 0, 1].backward()
    assert not layer.weight_ih_l0.grad.numpy().reshape(-1, 3, 2)[:, [0, 2]].any()
