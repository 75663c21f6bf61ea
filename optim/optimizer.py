"""The base class of all optimisers: parameter groups, per-parameter state, and state dicts.

The update rules themselves are in first_order.py and second_order.py.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar, cast

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array, devices
from minigrad.arrays.numerics import flushed
from minigrad.core.sums import widened

# PyTorch's switches that choose an implementation. They change no result, so loading ignores them.
_IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable")
Kind = TypeVar("Kind", bound=Array)


class Optimizer(mg.Saveable):
    """Updates parameters in place from their `.grad`. A subclass writes `update`.

    `params` is an iterable of tensors, or of dicts that give some `"params"` their own settings.
    `lr_scale` multiplies every group's learning rate; a schedule sets it.

    A parameter with no gradient is skipped. Every 64 steps, float32 running averages under 5·10⁻²⁹
    are set to 0, before those of dead units turn subnormal and slow.

    In float16, g² and `eps` underflow to 0 and a small step is lost to rounding. So such a
    parameter is updated through a float32 master copy, with float32 running averages
    (Micikevicius et al. 2018).
    """

    # PyTorch's switches that this class lacks, each with the value that matches its behaviour.
    fixed: ClassVar[dict[str, bool]] = {"maximize": False}

    def __init__(self, params: Iterable[Any], **defaults: Any):
        if isinstance(params, Tensor):
            raise TypeError("an optimiser takes a list of tensors, not one tensor")
        given = list(params)
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        self.defaults, self.lr_scale = defaults, 1.0
        self.param_groups: list[dict[str, Any]] = []
        self.state: list[dict[str, Any]] = []  # one for each parameter, in order
        for group in groups:
            self.add_param_group(group)
        if not self.state:
            raise ValueError("the optimiser got no parameters")

    def add_param_group(self, group: dict[str, Any]) -> None:
        """Add the parameters `group["params"]`. The group's other keys override the defaults."""
        group = self._complete(group)
        everything = [*self.parameters(), *group["params"]]
        if len(set(map(id, everything))) < len(everything):
            raise ValueError("the optimiser got the same parameter twice")
        self.param_groups.append(group)
        self.state += [{} for _ in group["params"]]

    def _complete(self, group: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of a parameter group, with defaults filled in and settings checked."""
        params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        if not all(isinstance(p, Tensor) and p.is_leaf for p in params):
            raise TypeError("an optimiser updates leaf tensors, such as a module's parameters()")
        group = self.defaults | group | {"params": params}
        self._refuse_switches(group, self.fixed)
        for name in self.defaults:
            value = np.asarray(group[name])
            if value.dtype.kind not in "biuf" or not np.isfinite(value).all():
                raise ValueError(f"{name} must be a finite number, got {group[name]!r}")
            if (value < 0).any():
                raise ValueError(f"{name} must not be negative, got {group[name]}")
        return group

    def _refuse_switches(self, group: Mapping[str, Any], names: Iterable[str]) -> None:
        """Raise if `group` sets one of PyTorch's switches `names` to a behaviour that we lack."""
        for name in names:
            ours = self.fixed.get(name, False)
            if name not in self.defaults and group.get(name, ours) != ours:
                raise ValueError(f"{type(self).__name__} cannot run with {name}={group[name]}")

    def parameters(self) -> Iterator[Tensor]:
        """Yield the parameters of every group, in order."""
        for group in self.param_groups:
            yield from group["params"]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each `.grad` to None, so that `step` skips its parameter until it gets a new one.

        With `set_to_none=False` an existing gradient becomes zeros, and `step` still updates.
        """
        for parameter in self.parameters():
            dropped = set_to_none or parameter.grad is None
            parameter.grad = None if dropped else Tensor(np.zeros_like(mg.raw(parameter)))

    def backward(self, loss: Callable[[], Array]) -> Tensor:
        """Call `loss`, backpropagate its value into each `.grad`, and return the value.

        `Newton` and `T1T2` override this, because they need the loss's graph too.
        """
        value = loss()
        if not isinstance(value, Tensor):
            raise TypeError(f"the loss must be computed from the parameters, but is {value!r:.40}")
        value.backward()
        return value

    def step(self) -> None:
        """Update every parameter that has a gradient."""
        states = iter(self.state)
        for group in self.param_groups:
            lr = group["lr"] * self.lr_scale  # a NumPy float64 would widen every product
            settings = group | {"lr": lr.item() if hasattr(lr, "item") else lr}
            for parameter, state in zip(group["params"], states, strict=False):
                if parameter.grad is not None:
                    g = mg.raw(gradient_of(parameter))
                    state["step"] = state.get("step", 0) + 1
                    p = parameter.edit()
                    update = self._update_float16 if p.dtype.itemsize == 2 else self.update
                    update(p, g, state, settings)

    def _update_float16(
        self, p: Array, g: Array, state: dict[str, Any], settings: dict[str, Any]
    ) -> None:
        """Apply `update` to the float32 master copy of `p`, and round the result into `p`."""
        current = widened(p)
        master = self.buffer(state, "master_copy", current)
        # An entry that was set since the last step, by a constraint say, starts from its new value.
        master[...] = np.where(master.astype(p.dtype) == p, master, current)
        self.update(master, widened(g), state, settings)
        p[...] = master

    def update(self, p: Array, g: Array, state: dict[str, Any], settings: dict[str, Any]) -> None:
        """Change the parameter's raw array `p` in place. Its gradient `g` must not be changed.

        `state` is this parameter's own dict, whose "step" counts the updates from 1. `settings` are
        those of its group, with "lr" already multiplied by `lr_scale`.
        """
        raise NotImplementedError

    @staticmethod
    def buffer(state: dict[str, Any], name: str, like: Array) -> Array:
        """Return the running average `state[name]` as a raw array, to be updated in place.

        It starts as zeros, and has the shape, dtype and device of `like`.
        """
        if name not in state:
            state[name] = Tensor(np.zeros_like(like))
        values = devices.asarray(mg.raw(state[name]), devices.device_of(like), like.dtype)
        state[name].data = Tensor(values)  # it follows a parameter that has moved
        if state.get("step", 0) % 64 == 63:
            values[...] = flushed(values)  # or a dead unit's averages decay into subnormals
        return values

    def state_dict(self) -> dict[str, Any]:
        """The settings and NumPy copies of the running averages, laid out as in PyTorch."""
        places = iter(range(len(self.state)))
        return {
            "state": {
                place: {k: v.numpy() if isinstance(v, Tensor) else v for k, v in state.items()}
                for place, state in enumerate(self.state)
                if state
            },
            "param_groups": [
                self.fixed | group | {"params": [next(places) for _ in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`, ours or PyTorch's. If it does not fit, nothing changes."""
        own, given = (
            [len(g["params"]) for g in s] for s in (self.param_groups, saved["param_groups"])
        )
        if own != given:
            raise ValueError(f"the groups hold {own} parameters, but the saved ones hold {given}")
        groups = []
        for group, settings in zip(self.param_groups, saved["param_groups"], strict=True):
            if missing := sorted(set(self.defaults) - set(settings)):
                raise ValueError(f"the state is another optimiser's: it lacks {missing}")
            switches = {name for name, value in settings.items() if isinstance(value, bool)}
            self._refuse_switches(settings, sorted(switches - {*group, *_IMPLEMENTATIONS}))
            groups.append(self._complete(group | {name: settings[name] for name in self.defaults}))
        self.state = [
            _loaded(saved["state"].get(place, {}), parameter)
            for place, parameter in enumerate(self.parameters())
        ]
        self.param_groups = groups


def gradient_of(parameter: Tensor) -> Tensor:
    """Return `parameter.grad` as a tensor, even if a user has set it to a plain array."""
    grad = parameter.grad
    if not isinstance(grad, Tensor):
        grad = parameter.grad = mg.tensor(mg.raw(grad), parameter.dtype, parameter.device)
    if grad.shape != parameter.shape:
        raise ValueError(f"a parameter of shape {parameter.shape} has a .grad of {grad.shape}")
    return grad


def _loaded(saved: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Copy one parameter's saved state to the parameter's device, in float32 or wider."""
    state: dict[str, Any] = {}
    dtype = np.promote_types(parameter.dtype, np.float32)
    for name, value in saved.items():
        if name == "step":
            state[name] = int(value)
        elif value is not None:
            state[name] = mg.tensor(value, dtype, parameter.device)
            if state[name].shape not in (parameter.shape, ()):
                raise ValueError(f"{name} has shape {state[name].shape}, not {parameter.shape}")
    return state


def needs_the_graph(optimizer: Optimizer) -> RuntimeError:
    """The error for a `step` that was not preceded by the optimiser's own `backward`."""
    return RuntimeError(
        f"{type(optimizer).__name__} needs the loss's graph: before step(), call "
        "optimizer.backward(lambda: loss(...)) in place of loss(...).backward()"
    )


def flatten(arrays: Iterable[Kind]) -> Kind:
    """Join the entries of several arrays or tensors into one vector."""
    return cast(Kind, devices.concatenate([array.reshape(-1) for array in arrays]))


def unflatten(vector: Array, like: Sequence[Array]) -> list[Array]:
    """The inverse of `flatten`: views of `vector` with the shapes of `like`."""
    parts, start = [], 0
    for array in like:
        parts.append(vector[start : start + array.size].reshape(array.shape))
        start += array.size
    return parts
