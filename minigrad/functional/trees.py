"""Trees (JAX's pytrees): lists, tuples, dicts and dataclasses, nested to any depth.

Anything else is a *leaf*, usually an array. None is a tree with no leaves. The containers, without
their leaves, are the tree's *structure*.
"""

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
    """Return a tree of the same structure, with each leaf replaced by `function(leaf, ...)`.

    The further arguments are the matching parts of `others`, which must have that structure too.
    """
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
    """Return the fields of a dataclass that its constructor takes, by name."""
    return {f.name: getattr(record, f.name) for f in dataclasses.fields(record) if f.init}


def _replaced(record: Tree, values: dict[str, Tree]) -> Tree:
    """Copy a dataclass with new field values, or return it as it is if no leaf has changed.

    The constructor is not run, since its checks are meant for values and not for their gradients.
    """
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
    """Return the children of a container, by key or position. Return None for a leaf."""
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    return tree if isinstance(tree, dict) else fields(tree) if is_record(tree) else None


def leaves(tree: Tree) -> list[Any]:
    """Return the leaves of a tree as a list, depth first."""
    if isinstance(tree, _ARRAYS) or (parts := branches(tree)) is None:
        return [] if tree is None else [tree]
    return [leaf for part in parts.values() for leaf in leaves(part)]


def with_leaves(tree: Tree, values: Iterable[object]) -> Tree:
    """Return a tree of the same structure whose leaves are `values`, in the order of `leaves`."""
    remaining = iter(values)
    return map_leaves(lambda leaf: next(remaining), tree)


def flatten(tree: Tree) -> tuple[Array, Callable[[Array], Tree]]:
    """Return all the numbers of a tree as one vector, and a function that undoes this.

    Both directions can be differentiated. `unflatten(vector)` restores the tree structure, and each
    leaf's shape and float dtype. Integers become float64.

        >>> vector, unflatten = flatten({"w": np.eye(2), "b": 3.0})
        >>> unflatten(2 * vector)["w"].tolist()
        [[2.0, 0.0], [0.0, 2.0]]
    """
    given = leaves(tree)
    device = next((devices.device_of(raw(x)) for x in given if devices.is_array(raw(x))), "cpu")
    parts = [x if devices.is_array(raw(x)) else devices.asarray(x, device) for x in given]
    if wrong := [x for x, part in zip(given, parts, strict=True) if part.dtype.kind not in "biuf"]:
        raise TypeError(f"flatten takes a tree of real numbers and arrays, not {wrong[0]!r}")
    specs = [(x.shape, x.dtype if x.dtype.kind == "f" else np.dtype(float)) for x in parts]
    edges = [0, *itertools.accumulate(math.prod(shape) for shape, _ in specs)]

    def unflatten(vector: Array) -> Tree:
        if np.shape(vector) != (edges[-1],):
            raise ValueError(f"expected a vector of {edges[-1]} numbers, got {np.shape(vector)}")
        pieces = zip(itertools.pairwise(edges), specs, strict=True)
        return with_leaves(
            tree, [vector[a:b].reshape(shape).astype(dtype) for (a, b), (shape, dtype) in pieces]
        )

    flat = [x.ravel().astype(spec[1], copy=False) for x, spec in zip(parts, specs, strict=True)]
    return np.concatenate(flat or [np.zeros(0)]), unflatten
