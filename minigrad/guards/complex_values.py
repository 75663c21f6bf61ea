"""Complex values pass only through the ops that are known to be right for them.

A formula for real numbers, such as Σx² for a squared norm, often runs on complex ones and gives a
wrong answer. So every op refuses them, unless `ops/complex_numbers.py` lists it.
"""

import functools
import weakref

import numpy as np

from minigrad.arrays.types import Function
from minigrad.core import Node, Primitive, Tensor
from minigrad.core.graph import Graph
from minigrad.guards.custom import is_ours, name_of

ADMITTED: set[Function] = set()  # NumPy's functions, and the forward functions of primitives
_complex_nodes: weakref.WeakSet[Node] = weakref.WeakSet()


def is_complex(value: object) -> bool:
    """Whether a number, an array or a tensor is complex, or a list holds one that is."""
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    dtype = getattr(value, "dtype", None)
    return dtype.kind == "c" if isinstance(dtype, np.dtype) else isinstance(value, complex)


def real_only(function: Function, ours: Function) -> Function:
    """`ours`, the library's version of a NumPy function, refusing complex arguments."""

    @functools.wraps(ours, updated=())
    def checked(*args: object, **kwargs: object) -> object:
        if is_complex(args) or (kwargs and is_complex(list(kwargs.values()))):
            raise _refusal(name_of(function))
        return ours(*args, **kwargs)

    return checked


def check_result(op: Primitive, result: Tensor) -> None:
    """`op` has given a complex result."""
    _check_admitted(op)
    if result.node is not None:
        _complex_nodes.add(result.node)


def check_graph(graph: Graph) -> None:
    """An op may also turn complex arguments into a real result, which the forward pass misses."""
    if _complex_nodes:
        for node, wanted in graph.items():
            if any(parent in _complex_nodes for parent in wanted.values()):
                _check_admitted(node.op)


def check_real_result(value: object) -> None:
    if is_complex(value):
        raise TypeError(
            "only a real result can be differentiated, and this one is complex: take its abs() or "
            ".real, or stack its .real and .imag"
        )


def check_real_variable(value: object) -> None:
    if is_complex(value):
        raise TypeError(
            "a gradient is taken only for real values: pass a complex one's real and imaginary "
            "parts, and join them as x + 1j * y"
        )


def _check_admitted(op: Primitive) -> None:
    """An op that only moves entries needs no listing, and a user's op is the user's to check."""
    built_in = is_ours(op.forward) or isinstance(op.forward, np.ufunc)
    # `checkpoint` and its kin stand for other ops, which are checked themselves.
    composite = getattr(op.forward, "__module__", "").startswith("minigrad.functional")
    if built_in and op.needs_values and not composite and op.forward not in ADMITTED:
        raise _refusal(op.name)


def _refusal(name: str) -> TypeError:
    return TypeError(
        f"{name} does not take complex values in minigrad: write it with abs(z), z.real, z.imag "
        "and z.conj(), or pass z.numpy() if no gradient is needed"
    )
