"""A search's checkpoint: one line of JSON for its set-up, then one for each finished trial."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.optim.ranges import Range


class TrialLog:
    """The finished trials by number, as `entries`, mirrored in a file if there is a `path`."""

    def __init__(self, path: str | os.PathLike[str] | None, setup: dict[str, Any], resume: bool):
        self.path = None if path is None else Path(path)
        self.entries: dict[int, dict[str, Any]] = {}
        if self.path is None:
            if resume:
                raise ValueError("resume=True needs the path of a checkpoint")
            return
        header = _line({"format": 1} | setup)
        content = self.path.read_bytes() if self.path.exists() else b""
        if content and not resume:
            raise FileExistsError(f"{path} exists: pass resume=True to continue it, or delete it")
        if not header.startswith(content[: len(header)]):
            raise ValueError(
                f"cannot resume from {path}: it is not a checkpoint of a search with "
                f"{header.decode().strip()}"
            )
        whole = content[: content.rfind(b"\n") + 1]  # a kill may have cut the last line short
        for at, line in enumerate(whole.splitlines()[1:], start=2):
            try:
                entry = json.loads(line)
                self.entries[entry["number"]] = {k: entry[k] for k in ("point", "value", "error")}
            except (ValueError, KeyError, TypeError):
                raise ValueError(f"cannot resume from {path}: line {at} is damaged") from None
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._length = len(whole)
        self._append(b"" if whole else header)

    def add(
        self, number: int, point: Array, settings: dict[str, Any], value: float, error: str | None
    ) -> None:
        """The settings are written for people to read. A search rebuilds them from the point."""
        entry = {"value": None if error else value, "error": error, "point": point.tolist()}
        self.entries[number] = entry
        if self.path is not None:
            self._append(_line({"number": number, "settings": settings} | entry))

    def _append(self, line: bytes) -> None:
        assert self.path is not None
        with self.path.open("ab") as file:
            file.truncate(self._length)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._length += len(line)


def _line(value: dict[str, Any]) -> bytes:
    return json.dumps(value, default=_describe).encode() + b"\n"


def _describe(value: Any) -> Any:
    """What JSON lacks, in a form that is the same in every process: no address of a function."""
    if isinstance(value, Range):
        return dataclasses.asdict(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return getattr(value, "__name__", type(value).__name__)
