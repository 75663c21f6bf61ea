"""Optimisers that use curvature: Newton's method and natural gradient (Berglund 2017, §3.3.1)."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array
from minigrad.optim import curvature
from minigrad.optim.optimizer import Optimizer, gradient_of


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

    def _product(self, result: Any, params: list[Tensor]) -> curvature.Product:
        return curvature.hessian_product(result, params)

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
        g = curvature.flatten(mg.raw(gradient_of(p)) for p in params)
        extra = self.buffer(state, "extra_damping", g[:1].reshape(()))
        solution, _ = curvature.conjugate_gradients(
            product, -g, settings["damping"] + extra, settings["iterations"], settings["tolerance"]
        )
        change = settings["lr"] * self.lr_scale * solution
        predicted = -(g @ change + change @ product(change) / 2)

        starts = [mg.raw(p).copy() for p in params]
        for p, part in zip(params, curvature.unflatten(change, params), strict=True):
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

    def _product(self, result: Any, params: list[Tensor]) -> curvature.Product:
        loss, outputs = result
        return curvature.fisher_product(loss, outputs, params)
