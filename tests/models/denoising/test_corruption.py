"""Each frequency is held to 5 standard errors: a false alarm about once in a million."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.arrays import devices
from minigrad.models import GaussianCorruption, MaskingCorruption, SaltAndPepperCorruption

N = 40_000
PROCESSES = [GaussianCorruption, MaskingCorruption, SaltAndPepperCorruption]


def corrupted(process):
    x = devices.asarray(np.full(N, 0.25, np.float32))
    return devices.asarray(process(x, mg.random.Generator(0)), "cpu")


def occurs_with(probability, events):
    return abs(events.mean() - probability) < 5 * (probability * (1 - probability) / N) ** 0.5


def test_gaussian_noise_has_the_normal_distribution(device):
    noise = corrupted(GaussianCorruption(2)) - 0.25
    assert occurs_with(0.5, noise < 0)
    assert occurs_with(0.841345, noise < 2)
    assert not occurs_with(0.841345, noise < 2**0.5)  # as if 2 were the variance


def test_masking_zeroes_some_entries_and_keeps_the_rest(device):
    x = corrupted(MaskingCorruption(0.3))
    assert set(x) == {0, 0.25}
    assert occurs_with(0.3, x == 0)


def test_salt_and_pepper_tosses_a_fair_coin(device):
    x = corrupted(SaltAndPepperCorruption(0.4))
    assert set(x) == {0, 0.25, 1}
    assert occurs_with(0.2, x == 0)
    assert occurs_with(0.2, x == 1)
    assert not occurs_with(0.4, x == 1)


@pytest.mark.parametrize("process", PROCESSES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_input_and_its_type_are_kept_and_level_zero_does_nothing(process, dtype):
    x = np.full((3, 4), 0.25, dtype)
    x.flags.writeable = False
    assert process(0.5)(x, mg.random.Generator(0)).dtype == dtype
    np.testing.assert_array_equal(process(0)(x, mg.random.Generator(0)), x)


@pytest.mark.parametrize("process", PROCESSES)
def test_booleans_count_as_numbers(process):
    bits = np.arange(20) % 2 == 0
    results = [process(0.5)(x, mg.random.Generator(0)) for x in (bits, bits.astype(np.float32))]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("process", PROCESSES)
def test_gradients_reach_the_entries_that_survive(process):
    x = mg.tensor(np.full(50, 0.25), requires_grad=True)
    y = process(0.5)(x, mg.random.Generator(0))
    y.sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), ~np.isin(y.numpy(), (0, 1)))


@pytest.mark.parametrize("process", PROCESSES)
@pytest.mark.parametrize("level", [-0.1, np.nan, np.inf])
def test_impossible_levels_are_refused(process, level):
    with pytest.raises(ValueError, match=str(level)):
        process(level)
