"""benchmarks/card.py reports what fails or hangs, goes on, and repeats only that."""

import fcntl
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from unittest.mock import Mock

import pytest

import minigrad as mg
from minigrad import data

ROOT = Path(__file__).parents[1]


@pytest.fixture
def card(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("card")


@pytest.fixture
def python(card):
    """Makes a step of some Python code."""

    def step(name, code, seconds=60, **options):
        return card.Step(name, [sys.executable, "-c", code], seconds, **options)

    return step


@pytest.fixture
def report(card, tmp_path):
    return card.Report(tmp_path / "stage-1.md", "A stage", 120)


def test_steps_go_on_after_one_fails_or_lacks_a_package(card, python, report):
    report.run(python("first", "print(6 * 7)"))
    assert report.passed
    report.run(python("second", "1 / 0"))
    report.run(python("third", "", needs=["numpy", "an_absent_package"]))
    report.run(python("fourth", ""))
    text = report.path.read_text()
    assert "\n42\n" in text and "ZeroDivisionError" in text
    assert "**second**: failed with status 1" in text
    assert "**third**: not run, since it needs an_absent_package" in text
    assert card.passed_steps(report.path) == {"first", "fourth"} and not report.passed


def test_a_hung_step_is_killed_and_shows_where_it_was(card, python, report):
    code = "import time\ndef stuck(): time.sleep(600)\nstuck()"
    report.run(python("hung", code, seconds=2, environment={"PYTHONFAULTHANDLER": "1"}))
    report.run(python("next", ""))
    text = report.path.read_text()
    assert "**hung**: killed at its deadline" in text and "line 2 in stuck" in text
    assert card.passed_steps(report.path) == {"next"}


def test_a_step_leaves_no_worker_behind(python, report, tmp_path):
    lock = tmp_path / "lock"
    code = f"import fcntl, os, time; fcntl.flock(file := open({str(lock)!r}, 'w'), fcntl.LOCK_EX)\n"
    code += "if os.fork() == 0: time.sleep(20); file.write('survived'); file.close()"
    report.run(python("parent", code))
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # waits until the worker is gone
        assert report.passed and file.read() == ""


def test_the_stages_deadline_cuts_one_step_and_starts_no_other(card, python, tmp_path):
    report = card.Report(tmp_path / "report.md", "A stage", 1)
    report.run(python("long", "import time; time.sleep(30)"))
    report.run(python("late", ""))
    text = report.path.read_text()
    assert "**long**: killed" in text and "**late**: not run, since the stage's time was up" in text


def test_output_is_in_the_report_before_its_step_ends(python, report):
    code = f"print(6 * 7); assert '\\n42\\n' in open({str(report.path)!r}).read()"
    report.run(python("reader", code))
    assert report.passed


def test_stage_3_repeats_what_did_not_pass(card, python, report, tmp_path):
    report.run(python("rbm_cd.py on the digits", ""))
    report.run(python("rbm_cd.py on MNIST", "1 / 0"))  # and the tests are never reached
    timings = card.Report(tmp_path / "stage-2.md", "Timings", 120)
    for name in card.WORKLOADS[1:]:
        timings.write(f"**timing {name}**: passed (1 s)")
    args = Namespace(out=tmp_path, data_dir=tmp_path, no_card=False)
    steps = card.steps_to_repeat(card.Report(tmp_path / "3.md", "Again", 1), args, tmp_path)
    assert [step.name for step in steps] == ["rbm_cd.py on MNIST", "the GPU tests", "timing rbm"]
    assert all(step.environment["CUDA_LAUNCH_BLOCKING"] == "1" for step in steps)
    assert tmp_path / "rbm.json" not in steps[-1].command


def test_stage_2_times_every_workload(card):
    assert sorted(card.WORKLOADS) == sorted(importlib.import_module("run").builders())


def test_the_synthetic_files_read_as_mnist(card, tmp_path):
    card.write_like_mnist(tmp_path, 30, 20)
    images, labels = data.mnist("test", tmp_path)
    assert images.shape == (20, 784) and labels.shape == (20,) and 0.1 < images.mean() < 0.16


def test_only_tests_that_passed_are_left_out_after_a_crash(tmp_path):
    (tmp_path / "test_four.py").write_text(
        "import os\ndef test_a(): pass\ndef test_a_failure(): 1 / 0\n"
        "def test_crash(): os._exit(1)\ndef test_unreached(): pass"
    )

    def run(*flags):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "benchmarks.passed_tests", *flags]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    run("--passed=list")
    left = run("--except-passed=list", "--collect-only").stdout.splitlines()
    names = [line.partition("::")[2] for line in left if "::" in line]
    assert names == ["test_a_failure", "test_crash", "test_unreached"]


@pytest.mark.parametrize("flags", ["--passed=list", "--except-passed=list"])
def test_a_traceback_is_printed_though_pytest_never_ends(tmp_path, flags):
    (tmp_path / "test_two.py").write_text(
        "import os\ndef test_a(): raise ValueError(6 * 7)\ndef test_crash(): os._exit(1)"
    )
    command = [sys.executable, "-m", "pytest", "-p", "benchmarks.passed_tests", flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "test_two.py::test_a failed" in result.stdout and "ValueError: 42" in result.stdout


@pytest.mark.filterwarnings("ignore:jit calls this function plainly")
@pytest.mark.parametrize("name", ["chain", "small-rbm"])  # its own `jit`, and that of `fit`
def test_a_step_that_is_not_replayed_is_not_timed(card, monkeypatch, name):
    monkeypatch.setattr(
        "minigrad.replay.recording.Recording.record", Mock(side_effect=RuntimeError("no compiler"))
    )
    connection, jit = Mock(), mg.jit
    args = Namespace(device="cpu", no_card=False)
    importlib.import_module("run").serve(connection, name, "minigrad", args)
    connection.send.assert_called_once_with(
        "its step was not replayed, since RuntimeError: no compiler"
    )
    assert mg.jit is jit


def test_a_hung_library_is_killed_and_the_others_are_timed(card, monkeypatch):
    run, processes = importlib.import_module("run"), []

    def process(**_):
        processes.append(Mock())
        return processes[-1]

    def figures():
        yield []  # the fingerprint
        assert processes[0].kill.called  # or it would share the device with these rounds
        while True:
            yield (0.5, 100)

    lines = {  # each `poll` says whether an answer came in time
        "plain": Mock(poll=Mock(return_value=False)),
        "captured": Mock(poll=Mock(side_effect=[True, True, False]), recv=figures().__next__),
        "minigrad": Mock(recv=lambda: "its step was not replayed"),
        "pytorch": Mock(recv=figures().__next__),
    }
    context = Mock(
        Pipe=Mock(side_effect=[(end, Mock()) for end in lines.values()]), Process=process
    )
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: context)
    monkeypatch.delenv("PYTHONFAULTHANDLER", raising=False)
    args = Namespace(libraries=list(lines), device="gpu", rounds=2, seconds=0.1, timeout=7)
    timed, failures = run.measure("chain", args)
    assert {k: rows.tolist() for k, rows in timed.items()} == {"pytorch": [[0.5, 100]] * 2}
    assert "timeout" in failures["plain"] and "timeout" in failures["captured"]
    assert failures["minigrad"] == "its step was not replayed"
    lines["plain"].poll.assert_called_once_with(7)


def test_a_row_outlasts_the_timeouts_of_all_its_libraries(card, monkeypatch, tmp_path):
    step = card.timings(Namespace(out=tmp_path, no_card=False))[0]
    monkeypatch.setattr(sys, "argv", [str(word) for word in step.command[1:]])
    args = importlib.import_module("run").parse_arguments()
    each = args.timeout + (args.rounds + 1) * args.seconds
    assert len(args.libraries) * each < step.seconds < card.STAGE_SECONDS


@pytest.mark.slow
def test_the_benchmark_goes_on_after_a_library_fails(tmp_path):
    (tmp_path / "torch.py").write_text("raise RuntimeError('a broken install')")
    (metadata := tmp_path / "torch-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: torch\nVersion: 0")
    command = [sys.executable, ROOT / "benchmarks/run.py", "chain", "small-mlp", "--rounds", "1"]
    command += ["--seconds", "0.01", "--libraries", "plain", "--json", tmp_path / "times.json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "small-mlp: pytorch failed" in result.stderr
    last = json.loads((tmp_path / "times.json").read_text())["small-mlp"]
    assert last["plain"][0][0] > 0 and "error" in last["pytorch"]


@pytest.mark.slow
def test_the_headline_needs_neither_matplotlib_nor_tqdm(tmp_path):
    code = "import runpy, sys; sys.modules.update(matplotlib=None, tqdm=None)\n"
    code += "runpy.run_module('rbm_cd', run_name='__main__')"
    command = [sys.executable, "-c", code, "--epochs", "1", "--out", tmp_path]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output(command, cwd=ROOT / "examples", env=environment, text=True)
    assert "Not drawing filters.png" in output and (tmp_path / "metrics.json").exists()
