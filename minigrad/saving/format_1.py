"""Reading format 1, in which an object is its constructor's arguments and public attributes.

An object is `{"class", "id", "args", "kwargs", "state"}`. Lists stand for themselves, and a tensor
names its member directly. `read` calls the constructor, passes the stored attributes through
`migrations.from_format_1`, and sets them. The constructors may make at most 8 times as many entries
as the file holds, plus 100,000. A warning names any layer with a `_private` name, whose weights
such a file lacks.
"""

import importlib
import inspect
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from minigrad import random
from minigrad.arrays import HostArray, Shape, devices
from minigrad.core import Tensor
from minigrad.nn.module import Parameter
from minigrad.saving import migrations, names
from minigrad.saving.saveable import Saveable, attributes, set_attributes

_one_at_a_time = threading.RLock()


class Record(dict[str, Any]):
    """A stored object's attributes, as a migration meets an inner object."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    built: Saveable | None = None


def read(header: Any, arrays: dict[str, HostArray], device: str | None) -> Any:
    """The value that a header of format 1 describes."""
    seen: dict[int, Any] = {}

    def decode(item: Any) -> Any:
        match item:
            case list():
                return [decode(entry) for entry in item]
            case {"tuple": list(entries)}:
                return tuple(decode(entries))
            case {"dict": list(pairs)}:
                return {decode(key): decode(entry) for key, entry in pairs}
            case {"dtype": name}:
                return np.dtype(name)
            case {"array": key, "host": host}:
                return devices.asarray(arrays.pop(key), "cpu" if host else device)
            case {"same": number}:
                return seen[number]
            case {"tensor": key} | {"parameter": key}:
                value = Tensor(devices.asarray(arrays.pop(key), device))
                value = Parameter(value, False) if "parameter" in item else value
                value.requires_grad = item["requires_grad"]
                return seen.setdefault(item["id"], value)
            case {"class": name, "args": list(args), "kwargs": kwargs, "state": state}:
                if private := [key for key in state if key.startswith("_")]:
                    raise ValueError(f"its header sets the private attribute {private[0]}")
                record = seen[item["id"]] = Record()
                record.name, record.args = name, decode(args)
                record.kwargs = {key: decode(entry) for key, entry in kwargs.items()}
                record.update({key: decode(entry) for key, entry in state.items()})
                return record
            case dict():
                raise ValueError(f"its header has an unknown entry with keys {list(item)}")
        return item

    # A constructor makes what the file then replaces, so it never needs much more than that.
    allowance = 8 * sum(array.size for array in arrays.values()) + 100_000
    with _limited(allowance), random.Generator(0):  # the program's own numbers stay as they are
        return _build(None, decode(header))


def _build(current: Any, saved: Any, key: object = None) -> Any:
    """Turn the `Record`s in `saved` into objects.

    `current` is the value that the enclosing object's constructor put in the same place, and `key`
    is that attribute's name.
    """
    if isinstance(saved, Record):
        if saved.built is None:
            saved.built = _construct(saved, current, key)
            _set_stored(saved.built, saved)
        return saved.built
    if isinstance(saved, dict):
        if isinstance(current, Saveable):
            return _set_stored(current, saved)
        own = current if isinstance(current, dict) else {}
        return {key: _build(own.get(key), item, key) for key, item in saved.items()}
    if isinstance(saved, list | tuple):
        own = dict(enumerate(current if isinstance(current, list | tuple) else ()))
        return type(saved)(_build(own.get(i), item) for i, item in enumerate(saved))
    if isinstance(current, Parameter) and type(saved) is Tensor:  # a migration computed it
        return Parameter(saved)
    return saved


def _set_stored(target: Saveable, state: dict[str, Any]) -> Saveable:
    """Set the stored attributes on a constructed object, after migrating them."""
    for key, item in migrations.from_format_1(target, dict(state)).items():
        set_attributes(target, {key: _build(attributes(target).get(key), item, key)})
    return target


def _construct(record: Record, current: Any, key: object) -> Saveable:
    """Call the constructor that a record names, with its stored arguments.

    If that class of ours no longer exists or takes other arguments, `current` has taken over its
    job and is returned.
    """
    ours = record.name.startswith("minigrad.")
    try:
        cls = _built_in(record.name, key) if ours else names.find_class(record.name)
        if not issubclass(cls, Saveable):
            raise ValueError(f"it holds a {record.name}, which is not saveable")
        inspect.signature(cls).bind(*record.args, **record.kwargs)
    except (ValueError, TypeError):
        if ours and isinstance(current, Saveable):
            return current
        raise
    return cls(*_build(None, record.args), **_build(None, record.kwargs))


def _built_in(name: str, key: object) -> type:
    """The built-in class of that name.

    Format 1 does not say which part of minigrad a class is from. Where a name recurs, `key`, the
    attribute that holds the object, decides.
    """
    short = name.removeprefix("minigrad.")
    stochastic = key == "estimator" or short == "Bernoulli"
    for part in ("stochastic", *names.PARTS) if stochastic else names.PARTS:
        importlib.import_module(f"minigrad.{part}")
        if cls := names.SAVEABLE.get(f"minigrad.{part}.{short}"):
            return cls
    raise ValueError(f"it holds a {name}, which minigrad does not have")


@contextmanager
def _limited(entries: int) -> Iterator[None]:
    """Within the block, this thread may allocate only so many array entries in all.

    A file's arguments could ask a constructor for any size. `zeros`, `full` and the random
    functions all call `checked_shape` first, so the block replaces that with a version that counts.
    Once the file is read, this costs nothing.
    """
    reader = threading.get_ident()

    def counted(shape: Shape) -> tuple[int, ...]:
        nonlocal entries
        sizes = check(shape)
        if threading.get_ident() == reader:
            entries -= max(math.prod(map(int, sizes)), 1)
            if entries < 0:
                raise MemoryError(f"the shape {sizes} is more than the stored data can fill")
        return sizes

    with _one_at_a_time:
        check, devices.checked_shape = devices.checked_shape, counted
        try:
            yield
        finally:
            devices.checked_shape = check
