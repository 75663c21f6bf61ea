"""The arrays of `vmap`: each looks like one row, and computes with all the rows at once.

A NumPy call on such an array goes to its rule in `batching_rules.py`, which makes the same call on
the rows, with the axes moved along by one. A function that has no rule is called row by row.
"""

import functools
import itertools
import math
from typing import Any, NoReturn, Self, TypeGuard, cast

import numpy as np

from minigrad.arrays import devices, kinds
from minigrad.arrays.types import Arguments, Array, Function, Index, Keywords, Raw

# rule(batch, function, *args, **kwargs) gives the result, or NotImplemented to ask for the loop.
RULES: dict[Function, Function] = {}
_NUMBERS = frozenset({float, int, np.float64, np.float32})
_levels = itertools.count(1)


class BatchedValueError(TypeError):
    """Code inside `vmap` needs one value where there is one for each row."""


class Batch:
    """The hidden axis of one call of `vmap`."""

    def __init__(self, size: int):
        self.size, self.level, self.running = size, next(_levels), True

    @property
    def open(self) -> bool:
        """Whether code that was written for one row is running, or a checkpoint repeats it."""
        return self.running or self.draw in kinds.opened.layers

    def draw(self, sample: kinds.Sampler, shape: tuple[int, ...]) -> Array:
        """Random numbers of its own for each row."""
        return self.hide(sample((self.size, *shape)))

    def hide(self, rows: Array) -> "Batched":
        """Make the first axis the hidden one. Newer batches stay on the outside."""
        if isinstance(rows, Batched) and rows.level > self.level:
            return Batched(self.hide(rows._array.swapaxes(0, 1)), rows.batch)
        return Batched(rows, self)

    def rows(self, x: Any) -> Array:
        """The opposite of `hide`. What is the same for all rows is repeated, without a copy."""
        if self.holds(x):
            return x._array
        if isinstance(x, Batched) and x.level > self.level:
            return Batched(self.rows(x._array).swapaxes(0, 1), x.batch)
        return np.broadcast_to(x, (self.size, *np.shape(x)))

    def holds(self, x: object) -> TypeGuard["Batched"]:
        return isinstance(x, Batched) and x.batch is self

    def aligned(self, x: Any, ndim: int) -> Any:
        """`x`, ready to broadcast with the rows of an array of `ndim` axes."""
        if not self.holds(x):
            return x
        missing = ndim + 1 - x._array.ndim
        return x._array[(slice(None), *[None] * missing)] if missing > 0 else x._array

    def writable(self, target: Any) -> Array:
        """The rows of an array that is about to take a different value in each."""
        if not self.holds(target):
            raise BatchedValueError(
                "inside vmap, a value that differs from row to row cannot be written into an array "
                "that all rows share: write `a = a + x` for `a += x`, or make the array with "
                "np.zeros_like(x, shape=...). Batch normalisation needs .eval() there"
            )
        return self.rows(target)

    def loop(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Call `function` on each row in turn, and stack the results."""
        if kwargs.get("out") is not None:
            self.writable(kwargs["out"])
        results = []
        for i in range(max(self.size, 1)):  # even an empty batch needs the result's shape
            row_args, row_kwargs = self._row((args, kwargs), i)
            results.append(self._row(call(function, *row_args, **row_kwargs), i))
            if results[0] is None:  # such a function works in place
                self.writable(args[0])
        return self._stacked(results, function, args)

    def _row(self, x: Any, i: int) -> Any:
        if self.holds(x):
            return x._array[i, ...] if self.size else np.zeros_like(x._array, shape=x.shape)
        if type(x) is dict:
            return {key: self._row(item, i) for key, item in x.items()}
        return type(x)(self._row(item, i) for item in x) if type(x) in (list, tuple) else x

    def _stacked(self, results: list[Any], function: Function, args: Arguments) -> Any:
        first = results[0]
        if isinstance(first, dict):
            return {k: self._stacked([r[k] for r in results], function, args) for k in first}
        if isinstance(first, list | tuple):
            parts = [self._stacked(list(p), function, args) for p in zip(*results, strict=True)]
            return getattr(first, "_make", type(first))(parts)
        if not (hasattr(first, "dtype") or isinstance(first, int | float)):
            if any(result is not first and result != first for result in results):
                raise BatchedValueError(f"inside vmap, a {type(first).__name__} cannot be stacked")
            return first
        if len({np.shape(result) for result in results}) > 1:
            raise BatchedValueError(
                f"inside vmap, {getattr(function, '__name__', function)} gave results of different "
                "shapes for different rows: keep the shape fixed, as np.where(mask, x, 0) does"
            )
        rows = np.stack(results)[: self.size]
        viewed = [kinds.memory_of(x._array) for x in kinds.wrappers(args)]
        if isinstance(rows, np.ndarray) and any(kinds.memory_of(first) is v for v in viewed):
            rows.flags.writeable = False  # a write would have to reach the original, and cannot
        return self.hide(rows)


class Batched(kinds.StandIn):
    """One row of `_array`, for every row. Its shape is `_array.shape[1:]`."""

    __slots__ = ("__weakref__", "_array", "batch", "level")

    def __init__(self, rows: Array, batch: Batch):
        self._array, self.batch, self.level = rows, batch, batch.level

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape[1:]

    @property
    def ndim(self) -> int:
        return self._array.ndim - 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        return cast(Raw, self._array).strides[1:]

    imag = property(np.imag, doc="The imaginary part.")

    @property
    def _is_scalar(self) -> bool:
        return self._array.ndim == 1

    def _apply(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        # A short cut for what most calls are: plain arithmetic, with no axis to add.
        if type(function) is np.ufunc and not kwargs and not function.signature:
            batch, ndim, rows = self.batch, self._array.ndim, []
            for x in args:
                if type(x) is Batched and x.batch is batch and x._array.ndim == ndim:
                    rows.append(x._array)
                elif type(x) in _NUMBERS or (type(x) is np.ndarray and x.ndim < ndim):
                    rows.append(x)
            if len(rows) == len(args) and function.nout == 1:
                return Batched(function(*rows), batch)
        return super()._apply(function, args, kwargs)

    def __getitem__(self, index: Index) -> Self:
        return self if index is ... else super().__getitem__(index)

    def apply(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        rule, ufunc = RULES.get(function), getattr(function, "__self__", None)
        if rule is None and isinstance(function, np.ufunc):
            rule = RULES[np.ufunc]
        elif rule is None and isinstance(ufunc, np.ufunc):  # such as np.add.at
            rule = RULES.get(getattr(np.ufunc, function.__name__))
        result = NotImplemented if rule is None else rule(self.batch, function, *args, **kwargs)
        return self.batch.loop(function, args, kwargs) if result is NotImplemented else result

    def surely(self) -> bool:
        return devices.surely(self._array.all())

    def batches(self) -> list[Batch]:
        return [self.batch, *batches_of(self._array)]

    def total(self) -> Array:
        """The sum over the hidden axis."""
        return self._array.sum(axis=0)

    def _read(self, *args: object, **kwargs: object) -> NoReturn:
        if not self.batch.open:
            raise BatchedValueError(
                "this value was computed inside vmap, and has a hidden axis: return it from the "
                "function. For gradients row by row, use vmap(grad(f)) and not backward()"
            )
        raise BatchedValueError(
            "inside vmap this array has a value for each row, so it cannot be read as one: use "
            "np.where for `if`, np.stack for np.array([...]), mg.tensor(table)[index] to index a "
            "plain array, and return what you want to see. Or loop over the rows"
        )

    __array__ = __bool__ = __float__ = __int__ = __index__ = item = tolist = _read

    def __repr__(self) -> str:
        return f"Batched({self.batch.size} rows of shape {self.shape}, {self.dtype})"


def call(function: Function, *args: object, **kwargs: object) -> Any:
    """`function(...)`, even where Python would not ask a stand-in, as in `array[stand_in]`."""
    first = kinds.outermost(args)
    return function(*args, **kwargs) if first is None else first._apply(function, args, kwargs)


def batches_of(x: object) -> list[Batch]:
    """The hidden axes of a raw array, newest first."""
    return x.batches() if isinstance(x, Batched) else []


def as_for_one_row(function: Function) -> Function:
    """A user's op or rule, made fit for batched arguments: it is looped if it reads them.

    A rule may run after `vmap` has returned, and still a `grad` inside it is meant for each row.
    """

    @functools.wraps(function, updated=())
    def attempt(*args: object, **kwargs: object) -> Any:
        given = list(kinds.wrappers([args, *kwargs.values()]))
        arrays = [x if isinstance(x, Batched) else x._array for x in given]
        finished = {batch for x in arrays for batch in batches_of(x) if not batch.running}
        try:
            for batch in finished:
                batch.running = True
            return function(*args, **kwargs)
        except BatchedValueError:
            if not isinstance(first := kinds.outermost(given), Batched):
                raise
            return first.batch.loop(attempt, args, kwargs)
        finally:
            for batch in finished:
                batch.running = False

    return attempt
