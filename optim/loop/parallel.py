"""Data-parallel training over MPI: what `train` does differently when it is given a `comm`.

Every rank (process) holds the whole model and the whole data set, and forms the same batches. It
takes the gradient on its own share of a batch's rows. The sum of those gradients, weighted by the
sizes of the shares, is the whole batch's gradient.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import HostArray, devices
from minigrad.optim.optimizer import Optimizer, flatten, unflatten
from minigrad.optim.second_order import Newton
from minigrad.optim.step import Hook
from minigrad.saving.saveable import restore, snapshot


class Ranks:
    """The processes of an mpi4py communicator. With none, or only one, every method is a no-op."""

    def __init__(self, comm: Any = None):
        self.comm: Any = comm if comm is not None and comm.size > 1 else None
        self.is_first = self.comm is None or comm.rank == 0
        self.weights: list[float] = []  # this rank's fraction of each of the epoch's batches so far

    def check(self, optimizer: Optimizer, setup: dict[str, Any], own_batches: bool) -> None:
        """Raise if the training cannot be shared out, or if this rank's `setup` is not rank 0's.

        `own_batches` says that the user's data is a function, which makes its own batches.
        """
        if self.comm is None:
            return
        if own_batches:
            raise ValueError("training over MPI needs data as a tuple of arrays, to share out rows")
        if isinstance(optimizer, Newton):
            raise ValueError(f"{type(optimizer).__name__} does not run over MPI: use one process")
        if setup != (first := self.from_first(setup)):
            raise ValueError(f"rank {self.comm.rank} is set up for {setup}, but rank 0 for {first}")

    def from_first(self, value: Any) -> Any:
        """Broadcast: every rank gets the `value` that rank 0 passed."""
        return value if self.comm is None else self.comm.bcast(value)

    def synchronise(self, objects: dict[str, Any]) -> None:
        """Copy rank 0's state of `objects` to every rank, so that one checkpoint holds for all."""
        if self.comm is not None:
            state = self.from_first(snapshot(objects) if self.is_first else None)
            if not self.is_first:
                restore(objects, state)

    def start_epoch(self, rng: mg.random.Generator) -> None:
        """Give each rank its own random stream. Rank 0 keeps the one that a single process has."""
        self.weights.clear()
        if not self.is_first:
            rng.state = mg.random.Generator(rng.draw_seed() + self.comm.rank).state

    def share(self, batch: Sequence[Any]) -> Sequence[Any]:
        """Return this rank's rows of a batch, and note their fraction of it in `weights`."""
        if self.comm is None:
            return batch
        rank, size, rows = self.comm.rank, self.comm.size, len(batch[0])
        few = rows < 2 * size  # batch norm needs two rows each, so all ranks take all rows
        own = batch if few else [array[rank::size] for array in batch]
        self.weights.append(1 / size if few else len(own[0]) / rows)
        return own

    def averaging(self, optimizer: Optimizer, before_step: Hook | None) -> Hook | None:
        """Return a hook that averages each `.grad` over the ranks and then calls `before_step`."""
        if self.comm is None:
            return before_step

        def average() -> None:
            from mpi4py import MPI

            params = [p for p in optimizer.parameters() if p.requires_grad]
            # One message carries all the gradients, and a flag for each parameter that has one: a
            # branch of the model may have run on some ranks only.
            has_grad = np.array([p.grad is not None for p in params], np.float32)
            own = [np.zeros(p.shape, p.dtype) if p.grad is None else p.grad.numpy() for p in params]
            message = flatten([has_grad, *own])
            message *= self.weights[-1]
            self.comm.Allreduce(MPI.IN_PLACE, message)
            used, *grads = unflatten(message, [has_grad, *own])
            for p, grad, was_used in zip(params, grads, used, strict=True):
                p.grad = Tensor(devices.asarray(grad, p.device, p.dtype)) if was_used else None
            if before_step is not None:
                before_step()

        return average

    def average(self, losses: HostArray) -> HostArray:
        """Turn this rank's losses (steps,), each on its share, into those of the whole batches."""
        return losses if self.comm is None else self.comm.allreduce(losses * self.weights)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If this rank raises, end the whole job when it exits. The others would wait for ever."""
        try:
            yield
        except BaseException as error:
            if self.comm is not None:
                from mpi4py.run import set_abort_status

                set_abort_status(error)
            raise
