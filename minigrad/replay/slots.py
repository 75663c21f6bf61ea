"""Slots, the places where a program keeps values, and reading many of them quickly."""

import collections
import functools
import itertools
import operator
import types
from typing import Any, NamedTuple, TypeAlias

MISSING = object()
SlotName: TypeAlias = tuple[int, object]
_SEQUENCES = (list, collections.deque)


class Slot(NamedTuple):
    """An item of a dict or list, a member of a class, or an attribute of anything else.

    `kind` is "item", "index", "member" or "attribute".
    """

    kind: str
    holder: Any
    key: Any

    @property
    def name(self) -> SlotName:
        return id(self.holder), self.key

    def get(self) -> Any:
        kind, holder, key = self
        if kind == "index":
            return holder[key] if key < len(holder) else MISSING
        if kind == "attribute":
            return getattr(holder, key, MISSING)
        return dict.get(holder, key, MISSING) if kind == "item" else vars(holder).get(key, MISSING)

    def put(self, value: object) -> None:
        kind, holder, key = self
        if kind in ("item", "index"):
            operator.delitem(holder, key) if value is MISSING else holder.__setitem__(key, value)
        elif value is MISSING:
            delattr(holder, key)
        elif isinstance(holder, functools.partial):
            holder.__setstate__((holder.func, value, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
        else:
            (type if kind == "member" else object).__setattr__(holder, key, value)


class Watch:
    """Some slots, and the containers whose keys or lengths must stay as they were."""

    def __init__(self) -> None:
        # A list of holders and a list of keys for each kind of slot, so that `read` has no loop.
        self._by_kind: dict[str, tuple[list[Any], list[Any]]] = {
            kind: ([], []) for kind in ("item", "index", "member", "attribute")
        }
        self._members: list[types.MappingProxyType[str, object]] = []
        self._containers: list[Any] = []  # dicts, sequences, sets and classes
        self._views: list[Any] = []  # the same, with `vars` of each class
        self._contents: list[Any] = []
        self._sizes: list[int] = []
        self._keyed: list[Any] = []  # those whose keys and their order matter
        self._keys: list[object] = []

    def add(self, slot: Slot) -> None:
        holders, keys = self._by_kind[slot.kind]
        holders.append(slot.holder)
        keys.append(slot.key)
        if slot.kind == "member":
            self._members.append(vars(slot.holder))

    def add_container(self, container: Any) -> None:
        view = vars(container) if isinstance(container, type) else container
        self._containers.append(container)
        self._views.append(view)
        self._contents.append(dict(view) if hasattr(view, "keys") else list(view))
        self._sizes.append(len(view))
        if isinstance(container, dict | set):
            self._keyed.append(container)
            self._keys += container

    @property
    def slots(self) -> list[Slot]:
        return [
            Slot(kind, holder, key)
            for kind, (holders, keys) in self._by_kind.items()
            for holder, key in zip(holders, keys, strict=True)
        ]

    def read(self) -> list[Any] | None:
        """What each slot holds now, or None if a container has other keys or another length."""
        if list(map(len, self._views)) != self._sizes or any(
            map(operator.is_not, itertools.chain.from_iterable(self._keyed), self._keys)
        ):
            return None
        missing, ways = itertools.repeat(MISSING), self._by_kind
        return [
            *map(dict.get, *ways["item"], missing),
            *map(operator.getitem, *ways["index"]),
            *map(types.MappingProxyType.get, self._members, ways["member"][1], missing),
            *map(getattr, *ways["attribute"], missing),
        ]

    def resized(self) -> list[object]:
        """The containers that have grown or shrunk."""
        triples = zip(self._containers, self._views, self._sizes, strict=True)
        return [container for container, view, size in triples if len(view) != size]

    def restore(self, values: list[Any]) -> None:
        """Put back what `read` gave when the containers were added. It can safely be repeated."""
        for container, contents in zip(self._containers, self._contents, strict=True):
            if isinstance(container, type):
                for name in vars(container).keys() - contents.keys():
                    delattr(container, name)
            elif len(container) != len(contents) or (
                not isinstance(container, _SEQUENCES)
                and any(map(operator.is_not, container, contents))
            ):
                container.clear()
                (container.extend if isinstance(container, _SEQUENCES) else container.update)(
                    contents
                )
        for slot, old in zip(self.slots, values, strict=True):
            if slot.get() is not old:
                slot.put(old)
