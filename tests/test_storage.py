import contextlib
import errno
import gc
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import minigrad as mg
from minigrad import models, nn, optim, stochastic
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


def test_any_flipped_bit_or_cut_is_refused_or_harmless():
    """A member of over 4 kB is not read to its end, and so to its checksum, by accident."""
    value, stream = {"w": np.arange(1100, dtype=np.float32), "k": 5}, io.BytesIO()
    mg.save(value, stream)
    whole = stream.getvalue()
    places = [*range(250), *range(len(whole) - 700, len(whole))]
    for place in places:
        flipped = bytearray(whole)
        flipped[place] ^= 1 << place % 8
        with contextlib.suppress(ValueError):
            assert_equal(mg.load(io.BytesIO(flipped)), value)
    for length in places[::20]:
        with pytest.raises(ValueError, match="cannot load the stream"):
            mg.load(io.BytesIO(whole[:length]))
    shifted = bytearray(whole)
    shifted[whole.index(b"{'descr': '<f4'") - 2] ^= 4
    with pytest.raises(ValueError, match="damaged"):
        mg.load(io.BytesIO(shifted))


def test_a_save_keeps_a_files_mode_and_a_links_target(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path.touch()
    path.chmod(0o660)
    (tmp_path / "latest").symlink_to(path)
    mg.save(1, "~/latest")
    assert (tmp_path / "latest").is_symlink() and path.stat().st_mode & 0o777 == 0o660
    assert mg.load("~/saved.npz") == 1


def test_swapped_arguments_and_text_streams_are_named(path):
    with pytest.raises(TypeError, match="binary stream, not a Linear"):
        mg.save(path, nn.Linear(1, 1))
    with pytest.raises(TypeError, match="binary stream, not a StringIO"):
        mg.load(io.StringIO())


def test_a_new_process_finds_the_built_in_classes(path):
    mg.save([models.SFNN([2, 2, 1]), stochastic.Identity(), nn.Identity()], path)
    program = (
        "import sys, minigrad\nprint(*(type(x).__module__ for x in minigrad.load(sys.argv[1])))"
    )
    found = subprocess.check_output([sys.executable, "-c", program, path], text=True).split()
    assert [name.split(".")[1] for name in found] == ["models", "stochastic", "nn"]


@pytest.mark.parametrize(
    "name",
    ["os.system", "numpy.save", "minigrad.save", "builtins.eval", "subprocess.run", "this.s"],
)
def test_a_file_cannot_name_just_any_function(path, name):
    mg.save([Scaled(1), np.tanh], path)
    rewrite_header(path, lambda text: text.replace("numpy.tanh", name))
    with pytest.raises(ValueError, match="unknown or barred"):
        mg.load(path)


def test_a_librarys_named_tuple_does_not_admit_its_functions(path):
    mg.save([shutil.disk_usage(path.parent), np.tanh], path)
    rewrite_header(path, lambda text: text.replace("numpy.tanh", "shutil.rmtree"))
    with pytest.raises(ValueError, match="unknown or barred"):
        mg.load(path)


def test_a_file_cannot_name_just_any_class(path):
    mg.save(nn.Tanh(), path)
    rewrite_header(path, lambda text: text.replace("minigrad.nn.Tanh", "subprocess.Popen"))
    with pytest.raises(ValueError, match="define or import"):
        mg.load(path)


@pytest.mark.parametrize("view", ["[[1000000], 0, [0]]", "[[2], 0, [800]]", "[[2], 0, [-8]]"])
def test_a_view_stays_within_its_array(path, view):
    mg.save([whole := np.ones(4), whole[:2]], path)
    rewrite_header(path, lambda text: text.replace("[[2], 0, [8]]", view))
    with pytest.raises(ValueError, match="cannot load"):
        mg.load(path)


def test_format_1_says_which_weights_it_lacks(monkeypatch):
    def with_private_layer(self, width, gain, build=runs.Own.__init__):
        build(self, width, gain)
        self._extra = nn.Linear(1, 1)

    monkeypatch.setattr(runs.Own, "__init__", with_private_layer)
    with pytest.warns(RuntimeWarning, match=r"Own\._extra is untrained"):
        mg.load(runs.FOLDER / "own_class.npz")


def test_a_file_from_the_cpu_trains_on_the_gpu(path, gpu):
    net = nn.Linear(2, 2, device="cpu")
    net.table = np.arange(3)
    net([1, 2]).sum().backward()
    loaded = round_trip(net, path)
    assert (loaded.weight.device, loaded.weight.grad.device) == ("gpu", "gpu")
    assert type(loaded.table) is np.ndarray
    loaded([1, 2]).sum().backward()
    assert_array_equal(loaded.weight.grad.numpy(), [[2, 4], [2, 4]])
    assert mg.load(runs.FOLDER / "rbm.npz").weight.device == "gpu"


def test_computed_tensors_and_views_load_as_plain_tensors(path, device):
    x = mg.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    loaded = round_trip([x.sum(), x.T, x[1], x[0, 1], x.detach().T, 2 * x[0]], path)
    columns = [[1, 3], [2, 4]]
    assert [t.numpy().tolist() for t in loaded] == [10, columns, [3, 4], 2, columns, [2, 4]]
    assert {(type(t), t.requires_grad) for t in loaded} == {(mg.Tensor, False)}


def multiplier(factor):
    class Multiplier(nn.Module):
        def forward(self, x):
            return x * factor

    return Multiplier()


def test_a_factorys_classes_are_told_apart_by_their_values(path):
    layers = [multiplier(2), multiplier(3), multiplier(2)]
    mg.save(layers, path)
    layers.append(multiplier(5))
    assert [layer(1) for layer in mg.load(path)] == [2, 3, 2]


def test_namesakes_that_cannot_be_told_apart_are_refused(path):
    first, _ = multiplier(np.ones(1)), multiplier(np.zeros(1))
    twins = [type("Twin", (nn.Module,), {"__module__": __name__})() for _ in range(2)]
    for value in (first, twins):
        with pytest.raises(TypeError, match="two different classes"):
            mg.save(value, path)


def test_two_classes_in_a_file_do_not_load_as_one(path):
    mg.save([Scaled(1), Scaled(1)], path)
    rewrite_header(path, lambda text: text.replace(f"{__name__}.Scaled", "other.Scaled", 1))
    with pytest.raises(ValueError, match=r"both a other\.Scaled and"):
        mg.load(path)


CALLS = []


def noted(*args):
    CALLS.append(args)
    return iter(())


class WithProperty(nn.Module):
    level = property(noted, noted)


def load_header(path, value, version=2):
    header = json.dumps({"format": version, "value": value}).encode()
    np.savez(path, minigrad=np.frombuffer(header, np.uint8))
    CALLS.clear()
    return mg.load(path)


@pytest.mark.parametrize("version", [1, 2])
def test_loading_runs_no_property(path, version):
    entry = {"class": f"{__name__}.WithProperty", "id": 0, "state": {"level": 1}}
    loaded = load_header(path, entry | {"args": [], "kwargs": {}}, version)
    assert vars(loaded) == {"level": 1} and not CALLS


@pytest.mark.parametrize("method", ["parameters", "named_children", "__setstate__"])
@pytest.mark.parametrize("name", ["models.RBM", "models.DAE", "models.Tagger", "random.Generator"])
def test_a_built_in_class_calls_no_function_in_its_stored_state(path, name, method):
    function = {"function": f"{__name__}.noted", "id": 2}
    by_default = {"dict": [], "kind": "defaultdict", "factory": [{"same": 2}], "id": 3}
    state = {method: function, "state": by_default, "n_visible": 2, "head_start": 0}
    home = {"class": f"{__name__}.Scaled", "id": 0, "state": {}}
    model = {"class": f"minigrad.{name}", "id": 1, "state": state}
    with pytest.raises(ValueError, match="cannot load") as refusal:
        load_header(path, {"tuple": [home, model]})
    assert "barred" not in str(refusal.value) and not CALLS


def test_the_sole_local_class_loads_with_a_warning_after_its_constant_changes(tmp_path):
    factor = 2

    class Scale(mg.Saveable):
        def apply(self):
            return factor * self.size

    scale, path = Scale(), tmp_path / "scale.npz"
    scale.size = 5
    mg.save(scale, path)
    factor = 3
    with pytest.warns(RuntimeWarning, match="Scale was saved with other constants"):
        assert mg.load(path).apply() == 15


def test_the_sole_local_class_does_not_stand_for_two_in_a_file(tmp_path):
    def make_class(factor):
        class Shift(mg.Saveable):
            def apply(self):
                return factor

        return Shift

    mg.save([make_class(1)(), make_class(2)()], tmp_path / "two.npz")
    first = make_class(1)
    gc.collect()  # only `first` is left
    with pytest.raises(ValueError, match="holds both"):
        mg.load(tmp_path / "two.npz")
    assert first().apply() == 1
