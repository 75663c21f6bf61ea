"""How the backward pass grows with the number of time steps, and what `checkpoint` saves.

The model is a recurrent network with dropout, written as a Python loop that slices each step out
of one tracked tensor. Times are CPU time, the best of several runs. Memory is the peak that
`tracemalloc` sees over the forward and backward passes, inputs excluded, in a run of its own.
"""

import argparse
import time
import tracemalloc
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad import nn

BATCH, INPUTS, UNITS, SEGMENT = 16, 8, 64, 100


class Result(NamedTuple):
    forward: float
    backward: float
    peak_bytes: int
    gradients: list[Any]


def run(steps: int, checkpointed: bool, trace_memory: bool = False) -> Result:
    mg.seed(0)
    read, recur, dropout = nn.Linear(INPUTS, UNITS), nn.Linear(UNITS, UNITS), nn.Dropout(0.1)
    inputs = mg.random.normal((steps, BATCH, INPUTS))
    inputs.requires_grad = True

    def segment(h: Any, xs: Any) -> tuple[Any, Any]:
        costs = []
        for x in xs:
            h = np.tanh(read(x) + recur(dropout(h)))
            costs.append(np.mean(h * h))
        return h, np.stack(costs).sum()

    if trace_memory:
        tracemalloc.start()
    start = time.process_time()
    h, loss = mg.zeros((BATCH, UNITS)), 0
    if checkpointed:
        for t in range(0, steps, SEGMENT):
            h, cost = mg.checkpoint(segment)(h, inputs[t : t + SEGMENT])
            loss = loss + cost
    else:
        h, loss = segment(h, inputs)
    middle = time.process_time()
    gradients = mg.gradients(loss, [inputs, *read.parameters(), *recur.parameters()])
    end, peak = time.process_time(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return Result(middle - start, end - middle, peak, [g.numpy() for g in gradients])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[1000, 3000, 10000])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if min(*args.steps, args.repeats) < 1:
        parser.error("--steps and --repeats must be at least 1")

    print("| steps | checkpoint | forward s | backward s | backward µs/step | peak MB | kB/step |")
    print("|---|---|---|---|---|---|---|")
    difference = 0.0
    for steps in args.steps:
        gradients = []
        for checkpointed in (False, True):
            runs = [run(steps, checkpointed) for _ in range(args.repeats)]
            forward, backward = min(r.forward for r in runs), min(r.backward for r in runs)
            peak = run(steps, checkpointed, trace_memory=True).peak_bytes
            gradients.append(runs[0].gradients)
            print(
                f"| {steps} | {f'every {SEGMENT}' if checkpointed else 'no'} | {forward:.2f} "
                f"| {backward:.2f} | {1e6 * backward / steps:.0f} | {peak / 1e6:.1f} "
                f"| {peak / 1e3 / steps:.1f} |"
            )
        for plain, saved in zip(*gradients, strict=True):
            difference = max(difference, np.abs(plain - saved).max() / np.abs(plain).max())
    print(f"\nWith and without checkpoints, gradients differ by {difference:.1e} of their largest.")


if __name__ == "__main__":
    main()
