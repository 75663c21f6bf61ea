"""The file from which an interrupted run goes on, and the checks that it is the same run.

Arrays and tensors are state, and come from the file. Numbers, text, functions and seeds may be
settings, so the file also keeps those that the run began with. A setting that the resuming program
has changed takes effect if it is an optimiser's, and is refused if not.
"""

import io
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

import minigrad as mg
from minigrad.arrays import devices
from minigrad.data.rows import MappedRows, blocks
from minigrad.nn import Parameter
from minigrad.saving import migrations
from minigrad.saving.names import describe_code
from minigrad.saving.saveable import CODE, check_restorable, is_code, restore, snapshot
from minigrad.saving.storage import sole_writer

History: TypeAlias = list[dict[str, float]]
Values: TypeAlias = dict[str, object]  # by dotted path, such as "model.sampler.k"

RESERVED = {"model", "optimizer", "rng", "setup", "began_with", "rebound", "history"}  # its keys
_GENERATOR = "minigrad.random.Generator"

# A run that is resumed on the objects that it left has counters that are ahead of its file.
_as_left: WeakKeyDictionary[mg.Saveable, dict[str, Values]] = WeakKeyDictionary()


def check_path(path: str | os.PathLike[str], resume: bool) -> bool:
    """Whether there is a file at `path` to resume. Raises if a checkpoint may not be put there."""
    import tempfile

    target = Path(path).expanduser().resolve()
    try:
        if target.is_dir():
            raise IsADirectoryError(None, "it is a folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()
        exists = target.exists() and target.stat().st_size > 0
    except OSError as error:
        raise type(error)(f"cannot write the checkpoint {path}: {error.strerror}") from None
    if exists and not resume:
        raise FileExistsError(
            f"the checkpoint would replace {path}: pass resume=True to go on from it, "
            "choose another path, or delete it"
        )
    return exists


def checkpoint_to_resume(path: str | os.PathLike[str] | None, resume: bool) -> object:
    """The content of the checkpoint that a run is about to resume, or None if it starts afresh."""
    return mg.load(path) if resume and path and check_path(path, resume) else None


class Checkpoint:
    """The state of `objects` in the file `path`. A resumed run must have the same `setup`."""

    def __init__(
        self, path: str | os.PathLike[str], objects: dict[str, Any], setup: Mapping[str, object]
    ):
        for name, value in objects.items():
            check_restorable(value, name)
        self.path, self.objects = path, objects
        self.setup = {name: _comparable(value) for name, value in setup.items()}
        start = snapshot(objects, detach=False)
        self.seeds = _numpy_seeds(start)
        self.began_with = _values(start) | self.seeds
        self.first_arrays = _values(start, _can_be_rebound)
        # An epoch is encoded once, as a line of JSON, so that late writes are quick too.
        self.lines = np.array([], "S")

    @contextmanager
    def open(self, resume: bool, device: str, epochs: int) -> Iterator[History]:
        """Lock the file and restore the objects. Yields the history so far."""
        check_path(self.path, resume=True)
        with sole_writer(self.path):
            history = self._read(resume, device, epochs)
            try:
                yield history
            finally:
                end = snapshot(self.objects)
                left = _values(end) | _numpy_seeds(end)
                _as_left[self.objects["model"]] = {os.fspath(self.path): left}

    def _read(self, resume: bool, device: str, epochs: int) -> History:
        """The history so far, with the objects restored. Whatever would fail later fails here."""
        if not check_path(self.path, resume):
            mg.save(self._content(), io.BytesIO())
            return []
        saved = mg.load(self.path, device)
        try:
            history = self._checked_history(saved, epochs)
            state = {name: saved[name] for name in self.objects}
            self._carry_over_changes(state, saved.get("began_with"))
            # A file that does not list them may have had any inner array assigned anew.
            rebound = saved.get("rebound", _values(state, _is_array).keys() - state.keys())
            for name, value in self.objects.items():
                if restore(value, state[name], f".{name}", rebound) is not value:
                    raise ValueError(f"its {name} has another type, shape or dtype")
        except ValueError as error:
            raise ValueError(f"cannot resume from {self.path}: {error}") from None
        self.lines = np.array([json.dumps(record) for record in history], "S")
        return history

    def write(self, record: Mapping[str, float]) -> None:
        """Save the state after the epoch of which `record` tells."""
        self.lines = np.append(self.lines, json.dumps(record).encode())
        mg.save(self._content(), self.path)

    def _content(self) -> dict[str, object]:
        arrays = _values(snapshot(self.objects, detach=False), _can_be_rebound).items()
        rebound = [path for path, array in arrays if array is not self.first_arrays.get(path)]
        run = {"setup": self.setup, "began_with": self.began_with, "history": self.lines}
        return {**run, "rebound": rebound, **snapshot(self.objects)}

    def _checked_history(self, saved: Any, epochs: int) -> History:
        if not isinstance(saved, dict) or not {"setup", "history"} <= set(saved):
            raise ValueError("it is not a checkpoint")
        if missing := [name for name in self.objects if name not in saved]:
            raise ValueError(f"it is not a checkpoint of this training: it has no {missing[0]}")
        names = saved["setup"] | (self.setup if "began_with" in saved else {})  # format 1 has fewer
        for name in names:
            if (old := saved["setup"].get(name)) != (new := self.setup.get(name)):
                raise ValueError(f"it was made with {name} {old}, not {new}")
        if len(saved["history"]) > epochs:
            raise ValueError(f"it has {len(saved['history'])} epochs, over {epochs}")
        return [item if isinstance(item, dict) else json.loads(item) for item in saved["history"]]

    def _carry_over_changes(self, state: dict[str, Any], began_with: Values | None) -> None:
        """Put the optimiser's changed settings into the saved `state`, and refuse any others."""
        given = self.began_with
        if began_with is None:
            began_with = given | self._rates_to_replace(state)
        left = _as_left.get(self.objects["model"], {}).get(os.fspath(self.path), {})
        for path, seed in self.seeds.items():
            if path in began_with and seed not in (began_with[path], left.get(path)):
                raise ValueError(f"it was made with {path} {began_with[path]}, not {seed}")
        for path, last, holder, key in _leaves(state, _is_plain):
            new, first = given.get(path), began_with.get(path)
            if path not in given or path not in began_with or new == last:
                continue
            if last == CODE or (new is None and _is_seed(holder, key)):
                continue  # the file does not name the function, or the program takes any seed
            if new == first:
                if is_code(last):
                    lost = f"training had changed {path} to {_shown(last)}: set that again"
                    warnings.warn(f"a checkpoint holds no code, and {lost}", RuntimeWarning, 2)
            elif _is_tunable(path):
                holder[key] = began_with[path] = new
            elif first == last and new != left.get(path, first):  # training leaves it be
                change = f"it was made with {path} {_shown(first)}, not {_shown(new)}"
                if is_code(first) and isinstance(holder, dict) and "__class__" in holder:
                    change += f". If it may change, give its class `_settings = ({key!r},)`"
                raise ValueError(change)
        self.began_with = began_with

    def _rates_to_replace(self, state: dict[str, Any]) -> Values:
        """The rates in a file of format 1, if its optimiser's defaults show that lr was changed."""
        rates = {p: v for p, v in _values(state).items() if _is_tunable(p) and p.endswith(".lr")}
        changed = any(self.began_with.get(p, v) != v for p, v in rates.items() if "defaults" in p)
        chosen = self.objects["optimizer"] not in migrations.optimizers_with_a_default_rate
        return rates if changed and chosen else {}


def _is_tunable(path: str) -> bool:
    return ".param_groups." in path or ".defaults." in path


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):  # a function in one is compared on its own
        return all(_is_plain(item) and not is_code(item) for item in value)
    plain = isinstance(value, int | float | str | np.number | np.bool_ | None)
    return plain and value == value  # NaN would always seem to have changed


def _is_array(value: object) -> bool:
    return devices.is_array(value) and not isinstance(value, np.generic)


def _can_be_rebound(value: object) -> bool:
    return _is_array(value) or (isinstance(value, mg.Tensor) and not isinstance(value, Parameter))


def _numpy_seeds(state: dict[str, Any]) -> Values:
    """The seeds that the program gave NumPy's generators. Fresh entropy is a far larger number."""
    seeds: Values = {}
    for path, _, holder, key in _leaves(state, lambda item: isinstance(item, np.random.Generator)):
        entropy = getattr(holder[key].bit_generator.seed_seq, "entropy", None)
        if isinstance(entropy, int | np.integer) and entropy < 2**32:
            seeds[f"{path}.seed"] = int(entropy)
    return seeds


def _is_seed(holder: Any, key: object) -> bool:
    return key == "seed" and holder.get("__class__") == _GENERATOR


def _shown(value: object) -> str:
    if isinstance(value, str):
        return value.removeprefix(f"{CODE} ") if is_code(value) else repr(value)
    return f"[{', '.join(map(_shown, value)):.60}]" if isinstance(value, list) else str(value)


def _leaves(
    holder: Any, wanted: Callable[[object], bool], prefix: str = ""
) -> Iterator[tuple[str, object, Any, object]]:
    """Each `wanted` entry of a snapshot: its path and value, and what holds it by what key.

    An object is an entry too, with its class's name for a value.
    """
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if key in ("training", "__class__"):
            continue
        if key == "state" and holder.get("__class__") == _GENERATOR:  # unseeded, it always differs
            continue
        is_object = isinstance(value, dict) and "__class__" in value
        if is_object and wanted(kind := value["__class__"].rpartition(".")[2]):
            yield f"{prefix}{key}", kind, holder, key
        if wanted(value):
            yield f"{prefix}{key}", value, holder, key
        elif isinstance(value, dict | list | tuple):
            yield from _leaves(value, wanted, f"{prefix}{key}.")


def _values(state: dict[str, Any], wanted: Callable[[object], bool] = _is_plain) -> Values:
    return {path: value for path, value, _, _ in _leaves(state, wanted)}


def _comparable(value: object) -> object:
    """`value` if it is plain, and otherwise a checksum of the arrays in it."""
    import hashlib

    def add(part: object) -> None:
        if isinstance(part, list | tuple):
            for item in part:
                add(item)
        elif isinstance(part, MappedRows):  # the same checksum as if it were in memory
            digest.update(f"{part.dtype}{part.shape}".encode())
            for rows in blocks(part):
                digest.update(np.asarray(rows).tobytes())
        elif part is not None:
            array = np.asarray(devices.asarray(mg.raw(part), "cpu"))
            if array.dtype.hasobject:
                raise TypeError(f"a checkpoint compares numbers, text and arrays, not {part!r:.40}")
            digest.update(f"{array.dtype}{array.shape}".encode())
            for block in np.array_split(array.ravel(), 1 + array.nbytes // 2**24):
                digest.update(block.tobytes())

    if _is_plain(value):
        return value
    if callable(value) and not isinstance(value, mg.Saveable):
        return describe_code(value)
    digest = hashlib.sha256()
    add(value)
    return f"of checksum {digest.hexdigest()[:16]}"
