"""The differentiable versions of NumPy's functions. Importing this package registers them."""

from minigrad.ops import (  # noqa: F401
    elementwise,
    indexing,
    plain,
    products,
    reductions,
    shapes,
    special,
    writes,
)
