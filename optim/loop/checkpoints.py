"""The file from which an interrupted run resumes, and the checks that it is the same run.

A checkpoint holds a *snapshot* of each object of the run: its attributes as nested dicts and lists,
with its class's name under "__class__". An entry is known by its dotted path, as "model.sampler.k".

Arrays and tensors are state, and resuming takes them from the file. A *plain* value (a number,
text, a function's description or a seed) may be state, like a step counter, or a setting. To tell
which, the file also keeps the plain values that the run began with. If the resuming program starts
from another value, it has changed a setting. That takes effect if the setting is an optimiser's,
and is refused if not. Files of format 1 are completed in saving/migrations.py.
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

History: TypeAlias = list[dict[str, float]]  # for each epoch, its number, losses and metrics
Values: TypeAlias = dict[str, object]  # by dotted path, such as "model.sampler.k"

# The checkpoint's own keys, which the `keep` argument of `train` may not use.
RESERVED = {"model", "optimizer", "rng", "setup", "began_with", "rebound", "history"}
_GENERATOR = "minigrad.random.Generator"

# For each model and checkpoint path, the plain values as the last run in this process left them. A
# run that resumes on the same objects has counters ahead of its file, and those must not be
# taken for changed settings.
_values_at_exit: WeakKeyDictionary[mg.Saveable, dict[str, Values]] = WeakKeyDictionary()


def check_path(path: str | os.PathLike[str], resume: bool) -> bool:
    """Return whether `path` holds a file to resume. Raise if no checkpoint may be written there."""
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
    """Saves the named `objects` of a run in the file `path`, and restores them from it in place.

    `setup` has facts about the run, such as its batch size and data, which must be the same when it
    resumes. Arrays among them are compared by checksum.
    """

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
        # Kept to see which attributes training *rebinds* to a new array, and does not only write
        # into. Resuming rebinds those too, and restores all others in place.
        self.first_arrays = _values(start, _can_be_rebound)
        # The history, as one line of JSON per epoch. Each is encoded once, so writes stay quick.
        self.lines = np.array([], "S")

    @contextmanager
    def open(self, resume: bool, device: str, epochs: int) -> Iterator[History]:
        """Lock the file against other runs, and restore the objects. Yields the history so far."""
        check_path(self.path, resume=True)
        with sole_writer(self.path):
            history = self._read(resume, device, epochs)
            try:
                yield history
            finally:
                end = snapshot(self.objects)
                left = _values(end) | _numpy_seeds(end)
                _values_at_exit[self.objects["model"]] = {os.fspath(self.path): left}

    def _read(self, resume: bool, device: str, epochs: int) -> History:
        """Restore the objects from the file, if there is one, and return the history so far.

        With no file, the objects are saved to memory once, so that one which cannot be saved fails
        now and not after the first epoch.
        """
        if not check_path(self.path, resume):
            mg.save(self._content(), io.BytesIO())
            return []
        saved = mg.load(self.path, device)
        try:
            state = self._saved_objects(saved)
            saved = migrations.checkpoint_from_format_1(
                saved, _values(state), self.setup, self.began_with, self.objects["optimizer"]
            )
            history = self._checked_history(saved, epochs)
            self._carry_over_changes(state, saved["began_with"])
            # If the file does not list the rebound arrays, any inner array may have been one.
            rebound = saved.get("rebound", _values(state, _is_array).keys() - state.keys())
            for name, value in self.objects.items():
                if restore(value, state[name], f".{name}", rebound) is not value:
                    raise ValueError(f"its {name} has another type, shape or dtype")
        except ValueError as error:
            raise ValueError(f"cannot resume from {self.path}: {error}") from None
        self.lines = np.array([json.dumps(record) for record in history], "S")
        return history

    def write(self, record: Mapping[str, float]) -> None:
        """Add one epoch's `record` to the history, and rewrite the file with the present state."""
        self.lines = np.append(self.lines, json.dumps(record).encode())
        mg.save(self._content(), self.path)

    def _content(self) -> dict[str, object]:
        """Everything that the file holds, as a dict for `mg.save`."""
        arrays = _values(snapshot(self.objects, detach=False), _can_be_rebound).items()
        rebound = [path for path, array in arrays if array is not self.first_arrays.get(path)]
        run = {"setup": self.setup, "began_with": self.began_with, "history": self.lines}
        return {**run, "rebound": rebound, **snapshot(self.objects)}

    def _saved_objects(self, saved: object) -> dict[str, Any]:
        """Return the snapshot of each of this run's objects in the loaded file, or raise."""
        if not isinstance(saved, dict) or not {"setup", "history"} <= set(saved):
            raise ValueError("it is not a checkpoint")
        if missing := [name for name in self.objects if name not in saved]:
            raise ValueError(f"it is not a checkpoint of this training: it has no {missing[0]}")
        return {name: saved[name] for name in self.objects}

    def _checked_history(self, saved: dict[str, Any], epochs: int) -> History:
        """Return the file's history. Raise if its setup differs, or it is longer than `epochs`."""
        for name in saved["setup"] | self.setup:
            if (old := saved["setup"].get(name)) != (new := self.setup.get(name)):
                raise ValueError(f"it was made with {name} {old}, not {new}")
        if len(saved["history"]) > epochs:
            raise ValueError(f"it has {len(saved['history'])} epochs, over {epochs}")
        return [item if isinstance(item, dict) else json.loads(item) for item in saved["history"]]

    def _carry_over_changes(self, state: dict[str, Any], began_with: Values) -> None:
        """Put the optimiser's changed settings into the saved `state`, and refuse other changes.

        Three versions of each plain value are compared: `first`, from the start of the original run
        (`began_with`); `last`, from the file's `state`; and `new`, from the resuming program.
        """
        given = self.began_with
        left = _values_at_exit.get(self.objects["model"], {}).get(os.fspath(self.path), {})
        for path, seed in self.seeds.items():
            if path in began_with and seed not in (began_with[path], left.get(path)):
                raise ValueError(f"it was made with {path} {began_with[path]}, not {seed}")
        for path, last, holder, key in _leaves(state, _is_plain):
            new, first = given.get(path), began_with.get(path)
            if path not in given or path not in began_with or new == last:
                continue
            if last == CODE or (new is None and _is_seed(holder, key)):
                continue  # the file does not name the function, or the program sets no seed
            if new == first:  # the program is unchanged, and training changed the value
                if is_code(last):
                    lost = f"training had changed {path} to {_shown(last)}: set that again"
                    warnings.warn(f"a checkpoint holds no code, and {lost}", RuntimeWarning, 2)
            elif _is_optimizer_setting(path):
                holder[key] = began_with[path] = new
            elif first == last and new != left.get(path, first):  # a setting, not a counter
                change = f"it was made with {path} {_shown(first)}, not {_shown(new)}"
                if is_code(first) and isinstance(holder, dict) and "__class__" in holder:
                    change += f". If it may change, give its class `_settings = ({key!r},)`"
                raise ValueError(change)
        self.began_with = began_with


def _is_optimizer_setting(path: str) -> bool:
    return ".param_groups." in path or ".defaults." in path


def _is_plain(value: object) -> bool:
    """Whether `value` is a number, text or None, or a list or tuple of those."""
    if isinstance(value, list | tuple):  # a function in one is compared on its own
        return all(_is_plain(item) and not is_code(item) for item in value)
    plain = isinstance(value, int | float | str | np.number | np.bool_ | None)
    return plain and value == value  # NaN would always seem to have changed


def _is_array(value: object) -> bool:
    return devices.is_array(value) and not isinstance(value, np.generic)


def _can_be_rebound(value: object) -> bool:
    """Whether `value` is an array or a buffer, which training may replace by a new one."""
    return _is_array(value) or (isinstance(value, mg.Tensor) and not isinstance(value, Parameter))


def _numpy_seeds(state: dict[str, Any]) -> Values:
    """The seeds that the program gave to the NumPy generators in a snapshot, by dotted path.

    An unseeded generator draws 128 bits of entropy, so only a number under 2³² counts as a seed.
    """
    seeds: Values = {}
    for path, _, holder, key in _leaves(state, lambda item: isinstance(item, np.random.Generator)):
        entropy = getattr(holder[key].bit_generator.seed_seq, "entropy", None)
        if isinstance(entropy, int | np.integer) and entropy < 2**32:
            seeds[f"{path}.seed"] = int(entropy)
    return seeds


def _is_seed(holder: Any, key: object) -> bool:
    """Whether `holder[key]` is the seed in the snapshot of one of minigrad's generators."""
    return key == "seed" and holder.get("__class__") == _GENERATOR


def _shown(value: object) -> str:
    """Format a plain value for an error message."""
    if isinstance(value, str):
        return value.removeprefix(f"{CODE} ") if is_code(value) else repr(value)
    return f"[{', '.join(map(_shown, value)):.60}]" if isinstance(value, list) else str(value)


def _leaves(
    holder: Any, wanted: Callable[[object], bool], prefix: str = ""
) -> Iterator[tuple[str, object, Any, object]]:
    """Yield (path, value, holder, key) for each entry of a snapshot that is `wanted`.

    `holder[key]` is the entry, so a caller can replace it. An object counts as an entry too, whose
    value is its class's name. Training modes and generators' states are skipped.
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
    """The `wanted` entries of a snapshot, by dotted path."""
    return {path: value for path, value, _, _ in _leaves(state, wanted)}


def _comparable(value: object) -> object:
    """Reduce an entry of the setup to a plain value that can be stored and compared.

    A plain value stays as it is, a function becomes its description, and arrays a checksum.
    """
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
