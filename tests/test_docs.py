"""The code in the README, the manual and the docstrings runs. Each page gets an empty folder."""

import doctest
import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_package import SOURCES

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {
    page.relative_to(ROOT).as_posix(): code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if page.parent.name != "course"  # test_course.py runs the scripts that those are made from
    and (code := "\n".join(BLOCK.findall(page.read_text(encoding="utf-8"))))
}


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    script = tmp_path / "page.py"
    script.write_text(PAGES[page], encoding="utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def readme_commands():
    """The shell commands, in blocks or in the prose, in the order that a reader meets them."""
    pattern = r"^```sh\n(.*?)\n```|`((?:python3?|make|uv|\.venv/bin/\w+) [^`]+)`"
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    return [block or span for block, span in re.findall(pattern, text, re.MULTILINE | re.DOTALL)]


def ci_runs(command):
    lines = (ROOT / ".ci" / "run").read_text(encoding="utf-8").splitlines()
    return command in [line.strip().removesuffix(" || exit 1") for line in lines]


def test_ci_runs_the_readmes_test_command():
    (command,) = [c for c in readme_commands() if c.endswith(".venv/bin/pytest")]
    assert ci_runs(command)


@pytest.mark.slow
@pytest.mark.parametrize("with_uv", [False, True], ids=["pip", "uv"])
def test_the_readmes_commands_work_in_order_in_a_fresh_copy(with_uv, tmp_path):
    """Those that CI runs word for word are left to it, and pytest only collects the tests."""
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    environment["PYTEST_ADDOPTS"] = "--collect-only -q"
    if with_uv:
        uv = Path(pytest.importorskip("uv").find_uv_bin())
        environment["PATH"] += os.pathsep + str(uv.parent)
        environment["UV_PYTHON"] = sys.executable
    copy = tmp_path / "minigrad"
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "build", "runs", "site", "uv.lock")
    shutil.copytree(ROOT, copy, ignore=ignored)
    commands = [c for c in readme_commands() if c.startswith("uv ") == with_uv and not ci_runs(c)]
    assert len(commands) >= 2
    for command in commands:
        result = subprocess.run(command, shell=True, cwd=copy, env=environment, capture_output=True)
        assert result.returncode == 0, (command, result.stdout[-2000:], result.stderr[-2000:])


def test_every_source_file_that_the_manual_names_exists():
    pages = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").rglob("*.md")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    named = set(
        re.findall(r"\b(?:minigrad|models|optim|examples|benchmarks|tests)/[\w/]+\.py", text)
    )
    assert len(named) > 30
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_examples_in_docstrings_hold():
    names = [".".join(path.with_suffix("").parts).removeprefix("minigrad.") for path in SOURCES]
    modules = [
        importlib.import_module(f"minigrad.{name}".removesuffix(".__init__")) for name in names
    ]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
