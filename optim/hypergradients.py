"""Three ways to differentiate a validation loss by hyperparameters (Berglund 2017, §3.5.2).

Training lowers J(θ, λ) over the weights θ, so the hyperparameters λ reach the validation loss
through θ: dL_valid/dλ = (∇_θ L_valid)ᵀ dθ/dλ (Eq. 3.48). The methods differ in their dθ/dλ:

    T1-T2      −∂(∇_θ J)/∂λ         of the last step alone, per unit of learning rate (Eq. 3.55)
    implicit   −H⁻¹ ∂(∇_θ J)/∂λ     at a minimum of J, whose Hessian is H (Eq. 3.51)
    unrolled   by backpropagation   through every step of training (Eqs. 3.52, 3.53)

No matrix is formed. For a constant vector u, uᵀ ∂(∇_θ J)/∂λ is the gradient by λ of the scalar
⟨∇_θ J, u⟩. `mg.gradients(y, xs)` gives ∂y/∂x for each x, and with `create_graph=True` its results
can be differentiated again. `mg.raw(t)` is a tensor's plain array, and `t.edit()` that for writing.

A hyperparameter is any tensor with `requires_grad=True` that J uses. The losses are functions that
read the current tensors. Each of the three functions returns one gradient for each hyperparameter,
and leaves θ and every `.grad` as they were. The optimiser `T1T2` tunes λ while it trains θ.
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
from minigrad.optim.optimizer import Optimizer, flatten, needs_the_graph, unflatten
from minigrad.optim.second_order import Newton, Product, conjugate_gradients, hessian_product

Loss = Callable[[], Tensor]


def t1t2_hypergradient(
    training_loss: Loss,
    validation_loss: Loss,
    params: Iterable[Tensor],
    hyperparameters: Iterable[Tensor],
) -> list[Tensor]:
    """−(∇_θ L_valid)ᵀ ∂(∇_θ J)/∂λ: the effect of λ through one step, per unit of learning rate.

    It is the implicit hypergradient with the identity in place of the Hessian. A step of gradient
    descent on λ along it is Eq. 3.57.
    """
    weights, hyper = _checked_lists(params, hyperparameters)
    valid_gradient = mg.gradients(validation_loss(), weights)
    training_gradient = mg.gradients(training_loss(), weights, create_graph=True)
    return _one_step_effect(training_gradient, valid_gradient, hyper)


def _one_step_effect(
    training_gradient: Sequence[Tensor],
    valid_gradient: Sequence[Array],
    hyperparameters: Sequence[Tensor],
) -> list[Tensor]:
    """−(∇_θ L_valid)ᵀ ∂(∇_θ J)/∂λ. Each gradient is a list by weight, and ∇_θ J has its graph."""
    effect = -_dot(training_gradient, valid_gradient)
    _check_dependence(effect, hyperparameters)
    return mg.gradients(effect, hyperparameters)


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

    The paper inverts the Hessian H. Here conjugate gradients find u = (H + damping·I)⁻¹ ∇_θ L_valid
    in at most `iterations` products with H. It is a ValueError if they meet negative curvature, or
    do not reach the relative residual `tolerance`.

    Most networks have such curvature unless `damping`, which the paper lacks, is positive.
    """
    _check_solver(damping, iterations, tolerance)
    weights, hyper = _checked_lists(params, hyperparameters)
    validation, training = validation_loss(), training_loss()
    # `flatten` joins all weights' entries into one vector, and `hessian_product` gives v ↦ Hv.
    valid_gradient = flatten(map(mg.raw, mg.gradients(validation, weights, retain_graph=True)))
    hessian = hessian_product(training, weights)
    u = _checked_solve(hessian, valid_gradient, damping, iterations, tolerance)
    training_gradient = mg.gradients(training, weights, create_graph=True)
    # Not in the paper: the first term adds any direct effect of λ on the validation loss.
    return mg.gradients(validation - _dot(training_gradient, unflatten(u, weights)), hyper)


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
    _check_unrolling(steps, snapshots)
    weights, hyper = _checked_lists(params, hyperparameters)
    velocities = [nn.Parameter(mg.zeros(w.shape, w.dtype, w.device)) for w in weights]
    state = weights + velocities  # (θ, v), which is overwritten in place
    # Each entry into `with noise[t]` draws the same random numbers as the first did.
    noise = [mg.random.Replay() for _ in range(steps)]

    def next_state(t: int, differentiable: bool) -> list[Tensor]:
        """(θ, v) after step t, as a function of the present `state` and of λ."""
        with noise[t]:
            gradient = mg.gradients(training_loss(t), weights, create_graph=differentiable)
        new_v = [momentum * v + g for v, g in zip(velocities, gradient, strict=True)]
        return [w - lr * v for w, v in zip(weights, new_v, strict=True)] + new_v

    def take_step(t: int) -> None:
        _assign(state, next_state(t, differentiable=False))

    go_to = _checkpointed(state, take_step, snapshots)  # go_to(t) sets the state before step t
    try:
        go_to(steps - 1)
        take_step(steps - 1)
        grads = mg.gradients(validation_loss(), state + hyper)
        totals = grads[len(state) :]
        for t in reversed(range(steps)):
            # Backpropagate ∂L_valid/∂state through step t, and add that step's part of dL_valid/dλ.
            d_state = grads[: len(state)]
            go_to(t)
            grads = mg.gradients(_dot(next_state(t, differentiable=True), d_state), state + hyper)
            totals = [a + b for a, b in zip(totals, grads[len(state) :], strict=True)]
    finally:
        go_to(0)
    return totals


def _dot(tensors: Sequence[Tensor], constants: Sequence[Array]) -> Tensor:
    """The inner product Σᵢ ⟨tensors[i], constants[i]⟩. No gradient flows into `constants`."""
    pairs = zip(tensors, constants, strict=True)
    first, *others = (t.reshape(-1) @ Tensor(mg.raw(c).reshape(-1)) for t, c in pairs)
    return sum(others, first)


# ---------------------------------------------------------------------------- T1-T2 during training


class T1T2(Optimizer):
    """Trains weights on one set, T1, and hyperparameters on another, T2 (Berglund 2017, Eq. 3.57).

    Use it in place of `optimizer`, which holds the weights of `model` and updates them at every
    step. Once in `every` steps, `hyper_optimizer` also updates its tensors, the hyperparameters,
    along the gradient of `t1t2_hypergradient`, and they are clipped to `bounds`. (Eq. 3.57 is plain
    SGD at every step, with no bounds.) A schedule applies to both optimisers.

    `validation_loss(*batch)` is the loss with no penalty. It runs with `model` in eval mode, on
    `batch_size` random rows of `validation_data`, the tuple of arrays that is T2.

    For hyperparameters that are logarithms, pass `bounds=(-inf, inf)`.

    The method looks one step ahead, and need not converge to the best values. It corrects too much
    regularisation more reliably than too little, and settles on too much noise while the weights'
    learning rate is large. A hyperparameter must act on the loss smoothly; one that gets no
    gradient is an error. Hyperparameters overfit T2 as weights overfit T1, so report results on a
    third set.
    """

    steps: int  # taken so far
    _weights: list[Tensor]  # θ
    _hyper: list[Tensor]  # λ
    # A checkpoint leaves these out: the program that resumes supplies them again.
    _settings = ("_model", "_validation", "_weights", "_hyper")

    def backward(self, loss: Callable[[], Array]) -> Tensor:
        """Call `loss` and set the weights' `.grad`; on a tuning step, the hyperparameters' too."""
        tuning = (self.steps + 1) % self.every == 0
        value = cast(Tensor, loss())
        # One gradient serves both the ordinary step and, through its graph, the hypergradient.
        training_gradient = mg.gradients(value, self._weights, create_graph=tuning)
        for weight, grad in zip(self._weights, training_gradient, strict=True):
            weight.grad = grad.detach()
        if tuning:
            valid_gradient = self._validation_gradient()
            hypergradients = _one_step_effect(training_gradient, valid_gradient, self._hyper)
            for hyperparameter, grad in zip(self._hyper, hypergradients, strict=True):
                hyperparameter.grad = grad
        self._ready = True
        return value

    def step(self) -> None:
        """Update the weights and, on a tuning step, the hyperparameters. Call `backward` first."""
        if not self._ready:
            raise needs_the_graph(self)
        self.steps, self._ready = self.steps + 1, False
        self.optimizer.lr_scale = self.hyper_optimizer.lr_scale = self.lr_scale
        self.optimizer.step()
        if self.steps % self.every == 0:
            self.hyper_optimizer.step()
            for hyperparameter in self._hyper:
                hyperparameter.edit()[...] = np.clip(mg.raw(hyperparameter), *self.bounds)

    def _validation_gradient(self) -> list[Tensor]:
        """∇_θ L_valid on one random batch of T2, with the model's noise switched off meanwhile."""
        modes = [(module, module.training) for module in self._model.modules()]
        self._model.eval()
        try:
            value = self._validation_loss(*self._validation.sample())
            return mg.gradients(cast(Tensor, value), self._weights)
        finally:
            for module, mode in modes:
                module.training = mode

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
        weights, hyper = _checked_lists(optimizer.parameters(), hyper_optimizer.parameters())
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

    def state_dict(self) -> dict[str, Any]:
        weights, hyper = self.optimizer.state_dict(), self.hyper_optimizer.state_dict()
        return {"optimizer": weights, "hyper_optimizer": hyper, "steps": self.steps}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(saved["optimizer"])
        self.hyper_optimizer.load_state_dict(saved["hyper_optimizer"])
        self.steps = saved["steps"]


# ----------------------------------------------------------------- revisiting the steps of training


def _checkpointed(
    state: Sequence[Tensor], take_step: Callable[[int], None], snapshots: int
) -> Callable[[int], None]:
    """Return `go_to(t)`, which gives the tensors `state` the values that they have before step t.

    It restores the latest snapshot at or before t and repeats the steps from there. On the way it
    stores new snapshots, up to `snapshots` besides that of the start.
    """
    saved = [(0, [mg.raw(x).copy() for x in state])]  # a step's number, and the state before it

    def go_to(target: int) -> None:
        while saved[-1][0] > target:
            saved.pop()
        now = saved[-1][0]
        _assign(state, saved[-1][1])
        while now < target:
            middle = (
                target + 1 - _steps_after_snapshot(target + 1 - now, snapshots + 1 - len(saved))
            )
            for t in range(now, middle):
                take_step(t)
            if (now := middle) < target:
                saved.append((now, [mg.raw(x).copy() for x in state]))

    return go_to


def _steps_after_snapshot(steps: int, snapshots: int) -> int:
    """How many of `steps` steps should come after the next snapshot (binomial checkpointing).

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
    """Overwrite each tensor's entries in place, outside any graph."""
    for tensor, value in zip(tensors, values, strict=True):
        tensor.edit()[...] = mg.raw(value)


# ------------------------------------------------------------------------------------------- checks


def _checked_solve(
    hessian: Product, b: Array, damping: float, iterations: int, tolerance: float
) -> Array:
    """Return (H + damping·I)⁻¹ b. Raise at negative curvature, or if the solver falls short."""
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


def _checked_lists(
    params: Iterable[Tensor], hyperparameters: Iterable[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the trainable weights and the hyperparameters as two lists, which must be disjoint."""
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


def _check_dependence(effect: Tensor, hyperparameters: Sequence[Tensor]) -> None:
    """Raise if a hyperparameter is not in the graph of `effect`: its gradient would always be 0."""
    reached = set(ancestors(effect.node)) if effect.node else set()
    if lost := [at for at, h in enumerate(hyperparameters) if h.node not in reached]:
        raise ValueError(
            f"hyperparameter {lost[0]} gets no gradient, so T1-T2 cannot tune it: the training "
            "loss's slope must depend on that very tensor, and smoothly, not through .item(), "
            ".detach() or a comparison. Tune a dropout rate or a learning rate by optim.search"
        )


def _check_solver(damping: float, iterations: int, tolerance: float) -> None:
    if not (damping >= 0 and iterations >= 1 and 0 <= tolerance < 1):
        raise ValueError(
            "need damping ≥ 0, iterations ≥ 1 and a tolerance in [0, 1), "
            f"got {damping}, {iterations} and {tolerance}"
        )


def _check_unrolling(steps: int, snapshots: int) -> None:
    if steps < 1 or snapshots < 0:
        raise ValueError(f"need steps ≥ 1 and snapshots ≥ 0, got {steps} and {snapshots}")
