"""The backward pass: the chain rule, applied to each node from the newest to the oldest."""

from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, devices
from minigrad.core import hooks
from minigrad.core.primitive import Gradients, is_recording, recording
from minigrad.core.sums import GradientSums, widened
from minigrad.core.tensor import Leaf, Node, Tensor, raw

Parents: TypeAlias = dict[int, Node]
Graph: TypeAlias = dict[Node, Parents]  # oldest first, each with the parents that need a gradient


class BackwardPass:
    """One pass over a `graph`, whose last node is the output and has the gradient `seed`.

    If that is a tensor, so is every gradient, and the pass is recorded. Otherwise all are raw.
    """

    def __init__(self, graph: Graph, seed: Array, targets: Collection[Node], retain: bool):
        self.graph, self.seed, self.targets, self.retain = graph, seed, targets, retain
        self.root = next(reversed(graph))
        self.create_graph = isinstance(seed, Tensor)
        self.chain_rule = recorded_chain_rule if self.create_graph else chain_rule

    def run(self) -> dict[Node, Array]:
        """The gradient at each of the `targets`."""
        sums, found = GradientSums(self.root, self.seed), {}
        with recording(self.create_graph):
            # A value is older than its uses, so by its turn they have all added to its gradient.
            for node, wanted in reversed(self.graph.items()):
                g = sums.take(node)
                if g is None:
                    continue
                if node in self.targets:
                    found[node] = g.copy() if wanted else g
                    if node in sums.float16_nodes:
                        found[node] = g.astype(np.float16)
                if wanted:
                    sums.add(node, wanted, self.chain_rule(node, g, wanted))
                    if not self.retain:
                        node.free()
        return found


def chain_rule(node: Node, g: Array, wanted: Parents) -> Gradients:
    """From `g`, the gradient of a node's result, to those of its `wanted` arguments."""
    return node.op.pullback(g, node.out, wanted, node.args, node.kwargs)


def recorded_chain_rule(node: Node, g: Array, wanted: Parents) -> Gradients:
    """The same on tensors, for `create_graph`: what the rules compute is recorded in its turn."""
    out, args = as_tensors(node)
    return node.op.pullback(g, out, wanted, args, node.kwargs)


def as_tensors(node: Node) -> tuple[Tensor, list[object]]:
    """A node's result and arguments, as tensors at their places in the graph."""
    args = [
        Tensor(a, node.parents.get(at)) if devices.is_array(a) and a.dtype.kind == "f" else a
        for at, a in enumerate(node.args)
    ]
    return Tensor(node.out, node), args


def ancestors(node: Node, since: int = 0) -> list[Node]:
    """`node` and all that it depends on, oldest first, leaving out nodes older than `since`."""
    seen, stack = {node}, [node]
    while stack:  # a loop, since a graph can be deeper than Python's recursion limit
        for parent in stack.pop().parents.values():
            if parent not in seen and parent.time >= since:
                seen.add(parent)
                stack.append(parent)
    return sorted(seen, key=attrgetter("time"))


def between(targets: Collection[Node], root: Node) -> Graph:
    """The nodes on a path from a target to `root`. The others need no gradient."""
    graph: Graph = {}
    for node in ancestors(root, since=min((target.time for target in targets), default=0)):
        wanted = {at: parent for at, parent in node.parents.items() if parent in graph}
        freed = not node.parents and type(node) is not Leaf  # it may have led to a target
        if wanted or freed or node in targets:
            graph[node] = wanted
    return graph


def _propagate(
    output: Tensor,
    seed: ArrayLike | None,
    targets: set[Node] | None,
    retain: bool | None,
    create_graph: bool,
) -> dict[Node, Tensor]:
    """The gradients of `output` at the `targets`, or at every leaf if that is None."""
    if output.node is None:
        raise RuntimeError(
            "this tensor has no graph: none of its inputs has requires_grad=True, it was computed "
            "under no_grad, or it comes from a gradient that was taken without create_graph=True"
        )
    start = hooks.on_seed(output, seed)  # 1, or the weight of each of the output's entries
    if targets is None:
        graph = {node: node.parents for node in ancestors(output.node)}
        targets = {node for node in graph if type(node) is Leaf}
    elif not (graph := between(targets, output.node)):
        return {}
    retain = create_graph if retain is None else retain
    one_pass = BackwardPass(graph, start if create_graph else raw(start), targets, retain)
    return hooks.around_backward(one_pass)  # one_pass.run(), inside the guards


def backward(
    output: Tensor, gradient: ArrayLike | None, retain_graph: bool | None, create_graph: bool
) -> None:
    """See `Tensor.backward`."""
    for node, grad in _propagate(output, gradient, None, retain_graph, create_graph).items():
        if isinstance(node, Leaf) and (leaf := node.tensor()) is not None:
            with recording(create_graph or is_recording.get()):
                leaf.grad = grad if leaf.grad is None else cast(Tensor, widened(leaf.grad)) + grad


def gradients(
    output: Tensor,
    inputs: Tensor | Iterable[Tensor],
    gradient: ArrayLike | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> list[Tensor]:
    """The derivative of `output` for each of `inputs`, leaving every `.grad` alone.

    An input that the output does not depend on gets zeros. See `Tensor.backward` for the rest.
    """
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    nodes = [x.node for x in inputs if x.node is not None]
    if len(nodes) < len(inputs):
        raise RuntimeError("every input of gradients() needs requires_grad=True")
    found = {}
    if output.node is not None or output._severed_at:
        found = _propagate(output, gradient, set(nodes), retain_graph, create_graph)
    return [
        found[node] if node in found else Tensor(np.zeros_like(raw(x)))
        for x, node in zip(inputs, nodes, strict=True)
    ]
