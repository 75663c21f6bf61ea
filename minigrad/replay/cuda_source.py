"""Generate CUDA C++ for recorded calls. A call that cannot be translated is left to CuPy."""

import functools
import itertools
import math
import textwrap
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minigrad.arrays import noise
from minigrad.arrays.types import Function
from minigrad.replay.program import Buffer, Call, StridedView, assign

TYPES = {"bool": "bool", "int64": "long long", "float32": "float", "float64": "double"}
LONGEST_SUM = 1024  # entries that one thread may reduce alone

# The C++ expression for one entry of each function's result. {0}, {1} and {2} are its operands.
FORMULAS: dict[Function, str] = {
    assign: "{0}",
    np.where: "{0} ? {1} : {2}",
    np.add: "{0} + {1}",
    np.subtract: "{0} - {1}",
    np.multiply: "{0} * {1}",
    np.divide: "{0} / {1}",
    np.negative: "-{0}",
    np.square: "{0} * {0}",
    np.maximum: "{0} >= {1} || {0} != {0} ? {0} : {1}",  # a NaN wins
    np.minimum: "{0} <= {1} || {0} != {0} ? {0} : {1}",
    np.less: "{0} < {1}",
    np.less_equal: "{0} <= {1}",
    np.greater: "{0} > {1}",
    np.greater_equal: "{0} >= {1}",
    np.equal: "{0} == {1}",
    np.not_equal: "{0} != {1}",
    np.logical_not: "!{0}",
    np.logical_and: "{0} && {1}",
    np.logical_or: "{0} || {1}",
    np.bitwise_and: "{0} & {1}",
    np.bitwise_or: "{0} | {1}",
    np.invert: "sizeof({0}) == 1 ? !{0} : ~{0}",  # of a bool, or of an integer
}
_SAME_NAME_IN_C = "exp expm1 log log1p sqrt sin cos sinh cosh tanh floor ceil isfinite isinf isnan"
FOR_FLOATS: dict[Function, str] = {
    **{getattr(np, name): name + "({0})" for name in _SAME_NAME_IN_C.split()},
    np.absolute: "fabs({0})",
    np.power: "pow({0}, {1})",
    np.reciprocal: "1 / {0}",
}
# Each reduction, by the ufunc that combines its terms.
REDUCTIONS: dict[Function, np.ufunc] = {
    np.sum: np.add,
    np.max: np.maximum,
    np.min: np.minimum,
    np.any: np.logical_or,
    np.all: np.logical_and,
}

# The counter-based generator of arrays/noise.py, in C++. Both give the same numbers.
_NOISE = """
typedef unsigned long long word;
__device__ word hashed(word key, word i) {
  word z = (i + 1) * 0x9E3779B97F4A7C15ULL + key;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
  return z ^ (z >> 31);
}
template <class T> __device__ T uniform(word key, word i, word count) {
  const int bits = sizeof(T) == 4 ? 24 : 53;
  return T(hashed(key, i) >> (64 - bits) | 1) / T(1ULL << bits);
}
template <class T> __device__ T normal(word key, word i, word count) {
  word half = (count + 1) / 2;
  T radius = sqrt(-2 * log(uniform<T>(key, i % half, count)));
  T angle = uniform<T>(key, half + i % half, count) * T(2 * M_PI);
  return radius * (i < half ? cos(angle) : sin(angle));
}
"""


def is_draw(call: Call) -> bool:
    """Whether the call draws random numbers, as recorded by `Tape.draw`."""
    return isinstance(call.function, functools.partial) and call.effect


def is_entrywise(call: Call) -> bool:
    """Whether entry i of the result needs only entry i of each argument."""
    return call.function not in REDUCTIONS and call.function is not np.matmul


def storing(places: slice) -> str:
    """Return the source of a kernel that stores its 64-bit arguments in `out[places]`."""
    numbers = range(places.start, places.stop)
    words = ", ".join(f"unsigned long long w{at}" for at in numbers)
    body = " ".join(f"out[{at}] = w{at};" for at in numbers)
    head = f'extern "C" __global__ void replayed(unsigned long long* out, {words})'
    return f"{head} {{ if (threadIdx.x == 0) {{ {body} }} }}"


def is_translatable(call: Call, all_products: bool) -> bool:
    """Whether `Source` can generate code for the call.

    Of matrix products, only short ones with a vector qualify, unless `all_products` is set.
    """
    if len(call.outs) != 1 or call.changes or not call.outs[0].size:
        return False
    out = call.outs[0]
    if any(v.buffer.device != "gpu" or v.dtype.name not in TYPES for v in (out, *call.reads)):
        return False
    if is_draw(call):
        return getattr(call.function, "func", None) in (noise.uniform, noise.normal, noise.integers)
    if any(v.overlaps(out) and (v != out or not is_entrywise(call)) for v in call.reads):
        return False  # CuPy copies what overlaps
    if call.function is np.matmul and not call.kwargs:
        a, b = call.args
        by_a_vector = a.shape[-1] in (a.size, b.size) and a.shape[-1] <= LONGEST_SUM
        return a.dtype == b.dtype == out.dtype != bool and (by_a_vector or all_products)
    return _reduced_axes(call) is not None or bool(_operand_types(call))


def _reduced_axes(call: Call) -> tuple[int, ...] | None:
    """Return the axes of a reduction short enough for one thread, or None for any other call."""
    if call.function not in REDUCTIONS:
        return None
    names = ("a", "axis", "dtype") if call.function is np.sum else ("a", "axis")
    options = dict(zip(names, call.args, strict=False)) | call.kwargs
    if set(options) - {*names, "keepdims"} or any(a is not None for a in call.args[len(names) :]):
        return None
    terms, axis, dtype, out = options["a"], options.get("axis"), options.get("dtype"), call.outs[0]
    if type(terms) is not StridedView or not 1 <= terms.size // out.size <= LONGEST_SUM:
        return None
    # Each term is cast to the result's dtype and then combined, which must be NumPy's way too.
    usual: dict[Function, object] = {np.any: bool, np.all: bool}
    usual[np.sum] = dtype or (np.int64 if terms.dtype == bool else terms.dtype)
    if out.dtype != usual.get(call.function, terms.dtype):
        return None
    ndim = len(terms.shape)
    return normalize_axis_tuple(range(ndim) if axis is None else axis, ndim)


def _operand_types(call: Call) -> list[np.dtype[Any]] | None:
    """Return the dtype to which an elementwise call casts each argument. None without a formula."""
    function, dtype = call.function, call.outs[0].dtype
    if set(call.kwargs) - {"dtype"} or not (function in FORMULAS or function in FOR_FLOATS):
        return None
    if not all(
        type(a) is StridedView or isinstance(a, int | float | np.generic) for a in call.args
    ):
        return None
    if function is assign:
        return [dtype]
    if not isinstance(function, np.ufunc):
        return [np.dtype(bool), dtype, dtype]
    given = [np.dtype(bool) if type(a) is bool else getattr(a, "dtype", type(a)) for a in call.args]
    asked: Any = (*[None] * len(given), call.kwargs.get("dtype"))
    dtypes = list(function.resolve_dtypes((*given, None), signature=asked)[:-1])
    known = all(d.name in TYPES and (d.kind == "f" or function in FORMULAS) for d in dtypes)
    fits = not any(type(a) is int and abs(a) >= 2**63 for a in call.args)
    return dtypes if known and fits else None


def _offset(index: str, shape: list[int], steps: list[int]) -> str:
    """Return C++ for the offset of entry number `index`, in row-major order, of a strided array.

    Both the offset and the strides, `steps`, are counted in entries.
    """
    if all(n == 1 or steps[at] == math.prod(shape[at + 1 :]) for at, n in enumerate(shape)):
        return index
    terms = [
        f"{index} / {math.prod(shape[at + 1 :])} % {n} * {steps[at]}"
        for at, n in enumerate(shape)
        if n > 1 and steps[at]
    ]
    return " + ".join(terms) or "0"


def _steps(view: StridedView) -> list[int]:
    """Return a view's strides in entries, with 0 for an axis of length 1 so that it broadcasts."""
    pairs = zip(view.shape, view.strides, strict=True)
    return [stride // view.dtype.itemsize * (n > 1) for n, stride in pairs]


class Source:
    """The C++ `code` of one kernel that makes `calls`, with one loop for each shape of result.

    `pointers` maps the views that the kernel takes to its parameters' names. `keys` has each draw's
    random key, by the id of its call. The buffers in `inner` stay in registers and are not stored.
    """

    def __init__(self, calls: list[Call], keys: dict[int, StridedView], inner: set[Buffer]):
        self.pointers: dict[StridedView, str] = {}
        self._keys, self._inner, self._count = keys, inner, itertools.count()
        shapes = {call.outs[0].shape: None for call in calls}
        loops = [self._loop([c for c in calls if c.outs[0].shape == shape]) for shape in shapes]
        parameters = [f"{TYPES.get(v.dtype.name, 'word')}* {p}" for v, p in self.pointers.items()]
        self.code = (
            f"#include <cupy/carray.cuh>\n{_NOISE}\n"
            f'extern "C" __global__ void replayed({", ".join(parameters)}) {{\n{"".join(loops)}}}\n'
        )

    def _loop(self, calls: list[Call]) -> str:
        """Return the loop for calls whose results have one shape. It loads each value only once."""
        self._shape = calls[0].outs[0].shape
        self._lines: list[str] = []
        self._values: dict[StridedView, str] = {}
        for call in calls:
            self._values[call.outs[0]] = self._variable(call.outs[0].dtype, self._formula(call))
        for out in {call.outs[0]: None for call in calls if call.outs[0].buffer not in self._inner}:
            self._lines.append(f"{self._entry(out)} = {self._values[out]};")
        body = textwrap.indent("\n".join(self._lines), "    ")
        return f"  CUPY_FOR(i, {math.prod(self._shape)}) {{\n{body}\n  }}\n"

    def _formula(self, call: Call) -> str:
        """Return the expression for entry i of a call's result, emitting any lines it needs."""
        function: Any = call.function
        out = call.outs[0]
        if is_draw(call):
            key = f"*{self._pointer(self._keys[id(call)])}"
            if function.func is noise.integers:
                return f"hashed({key}, i) % {function.args[2]}ULL"
            return f"{function.func.__name__}<{TYPES[out.dtype.name]}>({key}, i, {out.size})"
        if function is np.matmul:
            return self._product(*call.args)
        if (axes := _reduced_axes(call)) is not None:
            return self._reduction(REDUCTIONS[function], call.reads[0], axes, out.dtype)
        operands = map(self._operand, call.args, _operand_types(call) or [])
        return (FORMULAS.get(function) or FOR_FLOATS[function]).format(*operands)

    def _reduction(
        self, combine: np.ufunc, terms: StridedView, axes: tuple[int, ...], dtype: np.dtype[Any]
    ) -> str:
        """Emit a loop that reduces `terms` over `axes` for entry i, and return its variable."""

        def offset(index: str, some: list[int]) -> str:
            return _offset(index, [terms.shape[a] for a in some], [_steps(terms)[a] for a in some])

        kept = [axis for axis in range(len(terms.shape)) if axis not in axes]
        term = f"{self._pointer(terms)}[{offset('i', kept)} + {offset('j', list(axes))}]"
        return self._total(combine, term, math.prod(terms.shape[a] for a in axes), dtype)

    def _product(self, a: StridedView, b: StridedView) -> str:
        """Emit a loop for entry i of a @ b, and return the result's variable.

        `a` gets stride 0 along the result's columns, and `b` along its rows.
        """
        *of_a, inner_a = _steps(a)
        of_b = _steps(b)
        inner_b = of_b.pop(-2 if len(of_b) > 1 else -1)
        if of_a and of_b:
            of_a, of_b = [*of_a, 0], [*of_b[:-1], 0, of_b[-1]]
        left = f"{self._pointer(a)}[{self._offset(of_a)} + j * {inner_a}]"
        right = f"{self._pointer(b)}[{self._offset(of_b)} + j * {inner_b}]"
        return self._total(np.add, f"{left} * {right}", a.shape[-1], a.dtype)

    def _total(self, combine: np.ufunc, term: str, count: int, dtype: np.dtype[Any]) -> str:
        """Emit a loop that combines `term` over j = 0, …, count − 1, and return its variable."""
        total = self._variable(dtype, "0")
        combined = FORMULAS[combine].format(total, "term")
        body = f"{TYPES[dtype.name]} term = {term}; {total} = j ? ({combined}) : term;"
        self._lines.append(f"for (ptrdiff_t j = 0; j < {count}; j++) {{ {body} }}")
        return total

    def _operand(self, value: Any, dtype: np.dtype[Any]) -> str:
        """Return the expression for entry i of a view, or for a number, cast to `dtype`."""
        if type(value) is StridedView:
            if value not in self._values:
                self._values[value] = self._variable(value.dtype, self._entry(value))
            text = self._values[value]
        elif dtype.kind == "f":  # by its bits, which spell infinity and NaN too
            text = f"__longlong_as_double({np.float64(value).view(np.uint64):#x}ULL)"
        else:
            text = f"{int(dtype.type(value)) % 2**64}ULL"
        return f"(({TYPES[dtype.name]}) {text})"

    def _variable(self, dtype: np.dtype[Any], value: str) -> str:
        """Emit the declaration of a new variable, and return its name."""
        name = f"v{next(self._count)}"
        self._lines.append(f"{TYPES[dtype.name]} {name} = {value};")
        return name

    def _entry(self, view: StridedView) -> str:
        return f"{self._pointer(view)}[{self._offset(_steps(view))}]"

    def _offset(self, steps: list[int]) -> str:
        padded = [0] * len(self._shape) + steps  # broadcasting aligns the last axes
        return _offset("i", list(self._shape), padded[len(steps) :])

    def _pointer(self, view: StridedView) -> str:
        return self.pointers.setdefault(view, f"p{len(self.pointers)}")
