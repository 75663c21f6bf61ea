"""Piano rolls: (T, 88) arrays with a 1 where a key sounds. Column 0 is MIDI note 21."""

import io
import json
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minigrad.data.checks import check_rows
from minigrad.data.files import FilePath, read_bytes, require

Roll: TypeAlias = NDArray[np.float32]

_SPLITS = ("train", "valid", "test")
_KEYS, _LOWEST = 88, 21


def piano_rolls(path: FilePath) -> dict[str, list[Roll]]:
    """The "train", "valid" and "test" pieces of a music data set, each a float32 (T, 88) roll.

    A .json or .json.gz file maps each split to pieces, a piece to steps, and a step to the MIDI
    notes that sound. A .mat file (read by SciPy) has cell arrays `traindata`, `validdata` and
    `testdata` of T×88 matrices.
    """
    path = Path(path).expanduser()
    content = read_bytes(path)
    is_matlab = path.suffix.lower() == ".mat"
    parse = require("scipy.io", "reading a .mat file").loadmat if is_matlab else json.load
    try:
        stored = parse(io.BytesIO(content))
    except Exception as error:  # SciPy's reader fails in many ways
        kind = "MATLAB" if is_matlab else "JSON"
        raise ValueError(f"{path} is truncated or is not a {kind} file ({error})") from None
    to_roll = _from_matrix if is_matlab else _from_notes
    rolls = {}
    for split in _SPLITS:
        key = f"{split}data" if is_matlab else split
        pieces = stored.get(key) if isinstance(stored, dict) else None
        if isinstance(pieces, np.ndarray) and pieces.dtype == object:
            pieces = list(pieces.flat)
        if not isinstance(pieces, list) or not pieces:
            raise ValueError(f"{path} has no list of pieces under {key!r}")
        rolls[split] = [to_roll(p, f"{path}: {split} piece {i}") for i, p in enumerate(pieces)]
    return rolls


def _from_notes(steps: object, name: str) -> Roll:
    """A (T, 88) roll from a list of T steps, each a list of MIDI notes."""
    if not (isinstance(steps, list) and steps and all(isinstance(s, list) for s in steps)):
        raise ValueError(f"{name} must be a list of one or more steps, each a list of MIDI notes")
    roll = np.zeros((len(steps), _KEYS), np.float32)
    for time, notes in enumerate(steps):
        for note in notes:
            if note not in range(_LOWEST, _LOWEST + _KEYS):
                raise ValueError(
                    f"{name}, step {time}: {note!r:.40} is not a piano's MIDI note (21 to 108)"
                )
            roll[time, int(note) - _LOWEST] = 1
    return roll


def _from_matrix(matrix: object, name: str) -> Roll:
    return check_rows(matrix, _KEYS, unit_interval=True, name=name).astype(np.float32, order="C")


def write_midi(roll: ArrayLike, path: FilePath, *, steps_per_minute: float = 120.0) -> None:
    """Write a (T, 88) roll as a MIDI file, through mido. One step is one beat.

    A key sounds where its value exceeds 0.5, and is held through consecutive steps.
    """
    down = check_rows(roll, _KEYS, unit_interval=True, name="the roll") > 0.5
    if not 4 <= steps_per_minute <= 60_000:  # MIDI stores microseconds per beat in 24 bits
        raise ValueError(f"steps_per_minute must lie in [4, 60000], not {steps_per_minute}")
    mido = require("mido", "writing MIDI")
    song = mido.MidiFile()
    track = song.add_track()
    track.append(mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(steps_per_minute)))
    changes = np.diff(down.astype(np.int8), axis=0, prepend=0, append=0)
    now = 0
    for step, key in np.argwhere(changes).tolist():
        kind = "note_on" if changes[step, key] > 0 else "note_off"
        track.append(
            mido.Message(kind, note=key + _LOWEST, time=(step - now) * song.ticks_per_beat)
        )
        now = step
    track.append(mido.MetaMessage("end_of_track", time=(len(down) - now) * song.ticks_per_beat))
    song.save(Path(path).expanduser())
