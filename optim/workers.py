"""The device of a worker, which does not inherit the `set_device` of the process that it serves."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import minigrad as mg


class WorkerDevice:
    """Sets the default device while jobs run in this process, and restores it after the last.

    The default belongs to the whole process, and a worker may run several jobs at once in threads.
    So they are counted: one that ends must not move the others to the CPU.
    """

    def __init__(self) -> None:
        self._lock, self._n_jobs = threading.Lock(), 0
        self._of_jobs = self._before = "cpu"

    @contextmanager
    def set_to(self, device: str) -> Iterator[None]:
        """Run one job on `device`, or raise a DeviceError."""
        with self._lock:
            if not self._n_jobs:
                self._of_jobs, self._before = device, mg.get_device()
                _set_device(device)
            elif device not in (self._of_jobs, mg.get_device()):
                raise mg.DeviceError(
                    f'a worker cannot start a trial on "{device}" while its other threads run '
                    f'trials on "{self._of_jobs}": give each worker one thread'
                )
            self._n_jobs += 1
        try:
            yield
        finally:
            with self._lock:
                self._n_jobs -= 1
                if not self._n_jobs:
                    mg.set_device(self._before)


def _set_device(device: str) -> None:
    try:
        mg.set_device(device)
    except mg.DeviceError as error:
        raise mg.DeviceError(
            f"the search is on the GPU, which a worker cannot use: {error}. If the worker was "
            'forked, start it with multiprocessing.get_context("spawn"): CUDA does not survive a '
            "fork"
        ) from None


worker_device = WorkerDevice()
