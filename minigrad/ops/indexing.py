"""Reading parts of a tensor, and its transpose: adding parts into an array of zeros."""

import operator
from typing import Any, Self

import numpy as np

from minigrad import backend, safety
from minigrad.backend import Array
from minigrad.dispatch import implements
from minigrad.engine import Patch, Tensor, primitive, raw

_BASIC = (int, slice, np.integer, type(None), type(Ellipsis))


def plain_index(index: Any) -> tuple[Any, ...]:
    """An index as a tuple that holds no tensor, and no array or list that could change later."""
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(
        list(part) if isinstance(part, list) else safety.frozen(raw(part)) for part in parts
    )


@primitive(selects=True)
def index(a: Array, where: tuple[Any, ...]) -> Array:
    return a[where]


@implements(operator.getitem)
def getitem(x: Tensor, where: Any) -> Array:
    """`x[where]`, for any index. An entry that is read twice gets both gradients."""
    return index(x, (where,) if type(where) is int else plain_index(where))


class IndexPatch(Patch):
    """The gradient of `a[where]`: `values` at that place in an array of `shape`."""

    def __init__(self, shape: tuple[int, ...], where: tuple[Any, ...], values: Array):
        self.shape, self.where, self.values = shape, where, values

    @classmethod
    def assemble(cls, patches: list[Self]) -> Array:
        return scatter(patches[0].shape, [p.where for p in patches], *[p.values for p in patches])


index.vjp(lambda g, out, a, where: IndexPatch(a.shape, where, g))


@primitive
def scatter(shape: tuple[int, ...], places: list[tuple[Any, ...]], *pieces: Array) -> Array:
    """Zeros of `shape`, with each piece added at its place."""
    module = backend.array_module(backend.device_of(pieces[0]))
    total = module.zeros(shape, pieces[0].dtype)
    for where, piece in zip(places, pieces, strict=True):
        if all(isinstance(part, _BASIC) for part in where):
            total[where] += piece
        else:  # `+=` would count a repeated index only once
            module.add.at(total, where, piece)
    return total


@scatter.vjps
def _(g: Array, out: Array, wanted: Any, shape: Any, places: Any, *pieces: Array) -> Any:
    return {position: g[places[position - 2]] for position in wanted}
