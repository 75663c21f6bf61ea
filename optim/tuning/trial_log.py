"""A search's checkpoint: a text file of JSON lines, to which each finished trial is appended.

The first line, the header, describes the search: its method, seed and space, and the data that the
objective refers to. A search resumes only if its own header agrees. So `describe` must give the
same JSON for the same value in every process, with no addresses in it.
"""

import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad.arrays import devices
from minigrad.saving import migrations
from minigrad.saving.saveable import attributes
from minigrad.saving.storage import sole_writer

FORMAT = 2


class Entry(NamedTuple):
    """One finished trial, as the log keeps it."""

    point: list[float]  # in the unit cube
    value: float  # NaN if the trial failed
    error: str | None


class TrialLog:
    """The finished trials by number, in `entries`. After `open`, they also go to a file."""

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self._path: Path | None = None
        self._length = 0  # in bytes, of the file's complete lines

    @contextmanager
    def open(
        self, path: Path, setup: dict[str, Any], objective: object, resume: bool
    ) -> Iterator[None]:
        """Read or start the log at `path`, and lock it against other searches for the block."""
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
        """Record a finished trial.

        The settings are written only for people to read: a search rebuilds them from the point.
        """
        self.entries[number] = entry
        if self._path is not None:
            line = {"number": number, "settings": describe(settings)} | entry._asdict()
            self._append(_line(line | {"value": None} if entry.error else line))

    def _append(self, line: bytes) -> None:
        """Write `line` through to the disk, after cutting off any incomplete line at the end."""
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
    """Drop the final newline of `content`, or a last line that a killed process left unfinished."""
    earlier, _, last = content.rpartition(b"\n")
    try:
        json.loads(last)
    except ValueError:
        return earlier
    return content


def _check_same_search(line: bytes, header: dict[str, Any], setup: dict[str, Any]) -> None:
    """Raise unless the file's first `line` agrees with `header`, that of the resuming search."""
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
    """Parse the lines after the header into entries by trial number. Raise at a damaged one."""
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


# --------------------------------------------------------------- describing a search for the header


def describe(value: object, depth: int = 8) -> object:
    """Describe `value` by its contents, as JSON data, to at most `depth` levels of nesting.

    Arrays and code become checksums. A name alone would not tell two lambdas or partials apart.
    """

    def inner(part: object) -> object:
        return describe(part, depth - 1) if depth else "..."

    match value:
        case np.number() | np.bool_():
            return inner(value.item())
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            return list(map(inner, value))
        case set() | frozenset():
            return sorted(map(inner, value), key=repr)
        case dict():
            return {str(inner(key)): inner(item) for key, item in value.items()}
        case mg.nn.Parameter() | mg.random.Generator():  # these differ from run to run
            return [type(value).__name__, getattr(value, "shape", None)]
        case partial():
            return inner([value.func, value.args, value.keywords])
        case CodeType():
            return inner([zlib.crc32(value.co_code), value.co_consts, value.co_names])
        case FunctionType() if "<" in value.__qualname__:  # a lambda or a nested function
            code = value.__code__ if value.__name__ == "<lambda>" else value.__qualname__
            return inner([code, _variables(value)])
    if devices.is_array(array := mg.raw(value)):
        array = np.ascontiguousarray(devices.asarray(array, "cpu"))
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return f"{array.dtype} {array.shape} with checksum {zlib.crc32(content):08x}"
    if hasattr(value, "__name__"):
        return value.__name__
    state = {k: v for k, v in attributes(value).items() if k != "training"}
    plain = type(value).__module__ in ("builtins", "numpy.dtypes", "pathlib") or not state
    if plain and " at 0x" not in repr(value):
        return repr(value)
    return {type(value).__name__: inner(state)}


def inputs_of(function: object, depth: int = 3) -> dict[str, object]:
    """Describe, by name, the arrays that `function` refers to and the values a `partial` fixes.

    Functions that it refers to are searched too, to `depth` levels. The library's own are not.
    """
    inputs: dict[str, object] = {}
    variables: dict[str, object] = {}
    if isinstance(function, partial):
        variables = {f"argument {i}": arg for i, arg in enumerate(function.args)}
        variables |= function.keywords
        inputs = {k: describe(v) for k, v in variables.items() if isinstance(v, int | float | str)}
        inputs |= inputs_of(function.func, depth)
    elif isinstance(function, FunctionType) and not str(function.__module__).startswith(
        "minigrad."
    ):
        known = function.__globals__
        variables = {name: known[name] for name in _names(function.__code__) if name in known}
        variables |= _variables(function)
    for name, value in variables.items():
        parts = value if isinstance(value, tuple) else (value,)
        if arrays := [describe(part) for part in parts if isinstance(part, np.ndarray)]:
            inputs[name] = arrays
        elif depth and callable(value):
            inputs = inputs_of(value, depth - 1) | inputs
    return inputs


def _variables(function: FunctionType) -> dict[str, object]:
    """The values of a function's default arguments and closure variables, by name."""
    code, defaults = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    found = dict(zip(names, defaults, strict=True)) | (function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has not been assigned yet
            found[name] = cell.cell_contents
    return found


def _names(code: CodeType) -> list[str]:
    """The global and attribute names that `code` uses, nested functions included."""
    inner = [_names(const) for const in code.co_consts if isinstance(const, CodeType)]
    return [name for names in (code.co_names, *inner) for name in names]
