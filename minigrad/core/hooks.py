"""The points at which the guards attach. `guards/__init__.py` replaces these functions.

A guard turns what would be a wrong gradient into the right one, or into an error. The bodies here
are all that the engine needs for a program that makes no mistake and writes into no tensor.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays.types import Arguments, Array, Function, Keywords
from minigrad.core.graph import Gradients, Graph, Node, Parents, Pass, Step

if TYPE_CHECKING:
    from minigrad.core.primitive import Primitive
    from minigrad.core.tensor import Tensor

alerts: dict[object, Any] = {}  # while this is not empty, every op calls the first two hooks


def before_op(
    op: "Primitive", args: Arguments, values: list[object], parents: Parents, kwargs: Keywords
) -> None:
    """An op is given something other than tensors and numbers."""


def after_op(op: "Primitive", args: Arguments, result: "Tensor") -> "Tensor":
    """Such an op has run, or any op has given something other than a NumPy array of floats."""
    return result


def on_failure(function: Function, args: Arguments, kwargs: Keywords) -> None:
    """An op or a NumPy function has raised an error, which may deserve a better message."""


def on_define(function: Function) -> Function:
    """A function becomes an op or a rule."""
    return function


def on_unknown(tensor: "Tensor", function: Function, args: Arguments, kwargs: Keywords) -> object:
    """A NumPy function is not in the table, or is given `out=`."""
    return NotImplemented


def on_access(array: Array, purpose: Literal["write", "expose", "share"]) -> None:
    """A tensor's memory is to be written now, lent to the user, or shared with another tensor."""


def on_stand_in(node: Node, parents: Parents, gradients: Gradients) -> Gradients:
    """A node whose result is no NumPy array has given gradients for these parents: see `vmap`."""
    return gradients


def on_seed(output: "Tensor", weights: ArrayLike | None) -> "Tensor":
    """The gradient that a backward pass starts from: 1, or the weight of each entry of `output`."""
    return cast("Tensor", np.add(np.zeros_like(output), 1 if weights is None else weights))


def around_backward(
    run: Pass, graph: Graph, seed: Array, targets: Collection[Node], retain: bool, step: Step
) -> dict[Node, Array]:
    """A backward pass is to be run."""
    return run(graph, seed, targets, retain, step)
