"""What each rank runs in test_parallel.py: `python mpi_job.py SCENARIO FOLDER`."""

import sys
from pathlib import Path

import numpy as np

import minigrad as mg
from minigrad import nn, optim

ROWS = np.random.default_rng(0).normal(size=(23, 4))
LABELS = (ROWS[:, 0] > 0).astype(int)


def deterministic(comm, batch_size):
    """Batches of 9 split unevenly, and batches of 11 end with one row. One layer is never used."""
    with mg.random.Generator(0 if comm is None else comm.rank):  # rank 0's start must win
        net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2), nn.Linear(1, 1))
        net.to(dtype=np.float64)
        sizes = []

        def loss(x, y):
            sizes.append(len(x))
            return nn.cross_entropy(net[:3](x), y)

        history = optim.train(
            net,
            loss,
            optim.SGD(net.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01),
            (ROWS, LABELS),
            epochs=3,
            batch_size=batch_size,
            before_step=lambda: optim.clip_grad_norm_(net.parameters(), 0.3),
            comm=comm,
        )
    return {"state": net.state_dict(), "losses": [r["loss"] for r in history], "sizes": sizes}


def noisy(comm, fail_at=None, **options):
    """Noise, batch statistics and T1-T2. Records the weights and a random number at each step."""
    mg.seed(0)
    noise = nn.GaussianNoise(mg.tensor(0.3, np.float32, requires_grad=True))
    net, trace, draws = nn.Sequential(noise, nn.BatchNorm1d(4), nn.Linear(4, 2)), [], []

    def loss(x, y):
        return nn.cross_entropy(net(x), y)

    def after_step():
        trace.append(np.append(net[2].weight.numpy(), noise.std.item()))
        draws.append(mg.random.uniform(()).item())
        if len(trace) == fail_at and comm.rank == 1:
            raise RuntimeError("rank 1 broke")

    optimizers = optim.Adam(net.parameters(), lr=0.05), optim.Adam([noise.std], lr=0.01)
    tuner = optim.T1T2(net, *optimizers, loss, (ROWS, LABELS), every=2, batch_size=5)
    options |= {"epochs": 4, "batch_size": 10, "after_step": after_step, "comm": comm}
    optim.train(net, loss, tuner, (ROWS, LABELS), **options)
    return {"state": net.state_dict(), "trace": np.array(trace), "draws": draws}


if __name__ == "__main__":
    from mpi4py import MPI

    scenario, folder, comm = sys.argv[1], Path(sys.argv[2]), MPI.COMM_WORLD
    options = {"checkpoint": folder / f"checkpoint-{comm.rank}.npz", "resume": True}
    if scenario == "unbroken":
        result = {9: deterministic(comm, 9), 11: deterministic(comm, 11), "noisy": noisy(comm)}
    elif scenario == "mismatched":
        result = deterministic(comm, 9 + comm.rank)
    else:
        result = noisy(comm, fail_at=8 if scenario == "failing" else None, **options)
    mg.save(result, folder / f"{scenario}-{comm.rank}.npz")
