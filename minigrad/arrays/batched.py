"""The tracer of `vmap`: it looks like one row of a batch, and computes with all the rows at once.

A `Batched` of shape s wraps an array of shape (batch size, *s), called its *rows*. A NumPy call on
it goes to a rule in `batching_rules.py`, which makes the same call on the rows, with each axis
number raised by one. A function that has no rule is called row by row.
"""

import functools
import itertools
import math
import operator
from typing import Any, NoReturn, Self, TypeGuard, cast

import numpy as np

from minigrad.arrays import aliasing, devices, kinds
from minigrad.arrays.types import Arguments, Array, Function, Index, Keywords, Raw

# NumPy function -> rule(batch, function, *args, **kwargs). A rule returns the result, or
# NotImplemented to have the function called row by row.
RULES: dict[Function, Function] = {}
_NUMBERS = frozenset({float, int, np.float64, np.float32})
# Where the result of one of these has no axes, it is a 0-d array and not a scalar.
_GIVE_ARRAYS = aliasing.KEEP_SCALARS | {np.copy, np.where, np.broadcast_to, np.broadcast_arrays}
_GIVE_ARRAYS |= {np.empty_like, np.zeros_like, np.ones_like, np.full_like, np.tensordot, np.roll}
_GIVE_ARRAYS |= {np.tile, np.expand_dims, devices.move, devices.as_strided}
_levels = itertools.count(1)


class BatchedValueError(TypeError):
    """Code inside `vmap` needs one value where there is one for each row."""


class Batch:
    """The batch axis of one call of `vmap`, which is hidden from the mapped function.

    `size` is the number of rows. A later call has a higher `level`. `running` is true until the
    mapped function returns.
    """

    def __init__(self, size: int):
        self.size, self.level, self.running = size, next(_levels), True

    @property
    def open(self) -> bool:
        """Whether the mapped function is running, or `checkpoint` is running a part of it again."""
        return self.running or self.draw in kinds.opened.layers

    def draw(self, sample: kinds.Sampler, shape: tuple[int, ...]) -> Array:
        """Draw independent random numbers of `shape` for each row."""
        return self.hide(sample((self.size, *shape)))

    def hide(self, rows: Array) -> "Batched":
        """Wrap `rows`, of shape (size, *s), as a tracer of shape s.

        If `rows` is a tracer of a higher level, that one stays the outer wrapper.
        """
        if isinstance(rows, Batched) and rows.level > self.level:
            return Batched(self.hide(rows._array.swapaxes(0, 1)), rows.batch)
        return Batched(rows, self)

    def rows(self, x: Any) -> Array:
        """Undo `hide`: from shape s to (size, *s). A value that all rows share is broadcast."""
        if self.holds(x):
            return x._array
        if isinstance(x, Batched) and x.level > self.level:
            return Batched(self.rows(x._array).swapaxes(0, 1), x.batch)
        return np.broadcast_to(x, (self.size, *np.shape(x)))

    def holds(self, x: object) -> TypeGuard["Batched"]:
        """Whether `x` is a tracer whose outermost hidden axis is this batch."""
        return isinstance(x, Batched) and x.batch is self

    def aligned(self, x: Any, ndim: int) -> Any:
        """Unwrap a tracer of this batch to shape (size, 1, ..., 1, *s), with `ndim` + 1 axes.

        It then broadcasts correctly with the other operands. Any other value is returned as it is.
        """
        if not self.holds(x):
            return x
        missing = ndim + 1 - x._array.ndim
        return x._array[(slice(None), *[None] * missing)] if missing > 0 else x._array

    def writable(self, target: Any) -> Array:
        """Return the rows of `target` for a write, or raise if all rows share that array."""
        if not self.holds(target):
            raise BatchedValueError(
                "inside vmap, a value that differs from row to row cannot be written into an array "
                "that all rows share: write `a = a + x` for `a += x`, or make the array with "
                "np.zeros_like(x, shape=...). Batch normalisation needs .eval() there"
            )
        return self.rows(target)

    def loop(
        self, function: Function, args: Arguments, kwargs: Keywords, is_users: bool = False
    ) -> Any:
        """Call `function` on each row in turn, and stack the results.

        Rows may be tracers of a lower level, which then intercept the call of a NumPy function. A
        user's function (`is_users`) is always called directly.
        """
        run = function if is_users else functools.partial(call, function)
        out = kwargs.get("out")
        for target in out if isinstance(out, tuple) else [out]:
            if target is not None:
                self.writable(target)
        results = []
        for i in range(max(self.size, 1)):  # even an empty batch needs the result's shape
            row_args, row_kwargs = self._row((args, kwargs), i)
            results.append(self._row(run(*row_args, **row_kwargs), i))
            if results[0] is None:  # such a function works in place
                self.writable(args[0])
        if self.holds(out):
            return out
        return self._stacked(results, function, [args, *kwargs.values()])

    def _row(self, x: Any, i: int) -> Any:
        """Replace each tracer of this batch in the tree `x` by its row `i`."""
        if self.holds(x):
            return x._array[i, ...] if self.size else np.zeros_like(x._array, shape=x.shape)
        if type(x) is dict:
            return {key: self._row(item, i) for key, item in x.items()}
        return type(x)(self._row(item, i) for item in x) if type(x) in (list, tuple) else x

    def _stacked(self, results: list[Any], function: Function, args: Arguments) -> Any:
        """Join the `results` of the loop, one for each row, into a tracer or a tree of tracers."""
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
        stacked = self.hide(np.stack(results)[: self.size])
        stacked.is_array = devices.is_array(first) and not getattr(first, "_is_scalar", False)
        for x in kinds.wrappers(args):
            if self.holds(x) and kinds.memory_of(first) is kinds.memory_of(x._array):
                return self._as_view(stacked, results, x)
        return stacked

    def _as_view(self, stacked: "Batched", views: list[Array], base: "Batched") -> Any:
        """Make `stacked` behave as a view of `base`. It was stacked from `views` of base's rows."""

        def write(values: Array) -> None:
            for view, row in zip(views, self.rows(values).copy(), strict=True):
                view[...] = row
            aliasing.after_write(base)

        return aliasing.as_view(stacked, views[0], base, lambda: self.hide(np.stack(views)), write)


class Batched(aliasing.AliasingTracer):
    """A tracer that stands for each row of `_array` at once. Its shape is `_array.shape[1:]`."""

    __slots__ = ("__weakref__", "_array", "batch", "is_array", "level")

    def __init__(self, rows: Array, batch: Batch):
        self._array, self.batch, self.level = rows, batch, batch.level
        self.copied_view = None
        self.is_array = False  # if it has no axes: whether it is a 0-d array, and not a scalar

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
        return not (self.is_array or self.shape)

    def _apply(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        # A fast path for most calls: a ufunc whose operands already broadcast correctly.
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
        return self if index is ... and not self._is_scalar else super().__getitem__(index)

    def apply(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        rule, ufunc = RULES.get(function), getattr(function, "__self__", None)
        if rule is None and isinstance(function, np.ufunc):
            rule = RULES[np.ufunc]
        elif rule is None and isinstance(ufunc, np.ufunc):  # such as np.add.at
            rule = RULES.get(getattr(np.ufunc, function.__name__))
        result = NotImplemented if rule is None else rule(self.batch, function, *args, **kwargs)
        if result is NotImplemented:
            return self.batch.loop(function, args, kwargs)
        for part in result if type(result) is tuple else (result,):
            is_0d = type(part) is Batched and part._array.ndim == 1
            if is_0d and not any(part is x for x in (*args, *kwargs.values())):
                part.is_array = _gives_arrays(function, args)
        return result

    def surely(self) -> bool:
        return devices.surely(self._array.all())

    def batches(self) -> list[Batch]:
        """Return the batches whose axes this tracer hides, highest level first."""
        return [self.batch, *batches_of(self._array)]

    def total(self) -> Array:
        """Return the sum over the rows."""
        return self._array.sum(axis=0)

    def _read(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse a conversion that needs one value, such as `bool(x)` or `np.asarray(x)`."""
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

    __array__ = __bool__ = __float__ = __int__ = __index__ = __reduce__ = item = tolist = _read

    def __repr__(self) -> str:
        return f"Batched({self.batch.size} rows of shape {self.shape}, {self.dtype})"


def _gives_arrays(function: Function, args: Arguments) -> bool:
    """Whether NumPy gives a 0-d array, and not a scalar, when this call's result has no axes."""
    if function is operator.getitem:
        return any(part is ... for part in (args[1] if isinstance(args[1], tuple) else args[1:]))
    return function in _GIVE_ARRAYS


def call(function: Function, *args: object, **kwargs: object) -> Any:
    """Call `function`, letting a tracer intercept it even where NumPy does not: `array[tracer]`."""
    first = kinds.outermost(args)
    return function(*args, **kwargs) if first is None else first._apply(function, args, kwargs)


def batches_of(x: object) -> list[Batch]:
    """Return the batches whose axes a raw array hides, highest level first."""
    return x.batches() if isinstance(x, Batched) else []


def as_for_one_row(function: Function) -> Function:
    """Wrap a user's op or rule, which was written for one row, so that it takes batched arguments.

    It is first called on the tracers. If it tries to read their values, it is called row by row.

    A rule may run after `vmap` has returned. Its batches count as running meanwhile, so that a
    `grad` inside the rule still gives each row its own gradient.
    """

    @functools.wraps(function, updated=())
    def for_one_row(*args: object, **kwargs: object) -> Any:
        return _call_or_loop(function, *args, **kwargs)

    return for_one_row


def _call_or_loop(function: Function, /, *args: object, **kwargs: object) -> Any:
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
        return first.batch.loop(as_for_one_row(function), args, kwargs, is_users=True)
    finally:
        for batch in finished:
            batch.running = False
