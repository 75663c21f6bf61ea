"""SciPy, with differentiable versions of the functions that NumPy's dispatch cannot reach.

Names and arguments are SciPy's. A name that is not defined here is SciPy's own.
"""

from minigrad.scipy import linalg, special, stats

__all__ = ["linalg", "special", "stats"]
