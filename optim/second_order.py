"""Optimisers that use curvature: Newton's method and natural gradient (Berglund 2017, §3.3.1)."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, Operand, devices
from minigrad.optim.optimizer import Optimizer, gradient_of

# ---------------------------------------------------------------------------------------- curvature
# Products with the Hessian and the Fisher matrix, and a solver that needs nothing more.
#
# For n weights these matrices have n² entries, but a product costs only about two gradients. A
# vector here is one flat raw array, with the entries of every parameter in turn.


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


# ------------------------------------------------------------------------------------- second order


def needs_the_graph(optimizer: Optimizer) -> RuntimeError:
    return RuntimeError(
        f"{type(optimizer).__name__} needs the loss's graph: before step(), call "
        "optimizer.backward(lambda: loss(...)) in place of loss(...).backward()"
    )


class Newton(Optimizer):
    """θ ← θ − lr·(H + λI)⁻¹ g for the Hessian H, by conjugate gradients (Berglund 2017, Eq. 3.38).

    The damping λ is never below `damping`. Each step is tried on its batch, with the same noise:
    if the loss rises, the step is undone, and if it falls much less than H predicts, λ grows.
    The solver stops after `iterations` products, or at a relative residual of `tolerance`.

    The printed plain inverse fails on a network, whose H is huge and has negative eigenvalues. Use
    a damping of 0 for a loss with no noise. Otherwise use batches of thousands and a falling `lr`,
    since a small batch's curvature fits only that batch.

    The loss runs twice per step, and so do batch normalisation's running averages. There is one
    parameter group, and no preconditioner, float16 or MPI. A GPU always runs all `iterations`,
    since stopping early would need a transfer.
    """

    _caches = ("_pending",)
    _pending: Any = None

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

    def _loss(self, result: object) -> Tensor:
        """The loss, out of what the user's function returned."""
        if not isinstance(result, Tensor):
            raise TypeError(f"the loss function must return a tensor, not {type(result).__name__}")
        return result

    def _product(self, result: Any, params: list[Tensor]) -> Product:
        return hessian_product(result, params)

    def backward(self, loss: Callable[[], object]) -> Tensor:
        """Call `loss`, set `.grad`, and keep the graph for `step`, which calls `loss` once more."""
        params = [p for p in self.parameters() if p.requires_grad]
        if any(p.dtype == np.float16 for p in params):
            raise TypeError(
                f"{type(self).__name__} needs float32 or float64 parameters: "
                "conjugate gradients underflow and overflow in float16"
            )
        with (same_noise := mg.random.Replay()):
            result = loss()
        value = self._loss(result)
        if not value.requires_grad:
            raise RuntimeError("the loss has no graph: it must be computed from the parameters")
        for p, grad in zip(params, mg.gradients(value, params, retain_graph=True), strict=True):
            p.grad = grad

        def measure() -> Array:
            with same_noise, mg.no_grad(), np.errstate(all="ignore"):
                return mg.raw(self._loss(loss())).reshape(())

        self._pending = params, self._product(result, params), mg.raw(value).reshape(()), measure
        return value

    def step(self) -> None:
        if self._pending is None:
            raise needs_the_graph(self)
        (params, product, before, measure), self._pending = self._pending, None
        settings, state = self.param_groups[0], self.state[0]
        g = flatten(mg.raw(gradient_of(p)) for p in params)
        extra = self.buffer(state, "extra_damping", g[:1].reshape(()))
        solution, _ = conjugate_gradients(
            product, -g, settings["damping"] + extra, settings["iterations"], settings["tolerance"]
        )
        change = settings["lr"] * self.lr_scale * solution
        predicted = -(g @ change + change @ product(change) / 2)

        starts = [mg.raw(p).copy() for p in params]
        for p, part in zip(params, unflatten(change, params), strict=True):
            p.edit()[...] += part
        gain = before - measure()
        for p, start in zip(params, starts, strict=True):
            p.edit()[...] = np.where(gain >= 0, mg.raw(p), start)  # a NaN compares as false too

        # Levenberg and Marquardt's rule. |g| / |solution| is the curvature that the step met, so
        # adding as much again about halves the next step, whatever the scale of the problem.
        squared_length = solution @ solution
        met = np.sqrt(g @ g / (squared_length + (squared_length == 0)))
        relaxed = np.where(gain > 0.75 * predicted, extra / 2, extra)
        # A gain that rounding would hide says nothing, and must not raise λ without end.
        unseen = np.abs(predicted) <= 8 * float(np.finfo(before.dtype).eps) * np.abs(before)
        poor = ~(gain >= 0.25 * predicted) & ~unseen
        extra[...] = np.where(poor, extra + np.maximum(met, extra), relaxed)


class NaturalGradient(Newton):
    """`Newton`, with the model's Fisher matrix in place of H (Berglund 2017, Eq. 3.42).

    The loss function returns a pair: the loss, and the logits or means that it was computed from.

    F is then the Gauss-Newton matrix, which is never indefinite. A weight penalty enters g but not
    F: `damping` stands in for it.
    """

    def _loss(self, result: object) -> Tensor:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
            raise TypeError(
                "NaturalGradient needs the network's outputs too: "
                "make the loss function return (loss, logits)"
            )
        return result[0]

    def _product(self, result: Any, params: list[Tensor]) -> Product:
        loss, outputs = result
        return fisher_product(loss, outputs, params)
