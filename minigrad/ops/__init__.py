"""The differentiable versions of NumPy's functions. Importing this package registers them.

Start with elementwise.py, which explains how an op is written. The other files add three things:

- `@implements(np.f)` makes `np.f` call the decorated function when an argument is a tensor. That
  function has NumPy's arguments and meaning, so its docstring notes only what differs.
- `@primitive` makes a function of raw arrays a node of the graph. A function that is composed of
  other differentiable calls is not a primitive, and needs no rule.
- `@op.vjp` registers a primitive's derivative rule. Its docstring gives the gradient that it
  returns, where g (or G, for a matrix) is the gradient of the loss with respect to the result.

A tensor is *tracked* if gradients flow back through it. `raw(x)` is its array, with no gradient.
`devices.surely(condition)` chooses a fast path: it is true only if the condition is known to hold.
"""

from minigrad.ops import (  # noqa: F401
    choices,
    creation,
    elementwise,
    factorisations,
    fourier,
    indexing,
    joining,
    linalg,
    no_rules,
    products,
    reductions,
    shapes,
    special,
    statistics,
)

# isort: split
# Last, since it makes every op registered so far refuse complex input, unless it lists that op.
from minigrad.ops import complex_numbers  # noqa: F401
