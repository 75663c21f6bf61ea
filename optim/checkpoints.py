"""The file from which an interrupted run of `train` goes on."""

import os
from pathlib import Path
from typing import Any

import minigrad as mg
from minigrad.saving.saveable import restore, snapshot

History = list[dict[str, float]]


class Checkpoint:
    def __init__(
        self, path: str | os.PathLike[str], objects: dict[str, Any], setup: dict[str, Any]
    ):
        self.path, self.objects, self.setup = path, objects, setup

    def write(self, history: History) -> None:
        mg.save({"setup": self.setup, "history": history} | snapshot(self.objects), self.path)

    def read(self, device: str, epochs: int) -> History:
        path, objects, setup = self.path, self.objects, self.setup
        if not Path(path).exists():
            return []
        saved = mg.load(path, device)
        if not isinstance(saved, dict) or not {"setup", "history", *objects} <= set(saved):
            raise ValueError(f"cannot resume from {path}: it is not a checkpoint of this training")
        for key, value in saved["setup"].items():
            if setup.get(key) != value:
                raise ValueError(
                    f"cannot resume from {path}: it was made with {key} {value}, "
                    f"not {setup.get(key)}"
                )
        history: History = saved["history"]
        if len(history) > epochs:
            raise ValueError(
                f"cannot resume from {path}: it has {len(history)} epochs, over {epochs}"
            )
        try:
            restore(objects, {name: saved[name] for name in objects})
        except ValueError as error:
            raise ValueError(f"cannot resume from {path}: {error}") from None
        return history
