"""Raw arrays, the layer below the engine: NumPy's, CuPy's, and the tracers of `jit` and `vmap`.

types.py           the type names that annotations use
methods.py         the operators and methods that tensors and tracers share
kinds.py           tracers: arrays that intercept each NumPy call that they are given
devices.py         what differs between NumPy and CuPy
reading.py         converting a tensor to a number, a NumPy array or text
indices.py         normalising, checking and applying indices
aliasing.py        NumPy's rules for views and copies, applied to tracers
batched.py         the tracer of `vmap`
batching_rules.py  how it runs each NumPy function on all rows at once
noise.py           random numbers for either device
numerics.py        fast sums, and flushing tiny floats to zero
"""

from minigrad.arrays.types import Array, Axes, HostArray, Index, Operand, Shape

__all__ = ["Array", "Axes", "HostArray", "Index", "Operand", "Shape"]
