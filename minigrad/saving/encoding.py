"""Values as JSON and a list of arrays, and back.

The file is an uncompressed .npz archive. Its member `minigrad` holds the JSON header `{"format": 2,
"value": …}` as bytes, and the members `0`, `1`, … hold arrays. Python's numbers, with NaN and
Infinity, text, booleans and null stand for themselves. The entries from "list" down also have an
"id".

- One met before: `{"same": id}`.
- NumPy's number, dtype and type: `{"number": "cdcccc3d", "dtype": "<f4"}`, `{"dtype": "<f4"}` and
  `{"type": "numpy.float32"}`.
- `{"tuple": [...]}` and `{"list": [...]}`; likewise set, frozenset, deque, range, slice, complex,
  bytes and path, by their parts.
- NumPy's generator: `{"generator": {...}}`, the state of its PCG64.
- `{"dict": [[key, value], ...], "kind": "dict", "factory": []}`.
- `{"array": "0", "host": true}`. One that was on a GPU goes to the loading device. A CPU array
  within another has the other's entry, with `"view": [shape, offset, strides]` in bytes.
- `{"tensor": array, "requires_grad": false, "grad": null}`, or with the key "parameter".
- An object: `{"class": "minigrad.nn.Linear", "state": {...}}`, with a "value" if it is a tuple or a
  float, and a "variant" if its class was made by a function (see `names.class_variant`).
- `{"class": "palette.Colour", "member": "RED"}` and `{"function": "numpy.tanh"}`.

Built-in classes are named `minigrad.<part>.<Class>`, wherever their source lies in that part. A
user's are `<module>.<Class>`, and are still found after a move if the class name is unique.
"""

import enum
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from minigrad.arrays import HostArray, devices
from minigrad.core import Tensor, raw
from minigrad.nn.module import Parameter
from minigrad.saving import names
from minigrad.saving.saveable import Saveable, blank, set_state, state_of

Json = Any

# By tag: a type, how to take a value of it apart, and how to make it from those parts.
_PLAIN: dict[str, tuple[type, Callable[[Any], Any], Callable[..., object]]] = {
    "tuple": (tuple, list, lambda *items: items),
    "set": (set, list, lambda *items: set(items)),
    "frozenset": (frozenset, list, lambda *items: frozenset(items)),
    "deque": (deque, lambda x: [x.maxlen, *x], lambda maxlen, *items: deque(items, maxlen)),
    "range": (range, lambda x: [x.start, x.stop, x.step], range),
    "slice": (slice, lambda x: [x.start, x.stop, x.step], slice),
    "complex": (complex, lambda x: [x.real, x.imag], complex),
    "bytes": (bytes, lambda x: [x.hex()], bytes.fromhex),
    "path": (type(Path()), lambda x: [x.as_posix()], lambda text: Path(text)),
}
_TAGS = {entry[0]: tag for tag, entry in _PLAIN.items()}
_DICTS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_TYPES: dict[str, type] = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set)}
_TYPES |= {f"numpy.{kind.__name__}": kind for kind in np.sctypeDict.values()}


class Encoder:
    """Turns a value into JSON, and collects its arrays.

    In each method, `name` is the path to the value, such as `RBM.weight`, for error messages.
    """

    def __init__(self) -> None:
        self.arrays: list[tuple[HostArray, dict[str, Json]]] = []  # each with its header's entry
        self.seen: dict[int, tuple[int, object]] = {}  # holding each object keeps its id unique
        self.homes: set[str] = set()
        self.classes: dict[str, type] = {}

    def encode(self, value: Any, name: str) -> Json:
        kind = type(value)
        if value is None or kind in (bool, int, float, str, np.str_):
            return value
        if isinstance(value, np.number | np.bool_):
            return {"number": value.tobytes().hex(), "dtype": value.dtype.str}
        if isinstance(value, np.dtype) and value.kind not in "VT":
            return {"dtype": value.str}
        if isinstance(value, type) and value in _TYPES.values():
            return {"type": next(key for key, known in _TYPES.items() if known is value)}
        if kind is tuple:  # it cannot change, so it does not matter who shares it
            return {"tuple": self._items(value, name)}
        if id(value) in self.seen:  # a tied weight, or one that an optimiser also holds
            return {"same": self.seen[id(value)][0]}
        self.seen[id(value)] = (number := len(self.seen)), value
        entry = self._entry(value, name)
        entry["id"] = number
        return entry

    def _items(self, items: Any, name: str) -> list[Json]:
        return [self.encode(item, f"{name}[{i}]") for i, item in enumerate(items)]

    def _entry(self, value: Any, name: str) -> dict[str, Json]:
        """The JSON for a mutable value that has not been met before."""
        kind = type(value)
        if kind is list:
            return {"list": self._items(value, name)}
        if kind in _TAGS:
            return {_TAGS[kind]: self._items(_PLAIN[_TAGS[kind]][1](value), name)}
        if kind in _DICTS.values():
            factory = [value.default_factory] if kind is defaultdict else []
            entry = {"kind": kind.__name__, "factory": self._items(factory, name)}
            return entry | {
                "dict": [
                    [self.encode(key, f"a key of {name}"), self.encode(item, f"{name}[{key!r}]")]
                    for key, item in value.items()
                ]
            }
        if isinstance(value, Tensor) and kind.__module__.startswith("minigrad."):  # a view too
            return {
                "parameter" if kind is Parameter else "tensor": self.encode(raw(value), name),
                "requires_grad": value.requires_grad and value.is_leaf,
                "grad": self.encode(value.grad, f"{name}.grad"),
            }
        if kind in (np.ndarray, np.memmap) or devices.device_of(value) == "gpu":
            return self._array(value, name)
        if isinstance(value, Saveable) or names.is_record(kind):
            return self._object(value, name)
        if kind is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
            return {"generator": value.bit_generator.state}
        if callable(value) and (function := names.function_name(value, self.homes)):
            return {"function": function}
        way_out = (
            "make it a method, or a function at the top level of its class's module"
            if callable(value)
            else "make its class a dataclass or an mg.Saveable, or drop it in __getstate__"
        )
        raise TypeError(
            f"cannot save {name}, a {kind.__name__}: {way_out}. "
            "Or save the module's state_dict(), and build the module in code"
        )

    def _array(self, value: Any, name: str) -> dict[str, Json]:
        layout = str(value.dtype)
        if value.dtype.hasobject or not layout.isascii() or len(layout) > 5000:
            raise TypeError(f"cannot save {name}: it is an array of {layout:.80}")
        entry: dict[str, Json] = {
            "array": str(len(self.arrays)),
            "host": devices.device_of(value) == "cpu",
        }
        self.arrays.append((np.asarray(devices.asarray(value, "cpu")), entry))
        return entry

    def _object(self, value: Any, name: str) -> dict[str, Json]:
        kind = type(value)
        entry: dict[str, Json] = {"class": names.class_name(kind)}
        if variant := names.class_variant(kind):
            entry["variant"] = variant
        # A factory's class must be the one that `load` would find. One that was defined again, as
        # in a notebook, loads as the new definition, unless the file would hold both.
        if variant:
            namesake = names.find_class(entry["class"], variant)
        else:
            namesake = self.classes.setdefault(entry["class"], kind)
        if namesake is not kind and not names.variant_is_complete(kind):
            raise TypeError(
                f"cannot save {name}: two different classes are called {entry['class']}. Give each "
                "its own name, or make the objects again if their class has been redefined"
            )
        if isinstance(value, Saveable):
            self.homes.add(kind.__module__)
        if isinstance(value, enum.Enum):
            return entry | {"member": value.name}
        if isinstance(value, float | tuple):
            plain = float(value) if isinstance(value, float) else tuple(value)
            entry["value"] = self.encode(plain, name)
        state = state_of(value).items()
        return entry | {"state": {key: self.encode(item, f"{name}.{key}") for key, item in state}}

    def members(self) -> dict[str, HostArray]:
        """The arrays to store, by their names in the archive.

        An array that lies within the memory of another is not stored: its entry becomes a view of
        that one.
        """
        members: dict[str, HostArray] = {}
        largest: dict[int, str] = {}  # by block of memory
        for array, entry in sorted(self.arrays, key=lambda pair: -pair[0].nbytes):
            block = array if array.base is None else array.base
            key = largest.setdefault(id(block), entry["array"])
            if key in members and members[key].flags.forc and members[key].dtype == array.dtype:
                (start, end), (low, high) = byte_bounds(members[key]), byte_bounds(array)
                if array.size and start <= low and high <= end:
                    offset = array.__array_interface__["data"][0] - start
                    entry |= {"array": key, "view": [array.shape, offset, array.strides]}
                    continue
            members[entry["array"]] = array
        return members


class Decoder:
    """The inverse of `Encoder`. It runs no constructor, so it makes no more than the file holds."""

    def __init__(self, arrays: dict[str, HostArray], device: str | None):
        self.arrays, self.device = arrays, device
        self.seen: dict[int, Any] = {}
        self.homes: set[str] = set()
        self.classes: dict[tuple[str, str | None], type] = {}  # by name and variant

    def decode(self, item: Json) -> Any:
        match item:
            case {"same": number}:
                return self.seen[number]
            case {"number": digits, "dtype": dtype}:
                return np.frombuffer(bytes.fromhex(digits), dtype)[0]
            case {"dtype": dtype}:
                return np.dtype(dtype)
            case {"type": name}:
                return _TYPES[name]
            case {"tuple": entries}:
                return tuple(map(self.decode, entries))
            case {"id": number}:
                self.seen[number] = value = self._entry(item, number)
                return value
            case dict() | list():
                raise ValueError(f"its header has an unknown entry, {item!s:.80}")
        return item

    def _entry(self, item: dict[str, Json], number: int) -> Any:
        """Decode a mutable value, whose id in the file is `number`.

        A container is put into `seen` before its contents are read, since they may refer back to
        it.
        """
        value: Any
        match item:
            case {"list": entries}:
                value = self.seen[number] = []
                value.extend(map(self.decode, entries))
            case {"dict": pairs, "kind": kind, "factory": factory}:
                value = self.seen[number] = _DICTS[kind]()
                if kind == "defaultdict":
                    value.default_factory = self.decode(factory[0])
                for key, entry in pairs:
                    key = self.decode(key)
                    value[key] = self.decode(entry)
            case {"array": key, "host": host}:
                value = self.arrays[key]
                if "view" in item:
                    value = _view(value, *item["view"])
                value = devices.asarray(value, "cpu" if host else self.device)
            case {"tensor": array} | {"parameter": array}:
                if not devices.is_array(array := self.decode(array)):
                    raise ValueError("its header has a tensor without an array")
                value = Tensor(devices.asarray(array, self.device))
                value = Parameter(value, False) if "parameter" in item else value
                value.requires_grad, value.grad = item["requires_grad"], self.decode(item["grad"])
            case {"class": _, "state": state}:
                value = self.seen[number] = self._blank(self._class(item), item)
                set_state(value, {key: self.decode(entry) for key, entry in state.items()})
            case {"class": _, "member": member}:
                value = vars(self._class(item))["_member_map_"][member]
            case {"generator": state}:
                value = np.random.default_rng(0)
                value.bit_generator.state = state
            case {"function": name}:
                if (value := names.find_function(name, self.homes)) is None:
                    raise ValueError(f"it names the function {name}, which is unknown or barred")
            case _:
                (tag,) = set(item) - {"id"}
                value = _PLAIN[tag][2](*map(self.decode, item[tag]))
        return value

    def _class(self, item: dict[str, Json]) -> type:
        """The class that an entry names. Two names in one file must not lead to the same class."""
        key = item["class"], item.get("variant")
        if key not in self.classes:
            try:
                cls, changed = names.find_class(*key), False
            except ValueError:
                if key[1] is None or (sole := names.sole_class(key[0])) is None:
                    raise
                cls, changed = sole, True
            if twins := [name for (name, _), known in self.classes.items() if known is cls]:
                raise ValueError(
                    f"it holds both a {twins[0]} and a {key[0]}: define or import both classes"
                )
            if changed:
                message = f"{key[0]} was saved with other constants: its present ones now apply"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            self.classes[key] = cls
        return self.classes[key]

    def _blank(self, cls: Any, item: dict[str, Json]) -> object:
        """An instance of `cls` with no attributes yet."""
        if issubclass(cls, Saveable):
            self.homes.add(cls.__module__)
        if "value" in item:
            value = self.decode(item["value"])
            return (tuple if type(value) is tuple else float).__new__(cls, value)
        return blank(cls)


def _view(array: HostArray, shape: list[int], offset: int, strides: list[int]) -> HostArray:
    """Rebuild a view from its position in the memory of `array`, in bytes."""
    memory = array.ravel("K").view(np.uint8)
    view: HostArray = np.ndarray(shape, array.dtype, memory, offset, strides)
    if view.size > array.size:
        raise ValueError(f"a view claims shape {shape}, more than the file holds")
    return view
