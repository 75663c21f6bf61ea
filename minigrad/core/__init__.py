"""Reverse-mode automatic differentiation. Read the files in this order:

graph.py      a `Node` is one recorded call, and points at the nodes of its arguments
tensor.py     a `Tensor` is an array that remembers its node. `backward` starts a pass from there
primitive.py  calling a `Primitive` on tensors computes the result and adds a node
backward.py   the backward pass visits the nodes, newest first, and applies the chain rule
sums.py       adding up the gradients of a value that is used several times
dispatch.py   how `np.tanh(x)` and `x * y` find their primitives
hooks.py      where the guards attach. Each hook's body is what happens without them
"""

from minigrad.core.graph import Leaf, Node, ancestors, clock, is_recording, no_grad, recording
from minigrad.core.primitive import Primitive, Rule, is_tracked, primitive
from minigrad.core.sums import Patch
from minigrad.core.tensor import IMPLEMENTATIONS, Scalar, Tensor, implements, raw

__all__ = ["Leaf", "Node", "ancestors", "clock", "is_recording", "no_grad", "recording"]
__all__ += ["Patch", "Primitive", "Rule", "implements", "is_tracked", "primitive"]
__all__ += ["IMPLEMENTATIONS", "Scalar", "Tensor", "raw"]
