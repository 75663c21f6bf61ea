"""Flatten a nested value into its leaves and its tree structure, and rebuild it from them.

The *leaves* are the arrays and, if asked, the numbers. The *structure* is all the rest: the
containers, the constants, and each leaf's shape, dtype and strides. It is the cache key of a
recording: two calls whose arguments have equal structures do the same work on different leaves.
"""

import dataclasses
from collections.abc import Container, Iterator
from typing import Any, TypeAlias

import numpy as np

from minigrad.arrays import devices, kinds
from minigrad.core import Leaf, Scalar, Tensor, clock
from minigrad.guards.leaks import reaches_a_leaf
from minigrad.guards.views import View
from minigrad.replay.numbers import NUMBER_TYPES, TracedNumber
from minigrad.replay.program import Unreplayable
from minigrad.replay.traced import Traced

Structure: TypeAlias = tuple[Any, ...]  # a tag, such as "leaf" or "dict", and then its details
_CONSTANT_TYPES = NUMBER_TYPES | {bool, str, bytes, type(None), np.bool, np.float16}


class Same:
    """Wraps an object in a tree structure so that it is compared by identity."""

    __slots__ = ("value",)

    def __init__(self, value: object):
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and self.value is other.value


def structure_of(
    value: Any, leaves: list[Any], numbers: bool, kept: Container[int] = ()
) -> Structure:
    """Return the tree structure of `value`, and append its leaves to `leaves`.

    With `numbers`, ints and floats are leaves too; otherwise they are constants. A tensor or
    container whose id is in `kept` is not taken apart, but compared by identity.
    """
    kind = type(value)
    if kind is TracedNumber or (numbers and kind in NUMBER_TYPES):
        leaves.append(value)
        return "leaf", value.__class__
    if kind in _CONSTANT_TYPES:
        return "constant", value, kind, value == 0 and repr(value)  # 0.0 equals −0.0
    if kind is np.ndarray or kind is Traced:
        leaves.append(value)
        library = type(value.plain()) if kind is Traced else kind
        return "leaf", value.shape, value.dtype, library, value.strides
    if kind is Leaf:  # each `requires_grad = True` makes a new one
        return "node", Same(value.tensor())
    if id(value) in kept:
        return "same", Same(value)
    if kind in (Tensor, Scalar, View) and type(node := value.node) is not Leaf:
        if node is not None and reaches_a_leaf(node):
            raise Unreplayable("a tensor with a live graph goes in or out", lasting=False)
        inner = structure_of(value._array, leaves, numbers)
        return "tensor", inner, value._is_scalar, bool(value._cut_at)
    if kind is list or isinstance(value, tuple):
        return "items", kind, *[structure_of(item, leaves, numbers, kept) for item in value]
    if kind is dict:
        return "dict", tuple(value), structure_of(list(value.values()), leaves, numbers, kept)
    if dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"):
        return "dataclass", kind, structure_of(dict(vars(value)), leaves, numbers, kept)
    if isinstance(value, kinds.Tracer):
        raise Unreplayable("it is given a batched array", lasting=False)
    if devices.device_of(value) == "gpu" and devices.is_array(value):
        leaves.append(value)
        return "leaf", value.shape, value.dtype, kind, kinds.concrete(value).strides
    return "same", Same(value)


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    """Build a new value of the given structure from `leaves`: the inverse of `structure_of`."""
    tag = structure[0]
    if tag == "leaf":
        return next(leaves)
    if tag == "tensor":
        result = (Scalar if structure[2] else Tensor)(unflatten(structure[1], leaves))
        result._cut_at = next(clock) if structure[3] else 0
        return result
    if tag == "items":
        items = [unflatten(item, leaves) for item in structure[2:]]
        return structure[1]._make(items) if hasattr(structure[1], "_make") else structure[1](items)
    if tag == "dict":
        return dict(zip(structure[1], unflatten(structure[2], leaves), strict=True))
    if tag == "dataclass":
        instance = object.__new__(structure[1])
        vars(instance).update(unflatten(structure[2], leaves))
        return instance
    if tag == "node":
        return Leaf(structure[1].value)
    return structure[1].value if tag == "same" else structure[1]


def objects_in(structure: object) -> Iterator[object]:
    """Yield the objects that a structure holds by identity, and the classes of its containers."""
    if type(structure) is Same:
        yield structure.value
    elif type(structure) is tuple:
        if structure[:1] in (("dataclass",), ("items",)):
            yield structure[1]
        for part in structure:
            yield from objects_in(part)
