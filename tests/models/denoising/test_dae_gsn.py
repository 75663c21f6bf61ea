import itertools
import pickle

import numpy as np
import pytest

import minigrad as mg
from minigrad import data
from minigrad.models import DAE, GSN, GaussianCorruption, MaskingCorruption, SaltAndPepperCorruption

ROWS = np.random.default_rng(0).random((23, 6)) > 0.5
BUILDERS = {
    "dae": lambda **options: DAE(6, 4, walkback=2, **options),
    "gaussian dae": lambda **options: DAE(6, 4, output="gaussian", **options),
    "gsn": lambda **options: GSN(6, [5, 4, 3], **options),
}
every_model = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


def sigmoid(a):
    return 1 / (1 + np.exp(-a))


def randomised(model, scale=1.0):
    rng = np.random.default_rng(1)
    weights = {k: rng.normal(0, scale, v.shape) for k, v in model.named_parameters()}
    model.load_state_dict(weights)
    return weights


def assert_same_weights(a, b):
    np.testing.assert_equal(a.state_dict(), b.state_dict())


# A DAE on three bits, whose chain is an 8×8 matrix.
STATES = np.array(list(itertools.product([0.0, 1.0], repeat=3)))


def factorial(means):
    """The probability of each state, for each row of Bernoulli means."""
    return np.where(STATES, means[:, None], 1 - means[:, None]).prod(axis=2)


def enumerated(w, flip=0.2):
    """C(x̃ | x), and the means of P(x | x̃)."""
    hidden = sigmoid(STATES @ w["encoder.weight"].T + w["encoder.bias"])
    means = sigmoid(hidden @ w["encoder.weight"] + w["visible_bias"])
    return factorial(abs(STATES - flip)), means


def follows(p, samples):
    """Pearson's test with at most 7 degrees of freedom: a false alarm under once in 10⁴."""
    counts = np.bincount((samples @ [4, 2, 1]).astype(int), minlength=8)
    expected = np.maximum(len(samples) * p, 1e-9)
    return np.sum((counts - expected) ** 2 / expected) < 29.9


@pytest.mark.parametrize("clamped", [False, True])
def test_samples_follow_the_chains_exact_stationary_distribution(device, clamped):
    dae = DAE(3, 4, corruption=SaltAndPepperCorruption(0.4), seed=0)
    w = np.array([[4, 4, 0], [0, 4, -3], [2, 3, 3], [-1, 0, 4]])  # strong enough to hold a memory
    weights = {"encoder.weight": w, "encoder.bias": -w.sum(1) / 2, "visible_bias": -w.sum(0) / 2}
    dae.load_state_dict(weights)

    def stationary(flip):
        corrupt, means = enumerated(weights, flip)
        if clamped:
            means[:, 0] = 1
        return np.linalg.matrix_power(corrupt @ factorial(means), 100)[7]

    if clamped:
        samples = dae.impute([[1, np.nan, np.nan]] * 10_000, steps=30)
    else:
        samples = dae.sample(10_000, steps=30)
    assert follows(stationary(0.2), samples)
    assert not follows(stationary(0.4), samples)
    if clamped:  # 30,000 correlated steps: the error's deviation is under 0.005
        means = dae.impute([[1, np.nan, np.nan]] * 3, means=True)
        np.testing.assert_allclose(means, [stationary(0.2) @ STATES] * 3, atol=0.025)


def test_the_walkback_loss_has_its_exact_expectation():
    """Within 5 standard errors: a false alarm about once in a million."""
    dae = DAE(3, 4, corruption=SaltAndPepperCorruption(0.4), walkback=3, seed=0)
    corrupt, means = enumerated(randomised(dae, 1.5))
    x, costs = np.eye(8)[1], []
    for _ in range(3):
        costs.append(x @ corrupt @ -np.log(factorial(means)[:, 1]))
        x = x @ corrupt @ factorial(means)
    losses = [dae.loss(STATES[[1] * 500]).item() for _ in range(100)]
    margin = 5 * np.std(losses) / 10
    assert abs(np.mean(losses) - np.mean(costs)) < margin
    assert abs(np.mean(losses) - costs[0]) > margin  # as if every step started from the data


class Recorded(GaussianCorruption):
    """Adds a constant in place of noise, and keeps what it was given."""

    def __call__(self, x, rng):
        self._inputs.append(np.array(mg.raw(x)))
        return x + self.std


def recorded(constant):
    process = Recorded(constant)
    process._inputs = []
    return process


@pytest.mark.parametrize("sizes", [[5], [5, 4], [5, 4, 3], [5, 4, 3, 2]])
@pytest.mark.parametrize("noisy_first", [False, True])
def test_a_gsn_updates_the_odd_layers_and_then_the_even_ones(sizes, noisy_first):
    gsn = GSN(6, sizes, corruption=recorded(0.1), noisy_first_layer=noisy_first, dtype=np.float64)
    gsn.pre_noise, gsn.post_noise = recorded(0.2), recorded(0.3)
    w, depth = randomised(gsn), len(sizes)
    means = gsn.chain(ROWS, 5, means=True)
    h = [None, *(np.zeros((len(ROWS), size)) for size in sizes)]
    for x, mean in zip(gsn.corruption._inputs, means, strict=True):
        h[0] = x + 0.1
        for i in [*range(1, depth + 1, 2), *range(2, depth + 1, 2)]:
            a = h[i - 1] @ w[f"layers.{i - 1}.weight"].T + w[f"layers.{i - 1}.bias"]
            a += h[i + 1] @ w[f"layers.{i}.weight"] if i < depth else 0
            h[i] = np.tanh(a + 0.2) + 0.3 if i > 1 or noisy_first else np.tanh(a)
        np.testing.assert_allclose(mean, sigmoid(h[1] @ w["layers.0.weight"] + w["visible_bias"]))


@every_model
def test_the_gradient_matches_finite_differences_under_the_same_noise(build):
    model = build(seed=0, dtype=np.float64)
    start, state = randomised(model, 0.5), model.rng.state

    def loss(name, step):
        model.load_state_dict(start | {name: start[name] + step})
        model.rng.state = state
        return model.loss(ROWS)

    loss("visible_bias", 0).backward()
    for name, parameter in model.named_parameters():
        direction = np.random.default_rng(2).standard_normal(parameter.shape)
        slope = (loss(name, 1e-6 * direction) - loss(name, -1e-6 * direction)).item() / 2e-6
        assert np.sum(parameter.grad.numpy() * direction) == pytest.approx(slope, rel=1e-5)


def test_a_dae_learns_the_score_and_the_spread_of_gaussian_data():
    # With x ~ N(3, 2²) and noise of 1.5, x̃ has variance 6.25 and x given x̃ has variance 1.44.
    rows = np.random.default_rng(0).normal(3, 2, (4000, 1))
    dae = DAE(1, 20, corruption=GaussianCorruption(1.5), output="gaussian", seed=0)
    dae.fit(rows, epochs=60, batch_size=200, lr=0.05)
    x = np.linspace(0, 6, 7)[:, None]
    np.testing.assert_allclose(dae.score_estimate(x), (3 - x) / 6.25, atol=0.05)
    np.testing.assert_allclose(dae.reconstruct(x), 3 + (x - 3) * 4 / 6.25, atol=0.12)
    assert dae.history[-1]["loss"] == pytest.approx(np.log(2 * np.pi * np.e * 1.44) / 2, abs=0.05)
    samples = dae.sample(4000, steps=20)
    assert (samples.mean(), samples.std()) == pytest.approx((3, 2), abs=0.2)


def test_a_given_noise_leaves_the_data_its_scale_unless_that_is_extreme():
    rows = np.array([[-1.0], [1.0]]) * [1e-3, 0.5, 10, 1600]
    dae = DAE(4, 2, corruption=GaussianCorruption(1), output="gaussian").fit(rows, epochs=0)
    np.testing.assert_allclose(dae.scaler(rows)[1], [0.25, 0.5, 10, 16], rtol=1e-5)


def test_a_gsn_with_default_settings_inpaints_better_than_the_mean_image():
    train, test = np.split(data.digits()[0].round(), [1500])
    gsn = GSN(64, [64, 16], seed=0).fit(train, epochs=30)
    known = np.arange(64) % 3 > 0
    filled = gsn.chain(test, 30, known=known, means=True).mean(axis=0)  # E[x | known]
    np.testing.assert_array_equal(filled[:, known], test[:, known])
    errors = [np.mean((guess - test)[:, ~known] ** 2) for guess in (filled, train.mean(axis=0))]
    assert errors[0] < 0.9 * errors[1]


BITS = np.array(list(itertools.product([0, 1], repeat=4)))
BARS = np.unique(np.r_[np.repeat(BITS, 4, 1), np.tile(BITS, 4)], axis=0)


def with_holes(rows, share=0.2):
    return np.where(np.random.default_rng(0).random(rows.shape) < share, np.nan, rows)


@pytest.mark.parametrize(
    ("build", "holes"),
    [
        (lambda: DAE(16, 64, seed=0), 0),
        pytest.param(lambda: DAE(16, 64, seed=0), 0.3, marks=pytest.mark.slow),
        pytest.param(lambda: GSN(16, [64, 32], seed=0), 0, marks=pytest.mark.slow),
    ],
)
def test_the_defaults_sample_bars_and_stripes(build, holes):
    samples = build().fit(with_holes(np.tile(BARS, (34, 1)), holes)).sample(300)
    matches = (samples[:, None] == BARS).all(axis=2)
    assert matches.any(axis=1).mean() > 0.6
    assert matches.any(axis=0).sum() > 20  # of the 30 patterns


def test_a_raw_table_with_holes_is_filled_with_its_conditional_means():
    rng = np.random.default_rng(0)
    covariance, scale, offset = 0.2 * np.eye(4) + 0.8, np.array([1e-3, 1, 50, 1e4]), [0, -7, 1e4, 0]
    z = rng.multivariate_normal(np.zeros(4), covariance, 1000)
    dae = DAE(4, 16, output="gaussian", seed=0).fit(with_holes(z * scale + offset), epochs=60)
    table = np.where([True, True, False, True], z[:100] * scale + offset, np.nan).astype(np.float32)
    filled = dae.impute(table, means=True)
    np.testing.assert_array_equal(filled[:, [0, 1, 3]], table[:, [0, 1, 3]])
    exact = z[:100, [0, 1, 3]].sum(axis=1) * 0.8 / 2.6
    assert np.sqrt(np.mean(((filled[:, 2] - 1e4) / 50 - exact) ** 2)) < 0.15  # a draw's is 0.5
    samples = (dae.sample(2000, steps=50) - offset) / scale
    np.testing.assert_allclose(np.cov(samples.T), covariance, atol=0.3)


@pytest.mark.parametrize("hidden", [4, [5, 4]])
@pytest.mark.parametrize("noise", [None, 0.3])
def test_gaussian_results_are_in_the_datas_units(hidden, noise):
    """Changing the data's units only rescales the results, if the corruption is rescaled too."""

    def results(scale, offset):
        corruption = noise and GaussianCorruption(noise * scale)
        model = (DAE if hidden == 4 else GSN)(
            6, hidden, output="gaussian", corruption=corruption, seed=0, dtype=np.float64
        )
        x = ROWS * scale + offset
        model.fit(with_holes(x), epochs=2)
        found = [
            model.reconstruct(x),
            model.sample(2, steps=3),
            model.impute(with_holes(x), steps=3),
        ]
        found = [(values - offset) / scale for values in found]
        found += [model.transform(x), model.loss(x).item() - 6 * np.log(scale)]
        return [*found, model.score_estimate(x) * scale] if hidden == 4 else found

    for raw, plain in zip(results(300.0, -5e3), results(50.0 if noise else 1.0, 0.0), strict=True):
        np.testing.assert_allclose(raw, plain, atol=1e-6)


@every_model
def test_every_verb_works_on_either_device(device, build):
    model = build(seed=0).fit(ROWS.tolist(), epochs=2, batch_size=11)
    results = {
        (3, 6): model.sample(3, steps=2),
        (2, 1, 6): model.chain(ROWS[:1], 2),
        (23, 6): model.impute(np.where(ROWS, ROWS, np.nan).astype(np.float32), steps=2),
        (12, 6): model.reconstruct(ROWS[::2].astype(int)),
        (23, 3 if isinstance(model, GSN) else 4): model.transform(ROWS),
    }
    for shape, result in results.items():
        assert (type(result), result.dtype, result.shape) == (np.ndarray, np.float32, shape)
    assert not np.array_equal(model.sample(20, steps=2), model.sample(20, steps=2))


@every_model
def test_a_training_step_moves_nothing_between_devices(transfers, build):
    counts = []
    for batch_size in (23, 2):
        model = build(seed=0)
        transfers.reset()
        model.fit(ROWS, epochs=1, batch_size=batch_size)
        counts.append((transfers.to_host, transfers.to_device))
    if transfers.counted:
        assert counts[0] == counts[1]


@every_model
def test_a_saved_or_pickled_model_carries_on_alike(tmp_path, build):
    model = build(corruption=MaskingCorruption(0.3)).fit(ROWS, epochs=1)
    mg.save(model, tmp_path / "model.npz")
    copies = [mg.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))]
    expected = model.chain(ROWS, 3, means=True)
    for copy in copies:
        np.testing.assert_array_equal(copy.chain(ROWS, 3, means=True), expected)


@every_model
def test_resuming_repeats_an_unbroken_run(tmp_path, build):
    table, settings = with_holes(ROWS), {"epochs": 3, "batch_size": 10}
    whole = build(seed=0).fit(table, **settings)
    settings["checkpoint"] = tmp_path / "run.npz"
    build(seed=0).fit(table, stop=lambda history: True, **settings)
    assert_same_weights(build(seed=0).fit(table, resume=True, **settings), whole)


def test_a_second_fit_continues_from_the_first():
    dae = DAE(6, 4, seed=0).fit(ROWS, epochs=2)
    before = pickle.loads(pickle.dumps(dae))
    dae.fit(~ROWS, epochs=1, lr=0)
    before.clusters = DAE(6, 4).fit(~ROWS, epochs=0).clusters  # only these follow the new data
    assert_same_weights(dae, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DAE(6, 0), "n_hidden"),
        (lambda: DAE(6, 4, output="binary"), '"bernoulli" or "gaussian"'),
        (lambda: DAE(6, 4, corruption=0.3), "such as GaussianCorruption"),
        (lambda: GSN(6, 4), "list the layers"),
        (lambda: GSN(6, [4], walkback=0), "walkback"),
        (lambda: DAE(6, 4).fit(255 * ROWS), "255"),
        (lambda: DAE(5, 4).loss(ROWS), "5 are expected"),
        (lambda: DAE(5, 4).loss(mg.tensor(ROWS)), "width 5"),
        (lambda: DAE(6, 4).fit(ROWS * [1, 1, np.nan, 1, 1, 1]), "column 2 of data is NaN"),
        (lambda: DAE(6, 4).sample(0), "n must be"),
        (lambda: DAE(6, 4).chain(ROWS, 10**9), "over the limit"),
        (lambda: DAE(6, 4).sample(10**9), "over the limit"),
        (lambda: DAE(6, 4).chain(ROWS, 1, known=[0, 2, 4]), "boolean mask"),
        (lambda: DAE(6, 4).chain(ROWS * np.nan, 1, known=[True] * 6), "NaN"),
        (lambda: DAE(6, 4).score_estimate(ROWS), "Gaussian corruption"),
        (lambda: DAE(6, 4, output="gaussian", walkback=2).score_estimate(ROWS), "walkback=1"),
    ],
)
def test_faulty_calls_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
