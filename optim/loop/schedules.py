"""What changes over a run: learning-rate schedules, and early stopping (Berglund 2017, §3.3, §3.4).

A schedule maps the fraction of training done, from 0 to 1, to a factor on the learning rate.
`train` applies one for you. In a loop of your own, set `optimizer.lr_scale = schedule(fraction)`.
"""

import math
from collections.abc import Callable, Sequence

import minigrad as mg
from minigrad import nn
from minigrad.arrays import HostArray
from minigrad.optim.loop.checkpoints import History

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


class EarlyStopping(mg.Saveable):
    """A `stop=` for `train` and `fit`: it stops after `patience` epochs with no improvement.

    `metric` is a key that `evaluate` returns, and `mode` says whether its "min" or its "max" is
    best. An improvement must beat the best so far by more than `min_delta`. The weights of the best
    epoch are kept, in the checkpoint too, and `restore_best` puts them back into `model`.
    """

    _settings = ("_model", "_patience")  # not in a checkpoint: a resumed run may be more patient

    def __init__(
        self,
        model: nn.Module,
        metric: str = "validation_loss",
        patience: int = 5,
        min_delta: float = 0.0,
        mode: str = "min",
    ):
        if patience < 1 or not min_delta >= 0:
            raise ValueError(f"need patience ≥ 1 and min_delta ≥ 0, got {patience}, {min_delta}")
        if mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", got {mode!r}')
        self._model, self._patience = model, patience
        self.metric, self.min_delta, self.mode = metric, min_delta, mode
        self.best_epoch = 0
        self.best_weights: dict[str, HostArray] = {}

    def __call__(self, history: History) -> bool:
        """Return whether to stop. If the last epoch is the best so far, keep its weights."""
        best, best_epoch, sign = math.inf, 0, 1 if self.mode == "min" else -1
        for epoch, record in enumerate(history, start=1):
            if self.metric not in record:
                raise ValueError(
                    f"early stopping watches {self.metric!r}, but the history has only "
                    f"{list(record)}: return it from evaluate=, or choose another metric"
                )
            if (value := sign * record[self.metric]) < best - self.min_delta:
                best, best_epoch = value, epoch
        if best_epoch == len(history):
            self.best_epoch, self.best_weights = best_epoch, self._model.state_dict()
        return len(history) - best_epoch >= self._patience

    def restore_best(self) -> None:
        """Give the model the parameters and buffers that it had after `best_epoch`."""
        if not self.best_epoch:
            raise RuntimeError(f"no epoch has ended with a finite {self.metric} yet")
        self._model.load_state_dict(self.best_weights)
