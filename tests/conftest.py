"""Settings and device fixtures for all tests."""

import functools
import os

# Before NumPy loads: the matrices here are small, and idle BLAS threads spin on other tests' cores.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
os.environ["UCX_TLS"] = "self,sm"  # MPI stays in shared memory

import pytest
from hypothesis import HealthCheck, settings

import minigrad as mg
from minigrad.arrays import devices
from tests import nocard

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


def pytest_addoption(parser):
    parser.addoption("--no-card", action="store_true", help="run the real CuPy on the CPU, by g++")
    parser.addoption("--need-gpu", action="store_true", help="stop if GPU tests would be skipped")


def pytest_configure(config):
    if config.getoption("no_card"):
        nocard.start()
        # CuPy 14.0 ignores an error in compiling a reduction, and leaves its result unwritten.
        config.addinivalue_line("filterwarnings", "error::pytest.PytestUnraisableExceptionWarning")
    if config.getoption("need_gpu") and (reason := why_no_gpu()):
        raise pytest.UsageError(reason)


@functools.cache
def why_no_gpu():
    try:
        devices.set_device("gpu")
    except devices.DeviceError as error:
        return str(error)
    return None


def pytest_report_header():
    reason = why_no_gpu()
    return f"GPU tests are skipped: {reason}" if reason else "GPU tests run on CuPy"


def pytest_itemcollected(item):
    if "gpu" in item.fixturenames:
        item.add_marker("gpu")


@pytest.fixture
def gpu():
    """Runs a test on CuPy, with a card or with --no-card. Gives "gpu"."""
    if reason := why_no_gpu():
        pytest.skip(reason)
    devices.set_device("gpu")
    return "gpu"


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on each device. Gives "cpu" or "gpu"."""
    return request.getfixturevalue("gpu") if request.param == "gpu" else "cpu"


@pytest.fixture
def no_card(gpu, pytestconfig):
    """Skips a test on a card. It is for tests of `tests/nocard` itself, or of counts alone."""
    if not pytestconfig.getoption("no_card"):
        pytest.skip("runs only with --no-card")


class Uncounted:
    """`Counts` on a card. No count equals anything, so an unguarded assertion on one fails."""

    counted = False
    kernels = products = to_host = to_device = graphs = property(lambda self: object())

    def reset(self):
        pass


@pytest.fixture
def transfers(gpu, pytestconfig):
    """Runs a test on CuPy. Gives `nocard.counts`, from 0.

    Nothing is counted on a card, so put assertions on counts under `if transfers.counted:`.
    """
    counts = nocard.counts if pytestconfig.getoption("no_card") else Uncounted()
    counts.reset()
    return counts
