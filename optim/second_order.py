"""Optimisers that use curvature: Newton's method and natural gradient (Berglund 2017, §3.3.1).

    Newton             θ ← θ − lr·(H + λI)⁻¹ g     H: the loss's Hessian (Eqs. 3.38, 3.39)
    natural gradient   θ ← θ − lr·(F + λI)⁻¹ g     F: the model's Fisher matrix (Eqs. 3.41, 3.42)

g is the gradient of the batch's loss. The paper has neither the rate lr nor the damping λ, and
inverts the matrix. For n weights that matrix has n² entries, but its product with a vector costs
only about two gradients. So the system is solved by conjugate gradients, which need only products.

A training step is `optimizer.backward(loss_function)` and then `optimizer.step()`. Every vector
here has shape (n,): `flatten` joins the entries of all parameters, and `unflatten` cuts them apart.
`mg.raw(t)` is a tensor's plain array, and `t.edit()` is that array for writing. Choices are made by
`np.where` and by multiplying with booleans, not by `if`, so that a GPU never has to report back.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, Operand, devices
from minigrad.optim.optimizer import Optimizer, flatten, gradient_of, needs_the_graph, unflatten

Product = Callable[[Array], Array]  # a matrix A, given as the function v ↦ Av


class Newton(Optimizer):
    """θ ← θ − lr·(H + λI)⁻¹ g for the Hessian H, by conjugate gradients (Berglund 2017, Eq. 3.38).

    The damping λ adapts, and is never below `damping`. Each step is tested on its own batch, with
    the same noise: if the loss rises, the step is undone, and if it falls much less than H
    predicts, λ grows. The solver stops after `iterations` products, or at a relative residual of
    `tolerance`.

    The paper's plain inverse fails on a network, whose H is huge and has negative eigenvalues. Use
    a damping of 0 for a loss with no noise. Otherwise use batches of thousands and a falling `lr`,
    since a small batch's curvature fits only that batch.

    The loss runs twice per step, so batch normalisation updates its running averages twice. There
    is one parameter group, and no preconditioner, float16 or MPI. A GPU always runs all
    `iterations`, since stopping early would need a transfer.
    """

    _pending: Any = None  # what `backward` hands to `step`
    _caches = ("_pending",)  # which is left out of a saved file

    def backward(self, loss: Callable[[], object]) -> Tensor:
        """Call `loss`, set `.grad`, and keep the graph for `step`, which calls `loss` once more."""
        params = self._trained_parameters()
        # Entering `same_noise` again repeats these random numbers, such as dropout's masks.
        with (same_noise := mg.random.Replay()):
            result = loss()
        value = self._loss_in(result)
        if not value.requires_grad:
            raise RuntimeError("the loss has no graph: it must be computed from the parameters")
        for p, grad in zip(params, mg.gradients(value, params, retain_graph=True), strict=True):
            p.grad = grad

        def measure_loss() -> Array:
            """The loss on the same batch and noise, at the weights as they are now."""
            with same_noise, mg.no_grad(), np.errstate(all="ignore"):
                return mg.raw(self._loss_in(loss())).reshape(())

        curvature_product = self._curvature_product(result, params)
        self._pending = params, curvature_product, mg.raw(value).reshape(()), measure_loss
        return value

    def step(self) -> None:
        """Update the parameters, from the gradient and the graph that `backward` left."""
        if self._pending is None:
            raise needs_the_graph(self)
        (params, curvature_product, loss_before, measure_loss), self._pending = self._pending, None
        settings, state = self.param_groups[0], self.state[0]
        g = flatten(mg.raw(gradient_of(p)) for p in params)
        # λ = damping + extra, where `extra` is a 0-d array that starts at 0 and is adapted below.
        extra = self.buffer(state, "extra_damping", g[:1].reshape(()))
        damping = settings["damping"] + extra

        # 1. Solve (H + λI)·direction = −g, and predict the fall of the loss to second order.
        direction, _ = conjugate_gradients(
            curvature_product, -g, damping, settings["iterations"], settings["tolerance"]
        )
        change = settings["lr"] * self.lr_scale * direction
        predicted_fall = -(g @ change + change @ curvature_product(change) / 2)

        # 2. Take the step. Not in the paper: undo it if the loss on this batch rises or is NaN.
        starts = [mg.raw(p).copy() for p in params]
        for p, part in zip(params, unflatten(change, params), strict=True):
            p.edit()[...] += part
        fall = loss_before - measure_loss()
        for p, start in zip(params, starts, strict=True):
            p.edit()[...] = np.where(fall >= 0, mg.raw(p), start)

        # 3. Not in the paper: adapt λ by the Levenberg-Marquardt rule. If the loss fell by over ¾
        # of the prediction, halve `extra`. If by under ¼, add to it at least |g| / |direction|, the
        # curvature that the step met. That about halves the next step, at any scale of the problem.
        squared_length = direction @ direction
        curvature = np.sqrt(g @ g / (squared_length + (squared_length == 0)))  # avoids 0 / 0
        lowered = np.where(fall > 0.75 * predicted_fall, extra / 2, extra)
        # A prediction below the loss's rounding error cannot be tested, and must not raise λ.
        rounding = 8 * float(np.finfo(loss_before.dtype).eps) * np.abs(loss_before)
        poor = ~(fall >= 0.25 * predicted_fall) & ~(np.abs(predicted_fall) <= rounding)
        extra[...] = np.where(poor, extra + np.maximum(curvature, extra), lowered)

    def _curvature_product(self, result: Any, params: list[Tensor]) -> Product:
        """Return v ↦ Hv. `result` is what the loss function returned: here, the loss."""
        return hessian_product(result, params)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        damping: float = 0.1,
        iterations: int = 10,
        tolerance: float = 1e-4,
    ):
        if iterations < 1:
            raise ValueError(f"iterations must be at least 1, got {iterations}")
        super().__init__(params, lr=lr, damping=damping, iterations=iterations, tolerance=tolerance)
        if len(self.param_groups) > 1:
            raise ValueError(f"{type(self).__name__} solves for all parameters in one group")

    def _trained_parameters(self) -> list[Tensor]:
        """The parameters that are not frozen. float16 is refused."""
        params = [p for p in self.parameters() if p.requires_grad]
        if any(p.dtype == np.float16 for p in params):
            raise TypeError(
                f"{type(self).__name__} needs float32 or float64 parameters: "
                "conjugate gradients underflow and overflow in float16"
            )
        return params

    def _loss_in(self, result: object) -> Tensor:
        """Return the loss in the loss function's `result`, after checking its type."""
        if not isinstance(result, Tensor):
            raise TypeError(f"the loss function must return a tensor, not {type(result).__name__}")
        return result


class NaturalGradient(Newton):
    """`Newton`, with the model's Fisher matrix F in place of H (Berglund 2017, Eq. 3.42).

    The loss function returns a pair: the loss, and the logits or means that it was computed from.

    F is then the Gauss-Newton matrix, which has no negative eigenvalue. A penalty on the weights
    enters g but not F, so let `damping` supply its curvature.
    """

    def _curvature_product(self, result: Any, params: list[Tensor]) -> Product:
        """Return v ↦ Fv."""
        loss, outputs = result
        return fisher_product(loss, outputs, params)

    def _loss_in(self, result: object) -> Tensor:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
            raise TypeError(
                "NaturalGradient needs the network's outputs too: "
                "make the loss function return (loss, logits)"
            )
        return result[0]


# ----------------------------------------------------------- matrix-vector products, and the solver


def hessian_product(loss: Tensor, params: Iterable[Tensor]) -> Product:
    """Return the function v ↦ Hv, for the Hessian of a computed `loss` (Berglund 2017, Eq. 3.39).

    v and Hv are flat arrays, with the entries of each of `params` in turn. H is the Jacobian of the
    gradient, and symmetric, so Hv is a backward pass through the gradient's own graph. The function
    is valid until a parameter changes.
    """
    params = list(params)
    return _pullback(flatten(mg.gradients(loss, params, create_graph=True)), params)


def fisher_product(loss: Tensor, outputs: Tensor, params: Iterable[Tensor]) -> Product:
    """Return the function v ↦ Fv, for the model's Fisher matrix (Berglund 2017, Eq. 3.41).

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


def _pullback(output: Tensor, inputs: Sequence[Tensor]) -> Product:
    """Return the vector-Jacobian product v ↦ vᵀ ∂output/∂inputs, on flat vectors.

    Each call is one backward pass. The graph is retained, so no forward pass is repeated.
    """

    def product(v: Array) -> Array:
        parts = mg.gradients(output, inputs, v.reshape(output.shape), retain_graph=True)
        return flatten(mg.raw(part) for part in parts)

    return product


def conjugate_gradients(
    product: Product, b: Array, damping: Operand, iterations: int, tolerance: float
) -> tuple[Array, Array]:
    """Solve (A + damping·I) x = b by conjugate gradients, given `product`, which is v ↦ Av.

    Returns x, shaped like the vector b, and a 0-d boolean: whether all curvature met was positive.

    The solver minimises ½ xᵀ(A + damping·I)x − bᵀx, for at most `iterations` products, until the
    residual's norm is `tolerance` times |b|. Along a direction of negative curvature there is no
    minimum, and the usual step would climb. There it steps downhill, as if A's curvature had the
    opposite sign, and stops.
    """
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    error = residual @ residual
    goal, convex = tolerance**2 * error, ~(error < 0)  # `convex` starts as True, on b's device
    for _ in range(iterations):
        active = convex & (error > goal)  # once this is False, every later step has length 0
        if devices.surely(~active):  # only a CPU can tell without waiting
            break
        image = product(direction)
        from_matrix, from_damping = direction @ image, damping * (direction @ direction)
        positive = from_matrix + from_damping > 0
        curvature = np.where(positive, from_matrix, -from_matrix) + from_damping
        # The exact line search. With no curvature, nothing sets a scale, so the length is 1.
        length = active * np.where(curvature > 0, error / (curvature + (curvature == 0)), 1)
        x += length * direction
        image += damping * direction
        residual -= length * image
        error, previous = residual @ residual, error
        # The next direction: the residual, made conjugate to the earlier directions.
        direction *= active * error / (previous + (previous == 0))
        direction += residual
        convex = convex & (positive | ~active)
    return x, convex
