"""The graph: a record of each call that a tracked value went through."""

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from minigrad.arrays.types import Arguments, Array, Keywords

if TYPE_CHECKING:
    from minigrad.core.primitive import Primitive
    from minigrad.core.tensor import Tensor

clock = itertools.count(1)

# A context variable, so that one thread's `no_grad` does not switch off another's gradients.
is_recording: ContextVar[bool] = ContextVar("is_recording", default=True)


@contextmanager
def recording(enabled: bool) -> Iterator[None]:
    """Switch the recording of the graph on or off inside a `with` block."""
    token = is_recording.set(enabled)
    try:
        yield
    finally:
        is_recording.reset(token)


@contextmanager
def no_grad() -> Iterator[None]:
    """Compute without recording a graph. Use it as `with no_grad():` or as `@no_grad()`."""
    with recording(False):
        yield


class Node:
    """One recorded call, `out = op(*args, **kwargs)`, on raw arrays.

    `parents` maps the position of each tracked argument to the node that made it. Nodes point only
    at older nodes and never at tensors, so a graph has no cycles.
    """

    __slots__ = ("__weakref__", "args", "kwargs", "op", "out", "parents", "time")

    def __init__(
        self, op: "Primitive", args: Arguments, kwargs: Keywords, out: Array, parents: "Parents"
    ):
        self.op, self.args, self.kwargs = op, args, kwargs
        self.out, self.parents = out, parents
        self.time = next(clock)

    def free(self) -> None:
        """Let go of the saved arrays. A node with no parents that is no leaf has been freed."""
        del self.op, self.args, self.kwargs, self.out
        self.parents = {}


class Leaf(Node):
    """Where a graph begins: the node of a tensor that was made with `requires_grad=True`."""

    __slots__ = ("tensor",)
    alive: ClassVar = weakref.WeakValueDictionary[int, "Tensor"]()  # for `minigrad.numpy.zeros`

    def __init__(self, tensor: "Tensor"):
        self.tensor, self.parents, self.time = weakref.ref(tensor), {}, next(clock)
        self.alive[self.time] = tensor


Parents: TypeAlias = dict[int, Node]
Graph: TypeAlias = dict[Node, Parents]  # oldest first, each with the parents that need a gradient
Gradients: TypeAlias = Any  # a sequence or dict that has a gradient, or None, at some positions
Step: TypeAlias = Callable[[Node, Array, Parents], Gradients]  # the chain rule at one node
Pass: TypeAlias = Callable[[Graph, Array, Collection[Node], bool, Step], dict[Node, Array]]


def ancestors(node: Node, since: int = 0) -> list[Node]:
    """`node` and all that it depends on, oldest first. It stops at nodes older than `since`."""
    seen, found = {node}, [node]
    for child in found:  # which grows meanwhile. Recursion could not go as deep as a graph can
        if child.time >= since:
            for parent in child.parents.values():
                if parent not in seen:
                    seen.add(parent)
                    found.append(parent)
    return sorted(found, key=attrgetter("time"))
