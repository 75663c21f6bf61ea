"""Reverse-mode automatic differentiation: the tensor, the graph and the backward pass.

Read it top to bottom. A `Tensor` is an array that remembers the `Node` that made it. Calling a
`Primitive` on tensors computes the result and adds a node. `_propagate` visits the nodes from the
newest to the oldest and applies the chain rule at each.

Derivative rules are written in plain `np.*` calls. An ordinary backward pass hands them raw
arrays, which is fast. With `create_graph` it hands them tensors, so that the gradient gets a graph
of its own and can be differentiated again, to any order.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from heapq import heappop, heappush
from operator import attrgetter
from typing import Any, Self, cast, overload

import numpy as np
from numpy import ndarray

from minigrad.arrays import Array, devices
from minigrad.core.methods import ArrayMethods
from minigrad.guards import safety
from minigrad.guards.safety import clock

# Context variables, so that one thread's `no_grad` does not switch off another's gradients.
is_recording: ContextVar[bool] = ContextVar("is_recording", default=True)
inside_transform: ContextVar[bool] = ContextVar("inside_transform", default=False)
# A debugging hook: observer(op, args, result) sees each call and returns the op to record.
observer: ContextVar[Callable[..., "Primitive"] | None] = ContextVar("observer", default=None)


@contextmanager
def recording(enabled: bool) -> Iterator[None]:
    """Switch the recording of the graph on or off inside a `with` block."""
    token = is_recording.set(enabled)
    try:
        yield
    finally:
        is_recording.reset(token)


def no_grad() -> Any:
    """Compute without recording a graph. Use it as `with no_grad():` or as `@no_grad()`."""
    return recording(False)


# ---------------------------------------------------------------------------------- the graph


class Node:
    """One recorded call, `out = op(*args, **kwargs)`, on raw arrays.

    `parents` maps the position of each argument that needs a gradient to the node that made it.
    Nodes point only at older nodes and never at tensors, so there are no reference cycles.
    """

    __slots__ = ("args", "kwargs", "op", "out", "parents", "time")

    def __init__(self, op: Any, args: Any, kwargs: Any, out: Array, parents: dict[int, "Node"]):
        self.op, self.args, self.kwargs = op, args, kwargs
        self.out, self.parents = out, parents
        self.time = next(clock)


class Leaf(Node):
    """Where a graph begins: the node of a tensor that was made with `requires_grad=True`."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: "Tensor"):
        super().__init__(None, (), {}, None, {})
        self.tensor = weakref.ref(tensor)


class Tensor(ArrayMethods):
    """An array whose computations can be differentiated. Make one with `minigrad.tensor`.

    `Tensor(array)` wraps an array without copying it. `data` is that array, `node` is the tensor's
    place in the graph (None if it is not tracked), and `backward` fills in `grad` on the leaves.
    """

    __slots__ = ("__weakref__", "data", "grad", "node")

    def __init__(self, data: Array, node: Node | None = None):
        self.data = data
        self.node = node
        self.grad: Any = None

    @property
    def requires_grad(self) -> bool:
        return self.node is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if not self.is_leaf:
            raise RuntimeError("only a leaf can change requires_grad: use .detach() first")
        if wanted and self.data.dtype.kind != "f":
            raise TypeError(f"a gradient needs real floats, not {self.dtype}: pass dtype=float")
        self.node = (self.node or Leaf(self)) if wanted else None

    @property
    def is_leaf(self) -> bool:
        """Whether the tensor was made directly, not computed from tracked ones."""
        return self.node is None or type(self.node) is Leaf

    def detach(self) -> "Tensor":
        """The same values, sharing memory, as a constant: no gradient flows through it."""
        return Tensor(self.data)

    def edit(self) -> Array:
        """The raw array, to be changed in place. A graph that holds the old values will object."""
        safety.note_write(self.data)
        return self.data

    def backward(
        self, gradient: Any = None, retain_graph: bool | None = None, create_graph: bool = False
    ) -> None:
        """Add the derivative of this scalar to `.grad` of every leaf that it depends on.

        For a tensor with several entries, `gradient` says how to weight them. The graph is freed
        unless `retain_graph`. With `create_graph` the gradients are differentiable themselves.
        """
        if self.node is None:
            raise RuntimeError(
                "this tensor has no graph: none of its inputs has requires_grad=True, "
                "or it was computed under no_grad"
            )
        found = _propagate(self, gradient, None, retain_graph, create_graph)
        with recording(create_graph):
            for node, grad in found.items():
                if isinstance(node, Leaf) and (leaf := node.tensor()) is not None:
                    leaf.grad = grad if leaf.grad is None else leaf.grad + grad

    def __float__(self) -> float:
        if self.node is not None and is_recording.get():
            safety.check_float_conversion(inside_transform.get())
        return float(self.item())

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.is_leaf:
            raise RuntimeError("a graph cannot be copied or pickled: use .detach() first")
        return type(self), (self.data,), (None, {"requires_grad": self.requires_grad})


def tensor(
    values: Any, dtype: Any = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """A new tensor holding a copy of `values`. Without `dtype`, NumPy's rules choose it."""
    if isinstance(values, Tensor):
        if values.requires_grad:
            raise TypeError("tensor() would lose the gradient: use .to(), .astype() or .detach()")
        values = values.data
    array = devices.asarray(values, device, dtype)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"a tensor holds real numbers or booleans, not {array.dtype}")
    result = Tensor(array.copy())
    result.requires_grad = requires_grad
    return result


# ---------------------------------------------------------------------------- the forward pass

Rule = Callable[..., Any]
_NUMBERS = frozenset({float, int, bool, type(None)})


class Primitive:
    """A function of raw arrays, with the rules that say how gradients flow back through it.

    Given raw arrays, it returns a raw array. Given a tensor, it returns a tensor.
    """

    def __init__(self, forward: Rule, elementwise: bool = False, selects: bool = False):
        self.forward, self.elementwise, self.selects = forward, elementwise, selects
        self.name: str = getattr(forward, "__name__", "primitive")
        self.rules: dict[int, Rule] = {}
        self.joint_rule: Rule | None = None

    def vjp(self, position: int | Rule = 0) -> Rule:
        """Register `rule(g, out, *args, **kwargs)`, the gradient for one argument.

        `g` is the gradient of the result `out`. Use `@op.vjp` for the first argument and
        `@op.vjp(1)` for the second. The engine undoes broadcasting and restores the dtype.
        """
        if callable(position):
            self.rules[0] = position
            return position
        return functools.partial(self.rules.__setitem__, position)

    def vjps(self, rule: Rule) -> Rule:
        """Register `rule(g, out, wanted, *args, **kwargs)`, for all arguments at once.

        It returns a sequence or dict with a gradient at each position that is in `wanted`.
        """
        self.joint_rule = rule
        return rule

    def pullback(self, g: Array, out: Array, wanted: Any, args: Any, kwargs: Any) -> Any:
        """The gradients of the arguments at the `wanted` positions, by position."""
        if self.joint_rule is not None:
            return self.joint_rule(g, out, wanted, *args, **kwargs)
        results = {}
        for position in wanted:
            if (rule := self.rules.get(position)) is None:
                raise NotImplementedError(
                    f"{self.name} has no derivative for argument {position}: "
                    f"add one with @{self.name}.vjp({position}), or detach that argument"
                )
            results[position] = rule(g, out, *args, **kwargs)
        return results

    def guarded_pullback(self, g: Array, out: Array, wanted: Any, args: Any, kwargs: Any) -> Any:
        """`pullback` for a result of which a later op may have ignored some entries.

        In `where(x > 0, sqrt(x), 0)` those bring g = 0 to a derivative that is NaN. Only such
        entries are zeroed: zeroing wherever g = 0 would lose second derivatives there.
        """
        if not self.elementwise:
            return self.pullback(g, out, wanted, args, kwargs)
        with np.errstate(all="ignore"):
            results = self.pullback(g, out, wanted, args, kwargs)
        cleaned = {at: results[at] for at in wanted}
        for at, grad in cleaned.items():
            if grad is not None and grad is not g and not devices.surely_finite(raw(grad)):
                cleaned[at] = np.where((g == 0) & ~np.isfinite(grad), 0, grad)
        return cleaned

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values, parents = list(args), {}
        has_tensor = has_other = False
        for position, arg in enumerate(args):
            if isinstance(arg, Tensor):
                has_tensor = True
                values[position] = arg.data
                if arg.node is not None:
                    parents[position] = arg.node
            elif type(arg) not in _NUMBERS:
                has_other = True
        tracked = parents and is_recording.get()
        if kwargs:
            kwargs = safety.keyword_constants(self.name, kwargs, bool(tracked))
        if has_other and tracked:
            # A plain array could change before the backward pass, so the graph keeps a copy.
            for position, arg in enumerate(args):
                if not isinstance(arg, Tensor):
                    values[position] = safety.frozen(arg)

        try:
            out = self.forward(*values, **kwargs)
        except (TypeError, ValueError):
            safety.check_one_device(self.name, values)
            raise
        if not has_tensor:
            return out

        if type(out) is not ndarray:
            out = safety.as_result(self.name, out)
        watch = observer.get()
        op = self if watch is None else watch(self, values, out)
        if not tracked:
            return Tensor(out)
        if out.dtype.kind != "f":
            raise TypeError(f"{self.name} gave {out.dtype}, but a gradient needs real floats")
        return Tensor(out, Node(op, values, kwargs, out, parents))


@overload
def primitive(forward: Rule) -> Primitive: ...
@overload
def primitive(*, elementwise: bool = ..., selects: bool = ...) -> Callable[[Rule], Primitive]: ...
def primitive(
    forward: Rule | None = None, *, elementwise: bool = False, selects: bool = False
) -> Any:
    """Decorator that makes a function of raw arrays an op. Add its rules with `.vjp`.

        >>> @primitive
        ... def cube(a): return a**3
        >>> @cube.vjp
        ... def _(g, out, a): return g * 3 * a**2

    `selects` marks an op that may ignore some entries of its input, as `where` does. `elementwise`
    marks one whose NaN or infinite derivative at such an ignored entry can be dropped.
    """
    if forward is None:
        return functools.partial(primitive, elementwise=elementwise, selects=selects)
    op = Primitive(forward, elementwise, selects)
    return functools.update_wrapper(op, forward, updated=())


# --------------------------------------------------------------------------- the backward pass


class Patch:
    """A gradient that is zero outside a small part, such as that of `x[t]`.

    A rule may return one in place of an array. The patches for a value are put together once, by
    `assemble`, so T slices of a tensor cost O(T) and not T arrays of full size.
    """

    @classmethod
    def assemble(cls, patches: list[Self]) -> Array:
        raise NotImplementedError


def ancestors(node: Node, since: int = 0) -> list[Node]:
    """`node` and all that it depends on, oldest first, leaving out nodes older than `since`."""
    seen, stack = {node}, [node]
    while stack:  # a loop, since a graph can be deeper than Python's recursion limit
        for parent in stack.pop().parents.values():
            if parent not in seen and parent.time >= since:
                seen.add(parent)
                stack.append(parent)
    return sorted(seen, key=attrgetter("time"))


def _between(root: Node, targets: Collection[Node]) -> set[Node]:
    """The nodes on a path from a target to `root`. The gradients of others are not needed."""
    useful: set[Node] = set()
    for node in ancestors(root, since=min((target.time for target in targets), default=0)):
        freed = node.args is None  # its parents are forgotten, so visit it and report that
        if freed or node in targets or not useful.isdisjoint(node.parents.values()):
            useful.add(node)
    return useful


def _propagate(
    output: Tensor, seed: Any, targets: set[Node] | None, retain: bool | None, create_graph: bool
) -> dict[Node, Tensor]:
    """The gradients of `output` at the `targets`, or at every leaf if that is None."""
    root = output.node
    assert root is not None
    useful = None if targets is None else _between(root, targets)
    retain = create_graph if retain is None else retain
    if useful is not None and root not in useful:
        return {}

    # A value is newer than its inputs, so going back in time meets all its uses before it.
    queue = [(-root.time, root)]
    pending = {root: _seed(output, seed, create_graph)}  # each queued node's gradient so far
    patches: dict[Node, list[Patch]] = {}
    owned: set[Node] = set()  # nodes whose pending array nothing else can see
    masked: set[Node] = set()  # nodes behind an op that ignores some entries
    found: dict[Node, Tensor] = {}

    with recording(create_graph):
        while queue:
            node = heappop(queue)[1]
            g, op, args, wanted = pending.pop(node), node.op, node.args, node.parents
            if node in patches:
                pieces = patches.pop(node)
                g = pieces[0].assemble(pieces) if g is None else pieces[0].assemble(pieces) + g
                owned.add(node)
            if useful is not None:
                wanted = {at: parent for at, parent in wanted.items() if parent in useful}
            if type(node) is Leaf if targets is None else node in targets:
                found[node] = _as_gradient(g, node in owned and not wanted)
                if not wanted:
                    continue
            if args is None or node.time < safety.last_write:
                safety.check_saved_values(node)

            # The chain rule: from the gradient of this node's result to those of its arguments.
            out, inputs = _back_in_graph(node) if create_graph else (node.out, args)
            if node in masked:
                results = op.guarded_pullback(g, out, wanted, inputs, node.kwargs)
            else:
                results = op.pullback(g, out, wanted, inputs, node.kwargs)
            if op.selects or node in masked:
                masked.update(wanted.values())

            for position in wanted:
                grad, value, parent = results[position], args[position], wanted[position]
                if grad is None:
                    continue
                if parent not in pending:
                    pending[parent] = None
                    heappush(queue, (-parent.time, parent))
                if create_graph or type(grad) is not ndarray:
                    if isinstance(grad, Patch):
                        patches.setdefault(parent, []).append(grad)
                        continue
                    grad = _as_kind(grad, value, create_graph)
                if grad.shape != value.shape:
                    grad = _unbroadcast(grad, value.shape, op.name)
                if grad.dtype is not value.dtype:
                    grad = grad.astype(value.dtype, copy=False)

                # A value that is used twice gets the sum of both gradients.
                if pending[parent] is None:
                    pending[parent] = grad
                    if type(parent) is Leaf and safety.is_new(grad, g, node, results):
                        owned.add(parent)
                elif parent in owned and not create_graph:
                    pending[parent] += grad
                else:
                    pending[parent] = pending[parent] + grad
                    owned.add(parent)

            if not retain:  # free the saved arrays as we go
                node.op = node.args = node.kwargs = node.out = None
                node.parents = {}
    return found


def _back_in_graph(node: Node) -> tuple[Tensor, list[Any]]:
    """A node's result and arguments as tensors again, so that what its rules do is recorded."""
    args = [
        Tensor(a, node.parents.get(at)) if devices.is_array(a) and a.dtype.kind == "f" else a
        for at, a in enumerate(node.args)
    ]
    return Tensor(node.out, node), args


def _unbroadcast(grad: Array, shape: tuple[int, ...], name: str) -> Array:
    """Broadcasting copies an entry to many places, so its gradient is the sum over those places."""
    added = grad.ndim - len(shape)
    if added < 0 or any(n not in (1, m) for n, m in zip(shape, grad.shape[added:], strict=True)):
        raise ValueError(f"a rule of {name} gave shape {grad.shape} for an argument of {shape}")
    stretched = [added + axis for axis, n in enumerate(shape) if n != grad.shape[added + axis]]
    return grad.sum(axis=(*range(added), *stretched), keepdims=True).reshape(shape)


def _seed(output: Tensor, seed: Any, create_graph: bool) -> Array:
    """The gradient that the backward pass starts from."""
    if seed is None:
        if output.size != 1:
            raise ValueError(
                f"a gradient needs a scalar, but the output has shape {output.shape}: "
                "sum it, or pass the weight of each entry"
            )
        seed = np.ones_like(output.data)
    seed = _as_kind(seed, output.data, create_graph)
    if seed.shape != output.shape:
        raise ValueError(f"the gradient has shape {seed.shape}, but the output has {output.shape}")
    return seed if seed.dtype == output.dtype else seed.astype(output.dtype)


def _as_kind(value: Any, like: Array, create_graph: bool) -> Array:
    """`value` as a tensor if a graph is being made, and otherwise as a raw array."""
    if isinstance(value, Tensor):
        return value if create_graph else value.data
    array = devices.asarray(value, devices.device_of(like))
    return Tensor(array) if create_graph else array


def _as_gradient(g: Array, owned: bool) -> Tensor:
    """A result for the caller, who may write into it: it must share memory with nothing."""
    if isinstance(g, Tensor):
        return cast(Tensor, g.copy())
    g = devices.asarray(g, devices.device_of(g))
    return Tensor(g if owned and g.flags.c_contiguous else g.copy())


def raw(value: Any) -> Any:
    """The array inside a tensor. Anything else is returned as it is."""
    return value.data if isinstance(value, Tensor) else value


def gradients(
    output: Tensor,
    inputs: Sequence[Tensor],
    gradient: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> list[Tensor]:
    """The derivative of `output` for each of `inputs`, leaving every `.grad` alone.

    An input that the output does not depend on gets zeros. See `Tensor.backward` for the rest.
    """
    inputs = list(inputs)
    nodes = [x.node for x in inputs if x.node is not None]
    if len(nodes) < len(inputs):
        raise RuntimeError("every input of gradients() needs requires_grad=True")
    found = {}
    if output.node is not None:
        found = _propagate(output, gradient, set(nodes), retain_graph, create_graph)
    return [
        found[node] if node in found else Tensor(np.zeros_like(x.data))
        for x, node in zip(inputs, nodes, strict=True)
    ]
