"""Run commands under deadlines, and write a Markdown report as they go."""

import contextlib
import importlib.util
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Step(NamedTuple):
    """A command, which runs in the repository's root for at most `seconds`."""

    name: str
    command: Sequence[str | Path]
    seconds: float
    needs: Sequence[str] = ()  # the packages that it cannot start without
    environment: Mapping[str, str] = {}


def missing(packages: Sequence[str]) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


class Report:
    """A new report at `path`, for steps that must all end within `seconds` from now."""

    def __init__(self, path: Path, title: str, seconds: float):
        self.path, self.deadline = path, time.monotonic() + seconds
        self.passed = True  # whether every step so far has
        path.write_text("")
        self.write(f"# {title}")

    def write(self, paragraph: str) -> None:
        """Add to the report, and print."""
        print(paragraph, flush=True)
        self._append(f"{paragraph}\n\n")

    def run(self, step: Step) -> None:
        """Run a step, and record its output and how it ended."""
        self._append(f"## {step.name}\n\n")
        start = time.monotonic()
        if absent := missing(step.needs):
            outcome = f"not run, since it needs {' and '.join(absent)}"
        elif start >= self.deadline:
            outcome = "not run, since the stage's time was up"
        else:
            outcome = self._execute(step, min(step.seconds, self.deadline - start))
        self.passed &= outcome == "passed"
        self.write(f"**{step.name}**: {outcome} ({time.monotonic() - start:.0f} s)")

    def _execute(self, step: Step, seconds: float) -> str:
        command = [str(word) for word in step.command]
        settings = [f"{name}={shlex.quote(value)}" for name, value in step.environment.items()]
        self._append(f"```text\n$ {' '.join([*settings, shlex.join(command)])}\n")
        # The command writes straight to the report, so that a killed stage loses no output.
        with self.path.open("ab") as output:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **step.environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            # Under PYTHONFAULTHANDLER, this signal makes Python print where it has got stuck.
            if "PYTHONFAULTHANDLER" in step.environment:
                os.killpg(process.pid, signal.SIGABRT)
                time.sleep(1)
            return "killed at its deadline"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any workers that it left behind
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)  # a process that is stuck in a driver may never end
            self._append("\n```\n\n")
        return "passed" if status == 0 else f"failed with status {status}"

    def _append(self, text: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(text)


def passed_steps(report: Path) -> set[str]:
    """The names of the steps that passed, by a report that may have been cut short."""
    text = report.read_text(encoding="utf-8", errors="replace")
    return set(re.findall(r"^\*\*(.+)\*\*: passed \(\d+ s\)$", text, re.MULTILINE))
