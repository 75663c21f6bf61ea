import pickle
from functools import partial

import numpy as np
import pytest

import minigrad as mg
from minigrad import data
from minigrad.models import Ladder
from minigrad.models.denoising.ladder_layers import ARCHITECTURES, plan
from minigrad.models.denoising.training import PairedBatches

DENSE = [36, 7, 5, 3]
CONV = [(1, 6, 6), ("conv", 2, 2, "full"), "pool", ("conv", 3, 3, "valid"), "mean", 3]
FLATTENED = [(1, 6, 6), ("conv", 2, 3, "same"), 3]
X = np.random.default_rng(0).random((12, 36))
LABELS = np.array([0, 1, 2, 0, 1, 2, -1, -1, -1, -1, -1, -1])


def shaken(model):
    """A new model's decoder outputs 0, which would hide most mistakes."""
    rng = np.random.default_rng(1)
    for parameter in model.parameters():
        parameter.edit()[...] += 0.3 * rng.normal(size=parameter.shape)
    return model


def loss_from(model, state):
    model.rng.state = state
    return model.loss(X[:4], LABELS[:4], X[5:])


def test_the_cost_matches_a_transcription_of_the_paper():
    weights, noise = [3.0, 2.0, 0.5, 1.5], [0.3, 0.2, 0.2, 0.2]
    model = shaken(
        Ladder(DENSE, denoising=weights, noise=0.3, hidden_noise=0.2, seed=0, dtype=np.float64)
    )
    p = {key.removeprefix("network."): value for key, value in model.state_dict().items()}
    rng = mg.random.Generator(0)
    rng.state = state = model.rng.state
    draws = [[rng.normal((rows, n), np.float64) for rows in (4, 7)] for n in DENSE]

    def encode(h, which):
        zs, statistics = [], []
        for n in range(4):
            z = h @ p[f"encoder.{n - 1}.up.weight"].T if n else h
            statistics.append((z.mean(axis=0), z.std(axis=0)) if n else (0, 1))
            z = (z - statistics[n][0]) / statistics[n][1]
            zs.append(z if which is None else z + noise[n] * draws[n][which])
            h = zs[n] + p[f"encoder.{n - 1}.shift"] if n else zs[n]
            h = np.maximum(h, 0) if n in (1, 2) else h
        y = np.exp(h * p["encoder.2.gain"])
        return y / y.sum(axis=1, keepdims=True), zs, statistics

    expected = -np.log(encode(X[:4], 0)[0][range(4), LABELS[:4]]).mean()
    (u, noisy, _), (_, clean, statistics) = encode(X[5:], 1), encode(X[5:], None)
    for n in (3, 2, 1, 0):
        u = (u - u.mean(axis=0)) / u.std(axis=0)
        mu, v = (
            a[0] / (1 + np.exp(-a[1] * u - a[2])) + a[3] * u + a[4]
            for a in (p[f"combinators.{n}.mean"], p[f"combinators.{n}.weight"])
        )
        z = (noisy[n] - mu) * v + mu
        mean, std = statistics[n]
        expected += weights[n] * np.mean(((z - mean) / std - clean[n]) ** 2)
        u = z @ p[f"decoder.{n - 1}.weight"].T if n else None
    assert loss_from(model, state).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("sizes", [DENSE, CONV, FLATTENED])
def test_every_gradient_matches_finite_differences(sizes):
    model = shaken(Ladder(sizes, denoising=[1] * len(sizes), leak=0.1, seed=0, dtype=np.float64))
    state, rng = model.rng.state, np.random.default_rng(2)
    loss_from(model, state).backward()
    for name, parameter in model.named_parameters():
        step, start = 1e-6 * rng.normal(size=parameter.shape), parameter.numpy()
        ends = []
        for values in (start + step, start - step):
            parameter.edit()[...] = values
            ends.append(loss_from(model, state).item())
        parameter.edit()[...] = start
        slope = np.sum(parameter.grad.numpy() * step)
        assert (ends[0] - ends[1]) / 2 == pytest.approx(slope, rel=1e-4, abs=1e-12), name


def test_with_every_weight_zero_it_is_the_supervised_network():
    new = partial(Ladder, DENSE, noise=0.3, seed=0)
    zero = new(denoising=[0, 0, 0, 0]).fit(X, LABELS, epochs=3, batch_size=4)
    other = np.where(LABELS[:, None] < 0, 1 - X, X)  # unlabelled rows must make no difference
    plain = new(denoising="supervised").fit(other, LABELS, epochs=3, batch_size=4)
    assert np.array_equal(zero.predict_proba(X), plain.predict_proba(X))

    # As λ → 0 the full model tends to the supervised one: only the weighted costs link the two.
    faint, zero = (Ladder(DENSE, denoising=[w] * 4, noise=0, seed=0) for w in (1e-12, 0))
    losses = [model.loss(X[:6], LABELS[:6], X) for model in (faint, zero)]
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)


@pytest.mark.parametrize(
    ("denoising", "combinators", "maps"),
    [("full", 4, 3), ("bottom", 4, 3), ("gamma", 1, 0), ("supervised", 0, 0), ([0, 0, 1, 0], 2, 1)],
)
def test_the_decoder_reaches_only_to_the_lowest_cost(denoising, combinators, maps):
    model = Ladder(DENSE, denoising=denoising).fit(X, LABELS, epochs=1)
    assert (len(model.network.combinators), len(model.network.decoder)) == (combinators, maps)


@pytest.mark.parametrize("sizes", [DENSE, CONV])
def test_a_prediction_does_not_depend_on_its_batch(sizes, device):
    model = Ladder(sizes, seed=0).fit(X, LABELS, epochs=2, batch_size=5)
    together = model.predict_proba(X)
    alone = np.concatenate([model.predict_proba([row.tolist()]) for row in X])
    np.testing.assert_allclose(alone, together, atol=1e-5)
    assert np.ptp(together, axis=0).min() > 0.01


def test_predictions_use_the_statistics_of_the_labelled_rows():
    model = Ladder([36, 3], denoising="full", noise=0.3, seed=0).fit(X, LABELS, epochs=1)
    before = X[:6] @ model.network.encoder[0].up.weight.numpy().T
    np.testing.assert_allclose(model.unit_means.numpy(), before.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(model.unit_variances.numpy(), before.var(axis=0, ddof=1), atol=1e-6)
    assert not np.allclose(model.predict_proba(X), model.calibrate(X[6:]).predict_proba(X))


@pytest.mark.parametrize(
    ("sizes", "scale", "noise"),
    [(DENSE, np.logspace(-3, 4, 36), None), (DENSE, 255.0, 0.2), (CONV, 255.0, None)],
)
def test_the_datas_units_change_nothing(sizes, scale, noise):
    """An explicit noise is rescaled with the data. Adam magnifies rounding in zero gradients."""

    def probabilities(x, noise):
        model = Ladder(sizes, noise=noise, hidden_noise=0.3, seed=0, dtype=np.float64)
        return model.fit(x, LABELS, epochs=3).predict_proba(x)

    raw = probabilities((X + 40) * scale, noise and noise * scale)
    np.testing.assert_allclose(raw, probabilities(X, noise), atol=1e-3)


def test_the_defaults_learn_a_raw_table_from_nine_labels():
    """The widest column is noise, and one is constant."""
    rng, classes = np.random.default_rng(0), np.arange(90) % 3
    table = 2 * rng.normal(size=(3, 8))[classes] * [1, 1, 1, 1, 1, 1, 0, 0] + rng.normal(
        size=(90, 8)
    )
    table = table * [1e-3, 1e-2, 0.1, 1, 1, 10, 1e4, 0] + 100
    model = Ladder([8, 32, 3], seed=0).fit(table, np.where(np.arange(90) < 9, classes, -1))
    assert np.mean(model.predict(table) == classes) > 0.93
    last = model.history[-1]
    assert last["loss"] == pytest.approx(last["supervised"] + last["denoising"])


def test_unlabelled_digits_help():
    images, labels = data.digits()
    few = np.where(np.arange(len(labels)) < 30, labels, -1)  # three of each class
    errors = [
        np.mean(
            Ladder([64, 64, 10], denoising=kind, noise=0.3, seed=0)
            .fit(images, few, epochs=40, lr=0.02)
            .predict(images)
            != labels
        )
        for kind in ("full", "supervised")
    ]
    assert errors[0] < errors[1] - 0.03


@pytest.mark.parametrize(
    ("name", "sides"),
    [
        ("conv-fc", [3] * 6),
        ("conv-small", [32, 16, 14, 16, 8, 6, 6]),
        ("conv-large", [30, 32, 34, 17, 15, 17, 15, 8, 6, 6, 6]),
    ],
)
def test_the_published_networks_have_their_map_sizes(name, sides):
    shapes = [ARCHITECTURES[name][0]]
    for description in ARCHITECTURES[name][1:]:
        shapes.append(plan(description, shapes[-1], None, np.float32).shape)
    assert [shape[1] for shape in shapes[1:] if len(shape) == 3] == sides
    assert shapes[-1] == (10,)


def test_pooling_is_undone_by_copying():
    down = plan("pool", (1, 3, 3), None, np.float32).down()
    assert down(np.array([[[[1, 2], [3, 4]]]])).tolist() == [[[[1, 1, 2], [1, 1, 2], [3, 3, 4]]]]


def test_an_epoch_has_only_full_batches_and_meets_every_row():
    batches = PairedBatches(np.arange(11), [np.arange(3)], 5)()
    rows, labelled = (np.stack(column).numpy() for column in zip(*batches, strict=True))
    assert rows.shape == (3, 5) and set(rows.flat) == set(range(11))
    assert np.sort(labelled).tolist() == [[0, 1, 2]] * 3


def test_images_and_flat_rows_are_the_same_input():
    model = Ladder(CONV, seed=0).fit(X.reshape(-1, 1, 6, 6) > 0.5, LABELS, epochs=1)
    assert np.array_equal(model.predict_proba(X), model.predict_proba(X.reshape(-1, 1, 6, 6)))
    assert np.array_equal(model.predict_proba(X), model.predict_proba(X.reshape(-1, 6, 6)))
    with pytest.raises(ValueError, match=r"shape \(1, 6, 6\)"):
        model.predict(X.reshape(-1, 6, 6, 1))


@pytest.mark.parametrize("sizes", [DENSE, CONV])
def test_saving_and_pickling(sizes, tmp_path):
    model = Ladder(sizes, leak=0.1, seed=0).fit(X, LABELS, epochs=1)
    mg.save(model, tmp_path / "ladder.npz")
    copies = mg.load(tmp_path / "ladder.npz"), pickle.loads(pickle.dumps(model))
    loss = model.loss(X[:6], LABELS[:6]).item()
    for copy in copies:
        assert np.array_equal(copy.predict_proba(X), model.predict_proba(X))
        assert copy.loss(X[:6], LABELS[:6]).item() == loss


def test_resuming_and_evaluating_change_nothing(tmp_path):
    options = {"epochs": 3, "batch_size": 5, "checkpoint": tmp_path / "checkpoint.npz"}
    whole = Ladder(DENSE, seed=0).fit(X, LABELS, epochs=3, batch_size=5)
    Ladder(DENSE, seed=0).fit(X, LABELS, stop=lambda history: True, **options)
    model = Ladder(DENSE, seed=0)
    model.fit(
        X, LABELS, resume=True, evaluate=lambda: {"p": model.predict_proba(X)[0, 0]}, **options
    )
    assert np.array_equal(model.predict_proba(X), whole.predict_proba(X))
    assert model.history[-1]["p"] == whole.predict_proba(X)[0, 0]


@pytest.mark.parametrize("sizes", [DENSE, CONV])
def test_steps_stay_on_the_device(sizes, transfers):
    counts = []
    for batch_size in (6, 2):
        model = Ladder(sizes)
        transfers.reset()
        model.fit(X, LABELS, epochs=1, batch_size=batch_size)
        counts.append((transfers.to_host, transfers.to_device))
    if transfers.counted:
        assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Ladder("resnet"), "unknown network"),
        (lambda: Ladder([4]), "at least one layer"),
        (lambda: Ladder([4, 0, 2]), "positive number of units"),
        (lambda: Ladder([(6, 6), 2]), "channels, height, width"),
        (lambda: Ladder([4, "pool", 2]), "needs images"),
        (lambda: Ladder([(1, 2, 2), ("conv", 2, 3, "valid"), 2]), "do not fit"),
        (lambda: Ladder([(1, 4, 4), "pool"]), "top layer"),
        (lambda: Ladder(DENSE, denoising="all"), "denoising must be"),
        (lambda: Ladder(DENSE, denoising=[1, 1]), "each of the 4"),
        (lambda: Ladder(DENSE, denoising=[1, -1, 0, 0]), "0 or more"),
        (lambda: Ladder(DENSE).fit(X, np.full(12, -1)), "2 labelled rows"),
        (lambda: Ladder(DENSE).fit(X, LABELS + 1), "label of row 2 is 3"),
        (lambda: Ladder(DENSE).fit(X[:, 1:], LABELS), "wrong width"),
        (lambda: Ladder(DENSE).loss(X[:1], [0]), "at least 2 rows"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_mean_layer_is_denoised_on_the_authors_scale():
    sizes = [(2, 3, 5), "mean"]
    model = Ladder(sizes, denoising=[0, 1], noise=0, seed=0, dtype=np.float64)
    model.network.combinators["1"].mean.edit()[4] = 4.0  # so ẑ is 4, whatever the input
    images = np.random.default_rng(0).random((12, 2, 3, 5))
    target = images.mean(axis=(2, 3)) * 5 * np.sqrt(3)
    plain = Ladder(sizes, denoising="supervised", noise=0, seed=0, dtype=np.float64)
    with_cost, without = (m.loss(images, np.arange(12) % 2).item() for m in (model, plain))
    assert with_cost - without == pytest.approx(np.mean((4 - target) ** 2 / target.var(axis=0)))
