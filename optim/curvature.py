"""Products with the Hessian and the Fisher matrix, and a solver that needs nothing more.

For n weights these matrices have n² entries, but a product costs only about two gradients. A
vector here is one flat raw array, with the entries of every parameter in turn.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, cast

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, Operand, devices

Product = Callable[[Array], Array]
Kind = TypeVar("Kind", bound=Array)


def flatten(arrays: Iterable[Kind]) -> Kind:
    """The entries of several arrays or tensors, as one vector."""
    return cast(Kind, devices.concatenate([array.reshape(-1) for array in arrays]))


def unflatten(vector: Array, like: Sequence[Array]) -> list[Array]:
    """The inverse of `flatten`: views of `vector` with the shapes of `like`."""
    parts, start = [], 0
    for array in like:
        parts.append(vector[start : start + array.size].reshape(array.shape))
        start += array.size
    return parts


def _pullback(output: Tensor, inputs: Sequence[Tensor]) -> Product:
    """v ↦ vᵀ ∂output/∂inputs. The graph is kept, so a product repeats no forward pass."""

    def product(v: Array) -> Array:
        parts = mg.gradients(output, inputs, v.reshape(output.shape), retain_graph=True)
        return flatten(mg.raw(part) for part in parts)

    return product


def hessian_product(loss: Tensor, params: Iterable[Tensor]) -> Product:
    """The function v ↦ Hv, for the Hessian of a computed `loss` (Berglund 2017, Eq. 3.39).

    H is the Jacobian of the gradient, so Hv is a backward pass through the gradient's own graph.
    The function serves until a parameter changes.
    """
    params = list(params)
    return _pullback(flatten(mg.gradients(loss, params, create_graph=True)), params)


def fisher_product(loss: Tensor, outputs: Tensor, params: Iterable[Tensor]) -> Product:
    """The function v ↦ Fv, for the model's Fisher matrix (Berglund 2017, Eq. 3.41).

    `loss` is a negative log-likelihood computed from `outputs`: a cross-entropy from logits, or a
    squared error from means. For these, the expectation over the model's own labels is exactly
    F = Jᵀ (∂²loss/∂outputs²) J with J = ∂outputs/∂params, so no label is sampled. For any other
    loss this is the generalised Gauss-Newton matrix. A penalty on the weights adds nothing to it.
    """
    params = list(params)
    output_curvature = hessian_product(loss, [outputs])
    # Reverse mode gives only u ↦ Jᵀu. That is linear in u, so its own pullback is v ↦ Jv.
    u = mg.tensor(np.zeros_like(mg.raw(outputs)), device=outputs.device, requires_grad=True)
    jacobian = _pullback(flatten(mg.gradients(outputs, params, u, create_graph=True)), [u])
    jacobian_transposed = _pullback(outputs, params)
    return lambda v: jacobian_transposed(output_curvature(jacobian(v)))


def conjugate_gradients(
    product: Product, b: Array, damping: Operand, iterations: int, tolerance: float
) -> tuple[Array, Array]:
    """Solve (A + damping·I) x = b, given v ↦ Av. Returns x, and whether all curvature was positive.

    This minimises ½ xᵀ(A + damping·I)x − bᵀx, until the residual is `tolerance` times |b|. Along a
    direction of negative curvature there is no minimum, and the usual step would climb. There the
    solver steps downhill, as if the curvature had the opposite sign, and stops.

    Choices are made by arithmetic, not by `if`, so a GPU never has to report back.
    """
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    error = residual @ residual
    goal, convex = tolerance**2 * error, ~(error < 0)
    for _ in range(iterations):
        active = convex & (error > goal)
        if devices.surely(~active):
            break
        bent = product(direction)
        own, added = direction @ bent, damping * (direction @ direction)
        positive = own + added > 0
        curvature = np.where(positive, own, -own) + added
        # With no curvature at all, nothing sets a scale: take the direction as it is.
        length = active * np.where(curvature > 0, error / (curvature + (curvature == 0)), 1)
        x += length * direction
        bent += damping * direction
        residual -= length * bent
        error, previous = residual @ residual, error
        direction *= active * error / (previous + (previous == 0))
        direction += residual
        convex = convex & (positive | ~active)
    return x, convex
