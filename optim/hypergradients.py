"""Three ways to differentiate a validation loss by hyperparameters (Berglund 2017, §3.5.2).

A hyperparameter λ is any tensor with `requires_grad=True` that the training loss J(θ, λ) uses.
The losses are functions that read the current tensors. Each method returns one gradient for each
hyperparameter, and leaves the weights θ and every `.grad` as they were.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array
from minigrad.core import ancestors
from minigrad.optim.curvature import (
    Product,
    conjugate_gradients,
    flatten,
    hessian_product,
    unflatten,
)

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
