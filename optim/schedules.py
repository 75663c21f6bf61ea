"""Learning-rate schedules: functions from the fraction of training done, 0 to 1, to a factor.

`train` applies one for you. In a loop of your own, set `optimizer.lr_scale = schedule(fraction)`.
"""

import math
from collections.abc import Callable, Sequence

Schedule = Callable[[float], float]


def linear_decay(start: float = 0.0, warmup: float = 0.0) -> Schedule:
    """Rise from 0 until the fraction `warmup`, stay at 1 until `start`, then fall to 0."""
    if not (0 <= start < 1 and 0 <= warmup < 1):
        raise ValueError(f"start and warmup must lie in [0, 1), got {start} and {warmup}")

    def schedule(done: float) -> float:
        return done / warmup if done < warmup else min(1, (1 - done) / (1 - max(start, warmup)))

    return schedule


def cosine_decay(final: float = 0.0, warmup: float = 0.0) -> Schedule:
    """Rise from 0 until the fraction `warmup`, then fall from 1 to `final` along half a cosine."""
    if not (0 <= final <= 1 and 0 <= warmup < 1):
        raise ValueError(f"need final in [0, 1] and warmup in [0, 1), got {final} and {warmup}")

    def schedule(done: float) -> float:
        if done < warmup:
            return done / warmup
        return final + (1 - final) * (1 + math.cos(math.pi * (done - warmup) / (1 - warmup))) / 2

    return schedule


def exponential_decay(final: float = 0.01) -> Schedule:
    """Fall from 1 to `final` by the same factor at every step."""
    if not 0 < final <= 1:
        raise ValueError(f"final must lie in (0, 1], got {final}")
    return lambda done: math.pow(final, done)


def step_decay(milestones: Sequence[float] = (0.5, 0.75), gamma: float = 0.1) -> Schedule:
    """Start at 1, and multiply by `gamma` at each of the fractions `milestones`."""
    milestones = tuple(milestones)
    if not (all(0 < at < 1 for at in milestones) and gamma >= 0):
        raise ValueError(
            f"need milestones that are fractions of training, in (0, 1), and gamma ≥ 0, "
            f"got {milestones} and {gamma}"
        )
    return lambda done: math.pow(gamma, sum(done >= at for at in milestones))
