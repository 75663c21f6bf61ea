"""The one training loop that every model and example uses."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

import minigrad as mg
from minigrad import nn
from minigrad.arrays import Array, devices
from minigrad.data import check_counts
from minigrad.optim.batches import Shuffler
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.parallel import Ranks
from minigrad.optim.schedules import Schedule
from minigrad.saving.saveable import restore, snapshot

History = list[dict[str, float]]
Batches = Sequence[Sequence[Any]]


class TrainOptions(TypedDict, total=False):
    """The arguments of `train` that every model's `fit` passes on."""

    evaluate: Callable[[], Mapping[str, float]] | None
    stop: Callable[[History], bool] | None
    checkpoint: str | os.PathLike[str] | None
    resume: bool
    progress: bool
    comm: Any


def train(
    model: nn.Module,
    loss: Callable[..., Array],
    optimizer: Optimizer,
    data: Sequence[Any] | Callable[[], Batches],
    *,
    epochs: int,
    batch_size: int = 100,
    schedule: Schedule | None = None,
    before_step: Callable[[], object] | None = None,
    after_step: Callable[[], object] | None = None,
    evaluate: Callable[[], Mapping[str, float]] | None = None,
    stop: Callable[[History], bool] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = False,
    keep: Mapping[str, mg.Saveable] | None = None,
    comm: Any = None,
) -> History:
    """Minimise `loss(*batch)`. Returns a dict for each epoch: `epoch`, `loss` and any metrics.

    data:        a tuple of arrays with one row per example. They move to the model's device once,
                 and are shuffled each epoch. Or a function that returns one epoch's batches; if it
                 has an attribute `n_rows`, a checkpoint made with another number is refused.
    schedule:    the learning-rate factor, given the fraction of training done.
    before_step: called when the gradients are ready: the place to clip or transform them.
    after_step:  called after each update: the place for constraints.
    evaluate:    returns metrics after each epoch. It runs in eval mode and with random numbers of
                 its own, so it does not change the course of training.
    stop:        ends training when it returns True for the history so far. It sees every
                 epoch, and its state is in the checkpoint if it is `Saveable`.
    checkpoint:  a file that is rewritten after each epoch. With `resume`, training continues from
                 it if it exists, and on the CPU ends bit for bit where an unbroken run would.
    progress:    show a progress bar (needs tqdm).
    keep:        more objects whose state belongs in the checkpoint.
    comm:        an mpi4py communicator, such as `MPI.COMM_WORLD`, whose ranks share out each batch
                 and average their gradients. Only rank 0 reads and writes the checkpoint.

    Random numbers come from the current generator. Losses stay on the device until an epoch ends.
    If one is not finite, FloatingPointError names the step, and the checkpoint is left as it was.
    """
    if not isinstance(epochs, int | np.integer) or epochs < 0:
        raise ValueError(f"epochs must be a whole number, at least 0, got {epochs!r}")
    check_counts(batch_size=batch_size)
    if resume and checkpoint is None:
        raise ValueError("resume=True needs the path of a checkpoint")
    rng, first, ranks = mg.random.current(), next(optimizer.parameters()), Ranks(comm)
    objects = {"model": model, "optimizer": optimizer, "rng": rng, **(keep or {})}
    if isinstance(stop, mg.Saveable):
        objects["stop"] = stop

    def finished() -> bool:
        stopped = stop is not None and bool(history) and stop(history)
        return bool(ranks.from_first(stopped or len(history) >= epochs))

    @nn.deferred_checks()
    def run_epoch(epoch: int, report: Callable[..., None]) -> list[Array]:
        model.train()
        steps, losses = batches(), []
        ranks.separate_noise(rng)
        for step, whole_batch in enumerate(steps):
            if schedule is not None:
                optimizer.lr_scale = schedule((epoch + step / len(steps)) / epochs)
            batch, weight = ranks.share(whole_batch)
            optimizer.zero_grad()
            value = optimizer.backward(partial(loss, *batch)).data
            losses.append(ranks.average(optimizer, value, weight))
            if before_step is not None:
                before_step()
            optimizer.step()
            if after_step is not None:
                after_step()
            report(1 / len(steps), history)
        return losses

    with ranks.failing_together():
        batches = data if callable(data) else Shuffler(data, batch_size, first)
        setup = {
            "model": type(model).__name__,
            "optimizer": type(optimizer).__name__,
            "batch_size": batch_size,
            "rows": getattr(data, "n_rows", None) if callable(data) else len(data[0]),
            "shapes": [parameter.shape for parameter in optimizer.parameters()],
        }
        ranks.check(optimizer, setup, own_batches=callable(data))
        checkpoint = checkpoint if ranks.is_first else None
        history: History = []
        if resume and checkpoint is not None and Path(checkpoint).exists():
            history = _resume(checkpoint, objects, setup, first.device, epochs)
        history = list(ranks.from_first(history))
        ranks.synchronise(objects)

        with _progress_bar(progress and ranks.is_first, len(history), epochs) as report:
            while not finished():
                epoch = len(history)
                losses = run_epoch(epoch, report)
                record = {"epoch": epoch + 1, "loss": _mean_loss(losses, optimizer, epoch)}
                if evaluate is not None:
                    record |= _evaluate(evaluate, model, rng)
                history.append(ranks.from_first(record))
                ranks.synchronise(objects)
                report(0, history)
                if checkpoint is not None:
                    mg.save({"setup": setup, "history": history} | snapshot(objects), checkpoint)
    return history


def _mean_loss(losses: list[Array], optimizer: Optimizer, epoch: int) -> float:
    """An epoch's mean loss, read from the device once, or an error if training diverged."""
    if not losses:
        raise ValueError("the data gave no batches")
    weights_finite = np.stack([np.isfinite(p.data).all() for p in optimizer.parameters()]).all()
    values = np.stack([*(value.reshape(()) for value in losses), weights_finite.astype("float32")])
    values, finite = np.split(devices.asarray(values, "cpu"), [-1])
    if not (finite and np.isfinite(values).all()):
        step = min([*np.flatnonzero(~np.isfinite(values)) + 1, len(values)])
        raise FloatingPointError(
            f"training diverged at step {step} of epoch {epoch + 1}: the loss or the weights are "
            "not finite. Lower the learning rate; a checkpoint still holds the last good epoch"
        )
    return float(values.mean(dtype=np.float64))


def _evaluate(
    evaluate: Callable[[], Mapping[str, float]], model: nn.Module, rng: mg.random.Generator
) -> dict[str, float]:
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
        model.train()
        rng.state = state


def _resume(
    path: str | os.PathLike[str], objects: dict[str, Any], setup: Any, device: str, epochs: int
) -> History:
    saved = mg.load(path, device)
    if not isinstance(saved, dict) or not {"setup", "history", *objects} <= set(saved):
        raise ValueError(f"cannot resume from {path}: it is not a checkpoint of this training")
    if saved["setup"] != setup:
        key = next(key for key in setup if saved["setup"].get(key) != setup[key])
        raise ValueError(
            f"cannot resume from {path}: it was made with {key} {saved['setup'].get(key)}, "
            f"not {setup[key]}"
        )
    history: History = saved["history"]
    if len(history) > epochs:
        raise ValueError(f"cannot resume from {path}: it has {len(history)} epochs, over {epochs}")
    try:
        restore(objects, {name: saved[name] for name in objects})
    except ValueError as error:
        raise ValueError(f"cannot resume from {path}: {error}") from None
    return history


@contextmanager
def _progress_bar(shown: bool, done: int, epochs: int) -> Iterator[Callable[..., None]]:
    """Yields `report(fraction of an epoch, history)`."""
    if not shown:
        yield lambda amount, history: None
        return
    from tqdm import tqdm

    layout = "{l_bar}{bar}| epoch {n:.1f}/{total} [{elapsed}<{remaining}{postfix}]"
    with tqdm(total=epochs, initial=done, bar_format=layout, mininterval=0.5) as bar:

        def report(amount: float, history: History) -> None:
            if amount:
                bar.update(min(amount, epochs - bar.n))
            else:
                bar.n = len(history)
                metrics = {name: value for name, value in history[-1].items() if name != "epoch"}
                bar.set_postfix(metrics, refresh=False)

        yield report
