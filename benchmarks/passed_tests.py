"""A pytest plugin that lists the tests that pass, and leaves them out of the next run.

pytest's own `--last-failed` learns nothing from a run that is killed. This list grows test by test,
so the next run has those that failed, hung or were never reached. Each failure is also printed
at once, since pytest prints its tracebacks only at its end.
"""

from collections import defaultdict
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--passed", type=Path, help="add each test that passes to this file")
    parser.addoption("--except-passed", type=Path, help="leave out the tests in this file")


def pytest_configure(config: pytest.Config) -> None:
    # xdist's workers send their reports to the main process, which alone writes.
    if hasattr(config, "workerinput"):
        return
    config.pluginmanager.register(EarlyFailures(config))
    if path := config.getoption("passed"):
        config.pluginmanager.register(PassedTests(path))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if (path := config.getoption("except_passed")) and path.exists():
        passed = set(path.read_text(encoding="utf-8").splitlines())
        items[:] = [item for item in items if item.nodeid not in passed]


class EarlyFailures:
    def __init__(self, config: pytest.Config):
        self.config = config

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            terminal = self.config.get_terminal_writer()
            terminal.line(f"\n{report.nodeid} failed:\n{report.longreprtext}")
            terminal.flush()

    pytest_collectreport = pytest_runtest_logreport


class PassedTests:
    def __init__(self, path: Path):
        self.path = path
        self.failed: dict[str, bool] = defaultdict(bool)
        path.write_text("")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.failed[report.nodeid] |= report.failed
        if report.when == "teardown" and not self.failed[report.nodeid]:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(f"{report.nodeid}\n")
