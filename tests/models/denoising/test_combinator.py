import numpy as np
import pytest

import minigrad as mg
from minigrad import optim
from minigrad.models.denoising.ladder import Combinator, expressive, normalized_error

SHAPES = [(5, 3), (3, 2, 4, 3)]


def value_and_gradients(function, *arrays):
    inputs = [mg.tensor(array, requires_grad=True) for array in arrays]
    out = function(*inputs)
    weights = np.random.default_rng(1).normal(size=out.shape)
    return [out.numpy(), *[g.numpy() for g in mg.gradients(out, inputs, mg.tensor(weights))]]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("op", [expressive, normalized_error])
def test_fast_passes_match_their_definitions(op, shape, device):
    rng = np.random.default_rng(0)
    second = (5, shape[1], *[1] * (len(shape) - 2)) if op is expressive else shape
    arrays = rng.normal(size=shape), rng.normal(1, 2, size=second)
    assert op.fast_pass is not None
    fast, plain = value_and_gradients(op, *arrays), value_and_gradients(op.plain, *arrays)
    for ours, expected in zip(fast, plain, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-9, atol=1e-12)


def test_the_cost_compares_on_the_clean_batch_scale():
    denoised, clean = np.random.default_rng(0).normal(3, 2, size=(2, 6, 4))
    mean, std = clean.mean(axis=0), clean.std(axis=0)
    expected = np.mean(((denoised - mean) / std - (clean - mean) / std) ** 2)
    assert normalized_error(denoised, clean) == pytest.approx(expected)


def test_a_new_combinator_gives_zero():
    noisy, u = np.random.default_rng(0).normal(size=(2, 4, 3))
    assert not Combinator((3,))(noisy, u).numpy().any()


def test_it_learns_the_optimal_denoiser_of_gaussian_data():
    """Eq. 2.25, for units whose mean is a·u + b given the layer above."""
    slope, offset, std, noise = (
        np.array([0, 0, 1.5]),
        np.array([0, 1, -1]),
        np.array([2, 0.5, 1]),
        1,
    )
    rng = np.random.default_rng(0)
    u = rng.normal(size=(20000, 3))
    clean = slope * u + offset + std * rng.normal(size=u.shape)
    noisy = clean + noise * rng.normal(size=u.shape)
    combine = Combinator((3,), dtype=np.float64)

    def loss(noisy, u, clean):
        return np.mean((combine(noisy, u) - clean) ** 2)

    adam, decay = optim.Adam(combine.parameters(), lr=0.05), optim.linear_decay()
    optim.train(combine, loss, adam, (noisy, u, clean), epochs=15, batch_size=500, schedule=decay)
    mean, weight = slope * u + offset, std**2 / (std**2 + noise**2)
    error = combine(noisy, u).numpy() - ((noisy - mean) * weight + mean)
    # Returning the input or the mean would be off by 0.22 or more in every unit.
    assert np.sqrt(np.mean(error**2, axis=0)).max() < 0.04
