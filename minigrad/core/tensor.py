"""The tensor, and the graph that records how it was computed."""

import itertools
import weakref
from typing import TYPE_CHECKING, Any, ClassVar, overload

from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import devices
from minigrad.arrays.reading import Readable
from minigrad.arrays.types import Arguments, Array, Keywords
from minigrad.core import dispatch, hooks

if TYPE_CHECKING:
    from minigrad.core.primitive import Primitive

clock = itertools.count(1)


class Node:
    """One recorded call, `out = op(*args, **kwargs)`, on raw arrays.

    `parents` maps the position of each tracked argument to the node that made it. Nodes point only
    at older nodes and never at tensors, so a graph has no cycles.
    """

    __slots__ = ("__weakref__", "args", "kwargs", "op", "out", "parents", "time")

    def __init__(
        self,
        op: "Primitive",
        args: Arguments,
        kwargs: Keywords,
        out: Array,
        parents: dict[int, "Node"],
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


class Tensor(Readable):
    """An array whose computations can be differentiated. Make one with `minigrad.tensor`.

    `Tensor(array)` wraps an array without copying it. `node` is the tensor's place in the graph, or
    None if it is not tracked. `backward` fills in `grad` on the leaves.
    """

    __slots__ = ("__weakref__", "_array", "_severed_at", "_version", "grad", "node")
    # The base class has the operators, the methods and NumPy's protocols. They all call this.
    _apply = dispatch.call

    def __init__(self, data: Array, node: Node | None = None):
        self._array, self.node = data, node
        self.grad: Tensor | None = None
        self._version = 0  # counts tracked writes, for the views of guards/views.py
        self._severed_at = 0  # when a gradient was cut from its graph: see guards/leaks.py

    @property
    def data(self) -> Array:
        """The raw array."""
        hooks.on_lend(self._array)
        return self._array

    @data.setter
    def data(self, array: Array) -> None:
        if not isinstance(array, Tensor):
            hooks.on_lend(array)  # its owner may go on writing into it
        self._array = raw(array)

    def edit(self) -> Array:
        """The raw array, to be changed at once. A graph that holds the old values will object.

        Do not keep the array for a later write: that one would go unnoticed.
        """
        hooks.on_write(self._array)
        return self._array

    @property
    def requires_grad(self) -> bool:
        return self.node is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if not self.is_leaf:
            raise RuntimeError("only a leaf can change requires_grad: use .detach() first")
        if wanted and self.dtype.kind != "f":
            raise TypeError(f"a gradient needs real floats, not {self.dtype}: pass dtype=float")
        self.node = (self.node or Leaf(self)) if wanted else None

    @property
    def is_leaf(self) -> bool:
        """Whether the tensor was made directly, not computed from tracked ones."""
        return self.node is None or type(self.node) is Leaf

    def detach(self) -> "Tensor":
        """The same values as a constant, sharing memory until either gets a tracked write."""
        hooks.on_share(self._array)
        return Tensor(self._array)

    def backward(
        self,
        gradient: ArrayLike | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
    ) -> None:
        """Add the derivative of this scalar to `.grad` of every leaf that it depends on.

        For a tensor with several entries, `gradient` says how to weight them. The graph is freed
        unless `retain_graph`. With `create_graph` the gradients are differentiable themselves.

        A float16 `.grad` becomes float32 when a second call adds to it, so that the sum can grow.
        """
        from minigrad.core.backward import backward  # which is built on this class

        backward(self, gradient, retain_graph, create_graph)


class Scalar(Tensor):
    """A 0-d result, such as a sum. Like a NumPy scalar it has no views, and `+=` replaces it."""

    __slots__ = ()
    _is_scalar = True


def tensor(
    values: ArrayLike,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A new tensor holding a copy of `values`. Without `dtype`, NumPy's rules choose it."""
    if isinstance(values, Tensor) and values.requires_grad:
        raise TypeError("tensor() would lose the gradient: use .to(), .astype() or .detach()")
    array = devices.asarray(raw(values), device, dtype)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"a tensor holds real numbers or booleans, not {array.dtype}")
    result = Tensor(array.copy())
    result.requires_grad = requires_grad
    return result


@overload
def raw(value: Array) -> Array: ...
@overload
def raw(value: object) -> Any: ...
def raw(value: object) -> Any:
    """The array inside a tensor, to be read and not written. Anything else is returned as it is."""
    return value._array if isinstance(value, Tensor) else value
