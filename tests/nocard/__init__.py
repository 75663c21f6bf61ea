"""The real CuPy on a machine with no card. It needs Linux and g++. See docs/gpu.md.

CuPy's own code runs, from its argument checks down to the CUDA C++ that it generates. Only what
lies below that is replaced:

    runtime.py     the CUDA runtime and driver: memory is the host's, and a launch is a call
    kernels.py     the compiler: g++ builds each kernel for the CPU, with the headers in include/
    threads.cpp    the threads of a block, which take turns
    products.py    cuBLAS, by NumPy
    solvers.py     cuSOLVER, Thrust's sorts and convolution by cuFFT, by NumPy

Threads never run at once here, so races.py checks by their addresses that `jit`'s kernels could.

All of it leans on CuPy's internals, so a new release of CuPy may need a change here.

CUB is off, and a CUDA graph is a list of launches. Compiled kernels stay in build/nocard, or in
$NOCARD_CACHE.
"""

import os
from dataclasses import dataclass
from pathlib import Path

CACHE = Path(os.environ.get("NOCARD_CACHE", Path(__file__).parents[2] / "build/nocard")).resolve()


@dataclass
class Counts:
    """What CuPy has asked of the device. Reading a value counts as a copy `to_host`."""

    kernels: int = 0
    products: int = 0
    to_host: int = 0
    to_device: int = 0
    graphs: int = 0

    counted = True  # False on a card: see the `transfers` fixture

    def reset(self):
        self.kernels = self.products = self.to_host = self.to_device = self.graphs = 0


counts = Counts()


def start(nvrtc=False):
    """Call before CuPy is imported. With `nvrtc`, each kernel must also compile for a real GPU."""
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB's reductions come compiled for the GPU
    os.environ["CUPY_CACHE_DIR"] = str(CACHE / "nvrtc")
    from tests.nocard import products, runtime

    runtime.install()
    products.install()
    from tests.nocard import kernels, races, solvers  # they import CuPy, which needs those two

    kernels.install(nvrtc)
    solvers.install()
    races.install()
