"""Views and copies under `jit` and `vmap`: tracers share memory exactly where NumPy arrays would.

Most views of a tracer are simply views of the array that it wraps. Two cases need more:

- In NumPy, `table[i]` is a view. If the integer i is a tracer, that view would lie at a different
  address in each replay of `jit`, or each row of `vmap`. So the result is a copy, marked with a
  `CopiedView`, and after each write into it or the table the other is brought up to date.
- A tracer holds a scalar, such as a sum, as a 0-d array. But a NumPy scalar has no views, so a
  result that would share its memory is copied.
"""

import functools
import inspect
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.arrays import indices, kinds
from minigrad.arrays.kinds import CopiedView
from minigrad.arrays.types import Arguments, Array, Function, Keywords

# A 0-d result of these is a scalar if their argument is one, and an array if that is an array.
KEEP_SCALARS = {np.reshape, np.squeeze, np.transpose, np.moveaxis, np.astype, np.real, np.imag}
_WRITERS = {operator.setitem, indices.add_at, indices.add_into, np.copyto, np.fill_diagonal}
_WRITERS |= {np.put, np.putmask, np.place, np.put_along_axis}

# id of a base's memory -> the copied views of that base. An entry is dropped with its last view.
_copied_views = weakref.WeakValueDictionary[int, weakref.WeakValueDictionary[int, CopiedView]]()


class AliasingTracer(kinds.Tracer):
    """A tracer that adds NumPy's rules for views, scalars and copies to its subclass's `apply`."""

    __slots__ = ()

    def dispatch(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        args, kwargs = with_out_by_keyword(function, args, kwargs)
        if function is np.nan_to_num and not (args[1] if args[1:] else kwargs.get("copy", True)):
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            args[0][...] = np.nan_to_num(args[0], True, *args[2:], **options)
            return args[0]
        result = self.apply(function, args, kwargs)
        target = args[0] if args and writes_first_argument(function) else kwargs.get("out")
        if target is not None:
            for written in kinds.wrappers([target]):
                after_write(written)
            return result
        if function is operator.getitem and _is_computed_view(result, args[1]):
            return _picked(self, result, *args)
        if not isinstance(function, np.ufunc):
            for source in kinds.wrappers([args, *kwargs.values()]):
                if isinstance(source, AliasingTracer) and (source._is_scalar or source.copied_view):
                    result = _derived(result, source, function)
        return result

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K")


def writes_first_argument(function: Function) -> bool:
    """Whether a function works in place on its first argument, as `np.copyto` or `np.add.at`."""
    return function in _WRITERS or getattr(function, "__name__", "") == "at"


def with_out_by_keyword(
    function: Function, args: Arguments, kwargs: Keywords
) -> tuple[Arguments, Keywords]:
    """Rewrite a NumPy call so that `out`, and the arguments after it, are passed by keyword."""
    if not (getattr(function, "__module__", None) or "").startswith("numpy"):
        return args, kwargs  # in a derivative rule, `out` is an input
    at, names = _parameters_from_out(function)
    if not at < len(args) <= at + len(names):
        return args, kwargs
    named = dict(zip(names, args[at:], strict=False))
    if named["out"] is None:
        del named["out"]
    return args[:at], {**named, **kwargs}


@functools.lru_cache(maxsize=1024)
def _parameters_from_out(function: Function) -> tuple[int, tuple[str, ...]]:
    """The position of `out`, and the names of the positional parameters from there on."""
    if function in (np.dot, np.concatenate):  # older NumPy gives these no signature
        return 2, ("out",)
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return 0, ()
    names = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    at = names.index("out") if "out" in names else len(names)
    return at, names[at:]


def _derived(result: Any, source: Any, function: Function) -> Any:
    """Correct the aliasing of `result`, computed from `source`, a scalar or a copied view.

    A view of a copied view is marked as part of it. A view of a scalar becomes a scalar or a copy.
    """
    if isinstance(result, list | tuple):
        parts = [_derived(part, source, function) for part in result]
        return getattr(result, "_make", type(result))(parts)
    if not issubclass(type(result), AliasingTracer):
        return result
    if not source._is_scalar:
        same_level = result.level == source.level
        if same_level and not result.copied_view and _own_memory(result) is _own_memory(source):
            result.copied_view = source.copied_view
    elif function in KEEP_SCALARS and not result.ndim:
        return result[()]
    elif function is not np.broadcast_to and kinds.memory_of(result) is kinds.memory_of(source):
        return np.copy(result)  # a broadcast is read-only, so it may share
    return result


def _own_memory(array: Any) -> Array:
    """Like `memory_of`, but for a copied view return the copy's memory and not the base's."""
    return kinds.memory_of(kinds.concrete(array))


def as_view(
    values: Any,
    example: Any,
    base: Array,
    read: Callable[[], Array],
    write: Callable[[Array], None],
) -> Any:
    """Return the tracer `values`, marked so that it behaves as a view of `base`.

    `example` has the strides that a true view would have. For `read` and `write`, see `CopiedView`.
    """
    values = _laid_out_like(example, values)
    view = values.transpose(tuple(range(values.ndim)))  # a new object: no reference cycle
    siblings = _copied_views.setdefault(id(_own_memory(base)), weakref.WeakValueDictionary())
    view.copied_view = link = CopiedView(base, values, read, write, siblings)
    siblings[id(link)] = link
    return view


def _laid_out_like(example: Any, values: Any) -> Any:
    """Return `values` with the same order of axes in memory, and the same gaps, as `example`.

    That layout decides whether a later `reshape` gives a view or a copy. A gap is made by
    allocating an extra axis of length 2 and using only its first half.
    """
    shape, strides = example.shape, example.strides
    if all(n == 1 or a == b for n, a, b in zip(shape, strides, values.strides, strict=True)):
        return values
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    sizes: list[int] = []
    where: list[object] = []
    packed = example.dtype.itemsize  # the stride of the next axis, if it leaves no gap
    for axis in reversed(order):
        has_gap = shape[axis] > 1 and abs(strides[axis]) != packed
        sizes[:0] = shape[axis], 1 + has_gap
        where[:0] = slice(None, None, -1 if strides[axis] < 0 else 1), 0
        packed = abs(strides[axis]) * shape[axis] if shape[axis] > 1 else packed
    spaced = np.empty_like(values, shape=tuple(sizes), order="C")[tuple(where)]
    spaced = spaced.transpose(np.argsort(order).tolist())
    spaced[...] = values
    return spaced


def after_write(array: Any) -> None:
    """Propagate a write: from a copied view to its base, or from a base to its copied views."""
    if not _copied_views:
        return
    if isinstance(array, AliasingTracer) and (view := array.copied_view):
        view.write(view.values)
    elif siblings := _copied_views.get(id(_own_memory(array))):
        for view in list(siblings.values()):
            view.values[...] = view.read()


def _is_computed_view(result: object, index: Any) -> bool:
    """Whether NumPy would give a view here: the index is basic, but for integer tracers in it."""
    where = index if isinstance(index, tuple) else (index,)
    others = tuple(part for part in where if not _is_computed_integer(part))
    if len(others) == len(where) or not indices.is_basic(others):
        return False
    return isinstance(result, AliasingTracer) and not result._is_scalar


def _is_computed_integer(part: object) -> bool:
    return isinstance(part, AliasingTracer) and part._is_scalar and part.dtype.kind in "iu"


def _picked(tracer: AliasingTracer, values: AliasingTracer, base: Array, index: Any) -> Any:
    """Mark `values`, the result of `base[index]` with traced integers, as a view of `base`."""
    where = index if isinstance(index, tuple) else (index,)
    example = base[tuple(0 if _is_computed_integer(part) else part for part in where)]
    return as_view(
        values,
        example,
        base,
        read=lambda: tracer.apply(operator.getitem, (base, where), {}),
        write=lambda new: tracer.dispatch(operator.setitem, (base, where, new), {}),
    )
