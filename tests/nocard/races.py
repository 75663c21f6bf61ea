"""Finds races in the kernels that `jit` merges, which the harness runs on a single thread.

On a card each `i` of a kernel's loops is a thread of its own, and their order is unknown. A race is
a byte that one thread writes and another reads or writes. The indices in those kernels are formulas
of `i` and of a reduction's `j`, so NumPy can work out every address from the source.
"""

import re

import cupy
import numpy as np

SIZES = {"bool": 1, "float": 4, "double": 8, "long long": 8, "word": 8}


class Race(BaseException):
    """No `Exception`, since `jit` would answer one by calling the function plainly."""


def accesses(source, pointers):
    """For each use of a pointer: its line, whether it writes, and each thread's bytes as a row."""
    parameters = re.search(r"void replayed\((.*?)\)", source)[1].split(", ")
    arrays = {
        parameter.split("* ")[1]: (address, SIZES[parameter.split("* ")[0]])
        for parameter, address in zip(parameters, pointers, strict=True)
    }
    for threads, loop in re.findall(r"CUPY_FOR\(i, (\d+)\) \{\n(.*?)\n  \}", source, re.DOTALL):
        for line in map(str.strip, loop.splitlines()):
            terms = re.search(r"j < (\d+)", line)
            sizes = int(threads), int(terms[1]) if terms else 1
            for use in re.finditer(r"\b(p\d+)\[(.*?)\]( = )?", line):
                yield line, bool(use[3]), Bytes(*arrays[use[1]], use[2], sizes)


class Bytes:
    """The memory that `pointer[index]` touches. It lies from `low` up to `high`."""

    def __init__(self, pointer, size, index, sizes):
        self.pointer, self.size, self.sizes = pointer, size, sizes
        self.index = compile(index.replace("/", "//"), "index", "eval")
        # An index is a part in i plus a part in j, so the extremes of each can be found alone.
        i, j = (np.arange(n) for n in sizes)
        by_i, by_j, first = self.at(i, 0), self.at(0, j), self.at(0, 0)
        self.low = np.min(by_i) + np.min(by_j) - first
        self.high = np.max(by_i) + np.max(by_j) - first + size

    def at(self, i, j):
        return self.pointer + self.size * eval(self.index, {"i": i, "j": j})

    def by_thread(self, unit):
        """The addresses of the `unit`-byte pieces, in units, with a row for each thread."""
        starts = np.broadcast_to(self.at(*np.ogrid[: self.sizes[0], : self.sizes[1]]), self.sizes)
        return (starts[..., None] // unit + np.arange(self.size // unit)).reshape(len(starts), -1)


def check(source, pointers):
    uses = list(accesses(source, pointers))
    for line, written in [(line, place) for line, writes, place in uses if writes]:
        for other_line, _, other in uses:
            if other.low >= written.high or written.low >= other.high:
                continue
            unit = min(written.size, other.size)
            ours, theirs = written.by_thread(unit), other.by_thread(unit)
            low, high = min(written.low, other.low) // unit, max(written.high, other.high) // unit
            writer = np.full(high - low, -1)
            writer[ours - low] = np.arange(len(ours))[:, None]
            found = writer[theirs - low]
            if ((found >= 0) & (found != np.arange(len(theirs))[:, None])).any():
                raise Race(f"one thread's `{line}` meets another's `{other_line}`")


class CheckedKernel(cupy.RawKernel):
    """Addresses do not depend on values, so each set of pointers is checked once."""

    def __call__(self, grid, block, arguments):
        if self.name == "replayed" and "CUPY_FOR" in self.code:
            pointers = tuple(array.data.ptr for array in arguments)
            if pointers not in (checked := vars(self).setdefault("checked", set())):
                check(self.code, pointers)
                checked.add(pointers)
        super().__call__(grid, block, arguments)


def install():
    cupy.RawKernel = CheckedKernel
