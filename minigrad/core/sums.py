"""Adding up gradients: a value that is used several times gets the sum of their gradients.

A float16 sum stops growing at 2048, where adding 1 is lost to rounding. So the gradient of a
float16 value is float32 all through the backward pass, and is rounded once, when it is returned.
"""

from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.arrays.numerics import unbroadcast
from minigrad.arrays.reading import Readable
from minigrad.core import hooks
from minigrad.core.graph import Gradients, Graph, Node, Parents


def widened(a: Array) -> Array:
    """float16 as float32, in which long sums neither stall nor overflow."""
    return a.astype(np.float32) if a.dtype.char == "e" else a


class Patch:
    """A gradient that is zero outside a small part, such as that of `x[t]`.

    A rule may return one in place of an array, so that T slices cost O(T), not T full arrays.
    """

    def add_to(self, total: Array | None) -> Array:
        """The sum of this and `total`, which may be overwritten. None stands for zeros."""
        raise NotImplementedError


class GradientSums:
    """The gradient so far of each node that is still waiting for its turn."""

    def __init__(self, graph: Graph, seed: Array):
        root = next(reversed(graph))
        self.totals = {root: widened(seed)}
        self.float16_nodes = set() if self.totals[root] is seed else {root}
        self.owned: set[Node] = set()  # where the total was made here, so nothing else holds it
        self.are_tensors = isinstance(seed, Readable)
        self.kind: type = type(seed) if self.are_tensors else np.ndarray
        self.usual: set[type] = {self.kind}  # the types that need no conversion
        if type(seed) is np.ndarray:  # NumPy computes faster with scalars than with 0-d arrays
            self.usual |= {np.float64, np.float32}

    def add(self, node: Node, parents: Parents, gradients: Gradients) -> None:
        """Add what the rules of `node` gave for its arguments to the totals of their nodes."""
        totals = self.totals
        if type(node.out) is not np.ndarray:
            gradients = hooks.on_stand_in(node, parents, gradients)
        for position, parent in parents.items():
            grad, like = gradients[position], node.args[position]
            if (dtype := like.dtype).itemsize == 2:
                dtype = np.dtype(np.float32)
                self.float16_nodes.add(parent)
            if type(grad) not in self.usual:
                if grad is None:
                    continue
                if isinstance(grad, Patch):
                    totals[parent] = grad.add_to(self.writable(parent, totals.get(parent)))
                    self.owned.add(parent)
                    continue
                grad = self._as_kind(grad, like)
            if grad.shape != like.shape:
                grad = unbroadcast(widened(grad), like.shape, node.op.name)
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
        """A node's total, or None, in a form that may be overwritten. A scalar takes no write."""
        ours = node in self.owned and not isinstance(total, np.generic)
        return total if ours or total is None else np.copy(total)

    def _as_kind(self, grad: Array, like: Array) -> Array:
        """A tensor if the gradient's graph is being made, and otherwise a raw array."""
        if isinstance(grad, Readable):
            return grad if self.are_tensors else grad._array
        array = devices.asarray(grad, devices.device_of(like))
        return self.kind(array) if self.are_tensors else array
