"""Grid, random and Gaussian-process search over hyperparameters (Berglund 2017, §3.5.1)."""

import inspect
import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

import minigrad as mg
from minigrad.arrays import Array
from minigrad.optim.gaussian_process import propose
from minigrad.optim.ranges import Range, Space
from minigrad.optim.trial_log import TrialLog

if TYPE_CHECKING:
    from concurrent.futures import Executor

_RANDOM_START = 10  # trials, before a Gaussian process has anything to learn from
_MOST_TRIALS = {"grid": 1_000_000, "random": 1_000_000, "gp": 1000}
_Outcome = tuple[float, str | None]  # a trial's value, and why it failed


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
    def best(self) -> Trial:
        """The trial with the lowest value."""
        succeeded = [trial for trial in self.trials if trial.error is None]
        if not succeeded:
            raise ValueError(f"every trial failed, the first with {self.trials[0].error}")
        return min(succeeded, key=lambda trial: trial.value)


def search(
    objective: Callable[..., Any],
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
                finest one that has no more points than this.
    method:     "grid", "random", or "gp", which starts with 10 random trials and then goes where
                a Gaussian process expects the most improvement.
    seed:       decides the settings, and each trial's own seed. A trial runs with
                `minigrad.random.Generator(trial.seed)` as the current generator, wherever it runs.
    executor:   any `concurrent.futures` executor to run the trials on.
    at_once:    how many trials "gp" proposes before it waits for their results. The other methods
                never wait.
    checkpoint: a file that gets a line as each trial ends. With `resume`, the trials that it holds
                are not run again; without, an existing file is an error.

    A trial that raises an exception, or gives no finite number, is recorded and the search goes on.
    """
    if method not in _MOST_TRIALS:
        raise ValueError(f'method must be "grid", "random" or "gp", got {method!r}')
    if not 1 <= trials <= _MOST_TRIALS[method]:
        raise ValueError(f"{method} search takes 1 to {_MOST_TRIALS[method]} trials, got {trials}")
    if at_once < 1 or seed < 0:
        raise ValueError(f"need at_once ≥ 1 and seed ≥ 0, got {at_once} and {seed}")
    cube = Space(space)
    _check_signature(objective, space)
    grid = cube.grid(trials) if method == "grid" else None
    trials = trials if grid is None else len(grid)
    setup = {
        "space": dict(space),
        "method": method,
        "seed": seed,
        "grid": grid is not None and trials,
    }
    log = TrialLog(checkpoint, setup, resume)

    def seeds(number: int) -> list[int]:
        """One to choose the trial's settings and one to run it. Neither depends on other trials."""
        return [int(s) for s in np.random.SeedSequence([seed, number]).generate_state(2)]

    def choose(numbers: range) -> Array:
        if grid is not None:
            return grid
        earlier = [log.entries[number] for number in range(numbers.start)]
        values = np.array([entry["value"] for entry in earlier], float)
        if np.isfinite(values).any():
            points = np.array([entry["point"] for entry in earlier])
            rng = mg.random.Generator(seeds(numbers.start)[0])
            return propose(cube, points, values, len(numbers), rng)
        return [np.random.default_rng(seeds(number)[0]).random(len(space)) for number in numbers]

    waits = range(_RANDOM_START, trials, at_once) if method == "gp" else []
    for start, stop in zip([0, *waits], [*waits, trials], strict=True):
        numbers = range(start, stop)
        if all(number in log.entries for number in numbers):
            continue
        points = dict(zip(numbers, choose(numbers), strict=True))
        jobs = {n: (cube.settings(points[n]), seeds(n)[1]) for n in numbers if n not in log.entries}

        def record(number: int, outcome: _Outcome) -> None:
            log.add(number, points[number], jobs[number][0], *outcome)  # noqa: B023

        _run_all(objective, jobs, executor, record)

    def trial(number: int) -> Trial:
        entry = log.entries[number]
        value = math.nan if entry["value"] is None else entry["value"]
        return Trial(number, cube.settings(entry["point"]), seeds(number)[1], value, entry["error"])

    return SearchResult([trial(number) for number in range(trials)])


def _check_signature(objective: Callable[..., Any], space: Mapping[str, Any]) -> None:
    """A misspelt name would fail every trial, so it is reported before the first."""
    try:
        inspect.signature(objective).bind(**space)
    except TypeError as error:
        raise TypeError(f"cannot call objective({', '.join(space)}) by keyword: {error}") from None


def _run_trial(objective: Callable[..., Any], settings: dict[str, Any], seed: int) -> _Outcome:
    try:
        with mg.random.Generator(seed):
            value = float(objective(**settings))
    except Exception as error:
        return math.nan, f"{type(error).__name__}: {error}"
    return (value, None) if math.isfinite(value) else (math.nan, f"the objective gave {value}")


def _run_all(
    objective: Callable[..., Any],
    jobs: dict[int, tuple[dict[str, Any], int]],
    executor: "Executor | None",
    record: Callable[[int, _Outcome], None],
) -> None:
    """Run the numbered jobs, and record each as soon as it ends."""
    if executor is None:
        for number, job in jobs.items():
            record(number, _run_trial(objective, *job))
        return
    from concurrent.futures import as_completed

    running = {}
    try:
        for number, job in jobs.items():
            running[executor.submit(_run_trial, objective, *job)] = number
        for future in as_completed(running):
            outcome = future.result()
            record(running.pop(future), outcome)
    finally:  # after Ctrl-C, or if the executor itself broke: start no more, and keep what is done
        for future in running:
            future.cancel()
        for future, number in running.items():
            if future.done() and not future.cancelled() and future.exception() is None:
                record(number, future.result())
