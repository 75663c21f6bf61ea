"""The derivatives of a tensor for chosen inputs, returned and not added to `.grad`."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from minigrad.core import Node, Tensor
from minigrad.core.backward import between
from minigrad.core.tensor import differentiate
from minigrad.guards.complex_values import check_real_variable


def gradients(
    output: Tensor,
    inputs: Tensor | Iterable[Tensor],
    gradient: ArrayLike | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> list[Tensor]:
    """The derivative of `output` for each of `inputs`, leaving every `.grad` alone.

    An input that the output does not depend on gets zeros. See `Tensor.backward` for the rest.
    """
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    check_real_variable(inputs)
    return gradients_of_any(output, inputs, gradient, retain_graph, create_graph)


def gradients_of_any(
    output: Tensor,
    inputs: Sequence[Tensor],
    gradient: ArrayLike | None,
    retain_graph: bool | None,
    create_graph: bool,
) -> list[Tensor]:
    """`gradients`, for complex inputs too: a part of a backward pass may end at any value."""
    if any(x.node is None for x in inputs):
        raise RuntimeError("every input of gradients() needs requires_grad=True")
    targets, found = {x.node for x in inputs if x.node}, {}
    if output.node or output._severed_at:
        graph = between(targets, output.node) if output.node else {}
        found = differentiate(output, graph, targets, gradient, retain_graph, create_graph)
    return [found_or_zeros(found, x) for x in inputs]


def found_or_zeros(found: dict[Node, Tensor], x: Tensor) -> Tensor:
    return found[x.node] if x.node in found else Tensor(np.zeros_like(x._array))
