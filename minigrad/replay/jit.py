"""`jit` itself: a cache of recordings, which decides to replay, to record or to call plainly."""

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
from minigrad.replay.captured import Findings
from minigrad.replay.program import Unreplayable, WrongAssumption
from minigrad.replay.recording import NO_MATCH, Recording, TryAgain
from minigrad.replay.traced import ValueRead

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MOST_RECORDINGS = 12
MOST_ATTEMPTS = 100  # to make one recording; an attempt that trips a tripwire is retried
CALLS_PER_RECORDING = 50  # the limit after the first few, so that recording takes little time
_one_at_a_time = threading.RLock()  # recording puts tracers into state that threads may share


class Jitted(Generic[Parameters, Result]):
    """The function that `jit(f)` returns. Printing it shows the program that it replayed last.

    A replay gives the results of a plain call of `f`, up to rounding, in new arrays. It does not
    repeat NumPy's warnings. Before each replay, the arguments and the state that `f` captures are
    compared with those of the recording:

    - New values in an array change nothing: the program reads that memory.
    - The arithmetic on a number that keeps changing, such as a learning rate, is replayed too. Each
      side of a branch on it has its own recording. `math.cos(t)` would need one for each t, so use
      NumPy's functions.
    - A new shape, dtype, training mode or other attribute means a new recording. The last 12 are
      kept. After the first dozen, at most one call in 50 is recorded, and the rest run plainly.

    While it is recorded, `f` gets tracers in place of arrays: test their type by `isinstance`, not
    by `type` or `id`. Inside `vmap`, `detect_anomaly` or another recording, `f` is called plainly.
    `replays` counts the replays, and `obstacle` says why the last call was not replayed. If
    `library_only` is set, `f` is replayed only if it runs no code written by the user.
    """

    def __init__(self, f: Callable[Parameters, Result], strict: bool, capture: bool = False):
        functools.update_wrapper(self, f, updated=())
        self.f, self.strict, self.capture = f, strict, capture
        self.library_only, self.replays = False, 0
        # A caller, such as a training loop, sets this while only `f` and the slots declared by
        # `expect_changes` change the captured state. The rest is then not checked again.
        self.undisturbed = False
        self._verified: list[Recording] = []  # whose state was checked while `undisturbed`
        self.obstacle: str | None = None  # why the last call was not replayed
        self._recordings: list[tuple[object, Recording]] = []  # with contexts; last used first
        self._last: Recording | None = None
        self._findings = Findings()
        self._arenas: Arenas = {}
        self._credit = float(MOST_RECORDINGS)  # a token bucket: one recording costs 1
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
        self._verified = []  # a plain call may change anything
        return self.f(*args, **kwargs)

    def expect_changes(self, holder: object, attribute: str) -> None:
        """Declare that `holder.attribute` varies, so that replays read it even if `undisturbed`."""
        self._findings.varying.add((id(vars(holder)), attribute))

    def _replayed(self, args: Arguments, kwargs: Keywords) -> Any:
        """Replay a recording that matches this call, making one if needed. May return NO_MATCH."""
        context = is_recording.get(), random.current(), devices.get_device()
        self._credit = min(self._credit + 1 / CALLS_PER_RECORDING, MOST_RECORDINGS)
        if not self.undisturbed:
            self._verified = []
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
        """Replay cached recording number `at` and move it to the front, or return NO_MATCH."""
        recording = self._recordings[at][1]
        if recording not in self._verified:
            if not recording.still_holds():
                return NO_MATCH
            self._verified.append(recording)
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
        """Record a call, retrying as tripwires reveal more state, or raise `Unreplayable`."""
        # The first calls create an optimiser's state and show which values vary, so a recording of
        # them would serve only once. If `strict`, the first call is recorded all the same, so that
        # its errors appear at once.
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
        """Make one attempt to record. Most errors become `Unreplayable`: a plain call follows."""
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
            # Either the plain call raises this too, or the function cannot take tracers.
            lasting = isinstance(error, ValueRead)
            raise Unreplayable(f"{type(error).__name__}: {error}", lasting) from None
        return recording

    def _note(self, obstacle: Exception) -> None:
        """Store why this call was not replayed. If `strict`, warn once when that will persist."""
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

    def _captured_state(self) -> object:
        """Return what an enclosing `jit` should search for captured state: only `f`."""
        return self.f


def _is_watched() -> bool:
    """Whether an enclosing transform or check must see each op, which rules out a replay."""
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
    """Return a faster `f`, which records its NumPy calls once and replays them on fixed buffers.

    `f` may run a backward pass, a sampler and an optimiser. A replay gives what the plain call
    would: it draws fresh noise, and notices a change in the arguments or in the state that `f`
    reads. If that state is hidden, like the position in a file, `f` is called plainly (without
    replay), with a warning. Reading an array's value, by `if` or `.item()`, is an error. With
    `@jit(strict=False)` that too leads to a plain call, and nothing warns.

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
