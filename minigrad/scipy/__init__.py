"""SciPy, with differentiable versions of the functions that would turn a tensor into an array.

Names and arguments are SciPy's. A name that is not defined here gives SciPy's own function, which
has no gradient unless it is one of the ufuncs that take tensors.

Where SciPy checks values and raises an error, these functions give NaN. On the GPU, a ufunc runs if
`cupyx.scipy.special` has it, and `expm` copies to the host and back.
"""

from minigrad.scipy import linalg, special, stats

__all__ = ["linalg", "special", "stats"]
