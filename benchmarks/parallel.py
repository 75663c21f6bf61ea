"""How much faster two MPI ranks train, and two Dask workers search, than one process.

    python benchmarks/parallel.py

It needs two idle cores, and `pip install mpi4py mpich "dask[distributed]"`. Every process has one
BLAS thread, all stay on this machine, and the time to start them is left out.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time

os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")

import numpy as np

import minigrad as mg
from minigrad import data, nn, optim

BATCH_SIZES = (100, 1000)


def perceptron(*sizes):
    layers = [
        layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())
    ]
    net = nn.Sequential(*layers[:-1])
    return net, lambda x, labels: nn.cross_entropy(net(x), labels)


def time_epochs(comm, batch_size):
    """The median seconds for an epoch of 10,000 random rows, on a 784-1000-500-10 network."""
    mg.seed(0)
    rows = mg.random.uniform((10_000, 784)), np.arange(10_000) % 10
    net, loss = perceptron(784, 1000, 500, 10)
    history = optim.train(
        net,
        loss,
        optim.Adam(net.parameters()),
        rows,
        epochs=4,
        jit=True,
        batch_size=batch_size,
        evaluate=lambda: {"clock": time.perf_counter()},
        comm=comm,
    )
    return np.median(np.diff([record["clock"] for record in history]))


def mpi_seconds(ranks):
    scripts = sysconfig.get_path("scripts")
    launcher = shutil.which("mpiexec", path=scripts) or "mpiexec"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    local = {"HYDRA_IFACE": loopback, "FI_TCP_IFACE": loopback, "UCX_TLS": "self,sm"}
    command = [launcher, "-n", str(ranks), sys.executable, __file__, "--rank"]
    return json.loads(subprocess.check_output(command, env=os.environ | local, input=b""))


def objective(lr):
    images, labels = data.digits()
    net, loss = perceptron(64, 256, 256, 10)
    optimizer = optim.Adam(net.parameters(), lr)
    optim.train(net, loss, optimizer, (images[:1400], labels[:1400]), epochs=10, jit=True)
    return loss(images[1400:], labels[1400:]).item()


def dask_seconds():
    import dask
    from distributed import Client, LocalCluster

    def timed(executor, trials=24):
        space, start = {"lr": optim.Range(1e-4, 1e-2, log=True)}, time.perf_counter()
        result = optim.search(objective, space, trials=trials, method="random", executor=executor)
        return time.perf_counter() - start, result

    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    status_page = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    alone, expected = timed(None)
    with (
        # Dask's default makes malloc hand every large temporary back to the system.
        dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}),
        LocalCluster(2, threads_per_worker=1, scheduler_kwargs=status_page, **loopback) as cluster,
        Client(cluster) as client,
    ):
        timed(client.get_executor(), trials=4)  # the workers import minigrad
        together, found = timed(client.get_executor())
    if found != expected:
        sys.exit("error: the cluster's trials differ from the serial ones")
    return alone, together


def main():
    work = [f"MPI: one epoch, batch {size}" for size in BATCH_SIZES]
    rows = [*zip(work, mpi_seconds(1), mpi_seconds(2), strict=True)]
    rows.append(("Dask: random search, 24 trials", *dask_seconds()))
    print("| Work | One process (s) | Two (s) | Speed-up |\n|---|---|---|---|")
    for name, one, two in rows:
        print(f"| {name} | {one:.2f} | {two:.2f} | {one / two:.2f} |")


if __name__ == "__main__" and "--rank" in sys.argv:
    from mpi4py import MPI

    seconds = [time_epochs(MPI.COMM_WORLD, size) for size in BATCH_SIZES]
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps(seconds))
elif __name__ == "__main__":
    main()
