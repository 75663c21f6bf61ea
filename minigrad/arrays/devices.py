"""Everything that differs between NumPy (the "cpu" device) and CuPy (the "gpu" device).

The rest of the library calls plain `np.*` functions, which NumPy forwards to CuPy when it is given
CuPy arrays. What is left for this module is making arrays, moving them, and the few jobs that
the two libraries do differently.
"""

import functools
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from minigrad.arrays import kinds
from minigrad.arrays.methods import ArrayMethods
from minigrad.arrays.types import Array, HostArray, Shape

_INSTALL = 'pip install "cupy-cuda12x[ctk]" (or "cupy-cuda13x[ctk]" for a CUDA 13 driver)'
_default_device = "cpu"


class DeviceError(RuntimeError):
    """The GPU cannot be used, or one operation was given arrays on different devices."""


def set_device(device: str) -> None:
    """Make new tensors, layers and models on `device`, "cpu" or "gpu". There is no fallback.

    Under MPI, the processes of one machine are assigned to its GPUs in turn.
    """
    global _default_device
    if device == "gpu":
        _require_card()
    array_module(device)
    _default_device = device


def get_device() -> str:
    """The device on which new tensors are made."""
    return _default_device


def array_module(device: str | None = None) -> Any:
    """Return `numpy` or `cupy`, for making arrays on `device`. The default is `get_device()`."""
    device = device or _default_device
    if device == "cpu":
        return np
    if device == "gpu":
        select_card(cupy := sys.modules.get("cupy") or _require_card())
        return cupy
    raise ValueError(f'unknown device {device!r}: use "cpu" or "gpu"')


def _require_card() -> Any:
    """Import and return CuPy, or raise a `DeviceError` that says why no GPU can be used."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        if error.name == "cupy":
            raise DeviceError(f"the GPU needs CuPy, which is not installed: {_INSTALL}") from None
        reason = " ".join(str(error).split())[:200]
        raise DeviceError(f"CuPy is installed but does not load ({reason}): {_INSTALL}") from None
    try:
        cards = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        if "cudaErrorNoDevice" not in str(error):
            raise DeviceError(
                f"CuPy found no usable NVIDIA driver ({str(error).splitlines()[0]}): "
                "install or update the driver"
            ) from None
        cards = 0
    if not cards:
        raise DeviceError(
            "CuPy and the driver are installed, but there is no CUDA card: "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the CPU"
        )
    return cupy


def device_of(array: object) -> str:
    """Return "cpu" or "gpu" for an array or tensor. Numbers and lists count as "cpu"."""
    if (cupy := sys.modules.get("cupy")) is None:
        return "cpu"
    while isinstance(array, ArrayMethods):
        array = array._array
    return "gpu" if isinstance(array, cupy.ndarray) else "cpu"


def module_of(array: object) -> Any:
    """`numpy` or `cupy`, for making arrays on the device of an array or tensor."""
    return array_module(device_of(array))


def is_array(value: object) -> TypeGuard[Array]:
    """Whether `value` is a raw array: NumPy's, CuPy's or a tracer, but not a tensor."""
    if isinstance(value, (np.ndarray, kinds.Tracer)):
        return True
    return not isinstance(value, ArrayMethods) and device_of(value) == "gpu"


def check_cast(value: object, dtype: DTypeLike) -> None:
    """Refuse a cast from complex to real numbers, of which NumPy only warns."""
    given = getattr(value, "dtype", None)
    if isinstance(given, np.dtype) and given.kind == "c" and np.dtype(dtype).kind not in "bc":
        raise TypeError(f"{np.dtype(dtype)} would lose the imaginary part: use .real or abs()")


def asarray(value: Any, device: str | None = None, dtype: DTypeLike | None = None) -> Array:
    """`value` as a raw array on `device`, copied only if it has to move or change type."""
    module = array_module(device)
    if dtype is not None:
        check_cast(value, dtype)
    if isinstance(value, kinds.Tracer):
        value = value[...] if value._is_scalar else value
        moved = value if module is module_of(value) else move(value, device or _default_device)
        return moved if dtype is None else moved.astype(dtype, copy=False)
    if isinstance(value, np.ndarray):
        check_plain(value)
    elif module is np and is_array(value):
        value = value.get()  # type: ignore[attr-defined]
    array: Array = module.asarray(value, dtype=dtype)
    return array


@kinds.dispatched
def move(array: Array, device: str) -> Array:
    """`asarray(array, device)`, as a call that tensors and tracers can intercept."""
    return asarray(array, device)


def operand(value: Any, like: object) -> Any:
    """Convert a list, tuple or range to an array on the device of `like`.

    One that holds tensors or tracers is stacked, which keeps its gradients. A pandas Series or
    frame becomes an array too, and its labels are ignored. Other values are returned unchanged.
    """
    if not isinstance(value, (list, tuple, range)):
        return asarray(value.to_numpy(), device_of(like)) if hasattr(value, "to_numpy") else value
    if kinds.outermost(value) is None:
        return asarray(value, device_of(like))
    return np.stack([operand(item, like) for item in value])


def check_plain(array: object) -> None:
    """Refuse masked arrays and `np.matrix`, whose arithmetic differs from a plain array's."""
    if type(array) is not np.ndarray and (hasattr(array, "mask") or isinstance(array, np.matrix)):
        raise TypeError(
            f"minigrad does not compute with a {type(array).__name__}: pass np.asarray(matrix), or "
            "masked.filled(0), and leave entries out with np.where or an index"
        )


def surely(condition: Array) -> bool:
    """Whether a condition is known to hold at every entry. False may mean "unknown".

    Use it only to choose a faster way to the same result. On a GPU the answer is always False,
    since reading it would make the host wait. Under `jit`, each replay checks a True again.
    """
    if isinstance(condition, kinds.Tracer):
        return condition.surely()
    return device_of(condition) == "cpu" and bool(condition.all())


def surely_finite(array: Array) -> bool:
    """Whether all entries are known to be finite. See `surely`."""
    return device_of(array) == "cpu" and surely(np.isfinite(array))


def surely_equal(a: Array, b: Array) -> bool:
    """Whether two arrays are known to be equal. It is False unless both are NumPy arrays."""
    on_host = type(a) is type(b) is np.ndarray
    return on_host and a.dtype == b.dtype and np.array_equal(a, b)


@kinds.dispatched
def as_strided(array: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """Return a view with the given shape and strides, in bytes.

    It serves in place of `sliding_window_view`, which in CuPy transfers data.
    """
    view: Array = module_of(array).lib.stride_tricks.as_strided(array, shape, strides)
    return view


def masked(a: Array, keep: Array) -> Array:
    """`np.where(keep, a, 0)`. On a CPU, multiplying the bits as integers is much faster."""
    if isinstance(a, np.ndarray) and isinstance(keep, np.ndarray) and a.ndim and a.itemsize <= 8:
        bits: HostArray = np.multiply(a.view(f"i{a.itemsize}"), keep)
        return bits.view(a.dtype)
    return np.where(keep, a, 0)


def concatenate(arrays: Sequence[Array], axis: int = 0) -> Array:
    """`np.concatenate` with no transfer from the host to the GPU.

    For more than 8 arrays CuPy uploads a table of their addresses, so this joins them 8 at a time.
    """
    while len(arrays) > 8 and device_of(arrays[0]) == "gpu":
        arrays = [np.concatenate(arrays[i : i + 8], axis) for i in range(0, len(arrays), 8)]
    return np.concatenate(arrays, axis)


def linalg_errors(matrix: Array) -> AbstractContextManager[None]:
    """Return a context in which a failed factorisation raises `LinAlgError` on either device.

    On a GPU, that check makes the host wait for the result.
    """
    if device_of(matrix) == "cpu":
        return nullcontext()
    import cupyx

    checking: AbstractContextManager[None] = cupyx.errstate(linalg="raise")
    return checking


def in_one_pass(update: Callable[..., None]) -> Callable[..., None]:
    """Decorate an in-place elementwise update, so that on the GPU it is one kernel.

    `update` takes arrays of one shape, then numbers, and uses arithmetic operators only.
    Each operator needs an array on one side: before 14.3, CuPy combines two numbers in float16.
    """
    kernel = functools.cache(lambda cupy: cupy.fuse(update))

    @functools.wraps(update)
    def run(*args: Any) -> None:
        if device_of(args[0]) == "gpu" and not isinstance(args[0], kinds.Tracer):
            kernel(array_module("gpu"))(*args)
        else:
            update(*args)

    return run


@functools.cache
def keep_freed_memory() -> None:
    """Make the C allocator keep freed memory, which the next training step will need again.

    glibc hands freed blocks of over 128 kB back to the system, so each step would pay again for the
    pages of all its arrays. Freeing a larger block, of up to 32 MB, raises that threshold to the
    block's size (see M_MMAP_THRESHOLD in `man mallopt`). So this allocates and frees one such
    block, once. None of its pages is touched.
    """
    np.empty(31 << 20, np.uint8)


def checked_shape(shape: Shape) -> tuple[int, ...]:
    """Return the shape of a new array as a tuple, and refuse negative or fractional sizes."""
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise ValueError(f"sizes must be whole numbers, at least 0, got {shape}")
    return sizes


# ------------------------------------------------------------------------- choosing a process's GPU
# Which GPU an MPI process computes on, when its machine has several.


# The environment variables in which launchers give a process its *local rank*, its number among the
# processes of its machine. Unlike an MPI communicator, they exist before the first array is made.
# Slurm's comes last, since `mpiexec` may run inside a Slurm job.
LOCAL_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_RANK",  # Open MPI
    "MPI_LOCALRANKID",  # MPICH and Intel MPI
    "MV2_COMM_WORLD_LOCAL_RANK",  # MVAPICH
    "SLURM_LOCALID",
)
_thread = threading.local()  # CUDA keeps a current GPU for each thread


def select_card(cupy: ModuleType) -> None:
    """At a thread's first use of CuPy, switch to the GPU `local rank % number of GPUs`.

    A thread that has already chosen a GPU other than 0 stays there. So does one with arrays on GPU
    0, with a warning: after a switch, its work and its arrays would be on different GPUs.
    """
    if hasattr(_thread, "has_card"):
        return
    ranks = [int(os.environ[name]) for name in LOCAL_RANK_VARIABLES if os.environ.get(name)]
    card = ranks[0] % cupy.cuda.runtime.getDeviceCount() if ranks else 0
    _thread.has_card = True
    if card == 0 or cupy.cuda.runtime.getDevice() != 0:
        return
    if cupy.get_default_memory_pool().used_bytes():  # on the current card
        warnings.warn(
            f"rank {ranks[0]} of this machine stays on card 0, where it already has arrays: "
            f'to give it card {card}, call mg.set_device("gpu") before making any',
            RuntimeWarning,
            stacklevel=2,
        )
    else:
        cupy.cuda.Device(card).use()
