"""Stochastic gradient descent and its adaptive relatives (Berglund 2017, §3.3).

    SGD       θ ← θ − lr·g                   (Eq. 3.37)
    Adam      θ ← θ − lr·m̂ / (√v̂ + eps)      m̂, v̂: running means of g and g², corrected for bias
    RMSprop   θ ← θ − lr·g / (√v + eps)      v: a running mean of g²

Only plain SGD is an equation of the dissertation. The rest, and all arguments, follow PyTorch.

`Optimizer.step` calls `update(p, g, state, settings)` once for each parameter. p is the array of θ,
which is changed in place, and g is the gradient of the batch's loss, of the same shape. `state` is
a dict that the parameter keeps between steps, whose "step" counts updates from 1. `settings` has
the constructor's arguments. `self.buffer(state, name, p)` is an array in `state`, shaped like p,
that starts at 0. The last four functions of the file do the arithmetic.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.arrays.devices import in_one_pass
from minigrad.optim.optimizer import Optimizer


class SGD(Optimizer):
    """Gradient descent, θ ← θ − lr·g (Berglund 2017, Eq. 3.37), with optional momentum.

    With momentum, a velocity v ← momentum·v + (1 − dampening)·g takes the place of g. The first
    step sets v = g. Nesterov's form steps along g + momentum·v instead. `weight_decay` adds that
    multiple of θ to g.
    """

    def update(self, p: Array, g: Array, state: dict[str, Any], settings: dict[str, Any]) -> None:
        g, momentum = _with_decay(g, p, settings), settings["momentum"]
        if momentum:
            undamped = 1 - settings["dampening"] if "momentum_buffer" in state else 1.0
            velocity = self.buffer(state, "momentum_buffer", p)
            _blend(velocity, g, momentum, undamped)  # v ← momentum·v + (1 − dampening)·g
            g = g + momentum * velocity if settings["nesterov"] else velocity
        _descend(p, g, settings["lr"])  # θ ← θ − lr·g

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


class Adam(Optimizer):
    """θ ← θ − lr·m̂ / (√v̂ + eps), from running means m of g and v of g² (Kingma and Ba 2015).

    Both means start at 0, so step t corrects their bias: m̂ = m / (1 − β₁ᵗ) and v̂ = v / (1 − β₂ᵗ),
    with (β₁, β₂) = `betas`. `amsgrad` uses each entry's largest v so far. `weight_decay` adds that
    multiple of θ to g.
    """

    fixed = Optimizer.fixed | {"decoupled_weight_decay": False}  # for PyTorch's state dicts

    def update(self, p: Array, g: Array, state: dict[str, Any], settings: dict[str, Any]) -> None:
        g, (beta1, beta2) = _with_decay(g, p, settings), settings["betas"]
        m, v = self.buffer(state, "exp_avg", p), self.buffer(state, "exp_avg_sq", p)
        _blend(m, g, beta1, 1 - beta1)  # m ← β₁·m + (1 − β₁)·g
        _blend(v, g * g, beta2, 1 - beta2)  # v ← β₂·v + (1 − β₂)·g²
        if settings["amsgrad"]:
            largest = self.buffer(state, "max_exp_avg_sq", p)
            v = largest[...] = np.maximum(largest, v)
        # With c = √(1 − β₂ᵗ), lr·m̂ / (√v̂ + eps) = (lr·c / (1 − β₁ᵗ))·m / (√v + eps·c). So the
        # bias corrections change two numbers, and no array has to be rescaled.
        correction = (1 - beta2 ** state["step"]) ** 0.5
        step_size = settings["lr"] * correction / (1 - beta1 ** state["step"])
        _descend_scaled(p, m, v, step_size, settings["eps"] * correction)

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


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019).

    θ ← (1 − lr·weight_decay)·θ comes before Adam's step, so the decay never enters m or v.
    """

    fixed = Optimizer.fixed | {"decoupled_weight_decay": True}

    def update(self, p: Array, g: Array, state: dict[str, Any], settings: dict[str, Any]) -> None:
        p *= 1 - settings["lr"] * settings["weight_decay"]
        super().update(p, g, state, settings | {"weight_decay": 0})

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


class RMSprop(Optimizer):
    """θ ← θ − lr·g / (√v + eps), with the running mean v ← alpha·v + (1 − alpha)·g².

    `centered` subtracts the square of g's running mean from v, which makes it a variance. With
    `momentum`, a velocity accumulates g / (√v + eps) and the step follows that. `weight_decay` adds
    that multiple of θ to g.
    """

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


def _with_decay(g: Array, p: Array, settings: dict[str, Any]) -> Array:
    """g + weight_decay·θ: the gradient once the L2 penalty ½·weight_decay·|θ|² is in the loss."""
    return g + settings["weight_decay"] * p if settings["weight_decay"] else g


@in_one_pass  # on a GPU, runs the function as one kernel; on a CPU, changes nothing
def _blend(old: Array, new: Array, keep: float, take: float) -> None:
    """old ← keep·old + take·new, in place."""
    old *= keep
    old += take * new


@in_one_pass
def _descend(p: Array, direction: Array, lr: float) -> None:
    """θ ← θ − lr·direction, in place."""
    p -= lr * direction


@in_one_pass
def _descend_scaled(p: Array, direction: Array, squares: Array, lr: float, eps: float) -> None:
    """θ ← θ − lr·direction / (√squares + eps), in place."""
    p -= lr * direction / (squares**0.5 + eps)
