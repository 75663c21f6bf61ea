"""Writing into tensors, with NumPy's meaning and correct gradients.

A write is *tracked* if the target or the value is. It is then an op: it changes the memory in
place, and gives the tensor a new node, whose parents are its old node and that of the value.

Before its first tracked write the tensor moves to a copy of its memory, so that the nodes recorded
so far keep the values that they saw. Later writes reuse that copy, and the derivative rule works in
place too. So filling n entries one by one costs O(n) in both passes.
"""

import functools
import math
import operator
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, Index, aliasing, devices, indices, kinds
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import Patch, Primitive, Tensor, implements, is_tracked, raw
from minigrad.guards import leaks, memory
from minigrad.guards.arguments import is_complex
from minigrad.guards.views import View


class _OwnedGradient(Patch):
    """A dense gradient that nothing else refers to, so the next rule may overwrite it too."""

    def __init__(self, values: Array):
        self.values = values

    def add_to(self, total: Array | None) -> Array:
        return self.values if total is None else total + self.values


class _Write(Primitive):
    """The op `base[where] = value`, or `base[where] += value` if `adds`."""

    needs_values, overwrites_gradient = False, True

    def __init__(self, name: str, adds: bool):
        super().__init__(self._write, selects=not adds)
        self.name, self.adds, self.joint_rule = name, adds, self._rule

    def _write(self, base: Array, value: Array, where: indices.Plain) -> Array:
        if not indices.is_basic(where) and devices.is_array(value):
            value = value.copy()  # CuPy and NumPy 2.0.0 do not notice if it overlaps `base`
        if self.adds:
            indices.add_into(base, where, value)
        else:
            base[where] = value
        return base

    def _rule(self, g: Array, out: Array, wanted: Collection[int], *args: Any) -> object:
        """The value's gradient is g[where]. The old base's is g, less any overwritten entries."""
        where = args[2]
        if not isinstance(g, Tensor) and not indices.is_basic(where):
            g = kinds.able_to_hold(g, where)
        for_value = g[where].copy() if 1 in wanted else None
        if not self.adds:
            g[where] = 0  # what was overwritten has no effect
        return _OwnedGradient(g), for_value


assignment, accumulation = _Write("assignment", adds=False), _Write("add.at", adds=True)


def _checked_write(op: _Write, x: Array, index: Index, value: Any) -> None:
    """Normalise the index and check its bounds, then `write`."""
    indices.check(x, where := indices.plain(index, memory.frozen))
    write(op, x, where, value)


def write(op: _Write, x: Array, where: indices.Plain, value: Any) -> None:
    """Do `x[where] = value`, or `+=`, for a normalised index that is known to be in bounds."""
    value = devices.operand(value, x)
    if not isinstance(x, Tensor):
        op.forward(x, _for_plain_array(value), where)
        return
    if x.dtype.kind != "c" and is_complex(value):
        raise TypeError(
            f"an array of {x.dtype} would lose a complex value's imaginary part: "
            "make it with dtype=complex"
        )
    base = _base_of(x)
    if is_tracked(x) or is_tracked(value):
        _check_trackable(x, base)
        _tracked_write(op, x, base, where, value)
        return
    _make_room(base, raw(value), where, x._array)
    op.forward(array := x.edit(), raw(value), where)
    if not isinstance(array, kinds.Tracer):  # a tracer has already propagated the write
        aliasing.after_write(array)
    leaks.pass_on_cut([value], base)


implements(operator.setitem)(functools.partial(_checked_write, assignment))
implements(np.add.at)(functools.partial(_checked_write, accumulation))


def _base_of(x: Tensor) -> Tensor:
    """Return the tensor that `x` is a view of, or else `x`."""
    if not isinstance(x, View) or x.base is None:
        return x
    rebound = kinds.memory_of(x._array) is not kinds.memory_of(x.base._array)  # by `.data = ...`
    return x if rebound else x.base


def _for_plain_array(value: object) -> Any:
    """Unwrap a value that is to be written into a raw array. A tracked one is refused."""
    if is_tracked(value):
        raise TypeError(
            "a tracked value cannot be written into a plain array, which would lose its gradient: "
            "make the array with np.zeros_like(x) or np.zeros(shape, like=x), "
            "or write `array = array + x`"
        )
    return raw(value)


def _check_trackable(x: Tensor, base: Tensor) -> None:
    """Raise if the graph cannot record a write into `x`, which is `base` or a view of it."""
    if base.requires_grad and base.is_leaf:
        raise RuntimeError(
            "a leaf that requires a gradient, or a view of one, cannot change in place: "
            "update it under no_grad, or write into a .copy() of it"
        )
    if x.dtype.kind not in "fc":
        raise TypeError(f"an array of {x.dtype} would lose the gradient: use x.astype(float)")
    if isinstance(x, View) and x is not base:
        if x.dtype != base.dtype:
            raise TypeError("z.real and z.imag take no tracked write: write x + 1j * y into z")
        if not x.followed:
            raise RuntimeError("this view was made under no_grad: take it again, outside")
        if not getattr(kinds.concrete(x._array).flags, "writeable", True):
            raise ValueError("this view is read-only: write into a .copy() of it")


def _move(base: Tensor, array: Array) -> None:
    """Give `base` new memory. The new version number makes its views follow."""
    base._array = array
    base._version += 1


def _make_room(base: Tensor, *incoming: object) -> None:
    """Under `jit` or `vmap`, turn a constant's array into a tracer before one is written there."""
    array = kinds.able_to_hold(base._array, *incoming)
    if array is not base._array:
        _move(base, array)
        memory.own(base)


def _tracked_write(op: _Write, x: Tensor, base: Tensor, where: indices.Plain, value: Any) -> None:
    """Write into `x`, which is `base` or a view of it, and record that as an op on `base`."""
    _make_room(base, raw(value), where, x._array)
    alert = memory.volatile(base._array)
    if alert is None or alert.owner is None or alert.owner() is not base:
        _move(base, np.copy(base._array))
        alert = memory.own(base)
    if is_tracked(value):
        value = _fitted(value, x, where, keep_repeats=op.adds)
    if isinstance(x, View) and x is not base:
        where = _in_base(x, base, where, alert)
    base.node = op(base, value, where).node
    base._version += 1


def _fitted(value: Any, x: Tensor, where: indices.Plain, keep_repeats: bool) -> Any:
    """Rewrite `value` so that its gradient is simply g[where], where g is the gradient of x."""
    shape = indices.pick(raw(x), where).shape
    if value.ndim > len(shape):  # an assignment allows extra leading axes of length 1
        value = value.reshape(value.shape[value.ndim - len(shape) :])
    if keep_repeats or not indices.may_repeat(where):
        return value
    # If an index repeats, only one of its values ends up in x, and only that one may get a
    # gradient. Writing the values' serial numbers shows which one. The others become constant
    # copies of it.
    order = devices.module_of(x).arange(math.prod(shape)).reshape(shape)
    scratch = kinds.able_to_hold(np.empty_like(raw(x), order.dtype), where)
    scratch[where] = order
    staying = indices.pick(scratch, where)
    value = np.broadcast_to(value, shape)
    return np.where(staying == order, value, indices.pick(raw(value).ravel(), (staying,)))


def _in_base(x: View, base: Tensor, where: indices.Plain, alert: memory.Volatile) -> indices.Plain:
    """Translate the index `where` into the view `x` into an index into its `base`."""
    if x.step.earlier is None and x.step.op.selects and len(where) == 1 and where[0] is ...:
        plain: indices.Plain = x.step.options[0]  # the usual case, `base[index] += value`
        return plain
    if alert.positions is None:
        alert.positions = devices.module_of(base).arange(base.size).reshape(base.shape)
    # Applying the view's ops to an array of flat positions shows where each of its entries lies.
    positions = indices.pick(x.step.taken_from(alert.positions), where)
    if not base.ndim:
        return (None,) * positions.ndim
    strides = [math.prod(base.shape[axis + 1 :]) or 1 for axis in range(base.ndim)]
    return tuple(positions // step % (n or 1) for step, n in zip(strides, base.shape, strict=True))


def call_with_out(function: Function, args: Arguments, kwargs: Keywords) -> Any:
    """Compute `function(*args, out=out)` as a call and then a write. `out += x` comes here too."""
    options = dict(kwargs)
    out = options.pop("out")
    result = function(*args, **options)
    if out is None:
        return result
    shape = np.shape(result)
    if shape != out.shape and (
        not isinstance(function, np.ufunc) or np.broadcast_shapes(shape, out.shape) != out.shape
    ):
        raise ValueError(
            f"a result of shape {shape} does not fit in place of one of {out.shape}: "
            "if the broadcasting is meant, write x = x + ..."
        )
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"a result of {result.dtype} does not fit in an array of {out.dtype}")
    if isinstance(function, np.ufunc) and _can_replace(out, result):
        _check_trackable(out, out)
        _move(out, result._array)  # so `h += x` costs no more than `h = h + x`
        out.node = result.node
    else:
        write(assignment, out, (...,), result)
    return out


def _can_replace(out: object, result: Tensor) -> bool:
    """Whether `out` can simply take over the array of a tracked `result`, with no copy.

    It can if it is no view, and the two have the same shape, dtype and strides.
    """
    if not (is_tracked(result) and isinstance(out, Tensor) and _base_of(out) is out):
        return False
    old, new = kinds.concrete(out._array), kinds.concrete(result._array)
    return (old.shape, old.dtype, old.strides) == (new.shape, new.dtype, new.strides)


@implements(np.subtract.at)
def subtract_at(a: Array, indices: Index, b: Array) -> None:
    _checked_write(accumulation, a, indices, -devices.operand(b, a))


@implements(np.copyto)
def copyto(dst: Array, src: ArrayLike, *, where: Any = True) -> None:
    write(assignment, dst, (...,), src if where is True else np.where(where, src, dst))


@implements(np.fill_diagonal)
def fill_diagonal(a: Tensor, val: Any) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"fill_diagonal takes a matrix or a cube, not shape {a.shape}")
    steps, val = devices.module_of(a).arange(min(a.shape)), devices.operand(val, a)
    val = val.ravel()[steps % val.size] if np.ndim(val) else val
    write(assignment, a, (steps,) * a.ndim, val)
