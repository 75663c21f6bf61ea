"""Recorded calls as CUDA C++. A call that is not known here stays a call of CuPy's."""

import functools
import itertools
import math
import textwrap
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minigrad.arrays import noise
from minigrad.arrays.types import Function
from minigrad.replay.program import Block, Call, Window, assign

TYPES = {"bool": "bool", "int64": "long long", "float32": "float", "float64": "double"}
LONGEST_SUM = 1024  # entries that one thread may reduce alone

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
_NAMESAKES = "exp expm1 log log1p sqrt sin cos sinh cosh tanh floor ceil isfinite isinf isnan"
FOR_FLOATS: dict[Function, str] = {
    **{getattr(np, name): name + "({0})" for name in _NAMESAKES.split()},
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

# These give the numbers of arrays/noise.py.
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
    return isinstance(call.function, functools.partial) and call.effect


def is_entrywise(call: Call) -> bool:
    """Whether entry i of the result needs only entry i of each argument."""
    return call.function not in REDUCTIONS and call.function is not np.matmul


def storing(places: slice) -> str:
    """The code of a kernel that puts its 64-bit arguments into those places of an array."""
    numbers = range(places.start, places.stop)
    words = ", ".join(f"unsigned long long w{at}" for at in numbers)
    body = " ".join(f"out[{at}] = w{at};" for at in numbers)
    head = f'extern "C" __global__ void replayed(unsigned long long* out, {words})'
    return f"{head} {{ if (threadIdx.x == 0) {{ {body} }} }}"


def is_translatable(call: Call, all_products: bool) -> bool:
    if len(call.outs) != 1 or call.changes or not call.outs[0].size:
        return False
    out = call.outs[0]
    if any(w.block.device != "gpu" or w.dtype.name not in TYPES for w in (out, *call.reads)):
        return False
    if is_draw(call):
        return getattr(call.function, "func", None) in (noise.uniform, noise.normal, noise.integers)
    if any(w.overlaps(out) and (w != out or not is_entrywise(call)) for w in call.reads):
        return False  # CuPy copies what overlaps
    if call.function is np.matmul and not call.kwargs:
        a, b = call.args
        by_a_vector = a.shape[-1] in (a.size, b.size) and a.shape[-1] <= LONGEST_SUM
        return a.dtype == b.dtype == out.dtype != bool and (by_a_vector or all_products)
    return _reduced_axes(call) is not None or bool(_operand_types(call))


def _reduced_axes(call: Call) -> tuple[int, ...] | None:
    """The axes of a short reduction, or None if the call is anything else."""
    if call.function not in REDUCTIONS:
        return None
    names = ("a", "axis", "dtype") if call.function is np.sum else ("a", "axis")
    options = dict(zip(names, call.args, strict=False)) | call.kwargs
    if set(options) - {*names, "keepdims"} or any(a is not None for a in call.args[len(names) :]):
        return None
    terms, axis, dtype, out = options["a"], options.get("axis"), options.get("dtype"), call.outs[0]
    if type(terms) is not Window or not 1 <= terms.size // out.size <= LONGEST_SUM:
        return None
    # Each term is cast to the result's dtype and then combined, which must be NumPy's way too.
    usual: dict[Function, object] = {np.any: bool, np.all: bool}
    usual[np.sum] = dtype or (np.int64 if terms.dtype == bool else terms.dtype)
    if out.dtype != usual.get(call.function, terms.dtype):
        return None
    ndim = len(terms.shape)
    return normalize_axis_tuple(range(ndim) if axis is None else axis, ndim)


def _operand_types(call: Call) -> list[np.dtype[Any]] | None:
    """The dtype in which a known formula takes each argument."""
    function, dtype = call.function, call.outs[0].dtype
    if set(call.kwargs) - {"dtype"} or not (function in FORMULAS or function in FOR_FLOATS):
        return None
    if not all(type(a) is Window or isinstance(a, int | float | np.generic) for a in call.args):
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
    """Where entry number `index` of an array lies, counted in entries."""
    if all(n == 1 or steps[at] == math.prod(shape[at + 1 :]) for at, n in enumerate(shape)):
        return index
    terms = [
        f"{index} / {math.prod(shape[at + 1 :])} % {n} * {steps[at]}"
        for at, n in enumerate(shape)
        if n > 1 and steps[at]
    ]
    return " + ".join(terms) or "0"


def _steps(window: Window) -> list[int]:
    pairs = zip(window.shape, window.strides, strict=True)
    return [stride // window.dtype.itemsize * (n > 1) for n, stride in pairs]


class Source:
    """The `code` of one kernel, and the windows whose `pointers` it takes, with their names."""

    def __init__(self, calls: list[Call], keys: dict[int, Window], inner: set[Block]):
        self.pointers: dict[Window, str] = {}
        self._keys, self._inner, self._count = keys, inner, itertools.count()
        shapes = {call.outs[0].shape: None for call in calls}
        loops = [self._loop([c for c in calls if c.outs[0].shape == shape]) for shape in shapes]
        parameters = [f"{TYPES.get(w.dtype.name, 'word')}* {p}" for w, p in self.pointers.items()]
        self.code = (
            f"#include <cupy/carray.cuh>\n{_NOISE}\n"
            f'extern "C" __global__ void replayed({", ".join(parameters)}) {{\n{"".join(loops)}}}\n'
        )

    def _loop(self, calls: list[Call]) -> str:
        """Calls of one shape. Each value is loaded once, and stored once."""
        self._shape = calls[0].outs[0].shape
        self._lines: list[str] = []
        self._values: dict[Window, str] = {}
        for call in calls:
            self._values[call.outs[0]] = self._variable(call.outs[0].dtype, self._formula(call))
        for out in {call.outs[0]: None for call in calls if call.outs[0].block not in self._inner}:
            self._lines.append(f"{self._entry(out)} = {self._values[out]};")
        body = textwrap.indent("\n".join(self._lines), "    ")
        return f"  CUPY_FOR(i, {math.prod(self._shape)}) {{\n{body}\n  }}\n"

    def _formula(self, call: Call) -> str:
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
        self, combine: np.ufunc, terms: Window, axes: tuple[int, ...], dtype: np.dtype[Any]
    ) -> str:
        def offset(index: str, some: list[int]) -> str:
            return _offset(index, [terms.shape[a] for a in some], [_steps(terms)[a] for a in some])

        kept = [axis for axis in range(len(terms.shape)) if axis not in axes]
        term = f"{self._pointer(terms)}[{offset('i', kept)} + {offset('j', list(axes))}]"
        return self._total(combine, term, math.prod(terms.shape[a] for a in axes), dtype)

    def _product(self, a: Window, b: Window) -> str:
        """Entry i of a @ b. Along the result's rows only `a` moves, and along its columns `b`."""
        *of_a, inner_a = _steps(a)
        of_b = _steps(b)
        inner_b = of_b.pop(-2 if len(of_b) > 1 else -1)
        if of_a and of_b:
            of_a, of_b = [*of_a, 0], [*of_b[:-1], 0, of_b[-1]]
        left = f"{self._pointer(a)}[{self._offset(of_a)} + j * {inner_a}]"
        right = f"{self._pointer(b)}[{self._offset(of_b)} + j * {inner_b}]"
        return self._total(np.add, f"{left} * {right}", a.shape[-1], a.dtype)

    def _total(self, combine: np.ufunc, term: str, count: int, dtype: np.dtype[Any]) -> str:
        """A variable that combines `term` for each j below `count`."""
        total = self._variable(dtype, "0")
        combined = FORMULAS[combine].format(total, "term")
        body = f"{TYPES[dtype.name]} term = {term}; {total} = j ? ({combined}) : term;"
        self._lines.append(f"for (ptrdiff_t j = 0; j < {count}; j++) {{ {body} }}")
        return total

    def _operand(self, value: Any, dtype: np.dtype[Any]) -> str:
        if type(value) is Window:
            if value not in self._values:
                self._values[value] = self._variable(value.dtype, self._entry(value))
            text = self._values[value]
        elif dtype.kind == "f":  # by its bits, which spell infinity and NaN too
            text = f"__longlong_as_double({np.float64(value).view(np.uint64):#x}ULL)"
        else:
            text = f"{int(dtype.type(value)) % 2**64}ULL"
        return f"(({TYPES[dtype.name]}) {text})"

    def _variable(self, dtype: np.dtype[Any], value: str) -> str:
        name = f"v{next(self._count)}"
        self._lines.append(f"{TYPES[dtype.name]} {name} = {value};")
        return name

    def _entry(self, window: Window) -> str:
        return f"{self._pointer(window)}[{self._offset(_steps(window))}]"

    def _offset(self, steps: list[int]) -> str:
        padded = [0] * len(self._shape) + steps  # broadcasting aligns the last axes
        return _offset("i", list(self._shape), padded[len(steps) :])

    def _pointer(self, window: Window) -> str:
        return self.pointers.setdefault(window, f"p{len(self.pointers)}")
