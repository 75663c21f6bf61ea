"""The tensor: an array that remembers how it was computed, and can start a backward pass.

    y = np.tanh(x).sum()    # forward: each call adds a node to the graph (primitive.py)
    y.backward()            # backward: x.grad += ∂y/∂x, by the chain rule (backward.py)

Given a tensor, NumPy hands the call to it, and `Tensor._apply` runs our differentiable version of
that function. Methods such as `x.sum()` and the operators lead to the same versions.

A *raw* array is the NumPy or CuPy array inside a tensor. Calls of `hooks` let the checks in
`guards/` step in, and a first reading can skip them.
"""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias, TypeVar, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, devices
from minigrad.arrays.reading import Readable
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import hooks
from minigrad.core.backward import backward_pass, chain_rule
from minigrad.core.graph import Graph, Leaf, Node, ancestors, is_recording, recording
from minigrad.core.sums import widened

Implementation = TypeVar("Implementation", bound=Function)
Operator: TypeAlias = Callable[["Tensor", object], "Tensor"]

IMPLEMENTATIONS: dict[Function, Function] = {}  # NumPy's function -> ours. Filled by ops/


def implements(*numpy_functions: Function) -> Callable[[Implementation], Implementation]:
    """Decorator: call this function whenever one of `numpy_functions` is given a tensor."""

    def register(function: Implementation) -> Implementation:
        IMPLEMENTATIONS.update(dict.fromkeys(numpy_functions, function))
        return function

    return register


def _operators(ufunc: Function) -> tuple[Operator, Operator]:
    """Return an operator's method and its reflected one: for np.multiply, `x * 2` and `2 * x`."""
    return lambda x, y: IMPLEMENTATIONS[ufunc](x, y), lambda y, x: IMPLEMENTATIONS[ufunc](x, y)


class Tensor(Readable):
    """An array whose computations can be differentiated. Make one with `minigrad.tensor`.

    `Tensor(array)` wraps an array without copying it. `node` is the tensor's place in the
    computation graph. A tensor with a node is called *tracked*; for a constant, `node` is None.
    `backward` fills in `grad` on the *leaves*, the tensors made with `requires_grad=True`.
    """

    __slots__ = ("__weakref__", "_array", "_cut_at", "_version", "grad", "node")
    # NumPy's protocols, the methods and the operators are inherited from arrays/methods.py, and all
    # call `_apply`. The four commonest operators skip it, for speed.
    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)

    def __init__(self, data: Array, node: Node | None = None):
        self._array, self.node = data, node
        self.grad: Tensor | None = None
        self._version = 0  # counts recorded writes, so that views can catch up (guards/views.py)
        self._cut_at = 0  # when it was cut from its graph, or 0 (guards/leaks.py)

    def _apply(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Call our version of a NumPy function. This tensor is among the arguments."""
        if "out" in kwargs or (ours := IMPLEMENTATIONS.get(function)) is None:
            return hooks.on_unknown(self, function, args, kwargs)
        try:
            return ours(*args, **kwargs)
        except TypeError:
            hooks.on_failure(function, args, kwargs)
            raise

    @property
    def data(self) -> Array:
        """The raw array, as a writable alias. Graphs that use it from now on save a copy."""
        hooks.on_access(self._array, "expose")
        return self._array

    @data.setter
    def data(self, array: Array) -> None:
        if not isinstance(array, Tensor):
            hooks.on_access(array, "expose")  # the caller may go on writing into it
        self._array = raw(array)

    def edit(self) -> Array:
        """Return the raw array, for a write that follows at once.

        A backward pass through a graph that saved the old values then raises an error. Do not keep
        the array for a later write, which would go unnoticed.
        """
        hooks.on_access(self._array, "write")
        return self._array

    @property
    def requires_grad(self) -> bool:
        """Whether the tensor is tracked. It can be set only on a leaf or a constant."""
        return self.node is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if not self.is_leaf:
            raise RuntimeError("only a leaf can change requires_grad: use .detach() first")
        if wanted and self.dtype.kind != "f":
            way_out = "its real and imaginary parts" if self.dtype.kind == "c" else "dtype=float"
            raise TypeError(f"a gradient needs real floats, not {self.dtype}: pass {way_out}")
        self.node = (self.node or Leaf(self)) if wanted else None

    @property
    def is_leaf(self) -> bool:
        """Whether the tensor was made directly, not computed from tracked ones."""
        return self.node is None or type(self.node) is Leaf

    def detach(self) -> "Tensor":
        """Return the same values as a constant, through which no gradient flows.

        The two tensors share memory until either gets a write that the graph records.
        """
        hooks.on_access(self._array, "share")
        return Tensor(self._array)

    def backward(
        self,
        gradient: ArrayLike | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
    ) -> None:
        """Add the derivative of this scalar to `.grad` of every leaf that it depends on.

        For a tensor y with several entries, pass a `gradient` of y's shape: the derivative is then
        that of Σ gradient·y. The graph is freed unless `retain_graph`, which defaults to
        `create_graph`. With `create_graph` the gradients can be differentiated in turn.

        A float16 `.grad` becomes float32 when a second call adds to it, so that the sum can grow.
        """
        # Every node that this tensor depends on, oldest first, with the nodes of its arguments.
        graph = {node: node.parents for node in ancestors(self.node)} if self.node else {}
        leaves = {node for node in graph if type(node) is Leaf}
        found = differentiate(self, graph, leaves, gradient, retain_graph, create_graph)
        # With `create_graph`, the addition to `.grad` is recorded too, even under `no_grad`.
        with recording(create_graph or is_recording.get()):
            for node, g in found.items():
                if isinstance(node, Leaf) and (leaf := node.tensor()) is not None:
                    # `widened` turns float16 into float32, and changes nothing else.
                    leaf.grad = g if leaf.grad is None else cast(Tensor, widened(leaf.grad)) + g


class Scalar(Tensor):
    """A 0-d result, such as a sum. Like a NumPy scalar it has no views, and `+=` replaces it."""

    __slots__ = ()
    _is_scalar = True


@overload
def raw(value: Array) -> Array: ...
@overload
def raw(value: object) -> Any: ...
def raw(value: object) -> Any:
    """The array inside a tensor, to be read and not written. Anything else is returned as it is."""
    return value._array if isinstance(value, Tensor) else value


def differentiate(
    output: Tensor,
    graph: Graph,
    targets: Collection[Node],
    weights: ArrayLike | None = None,
    retain: bool | None = None,
    create_graph: bool = False,
) -> dict[Node, Tensor]:
    """Run one backward pass, and return ∂output/∂target for each node in `targets` that it reaches.

    `graph` maps each node to its parents, oldest first, and ends with the node of `output`. The
    other arguments are those of `Tensor.backward`.
    """
    start = hooks.on_seed(output, weights)  # ∂output/∂output = 1, or else the weights
    if not graph:
        return {}
    # A pass on tensors is itself recorded. A pass on raw arrays is not, and is faster.
    seed, step = (start, recorded_chain_rule) if create_graph else (raw(start), chain_rule)
    retain = create_graph if retain is None else retain
    # Apart from the guards' checks, this is backward_pass(graph, seed, targets, retain, step).
    found = hooks.around_backward(backward_pass, graph, seed, targets, retain, step)
    return {node: g if isinstance(g, Tensor) else Tensor(g) for node, g in found.items()}


def recorded_chain_rule(node: Node, g: Array, wanted: Collection[int]) -> object:
    """`chain_rule` on tensors, for `create_graph`: what the rules compute is recorded in turn."""
    out, args = as_tensors(node)
    return node.op.pullback(g, out, wanted, args, node.kwargs)


def as_tensors(node: Node) -> tuple[Tensor, list[object]]:
    """Return a node's result and arguments, with float and complex arrays wrapped as tensors.

    Each tensor gets the node that computed its array, so a second derivative flows on from there.
    """
    args = [
        Tensor(a, node.parents.get(at)) if devices.is_array(a) and a.dtype.kind in "fc" else a
        for at, a in enumerate(node.args)
    ]
    return Tensor(node.out, node), args
