"""The points at which the guards attach. `guards/__init__.py` replaces these functions.

A guard is a check that turns what would be a wrong gradient into the right one, or into an error.
The bodies here are the behaviour without guards. They are all that the engine needs for a program
that makes no mistake and writes into no tensor.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays.types import Arguments, Array, Function, Keywords
from minigrad.core.graph import ChainRule, Gradients, Graph, Node, Parents, Pass

if TYPE_CHECKING:  # for annotations only: both files import this one
    from minigrad.core.primitive import Primitive
    from minigrad.core.tensor import Tensor

# Most ops skip `before_op` and `after_op`. A guard that must see every op adds an entry here.
alerts: dict[object, Any] = {}


def before_op(
    op: "Primitive", args: Arguments, values: list[object], parents: Parents, kwargs: Keywords
) -> None:
    """Called before an op that is given keywords, or something other than tensors and numbers.

    It is also called if an argument was cut from its graph, and while `alerts` has an entry.
    It may change `values` (the arguments as raw arrays), `parents` and `kwargs` in place.
    """


def after_op(op: "Primitive", args: Arguments, result: "Tensor") -> "Tensor":
    """Check and return an op's result: after `before_op`, or if it is no NumPy array of floats."""
    return result


def on_failure(function: Function, args: Arguments, kwargs: Keywords) -> None:
    """Called when an op or a NumPy function has failed. It may raise a clearer error."""


def on_define(function: Function) -> Function:
    """Called when a function is registered as an op or a rule. Return the function to use."""
    return function


def on_unknown(tensor: "Tensor", function: Function, args: Arguments, kwargs: Keywords) -> object:
    """Handle a NumPy function that has no version for tensors, or that is given `out=`."""
    return NotImplemented


def on_access(array: Array, purpose: Literal["write", "expose", "share"]) -> None:
    """Called before a tensor's array is written, exposed to the user, or shared by `detach`."""


def on_tracer(node: Node, parents: Parents, gradients: Gradients) -> Gradients:
    """Adjust the gradients from a node whose result is not a NumPy array. `vmap` uses this."""
    return gradients


def on_seed(output: "Tensor", weights: ArrayLike | None) -> "Tensor":
    """Return the gradient that a backward pass starts from: ones, or the user's `weights`."""
    return cast("Tensor", np.add(np.zeros_like(output), 1 if weights is None else weights))


def around_backward(
    run: Pass, graph: Graph, seed: Array, targets: Collection[Node], retain: bool, step: ChainRule
) -> dict[Node, Array]:
    """Run a backward pass. `run` is `backward_pass`, and the rest are its arguments."""
    return run(graph, seed, targets, retain, step)
