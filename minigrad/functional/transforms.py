"""`grad` and `value_and_grad`, which turn a function into its gradient, and their machinery.

Arguments and results may be trees: lists, tuples, dicts and dataclasses. Arrays in give arrays out,
and tensors in give tensors out. Transforms nest, as in `grad(grad(f))`, because a derivative gets a
graph of its own whenever enclosing code could ask for its derivative in turn.

A *cotangent* is the vector u of a vector-Jacobian product uᵀJ, and has the shape of an output.
"""

import functools
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, devices
from minigrad.arrays.batched import batches_of
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import (
    Leaf,
    Node,
    Primitive,
    Tensor,
    ancestors,
    clock,
    is_recording,
    is_tracked,
    primitive,
    raw,
    recording,
)
from minigrad.core.backward import between
from minigrad.core.graph import Graph
from minigrad.core.tensor import differentiate
from minigrad.functional.trees import Tree, leaves, map_leaves, with_leaves
from minigrad.guards.arguments import check_real_result, check_real_variable
from minigrad.guards.leaks import CutFromGraph
from minigrad.ops.creation import tensor

# ------------------------------------------------------------- the functions that transforms return


class Transformed:
    """The function that a transform returns. It has the name and docstring of `f`.

    Calling it computes `run(f, *options, args, kwargs)`. Unlike a closure it can be pickled, so it
    can be sent to worker processes.
    """

    def __init__(self, run: Function, f: Function, *options: object):
        self.run, self.f, self.options = run, f, options
        functools.update_wrapper(self, f, updated=())

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.run(self.f, *self.options, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        """Bind to an instance, so that a transform can decorate a method."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        return reduced(self, (self.run, self.f, *self.options))


def reduced(wrapper: object, arguments: tuple[object, ...]) -> str | tuple[object, ...]:
    """Return `__reduce__`'s result for a function wrapper that was built from `arguments`.

    A wrapper that was used as a decorator has taken its function's name in the module, and is
    pickled by that name. Any other is pickled as its class and arguments.
    """
    name = getattr(wrapper, "__qualname__", "")
    if getattr(sys.modules.get(wrapper.__module__), name, None) is wrapper:
        return name
    return type(wrapper), arguments


# ---------------------------------------------------------------------------- gradients of a tensor


def gradients(
    output: Tensor,
    inputs: Tensor | Iterable[Tensor],
    gradient: ArrayLike | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> list[Tensor]:
    """Return the derivative of `output` with respect to each of `inputs`, changing no `.grad`.

    An input that the output does not depend on gets zeros. See `Tensor.backward` for the rest.
    """
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    check_real_variable(inputs)
    return gradients_of_any(output, inputs, gradient, retain_graph, create_graph)


def gradients_of_any(
    output: Tensor,
    inputs: Sequence[Tensor],
    gradient: ArrayLike | None,
    retain_graph: bool | None,
    create_graph: bool,
) -> list[Tensor]:
    """`gradients`, allowing complex inputs, which occur inside a larger backward pass."""
    if any(x.node is None for x in inputs):
        raise RuntimeError("every input of gradients() needs requires_grad=True")
    targets, found = {x.node for x in inputs if x.node}, {}
    if output.node or output._cut_at:
        graph = between(targets, output.node) if output.node else {}
        found = differentiate(output, graph, targets, gradient, retain_graph, create_graph)
    return [found_or_zeros(found, x) for x in inputs]


def found_or_zeros(found: dict[Node, Tensor], x: Tensor) -> Tensor:
    """Return the gradient that a backward pass found for `x`, or zeros if it did not reach x."""
    return found[x.node] if x.node in found else Tensor(np.zeros_like(x._array))


# -------------------------------------------------------------------------- gradients of a function


Argnums = int | Sequence[int]


def _as_floats(value: object, role: str) -> Tensor:
    """Copy an array or number into an untracked tensor. Integers become float64.

    `role` describes the value in an error message.
    """
    value = raw(value)
    if type(value) is np.ndarray and value.dtype.kind == "f":
        return Tensor(value.copy())
    if not (devices.is_array(value) or isinstance(value, int | float | np.number | np.bool)):
        raise TypeError(
            f"{role} must be an array or a number, or a list, tuple, dict or dataclass of them, "
            f"not {type(value).__name__}"
        )
    result = tensor(value, device=devices.device_of(value) if devices.is_array(value) else None)
    return result if result.dtype.kind == "f" else result.astype(float)


def variable(value: object) -> Tensor:
    """Copy `value` into a tracked tensor with a new node, to differentiate with respect to it.

    No closure and no enclosing transform has seen that node, so nested derivatives cannot be
    confused. A tracked value's copy stays connected to its graph.
    """
    check_real_variable(value)
    if isinstance(value, Tensor) and is_tracked(value):
        return value.copy()
    leaf = _as_floats(value, "a differentiated argument")
    leaf.node = Leaf(leaf)
    return leaf


@primitive(elementwise=True)
def argument(a: Array) -> Array:
    """The identity op. It makes a variable a non-leaf, so that the function may write into it."""
    return a[()]


argument.needs_values = False
argument.vjp(lambda g, out, a: g)


def _output(value: object, began: int) -> Tensor:
    """Check one result of a function that was called at the time `began`, and make it a tensor."""
    check_real_result(value)
    for batch in batches_of(raw(value)):
        if not batch.open:
            raise TypeError("the result uses a value from inside vmap: return it from there")
    if isinstance(value, Tensor) and value.requires_grad:
        return value
    if isinstance(value, Tensor) and value._cut_at > began:
        raise RuntimeError(
            "the function returned a gradient that was taken without create_graph=True: pass that "
            "to differentiate through it"
        )
    return _as_floats(value, "the result of a differentiated function")


def _root(cotangents: Sequence[Array], outputs: Sequence[Array]) -> Tensor:
    """Return a dummy scalar whose rule sends each of the `outputs` its cotangent.

    One backward pass from it then serves all the outputs.
    """
    op = Primitive(lambda *outputs: devices.module_of(outputs[0]).zeros(()))
    op.name = "the backward pass"
    op.vjps(lambda g, out, wanted, *outputs: {at: cotangents[at].copy() for at in wanted})
    with recording(True):
        return cast(Tensor, op(*outputs, Tensor(np.zeros(()))))  # even if no output is a tensor


def pull_back(
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    inputs: Sequence[Tensor],
    create_graph: bool,
) -> list[Tensor]:
    """Return Σᵢ cotangentᵢ · ∂outputᵢ/∂input for each input. The graph is not freed."""
    return gradients_of_any(_root(cotangents, outputs), inputs, None, True, create_graph)


def recorded_since(time: int, results: Sequence[Array]) -> dict[Node, None]:
    """Return the nodes of the ops since `time` that `results` depend on, as an ordered set."""
    root = _root([], [result for result in results if is_tracked(result)]).node
    nodes = ancestors(root, since=time)[:-1] if root else []
    calls = (node for node in nodes if not isinstance(node, Leaf | CutFromGraph))
    return dict.fromkeys(node for node in calls if node.time >= time)


def crossings(nodes: dict[Node, None]) -> list[tuple[Node, int]]:
    """Return the edges that enter `nodes` from outside, each as (node, argument position).

    Edges from constants are left out. A leaf whose tensor is gone, such as the variable of a
    finished `grad`, counts as a constant, and so does a value cut from its graph.
    """
    return [
        (node, at)
        for node in nodes
        for at, parent in node.parents.items()
        if parent not in nodes and not _is_constant(parent)
    ]


def _is_constant(node: Node) -> bool:
    return isinstance(node, CutFromGraph) or (isinstance(node, Leaf) and node.tensor() is None)


def _has_tensor(tree: Tree) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in leaves(tree))


class Trace:
    """One recorded call y = f(x), from which derivatives are taken.

    x, y:             the argument and the result, as trees of tensors
    inputs, outputs:  the leaves of those trees
    aux:              with `has_aux`, the second result of f, which is not differentiated
    targets:          the nodes of the inputs
    linked:           whether a result also depends on a value that is tracked outside this call.
                      Its derivatives then need a graph, since they may be differentiated in turn
    """

    def __init__(self, f: Function, x: Tree, has_aux: bool = False):
        self.began = next(clock)
        self.x = map_leaves(variable, x)
        self.inputs: list[Tensor] = leaves(self.x)
        with recording(True):
            # The function gets containers of its own, which it is free to change.
            result = f(map_leaves(argument, self.x))

        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("with has_aux=True the function must return a pair (result, aux)")
        self.aux: Tree = result[1] if has_aux else None
        result = result[0] if has_aux else result
        if result is None:
            raise TypeError("the function to differentiate returned None")
        self.y = map_leaves(lambda y: _output(y, self.began), result)
        self.outputs: list[Tensor] = leaves(self.y)

        self.has_aux = has_aux
        self.gives_tensors = _has_tensor(x)
        self.targets = {x.node for x in self.inputs if x.node}
        self.closed_graph = self._closed_graph()
        self.linked = not self.closed_graph and is_recording.get() and self._reaches_outside()

    def _closed_graph(self) -> Graph | None:
        """Return the graph of a single result that depends on no tracked value but the inputs.

        That is the usual case, in which this one walk also serves the backward pass. Otherwise
        return None.
        """
        if self.has_aux or not isinstance(self.y, Tensor) or self.y.node is None:
            return None
        nodes = ancestors(self.y.node, since=self.began)
        sources = {node for node in nodes if not node.parents}
        if nodes[0].time < self.began or not sources <= self.targets:
            return None
        return {node: node.parents for node in nodes}

    @functools.cached_property
    def nodes(self) -> dict[Node, None]:
        """The nodes of the ops that the function called, and that its results depend on."""
        with recording(True):
            return recorded_since(self.began, self.outputs + leaves(self.aux))

    def _reaches_outside(self) -> bool:
        """Whether a result depends on a tracked value other than the variables made here."""
        results = [value for value in self.outputs + leaves(self.aux) if is_tracked(value)]
        outside: set[Node | None] = {node.parents[at] for node, at in crossings(self.nodes)}
        outside |= {result.node for result in results if result.node not in self.nodes}
        return bool(outside - self.targets)

    def gradient(self) -> Tree:
        """Return the gradient of a scalar result, in the tree structure of x."""
        if not isinstance(self.y, Tensor):
            raise TypeError(
                f"grad needs a scalar, but the function returned a {type(self.y).__name__}: "
                "pass has_aux=True if it returns (loss, something else)"
            )
        if self.y.size != 1:
            raise ValueError(
                f"grad needs a scalar, but the function returned shape {self.y.shape}: "
                "sum it, or use jacobian"
            )
        if self.closed_graph:
            at_nodes = differentiate(self.y, self.closed_graph, self.targets)
            found = [found_or_zeros(at_nodes, x) for x in self.inputs]
        else:
            found = gradients(self.y, self.inputs, create_graph=self.needs_graph())
        return self.export(with_leaves(self.x, found))

    def needs_graph(self, vector: Tree = None) -> bool:
        """Whether derivatives must be recorded. `vector` is the tangent or cotangent, if any."""
        tracked = self.linked or (vector is not None and any(map(is_tracked, leaves(vector))))
        return tracked and is_recording.get()

    def export(self, tree: Tree, vector: Tree = None) -> Tree:
        """Convert a tree of results for the caller.

        They stay tracked if `needs_graph`. Otherwise they become untracked tensors if x or `vector`
        held a tensor, and raw arrays or NumPy scalars if not.
        """
        if self.needs_graph(vector):
            return tree
        as_tensors = self.gives_tensors or (vector is not None and _has_tensor(vector))

        def plain(value: object) -> Tree:
            if not isinstance(value, Tensor):
                return value
            if as_tensors:
                return value.detach()
            array = raw(value).copy() if value.requires_grad else raw(value)
            return array[()] if array.ndim == 0 else array

        return map_leaves(plain, tree)

    def with_aux(self, *results: Tree) -> Tree:
        """Return `results`, and `aux` after them if there is one. One value gets no tuple."""
        if self.has_aux:
            return *results, self.export(self.aux)
        return results if len(results) > 1 else results[0]


def trace_call(
    f: Function, argnums: Argnums, has_aux: bool, args: Arguments, kwargs: Keywords
) -> Trace:
    """Record `f(*args, **kwargs)` as a function of the arguments at `argnums`."""
    single = isinstance(argnums, int)
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    try:
        x = [args[at] for at in positions]
    except IndexError:
        message = f"argnums={argnums}, but the call has {len(args)} positional arguments"
        raise TypeError(message) from None
    if not single and len({at % len(args) for at in positions}) < len(positions):
        raise ValueError(f"argnums={argnums} names an argument twice")

    def of_chosen(x: Tree) -> Tree:
        given = list(args)
        for at, value in zip(positions, [x] if single else x, strict=True):
            given[at] = value
        return f(*given, **kwargs)

    return Trace(of_chosen, x[0] if single else tuple(x), has_aux)


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the new function returns `(f(x), gradient)`.

    With `has_aux` it returns `((f(x), aux), gradient)`.
    """
    return Transformed(_value_and_grad, f, argnums, has_aux)


def _value_and_grad(
    f: Function, argnums: Argnums, has_aux: bool, args: Arguments, kwargs: Keywords
) -> tuple[Tree, Tree]:
    trace = trace_call(f, argnums, has_aux, args, kwargs)
    found = trace.gradient()
    return trace.with_aux(trace.export(trace.y)), found


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The gradient of a scalar function, as a function of the same arguments.

    `argnums` picks the argument, or a tuple of them. With `has_aux`, `f` returns `(scalar, aux)`
    and the new function returns `(gradient, aux)`.

    A list of numbers is a tree, not a vector. Integers are differentiated as float64. A dataclass
    is copied field by field, so one that computes attributes in `__post_init__` is refused. No
    transform touches a `.grad`. A result that depends on a tracked tensor, even one that `f` closes
    over, is tracked itself, except under `no_grad`.

        >>> float(grad(grad(lambda x: x**3))(2))
        12.0
    """
    return Transformed(_grad, f, argnums, has_aux)


def _grad(f: Function, argnums: Argnums, has_aux: bool, args: Arguments, kwargs: Keywords) -> Tree:
    trace = trace_call(f, argnums, has_aux, args, kwargs)
    return trace.with_aux(trace.gradient())
