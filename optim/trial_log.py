"""A search's checkpoint: one line of JSON for its set-up, then one for each finished trial."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from minigrad.optim.descriptions import describe, inputs_of
from minigrad.saving import migrations
from minigrad.saving.locks import sole_writer

FORMAT = 2


class Entry(NamedTuple):
    point: list[float]  # in the unit cube
    value: float  # NaN if the trial failed
    error: str | None


class TrialLog:
    """The finished trials by number, as `entries`, mirrored in a file once that is `open`."""

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self._path: Path | None = None
        self._length = 0  # of the file's complete lines

    @contextmanager
    def open(
        self, path: Path, setup: dict[str, Any], objective: object, resume: bool
    ) -> Iterator[None]:
        """Mirror the trials in `path`, which is locked against other searches meanwhile."""
        with sole_writer(path):
            self._read(path, setup, objective, resume)
            yield

    def _read(self, path: Path, setup: dict[str, Any], objective: object, resume: bool) -> None:
        """Read the trials in `path`, which must be those of the same search, or start the file."""
        space = {name: describe(axis) for name, axis in setup["space"].items()}
        header = {"format": FORMAT, **setup, "space": space, "inputs": inputs_of(objective)}
        content = path.read_bytes() if path.exists() else b""
        if content and not resume:
            raise FileExistsError(f"{path} exists: pass resume=True to continue it, or delete it")
        whole = _whole_lines(content)
        if not _line(header).startswith(content):
            first, *lines = whole.splitlines() or [b""]
            try:
                _check_same_search(first, header, setup)
                self.entries = _read_entries(lines, len(space))
            except ValueError as error:
                raise ValueError(f"cannot resume from {path}: {error}") from None
        self._path, self._length = path, len(whole)
        self._append(b"\n" if whole else _line(header))

    def add(self, number: int, settings: dict[str, Any], entry: Entry) -> None:
        """The settings are written for people to read. A search rebuilds them from the point."""
        self.entries[number] = entry
        if self._path is not None:
            line = {"number": number, "settings": describe(settings)} | entry._asdict()
            self._append(_line(line | {"value": None} if entry.error else line))

    def _append(self, line: bytes) -> None:
        assert self._path is not None
        with self._path.open("ab") as file:
            file.truncate(self._length)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._length += len(line)


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _whole_lines(content: bytes) -> bytes:
    """`content` without a last line that a kill has cut short, and without the final newline."""
    earlier, _, last = content.rpartition(b"\n")
    try:
        json.loads(last)
    except ValueError:
        return earlier
    return content


def _check_same_search(line: bytes, header: dict[str, Any], setup: dict[str, Any]) -> None:
    try:
        stored = json.loads(line)
        version, axes, inputs = int(stored["format"]), {**stored["space"]}, stored.get("inputs", {})
    except (ValueError, KeyError, TypeError):
        raise ValueError("it is not a checkpoint of a search") from None
    if version > FORMAT:
        raise ValueError(f"it has format {version}: upgrade minigrad")
    space = header["space"] if version == FORMAT else setup["space"]
    pairs = [
        ("method", stored.get("method"), header["method"]),
        ("seed", stored.get("seed"), header["seed"]),
        ("the space's names", list(axes), list(space)),
        *((name, axes.get(name), axis) for name, axis in space.items()),
        ("the grid's size", stored.get("grid"), header["grid"]),
        *(
            (f"the objective's {k}", inputs[k], v)
            for k, v in header["inputs"].items()
            if k in inputs
        ),
    ]
    for name, *both in pairs:
        old, new = (json.dumps(value, default=migrations.choice_in_a_trial_log) for value in both)
        if old != new:
            raise ValueError(
                f"it is not a checkpoint of this search: it has {name} {old:.200}, not {new:.200}"
            )


def _read_entries(lines: Iterable[bytes], n_axes: int) -> dict[int, Entry]:
    entries = {}
    for at, line in enumerate(lines, start=2):
        if not line.strip():
            continue
        try:
            match json.loads(line):
                case {"number": int(number), "point": [*point], "value": value, "error": error}:
                    entry = Entry(point, math.nan if error else float(value), error)
                    valid = len(point) == n_axes and all(0 <= u <= 1 for u in point)
                    if valid and (isinstance(error, str) or math.isfinite(entry.value)):
                        entries[number] = entry
                        continue
        except (ValueError, TypeError):
            pass
        raise ValueError(f"line {at} is damaged")
    return entries
