"""The files in `saved/`, of each released format, still open and compute what they did."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest

import minigrad as mg
from minigrad import models
from minigrad.models.energy.samplers import PCD, Hopping, ParallelTempering
from minigrad.saving.names import find_function
from minigrad.saving.saveable import attributes
from tests.saved import make, runs, second_format

FOLDERS = {"format 1": make.FOLDER, "format 2": second_format.FOLDER}
SAVED = make.MODELS | runs.VARIANTS | second_format.ADDED
MODEL_FILES = [
    pytest.param(stored, name, id=f"{format_}-{name}")
    for format_, stored in FOLDERS.items()
    for name in SAVED
    if (stored / f"{name}.npz").exists()
]


@pytest.fixture(params=FOLDERS)
def stored(request):
    """The folder of one format's files."""
    return FOLDERS[request.param]


@pytest.fixture
def folder(stored, tmp_path):
    """A copy of the interrupted runs, since resuming rewrites them."""
    return shutil.copytree(stored / "runs", tmp_path / "runs")


@cache
def recorded(stored):
    outputs, more = (json.loads((stored / n).read_text()) for n in ("outputs.json", "runs.json"))
    return outputs | more


def assert_recorded(actual, stored, name):
    np.testing.assert_allclose(actual, recorded(stored)[name], rtol=1e-4, atol=1e-5)


def test_no_file_has_gone_missing():
    """Format 1 is older than the added kinds, and format 2 refuses a class that holds a lambda."""
    assert len(MODEL_FILES) == 2 * len(SAVED) - len(second_format.ADDED) - 1


def test_every_model_has_a_file(stored):
    saved = {type(mg.load(stored / f"{name}.npz")) for name in make.MODELS}
    classes = [value for value in vars(models).values() if isinstance(value, type)]
    assert saved == {cls for cls in classes if issubclass(cls, models.Model)} - {models.Model}


@pytest.mark.parametrize(("stored", "name"), MODEL_FILES)
def test_a_saved_model_gives_its_recorded_output_and_trains_on(stored, name):
    _, data, output = SAVED[name]
    model = mg.load(stored / f"{name}.npz")
    assert_recorded(output(model), stored, name)
    if data is not None:
        assert np.isfinite(output(model.fit(*data, **make.BRIEFLY))).all()


@pytest.mark.parametrize(("stored", "name"), [f for f in MODEL_FILES if "own_class" not in f.id])
def test_a_saved_model_can_be_saved_in_todays_format(stored, name, tmp_path):
    mg.save(mg.load(stored / f"{name}.npz"), tmp_path / "new.npz")
    assert_recorded(SAVED[name][2](mg.load(tmp_path / "new.npz")), stored, name)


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


def with_earlier_samplers(paths):
    """Those paths, and what they are in a model that has kept an earlier default sampler."""
    known = set(paths)
    for path in paths:
        if re.search(r"\.sampler is a .*\.Hopping$", path):
            for sampler in (PCD(), ParallelTempering()):
                known |= set(layout(sampler, path.partition(" is a ")[0]))
    return known


@pytest.mark.parametrize(("stored", "name"), MODEL_FILES)
def test_a_saved_model_has_todays_attributes(stored, name):
    """A renamed parameter would load in silence: beside the new one, which would stay untrained."""
    new, data, _ = SAVED[name]
    model, fresh = mg.load(stored / f"{name}.npz"), new()
    today = fresh if data is None else new().fit(*data, **make.BRIEFLY)
    assert list(model.state_dict()) == list(today.state_dict())
    assert set(layout(model)) <= with_earlier_samplers({*layout(fresh), *layout(today)})


def test_a_saved_untrained_model_starts_from_the_data(stored):
    model = mg.load(stored / "untrained_rbm.npz").fit(make.X, epochs=1, lr=1e-9)
    np.testing.assert_allclose(mg.sigmoid(model.visible_bias).numpy(), make.X.mean(0), atol=0.01)


def test_a_tagger_of_format_2_keeps_its_mask_noise():
    model = mg.load(second_format.FOLDER / "sharp_tagger.npz")
    assert model.with_class_head(2).state_dict()["mask_noise"] == 3


def test_a_saved_alphabet_encodes_as_it_did(stored):
    assert mg.load(stored / "alphabet.npz").encode("barz").tolist() == [1, 0, 2, 3]


def test_a_saved_net_and_optimiser_take_the_recorded_step(stored):
    assert_recorded(make.train(**mg.load(stored / "net.npz"), epochs=1), stored, "net")


def test_a_saved_checkpoint_resumes(stored, tmp_path):
    path = shutil.copy(stored / "checkpoint.npz", tmp_path)
    assert_recorded(
        make.train(**make.new_net(), epochs=3, checkpoint=path, resume=True), stored, "net"
    )


@pytest.mark.parametrize("name", runs.FITS)
def test_an_interrupted_fit_resumes(name, stored, folder):
    """It goes on from the stored weights. Where it ends depends on how noise is drawn."""
    file = f"{name}.2.npz" if name == "dbn" else f"{name}.npz"
    before = mg.load(folder / file)["history"]
    model, output = runs.fit(name, folder)
    assert model.history[-1]["epoch"] == 3
    before = [epoch if isinstance(epoch, dict) else json.loads(epoch) for epoch in before]
    assert [epoch["loss"] for epoch in model.history[-3:-1]] == [epoch["loss"] for epoch in before]
    released = np.array(recorded(stored)[f"resumed {name}"])
    assert np.abs(output - released).max() < 0.1 * np.abs(released).max()
    today = set(layout(runs.fit(name, folder / "new")[0]))
    assert set(layout(model)) <= with_earlier_samplers(today)


@pytest.mark.parametrize("name", ["rbm", "dbm", "dbn", "boltzmann_machine"])
def test_a_run_keeps_the_default_sampler_that_it_began_with(name, tmp_path):
    def samplers(folder):
        modules = runs.fit(name, folder)[0].modules()
        return {type(module.sampler) for module in modules if hasattr(module, "sampler")}

    old = shutil.copytree(second_format.FOLDER / "runs", tmp_path / "old")
    assert (samplers(old), samplers(tmp_path / "new")) == ({ParallelTempering}, {Hopping})


@pytest.mark.parametrize("name", ["rbm", "gaussian_rbm", "dbm", "dbn", "dae", "gaussian_gsn"])
def test_a_saved_model_with_no_clusters_samples_and_imputes(stored, name):
    model, holed = mg.load(stored / f"{name}.npz"), second_format.HOLED
    filled, known = model.impute(holed, steps=8), ~np.isnan(holed)
    assert np.isfinite(filled).all() and np.isfinite(model.sample(3, steps=8)).all()
    np.testing.assert_array_equal(filled[known], holed[known])


@pytest.mark.parametrize("name", runs.TRAININGS)
def test_an_interrupted_training_ends_where_it_would_have(name, stored, folder):
    assert_recorded(runs.train(name, folder, 4), stored, f"resumed {name}")


@pytest.mark.parametrize("method", ["gp", "grid"])
def test_a_trial_log_resumes(method, stored, folder):
    calls = []
    with pytest.warns(RuntimeWarning, match="too wide"):
        found = runs.search(folder, method, 12, lambda **settings: calls.append(settings))
    assert not calls
    assert_recorded([trial.value for trial in found.trials], stored, method)
    assert runs.objective(**found.best.settings) == found.best.value


def test_a_trial_log_is_extended(stored, folder):
    with pytest.warns(RuntimeWarning, match="too wide"):
        results = [runs.search(folder, "gp", trials) for trials in (13, 13)]
    np.testing.assert_equal(*results)
    assert_recorded([trial.value for trial in results[0].trials[:12]], stored, "gp")
    assert len((folder / "gp.jsonl").read_text().splitlines()) == 14


@pytest.mark.parametrize(
    "stored",
    [
        "minigrad.stochastic.functional.bernoulli",
        "minigrad.optim.splits.holdout_split",
        "minigrad.models.denoising.parzen.parzen_bandwidth",
    ],
)
def test_a_function_is_found_under_the_name_that_0_2_0_stored(stored):
    _, part, *_, name = stored.split(".")
    assert find_function(stored, ()) is getattr(getattr(mg, part), name)
