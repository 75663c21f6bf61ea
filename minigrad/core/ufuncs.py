"""A short cut through `Primitive` for NumPy's ufuncs, which are most of the ops in any graph.

On small arrays the bookkeeping costs more than the arithmetic. These subclasses do what
`Primitive` does, without its loops, for the usual call: tracked host arrays and Python numbers.
Any other call takes the general path, which is also their test oracle. You can skip this file.
"""

import functools
from typing import Any

import numpy as np
from numpy import ndarray

from minigrad.arrays import Array
from minigrad.core.engine import Node, Primitive, Rule, Tensor, is_recording, observer
from minigrad.guards.safety import clock

_NO_KEYWORDS: dict[str, Any] = {}
_blank = object.__new__


def _recorded(op: Primitive, args: tuple[Any, ...], out: Array, parents: dict[int, Node]) -> Tensor:
    """`Tensor(out, Node(op, args, {}, out, parents))`, without the calls of two constructors."""
    node, result = _blank(Node), _blank(Tensor)
    node.op, node.args, node.kwargs = op, args, _NO_KEYWORDS
    node.out, node.parents, node.time = out, parents, next(clock)
    result.data, result.node, result.grad = out, node, None
    return result


@functools.lru_cache(maxsize=256)
def _constant(number: float, dtype: Any) -> Array:
    """A number as a 0-d array. NumPy would make one each time, which doubles a small op's cost."""
    return np.broadcast_to(np.array(number, dtype), ())  # read-only, since graphs share it


class Unary(Primitive):
    def __init__(self, ufunc: Any, rule: Rule, selects: bool = False):
        super().__init__(ufunc, elementwise=True, selects=selects)
        self.rules[0] = rule

    def call(self, a: Any) -> Array:
        x = a.data
        if type(x) is ndarray and x.ndim and a.node and is_recording.get() and not observer.get():
            out = self.forward(x)
            return _recorded(self, (x,), out, {0: a.node})
        return self(a)

    def pullback(self, g: Array, out: Array, wanted: Any, args: Any, kwargs: Any) -> Any:
        return (self.rules[0](g, out, args[0]),)


class Binary(Primitive):
    def __init__(self, ufunc: Any, first: Rule, second: Rule, selects: bool = False):
        super().__init__(ufunc, elementwise=True, selects=selects)
        self.rules.update({0: first, 1: second})

    def call(self, a: Any, b: Any) -> Array:
        parents = {}
        x, y = a, b
        if type(a) is not float and type(a) is not int:
            if not isinstance(a, Tensor) or type(x := a.data) is not ndarray:
                return self(a, b)
            if a.node:
                parents[0] = a.node
        if type(b) is not float and type(b) is not int:
            if not isinstance(b, Tensor) or type(y := b.data) is not ndarray:
                return self(a, b)
            if b.node:
                parents[1] = b.node
        if not parents or not is_recording.get() or observer.get():
            return self(a, b)
        out = self.forward(x, y)
        if type(out) is not ndarray:  # NumPy gives a scalar for 0-d arrays
            out = out[...]
        return _recorded(self, (x, y), out, parents)

    def pullback(self, g: Array, out: Array, wanted: Any, args: Any, kwargs: Any) -> Any:
        a, b = args
        return (
            self.rules[0](g, out, a, b) if 0 in wanted else None,
            self.rules[1](g, out, a, b) if 1 in wanted else None,
        )


class Arithmetic(Binary):
    """+, −, × and ÷, which often have a number on one side. 0 is left out, as it equals −0."""

    def call(self, a: Any, b: Any) -> Array:
        if type(b) is float or type(b) is int:
            tensor, number, at = a, b, 0
        elif type(a) is float or type(a) is int:
            tensor, number, at = b, a, 1
        else:
            return Binary.call(self, a, b)
        x, node = tensor.data, tensor.node
        usual = type(x) is ndarray and x.ndim and node and number
        if not usual or not is_recording.get() or observer.get():
            return Binary.call(self, a, b)
        c = _constant(number, x.dtype)
        args = (c, x) if at else (x, c)
        return _recorded(self, args, self.forward(*args), {at: node})


def from_ufunc(ufunc: Any, *rules: Rule, selects: bool = False) -> Unary | Binary:
    """The op for a ufunc of one or two arguments, given a rule for each."""
    if len(rules) == 1:
        return Unary(ufunc, rules[0], selects)
    kind = Arithmetic if ufunc in (np.add, np.subtract, np.multiply, np.divide) else Binary
    return kind(ufunc, rules[0], rules[1], selects)
