"""The backward pass: the chain rule, applied to each node from the newest to the oldest."""

from collections.abc import Collection

import numpy as np

from minigrad.arrays import Array
from minigrad.arrays.devices import keep_freed_memory
from minigrad.core.graph import Gradients, Graph, Leaf, Node, Parents, Step, ancestors, recording
from minigrad.core.sums import GradientSums


def chain_rule(node: Node, g: Array, wanted: Parents) -> Gradients:
    """From `g`, the gradient of a node's result, to those of its `wanted` arguments."""
    return node.op.pullback(g, node.out, wanted, node.args, node.kwargs)


def backward_pass(
    graph: Graph, seed: Array, targets: Collection[Node], retain: bool, step: Step
) -> dict[Node, Array]:
    """The gradient at each of the `targets`, if that of the graph's last node is `seed`.

    If the seed is a tensor, so is every gradient, and the pass is recorded. Otherwise all are raw.
    `step` is `chain_rule` or a variant of it. The nodes are freed unless `retain`.
    """
    keep_freed_memory()
    sums, found = GradientSums(graph, seed), {}
    with recording(sums.are_tensors):
        # A value is older than its uses, so by its turn they have all added to its gradient.
        for node, wanted in reversed(graph.items()):
            if (g := sums.totals.pop(node, None)) is None:
                continue
            if node in targets:
                found[node] = g.copy() if wanted else g
                if node in sums.float16_nodes:
                    found[node] = g.astype(np.float16)
            if wanted:
                if node.op.overwrites_gradient:
                    g = sums.writable(node, g)
                sums.add(node, wanted, step(node, g, wanted))
                if not retain:
                    node.free()
    return found


def between(targets: Collection[Node], root: Node) -> Graph:
    """The nodes on a path from a target to `root`. The others need no gradient."""
    graph: Graph = {}
    since = min((target.time for target in targets), default=0)
    for node in ancestors(root, since):
        wanted = {at: parent for at, parent in node.parents.items() if parent in graph}
        freed = not node.parents and type(node) is not Leaf  # it may have led to a target
        if wanted or node in targets or (freed and node.time >= since):
            graph[node] = wanted
    return graph
