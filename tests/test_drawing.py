"""The DOT text of a graph, and its picture where Graphviz is installed."""

import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import minigrad as mg


def test_each_value_is_drawn_once_with_an_edge_for_each_use():
    x = mg.tensor([1.0, 2.0], requires_grad=True)
    h = np.tanh(x)
    dot = mg.to_dot(h * h + x, {"x": x, "h": h})
    titles = ["x", "h = tanh", "multiply", "add"]
    assert re.findall(r'label="(.*)\\nfloat64 \(2,\)"', dot) == titles
    assert re.findall(r"\d -> \d", dot) == ["0 -> 1", "1 -> 2", "1 -> 2", "2 -> 3", "0 -> 3"]


def test_there_must_be_a_graph():
    with pytest.raises(ValueError, match="no graph"):
        mg.to_dot(mg.tensor(1.0))
    y = mg.tensor(1.0, requires_grad=True) * 2
    y.backward()
    with pytest.raises(RuntimeError, match="before backward"):
        mg.to_dot(y)


def test_without_graphviz_a_notebook_gets_the_text(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert mg.to_dot(mg.tensor(1.0, requires_grad=True))._repr_svg_() is None


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")
def test_the_picture_shows_names_as_they_are():
    x, name = mg.tensor(1.0, requires_grad=True), 'σ"] <b> &amp; \\N'
    picture = ElementTree.fromstring(mg.to_dot(x * 2, {name: x})._repr_svg_())
    assert name in [text.text for text in picture.iterfind(".//{*}text")]
