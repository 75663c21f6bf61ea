"""Learning-rate schedules: functions from the fraction of training done, 0 to 1, to a factor.

`train` applies one for you. In a loop of your own, set `optimizer.lr_scale = schedule(fraction)`.
"""

from collections.abc import Callable

Schedule = Callable[[float], float]


def linear_decay(start: float = 0.0, warmup: float = 0.0) -> Schedule:
    """Rise from 0 until the fraction `warmup`, stay at 1 until `start`, then fall to 0."""
    if not (0 <= start < 1 and 0 <= warmup < 1):
        raise ValueError(f"start and warmup must lie in [0, 1), got {start} and {warmup}")

    def schedule(done: float) -> float:
        return done / warmup if done < warmup else min(1, (1 - done) / (1 - max(start, warmup)))

    return schedule
