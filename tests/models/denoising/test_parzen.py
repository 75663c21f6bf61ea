import tracemalloc

import numpy as np
import pytest

from minigrad.models import parzen_bandwidth, parzen_log_likelihood
from minigrad.models.denoising import evaluation

CENTRES, POINTS = np.split(np.random.default_rng(0).standard_normal((70, 5)), [40])


@pytest.mark.parametrize("offset", [0, 1e7])
def test_the_density_is_the_mixture_of_gaussians(device, monkeypatch, offset):
    monkeypatch.setattr(evaluation, "_BLOCK", 280)  # blocks of 7 rows, and a short last one
    normal = pytest.importorskip("scipy.stats").multivariate_normal
    expected = np.log(np.mean([normal(c, 0.7**2).pdf(POINTS) for c in CENTRES], axis=0))
    result = parzen_log_likelihood(CENTRES + offset, POINTS + offset, 0.7)
    np.testing.assert_allclose(result, expected, atol=1e-6)


def test_a_far_point_has_a_finite_score():
    result = parzen_log_likelihood([[0]], [[100]], 0.1)
    assert result == pytest.approx([-500_000 - np.log(0.1 * np.sqrt(2 * np.pi))])


@pytest.mark.parametrize("scale", [1e-3, 50])
def test_the_bandwidth_is_the_best_on_a_fine_grid(device, scale):
    centres, points = scale * CENTRES, scale * POINTS
    grid = scale * np.geomspace(0.3, 2, 100)
    best = max(grid, key=lambda s: parzen_log_likelihood(centres, points, s).mean())
    assert parzen_bandwidth(centres, points) == pytest.approx(best, rel=0.02)


def test_memory_does_not_grow_with_the_number_of_pairs(monkeypatch):
    monkeypatch.setattr(evaluation, "_BLOCK", 10_000)
    points = np.linspace(0, 1, 2000)[:, None]
    tracemalloc.start()
    parzen_log_likelihood(points, points, 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2e6  # all distances at once would take 32 MB


def test_faulty_input_is_named():
    with pytest.raises(ValueError, match="also a centre"):
        parzen_bandwidth(CENTRES, CENTRES[:5])
    with pytest.raises(ValueError, match="bandwidth must be positive"):
        parzen_log_likelihood(CENTRES, POINTS, 0)
    with pytest.raises(ValueError, match="wrong width"):
        parzen_log_likelihood(CENTRES, POINTS[:, :2], 1)
