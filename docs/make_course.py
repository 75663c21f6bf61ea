"""Make the course's pages and pictures from examples/tutorial: python docs/make_course.py

A lesson's docstring is its title and introduction. A comment that starts a line is prose, and the
rest is code.
"""

import itertools
import subprocess
import sys
from pathlib import Path

PAGES = Path(__file__).parent / "course"
LESSONS = sorted((Path(__file__).parents[1] / "examples" / "tutorial").glob("*.py"))


def page(lesson: Path) -> str:
    _, docstring, body = lesson.read_text(encoding="utf-8").split('"""', 2)
    title, introduction = docstring.strip().split("\n\n", 1)
    parts = [f"# {int(lesson.stem[:2])}. {title}", introduction]
    parts.append(f"This page is made from `examples/tutorial/{lesson.name}`, which you can run.")
    for is_prose, lines in itertools.groupby(body.splitlines(), lambda line: line.startswith("#")):
        text = "\n".join(line[2:] if is_prose else line for line in lines).strip()
        parts.append(text if is_prose else f"```python\n{text}\n```")
    parts.insert(-1, f"![What the lesson draws]({lesson.stem}.png)")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    for lesson in LESSONS:
        subprocess.run([sys.executable, lesson.resolve()], cwd=PAGES, check=True)
        (PAGES / f"{lesson.stem}.md").write_text(page(lesson), encoding="utf-8")
