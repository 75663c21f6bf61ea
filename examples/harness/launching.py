"""Starting an experiment: on which device, under MPI or not, and how it ends if it fails."""

import argparse
import io
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, cast

import minigrad as mg
from harness.flags import Flags
from harness.folder import Folder
from harness.report import Metrics, report
from minigrad.optim.loop.parallel import Ranks

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def launch(experiment: Callable[[Flags, Folder], Metrics], parser: argparse.ArgumentParser) -> None:
    """Run an experiment. A problem that the user can fix ends in one line, not a traceback.

    `python -X dev` shows the traceback.
    Under `mpiexec` the ranks train together, and what any but rank 0 writes or prints is dropped.
    """
    # A redirected stream on Windows has no Greek letters, and a user's own names may be anything.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    args = parser.parse_args()
    root = args.out or Path("runs") / Path(parser.prog).stem
    try:
        with Ranks(comm := _mpi_world()).failing_together(), ExitStack() as until_the_end:
            if comm is not None and comm.rank > 0:
                root = Path(until_the_end.enter_context(tempfile.TemporaryDirectory()))
                until_the_end.enter_context(redirect_stdout(io.StringIO()))
            mg.set_device(args.device)
            mg.seed(args.seed)
            out = Folder(root, args, comm)
            report(experiment(args, out), out)
    except (mg.DeviceError, ValueError, OSError, FloatingPointError) as error:
        if sys.flags.dev_mode:
            raise
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}: pip install {str(error.name).split('.')[0]}")
    except KeyboardInterrupt:
        print("\nInterrupted. Add --resume to continue from the last epoch.", file=sys.stderr)
        sys.exit(130)


def _mpi_world() -> "Intracomm | None":
    """MPI's communicator if `mpiexec` started this process, and otherwise None."""
    if not {"PMI_RANK", "PMIX_RANK"} & set(os.environ):  # as MPICH and Open MPI set them
        return None
    from mpi4py import MPI

    return MPI.COMM_WORLD
