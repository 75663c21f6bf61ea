"""Trees: lists, tuples and dicts, nested to any depth, with arrays at the leaves."""

from collections.abc import Callable, Iterable
from typing import Any


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of the same form, holding `function` of each leaf and its counterparts in `others`."""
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
    return function(tree, *others)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    """A tree of the same form that holds `values`, in the order of `leaves`."""
    remaining = iter(values)
    return map_leaves(lambda leaf: next(remaining), tree)
