"""Three ways to differentiate a validation loss by hyperparameters (Berglund 2017, §3.5.2).

A hyperparameter λ is any tensor with `requires_grad=True` that the training loss J(θ, λ) uses.
The losses are functions that read the current tensors. Each method returns one gradient for each
hyperparameter, and leaves the weights θ and every `.grad` as they were.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array
from minigrad.core import ancestors
from minigrad.optim.loop.batches import Shuffler
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.second_order import (
    Newton,
    Product,
    conjugate_gradients,
    flatten,
    hessian_product,
    needs_the_graph,
    unflatten,
)

# ----------------------------------------------------------------------------------- hypergradients


Loss = Callable[[], Tensor]


def split_roles(
    params: Iterable[Tensor], hyperparameters: Iterable[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The trainable weights and the hyperparameters as lists, checked."""
    if isinstance(params, Tensor) or isinstance(hyperparameters, Tensor):
        raise TypeError("pass weights and hyperparameters as lists of tensors, not as one tensor")
    weights, hyper = [p for p in params if p.requires_grad], list(hyperparameters)
    if not (weights and hyper and all(isinstance(h, Tensor) and h.requires_grad for h in hyper)):
        raise ValueError("need weights and hyperparameters, all tensors with requires_grad=True")
    if set(map(id, weights)) & set(map(id, hyper)):
        raise ValueError(
            "a hyperparameter is also among the weights: make it with "
            "minigrad.tensor(..., requires_grad=True), not nn.Parameter"
        )
    return weights, hyper


def _inner(tensors: Sequence[Tensor], constants: Sequence[Array]) -> Tensor:
    """Σ ⟨tensor, constant⟩."""
    pairs = zip(tensors, constants, strict=True)
    first, *others = (t.reshape(-1) @ Tensor(mg.raw(c).reshape(-1)) for t, c in pairs)
    return sum(others, first)


def one_step_effect(
    slopes: Sequence[Tensor], direction: Sequence[Array], hyperparameters: Sequence[Tensor]
) -> list[Tensor]:
    """−directionᵀ ∂(∇_θ J)/∂λ, given the `slopes` ∇_θ J with their graph."""
    effect = -_inner(slopes, direction)
    reached = set(ancestors(effect.node)) if effect.node else set()
    if lost := [at for at, h in enumerate(hyperparameters) if h.node not in reached]:
        raise ValueError(
            f"hyperparameter {lost[0]} gets no gradient, so T1-T2 cannot tune it: the training "
            "loss's slope must depend on that very tensor, and smoothly, not through .item(), "
            ".detach() or a comparison. Tune a dropout rate or a learning rate by optim.search"
        )
    return mg.gradients(effect, hyperparameters)


def t1t2_hypergradient(
    training_loss: Loss,
    validation_loss: Loss,
    params: Iterable[Tensor],
    hyperparameters: Iterable[Tensor],
) -> list[Tensor]:
    """−(∇_θ L_valid)ᵀ ∂(∇_θ J)/∂λ (Eq. 3.57): the effect of one step, per unit of learning rate.

    It is the implicit hypergradient with the identity in place of the Hessian.
    """
    weights, hyper = split_roles(params, hyperparameters)
    direction = mg.gradients(validation_loss(), weights)
    slopes = mg.gradients(training_loss(), weights, create_graph=True)
    return one_step_effect(slopes, direction, hyper)


def implicit_hypergradient(
    training_loss: Loss,
    validation_loss: Loss,
    params: Iterable[Tensor],
    hyperparameters: Iterable[Tensor],
    *,
    damping: float = 0.0,
    iterations: int = 100,
    tolerance: float = 1e-6,
) -> list[Tensor]:
    """−(∇_θ L_valid)ᵀ (H + damping·I)⁻¹ ∂(∇_θ J)/∂λ (Eq. 3.51), for weights at a minimum of J.

    Conjugate gradients solve for the row vector, in at most `iterations` products with the Hessian
    H. It is a ValueError if they meet negative curvature, or do not reach `tolerance`.

    Most networks have such curvature unless `damping` is positive.
    """
    if not (damping >= 0 and iterations >= 1 and 0 <= tolerance < 1):
        raise ValueError(
            "need damping ≥ 0, iterations ≥ 1 and a tolerance in [0, 1), "
            f"got {damping}, {iterations} and {tolerance}"
        )
    weights, hyper = split_roles(params, hyperparameters)
    validation, training = validation_loss(), training_loss()
    direction = flatten(map(mg.raw, mg.gradients(validation, weights, retain_graph=True)))
    row = _solve(hessian_product(training, weights), direction, damping, iterations, tolerance)
    slopes = mg.gradients(training, weights, create_graph=True)
    # The first term adds any direct effect of λ on the validation loss.
    return mg.gradients(validation - _inner(slopes, unflatten(row, weights)), hyper)


def _solve(hessian: Product, b: Array, damping: float, iterations: int, tolerance: float) -> Array:
    """(H + damping·I)⁻¹ b, or an error."""
    scale = float(abs(b).max()) or 1.0  # the squares of b itself could overflow, or be 0
    b = b / scale
    x, convex = conjugate_gradients(hessian, b, damping, iterations, tolerance)
    if not convex:
        raise ValueError(
            "the training loss has negative or no curvature at these weights, so they are not at "
            "a strict minimum: train for longer, or raise damping"
        )
    # The residual is computed anew: rounding can leave the solver's own far too small.
    residual = float(np.linalg.norm(hessian(x) + damping * x - b)) / max(float(b @ b) ** 0.5, 1)
    if not residual <= tolerance + np.finfo(b.dtype).eps ** 0.5:
        raise ValueError(
            f"the solver has not converged in {iterations} iterations: its relative residual is "
            f"{residual:.2g}, over the tolerance {tolerance:g}. Raise iterations or damping, or "
            "use float64"
        )
    return x * scale


def unrolled_hypergradient(
    training_loss: Callable[[int], Tensor],
    validation_loss: Loss,
    params: Iterable[Tensor],
    hyperparameters: Iterable[Tensor],
    *,
    steps: int,
    lr: float | Tensor,
    momentum: float | Tensor = 0.0,
    snapshots: int = 20,
) -> list[Tensor]:
    """The exact derivative of the validation loss after `steps` steps of SGD (Eq. 3.52).

    Step t does v ← momentum·v + ∇_θ training_loss(t) and θ ← θ − lr·v, from the present weights.
    `lr` and `momentum` may be hyperparameters themselves. `training_loss(t)` must choose its batch
    from t or with minigrad's random numbers, since it is called more than once for each t.

    The chain rule needs the steps last to first. Only `snapshots` copies of θ and v are kept, and
    one step's graph; the steps in between are run again, with the noise that they first had.

    With 20 snapshots a step runs about three times for up to 2,024 steps, and four for up to
    12,650; batch normalisation's running averages see each repeat. The terms that Eq. 3.53 drops as
    O(η²) are included.
    """
    if steps < 1 or snapshots < 0:
        raise ValueError(f"need steps ≥ 1 and snapshots ≥ 0, got {steps} and {snapshots}")
    weights, hyper = split_roles(params, hyperparameters)
    velocities = [nn.Parameter(mg.zeros(w.shape, w.dtype, w.device)) for w in weights]
    state, noise = weights + velocities, [mg.random.Replay() for _ in range(steps)]

    def next_state(t: int, differentiable: bool) -> list[Tensor]:
        with noise[t]:
            slopes = mg.gradients(training_loss(t), weights, create_graph=differentiable)
        moved = [momentum * v + g for v, g in zip(velocities, slopes, strict=True)]
        return [w - lr * v for w, v in zip(weights, moved, strict=True)] + moved

    def advance(first: int, last: int) -> None:
        for t in range(first, last):
            _assign(state, next_state(t, differentiable=False))

    saved = [(0, [mg.raw(x).copy() for x in state])]  # a step's number, and the state before it

    def rewind(target: int) -> None:
        """Reach the state before step `target` from the last snapshot, leaving more on the way."""
        while saved[-1][0] > target:
            saved.pop()
        now = saved[-1][0]
        _assign(state, saved[-1][1])
        while now < target:
            middle = target + 1 - _late_steps(target + 1 - now, snapshots + 1 - len(saved))
            advance(now, middle)
            if (now := middle) < target:
                saved.append((now, [mg.raw(x).copy() for x in state]))

    try:
        rewind(steps - 1)
        advance(steps - 1, steps)
        found = mg.gradients(validation_loss(), state + hyper)
        totals = found[len(state) :]
        for t in reversed(range(steps)):
            rewind(t)
            effect = _inner(next_state(t, differentiable=True), found[: len(state)])
            found = mg.gradients(effect, state + hyper)
            totals = [a + b for a, b in zip(totals, found[len(state) :], strict=True)]
    finally:
        _assign(state, saved[0][1])
    return totals


def _late_steps(steps: int, snapshots: int) -> int:
    """How many of the steps to put after the next snapshot (binomial checkpointing).

    With s snapshots, C(s + 1 + r, r) steps can be reversed while none is repeated over r times.
    Of those, C(s + r, r) come after the first snapshot, with one snapshot fewer to use.
    """
    if not snapshots:
        return 1
    repeats = 1
    while math.comb(snapshots + 1 + repeats, repeats) < steps:
        repeats += 1
    return min(steps - 1, math.comb(snapshots + repeats, repeats))


def _assign(tensors: Sequence[Tensor], values: Sequence[Array]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.edit()[...] = mg.raw(value)


# --------------------------------------------------------------------------------------------- t1t2
# T1-T2: tuning hyperparameters during a single run of training.


class T1T2(Optimizer):
    """Trains weights on one set, T1, and hyperparameters on another (Berglund 2017, Eq. 3.57).

    It stands in for `optimizer`, which holds the weights of `model`. Once in `every` steps it also
    gives `hyper_optimizer` the hypergradient of `t1t2_hypergradient`, and then keeps that
    optimiser's tensors within `bounds`. A schedule applies to both optimisers.

    `validation_loss(*batch)` is the loss with no penalty. It runs with `model` in eval mode, on
    `batch_size` random rows of `validation_data`, the tuple of arrays that is T2.

    For hyperparameters that are logarithms, pass `bounds=(-inf, inf)`.

    It looks one step ahead, and need not converge to the best values. It corrects too much
    regularisation more reliably than too little, and settles on too much noise while the weights'
    rate is large. A hyperparameter must act on the loss smoothly; one that gets no gradient is an
    error. They overfit T2 as weights overfit T1, so report results on a third set.
    """

    _settings = ("_model", "_validation", "_weights", "_hyper")

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        hyper_optimizer: Optimizer,
        validation_loss: Callable[..., Array],
        validation_data: Sequence[Any],
        *,
        every: int = 10,
        batch_size: int = 100,
        bounds: tuple[float, float] = (0.0, math.inf),
    ):
        if every < 1 or batch_size < 1:
            raise ValueError(f"need every ≥ 1 and batch_size ≥ 1, got {every} and {batch_size}")
        if isinstance(optimizer, Newton) or isinstance(hyper_optimizer, Newton):
            raise TypeError("T1T2 takes first-order optimisers, such as SGD or Adam")
        weights, hyper = split_roles(optimizer.parameters(), hyper_optimizer.parameters())
        if not all(((bounds[0] <= h) & (h <= bounds[1])).all() for h in hyper):
            raise ValueError(
                f"a hyperparameter starts outside the bounds {bounds}: "
                "for logarithms, pass bounds=(-math.inf, math.inf)"
            )
        super().__init__(weights + hyper)
        self.optimizer, self.hyper_optimizer = optimizer, hyper_optimizer
        self.every, self.bounds, self.steps = every, bounds, 0
        self._model, self._validation_loss = model, validation_loss
        self._validation = Shuffler(validation_data, batch_size, weights[0])
        self._weights, self._hyper, self._ready = weights, hyper, False

    def backward(self, loss: Callable[[], Array]) -> Tensor:
        """Call `loss` and set the weights' `.grad`; on a tuning step, the hyperparameters' too."""
        tuning = (self.steps + 1) % self.every == 0
        value = cast(Tensor, loss())
        # One gradient serves both the ordinary step and, through its graph, the hypergradient.
        slopes = mg.gradients(value, self._weights, create_graph=tuning)
        for weight, slope in zip(self._weights, slopes, strict=True):
            weight.grad = slope.detach()
        if tuning:
            found = one_step_effect(slopes, self._validation_gradient(), self._hyper)
            for hyperparameter, grad in zip(self._hyper, found, strict=True):
                hyperparameter.grad = grad
        self._ready = True
        return value

    def _validation_gradient(self) -> list[Tensor]:
        modes = [(module, module.training) for module in self._model.modules()]
        self._model.eval()
        try:
            value = self._validation_loss(*self._validation.sample())
            return mg.gradients(cast(Tensor, value), self._weights)
        finally:
            for module, mode in modes:
                module.training = mode

    def step(self) -> None:
        if not self._ready:
            raise needs_the_graph(self)
        self.steps, self._ready = self.steps + 1, False
        self.optimizer.lr_scale = self.hyper_optimizer.lr_scale = self.lr_scale
        self.optimizer.step()
        if self.steps % self.every == 0:
            self.hyper_optimizer.step()
            for hyperparameter in self._hyper:
                hyperparameter.edit()[...] = np.clip(mg.raw(hyperparameter), *self.bounds)

    def state_dict(self) -> dict[str, Any]:
        weights, hyper = self.optimizer.state_dict(), self.hyper_optimizer.state_dict()
        return {"optimizer": weights, "hyper_optimizer": hyper, "steps": self.steps}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(saved["optimizer"])
        self.hyper_optimizer.load_state_dict(saved["hyper_optimizer"])
        self.steps = saved["steps"]
