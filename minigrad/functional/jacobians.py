"""Jacobians and Hessians, whole or as products with a vector.

For y = f(x), the Jacobian is J = ∂y/∂x. Reverse mode gives uᵀJ, for a *cotangent* u shaped like y.
Forward mode gives Jv, for a *tangent* v shaped like x. A whole Jacobian is a batch of such
products, computed together as under `vmap`.
"""

import itertools
from contextlib import suppress
from typing import cast

import numpy as np

from minigrad.arrays import Array, devices, kinds
from minigrad.arrays.batched import Batch
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import Tensor, is_tracked, raw, recording
from minigrad.functional.batching import stacked
from minigrad.functional.transforms import (
    Argnums,
    Trace,
    Transformed,
    grad,
    gradients,
    pull_back,
    trace_call,
    variable,
)
from minigrad.functional.trees import Tree, leaves, map_leaves, with_leaves
from minigrad.guards.arguments import check_real_variable
from minigrad.ops.creation import tensor
from minigrad.ops.indexing import gather

# The most numbers that the gradients of one batched backward pass may hold, over all its nodes.
_CHUNK = 2**24
# Forward mode's overhead for one node takes as long as arithmetic on this many numbers.
_NODE = 20_000


def vjp(f: Function, x: Tree, has_aux: bool = False) -> Tree:
    """Reverse mode: return `(f(x), pullback)`, where `pullback(u)` is uᵀJ, for J = ∂f/∂x.

    `u` has the tree structure and shapes of `f(x)`, and uᵀJ has those of `x`. The pullback may be
    called many times. With `has_aux`, `f` returns `(result, aux)`, and `aux` is returned third.
    """
    trace = Trace(f, x, has_aux)

    def pullback(u: Tree) -> Tree:
        cotangents = leaves(map_leaves(_direction, trace.y, u))
        found = pull_back(trace.outputs, cotangents, trace.inputs, trace.needs_graph(u))
        return trace.export(with_leaves(trace.x, found), u)

    return trace.with_aux(trace.export(trace.y), pullback)


def jvp(f: Function, x: Tree, v: Tree, has_aux: bool = False) -> Tree:
    """Forward mode: return `(f(x), Jv)`, for J = ∂f/∂x.

    `v` has the tree structure and shapes of `x`, and Jv has those of `f(x)`. With `has_aux`, `f`
    returns `(result, aux)`, and `aux` is returned third.

    The pullback u ↦ Jᵀu is linear, so its own pullback, at any u, is v ↦ Jv. Two reverse passes
    therefore give forward mode with no second table of rules. The price is that, like reverse mode,
    it keeps the whole graph in memory.
    """
    trace = Trace(f, x, has_aux)
    tangents = leaves(map_leaves(_direction, trace.x, v))
    u = [variable(np.ones_like(raw(output))) for output in trace.outputs]
    pulled = pull_back(trace.outputs, u, trace.inputs, create_graph=True)
    pushed = pull_back(pulled, tangents, u, trace.needs_graph(v))
    return trace.with_aux(trace.export(trace.y), trace.export(with_leaves(trace.y, pushed), v))


def hvp(f: Function, x: Tree, v: Tree) -> Tree:
    """Hv, the Hessian of the scalar `f` at `x` times `v`, without forming H (Pearlmutter, 1994)."""
    return vjp(grad(f), x)[1](v)  # H is symmetric, so vᵀH will do


def _direction(like: Tensor, value: object) -> Tensor:
    """Convert a tangent or cotangent to a tensor, and check that it has the shape of `like`."""
    check_real_variable(value)
    if not (isinstance(value, Tensor) and is_tracked(value)):
        value = tensor(raw(value), like.dtype, like.device)
    if value.shape != like.shape:
        raise ValueError(f"the vector has shape {value.shape}, but must have shape {like.shape}")
    return value


def jacobian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that gives all first derivatives, in shape `f(x).shape + x.shape`.

    It calls `f` once. For trees, each leaf of the result of `f` is replaced by a tree with the
    structure of `x`.

    The backward pass is batched over the entries of the result. If `x` has far fewer entries,
    forward mode is batched over those instead. Either works in chunks, whose gradients hold at most
    2²⁴ numbers, or else one row of the Jacobian. An infinite slope does not spread NaN to other
    entries. For a small function that is called often, `jit(jacobian(f))` saves building the graph.
    """
    return Transformed(_jacobian, f, argnums, has_aux)


def hessian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Like `jacobian`, for all second derivatives, in shape `f(x).shape + x.shape + x.shape`."""
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)


def _jacobian(
    f: Function, argnums: Argnums, has_aux: bool, args: Arguments, kwargs: Keywords
) -> Tree:
    trace = trace_call(f, argnums, has_aux, args, kwargs)
    xs, ys = trace.inputs, trace.outputs
    strips = list(zip(xs, _strips(trace), strict=True)) if xs and ys else []
    blocks = [
        with_leaves(trace.x, [strip[rows].reshape(y.shape + x.shape) for x, strip in strips])
        for y, rows in zip(ys, _places(ys), strict=True)
    ]
    if not trace.needs_graph():
        blocks = map_leaves(Tensor, blocks)
    return trace.with_aux(trace.export(with_leaves(trace.y, blocks)))


def _strips(trace: Trace) -> list[Array]:
    """Return, for each input x, the Jacobian of all outputs: (total output size, *x.shape).

    In forward mode, x's axes come flattened. The mode is chosen by an estimate of its cost.
    """
    xs, y, create_graph = trace.inputs, _joined(trace.outputs), trace.needs_graph()
    values = [raw(y), *map(raw, xs), *[node.out for node in trace.nodes if node.parents]]
    n_entries = max(sum(kinds.concrete(value).size for value in values), 1)
    if (y.size - 2 * sum(x.size for x in xs)) * n_entries > _NODE * len(values):
        # Forward mode, as in `jvp`: Jᵀu is linear in u, and its Jacobian is Jᵀ. A custom rule
        # that takes no tensors leaves only reverse mode.
        with suppress(TypeError, AttributeError, NotImplementedError), np.errstate(all="ignore"):
            u = variable(np.ones_like(raw(y)))
            pulled = _joined(gradients(y, xs, u, create_graph=True))
            (columns,) = _rows(pulled, [u], create_graph, 2 * n_entries)
            return [columns[at].T.astype(x.dtype) for x, at in zip(xs, _places(xs), strict=True)]
    return _rows(y, xs, create_graph, n_entries)


def _rows(y: Tensor, xs: list[Tensor], create_graph: bool, n_entries: int) -> list[Array]:
    """Return the Jacobian of the vector `y` for each of `xs`, in shape (y.size, *x.shape).

    Row i is the gradient of y[i], and i is batched over as many entries as `_CHUNK` allows.
    `n_entries` is the number of gradient entries that one row's backward pass computes.
    """

    def gradients_at(i: Array | int) -> list[Array]:
        with recording(True):
            entry = gather(y, i)  # an index tells the NaN guard that the other entries are ignored
        found = gradients(entry, xs, None, True, create_graph)
        return [g if create_graph else raw(g) for g in found]

    if not y.size:
        return [np.zeros_like(x if create_graph else raw(x), shape=(0, x.size)) for x in xs]
    if y.size == 1:
        return [g[None] for g in gradients_at(0)]
    entries, step = devices.module_of(y).arange(y.size), max(_CHUNK // n_entries, 1)
    chunks = []
    for start in range(0, y.size, step):
        batch = Batch(min(step, y.size - start))
        found = gradients_at(batch.hide(entries[start : start + step]))
        batch.running = False
        chunks.append([stacked(g, batch) for g in found])
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]


@recording(True)
def _joined(parts: list[Tensor]) -> Tensor:
    """Flatten the tensors and concatenate them into one vector."""
    flat = [part.ravel() for part in parts]
    return cast(Tensor, np.concatenate(flat)) if len(flat) > 1 else flat[0]


def _places(parts: list[Tensor]) -> list[slice]:
    """Return the slice that each part occupies in `_joined(parts)`."""
    edges = itertools.accumulate([part.size for part in parts], initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))
