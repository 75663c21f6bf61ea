"""What the examples share: their flags, their data and their output folder."""

import argparse
import io
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from _tables import add_table_flags, read_table, unit_scale

import minigrad as mg
from minigrad import data, optim
from minigrad.arrays import HostArray
from minigrad.optim.parallel import Ranks

# Flags that may differ between a run and its resumption.
_FREE_FLAGS = {"resume", "out", "epochs", "lr", "device", "data_dir"}
_FREE_FLAGS |= {"text", "midi", "gaps", "split"}  # these choose what to do with a trained model


def flags(description: str | None) -> argparse.ArgumentParser:
    """A parser with the shared flags. An example adds its own."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--seed", type=int, default=0)
    add("--out", type=Path, metavar="DIR", help="output folder (default: runs/<example>)")
    add("--epochs", type=positive, help="default: depends on the data and on --paper")
    add("--data", metavar="NAME|PATH", help="a data set (digits, mnist, fashion) or your own file")
    add("--data-dir", type=Path, metavar="DIR", help="folder with the data set; else downloaded")
    add("--resume", action="store_true", help="continue from the checkpoint in --out")
    add("--paper", action="store_true", help="use the published set-up")
    add_table_flags(parser)
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


class Images(NamedTuple):
    """Rows in [0, 1], and their classes, with −1 for none."""

    name: str
    train: HostArray
    train_labels: HostArray
    test: HostArray
    test_labels: HostArray


def _mpi_world() -> Any:
    """MPI's communicator if `mpiexec` started this process, and otherwise None."""
    if not {"PMI_RANK", "PMIX_RANK"} & set(os.environ):  # as MPICH and Open MPI set them
        return None
    from mpi4py import MPI

    return MPI.COMM_WORLD


class Run:
    """One run of an example: its flags, as `args`, and its output folder, as `out`.

    Under `mpiexec` the ranks train together, and what any but rank 0 writes or prints is dropped.
    """

    def __init__(self, args: argparse.Namespace, name: str, comm: Any = None):
        self.comm = comm
        mg.set_device(args.device)
        mg.seed(args.seed)
        self.args, self.out = args, Path(args.out or Path("runs") / name)
        self._claimed: set[str] = set()  # the files that this run has asked for
        if self.comm is not None and self.comm.rank > 0:
            self._scratch = tempfile.TemporaryDirectory()
            self.out, sys.stdout = Path(self._scratch.name), io.StringIO()
        if args.resume and (self.out / "flags.json").exists():
            before = json.loads((self.out / "flags.json").read_text())
            for flag, value in self._flags().items():
                if before.get(flag, value) != value:
                    raise ValueError(
                        f"cannot resume: the run in {self.out} had --{flag.replace('_', '-')} "
                        f"{before[flag]}, not {value}"
                    )

    def _flags(self) -> dict[str, str]:
        return {k: str(v) for k, v in vars(self.args).items() if k not in _FREE_FLAGS}

    def path(self, name: str) -> Path:
        """A file in the output folder. Nothing there changes until the first one is asked for."""
        if not self._claimed:
            self.out.mkdir(parents=True, exist_ok=True)
            folders = (self.out / f"earlier-{number}" for number in itertools.count(1))
            self._earlier = next(folder for folder in folders if not folder.exists())
            # A later --resume must not pick up another run's phases.
            for pattern in ("flags.json", "metrics.json", "*.checkpoint*.npz", "*.trials.jsonl"):
                for file in list(self.out.glob(pattern)):
                    self._claim(file.name)
            self._claimed.add("flags.json")
            (self.out / "flags.json").write_text(json.dumps(self._flags(), indent=2))
        self._claim(name)
        return self.out / name

    def _claim(self, name: str) -> None:
        """Move an earlier run's file of that name aside, unless that run is being resumed."""
        if name not in self._claimed and not self.args.resume and (self.out / name).exists():
            if not self._earlier.exists():
                self._earlier.mkdir()
                print(f"Moving the files of an earlier run to {self._earlier}")
            (self.out / name).rename(self._earlier / name)
        self._claimed.add(name)

    def training(self, name: str = "model") -> optim.TrainOptions:
        """Arguments for `fit` or `train`: a progress bar, and a checkpoint under that name."""
        checkpoint = self.path(f"{name}.checkpoint.npz")
        resume = self.args.resume
        return {"checkpoint": checkpoint, "resume": resume, "progress": True, "comm": self.comm}

    def images(self, labelled: bool = False) -> Images:
        """The data that the flags choose: the small digits, or MNIST with --paper or --data-dir."""
        args = self.args
        name = args.data or ("mnist" if args.paper or args.data_dir else "digits")
        if name in ("mnist", "fashion", "fashion-mnist"):
            read = data.mnist if name == "mnist" else data.fashion_mnist
            return Images(name, *read("train", args.data_dir), *read("test", args.data_dir))
        if name == "digits":
            rows, labels = data.digits()
        elif not Path(name).exists():
            raise ValueError(f"--data {name} is not a file, nor one of digits, mnist and fashion")
        else:
            rows, labels = read_table(args, labelled)
        if len(rows) < 2:
            raise ValueError(f"{name} has one row, but training and testing need one each")
        # The same fifth is held out whatever the seed, so that runs can be compared.
        test, train = np.split(
            np.random.default_rng(0).permutation(len(rows)), [-(-len(rows) // 5)]
        )
        if rows.min() < 0 or rows.max() > 1:
            low, span = unit_scale(rows[train])
            rows = np.clip((rows - low) / span, 0, 1).astype(np.float32)
            scale = self.path("scale.json")
            scale.write_text(json.dumps({"low": low.tolist(), "span": span.tolist()}))
            print(f"Bringing each column into [0, 1] as (x - low) / span, with those in {scale}")
        return Images(name, rows[train], labels[train], rows[test], labels[test])

    def report(self, **metrics: Any) -> None:
        """Print the metrics and write them to metrics.json."""
        values = {k: v.item() if hasattr(v, "item") else v for k, v in metrics.items()}
        self.path("metrics.json").write_text(json.dumps(values, indent=2) + "\n")
        width = max(map(len, values))
        for key, value in values.items():
            print(
                f"{key:<{width}}  {value:.5g}"
                if isinstance(value, float)
                else f"{key:<{width}}  {value}"
            )
        print(f"Wrote {self.out} ({time.process_time():.0f} s of CPU time)")


def launch(parser: argparse.ArgumentParser, experiment: Callable[[Run], None]) -> None:
    """Run an experiment. A problem that the user can fix ends in one line, not a traceback."""
    args = parser.parse_args()
    try:
        with Ranks(comm := _mpi_world()).failing_together():
            experiment(Run(args, Path(parser.prog).stem, comm))
    except (mg.DeviceError, ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}: pip install {str(error.name).split('.')[0]}")
    except KeyboardInterrupt:
        print("\nInterrupted. Add --resume to continue from the last epoch.", file=sys.stderr)
        sys.exit(130)
