"""The points at which the guards attach. `guards/__init__.py` fills them in.

A guard turns what would be a wrong gradient into the right one, or into an error. On a first
reading, take `around_backward(one_pass)` as `one_pass.run()`, `after_op` as giving back its
`result`, `on_define(f)` as `f` and `on_seed` as 1, and skip the others.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from minigrad.arrays.types import Arguments, Array, Function, Keywords

if TYPE_CHECKING:
    from minigrad.core.backward import BackwardPass
    from minigrad.core.primitive import Primitive
    from minigrad.core.tensor import Node, Tensor

# An op is called. The usual call, from tensors and numbers to an array of floats, skips the
# guards unless there is an alert.
alerts: dict[object, Any] = {}
before_op: Callable[["Primitive", Arguments, list[Any], dict[int, "Node"], Keywords], None]
after_op: Callable[["Primitive", Arguments, "Tensor"], "Tensor"]
on_failure: Callable[[str, Arguments], None]

# A user's function becomes an op or a rule.
on_define: Callable[[Function], Function]

# A NumPy function is not in the table, may have been given the wrong arguments, or is given `out=`.
on_unknown: Callable[[Function, "Tensor"], Function]
on_mismatch: Callable[[Function, Function, Arguments, Keywords], None]
on_out: Callable[[Function, Arguments, Keywords], Array]

# A tensor's memory is about to be written, is handed to the user, or is shared with another tensor.
on_write: Callable[[Array], None]
on_lend: Callable[[Array], None]
on_share: Callable[[Array], None]

# A node whose result is a stand-in has given gradients for these parents: see `vmap`.
on_stand_in: Callable[["Node", dict[int, "Node"], Any], Any]

# A backward pass begins. The first checks where it starts, and the second calls its `run`.
on_seed: Callable[["Tensor", Any], "Tensor"]
around_backward: Callable[["BackwardPass"], dict["Node", "Tensor"]]
