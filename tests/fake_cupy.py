"""A strict stand-in for CuPy 14, so that the GPU code path is tested on machines with no card.

NumPy does the arithmetic. What is imitated is what CuPy refuses, what it lacks, and when it moves
data or makes the host wait. A test that passes here says nothing about a real GPU's results or
speed. The fixtures in conftest.py put this module into `sys.modules` as `cupy`.
"""

import contextlib
import functools
import operator
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np


@dataclass
class Transfers:
    """Copies each way. Whatever makes the host wait for a value counts as `to_host`."""

    to_host: int = 0
    to_device: int = 0

    def reset(self):
        self.to_host = self.to_device = 0


transfers = Transfers()


def _names(text):
    return frozenset(text.split())


_MISSING = _names("""
    block bmat einsum_path errstate frompyfunc geomspace geterr histogram_bin_edges insert isnat
    matvec nanpercentile nanquantile ndenumerate nditer polyder polydiv polyint scatter_add seterr
    spacing unstack vecdot vecmat ma emath linalg.diagonal linalg.matrix_norm linalg.multi_dot
    linalg.outer linalg.svdvals linalg.trace linalg.vecdot linalg.vector_norm
""")
_MISSING_EVERYWHERE = _names("where initial mean correction like device subok stable")
_MISSING_ARGUMENTS = {
    "argpartition": _names("kind order"),
    "argsort": _names("order"),
    "clip": _names("min max dtype casting"),
    "count_nonzero": _names("keepdims"),
    "einsum": _names("out order casting"),
    "indices": _names("sparse"),
    "isin": _names("kind"),
    "linalg.cholesky": _names("upper"),
    "linalg.pinv": _names("hermitian rtol"),
    "linalg.svd": _names("hermitian"),
    "partition": _names("kind order"),
    "sort": _names("order"),
    "take": _names("mode"),
    "unique": _names("sorted"),
    "unravel_index": _names("shape"),
}
# These size their result by its values, or check them, so the host has to wait.
_SYNCHRONISING = _names("""
    argwhere bincount compress delete extract flatnonzero histogram histogram2d histogramdd
    intersect1d nanmax nanmin nonzero place ravel_multi_index setdiff1d trim_zeros union1d unique
    unique_all unique_counts unique_inverse unique_values unravel_index
    lib.stride_tricks.sliding_window_view
""")
# How many leading arguments are data, which may not be lists. For other functions it is one.
_OPERANDS = {
    **dict.fromkeys(_names("zeros ones empty full indices broadcast_shapes"), 0),
    **dict.fromkeys(_names("dot vdot inner outer tensordot kron take_along_axis copyto"), 2),
    **dict.fromkeys(_names("searchsorted linalg.solve"), 2),
    **dict.fromkeys(_names("where clip"), 3),
}
_JOINS = _names("concatenate stack hstack vstack dstack column_stack")
_METHODS = _names("""
    all any argmax argmin argpartition argsort astype clip conj copy cumprod cumsum diagonal dot
    fill flatten max mean min nonzero partition prod ravel repeat reshape round searchsorted sort
    squeeze std sum swapaxes trace transpose var view
""")
_SCALARS = (bool, int, float, complex, np.number, np.bool)
_ATOMIC = {"add": "efdiIlLqQ", "subtract": "iI", "maximum": "fdiIlLqQ", "minimum": "fdiIlLqQ"}


class ndarray:
    """A device array. It is no subclass of NumPy's, and it has no `__index__`."""

    __slots__ = ("__weakref__", "_host", "base")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, host, base=None):
        if host.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {host.dtype}")
        self._host, self.base = host, base

    shape = property(lambda self: self._host.shape)
    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    strides = property(lambda self: self._host.strides)
    itemsize = property(lambda self: self._host.itemsize)
    nbytes = property(lambda self: self._host.nbytes)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: _wrap(self._host.mT, [self]))
    real = property(lambda self: _wrap(self._host.real, [self]))
    data = property(lambda self: SimpleNamespace(ptr=self._host.ctypes.data))
    device = property(lambda self: SimpleNamespace(id=0))

    @property
    def flags(self):
        flags = self._host.flags
        return _Flags(flags.c_contiguous, flags.f_contiguous, self.base is None)

    def get(self, order="C"):
        transfers.to_host += 1
        return self._host.copy(order)

    def set(self, host):
        if (host.shape, host.dtype) != (self.shape, self.dtype):
            raise ValueError("Shape or dtype mismatch")
        transfers.to_device += 1
        self._host[...] = host

    def take(self, indices, axis=None, out=None):
        return _function("take")(self, indices, axis, out)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        # This check covers the index of `np.add.at` too: only `cupy.add.at` takes a tuple.
        operands = (*inputs, *kwargs.get("out", ()))
        known = all(isinstance(x, (ndarray, np.ndarray, *_SCALARS)) for x in operands)
        if not known or ufunc.__name__ in _MISSING:
            return NotImplemented
        return getattr(_Ufunc(ufunc), method)(*inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        if name in _MISSING or not all(issubclass(t, ndarray | np.ndarray) for t in types):
            return NotImplemented
        return _function(name)(*args, **kwargs)

    def __getitem__(self, index):
        return _wrap(self._host[_host_index(self, index)], [self])

    def __setitem__(self, index, value):
        with np.errstate(all="ignore"):
            self._host[_host_index(self, index)] = _operand(value)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __reduce__(self):
        return array, (self.get(),)

    def __copy__(self):
        return self.copy()

    def __deepcopy__(self, memo):
        return self.copy()


@dataclass(frozen=True)
class _Flags:
    """CuPy's arrays have no `writeable` flag."""

    c_contiguous: bool
    f_contiguous: bool
    owndata: bool

    def __getitem__(self, name):
        return getattr(self, name.lower())


def _operand(value):
    if isinstance(value, ndarray):
        return value._host
    if not isinstance(value, _SCALARS):
        raise TypeError(f"Unsupported type {type(value)}")
    return value


def _unwrap(value, seen):
    """`value` with NumPy arrays in place of device arrays, which are listed in `seen`."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_unwrap(item, seen) for item in value)
    if isinstance(value, ndarray):
        seen.append(value)
    return _operand(value) if isinstance(value, ndarray | np.ndarray) else value


def _owner(host):
    while getattr(host, "base", None) is not None:
        host = host.base
    return host


def _wrap(result, inputs=()):
    """NumPy's result as CuPy gives it: 0-d arrays for scalars, and views that know their base."""
    if isinstance(result, list | tuple):
        items = [_wrap(item, inputs) for item in result]
        return result._make(items) if hasattr(result, "_make") else type(result)(items)
    if isinstance(result, np.generic):
        return ndarray(np.array(result))
    if not isinstance(result, np.ndarray):
        return result
    for source in inputs:
        if result is source._host:
            return source
    for source in inputs if result.base is not None else ():
        if _owner(result) is _owner(source._host):
            return ndarray(result, source if source.base is None else source.base)
    return ndarray(result)


def _run(function, args, kwargs):
    seen = []
    args, kwargs = _unwrap(args, seen), {key: _unwrap(v, seen) for key, v in kwargs.items()}
    with np.errstate(all="ignore"):  # a kernel cannot warn
        return _wrap(function(*args, **kwargs), seen)


def _host_index(target, index):
    """Index arrays are uploaded, masks make the host wait, and integers out of range wrap."""
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, list | tuple | np.ndarray | ndarray):
            part = asarray(part, None if np.size(part) else np.int64)._host
            transfers.to_host += part.dtype == bool
        parts.append(part)

    def axes(part):
        if isinstance(part, np.ndarray) and part.dtype == bool:
            return part.ndim
        return 0 if part is None or part is ... or isinstance(part, bool) else 1

    axis, spare = 0, target.ndim - sum(map(axes, parts))
    for position, part in enumerate(parts):
        is_integers = isinstance(part, np.ndarray) and part.dtype.kind in "iu"
        if is_integers and spare >= 0 and target.shape[axis]:
            parts[position] = np.asarray(part.astype(np.int64) % target.shape[axis])
        axis += spare if part is ... else axes(part)
    # With an ellipsis NumPy returns a 0-d view where it would return a scalar, as CuPy does.
    return (*parts, *([] if any(part is ... for part in parts) else [...]))


class _Ufunc:
    def __init__(self, ufunc):
        self._ufunc = ufunc

    def __call__(self, *inputs, **kwargs):
        if extra := kwargs.keys() - {"out", "dtype", "casting"}:
            raise TypeError(f"Wrong arguments {extra}")
        for value in inputs:
            _operand(value)
        return _run(self._ufunc, inputs, kwargs)

    def outer(self, a, b):
        return _run(self._ufunc.outer, (a, b), {})

    def at(self, target, index, values):
        self._require("at", _ATOMIC)
        if target.dtype.char not in _ATOMIC[self._ufunc.__name__]:
            raise TypeError(f"cupy.{self._ufunc.__name__}.at does not support {target.dtype}")
        with np.errstate(all="ignore"):
            self._ufunc.at(target._host, _host_index(target, index), _operand(values))

    def reduce(self, a, axis=0, dtype=None, out=None, keepdims=False):
        self._require("reduce", ("add", "multiply"))
        return _run(self._ufunc.reduce, (a, axis, dtype), {"out": out, "keepdims": keepdims})

    def accumulate(self, a, axis=0, dtype=None, out=None):
        self._require("accumulate", ("add", "multiply"))
        return _run(self._ufunc.accumulate, (a, axis, dtype), {"out": out})

    def reduceat(self, a, indices, axis=0, dtype=None, out=None):
        self._require("reduceat", ("add",))
        return _run(self._ufunc.reduceat, (a, asarray(indices), axis, dtype), {"out": out})

    def _require(self, method, supported):
        if self._ufunc.__name__ not in supported:
            raise NotImplementedError(
                f"`cupy_{self._ufunc.__name__}.{method}` is not supported yet"
            )


def _check_call(name, args, kwargs):
    """Refuse the arguments that CuPy lacks, and count the waits that it hides."""
    for key in kwargs:
        if key in _MISSING_EVERYWHERE or key in _MISSING_ARGUMENTS.get(name, ()):
            raise TypeError(f"{name}() got an unexpected keyword argument {key!r}")
    by_values = name == "repeat" and any(isinstance(a, ndarray) for a in args[1:])
    transfers.to_host += name in _SYNCHRONISING or by_values or (name == "where" and len(args) == 1)


@functools.cache
def _function(name):
    """CuPy's version of `numpy.<name>`."""
    numpy_function = operator.attrgetter(name)(np)

    def function(*args, **kwargs):
        _check_call(name, args, kwargs)
        if name in _JOINS and not all(isinstance(a, ndarray) for a in args[0]):
            raise TypeError("Only cupy arrays can be concatenated")
        for value in args[: 0 if name in _JOINS else _OPERANDS.get(name, 1)]:
            if isinstance(value, list | tuple):
                raise TypeError(f"Unsupported type {type(value)}")
        if name == "where" and not isinstance(args[0], ndarray):
            raise TypeError("the condition of where() must be a cupy array")
        if name == "clip" and len(args[:3]) + len(kwargs.keys() & {"a_min", "a_max"}) < 3:
            raise TypeError("clip() needs both bounds")
        if name == "take":
            args, kwargs = (args[0], asarray(args[1]), *args[2:]), {**kwargs, "mode": "wrap"}
        if name == "take_along_axis":
            axis = args[2] if len(args) > 2 else kwargs["axis"]
            args = (args[0], args[1] % args[0].shape[axis], *args[2:])
        result = _run(numpy_function, args, kwargs)
        on_device = name in ("allclose", "array_equal", "array_equiv", "count_nonzero")
        return ndarray(np.array(result)) if on_device and np.isscalar(result) else result

    return function


def _method(name):
    def method(self, *args, **kwargs):
        _check_call("" if name == "clip" else name, (self, *args), kwargs)
        return _run(getattr(np.ndarray, name), (self, *args), kwargs)

    return method


def _read_back(name):
    return lambda self, *args: getattr(self.get(), name)(*args)


def _operator(ufunc):
    def forward(self, other):
        if hasattr(other, "__array_ufunc__"):
            defer = other.__array_ufunc__ is None
        else:
            defer = getattr(other, "__array_priority__", 0) > self.__array_priority__
        return NotImplemented if defer else ufunc(self, other)

    return forward


_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}

for _name in _METHODS:
    setattr(ndarray, _name, _method(_name))
for _name in _names("item tolist tobytes __bool__ __int__ __float__ __repr__ __str__ __format__"):
    setattr(ndarray, _name, _read_back(_name))
for _name, _ufunc in (_ARITHMETIC | _COMPARISONS).items():
    setattr(ndarray, f"__{_name}__", _operator(_ufunc))
for _name, _ufunc in _ARITHMETIC.items():
    setattr(ndarray, f"__r{_name}__", lambda a, b, f=_ufunc: f(b, a))
    setattr(ndarray, f"__i{_name}__", lambda a, b, f=_ufunc: _Ufunc(f)(a, b, out=a))
for _name, _ufunc in _UNARY.items():
    setattr(ndarray, f"__{_name}__", lambda a, f=_ufunc: f(a))


def array(value, dtype=None, copy=True, order="K", ndmin=0):
    if isinstance(value, ndarray):
        options = {"copy": copy or None, "order": order, "ndmin": ndmin}
        return _run(np.array, (value, dtype), options)
    if isinstance(value, list | tuple) and value and all(isinstance(v, ndarray) for v in value):
        return array(np.stack(value), dtype, ndmin=ndmin)
    transfers.to_device += 1
    return ndarray(np.array(value, dtype, order=order, ndmin=ndmin))


def asarray(value, dtype=None, order="K"):
    return array(value, dtype, copy=False, order=order)


def ascontiguousarray(value, dtype=None):
    return _run(np.ascontiguousarray, (value, dtype), {})


def asnumpy(value):
    return value.get() if isinstance(value, ndarray) else np.asarray(value)


def get_array_module(*values):
    return sys.modules[__name__] if any(isinstance(v, ndarray) for v in values) else np


class _Traced:
    """What a fused function sees for arrays and numbers alike: operators, but no values."""

    __array_ufunc__ = None

    def __init__(self, value):
        self._value = value

    def __bool__(self):
        raise TypeError("a fused function cannot branch on a value")

    def __neg__(self):
        return _Traced(-self._value)

    def __setitem__(self, index, value):
        if index is not ... and index != slice(None):
            raise ValueError("fusion supports only [...] and [:]")
        self._value[...] = _untraced(value)


def _untraced(value):
    return value._value if isinstance(value, _Traced) else value


for _name in (_ARITHMETIC | _COMPARISONS).keys() - {"matmul"}:
    _op = getattr(operator, f"__{_name}__")
    setattr(_Traced, f"__{_name}__", lambda a, b, f=_op: _Traced(f(a._value, _untraced(b))))
    if _name in _ARITHMETIC:
        _iop = getattr(operator, f"__i{_name}__")
        setattr(_Traced, f"__i{_name}__", lambda a, b, f=_iop: _Traced(f(a._value, _untraced(b))))
    if _name in _ARITHMETIC and _name != "pow":
        setattr(_Traced, f"__r{_name}__", lambda a, b, f=_op: _Traced(f(b, a._value)))


def fuse(function):
    @functools.wraps(function)
    def kernel(*args):
        for value in args:
            _operand(value)
        return _untraced(function(*map(_Traced, args)))

    return kernel


class _Generator:
    """CuPy's has no `normal`, `permutation` or `choice`, and its stream is not NumPy's."""

    def __init__(self, seed=None):
        self._rng = np.random.Generator(np.random.Philox(seed))

    def random(self, size=None, dtype=np.float64):
        return ndarray(np.asarray(self._rng.random(size, dtype), dtype))

    def standard_normal(self, size=None, dtype=np.float64):
        return ndarray(np.asarray(self._rng.standard_normal(size, dtype), dtype))

    def integers(self, low, high=None, size=None, dtype=np.int64):
        return ndarray(np.asarray(self._rng.integers(low, high, size, dtype)))

    def __reduce__(self):
        raise TypeError("cannot pickle '_thread.lock' object")


def _as_strided(x, shape=None, strides=None):
    # As in CuPy, the result shares memory with `x` although its `base` is None.
    return ndarray(np.lib.stride_tricks.as_strided(_operand(x), shape, strides))


def errstate_of_cupyx(linalg):
    return contextlib.nullcontext()


_stream = SimpleNamespace(synchronize=lambda: None)
cuda = SimpleNamespace(
    runtime=SimpleNamespace(getDeviceCount=lambda: 1, deviceSynchronize=lambda: None),
    get_current_stream=lambda: _stream,
    Device=lambda index=0: _stream,
)
random = SimpleNamespace(default_rng=_Generator)
lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_as_strided))
linalg = SimpleNamespace(
    **{n: _function(f"linalg.{n}") for n in np.linalg.__all__ if f"linalg.{n}" not in _MISSING}
)


def __getattr__(name):
    if name.startswith("_") or name in _MISSING or name not in np.__all__:
        raise AttributeError(f"module 'cupy' has no attribute {name!r}")
    value = getattr(np, name)
    if isinstance(value, np.ufunc):
        return _Ufunc(value)
    return _function(name) if callable(value) and not isinstance(value, type) else value
