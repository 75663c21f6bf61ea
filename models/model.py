"""What every model shares: its own random numbers, checked input, and its training history."""

from collections.abc import Callable
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import data, nn, optim
from minigrad.arrays import Array, devices


class Model(nn.Module):
    """Base class of the models. All of them use the same verbs:

    `fit(data, epochs=, batch_size=, lr=, ...)` trains and returns the model, and `history` then
    has a dict for each epoch of that call. `schedule=None` keeps the learning rate constant.
    `loss(batch)` is the differentiable objective, for a loop of your own. It checks the values of
    an array but not of a tensor, since that would make a GPU wait. `log_likelihood`, `transform`,
    `sample` and `predict` return NumPy arrays.
    """

    def __init__(self, seed: int | None):
        self.rng = mg.random.Generator(seed)
        self.history: optim.History = []

    @property
    def device(self) -> str:
        return next(self.parameters()).device

    @property
    def dtype(self) -> Any:
        return next(self.parameters()).dtype

    def _rows(
        self, values: Any, width: int | None, unit_interval: bool = False, name: str = "data"
    ) -> Array:
        """A user's rows, checked, as a raw array of the model's dtype on its device."""
        rows = data.check_rows(mg.raw(values), width, unit_interval=unit_interval, name=name)
        if rows.itemsize > self.dtype.itemsize:
            largest = float(max(rows.max(), -rows.min()))
            if largest > float(np.finfo(self.dtype).max):
                raise ValueError(
                    f"{name} holds a value of size {largest:g}, too large for {self.dtype}: "
                    "rescale it"
                )
        return devices.asarray(rows, self.device, self.dtype)

    def _train(
        self, loss: Callable[..., Array], optimizer: optim.Optimizer, batches: Any, **options: Any
    ) -> None:
        """Run the shared loop on the model's own random numbers."""
        with self.rng:
            self.history = optim.train(self, loss, optimizer, batches, **options)

    def _report(self, compute: Callable[..., Array], *arrays: Array, rows: int = 1000) -> Array:
        """`compute` on so many rows at a time, with no graph, as one NumPy array."""
        with self.rng, mg.no_grad():
            parts = [
                compute(*[array[start : start + rows] for array in arrays])
                for start in range(0, len(arrays[0]), rows)
            ]
        return np.concatenate([devices.asarray(mg.raw(part), "cpu") for part in parts])
