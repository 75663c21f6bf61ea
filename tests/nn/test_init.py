import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import init

FAN_IN, FAN_OUT = 50 * 4, 200 * 4


@pytest.mark.parametrize(
    ("fill", "options", "variance"),
    [
        (init.uniform_, {"a": -1, "b": 2}, 1),  # as a mean square
        (init.normal_, {"mean": 1, "std": 2}, 5),
        (init.xavier_uniform_, {"gain": 2}, 8 / (FAN_IN + FAN_OUT)),
        (init.xavier_normal_, {}, 2 / (FAN_IN + FAN_OUT)),
        (init.kaiming_uniform_, {"a": 0.5}, 1.6 / FAN_IN),
        (init.kaiming_normal_, {"mode": "fan_out", "nonlinearity": "tanh"}, 25 / 9 / FAN_OUT),
    ],
)
def test_variance(fill, options, variance, device):
    """Five standard errors, or 3.5%: a false alarm once in 10⁶. A wrong fan is off fourfold."""
    weight = nn.Conv2d(50, 200, 2).weight
    assert fill(weight, **options) is weight
    assert abs(np.mean(weight.numpy() ** 2) / variance - 1) < 5 * math.sqrt(2 / weight.size)


def test_constants_can_fill_part_of_a_parameter(device):
    weight = init.eye_(nn.Linear(3, 2).weight)
    init.constant_(weight[:, 2], 7)
    assert weight.tolist() == [[1, 0, 7], [0, 1, 7]]
    assert init.ones_(weight).numpy().all() and not init.zeros_(weight).numpy().any()


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (4, 2, 2, 2)])
def test_orthogonal(shape, device):
    matrix = init.orthogonal_(mg.zeros(shape), gain=2).numpy().reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-6)


def test_orthogonal_favours_no_sign():
    """A false alarm once in 2²⁹. QR alone makes this entry negative every time."""
    assert len({init.orthogonal_(mg.zeros((2, 2)))[0, 0].item() > 0 for _ in range(30)}) == 2


def test_sparse_then_spectral_radius(device):
    weight = nn.Linear(20, 20).weight
    init.sparse_(weight.T, 0.75)
    values = init.spectral_radius_(weight, 1.1).numpy()
    assert np.count_nonzero(values, axis=1).tolist() == [5] * 20
    assert np.abs(np.linalg.eigvals(values)).max() == pytest.approx(1.1, rel=1e-5)


def test_filling_a_weight_invalidates_a_graph_that_used_it():
    layer = nn.Linear(2, 2)
    out = layer([1, 2]).sum()
    init.zeros_(layer.weight)
    with pytest.raises(RuntimeError, match="changed in place"):
        out.backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: init.xavier_normal_(mg.ones(3)), "at least 2 axes"),
        (lambda: init.kaiming_normal_(mg.ones((2, 2)), mode="both"), "mode"),
        (lambda: init.calculate_gain("swish"), "unknown nonlinearity"),
        (lambda: init.sparse_(mg.ones((2, 2)), 2), "sparsity"),
        (lambda: init.spectral_radius_(mg.ones((2, 3))), "square"),
        (lambda: init.spectral_radius_(mg.zeros((2, 2))), "every eigenvalue is 0"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
