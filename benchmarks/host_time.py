"""The host's time for a GPU step, with no card: python -m tests.nocard benchmarks/host_time.py

It is the real CuPy's time with launches and products doing nothing, which a driver would add to.
A step on a card cannot take less. Each figure is the median over the replayed steps of one run.
"""

import contextlib
import functools
import time

import numpy as np
from workloads import recurrent

import minigrad as mg
from minigrad import models
from minigrad.replay.jit import Jitted
from tests.nocard import kernels, products

ROWS = np.random.default_rng(0).random((20_000, 784), np.float32)
BITS = ROWS[:, :64] > 0.5


def lstm():
    step = recurrent.with_minigrad("lstm", "gpu")
    for _ in range(100):
        step.run()


FITS = {
    "RBM 64×16, PCD": lambda: models.RBM(64, 16).fit(BITS, epochs=1, method="pcd"),
    "RBM 64×16, hopping": lambda: models.RBM(64, 16).fit(BITS, epochs=1),
    "Ladder": lambda: models.Ladder("mlp").fit(ROWS[:6000], np.arange(6000) % 10, epochs=1),
    "LSTM": lstm,
}
LAUNCH, MULTIPLY = kernels.Module.launch, products.multiply


class Finished(BaseException):
    """Enough steps have been timed. What they computed is meaningless."""


def microseconds(fit):
    times = []

    class Timed(Jitted):
        def __call__(self, *args):
            if self.replays == 2:
                kernels.Module.launch = products.multiply = lambda *args: None
            start, result = time.perf_counter(), super().__call__(*args)
            times.append(time.perf_counter() - start)
            if self.replays == 40:
                raise Finished
            return result

    mg.jit = functools.partial(Timed, strict=True)
    with contextlib.suppress(Finished):
        fit()
    kernels.Module.launch, products.multiply = LAUNCH, MULTIPLY
    return 1e6 * np.median(times[-30:])


if __name__ == "__main__":
    mg.set_device("gpu")
    print("| Replayed step | µs |\n|---|---|")
    for name, fit in FITS.items():
        print(f"| {name} | {microseconds(fit):.0f} |", flush=True)
