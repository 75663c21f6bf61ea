"""A run's output folder. It never overwrites another run's files, nor resumes another run."""

import importlib.util
import itertools
import json
from pathlib import Path

from harness.flags import Flags, spelling
from minigrad import optim
from minigrad.optim.loop.training import Evaluate

# Flags that may differ between a run and its resumption.
_FREE_FLAGS = {"resume", "out", "epochs", "baseline_epochs", "lr", "device", "data_dir"}
_FREE_FLAGS |= {"text", "midi", "gaps", "split", "effort"}  # what to do with a trained model
_FREE_FLAGS |= {"ais_steps", "ais_chains", "check_ais"}  # and how to score it


def has_progress_bars() -> bool:
    return importlib.util.find_spec("tqdm") is not None


class Folder:
    """The folder `root` of the run with these flags. `comm` is MPI's, under `mpiexec`."""

    def __init__(self, root: Path, args: Flags, comm: object = None):
        self.root, self.resume, self.comm = root, args.resume, comm
        self._flags = {k: str(v) for k, v in vars(args).items() if k not in _FREE_FLAGS}
        self.summary: str | None = None  # if an example sets it, it is printed for the metrics
        self._claimed: set[str] = set()  # the files that this run has asked for
        if self.resume and (root / "flags.json").exists():
            before = json.loads((root / "flags.json").read_text())
            for flag, value in self._flags.items():
                if before.get(flag, value) != value:
                    raise ValueError(
                        f"cannot resume: the run in {root} had {spelling(flag)} {before[flag]}, "
                        f"not {value}"
                    )

    def path(self, name: str) -> Path:
        """A file in the folder. Nothing there changes until the first one is asked for."""
        if not self._claimed:
            self.root.mkdir(parents=True, exist_ok=True)
            folders = (self.root / f"earlier-{number}" for number in itertools.count(1))
            self._earlier = next(folder for folder in folders if not folder.exists())
            # A later --resume must not pick up another run's phases.
            for pattern in ("flags.json", "metrics.json", "*.checkpoint*.npz", "*.trials.jsonl"):
                for file in list(self.root.glob(pattern)):
                    self._claim(file.name)
            self._claimed.add("flags.json")
            (self.root / "flags.json").write_text(json.dumps(self._flags, indent=2))
        self._claim(name)
        return self.root / name

    def training(self, name: str = "model", evaluate: Evaluate | None = None) -> optim.TrainOptions:
        """Arguments for `fit` or `train`: a checkpoint under that name, and tqdm's bar if any."""
        return {
            "checkpoint": self.path(f"{name}.checkpoint.npz"),
            "resume": self.resume,
            "progress": has_progress_bars(),
            "comm": self.comm,
            "jit": True,  # an example's own loss is replayed only on request
            "evaluate": evaluate,
        }

    def _claim(self, name: str) -> None:
        """Move an earlier run's file of that name aside, unless that run is being resumed."""
        if name not in self._claimed and not self.resume and (self.root / name).exists():
            if not self._earlier.exists():
                self._earlier.mkdir()
                print(f"Moving the files of an earlier run to {self._earlier}")
            (self.root / name).rename(self._earlier / name)
        self._claimed.add(name)
