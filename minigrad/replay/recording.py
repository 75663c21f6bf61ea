"""One recorded call of a function: the state that it assumed, its program and its side effects.

Recording changes nothing. The function runs with tracers in its arguments and captured state, and
then every slot, array and random generator is restored. The first replay applies the effects.

Each slot of the captured state (see slots.py) is of one of three kinds. A *fixed* slot must hold
the same object at each replay. A *varying* slot is a further input, like an argument. A *wired*
slot held a tripwire that was never touched, so only the type of its value is checked.
"""

import functools
import itertools
import operator
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from minigrad.arrays import Array, devices, kinds
from minigrad.arrays.batched import BatchedValueError
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.core import IMPLEMENTATIONS, Leaf, Node, Tensor
from minigrad.guards.memory import note_write
from minigrad.replay import code, program
from minigrad.replay.binding import Arenas, bound, reuse_buffers
from minigrad.replay.captured import CapturedState, Findings
from minigrad.replay.kernels import as_graphs, as_kernels, number_writer
from minigrad.replay.numbers import TracedNumber
from minigrad.replay.program import Buffer, StridedView, Unreplayable, WrongAssumption, listing
from minigrad.replay.slots import Alarm, Slot, Tripped, Tripwire, tripwire
from minigrad.replay.structures import Structure, objects_in, structure_of, unflatten
from minigrad.replay.traced import Tape, Traced

NO_MATCH = object()  # returned in place of a result when a recording does not fit the call


class TryAgain(Exception):
    """This attempt to record failed, but added to the `Findings`, so the next one may succeed."""


class Recording:
    """A call of `f`. The constructor finds its state, `record` traces it, and `replay` repeats it.

    With `library_only`, any code written by the user raises `Unreplayable`.
    """

    def __init__(
        self, f: Function, args: Arguments, kwargs: Keywords, findings: Findings, library_only: bool
    ):
        self.f, self.findings, self.varying = f, findings, frozenset(findings.varying)
        self.captured = CapturedState(findings, library_only)
        self.watch = self.captured.watch
        self.rebound: list[Slot] = []
        # A user's implementation of a NumPy function is called through the dispatch table, so `f`
        # never names it. Watch those entries too.
        added = [
            Slot("item", IMPLEMENTATIONS, key)
            for key, op in IMPLEMENTATIONS.items()
            if not _is_ours(op)
        ]
        self.captured.enter([(f, "")], added)
        # Arguments and varying values may hold objects with state of their own, and that state may
        # vary too. Repeat until no new object turns up.
        known = -1
        while known < len(self.captured.seen):
            known = len(self.captured.seen)
            self.slots, self.values = self.watch.slots, self.watch.read() or []
            self.is_wired = [slot.name in self.captured.wired for slot in self.slots]
            varying = self.varying - self.captured.wired.keys()
            self.varies = [slot.name in varying for slot in self.slots]
            self.structure, self.example = self._inputs(
                args, kwargs, itertools.compress(self.values, self.varies)
            )
            self.captured.enter((part, "an argument") for part in objects_in(tuple(self.structure)))
        self.is_fixed = [not (a or b) for a, b in zip(self.varies, self.is_wired, strict=True)]
        self.fixed = list(itertools.compress(self.values, self.is_fixed))
        self.varying_slots = list(itertools.compress(self.slots, self.varies))
        # `isinstance` trips no tripwire, so the type of an unread value may still matter.
        self.unread = list(map(type, itertools.compress(self.values, self.is_wired)))

    def _inputs(
        self, args: Arguments, kwargs: Keywords, varying: Iterable[Any]
    ) -> tuple[list[Structure], list[Any]]:
        """Return the tree structures and the leaves of the arguments and the `varying` values."""
        leaves: list[Any] = []
        named = [*enumerate(args), *kwargs.items()]
        structures: list[Structure] = [
            (name, structure_of(x, leaves, name in self.varying)) for name, x in named
        ]
        structures += [structure_of(x, leaves, True) for x in varying]
        return structures, leaves

    def note_changes(self, args: Arguments, kwargs: Keywords) -> bool:
        """Add to the findings the arguments and slots that have changed since construction.

        Return whether a watched container has changed its length or keys.
        """
        findings, structures = self.findings, self._inputs(args, kwargs, [])[0]
        findings.varying.update(named[0] for named in structures if named not in self.structure)
        resized = self.watch.resized()
        changed = [slot for container in resized for slot in self.captured.holders_of(container)]
        for slot, old, wired in zip(self.slots, self.values, self.is_wired, strict=True):
            if not wired and (new := slot.get()) is not old:
                # A list or dict that was replaced, as by `load_state_dict`, is likely to stay.
                if not isinstance(old, list | dict):
                    findings.varying.add(slot.name)
                if not (devices.is_array(new) or isinstance(new, Tensor | Node)):
                    changed.append(slot)
        findings.changes.update(slot.name for slot in changed)
        return self.watch.read() is None

    # --------------------------------------------------------------------------------- recording

    def record(self, n_args: int, arenas: Arenas, capture: bool) -> None:
        """Trace the function, undo its side effects, and compile the tape into a program.

        `n_args` counts the positional arguments. `arenas` is the memory for temporaries, and
        `capture` asks for CUDA graphs. Raise `TryAgain` if a tripwire was touched, or if a user's
        primitive could not be traced.
        """
        tape, alarm, self.capture = Tape(), Alarm(), capture
        self.culprit: object = None  # a user's primitive that could not be traced
        try:
            with _no_other_noise(self.captured.generators):
                outputs = self._trace(tape, alarm, n_args)
        except (Exception, Tripped) as error:
            if isinstance(error, TypeError) and "Tripwire" in str(error):  # C code rejected one
                alarm.touched += itertools.compress(self.values, self.is_wired)
            if self.culprit is not None or alarm.touched:
                tape.forget()
            if self.culprit is not None:
                self.findings.foreign.add(self.culprit)
                raise TryAgain from None
            if alarm.touched:
                touched = set(map(id, alarm.touched))
                pairs = zip(self.slots, self.values, strict=True)
                self.findings.read.update(slot.name for slot, old in pairs if id(old) in touched)
                raise TryAgain from None
            raise (tape.forget() or error) from None
        finally:
            self._restore_state(tape, alarm)
        self._compile(tape, outputs, arenas)
        tape.forget()

    def _restore_state(self, tape: Tape, alarm: Alarm) -> None:
        """Disarm the tripwires, and restore every array, random generator and slot."""
        try:
            alarm.armed = None
            tape.undo()
            self.watch.restore(self.values)
        except KeyboardInterrupt:  # finish first, or tracers would stay in the weights
            self._restore_state(tape, alarm)
            raise

    def _trace(self, tape: Tape, alarm: Alarm, n_args: int) -> list[Any]:
        """Run the function on tracers, and check that its side effects can be replayed.

        Return the leaves of its result, followed by those of the values that it assigned to slots.
        """
        self.inputs = [
            tape.of_input(leaf)
            if devices.is_array(leaf)
            else TracedNumber(tape, tape.arithmetic.place_of(leaf))
            for leaf in self.example
        ]
        leaves, n_named = iter(self.inputs), len(self.structure) - sum(self.varies)
        named = {name: unflatten(structure, leaves) for name, structure in self.structure[:n_named]}
        structures = iter(self.structure[n_named:])
        wires: dict[tuple[int, bool], object] = {}  # one per value, so that `is` still works

        def substitute(slot: Slot, value: object, varies: bool, wired: bool) -> object:
            if wired:
                in_class = slot.kind == "member"
                return wires.setdefault((id(value), in_class), tripwire(alarm, value, in_class))
            return unflatten(next(structures), leaves) if varies else _with_tracers(value, tape)

        placed = list(map(substitute, self.slots, self.values, self.varies, self.is_wired))
        for slot, old, new in zip(self.slots, self.values, placed, strict=True):
            if new is not old:
                slot.put(new)
        args = [named.pop(position) for position in range(n_args)]
        varying = list(itertools.compress(placed, self.varies))
        given = self._inputs(args, named, varying)[0]
        call_users = functools.partial(self._call_users, tape, placed)
        alarm.armed = threading.get_ident()
        tape.library_from = sys._getframe() if self.captured.library_only else None
        with kinds.drawing_through(tape.draw), kinds.recorded_by(tape.refuse_because, call_users):
            result = self.f(*args, **named)
        for at in itertools.compress(range(len(placed)), self.is_wired):
            if self.slots[at].get() is not placed[at]:  # it was written, or deleted
                alarm.touched.append(self.values[at])
        if alarm.touched or tape.refusal is not None:  # the function caught the exception
            raise tape.refusal or Tripped

        structure, after = self._inputs(args, named, varying)
        if structure != given or any(map(operator.is_not, after, self.inputs)):
            raise Unreplayable("it changes a list, dict or tensor that it is given")
        if (now := self.watch.read()) is None:
            raise Unreplayable("it adds to a list or dict, or takes from one", lasting=False)
        rebound = [
            at
            for at, (old, new) in enumerate(zip(placed, now, strict=True))
            if new is not old and not type(new) is type(old) is Leaf
        ]
        self.rebound = [self.slots[at] for at in rebound]
        if not all(self.varies[at] for at in rebound):  # a fixed slot would never match again
            raise Unreplayable("it changes a new variable at each call", lasting=False)
        outputs: list[Any] = []
        self.result_structure = structure_of(result, outputs, False, self.captured.seen)
        self.n_returned = len(outputs)
        self.rebound_structures = [
            structure_of(now[at], outputs, False, self.captured.seen) for at in rebound
        ]
        for made in objects_in((self.result_structure, *self.rebound_structures)):
            if issubclass(type(made), Tripwire):
                bool(made)  # trip it: returning or storing a value counts as reading it
            if id(made) not in self.captured.seen and not isinstance(made, (type, *code.IMMUTABLE)):
                raise Unreplayable(f"it makes a new {type(made).__name__} that outlives the call")
        return outputs

    def _call_users(
        self,
        tape: Tape,
        placed: list[object],
        op: Function,
        args: Arguments,
        kwargs: Keywords,
    ) -> Any:
        """Call `op`, a user's primitive or derivative rule, during tracing.

        It is traced like other code, unless an earlier attempt showed that it cannot be. Then it is
        recorded as one opaque call. `placed` lists what `_trace` put into the slots.
        """
        source = code.source_of(op)
        if self.captured.library_only:
            tape.refuse_because(f"it uses {op.__name__}: pass jit=True to replay that")
        if source not in self.findings.foreign:
            try:
                return op(*args, **kwargs)
            except (Exception, Tripped) as error:
                if not isinstance(error, BatchedValueError):
                    self.culprit = self.culprit or source
                raise
        given = list(kinds.wrappers([args, *kwargs.values()]))
        if any(isinstance(x, Tensor) for x in given):  # a rule that is itself being differentiated
            return op(*args, **kwargs)
        if any(type(x) is not Traced for x in given):
            raise BatchedValueError  # `vmap` catches this, and calls `op` row by row
        # Show `op` the state as it will be in a replay: real arrays, and no tripwires.
        all_slots = zip(self.slots, self.values, placed, self.varies, strict=True)
        fixed = []
        for slot, old, new, varies in all_slots:
            if slot.get() is not new and not isinstance(slot.holder, Tensor):
                tape.refuse_because(f"it assigns to a variable before it calls {op.__name__}")
            if new is not old and not varies:
                fixed.append((slot, old, new))
        for slot, old, _ in fixed:
            slot.put(old)
        try:
            return tape.call_foreign(op, args, kwargs)
        finally:
            for slot, _, new in fixed:
                slot.put(new)

    def _compile(self, tape: Tape, outputs: list[Any], arenas: Arenas) -> None:
        """Optimise the tape's calls, bind them to memory, and plan a replay's copies in and out."""
        # Outputs are copied out of the program's buffers, except those in `passed_on`: numbers, and
        # existing arrays assigned to a slot, which keep their identity, as in `u, v = v, u`.
        passed_on: dict[int, tuple[str, Any]] = {}
        inputs = {id(leaf): at for at, leaf in enumerate(self.inputs)}
        kept: dict[Buffer, object] = {}
        for at, leaf in enumerate(outputs):
            if type(leaf) is TracedNumber:
                passed_on[at] = "number", leaf.place
            elif at >= self.n_returned and type(leaf) is Traced:
                if id(leaf) in inputs:
                    passed_on[at] = "input", inputs[id(leaf)]
                elif id(leaf._array) in self.captured.seen:
                    passed_on[at] = "state", leaf._array
                elif kept.setdefault(buffer := leaf.strided_view.buffer, leaf) is not leaf or (
                    buffer.role != "temporary" or leaf.copied_view
                ):
                    raise Unreplayable("it keeps a view of an array that has another name")
        arrays = {id(leaf): leaf for at, leaf in enumerate(outputs) if at not in passed_on}
        views = [a.strided_view if type(a) is Traced else tape.constant(a) for a in arrays.values()]
        calls, views = program.shortened(tape.calls, views)
        self.calls, self.arithmetic = calls, tape.arithmetic
        read = {view.buffer for view in [*views, *(v for call in calls for v in call.reads)]}
        numbers = [(key[0], view) for key, view in tape.numbers.items() if view.buffer in read]
        self.put_numbers = number_writer(numbers)
        calls = as_kernels(calls, views, all_products=self.capture)
        reuse_buffers(calls, views, arenas)
        array_at = functools.cache(StridedView.array)
        self.program = [bound(call, array_at) for call in calls]
        if self.capture:
            self.program = as_graphs(calls, self.program)

        self.results = [
            (array_at(view), getattr(leaf, "_is_scalar", False))
            for view, leaf in zip(views, arrays.values(), strict=True)
        ]
        position = {key: at for at, key in enumerate(arrays)}
        self.outputs = [
            passed_on.get(at) or ("copy", position[id(leaf)]) for at, leaf in enumerate(outputs)
        ]

        written = {buffer for call in calls for buffer in call.writes}
        read |= written
        buffers = [(at, x) for at, x in enumerate(self.inputs) if type(x) is Traced]
        self.number_inputs = [at for at, x in enumerate(self.inputs) if type(x) is not Traced]
        self.copied_in = [(at, x._array) for at, x in buffers if x.strided_view.buffer in read]
        self.copied_back = [(at, x._array) for at, x in buffers if x.strided_view.buffer in written]
        if any(self.example[at].strides != kinds.concrete(b).strides for at, b in self.copied_back):
            raise Unreplayable("it writes into an argument whose entries do not lie side by side")
        self.state = {key: owner for key, (_, owner) in tape.state.items()}
        self.written = {key: owner for key, (b, owner) in tape.state.items() if b in written}

        # If a call fails, the writes and draws before it must be undone, so that a plain call can
        # follow. So each replay first saves the state written up to the last call that may fail.
        checked = max((at for at, call in enumerate(calls) if call.may_raise), default=0)
        early: set[Buffer] = {
            b for c in calls[: checked + 1] for b in c.writes if b.role == "state"
        }
        self.undone = [buffer.storage for buffer in early]
        self.streams = list(tape.before_draws) if checked else []
        del self.inputs, self.example

    # --------------------------------------------------------------------------------- replaying

    def still_holds(self) -> bool:
        """Whether the captured state is as it was when recorded, apart from the varying slots."""
        values = self.watch.read()
        return (
            values is not None
            and all(map(operator.is_, itertools.compress(values, self.is_fixed), self.fixed))
            and list(map(type, itertools.compress(values, self.is_wired))) == self.unread
        )

    def replay(self, args: Arguments, kwargs: Keywords) -> Any:
        """Run the program, apply the function's side effects, and return its result.

        Return NO_MATCH, with nothing changed, if the inputs have another tree structure or a number
        breaks a condition. The caller must have checked `still_holds`.
        """
        structure, leaves = self._inputs(args, kwargs, map(Slot.get, self.varying_slots))
        if structure != self.structure:
            return NO_MATCH
        numbers = self.arithmetic.repeat([leaves[at] for at in self.number_inputs])
        if numbers is None:
            return NO_MATCH
        self._check_no_aliasing(leaves)

        for at, buffer in self.copied_in:
            buffer[...] = leaves[at]
        self.put_numbers(numbers)
        for array in self.written.values():
            note_write(array)
        self._run()
        for at, buffer in self.copied_back:
            note_write(leaves[at])
            leaves[at][...] = buffer

        copies = [a[()] if is_scalar else a.copy(order="K") for a, is_scalar in self.results]
        sources = {"copy": copies, "number": numbers, "input": leaves}
        outputs = iter([at if kind == "state" else sources[kind][at] for kind, at in self.outputs])
        result = unflatten(self.result_structure, outputs)
        for slot, slot_structure in zip(self.rebound, self.rebound_structures, strict=True):
            slot.put(unflatten(slot_structure, outputs))
        return result

    def _check_no_aliasing(self, leaves: list[Array]) -> None:
        """Refuse an input that shares memory with the state or another input, if one is written.

        The program works on copies of its inputs, so the write would not show in both.
        """
        if not (self.written or self.copied_back):
            return
        owners = {at: id(kinds.memory_of(leaves[at])) for at, _ in self.copied_in}
        shared = not self.written.keys().isdisjoint(owners.values())
        for at, _ in self.copied_back:
            shared |= owners[at] in self.state or list(owners.values()).count(owners[at]) > 1
        if shared:
            raise Unreplayable("it writes into memory that an argument shares", lasting=False)

    @np.errstate(all="ignore")  # a rule's own `errstate` is not on the tape
    def _run(self) -> None:
        """Make the program's calls. If one fails, restore the state and the random generators."""
        memories = [storage.copy() for storage in self.undone]
        states = [stream.state for stream in self.streams]
        try:
            for call in self.program:
                call()
        except Exception as error:
            for storage, memory in zip(self.undone, memories, strict=True):
                storage[...] = memory
            for stream, state in zip(self.streams, states, strict=True):
                stream.state = state
            if isinstance(error, WrongAssumption):
                raise
            raise Unreplayable(f"it met {error!r}", lasting=False) from None

    def __str__(self) -> str:
        return listing(self.calls)


def _is_ours(function: object) -> bool:
    """Whether a function comes from minigrad or another trusted module."""
    return code.is_trusted(getattr(getattr(function, "func", function), "__module__", None))


def _with_tracers(value: Any, tape: Tape) -> object:
    """Return a slot's value with tracers for its arrays, looking inside tuples."""
    if isinstance(value, tuple):
        items = [_with_tracers(item, tape) for item in value]
        same = all(map(operator.is_, items, value))
        return value if same else getattr(value, "_make", type(value))(items)
    return tape.of_state(value) if devices.is_array(value) else value


@contextmanager
def _no_other_noise(bit_generators: list[Any]) -> Iterator[None]:
    """Raise `Unreplayable` if the body draws random numbers that a replay would not draw again.

    This checks `bit_generators` and the global generators of Python and NumPy, and rewinds them.
    """
    ways: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
        (functools.partial(getattr, bits, "state"), functools.partial(setattr, bits, "state"))
        for bits in bit_generators
    ]
    ways.append((random.getstate, random.setstate))
    if "numpy.random" in sys.modules:
        ways.append((np.random.get_state, np.random.set_state))
    states = [get() for get, _ in ways]
    try:
        yield
    finally:
        moved = [
            pickle.dumps(get()) != pickle.dumps(old)
            for (get, _), old in zip(ways, states, strict=True)
        ]
        for (_, put), state in itertools.compress(zip(ways, states, strict=True), moved):
            put(state)
        if any(moved):
            raise Unreplayable("it draws noise that is not from minigrad.random")
