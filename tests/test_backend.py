"""The device switch, and the strictness of the CuPy double that the other tests rely on.

Tests that take `gpu` also run on real CuPy when there is a card, which checks the double itself.
"""

import pickle
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from minigrad.arrays import devices


def on_device(values, dtype=np.float32):
    return devices.asarray(values, dtype=dtype)


def failure(monkeypatch, cupy):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with pytest.raises(devices.DeviceError) as caught:
        devices.set_device("gpu")
    assert devices.get_device() == "cpu"
    assert "\n" not in str(caught.value)
    return str(caught.value)


def cupy_that_finds(cards):
    def count():
        if isinstance(cards, str):
            raise RuntimeError(cards)
        return cards

    return SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=count)))


def test_no_cupy_says_what_to_install(monkeypatch):
    assert 'not installed: pip install "cupy-cuda12x[ctk]"' in failure(monkeypatch, None)


def test_a_cupy_that_does_not_load_gives_its_reason_in_one_line(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('Failed.\\n  libcudart.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(devices.DeviceError, match=r"does not load \(Failed. libcudart.so is"):
        devices.set_device("gpu")


@pytest.mark.parametrize(
    ("cards", "message"),
    [
        ("cudaErrorInsufficientDriver: too old\nmore", "install or update the driver"),
        ("cudaErrorNoDevice: no CUDA-capable device is detected", "no CUDA card"),
        (0, "no CUDA card"),
    ],
)
def test_no_driver_and_no_card_are_told_apart(monkeypatch, cards, message):
    assert message in failure(monkeypatch, cupy_that_finds(cards))


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match='"cpu" or "gpu"'):
        devices.set_device("cuda")
    assert devices.get_device() == "cpu"


def test_arrays_move_both_ways_and_are_not_copied_in_vain(device):
    x = on_device([1, 2])
    assert devices.device_of(x) == device
    assert devices.asarray(x) is x
    assert devices.asarray(x, "cpu").tolist() == [1, 2]
    assert devices.device_of(pickle.loads(pickle.dumps(x))) == device


@pytest.mark.parametrize("shape", [(3,), (300, 301)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_one_pass_update_reaches_every_entry(device, shape, transposed):
    @devices.in_one_pass
    def update(x, step, rate):
        x -= (1 - rate) * step**2

    start = np.random.default_rng(0).random(shape, np.float32)
    x, step = on_device(start.copy()), on_device(start)
    update(*((x.T, step.T) if transposed else (x, step)), 0.25)
    np.testing.assert_allclose(devices.asarray(x, "cpu"), start - 0.75 * start**2, atol=1e-6)


REFUSED = {
    "implicit conversion": np.asarray,
    "a host array on the right": lambda x: x + np.ones(3),
    "a host array on the left": lambda x: np.ones(3) @ x,
    "a host array in place": lambda x: np.ones(3).__iadd__(x),
    "a host array in a join": lambda x: np.concatenate([x, np.ones(3)]),
    "a host array assigned": lambda x: x.__setitem__(..., np.ones(3)),
    "a device index on the host": lambda x: np.ones(3)[x.astype(int)],
    "a list": lambda x: x * [1, 2, 3],
    "a list in where": lambda x: np.where(x > 0, x, [1, 2, 3]),
    "use as an integer": lambda x: range(x.argmax()),
    "where=": lambda x: np.add(x, 1, out=x, where=x > 0),
    "initial=": lambda x: x.max(initial=0),
    "mode=": lambda x: np.take(x, 0, mode="clip"),
    "one bound": lambda x: np.clip(x, 0),
    "einsum's out=": lambda x: np.einsum("i->i", x, out=x),
    "vecdot": lambda x: np.vecdot(x, x),
    "vector_norm": np.linalg.vector_norm,
    "logaddexp.reduce": np.logaddexp.reduce,
    "a tuple index in np.add.at": lambda x: np.add.at(x, (x.astype(int),), 1),
    "add.at on bytes": lambda x: np.add.at(x.astype(np.int8), x.astype(int), 1),
    "read-only arrays": lambda x: x.flags.writeable,
    "errstate": lambda x: devices.array_module().errstate,
    "normal": lambda x: devices.array_module().random.default_rng(0).normal,
    "pickling a generator": lambda x: pickle.dumps(devices.array_module().random.default_rng(0)),
}


@pytest.mark.parametrize("case", REFUSED)
def test_the_double_refuses_what_cupy_refuses(gpu, case):
    with pytest.raises((TypeError, ValueError, AttributeError, NotImplementedError)):
        REFUSED[case](on_device([0, 1, 2]))


def test_reductions_and_entries_stay_on_the_device(gpu):
    x = on_device([1, 2, 3])
    for result in (x.sum(), np.max(x), x[0], x @ x, np.linalg.norm(x), np.allclose(x, x)):
        assert devices.device_of(result) == "gpu"
        assert result.shape == ()
    assert (x * 2.0).dtype == np.float32
    assert (np.float64(2) * x).dtype == np.float64


def test_index_arrays_wrap_around(gpu):
    x = on_device([[0, 1, 2], [3, 4, 5]])
    index = on_device([4, 4], int)
    assert x[..., index].tolist() == [[1, 1], [4, 4]]
    assert np.take(x, index, axis=0).tolist() == [[0, 1, 2]] * 2
    devices.array_module().add.at(x, (0, index), 10)
    assert x[0].tolist() == [0, 21, 2]


def test_views_know_their_base_and_arrays_die_when_dropped(gpu):
    x = on_device([[0, 1], [2, 3]])
    assert x.T[0].base is x
    assert x.base is None
    assert (x + 1).base is None
    x[0, 0][...] = 7
    assert x.tolist()[0] == [7, 1]
    alive = weakref.ref(x)
    del x
    assert alive() is None


WAITS = {
    "float": lambda x: float(x.sum()),
    "bool": lambda x: bool(x.any()),
    "item": lambda x: x[0].item(),
    "format": lambda x: f"{x[0]:.2f}",
    "mask": lambda x: x[x > 0],
    "mask assignment": lambda x: x.__setitem__(x > 0, 1),
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: np.where(x > 0),
    "bincount": lambda x: np.bincount(x.astype(int)),
    "unique": np.unique,
    "sliding windows": lambda x: np.lib.stride_tricks.sliding_window_view(x, 2),
}


@pytest.mark.parametrize("case", WAITS)
def test_hidden_waits_are_counted(transfers, case):
    WAITS[case](on_device([0, 1, 2]))
    assert (transfers.to_device, transfers.to_host) == (1, 1)


def test_plain_work_moves_nothing_but_a_list_index_does(transfers):
    x = devices.array_module().ones((3, 3))
    x += np.where(x > 0, np.tanh(x @ x.T), 0).sum(axis=0) / x.max()
    devices.as_strided(x, (2,), (8,))
    assert (transfers.to_device, transfers.to_host) == (0, 0)
    x[[0, 1]]
    assert (transfers.to_device, transfers.to_host) == (1, 0)


@pytest.mark.parametrize("update", [lambda x, rate: np.sqrt(x), lambda x, rate: x if rate else -x])
def test_a_fused_function_has_operators_only(transfers, update):
    with pytest.raises(TypeError):
        devices.in_one_pass(update)(on_device([1]), 0.5)
