"""Seasons and long holes, against series whose waves are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import minigrad as mg
from minigrad import models
from minigrad.models.sequence.seasons import Season

T = np.arange(1200)
GAP = (T % 190 >= 100) & (T % 190 < 126)


def waves(t, period=52.18):
    return 3 * np.sin(2 * np.pi * t / period) + np.cos(4 * np.pi * t / period)


def noise(seed=0):
    return np.random.default_rng(seed).normal(size=len(T))


def holed(x, gap=GAP):
    return np.where(gap, np.nan, x)[:, None]


def rms(x):
    return np.sqrt(np.mean(x**2))


def measured(series):
    season = Season(series.shape[1], "cpu", np.float32)
    season.measure(series)
    return season


def nade(n_hidden=2, **options):
    return models.BidirectionalNADE(1, n_hidden, output="gaussian", seed=0, **options)


SERIES = 300 + 0.03 * T + waves(T) + 0.35 * noise()


@pytest.mark.parametrize("period", [7, 52.18, 200])
def test_waves_are_found_through_holes_and_followed_from_any_phase(period):
    season = measured(holed(waves(T, period) + 0.3 * noise()))
    found = season.frequencies.numpy()[0]
    assert_allclose(np.sort(found[found > 0]), [1 / period, 2 / period], atol=0.1 / len(T))
    later = waves(np.arange(20_000) + 12_345.6, period)
    estimate = season.estimate(holed(later, np.resize(GAP, len(later))))[:, 0]
    assert rms(estimate - later) < 0.1 * rms(later)


@pytest.mark.parametrize("denominator", [[1], [1, -0.9], [1, -1], [1, -1.6, 0.8]])
def test_noise_has_no_season(denominator):
    """At a rate of 1 in 100, over 3 of 30 have a season once in 4,000 runs."""
    channels = np.hstack([holed(lfilter([1], denominator, noise(seed))) for seed in range(30)])
    assert measured(channels).frequencies.numpy().any(axis=1).sum() <= 3


def test_constant_short_and_unknown_series_have_no_season():
    for series in (np.ones((200, 1)), waves(T[:30, None], 4), np.full((200, 1), np.nan)):
        assert not measured(series).estimate(series).any()
    assert not measured(SERIES[:, None]).estimate(np.full((9, 1), np.nan)).any()


@pytest.mark.parametrize("training", [holed(SERIES), SERIES[77:, None]])
def test_half_a_season_is_filled_whether_or_not_training_had_holes(training, device):
    """The noise is 0.35, and straight lines are off by 1.9."""
    model = nade().fit([training], epochs=10)
    assert rms((model.impute(holed(SERIES), means=True)[:, 0] - SERIES)[GAP]) < 0.7
    first = GAP & (T < 190)
    filled = model.fill(SERIES[:, None], first, n_samples=300, context=20)[..., 0]
    assert rms((filled.mean(axis=0) - SERIES)[first]) < 0.8


def test_waves_without_noise_are_filled():
    exact = np.c_[np.sin(T / 5), np.ones(len(T)), np.sin(T * np.pi / 2), (-1.0) ** T]
    series = np.where(GAP[:, None], np.nan, exact)
    model = models.BidirectionalNADE(4, 2, output="gaussian", seed=0).fit([series], epochs=10)
    assert_allclose(model.impute(series, means=True), exact, atol=0.05)


def test_the_season_never_sees_the_steps_to_be_filled():
    mask, changed = T // 3 == 200, SERIES[:, None].copy()
    changed[mask] += 50
    fillings = [
        nade().fit([holed(SERIES)], epochs=1).fill(x, mask) for x in (SERIES[:, None], changed)
    ]
    assert_array_equal(*fillings)


def test_a_gaps_density_sums_to_one():
    model = nade(dtype=np.float64).fit([holed(SERIES)], epochs=1)
    values, step = np.linspace(-4, 4, 81, retstep=True)
    mask = T[:60] == 30
    trials = [(SERIES[:60] + value * mask)[:, None] for value in values]
    densities = np.exp(model.gap_log_likelihood(trials, [mask] * len(trials)))
    assert densities.sum() * step == pytest.approx(1, abs=1e-3)


def test_samples_have_the_waves():
    samples = nade().fit([(waves(T, 8) + 0.05 * noise())[:, None]], epochs=1).sample(5, 24)
    assert samples.std(axis=1).min() > 2 and rms(samples[:, 8:] - samples[:, :-8]) < 0.3


@pytest.mark.parametrize(
    ("gap", "length", "expected"),
    [(T % 9 == 0, None, 32), (GAP, None, 78), (GAP, 20, 20), (T // 300 == 1, None, 128)],
)
def test_windows_follow_the_holes(gap, length, expected):
    lengths = set()

    class Watched(models.BidirectionalNADE):
        def forward(self, x, *more):
            lengths.add(len(x))
            return super().forward(x, *more)

    Watched(1, 2, output="gaussian").fit([holed(SERIES, gap)], length=length, epochs=1)
    assert lengths == {expected}


def test_a_long_hole_sees_both_its_ends():
    ramp = T + 0.1 * noise()
    model, gap = nade().fit([ramp[:, None]], epochs=0), (T > 200) & (T < 400)
    mg.nn.init.zeros_(model.readout.direct.weight)
    assert_allclose(model.impute(holed(ramp, gap), means=True)[:, 0], ramp, atol=10)


def test_a_season_is_saved_and_resumed(tmp_path):
    def fit(epochs, **options):
        return nade().fit([holed(SERIES)], epochs=epochs, schedule=None, **options)

    fit(1, checkpoint=tmp_path / "run.npz")
    mg.save(fit(2, checkpoint=tmp_path / "run.npz", resume=True), tmp_path / "model.npz")
    whole, copy = fit(2), nade()
    copy.load_state_dict(whole.state_dict())
    for model in (mg.load(tmp_path / "model.npz"), copy):
        assert_array_equal(*(m.impute(holed(SERIES), means=True) for m in (model, whole)))


@pytest.mark.slow
def test_draws_in_long_holes_have_the_spread_of_the_errors():
    """The noise is 0.35, so neither narrow draws nor needlessly wide ones pass."""
    model = nade(16).fit([holed(SERIES)])
    draws = np.array([model.impute(holed(SERIES))[GAP, 0] for _ in range(20)])
    assert np.mean(abs(draws.mean(axis=0) - SERIES[GAP]) < 2 * draws.std(axis=0)) > 0.85
    assert draws.std(axis=0).mean() < 0.7
