"""Reverse-mode automatic differentiation. Read the files in this order:

tensor.py     a `Tensor` is an array that remembers the `Node` that made it
primitive.py  calling a `Primitive` on tensors computes the result and adds a node
backward.py   the backward pass visits the nodes, newest first, and applies the chain rule
sums.py       adding up the gradients of a value that is used several times
dispatch.py   how `np.tanh(x)` and `x * y` find their primitives
hooks.py      where the guards attach. It says how to read past each hook
"""

from minigrad.core.backward import ancestors, gradients
from minigrad.core.dispatch import implements
from minigrad.core.primitive import (
    Primitive,
    Rule,
    is_recording,
    is_tracked,
    no_grad,
    primitive,
    recording,
)
from minigrad.core.sums import Patch
from minigrad.core.tensor import Leaf, Node, Scalar, Tensor, clock, raw, tensor

__all__ = [
    "Leaf",
    "Node",
    "Patch",
    "Primitive",
    "Rule",
    "Scalar",
    "Tensor",
    "ancestors",
    "clock",
    "gradients",
    "implements",
    "is_recording",
    "is_tracked",
    "no_grad",
    "primitive",
    "raw",
    "recording",
    "tensor",
]
