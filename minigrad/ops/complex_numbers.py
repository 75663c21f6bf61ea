"""Complex values between a real input and a real result.

The gradient of z = x + iy is carried as g = ∂L/∂x − i·∂L/∂y, so that dL = Re(g·dz). A holomorphic
op f then has its usual rule, g·f′(z), and the engine keeps the real part of a real argument's
gradient. Leaves and losses are real, so this convention never reaches the user.
"""

import operator
from typing import cast

import numpy as np

from minigrad.arrays import Array, devices
from minigrad.core import IMPLEMENTATIONS, Primitive, Tensor, implements, primitive, raw
from minigrad.guards.arguments import ADMITTED, is_complex, real_only
from minigrad.guards.views import scalar_if_0d, view_op
from minigrad.ops import (
    choices,
    creation,
    fourier,
    helpers,
    joining,
    linalg,
    no_rules,
    products,
    reductions,
    shapes,
)


@view_op
def real_part(z: Array) -> Array:
    return cast(Array, np.real(z))


@view_op
def imaginary_part(z: Array) -> Array:
    return cast(Array, np.imag(z))


@primitive(elementwise=True)
def phase(z: Array) -> Array:
    return cast(Array, np.arctan2(np.imag(z), np.real(z)))


real_part.vjp(lambda g, out, z: g)
imaginary_part.vjp(lambda g, out, z: -1j * g)


@phase.vjp
def _(g: Array, out: Array, z: Array) -> Array:
    """The angle θ has dθ = Im(dz / z), so the gradient is −i·g·z̄ / |z|². At z = 0 it is 0."""
    radius = abs(z)
    return -1j * helpers.ratio(g, radius) * helpers.ratio(np.conj(z), radius)


def _part(op: Primitive, z: Tensor) -> Array:
    """Apply `real_part` or `imaginary_part`, so that a scalar gives a scalar."""
    return scalar_if_0d(op(z)) if z._is_scalar else op(z)


# For a real argument, `imag` and `angle` are piecewise constant, and so have no gradient.
implements(np.real)(lambda val: _part(real_part, val) if is_complex(val) else val)
implements(np.imag)(
    lambda val: _part(imaginary_part, val) if is_complex(val) else np.imag(raw(val))
)


@implements(np.angle)
def angle(z: Tensor, deg: bool = False) -> Array:
    radians = phase(z if is_complex(z) else raw(z))
    return cast(Array, np.degrees(radians)) if deg else radians


# The functions that accept complex tensors. The tests check each one's derivative on them.
_NAMES = """
    add subtract multiply divide negative positive reciprocal square sqrt power float_power exp exp2
    expm1 log log1p log2 log10 sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh
    arctanh absolute angle real imag conjugate sum mean prod cumsum cumprod cumulative_sum
    cumulative_prod diff trace trapezoid polyval add.reduce add.accumulate multiply.reduce
    multiply.accumulate matmul dot inner outer kron tensordot matvec einsum linalg.matmul
    linalg.outer linalg.tensordot linalg.multi_dot linalg.matrix_power linalg.solve linalg.inv
    linalg.trace linalg.diagonal astype copy full_like where tril triu take take_along_axis compress
    delete diagonal diag diagflat reshape ravel expand_dims squeeze atleast_1d atleast_2d atleast_3d
    transpose swapaxes moveaxis rollaxis matrix_transpose linalg.matrix_transpose broadcast_to
    broadcast_arrays meshgrid flip flipud fliplr rot90 roll tile repeat pad
    lib.stride_tricks.sliding_window_view concatenate stack hstack vstack dstack column_stack block
    append split array_split hsplit vsplit dsplit unstack
"""
ADMITTED.update(
    operator.attrgetter(name)(np) for name in _NAMES.split() if hasattr(np, name.split(".")[0])
)
ADMITTED.update([operator.getitem, devices.move, np.zeros_like, np.ones_like, np.empty_like])
# A complex sign z = z / |z| is no step function, so it would need a rule.
ADMITTED.update(fourier.FUNCTIONS, no_rules.WITHOUT_GRADIENT - {np.sign})

# The primitives that those functions and their rules are made of.
_PRIMITIVES = [
    *(phase, helpers.ratio, fourier.transform, choices.chosen, shapes.rolled, shapes.padded),
    *(creation.convert, creation.identity, creation.transfer),
    *(joining.joined, joining.stacked, linalg.solution, linalg.inv, products.sparse_product),
    *(reductions.summed, reductions.running_sum, reductions.running_product, reductions.product),
]
ADMITTED.update(op.forward for op in _PRIMITIVES)

# Every other function raises an error for a complex argument.
for _function, _ours in list(IMPLEMENTATIONS.items()):
    # The functions from guards/ write into arrays or convert them, and check the dtype themselves.
    _home = getattr(_ours, "func", _ours).__module__
    if _function not in ADMITTED and not _home.startswith("minigrad.guards"):
        IMPLEMENTATIONS[_function] = real_only(_function, _ours)
