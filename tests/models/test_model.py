"""The shared `fit`, on a model such as a user would write."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import models, nn, optim

X = np.random.default_rng(0).normal([50, -3], [10, 0.1], (30, 2)).astype(np.float32)


class Mean(models.Model):
    def _zero_until_trained(self):
        return self.centre

    def __init__(self):
        super().__init__(seed=0)
        self.centre, self.other = nn.Parameter(mg.zeros(2)), nn.Parameter(mg.ones(2))

    def initialize(self, rows):
        self.centre.edit()[...] = rows[0]

    def loss(self, batch):
        fit, penalty = np.mean((batch - self.centre) ** 2), np.sum(self.other**2)
        return optim.sum_parts(fit=fit, penalty=penalty)


@pytest.mark.parametrize(
    ("options", "epochs"),
    [({}, 17), ({"batch_size": 2}, 5), ({"batch_size": 30}, 50), ({"epochs": 1}, 1)],
)
def test_the_default_budget_is_counted_in_updates(options, epochs):
    recipe = models.Recipe(batch_size=12, epochs=5, updates=50)
    assert len(Mean().fit_with(recipe, X, **options).history) == epochs


def test_the_history_has_the_parts_of_the_loss():
    (record,) = Mean().fit(X, epochs=1, lr=0, batch_size=10).history
    fit = np.mean((X - X[0]) ** 2)
    assert record == pytest.approx({"epoch": 1, "loss": fit + 2, "fit": fit, "penalty": 2})


def test_the_models_hooks_run_before_the_callers():
    events = []

    def note(name):
        return lambda *done: events.append((name, *done)) or {}

    names = ["before_step", "after_step", "on_progress", "before_use"]
    recipe = models.Recipe(**{name: note(name) for name in names})
    hooks = {name: note(f"own {name}") for name in ["before_step", "after_step", "evaluate"]}
    Mean().fit_with(recipe, X, epochs=1, **hooks)
    assert events[0] == ("on_progress", 0)
    assert [name for (name,) in events[1:]] == [
        *["before_step", "own before_step", "after_step", "own after_step"],
        *["before_use", "own evaluate", "before_use"],
    ]


def test_a_model_is_initialized_once_even_if_that_leaves_zeros():
    model = Mean().fit(0 * X, epochs=0)
    assert model.trained and not model.fit(X, epochs=0).centre.numpy().any()


def test_what_a_loop_of_ones_own_has_learned_is_kept():
    model = Mean()
    optim.train_step(model.loss, optim.SGD(model.parameters(), 1.0), [X])
    assert_allclose(model.fit(X, epochs=0).centre.numpy(), X.mean(axis=0), rtol=1e-5)


def test_a_state_dict_that_does_not_say_counts_as_trained():
    model = Mean()
    model.load_state_dict({"centre": np.zeros(2), "other": np.ones(2)})
    assert model.trained
    model.load_state_dict(Mean().state_dict())
    assert not model.trained


def test_an_optimizer_that_cannot_be_meant_is_refused():
    for options, words in [
        ({"optimizer": optim.SGD, "lr": 0.1}, "lr"),
        ({"optimizer": optim.SGD(Mean().parameters())}, "none of this model's"),
        ({"optimizer": "adam"}, "adam"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            Mean().fit(X, **options)


def test_standardizing_leaves_out_nan_and_spares_constant_columns(device):
    rows = np.column_stack([X, np.full(30, 0.1), np.full(30, np.nan)]).astype(np.float32)
    rows[::3, 0] = np.nan
    scaler = models.Standardizer(4)
    assert_array_equal(scaler(mg.tensor(rows)).numpy(), rows)
    scaler.measure(rows.reshape(5, 6, 4))
    assert_allclose(scaler.mean.numpy(), [*np.nanmean(rows[:, :3], axis=0), 0], rtol=1e-6)
    assert_allclose(scaler.scale.numpy(), [*np.nanstd(rows[:, :2], axis=0), 1, 1], rtol=1e-5)
    assert_allclose(scaler.restore(scaler(mg.tensor(rows))).numpy(), rows, rtol=1e-5)
    scaler.measure(rows, together=True)
    assert_allclose(scaler.scale.numpy(), (np.nanvar(rows[:, :2], axis=0).sum() / 4) ** 0.5, 1e-5)
