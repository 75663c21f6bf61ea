"""Keeping a tracked value from becoming a constant by accident, which loses its gradient.

`.item()`, `.tolist()`, `.numpy()`, `.detach()` and `no_grad` do it on purpose. An implicit
conversion, as in `math.exp(x)` or `np.asarray(x)`, is an error while a backward pass could still
flow through x. So is differentiating through a gradient that has no graph.
"""

import ast
import contextlib
import copy
import inspect
import itertools
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import HostArray
from minigrad.arrays.types import Arguments
from minigrad.core import Leaf, Node, Scalar, Tensor, clock, implements, is_recording, raw
from minigrad.guards.views import View

# -------------------------------------------------------------------------------------- conversions


def is_live(x: Tensor) -> bool:
    """Whether a backward pass from what is computed now could still reach a leaf through `x`."""
    return x.node is not None and is_recording.get() and reaches_a_leaf(x.node)


def reaches_a_leaf(start: Node) -> bool:
    """Whether a leaf is among the ancestors of `start`. Behind a freed node there are none."""
    stack, seen = [start], {start}
    while stack:
        node = stack.pop()
        if isinstance(node, Leaf):
            return True
        stack += set(node.parents.values()) - seen
        seen.update(node.parents.values())
    return False


def _lost_gradient(call: str, way_out: str) -> TypeError:
    return TypeError(
        f"{call} takes a tracked tensor's bare values, which would lose its gradient. {way_out}. "
        "If no gradient is needed, take the values with .numpy()"
    )


@implements(float)
def as_float(x: Tensor) -> float:
    """`float(x)`, which is refused if it would lose a gradient."""
    if is_live(x):  # `math.exp(x)` and `array[0] = x` arrive here too, indistinguishably
        if call := library_call():
            raise _lost_gradient(*call)
        raise TypeError(
            "float() would lose this tensor's gradient. Use .item() to read the value on purpose. "
            "Otherwise compute with NumPy's functions (np.exp, not math.exp), and collect values "
            "with np.stack or in np.zeros(shape, like=x)"
        )
    return float(x.item())


def _asked_by_a_sparse_product() -> bool:
    """Whether SciPy's `sparse @ x` is converting x to an array.

    SciPy leaves that product to x only if x converts to a 0-d array of objects. It asks just as
    `np.asarray(x)` does, so only the call stack tells the two apart.
    """
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 8)
    return any(
        frame.f_code.co_name == "__matmul__"
        and frame.f_globals["__name__"].startswith("scipy.sparse")
        for frame, _ in callers
    )


@implements(np.ndarray.__array__)
def as_array(x: Tensor, dtype: DTypeLike | None, copy: bool | None) -> HostArray:
    """`np.asarray(x)`, which is refused if it would lose a gradient or read from the GPU."""
    if is_live(x):
        if _asked_by_a_sparse_product():
            return np.empty((), object)
        raise _lost_gradient(*(library_call() or compiled_call()))
    if x.device == "gpu":
        raise TypeError("this tensor is on the gpu: use .numpy() to copy it to the host")
    array = np.asarray(raw(x), dtype=dtype, copy=copy)
    if array is raw(x):  # read-only, since memory.py would not see a write through it
        array = array.view()
        array.flags.writeable = False
    return array


@implements(copy.copy)
def duplicate(x: Tensor) -> Tensor:
    """`copy.copy(x)`. A computed tensor's copy stays in the graph, and a leaf's is a new leaf.

    So a copied module has parameters of its own.
    """
    if not x.is_leaf:
        return x.copy()
    twin = Tensor.__new__(Scalar if x._is_scalar else _public_class(x))
    Tensor.__init__(twin, raw(x).copy())
    twin.requires_grad, twin._cut_at = x.requires_grad, x._cut_at
    return twin


@implements(object.__reduce__)
def recipe(x: Tensor) -> tuple[Any, ...]:
    """Tell pickle how to rebuild a leaf or a constant. A computed tensor is refused."""
    if not x.is_leaf:
        raise RuntimeError("a graph cannot be pickled: use .detach() first")
    return _public_class(x), (raw(x),), (None, {"requires_grad": x.requires_grad})


def _public_class(x: Tensor) -> type[Tensor]:
    return Tensor if isinstance(x, View | Scalar) else type(x)


# -------------------------------------------------------------------- values cut from their graph
# A gradient that was taken without `create_graph` depends on the leaves, but has no graph to say
# how. It is *cut from its graph*, and so is whatever is computed from it. Treating it as a constant
# would give a wrong second derivative. `Tensor._cut_at` is the time of the cut, or 0.


class CutFromGraph(Node):
    """The parent that a cut value gets in a recorded op. A backward pass that reaches it raises."""

    __slots__ = ()

    def __init__(self, time: int):
        self.parents, self.time = {}, time


def marked_as_cut(gradients: dict[Node, Tensor], create_graph: bool) -> dict[Node, Tensor]:
    """Mark the results of a backward pass as cut from their graph, unless `create_graph`."""
    if not create_graph and is_recording.get():  # under `no_grad`, the cut is deliberate
        for gradient in gradients.values():
            gradient._cut_at = next(clock)
    return gradients


def pass_on_cut(args: Iterable[object], result: Tensor) -> None:
    """Mark a float or complex `result` as cut from its graph if one of `args` is."""
    for arg in args:
        if isinstance(arg, Tensor) and arg._cut_at > result._cut_at and is_recording.get():
            result._cut_at = arg._cut_at if result.dtype.kind in "fc" else 0


def mark_cut_arguments(args: Arguments, parents: dict[int, Node]) -> None:
    """Add a `CutFromGraph` node to `parents` for each argument that is cut from its graph."""
    for position, arg in enumerate(args):
        if isinstance(arg, Tensor) and arg._cut_at and position not in parents:
            parents[position] = CutFromGraph(arg._cut_at)


def check_whole(nodes: Iterable[Node]) -> None:
    """Raise if a backward pass would reach a freed node, or a value cut from its graph."""
    for node in nodes:
        if not node.parents and type(node) is not Leaf:
            if type(node) is CutFromGraph:
                raise RuntimeError(
                    "this depends on a gradient that was taken without create_graph=True: pass "
                    "that to differentiate through it, or .detach() it to hold it constant"
                )
            raise RuntimeError(
                "this graph was freed by an earlier backward pass: pass retain_graph=True to that "
                "pass, or .detach() values that are carried from one step to the next"
            )


# ------------------------------------------------------------------------ finding the call at fault
# For error messages: which call tried to convert a tracked tensor, and what to write instead.
#
# NumPy tells a tensor only that it is being converted, so the call is read from Python's stack.


_CALLBACK = (
    "If your function closes over a network, call SciPy inside `with mg.no_grad():`, where "
    "mg.grad still works"
)
_DOT = "For X.dot(w) write X @ w, since an array's own methods do not look for tensors"
_COLLECT = (
    "Compute with NumPy's functions on the tensor itself, and collect tensors with np.stack, "
    "with minigrad.numpy or in np.zeros(shape, like=x)"
)
_OURS = "Import it from minigrad.scipy, which has the common functions with their gradients"

# The advice for a function is that of the first prefix that matches its full name.
WAYS_OUT = {
    "scipy.spatial": "Write distances in NumPy, as np.linalg.norm(a[:, None] - b, axis=-1)",
    "scipy.integrate": f"{_CALLBACK}. For a gradient through it, write its steps in NumPy",
    "scipy.optimize": _CALLBACK,
    "scipy.sparse.linalg": f"{_CALLBACK}. For a gradient through it, use np.linalg",
    "scipy.sparse": "Use only @ with a sparse matrix",
    "scipy.special": _OURS,
    "scipy.linalg": _OURS,
    "scipy.stats": _OURS,
    "numpy": _COLLECT,
    "pandas": "For a gradient, compute with the table's .to_numpy() in place of the table",
    "": "For a gradient through it, write it in NumPy, or as a @mg.primitive with a .vjp rule",
}
LIBRARIES = {"matplotlib", "numpy", "pandas", "scipy", "sklearn"}


def _module(frame: FrameType) -> list[str]:
    return str(frame.f_globals.get("__name__")).split(".")


def _callers() -> list[FrameType]:
    """The stack, innermost first, from the frame that called into minigrad."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return list(itertools.dropwhile(lambda frame: _module(frame)[0] == "minigrad", frames))


def library_call() -> tuple[str, str] | None:
    """Return the name of the function in `LIBRARIES` that the user called, and advice. Or None."""
    inside = itertools.takewhile(lambda frame: _module(frame)[0] in LIBRARIES, _callers())
    for frame in reversed(list(inside)):
        function = frame.f_code.co_qualname.removesuffix(".__init__").removesuffix(".__call__")
        is_helper = frame.f_code.co_name.startswith("_") and not frame.f_code.co_name.endswith("__")
        if not is_helper and "<" not in function:  # a decorator's wrapper is among <locals>
            public = itertools.takewhile(lambda part: not part.startswith("_"), _module(frame))
            name = ".".join([*public, function])
            return name, next(way for prefix, way in WAYS_OUT.items() if name.startswith(prefix))
    return None


def compiled_call() -> tuple[str, str]:
    """Like `library_call`, for compiled code such as `X.dot(w)`.

    Compiled code has no frame on the stack, so this quotes the source of the calling expression.
    """
    source = _running_expression(_callers()[0])
    match _function_called(source):
        case "dot":
            way_out = _DOT
        case None:  # no source, as at the prompt, or no call, as in `array[:] = x`
            way_out = f"{_COLLECT}. {_DOT}"
        case _:
            way_out = _COLLECT
    return f"`{source}`" if source else "this call", way_out


def _function_called(source: str) -> str | None:
    """Return "dot" for the source `X.dot(w)`, and so on. Return None if it is not one call."""
    with contextlib.suppress(SyntaxError):
        match ast.parse(source, mode="eval").body:
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
                return name
    return None


def _running_expression(frame: FrameType) -> str:
    """Return the source of the expression that `frame` is evaluating, or else its first line."""
    info = inspect.getframeinfo(frame)
    line, span = "".join(info.code_context or []), info.positions
    if span is not None and span.lineno == span.end_lineno:
        line = line.encode()[span.col_offset : span.end_col_offset].decode(errors="replace")
    return line.strip()
