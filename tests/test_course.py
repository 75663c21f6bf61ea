"""Each lesson runs alone and draws its picture, and its page in the manual says the same."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
COURSE = runpy.run_path(str(ROOT / "docs" / "make_course.py"))
OUTPUT = re.compile(r"It prints:\n\n```text\n(.*?)```\n\n", re.DOTALL)
DECIMAL = re.compile(r"-?\d+\.\d+(?:e-\d+)?|(?<=bias\| )0\b")  # a bias may round to 0 or to 1e-18
each_lesson = pytest.mark.parametrize("lesson", COURSE["LESSONS"], ids=lambda path: path.stem)


def stored_page(lesson):
    return (COURSE["PAGES"] / f"{lesson.stem}.md").read_text(encoding="utf-8")


def words_and_decimals(text):
    return DECIMAL.sub("#", text), [float(number) for number in DECIMAL.findall(text)]


@pytest.mark.slow
@each_lesson
def test_a_lesson_passes_its_checks_and_prints_what_its_page_shows(lesson, tmp_path, monkeypatch):
    """It runs on a Windows code page, and without tqdm, which only the larger examples need."""
    (tmp_path / "tqdm.py").write_text("raise ImportError('a lesson must not need tqdm')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    command = [sys.executable, lesson]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="cp1252")
    assert result.returncode == 0, result.stderr
    assert [path.name for path in tmp_path.glob("*.png")] == [f"{lesson.stem}.png"]

    words, decimals = words_and_decimals(result.stdout)
    page_words, page_decimals = words_and_decimals("".join(OUTPUT.findall(stored_page(lesson))))
    assert words == page_words
    # The last digit of a trained result can differ between machines.
    assert decimals == pytest.approx(page_decimals, rel=0.02, abs=0.011)


@each_lesson
def test_a_lessons_page_is_up_to_date(lesson):
    without_output = OUTPUT.sub("", stored_page(lesson))
    assert without_output == COURSE["page"](lesson), "run python docs/make_course.py"


@each_lesson
def test_a_lesson_is_short_and_ends_with_two_exercises_and_one_file_to_read(lesson):
    text = lesson.read_text(encoding="utf-8")
    assert len(text.splitlines()) <= 120  # as the README says
    exercises, read_next = text.split("# ## Exercises")[1].split("# ## Read next")
    assert re.findall(r"^# (\d)\. ", exercises, re.MULTILINE) == ["1", "2"]
    (name,) = re.findall(r"`([\w/]+\.py)`", read_next)
    assert (ROOT / name).exists()

    solutions = (ROOT / "tests" / "test_course_exercises.py").read_text(encoding="utf-8")
    assert re.findall(rf"def test_lesson_{int(lesson.stem[:2])}_(\d)_", solutions) == ["1", "2"]


@each_lesson
def test_a_lesson_is_in_every_list_of_lessons(lesson):
    for name in ["README.md", "docs/index.md", "mkdocs.yml"]:
        assert f"course/{lesson.stem}.md" in (ROOT / name).read_text(encoding="utf-8"), name


def test_the_key_to_the_recording_names_buffers_that_are_in_it():
    page = (COURSE["PAGES"] / "08_jit_and_vmap.md").read_text(encoding="utf-8")
    recording, named = OUTPUT.findall(page)[0], set(re.findall(r"`([ist]\d+)`", page))
    assert named and named <= set(re.findall(r"\w+", recording))
    assert len(recording.splitlines()) == 2 + 4 + 2  # forward, backward and update, as the key says
