"""Check and time minigrad on a GPU, from a clone with no install and no network.

Stage 1  examples/rbm_cd.py on the digits and on MNIST, then every GPU test, on all cores
Stage 2  timings beside PyTorch: plain, replayed and captured
Stage 3  whatever did not pass in those, again, with more diagnostics

Each stage ends within nine minutes, and writes stage-N.md as it goes. The exit status is 0 only if
every step passed.
"""

import argparse
import importlib.metadata
import os
import platform
import re
import signal
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
from steps import ROOT, Report, Step, missing, passed_steps

TITLES = {1: "the headline and the GPU tests", 2: "timings", 3: "failures again, with diagnostics"}
STAGE_SECONDS = 520
LIBRARY_SECONDS = 90  # run.py then gives up on one library, and times the others
ROW_SECONDS = 4 * LIBRARY_SECONDS + 60  # so a row is written even if all four hang
NO_CARD_SLOWDOWN = 5  # g++ compiles every kernel, so deadlines are this much later
PACKAGES = ["numpy", "cupy", "torch", "pytest", "xdist", "hypothesis"]
PACKAGES += ["scipy", "sklearn", "matplotlib", "tqdm"]
# In order of importance, since the stage's time may run out.
WORKLOADS = ["rbm", "small-rbm", "sfnn", "mlp", "ladder", "small-mlp", "ais", "chain", "convnet"]
WORKLOADS += ["rnn", "gru", "lstm", "tagger"]
DIAGNOSTICS = {
    "CUDA_LAUNCH_BLOCKING": "1",  # an error is raised by the launch that caused it
    "CUPY_ACCELERATORS": "",  # no CUB, as in the tests with no card
    "CUPY_DUMP_CUDA_SOURCE_ON_ERROR": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONDEVMODE": "1",  # the examples then show an error's traceback
}
DESCRIBE_CARD = """
import cupy
runtime = cupy.cuda.runtime
card = runtime.getDeviceProperties(0)
print(card["name"].decode(), "with", card.get("totalGlobalMem", 0) >> 20, "MB")
print("CUDA driver", runtime.driverGetVersion(), "and runtime", runtime.runtimeGetVersion())
"""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def versions() -> str:
    """Python, the cores, and each package's version or its absence."""
    # The names that pip knows, where they are not the imported ones. CuPy's ends in its CUDA's.
    patterns = {"cupy": r"cupy(-.*)?", "xdist": "pytest-xdist", "sklearn": "scikit-learn"}
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    found = [
        f"{name} {version}"
        for package in PACKAGES
        for name, version in installed.items()
        if re.fullmatch(patterns.get(package, package), (name or "").replace("_", "-"))
    ]
    return (
        f"Python {platform.python_version()} on {cores()} cores, with {', '.join(found)}. "
        f"Missing packages: {', '.join(missing(PACKAGES)) or 'none'}."
    )


def describe_card(args: argparse.Namespace) -> Step:
    start = "from tests import nocard; nocard.start()" if args.no_card else ""
    return Step("the card", [sys.executable, "-c", start + DESCRIBE_CARD], 30, ["cupy"])


def write_like_mnist(folder: Path, n_train: int, n_test: int) -> None:
    """Four files in MNIST's format, of random pixels and labels. As in MNIST, 13% is ink."""
    rng = np.random.default_rng(0)
    for split, rows in (("train", n_train), ("t10k", n_test)):
        pixels = (rng.random((rows, 28, 28), np.float32) < 0.13) * np.uint8(255)
        labels = rng.integers(0, 10, rows, np.uint8)
        for name, array in (("images-idx3", pixels), ("labels-idx1", labels)):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())


def headline(args: argparse.Namespace, scratch: Path) -> list[Step]:
    harness = ["-m", "tests.nocard", "--nvrtc"] if args.no_card else []
    example = [sys.executable, *harness, "examples/rbm_cd.py", "--device", "gpu"]
    name = "MNIST" if args.data_dir else "synthetic files in MNIST's format (no --data-dir)"
    if not args.data_dir:
        write_like_mnist(scratch, *((300, 20) if args.no_card else (60_000, 10_000)))
    ais = ["--ais-steps", "5", "--ais-chains", "5"] if args.no_card else ["--ais-steps", "500"]
    mnist = ["--data", "mnist", "--data-dir", args.data_dir or scratch, "--epochs", "1", *ais]
    return [
        Step("rbm_cd.py on the digits", [*example, "--out", args.out / "digits"], 120, ["cupy"]),
        Step(
            f"rbm_cd.py on {name}", [*example, *mnist, "--out", args.out / "mnist"], 120, ["cupy"]
        ),
    ]


def gpu_tests(args: argparse.Namespace, again: bool) -> Step:
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--need-gpu", "-rfEs"]
    command += ["-p", "benchmarks.passed_tests"]
    # This replaces the usual options, which cap the workers and need xdist.
    command += ["-o", "addopts=--import-mode=importlib", "--continue-on-collection-errors"]
    # A test that hangs prints its stack and ends its worker, which xdist replaces.
    seconds = 150 * (NO_CARD_SLOWDOWN if args.no_card else 1)
    command += ["-o", f"faulthandler_timeout={seconds}", "-o", "faulthandler_exit_on_timeout=true"]
    if not missing(["xdist"]):
        command += ["-n", str(2 if args.no_card else cores()), "--dist", "worksteal"]
    passed = args.out / "passed-tests.txt"
    if again:
        command += [f"--except-passed={passed}", "-v", "--tb=long", "--showlocals"]
    else:
        passed.unlink(missing_ok=True)  # an earlier run's, in case this one never starts
        command += [f"--passed={passed}", "--tb=short", "--durations=10"]
    if args.no_card:  # a sample, since `make test-cupy` runs them all afterwards
        command += ["--no-card", "tests/gpu/test_nocard.py", "-k", "counted"]
    # Half of stage 3 is kept for the timings.
    limit = STAGE_SECONDS / 2 if again else STAGE_SECONDS
    return Step("the GPU tests", command, limit, ["cupy", "pytest", "hypothesis"])


def timings(args: argparse.Namespace) -> list[Step]:
    command = [sys.executable, "benchmarks/run.py", "--device", "gpu"]
    command += ["--libraries", "plain", "captured"]
    command += ["--timeout", str(LIBRARY_SECONDS * (NO_CARD_SLOWDOWN if args.no_card else 1))]
    if args.no_card:
        command += ["--no-card", "--rounds", "1", "--seconds", "0.01"]
    else:
        command += ["--rounds", "5", "--seconds", "0.2"]
    return [
        Step(
            f"timing {name}",
            [*command, "--json", args.out / f"{name}.json", name],
            ROW_SECONDS,
            ["cupy"],
        )
        for name in (["small-mlp"] if args.no_card else WORKLOADS)
    ]


def steps_of(
    stage: int, args: argparse.Namespace, scratch: Path, again: bool = False
) -> list[Step]:
    return [*headline(args, scratch), gpu_tests(args, again)] if stage == 1 else timings(args)


def steps_to_repeat(report: Report, args: argparse.Namespace, scratch: Path) -> list[Step]:
    """The steps that the reports of stages 1 and 2 do not show as passed, with diagnostics on."""
    steps = []
    for stage in (1, 2):
        if (earlier := args.out / f"stage-{stage}.md").exists():
            passed = passed_steps(earlier)
            failed = [
                step for step in steps_of(stage, args, scratch, True) if step.name not in passed
            ]
            report.write(f"Steps to repeat from stage {stage}: {len(failed)}.")
            steps += failed
        else:
            report.write(f"Stage {stage} has left no report in {args.out}.")
    if steps:
        report.write("Every launch now waits for the card, so times here say nothing of speed.")
    return [with_diagnostics(step, scratch) for step in steps]


def with_diagnostics(step: Step, scratch: Path) -> Step:
    command = list(step.command)
    if "--json" in command:  # these times must not replace those of stage 2
        command[command.index("--json") + 1] = scratch / "times.json"
    return step._replace(command=command, environment=DIAGNOSTICS)


def run_stage(stage: int, args: argparse.Namespace) -> bool:
    """Write one stage's report. Returns whether all its steps passed."""
    slowdown = NO_CARD_SLOWDOWN if args.no_card else 1
    title = f"Stage {stage}: {TITLES[stage]}"
    report = Report(args.out / f"stage-{stage}.md", title, slowdown * STAGE_SECONDS)
    report.write(versions())
    if args.no_card:
        report.write("There is no card: CuPy runs on the CPU, at a tiny size. Times mean nothing.")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        steps = (
            steps_of(stage, args, scratch) if stage < 3 else steps_to_repeat(report, args, scratch)
        )
        for step in [describe_card(args), *steps]:
            report.run(step._replace(seconds=slowdown * step.seconds))
    print(f"Wrote {report.path}\n")
    return report.passed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("stage", nargs="?", type=int, choices=list(TITLES), help="default: all three")
    add("--out", type=Path, default=ROOT / "runs/card", metavar="DIR", help="default: runs/card")
    add("--data-dir", type=Path, metavar="DIR", help="MNIST's folder; default: synthetic files")
    add("--no-card", action="store_true", help="a tiny run on the CPU, by tests/nocard")
    args = parser.parse_args()
    if args.data_dir and not args.data_dir.is_dir():
        parser.error(f"--data-dir {args.data_dir} is not a folder")
    args.out, args.data_dir = args.out.resolve(), args.data_dir and args.data_dir.resolve()
    args.out.mkdir(parents=True, exist_ok=True)

    # Every step, and every process that it starts, imports this clone's minigrad.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so the running step is killed too
    passed = [run_stage(stage, args) for stage in ([args.stage] if args.stage else TITLES)]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
