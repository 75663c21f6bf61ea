"""Real MPI jobs of two ranks, on this machine alone."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.optim import mpi_job

ROOT = Path(__file__).parents[2]
# MPICH's launcher on the loopback interface, and its messages through shared memory.
LOCAL = {
    "HYDRA_LAUNCHER": "fork",
    "HYDRA_IFACE": "lo0" if sys.platform == "darwin" else "lo",
    "UCX_TLS": "self,sm",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo0" if sys.platform == "darwin" else "lo",
}


def mpiexec(*arguments):
    pytest.importorskip("mpi4py")
    launcher = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which(
        "mpiexec"
    )
    if launcher is None:
        pytest.skip("needs mpiexec: pip install mpich")
    command = [launcher, "-n", "2", sys.executable, *map(str, arguments)]
    env = os.environ | LOCAL | {"PYTHONPATH": str(ROOT), "MPIEXEC_TIMEOUT": "600"}
    return subprocess.run(command, env=env, capture_output=True, text=True, input="")


def job(scenario, folder):
    ended = mpiexec(mpi_job.__file__, scenario, folder)
    assert ended.returncode == 0, ended.stderr
    return [mg.load(folder / f"{scenario}-{rank}.npz") for rank in range(2)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return job("unbroken", tmp_path_factory.mktemp("mpi"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch_size", "shares"), [(9, [[5, 5, 3], [4, 4, 2]]), (11, [[6, 6, 1], [5, 5, 1]])]
)
def test_two_ranks_give_the_weights_of_one_process(unbroken, batch_size, shares):
    alone = mpi_job.deterministic(None, batch_size)
    for rank, share in zip(unbroken, shares, strict=True):
        assert rank[batch_size]["sizes"] == share * 3
        np.testing.assert_allclose(rank[batch_size]["losses"], alone["losses"], rtol=1e-13)
        for name, value in alone["state"].items():
            np.testing.assert_allclose(rank[batch_size]["state"][name], value, atol=1e-14, rtol=0)


@pytest.mark.slow
def test_ranks_draw_different_noise_and_keep_identical_weights(unbroken):
    first, second = (rank["noisy"] for rank in unbroken)
    assert len({*first["draws"], *second["draws"]}) == 24
    np.testing.assert_equal(first["trace"], second["trace"])
    np.testing.assert_equal(first["state"], second["state"])


@pytest.mark.slow
def test_a_failed_rank_ends_the_job_and_resume_continues_it(unbroken, tmp_path):
    ended = mpiexec(mpi_job.__file__, "failing", tmp_path)
    assert ended.returncode != 0
    assert "rank 1 broke" in ended.stderr
    assert [path.name for path in tmp_path.glob("*.npz")] == ["checkpoint-0.npz"]
    for resumed, expected in zip(job("resumed", tmp_path), unbroken, strict=True):
        assert resumed["draws"] == expected["noisy"]["draws"][6:]
        np.testing.assert_equal(resumed["state"], expected["noisy"]["state"])


@pytest.mark.slow
def test_ranks_that_disagree_end_with_an_error(tmp_path):
    ended = mpiexec(mpi_job.__file__, "mismatched", tmp_path)
    assert ended.returncode != 0
    assert "rank 1 is set up for" in ended.stderr


@pytest.mark.slow
def test_the_mlp_example_runs_on_two_ranks_and_reports_once(tmp_path):
    ended = mpiexec(ROOT / "examples" / "mlp.py", "--epochs", 3, "--out", tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("Wrote") == 1
    assert json.loads((tmp_path / "metrics.json").read_text())["test_error"] < 0.15


def test_work_that_cannot_be_shared_out_is_refused():
    pytest.importorskip("mpi4py")
    net, comm = nn.Linear(1, 1), SimpleNamespace(size=2, rank=0)
    with pytest.raises(ValueError, match="tuple of arrays"):
        optim.train(net, net, optim.SGD(net.parameters()), list, epochs=1, comm=comm)
    with pytest.raises(ValueError, match="Newton does not run over MPI"):
        optim.train(
            net, net, optim.Newton(net.parameters()), (np.ones((1, 1)),), epochs=1, comm=comm
        )
