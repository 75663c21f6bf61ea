"""The sequence models: what their outputs see, training, saving, and bad input."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import models, optim
from minigrad.models.sequence import gaps, rnns, strategies
from minigrad.models.sequence.windows import TrainingWindows

NETWORKS = [models.OneWayRNN, models.BidirectionalRNN, models.BidirectionalNADE]
TEXTS = [np.arange(n) % 3 for n in (20, 1, 7, 13)]


def assert_same_weights(a, b):
    for name, value in a.state_dict().items():
        assert_array_equal(value, b.state_dict()[name])


@pytest.mark.parametrize("cell", ["tanh", "relu", "gru", "lstm"])
@pytest.mark.parametrize("network", NETWORKS)
def test_output_never_sees_its_own_step(network, cell):
    model = network(3, 8, cell=cell, n_layers=2, n_readout=4, seed=0)
    x = mg.tensor(mg.random.uniform((5, 2, 3)), requires_grad=True)
    for t in range(4):
        (gradient,) = mg.gradients(model(x, [5, 4])[t].sum(), [x])
        seen = gradient.numpy().any(axis=2)
        allowed = np.arange(5) < t if network is models.OneWayRNN else np.arange(5) != t
        assert_array_equal(seen.T, [allowed, allowed & (np.arange(5) < 4)])


@pytest.mark.parametrize("output", ["categorical", "bernoulli"])
@pytest.mark.parametrize("network", NETWORKS)
def test_padding_changes_neither_loss_nor_gradient(network, output, monkeypatch):
    every_third = lambda n, batch, *_: np.tile(np.arange(n)[:, None] % 3 == 1, batch)  # noqa: E731
    monkeypatch.setattr(rnns, "draw_training_gaps", every_third)
    model = network(3, 4, output=output, seed=0, dtype=np.float64)
    sequences = TEXTS if output == "categorical" else [np.eye(3, dtype=bool)[x] for x in TEXTS]
    together = model.loss(sequences)
    apart = sum(model.loss([x]) * len(x) for x in sequences) / sum(map(len, sequences))
    assert_allclose(together.item(), apart.item())
    weights = list(model.parameters())
    for a, b in zip(mg.gradients(together, weights), mg.gradients(apart, weights), strict=True):
        assert_allclose(a.numpy(), b.numpy(), atol=1e-12)


def test_masked_nade_counts_missing_steps_only(monkeypatch):
    missing = np.array([[0], [1], [1], [0]], bool)
    monkeypatch.setattr(rnns, "draw_training_gaps", lambda *_: missing)
    x = np.eye(3)[[0, 2, 1, 1], None]
    for masked, counted in [(True, [1, 2]), (False, [0, 1, 2, 3])]:
        model = models.BidirectionalNADE(3, 4, masked=masked, seed=0)
        losses = -(mg.log_softmax(model(x, missing=missing)).numpy() * x).sum(axis=(1, 2))
        assert_allclose(model.loss([[0, 2, 1, 1]]).item(), losses[counted].mean(), rtol=1e-6)


def test_training_gaps_have_every_count_equally_often():
    """Each share is 1/4 ± 0.007, so 0.035 gives a false alarm less than once in 100,000."""
    missing = strategies.draw_training_gaps(1000, 4000, gap=3, spacing=1000, device="cpu")
    assert_allclose(np.bincount(missing.sum(axis=0).astype(int)) / 4000, 0.25, atol=0.035)


@pytest.mark.parametrize("network", NETWORKS)
def test_learns_a_cycle(network, device):
    model = network(3, 8, seed=0).fit(TEXTS, epochs=15, length=8, batch_size=4, lr=0.1)
    missing = np.arange(13) // 2 == 3
    assert model.gap_log_likelihood([TEXTS[3]], [missing], 20)[0] > -0.7  # a guess scores −2.2
    assert model.sample(2, 4).shape == (2, 4)


@pytest.mark.parametrize("network", NETWORKS)
def test_learns_a_cycle_through_holes(network):
    cycle = np.arange(120) % 3
    holed = np.where(np.random.default_rng(0).random(120) < 0.2, np.nan, cycle)
    model = network(3, 8, seed=0).fit([holed], epochs=25, length=8, lr=0.1)
    assert_array_equal(model.impute(holed[:30], means=True, sweeps=3).argmax(axis=1), cycle[:30])


def test_one_gram_counts():
    text = models.OneGram(3).fit([[0, 0, np.nan, 1], [0]])
    assert_allclose(np.exp(text.log_likelihood([[0], [2, 1]])), [4 / 7, 2 / 49], rtol=1e-6)
    music = models.OneGram(2, output="bernoulli").fit([[[1, 0], [0, 0], [1, 0], [np.nan, np.nan]]])
    assert_allclose(np.exp(music.log_likelihood([[[1, 1]]])), 3 / 5 * 1 / 5, rtol=1e-6)


def test_log_likelihood_of_unequal_lengths_in_pieces(monkeypatch):
    model = models.OneWayRNN(3, 4, cell="lstm", seed=0, dtype=np.float64)
    expected = [-model.loss([x]).item() * len(x) for x in TEXTS]
    monkeypatch.setattr(gaps, "STEPS_AT_ONCE", 12)
    assert_allclose(model.log_likelihood(TEXTS), expected)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_carried_state_gives_the_loss_of_whole_sequences(batch_size, device):
    """At a learning rate of 0, windows of 4 steps add up to the exact likelihood."""
    model = models.OneWayRNN(3, 4, cell="lstm", seed=0, dtype=np.float64)
    sequences = [np.arange(12) * k // 2 % 3 for k in (1, 2, 3)]
    options = {"epochs": 2, "length": 4, "batch_size": batch_size, "lr": 0}
    carried = model.fit(sequences, carry=True, **options).history[-1]["loss"]
    assert_allclose(carried, -model.log_likelihood(sequences).sum() / 36)
    assert abs(model.fit(sequences, **options).history[-1]["loss"] - carried) > 1e-4


@pytest.mark.parametrize("in_order", [False, True])
def test_windows_stay_inside_their_sequences(in_order):
    sequences = [100.0 * i + np.arange(n) for i, n in enumerate([20, 1, 7, 13])]
    windows, seen = TrainingWindows(sequences, 5, 3, in_order, "cpu"), []
    for _ in range(1 if in_order else 30):
        for steps, lengths, _ in windows():
            assert len(steps) <= 3
            for window, length in zip(steps, lengths, strict=True):
                assert_array_equal(np.diff(window[:length]), 1)
                seen += list(window[:length])
    assert (sorted(seen) if in_order else sorted(set(seen))) == list(np.concatenate(sequences))


@pytest.mark.parametrize("network", NETWORKS)
def test_resumes_saves_and_pickles(network, tmp_path):
    def fit(**options):
        model = network(3, 4, dropout=0.2, cell="tanh", leak=0.3, seed=0)
        sgd = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        carry = network is models.OneWayRNN
        return model.fit(TEXTS, epochs=3, length=5, carry=carry, optimizer=sgd, **options)

    whole, path = fit(), tmp_path / "model.npz"
    fit(checkpoint=path, stop=lambda history: len(history) == 1)
    assert_same_weights(whole, fit(checkpoint=path, resume=True))
    mg.save(whole, path)
    copies = [mg.load(path), pickle.loads(pickle.dumps(whole))]
    expected = whole.sample(5, 6)
    for copy in copies:
        assert_array_equal(copy.sample(5, 6), expected)


@pytest.mark.parametrize("network", NETWORKS)
def test_more_steps_make_no_more_transfers(network, transfers):
    def count(batch_size):
        model = network(3, 4, dropout=0.1, seed=0)
        transfers.reset()
        carry = network is models.OneWayRNN
        model.fit(TEXTS, epochs=1, length=5, batch_size=batch_size, carry=carry)
        return transfers.to_host

    counts = count(2), count(20)
    if transfers.counted:
        assert counts[0] == counts[1]


def test_dropout_does_not_touch_scores():
    model = models.BidirectionalNADE(3, 4, dropout=0.5, seed=0)
    first, second = (model.gap_log_likelihood([TEXTS[2]], [TEXTS[2] == 1]) for _ in range(2))
    assert first == second


TEXT, ROLL, MASK = [0, 1, 2], np.zeros((3, 3)), [False, True, False]


@pytest.mark.parametrize(
    ("output", "call", "message"),
    [
        ("categorical", lambda m: m.fit([]), "no sequences"),
        ("categorical", lambda m: m.fit(TEXT), "lone sequence"),
        ("categorical", lambda m: m.fit([TEXT, []]), "sequence 1 must be"),
        ("categorical", lambda m: m.fit(["abc"]), "Alphabet.encode"),
        ("categorical", lambda m: m.fit([[0, 3]]), "sequence 0 has a symbol outside"),
        ("categorical", lambda m: m.fit([TEXT], length=0), "length"),
        ("categorical", lambda m: m.sample(2, 2.5), "length must be a whole number"),
        ("categorical", lambda m: m.fill(TEXT, MASK, sweeps=2.5), "sweeps must be a whole"),
        ("categorical", lambda m: models.OneGram(3).fit([TEXT], epoch=1), "'epoch'"),
        ("categorical", lambda m: m.fill(TEXT, [0, 1, 0]), "3 booleans"),
        ("categorical", lambda m: m.fill(TEXT, MASK, strategy="gsn"), "one_way or bayesian_mcmc"),
        ("categorical", lambda m: m.fill(TEXT, MASK, 0), "n_samples"),
        ("categorical", lambda m: m.gap_log_likelihood([TEXT], MASK), "3 masks for 1"),
        ("bernoulli", lambda m: m.fit([ROLL[:, :2]]), "wrong width"),
        ("bernoulli", lambda m: m.fit([ROLL + 60]), r"\[0, 1\]"),
        ("bernoulli", lambda m: m.fill(ROLL, MASK, strategy="bayesian_mcmc"), "every value"),
        ("bernoulli", lambda m: models.BidirectionalRNN(3, 4).fit([TEXT], carry=True), "carry"),
        ("bernoulli", lambda m: models.OneWayRNN(3, 4, leak=0.5), "leak is for"),
        ("bernoulli", lambda m: models.OneWayRNN(3, 4, cell="elman"), "cell must be"),
        ("bernoulli", lambda m: models.OneWayRNN(3, 4, celll="gru"), "unknown option"),
        ("bernoulli", lambda m: models.OneWayRNN(3, 4, dropout=2), "dropout"),
    ],
)
def test_bad_input_is_named(output, call, message):
    model = models.OneWayRNN(3, 4, output=output)
    with pytest.raises((ValueError, TypeError), match=message):
        call(model)
    assert not model.bias.numpy().any()
