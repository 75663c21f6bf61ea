"""The code in the README, the manual and the docstrings runs. Each page gets an empty folder."""

import doctest
import importlib
import re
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
