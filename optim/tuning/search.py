"""Grid, random and Gaussian-process search over hyperparameters (Berglund 2017, §3.5.1).

`search` is the outer loop: it chooses settings, runs a *trial* of the objective with each, perhaps
on other workers, and collects the results. Points and settings are explained in ranges.py.
"""

import inspect
import math
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, SupportsFloat

import numpy as np

import minigrad as mg
from minigrad.data import check_counts
from minigrad.optim.tuning.gaussian_process import propose
from minigrad.optim.tuning.ranges import Range, Space
from minigrad.optim.tuning.trial_log import Entry, TrialLog

if TYPE_CHECKING:
    from concurrent.futures import Executor

_RANDOM_START = 10  # the first trials of "gp" are random, to give the process data
_MOST_TRIALS = {"grid": 1_000_000, "random": 1_000_000, "gp": 1000}
Objective = Callable[..., SupportsFloat]


class Trial(NamedTuple):
    """One call of the objective. If it failed, `value` is NaN and `error` says why."""

    number: int
    settings: dict[str, Any]
    seed: int
    value: float
    error: str | None


class SearchResult(NamedTuple):
    """The trials of a search, in the order of their numbers."""

    trials: list[Trial]

    @property
    def failures(self) -> Counter[str]:
        """How many trials failed for each reason."""
        return Counter(trial.error for trial in self.trials if trial.error)

    @property
    def best(self) -> Trial:
        """The trial with the lowest value."""
        succeeded = [trial for trial in self.trials if trial.error is None]
        if not succeeded:
            raise ValueError(f"every trial failed, the first with {self.trials[0].error}")
        return min(succeeded, key=lambda trial: trial.value)


def search(
    objective: Objective,
    space: Mapping[str, Range | list[Any]],
    *,
    trials: int,
    method: Literal["grid", "random", "gp"] = "gp",
    seed: int = 0,
    executor: "Executor | None" = None,
    at_once: int = 1,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
) -> SearchResult:
    """Minimise `objective(**settings)`, a validation error (Berglund 2017, Eq. 3.46).

    space:      for each argument of the objective, a `Range` or a list of choices.
    trials:     how many times to call it: at most a million, or 1,000 for "gp". A grid is the
                finest one that has no more points than this. No setting is tried twice, so a
                space of fewer settings gets fewer trials.
    method:     "grid", "random", or "gp", which starts with 10 random trials and then goes where
                a Gaussian process expects the most improvement.
    seed:       decides the settings, and each trial's own seed. A trial runs with
                `minigrad.random.Generator(trial.seed)` as the current generator, wherever it runs.
    executor:   any `concurrent.futures` executor to run the trials on. Its workers use the
                caller's default device. `with` blocks around the search, such as `no_grad` and
                `detect_anomaly`, do not reach them: open those in the objective.
    at_once:    how many trials "gp" proposes before it waits for their results. The other methods
                never wait.
    checkpoint: a file that gets a line as each trial ends. With `resume`, the trials that it holds
                are not run again; without, an existing file is an error.

    A trial that raises an exception, or gives no finite number, is recorded and the search goes on.
    A warning at the end says how many did, and why. A `DeviceError`, as from a worker with no GPU,
    is no fault of the settings: that trial stays out of the checkpoint, so resuming runs it again.

    The Gaussian process counts a failed trial as the worst so far, and compresses values above the
    median, so that one diverged run does not flatten the rest. Its cost is cubic in the trials.
    Its proposals depend on `at_once`, but not on the executor. If the executor itself fails, its
    error is raised and the finished trials stay in the checkpoint.

    Resuming gives the result of an unbroken search, and `trials` may be raised, except for a grid.
    Another method, seed or space is refused, as are other arrays in the objective's closure,
    globals or `partial`. Its code is not compared, so start a new file after an edit. A second
    search on the file raises BlockingIOError while this one lasts.
    """
    if method not in _MOST_TRIALS:
        raise ValueError(f'method must be "grid", "random" or "gp", got {method!r}')
    if not 1 <= trials <= _MOST_TRIALS[method]:
        raise ValueError(f"{method} search takes 1 to {_MOST_TRIALS[method]} trials, got {trials}")
    check_counts(trials=trials, at_once=at_once)
    if seed < 0:
        raise ValueError(f"seed must be at least 0, got {seed}")
    cube, log = Space(space), TrialLog()
    _check_signature(objective, space)
    grid = cube.grid(trials) if method == "grid" else None
    trials = trials if grid is None else len(grid)
    opened: AbstractContextManager[None] = nullcontext()
    if checkpoint is not None:
        size = grid is not None and trials
        setup = {"space": space, "method": method, "seed": int(seed), "grid": size}
        opened = log.open(Path(checkpoint).expanduser(), setup, objective, resume)
    elif resume:
        raise ValueError("resume=True needs the path of a checkpoint")

    def seeds(number: int) -> list[int]:
        """A trial's two seeds: to choose its settings, and to run it. They depend on no other."""
        return [int(s) for s in np.random.SeedSequence([seed, number]).generate_state(2)]

    def suggest(numbers: range) -> dict[int, Sequence[float]]:
        """The method's points for the trials `numbers`, by number. Any left out will be random."""
        if grid is not None:
            return dict(enumerate(grid.tolist()))
        earlier = [log.entries[number] for number in range(numbers.start)]
        if all(entry.error for entry in earlier) or all(n in log.entries for n in numbers):
            return {}
        points, values = np.array([e.point for e in earlier]), np.array([e.value for e in earlier])
        rng = mg.random.Generator(seeds(numbers.start)[0])
        return dict(zip(numbers, propose(cube, points, values, len(numbers), rng), strict=True))

    def record(number: int, entry: Entry) -> None:
        """Keep a trial's result. One that failed for lack of a device stays out of the file."""
        if str(entry.error).startswith("DeviceError: "):
            log.entries[number] = entry
        else:
            log.add(number, cube.settings(entry.point), entry)

    tried: set[tuple[float, ...]] = set()
    # The trials run in rounds. A new round starts where "gp" waits for the results so far.
    round_starts = range(_RANDOM_START, trials, at_once) if method == "gp" else []
    with opened:
        for numbers in map(range, [0, *round_starts], [*round_starts, trials]):
            if len(tried) == cube.size and numbers.start not in log.entries:
                break
            suggested, jobs = suggest(numbers), {}
            for number in numbers:
                if number in log.entries:
                    tried.add(cube.key(log.entries[number].point))
                elif len(tried) < cube.size:
                    point = cube.untried(suggested.get(number), tried, seeds(number)[0])
                    jobs[number] = point, cube.settings(point), seeds(number)[1]
                    tried.add(cube.key(point))
            _run_all(objective, jobs, executor, record)

    result = SearchResult(
        [
            Trial(number, cube.settings(point), seeds(number)[1], value, error)
            for number, (point, value, error) in sorted(log.entries.items())
            if number < trials
        ]
    )
    if failures := result.failures:
        reasons = "; ".join(
            f"{count} with {error:.300}" for error, count in failures.most_common(3)
        )
        message = f"{failures.total()} of {len(result.trials)} trials failed: {reasons}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result


def _check_signature(objective: Objective, space: Mapping[str, Any]) -> None:
    """A misspelt name would fail every trial, so it is reported before the first."""
    try:
        inspect.signature(objective).bind(**space)
    except TypeError as error:
        raise TypeError(f"cannot call objective({', '.join(space)}) by keyword: {error}") from None


# --------------------------------------------------------------- running trials, here or on workers


def _run_trial(
    objective: Objective, device: str, point: list[float], settings: dict[str, Any], seed: int
) -> Entry:
    """Call the objective once, on `device` and under `seed`. A failure is returned, not raised."""
    try:
        with worker_device.set_to(device), mg.random.Generator(seed):
            result = objective(**settings)
            value = float(result.item() if isinstance(result, mg.Tensor) else result)
    except Exception as error:
        return Entry(point, math.nan, f"{type(error).__name__}: {error}")
    if not math.isfinite(value):
        return Entry(point, math.nan, f"the objective gave {value}")
    return Entry(point, value, None)


def _run_all(
    objective: Objective,
    jobs: dict[int, tuple[list[float], dict[str, Any], int]],
    executor: "Executor | None",
    record: Callable[[int, Entry], None],
) -> None:
    """Run `jobs`, each a (point, settings, seed) by trial number, and record each as it ends."""
    device = mg.get_device()
    if executor is None:
        for number, job in jobs.items():
            record(number, _run_trial(objective, device, *job))
        return
    from concurrent.futures import as_completed

    running = {}
    try:
        for number, job in jobs.items():
            running[executor.submit(_run_trial, objective, device, *job)] = number
        for future in as_completed(running):
            entry = future.result()
            record(running.pop(future), entry)
    finally:  # after Ctrl-C, or if the executor itself broke: start no more, and keep what is done
        for future in running:
            future.cancel()
        for future, number in running.items():
            if future.done() and not future.cancelled() and future.exception() is None:
                record(number, future.result())


class WorkerDevice:
    """Sets the default device while jobs run in this process, and restores it after the last.

    A worker process does not inherit the `set_device` of the program that it serves. The default
    belongs to the whole process, and a worker may run several jobs at once in threads. So the jobs
    are counted: one that ends must not move the others to the CPU.
    """

    def __init__(self) -> None:
        self._lock, self._n_jobs = threading.Lock(), 0
        self._jobs_device = self._earlier_device = "cpu"

    @contextmanager
    def set_to(self, device: str) -> Iterator[None]:
        """Run one job on `device`, or raise a DeviceError."""
        with self._lock:
            if not self._n_jobs:
                self._jobs_device, self._earlier_device = device, mg.get_device()
                _set_device(device)
            elif device not in (self._jobs_device, mg.get_device()):
                raise mg.DeviceError(
                    f'a worker cannot start a trial on "{device}" while its other threads run '
                    f'trials on "{self._jobs_device}": give each worker one thread'
                )
            self._n_jobs += 1
        try:
            yield
        finally:
            with self._lock:
                self._n_jobs -= 1
                if not self._n_jobs:
                    mg.set_device(self._earlier_device)


def _set_device(device: str) -> None:
    """`mg.set_device`, with an error that explains why a worker may have no GPU."""
    try:
        mg.set_device(device)
    except mg.DeviceError as error:
        raise mg.DeviceError(
            f"the search is on the GPU, which a worker cannot use: {error}. If the worker was "
            'forked, start it with multiprocessing.get_context("spawn"): CUDA does not survive a '
            "fork"
        ) from None


worker_device = WorkerDevice()
