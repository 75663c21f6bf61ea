"""How `train` takes each step: plainly or replayed, and leaving no more than can be seen.

This is for speed alone. A *whole* step leaves its gradients in `.grad` and gives its loss. If no
code of a user's runs between the steps, then most need not be whole, and a replay need not check
that the state is as it was.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from minigrad import Tensor
from minigrad.guards.custom import is_ours
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.step import replayed

Losses: TypeAlias = dict[str, Tensor]

_WORTH_RECORDING = 50  # steps of one kind, in all epochs
_FEW_STEPS = 8  # in an epoch, below which a second kind of step does not repay its recording
_LOSS_INTERVAL = 32  # steps, if not every loss is wanted


class Stepper:
    """Calls `step(whole, *batch)`. `between` has what else runs between steps, or None for each."""

    def __init__(
        self,
        step: Callable[..., Losses],
        optimizer: Optimizer,
        epochs: int,
        jit: bool | None,
        every_loss: bool,
        between: Iterable[object],
    ):
        self.plain, self.replayed = step, replayed(step, jit)
        self.optimizer, self.epochs, self.every_loss = optimizer, epochs, every_loss
        self.unobserved = all(code is None or is_ours(code) for code in between)
        self.steady = self.unobserved and jit is None  # so only our steps change the state

    def expect_schedule(self) -> None:
        """The optimiser's `lr_scale` will change between steps."""
        if self.replayed is not None:
            self.replayed.expect_changes(self.optimizer, "lr_scale")

    def expect_any_change(self) -> None:
        """Any setting may change between steps."""
        self.steady = False

    def start_epoch(self, n_steps: int) -> None:
        self.n_steps, self.last_was_replayed = n_steps, False
        self.reported = range(n_steps - 1, -1, -1 if self.every_loss else -_LOSS_INTERVAL)
        if not self.unobserved or n_steps < _FEW_STEPS:
            self.whole = range(n_steps)
        else:
            self.whole = self.reported[:1] if self.every_loss else self.reported

    def take(self, number: int, batch: Sequence[object]) -> Losses:
        """Take the epoch's step of this number. Returns its losses, if the history wants them."""
        whole = number in self.whole
        if not whole and (number == 0 or number - 1 in self.whole):
            self.optimizer.zero_grad()  # so that one recording serves all such steps
        n_alike = len(self.whole) if whole else self.n_steps - len(self.whole)
        if self.replayed is not None and n_alike * self.epochs >= _WORTH_RECORDING:
            self.replayed.undisturbed = self.steady and self.last_was_replayed
            losses, self.last_was_replayed = self.replayed(whole, *batch), True
        else:
            losses, self.last_was_replayed = self.plain(whole, *batch), False
        return losses if self.every_loss or number in self.reported else {}
