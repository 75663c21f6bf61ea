"""Accumulating gradients: a value that is used several times gets the sum over its uses.

A float16 sum stops growing at 2048, where adding 1 is lost to rounding. So the gradient of a
float16 value is float32 all through the backward pass, and is rounded once, when it is returned.
"""

from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.arrays.batched import Batched
from minigrad.arrays.numerics import unbroadcast
from minigrad.arrays.reading import Readable
from minigrad.core import hooks
from minigrad.core.graph import Gradients, Graph, Node, Parents


def widened(a: Array) -> Array:
    """Cast float16 to float32, in which long sums neither stall nor overflow. Leave other types."""
    return a.astype(np.float32) if a.dtype.char == "e" else a


class Patch:
    """A sparse gradient: zero outside a small part, as the gradient that `x[t]` gives x is.

    A rule may return one in place of an array. Taking T slices of x then costs T small additions in
    the backward pass, and not T arrays of x's size.
    """

    def add_to(self, total: Array | None) -> Array:
        """Return `total` plus this gradient. `total` may be overwritten, and None means zeros."""
        raise NotImplementedError


class GradientSums:
    """The running gradient of each node that the backward pass has reached but not yet visited."""

    def __init__(self, graph: Graph, seed: Array):
        root = next(reversed(graph))
        self.totals = {root: widened(seed)}
        self.float16_nodes = set() if self.totals[root] is seed else {root}
        # The nodes whose total was allocated here. Nothing else refers to it, so `+=` is safe.
        self.owned: set[Node] = set()
        self.are_tensors = isinstance(seed, Readable)  # `Readable` is the base class of `Tensor`
        self.kind: type = type(seed) if self.are_tensors else np.ndarray
        self.usual: set[type] = {self.kind}  # gradients of these types need no conversion
        if type(seed) is np.ndarray:  # NumPy computes faster with scalars than with 0-d arrays
            self.usual |= {np.float64, np.float32}

    def add(self, node: Node, parents: Parents, gradients: Gradients) -> None:
        """Add the `gradients` that the rules of `node` returned to the totals of its `parents`.

        Each gradient is first given the shape and dtype of its argument, so rules need not do that.
        """
        totals = self.totals
        if type(node.out) is not np.ndarray:
            gradients = hooks.on_tracer(node, parents, gradients)
        for position, parent in parents.items():
            grad, arg = gradients[position], node.args[position]
            if (dtype := arg.dtype).itemsize == 2:  # float16
                dtype = np.dtype(np.float32)
                self.float16_nodes.add(parent)
            if type(grad) not in self.usual:
                if grad is None:
                    continue
                if isinstance(grad, Patch):
                    totals[parent] = grad.add_to(self.writable(parent, totals.get(parent)))
                    self.owned.add(parent)
                    continue
                grad = self._as_kind(grad, arg)
            if grad.shape != arg.shape:  # the op broadcast this argument
                grad = unbroadcast(widened(grad), arg.shape, node.op.name)
            if grad.dtype is not dtype:
                # A real argument keeps the real part: see ops/complex_numbers.py.
                grad = (grad if dtype.kind == "c" else grad.real).astype(dtype, copy=False)

            if parent not in totals:
                totals[parent] = grad
            elif parent in self.owned and type(grad) is type(totals[parent]) is np.ndarray:
                totals[parent] += grad
            else:
                totals[parent] = totals[parent] + grad
                self.owned.add(parent)

    def writable(self, node: Node, total: Any) -> Any:
        """Return a node's `total` as an array that may be overwritten, copying it if need be.

        A NumPy scalar is immutable, so it is always copied. None stays None.
        """
        ours = node in self.owned and not isinstance(total, np.generic)
        return total if ours or total is None else np.copy(total)

    def _as_kind(self, grad: Array, arg: Array) -> Array:
        """Convert a rule's result to a tensor if the pass is recorded, and else to a raw array."""
        if isinstance(grad, Readable):
            return grad if self.are_tensors else grad._array
        device = devices.device_of(arg)
        if type(grad) is Batched and not self.are_tensors and devices.device_of(grad) == device:
            return grad  # `asarray` would spend an op on making a scalar a 0-d array
        array = devices.asarray(grad, device)
        return self.kind(array) if self.are_tensors else array
