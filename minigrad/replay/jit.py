"""When to replay, when to record, and when to call the function plainly."""

import contextlib
import functools
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast, overload

import numpy as np

from minigrad import random
from minigrad.arrays import devices, kinds
from minigrad.arrays.types import Arguments, Keywords
from minigrad.core import is_recording
from minigrad.functional.transforms import reduced
from minigrad.guards import anomaly
from minigrad.replay.binding import Arenas
from minigrad.replay.program import Unreplayable, WrongAssumption
from minigrad.replay.reach import Findings
from minigrad.replay.recording import NO_MATCH, Recording, TryAgain
from minigrad.replay.traced import ValueRead

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MOST_RECORDINGS = 12
MOST_ATTEMPTS = 100  # at one recording. Each that trips a tripwire is followed by another
CALLS_PER_RECORDING = 50  # beyond the first few, so that recording takes a small share of the time
_one_at_a_time = threading.RLock()  # recording puts stand-ins where another thread may look


class Jitted(Generic[Parameters, Result]):
    """A function that `jit` returns. Printing it shows the program that it replayed last.

    A replay gives the plain call's results to rounding, in arrays that are the caller's, but not
    NumPy's warnings. First it looks at the arguments, and at the state that `f` reads:

    - New values in an array change nothing: the program reads that memory.
    - The arithmetic on a number that keeps changing, such as a learning rate, is replayed too. Each
      side of a branch on it has its own recording. `math.cos(t)` would need one for each t, so use
      NumPy's functions.
    - A new shape, dtype, training mode or other attribute means a new recording. The last 12 are
      kept. After the first dozen, at most one call in 50 is recorded, and the rest run plainly.

    While it is recorded, `f` sees stand-ins: test them by `isinstance`, not by `type` or `id`.
    Inside `vmap`, `detect_anomaly` or another recording the call is plain. `replays` counts the
    replays, and `obstacle` says why the last call was none. If `library_only` is set, any code of a
    user's is an obstacle.
    """

    def __init__(self, f: Callable[Parameters, Result], strict: bool, capture: bool = False):
        functools.update_wrapper(self, f, updated=())
        self.f, self.strict, self.capture = f, strict, capture
        self.library_only, self.replays = False, 0
        # A caller sets this while it knows that nothing but `f` and the varying slots change.
        self.undisturbed = False
        self._holding: list[Recording] = []  # those that have held since it was set
        self.obstacle: str | None = None  # why the last call was not replayed
        self._recordings: list[tuple[object, Recording]] = []  # the last used first
        self._last: Recording | None = None
        self._findings = Findings()
        self._arenas: Arenas = {}
        self._credit = float(MOST_RECORDINGS)
        self._called = self._gave_up = self._warned = False
        self._busy = threading.Lock()

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        result = NO_MATCH
        if not (self._gave_up or _is_watched()) and self._busy.acquire(blocking=False):
            try:
                result = self._replayed(args, kwargs)
            except (Unreplayable, WrongAssumption) as obstacle:
                self._note(obstacle)
            finally:
                self._busy.release()
        if result is not NO_MATCH:
            return result  # type: ignore[return-value]
        self._holding = []  # a plain call may change anything
        return self.f(*args, **kwargs)

    def expect_changes(self, holder: object, attribute: str) -> None:
        """Declare that an attribute varies, so that it is read even while `undisturbed`."""
        self._findings.varying.add((id(vars(holder)), attribute))

    def _replayed(self, args: Arguments, kwargs: Keywords) -> Any:
        context = is_recording.get(), random.current(), devices.get_device()
        self._credit = min(self._credit + 1 / CALLS_PER_RECORDING, MOST_RECORDINGS)
        if not self.undisturbed:
            self._holding = []
        for at, (made_in, _) in enumerate(self._recordings):
            if made_in == context and (result := self._try(at, args, kwargs)) is not NO_MATCH:
                return result
        if self._credit < 1:
            raise Unreplayable(self.obstacle or "its shapes or settings keep changing", False)
        with _one_at_a_time:
            recording = self._record(args, kwargs)
        self._recordings[:] = [(context, recording), *self._recordings][:MOST_RECORDINGS]
        return self._try(0, args, kwargs)

    def _try(self, at: int, args: Arguments, kwargs: Keywords) -> Any:
        recording = self._recordings[at][1]
        if recording not in self._holding:
            if not recording.still_holds():
                return NO_MATCH
            self._holding.append(recording)
        try:
            result = recording.replay(args, kwargs)
        except WrongAssumption:
            del self._recordings[at]  # the next recording may do without it
            raise
        if result is not NO_MATCH:
            self._recordings.insert(0, self._recordings.pop(at))
            self.replays, self.obstacle = self.replays + 1, None
        return result

    def _record(self, args: Arguments, kwargs: Keywords) -> Recording:
        # The first calls make an optimiser's state and show what varies. Until they have, a
        # recording would serve only once. A strict first call is recorded for its errors.
        last, self._credit = self._last, self._credit - 0.25
        if not (self.strict or self._called):
            self._called = True
            raise Unreplayable("its first call is plain", lasting=False)
        unsettled = not self.strict if last is None else last.note_changes(args, kwargs)
        for attempt in range(MOST_ATTEMPTS):
            self._last = Recording(self.f, args, kwargs, self._findings, self.library_only)
            if unsettled:
                raise Unreplayable("the state that it reads keeps changing", lasting=False)
            self._credit -= 0.75 * (attempt == 0)
            with contextlib.suppress(TryAgain):
                return self._recorded(self._last, len(args))
        raise Unreplayable("it reads too many objects that it does not name")

    def _recorded(self, recording: Recording, n_args: int) -> Recording:
        try:
            recording.record(n_args, self._arenas, self.capture)
        except TryAgain:
            raise
        except Unreplayable:
            self._findings.varying.update(slot.name for slot in recording.rebound)
            raise
        except Exception as error:
            if self.strict and isinstance(error, ValueRead):
                raise
            # Either the plain call raises this too, or the function cannot take stand-ins.
            lasting = isinstance(error, ValueRead)
            raise Unreplayable(f"{type(error).__name__}: {error}", lasting) from None
        return recording

    def _note(self, obstacle: Exception) -> None:
        self.obstacle = str(obstacle) or "a value broke an assumption of the recording"
        self._gave_up = getattr(obstacle, "lasting", False)
        if self.strict and not self._warned and (self._gave_up or self._credit < 1):
            self._warned = True
            warnings.warn(f"jit calls this function plainly, since {self.obstacle}", stacklevel=3)

    def __str__(self) -> str:
        if self.obstacle or not self._recordings:
            return f"not replayed, since {self.obstacle or 'it has not been called'}"
        return str(self._recordings[0][1])

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Result]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        return reduced(self, (self.f, self.strict, self.capture))

    def _reach(self) -> object:
        """Within another recording this is just its function."""
        return self.f


def _is_watched() -> bool:
    """Whether something outside needs to see each op, as `vmap` or another recording does."""
    return bool(
        kinds.opened.layers
        or random.is_replaying()
        or anomaly.is_watching()
        or "raise" in np.geterr().values()
    )


class _Decorator(Protocol):
    def __call__(self, f: Callable[Parameters, Result], /) -> Jitted[Parameters, Result]: ...


@overload
def jit(
    f: Callable[Parameters, Result], *, strict: bool = ..., capture: bool = ...
) -> Jitted[Parameters, Result]: ...
@overload
def jit(*, strict: bool = ..., capture: bool = ...) -> _Decorator: ...
def jit(
    f: Callable[Parameters, Result] | None = None, *, strict: bool = True, capture: bool = False
) -> Jitted[Parameters, Result] | _Decorator:
    """`f`, made faster by recording its array work once and replaying it on fixed buffers.

    `f` may run a backward pass, a sampler and an optimiser. A replay gives what the plain call
    would: it draws fresh noise, and notices a change in the arguments or in the state that `f`
    reads. If that state is hidden, as a file's is, `f` is called plainly, with a warning. Reading
    an array's value, by `if` or `.item()`, is an error. With `@jit(strict=False)` that too means a
    plain call, and nothing warns.
    On the GPU, `capture` replays by CUDA graphs. That has not yet run on a card.

        >>> double = jit(lambda x: x + x)
        >>> double(np.ones(3))
        array([2., 2., 2.])
        >>> print(double)
        t1[3] = add(i0[3], i0[3])
    """
    if f is None:
        return cast(_Decorator, functools.partial(Jitted, strict=strict, capture=capture))
    return Jitted(f, strict, capture)
