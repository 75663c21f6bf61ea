"""`vmap`: write a function for one row, and run it on all the rows at once.

The function is given `Batched` tracers (arrays/batched.py), or tensors that hold them, which hide
the batch axis. So neither the engine nor any derivative rule knows of the batch. The one exception
is `shared_gradients`, which sums the rows' gradients for a value that they share.
"""

from typing import cast

import numpy as np

from minigrad.arrays import Array, devices, kinds
from minigrad.arrays.batched import RULES, Batch, batches_of
from minigrad.arrays.batching_rules import rule
from minigrad.arrays.types import Arguments, Function, Keywords, Raw
from minigrad.core import IMPLEMENTATIONS, Node, Patch, hooks, primitive, raw
from minigrad.core.primitive import Gradients
from minigrad.functional.transforms import Transformed
from minigrad.functional.trees import Tree, branches, leaves, with_leaves
from minigrad.ops import fourier
from minigrad.ops.indexing import IndexPatch


@primitive
def _hide(rows: Array, batch: Batch) -> Array:
    """The op from an array of shape (batch size, *s) to a tracer of shape s."""
    return batch.hide(rows)


@primitive
def _reveal(x: Array, batch: Batch) -> Array:
    """The inverse of `_hide`. Each of the two is the other's derivative rule."""
    return batch.rows(x)


_hide.needs_values = _reveal.needs_values = False
_hide.vjp(lambda g, out, rows, batch: stacked(g, batch))
_reveal.vjp(lambda g, out, x, batch: _hide(g, batch))


def stacked(x: Array, batch: Batch) -> Array:
    """Return all rows of an array or tensor of shape s as (batch size, *s), without a copy."""
    if batch in batches_of(raw(x)):
        return _reveal(x, batch)
    return np.broadcast_to(x, (batch.size, *np.shape(x)))


def vmap(f: Function, in_axes: Tree = 0, out_axes: Tree = 0) -> Function:
    """Vectorise `f`: apply it to each row of its arguments and stack the results, with no loop.

    in_axes:  the axis that holds the rows, or None for what all rows share. Give one value
              for all arguments, or a tuple with an entry for each. An entry may be a tree with the
              structure of its argument. Keyword arguments have their rows on axis 0.
    out_axes: where the rows go in the results, in the same way.

    Each row draws its own noise from `minigrad.random`, but all share that of `np.random`. A
    function with no batching rule is called row by row. Code that needs a single value where each
    row has its own raises a TypeError:

    - `if x > 0`, `float(x)`, `np.asarray(x)`, `x[x > 0]`: use `np.where`, or return the value.
    - `np.array([a, b])`: use `np.stack`.
    - `table[i]` or `table += x`, for a plain array that all rows share: use `mg.tensor(table)[i]`,
      `table = table + x`, or start from `np.zeros_like(x, shape=...)`.
    - Batch normalisation that updates its running averages: use `.eval()`.

        >>> vmap(np.dot, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0])).tolist()
        [3.0, 4.0]
    """
    return Transformed(_vmap, f, in_axes, out_axes)


def _vmap(f: Function, in_axes: Tree, out_axes: Tree, args: Arguments, kwargs: Keywords) -> Tree:
    axes = _axis_of_each_leaf(in_axes, args, "in_axes") + [0] * len(leaves(kwargs))
    given = list(zip(leaves((args, kwargs)), axes, strict=True))
    rows = {at: _rows_first(x, axis) for at, (x, axis) in enumerate(given) if axis is not None}
    if len(sizes := set(map(len, rows.values()))) != 1:
        raise ValueError(
            f"vmap needs one number of rows, but in_axes={in_axes} picks the sizes "
            f"{sorted(sizes)}: use None for an argument that all rows share"
        )
    batch = Batch(sizes.pop())
    inside = [_hide(rows[at], batch) if at in rows else x for at, (x, _) in enumerate(given)]
    args, kwargs = with_leaves((args, kwargs), inside)
    try:
        with kinds.drawing_through(batch.draw):
            result = f(*args, **kwargs)
    finally:
        batch.running = False
    found = zip(leaves(result), _axis_of_each_leaf(out_axes, result, "out_axes"), strict=True)
    return with_leaves(result, [_result(y, axis, batch) for y, axis in found])


def _axis_of_each_leaf(axes: Tree, tree: Tree, name: str) -> list[int | None]:
    """Expand `axes` into one axis, or None, for each leaf of `tree`.

    `axes` matches the top levels of `tree`, and each of its entries applies to a whole subtree.
    `name` is the parameter's name, for the error message.
    """
    if axes is None or isinstance(axes, int | np.integer):
        return [None if axes is None else int(axes)] * len(leaves(tree))
    ours, theirs = branches(axes), branches(tree)
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        raise ValueError(
            f"{name} must be an integer, None, or a tree of those like the values, but {axes!r} "
            f"stands for {f'entries {list(theirs)}' if theirs is not None else 'one array'}"
        )
    return [axis for key in theirs for axis in _axis_of_each_leaf(ours[key], theirs[key], name)]


def _rows_first(x: Array, axis: int) -> Array:
    """Return a copy of an argument with its mapped `axis` moved to the front."""
    if not devices.is_array(raw(x)) or not -x.ndim <= axis < x.ndim:
        what = f"shape {x.shape}" if devices.is_array(raw(x)) else type(x).__name__
        raise ValueError(
            f"vmap cannot map over axis {axis} of an argument of {what}: pass an array and not "
            "a list, or give in_axes=None for an argument that all rows share"
        )
    # A copy, since the function is free to write into it, as it is under `grad`.
    return (np.moveaxis(cast(Raw, x), axis, 0) if axis else x).copy()


def _result(y: Array, axis: int | None, batch: Batch) -> Array:
    """Turn one result of the mapped function into an array with its rows along `axis`."""
    if axis is None:
        if batch in batches_of(raw(y)):
            raise ValueError("out_axes is None for a result that differs from row to row")
        return y
    if not (devices.is_array(raw(y)) or isinstance(y, int | float | complex | np.generic)):
        raise TypeError(f"vmap stacks arrays and numbers, not {type(y).__name__}: see out_axes")
    rows = cast(Raw, stacked(y, batch))
    return (np.moveaxis(rows, 0, axis) if axis else rows).copy()


def shared_gradients(node: Node, parents: dict[int, Node], gradients: Gradients) -> Gradients:
    """Sum a node's `gradients` over the rows, for each argument that all rows shared.

    This applies only once the `vmap` has returned, as in `grad(vmap(f))`. While it is running, as
    in `vmap(grad(f))`, each row keeps its own gradient.
    """
    if not (batches := batches_of(node.out)):
        return gradients
    results = {position: gradients[position] for position in parents}
    for batch in batches:
        for at, parent in parents.items():
            if not batch.open and batch not in batches_of(getattr(parent, "out", node.args[at])):
                results[at] = _summed(results[at], batch)
    return results


def _summed(grad: Array | Patch, batch: Batch) -> Array | Patch:
    """Sum a gradient over the rows of `batch`. One that has no such axis is returned unchanged."""
    if isinstance(grad, IndexPatch) and len(grad.where) == 1:
        # An embedding's gradient stays sparse. A dense table for each row would be far larger.
        (index,) = grad.where
        if batch.holds(index) and index.dtype.kind != "b":
            return IndexPatch(grad.shape, (batch.rows(index),), stacked(grad.values, batch))
    whole = grad.add_to(None) if isinstance(grad, Patch) else grad
    if batch not in batches_of(raw(whole)):
        return grad
    return whole.total() if batch.holds(whole) else stacked(whole, batch).sum(axis=0)


hooks.on_tracer = shared_gradients


@rule(np.dot, np.inner, np.outer, np.vecdot, np.tensordot, np.einsum, np.kron, np.cross)
@rule(np.linalg.norm, np.trace, np.diag, np.take, np.take_along_axis, np.repeat, np.tile)
@rule(*fourier.FUNCTIONS - RULES.keys())
@rule(np.hstack, np.vstack, np.diff, np.atleast_1d, np.atleast_2d, np.broadcast_arrays)
def _as_for_tensors(batch: Batch, function: Function, *args: object, **kwargs: object) -> object:
    """Reuse our version for tensors, which is written in NumPy calls that have batching rules."""
    try:
        return IMPLEMENTATIONS[function](*args, **kwargs)
    except TypeError:
        return NotImplemented
