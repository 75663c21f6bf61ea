"""The forward pass: an op computes its result, and adds a node to the graph.

Derivative rules are written in plain `np.*` calls. An ordinary backward pass hands them raw
arrays. With `create_graph` it hands them tensors, so that the gradient gets a graph of its own and
can be differentiated again, to any order.
"""

import functools
from collections.abc import Callable, Collection
from typing import TypeAlias, overload

from numpy import generic, ndarray

from minigrad.arrays.types import Arguments, Array, Function, Keywords
from minigrad.core import hooks
from minigrad.core.graph import Gradients as Gradients
from minigrad.core.graph import Node, is_recording
from minigrad.core.tensor import Scalar, Tensor

Rule: TypeAlias = Function
Decorator: TypeAlias = Callable[[Function], "Primitive"]


def is_tracked(value: object) -> bool:
    """Whether a computation on `value` would be recorded."""
    return isinstance(value, Tensor) and value.node is not None and is_recording.get()


class Primitive:
    """A function of raw arrays, with the rules that say how gradients flow back through it.

    Given raw arrays, it returns a raw array. Given a tensor, it returns a tensor.
    """

    needs_values = True  # whether its rules read more than the arguments' shapes
    overwrites_gradient = False  # whether its rules write into `g`
    immutable = frozenset({float, complex, int, bool, str, type(None)})  # these need no guard

    def __init__(self, forward: Function, elementwise: bool = False, selects: bool = False):
        self.forward, self.elementwise, self.selects = forward, elementwise, selects
        self.name: str = getattr(forward, "__name__", "primitive")
        self.rules: dict[int, Rule] = {}
        self.joint_rule: Rule | None = None

    @overload
    def __call__(self, first: Tensor, /, *args: object, **kwargs: object) -> Tensor: ...
    @overload
    def __call__(self, /, *args: object, **kwargs: object) -> Array: ...
    def __call__(self, /, *args: object, **kwargs: object) -> Array:
        values, parents = list(args), {}
        has_tensor = False
        usual = not (kwargs or hooks.alerts)  # whether the call can do without the guards
        for position, arg in enumerate(args):
            if isinstance(arg, Tensor):
                values[position], has_tensor = arg._array, True
                if (node := arg.node) is not None:
                    parents[position] = node
                elif arg._severed_at:
                    usual = False
            elif type(arg) not in self.immutable:
                usual = False
        if not usual and (has_tensor or kwargs):
            hooks.before_op(self, args, values, parents, kwargs)

        try:
            out: Array = self.forward(*values, **kwargs)
        except (TypeError, ValueError):
            hooks.on_failure(self, values, kwargs)
            raise
        if not has_tensor:
            return out

        if isinstance(out, generic):  # NumPy gives a scalar for a 0-d result
            out = out[...]
        node = Node(self, values, kwargs, out, parents) if parents and is_recording.get() else None
        if usual and type(out) is ndarray and out.dtype.kind == "f":
            return Tensor(out, node) if out.ndim else Scalar(out, node)
        return hooks.after_op(self, args, Tensor(out, node))

    def vjp(self, position: int | Rule = 0) -> Rule:
        """Register `rule(g, out, *args, **kwargs)`, the gradient for one argument.

        `g` is the gradient of the result `out`. Use `@op.vjp` for the first argument and
        `@op.vjp(1)` for the second. The engine undoes broadcasting and restores the dtype.
        If `out` is float16, `g` is float32.
        """

        def register(rule: Rule, position: int = 0) -> Rule:
            self.rules[position] = hooks.on_define(rule)
            return rule

        if callable(position):
            return register(position)
        return functools.partial(register, position=position)

    def vjps(self, rule: Rule) -> Rule:
        """Register `rule(g, out, wanted, *args, **kwargs)`, for all arguments at once.

        It returns a sequence or dict with a gradient at each position that is in `wanted`.
        """
        self.joint_rule = hooks.on_define(rule)
        return rule

    def pullback(
        self, g: Array, out: Array, wanted: Collection[int], args: Arguments, kwargs: Keywords
    ) -> Gradients:
        """The gradients of the arguments at the `wanted` positions, given `g`, that of `out`."""
        if self.joint_rule is not None:
            return self.joint_rule(g, out, wanted, *args, **kwargs)
        gradients = {}
        for position in wanted:
            if (rule := self.rules.get(position)) is None:
                raise NotImplementedError(
                    f"{self.name} has no derivative for argument {position}: "
                    f"add one with @{self.name}.vjp({position}), or detach that argument"
                )
            gradients[position] = rule(g, out, *args, **kwargs)
        return gradients

    def __reduce__(self) -> str:
        """Pickled by name, like the function that it replaces."""
        return getattr(self, "__qualname__", self.name)


@overload
def primitive(forward: Function) -> Primitive: ...
@overload
def primitive(*, elementwise: bool = ..., selects: bool = ...) -> Decorator: ...
def primitive(
    forward: Function | None = None, *, elementwise: bool = False, selects: bool = False
) -> object:
    """Decorator that makes a function of raw arrays an op. Add its rules with `.vjp`.

        >>> @primitive
        ... def cube(a): return a**3
        >>> @cube.vjp
        ... def _(g, out, a): return g * 3 * a**2

    `selects` marks an op that may ignore some entries of its input, as `where` does. `elementwise`
    marks one that treats each entry alone, so that the NaN of an ignored entry can be dropped.
    """
    if forward is None:
        return functools.partial(primitive, elementwise=elementwise, selects=selects)
    op = Primitive(hooks.on_define(forward), elementwise, selects)
    return functools.update_wrapper(op, forward, updated=())
