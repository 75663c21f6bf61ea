"""Which call asked for a tracked tensor's bare values, and what to write in its place.

NumPy tells a tensor only that it is being converted, so the call is read from Python's stack.
"""

import ast
import contextlib
import inspect
import itertools
import traceback
from types import FrameType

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

# The first prefix that fits a function's name gives its way out.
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
    """The public function of a library that the user called, if any, and its way out."""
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
    """Likewise for compiled code, such as `X.dot(w)`. It has no frame, so quote its caller."""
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
    """The last part of its name, if `source` is one whole call."""
    with contextlib.suppress(SyntaxError):
        match ast.parse(source, mode="eval").body:
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
                return name
    return None


def _running_expression(frame: FrameType) -> str:
    """Its source text, or the line on which it starts if it spans several."""
    info = inspect.getframeinfo(frame)
    line, span = "".join(info.code_context or []), info.positions
    if span is not None and span.lineno == span.end_lineno:
        line = line.encode()[span.col_offset : span.end_col_offset].decode(errors="replace")
    return line.strip()
