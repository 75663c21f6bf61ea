"""Data-parallel training over MPI: what `train` does differently when it is given a `comm`.

Every rank holds the whole model and the whole data set, and cuts the same batches. It takes the
gradient of its own share of each, and the weighted sum of those is the whole batch's gradient.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.arrays import HostArray, devices
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.second_order import Newton, flatten, unflatten
from minigrad.optim.step import Hook
from minigrad.saving.saveable import restore, snapshot


class Ranks:
    """The processes of an mpi4py communicator. With none, or only one, every method is a no-op."""

    def __init__(self, comm: Any = None):
        self.comm: Any = comm if comm is not None and comm.size > 1 else None
        self.is_first = self.comm is None or comm.rank == 0
        self.weights: list[float] = []  # of this rank's share in each batch of the epoch so far

    def check(self, optimizer: Optimizer, setup: dict[str, Any], own_batches: bool) -> None:
        """Refuse work that cannot be shared out, or that the ranks disagree about."""
        if self.comm is None:
            return
        if own_batches:
            raise ValueError("training over MPI needs data as a tuple of arrays, to share out rows")
        if isinstance(optimizer, Newton):
            raise ValueError(f"{type(optimizer).__name__} does not run over MPI: use one process")
        if setup != (first := self.from_first(setup)):
            raise ValueError(f"rank {self.comm.rank} is set up for {setup}, but rank 0 for {first}")

    def from_first(self, value: Any) -> Any:
        """Rank 0's `value`."""
        return value if self.comm is None else self.comm.bcast(value)

    def synchronise(self, objects: dict[str, Any]) -> None:
        """Give every rank the state of rank 0, so that its checkpoint speaks for all of them."""
        if self.comm is not None:
            state = self.from_first(snapshot(objects) if self.is_first else None)
            if not self.is_first:
                restore(objects, state)

    def start_epoch(self, rng: mg.random.Generator) -> None:
        """Branch off a stream for each rank. Rank 0 keeps the one that a lone process has."""
        self.weights.clear()
        if not self.is_first:
            rng.state = mg.random.Generator(rng.draw_seed() + self.comm.rank).state

    def share(self, batch: Sequence[Any]) -> Sequence[Any]:
        """This rank's rows of a batch."""
        if self.comm is None:
            return batch
        rank, size, rows = self.comm.rank, self.comm.size, len(batch[0])
        few = rows < 2 * size  # batch norm needs two rows each, so all ranks take all rows
        own = batch if few else [array[rank::size] for array in batch]
        self.weights.append(1 / size if few else len(own[0]) / rows)
        return own

    def averaging(self, optimizer: Optimizer, before_step: Hook | None) -> Hook | None:
        """`before_step`, after each `.grad` is replaced by its weighted sum over the ranks."""
        if self.comm is None:
            return before_step

        def average() -> None:
            from mpi4py import MPI

            params = [p for p in optimizer.parameters() if p.requires_grad]
            # One message carries everything. A branch may have run on some ranks only.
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
        """The losses of the epoch's whole batches, from those of this rank's shares."""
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
