"""Compiles the CUDA C++ that CuPy generates with g++, and keeps the libraries in build/nocard."""

import ctypes
import fcntl
import functools
import hashlib
import re
import subprocess
from pathlib import Path

import cupy
from cupy.cuda import compiler

from tests.nocard import CACHE, runtime

HERE = Path(__file__).parent
CUPY_HEADERS = Path(cupy.__file__).parent / "_core/include"
FLAGS = [
    *("-std=c++17", "-w", "-fPIC", f"-I{HERE / 'include'}", f"-I{CUPY_HEADERS}"),
    *("-fpermissive", "-fwrapv", "-fno-strict-aliasing"),  # CUDA's looser rules
    "-fno-threadsafe-statics",  # one thread runs at a time, and no C++ library is linked
    *("-O1", "-pipe", "-fno-exceptions", "-fno-asynchronous-unwind-tables"),  # quickest to compile
]


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:20]


@functools.cache
def cache():
    ours = [Path(__file__), *sorted(HERE.glob("include/**/*.*h"))]
    folder = CACHE / f"{cupy.__version__}-{digest(''.join(path.read_text() for path in ours))}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def build(source, *flags, suffixes=(".cpp", ".so")):
    """The file that g++ makes of `source`. Of several processes that need it, one makes it."""
    stem = cache() / digest(f"{flags}{source}")
    code, target, partial = (stem.with_suffix(end) for end in (*suffixes, ".partial"))
    if target.exists():
        return target
    with stem.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            code.write_text(source)
            command = ["g++", *FLAGS, code, *flags, "-o", partial]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"g++ cannot compile {code}:\n{result.stderr[:3000]}")
            partial.replace(target)
    return target


def library(source):
    options = "#define HAS_COMPLEX_VALUES\n" * bool(re.search("complex<(float|double)>", source))
    precompiled = build(options + '#include "cuda_language.h"', suffixes=(".h", ".h.gch"))
    flags = "-include", precompiled.with_suffix(""), "-shared", "-nostdlib", "-lgcc"
    return ctypes.CDLL(build(source, "-fwhole-program", *flags))  # only the entries are kept


class Module:
    """The kernels of one source. CuPy knows each by a name, which may be a template's instance."""

    def __init__(self, source, names):
        # Taking turns is slow, and the two commonest kinds of kernel can do without.
        # In a reduction, a thread reads only the finished sums of higher threads, which run first.
        if "_REDUCE(_block);" in source:
            source = source.replace("__syncthreads();", "")
        self.has_barriers = bool(re.search("__sync|__shfl", source))
        # An elementwise loop strides over the grid, so a lone thread does it all, unless it exits.
        _, is_loop, body = source.partition("CUPY_FOR")
        exits = re.search("return|no_thread_divergence", body)  # the second is a macro that returns
        self.one_thread = is_loop and not self.has_barriers and not exits
        self.symbols = {name: f"kernel_{number}" for number, name in enumerate(names)}
        source = re.sub(r"extern (__shared__ .*)\[\]", r"\1[8192]", source)
        source += "".join(f"\nENTRY({s}, {name})" for name, s in self.symbols.items())
        self.source, self.library = source, library(source)

    def count_pointers(self, name):
        parameters = re.search(rf"void {name}\((.*?)\)", self.source)[1].split(",")
        if not all("*" in parameter for parameter in parameters):
            raise NotImplementedError("only a kernel that takes nothing but pointers is captured")
        return len(parameters)

    def launch(self, name, grid, block, arguments):
        sizes = (1,) * 6 if self.one_thread else (*grid, *block)
        kernel = getattr(self.library, self.symbols[name])
        threads().run_grid(kernel, ctypes.c_void_p(arguments), self.has_barriers, *sizes)


@functools.cache
def threads():
    source = (HERE / "threads.cpp").read_text()
    path = build(source, "-O2", "-shared")
    return ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)  # it keeps the GIL: one kernel runs at a time


def install(nvrtc):
    compile_for_a_gpu = compiler._compile_module_with_cache

    def compile_for_the_cpu(source, *args, **kwargs):
        if nvrtc:
            compile_for_a_gpu(source, *args, **kwargs)
        names = kwargs.get("name_expressions") or re.findall(r"__global__\s+void\s+(\w+)", source)
        image = digest(f"{names}{source}").encode()
        runtime.modules[image] = Module(source, names)
        module = cupy.cuda.function.Module()
        module.load(image)
        module._set_mapping({name: name for name in names})
        return module

    threads()  # the kernels link to it
    compiler._compile_module_with_cache = compile_for_the_cpu
