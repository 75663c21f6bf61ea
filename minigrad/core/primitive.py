"""The forward pass: an op computes its result, and adds a node to the graph.

An op, or *primitive*, is a function out = f(a₀, a₁, ...) of raw (NumPy or CuPy) arrays. For each
argument it has a derivative *rule*, a vector-Jacobian product (VJP). Given g = ∂L/∂out, the
gradient of the final output L, the rule for argument i returns

    ∂L/∂aᵢ = gᵀ · ∂out/∂aᵢ        g has the shape of out, and the result that of aᵢ

without forming the Jacobian ∂out/∂aᵢ. For out = tanh(a), that is g·(1 − out²).

Rules are written in plain `np.*` calls. An ordinary backward pass hands them raw arrays. With
`create_graph` it hands them tensors, so that the gradient gets a graph of its own and can be
differentiated again, to any order.

Calls of `hooks` let the checks in `guards/` step in, and a first reading can skip them.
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
    """Whether an op on `value` would be recorded: it has a node, and `no_grad` is not in force."""
    return isinstance(value, Tensor) and value.node is not None and is_recording.get()


class Primitive:
    """A function of raw arrays, with the rules that say how gradients flow back through it.

    Given raw arrays, it returns a raw array. Given a tensor, it returns a tensor. The flags
    `elementwise` and `selects` are explained under the decorator `primitive`.
    """

    needs_values = True  # whether its rules read the arguments' values, or only their shapes
    overwrites_gradient = False  # whether its rules write into `g`
    # Arguments of these types cannot change before the backward pass, so no guard copies them.
    immutable = frozenset({float, complex, int, bool, str, type(None)})

    def __init__(self, forward: Function, elementwise: bool = False, selects: bool = False):
        self.forward, self.elementwise, self.selects = forward, elementwise, selects
        self.name: str = getattr(forward, "__name__", "primitive")
        self.rules: dict[int, Rule] = {}  # an argument's position -> its rule
        self.joint_rule: Rule | None = None  # or one rule for all the arguments

    @overload
    def __call__(self, first: Tensor, /, *args: object, **kwargs: object) -> Tensor: ...
    @overload
    def __call__(self, /, *args: object, **kwargs: object) -> Array: ...
    def __call__(self, /, *args: object, **kwargs: object) -> Array:
        # 1. Unwrap the tensors: `values` gets their raw arrays, and `parents` their nodes.
        values, parents = list(args), {}
        has_tensor = False
        skip_guards = not (kwargs or hooks.alerts)  # true for most calls
        for position, arg in enumerate(args):
            if isinstance(arg, Tensor):
                values[position], has_tensor = arg._array, True
                if (node := arg.node) is not None:
                    parents[position] = node
                elif arg._cut_at:  # a gradient that was cut from its graph: guards/leaks.py
                    skip_guards = False
            elif type(arg) not in self.immutable:
                skip_guards = False
        if not skip_guards and (has_tensor or kwargs):
            hooks.before_op(self, args, values, parents, kwargs)

        # 2. Compute the result on the raw arrays.
        try:
            out: Array = self.forward(*values, **kwargs)
        except (TypeError, ValueError):
            hooks.on_failure(self, values, kwargs)
            raise
        if not has_tensor:
            return out

        # 3. Record the call as a node if an argument is tracked, and wrap the result.
        if isinstance(out, generic):  # a NumPy scalar, which becomes a 0-d array
            out = out[...]
        node = Node(self, values, kwargs, out, parents) if parents and is_recording.get() else None
        if skip_guards and type(out) is ndarray and out.dtype.kind == "f":  # real floats
            return Tensor(out, node) if out.ndim else Scalar(out, node)
        return hooks.after_op(self, args, Tensor(out, node))

    def vjp(self, position: int | Rule = 0) -> Rule:
        """Register `rule(g, out, *args, **kwargs)`, which returns the gradient of one argument.

        `g` is the gradient of the result `out`. Use `@op.vjp` for the first argument and
        `@op.vjp(1)` for the second. The engine sums the rule's result over any broadcast axes
        and casts it to the argument's dtype. If `out` is float16, `g` is float32.
        """

        def register(rule: Rule, position: int = 0) -> Rule:
            self.rules[position] = hooks.on_define(rule)
            return rule

        if callable(position):  # used as `@op.vjp`, without a position
            return register(position)
        return functools.partial(register, position=position)

    def vjps(self, rule: Rule) -> Rule:
        """Register `rule(g, out, wanted, *args, **kwargs)`, one rule for all the arguments.

        `wanted` holds the positions of the arguments that need a gradient. The rule returns a
        sequence or dict with a gradient at each of those positions.
        """
        self.joint_rule = hooks.on_define(rule)
        return rule

    def pullback(
        self, g: Array, out: Array, wanted: Collection[int], args: Arguments, kwargs: Keywords
    ) -> Gradients:
        """Apply the rules: from g = ∂L/∂out to ∂L/∂args[i], for each position i in `wanted`."""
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
        """Pickle the op by name, like the function that it decorates."""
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

    Two flags help the backward pass to give an unused entry the gradient 0, even where its slope is
    NaN. `selects` marks an op that may ignore some entries of its input, as `np.where` does.
    `elementwise` marks one whose every output entry depends only on the matching input entries.
    """
    if forward is None:
        return functools.partial(primitive, elementwise=elementwise, selects=selects)
    op = Primitive(hooks.on_define(forward), elementwise, selects)
    return functools.update_wrapper(op, forward, updated=())
