"""Files of format 1, kept in `saved/`, still open and compute what they did when written."""

import json
import re
import shutil

import numpy as np
import pytest

import minigrad as mg
from minigrad import models
from minigrad.saving.saveable import attributes
from tests.saved import make, runs

SAVED = make.MODELS | runs.VARIANTS
RECORDED = json.loads((make.FOLDER / "outputs.json").read_text())
RECORDED |= json.loads((make.FOLDER / "runs.json").read_text())


@pytest.fixture
def folder(tmp_path):
    """A copy of the interrupted runs, since resuming rewrites them."""
    return shutil.copytree(make.FOLDER / "runs", tmp_path / "runs")


def assert_recorded(actual, name):
    np.testing.assert_allclose(actual, RECORDED[name], rtol=1e-4, atol=1e-5)


def test_every_model_has_a_file():
    saved = {type(mg.load(make.FOLDER / f"{name}.npz")) for name in make.MODELS}
    classes = [value for value in vars(models).values() if isinstance(value, type)]
    assert saved == {cls for cls in classes if issubclass(cls, models.Model)} - {models.Model}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_model_gives_its_recorded_output_and_trains_on(name):
    _, data, output = SAVED[name]
    model = mg.load(make.FOLDER / f"{name}.npz")
    assert_recorded(output(model), name)
    if data is not None:
        assert np.isfinite(output(model.fit(*data, **make.BRIEFLY))).all()


@pytest.mark.parametrize("name", sorted(set(SAVED) - {"own_class"}))
def test_a_saved_model_can_be_saved_in_todays_format(name, tmp_path):
    mg.save(mg.load(make.FOLDER / f"{name}.npz"), tmp_path / "new.npz")
    assert_recorded(SAVED[name][2](mg.load(tmp_path / "new.npz")), name)


def layout(value, path=""):
    """The path of every attribute in `value`, and the class of every object."""
    if isinstance(value, mg.Saveable):
        yield f"{path} is a {type(value).__module__}.{type(value).__name__}"
        for name, item in attributes(value).items():
            if name not in ("training", *type(value)._caches):
                yield f"{path}.{name}"
                yield from layout(item, f"{path}.{name}")
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield from layout(item, f"{path}.{number}")


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_model_has_todays_attributes(name):
    """A renamed parameter would load in silence: beside the new one, which would stay untrained."""
    new, data, _ = SAVED[name]
    model, fresh = mg.load(make.FOLDER / f"{name}.npz"), new()
    today = fresh if data is None else new().fit(*data, **make.BRIEFLY)
    assert list(model.state_dict()) == list(today.state_dict())
    known = {*layout(fresh), *layout(today)}
    known |= {re.sub("ParallelTempering|Hopping", "PCD", path) for path in known}  # as stored
    assert set(layout(model)) <= known


def test_a_saved_untrained_model_starts_from_the_data():
    model = mg.load(make.FOLDER / "untrained_rbm.npz").fit(make.X, epochs=1, lr=1e-9)
    np.testing.assert_allclose(mg.sigmoid(model.visible_bias).numpy(), make.X.mean(0), atol=0.01)


def test_a_saved_alphabet_encodes_as_it_did():
    assert mg.load(make.FOLDER / "alphabet.npz").encode("barz").tolist() == [1, 0, 2, 3]


def test_a_saved_net_and_optimiser_take_the_recorded_step():
    assert_recorded(make.train(**mg.load(make.FOLDER / "net.npz"), epochs=1), "net")


def test_a_saved_checkpoint_resumes(tmp_path):
    path = shutil.copy(make.FOLDER / "checkpoint.npz", tmp_path)
    assert_recorded(make.train(**make.new_net(), epochs=3, checkpoint=path, resume=True), "net")


@pytest.mark.parametrize("name", runs.FITS)
def test_an_interrupted_fit_resumes(name, folder):
    """It goes on from the stored weights. Where it ends depends on how noise is drawn."""
    file = f"{name}.2.npz" if name == "dbn" else f"{name}.npz"
    stored = mg.load(folder / file)["history"]
    model, output = runs.fit(name, folder)
    assert model.history[-1]["epoch"] == 3
    assert [epoch["loss"] for epoch in model.history[-3:-1]] == [epoch["loss"] for epoch in stored]
    released = np.array(RECORDED[f"resumed {name}"])
    assert np.abs(output - released).max() < 0.1 * np.abs(released).max()
    assert set(layout(model)) <= set(layout(runs.fit(name, folder / "new")[0]))


@pytest.mark.parametrize("name", runs.TRAININGS)
def test_an_interrupted_training_ends_where_it_would_have(name, folder):
    assert_recorded(runs.train(name, folder, 4), f"resumed {name}")


@pytest.mark.parametrize("method", ["gp", "grid"])
def test_a_trial_log_resumes(method, folder):
    calls = []
    with pytest.warns(RuntimeWarning, match="too wide"):
        found = runs.search(folder, method, 12, lambda **settings: calls.append(settings))
    assert not calls
    assert_recorded([trial.value for trial in found.trials], method)
    assert runs.objective(**found.best.settings) == found.best.value


def test_a_trial_log_is_extended(folder):
    with pytest.warns(RuntimeWarning, match="too wide"):
        results = [runs.search(folder, "gp", trials) for trials in (13, 13)]
    np.testing.assert_equal(*results)
    assert_recorded([trial.value for trial in results[0].trials[:12]], "gp")
    assert len((folder / "gp.jsonl").read_text().splitlines()) == 14
