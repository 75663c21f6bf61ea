"""One step of training. All of its array work is here; `train` is the loop around it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, ParamSpec, TypeAlias, TypeVar

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import Array
from minigrad.optim.optimizer import Optimizer

if TYPE_CHECKING:
    from minigrad.replay.jit import Jitted

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Hook: TypeAlias = Callable[[], object]
_parts: ContextVar[dict[str, Tensor] | None] = ContextVar("parts", default=None)


def train_step(
    loss: Callable[..., Array],
    optimizer: Optimizer,
    batch: Sequence[object] = (),
    before_step: Hook | None = None,
    after_step: Hook | None = None,
) -> dict[str, Tensor]:
    """One update that lowers `loss(*batch)`. Returns the "loss" before it, and any `sum_parts`."""
    optimizer.zero_grad()
    parts: dict[str, Tensor] = {}
    outer = _parts.set(parts)
    try:
        value = optimizer.backward(lambda: loss(*batch))
    finally:
        _parts.reset(outer)
    if before_step is not None:
        before_step()
    optimizer.step()
    if after_step is not None:
        after_step()
    return {"loss": value.detach(), **parts}


def sum_parts(**parts: Tensor) -> Tensor:
    """The sum of a loss's parts. In training, the history also gets each under its name."""
    if not parts or {"loss", "epoch"} & set(parts):
        raise ValueError(f'a loss needs parts with names other than "loss" and "epoch": {[*parts]}')
    if (seen := _parts.get()) is not None:
        seen.update({name: part.detach() for name, part in parts.items()})
    first, *others = parts.values()
    return sum(others, first)


def replayed(
    step: Callable[Parameters, Result], jit: bool | None
) -> "Jitted[Parameters, Result] | None":
    """`step` under `mg.jit`, or None if `jit` is False. If it is None, only our code replays.

    No analysis of Python is complete, so a user's loss, override or hook is replayed on request.
    """
    if jit is not None and not jit:
        return None
    jitted = mg.jit(step, strict=False)
    jitted.library_only = jit is None
    return jitted
