"""The base class of the models: a shared `fit`, a random generator for each, and input checks."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any, Self, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

import minigrad as mg
from minigrad import Tensor, nn, optim
from minigrad.arrays import Array, HostArray, devices
from minigrad.data.checks import as_numbers, check_counts, check_table
from minigrad.data.columns import check_names, column_names
from minigrad.data.rows import MappedRows, is_mapped
from minigrad.optim.loop.schedules import Schedule
from minigrad.optim.step import Hook
from minigrad.saving import migrations


class StackOptions(optim.TrainOptions, total=False):
    """`FitOptions` without `epochs`, for a stack of models that takes a number for each layer."""

    batch_size: int
    lr: float | None
    schedule: Schedule | None
    optimizer: optim.Optimizer | Callable[[list[nn.Parameter]], optim.Optimizer] | None
    before_step: Hook | None
    after_step: Hook | None
    keep: Mapping[str, object] | None


class FitOptions(StackOptions, total=False):
    """The options of every model's `fit`. Most are arguments of `optim.train`, and mean the same.

    epochs, batch_size, lr, schedule: each model has its own defaults for these. `schedule=None`
               keeps the learning rate constant.
    optimizer: replaces the model's own optimiser, and cannot be combined with `lr`. Give an
               optimiser over the model's parameters, or a function that makes one from them, such
               as `optim.RMSprop`.
    """

    epochs: int | None


@dataclass(frozen=True)
class Recipe:
    """A model's training defaults and hooks, which its `fit` passes to `Model.fit_with`.

    The caller's `FitOptions` override the defaults, which are the first group of fields. The
    caller's hooks do not replace the recipe's, but run after them.
    """

    lr: float = 1e-3
    batch_size: int = 100
    epochs: int = 20  # raised if needed to reach `updates`
    updates: int = 0  # the fewest optimiser steps that the default number of epochs must make
    schedule: Schedule | None = optim.linear_decay()  # noqa: RUF009 (it has no state)
    optimizer: Callable[[float], optim.Optimizer] | None = None  # makes it from lr; None: Adam

    loss: Callable[..., Array] | None = None  # takes a batch; None means the model's `loss`
    # Given the batch size, this returns the `data` of `optim.train`. None means the rows as given.
    batches: Callable[[int], Any] | None = None
    before_step: Hook | None = None
    after_step: Hook | None = None
    on_progress: Callable[[float], object] | None = None  # per step, given the fraction done
    before_use: Hook | None = None  # called before each `evaluate`, and when training ends
    settings: Mapping[str, object] = field(default_factory=dict)  # must match when resuming
    on_start: Hook | None = None  # called as a run starts, after `initialize` if that is called
    every_loss: bool = True  # False to record the loss only now and then: see `optim.train`


class Model(nn.Module):
    """Base class of the models. A subclass writes `loss`, and perhaps `initialize`.

    `fit(data, ...)` takes the `FitOptions`, trains the model and returns it. `history` then has a
    dict for each epoch of that call. `loss(batch)` is the differentiable objective, for a training
    loop of your own. It checks the values of an array but not of a tensor, since reading those
    would make the program wait for the GPU. `log_likelihood`, `transform`, `sample` and `predict`,
    where a model has them, return NumPy arrays.

    A model that was fitted on a data frame refuses a frame with other columns, or another order.
    """

    # These attributes are left out of checkpoints, which keep their own history and check the data.
    _settings = ("history", "column_names")
    # The column names of each data frame that `fit` was given, by argument: "data", "targets", …
    column_names: Mapping[str, list[str]] = MappingProxyType({})

    def __init__(self, seed: int | None = None):
        self.rng = mg.random.Generator(seed)
        self.training_state: HostArray | None = None  # the state of `rng` for the next `fit`
        self.initialized = Tensor(np.array(False))
        self.history: optim.History = []

    def loss(self, *batch: Any, **more: Any) -> Array:
        """The objective, as a mean over the rows of a batch."""
        raise NotImplementedError(f"{type(self).__name__} has no loss")

    def initialize(self, *data: Any, **more: Any) -> None:
        """Set starting values from the data, in place. `fit` calls it if the model is untrained."""

    # --------------------------------------------------------------------------------- training

    def fit(self, *data: Any, **options: Any) -> Self:
        """Minimise `loss` on batches of the arrays `data`, by Adam. See `FitOptions`."""
        return self.fit_with(Recipe(), *data, **options)

    def fit_with(self, recipe: Recipe, *data: Any, **options: Unpack[FitOptions]) -> Self:
        """Run `optim.train` on `data`, with the defaults in `recipe` and the caller's `options`.

        Every model's `fit` checks its data and then calls this. An untrained model is first
        initialised from the data, unless a checkpoint is resumed.
        """
        if unknown := sorted(set(options) - set(FitOptions.__annotations__)):
            raise TypeError(f"fit() got an unexpected keyword argument {unknown[0]!r}")
        batch_size = options.get("batch_size", recipe.batch_size)
        check_counts(batch_size=batch_size)
        batches = data if recipe.batches is None else recipe.batches(batch_size)
        if (epochs := options.get("epochs")) is None:
            steps = len(batches) if callable(batches) else math.ceil(len(batches[0]) / batch_size)
            epochs = max(recipe.epochs, math.ceil(recipe.updates / max(steps, 1)))
        evaluate = options.get("evaluate")

        def start(resumed: bool) -> None:
            if not (resumed or self.trained):
                self._initialize_unfrozen(data)
            if recipe.on_start is not None:
                recipe.on_start()
            self.trained, self.history = True, []

        with self._training():
            self.history = optim.train(
                self,
                recipe.loss or self.loss,
                self._optimizer(recipe, options),
                batches,
                epochs=epochs,
                batch_size=batch_size,
                schedule=options.get("schedule", recipe.schedule),
                before_step=_both(recipe.before_step, options.get("before_step")),
                after_step=_both(recipe.after_step, options.get("after_step")),
                on_start=start,
                on_progress=recipe.on_progress,
                evaluate=evaluate and _both(recipe.before_use, evaluate),
                stop=options.get("stop"),
                checkpoint=options.get("checkpoint"),
                resume=options.get("resume", False),
                progress=options.get("progress", False),
                keep=options.get("keep"),
                settings={"data": data, **recipe.settings},
                comm=options.get("comm"),
                jit=options.get("jit"),
                every_loss=recipe.every_loss,
            )
            if recipe.before_use is not None:
                recipe.before_use()
        return self

    def _optimizer(self, recipe: Recipe, options: FitOptions) -> optim.Optimizer:
        """Return the optimiser in `options`, checked, or else make the recipe's."""
        given, lr, own = options.get("optimizer"), options.get("lr"), list(self.parameters())
        if given is None:
            make = recipe.optimizer or partial(optim.Adam, own)
            default = make(recipe.lr if lr is None else lr)
            if lr is None:
                migrations.optimizers_with_a_default_rate.add(default)
            return default
        if lr is not None:
            raise ValueError("lr is for the model's own optimiser: set it in the one that you give")
        optimizer = given(own) if callable(given) else given
        if not isinstance(optimizer, optim.Optimizer):
            raise TypeError(f"optimizer must be an Optimizer or make one, got {optimizer!r}")
        if set(map(id, own)).isdisjoint(map(id, optimizer.parameters())):
            raise ValueError("the optimizer holds none of this model's parameters")
        return optimizer

    def _initialize_unfrozen(self, data: Sequence[Any]) -> None:
        """Call `initialize`, then restore the values of any parameters that the user has frozen."""
        frozen = [(p, mg.raw(p).copy()) for p in self.parameters() if not p.requires_grad]
        with mg.no_grad():
            self.initialize(*data)
        for parameter, values in frozen:
            parameter.edit()[...] = values

    @property
    def trained(self) -> bool:
        """Whether `fit` will continue from the present parameters, without calling `initialize`.

        `fit` sets it. Most built-in models also notice when a loop of your own has trained them.
        """
        marker = self._zero_until_trained()
        return bool(self.initialized.item() or (marker is not None and marker.numpy().any()))

    @trained.setter
    def trained(self, value: bool) -> None:
        self.initialized.edit()[...] = value

    def _zero_until_trained(self) -> Tensor | None:
        """A parameter that starts at 0, so that any other value shows that training has begun."""
        return None

    # --------------------------------------------------------------------------- random numbers

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Make `rng` the current generator, in the state in which training last left it.

        So samples that are drawn between two calls of `fit` do not change the second.
        """
        self.rng.state = self._mark_rng().tolist()
        try:
            with self.rng:
                yield
        finally:
            self.training_state = np.array(self.rng.state, np.uint64)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """Make `rng` the current generator and record no graph. The next `fit` is unaffected."""
        self._mark_rng()
        with self.rng, mg.no_grad():
            yield

    def _mark_rng(self) -> HostArray:
        """Return `training_state`, which the first call takes from the present state of `rng`."""
        if self.training_state is None:  # set late, since a subclass's constructor draws too
            self.training_state = np.array(self.rng.state, np.uint64)
        return self.training_state

    # ------------------------------------------------------------------------- input and output

    @property
    def device(self) -> str:
        return next(self.parameters()).device

    @property
    def dtype(self) -> np.dtype[Any]:
        return next(self.parameters()).dtype

    def _rows(
        self,
        values: ArrayLike,
        width: int | None,
        unit_interval: bool = False,
        name: str = "data",
        missing: bool = False,
        fitting: bool = False,
    ) -> Array:
        """Check a user's table, and return it as an array of the model's dtype, on its device.

        width:         the number of columns that it must have, or None for any.
        unit_interval: require every value to lie in [0, 1].
        name:          what error messages call the table, and its key in `column_names`.
        missing:       allow NaN, which marks a missing value.
        fitting:       this is training data. A data frame's column names are remembered, and on the
                       CPU a memory-mapped array stays in its file, wrapped as `MappedRows`.
        """
        self._match_columns(values, name, fitting)
        if isinstance(values, MappedRows):  # already checked by an outer `fit`, such as a stack's
            return cast(Array, values) if fitting else values[:]
        rows = as_numbers(mg.raw(values), name, missing)
        check_table(rows, width, unit_interval, missing, name)
        if rows.dtype.kind == "f" and rows.itemsize > self.dtype.itemsize:
            largest = float(max(np.fmax.reduce(rows, None), -np.fmin.reduce(rows, None)))
            if largest > float(np.finfo(self.dtype).max):
                raise ValueError(
                    f"{name} holds a value of size {largest:g}, too large for {self.dtype}: "
                    "rescale it"
                )
        if fitting and self.device == "cpu" and is_mapped(rows):
            return cast(Array, MappedRows(rows, self.dtype))
        return devices.asarray(rows, self.device, self.dtype)

    def _match_columns(self, values: object, name: str = "data", fitting: bool = False) -> None:
        """Refuse a data frame whose columns differ from those that `fit` was given as `name`.

        If there are none to compare with, `fitting` records this frame's. Arrays always pass.
        """
        if (names := column_names(values)) is None:
            return
        if name in self.column_names and self.trained:
            check_names(names, self.column_names[name], name)
        elif fitting:
            self.column_names = {**self.column_names, name: names}

    def _report(self, compute: Callable[..., Array], *arrays: Array, rows: int = 1000) -> HostArray:
        """Apply `compute` to the `arrays` in chunks of `rows` rows, without recording a graph.

        The results are joined along the first axis, into one NumPy array on the CPU.
        """
        with self._inference():
            # Copy each chunk, since BLAS may round differently for another memory layout.
            parts = [
                compute(*[array[start : start + rows].copy() for array in arrays])
                for start in range(0, len(arrays[0]), rows)
            ]
        return np.concatenate([devices.asarray(mg.raw(part), "cpu") for part in parts])


def with_known_cells(data: ArrayLike, filled: HostArray) -> HostArray:
    """Return `data` with each NaN replaced by the same cell of `filled`.

    The result's dtype holds the known cells exactly, even if the model's is narrower.
    """
    given = as_numbers(mg.raw(data), "data", missing=True)
    return np.where(np.isnan(given), filled, given)


def _both(first: Hook | None, second: Callable[[], Any] | None) -> Callable[[], Any] | None:
    """Combine two optional hooks into one that calls both, and returns the second's result."""
    if first is None or second is None:
        return first or second

    def both() -> Any:
        first()
        return second()

    return both
