"""Factorisations, sorts and FFTs, which CuPy leaves to libraries that come compiled for the GPU."""

import inspect

import cupy
import cupy.cublas
import cupyx.lapack
import numpy as np
from cupy.cuda import thrust
from cupy.linalg._util import _check_cusolver_dev_info_if_synchronization_allowed as check_status

from tests.nocard.runtime import memory_at


def on_host(array):
    """The same memory as a NumPy array. Unlike `get`, this counts as no transfer."""
    return memory_at(array.data.ptr, array.dtype, array.shape, array.strides)


def on_device(values):
    array = cupy.empty(values.shape, values.dtype)
    on_host(array)[...] = values
    return array


def by_numpy(function, *args, **kwargs):
    """As with cuSOLVER, a failure is only a status, which CuPy ignores unless told otherwise."""
    args = [on_host(arg) if isinstance(arg, cupy.ndarray) else arg for arg in args]
    try:
        with np.errstate(all="ignore"):
            result, status = function(*args, **kwargs), 0
    except np.linalg.LinAlgError:
        result, status = np.full_like(args[-1], np.nan), 1
    check_status(function, on_device(np.int32(status)))
    return tuple(map(on_device, result)) if isinstance(result, tuple) else on_device(result)


def replace(name, package="linalg"):
    ours, numpys = getattr(cupy, package), getattr(np, package)
    signature = inspect.signature(getattr(ours, name))

    def solver(*args, **kwargs):
        signature.bind(*args, **kwargs)  # CuPy lacks some of NumPy's arguments
        return by_numpy(getattr(numpys, name), *args, **kwargs)

    setattr(ours, name, solver)


def solve_batch(a, b):
    columns = b if b.ndim == a.ndim else b[..., None]
    return by_numpy(np.linalg.solve, a, columns).reshape(b.shape)


def solve_in_place(a, b):
    b[...] = solve_batch(a, b)


def sort(dtype, values, keys, shape, *_, **__):
    memory_at(values, dtype, shape).sort()


def argsort(dtype, order, values, keys, shape, *_, **__):
    memory_at(order, np.int64, shape)[...] = memory_at(values, dtype, shape).argsort(kind="stable")


def install():
    for name in ("cholesky", "det", "eigh", "eigvalsh", "inv", "pinv", "qr", "slogdet", "svd"):
        replace(name)
    for name in ("fft", "ifft", "rfft", "irfft"):
        replace(name, "fft")
    # CuPy's own `solve` stays, since its rules for shapes are not NumPy's.
    cupy.cublas.batched_gesv, cupyx.lapack.gesv = solve_batch, solve_in_place
    cupy._math.misc._fft_convolve = lambda a, v, mode: by_numpy(np.convolve, a, v, mode)
    thrust.sort, thrust.argsort = sort, argsort
