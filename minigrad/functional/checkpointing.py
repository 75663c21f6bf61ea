"""`checkpoint`: save memory by running part of the forward pass again during the backward pass.

One call of the checkpointed function is a *segment*. Its graph is thrown away as soon as it is
made. One node takes its place, whose parents are all the tracked values that the function read,
whether as arguments or through a closure. That node's rule builds the graph again.
"""

import contextvars
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from minigrad.arrays import Array, devices, kinds
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import (
    Node,
    Patch,
    Primitive,
    Tensor,
    clock,
    is_recording,
    is_tracked,
    raw,
    recording,
)
from minigrad.core.primitive import Gradients
from minigrad.functional.transforms import (
    Transformed,
    argument,
    crossings,
    pull_back,
    recorded_since,
)
from minigrad.functional.trees import leaves, map_leaves, with_leaves
from minigrad.guards import memory
from minigrad.random import Replay


def checkpoint(f: Function) -> Function:
    """Wrap `f` so that the graph keeps only its inputs and outputs. The gradients are the same.

    The backward pass calls `f` again. That call sees the same noise from `minigrad.random`, and its
    writes into tensors, such as batch normalisation's running statistics, are undone.

    Cutting T steps into segments of √T makes the graph's memory grow as √T. `f` may close over
    parameters, return several values and hold other checkpoints.

    Other side effects happen twice. Noise from `np.random`, a rebound variable or a switch to eval
    mode makes the second call differ. That is an error on the CPU. On the GPU the values are not
    compared, since the host would have to wait.
    """
    return Transformed(_checkpointed, f)


def _checkpointed(f: Function, args: Arguments, kwargs: Keywords) -> object:
    if not is_recording.get():
        return f(*args, **kwargs)
    segment = _Segment(f, (args, kwargs))
    result, written = segment.record()
    segment.writes.forget_temporaries()
    given = leaves((args, kwargs))
    for position, value in written.items():
        given[position][...] = value
    return result


class _OutputGradient(Patch):
    """The gradient of one output of a segment. These add up to a dict: position -> gradient."""

    def __init__(self, position: int, gradient: Array):
        self.position, self.gradient = position, gradient

    def add_to(self, total: Any) -> Any:
        return (total or {}) | {self.position: self.gradient}


# A node has one result. So each output gets a node of this op, whose parent is the segment's node.
_output = Primitive(lambda segment, position, value: value)
_output.name, _output.needs_values = "checkpoint_output", False
_output.vjp(lambda g, out, segment, position, value: _OutputGradient(position, g))


def _snapshot(value: object) -> object:
    """Return an argument as it is now, to be used again when the function is repeated.

    A raw array is copied. A tensor gets a twin with the same node, and a tracked write into either
    leaves the other alone. A tracked leaf is returned itself.
    """
    if not isinstance(value, Tensor):
        return memory.frozen(value)
    if value.requires_grad and value.is_leaf:
        return value
    twin = value.detach()
    twin.node, twin._cut_at = value.node, value._cut_at
    return twin


class _Segment(Primitive):
    """The op for one call of a checkpointed function, with all that it takes to repeat it."""

    def __init__(self, f: Function, arguments: tuple[Arguments, Keywords]):
        super().__init__(lambda *inputs: devices.module_of(inputs[0]).zeros(()))
        self.name = f"checkpoint({getattr(f, '__name__', type(f).__name__)})"
        self.f, self.arguments = f, map_leaves(_snapshot, arguments)
        self.context, self.replay, self.writes = contextvars.copy_context(), Replay(), _Writes()

    def _call(self) -> tuple[object, dict[int, Tensor]]:
        """Call the function. Return its result, and the arguments it wrote into, by position."""
        args, kwargs = map_leaves(
            lambda x: _snapshot(x) if isinstance(x, Tensor) else x, self.arguments
        )
        given = leaves((args, kwargs))
        with self.replay:
            result = self.f(*args, **kwargs)
        return result, {i: x for i, x in enumerate(given) if is_tracked(x) and x._version}

    def record(self) -> Any:
        """Make the first call, and replace its graph by one node. Return what `_call` does."""
        began = next(clock)
        with self.writes.watched():
            result = self._call()
        outputs = leaves(result)
        nodes = recorded_since(began, outputs)
        inputs = {node.parents[at]: node.args[at] for node, at in crossings(nodes)}
        if not inputs:
            return result
        self.inputs, self.selects = list(inputs), any(node.op.selects for node in nodes)
        self.values = {
            i: raw(y.detach()) for i, y in enumerate(outputs) if is_tracked(y) and y.node in nodes
        }
        # Constant tensors are listed too, so that the engine notices a write into one.
        constants = [x.detach() for x in leaves(self.arguments) if isinstance(x, Tensor)]
        segment = self(*[Tensor(value, node) for node, value in inputs.items()], *constants)
        for i, value in self.values.items():
            outputs[i] = _output(segment, i, Tensor(value))
        return with_leaves(result, outputs)

    def pullback(
        self, g: Any, out: Array, wanted: Collection[int], args: Arguments, kwargs: Keywords
    ) -> Gradients:
        create_graph = is_recording.get()
        with self.unfolded(wanted, args, kwargs) as (outputs, inputs):
            found = pull_back([outputs[i] for i in g], list(g.values()), inputs, create_graph)
        return dict(zip(wanted, found, strict=True))

    @contextmanager
    def unfolded(
        self, wanted: Collection[int], args: Arguments, kwargs: Keywords
    ) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Call the function again, and yield its outputs and its input at each wanted position."""
        # One input may have been computed from another. Each gets a fresh identity node, at which
        # the inner backward pass stops. Otherwise the gradient would flow on through the first
        # input and reach the second twice.
        with recording(True):
            proxies = [
                argument(arg if isinstance(arg, Tensor) else Tensor(arg, node))
                for arg, node in zip(args, self.inputs, strict=False)
            ]
        began = next(clock)
        with self.writes.rewound():
            with recording(True):
                outputs = leaves(self.context.copy().run(self._call))
                edges = crossings(recorded_since(began, outputs))
            self._check_same({node.parents[at] for node, at in edges}, outputs)
            proxy_for = dict(zip(self.inputs, proxies, strict=True))
            for node, at in edges:
                node.parents[at] = cast(Node, proxy_for[node.parents[at]].node)
            yield outputs, [proxies[at] for at in wanted]

    def _check_same(self, inputs: set[Node], outputs: list[Any]) -> None:
        """Raise unless the second call read the same inputs and gave the same outputs."""
        same = inputs == set(self.inputs) and all(
            i < len(outputs) and _close(value, raw(outputs[i])) for i, value in self.values.items()
        )
        if not same:
            raise RuntimeError(
                f"{self.name} computed something else when it was run again: draw noise from "
                "minigrad.random, pass variables that change (such as a loop's) as arguments, and "
                "do not switch between train() and eval() before the backward pass"
            )


def _close(before: Array, after: Any) -> bool:
    """Whether two arrays are equal up to rounding. Only NumPy arrays have their values read."""
    if before.shape != np.shape(after):
        return False
    if type(before) is not np.ndarray or devices.surely_equal(before, after):
        return True
    noise = 1e-5 * np.abs(before[np.isfinite(before)]).max(initial=0)
    return np.allclose(before, after, rtol=0, atol=noise, equal_nan=True)


class _Writes:
    """The arrays that a function wrote into, so that it can start again from the same state."""

    def __init__(self) -> None:
        self.arrays: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self.before: dict[int, Array] = {}

    def _note(self, array: Array) -> None:
        array = kinds.memory_of(array)
        if self.arrays.get(id(array)) is None:
            self.arrays[id(array)], self.before[id(array)] = array, array.copy()

    def forget_temporaries(self) -> None:
        """Drop the saved values of the arrays that no longer exist."""
        self.before = {key: old for key, old in self.before.items() if key in self.arrays}

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Inside the block, save each array's values before the first write into it."""
        token = memory.write_watchers.set((*memory.write_watchers.get(), self._note))
        try:
            yield
        finally:
            memory.write_watchers.reset(token)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside the block, the arrays have their saved values. Afterwards they are restored."""
        states = [(array, self.before[key], array.copy()) for key, array in self.arrays.items()]
        for array, old, _ in states:
            array[...] = old
        try:
            yield
        finally:
            for array, _, newest in states:
                array[...] = newest
                if is_recording.get():  # the graph of the gradient may hold the rewound values
                    memory.note_write(array)
