"""Trees: lists, tuples, dicts and dataclasses, nested to any depth, with arrays at the leaves."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import Tensor, raw

Tree: TypeAlias = Any
_ARRAYS = (np.ndarray, Tensor)  # the usual leaves, which are looked for first


def map_leaves(function: Callable[..., object], tree: Tree, *others: Tree) -> Tree:
    """A tree of the same form, holding `function` of each leaf and its counterparts in `others`."""
    if isinstance(tree, _ARRAYS):
        return function(tree, *others)
    if tree is None:
        return None
    if isinstance(tree, dict):
        if not all(isinstance(other, dict) and other.keys() == tree.keys() for other in others):
            raise ValueError(f"expected a dict with the keys {list(tree)}")
        return {key: map_leaves(function, tree[key], *[o[key] for o in others]) for key in tree}
    if isinstance(tree, list | tuple):
        if not all(hasattr(other, "__len__") and len(other) == len(tree) for other in others):
            raise ValueError(f"expected a list or tuple of {len(tree)} items")
        items = [map_leaves(function, *parts) for parts in zip(tree, *others, strict=True)]
        return getattr(tree, "_make", type(tree))(items)  # a named tuple has `_make`
    if is_record(tree):
        if not all(type(other) is type(tree) for other in others):
            raise ValueError(f"expected a {type(tree).__name__}")
        return _replaced(tree, map_leaves(function, *map(fields, (tree, *others))))
    return function(tree, *others)


def is_record(value: object) -> bool:
    """Whether `value` is an instance of a dataclass."""
    return hasattr(type(value), "__dataclass_fields__")


def fields(record: Tree) -> dict[str, Tree]:
    return {f.name: getattr(record, f.name) for f in dataclasses.fields(record) if f.init}


def _replaced(record: Tree, values: dict[str, Tree]) -> Tree:
    """A copy with other values. The constructor is not run: its checks are not for gradients."""
    if list(map(id, leaves(values))) == list(map(id, leaves(record))):
        return record
    computed = [f.name for f in dataclasses.fields(record)] + list(getattr(record, "__dict__", ()))
    if stale := sorted(set(computed) - set(values)):
        raise TypeError(
            f"{type(record).__name__} has attributes that would not follow its fields, {stale}: "
            "make each a property, or an argument of the constructor"
        )
    result = copy.copy(record)
    for name, value in values.items():
        object.__setattr__(result, name, value)  # it may be frozen
    return result


def branches(tree: Tree) -> dict[Any, Tree] | None:
    """What a container holds, by key or position. A leaf gives None."""
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    return tree if isinstance(tree, dict) else fields(tree) if is_record(tree) else None


def leaves(tree: Tree) -> list[Any]:
    if isinstance(tree, _ARRAYS) or (parts := branches(tree)) is None:
        return [] if tree is None else [tree]
    return [leaf for part in parts.values() for leaf in leaves(part)]


def with_leaves(tree: Tree, values: Iterable[object]) -> Tree:
    """A tree of the same form that holds `values`, in the order of `leaves`."""
    remaining = iter(values)
    return map_leaves(lambda leaf: next(remaining), tree)


def flatten(tree: Tree) -> tuple[Array, Callable[[Array], Tree]]:
    """All the numbers of a tree as one vector, and the function that makes a tree of such a vector.

    Both ways can be differentiated. A leaf gets its float type back; integers count as float64.

        >>> vector, unflatten = flatten({"w": np.eye(2), "b": 3.0})
        >>> unflatten(2 * vector)["w"].tolist()
        [[2.0, 0.0], [0.0, 2.0]]
    """
    given = leaves(tree)
    device = next((devices.device_of(raw(x)) for x in given if devices.is_array(raw(x))), "cpu")
    parts = [x if devices.is_array(raw(x)) else devices.asarray(x, device) for x in given]
    if wrong := [x for x, part in zip(given, parts, strict=True) if part.dtype.kind not in "biuf"]:
        raise TypeError(f"flatten takes a tree of real numbers and arrays, not {wrong[0]!r}")
    forms = [(x.shape, x.dtype if x.dtype.kind == "f" else np.dtype(float)) for x in parts]
    edges = [0, *itertools.accumulate(math.prod(shape) for shape, _ in forms)]

    def unflatten(vector: Array) -> Tree:
        if np.shape(vector) != (edges[-1],):
            raise ValueError(f"expected a vector of {edges[-1]} numbers, got {np.shape(vector)}")
        pieces = zip(itertools.pairwise(edges), forms, strict=True)
        return with_leaves(
            tree, [vector[a:b].reshape(shape).astype(dtype) for (a, b), (shape, dtype) in pieces]
        )

    flat = [x.ravel().astype(form[1], copy=False) for x, form in zip(parts, forms, strict=True)]
    return np.concatenate(flat or [np.zeros(0)]), unflatten
