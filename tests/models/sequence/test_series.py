"""Real-valued series, against Gaussians in closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import minigrad as mg
from minigrad import models, nn
from minigrad.models.sequence import gaps
from minigrad.models.sequence.series import Reals

NETWORKS = [models.OneWayRNN, models.BidirectionalRNN, models.BidirectionalNADE]
RNG = np.random.default_rng(0)
WALK = np.cumsum(RNG.normal(size=(40, 3)), axis=0)
HOLED = np.where(RNG.random(WALK.shape) < 0.3, np.nan, WALK)


def new(network, channels=3, **options):
    sizes = [channels] + [4] * (network is not models.OneGram)
    return network(*sizes, output="gaussian", seed=0, dtype=np.float64, **options)


def ar1(network, correlation):
    """With no readout, the model is its starting guess."""
    model = new(network, 1)
    nn.init.zeros_(model.readout.direct.weight)
    model.distribution.correlation.edit()[...] = correlation
    return model


def conditional(x, mean, covariance):
    """The mean and covariance of the NaNs of a Gaussian vector, given its other entries."""
    holes = np.isnan(x)
    gain = np.linalg.solve(covariance[~holes][:, ~holes], covariance[~holes][:, holes]).T
    spread = covariance[holes][:, holes] - gain @ covariance[~holes][:, holes]
    return mean[holes] + gain @ (x - mean)[~holes], spread


def ar1_conditional(x, correlation):
    t = np.arange(len(x))
    return conditional(x, 0 * t, correlation ** np.abs(t - t[:, None]))


def test_a_step_is_a_gaussian_with_shared_factors():
    """The draws' bounds are over 5 standard errors, so false alarms are below 1e-5."""
    step, a = Reals(4, 2, "cpu", np.float64), RNG.normal(size=10) / 2
    w = step.loadings.edit()
    w[...] = [[1, 0], [-1, 0.5], [0.7, 1], [0, -1]]
    covariance = np.diag(np.exp(2 * a[4:8])) + (w * np.exp(2 * a[8:])) @ w.T
    x = np.array([0.5, np.nan, -1, np.nan])
    expected = stats.multivariate_normal(a[[0, 2]], covariance[::2, ::2]).logpdf(x[::2])
    assert_allclose(step.log_prob(x, a).item(), expected)
    assert abs(step.log_prob(np.full(4, np.nan), a).item()) < 1e-12

    mean, spread = conditional(x, a[:4], covariance)
    assert_allclose(step.complete(x, a, means=True), [0.5, mean[0], -1, mean[1]])
    draws = step.complete(np.tile(x, (20_000, 1)), np.tile(a, (20_000, 1)))[:, 1::2]
    assert_allclose(draws.mean(axis=0), mean, atol=0.04 * spread.max() ** 0.5)
    assert_allclose(np.cov(draws.T), spread, atol=0.06 * spread.max())
    assert not np.allclose(covariance[1::2, 1::2], spread, atol=0.06 * spread.max())


GAPPED = np.array([np.nan, 1.0, np.nan, np.nan, np.nan, -0.5, 0.2, np.nan, 1.5, np.nan])


def test_nade_starts_as_the_exact_ar1_bridge():
    model, holes = ar1(models.BidirectionalNADE, 0.8), np.isnan(GAPPED)
    mean, _ = ar1_conditional(GAPPED, 0.8)
    assert_allclose(model.impute(GAPPED[:, None], means=True)[holes, 0], mean)
    truth, mask = np.nan_to_num(GAPPED), holes & (np.arange(10) // 5 == 0)
    density = stats.multivariate_normal(*ar1_conditional(np.where(mask, np.nan, truth), 0.8))
    assert_allclose(model.gap_log_likelihood([truth[:, None]], [mask]), density.logpdf(truth[mask]))


@pytest.mark.parametrize("network", NETWORKS)
def test_means_are_conditional_on_both_sides(network, device):
    """The standard error is about 0.03, so 0.15 errs once in 10⁵. The past alone is 0.6 off."""
    mean, _ = ar1_conditional(GAPPED, 0.8)
    filled = ar1(network, 0.8).impute(GAPPED[:, None], means=True, n_samples=2000, sweeps=3)
    assert_allclose(filled[np.isnan(GAPPED), 0], mean, atol=0.15)


@pytest.mark.parametrize("network", NETWORKS)
def test_draws_join_up_across_the_stretches_of_a_long_series(network):
    """Given both ends, the two middle values of (0, ?, ?) have a correlation of 0.47 ± 0.04."""
    x = np.tile([0, np.nan, np.nan], 400)
    filled = ar1(network, 0.8).impute(x[:, None], context=1, n_samples=50).reshape(-1, 3)
    _, spread = ar1_conditional(x[:4], 0.8)
    assert not filled[:, 0].any()
    assert_allclose(np.cov(filled[:, 1:].T), spread, atol=0.11)


@pytest.mark.parametrize("total", [1, 12, 13, 50])
def test_stretches_keep_each_hole_once_with_its_context(total):
    kept_times = []
    for steps, kept in gaps.stretches(np.ones(total, bool), context=2, copies=1):
        for window, mask in zip(steps.T, kept.T, strict=True):
            first, last = window[mask][[0, -1]]
            assert window[0] <= max(first - 2, 0) and window[-1] >= min(last + 2, total - 1)
            kept_times += list(window[mask])
    assert sorted(kept_times) == list(range(total))


@pytest.mark.parametrize("network", NETWORKS)
def test_output_never_sees_its_own_step(network):
    model = new(network).fit([HOLED], epochs=1)
    changed = HOLED.copy()
    changed[20] = [5, np.nan, -5]
    first, second = (model(x[:, None]).numpy() for x in (HOLED, changed))
    assert_array_equal(first[20], second[20])
    assert (first[21] != second[21]).all()


def test_reading_in_pieces_and_padding_change_nothing(monkeypatch):
    model = new(models.OneWayRNN).fit([HOLED], epochs=1)
    whole, state = model.read(HOLED[:, None])[0].numpy(), None
    for start in range(0, 40, 3):
        part, state = model.read(HOLED[start : start + 3, None], state)
        assert_allclose(part.numpy(), whole[start : start + 3], atol=1e-12)
    alone = [-model.loss([x]).item() * len(x) for x in (WALK, WALK[:7])]
    assert_allclose(model.log_likelihood([WALK, WALK[:7]]), alone)


def test_the_gradient_with_holes_matches_finite_differences():
    model = new(models.BidirectionalRNN).fit([HOLED], epochs=1)
    model.zero_grad()
    model.loss([HOLED[:9], HOLED[9:14]]).backward()
    for parameter in model.parameters():
        losses, index = [], (-1,) * parameter.ndim
        for change in (1e-6, -2e-6):
            parameter.edit()[index] += change
            losses.append(model.loss([HOLED[:9], HOLED[9:14]]).item())
        assert parameter.grad.numpy()[index] == pytest.approx(
            (losses[0] - losses[1]) / 2e-6, abs=1e-4
        )


@pytest.mark.parametrize("network", [models.OneGram, *NETWORKS])
def test_results_follow_the_units(network, tmp_path):
    scale, shift, mask = np.array([1e-3, 1, 1e6]), [5, -1e3, 0], np.arange(40) == 9
    results = []
    for x in (HOLED, HOLED * scale + shift):
        mg.save(new(network).fit([x], epochs=2), tmp_path / "model.npz")
        model = mg.load(tmp_path / "model.npz")
        filled = model.impute(x, n_samples=5, sweeps=1)
        assert_array_equal(filled[~np.isnan(x)], x[~np.isnan(x)])
        results.append([filled, model.gap_log_likelihood([filled], [mask], 2, sweeps=1)])
    assert_allclose((results[1][0] - shift) / scale, results[0][0], atol=1e-5)
    assert_allclose(results[1][1], results[0][1] - np.log(scale).sum(), atol=1e-5)


def test_more_steps_make_no_more_transfers(transfers):
    def count(batch_size):
        model = new(models.OneWayRNN)
        transfers.reset()
        model.fit([HOLED], epochs=1, length=4, batch_size=batch_size)
        return transfers.to_host

    counts = count(5), count(10)
    if transfers.counted:
        assert counts[0] == counts[1]


def test_one_gram_is_each_channels_gaussian():
    expected = stats.norm(np.nanmean(HOLED, axis=0), np.nanstd(HOLED, axis=0)).logpdf(WALK).sum()
    assert_allclose(new(models.OneGram).fit([HOLED]).log_likelihood([WALK]), expected)


def test_learns_waves_and_a_copied_channel_from_data_with_holes():
    rng, t = np.random.default_rng(1), np.arange(700)
    noise = rng.normal(size=700)
    series = np.c_[np.sin(t / 1.5), noise, 50 * noise + 1000]
    holed = np.where(rng.random(series.shape) < 0.1, np.nan, series)
    model = models.BidirectionalNADE(3, 12, output="gaussian", seed=0)
    model.fit([holed[:600]], epochs=60, length=16, batch_size=20, lr=0.04)
    assert model.history[-1]["loss"] == pytest.approx(
        model.history[-1]["missing"] + model.history[-1]["known"]
    )
    test = series[600:].copy()
    test[t[:100] % 12 // 3 == 2, 0] = test[t[:100] % 7 == 0, 1] = np.nan
    errors = (model.impute(test, means=True) - series[600:])[np.isnan(test)]
    assert np.sqrt(np.mean(errors**2)) < 0.3  # the channels' means give 0.8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.fit(WALK), "lone sequence in a list"),
        (lambda m: m.fit([WALK * [1, np.nan, 1]]), "every value of channel 1"),
        (lambda m: m.fit([WALK * np.inf]), "finite"),
        (lambda m: m.fit([WALK * 1e300]), "too large"),
        (lambda m: m.impute(WALK[:, :2]), "wrong width"),
        (lambda m: m.impute([HOLED]), "one sequence"),
        (lambda m: m.impute(HOLED, context=0), "context"),
        (lambda m: m.log_likelihood([HOLED]), "NaN"),
        (lambda m: m.fill(WALK, np.arange(40) == 3, strategy="bayesian_mcmc"), "every value"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(new(models.OneWayRNN))


@pytest.mark.parametrize("network", [models.OneGram, *NETWORKS])
@pytest.mark.parametrize(
    ("output", "values"),
    [
        ("gaussian", WALK),
        ("gaussian", 19580329 + np.arange(120).reshape(40, 3)),
        ("bernoulli", 1 / (1 + np.exp(WALK))),
    ],
)
def test_known_cells_come_back_exactly_from_a_float32_model(network, output, values):
    sizes, mask = [3] + [2] * (network is not models.OneGram), np.arange(40) == 9
    model = network(*sizes, output=output, seed=0).fit([values], epochs=1)
    assert_array_equal(model.fill(values, mask, sweeps=1)[0, ~mask], values[~mask])
    for given in (values, np.where(mask[:, None], np.nan, values)):
        assert_array_equal(model.impute(given, n_samples=2, sweeps=1)[~mask], values[~mask])


@pytest.mark.parametrize("network", [models.OneGram, *NETWORKS])
def test_frames_keep_their_columns_and_may_hold_na(network):
    pd = pytest.importorskip("pandas")
    frame, mask = pd.DataFrame(WALK, columns=list("abc")), np.arange(40) == 9
    nullable = pd.DataFrame(HOLED, columns=list("abc")).convert_dtypes()
    first, second = (new(network).fit([x], epochs=1) for x in (nullable, HOLED))
    assert_array_equal(first.impute(nullable, sweeps=1), second.impute(HOLED, sweeps=1))
    for other in (frame[list("bac")], frame.rename(columns={"a": "z"})):
        for call in (
            lambda x: new(network).fit([frame, x], epochs=1),
            lambda x: first.fit([x], epochs=1),
            lambda x: first.loss([x]),
            lambda x: first.impute(x),
            lambda x: first.fill(x, mask),
            lambda x: first.gap_log_likelihood([x], [mask]),
        ):
            with pytest.raises(ValueError, match="columns"):
                call(other)
