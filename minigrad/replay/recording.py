"""One recorded call: the state that it assumed, its program, and its effects.

Recording leaves no trace. The function runs with stand-ins in the slots that it can reach, and then
every slot, array and random stream is put back. Its effects come from the first replay.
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
from minigrad.core import Leaf, Node, Tensor, dispatch
from minigrad.guards.memory import note_write
from minigrad.replay import code, program
from minigrad.replay.binding import Arenas, bound, reuse_buffers
from minigrad.replay.forms import Form, built, form_of, objects_in
from minigrad.replay.kernels import as_graphs, as_kernels, number_writer
from minigrad.replay.numbers import TracedNumber
from minigrad.replay.program import Block, Unreplayable, Window, WrongAssumption, listing
from minigrad.replay.reach import Findings, Reach
from minigrad.replay.slots import Alarm, Slot, Tripped, Tripwire, tripwire
from minigrad.replay.traced import Tape, Traced

NO_MATCH = object()


class TryAgain(Exception):
    """The attempt to record has added to the findings, with which the next one may succeed."""


class Recording:
    """A call of `f`, recorded. With `library_only`, no code of a user's may take part."""

    def __init__(
        self, f: Function, args: Arguments, kwargs: Keywords, findings: Findings, library_only: bool
    ):
        self.f, self.findings, self.varying = f, findings, frozenset(findings.varying)
        self.reach = Reach(findings, library_only)
        self.watch = self.reach.watch
        self.rebound: list[Slot] = []
        # A user's version of a NumPy function is reached through NumPy, by no name.
        table = dispatch.IMPLEMENTATIONS
        added = [Slot("item", table, key) for key, op in table.items() if not _is_ours(op)]
        self.reach.enter([(f, "")], added)
        # What a varying value holds besides its leaves must be watched too, and may hold more.
        known = -1
        while known < len(self.reach.seen):
            known = len(self.reach.seen)
            self.slots, self.values = self.watch.slots, self.watch.read() or []
            self.is_wired = [slot.name in self.reach.wired for slot in self.slots]
            varying = self.varying - self.reach.wired.keys()
            self.varies = [slot.name in varying for slot in self.slots]
            self.form, self.example = self._inputs(
                args, kwargs, itertools.compress(self.values, self.varies)
            )
            self.reach.enter((part, "an argument") for part in objects_in(tuple(self.form)))
        self.is_fixed = [not (a or b) for a, b in zip(self.varies, self.is_wired, strict=True)]
        self.fixed = list(itertools.compress(self.values, self.is_fixed))
        self.varying_slots = list(itertools.compress(self.slots, self.varies))
        # Of a value that the function does not read, only its type can matter.
        self.unread = list(map(type, itertools.compress(self.values, self.is_wired)))

    def _inputs(
        self, args: Arguments, kwargs: Keywords, varying: Iterable[Any]
    ) -> tuple[list[Form], list[Any]]:
        """The forms and the leaves of the arguments and of the `varying` slots' values."""
        leaves: list[Any] = []
        named = [*enumerate(args), *kwargs.items()]
        forms: list[Form] = [(name, form_of(x, leaves, name in self.varying)) for name, x in named]
        forms += [form_of(x, leaves, True) for x in varying]
        return forms, leaves

    def note_changes(self, args: Arguments, kwargs: Keywords) -> bool:
        """Add to the findings what has changed. Returns whether a container's keys have."""
        findings, forms = self.findings, self._inputs(args, kwargs, [])[0]
        findings.varying.update(form[0] for form in forms if form not in self.form)
        resized = self.watch.resized()
        changed = [slot for container in resized for slot in self.reach.holders_of(container)]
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
        tape, alarm, self.capture = Tape(), Alarm(), capture
        self.culprit: object = None  # a user's primitive that could not be traced
        try:
            with _no_other_noise(self.reach.generators):
                outputs = self._trace(tape, alarm, n_args)
        except (Exception, Tripped) as error:
            if isinstance(error, TypeError) and "Tripwire" in str(error):  # C code has refused one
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
            self._leave_no_trace(tape, alarm)
        self._compile(tape, outputs, arenas)
        tape.forget()

    def _leave_no_trace(self, tape: Tape, alarm: Alarm) -> None:
        try:
            alarm.armed = None
            tape.undo()
            self.watch.restore(self.values)
        except KeyboardInterrupt:  # it must wait, or tracers would stay in the weights
            self._leave_no_trace(tape, alarm)
            raise

    def _trace(self, tape: Tape, alarm: Alarm, n_args: int) -> list[Any]:
        """Run the function on stand-ins. Returns the leaves of its result and its rebindings."""
        self.inputs = [
            tape.of_input(leaf)
            if devices.is_array(leaf)
            else TracedNumber(tape, tape.arithmetic.place_of(leaf))
            for leaf in self.example
        ]
        leaves, n_named = iter(self.inputs), len(self.form) - sum(self.varies)
        named = {name: built(form, leaves) for name, form in self.form[:n_named]}
        forms = iter(self.form[n_named:])
        wires: dict[tuple[int, bool], object] = {}  # one for each value, so that `is` works

        def stand_in(slot: Slot, value: object, varies: bool, wired: bool) -> object:
            if wired:
                in_class = slot.kind == "member"
                return wires.setdefault((id(value), in_class), tripwire(alarm, value, in_class))
            return built(next(forms), leaves) if varies else _with_stand_ins(value, tape)

        placed = list(map(stand_in, self.slots, self.values, self.varies, self.is_wired))
        for slot, old, new in zip(self.slots, self.values, placed, strict=True):
            if new is not old:
                slot.put(new)
        args = [named.pop(position) for position in range(n_args)]
        varying = list(itertools.compress(placed, self.varies))
        given = self._inputs(args, named, varying)[0]
        call_users = functools.partial(self._call_users, tape, placed)
        alarm.armed = threading.get_ident()
        tape.library_from = sys._getframe() if self.reach.library_only else None
        with kinds.drawing_through(tape.draw), kinds.recorded_by(tape.refuse_because, call_users):
            result = self.f(*args, **named)
        for at in itertools.compress(range(len(placed)), self.is_wired):
            if self.slots[at].get() is not placed[at]:  # it was written, or deleted
                alarm.touched.append(self.values[at])
        if alarm.touched or tape.refusal is not None:  # and the function caught the error
            raise tape.refusal or Tripped

        form, after = self._inputs(args, named, varying)
        if form != given or any(map(operator.is_not, after, self.inputs)):
            raise Unreplayable("it changes a list, dict or tensor that it is given")
        if (now := self.watch.read()) is None:
            raise Unreplayable("it adds to a list or dict, or takes from one", lasting=False)
        rebound = [
            at
            for at, (old, new) in enumerate(zip(placed, now, strict=True))
            if new is not old and not type(new) is type(old) is Leaf
        ]
        self.rebound = [self.slots[at] for at in rebound]
        if not all(self.varies[at] for at in rebound):  # then this would never match again
            raise Unreplayable("it changes a new variable at each call", lasting=False)
        outputs: list[Any] = []
        self.result_form = form_of(result, outputs, False, self.reach.seen)
        self.n_returned = len(outputs)
        self.rebound_forms = [form_of(now[at], outputs, False, self.reach.seen) for at in rebound]
        for made in objects_in((self.result_form, *self.rebound_forms)):
            if issubclass(type(made), Tripwire):
                bool(made)  # to pass a value on is to read it
            if id(made) not in self.reach.seen and not isinstance(made, (type, *code.IMMUTABLE)):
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
        """Call a user's primitive or rule. One that cannot be traced is recorded as one call."""
        source = code.source_of(op)
        if self.reach.library_only:
            tape.refuse_because(f"it uses {op.__name__}: pass jit=True to replay that")
        if source not in self.findings.foreign:
            try:
                return op(*args, **kwargs)
            except (Exception, Tripped) as error:
                if not isinstance(error, BatchedValueError):
                    self.culprit = self.culprit or source
                raise
        given = list(kinds.wrappers([args, *kwargs.values()]))
        if any(isinstance(x, Tensor) for x in given):  # a rule, whose own graph is being made
            return op(*args, **kwargs)
        if any(type(x) is not Traced for x in given):
            raise BatchedValueError  # on which `vmap` calls it row by row
        # It sees the state as it will in a replay: the arrays themselves, and no tripwire.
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
        # A slot that is given an array from outside gets that very array, as in `u, v = v, u`.
        passed_on: dict[int, tuple[str, Any]] = {}
        inputs = {id(leaf): at for at, leaf in enumerate(self.inputs)}
        kept: dict[Block, object] = {}
        for at, leaf in enumerate(outputs):
            if type(leaf) is TracedNumber:
                passed_on[at] = "number", leaf.place
            elif at >= self.n_returned and type(leaf) is Traced:
                if id(leaf) in inputs:
                    passed_on[at] = "input", inputs[id(leaf)]
                elif id(leaf._array) in self.reach.seen:
                    passed_on[at] = "state", leaf._array
                elif kept.setdefault(block := leaf.window.block, leaf) is not leaf or (
                    block.role != "temporary" or leaf.copied_view
                ):
                    raise Unreplayable("it keeps a view of an array that has another name")
        arrays = {id(leaf): leaf for at, leaf in enumerate(outputs) if at not in passed_on}
        windows = [a.window if type(a) is Traced else tape.constant(a) for a in arrays.values()]
        calls, windows = program.shortened(tape.calls, windows)
        self.calls, self.arithmetic = calls, tape.arithmetic
        read = {window.block for window in [*windows, *(w for call in calls for w in call.reads)]}
        numbers = [(key[0], window) for key, window in tape.numbers.items() if window.block in read]
        self.put_numbers = number_writer(numbers)
        calls = as_kernels(calls, windows, all_products=self.capture)
        reuse_buffers(calls, windows, arenas)
        array_at = functools.cache(Window.array)
        self.program = [bound(call, array_at) for call in calls]
        if self.capture:
            self.program = as_graphs(calls, self.program)

        self.results = [
            (array_at(window), getattr(leaf, "_is_scalar", False))
            for window, leaf in zip(windows, arrays.values(), strict=True)
        ]
        position = {key: at for at, key in enumerate(arrays)}
        self.outputs = [
            passed_on.get(at) or ("copy", position[id(leaf)]) for at, leaf in enumerate(outputs)
        ]

        written = {block for call in calls for block in call.writes}
        read |= written
        buffers = [(at, x) for at, x in enumerate(self.inputs) if type(x) is Traced]
        self.number_inputs = [at for at, x in enumerate(self.inputs) if type(x) is not Traced]
        self.copied_in = [(at, x._array) for at, x in buffers if x.window.block in read]
        self.copied_back = [(at, x._array) for at, x in buffers if x.window.block in written]
        if any(self.example[at].strides != kinds.concrete(b).strides for at, b in self.copied_back):
            raise Unreplayable("it writes into an argument whose entries do not lie side by side")
        self.state = {key: owner for key, (_, owner) in tape.state.items()}
        self.written = {key: owner for key, (b, owner) in tape.state.items() if b in written}

        # If a call fails, what was done before it must be undone, so that a plain call can follow.
        checked = max((at for at, call in enumerate(calls) if call.may_raise), default=0)
        early: set[Block] = {b for c in calls[: checked + 1] for b in c.writes if b.role == "state"}
        self.undone = [block.storage for block in early]
        self.streams = list(tape.before_draws) if checked else []
        del self.inputs, self.example

    # --------------------------------------------------------------------------------- replaying

    def still_holds(self) -> bool:
        """Whether the state is as it was when recorded, apart from the slots known to vary."""
        values = self.watch.read()
        return (
            values is not None
            and all(map(operator.is_, itertools.compress(values, self.is_fixed), self.fixed))
            and list(map(type, itertools.compress(values, self.is_wired))) == self.unread
        )

    def replay(self, args: Arguments, kwargs: Keywords) -> Any:
        """What the function would return, after its effects, or NO_MATCH if it would differ.

        The caller has made sure that the recording `still_holds`.
        """
        form, leaves = self._inputs(args, kwargs, map(Slot.get, self.varying_slots))
        if form != self.form:
            return NO_MATCH
        numbers = self.arithmetic.repeat([leaves[at] for at in self.number_inputs])
        if numbers is None:
            return NO_MATCH
        self._check_apart(leaves)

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
        result = built(self.result_form, outputs)
        for slot, slot_form in zip(self.rebound, self.rebound_forms, strict=True):
            slot.put(built(slot_form, outputs))
        return result

    def _check_apart(self, leaves: list[Array]) -> None:
        """The program works on copies of its inputs, so no write may show through another name."""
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
    return code.is_trusted(getattr(getattr(function, "func", function), "__module__", None))


def _with_stand_ins(value: Any, tape: Tape) -> object:
    if isinstance(value, tuple):
        items = [_with_stand_ins(item, tape) for item in value]
        same = all(map(operator.is_, items, value))
        return value if same else getattr(value, "_make", type(value))(items)
    return tape.of_state(value) if devices.is_array(value) else value


@contextmanager
def _no_other_noise(bit_generators: list[Any]) -> Iterator[None]:
    """Catch a draw from one of these, or from Python's or NumPy's global generator."""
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
