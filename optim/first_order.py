"""Stochastic gradient descent and its adaptive relatives, with PyTorch's arguments and paths."""

import math
from collections.abc import Iterable
from typing import Any

from minigrad.backend import Array, in_one_pass
from minigrad.optim.optimizer import Optimizer


@in_one_pass
def _descend(p: Array, direction: Array, lr: float) -> None:
    p -= lr * direction


class SGD(Optimizer):
    """v ← momentum·v + g, then θ ← θ − lr·v (Berglund 2017, Eq. 3.37).

    Nesterov's form steps along g + momentum·v. `weight_decay` adds that multiple of θ to g.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ):
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("nesterov needs a positive momentum and no dampening")
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )

    def update(self, p: Array, g: Array, state: dict[str, Any], settings: dict[str, Any]) -> None:
        if settings["weight_decay"]:
            g = g + settings["weight_decay"] * p
        if momentum := settings["momentum"]:
            dampening = settings["dampening"] if state else 0  # the first step is not damped
            velocity = self.buffer(state, "momentum_buffer", p)
            velocity *= momentum
            velocity += (1 - dampening) * g if dampening else g
            g = g + momentum * velocity if settings["nesterov"] else velocity
        _descend(p, g, settings["lr"])


@in_one_pass
def _adam(
    p: Array, g: Array, m: Array, v: Array, beta1: float, beta2: float, size: float, eps: float
) -> None:
    m *= beta1
    m += (1 - beta1) * g
    v *= beta2
    v += (1 - beta2) * g * g
    p -= size * m / (v**0.5 + eps)


class Adam(Optimizer):
    """θ ← θ − lr·m̂ / (√v̂ + eps), from bias-corrected running means of g and g² (Kingma and Ba)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ):
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must lie in [0, 1), got {betas}")
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def update(self, p: Array, g: Array, state: dict[str, Any], settings: dict[str, Any]) -> None:
        if settings["weight_decay"]:
            g = g + settings["weight_decay"] * p
        step = state["step"] = state.get("step", 0) + 1
        beta1, beta2 = settings["betas"]
        m, v = self.buffer(state, "exp_avg", p), self.buffer(state, "exp_avg_sq", p)
        # Both bias corrections fold into two numbers, so no array is rescaled.
        correction = math.sqrt(1 - beta2**step)
        size = settings["lr"] * correction / (1 - beta1**step)
        _adam(p, g, m, v, beta1, beta2, size, settings["eps"] * correction)
