"""A tracked value becomes a constant only on purpose: by `.item()`, `.tolist()`, `.numpy()`,
`.detach()` or `no_grad`. Every other way out of a live graph is an error.
"""

import copy
import inspect
import itertools
import traceback
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import HostArray
from minigrad.arrays.types import Arguments
from minigrad.core import Leaf, Node, Scalar, Tensor, clock, implements, is_recording, raw
from minigrad.guards.callers import compiled_call, library_call
from minigrad.guards.views import View


def is_live(x: Tensor) -> bool:
    """Whether a backward pass from what is computed now could still reach a leaf through `x`."""
    return x.node is not None and is_recording.get() and reaches_a_leaf(x.node)


def reaches_a_leaf(start: Node) -> bool:
    stack, seen = [start], {start}
    while stack:
        node = stack.pop()
        if isinstance(node, Leaf):
            return True
        stack += set(node.parents.values()) - seen
        seen.update(node.parents.values())
    return False


def _lost_gradient(call: str, way_out: str) -> TypeError:
    return TypeError(
        f"{call} takes a tracked tensor's bare values, which would lose its gradient. {way_out}. "
        "If no gradient is needed, take the values with .numpy()"
    )


@implements(float)
def as_float(x: Tensor) -> float:
    if is_live(x):  # `math.exp(x)` and `array[0] = x` call this too, and look just the same
        if call := library_call():
            raise _lost_gradient(*call)
        raise TypeError(
            "float() would lose this tensor's gradient. Use .item() to read the value on purpose. "
            "Otherwise compute with NumPy's functions (np.exp, not math.exp), and collect values "
            "with np.stack or in np.zeros(shape, like=x)"
        )
    return float(x.item())


def _asked_by_a_sparse_product() -> bool:
    """SciPy hands `sparse @ x` over to x only if x converts to a 0-d array of objects. It asks just
    as `np.asarray(x)` does, so nothing but the caller tells the two apart."""
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 8)
    return any(
        frame.f_code.co_name == "__matmul__"
        and frame.f_globals["__name__"].startswith("scipy.sparse")
        for frame, _ in callers
    )


@implements(np.ndarray.__array__)
def as_array(x: Tensor, dtype: DTypeLike | None, copy: bool | None) -> HostArray:
    if is_live(x):
        if _asked_by_a_sparse_product():
            return np.empty((), object)
        raise _lost_gradient(*(library_call() or compiled_call()))
    if x.device == "gpu":
        raise TypeError("this tensor is on the gpu: use .numpy() to copy it to the host")
    array = np.asarray(raw(x), dtype=dtype, copy=copy)
    if array is raw(x):  # a write through it would not be seen
        array = array.view()
        array.flags.writeable = False
    return array


@implements(copy.copy)
def duplicate(x: Tensor) -> Tensor:
    """The copy of a result stays in the graph. That of a leaf is a leaf, as in a cloned module."""
    if not x.is_leaf:
        return x.copy()
    twin = Tensor.__new__(Scalar if x._is_scalar else _public_class(x))
    Tensor.__init__(twin, raw(x).copy())
    twin.requires_grad, twin._severed_at = x.requires_grad, x._severed_at
    return twin


@implements(object.__reduce__)
def recipe(x: Tensor) -> tuple[Any, ...]:
    if not x.is_leaf:
        raise RuntimeError("a graph cannot be pickled: use .detach() first")
    return _public_class(x), (raw(x),), (None, {"requires_grad": x.requires_grad})


def _public_class(x: Tensor) -> type[Tensor]:
    return Tensor if isinstance(x, View | Scalar) else type(x)


# A gradient that was taken without `create_graph` depends on the leaves, but has no graph to say
# how. It is *severed*, and so is whatever is computed from it. `_severed_at` says since when.


class Severed(Node):
    """The node of a severed value that has met a tracked one. No backward pass may reach it."""

    __slots__ = ()

    def __init__(self, time: int):
        self.parents, self.time = {}, time


def severed(gradients: dict[Node, Tensor], create_graph: bool) -> dict[Node, Tensor]:
    if not create_graph and is_recording.get():  # under `no_grad`, the cut is deliberate
        for gradient in gradients.values():
            gradient._severed_at = next(clock)
    return gradients


def pass_on_severance(args: Iterable[object], result: Tensor) -> None:
    for arg in args:
        if isinstance(arg, Tensor) and arg._severed_at > result._severed_at and is_recording.get():
            result._severed_at = arg._severed_at if result.dtype.kind in "fc" else 0


def mark_severed_arguments(args: Arguments, parents: dict[int, Node]) -> None:
    for position, arg in enumerate(args):
        if isinstance(arg, Tensor) and arg._severed_at and position not in parents:
            parents[position] = Severed(arg._severed_at)


def check_whole(nodes: Iterable[Node]) -> None:
    """Raise if part of the graph behind a backward pass is missing."""
    for node in nodes:
        if not node.parents and type(node) is not Leaf:
            if type(node) is Severed:
                raise RuntimeError(
                    "this depends on a gradient that was taken without create_graph=True: pass "
                    "that to differentiate through it, or .detach() it to hold it constant"
                )
            raise RuntimeError(
                "this graph was freed by an earlier backward pass: pass retain_graph=True to that "
                "pass, or .detach() values that are carried from one step to the next"
            )
