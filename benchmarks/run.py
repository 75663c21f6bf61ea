"""Time full training steps beside other libraries: python benchmarks/run.py [workload ...]

Each library runs in a process of its own, so that their thread pools and allocators do not meet
and peak memory can be read apart. The processes take turns, round after round, and a ratio is
formed within each round, which cancels slow drifts of the machine. Use a quiet machine.
"minigrad" replays its steps by `mg.jit`, and "plain" is minigrad without that.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import pkgutil
import platform
import sys
import time
from pathlib import Path

import numpy as np
import workloads

LIBRARIES = ["minigrad", "plain", "pytorch", "products", "jax", "autograd", "scikit-learn"]
HEADLINE = ["chain", "rbm", "mlp", "convnet", "rnn", "gru", "lstm"]  # the geometric mean's rows


def builders():
    found = {}
    for module in pkgutil.iter_modules(workloads.__path__):
        found |= getattr(importlib.import_module(f"workloads.{module.name}"), "WORKLOADS", {})
    return {name: found[name] for name in [*HEADLINE, *found] if name in found}


def prepare(library, device, threads):
    """Import and set up a library. Returns the function that waits for its device."""
    if library == "pytorch":
        import torch

        torch.set_num_threads(threads)
        return torch.cuda.synchronize if device == "gpu" else lambda: None
    if library == "minigrad":
        import minigrad as mg

        mg.set_device(device)
        if device == "gpu":
            return sys.modules["cupy"].cuda.Device().synchronize
    return lambda: None  # JAX's steps wait for their own results


def peak_megabytes():
    """This process's peak resident memory. (Linux only: `getrusage` would count the parent's.)"""
    status = Path("/proc/self/status")
    return (
        int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024 if status.exists() else np.nan
    )


def serve(connection, name, library, device, threads):
    """Build one library's step, send its fingerprint, then time it whenever asked."""
    workloads.REPLAY = library != "plain"
    library = "minigrad" if library == "plain" else library
    try:
        wait = prepare(library, device, threads)
        imported = peak_megabytes()
        step = builders()[name](library, device)
    except ModuleNotFoundError as error:
        print(f"{name}: skipping {library} ({error})", file=sys.stderr)
        step = None
    connection.send(step and [np.asarray(value) for value in step.fingerprint()])
    warming = 5 if step and step.steps == 1 else 0  # the first calls are recorded
    while step and (seconds := connection.recv()):
        for _ in range(warming):  # wakes the threads and fills the caches
            step.run()
        warming = int(step.steps == 1)
        wait()
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            step.run()
            wait()
            calls += 1
        elapsed = (time.perf_counter() - start) / (calls * step.steps)
        connection.send((elapsed, peak_megabytes(), peak_megabytes() - imported))


def check_agreement(name, library, theirs, ours):
    for a, b in zip(theirs, ours, strict=False):
        if a.shape != b.shape or not np.linalg.norm(a - b) <= 1e-2 * np.linalg.norm(b) + 1e-5:
            sys.exit(f"{name}: {library} and minigrad do not compute the same thing")


def measure(name, args):
    """{library: array of (seconds per step, peak MB, peak MB over the imports), one per round}."""
    context, lines, expected = multiprocessing.get_context("spawn"), {}, None
    for library in args.libraries:
        if args.device == "gpu" and library in ("products", "autograd", "scikit-learn"):
            continue
        line, far_end = context.Pipe()
        arguments = (far_end, name, library, args.device, args.threads)
        context.Process(target=serve, args=arguments, daemon=True).start()
        far_end.close()
        if (fingerprint := line.recv()) is not None:
            expected = expected or fingerprint
            check_agreement(name, library, fingerprint, expected)
            lines[library] = line

    rounds = {library: [] for library in lines}
    for _ in range(args.rounds + 1):
        for library, line in lines.items():
            line.send(args.seconds)
            rounds[library].append(line.recv())
            time.sleep(0.15 if args.threads > 1 else 0)  # idle BLAS threads spin for a while
    for line in lines.values():
        line.send(0)
    return {library: np.array(values[1:]) for library, values in rounds.items()}  # less warm-up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="workload", help=", ".join(builders()))
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.25, help="for each library in a round")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--json", type=Path, help="also write every round's figures here")
    args = parser.parse_args()
    if unknown := set(args.names) - set(builders()):
        parser.error(f"unknown workload {sorted(unknown)}: choose from {list(builders())}")
    try:
        prepare("minigrad", args.device, args.threads)
        import torch
    except (RuntimeError, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")
    args.libraries = list(dict.fromkeys(["minigrad", "pytorch", *args.libraries]))
    for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[variable] = str(args.threads)
    os.environ["JAX_PLATFORMS"] = "cuda" if args.device == "gpu" else "cpu"
    if args.device == "cpu" and hasattr(os, "sched_setaffinity"):  # JAX has no thread setting
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])

    print(
        f"Python {platform.python_version()}, NumPy {np.__version__}, PyTorch {torch.__version__}, "
        f"{args.device}, {args.threads} threads. Medians of {args.rounds} rounds, in ms per step.\n"
    )
    print(
        "| work | replayed ÷ PyTorch (range) | plain ÷ PyTorch | "
        + " | ".join(args.libraries)
        + " | peak MB, ours / PyTorch | less imports |"
    )
    print("|---" * (len(args.libraries) + 5) + "|")
    ratios, everything = {}, {}
    for name in args.names or builders():
        result = measure(name, args)
        ours, theirs = result["minigrad"], result["pytorch"]
        ratio = ours[:, 0] / theirs[:, 0]
        ratios[name] = np.median(ratio)
        cells = [name, f"{ratios[name]:.2f} ({ratio.min():.2f}–{ratio.max():.2f})"]
        plain = np.median(result["plain"][:, 0] / theirs[:, 0]) if "plain" in result else None
        cells.append("–" if plain is None else f"{plain:.2f}")
        cells += [
            f"{np.median(result[k][:, 0]) * 1e3:.3g}" if k in result else "–"
            for k in args.libraries
        ]
        cells += [f"{ours[-1, k]:.0f} / {theirs[-1, k]:.0f}" for k in (1, 2)]
        print("| " + " | ".join(cells) + " |", flush=True)
        everything[name] = {library: values.tolist() for library, values in result.items()}
    if set(HEADLINE) <= set(ratios):
        mean = np.exp(np.mean([np.log(ratios[name]) for name in HEADLINE]))
        print(f"\nGeometric mean of {', '.join(HEADLINE)}: {mean:.2f}")
    if args.json:
        args.json.write_text(json.dumps(everything))


if __name__ == "__main__":
    main()
