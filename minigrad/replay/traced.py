"""The tracer for arrays, which computes like the array that it wraps, and the tape of its calls."""

import functools
import operator
import threading
from types import FrameType
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import Array, aliasing, devices, kinds
from minigrad.arrays.types import Arguments, Function, Keywords
from minigrad.guards.anomaly import users_line
from minigrad.guards.memory import frozen
from minigrad.replay import calls, code
from minigrad.replay.numbers import Arithmetic, TracedNumber, required
from minigrad.replay.program import Buffer, Call, StridedView, Unreplayable, assume


class ValueRead(RuntimeError):
    """Python code read a traced array's value. A replay skips that code, and could be wrong."""


def _reading(what: str, function: Function) -> Function:
    """Make a method that reads the values: an error while recording, `function` otherwise."""

    def method(self: "Traced", *args: object, **kwargs: object) -> object:
        if self.tape.is_open():
            self.tape.refuse_read(what)
        return function(self.plain(), *args, **kwargs)

    return method


class Traced(aliasing.AliasingTracer):
    """A tracer for `_array`, whose place in the program's memory is `strided_view`.

    On the CPU, `isinstance` takes it for the NumPy array or scalar that it wraps.
    """

    __slots__ = ("__weakref__", "_array", "_is_scalar", "strided_view", "tape")
    level = 0

    def __init__(self, tape: "Tape", array: Array, view: StridedView, is_scalar: bool = False):
        self.tape, self._array, self.strided_view, self.copied_view = tape, array, view, None
        self._is_scalar = is_scalar  # type: ignore[misc]

    def plain(self) -> Any:
        """Return the wrapped array, or the NumPy scalar if it represents one."""
        return self._array[()] if self._is_scalar else self._array

    def apply(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        return self.tape.call(function, args, kwargs)

    def surely(self) -> bool:
        """Return `devices.surely` of the array. If that is true, each replay checks it again."""
        holds = devices.surely(self._array)
        if holds and self.tape.is_open():
            self.tape.calls.append(Call(assume, (self.strided_view,), {}, (), effect=True))
        return holds

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Not on the GPU: CuPy's operators would take it for an array and not defer to it.
        return type(self.plain()) if self.strided_view.buffer.device == "cpu" else Traced

    def view(self, dtype: Any) -> Any:
        return self.dispatch(calls.reinterpret, (self, dtype), {})

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # such as __array_interface__, which would expose the memory
            raise AttributeError(name)
        value = getattr(self.plain(), name)
        if name not in ("strides", "itemsize", "nbytes", "flags") and self.tape.is_open():
            self.tape.refuse_because(f"it uses an array's .{name}")
        return value

    def __repr__(self) -> str:
        return f"traced({self.dtype}, {self.shape})" if self.tape.is_open() else repr(self.plain())

    __bool__ = _reading("a branch on an array's value", bool)
    __float__, __int__ = _reading("float()", float), _reading("int()", int)
    __index__ = _reading("an array as a Python integer", operator.index)
    __format__, __str__ = _reading("formatting", format), _reading("formatting", str)
    __round__ = _reading("round()", round)
    __array__ = _reading("a conversion to a NumPy array", np.asarray)
    item = _reading(".item()", lambda array, *args: array.item(*args))
    tolist = _reading(".tolist()", lambda array: array.tolist())
    __reduce_ex__ = _reading("pickling", lambda array, protocol: array.__reduce_ex__(protocol))


class Tape:
    """The calls that one thread makes on tracers, and the saved state that undoes their effects."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()
        self.calls: list[Call] = []
        self.arithmetic = Arithmetic()
        # The 0-d input arrays for traced numbers, by place in `arithmetic`, dtype and device.
        self.numbers: dict[tuple[int, np.dtype[Any], str], StridedView] = {}
        self.state: dict[int, tuple[Buffer, Array]] = {}  # by the id of the memory's owner
        self.before_writes: dict[Buffer, Array] = {}
        self.before_draws: dict[Any, object] = {}
        self.refusal: Exception | None = None  # kept, in case the function catches it
        # If set, only trusted code may make calls below this stack frame.
        self.library_from: FrameType | None = None
        self._tracers: dict[int, Traced] = {}
        self._constants: dict[object, tuple[StridedView, object]] = {}

    def is_open(self) -> bool:
        """Whether this thread is recording. If not, tracers behave as the arrays that they wrap."""
        return self.thread == threading.get_ident()

    def refuse(self, error: Exception) -> NoReturn:
        """Raise `error`, and remember it, so that the recording fails even if it is caught."""
        self.refusal = self.refusal or error
        raise error

    def refuse_because(self, reason: str) -> NoReturn:
        self.refuse(Unreplayable(reason))

    def refuse_read(self, what: str) -> NoReturn:
        self.refuse(
            ValueRead(
                f"jit cannot record {what}, since a replay would find other values there. Choose "
                "with np.where; collect values with np.stack or in np.zeros_like(x, shape=...); "
                "index a table as mg.tensor(table)[i]; or return the array and read it outside. "
                f"It is at\n  {users_line()}"
            )
        )

    def undo(self) -> None:
        """Close the tape, and put the arrays and the random streams back as they were."""
        self.thread = self.library_from = None
        for buffer, saved in self.before_writes.items():
            buffer.storage[...] = saved
        for source, state in self.before_draws.items():
            source.state = state

    def forget(self) -> Exception | None:
        """Drop the tracers and the stored refusal, whose reference cycles would keep arrays alive.

        Return the refusal, if there was one.
        """
        self._tracers.clear()
        refusal, self.refusal = self.refusal, None
        return refusal

    # ------------------------------------------------------------------------------------ values

    def of_state(self, array: Array) -> Traced:
        """Return the tracer for a captured array. The program will use that array's own memory."""
        owner = kinds.memory_of(array)
        if id(owner) not in self.state:
            self.state[id(owner)] = _buffer_of(owner, "state"), owner
        view = _strided_view(array, self.state[id(owner)][0], owner)
        return self._tracers.setdefault(id(array), Traced(self, array, view))  # so `is` works

    def of_input(self, example: Array) -> Traced:
        """Return a tracer for an array that differs between calls, with its own input buffer."""
        array = example.copy(order="K")
        return Traced(self, array, _strided_view(array, _buffer_of(array, "input"), array))

    def _of_result(self, result: Any, operands: list[Traced]) -> Traced:
        """Return a tracer for a result: a view of an operand's buffer, or else a new temporary."""
        is_scalar = isinstance(result, np.generic)
        array = result[...] if is_scalar else result
        owner = kinds.memory_of(array)
        for operand in operands:
            if owner is kinds.memory_of(operand._array):
                return Traced(self, array, _strided_view(array, operand.strided_view.buffer, owner))
        buffer = Buffer("temporary", owner.size * owner.dtype.itemsize, devices.device_of(owner))
        return Traced(self, array, _strided_view(array, buffer, owner), is_scalar)

    def constant(self, array: Array) -> StridedView:
        """Return the view of an untraced array's copy, or of the array if it is captured state."""
        if id(kinds.memory_of(array)) in self.state:
            return self.of_state(array).strided_view
        copy = frozen(array)  # the function may go on to change it
        if id(copy) not in self._constants:
            self._constants[id(copy)] = (
                _strided_view(copy, _buffer_of(copy, "constant"), copy),
                copy,
            )
        return self._constants[id(copy)][0]

    def _number(self, number: Any, dtype: np.dtype[Any], device: str) -> StridedView:
        """Return the view of a 0-d array for `number`. NumPy takes that faster than a number."""
        module = devices.array_module(device)
        if type(number) is TracedNumber:
            key = number.place, dtype, device
            if key not in self.numbers:
                self.numbers[key] = self.of_input(module.full((), number.value, dtype)).strided_view
            return self.numbers[key]
        name = repr(number), dtype, device
        if name not in self._constants:
            self._constants[name] = self.constant(module.full((), number, dtype)), None
        return self._constants[name][0]

    def _recorded(self, value: Any, operands: list[Traced]) -> Any:
        """Return an argument as a `Call` stores it, with views for arrays and plain numbers.

        The tracers found in it are appended to `operands`.
        """
        if type(value) is Traced and value.tape is self:
            operands.append(value)
            return value.strided_view
        if type(value) in (list, tuple):
            return type(value)([self._recorded(item, operands) for item in value])
        if devices.is_array(value):
            return self.constant(kinds.concrete(value))
        return required(value)

    # ------------------------------------------------------------------------------------- calls

    def draw(self, sample: Any, shape: tuple[int, ...]) -> Array:
        """Draw random numbers by `sample(shape)`, and record a call that draws anew each replay."""
        source, shape = sample.args[0].bit_generator, required(shape)
        self.before_draws.setdefault(source, source.state)
        result = self._of_result(sample(shape), [])
        self.calls.append(Call(sample, (shape,), {}, (result.strided_view,), effect=True))
        return result

    def call(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Call `function` on the wrapped arrays, record the call, and return the traced result."""
        if not self.is_open() or function in calls.ABOUT_SHAPES:
            return function(*_plain(args), **_plain(kwargs))
        if self.library_from and (name := code.users_function_below(self.library_from)):
            self.refuse_because(f"it uses {name}: pass jit=True to replay that")
        if function in calls.REWRITES:
            simpler = calls.REWRITES[function](*args, **kwargs)
            if simpler is not NotImplemented:
                return simpler
        if calls.is_shaped_by_values(function, args, kwargs):
            self.refuse_read(f"{function.__name__}, whose shape depends on the values")

        operands: list[Traced] = []
        options = dict(kwargs)
        out = options.pop("out", None)
        target = args[0] if aliasing.writes_first_argument(function) else out
        changed = () if target is None else (self._will_write(target),)
        typed = self._with_array_numbers(function, args, out, options.get("dtype"))
        recorded = self._recorded(typed, operands)
        options = {key: self._recorded(value, operands) for key, value in options.items()}
        result = self._computed(function, args, kwargs)

        takes_out = calls.takes_out(function, options)
        if takes_out and out is not None:
            self.calls.append(Call(function, recorded, options, (out.strided_view,), takes_out))
        elif target is not None or result is None:  # a write, or a check such as that of labels
            options |= {} if out is None else {"out": out.strided_view}
            self.calls.append(Call(function, recorded, options, (), False, changed, not changed))
        else:
            call = Call(function, recorded, options, (), takes_out)
            return self._with_results(call, result, operands)
        return out

    def call_foreign(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Record a function that cannot be traced as one opaque call, which each replay repeats."""
        operands: list[Traced] = []
        recorded = self._recorded(list(args), operands)
        options = {key: self._recorded(value, operands) for key, value in kwargs.items()}
        n_calls, result = len(self.calls), self._computed(function, args, kwargs)
        if len(self.calls) > n_calls or kinds.outermost([result]) is not None:
            self.refuse_because(f"{function.__name__} draws noise, or closes over a tracer")
        if isinstance(result, float):
            result, function = np.float64(result), _as_number(function)
        traced = self._with_results(Call(function, recorded, options, ()), result, [])
        self.calls[-1].effect = True  # it may read state that is not among its arguments
        return traced

    def _computed(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Call `function` on the wrapped values. An error spoils the recording, even if caught.

        Otherwise the `except` branch would be replayed for values that raise no error.
        """
        if "raise" in np.geterr().values():
            self.refuse_because("it has NumPy raise floating-point errors")
        try:
            return function(*_plain(args), **_plain(kwargs))
        except Exception as error:
            self.refusal = self.refusal or Unreplayable(f"it met {error!r}", lasting=False)
            raise

    def _with_results(self, call: Call, result: Any, operands: list[Traced]) -> Any:
        """Wrap `result` in tracers and record `call`, unless it only makes views or allocates."""
        several = isinstance(result, list | tuple)
        parts = list(result) if several else [result]
        if not all(devices.is_array(part) or isinstance(part, np.generic) for part in parts):
            self.refuse_read(f"{call.function.__name__}, which gives a Python value")
        traced = [self._of_result(part, operands) for part in parts]
        known = {operand.strided_view.buffer for operand in operands}
        if views := sum(part.strided_view.buffer in known for part in traced):
            if call.function not in calls.VIEWS or views < len(traced) or len(operands) > 1:
                self.refuse_because(f"{call.function.__name__} returns its argument's memory")
        elif call.function is not np.empty_like:
            call.outs = tuple(part.strided_view for part in traced)
            call.effect = call.function in calls.MAY_FAIL
            self.calls.append(call)
        return getattr(result, "_make", type(result))(traced) if several else traced[0]

    def _will_write(self, target: object) -> Buffer:
        """Return the buffer of an array about to be written. Save it first if it is state."""
        if type(target) is not Traced:
            self.refuse_because(
                "it writes into a plain array: make that with np.zeros_like(x, shape=...), "
                f"at\n  {users_line()}"
            )
        buffer = target.strided_view.buffer
        if buffer.role == "state" and buffer not in self.before_writes:
            self.before_writes[buffer] = buffer.storage.copy()
        return buffer

    def _with_array_numbers(
        self, function: Function, args: Arguments, out: Any, asked: DTypeLike | None
    ) -> Arguments:
        """Return `args` with views of 0-d arrays for the numbers, if their dtypes are known.

        `asked` is the call's `dtype=` argument.
        """
        places = [at for at, arg in enumerate(args) if _is_number(arg)]
        dtypes = places and calls.dtypes_of_operands(function, _plain(args), out, asked)
        if not dtypes:
            return args
        device = devices.device_of(out if out is not None else kinds.outermost(args))
        args = list(args)
        for at in places:
            # On the GPU, a constant number is written into the kernel's source.
            if device == "cpu" or type(args[at]) is TracedNumber:
                args[at] = self._number(args[at], dtypes[at], device)
        return args


def _as_number(function: Function) -> Function:
    """Wrap a function that returns a Python float so that it returns a NumPy scalar."""
    return functools.wraps(function)(lambda *args, **kwargs: np.float64(function(*args, **kwargs)))


def _is_number(value: object) -> bool:
    return type(value) in (float, int, TracedNumber) or issubclass(type(value), np.number)


def _plain(value: Any) -> Any:
    """Return `value` with each tracer replaced by the array or number that it wraps."""
    kind = type(value)
    if kind is Traced:
        return value._array
    if kind is TracedNumber:
        return value.value
    if kind in (list, tuple):
        return kind([_plain(item) for item in value])
    if kind is dict:
        return {key: _plain(item) for key, item in value.items()}
    return value


def _address(array: Any) -> int:
    return int(array.ctypes.data if type(array) is np.ndarray else array.data.ptr)


def _strided_view(array: Any, buffer: Buffer, owner: Array) -> StridedView:
    """Describe `array` as a view into `buffer`, which is the memory of the array `owner`."""
    offset = 0 if array is owner or not array.size else _address(array) - _address(owner)
    return StridedView(buffer, offset, array.shape, array.strides, array.dtype)


def _buffer_of(owner: Any, role: Any) -> Buffer:
    """Return a buffer over the memory of `owner`, which must be contiguous in some axis order."""
    in_memory_order = owner.transpose(np.argsort(owner.strides, kind="stable")[::-1].tolist())
    if not in_memory_order.flags.c_contiguous:
        raise Unreplayable("it can reach an array whose memory NumPy does not own")
    storage = in_memory_order.reshape(-1).view(np.uint8)
    return Buffer(role, owner.nbytes, devices.device_of(owner), storage)
