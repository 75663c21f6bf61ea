import contextlib
import errno
import io
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_equal

import minigrad as mg
from minigrad import nn, optim
from tests.saved import runs


class Scaled(nn.Module):
    def __init__(self, width, scale=1.0, squash=None):
        self.layer, self.scale = nn.Linear(width, width), scale

    def forward(self, x):
        return self.scale * self.layer(x)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.npz"


def round_trip(value, path):
    mg.save(value, path)
    return mg.load(path)


def rewrite_header(path, edit):
    with np.load(path) as archive:
        arrays = dict(archive)
    text = edit(arrays["minigrad"].tobytes().decode())
    np.savez(path, **arrays | {"minigrad": np.frombuffer(text.encode(), np.uint8)})


def test_plain_data(path):
    value = {"a": [1, 2.5, None, "é$"], 3: (True, float("inf")), "b": np.arange(3), "c": {}}
    loaded = round_trip(value, path)
    assert_equal(loaded, value)
    assert type(loaded[3]) is tuple


def test_changes_after_construction_are_saved(path, device):
    net = nn.Sequential(Scaled(2), nn.Linear(2, 2, dtype=np.float64)).append(nn.Linear(2, 9))
    net[2] = nn.Linear(2, 1)
    net[0].scale = 3.0
    net[1].weight = net[0].layer.weight
    net[2].requires_grad_(False)
    loaded = round_trip(net.to(np.float64).eval(), path)
    assert_array_equal(loaded([[1, 2]]).numpy(), net([[1, 2]]).numpy())
    assert loaded[1].weight is loaded[0].layer.weight
    assert not loaded[2].weight.requires_grad
    assert not loaded[0].training


@pytest.mark.parametrize("through", ["file", "pickle"])
def test_an_optimiser_stays_connected_and_continues(path, through):
    def step(net, optimizer):
        optimizer.zero_grad()
        (net([[1, 2]]) ** 2).sum().backward()
        optimizer.step()
        return net.state_dict()

    net = nn.Linear(2, 2)
    pair = [optim.Adam(net.parameters(), lr=0.1), net]
    step(*pair[::-1])
    loaded = round_trip(pair, path) if through == "file" else pickle.loads(pickle.dumps(pair))
    assert_equal(step(*loaded[::-1]), step(*pair[::-1]))


def test_a_file_from_the_gpu_opens_on_the_cpu(path, gpu):
    layer = nn.Linear(2, 2, device="gpu")
    mg.save(layer, path)
    loaded = mg.load(path, device="cpu")
    assert loaded.weight.device == "cpu"
    assert_equal(loaded.state_dict(), layer.state_dict())


def test_arguments_are_saved_as_they_were_given(path):
    shape = [2, 3]
    layer = nn.LayerNorm(shape)
    shape.append(10**9)
    assert round_trip(layer, path).weight.shape == (2, 3)


def test_loading_draws_no_random_numbers(path):
    mg.save(nn.Linear(2, 2), path)
    state = mg.random.current().state
    mg.load(path)
    assert mg.random.current().state == state


def test_code_cannot_be_saved(path):
    net = nn.Sequential(Scaled(2))
    net[0].squash = lambda x: x
    with pytest.raises(TypeError, match=r"Sequential.0.squash, a function.*state_dict"):
        mg.save(net, path)
    assert not path.exists()


def test_a_full_disk_keeps_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    mg.save("old", path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"saved\.npz \(No space left"):
        mg.save("new", path)
    assert (mg.load(path), list(path.parent.iterdir())) == ("old", [path])


def test_a_kill_during_a_save_keeps_the_old_file(path):
    mg.save("old", path)
    program = (
        "import os, sys, numpy as np, minigrad as mg\n"
        "np.lib.format.write_array = lambda *args, **options: os._exit(9)\n"
        "mg.save('new', sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", program, path], check=False).returncode == 9
    assert mg.load(path) == "old"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 2', '"format": 3', "format 3.*upgrade"),
        ("minigrad.nn.Linear", "this.Linear", "define or import"),
        ('"array": "0"', '"array": "7"', "header is not valid"),
        ('"weight"', '"__class__"', "sets the attribute __class__"),
    ],
)
def test_a_bad_header_is_refused(path, old, new, message):
    mg.save(nn.Linear(2, 2), path)
    rewrite_header(path, lambda text: text.replace(old, new))
    with pytest.raises(ValueError, match=message):
        mg.load(path)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("own_class", '"width": 4', '"width": 10000000'),
        ("rbm", '"n_hidden": 3', '"n_hidden": 10000000'),
        ("net", '"num_features": 2', '"num_features": 10000000'),
        ("recurrent_layer", '"num_layers": 2', '"num_layers": 1000000'),
    ],
)
def test_format_1_cannot_ask_a_constructor_for_more_than_it_holds(path, name, old, new):
    shutil.copy(runs.FOLDER / f"{name}.npz", path)
    rewrite_header(path, lambda text: text.replace(old, new))
    with pytest.raises(ValueError, match="more than the stored data"):
        mg.load(path)
    assert mg.zeros(10**6).size == 10**6


def test_foreign_files_are_named(path):
    np.savez(path, weights=np.ones(2))
    with pytest.raises(ValueError, match="minigrad did not write"):
        mg.load(path)
    path.write_bytes(pickle.dumps({}))
    with pytest.raises(ValueError, match="not a minigrad file"):
        mg.load(path)
    np.savez(path, minigrad=np.array([{}], object))
    with pytest.raises(ValueError, match="pickle"):
        mg.load(path)


def test_an_array_that_claims_a_huge_size_is_not_allocated(path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("minigrad.npy", header.getvalue())
    with pytest.raises(ValueError, match="more than the file holds"):
        mg.load(path)


@settings(max_examples=200)
@given(st.integers(0, 10**6), st.integers(1, 255), st.booleans())
def test_a_damaged_file_is_refused_or_reads_true(path, position, flip, truncate):
    layer = nn.Linear(2, 2)
    mg.save(layer, path)
    content = bytearray(path.read_bytes())
    position %= len(content)
    content[position] ^= flip
    path.write_bytes(content[:position] if truncate else content)
    with contextlib.suppress(ValueError):
        assert_equal(mg.load(path).state_dict(), layer.state_dict())
