"""T1-T2: tuning hyperparameters during a single run of training."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array
from minigrad.optim.batches import Shuffler
from minigrad.optim.hypergradients import one_step_effect, split_roles
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.second_order import Newton, needs_the_graph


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
