"""A value as a fixed *form* and its varying *leaves*: the arrays, and perhaps the numbers.

Two calls whose arguments have equal forms do the same work, on other leaves.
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

Form: TypeAlias = tuple[Any, ...]
_CONSTANT_TYPES = NUMBER_TYPES | {bool, str, bytes, type(None), np.bool, np.float16}


class Same:
    """An object that is part of a form: no other will do in its place."""

    __slots__ = ("value",)

    def __init__(self, value: object):
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and self.value is other.value


def form_of(value: Any, leaves: list[Any], numbers: bool, kept: Container[int] = ()) -> Form:
    """The form of `value`, whose leaves are appended. An object whose id is `kept` stays as is."""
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
        inner = form_of(value._array, leaves, numbers)
        return "tensor", inner, value._is_scalar, bool(value._severed_at)
    if kind is list or isinstance(value, tuple):
        return "items", kind, *[form_of(item, leaves, numbers, kept) for item in value]
    if kind is dict:
        return "dict", tuple(value), form_of(list(value.values()), leaves, numbers, kept)
    if dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"):
        return "dataclass", kind, form_of(dict(vars(value)), leaves, numbers, kept)
    if isinstance(value, kinds.StandIn):
        raise Unreplayable("it is given a batched array", lasting=False)
    if devices.device_of(value) == "gpu" and devices.is_array(value):
        leaves.append(value)
        return "leaf", value.shape, value.dtype, kind, kinds.concrete(value).strides
    return "same", Same(value)


def built(form: Form, leaves: Iterator[Any]) -> Any:
    """A new value of that form, which takes its leaves from an iterator."""
    tag = form[0]
    if tag == "leaf":
        return next(leaves)
    if tag == "tensor":
        result = (Scalar if form[2] else Tensor)(built(form[1], leaves))
        result._severed_at = next(clock) if form[3] else 0
        return result
    if tag == "items":
        items = [built(item, leaves) for item in form[2:]]
        return form[1]._make(items) if hasattr(form[1], "_make") else form[1](items)
    if tag == "dict":
        return dict(zip(form[1], built(form[2], leaves), strict=True))
    if tag == "dataclass":
        instance = object.__new__(form[1])
        vars(instance).update(built(form[2], leaves))
        return instance
    if tag == "node":
        return Leaf(form[1].value)
    return form[1].value if tag == "same" else form[1]


def objects_in(form: object) -> Iterator[object]:
    """The objects that are part of a form, and the classes of its containers."""
    if type(form) is Same:
        yield form.value
    elif type(form) is tuple:
        if form[:1] in (("dataclass",), ("items",)):
            yield form[1]
        for part in form:
            yield from objects_in(part)
