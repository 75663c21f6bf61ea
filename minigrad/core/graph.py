"""The computation graph: one node for each op that was called on a tracked tensor."""

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from minigrad.arrays.types import Arguments, Array, Keywords

if TYPE_CHECKING:  # for annotations only: both files import this one
    from minigrad.core.primitive import Primitive
    from minigrad.core.tensor import Tensor

# Stamps each node as it is made. Sorting by that time is a topological sort of the graph.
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
    """One recorded call, `out = op(*args, **kwargs)`, where `args` and `out` hold raw arrays.

    `parents` maps the position of each tracked argument to the node that computed it. A node refers
    only to older nodes and keeps no tensor alive. So there are no reference cycles, and Python
    frees a graph as soon as its output is dropped.
    """

    __slots__ = ("__weakref__", "args", "kwargs", "op", "out", "parents", "time")

    def __init__(
        self, op: "Primitive", args: Arguments, kwargs: Keywords, out: Array, parents: "Parents"
    ):
        self.op, self.args, self.kwargs = op, args, kwargs
        self.out, self.parents = out, parents
        self.time = next(clock)

    def free(self) -> None:
        """Release the saved arrays. Any node without parents, other than a `Leaf`, was freed."""
        del self.op, self.args, self.kwargs, self.out
        self.parents = {}


class Leaf(Node):
    """An input of the graph: the node of a tensor that was made with `requires_grad=True`.

    `tensor` is a weak reference to that tensor, whose `.grad` the backward pass fills in.
    """

    __slots__ = ("tensor",)
    # All leaf tensors that exist, by time. `minigrad.numpy.zeros` asks whether there are any.
    alive: ClassVar = weakref.WeakValueDictionary[int, "Tensor"]()

    def __init__(self, tensor: "Tensor"):
        self.tensor, self.parents, self.time = weakref.ref(tensor), {}, next(clock)
        self.alive[self.time] = tensor


Parents: TypeAlias = dict[int, Node]  # an argument's position -> the node that computed it
Graph: TypeAlias = dict[Node, Parents]  # node -> its parents that need a gradient; oldest first
Gradients: TypeAlias = Any  # a sequence or dict: an argument's position -> its gradient, or None
# The signature of `chain_rule`.
ChainRule: TypeAlias = Callable[[Node, Array, Parents], Gradients]
# The signature of `backward_pass`.
Pass: TypeAlias = Callable[[Graph, Array, Collection[Node], bool, ChainRule], dict[Node, Array]]


def ancestors(node: Node, since: int = 0) -> list[Node]:
    """Return `node` and all the nodes that it depends on, oldest first.

    A node older than the time `since` is included, but its parents are not visited.
    """
    seen, found = {node}, [node]
    # Breadth-first: the loop also visits what it appends. Recursion would fail on a deep graph.
    for child in found:
        if child.time >= since:
            for parent in child.parents.values():
                if parent not in seen:
                    seen.add(parent)
                    found.append(parent)
    return sorted(found, key=attrgetter("time"))
