"""Writing into tensors, allowed only where no gradient can be lost, and unusual ufunc calls."""

import operator
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.core import Tensor, dispatch, implements, raw
from minigrad.ops.indexing import plain_index
from minigrad.ops.operands import arrays, is_tracked, operand
from minigrad.ops.special import logsumexp


@implements(operator.setitem)
def assign(x: Tensor, index: Any, value: Any) -> None:
    """`x[index] = value`."""
    value = operand(value, x)
    if is_tracked(x) or is_tracked(value):
        raise RuntimeError(
            "an assignment into an array cannot be differentiated: use "
            "minigrad.replace(x, index, value), which returns a new tensor, or write under no_grad"
        )
    x.edit()[plain_index(index)] = raw(value)


@implements(operator.iadd)
def augmented_assign(ufunc: Any, x: Tensor, other: Any) -> Array:
    """`x += other` and its like. With a gradient at stake, the name is bound to a new tensor."""
    other = operand(other, x)
    if is_tracked(x) and x.is_leaf:
        raise RuntimeError(
            "a leaf that requires a gradient cannot change in place: "
            "update it under no_grad, or write x = x + ... for a new value"
        )
    if is_tracked(x) or is_tracked(other):
        result = ufunc(x, other)
        if not x.ndim:  # like a NumPy scalar, which `+=` simply replaces
            return result
        if result.shape != x.shape:
            raise ValueError(
                f"a result of shape {result.shape} does not fit in place of one of {x.shape}: "
                "if the broadcasting is meant, write x = x + ..."
            )
        return result.astype(x.dtype, copy=False) if x.dtype.kind == "f" else result
    ufunc(x.data, raw(other), out=x.edit())
    return x


_UFUNC_METHODS: dict[tuple[Any, str], Any] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.maximum, "reduce"): np.max,
    (np.minimum, "reduce"): np.min,
    (np.logaddexp, "reduce"): logsumexp,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "accumulate"): np.cumprod,
}


@implements(np.ufunc)
def unusual_ufunc_call(ufunc: Any, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
    """A ufunc that we lack, one of a ufunc's methods, or a call with `out=` or `where=`."""
    name = dispatch.name_of(ufunc)
    if ufunc not in dispatch.IMPLEMENTATIONS:
        raise dispatch.unsupported(name)
    if method == "outer" and not kwargs:
        a, b = arrays(*inputs)
        return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)
    if (ufunc, method) in _UFUNC_METHODS:
        return _UFUNC_METHODS[ufunc, method](*inputs, **{"axis": 0} | kwargs)
    if method != "__call__":
        raise TypeError(
            f"minigrad cannot differentiate {name}.{method}: write it with supported functions, "
            "or pass x.numpy() if no gradient is needed"
        )
    if ufunc is np.vecdot and set(kwargs) == {"axis"}:
        return dispatch.call(ufunc, inputs, kwargs)
    if set(kwargs) != {"out"}:
        raise TypeError(f"{name} on tensors does not take {', '.join(kwargs)}: leave that out")
    (out,) = kwargs["out"]
    if any(map(is_tracked, (*inputs, out))):
        raise TypeError(
            f"{name} cannot write a tracked result into an array (by out= or by `array += x`): "
            "write `array = array + x`"
        )
    ufunc(*map(raw, inputs), out=out.edit() if isinstance(out, Tensor) else out)
    return out
