"""SciPy, with differentiable versions of the functions that NumPy's dispatch cannot reach.

Names and arguments are SciPy's. A name that is not defined here is SciPy's own.

Where SciPy checks values and raises an error, these give NaN. On the GPU the ufuncs run where
`cupyx.scipy.special` has them, and `expm` goes by way of the host.
"""

from minigrad.scipy import linalg, special, stats

__all__ = ["linalg", "special", "stats"]
