"""Whole Jacobians and Hessians: one backward pass for a batch of rows, or of columns."""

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

_CHUNK = 2**24  # entries: what the gradients of all a graph's values may hold, for all rows
_NODE = 20_000  # entries: arithmetic on so many costs as much as differentiating one node's rule


def vjp(f: Function, x: Tree, has_aux: bool = False) -> Tree:
    """Reverse mode: `(f(x), pullback)`, where `pullback(u)` is uᵀJ, in the form of `x`.

    `u` has the form of `f(x)`. The pullback may be called many times. `has_aux` appends `aux`.
    """
    trace = Trace(f, x, has_aux)

    def pullback(u: Tree) -> Tree:
        cotangents = leaves(map_leaves(_direction, trace.y, u))
        found = pull_back(trace.outputs, cotangents, trace.inputs, trace.needs_graph(u))
        return trace.export(with_leaves(trace.x, found), u)

    return trace.with_aux(trace.export(trace.y), pullback)


def jvp(f: Function, x: Tree, v: Tree, has_aux: bool = False) -> Tree:
    """Forward mode: `(f(x), Jv)`, where `v` has the form of `x`. `has_aux` appends `aux`.

    The pullback u ↦ Jᵀu is linear, so its own pullback, at any u, is v ↦ Jv. Two reverse passes
    therefore give forward mode with no second table of rules.

    So, like reverse mode, it keeps the whole graph in memory.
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
    """A tangent or cotangent, as a tensor that matches `like`."""
    check_real_variable(value)
    if not (isinstance(value, Tensor) and is_tracked(value)):
        value = tensor(raw(value), like.dtype, like.device)
    if value.shape != like.shape:
        raise ValueError(f"the vector has shape {value.shape}, but must have shape {like.shape}")
    return value


def jacobian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """All first derivatives, of shape `f(x).shape + x.shape`. It calls `f` once.

    For trees, each leaf of the result of `f` is replaced by a tree in the form of `x`.

    The backward pass is batched over the entries of the result, or forward mode over those of `x`
    if they are far fewer. Either goes in chunks, whose gradients hold at most 2²⁴ numbers, or one
    row's. An infinite slope stays in its own entry. For a small function that is called often,
    `jit(jacobian(f))` saves building the graph.
    """
    return Transformed(_jacobian, f, argnums, has_aux)


def hessian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """All second derivatives, of shape `f(x).shape + x.shape + x.shape`."""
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
    """For each input, the derivatives of all the outputs' entries, which lie along axis 0."""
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
    """Reverse mode: the gradient of y[i], with i batched over as many entries as memory allows."""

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
    flat = [part.ravel() for part in parts]
    return cast(Tensor, np.concatenate(flat)) if len(flat) > 1 else flat[0]


def _places(parts: list[Tensor]) -> list[slice]:
    """Where each part lies in what `_joined` makes of them."""
    edges = itertools.accumulate([part.size for part in parts], initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))
