"""The engine: the tensor, the op and the backward pass."""

from minigrad.core.dispatch import implements
from minigrad.core.engine import (
    Leaf,
    Node,
    Patch,
    Primitive,
    Rule,
    Tensor,
    ancestors,
    gradients,
    inside_transform,
    is_recording,
    no_grad,
    primitive,
    raw,
    recording,
    tensor,
)

__all__ = [
    "Leaf",
    "Node",
    "Patch",
    "Primitive",
    "Rule",
    "Tensor",
    "ancestors",
    "gradients",
    "implements",
    "inside_transform",
    "is_recording",
    "no_grad",
    "primitive",
    "raw",
    "recording",
    "tensor",
]
