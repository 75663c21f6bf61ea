"""What should not grow: the cost per row, a step's time during training, recording, import.

Two things that are compared take turns, and the median of their ratios is reported. Memory is the
peak that `tracemalloc` sees in one call, inputs excluded.
"""

import copy
import itertools
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc

import numpy as np
import workloads
from run import builders
from workloads.feedforward import network

import minigrad as mg
from minigrad import data, models, nn, optim

ROUNDS, TRAINING_STEPS = 9, 3000


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_ratio(call, reference):
    return np.median([seconds(call) / seconds(reference) for _ in range(ROUNDS)])


def peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def classifier(name, shape):
    def build(batch):
        net, labels = network(name, nn), np.arange(batch) % 10
        images = mg.random.uniform((batch, *shape))
        return lambda: nn.cross_entropy(net(images), labels).backward()

    return build


def lstm(length):
    net, sequences = nn.LSTM(88, 128), mg.random.uniform((length, 32, 88))
    return lambda: net(sequences)[0].sum().backward()


def rbm_epoch(n_rows):
    rbm, rows = models.RBM(784, 500), mg.random.uniform((n_rows, 784)).numpy()
    return lambda: rbm.fit(rows, epochs=1)


def tenfold():
    print("| work | from, to | time | memory |\n|---|---|---|---|")
    for name, build, size in [
        ("MLP, batch", classifier("mlp", (784,)), 100),
        ("ConvNet, batch", classifier("convnet", (1, 28, 28)), 100),
        ("LSTM, sequence length", lstm, 100),
        ("RBM epoch, rows", rbm_epoch, 1000),
    ]:
        small, large = build(size), build(10 * size)
        slower, larger = time_ratio(large, small), peak_bytes(large) / peak_bytes(small)
        print(f"| {name} | {size}, {10 * size} | {slower:.1f}× | {larger:.1f}× |")


def late_steps():
    """The digits have pixels that are always 0, and are learned by heart: both breed subnormals."""
    images, labels = data.digits()
    batches = [[mg.tensor(a[i : i + 100]) for a in (images, labels)] for i in range(0, 500, 100)]
    mlp = nn.Sequential(nn.Linear(64, 500), nn.ReLU(), nn.Linear(500, 10))
    sfnn = models.SFNN([32, 64, 64, 32], estimator="importance_weighted", n_samples=5)
    print(f"\n| model | a step after {TRAINING_STEPS} ÷ one of the first |\n|---|---|")
    for name, model, loss in [
        ("MLP", mlp, lambda net, x, y: nn.cross_entropy(net(x), y)),
        ("RBM", models.RBM(64, 200), lambda rbm, x, y: rbm.loss(x)),
        ("SFNN", sfnn, lambda sfnn, x, y: sfnn.loss(x[:, :32], x[:, 32:])),
        ("Ladder", models.Ladder([64, 64, 10]), lambda ladder, x, y: ladder.loss(x, y)),
    ]:
        early, late = (trainer(copy.deepcopy(model), loss, batches) for _ in range(2))
        late(TRAINING_STEPS)
        print(f"| {name} | {time_ratio(late, early):.2f} |")


def trainer(model, loss, batches):
    optimizer, stream = optim.Adam(model.parameters(), lr=0.01), itertools.cycle(batches)

    def train(steps=10):
        for batch in itertools.islice(stream, steps):
            optimizer.zero_grad()
            loss(model, *batch).backward()
            optimizer.step()

    return train


def recording_cost():
    """What the first four calls take beyond four replays. The first ones show what varies."""
    print("\n| work | recording, in plain steps |\n|---|---|")
    for name in ["chain", "small-mlp", "mlp", "convnet", "lstm", "ladder"]:
        costs = []
        for _ in range(3):
            times = {}
            for replay in (False, True):
                workloads.REPLAY = replay
                step = builders()[name]("minigrad", "cpu").run
                times[replay] = [seconds(step) for _ in range(7)]
            plain, replayed = np.median(times[False]), np.median(times[True][4:])
            costs.append((sum(times[True][:4]) - 4 * replayed) / plain)
        print(f"| {name} | {np.median(costs):.0f} |")


def import_time():
    """With compiled bytecode, as an installed package has. The first run compiles it."""
    program = "import numpy, time; t = time.time(); import minigrad; print(time.time() - t)"
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", program]
        runs = [float(subprocess.check_output(command, env=env)) for _ in range(ROUNDS + 1)]
    print(f"\nimport minigrad: {1e3 * np.median(runs[1:]):.0f} ms after NumPy")


if __name__ == "__main__":
    mg.seed(0)
    tenfold()
    late_steps()
    recording_cost()
    import_time()
