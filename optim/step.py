"""One step of training: clear the gradients, backpropagate the loss, update the parameters.

With plain SGD the step is θ ← θ − lr·∇L(batch) (Berglund 2017, §3.3, Eq. 3.37). The update rules
are in first_order.py and second_order.py, and loop/training.py repeats the step over the data.
"""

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
# The dict in which the running `train_step` collects what `sum_parts` reports. Each thread has its
# own, and outside a step it is None.
_parts: ContextVar[dict[str, Tensor] | None] = ContextVar("parts", default=None)


def train_step(
    loss: Callable[..., Array],
    optimizer: Optimizer,
    batch: Sequence[object] = (),
    before_step: Hook | None = None,
    after_step: Hook | None = None,
) -> dict[str, Tensor]:
    """Take one step of `optimizer` that lowers the scalar `loss(*batch)`.

    `before_step()` runs once the gradients are in `.grad`, and may clip them. `after_step()` runs
    after the update, and may constrain the weights.

    Returns detached scalar tensors by name: the "loss" before the update, and any parts of it that
    the loss function named with `sum_parts`.
    """
    optimizer.zero_grad()
    parts: dict[str, Tensor] = {}
    outer = _parts.set(parts)
    try:
        # For a first-order optimiser this is `loss(*batch).backward()`, which sets each `.grad`. It
        # takes a function because Newton's method evaluates the loss again after its update.
        value = optimizer.backward(lambda: loss(*batch))
    finally:
        _parts.reset(outer)
    if before_step is not None:
        before_step()
    optimizer.step()  # changes the parameters in place, from their `.grad`
    if after_step is not None:
        after_step()
    return {"loss": value.detach(), **parts}


def sum_parts(**parts: Tensor) -> Tensor:
    """Add up the named terms of a loss, as in `sum_parts(supervised=a, denoising=b)`.

    Inside `train_step` each term is also reported under its name, so `train`'s history shows it.
    """
    if not parts or {"loss", "epoch"} & set(parts):
        raise ValueError(f'a loss needs parts with names other than "loss" and "epoch": {[*parts]}')
    if (reported := _parts.get()) is not None:
        reported.update({name: part.detach() for name, part in parts.items()})
    first, *others = parts.values()
    return sum(others, first)


def replayed(
    step: Callable[Parameters, Result], jit: bool | None
) -> "Jitted[Parameters, Result] | None":
    """Wrap a step in `mg.jit`, which records its array operations and replays them, for speed.

    `jit=False` returns None, and `jit=True` replays any step that can be. With `jit=None`, a step
    is replayed only if all of its code is the library's own. No analysis of Python finds all the
    state that a function reads, so a user's loss, override or hook is replayed only on request.
    """
    if jit is not None and not jit:
        return None
    jitted = mg.jit(step, strict=False)
    jitted.library_only = jit is None
    return jitted
