import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import expit

import minigrad as mg
from minigrad import nn, optim, stochastic
from minigrad.distributions import Categorical
from minigrad.models import SFNN
from minigrad.saving.saveable import restore

RNG = np.random.default_rng(0)
X, Y = RNG.random((10, 3)), RNG.integers(0, 2, (10, 2))
# Six outputs that are all on or all off. The best NLL is log 2, and an MLP's best is 6 log 2.
BLANK, TWO_MODES = np.zeros((200, 1)), np.repeat([[0] * 6, [1] * 6], 100, axis=0)


def tiny(**options):
    model = SFNN([3, 2, 2, 2], seed=0, dtype=np.float64, **{"stochastic_fraction": 1} | options)
    shapes = {k: v.shape for k, v in model.state_dict().items() if "scaler" not in k}
    shapes.pop("deviation.floor", None)
    model.load_state_dict({k: np.random.default_rng(1).normal(size=s) for k, s in shapes.items()})
    return model


def mixture(model, x):
    """The weight, last hidden layer and output layer of each component of P(y | x), for one row."""
    components = [(1.0, x - model.input_mean.numpy() + 0.5)]
    for layer, n in zip(model.layers, model.n_stochastic, strict=False):
        grown = []
        for (weight, h), on in itertools.product(components, itertools.product([0, 1], repeat=n)):
            p = expit(layer.weight.numpy() @ (h - 0.5) + layer.bias.numpy())
            grown.append((weight * np.where(on, p[:n], 1 - p[:n]).prod(), np.r_[on, p[n:]]))
        components = grown
    weights, h = map(np.array, zip(*components, strict=True))
    return weights, h, (h - 0.5) @ model.layers[-1].weight.numpy().T + model.layers[-1].bias.numpy()


def deviations(model, h):
    """Each component's standard deviations, from its last hidden layer."""
    gain = 3 / h.shape[1] / np.sqrt(model.sizes[-1])
    shift = gain * (h - 0.5) @ model.deviation.weight.numpy().T
    return np.exp(model.log_std.numpy() + 5 * np.tanh(shift / 5))


def true_log_likelihood(model, x, y):
    weights, h, a = mixture(model, x)
    if model.output == "gaussian":
        return np.log(weights @ stats.norm.pdf(y, a, deviations(model, h)).prod(axis=1))
    return np.log(weights @ stats.bernoulli.pmf(y, expit(a)).prod(axis=1))


@pytest.mark.parametrize("output", ["bernoulli", "gaussian"])
@pytest.mark.parametrize("fraction", [1.0, 0.5, 0.0, [0.0, 1.0], [1.0, 0.0]])
def test_the_likelihood_matches_enumeration(output, fraction):
    """The weights' spread is below their mean here, so 0.03 is 6 standard errors of the log."""
    model = tiny(output=output, stochastic_fraction=fraction, estimator="exact")
    truth = [true_log_likelihood(model, x, y) for x, y in zip(X[:2], Y, strict=False)]
    assert model.loss(X[:2], Y[:2]).item() == pytest.approx(-np.mean(truth))
    assert_allclose(model.log_likelihood(X[:2], Y[:2], 40_500), truth, atol=0.03)


def test_the_gradient_of_a_hybrid_gaussian_network_matches_finite_differences():
    model = tiny(output="gaussian", stochastic_fraction=0.5, estimator="exact")
    model.loss(X[:1], Y[:1]).backward()
    for parameter in model.parameters():
        values, index = parameter.edit(), (-1,) * parameter.ndim
        values[index] += 1e-6
        above = true_log_likelihood(model, X[0], Y[0])
        values[index] -= 2e-6
        slope = (true_log_likelihood(model, X[0], Y[0]) - above) / 2e-6
        assert parameter.grad.numpy()[index] == pytest.approx(slope, abs=1e-4)


@pytest.mark.parametrize("output", ["bernoulli", "gaussian"])
def test_samples_and_summaries_match_enumeration(output):
    """Each bound is at least 5 standard errors, so false alarms are below 1e-5 in all."""
    model, n = tiny(output=output), 40_000
    weights, h, a = mixture(model, X[0])
    means = expit(a) if output == "bernoulli" else a
    noise = means * (1 - means) if output == "bernoulli" else deviations(model, h) ** 2
    mean = weights @ means
    variance = weights @ ((means - mean) ** 2 + noise)
    samples, margin = model.sample(X[:1], n)[0], 5 * np.sqrt(variance.max() / n)
    assert_allclose(samples.mean(axis=0), mean, atol=margin)
    assert_allclose(samples.var(axis=0), variance, rtol=0.06)
    assert_allclose(model.predict(X[:1], n)[0], mean, atol=margin)
    assert_allclose(model.transform(X[:1], n)[0], weights @ h, atol=2.5 / np.sqrt(n))
    assert len(np.unique(model.sample(X[:1], 500, means=True)[0].round(9), axis=0)) == 4


@pytest.mark.parametrize("output", ["bernoulli", "gaussian"])
def test_a_missing_target_is_summed_out_and_imputed_from_the_known_one(output):
    """The means' standard errors are below 0.006 and the draws' below 0.03: bounds of 5 or more."""
    model, y = tiny(output=output, estimator="exact"), np.array([[1, np.nan]])
    model.layers[-1].weight.edit()[...] = [[3, -3], [4, -2]]
    weights, h, a = mixture(model, X[0])
    means = expit(a) if output == "bernoulli" else a
    p = (
        means[:, 0]
        if output == "bernoulli"
        else stats.norm.pdf(1, a[:, 0], deviations(model, h)[:, 0])
    )
    assert model.loss(X[:1], y).item() == pytest.approx(-np.log(weights @ p))
    expected = (weights * p) @ means[:, 1] / (weights @ p)
    assert abs(expected - weights @ means[:, 1]) > 0.1  # what ignoring the known target gives
    assert_allclose(
        model.impute(X[:1], y, means=True, n_samples=100_000), [[1, expected]], atol=0.03
    )
    draws = model.impute(X[[0] * 4000], y[[0] * 4000], n_samples=200)
    assert_allclose(draws.mean(axis=0), [1, expected], atol=0.08 if output == "bernoulli" else 0.2)


def test_categorical_targets_are_class_numbers_or_one_hot_rows():
    model = tiny(output="categorical", estimator="exact")
    weights, _, a = mixture(model, X[0])
    p = weights @ expit(a[:, 1] - a[:, 0])
    for targets in ([1], [[0, 1]]):
        assert model.loss(X[:1], targets).item() == pytest.approx(-np.log(p))
    assert_allclose(
        model.impute(X[[0, 0]], [np.nan, 0], means=True, n_samples=40_000),
        [[1 - p, p], [1, 0]],
        atol=0.015,
    )
    assert (model.sample(X, 3).sum(axis=-1) == 1).all()


def test_groups_of_classes_are_learned_together_from_rows_with_holes():
    targets = np.tile([[1, 0, 1, 0, 0], [0, 1, 0, 0, 1.0]], (100, 1))
    targets[::5, :2] = np.nan
    model = SFNN([1, 4, 5], output=Categorical([2, 3]), seed=0).fit(
        BLANK, targets, epochs=100, lr=0.2
    )
    filled = model.impute(BLANK[:2], targets[[0, 5]], means=True)
    assert_allclose(filled[:, :2], np.eye(2), atol=0.15)


@pytest.mark.slow
def test_the_defaults_find_two_branches_in_raw_units():
    """The truth scores 0.88, and one Gaussian −1.45."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1.7, 1.7, (800, 1))
    y = rng.choice([-1, 1], x.shape) * (1 + 0.3 * x) + 0.05 * rng.normal(size=x.shape)
    x, y = 300 * x + 5000, 40 * y - 900
    model = SFNN([1, 16, 16, 1], output="gaussian", seed=0).fit(x[:500], y[:500])
    assert model.log_likelihood(x[500:], y[500:]).mean() + np.log(40) > 0.5


def rain(noise):
    """Half of the days are dry, and the others have a long tail. `noise` blurs the zeros."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 2))
    wet = rng.random(1200) < expit(x[:, 0])
    return x, (wet * rng.exponential(10, 1200) + rng.normal(0, noise, 1200))[:, None]


@pytest.mark.slow
def test_the_defaults_fit_a_spike_with_a_long_tail():
    x, y = rain(0.1)
    model = SFNN([2, 16, 16, 1], output="gaussian", seed=0).fit(x[:800], y[:800])
    x, y = x[800:], y[800:]
    dry, wet = stats.norm.pdf(y[:, 0], 0, 0.1), stats.exponnorm.pdf(y[:, 0], 100, 0, 0.1)
    truth = np.log(expit(-x[:, 0]) * dry + expit(x[:, 0]) * wet)
    assert model.log_likelihood(x, y, 500).mean() > truth.mean() - 0.2


@pytest.mark.slow
def test_exact_zeros_do_not_collapse_the_deviation():
    x, y = rain(0)
    model = SFNN([2, 16, 16, 1], output="gaussian", seed=0).fit(x[:800], y[:800])
    assert np.isfinite(model.log_likelihood(x[800:], y[800:])).all()
    # One Gaussian has 4% of its draws here, and the data 52%. Ten seeds gave 35% to 47%.
    assert 0.25 < np.mean(abs(model.sample(x[800:], 20)) < 0.5) < 0.6


@pytest.mark.slow
def test_many_samples_give_a_spike_its_share():
    """A seed gives 0.47 ± 0.025, so the median of three fails about once in a thousand."""
    x, y = rain(0)
    shares = []
    for seed in range(3):
        model = SFNN([2, 16, 16, 1], output="gaussian", n_samples=100, seed=seed)
        shares.append(np.mean(abs(model.fit(x[:800], y[:800]).sample(x[800:], 20)) < 0.5))
    assert np.median(shares) == pytest.approx(np.mean(y < 0.5), abs=0.1)


def test_only_a_target_with_a_much_repeated_value_gets_a_floor():
    y = np.c_[np.maximum(X[:, 0] - 0.5, 0), X[:, 1]]
    model = SFNN([3, 4, 2], output="gaussian").fit(X, y, epochs=0)
    model.log_std.edit()[...] = np.log(1e-6)
    assert_allclose(np.exp(model.distribution.log_std.numpy()), y.std(0) * [0.01, 1e-6], rtol=1e-3)


def test_draws_have_the_deviation_of_their_own_component():
    """A fair coin picks σ = 0.05 or 20. The bound is 6 standard errors, and one σ misses it."""
    model, x = SFNN([1, 1, 1], output="gaussian", seed=0), np.zeros((4000, 1))
    for parameter in model.parameters():
        parameter.edit()[...] = 0
    model.deviation.weight.edit()[...] = 2.3
    for draws in (model.sample(x), model.impute(x, x * np.nan, n_samples=5)):
        shares = [np.mean(abs(draws) < 0.2), np.mean(abs(draws) > 2)]
        assert_allclose(shares, [0.504, 0.46], atol=0.048)


def test_a_state_dict_with_one_deviation_keeps_it():
    model = tiny(output="gaussian", stochastic_fraction=0)
    model.load_state_dict({k: v for k, v in model.state_dict().items() if "deviation" not in k})
    expected = stats.norm.logpdf(Y, model.predict(X), np.exp(model.log_std.numpy())).sum(axis=1)
    assert_allclose(model.log_likelihood(X, Y), expected)


@pytest.mark.parametrize("optimizer", [None, optim.RMSprop])
def test_a_checkpoint_with_one_deviation_goes_on_as_it_began(optimizer, tmp_path):
    def train(model, **options):
        model.fit(X, X[:, :2], epochs=4, batch_size=4, optimizer=optimizer, **options)
        return model.state_dict()

    whole, begun, resumed = (SFNN([3, 4, 2], output="gaussian", seed=1) for _ in range(3))
    for model in (whole, begun):
        vars(model.deviation)["weight"] = mg.zeros((2, 4), np.float32)
    path = tmp_path / "checkpoint.npz"
    train(begun, checkpoint=path, stop=lambda history: len(history) == 2)
    saved = mg.load(path)
    del saved["model"]["deviation"]
    mg.save(saved, path)
    np.testing.assert_equal(train(resumed, checkpoint=path, resume=True), train(whole))


def test_results_follow_the_units():
    scale, shift = np.array([1e-3, 1e6]), [5, -1e7]
    first, second = (
        SFNN([3, 4, 4, 2], output="gaussian", seed=0, dtype=np.float64).fit(x, y, epochs=3)
        for x, y in [(X, Y), (1e4 * X - 7, Y * scale + shift)]
    )
    assert_allclose((second.sample(1e4 * X - 7) - shift) / scale, first.sample(X), atol=1e-6)
    moved = second.log_likelihood(1e4 * X - 7, Y * scale + shift)
    assert_allclose(moved, first.log_likelihood(X, Y) - np.log(scale).sum(), atol=1e-6)


def test_swapped_columns_of_inputs_or_targets_are_refused():
    pd = pytest.importorskip("pandas")
    x, y = pd.DataFrame(X, columns=["a", "b", "c"]), pd.DataFrame(Y, columns=["u", "v"])
    model = SFNN([3, 2, 2]).fit(x, y, epochs=1)
    assert np.isfinite(model.log_likelihood(x, y)).all()
    for frames, name in [((x[["b", "a", "c"]], y), "inputs"), ((x, y[["v", "u"]]), "targets")]:
        with pytest.raises(ValueError, match=name):
            model.log_likelihood(*frames)


def test_entropy_is_one_bit_for_fair_coins_and_zero_when_saturated():
    model = tiny(stochastic_fraction=0.5)
    for bias, bits in ((0, 1), (50, 0)):
        for layer in model.layers:
            layer.weight.edit()[...], layer.bias.edit()[...] = 0, bias
        assert_allclose(model.entropy(X), bits, atol=1e-12)


@pytest.mark.parametrize("estimator", ["straight_through", "vimco", "centred"])
def test_several_samples_learn_two_modes(estimator):
    model = SFNN([1, 4, 6], estimator=estimator, n_samples=10, seed=0)
    model.fit(BLANK, TWO_MODES, epochs=100, lr=0.2)
    assert -model.log_likelihood(BLANK, TWO_MODES).mean() < 1.5


def test_one_sample_makes_the_network_deterministic():
    y = np.tile(np.eye(2), (50, 1))[:, [0, 0, 1, 1]]
    x = np.c_[np.where(np.arange(100) < 80, y[:, 0], y[:, 2])]  # right four times out of five
    one, many = (
        SFNN([1, 4, 4], n_samples=m, seed=0).fit(x, y, epochs=200, lr=0.3) for m in (1, 20)
    )
    spreads = [net.sample(x, 50, means=True).std(axis=1).mean() for net in (one, many)]
    assert spreads[0] < 0.05 < 0.25 < spreads[1]
    assert many.log_likelihood(x, y).mean() > one.log_likelihood(x, y).mean() + 0.5


def test_the_first_product_is_computed_once_for_all_samples(monkeypatch):
    shapes, forward = [], nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda s, x: shapes.append(x.shape) or forward(s, x))
    tiny(n_samples=7).loss(X, Y)
    assert shapes == [(10, 3), (7, 10, 2), (7, 10, 2)]


def test_a_thousand_test_samples_fit_in_little_memory():
    model, rows = SFNN([50, 50, 50]), np.zeros((200, 50))  # all samples at once would take 40 MB
    tracemalloc.start()
    model.log_likelihood(rows, rows, n_samples=1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.parametrize("estimator", stochastic.ESTIMATORS)
def test_every_estimator_trains_with_no_transfer_in_a_step(estimator, transfers):
    counts = []
    for batch_size in (10, 3):
        model = SFNN([3, 2, 2, 2], stochastic_fraction=0.5, estimator=estimator, n_samples=2)
        before = model.layers[0].weight.numpy()
        transfers.reset()
        model.fit(X, Y, epochs=1, batch_size=batch_size, binarize=True)
        counts.append((transfers.to_host, transfers.to_device))
    if transfers.counted:
        assert counts[0] == counts[1]
    assert np.all(model.layers[0].weight.numpy() != before)


@pytest.mark.parametrize("output", ["bernoulli", "gaussian"])
def test_reports_are_numpy_arrays_on_each_device(output, device):
    model = SFNN([3, 4, 2], output=output).fit(X.tolist(), Y.astype(bool), epochs=1, batch_size=7)
    x = X[:1]
    results = model.log_likelihood(x, Y[:1]), model.predict(x), model.transform(x), model.entropy(x)
    results += (model.sample(x, 5),)
    assert [r.shape for r in results] == [(1,), (1, 2), (1, 4), (1,), (1, 5, 2)]
    assert all(type(r) is np.ndarray and r.dtype == np.float32 for r in results)


def test_copies_continue_as_the_original_does(tmp_path):
    model = SFNN([3, 4, 2], estimator=stochastic.Reinforce("per_unit"), output="gaussian")
    mg.save(model.fit(X, Y, epochs=2), tmp_path / "model.npz")
    copies = [mg.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))]
    expected = model.fit(X, Y, epochs=2).sample(X)
    for copy in copies:
        assert_array_equal(copy.fit(X, Y, epochs=2).sample(X), expected)


def test_resuming_is_bit_for_bit(tmp_path):
    def train(**options):
        model = SFNN([3, 4, 2], estimator="reinforce_per_unit", seed=1)
        return model.fit(X, Y, epochs=4, batch_size=4, binarize=True, **options)

    path = tmp_path / "checkpoint.npz"
    train(checkpoint=path, stop=lambda history: len(history) == 2)
    np.testing.assert_equal(train(checkpoint=path, resume=True).state_dict(), train().state_dict())


def test_a_checkpoint_of_format_1_keeps_the_estimator_that_it_had():
    """Such a file has an object's attributes, and not its class."""
    for given, kept in [(None, stochastic.StraightThrough), ("vimco", stochastic.VIMCO)]:
        model = SFNN([3, 4, 2], output="gaussian", estimator=given)
        restore(model, {"estimator": {}, "n_stochastic": [4], "history": []})
        assert type(model.estimator) is kept and model.n_stochastic == [4]


def test_the_loss_uses_the_distribution_of_a_subclass():
    class OneOfTwo(SFNN):
        distribution = Categorical()

    y, options = np.eye(2)[Y[:, 0]], {"sizes": [3, 4, 2], "seed": 0}
    expected = SFNN(output="categorical", **options).loss(X, y)
    assert OneOfTwo(**options).loss(X, y).item() == expected.item()


def test_fitting_keeps_weights_that_were_loaded():
    model = tiny()
    before = model.state_dict()
    np.testing.assert_equal(model.fit(X, Y, epochs=0).state_dict(), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SFNN([3, 2]), "sizes"),
        (lambda: SFNN([3, 2, 2], output="poisson"), "output"),
        (lambda: SFNN([3, 2, 2], stochastic_fraction=[1, 1]), "stochastic_fraction"),
        (lambda: SFNN([3, 2, 2], estimator="vimco", n_samples=1), "with the others"),
        (lambda: SFNN([3, 30, 2], estimator="exact").fit(X, Y), "too large"),
        (lambda: tiny().fit(X, Y[:5]), "5 targets for 10 inputs"),
        (lambda: SFNN([2.5, 3, 2]), "whole number"),
        (lambda: SFNN([3, 3, 2], n_samples=2.5), "whole number"),
        (lambda: tiny().sample(X, 2.5), "whole number"),
        (lambda: tiny().fit(X, 2 * Y), r"targets must lie in \[0, 1\]"),
        (lambda: tiny().fit(X - 1, Y, binarize=True), r"\[0, 1\]"),
        (lambda: tiny().loss(X, Y[:1]), "1 targets for 10 inputs"),
        (lambda: tiny().loss(mg.tensor(X), mg.tensor(Y[:1])), "expected inputs"),
        (lambda: tiny().fit(X, Y * [1, np.nan]), "column 1 of the targets is all NaN"),
        (lambda: tiny(output="categorical").fit(X, np.ones((10, 2))), "sum to 1"),
        (lambda: tiny(output="categorical").fit(X[:1], [[1, np.nan]]), "all NaN"),
        (lambda: tiny(output="categorical").fit(X[:1], [2]), "from 0 to 1"),
        (lambda: tiny().predict(Y), "width"),
        (lambda: tiny().log_likelihood(X, Y, 0), "at least 1"),
    ],
)
def test_errors_say_why(call, message):
    with pytest.raises(ValueError, match=message):
        call()
