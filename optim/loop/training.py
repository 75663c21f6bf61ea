"""`train`, the one training loop that every model and example uses.

It repeats `train_step` over batches and epochs. After each epoch it evaluates, writes the
checkpoint and asks whether to stop. `Stepper`, at the end, only makes the steps quicker.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, SupportsFloat, TypeAlias, TypedDict

import numpy as np

import minigrad as mg
from minigrad import Tensor, nn
from minigrad.arrays import Array, HostArray, devices
from minigrad.data import check_counts
from minigrad.guards.custom import is_ours
from minigrad.optim.loop.batches import Batches, Shuffler
from minigrad.optim.loop.checkpoints import RESERVED, Checkpoint, History
from minigrad.optim.loop.parallel import Ranks
from minigrad.optim.loop.schedules import Schedule
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.step import Hook, replayed, train_step

Losses: TypeAlias = dict[str, Tensor]  # one step's "loss", and any named parts of it
Evaluate: TypeAlias = Callable[[], Mapping[str, SupportsFloat]]


class TrainOptions(TypedDict, total=False):
    """The arguments of `train` that monitor, save or speed up a run. A model's `fit` takes them."""

    evaluate: Evaluate | None
    stop: Callable[[History], bool] | None
    checkpoint: str | os.PathLike[str] | None
    resume: bool
    progress: bool
    comm: Any
    jit: bool | None


def train(
    model: nn.Module,
    loss: Callable[..., Array],
    optimizer: Optimizer,
    data: Sequence[Any] | Callable[[], Batches],
    *,
    epochs: int,
    batch_size: int = 100,
    schedule: Schedule | None = None,
    before_step: Hook | None = None,
    after_step: Hook | None = None,
    on_start: Callable[[bool], object] | None = None,
    on_progress: Callable[[float], object] | None = None,
    evaluate: Evaluate | None = None,
    stop: Callable[[History], bool] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = False,
    keep: Mapping[str, object] | None = None,
    settings: Mapping[str, object] | None = None,
    comm: Any = None,
    jit: bool | None = None,
    every_loss: bool = True,
) -> History:
    """Minimise `loss(*batch)`. Returns a dict for each epoch: `epoch`, `loss` and any metrics.

    data:        a tuple of arrays with one row per example. They move to the model's device once,
                 and are shuffled each epoch. Or a function that returns one epoch's batches.
    schedule:    the learning-rate factor, given the fraction of training done.
    before_step: called when the gradients are ready: the place to clip or transform them.
    after_step:  called after each update: the place for constraints.
    on_start:    called once the arguments are accepted, with whether a checkpoint was resumed.
    on_progress: called before each step, with the fraction done: the place to anneal a setting.
    evaluate:    returns metrics after each epoch. It runs in eval mode and with random numbers of
                 its own, so it does not change the course of training.
    stop:        ends training when it returns True for the history so far. It sees every
                 epoch, and its state is in the checkpoint if it is `Saveable`.
    checkpoint:  a file that is rewritten after each epoch. If it exists, `resume` must be True:
                 the run goes on from it, and on the CPU ends bit for bit as an unbroken one would.
                 A second run on the file raises BlockingIOError while this one lasts.
    progress:    show a progress bar (needs tqdm).
    keep:        more state for the checkpoint, by name: `Saveable` objects, dataclasses, tensors,
                 arrays, NumPy's default generators, and containers of those and of numbers.
                 Resuming restores each in place. What cannot be, such as a bare number, is refused.
    settings:    more settings for the checkpoint to compare, by name: numbers, text, functions and
                 arrays, such as those that the loss or a `data` function closes over.
    comm:        an mpi4py communicator, such as `MPI.COMM_WORLD`, whose ranks share out each batch
                 and average their gradients. Only rank 0 reads and writes the checkpoint.
    jit:         whether `mg.jit` records the step and replays it, for speed. By default it does so
                 only for the library's own code: with no loss, layer, override or hook of yours.
    every_loss:  False if the loss's value does not measure the fit, as with an RBM. The history
                 then averages every 32nd step's loss, counted back from the epoch's last, and a
                 replay need not compute the others. Divergence is found at the next such step.

    Random numbers come from the current generator. Losses stay on the device until an epoch ends.
    If one is not finite, FloatingPointError names the step, and the checkpoint is left as it was.

    The model is left in training mode. A layer in eval mode stays so if none of its parameters is
    trained, or if it is a single layer, such as a batch norm, whose parent is in training mode.

    On resuming, the optimiser's settings, `epochs`, the schedule, callbacks and frozen layers may
    change; a schedule stretches over the new total. Other data, batch size, classes, shapes, seed
    or model settings, functions among them, are refused by name. A program that sets no seed goes
    on with the file's. The seeds compared are those of the current generator and of any that the
    model or `keep` holds; NumPy's only if both runs gave it a seed under 2³². A seed that only drew
    the first weights is not compared: the file's weights replace them. A file from an earlier
    release is compared only in what it recorded.

    With `comm`, every rank must load the same tuple of arrays, and the loss must be a mean over
    rows. Each of n ranks takes every n-th row, with its own noise and batch statistics; a batch
    with under two rows per rank is not shared out. All ranks copy rank 0's state at the start and
    after each epoch, so `after_step` must do the same on every rank. If one rank raises, its exit
    aborts the job.
    """
    if not isinstance(epochs, int | np.integer) or epochs < 0:
        raise ValueError(f"epochs must be a whole number, at least 0, got {epochs!r}")
    check_counts(batch_size=batch_size)
    if resume and checkpoint is None:
        raise ValueError("resume=True needs the path of a checkpoint")
    rng, like, ranks = mg.random.current(), next(optimizer.parameters()), Ranks(comm)
    if taken := RESERVED & set(keep or {}):
        raise ValueError(f"the checkpoint has its own {min(taken)!r}: give that in keep a new name")
    objects = {"model": model, "optimizer": optimizer, "rng": rng, **(keep or {})}
    if isinstance(stop, mg.Saveable):
        if objects.get("stop", stop) is not stop:
            raise ValueError("the checkpoint has its own 'stop': give that in keep a new name")
        objects["stop"] = stop
    frozen, lr_scale = _frozen_layers(model, optimizer), optimizer.lr_scale
    gradients_ready = ranks.averaging(optimizer, before_step)

    def step(whole: bool, *batch: object) -> Losses:
        """Take one step. Only a `whole` one leaves its gradients behind: see `Stepper`."""
        losses = train_step(loss, optimizer, batch, gradients_ready, after_step)
        if not whole:
            optimizer.zero_grad()
        return losses if whole or every_loss else {}

    between_steps = schedule, on_progress, optimizer, data if callable(data) else None
    stepper = Stepper(step, optimizer, epochs, jit, every_loss, between_steps)
    if schedule is not None:
        stepper.expect_schedule()
    if on_progress is not None:
        stepper.expect_any_change()

    def training_mode() -> None:
        model.train()
        for layer in frozen:
            layer.eval()

    @nn.deferred_checks()
    def run_epoch(epoch: int) -> list[Losses]:
        """Take one step on each batch, and return the losses of each step."""
        training_mode()
        steps, losses = batches(), []
        ranks.start_epoch(rng)
        n_steps = len(steps)
        stepper.start_epoch(n_steps)
        try:
            for number, batch in enumerate(steps):
                done = (epoch + number / n_steps) / epochs
                if schedule is not None:
                    optimizer.lr_scale = schedule(done)
                if on_progress is not None:
                    on_progress(done)
                losses.append(stepper.take(number, ranks.share(batch)))
                report(epoch + number / n_steps)
        finally:
            if schedule is not None:  # or the next run would go on at this one's last rate
                optimizer.lr_scale = lr_scale
        return losses

    def finished() -> bool:
        """Whether `stop` or the number of epochs ends the run. Rank 0 decides for all."""
        stopped = stop is not None and bool(history) and stop(history)
        return bool(ranks.from_first(stopped or len(history) >= epochs))

    with ranks.failing_together(), ExitStack() as on_exit:
        batches = data if callable(data) else Shuffler(data, batch_size, like)
        # What all ranks, and a run and its checkpoint, must agree on.
        setup = {
            "model": type(model).__name__,
            "optimizer": type(optimizer).__name__,
            "batch_size": batch_size,
            "rows": getattr(data, "n_rows", None) if callable(data) else len(data[0]),
            "shapes": [parameter.shape for parameter in optimizer.parameters()],
        }
        ranks.check(optimizer, setup, own_batches=callable(data))
        file, history = None, History()
        if checkpoint is not None and ranks.is_first:
            arrays = batches.arrays if isinstance(batches, Shuffler) else None
            file = Checkpoint(checkpoint, objects, setup | {"data": arrays, **(settings or {})})
            history = on_exit.enter_context(file.open(resume, like.device, epochs))
        history = list(ranks.from_first(history))
        if on_start is not None:
            on_start(bool(history))
        ranks.synchronise(objects)

        report = on_exit.enter_context(_progress_bar(progress and ranks.is_first, history, epochs))
        while not finished():
            epoch = len(history)
            record = {"epoch": epoch + 1, **_mean_losses(run_epoch(epoch), optimizer, ranks, epoch)}
            if evaluate is not None:
                record |= _evaluate(evaluate, model, rng, training_mode)
            history.append(ranks.from_first(record))
            ranks.synchronise(objects)
            report(epoch + 1)
            if file is not None:
                file.write(record)
    return history


def _frozen_layers(model: nn.Module, optimizer: Optimizer) -> list[nn.Module]:
    """Return the layers that are in eval mode and should stay in it during training.

    They are of two kinds: layers with parameters of which none is trained, and layers with no
    children that were put in eval mode apart from their parent, as a dropout or batch norm may be.
    """
    trained = {id(p) for p in optimizer.parameters() if p.requires_grad}
    frozen = []
    for parent in model.modules():
        for layer in parent.children():
            own = {id(p) for p in layer.parameters()}
            singled_out = parent.training and not list(layer.children())
            if not layer.training and (singled_out or (own and not own & trained)):
                frozen.append(layer)
    return frozen


def _mean_losses(
    losses: list[Losses], optimizer: Optimizer, ranks: Ranks, epoch: int
) -> dict[str, float]:
    """Average each named loss over an epoch's steps. Raise if a loss or a weight is not finite.

    `losses` has one dict per step, which is empty if the step reported nothing.
    """
    if not losses:
        raise ValueError("the data gave no batches")
    numbers = [number for number, step in enumerate(losses, start=1) if step]
    steps = [step for step in losses if step]

    def column(name: str) -> HostArray:
        """One named loss at each reporting step, (steps,), on the host. It is 0 where absent."""
        absent = np.zeros_like(mg.raw(steps[0]["loss"]))
        values = [mg.raw(step[name]) if name in step else absent for step in steps]
        joined = devices.concatenate([value.reshape(1) for value in values])
        return ranks.average(Tensor(joined).numpy())

    columns = {name: column(name) for name in {name: None for step in steps for name in step}}
    diverged = np.array(numbers)[~np.isfinite(columns["loss"])]
    finite = [np.isfinite(mg.raw(p)).all().astype(np.uint8) for p in optimizer.parameters()]
    weights_finite = devices.concatenate([np.atleast_1d(flag) for flag in finite]).all()
    if len(diverged) or not weights_finite:
        raise FloatingPointError(
            f"training diverged at step {min(diverged, default=len(losses))} of epoch {epoch + 1}: "
            "the loss or the weights are not finite. Lower the learning rate, and start with a new "
            "model, or resume from a checkpoint, which still holds the last good epoch"
        )
    return {name: float(values.mean(dtype=np.float64)) for name, values in columns.items()}


def _evaluate(
    evaluate: Evaluate, model: nn.Module, rng: mg.random.Generator, training_mode: Hook
) -> dict[str, float]:
    """Call `evaluate` in eval mode and with no graph. Its random numbers leave `rng` as it was."""
    state = rng.state
    rng.state = mg.random.Generator().state
    model.eval()
    try:
        with mg.no_grad():
            metrics = evaluate()
        if not isinstance(metrics, Mapping):
            raise TypeError(f'evaluate must return a dict, such as {{"error": 0.1}}, not {metrics}')
        return {name: float(value) for name, value in metrics.items()}
    finally:
        training_mode()
        rng.state = state


@contextmanager
def _progress_bar(shown: bool, history: History, epochs: int) -> Iterator[Callable[[float], None]]:
    """Yield `report(epochs_done)`, which moves the bar and shows the history's last record."""
    if not shown:
        yield lambda done: None
        return
    from tqdm import tqdm

    layout = "{l_bar}{bar}| epoch {n:.1f}/{total} [{elapsed}<{remaining}{postfix}]"
    with tqdm(total=epochs, initial=len(history), bar_format=layout, mininterval=0.5) as bar:

        def report(done: float) -> None:
            if done == len(history) > 0:
                bar.set_postfix({k: v for k, v in history[-1].items() if k != "epoch"}, False)
            bar.update(done - bar.n)

        yield report


# ---------------------------------------------------------------------------------- replaying steps


_WORTH_RECORDING = 50  # the fewest alike steps, over all epochs, that repay a recording
_FEW_STEPS = 8  # an epoch with fewer has only whole steps: a second recording would not pay
_LOSS_INTERVAL = 32  # steps between reported losses, if `every_loss` is False


class Stepper:
    """Calls `step(whole, *batch)`, directly or replayed by `jit`. This is for speed alone.

    A *whole* step leaves its gradients in `.grad` and returns its losses. Other steps clear the
    gradients, and return losses only if `every_loss`, so a replay has less to compute and copy out.

    `between` lists what else runs between steps, with None for what is absent. If none of it is a
    user's code, nobody can look at `.grad` there, so most steps need not be whole. If `jit` is
    also None, the step is the library's own, and a replay need not recheck its captured state.
    """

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
        self.steady = self.unobserved and jit is None  # only our own steps change any state

    def expect_schedule(self) -> None:
        """Declare that the optimiser's `lr_scale` changes between steps, so replays reread it."""
        if self.replayed is not None:
            self.replayed.expect_changes(self.optimizer, "lr_scale")

    def expect_any_change(self) -> None:
        """Declare that any setting may change between steps, so every replay checks them all."""
        self.steady = False

    def start_epoch(self, n_steps: int) -> None:
        """Choose, by number, which of the epoch's steps report their losses and which are whole."""
        self.n_steps, self.last_was_replayed = n_steps, False
        self.reported = range(n_steps - 1, -1, -1 if self.every_loss else -_LOSS_INTERVAL)
        if not self.unobserved or n_steps < _FEW_STEPS:
            self.whole = range(n_steps)
        else:
            self.whole = self.reported[:1] if self.every_loss else self.reported

    def take(self, number: int, batch: Sequence[object]) -> Losses:
        """Take the epoch's step of this number. Returns its losses, or {} if it reports none."""
        whole = number in self.whole
        if not whole and (number == 0 or number - 1 in self.whole):
            self.optimizer.zero_grad()  # all such steps start alike, so one recording serves them
        n_alike = len(self.whole) if whole else self.n_steps - len(self.whole)
        if self.replayed is not None and n_alike * self.epochs >= _WORTH_RECORDING:
            self.replayed.undisturbed = self.steady and self.last_was_replayed
            losses, self.last_was_replayed = self.replayed(whole, *batch), True
        else:
            losses, self.last_was_replayed = self.plain(whole, *batch), False
        return losses if self.every_loss or number in self.reported else {}
