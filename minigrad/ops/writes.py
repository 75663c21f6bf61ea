"""Writing into tensors: allowed only where no gradient can be lost."""

import operator
from typing import Any

import numpy as np

from minigrad import dispatch
from minigrad.backend import Array
from minigrad.dispatch import implements
from minigrad.engine import Tensor, is_recording, raw
from minigrad.ops.indexing import plain_index
from minigrad.ops.operands import operand


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and is_recording.get()


@implements(operator.setitem)
def assign(x: Tensor, index: Any, value: Any) -> None:
    """`x[index] = value`."""
    value = operand(value, x)
    if _is_tracked(x) or _is_tracked(value):
        raise RuntimeError(
            "an assignment into an array cannot be differentiated: use "
            "minigrad.replace(x, index, value), which returns a new tensor, or write under no_grad"
        )
    x.edit()[plain_index(index)] = raw(value)


@implements(operator.iadd)
def augmented_assign(ufunc: Any, x: Tensor, other: Any) -> Array:
    """`x += other` and its like. With a gradient at stake, the name is bound to a new tensor."""
    other = operand(other, x)
    if _is_tracked(x) and x.is_leaf:
        raise RuntimeError(
            "a leaf that requires a gradient cannot change in place: "
            "update it under no_grad, or write x = x + ... for a new value"
        )
    if _is_tracked(x) or _is_tracked(other):
        return ufunc(x, other)
    ufunc(x.data, raw(other), out=x.edit())
    return x


@implements(np.ufunc)
def unusual_ufunc_call(ufunc: Any, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
    """A ufunc that we lack, one of a ufunc's methods, or a call with `out=` or `where=`."""
    name = f"np.{ufunc.__name__}"
    if method != "__call__":
        raise dispatch.unsupported(f"{name}.{method}")
    if ufunc not in dispatch.IMPLEMENTATIONS:
        raise dispatch.unsupported(name)
    if set(kwargs) != {"out"}:
        raise TypeError(f"{name} on tensors does not take {', '.join(kwargs)}: leave that out")
    (out,) = kwargs["out"]
    if any(map(_is_tracked, (*inputs, out))):
        raise TypeError(
            f"{name} cannot write a tracked result into an array (by out= or by `array += x`): "
            "write `array = array + x`"
        )
    ufunc(*map(raw, inputs), out=out.edit() if isinstance(out, Tensor) else out)
    return out
