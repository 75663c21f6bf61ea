"""The harness itself: its arithmetic and its counts, on which the other GPU tests rely."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from minigrad.arrays import devices
from tests.nocard import Counts

WORK = {
    "a sum over many blocks": lambda x: x.reshape(-1, 3).sum(axis=1),
    "a sum within one block": lambda x: x.sum(),
    "a scan, whose warps exchange values": lambda x: x.cumsum(),
    "a product of transposed views": lambda x: x[0, :7].T @ x[1, :9, :7].T,
    "a batch of products": lambda x: x @ x.mT,
    "a broadcast batch of products": lambda x: x[:, None] @ x.mT,
    "a search, whose threads exit early": lambda x: np.searchsorted(np.sort(x[0, 0]), x),
    "a variance": lambda x: x.var(axis=1),
    "a sort": lambda x: np.argsort(x),
}


@pytest.mark.parametrize("case", WORK)
def test_results_are_numpys(gpu, case):
    x = np.random.default_rng(0).random((3, 40, 50))
    assert_allclose(WORK[case](devices.asarray(x)).get(), WORK[case](x), rtol=1e-12)


@pytest.mark.parametrize("read", [lambda x: x.get(), lambda x: bool(x.any()), lambda x: x[x > 0]])
def test_transfers_are_counted(no_card, transfers, read):
    read(devices.asarray([0.0, 1.0, 2.0]))
    assert (transfers.to_device, transfers.to_host) == (1, 1)


def test_plain_work_is_counted_and_moves_nothing(no_card, transfers):
    x = devices.array_module().ones((3, 3))
    np.tanh(x @ x)
    assert transfers == Counts(kernels=2, products=1)


def test_nvrtc_refuses_a_kernel_that_only_the_cpu_could_run(no_card, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import cupy\ncupy.ElementwiseKernel('', 'int32 y', 'y = END')(size=1)")
    command = [sys.executable, "-m", "tests.nocard", "--nvrtc", script]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert 'identifier "END" is undefined' in result.stderr
