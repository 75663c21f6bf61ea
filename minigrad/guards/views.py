"""Views of tensors. A view such as `h[0]` or `h.T` must see what is written into its base, h.

A tracked write gives the base a new node, and perhaps new memory. So a view remembers the ops that
led from the base to it, and applies them again when the base has changed.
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
    """Turn a 0-d result into a scalar, for an op where NumPy gives one, such as vector @ vector."""
    if result.ndim:
        return result
    scalar: Any = _recast(result, Scalar) if isinstance(result, Tensor) else result[()]
    return cast(Result, scalar)


def array_if_0d(result: Result) -> Result:
    """Turn a `Scalar` into a 0-d tensor, for an op that never gives a scalar, such as `np.copy`."""
    return _recast(result, Tensor) if type(result) is Scalar else result


def _recast(x: Any, kind: type[Tensor]) -> Any:
    """Return a tensor of the class `kind` with the same array and node as `x`."""
    twin = kind(x._array, x.node)
    twin._cut_at = x._cut_at
    return twin


@dataclass(slots=True)
class Step:
    """One link in the chain of ops from a base to its view.

    It computes `op(a, *options)`, where `a` is the result of the `earlier` step, or else the base.
    """

    earlier: "Step | None"
    op: Primitive
    options: Arguments

    def taken_from(self, base: Array) -> Any:
        """Apply the whole chain, up to and including this step, to `base`."""
        steps: list[Step] = [self]
        while steps[-1].earlier:
            steps.append(steps[-1].earlier)
        for step in reversed(steps):
            base = Primitive.__call__(step.op, base, *step.options)
        return base


class View(Tensor):
    """A tensor that shares the memory of `base`, and whose array and node follow writes into it.

    `step` is the last of the ops that lead from the base to the view. `followed` says whether the
    graph records them, and is false for a view that was made under `no_grad`.
    """

    __slots__ = ("_base_version", "_value", "base", "followed", "step")

    def __init__(self, value: Tensor, source: Tensor, op: Primitive, options: Arguments):
        self._value, self.grad, self._version, self._cut_at = value, None, 0, value._cut_at
        self.base: Tensor | None = source
        self.step, self.followed = Step(None, op, options), is_recording.get()
        if isinstance(source, View) and source.base is not None:
            self.base, self.step = source.base, Step(source.step, op, options)
            self.followed &= source.followed
        self._base_version = self.base._version

    def _current(self) -> Tensor:
        """Return the view's value, computed again if the base has changed since the last time."""
        if self.base is not None and self.base._version != self._base_version:
            with recording(self.followed):
                self._value = self.step.taken_from(self.base)
            self._base_version = self.base._version
        return self._value

    # Giving a view an array or a node of its own, as `requires_grad = True` does, detaches it
    # from its base.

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
    """An op that may return a view of its first argument, as `reshape` does.

    Its rule only rearranges the gradient, and reads no saved value.
    """

    needs_values = False
    immutable = Primitive.immutable | {tuple}  # a shape, or an index whose arrays are copies

    @classmethod
    def of(cls, forward: Function, selects: bool = False) -> Primitive:
        """Decorator, also named `view_op`: like `primitive`, for an op that may return a view."""
        op = cls(forward, selects=selects)
        functools.update_wrapper(op, forward, updated=())
        return op

    def __call__(self, *args: Any, **kwargs: object) -> Any:
        source = args[0]
        if type(source) is Scalar:  # a scalar has no views: NumPy copies it into an array first
            source = _recast(source, Tensor)
            source._array = source._array.copy()
            args = source, *args[1:]
        result = Primitive.__call__(self, *args)
        if isinstance(source, Tensor) and memory_of(result._array) is memory_of(source._array):
            return View(result, source, self, args[1:])
        return result


view_op = ViewOp.of
