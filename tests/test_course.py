"""Each lesson runs alone and draws its picture, and its page in the manual says the same."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
COURSE = runpy.run_path(str(ROOT / "docs" / "make_course.py"))
each_lesson = pytest.mark.parametrize("lesson", COURSE["LESSONS"], ids=lambda path: path.stem)


@pytest.mark.slow
@each_lesson
def test_a_lesson_passes_its_checks_and_draws_one_picture(lesson, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    result = subprocess.run([sys.executable, lesson], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [path.name for path in tmp_path.glob("*.png")] == [f"{lesson.stem}.png"]


@each_lesson
def test_a_lessons_page_is_up_to_date(lesson):
    stored = (COURSE["PAGES"] / f"{lesson.stem}.md").read_text(encoding="utf-8")
    assert stored == COURSE["page"](lesson), "run python docs/make_course.py"


@each_lesson
def test_a_lesson_is_short_and_ends_by_naming_the_librarys_code(lesson):
    text = lesson.read_text(encoding="utf-8")
    assert len(text.splitlines()) <= 80
    assert re.search(r"`[\w/]+\.py`", text.split("\n\n")[-1])
