"""A view, such as `h[0]` or `h.T`, shares memory with its base, and must see what is written there.

A write gives the base a new node, and perhaps new memory. So a view remembers the steps that led
from the base to it, and takes them again when the base has changed.
"""

import functools
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from minigrad.arrays import Array
from minigrad.arrays.kinds import memory_of
from minigrad.arrays.types import Arguments, Function
from minigrad.core import Node, Primitive, Scalar, Tensor, is_recording, recording

Result = TypeVar("Result", bound=Array)


def scalar_if_0d(result: Result) -> Result:
    """For an op whose last step gives a 0-d array where NumPy gives a scalar, as in `a @ b`."""
    if result.ndim:
        return result
    scalar: Any = _recast(result, Scalar) if isinstance(result, Tensor) else result[()]
    return cast(Result, scalar)


def array_if_0d(result: Result) -> Result:
    """For an op such as `np.copy`, whose result is never a scalar."""
    return _recast(result, Tensor) if type(result) is Scalar else result


def _recast(x: Any, kind: type[Tensor]) -> Any:
    twin = kind(x._array, x.node)
    twin._severed_at = x._severed_at
    return twin


@dataclass(slots=True)
class Step:
    """`op(a, *options)`, where `a` is the result of the `earlier` step, or else the base."""

    earlier: "Step | None"
    op: Primitive
    options: Arguments

    def taken_from(self, base: Array) -> Any:
        steps: list[Step] = [self]
        while steps[-1].earlier:
            steps.append(steps[-1].earlier)
        for step in reversed(steps):
            base = Primitive.__call__(step.op, base, *step.options)
        return base


class View(Tensor):
    """A tensor that looks into `base`. One that was made under `no_grad` is not `followed`."""

    __slots__ = ("_base_version", "_value", "base", "followed", "step")

    def __init__(self, value: Tensor, source: Tensor, op: Primitive, options: Arguments):
        self._value, self.grad, self._version, self._severed_at = value, None, 0, value._severed_at
        self.base: Tensor | None = source
        self.step, self.followed = Step(None, op, options), is_recording.get()
        if isinstance(source, View) and source.base is not None:
            self.base, self.step = source.base, Step(source.step, op, options)
            self.followed &= source.followed
        self._base_version = self.base._version

    def _current(self) -> Tensor:
        if self.base is not None and self.base._version != self._base_version:
            with recording(self.followed):
                self._value = self.step.taken_from(self.base)
            self._base_version = self.base._version
        return self._value

    # Giving a view an array or a node of its own, as `requires_grad = True` does, ends the link.

    @property
    def _array(self) -> Array:
        return self._current()._array

    @_array.setter
    def _array(self, array: Array) -> None:
        self._current()._array, self.base = array, None

    @property
    def node(self) -> Node | None:
        return self._current().node

    @node.setter
    def node(self, node: Node | None) -> None:
        self._current().node, self.base = node, None


class ViewOp(Primitive):
    """An op whose result may share memory with its first argument. Its rule reads no value."""

    needs_values = False
    immutable = Primitive.immutable | {tuple}  # a shape, or an index whose arrays are copies

    @classmethod
    def of(cls, forward: Function, selects: bool = False) -> Primitive:
        op = cls(forward, selects=selects)
        functools.update_wrapper(op, forward, updated=())
        return op

    def __call__(self, *args: Any, **kwargs: object) -> Any:
        source = args[0]
        if type(source) is Scalar:  # NumPy first makes a new array of it
            source = _recast(source, Tensor)
            source._array = source._array.copy()
            args = source, *args[1:]
        result = Primitive.__call__(self, *args)
        if isinstance(source, Tensor) and memory_of(result._array) is memory_of(source._array):
            return View(result, source, self, args[1:])
        return result


view_op = ViewOp.of
