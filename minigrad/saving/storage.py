"""Saving and loading. `docs/file-format.md` describes the file.

A file is an `.npz` archive: the arrays, and a JSON header that says how they fit together. Loading
uses no pickle and imports nothing: a class is found among those that the program has defined.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from minigrad import random
from minigrad.arrays import Array, devices
from minigrad.core import Tensor
from minigrad.nn import Parameter
from minigrad.saving.saveable import Saveable, class_name

FORMAT = 1


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is completely on the disk."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        reason = f"could not write {path} ({error.strerror}); an earlier file there is unchanged"
        raise OSError(error.errno, reason) from error
    finally:
        partial.unlink(missing_ok=True)


def save(value: Any, path: str | os.PathLike[str]) -> None:
    """Write a model, layer, optimiser, tensor or array, or a list or dict of them, to `path`.

    Objects saved in one call stay connected: `{"net": net, "optimizer": optimizer}` loads as an
    optimiser of the loaded net. A failed or killed save leaves an earlier file as it was.
    """
    writer = _Writer()
    header = json.dumps({"format": FORMAT, "value": writer.encode(value, "the value")})
    with replacing(path) as file:
        np.savez(file, minigrad=np.frombuffer(header.encode(), np.uint8), **writer.arrays)


def load(path: str | os.PathLike[str], device: str | None = None) -> Any:
    """Read what `save` wrote. Tensors go to `device`, or to the default device."""
    import zipfile

    devices.array_module(device)
    try:
        arrays = _read_arrays(path)
        if "minigrad" not in arrays:
            raise ValueError("it is an .npz archive that minigrad did not write")
        header = json.loads(arrays.pop("minigrad").tobytes())
        if header["format"] > FORMAT:
            raise ValueError(
                f"it has format {header['format']}, and this version of minigrad reads up to "
                f"{FORMAT}: upgrade minigrad"
            )
        return _Reader(arrays, device).decode(header["value"])
    except (zipfile.BadZipFile, EOFError, NotImplementedError) as error:
        reason = f"it is truncated, damaged or not a minigrad file ({error})"
    except (ValueError, MemoryError) as error:
        reason = str(error)
    except (KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
        reason = f"its header is not valid ({type(error).__name__}: {error})"
    raise ValueError(f"cannot load {path}: {reason}")


def _read_arrays(path: str | os.PathLike[str]) -> dict[str, Array]:
    """The arrays of an archive. One that claims to be larger than the file is refused unread."""
    import zipfile

    arrays, left = {}, os.path.getsize(path)
    with zipfile.ZipFile(path) as archive:
        if "minigrad.npy" not in archive.namelist():
            return {}
        for name in archive.namelist():
            with archive.open(name) as member:
                np.lib.format.read_magic(member)
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                left -= math.prod(shape) * max(dtype.itemsize, 1)
                if left < 0 or min(shape, default=0) < 0:
                    raise ValueError(f"{name} claims shape {shape}, more than the file holds")
                member.seek(0)
                arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member)
    return arrays


class _Writer:
    """Turns values into JSON and arrays. Numbers, text and lists stand for themselves."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.seen: dict[int, tuple[int, Any]] = {}  # holding each object keeps its id unique

    def encode(self, value: Any, name: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple | range):
            items = [self.encode(item, f"{name}[{i}]") for i, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            pairs = value.items()
            return {"dict": [[self.encode(k, name), self.encode(v, repr(k))] for k, v in pairs]}
        if isinstance(value, np.dtype) or _is_number_type(value):
            return {"dtype": np.dtype(value).name}
        if devices.is_array(value):
            return {"array": self._store(value, name), "host": devices.device_of(value) == "cpu"}
        if not isinstance(value, Tensor | Saveable):
            raise TypeError(
                f"cannot save {name}, a {type(value).__name__}: files hold only data and minigrad "
                "objects. Save the module's state_dict() instead, and rebuild the module in code"
            )

        if id(value) in self.seen:  # a tied weight, or one that an optimiser also holds
            return {"same": self.seen[id(value)][0]}
        number = len(self.seen)
        self.seen[id(value)] = number, value
        if isinstance(value, Tensor):
            kind = "parameter" if isinstance(value, Parameter) else "tensor"
            array = self._store(value.data, name)
            return {kind: array, "id": number, "requires_grad": value.requires_grad}
        owner = type(value).__name__
        args, kwargs = value._arguments()
        return {
            "class": class_name(type(value)),
            "id": number,
            "args": [self.encode(arg, f"an argument of {owner}") for arg in args],
            "kwargs": {k: self.encode(v, f"argument {k} of {owner}") for k, v in kwargs.items()},
            "state": {k: self.encode(v, f"{owner}.{k}") for k, v in value._state().items()},
        }

    def _store(self, array: Array, name: str) -> str:
        if array.dtype.hasobject:
            raise TypeError(f"cannot save {name}: it is an array of Python objects")
        key = str(len(self.arrays))
        self.arrays[key] = devices.asarray(array, "cpu")
        return key


def _is_number_type(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, np.generic | float | int)


class _Reader:
    """The inverse of `_Writer`."""

    def __init__(self, arrays: dict[str, Array], device: str | None):
        self.arrays, self.device = arrays, device
        self.seen: dict[int, Any] = {}
        # A constructor makes what the file then replaces, so it never needs much more than that.
        self.allowance = 8 * sum(array.size for array in arrays.values()) + 100_000

    def decode(self, item: Any) -> Any:
        match item:
            case list():
                return [self.decode(entry) for entry in item]
            case {"tuple": entries}:
                return tuple(self.decode(entries))
            case {"dict": pairs}:
                return dict(self.decode(pairs))
            case {"dtype": name}:
                return np.dtype(name)
            case {"array": key, "host": host}:
                return devices.asarray(self.arrays[key], "cpu" if host else self.device)
            case {"same": number}:
                return self.seen[number]
            case {"tensor": key} | {"parameter": key}:
                value = Tensor(devices.asarray(self.arrays[key], self.device))
                value = Parameter(value, False) if "parameter" in item else value
                value.requires_grad = item["requires_grad"]
                return self.seen.setdefault(item["id"], value)
            case {"class": name}:
                return self._build(_find_class(name), item)
            case dict():
                raise ValueError(f"its header has an unknown entry with keys {list(item)}")
        return item

    def _build(self, cls: type[Saveable], item: dict[str, Any]) -> Saveable:
        args = self.decode(item["args"])
        kwargs = {key: self.decode(entry) for key, entry in item["kwargs"].items()}
        # A throwaway generator, so that loading does not disturb the program's random numbers.
        with devices.allocation_limit(self.allowance), random.Generator(0):
            built = self.seen[item["id"]] = cls(*args, **kwargs)
        for key, entry in item["state"].items():
            if key.startswith("_"):
                raise ValueError(f"its header sets the private attribute {key}")
            setattr(built, key, self.decode(entry))
        return built


def _find_class(name: str) -> type[Saveable]:
    """The class of that name. A user's class may have moved, say from a script to a module."""
    if name in Saveable.classes:
        return Saveable.classes[name]
    short = name.rpartition(".")[2]
    namesakes = [
        cls
        for known, cls in Saveable.classes.items()
        if cls.__name__ == short and not known.startswith("minigrad.")
    ]
    if len(namesakes) != 1:
        raise ValueError(f"it holds a {name}: define or import that class before loading")
    return namesakes[0]
