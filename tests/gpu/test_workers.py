"""Other processes use the right device: a search's workers the caller's, MPI ranks a card each."""

import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from unittest.mock import Mock

import numpy as np
import pytest

import minigrad as mg
from minigrad import optim
from minigrad.arrays import devices
from minigrad.optim.tuning.search import WorkerDevice
from tests import nocard


def mock_cupy(n_cards=1):
    """A CuPy that only keeps track of each thread's current card."""
    cupy, current = Mock(ndarray=type("ndarray", (), {})), threading.local()
    cupy.cuda.runtime.getDeviceCount.return_value = n_cards
    cupy.cuda.runtime.getDevice = lambda: getattr(current, "card", 0)
    cupy.cuda.Device = lambda card: Mock(use=lambda: setattr(current, "card", card))
    cupy.get_default_memory_pool().used_bytes.return_value = 0
    return cupy


@pytest.fixture
def cupy(monkeypatch):
    """A mock with four cards, which nothing has used yet."""
    monkeypatch.setitem(sys.modules, "cupy", mock_cupy(4))
    monkeypatch.setattr(devices, "_thread", threading.local())
    for name in devices.LOCAL_RANK_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return sys.modules["cupy"]


def install_cupy(n_cards):
    sys.modules["cupy"] = mock_cupy(n_cards)


def worker_with(n_cards):
    return ProcessPoolExecutor(1, get_context("spawn"), install_cupy, (n_cards,))


def is_on_gpu(x):
    return mg.get_device() == "gpu"


def values(objective=is_on_gpu, **options):
    result = optim.search(objective, {"x": [0, 1]}, trials=2, method="grid", **options)
    return [trial.value for trial in result.trials]


def test_a_worker_uses_the_device_of_each_search_and_keeps_none(cupy):
    with worker_with(n_cards=1) as pool:
        mg.set_device("gpu")
        assert values(executor=pool) == [1, 1]
        assert pool.submit(mg.get_device).result() == "cpu"
        mg.set_device("cpu")
        pool.submit(mg.set_device, "gpu").result()
        assert values(executor=pool) == [0, 0]


def makes_gpu_tensors(x):
    return mg.zeros(1).device == "gpu"


def test_a_worker_computes_on_the_real_cupy(gpu, pytestconfig):
    start = nocard.start if pytestconfig.getoption("no_card") else None
    with ProcessPoolExecutor(1, get_context("spawn"), start) as pool:
        assert values(makes_gpu_tensors, executor=pool) == [1, 1]


def test_a_worker_with_no_card_fails_its_trials_and_resuming_runs_them(cupy, tmp_path):
    mg.set_device("gpu")
    options = {"checkpoint": tmp_path / "trials.jsonl", "resume": True}
    with worker_with(n_cards=0) as pool, pytest.warns(RuntimeWarning, match=r"2 of 2.*no CUDA"):
        assert np.isnan(values(executor=pool, **options)).all()
    assert values(**options) == [1, 1]


def test_trials_that_overlap_in_one_worker_do_not_change_each_others_device(cupy):
    worker = WorkerDevice()
    first, second = worker.set_to("gpu"), worker.set_to("gpu")
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        with pytest.raises(mg.DeviceError, match="one thread"), worker.set_to("cpu"):
            pass
        assert mg.get_device() == "gpu"
    assert mg.get_device() == "cpu"


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"])
@pytest.mark.parametrize(("rank", "card"), [(0, 0), (3, 3), (6, 2)])
def test_the_ranks_of_a_machine_take_its_cards_in_turn(cupy, monkeypatch, variable, rank, card):
    monkeypatch.setenv(variable, str(rank))
    monkeypatch.setenv("SLURM_LOCALID", "1")  # of the job that ran mpiexec
    mg.set_device("gpu")
    assert cupy.cuda.runtime.getDevice() == card


def test_a_rank_has_its_card_before_its_first_array_in_every_thread(cupy, monkeypatch):
    def card_of_new_array():
        return devices.asarray([1.0], "gpu")

    monkeypatch.setenv("MPI_LOCALRANKID", "1")
    cupy.asarray = lambda value, dtype: cupy.cuda.runtime.getDevice()
    with ThreadPoolExecutor(1) as pool:
        assert card_of_new_array() == pool.submit(card_of_new_array).result() == 1


def test_a_card_that_the_user_chose_is_kept(cupy, monkeypatch):
    monkeypatch.setenv("MPI_LOCALRANKID", "1")
    for card in 2, 0:  # before the first use of the GPU, and after it
        cupy.cuda.Device(card).use()
        mg.set_device("gpu")
        assert cupy.cuda.runtime.getDevice() == card


def test_a_rank_does_not_leave_its_arrays_behind(cupy, monkeypatch):
    monkeypatch.setenv("MPI_LOCALRANKID", "1")
    cupy.get_default_memory_pool().used_bytes.return_value = 512
    with pytest.warns(RuntimeWarning, match="stays on card 0"):
        mg.set_device("gpu")
    assert cupy.cuda.runtime.getDevice() == 0
