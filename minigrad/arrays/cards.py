"""Which card an MPI rank computes on, when its machine has several."""

import os
import threading
import warnings
from types import ModuleType

# Where launchers put a process's rank among those of its machine. Unlike a communicator, these are
# known before the first array is made. Slurm's is last, since `mpiexec` may run within its job.
LOCAL_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_RANK",  # Open MPI
    "MPI_LOCALRANKID",  # MPICH and Intel MPI
    "MV2_COMM_WORLD_LOCAL_RANK",  # MVAPICH
    "SLURM_LOCALID",
)
_thread = threading.local()  # CUDA's current card belongs to a thread


def select_card(cupy: ModuleType) -> None:
    """At a thread's first use of the GPU, switch to card `local rank % number of cards`.

    A thread that has left card 0 stays where it is. So does one with arrays on card 0, with a
    warning, since its work would be on one card and its arrays on another.
    """
    if hasattr(_thread, "has_card"):
        return
    ranks = [int(os.environ[name]) for name in LOCAL_RANK_VARIABLES if os.environ.get(name)]
    card = ranks[0] % cupy.cuda.runtime.getDeviceCount() if ranks else 0
    _thread.has_card = True
    if card == 0 or cupy.cuda.runtime.getDevice() != 0:
        return
    if cupy.get_default_memory_pool().used_bytes():  # on the current card
        warnings.warn(
            f"rank {ranks[0]} of this machine stays on card 0, where it already has arrays: "
            f'to give it card {card}, call mg.set_device("gpu") before making any',
            RuntimeWarning,
            stacklevel=2,
        )
    else:
        cupy.cuda.Device(card).use()
