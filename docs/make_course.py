"""Make the course's pages and pictures from examples/tutorial: python docs/make_course.py

A lesson's docstring is its title and introduction. A comment that starts a line is prose, in
Markdown, and the rest is code. Each block of code is run, and what it prints goes below it.
"""

import contextlib
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

PAGES = Path(__file__).resolve().parent / "course"
LESSONS = sorted((PAGES.parents[1] / "examples" / "tutorial").glob("*.py"))


def blocks(lesson: Path) -> Iterator[tuple[bool, str]]:
    """Each run of prose or of code after the lesson's docstring, as (is_code, text)."""
    lines = lesson.read_text(encoding="utf-8").split('"""', 2)[2].splitlines()
    for is_code, run in itertools.groupby(lines, lambda line: not line.startswith("#")):
        yield is_code, "\n".join(line if is_code else line[2:] for line in run).strip()


def run(lesson: Path) -> list[str]:
    """Run the lesson in the current folder, and return what each block of code printed."""
    namespace, outputs = {"__name__": "__main__"}, []
    for code in (text for is_code, text in blocks(lesson) if is_code):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, namespace)
        outputs.append(printed.getvalue())
    exec("plt.close()", namespace)  # or the next lesson would draw on this one's figure
    return outputs


def page(lesson: Path, outputs: Sequence[str] = ()) -> str:
    """The lesson as Markdown, with the `outputs` that `run` returned, if they are given."""
    docstring = lesson.read_text(encoding="utf-8").split('"""')[1]
    title, introduction = docstring.strip().split("\n\n", 1)
    parts = [f"# {int(lesson.stem[:2])}. {title}", introduction]
    parts.append(
        f"This page is made from `examples/tutorial/{lesson.name}`, which you can run.\n"
        "The exercises are solved in `tests/test_course_exercises.py`."
    )
    remaining = iter(outputs)
    for is_code, text in blocks(lesson):
        parts.append(f"```python\n{text}\n```" if is_code else text)
        if is_code and (printed := next(remaining, "")):
            parts.append(f"It prints:\n\n```text\n{printed}```")
    parts.insert(-1, f"![What the lesson draws]({lesson.stem}.png)")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    os.chdir(PAGES)
    for lesson in LESSONS:
        Path(f"{lesson.stem}.md").write_text(page(lesson, run(lesson)), encoding="utf-8")
