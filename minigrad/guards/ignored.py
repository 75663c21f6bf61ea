"""The NaN guard: an entry that the result does not use gets gradient 0, whatever its slope.

In `where(x > 0, sqrt(x), 0)`, a negative entry brings the gradient g = 0 to the rule of sqrt, which
multiplies it by a slope of NaN, and 0·NaN is NaN. But a 0 in g does not show that an entry was
ignored: in cos √x at 0, sqrt gets g = 0 and has an infinite slope, yet the derivative is −½.

So the guard works out which entries are *used*. Beside each gradient it sends a *marker* back
through the same rules: an array of the same shape, with NaN for a used entry and 0 for an ignored
one. Rules are linear in g, so a NaN reaches exactly the entries that a used one depends on. Where
an entry is ignored and its gradient is not finite, that gradient is set to 0.

That takes three times as long, and is seldom needed. So on the CPU the plain backward pass is tried
first, and is kept if its result is finite. On a GPU that test would make the host wait, so the
markers are always sent.
"""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol, runtime_checkable

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import Node, Patch, Primitive, Tensor, is_recording, raw, recording
from minigrad.core.backward import backward_pass, between
from minigrad.core.graph import ChainRule, Gradients, Graph, Parents, Pass
from minigrad.core.sums import GradientSums
from minigrad.core.tensor import as_tensors
from minigrad.guards.anomaly import watched

# An op that mixes entries, as a matrix product does, can spread an ignored NaN to used entries.
# Such an op can register `rule(g, used, out, wanted, *args)` here, under its forward function.
# `used` is a boolean mask of the result's shape.
MASKED_RULES: dict[Function, Function] = {}


@runtime_checkable
class Composite(Protocol):
    """An op that wraps a graph of other ops, as `checkpoint` does. The guard enters that graph."""

    def unfolded(
        self, wanted: Collection[int], args: Arguments, kwargs: Keywords
    ) -> AbstractContextManager[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        """Build that graph, and yield its outputs and its input for each `wanted` position."""


def run_guarded(
    run: Pass, graph: Graph, seed: Array, targets: Collection[Node], retain: bool, step: ChainRule
) -> dict[Node, Array]:
    """Call `run`, a backward pass, and keep the NaNs of ignored entries out of its gradients."""
    if not (selecting := _selecting_ops(graph)):
        return run(graph, seed, targets, retain, watched(step))
    # With `create_graph`, a branch that `where` did not take must be masked out even if its slope
    # is finite, since its second derivative may not be.
    mask_zeros = isinstance(seed, Tensor) and any(op.needs_values for op in selecting)
    with np.errstate(invalid="ignore", divide="ignore"):
        if devices.device_of(seed) == "cpu" and not mask_zeros:
            with suppress(FloatingPointError):  # from `detect_anomaly`
                found = run(graph, seed, targets, True, watched(step))
                if all(devices.surely_finite(raw(g)) for g in found.values()):
                    if not retain:
                        _free(graph)
                    return found
        guard = _Guard(graph, seed, step, mask_zeros)
        return run(graph, seed, targets, retain, watched(guard.chain_rule))


def _selecting_ops(graph: Graph) -> list[Primitive]:
    """Return the ops of the graph that may ignore a computed entry, such as `where` or indexing.

    Indexing an input, as in `x[0]`, does not count: no rule has yet to multiply by a slope there.
    """
    selecting = []
    inputs: set[Node] = set()  # the inputs, and the nodes that only rearrange their entries
    for node, wanted in graph.items():
        if not wanted or (not node.op.needs_values and inputs.issuperset(wanted.values())):
            inputs.add(node)
        elif node.op.selects:
            selecting.append(node.op)
    return selecting


def _free(graph: Graph) -> None:
    for node, wanted in graph.items():
        if wanted:
            node.free()


class _Guard:
    """The markers of one backward pass, and the chain rule that uses them.

    `unguarded` is the plain chain rule. With `mask_zeros`, an ignored entry's gradient is masked
    out even where it is 0, which keeps that entry out of the gradient's own graph.
    """

    def __init__(self, graph: Graph, seed: Array, unguarded: ChainRule, mask_zeros: bool):
        self.mask_zeros, self.unguarded = mask_zeros, unguarded
        self.markers = GradientSums(graph, raw(seed))
        # The nodes whose entries are all used, at first the output. They need no marker.
        self.all_used = set(self.markers.totals)

    def marker_of(self, node: Node) -> Any:
        """Remove and return a node's accumulated marker. None means that all entries are used."""
        marker = self.markers.totals.pop(node, None)
        if node.parents and node.op.overwrites_gradient:
            marker = self.markers.writable(node, marker)
        return None if node in self.all_used else marker

    def chain_rule(self, node: Node, g: Array, wanted: Parents) -> Gradients:
        """Send both the gradient and the marker back through one node, and return the gradients."""
        op, marker = node.op, self.marker_of(node)
        if marker is None and not op.selects:
            self.all_used.update(wanted.values())
            return self.unguarded(node, g, wanted)
        if (masked := getattr(op, "masked_backward", None)) and not is_recording.get():
            gradients, used = masked(g, wanted, np.broadcast_to(np.isnan(marker), g.shape))
            markers = {
                at: np.where(used[at], np.nan, np.zeros_like(node.args[at])) for at in wanted
            }
        elif isinstance(op, Composite):
            gradients, markers = self._through(op, node, g, marker, wanted)
        else:
            marker = np.full_like(node.out, np.nan) if marker is None else marker
            markers = _markers_of_arguments(node, marker, wanted)
            gradients = self._masked_rule(node, g, marker, wanted)
        self.all_used.update(parent for at, parent in wanted.items() if markers[at] is None)
        self.markers.add(node, wanted, markers)
        if not op.needs_values:  # it only moves entries, and so makes no NaN
            return gradients
        return {at: self._cleaned(gradients[at], markers[at]) for at in wanted}

    def _masked_rule(self, node: Node, g: Array, marker: Array, wanted: Parents) -> Gradients:
        """Apply the op's rule from `MASKED_RULES` if it has one, and else its ordinary rules."""
        if (rule := MASKED_RULES.get(node.op.forward)) is None:
            return self.unguarded(node, g, wanted)
        out, args = as_tensors(node) if is_recording.get() else (node.out, node.args)
        return rule(g, np.isnan(marker), out, wanted, *args)

    def _cleaned(self, grad: Any, marker: Any) -> object:
        """Return `grad` with 0 at the ignored entries whose gradient is not finite."""
        if grad is None or marker is None or isinstance(grad, Patch):
            return grad
        used = np.isnan(marker)
        harmless = np.isfinite(raw(grad))
        if self.mask_zeros:
            harmless = harmless & (raw(grad) != 0)
        return np.where(used | harmless, grad, 0)

    def _through(
        self, op: Composite, node: Node, g: Any, marker: Any, wanted: Collection[int]
    ) -> tuple[Gradients, Gradients]:
        """Run a guarded pass through a composite's own graph. Return gradients and markers.

        If the composite has several outputs, `g` and `marker` are dicts by the output's position.
        """
        shares, marks = (g, marker) if isinstance(g, dict) else ({0: g}, {0: marker})
        higher_order = is_recording.get()
        args = as_tensors(node)[1] if higher_order else node.args
        with op.unfolded(wanted, args, node.kwargs) as (outputs, inputs), recording(True):
            total = sum(
                np.sum(_used_part(outputs[i], marks[i] if marks else None) * share)
                for i, share in shares.items()
            )
            assert isinstance(total, Tensor) and total.node is not None
            nodes = [x.node for x in inputs if x.node is not None]
            graph, ones = between(nodes, total.node), np.ones_like(raw(total))
            seed = Tensor(ones) if higher_order else ones
            guard = _Guard(graph, seed, self.unguarded, self.mask_zeros)
            found = backward_pass(graph, seed, nodes, True, guard.chain_rule)
        gradients = {at: found.get(x) for at, x in zip(wanted, nodes, strict=True)}
        return gradients, {at: guard.marker_of(x) for at, x in zip(wanted, nodes, strict=True)}


def _used_part(output: Tensor, marker: Array | None) -> Any:
    return output if marker is None else np.where(np.isnan(marker), output, 0)


def _markers_of_arguments(node: Node, marker: Array, wanted: Collection[int]) -> Gradients:
    """Mark each argument's entries that the result's used entries depend on. None means all."""
    op, values = node.op, [node.out, *node.args]
    if marker.dtype.kind == "c":  # NaN in both parts, since a real argument keeps only one
        marker = marker * (1 + 1j)
    if op.elementwise and not op.selects:
        return dict.fromkeys(wanted, marker)
    if op.needs_values and not op.selects:  # a NaN among the values must not pass for a marker
        values = [np.where(np.isfinite(v), v, 1) if _is_floats(v) else v for v in values]
    with recording(False), suppress(np.linalg.LinAlgError):
        return op.pullback(marker, values[0], wanted, values[1:], node.kwargs)
    return dict.fromkeys(wanted)


def _is_floats(value: Any) -> bool:
    return devices.is_array(value) and value.dtype.kind in "fc"


def _matrix_product(
    g: Array, used: Array, out: Array, wanted: Collection[int], a: Array, b: Array
) -> Gradients:
    """The masked rule of a @ b: a row of a or a column of b is zeroed if no result uses it."""
    if a.ndim == 1 or b.ndim == 1:  # a vector counts as one row, or as one column
        left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        shape = len(left), right.shape[1]
        both = _matrix_product(g.reshape(shape), used.reshape(shape), out, wanted, left, right)
        return {at: both[at].reshape((a, b)[at].shape) for at in wanted}
    return (
        g @ np.where(used.any(axis=-2, keepdims=True), b, 0).mT if 0 in wanted else None,
        np.where(used.any(axis=-1, keepdims=True), a, 0).mT @ g if 1 in wanted else None,
    )


MASKED_RULES[np.matmul] = _matrix_product
