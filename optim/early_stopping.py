"""Stopping when a validation metric no longer improves (Berglund 2017, §3.4)."""

import math

import minigrad as mg
from minigrad import nn
from minigrad.arrays import HostArray
from minigrad.optim.checkpoints import History


class EarlyStopping(mg.Saveable):
    """A `stop=` for `train` and `fit`: true after `patience` epochs in a row with no improvement.

    `metric` is a key that `evaluate` returns, and `mode` says whether it is best at its "min" or
    its "max". To count, it must beat the best so far by more than `min_delta`. The weights of the
    best epoch are kept, in the checkpoint too, and `restore_best` puts them back into `model`.
    """

    _settings = ("_model", "_patience")  # a resumed run may well be given more patience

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
