"""Reverse-mode automatic differentiation. Read the files in this order:

graph.py      a `Node` is one recorded call, and points at the nodes of its arguments
tensor.py     a `Tensor` is an array with a node. `np.tanh(x)` and `x * y` call its primitives
primitive.py  the forward pass: a `Primitive` computes its result and adds a node to the graph
backward.py   the backward pass visits the nodes, newest first, and applies the chain rule
sums.py       a value that is used several times gets the sum of the gradients from its uses
hooks.py      where the checks in `guards/` attach. A first reading can skip every `hooks.` call

A *raw* array is a NumPy or CuPy array, as opposed to a tensor. A tensor is *tracked* if it has a
node. The *gradient of a value* is the derivative of the final output with respect to that value,
and has the value's shape.
"""

from minigrad.core.graph import Leaf, Node, ancestors, clock, is_recording, no_grad, recording
from minigrad.core.primitive import Primitive, Rule, is_tracked, primitive
from minigrad.core.sums import Patch
from minigrad.core.tensor import IMPLEMENTATIONS, Scalar, Tensor, implements, raw

__all__ = ["Leaf", "Node", "ancestors", "clock", "is_recording", "no_grad", "recording"]
__all__ += ["Patch", "Primitive", "Rule", "implements", "is_tracked", "primitive"]
__all__ += ["IMPLEMENTATIONS", "Scalar", "Tensor", "raw"]
