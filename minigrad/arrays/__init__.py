"""Raw arrays, below the engine: what they have in common, and where they live."""

from minigrad.arrays.types import Array, Axes, HostArray, Index, Operand, Shape

__all__ = ["Array", "Axes", "HostArray", "Index", "Operand", "Shape"]
