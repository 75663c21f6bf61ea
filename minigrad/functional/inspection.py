"""Inspecting derivatives: `gradcheck` compares with finite differences, `to_dot` draws a graph."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import Leaf, Tensor, ancestors, no_grad, raw
from minigrad.functional.jacobians import vjp
from minigrad.functional.trees import leaves, with_leaves
from minigrad.random import Generator, Replay

Flat = Callable[[list[Array]], list[Array]]  # a function from a list of arrays to another


@no_grad()  # so that results are plain arrays even if `f` closes over parameters
def gradcheck(
    f: Callable[..., Any],
    *args: Any,
    order: int = 2,
    step: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-7,
) -> bool:
    """Check the derivatives of `f(*args)` up to `order`. Returns True or raises AssertionError.

    Every float in `args` is checked, in float64; integers and the rest are passed as they are.
    For random vectors u and v, uᵀJv by the backward pass must agree with the central difference
    uᵀ(f(x + step·v) − f(x − step·v)) / (2·step). The next order checks the backward pass itself in
    the same way, which covers forward mode too. Noise from `minigrad.random` is held fixed.

    `atol` allows only for numerical noise. An error of over 1% fails even if it is below `atol`,
    when larger steps give the same finite difference.

    Choose a point at which `f` is smooth, away from kinks such as that of relu at 0.
    """
    if order < 1:
        raise ValueError(f"order must be at least 1, got {order}")
    given = leaves(args)
    owners = [position for position, arg in enumerate(args) for _ in leaves(arg)]
    checked = [i for i, leaf in enumerate(given) if _is_float(raw(leaf))]
    if not checked:
        raise ValueError("gradcheck needs an argument of floats: integers are held constant")
    originals = {leaf.node for leaf in given if isinstance(leaf, Tensor)}
    replay = Replay()

    def flat(xs: list[Array]) -> list[Array]:
        new = dict(zip(checked, xs, strict=True))
        with replay:
            ys = leaves(f(*with_leaves(args, [new.get(i, old) for i, old in enumerate(given)])))
        for y in ys:
            if isinstance(y, Tensor) and y.node is not None:
                if y.dtype != np.float64:
                    raise ValueError(f"gradcheck needs float64, but the function gave {y.dtype}")
                if originals.intersection(ancestors(y.node)):
                    raise ValueError(
                        "gradcheck varies copies of its arguments, but the function uses one of "
                        "the original tensors: compute from the function's own arguments"
                    )
        if not ys:
            raise ValueError("the function given to gradcheck returned nothing")
        return ys

    function: Flat = flat
    xs = [_float64(raw(given[i])) for i in checked]
    names = [f"argument {owners[i]}" for i in checked]
    rng = Generator(0)
    for level in range(1, order + 1):
        ys, pullback = vjp(function, xs)
        us = [rng.normal_like(y) for y in ys]
        for i, gradient in enumerate(pullback(us)):
            v = rng.normal_like(xs[i])
            exact, slope = _inner([gradient], [v]), partial(_slope, function, xs, us, i, v)
            estimate = slope(step)
            rounding = 1e-15 / step * _inner(list(map(abs, us)), list(map(abs, ys)))
            excess = abs(exact - estimate) - rtol * abs(estimate) - rounding
            if not (excess <= atol and rounding < np.inf) or (
                excess > 0.01 * abs(estimate) > 0
                and all(math.isclose(slope(k * step), estimate, rel_tol=1e-3) for k in (3, 7))
            ):
                raise AssertionError(
                    f"the derivative of order {level} for {names[i]} (shape {xs[i].shape}) is "
                    f"{exact:.8g} along a random direction, but finite differences give "
                    f"{estimate:.8g}. Either a rule is wrong or the function is not smooth here"
                )
        function = _backward_pass(function, len(xs))
        xs, names = xs + us, names + ["the incoming gradient"] * len(us)
    return True


def _slope(
    function: Flat, xs: list[Array], us: list[Array], i: int, v: Array, step: float
) -> float:
    """Return the central difference of uᵀf along the direction `v` in argument `i`."""
    above, below = (
        vjp(function, [*xs[:i], xs[i] + shift * v, *xs[i + 1 :]])[0] for shift in (step, -step)
    )
    return (_inner(us, above) - _inner(us, below)) / (2 * step)


def _backward_pass(function: Flat, n_inputs: int) -> Flat:
    """Return the function (x, u) ↦ uᵀJ(x), which takes the arrays of x and u as one list."""
    return lambda both: vjp(function, both[:n_inputs])[1](both[n_inputs:])


def _is_float(value: Any) -> bool:
    return isinstance(value, float | np.floating) or (
        devices.is_array(value) and value.dtype.kind == "f"
    )


def _float64(value: Any) -> Array:
    device = devices.device_of(value) if devices.is_array(value) else None
    return devices.asarray(value, device, np.float64)


def _inner(first: list[Array], second: list[Array]) -> float:
    """Return the inner product of two lists of arrays, summed over all their entries."""
    return sum(float((a * b).sum()) for a, b in zip(first, second, strict=True))


# -------------------------------------------------------------------------------- drawing the graph


_MOST_LINES_DRAWN = 2000  # laying out more would hold up a notebook for minutes


class Dot(str):
    """DOT text. A notebook shows it as a picture if Graphviz's `dot` program is installed.

    A graph of over about 2,000 nodes and edges is shown as text.
    """

    def _repr_svg_(self) -> str | None:
        import shutil
        import subprocess

        program = shutil.which("dot")
        if program is None or self.count("\n") > _MOST_LINES_DRAWN:
            return None
        return subprocess.check_output([program, "-Tsvg"], input=self, encoding="utf-8")


def to_dot(output: Tensor, names: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] = ()) -> Dot:
    """Draw the graph behind `output` in Graphviz's DOT language, with a box for each op.

    `names` labels tensors, as in `{"x": x}` or `net.named_parameters()`. Call this before
    `backward`, which frees the graph.
    """
    if not isinstance(output, Tensor) or output.node is None:
        raise ValueError("there is no graph to draw: pass a tensor that requires a gradient")
    titles = {tensor.node: name for name, tensor in dict(names).items()}
    numbers = {node: number for number, node in enumerate(ancestors(output.node))}
    if any(not node.parents and not isinstance(node, Leaf) for node in numbers):
        raise RuntimeError(
            "this graph was freed: draw it before backward, or use retain_graph=True"
        )
    values = {parent: node.args[at] for node in numbers for at, parent in node.parents.items()}
    values[output.node] = raw(output)

    lines = ["digraph {", '  node [shape=box, fontname="Helvetica", fontsize=11]']
    for node, number in numbers.items():
        if isinstance(node, Leaf):
            title, style = titles.get(node, "leaf"), ", shape=ellipse, style=filled"
        else:
            title, style = (f"{titles[node]} = " if node in titles else "") + node.op.name, ""
        lines.append(f'  {number} [label="{_escaped(title)}\\n{_outline(values[node])}"{style}]')
        lines += [f"  {numbers[parent]} -> {number}" for parent in node.parents.values()]
    return Dot("\n".join([*lines, "}\n"]))


def _outline(value: Array) -> str:
    return f"{value.dtype} {value.shape}"


def _escaped(text: str) -> str:
    """Escape a label. Even inside quotes, Graphviz interprets backslashes and HTML entities."""
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;").replace("\n", "\\n")
