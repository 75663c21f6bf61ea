"""The differentiable versions of NumPy's functions. Importing this package registers them."""

from minigrad.ops import (  # noqa: F401
    choices,
    creation,
    elementwise,
    factorisations,
    fourier,
    indexing,
    joining,
    linalg,
    plain,
    products,
    reductions,
    shapes,
    special,
    statistics,
    ufunc_methods,
)

# isort: split
from minigrad.ops import complex_numbers  # noqa: F401 (last, since it closes the others to them)
