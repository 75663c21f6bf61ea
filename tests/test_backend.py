"""The device switch: its messages when CuPy, the driver or the card is missing, and its arrays."""

import pickle
import sys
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
        x -= rate * step**2

    start = np.random.default_rng(0).random(shape, np.float32)
    x, step = on_device(start.copy()), on_device(start)
    update(*((x.T, step.T) if transposed else (x, step)), 0.75)
    np.testing.assert_allclose(devices.asarray(x, "cpu"), start - 0.75 * start**2, atol=1e-6)
