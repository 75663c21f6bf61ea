"""Files of format 1, kept in `saved/`, still open and compute what they did when written."""

import json
import shutil

import numpy as np
import pytest

import minigrad as mg
from minigrad import models
from tests.saved import make

RECORDED = json.loads((make.FOLDER / "outputs.json").read_text())


def assert_recorded(actual, name):
    np.testing.assert_allclose(actual, RECORDED[name], rtol=1e-4, atol=1e-5)


def test_every_model_has_a_file():
    saved = {type(mg.load(make.FOLDER / f"{name}.npz")) for name in make.MODELS}
    classes = [value for value in vars(models).values() if isinstance(value, type)]
    assert saved == {cls for cls in classes if issubclass(cls, models.Model)} - {models.Model}


@pytest.mark.parametrize("name", make.MODELS)
def test_a_saved_model_gives_its_recorded_output_and_trains_on(name):
    _, data, output = make.MODELS[name]
    model = mg.load(make.FOLDER / f"{name}.npz")
    assert_recorded(output(model), name)
    assert np.isfinite(output(model.fit(*data, **make.BRIEFLY))).all()


@pytest.mark.parametrize("name", make.MODELS)
def test_a_saved_model_fills_todays_attributes(name):
    """A renamed parameter would load in silence: beside the new one, which would stay untrained."""
    model, new = mg.load(make.FOLDER / f"{name}.npz"), make.MODELS[name][0]()
    assert list(model.state_dict()) == list(new.state_dict())


def test_a_saved_net_and_optimiser_take_the_recorded_step():
    assert_recorded(make.train(**mg.load(make.FOLDER / "net.npz"), epochs=1), "net")


def test_a_saved_checkpoint_resumes(tmp_path):
    path = shutil.copy(make.FOLDER / "checkpoint.npz", tmp_path)
    assert_recorded(make.train(**make.new_net(), epochs=3, checkpoint=path, resume=True), "net")
