"""`where`, `clip` and other ops that choose between values, entry by entry.

An entry that is not chosen gets a gradient of exactly 0, so that a NaN there does not spread.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, devices
from minigrad.arrays.devices import module_of
from minigrad.arrays.kinds import Tracer
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import Tensor, implements, primitive, raw, recording
from minigrad.core.backward import between
from minigrad.guards.custom import unsupported
from minigrad.guards.views import array_if_0d, scalar_if_0d
from minigrad.ops.helpers import arrays, only_where, operands
from minigrad.ops.indexing import replace


@primitive(selects=True)
def chosen(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)


chosen.vjp(1)(
    lambda g, out, condition, a, b: only_where(raw(condition).astype(bool, copy=False), g)
)
chosen.vjp(2)(lambda g, out, condition, a, b: only_where(np.logical_not(raw(condition)), g))


@implements(np.where)
def where(condition: ArrayLike, *branches: ArrayLike) -> Array | tuple[Array, ...]:
    """Return `a` where the condition holds and `b` elsewhere, for `branches` (a, b)."""
    if not branches:
        return np.nonzero(raw(condition))
    if len(branches) != 2:
        raise ValueError("np.where takes both branches or neither")
    condition, a, b = operands(condition, *branches)
    if not devices.is_array(raw(condition)):  # CuPy takes no plain bool here
        condition = module_of(a if isinstance(a, Tensor) else b).asarray(condition)
    condition = condition.detach() if isinstance(condition, Tensor) else condition
    return array_if_0d(chosen(condition, a, b))


@implements(np.select)
def select(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> Array:
    if len(condlist) != len(choicelist):
        raise ValueError("np.select needs one choice for each condition")
    *choices, default = arrays(*choicelist, default)
    for condition, choice in zip(condlist[::-1], choices[::-1], strict=True):
        default = np.where(condition, choice, default)
    return default


@np.errstate(all="ignore")  # entries outside the piece's condition may be invalid for it
def _on_all_entries(piece: Function, x: Array, args: Arguments, kw: Keywords) -> Any:
    """Apply `piece` to all of `x`, and not only to the entries that meet its condition.

    That is right only for an elementwise function, so first check the graph of a trial call.
    """
    probe = Tensor(raw(x).astype(float).ravel())
    probe.requires_grad = True
    with recording(True):
        node = getattr(piece(probe, *args, **kw), "node", None)
    for step in between([probe.node], node) if node and probe.node else []:
        if step.parents and not (step.op.elementwise or step.op is chosen):
            raise unsupported("np.piecewise", "a function that mixes entries, under jit or vmap")
    return piece(x, *args, **kw)


@implements(np.piecewise)
def piecewise(x: ArrayLike, condlist: Any, funclist: Any, *args: object, **kw: object) -> Array:
    """Apply each function to the entries that meet its condition. The last true condition wins."""
    x = arrays(x)[0]
    single = not isinstance(condlist, list | tuple) and np.ndim(condlist) <= x.ndim
    single = single or (x.ndim > 0 and np.isscalar(condlist[0]))
    conditions = [raw(c).astype(bool) for c in arrays(x, *([condlist] if single else condlist))[1:]]
    if len(funclist) == len(conditions) + 1:
        conditions.append(np.logical_not(functools.reduce(np.logical_or, conditions)))
    if len(funclist) != len(conditions):
        raise ValueError("np.piecewise needs a function for each condition, and at most one more")
    y: Array = np.zeros_like(raw(x))
    for condition, piece in zip(conditions, funclist, strict=True):
        if isinstance(condition, Tracer):  # `jit` and `vmap` cannot gather entries by a mask
            values = _on_all_entries(piece, x, args, kw) if callable(piece) else piece
            y = np.where(condition, values, y).astype(x.dtype, copy=False)
        elif not callable(piece):
            y = replace(y, condition, piece)
        elif (entries := x[condition]).size:
            y = replace(y, condition, piece(entries, *args, **kw))
    return y


@primitive(elementwise=True, selects=True)
def clipped(a: Array, low: float, high: float) -> Array:
    """`clip` for a float array and two numbers as bounds: a fast path that is one op."""
    return np.minimum(np.maximum(a, low), high)


clipped.vjp(lambda g, out, a, low, high: only_where((out == a) | (a != a), g))


@implements(np.clip)
def clip(
    a: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    *,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
) -> Array:
    """An entry that lies exactly on a bound keeps its whole gradient, as in PyTorch."""
    a, low, high = operands(a, min if a_min is None else a_min, max if a_max is None else a_max)
    if not np.isscalar(a):
        if a.dtype.kind in "iu":  # a bound that the integers cannot reach is no bound
            low = None if isinstance(low, int) and low <= np.iinfo(a.dtype).min else low
            high = None if isinstance(high, int) and high >= np.iinfo(a.dtype).max else high
        # All three are promoted at once: two at a time can give a wider type.
        given = [getattr(v, "dtype", v) for v in (a, low, high) if v is not None]
        a = a.astype(np.result_type(*given), copy=False)
    if low is None and high is None:
        return +a
    lowest, highest = -math.inf if low is None else low, math.inf if high is None else high
    numbers = isinstance(lowest, int | float) and isinstance(highest, int | float)
    if numbers and isinstance(a, Tensor) and a.dtype.kind == "f" and lowest < highest:
        return clipped(a, lowest, highest)
    if low is not None:
        a = np.where((a < low) | (low != low), low, a)  # a NaN bound gives NaN, as in NumPy
    return scalar_if_0d(a if high is None else np.where((a > high) | (high != high), high, a))


@implements(np.nan_to_num)
def nan_to_num(
    x: Array,
    *,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Array:
    if x.dtype.kind != "f":
        return x.copy()
    largest = float(np.finfo(x.dtype).max)
    fills = [nan, largest if posinf is None else posinf, -largest if neginf is None else neginf]
    return select([np.isnan(x), x == np.inf, x == -np.inf], fills, x).astype(x.dtype, copy=False)


implements(np.real_if_close)(lambda a, tol=100: a)


@implements(np.tril)
def tril(m: Array, k: int = 0) -> Array:
    return np.where(module_of(m).tri(*m.shape[-2:], k=k, dtype=bool), m, m.dtype.type(0))


@implements(np.triu)
def triu(m: Array, k: int = 0) -> Array:
    return np.where(module_of(m).tri(*m.shape[-2:], k=k - 1, dtype=bool), m.dtype.type(0), m)
