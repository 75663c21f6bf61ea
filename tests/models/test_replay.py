"""Every model's `fit` replays its step, and gives the plain path's numbers."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import models, optim
from minigrad.optim.loop import training
from minigrad.replay.jit import Jitted
from tests.models.test_contract import TABLE, X, every_iterative_model


@pytest.fixture
def steps(monkeypatch):
    """The steps that `fit` hands to `jit`, which it then does however short the run."""
    made = []
    monkeypatch.setattr(training, "_WORTH_RECORDING", 0)
    monkeypatch.setattr(mg, "jit", lambda f, strict: made.append(Jitted(f, strict)) or made[-1])
    return made


def assert_close(model, expected):
    for name, value in expected.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[name], value, 1e-6, 1e-8, err_msg=name)
    for ours, theirs in zip(model.history, expected.history, strict=True):
        assert ours == pytest.approx(theirs)


def noisy():
    """It could not be replayed, but it is no part of the step."""
    print("an epoch has ended")
    return {"answer": 42}


@every_iterative_model
def test_a_replayed_and_resumed_fit_is_the_plain_one(row, steps, tmp_path):
    plain = row.fit(row.new(dtype=np.float64), epochs=8, jit=False, evaluate=noisy)
    assert not any(step.replays for step in steps)
    options = {"epochs": 8, "checkpoint": tmp_path / "run", "resume": True, "evaluate": noisy}
    if row.cls is not models.DBN:  # whose `stop` would end each of its RBMs for good
        row.fit(row.new(dtype=np.float64), stop=lambda history: len(history) == 4, **options)
    assert_close(row.fit(row.new(dtype=np.float64), **options), plain)
    assert steps[-1].replays >= 5, steps[-1].obstacle


@pytest.mark.parametrize(
    "options", [{"method": "cd", "k": (1, 3)}, {"method": "tempering"}, {"gradient": "enhanced"}]
)
def test_the_rbms_other_methods(options, steps):
    row = TABLE["RBM"]
    plain, replayed = (
        row.fit(row.new(dtype=np.float64), epochs=10, jit=jit, **options) for jit in (False, True)
    )
    assert_close(replayed, plain)
    assert steps[-1].replays >= 15, steps[-1].obstacle


class Moody(models.RBM):
    """Its loss reads a value, counts its calls and draws noise from NumPy."""

    def loss(self, batch):
        self.calls = getattr(self, "calls", 0) + 1
        scale = 2.0 if batch.mean() > 0.5 else np.random.default_rng(self.calls).random()
        return scale * super().loss(batch)


def test_a_program_that_cannot_be_replayed_trains_as_it_did(steps):
    found = []
    for jit in (False, True):
        model, norms = Moody(7, 3, seed=0), []

        def note(model=model, norms=norms):
            norms.append(float(optim.clip_grad_norm_(model.parameters(), 1.0)))

        model.fit(X, epochs=5, batch_size=5, before_step=note, jit=jit)
        found.append((model.weight.tolist(), model.calls, norms))
    assert found[0] == found[1] and found[0][1] == 15
