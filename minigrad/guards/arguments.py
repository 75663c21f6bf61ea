"""Checks of the arguments and results of ops, and of the start of a backward pass."""

import functools
import weakref
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import devices, kinds
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import Node, Primitive, Scalar, Tensor, clock, is_recording, raw, recording
from minigrad.core.graph import Graph
from minigrad.guards.custom import is_ours, name_of
from minigrad.guards.views import array_if_0d


def prepare(
    op: Primitive, args: Arguments, values: list[Any], parents: dict[int, Node], kwargs: Keywords
) -> None:
    """Convert an op's unusual arguments, by changing `values`, `parents` and `kwargs` in place.

    A list given to a ufunc becomes an array, and a tensor given by keyword becomes its raw array.
    Masked arrays, matrices, keywords of a ufunc and tracked keyword arguments are refused.
    """
    for position, value in enumerate(values):
        if type(value) is np.ndarray:
            continue
        if isinstance(value, np.ndarray):
            devices.check_plain(value)
        elif isinstance(op.forward, np.ufunc) and not np.isscalar(value):
            like = next((arg for arg in args if isinstance(arg, Tensor)), None)
            value = devices.operand(value, like)
            values[position] = raw(value)
            if isinstance(value, Tensor) and value.node is not None:
                parents[position] = value.node
    for key, value in kwargs.items():
        if isinstance(op.forward, np.ufunc):
            raise TypeError(f"np.{op.name} on tensors does not take {key}=: leave that out")
        if isinstance(value, Tensor) and value.requires_grad and is_recording.get():
            raise TypeError(f"{op.name} cannot differentiate {key}=: pass it by position")
        kwargs[key] = raw(value)


def checked_result(op: Primitive, result: Tensor) -> Tensor:
    """Check that an op has returned one array, and return it as a tensor: a `Scalar` if 0-d."""
    out, node = result._array, result.node
    if type(out) is np.ndarray and out.dtype.kind == "f":
        return result if out.ndim else Scalar(out, node)
    if isinstance(out, kinds.Tracer) and out._is_scalar:
        out = out[...]
    elif isinstance(out, float | int | complex):
        out = np.asarray(out)
    elif isinstance(out, Tensor):
        raise TypeError(f"{op.name} used a tensor that is not among its arguments: pass it as one")
    elif not devices.is_array(out):
        raise TypeError(f"{op.name} must return one array, not a {type(out).__name__}")
    if out.dtype.kind == "c":
        _check_complex_result(op, result)
    if node is not None:
        if out.dtype.kind not in "fc":
            raise TypeError(f"{op.name} gave {out.dtype}, but a gradient needs floats")
        node.out, node.time = out, next(clock)  # restamp: `out` may be new (see memory.py)
    return result if out.ndim else Scalar(out, node)


def checked_seed(output: Tensor, weights: ArrayLike | None) -> Tensor:
    """Return the gradient that a backward pass starts from, in the shape and dtype of `output`."""
    if output.node is None:
        raise RuntimeError(
            "this tensor has no graph: none of its inputs has requires_grad=True, it was computed "
            "under no_grad, or it comes from a gradient that was taken without create_graph=True"
        )
    check_real_result(output)
    if weights is None:
        if output.size != 1:
            raise ValueError(
                f"a gradient needs a scalar, but the output has shape {output.shape}: "
                "sum it, or pass the weight of each entry"
            )
        return Tensor(np.ones_like(output._array))
    if not isinstance(start := weights, Tensor):
        start = Tensor(devices.asarray(weights, output.device))
    if start.shape != output.shape:
        raise ValueError(f"the gradient has shape {start.shape}, but the output has {output.shape}")
    with recording(True):
        return array_if_0d(start.astype(output.dtype))


def check_one_device(name: str, values: Arguments) -> None:
    """Explain a failed op if its arrays were on different devices."""
    if len({devices.device_of(v) for v in values if devices.is_array(v)}) > 1:
        raise devices.DeviceError(
            f"{name} got arrays on both the cpu and the gpu: move a tensor with .to(device), "
            "or wrap a NumPy array with minigrad.tensor(array, device=...)"
        ) from None


# ----------------------------------------------------------------------------------- complex values
# Complex values may pass only through the ops that are known to be correct for them.
#
# A formula for real numbers, such as Σx² for a squared norm, often runs on complex ones and gives a
# wrong answer. So every op refuses them, unless `ops/complex_numbers.py` lists it.


# What may take complex values: NumPy's functions, and the forward functions of primitives.
ADMITTED: set[Function] = set()
_complex_nodes: weakref.WeakSet[Node] = weakref.WeakSet()  # the nodes whose result is complex


def is_complex(value: object) -> bool:
    """Whether a number, an array or a tensor is complex, or a list holds one that is."""
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    dtype = getattr(value, "dtype", None)
    return dtype.kind == "c" if isinstance(dtype, np.dtype) else isinstance(value, complex)


def real_only(function: Function, ours: Function) -> Function:
    """Wrap `ours`, the library's version of a NumPy `function`, to refuse complex arguments."""

    @functools.wraps(ours, updated=())
    def checked(*args: object, **kwargs: object) -> object:
        if is_complex(args) or (kwargs and is_complex(list(kwargs.values()))):
            raise _complex_refusal(name_of(function))
        return ours(*args, **kwargs)

    return checked


def _check_complex_result(op: Primitive, result: Tensor) -> None:
    """Check that `op` may give a complex result, and note its node for `check_complex_graph`."""
    _check_admitted(op)
    if result.node is not None:
        _complex_nodes.add(result.node)


def check_complex_graph(graph: Graph) -> None:
    """Before a backward pass, check every op that has a tracked complex argument.

    The forward pass looks only at results, so it misses an op that takes complex values to real.
    """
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
    """Raise unless `op` may take complex values.

    An op that only moves entries needs no listing in `ADMITTED`, and a user's op is trusted.
    """
    built_in = is_ours(op.forward) or isinstance(op.forward, np.ufunc)
    # The ops of `functional/`, such as `checkpoint`, wrap other ops, which are checked themselves.
    composite = getattr(op.forward, "__module__", "").startswith("minigrad.functional")
    if built_in and op.needs_values and not composite and op.forward not in ADMITTED:
        raise _complex_refusal(op.name)


def _complex_refusal(name: str) -> TypeError:
    return TypeError(
        f"{name} does not take complex values in minigrad: write it with abs(z), z.real, z.imag "
        "and z.conj(), or pass z.numpy() if no gradient is needed"
    )
