"""`checkpoint`: save memory by running part of the forward pass again during the backward pass.

The function's graph is thrown away as soon as it is made. One node takes its place, whose parents
are all the tracked values that the function read, whether as arguments or through a closure.
"""

import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import Node, Patch, Primitive, Tensor, is_recording, primitive, raw, recording
from minigrad.functional.transforms import crossings, pull_back, recorded_since
from minigrad.functional.trees import leaves, map_leaves, with_leaves
from minigrad.guards import safety
from minigrad.ops.operands import is_tracked
from minigrad.random import Replay


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, with the same results and gradients, keeping only its inputs and outputs in memory.

    The backward pass calls `f` again. That call sees the same noise from `minigrad.random`, and its
    writes into tensors, such as batch normalisation's running statistics, are undone.
    """

    @functools.wraps(f, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not is_recording.get():
            return f(*args, **kwargs)
        segment = _Segment(f, (args, kwargs))
        result = segment.record()
        segment.writes.forget_temporaries()
        return result

    return checkpointed


class _Shares(Patch):
    """The gradient of one of a segment's outputs. Together they make a dict, by output."""

    def __init__(self, position: int, gradient: Array):
        self.position, self.gradient = position, gradient

    @classmethod
    def assemble(cls, patches: list[Self]) -> Array:
        return {patch.position: patch.gradient for patch in patches}


@primitive
def checkpoint_output(segment: Array, position: int, value: Array) -> Array:
    return value


checkpoint_output.vjp(lambda g, out, segment, position, value: _Shares(position, g))


class _Segment(Primitive):
    """One call of a checkpointed function, and all that is needed to repeat it."""

    def __init__(self, f: Callable[..., Any], arguments: Any):
        super().__init__(lambda *inputs: np.zeros(()))
        self.name = f"checkpoint({getattr(f, '__name__', type(f).__name__)})"
        self.f, self.arguments = f, map_leaves(safety.frozen, arguments)
        self.context, self.replay, self.writes = contextvars.copy_context(), Replay(), _Writes()

    def _call(self) -> Any:
        args, kwargs = map_leaves(lambda leaf: leaf, self.arguments)  # in containers of their own
        with self.replay:
            return self.f(*args, **kwargs)

    def record(self) -> Any:
        began = next(safety.clock)
        with self.writes.watched():
            result = self._call()
        outputs = leaves(result)
        nodes = recorded_since(began, outputs)
        inputs = {node.parents[at]: node.args[at] for node, at in crossings(nodes)}
        if not inputs:
            return result
        self.inputs, self.selects = list(inputs), any(node.op.selects for node in nodes)
        self.values = {
            i: y.data for i, y in enumerate(outputs) if is_tracked(y) and y.node in nodes
        }
        # Constant tensors are listed too, so that the engine notices a write into one.
        constants = [x.detach() for x in leaves(self.arguments) if isinstance(x, Tensor)]
        segment = self(*[Tensor(value, node) for node, value in inputs.items()], *constants)
        for i, value in self.values.items():
            outputs[i] = checkpoint_output(segment, i, Tensor(value))
        return with_leaves(result, outputs)

    def pullback(self, g: Array, out: Array, wanted: Any, args: Any, kwargs: Any) -> Any:
        return self._repeat(g, wanted, args, guarded=False)

    def guarded_pullback(self, g: Array, out: Array, wanted: Any, args: Any, kwargs: Any) -> Any:
        return self._repeat(g, wanted, args, guarded=True)

    def _repeat(self, shares: dict[int, Array], wanted: Any, args: Any, guarded: bool) -> Any:
        create_graph = is_recording.get()
        # One input may have been computed from another. Stand-ins between the inputs and the new
        # graph keep the gradient from flowing on through the first and reaching the second twice.
        with recording(True):
            stand_ins = [
                _stand_in(arg if create_graph else Tensor(arg, node))
                for arg, node in zip(args, self.inputs, strict=False)
            ]
        began = next(safety.clock)
        with self.writes.rewound(), recording(True):
            outputs = leaves(self.context.copy().run(self._call))
            edges = crossings(recorded_since(began, outputs))
            self._check_same({node.parents[at] for node, at in edges}, outputs)
            stand_in_for = dict(zip(self.inputs, stand_ins, strict=True))
            for node, at in edges:
                node.parents[at] = stand_in_for[node.parents[at]].node
            targets = [stand_ins[at] for at in wanted]
            ys, gs = [outputs[i] for i in shares], list(shares.values())
            found = pull_back(ys, gs, targets, create_graph, guarded)
        return dict(zip(wanted, found, strict=True))

    def _check_same(self, inputs: set[Node], outputs: list[Any]) -> None:
        same = inputs == set(self.inputs) and all(
            i < len(outputs) and _close(value, raw(outputs[i])) for i, value in self.values.items()
        )
        if not same:
            raise RuntimeError(
                f"{self.name} computed something else when it was run again: draw noise from "
                "minigrad.random, pass variables that change (such as a loop's) as arguments, and "
                "do not switch between train() and eval() before the backward pass"
            )


@primitive
def _stand_in(a: Array) -> Array:
    return a


_stand_in.vjp(lambda g, out, a: g)


def _close(before: Array, after: Any) -> bool:
    """Equal up to rounding. A GPU is not asked, since that would stall it."""
    if before.shape != np.shape(after):
        return False
    if devices.device_of(before) == "gpu" or devices.surely_equal(before, after):
        return True
    noise = 1e-5 * np.abs(before[np.isfinite(before)]).max(initial=0)
    return np.allclose(before, after, rtol=0, atol=noise, equal_nan=True)


class _Writes:
    """The arrays that a function wrote into, so that it can start again from the same state."""

    def __init__(self) -> None:
        self.arrays: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self.before: dict[int, Array] = {}

    def _note(self, array: Array) -> None:
        array = array.base if devices.is_array(array.base) else array
        if self.arrays.get(id(array)) is None:
            self.arrays[id(array)], self.before[id(array)] = array, array.copy()

    def forget_temporaries(self) -> None:
        self.before = {key: old for key, old in self.before.items() if key in self.arrays}

    @contextmanager
    def watched(self) -> Iterator[None]:
        token = safety.write_watchers.set((*safety.write_watchers.get(), self._note))
        try:
            yield
        finally:
            safety.write_watchers.reset(token)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        states = [(array, self.before[key], array.copy()) for key, array in self.arrays.items()]
        for array, old, _ in states:
            array[...] = old
        try:
            yield
        finally:
            for array, _, newest in states:
                array[...] = newest
                if is_recording.get():  # the graph of the gradient may hold the rewound values
                    safety.note_write(array)
