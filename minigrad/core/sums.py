"""Adding up gradients: a value that is used several times gets the sum of their gradients.

A float16 sum stops growing at 2048, where adding 1 is lost to rounding. So the gradient of a
float16 value is float32 all through the backward pass, and is rounded once, when it is returned.
"""

import numpy as np

from minigrad.arrays import Array, devices, kinds
from minigrad.core import hooks
from minigrad.core.primitive import Gradients
from minigrad.core.tensor import Node, Tensor, raw


def widened(a: Array) -> Array:
    """float16 as float32, in which long sums neither stall nor overflow."""
    return a.astype(np.float32) if a.dtype == np.float16 else a


class Patch:
    """A gradient that is zero outside a small part, such as that of `x[t]`.

    A rule may return one in place of an array, so that T slices cost O(T), not T full arrays.
    """

    def add_to(self, total: Array | None) -> Array:
        """The sum of this and `total`, which may be overwritten. None stands for zeros."""
        raise NotImplementedError


class GradientSums:
    """The gradient so far of each node that is still waiting for its turn."""

    def __init__(self, root: Node, seed: Array):
        self.totals = {root: widened(seed)}
        self.float16_nodes = set() if self.totals[root] is seed else {root}
        self.owned: set[Node] = set()  # where the total was made here, so nothing else holds it
        self.kind = Tensor if isinstance(seed, Tensor) else np.ndarray

    def add(self, node: Node, parents: dict[int, Node], gradients: Gradients) -> None:
        """Add what the rules of `node` gave for its arguments to the totals of their nodes."""
        totals = self.totals
        if isinstance(node.out, kinds.StandIn):
            gradients = hooks.on_stand_in(node, parents, gradients)
        for position, parent in parents.items():
            grad, like = gradients[position], node.args[position]
            if (dtype := like.dtype).itemsize == 2:
                dtype = np.dtype(np.float32)
                self.float16_nodes.add(parent)
            if type(grad) is not self.kind:
                if grad is None:
                    continue
                if isinstance(grad, Patch):
                    totals[parent] = grad.add_to(self._own(parent))
                    self.owned.add(parent)
                    continue
                grad = self._as_kind(grad, like)
            if grad.shape != like.shape:
                grad = _unbroadcast(grad, like.shape, node.op.name)
            if grad.dtype is not dtype:
                grad = grad.astype(dtype, copy=False)

            if parent not in totals:
                totals[parent] = grad
            elif parent in self.owned and type(grad) is type(totals[parent]) is np.ndarray:
                totals[parent] += grad
            else:
                totals[parent] = totals[parent] + grad
                self.owned.add(parent)

    def take(self, node: Node) -> Array | None:
        """The whole gradient of a node, or None if it got none."""
        if node.parents and node.op.overwrites_gradient:
            self._own(node)
        return self.totals.pop(node, None)

    def _own(self, node: Node) -> Array | None:
        """The total so far, as an array that may be overwritten."""
        scalar = isinstance(self.totals.get(node), np.generic)  # which takes no write
        if scalar or (node in self.totals and node not in self.owned):
            self.totals[node] = np.copy(self.totals[node])
        return self.totals.get(node)

    def _as_kind(self, grad: Array, like: Array) -> Array:
        """A tensor if the gradient's graph is being made, and otherwise a raw array."""
        if isinstance(grad, Tensor):
            return grad if self.kind is Tensor else raw(grad)
        array = devices.asarray(grad, devices.device_of(like))
        return Tensor(array) if self.kind is Tensor else array


def _unbroadcast(grad: Array, shape: tuple[int, ...], name: str) -> Array:
    """Broadcasting copies an entry to many places, so its gradient is the sum over those places."""
    added = grad.ndim - len(shape)
    if added < 0 or any(n not in (1, m) for n, m in zip(shape, grad.shape[added:], strict=True)):
        raise ValueError(f"a rule of {name} gave shape {grad.shape} for an argument of {shape}")
    stretched = [added + axis for axis, n in enumerate(shape) if n != grad.shape[added + axis]]
    return widened(grad).sum((*range(added), *stretched), keepdims=True).reshape(shape)
