"""`to_dot`: the graph behind a tensor, in the DOT language of Graphviz."""

from collections.abc import Iterable, Mapping

from minigrad.arrays import Array
from minigrad.core import Leaf, Tensor, ancestors, raw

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
    """The tracked computation that led to `output`: an ellipse for each leaf, a box for each op.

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
    """Inside quotes Graphviz still reads backslashes and HTML entities."""
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;").replace("\n", "\\n")
