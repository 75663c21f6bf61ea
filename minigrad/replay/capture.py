"""CUDA graphs: a run of kernels is handed to the card once, and then launched as one.

Only the program's own kernels are captured. They neither allocate nor transfer, and all that varies
reaches them through fixed arrays. CuPy's calls and the host's checks run between the graphs.

CuPy refuses cuBLAS during a capture, so matrix products become plain loops in the kernels, which
will be slower for large matrices. That is why capture is off by default.
"""

import itertools
from collections.abc import Callable

from minigrad.arrays import devices
from minigrad.replay.kernels import Kernel
from minigrad.replay.program import Call

Step = Callable[[], object]


def as_graphs(calls: list[Call], program: list[Step]) -> list[Step]:
    """`program`, which has a step for each of the `calls`, with one for each run of kernels."""
    shorter: list[Step] = []
    pairs = zip(calls, program, strict=True)
    for ours, run in itertools.groupby(pairs, lambda pair: isinstance(pair[0].function, Kernel)):
        steps = [step for _, step in run]
        shorter += [_Graph(steps)] if ours and len(steps) > 1 else steps
    return shorter


class _Graph:
    def __init__(self, steps: list[Step]):
        self.steps = steps  # they hold the arrays and the code, which a graph does not keep alive
        # The default stream cannot capture. Capturing runs nothing.
        with devices.array_module("gpu").cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                for step in steps:
                    step()
            finally:
                self.graph = stream.end_capture()

    def __call__(self) -> None:
        self.graph.launch()  # on the current stream, in turn with all other work
