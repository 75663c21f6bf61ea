"""What all first-order optimisers share: parameter groups, per-parameter state, and the step."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.backend import Array


class Optimizer(mg.Saveable):
    """Updates parameters in place from their `.grad`. A subclass writes `update`.

    `params` is an iterable of tensors, or of dicts that give some `"params"` their own settings.
    `lr_scale` multiplies every group's learning rate; a schedule sets it.
    """

    def __init__(self, params: Iterable[Any], **defaults: Any):
        if isinstance(params, Tensor):
            raise TypeError("an optimiser takes a list of tensors, not one tensor")
        given = list(params)
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        self.param_groups = [_complete(group, defaults) for group in groups]
        self.lr_scale = 1.0
        everything = list(self.parameters())
        if not everything:
            raise ValueError("the optimiser got no parameters")
        if len(set(map(id, everything))) < len(everything):
            raise ValueError("the optimiser got the same parameter twice")
        self.state: list[dict[str, Any]] = [{} for _ in everything]

    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = super()._arguments()
        return args, kwargs | {"params": list(self.parameters())}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_call": self._arguments()}  # `params` was perhaps a generator

    def parameters(self) -> Iterator[Tensor]:
        for group in self.param_groups:
            yield from group["params"]

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def backward(self, loss: Callable[[], Array]) -> Array:
        """Call `loss`, fill in `.grad`, and return the value. Newton and T1-T2 do more here."""
        value = loss()
        value.backward()
        return value

    def step(self) -> None:
        """Update every parameter that has a gradient."""
        states = iter(self.state)
        for group in self.param_groups:
            settings = group | {"lr": float(group["lr"] * self.lr_scale)}
            for parameter, state in zip(group["params"], states, strict=False):
                if parameter.grad is not None:
                    self.update(parameter.edit(), parameter.grad.data, state, settings)

    def update(self, p: Array, g: Array, state: dict[str, Any], settings: dict[str, Any]) -> None:
        """Change the raw array `p` in place, given its gradient `g`, which must stay as it is."""
        raise NotImplementedError

    @staticmethod
    def buffer(state: dict[str, Any], name: str, like: Array) -> Array:
        """The running average of that name for one parameter, as a raw array. It starts at 0."""
        if name not in state:
            state[name] = Tensor(np.zeros_like(like))
        return state[name].data


def _complete(group: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A parameter group with every setting filled in and checked."""
    params = group["params"]
    group = defaults | group | {"params": [params] if isinstance(params, Tensor) else list(params)}
    if not all(isinstance(p, Tensor) and p.is_leaf for p in group["params"]):
        raise TypeError("an optimiser updates leaf tensors, such as a module's parameters()")
    for name in defaults:
        if not np.all(np.asarray(group[name]) >= 0):
            raise ValueError(f"{name} must not be negative, got {group[name]}")
    return group
