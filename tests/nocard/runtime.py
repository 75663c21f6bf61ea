"""The CUDA runtime and driver, for a card whose memory is the host's.

CuPy's Cython modules call each other through C pointers, which they take from the exporting
module's `__pyx_capi__` when they are imported. So entries that are swapped first redirect them all.
"""

import ctypes
import inspect
import os
import traceback
from functools import partial

import numpy as np
from cupy_backends.cuda.api import driver, runtime

from tests.nocard import counts

libc, python = ctypes.CDLL(None), ctypes.pythonapi
libc.aligned_alloc.restype = ctypes.c_ssize_t
python.PyCapsule_GetName.restype = ctypes.c_char_p
python.PyCapsule_New.restype = ctypes.py_object

modules = {}  # by the bytes that CuPy loads in place of a cubin; kernels.py fills it
captures = {}  # for each stream that is capturing a graph, its launches so far
handles = [None]  # CuPy holds a module or a kernel as a number, which is its place here


def new_handle(value):
    handles.append(value)
    return len(handles) - 1


def memory_at(address, dtype, shape, strides=None):
    """Device memory as a NumPy array that shares it."""
    layout = {"data": (int(address), False), "typestr": np.dtype(dtype).str, "strides": strides}
    holder = type("Memory", (), {"__array_interface__": layout | {"shape": tuple(shape)}})
    return np.asarray(holder()) if address else np.empty(shape, dtype)


class Runtime:
    """Each function has CuPy's name for it, and takes as many of its arguments as it needs."""

    def malloc(size):
        address = libc.aligned_alloc(512, ctypes.c_size_t(size + -size % 512))
        return ctypes.memset(address, 0xFF, size)  # NaN, so that reading it too early shows

    def free(address):
        libc.free(ctypes.c_void_p(address))

    def memcpy(target, source, size, kind):
        if kind == runtime.memcpyHostToDevice:
            counts.to_device += 1
        if kind == runtime.memcpyDeviceToHost:
            counts.to_host += 1
        ctypes.memmove(target, source, size)

    def memset(address, byte, size):
        ctypes.memset(address, byte, size)

    hostAlloc, freeHost, memcpyAsync, memsetAsync = malloc, free, memcpy, memset

    def pointerGetAttributes(address):
        return runtime.PointerAttributes(0, address, address, 0)

    def getDeviceCount():
        return 1

    def getDeviceProperties():
        return {"name": b"no card", "warpSize": 32}

    def deviceGetAttribute(attribute):
        known = {
            runtime.cudaDevAttrWarpSize: 32,
            runtime.cudaDevAttrMultiProcessorCount: 1,
            75: 8,  # the compute capability's major number: NVRTC compiles for an A100
        }
        return known.get(attribute, 0)

    def runtimeGetVersion():
        return 12090

    driverGetVersion = runtimeGetVersion

    def eventCreateWithFlags():
        return 1

    def streamCreateWithFlags():
        return new_handle(None)

    streamCreateWithPriority = streamCreateWithFlags

    def streamBeginCapture(stream):
        captures[stream] = []

    def streamIsCapturing(stream):
        return stream in captures

    def streamEndCapture(stream):
        return new_handle(captures.pop(stream))

    def graphInstantiate(graph):
        return graph

    def graphLaunch(graph):
        counts.graphs += 1
        for launch in handles[graph]:
            launch()

    def _ensure_context():
        """There is one device, and its work is done by the time a launch returns."""

    getDevice = setDevice = deviceSynchronize = pointerGetMemoryType = _ensure_context
    streamSynchronize = streamWaitEvent = streamDestroy = _ensure_context
    graphDestroy = graphExecDestroy = _ensure_context
    eventRecord = eventQuery = eventSynchronize = eventDestroy = _ensure_context


class Driver:
    def moduleLoadData(image):
        return new_handle(modules.get(image))  # a true cubin is loaded too, but never run

    def moduleUnload():
        pass

    def moduleGetFunction(module, name):
        return new_handle((handles[module], name))

    def launchKernel(kernel, gx, gy, gz, bx, by, bz, shared_bytes, stream, arguments):
        module, name = handles[kernel]
        launch = partial(module.launch, name, (gx, gy, gz), (bx, by, bz))
        if stream not in captures:
            counts.kernels += 1
            return launch(arguments)
        # A graph keeps the values that the arguments have now.
        places = memory_at(arguments, np.uintp, [module.count_pointers(name)])
        values = np.array([memory_at(place, np.uintp, ()) for place in places])
        copies = values.ctypes.data + values.itemsize * np.arange(len(values))
        captures[stream].append(lambda alive=values: launch(copies.ctypes.data))


def c_type(declaration):
    if declaration.startswith(("PyObject", "struct __pyx_obj")):
        return ctypes.py_object
    return {"int": ctypes.c_int, "unsigned int": ctypes.c_uint}.get(declaration, ctypes.c_ssize_t)


def redirect(module, name, function):
    """Make both Python's and Cython's calls of `module.name` reach `function`."""
    n_used = len(inspect.signature(function).parameters)

    def called(*args):
        try:
            return function(*args[:n_used]) or 0  # returning None would lose a reference to it
        except BaseException:  # an exception cannot pass through C
            traceback.print_exc()
            os.abort()

    # A capsule's name is the function's C signature, such as "int (int, intptr_t)".
    signature = python.PyCapsule_GetName(ctypes.py_object(module.__pyx_capi__[name]))
    result, parameters = signature.decode().removesuffix(")").split("(")
    types = [c_type(part.strip()) for part in [result, *parameters.split(",")[:n_used]]]
    pointer = ctypes.PYFUNCTYPE(*types)(called)
    python.Py_IncRef(ctypes.py_object((pointer, signature)))  # they are needed until the very exit
    module.__pyx_capi__[name] = python.PyCapsule_New(pointer, signature, None)
    setattr(module, name, called)


def install():
    for module, replacements in ((runtime, Runtime), (driver, Driver)):
        for name in vars(replacements).keys() & module.__pyx_capi__.keys():
            redirect(module, name, getattr(replacements, name))
