"""Stochastic gradient descent and its adaptive relatives, with PyTorch's arguments and paths."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.arrays.devices import in_one_pass
from minigrad.optim.optimizer import Optimizer


def _with_decay(g: Array, p: Array, settings: dict[str, Any]) -> Array:
    """The gradient with that of an L2 penalty added."""
    return g + settings["weight_decay"] * p if settings["weight_decay"] else g


@in_one_pass
def _blend(old: Array, new: Array, keep: float, take: float) -> None:
    old *= keep
    old += take * new


@in_one_pass
def _descend(p: Array, direction: Array, lr: float) -> None:
    p -= lr * direction


@in_one_pass
def _descend_scaled(p: Array, direction: Array, squares: Array, lr: float, eps: float) -> None:
    p -= lr * direction / (squares**0.5 + eps)


class SGD(Optimizer):
    """v ← momentum·v + g, then θ ← θ − lr·v (Berglund 2017, Eq. 3.37).

    Nesterov's form steps along g + momentum·v. `weight_decay` adds that multiple of θ to g.
    `dampening` is the share of g that v leaves out, after the first step.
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
        g, momentum = _with_decay(g, p, settings), settings["momentum"]
        if momentum:
            take = 1 - settings["dampening"] if "momentum_buffer" in state else 1.0
            velocity = self.buffer(state, "momentum_buffer", p)
            _blend(velocity, g, momentum, take)
            g = g + momentum * velocity if settings["nesterov"] else velocity
        _descend(p, g, settings["lr"])


class Adam(Optimizer):
    """θ ← θ − lr·m̂ / (√v̂ + eps), from bias-corrected running means of g and g² (Kingma and Ba).

    `amsgrad` divides by the largest v so far.
    """

    fixed = Optimizer.fixed | {"decoupled_weight_decay": False}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
    ):
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), got {betas}")
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad
        )

    def update(self, p: Array, g: Array, state: dict[str, Any], settings: dict[str, Any]) -> None:
        g, (beta1, beta2) = _with_decay(g, p, settings), settings["betas"]
        m, v = self.buffer(state, "exp_avg", p), self.buffer(state, "exp_avg_sq", p)
        _blend(m, g, beta1, 1 - beta1)
        _blend(v, g * g, beta2, 1 - beta2)
        if settings["amsgrad"]:
            largest = self.buffer(state, "max_exp_avg_sq", p)
            v = largest[...] = np.maximum(largest, v)
        # Both bias corrections fold into two numbers, so no array is rescaled.
        correction = (1 - beta2 ** state["step"]) ** 0.5
        size = settings["lr"] * correction / (1 - beta1 ** state["step"])
        _descend_scaled(p, m, v, size, settings["eps"] * correction)


class AdamW(Adam):
    """Adam whose weight decay, θ ← (1 − lr·weight_decay)·θ, bypasses the running means."""

    fixed = Optimizer.fixed | {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ):
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)

    def update(self, p: Array, g: Array, state: dict[str, Any], settings: dict[str, Any]) -> None:
        p *= 1 - settings["lr"] * settings["weight_decay"]
        super().update(p, g, state, settings | {"weight_decay": 0})


class RMSprop(Optimizer):
    """θ ← θ − lr·g / (√v + eps), with v a running mean of g² that keeps the share `alpha`.

    `centered` takes the squared mean of g from v. `momentum` acts on the divided gradient.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ):
        if not 0 <= alpha < 1:
            raise ValueError(f"alpha must lie in [0, 1), got {alpha}")
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
        )

    def update(self, p: Array, g: Array, state: dict[str, Any], settings: dict[str, Any]) -> None:
        lr, alpha, eps, momentum = (settings[k] for k in ("lr", "alpha", "eps", "momentum"))
        g, v = _with_decay(g, p, settings), self.buffer(state, "square_avg", p)
        _blend(v, g * g, alpha, 1 - alpha)
        if settings["centered"]:
            mean = self.buffer(state, "grad_avg", p)
            _blend(mean, g, alpha, 1 - alpha)
            v = np.maximum(v - mean * mean, 0)  # rounding could make it negative
        if momentum:
            velocity = self.buffer(state, "momentum_buffer", p)
            _blend(velocity, g / (v**0.5 + eps), momentum, 1.0)
            _descend(p, velocity, lr)
        else:
            _descend_scaled(p, g, v, lr, eps)
