"""Settings and device fixtures for all tests."""

import functools
import os
import sys
from types import SimpleNamespace

# Before NumPy loads: the matrices here are small, and idle BLAS threads spin on other tests' cores.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
os.environ["UCX_TLS"] = "self,sm"  # MPI stays in shared memory

import pytest
from hypothesis import HealthCheck, settings

import minigrad as mg
from minigrad.arrays import devices
from tests import fake_cupy

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def fresh_state():
    """Every test starts on the CPU, from seed 0."""
    devices.set_device("cpu")
    mg.seed(0)
    yield
    devices.set_device("cpu")


@functools.cache
def why_no_card():
    try:
        devices.set_device("gpu")
    except devices.DeviceError as error:
        return str(error)
    return None


def pytest_report_header():
    reason = why_no_card()
    return f"tests on real CuPy are skipped: {reason}" if reason else "a CUDA card is present"


def switch_to(kind, monkeypatch):
    if kind == "double":
        monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
        cupyx = SimpleNamespace(errstate=fake_cupy.errstate_of_cupyx)
        monkeypatch.setitem(sys.modules, "cupyx", cupyx)
    elif kind == "cupy" and (reason := why_no_card()):
        pytest.skip(reason)
    devices.set_device("cpu" if kind == "cpu" else "gpu")
    return devices.get_device()


@pytest.fixture(params=["cpu", "double", "cupy"])
def device(request, monkeypatch):
    """Runs a test on the CPU, on the CuPy double and on a real card. Gives "cpu" or "gpu"."""
    return switch_to(request.param, monkeypatch)


@pytest.fixture(params=["double", "cupy"])
def gpu(request, monkeypatch):
    """Runs a test on the CuPy double and on a real card. Gives "gpu"."""
    return switch_to(request.param, monkeypatch)


@pytest.fixture
def transfers(monkeypatch):
    """Runs a test on the CuPy double. Gives its counts: `.to_host`, `.to_device`, `.reset()`."""
    switch_to("double", monkeypatch)
    fake_cupy.transfers.reset()
    return fake_cupy.transfers
