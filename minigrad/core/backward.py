"""The backward pass (Berglund 2017, §3.6): the chain rule, from the newest node to the oldest.

A node records one call out = op(*args), and its *parents* are the nodes that computed its
arguments. The gradient of the final output L with respect to a value x is a sum over x's uses:

    ∂L/∂x = Σ (∂L/∂out)ᵀ · ∂out/∂x,    over the calls out = op(..., x, ...)

Every use of x is newer than x. So if the nodes are visited newest first, each sum is complete when
its node's turn comes, and each node is visited only once.
"""

from collections.abc import Collection

import numpy as np

from minigrad.arrays import Array
from minigrad.arrays.devices import keep_freed_memory
from minigrad.core.graph import (
    ChainRule,
    Gradients,
    Graph,
    Leaf,
    Node,
    Parents,
    ancestors,
    recording,
)
from minigrad.core.sums import GradientSums


def chain_rule(node: Node, g: Array, wanted: Parents) -> Gradients:
    """From g = ∂L/∂out at one node, return ∂L/∂args[i] for each position i in `wanted`.

    `pullback` applies the op's derivative rules (primitive.py) to the values that the node saved.
    """
    return node.op.pullback(g, node.out, wanted, node.args, node.kwargs)


def backward_pass(
    graph: Graph, seed: Array, targets: Collection[Node], retain: bool, step: ChainRule
) -> dict[Node, Array]:
    """Return ∂L/∂target for each node in `targets` that the gradient reaches.

    graph:   node -> {argument position: parent that needs a gradient}, oldest node first.
    seed:    the gradient of the last node, which is 1 if that node is L itself. If it is a tensor,
             so is every gradient, and the pass is recorded for a higher derivative. Otherwise all
             gradients are raw arrays.
    retain:  whether the nodes keep their saved arrays, for another pass.
    step:    `chain_rule`, or a variant with the same signature.
    """
    keep_freed_memory()  # tunes the memory allocator, for speed only
    # `sums.totals` maps a node to its gradient so far. It starts as {last node: seed}.
    sums, found = GradientSums(graph, seed), {}
    with recording(sums.are_tensors):
        for node, wanted in reversed(graph.items()):
            if (g := sums.totals.pop(node, None)) is None:
                continue  # no gradient has reached this node
            if node in targets:
                found[node] = g.copy() if wanted else g  # if g flows on, it may be overwritten
                if node in sums.float16_nodes:  # their gradients were summed in float32
                    found[node] = g.astype(np.float16)
            if wanted:
                if node.op.overwrites_gradient:  # its rule works in place, so g must not be shared
                    g = sums.writable(node, g)
                sums.add(node, wanted, step(node, g, wanted))  # add a term to each parent's sum
                if not retain:
                    node.free()
    return found


def between(targets: Collection[Node], root: Node) -> Graph:
    """Return the part of the graph that lies on a path from one of the `targets` to `root`.

    The other nodes need no gradient, so `mg.grad` and `mg.gradients` skip them.
    """
    graph: Graph = {}
    since = min((target.time for target in targets), default=0)
    # Oldest first. A node from before `since` cannot depend on a target, so the walk stops there.
    for node in ancestors(root, since):
        wanted = {at: parent for at, parent in node.parents.items() if parent in graph}
        # A freed node may have depended on a target. It is kept, so that a guard reports it.
        freed = not node.parents and type(node) is not Leaf
        if wanted or node in targets or (freed and node.time >= since):
            graph[node] = wanted
    return graph
