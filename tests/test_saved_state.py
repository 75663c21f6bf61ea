"""All of an object's state comes back from a file, or `save` refuses it by name."""

import enum
import io
import re
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import minigrad as mg
from minigrad import data, models, nn, optim
from minigrad.saving.saveable import attributes, restore, snapshot


class Colour(enum.Enum):
    RED = 1


@dataclass(frozen=True, slots=True)
class Config:
    width: int
    notes: list = field(default_factory=list)


def cube(x):
    return x**3


class Net(nn.Module):
    def __init__(self):
        self._body, self.head, self.act = nn.Linear(2, 2), nn.Linear(2, 1), np.tanh
        self.spare = nn.BatchNorm1d(2)

    def forward(self, x):
        return self.head(self.act(self._body(x)))


def round_trip(value):
    mg.save(value, stream := io.BytesIO())
    return mg.load(stream)


def outline(value, seen):
    """Types, values and sharing as nested lists, by a walk that owes nothing to the file's code."""
    if isinstance(value, mg.Tensor | mg.Saveable | list | dict | set):
        if id(value) in seen:
            return ["same", seen[id(value)][0]]
        seen[id(value)] = len(seen), value
    if isinstance(value, mg.Tensor):
        parts = [value.numpy(), value.requires_grad, value.grad]
    elif isinstance(value, mg.Saveable | Config):
        parts = [item for pair in attributes(value).items() for item in pair]
    elif isinstance(value, dict):
        parts = [getattr(value, "default_factory", None), *value.items()]
    elif isinstance(value, list | tuple | deque):
        parts = [getattr(value, "maxlen", None), *value]
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=repr)
    elif isinstance(value, np.random.Generator):
        parts = [value.bit_generator.state]
    else:
        return [type(value), repr(value)]
    return [type(value), [outline(part, seen) for part in parts]]


KEYS = st.one_of(st.integers(), st.text(max_size=2), st.tuples(st.booleans()), st.none())
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    st.binary(max_size=2),
    st.sets(KEYS, max_size=2),
    st.sampled_from([np.exp, mg.relu, nn.gelu, cube, np.float32, np.dtype(">i2"), Colour.RED]),
    st.sampled_from(
        [np.float32(0.1), np.True_, 1j, range(5), slice(2), Path("a/b"), frozenset("a")]
    ),
    st.builds(np.random.default_rng, st.integers(0, 9)),
    st.builds(np.arange, st.integers(0, 3), dtype=st.sampled_from(["f2", "u1", ">f8"])),
    st.builds(nn.Linear, st.integers(1, 3), st.just(1), st.booleans()),
    st.builds(mg.ones, st.integers(0, 2)),
    st.builds(mg.random.Generator, st.integers(0, 9)),
    st.builds(lambda: SimpleNamespace(a=1)),
    st.builds(lambda: optim.Trial(0, {}, 1, 0.5, None)),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.tuples(inner),
        st.dictionaries(KEYS, inner, max_size=2),
        st.builds(lambda x: OrderedDict(a=x), inner),
        st.builds(lambda x: defaultdict(list, a=x), inner),
        st.builds(lambda x: deque([x], 3), inner),
        st.builds(lambda x: Config(2, [x]), inner),
        st.builds(Counter, st.text(max_size=3)),
    ),
    max_leaves=4,
)
EDITS = {
    "set": lambda net, name, value: setattr(net, name, value),
    "set below": lambda net, name, value: setattr(net.head, name, value),
    "share": lambda net, name, value: setattr(net, name, net.head),
    "refer back": lambda net, name, value: setattr(net.head, name, [net]),
    "delete": lambda net, name, value: vars(net).pop(name, None),
    "tie": lambda net, name, value: setattr(net._body, "tied", net.head.weight),
    "freeze": lambda net, name, value: setattr(net.head.weight, "requires_grad", False),
    "learn": lambda net, name, value: net([1, 2]).sum().backward(),
    "replace": lambda net, name, value: setattr(net, "_body", nn.Linear(2, 2, bias=False)),
    "activate": lambda net, name, value: setattr(net, "act", cube),
}


@settings(max_examples=100)
@given(st.lists(st.tuples(*map(st.sampled_from, [list(EDITS), ["spare", "_x", "x"]]), VALUES)))
def test_a_module_that_was_edited_at_random_comes_back_whole(edits):
    net = Net()
    for edit, name, value in edits:
        EDITS[edit](net, name, value)
    loaded = round_trip(net)
    assert outline(loaded, {}) == outline(net, {})
    assert loaded([1, 2]).item() == net([1, 2]).item()


class Plain:
    pass


@pytest.mark.parametrize(
    "value",
    [
        lambda x: x,
        print,
        nn.Linear(1, 1).forward,
        Plain(),
        threading.Lock(),
        np.ma.array([1.0], mask=[True]),
        np.array([None]),
        type("Rows", (list,), {})(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_a_file_cannot_hold_is_refused_by_name_before_any_writing(value):
    net, stream = Net(), io.BytesIO()
    net._body._extra = {"key": [value]}
    with pytest.raises(TypeError, match=re.escape("cannot save Net._body._extra['key'][0]")):
        mg.save(net, stream)
    assert not stream.getvalue()


def test_a_class_may_say_what_its_state_is():
    class Locked(nn.Module):
        def __init__(self, count):
            self.count, self.lock = count, threading.Lock()

        def __getstate__(self):
            return {"count": self.count}

        def __setstate__(self, state):
            self.__init__(state["count"])

    loaded = round_trip(Locked(3))
    assert (loaded.count, loaded.lock.locked()) == (3, False)


def test_a_weight_that_is_tied_by_a_view_stays_tied():
    net = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 3))
    net[1].weight = nn.Parameter(net[0].weight.T)
    loaded = round_trip(net)
    loaded[0].weight.edit()[0, 1] = 7
    assert_array_equal(loaded[1].weight.numpy(), loaded[0].weight.numpy().T)


def test_slices_bring_nothing_else_into_the_file():
    rows = np.arange(10_000.0)
    mg.save([rows[:3], rows[2:4], rows[2::-1]], stream := io.BytesIO())
    assert len(stream.getvalue()) < 2000
    assert [part.tolist() for part in mg.load(stream)] == [[0, 1, 2], [2, 3], [2, 1, 0]]


def test_the_librarys_results_can_be_saved():
    images = np.eye(3)
    found = optim.search(lambda x: x, {"x": [1]}, trials=1)
    log_z = models.RBM(2, 2).log_partition("ais", steps=3)
    loaded = round_trip([data.Whitening(images), found, log_z])
    assert_array_equal(loaded[0](images), data.Whitening(images)(images))
    assert loaded[1].best == found.best
    np.testing.assert_equal((loaded[2], vars(loaded[2])), (log_z, vars(log_z)))


def test_a_snapshot_goes_back_into_the_same_objects():
    def new():
        net = Net()
        net.act = lambda x: 2 * x
        net.head._around, net.counts = (net,), defaultdict(int)
        net._parts = OrderedDict(config=Config(1, [nn.Linear(1, 1)]))
        return net

    old, net = new(), new()
    old.counts["seen"], old.later = 3, Config(5)
    weight, counts, inner = net._body.weight, net.counts, net._parts["config"].notes[0]
    restore(net, round_trip(snapshot(old)))
    assert net([1, 2]).item() == old([1, 2]).item()
    assert net._body.weight is weight and net.head._around[0] is net
    assert (counts["seen"], counts["unseen"], net.later) == (3, 0, Config(5))
    assert inner.bias.item() == old._parts["config"].notes[0].bias.item()
    net.spare = nn.Tanh()
    with pytest.raises(ValueError, match="spare is a Tanh, but a BatchNorm1d was saved"):
        restore(net, snapshot(old))
