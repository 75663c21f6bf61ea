"""Time full training steps beside other libraries: python benchmarks/run.py [workload ...]

Each library runs in a process of its own, so that their thread pools and allocators do not meet
and peak memory can be read apart. The processes take turns, round after round, and a ratio is
formed within each round, which cancels slow drifts of the machine. Use a quiet machine.
"minigrad" replays its steps by `mg.jit`, "plain" is minigrad without that, and "captured" replays
them as CUDA graphs. A library that fails, runs out of time, or should replay and does not is named
under the table, and the exit status is then 1.
"""

import argparse
import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import pkgutil
import platform
import signal
import sys
import time
from pathlib import Path

import numpy as np
import workloads

OURS = ["minigrad", "plain", "captured"]
LIBRARIES = [*OURS, "pytorch", "products", "jax", "autograd", "scikit-learn"]
ONLY_ON = {"captured": "gpu", "products": "cpu", "autograd": "cpu", "scikit-learn": "cpu"}
HEADLINE = ["chain", "rbm", "mlp", "convnet", "rnn", "gru", "lstm"]  # the geometric mean's rows
# TF32 keeps 10 of float32's 23 bits in a product. cuDNN and JAX use it unless told not to.
NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "CUPY_TF32": "0", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}


def builders():
    found = {}
    for module in pkgutil.iter_modules(workloads.__path__):
        found |= getattr(importlib.import_module(f"workloads.{module.name}"), "WORKLOADS", {})
    return {name: found[name] for name in [*HEADLINE, *found] if name in found}


def prepare(library, args):
    """Import and set up a library. Returns the function that waits for its device."""
    if library == "pytorch":
        import torch

        torch.set_num_threads(args.threads)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        return torch.cuda.synchronize if args.device == "gpu" else lambda: None
    if library in OURS:
        if args.no_card:
            from tests import nocard

            nocard.start()
        import minigrad as mg

        mg.set_device(args.device)
        workloads.REPLAY = library != "plain"
        if library == "captured":  # `fit` and AIS call `mg.jit` themselves, with no such option
            mg.jit = functools.partial(mg.jit, capture=True)
        if args.device == "gpu":
            return sys.modules["cupy"].cuda.Device().synchronize
    return lambda: None  # JAX's steps wait for their own results


def host_megabytes():
    """This process's peak resident memory. (Linux only: `getrusage` would count the parent's.)"""
    status = Path("/proc/self/status")
    _, found, rest = (status.read_text() if status.exists() else "").partition("VmHWM:")
    return int(rest.split()[0]) / 1024 if found else np.nan


def card_megabytes(library):
    """The most that a library's allocator has taken of the card. CUDA's context is not counted."""
    if library == "pytorch":
        return sys.modules["torch"].cuda.max_memory_reserved() / 2**20
    if library == "jax":
        return (
            importlib.import_module("jax").devices()[0].memory_stats()["peak_bytes_in_use"] / 2**20
        )
    return sys.modules["cupy"].get_default_memory_pool().total_bytes() / 2**20  # it never shrinks


@contextlib.contextmanager
def collecting(jitted, library):
    """Add to a list all that `mg.jit` returns, if this library is one that replays."""
    if library not in ("minigrad", "captured"):
        yield
        return
    import minigrad as mg

    def collect(f, **options):
        jitted.append(jit(f, **options))
        return jitted[-1]

    jit, mg.jit = mg.jit, collect
    try:
        yield
    finally:
        mg.jit = jit


def serve(connection, name, library, args):
    """Build one library's step, send its fingerprint, then time it whenever asked.

    `jit` falls back to plain calls, often silently. Then the reason is sent, and nothing is timed.
    """
    jitted = []
    try:
        wait = prepare(library, args)
        imported = host_megabytes()
        with collecting(jitted, library):
            step = builders()[name]("minigrad" if library in OURS else library, args.device)
    except ModuleNotFoundError as error:
        print(f"{name}: skipping {library} ({error})", file=sys.stderr)
        step = None
    if step is None:
        return connection.send(None)
    fingerprint = [np.asarray(value) for value in step.fingerprint()]
    with collecting(jitted, library):  # `fit` and AIS make theirs as they run
        for _ in range(5 if step.steps == 1 else 1):  # the first calls are recorded and compiled
            step.run()
    if plain := [str(f) for f in jitted if not f.replays]:
        return connection.send(f"its step was {plain[0]}")
    jitted.clear()  # or their buffers would count in the peak memory
    connection.send(fingerprint)
    while True:
        seconds = connection.recv()
        if step.steps == 1:  # wakes the threads and fills the caches
            step.run()
        wait()
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            step.run()
            wait()
            calls += 1
        elapsed = (time.perf_counter() - start) / (calls * step.steps)
        if args.device == "gpu":
            connection.send((elapsed, card_megabytes(library)))
        else:
            connection.send((elapsed, host_megabytes(), host_megabytes() - imported))


def agree(theirs, ours):
    return all(
        a.shape == b.shape and np.linalg.norm(a - b) <= 1e-2 * np.linalg.norm(b) + 1e-5
        for a, b in zip(theirs, ours, strict=False)
    )


def measure(name, args):
    """Returns {library: array of figures, a row per round} and {library: why it failed}.

    A row has the seconds per step and the peak MB. On the CPU, the MB over the imports follow.
    """
    context, lines, processes = multiprocessing.get_context("spawn"), {}, {}
    for library in args.libraries:  # they all load and compile at once
        lines[library], far_end = context.Pipe()
        arguments = far_end, name, library, args
        processes[library] = context.Process(target=serve, args=arguments, daemon=True)
        processes[library].start()
        far_end.close()
    failures, patience = {}, dict.fromkeys(lines, args.timeout)

    def answer(library, seconds=0):
        due = time.monotonic() + seconds
        try:
            if seconds:
                lines[library].send(seconds)
            if lines[library].poll(max(0, seconds + patience[library])):
                reply = lines[library].recv()
            else:
                reply = f"it was killed at its timeout of {args.timeout:g} s"
                if os.getenv("PYTHONFAULTHANDLER"):  # this makes it print where it has got stuck
                    os.kill(processes[library].pid, signal.SIGABRT)
                    processes[library].join(1)
                processes[library].kill()
        except (EOFError, ConnectionError):
            reply = "its process ended with an error"
        patience[library] -= time.monotonic() - due
        if isinstance(reply, str):
            failures[library] = reply
            return None
        return reply

    fingerprints = {k: found for k in lines if (found := answer(k)) is not None}
    for library, fingerprint in fingerprints.items():
        first = next(iter(fingerprints))
        if not agree(fingerprint, fingerprints[first]):
            failures[library] = f"it does not compute the same thing as {first}"

    rounds = {library: [] for library in fingerprints}
    for _ in range(args.rounds + 1):
        for library in rounds:
            if library not in failures:
                rounds[library].append(answer(library, args.seconds))
                if args.device == "cpu" and args.threads > 1:
                    time.sleep(0.15)  # idle BLAS threads spin for a while
    for process in processes.values():
        process.kill()
        process.join(3)  # a process that is stuck in a driver may never end
    timed = {
        k: np.array(rows[1:]) for k, rows in rounds.items() if k not in failures
    }  # less warm-up
    return timed, failures


def ratios_to_pytorch(result):
    """For each of our ways to run a step, its time ÷ PyTorch's in each round."""
    ours = [library for library in OURS if library in result and "pytorch" in result]
    return {library: result[library][:, 0] / result["pytorch"][:, 0] for library in ours}


def row(result, failures, args):
    """{column's title: cell} for one workload."""
    cells, ratios = {}, ratios_to_pytorch(result)
    for library in (library for library in OURS if library in args.libraries):
        title = f"{'replayed' if library == 'minigrad' else library} ÷ PyTorch (range)"
        r = ratios.get(library)
        cells[title] = "–" if r is None else f"{np.median(r):.2f} ({r.min():.2f}–{r.max():.2f})"
    for library in args.libraries:
        cells[library] = "failed" if library in failures else "–"
        if library in result:
            cells[library] = f"{np.median(result[library][:, 0]) * 1e3:.3g}"
    memory = ["peak MB, ours / PyTorch", "less imports"]
    if args.device == "gpu":
        memory = ["peak MB on the card, ours / PyTorch"]
    for at, title in enumerate(memory, 1):
        peaks = (
            f"{result[k][-1, at]:.0f}" if k in result else "–" for k in ("minigrad", "pytorch")
        )
        cells[title] = " / ".join(peaks)
    return cells


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="workload", help=", ".join(builders()))
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--no-card", action="store_true", help="run CuPy by tests/nocard")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.25, help="for each library in a round")
    parser.add_argument(
        "--timeout", type=float, default=600, help="a library's seconds per row, beyond its rounds'"
    )
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--json", type=Path, help="also write every round's figures here")
    args = parser.parse_args()
    if unknown := set(args.names) - set(builders()):
        parser.error(f"unknown workload {sorted(unknown)}: choose from {list(builders())}")
    wanted = {"minigrad", "pytorch", *args.libraries}
    if args.no_card:  # only CuPy can run without one
        wanted &= set(OURS)
    args.libraries = [
        k for k in LIBRARIES if k in wanted and ONLY_ON.get(k, args.device) == args.device
    ]
    return args


def main():
    args = parse_arguments()
    sys.path.append(str(Path(__file__).resolve().parents[1]))  # for a clone with no install
    try:
        prepare("minigrad", args)
    except (RuntimeError, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")
    for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = str(args.threads)
    os.environ.update(NO_TF32, JAX_PLATFORMS="cuda" if args.device == "gpu" else "cpu")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes 75% of the card
    if args.device == "cpu" and hasattr(os, "sched_setaffinity"):  # JAX has no thread setting
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])

    torch = importlib.metadata.version("torch") if importlib.util.find_spec("torch") else "missing"
    print(
        f"Python {platform.python_version()}, NumPy {np.__version__}, PyTorch {torch}, "
        f"{args.device}, {args.threads} threads. Medians of {args.rounds} rounds, in ms per step.\n"
    )
    titles = ["work", *row({}, {}, args)]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|", flush=True)
    ratios, everything, problems = {}, {}, []
    for name in args.names or builders():
        result, failures = measure(name, args)
        print(f"| {' | '.join([name, *row(result, failures, args).values()])} |", flush=True)
        problems += [f"{name}: {library} failed: {why}" for library, why in failures.items()]
        for library, ratio in ratios_to_pytorch(result).items():
            ratios.setdefault(library, {})[name] = np.median(ratio)
        everything[name] = {library: rows.tolist() for library, rows in result.items()} | failures
        if args.json:
            args.json.write_text(json.dumps(everything))
    for library, found in ratios.items():
        if set(HEADLINE) <= set(found):
            mean = np.exp(np.mean([np.log(found[name]) for name in HEADLINE]))
            print(f"\nGeometric mean of {', '.join(HEADLINE)}, for {library}: {mean:.2f}")
    if problems:
        sys.exit("\n" + "\n".join(problems))


if __name__ == "__main__":
    main()
